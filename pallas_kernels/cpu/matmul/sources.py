"""Where an operand's values come from: a block of an array, or blocks of quantized codes and of scales."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.cpu.block_product import Plain, Source
from pallas_kernels.cpu.blocks import Blocked, Coordinates, Span
from pallas_kernels.cpu.matmul.schedule import Operand, Position, Scheduler, blocked
from pallas_kernels.cpu.matmul.stages import Stage
from pallas_kernels.language.indices import Index, Ref, indexer, int32, span
from pallas_kernels.problems import Array, Quantized
from pallas_kernels.problems.contraction import Dim
from pallas_kernels.problems.geometry import cdiv


class Grouped(NamedTuple):
    """A dimension of the codes or the scales, each of whose elements serves `per` along `axis`.

    Every block and panel starts on a multiple of `granule`. `block` is the blocks' distance, if one may start
    inside a group.
    """

    axis: str
    per: int
    granule: int
    block: Index | None

    def is_aligned(self, length: int) -> bool:
        """Whether every slice of `length` lies within one group, or starts on one."""
        granule = math.gcd(length, self.granule)
        return granule % self.per == 0 or (granule == length and self.per % length == 0)

    def groups(self, length: int) -> int:
        """How many codes or scales a slice of `length` can touch."""
        return cdiv(length, self.per) if self.is_aligned(length) else cdiv(length - 1, self.per) + 1


class Codes(NamedTuple):
    """How a quantized operand, whose dimensions have these `axes`, is read. `part` is as in `Unpacking`."""

    axes: tuple[str, ...]
    codes: tuple[Grouped, ...]
    scales: tuple[Grouped, ...]
    part: Literal["values", "numbers"]


def described(
    scheduler: Scheduler, stage: Stage, operand: Operand
) -> tuple[Blocked | Quantized[Blocked], Codes | None]:
    """The blocks of an operand, in the operand's own structure, and for a quantized one its layout."""
    tiling = scheduler.tiling
    given, stored = tiling.problem.operands[operand.name], stage.view.stored
    if not (stored and isinstance(given, Quantized)):
        return blocked(operand.dimensions, stage.view.dtype), None
    lengths = {dim.axis: stage.length(i) for i, dim in enumerate(stage.dims)}

    def grouped(dim: Dim) -> Grouped:
        block = tiling.blocks[dim.axis] if tiling.counts.get(dim.axis, 1) > 1 else 0
        granule = math.gcd(block, tiling.panel_width if dim.axis == tiling.contraction.n else 0)
        skewing = scheduler.axes[dim.axis].block if block % dim.per else None
        return Grouped(dim.axis, dim.per, granule if dim.per > 1 else 0, skewing)

    def covering(dim: Dim) -> Span:
        """The codes or scales that serve a block. It need not start where a byte or a scale does."""
        if not dim.terms:
            return Span.whole(dim.size)
        own, block = grouped(dim), tiling.blocks[dim.axis]
        slices = [run.chunk for run in stage.runs if stage.dims[run.dim].axis == dim.axis]
        # A slice that starts inside a byte or a scale's block reads one further.
        reads_further = not all(map(own.is_aligned, [*slices, tiling.unit(dim.axis)]))
        skew = 0 if own.block is None else dim.per - math.gcd(dim.per, block)
        length, step = cdiv(skew + lengths[dim.axis], dim.per) + reads_further, block * dim.terms[0][1]
        is_ragged = any(each.span.overhangs for each in operand.dimensions if each.axis == dim.axis)
        size, reach, distance = (scheduler.on([dim.axis], each) for each in (dim.size, length, step))
        return Span(size, reach, ((dim.axis, distance),), per=dim.per, overhangs=is_ragged or reads_further)

    layout = Codes(
        tuple(dim.axis for dim in stage.dims),
        tuple(map(grouped, stored.codes)),
        tuple(map(grouped, stored.scales)),
        "numbers" if stage is tiling.rhs and tiling.scales_sums else "values",
    )
    return quantized(given, tuple(map(covering, stored.codes)), tuple(map(covering, stored.scales))), layout


def quantized(
    operand: Quantized[Array], codes: tuple[Span, ...], scales: tuple[Span, ...]
) -> Quantized[Blocked]:
    """The blocks of a quantized operand. They omit its `columns`, which would tie a kernel to one shape."""
    quantization = dataclasses.replace(operand.quantization, columns=0)
    return Quantized(Blocked(codes, operand.codes.dtype), Blocked(scales, operand.scales.dtype), quantization)


