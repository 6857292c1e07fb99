"""Runs a pass on the shards of its operands, under explicit or automatic mesh axes.

A pass names the axes that it can be cut along. Each name gets one way of cutting, taken from the operands;
every other axis is gathered. A name that the result lacks is a sum, which is finished across the shards.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import jax
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from pallas_kernels.problems import Array, Problem, arrays_of, leaves
from pallas_kernels.support.compat import meshes
from pallas_kernels.support.jaxprs import Aval

Names = tuple[str | None, ...]
AddUp = Callable[[jax.Array], jax.Array]
MeshAxes = dict[str | None, tuple[str, ...]]  # The mesh axes that shard each name.
Shapes = Sequence[jax.ShapeDtypeStruct]
_REPLICA = "replica"


class Shard(Protocol):
    def __call__(
        self, counts: Mapping[str, int], add_up: AddUp | None, *leaves: jax.Array
    ) -> list[jax.Array]:
        """Runs a pass on one shard, given the number of shards along each name and the sum across them."""


@dataclasses.dataclass(frozen=True)
class Cuts:
    """The name of each axis that may be sharded, and for each name the most shards that it can have.

    `operands` has the names of each of the operands' leaves.
    """

    problem: Problem
    operands: list[Names]
    result: Names
    pieces: dict[str, int]

    @staticmethod
    def of(problem: Problem, operands: Mapping[str, Names], result: Names, **limits: int) -> "Cuts":
        """Builds the cuts. None divides an axis of size 1, or a unit, such as a group, in `limits`."""
        by_leaf = [
            operands[name] for name, operand in problem.operands.items() for _ in jax.tree.leaves(operand)
        ]
        arrays = zip([*by_leaf, result], [*leaves(problem.operands), problem.results["result"]], strict=True)
        named, pieces = [list(zip(names, array.shape, strict=True)) for names, array in arrays], dict(limits)
        for name, size in (axis for axes in named for axis in axes):
            if name and size != 1:
                pieces[name] = 1 if jax.export.is_symbolic_dim(size) else math.gcd(pieces.get(name, 0), size)
        pieces = {name: count for name, count in pieces.items() if count != 1}
        *kept, last = (
            tuple(name if name in pieces and size != 1 else None for name, size in axes) for axes in named
        )
        return Cuts(problem, kept, last, pieces)

    @property
    def results(self) -> list[Names]:
        return [self.result] * len(self.problem.results)


def has_explicit_axes(aval: Aval) -> bool:
    return bool(aval.sharding.mesh.explicit_axes)


def like(x: jax.Array, aval: Aval) -> jax.Array:
    """`x`, with the explicit sharding of `aval`."""
    differs = has_explicit_axes(aval) and jax.typeof(x).sharding != aval.sharding
    return jax.sharding.reshard(x, aval.sharding) if differs else x


def gathered(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """`x`, with no explicit sharding on `axes`."""
    aval = jax.typeof(x)
    spec = (None if axis in axes else names for axis, names in enumerate(aval.sharding.spec.partitions))
    return like(x, aval.update(sharding=aval.sharding.update(spec=PartitionSpec(*spec))))


def reshaping_freely(function: Callable[..., jax.Array], result: Aval, *operands: jax.Array) -> jax.Array:
    """Calls `function` with explicit mesh axes made automatic, as they refuse to merge a sharded axis."""
    if not has_explicit_axes(result):
        return function(*operands)
    axes = result.sharding.mesh.explicit_axes
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=result.sharding)(*operands)


def mesh_of(avals: Sequence[Aval]) -> AbstractMesh:
    meshes = (aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty)
    return next(meshes, jax.sharding.get_abstract_mesh())


def _mesh_axes(cuts: Cuts, avals: Sequence[Aval]) -> MeshAxes:
    """The explicit mesh axes of each name. Where two want one axis, the result's first name has it."""
    wishes = [
        (name, axes if isinstance(axes, tuple) else (axes,))
        for names, aval in zip(cuts.operands, avals, strict=True)
        for name, axes in zip(names, aval.sharding.spec.partitions, strict=True)
        if name and axes
    ]
    chosen: MeshAxes = {}
    for name, axes in sorted(wishes, key=lambda wish: (*cuts.result, wish[0]).index(wish[0])):
        is_free = name not in chosen and all(set(axes).isdisjoint(taken) for taken in chosen.values())
        if is_free and cuts.pieces[name] % _count(mesh_of(avals), axes) == 0:
            chosen[name] = axes
    return chosen


