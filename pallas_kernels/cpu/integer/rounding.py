"""Rounds activations to bytes, a piece of a row at a time.

A rounded piece is int32s: its words of four bytes, then the scale of each sum as the bits of an f32, and then
what each sum must start from to undo the offset of the codes. A sum is a group's, or `by_lanes` a lane's.

One outlier would cost the rest of its group all their digits. A lane's group is too small for that to matter.
Otherwise a record ends in the number of records. A piece with an outlier has a second one, of what the first
has left over.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import native
from pallas_kernels.cpu.blocks import Coordinates
from pallas_kernels.cpu.integer.layout import WORD, Layout
from pallas_kernels.language import loops
from pallas_kernels.language.indices import Index, Ref, Refs, extent, indexer, int32, span, steps
from pallas_kernels.planning.instructions import Instruction
from pallas_kernels.problems import dtypes
from pallas_kernels.problems.geometry import cdiv

_LARGEST = 127  # -128 is left out, since some instructions negate these bytes.
# The least magnitude that a group is scaled for. Its scale is then no subnormal, which would be flushed.
_LEAST = np.float32(2.0**-119)
# Added to a small number, it leaves the nearest integer in the lowest bits.
_ROUNDER = np.float32(1.5 * 2**23)
_OUTLIER = 4  # It is so many times all the others in its group together. GPT-2's last layer has several such.
_FINER = np.float32(2 * _LARGEST)  # What is left over is at most half a step.
# Folded activations are so many times too large, so that none is flushed where its product would not be.
LIFT = np.float32(2**7)


class Rounding(NamedTuple):
    """How pieces are rounded. So many terms in a row go to different words as there are codes in a byte."""

    instruction: Instruction
    lanes: int
    piece: int
    group: int
    per_byte: int
    offset: int
    by_lanes: bool
    refines: bool

    @staticmethod
    def of(layout: Layout) -> "Rounding":
        per_byte = 1 if layout.sums_lines else layout.per_byte
        sizes = layout.lanes, layout.piece, WORD * per_byte if layout.sums_lanes else layout.group, per_byte
        return Rounding(layout.instruction, *sizes, layout.offset, layout.sums_lanes, layout.refines)

    @property
    def sums(self) -> int:
        """The int32 sums that a piece makes with a column."""
        return self.piece // self.group

    @property
    def scales(self) -> int:
        """Where the scales start."""
        return self.piece // WORD

    @property
    def starts(self) -> int:
        return self.scales + self.sums

    @property
    def records(self) -> int:
        """Where their number lies."""
        return self.starts + self.sums

    @property
    def record(self) -> int:
        return self.records + self.refines

    @property
    def length(self) -> int:
        return self.record * (1 + self.refines)

    def store(self, values: jax.Array, ref: Ref, *place: Index) -> None:
        """Writes a piece of f32s to `ref[*place]`, or of bytes, which stay as they are and need no scales."""

        def put(start: int, numbers: jax.Array) -> None:
            ref[indexer(*place, span(start, len(numbers)))] = _bits(numbers)

        def put_bytes(start: int, rounded: jax.Array) -> None:
            order = (2, 0, 1) if self.by_lanes else (0, 2, 1)
            words = _bits(rounded.reshape(-1, WORD, self.per_byte).transpose(order).reshape(-1, WORD))
            offsets = self._offset_times(words, is_signed=rounded.dtype == np.int8)
            by_sums = offsets.reshape(-1, self.sums).T if self.by_lanes else offsets.reshape(self.sums, -1)
            put(start, words)
            put(start + self.starts, -by_sums.sum(1, dtype=np.int32))

        def put_rest() -> None:
            rest = values * factors - (shifted - _ROUNDER)
            put_bytes(self.record, _bits(rest * _FINER + _ROUNDER).astype(np.int8))
            put(self.record + self.scales, scales * np.float32(1 / _FINER))

        if not dtypes.is_float(values.dtype):
            return put_bytes(0, values)
        # As integers, magnitudes are in order and a NaN is the largest. It, or an infinity, gets the scale.
        magnitudes = (_bits(values) & np.int32(2**31 - 1)).reshape(-1, self.group)
        largest = _floats(jnp.maximum(magnitudes.max(1), _LEAST.view(np.int32)))
        factors = lax.broadcast_in_dim(_LARGEST / largest, magnitudes.shape, [0]).ravel()
        shifted, scales = values * factors + _ROUNDER, largest * np.float32(1 / _LARGEST)
        put_bytes(0, _bits(shifted).astype(np.int8))
        put(self.scales, scales)
        if self.refines:
            others = _floats(magnitudes).sum(1) - largest
            has_outlier = (others > 0) & (others * _OUTLIER < largest)
            ref[indexer(*place, self.records)] = has_outlier.any().astype(np.int32) + 1
            lax.cond(
                has_outlier.any(),
                put_rest,
                lambda: put(self.record + self.scales, jnp.zeros(2 * self.sums, np.int32)),
            )

    def _offset_times(self, words: jax.Array, is_signed: bool) -> jax.Array:
        """The sum of each word's bytes, times the offset. The instruction takes only whole vectors."""
        if not self.offset:
            return jnp.zeros_like(words)
        whole = jnp.concatenate([words] * cdiv(self.lanes, len(words)))
        offsets = jnp.full_like(whole, in_each_byte(self.offset))
        factors = (offsets, whole) if is_signed else (whole, offsets)
        sums = native.add_bytes(self.instruction, jnp.zeros_like(whole), *factors)
        return native.byte_sums(self.instruction, sums)[: len(words)]


def in_each_byte(number: int) -> np.int32:
    return np.full(WORD, number % 256, np.uint8).view(np.int32)[0]


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.int32)


def _floats(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, np.float32)


def existing(values: jax.Array, count: Index) -> jax.Array:
    """Clears all but the first so many, since what lies past an array's end may be a NaN."""
    return jnp.where(lax.iota(np.int32, len(values)) < int32(count), values, 0)


class Sizes(NamedTuple):
    """The activations' rows and depth, and the rows in a block. Padding reads one more row, of zeros."""

    rows: Index
    depth: Index
    block: Index
    is_ragged: bool
    has_zeros: bool


def kernel(
    rounding: Rounding | int, sizes: Sizes, coordinates: Coordinates, inputs: Refs, outputs: Refs, _: Refs
) -> None:
    """Writes `[pieces, rows, ·]`. Given just a piece's length, it leaves them f32s, to be folded."""
    first, result = coordinates["block"] * sizes.block, outputs["pieces"]
    length = rounding if isinstance(rounding, int) else rounding.piece
    rows, pieces = extent(sizes.rows, first, sizes.block), steps(sizes.depth, length)

    def write(row: Index, piece: Index) -> None:
        values = inputs["x"][indexer(row, span(piece * length, length))]
        values = values.astype(np.float32) if dtypes.is_float(values.dtype) else values
        values = existing(values, sizes.depth - piece * length) if sizes.is_ragged else values
        if isinstance(rounding, int):
            result[indexer(piece, row)] = values
        else:
            rounding.store(values, result, piece, row)

    def clear(piece: Index) -> None:
        result[indexer(piece, rows)] = jnp.zeros(result.shape[-1], result.dtype)

    loops.each(rows, lambda row: loops.each(pieces, lambda piece: write(row, piece)))
    loops.when(sizes.has_zeros and rows < sizes.block, lambda: loops.each(pieces, clear))
