"""How an array lies across a mesh, and the collectives that change that."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from pallas_kernels.problems import dtypes
from pallas_kernels.problems.strided import Shape

Axes = tuple[str, ...]  # Of the mesh, outermost first. None has a size of 1.
Spec = tuple[Axes, ...]  # Those that shard each axis of an array.


class Unfit(Exception):
    """Says why some work is left to XLA's partitioner."""


class Move(NamedTuple):
    """Takes mesh axes from one axis of an array, or gives them to one, or both."""

    axes: Axes
    source: int | None
    target: int | None


def whole(rank: int) -> Spec:
    return ((),) * rank


def partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))


def moves(given: Spec, wanted: Spec) -> list[Move]:
    """The moves from one spec to another. Slices come as early as they can, since then less is sent."""
    spec, found = list(given), []

    def excess(axis: int) -> Axes:
        kept = max(i for i in range(len(spec[axis]) + 1) if spec[axis][:i] == wanted[axis][:i])
        return spec[axis][kept:]

    while tuple(spec) != wanted:
        taken = {name for axes in spec for name in axes}
        lacking = {
            wanted[i][len(axes) :]: i for i, axes in enumerate(spec) if axes != wanted[i] and not excess(i)
        }
        slices = [Move(axes, None, i) for axes, i in lacking.items() if taken.isdisjoint(axes)]
        others = [Move(excess(i), i, lacking.get(excess(i))) for i in range(len(spec)) if excess(i)]
        found.append(move := min(slices or others, key=lambda move: move.target is None))
        if move.source is not None:
            spec[move.source] = spec[move.source][: -len(move.axes)]
        if move.target is not None:
            spec[move.target] += move.axes
    return found


def gathered(given: Spec, wanted: Spec) -> set[str]:
    return {name for move in moves(given, wanted) if move.target is None for name in move.axes}


def sliced(given: Spec, wanted: Spec) -> set[str]:
    return {name for move in moves(given, wanted) if move.source is None for name in move.axes}


def is_direct(given: Spec, wanted: Spec) -> bool:
    """Whether the moves send nothing that is then thrown away. If they do, XLA would send less."""
    return gathered(given, wanted).isdisjoint(name for axes in wanted for name in axes)


@dataclasses.dataclass(frozen=True)
class Devices:
    """A mesh, by the sizes of its axes."""

    sizes: Mapping[str, int]

    def count(self, *groups: Axes) -> int:
        return math.prod(self.sizes[name] for axes in groups for name in axes)

    def shard_shape(self, shape: Shape, spec: Spec) -> Shape:
        return tuple(size // self.count(axes) for size, axes in zip(shape, spec, strict=True))

    def spec_of(self, partitions: Iterable[str | Axes | None], rank: int) -> Spec:
        groups = [(each,) if isinstance(each, str) else each or () for each in partitions]
        spec = tuple(tuple(name for name in axes if self.sizes[name] > 1) for axes in groups)
        return spec + whole(rank - len(spec))

    def places(self, shape: Shape, spec: Spec) -> dict[str, int]:
        """For each mesh axis, the parts that the flat array is cut into before that axis cuts each again."""
        return {
            name: math.prod(shape[:axis]) * self.count(axes[:i])
            for axis, axes in enumerate(spec)
            for i, name in enumerate(axes)
        }

    def sent(self, shape: Shape, given: Spec, wanted: Spec) -> list[int]:
        """The elements that a device ends up with in each collective between two specs."""
        size, found = math.prod(shape) // self.count(*given), []
        if not is_direct(given, wanted):
            return [max(size, math.prod(shape) // self.count(*wanted))]
        for axes, source, target in moves(given, wanted):
            size = size * self.count(axes * (target is None)) // self.count(axes * (source is None))
            found += [size] * (source is not None)
        return found

    def moved(self, x: jax.Array, move: Move) -> jax.Array:
        axes, source, target = move
        if source is None:
            assert target is not None
            size = x.shape[target] // self.count(axes)
            return lax.dynamic_slice_in_dim(
                x, lax.axis_index(axes) * size, size, target, allow_negative_indices=False
            )
        if target is None:
            return lax.all_gather(x, axes, axis=source, tiled=True)
        return lax.all_to_all(x, axes, target, source, tiled=True)


def summed(terms: Sequence[jax.Array], axes: Axes) -> list[jax.Array]:
    """The sums of the devices' terms of one dtype, by one collective. As in XLA, bf16 is sent as f32."""
    dtype, sizes = terms[0].dtype, [x.size for x in terms]
    wide = [x.astype(np.float32) if dtype == dtypes.BFLOAT16 else x for x in terms]
    add_up = lax.pmax if dtype == np.bool_ else lax.psum
    if len(terms) == 1:
        totals = [add_up(wide[0], axes)]
    else:
        totals = list(lax.split(add_up(lax.concatenate([x.ravel() for x in wide], 0), axes), sizes))
    return [total.reshape(x.shape).astype(dtype) for total, x in zip(totals, terms, strict=True)]


def once(x: jax.Array | np.ndarray, axes: Axes) -> jax.Array:
    """An array that all the devices along `axes` have, as terms that add up to it."""
    return jnp.where(lax.axis_index(axes) == 0, x, np.zeros((), x.dtype)) if axes else cast(jax.Array, x)