def _count(mesh: AbstractMesh, axes: Sequence[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _spec(names: Names, chosen: MeshAxes) -> PartitionSpec:
    return PartitionSpec(*map(chosen.get, names))


def result_types(cuts: Cuts, avals: Sequence[Aval]) -> list[Aval]:
    """The results' avals. They vary over the operands' manual axes, and keep their explicit shardings."""
    if any(aval.sharding.spec.unreduced or aval.mat.unreduced for aval in avals):
        raise ValueError(f"an operand is unreduced in {list(map(str, avals))}; reshard or psum it first")
    sharding = NamedSharding(mesh_of(avals), _spec(cuts.result, _mesh_axes(cuts, avals)))
    return [
        avals[0].update(shape=array.shape, dtype=array.dtype, weak_type=False, sharding=sharding)
        for array in cuts.problem.results.values()
    ]


def by_types(cuts: Cuts, shard: Shard, *operands: jax.Array) -> list[jax.Array]:
    """Shards as the operands' types say, over every mesh axis that is not manual yet."""
    avals = list(map(jax.typeof, operands))
    mesh, chosen = mesh_of(avals), _mesh_axes(cuts, avals)
    summed = tuple(axis for name, axes in chosen.items() if name not in cuts.result for axis in axes)
    counts = {str(name): _count(mesh, axes) for name, axes in chosen.items()}
    specs = tuple(_spec(names, chosen) for names in cuts.operands)
    run = jax.shard_map(
        functools.partial(shard, counts, functools.partial(lax.psum, axis_name=summed) if summed else None),
        mesh=mesh,
        in_specs=specs,
        out_specs=[_spec(names, chosen) for names in cuts.results],
        axis_names=frozenset(mesh.axis_names) - frozenset(mesh.manual_axes),
        check_vma=False,
    )
    if mesh.explicit_axes:
        operands = jax.sharding.reshard(operands, tuple(NamedSharding(mesh, spec) for spec in specs))
    return run(*operands)


def by_compiler(cuts: Cuts, shard: Shard, devices: int, key: str, *operands: jax.Array) -> list[jax.Array]:
    """Shards as XLA's partitioner finds the arrays sharded.

    The program names `shard` only by its address, so `key` must tell it from all others in JAX's cache.
    """

    def partition(_: object, arrays: Shapes, results: Shapes) -> tuple[object, ...]:
        places = _Places.choose(cuts, [*arrays, *results], devices)
        add_up = None
        if places.counts.keys() - set(cuts.result):
            # One flat axis can say any sharding, even one that no PartitionSpec of the user's mesh can.
            apart = [name for name in places.counts if name in cuts.result] + [_REPLICA]
            tiles = places.tiles(apart)
            groups = tiles.reshape(-1, tiles.shape[-1]).tolist()
            add_up = functools.partial(lax.psum, axis_name="devices", axis_index_groups=groups)
        return (
            AbstractMesh((devices,), ("devices",)),
            functools.partial(meshes.call_without_mesh, functools.partial(shard, places.counts, add_up)),
            [meshes.tiled(places.tiles(names)) for names in cuts.results],
            tuple(meshes.tiled(places.tiles(names)) for names in cuts.operands),
        )

    function = custom_partitioning(lambda *arrays: shard({}, None, *arrays))
    rule, sizes = _rule(cuts)
    function.def_partition(
        partition,
        # Only GSPMD asks this. Shardy follows the rule.
        lambda mesh, arrays, _: partition(mesh, arrays, [])[2],
        decode_shardings=False,
        sharding_rule=rule,
        **sizes,
    )
    with set_xla_metadata(cubek_key=key):
        return function(*operands)


def _rule(cuts: Cuts) -> tuple[str, dict[str, int]]:
    """Shardy's einsum-like rule. An axis longer than its name's pieces is that name times a rest."""
    sizes, whole = {}, set()

    def factors(array_index: int, names: Names, array: Array) -> str:
        words = []
        for i, (name, size) in enumerate(zip(names, array.shape, strict=True)):
            own = f"own{array_index}_{i}"
            if name and size != cuts.pieces[name]:
                sizes[name], sizes[own] = cuts.pieces[name], size // cuts.pieces[name]
                words.append(f"({name} {own})")
            else:
                whole.add(name)
                words.append(name or own)
        return " ".join(words)

    arrays = zip([*cuts.operands, *cuts.results], arrays_of(cuts.problem), strict=True)
    terms, count = [factors(i, *pair) for i, pair in enumerate(arrays)], len(cuts.operands)
    rule = f"{', '.join(terms[:count])} -> {', '.join(terms[count:])}"
    return rule, {name: size for name, size in sizes.items() if name not in whole}


@dataclasses.dataclass(frozen=True)
class _Places:
    """Which shard along each name each device has. Devices that have all the same differ in `_REPLICA`."""

    devices: int
    indices: dict[str, np.ndarray]

    @staticmethod
    def choose(cuts: Cuts, arrays: Shapes, devices: int) -> "_Places":
        """Follows the arrays' shardings: first the largest operand, the dearest to move; last, results."""
        named = list(zip([*cuts.operands, *cuts.results], arrays, strict=False))
        operands = sorted(named[: len(cuts.operands)], key=lambda pair: -pair[1].size)
        indices, joint, shards = {}, np.zeros(devices, int), 1
        for names, array in operands + named[len(operands) :]:
            tiles = meshes.tiles(array, devices)
            along = np.unravel_index(np.argsort(tiles, axis=None), tiles.shape)
            for name, count, index in zip(names, tiles.shape, along, strict=False):
                if name and name not in indices and count > 1 and cuts.pieces[name] % count == 0:
                    holders = np.bincount(joint * count + index, minlength=shards * count)
                    if holders.min() == holders.max():
                        indices[name], joint, shards = index, joint * count + index, shards * count
        indices[_REPLICA] = np.argsort(np.argsort(joint, kind="stable")) % (devices // shards)
        return _Places(devices, indices)

    @property
    def counts(self) -> dict[str, int]:
        return {name: int(index.max()) + 1 for name, index in self.indices.items() if name != _REPLICA}

    def tiles(self, names: Sequence[str | None]) -> np.ndarray:
        """The devices, arranged by their shards along `names`, and then by all else."""
        keys = [self.indices.get(name or "", np.zeros(self.devices, int)) for name in names]
        return np.lexsort(keys[::-1]).reshape(*(key.max() + 1 for key in keys), -1)
