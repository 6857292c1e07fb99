"""Where an operand's values come from: a block of an array, or quantized codes and their scales."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import scalars as s
from pallas_kernels.contraction import Dim, Dims, Stored
from pallas_kernels.cpu.tiling import Stage, Tiling
from pallas_kernels.geometry import cdiv
from pallas_kernels.scalars import Scalar, span


class Source(Protocol):
    def read(self, starts: Sequence[Scalar], lengths: Mapping[int, int]) -> jax.Array:
        """From `starts` in the block: a slice of each dimension in `lengths`, one index of the others."""


@dataclasses.dataclass(frozen=True)
class Plain:
    ref: Any

    def read(self, starts: Sequence[Scalar], lengths: Mapping[int, int]) -> jax.Array:
        return self.ref[tuple(span(start, lengths.get(i)) for i, start in enumerate(starts))]


def quantized_spec(t: Tiling, stage: Stage, dims: Dims) -> pl.BlockSpec:
    """All of the codes or scales, since a block need not start on a byte or on a scale."""
    lengths = {dim.terms[0][0]: stage.length(i) for i, dim in enumerate(stage.dims) if dim.terms}
    block = []
    for dim in dims:
        size = dim.size
        for axis, _ in dim.terms:
            reach = (t.counts[axis] - 1) * t.blocks[axis] + lengths[axis]
            # A slice that starts inside a byte or a scale's block reads one further.
            pieces = [run.chunk for run in stage.runs if stage.dims[run.dim].terms[0][0] == axis] + [
                t.unit(axis)
            ]
            skewed = dim.per > 1 and not all(
                _is_aligned(t, axis, piece, dim.per) for piece in pieces if piece > 1
            )
            size = max(size, cdiv(reach, dim.per) + skewed)
        block.append(pl.Element(size, (0, size - dim.size)))
    return pl.BlockSpec(block, lambda *_: (np.int32(0),) * len(dims))


def _is_aligned(t: Tiling, axis: str, length: int, per: int) -> bool:
    """Whether every slice of `length` lies within one group of `per` elements, or starts on one."""
    steps = [t.blocks[axis]] * (t.counts[axis] > 1) + [t.panel_width] * (axis == t.c.n)
    granule = math.gcd(length, *steps)
    return granule % per == 0 or (granule == length and per % length == 0)


@dataclasses.dataclass(frozen=True)
class Quantized:
    """Unpacks and scales in registers. One 32-bit load yields all the codes that it holds.

    `part` may ask for just one factor of the values: the codes' numbers, or their scales.
    """

    t: Tiling
    dims: Dims
    stored: Stored
    values_ref: Any
    scales_ref: Any
    corner: Mapping[str, Scalar]
    part: Literal["values", "numbers", "scales"] = "values"

    def read(self, starts: Sequence[Scalar], lengths: Mapping[int, int]) -> jax.Array:
        axes = {i: dim.terms[0][0] for i, dim in enumerate(self.dims) if dim.terms}
        packed_axis = dict(self.stored.values[-1].terms)
        for i in sorted(lengths):
            if axes[i] not in packed_axis:
                others = {j: length for j, length in lengths.items() if j != i}
                rows = [[*starts[:i], s.add(starts[i], r), *starts[i + 1 :]] for r in range(lengths[i])]
                return jnp.stack([self.read(row, others) for row in rows])
        position = {axis: s.add(self.corner[axis], starts[i]) for i, axis in axes.items()}
        axis, length = next(((axes[i], length) for i, length in lengths.items()), ("", 1))
        quantization = self.stored.quantization
        if self.part == "scales":
            values = self._scales(position, axis, length)
        else:
            values = quantization.decode(self._codes(position, axis, length))
        if self.part == "values":
            values = quantization.scaled(values, self._scales(position, axis, length))
        return values if lengths else values[0]

    def _codes(self, position: Mapping[str, Scalar], axis: str, length: int) -> jax.Array:
        """Each in the top bits of an int32."""
        dims, bits = self.stored.values, self.stored.quantization.bits
        per = dims[-1].per
        aligned = bool(axis) and length % per == 0 and _is_aligned(self.t, axis, length, per)
        count = length // per if aligned else self._groups(axis, length, per)
        raw = _slice(self.values_ref, dims, position, dims[-1], count)
        if per > 1 and count % 4 == 0:
            words, width = lax.bitcast_convert_type(raw.reshape(-1, 4), np.int32), 32
        else:
            words, width = raw.astype(np.int32), 8
        words = lax.broadcast_in_dim(words, (len(words), width // bits), [0]).reshape(-1)
        top = words << (32 - bits - lax.iota(np.int32, len(words)) * bits % width)
        if aligned:
            return top
        skew = s.rem(_coordinate(dims[-1], position), per)
        choices = [top[i : i + length] for i in range(min(per, len(top) - length + 1))]
        return lax.select_n(s.int32(skew), *choices)

    def _scales(self, position: Mapping[str, Scalar], axis: str, length: int) -> jax.Array:
        dims = self.stored.scales
        along = next((dim for dim in dims if axis in dict(dim.terms)), None)
        if along is None:
            return _slice(self.scales_ref, dims, position, dims[-1], 1)
        scales = _slice(self.scales_ref, dims, position, along, self._groups(axis, length, along.per))
        if _is_aligned(self.t, axis, length, along.per):
            return lax.broadcast_in_dim(scales, (len(scales), length // len(scales)), [0]).reshape(-1)
        places = lax.iota(np.int32, length) + s.int32(s.rem(position[axis], along.per))
        chosen = scales[:1]
        for i in range(1, len(scales)):
            chosen = jnp.where(places >= i * along.per, scales[i], chosen)
        return chosen

    def _groups(self, axis: str, length: int, per: int) -> int:
        """How many groups of `per` elements a slice of `length` can touch."""
        aligned = length == 1 or _is_aligned(self.t, axis, length, per)
        return cdiv(length, per) if aligned else cdiv(length - 1, per) + 1


def _coordinate(dim: Dim, position: Mapping[str, Scalar]) -> Scalar:
    return position[dim.terms[0][0]] if dim.terms else 0


def _slice(ref: Any, dims: Dims, position: Mapping[str, Scalar], along: Dim, count: int) -> jax.Array:
    return ref[
        tuple(span(s.div(_coordinate(d, position), d.per), count if d is along else None) for d in dims)
    ]