def source(refs: Ref | Quantized[Ref], layout: Codes | None, coordinates: Coordinates) -> Source:
    if not layout:
        return Plain(refs)
    skewed = {
        dim.axis: coordinates[dim.axis] for dim in (*layout.codes, *layout.scales) if dim.block is not None
    }
    return Unpacking(layout, refs, skewed, layout.part)


class Unpacking(NamedTuple):
    """Unpacks and scales in registers. One 32-bit load yields all the codes that it holds.

    `part` may ask for just one factor of the values: the codes' numbers, or their scales.
    """

    layout: Codes
    refs: Quantized[Ref]
    coordinates: Coordinates
    part: Literal["values", "numbers", "scales"]

    @staticmethod
    def of_matrix(refs: Quantized[Ref], sharing: tuple[int, int]) -> "Unpacking":
        """Reads the values of a block that starts where its codes and scales do.

        One scale serves so many lines and columns as `sharing` says, or with 0 all of them.
        """
        axes = "lines", "columns"
        codes, scales = (
            tuple(
                Grouped(axis if per else "", per or 1, 0, None) for axis, per in zip(axes, pers, strict=True)
            )
            for pers in ((1, refs.quantization.per_byte), sharing)
        )
        return Unpacking(Codes(axes, codes, scales, "values"), refs, {}, "values")

    def read(self, starts: Sequence[Index], lengths: Mapping[int, int]) -> jax.Array:
        axes = self.layout.axes
        for i in sorted(lengths):
            if axes[i] != self.layout.codes[-1].axis:
                others = {j: length for j, length in lengths.items() if j != i}
                rows = [[*starts[:i], starts[i] + row, *starts[i + 1 :]] for row in range(lengths[i])]
                return jnp.stack([self.read(row, others) for row in rows])
        position = {axis: start for axis, start in zip(axes, starts, strict=True) if axis}
        axis, length = next(((axes[i], length) for i, length in lengths.items()), ("", 1))
        quantization = self.refs.quantization
        if self.part == "scales":
            values = self._scales(position, axis, length)
        else:
            values = quantization.decode(self._codes(position, axis, length))
        if self.part == "values":
            values = quantization.scaled(values, self._scales(position, axis, length))
        return values if lengths else values[0]

    def prefetch(self, anchor: jax.Array, starts: Sequence[Index], lengths: Mapping[int, int]) -> jax.Array:
        return anchor  # Decoding takes long enough for the hardware to keep ahead.

    def _codes(self, position: Position, axis: str, length: int) -> jax.Array:
        """Reads `length` codes along an axis, each into the top bits of an int32."""
        dims, bits = self.layout.codes, self.refs.quantization.bits
        per = dims[-1].per
        is_aligned = bool(axis) and length % per == 0 and dims[-1].is_aligned(length)
        raw = self._slice(self.refs.codes, dims, position, dims[-1], dims[-1].groups(length))
        if per > 1 and len(raw) % 4 == 0:
            words, width = lax.bitcast_convert_type(raw.reshape(-1, 4), np.int32), 32
        else:
            words, width = raw.astype(np.int32), 8
        words = lax.broadcast_in_dim(words, (len(words), width // bits), [0]).reshape(-1)
        top = words << (32 - bits - lax.iota(np.int32, len(words)) * bits % width)
        if is_aligned:
            return top
        choices = [top[i : i + length] for i in range(min(per, len(top) - length + 1))]
        return lax.select_n(int32(self._place(dims[-1], position) % per), *choices)

    def _scales(self, position: Position, axis: str, length: int) -> jax.Array:
        dims = self.layout.scales
        along = next((dim for dim in dims if axis and dim.axis == axis), None)
        if along is None:
            return jnp.broadcast_to(self._slice(self.refs.scales, dims, position, dims[-1], 1), (length,))
        scales = self._slice(self.refs.scales, dims, position, along, along.groups(length))
        if along.is_aligned(length):
            return lax.broadcast_in_dim(scales, (len(scales), length // len(scales)), [0]).reshape(-1)
        places = lax.iota(np.int32, length) + int32(self._place(along, position) % along.per)
        chosen = scales[:1]
        for i in range(1, len(scales)):
            chosen = jnp.where(places >= i * along.per, scales[i], chosen)
        return chosen

    def _place(self, dim: Grouped, position: Position) -> Index:
        """The position on `dim`, from the first element that the block's first code or scale serves."""
        skew = 0 if dim.block is None else self.coordinates[dim.axis] * dim.block % dim.per
        return skew + position.get(dim.axis, 0)

    def _slice(
        self, ref: Ref, dims: Sequence[Grouped], position: Position, along: Grouped, count: int
    ) -> jax.Array:
        starts = [self._place(dim, position) // dim.per for dim in dims]
        return ref[indexer(*map(span, starts, [count if dim is along else None for dim in dims]))]
