"""Fills a stage from the codes as they lie: for each four terms, a word for each column of a strip.

From `[columns, depth]` that is a transpose of words. From `[depth, columns]` it interleaves four lines, which
leaves the columns in another order. That costs next to nothing, since only the scales and the sums follow it.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import native
from pallas_kernels.cpu.block_product import Place
from pallas_kernels.cpu.integer.layout import WORD, Layout
from pallas_kernels.cpu.integer.rounding import in_each_byte
from pallas_kernels.language import loops
from pallas_kernels.language.indices import Index, Ref, indexer, span, steps
from pallas_kernels.problems import Quantized

Prefetch = Callable[[jax.Array], jax.Array]  # Of an anchor.


class Corner(NamedTuple):
    """Where a stage starts along one axis: in its block, and in the whole array."""

    inside: Index
    whole: Index


def shuffled(layout: Layout, columns: jax.Array) -> jax.Array:
    """Puts a strip's columns in the order in which the stage has them."""
    if not layout.sums_lines or layout.folds:
        return columns
    return columns.reshape(-1, WORD, native.SEGMENT_WORDS, layout.per_byte).transpose(1, 3, 0, 2).ravel()


def in_order(layout: Layout, columns: jax.Array) -> jax.Array:
    """Undoes `shuffled`."""
    return _unshuffled(layout, columns) if layout.sums_lines and not layout.folds else columns


def _unshuffled(layout: Layout, columns: jax.Array) -> jax.Array:
    return columns.reshape(WORD, layout.per_byte, -1, native.SEGMENT_WORDS).transpose(2, 0, 3, 1).ravel()


class Stager(NamedTuple):
    """Stages a piece, of which so many `terms` exist. It has all the scales, and a block of the codes."""

    layout: Layout
    weights: Quantized[Ref] | Ref
    depth: Corner
    columns: Corner
    terms: Index

    def read(self, starts: Place, lengths: Mapping[int, int]) -> jax.Array:
        """The row of the stage that starts at a word, from `[depth, columns]`. So it is a `Source` too."""
        first = self.depth.inside + starts[0] * WORD
        lines = [
            words_of(self.layout, self.weights, first + i, None, self.columns.inside) for i in range(WORD)
        ]
        pairs = zip(
            native.interleave(lines[0], lines[1], 8), native.interleave(lines[2], lines[3], 8), strict=True
        )
        quads = [quad for pair in pairs for quad in native.interleave(*pair, 16)]
        row = jnp.concatenate([plane for quad in quads for plane in planes(self.layout, quad)])
        # If it folds, a vector's columns must share their scales.
        return _unshuffled(self.layout, row) if self.layout.folds else row

    def prefetch(self, anchor: jax.Array, starts: Place, lengths: Mapping[int, int]) -> jax.Array:
        return anchor

    def codes(self, stage: Ref, prefetch: Prefetch) -> None:
        layout, lanes = self.layout, self.layout.lanes

        def interleave(word: Index) -> None:
            stage[indexer(word)] = prefetch(self.read((word, 0), {}))

        def transpose(vector: Index, part: Index) -> None:
            square = words_of(
                layout,
                self.weights,
                self.columns.inside + vector * lanes,
                lanes,
                self.depth.inside + part * read,
            )
            for i, words in enumerate(lax.optimization_barrier(prefetch(square).T)):
                for j, plane in enumerate(planes(layout, words)):
                    stage[indexer((part * lanes + i) * layout.per_byte + j, span(vector * lanes, lanes))] = (
                        plane
                    )

        if layout.sums_lines:
            loops.each(steps(self.terms, layout.group) * (layout.group // WORD), interleave)
        else:
            read = lanes * WORD * layout.per_byte
            loops.each(
                layout.strip // lanes,
                lambda i: loops.each(steps(self.terms, read), lambda j: transpose(i, j)),
            )

    def scales(self, stage: Ref) -> None:
        """Stores f32s, in a row for each span: one for each column, or if it folds for each term."""
        layout, is_uniform = self.layout, self.layout.scaling and self.layout.scaling.is_uniform
        coarse, fine = (self.columns, self.depth) if layout.folds else (self.depth, self.columns)
        length = layout.piece if layout.folds else layout.strip
        is_transposed = layout.sums_lines == layout.folds  # Whether the blocks lie along the lines.

        def read(first: Index, count: int, start: Index, size: int) -> jax.Array:
            entries = span(first, count), span(0, 1) if is_uniform else span(start, size)
            scales = self.weights.scales[indexer(*entries[:: -1 if is_transposed else 1])]
            scales = (
                scales.ravel().astype(np.float32).reshape(scales.shape)
            )  # Short rows share their vectors.
            return jnp.broadcast_to(scales.T if is_transposed else scales, (count, size))

        def place(number: Index) -> Index:
            return (coarse.whole + number * layout.span) // layout.block if layout.block else 0

        def copy(number: Index) -> None:
            stage[indexer(number)] = shuffled(layout, read(place(number), 1, fine.whole, length)[0])

        def transpose(vector: Index) -> None:
            start = vector * layout.lanes
            stage[indexer(slice(None), span(start, layout.lanes))] = read(
                place(0), layout.spans, fine.whole + start, layout.lanes
            )

        if is_transposed and layout.span == layout.block:
            loops.each(length // layout.lanes, transpose)
        else:
            loops.each(layout.spans, copy)


def words_of(
    layout: Layout, weights: Quantized[Ref] | Ref, line: Index, lines: int | None, code: Index
) -> jax.Array:
    """A vector of words from each line, from that of a code on."""
    codes = weights.codes if isinstance(weights, Quantized) else weights
    raw = codes[indexer(span(line, lines), span(code // layout.per_byte, layout.lanes * WORD))]
    return lax.bitcast_convert_type(raw.reshape(*raw.shape[:-1], -1, WORD), np.int32)


def planes(layout: Layout, words: jax.Array) -> list[jax.Array]:
    """Each byte's first code in a byte of its own, then its second, and so on, with the offset added."""
    bits, offset = layout.bits, abs(layout.offset)
    shifts, mask = range(0, 8, bits), in_each_byte(2**bits - 1)
    words = words ^ in_each_byte(sum(offset << shift for shift in shifts)) if offset else words
    return (
        [words] if bits == 8 else [lax.shift_right_logical(words, np.int32(shift)) & mask for shift in shifts]
    )
