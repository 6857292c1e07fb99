"""A few rows times codes of `[columns, depth]`. The lanes run along each line, so nothing is transposed.

for each strip:
  if it folds, round the rows times the strip's scales
  for each few lines, and each vector of words along them:
    multiply, and add each lane's int32 times its scales to that lane's float
  add up each line's lanes
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import native
from pallas_kernels.cpu.block_product import Tiles
from pallas_kernels.cpu.integer import staging
from pallas_kernels.cpu.integer.layout import WORD, Layout
from pallas_kernels.cpu.integer.rounding import LIFT, Rounding, existing
from pallas_kernels.language import loops
from pallas_kernels.language.indices import Index, Ref, Refs, indexer, minimum, span, steps
from pallas_kernels.planning.device import CACHE_LINE
from pallas_kernels.problems import Quantized
from pallas_kernels.problems.geometry import cdiv

Carry = TypeVar("Carry")


class Program(NamedTuple):
    """A block of so many `lines` from the `first`, and the rows of the activations that multiply them."""

    layout: Layout
    inputs: Refs
    scratch: Refs
    first: Index
    lines: Index
    depth: Index
    sources: Sequence[Index]
    ahead: Index

    def add_strip(self, strip: Index) -> None:
        layout, by_lanes = self.layout, self.scratch["lanes"]
        lanes, count = layout.lanes, layout.partition.columns

        def multiply(vector: Index, turn: Index) -> None:
            tiles = self._multiply(strip * layout.strip + vector * lanes + turn * count)
            by_lanes[indexer(slice(None), span(turn * count, count))] = jnp.stack(list(map(jnp.stack, tiles)))

        def add_vector(vector: Index) -> None:
            loops.each(lanes // count, functools.partial(multiply, vector))
            sums = by_lanes[...].sum(-1)
            self.scratch["sums"][indexer(strip, slice(None), span(vector * lanes, lanes))] += sums

        if layout.folds:
            self._along(functools.partial(self._fold, self.first + strip * layout.strip), None)
        loops.each(steps(minimum(self.lines - strip * layout.strip, layout.strip), lanes), add_vector)

    def _along(self, step: Callable[[Quantized[Ref], Index, Carry], Carry], carry: Carry) -> Carry:
        """Loops over the pieces. Only a last one that overhangs reads the weights through guards."""
        whole = self.depth // self.layout.piece
        carry = loops.loop(whole, functools.partial(step, self.inputs["interior"]), carry)
        return step(self.inputs["w"], whole, carry) if self.layout.is_ragged[0] else carry

    def _fold(self, line: Index, weights: Quantized[Ref], piece: Index, _: None) -> None:
        layout, here = self.layout, span(piece * self.layout.piece, self.layout.piece)
        block = line // layout.block if layout.block else 0
        scales = weights.scales[indexer(block, here)]
        scales = native.prefetch(scales, weights.scales[indexer(block + 1, here)]) if layout.block else scales
        scales = self._existing(weights, scales.astype(np.float32) * LIFT, piece)
        for row, source in enumerate(self.sources):
            values = self.inputs["pieces"][indexer(piece, source)] * scales
            Rounding.of(layout).store(values, self.scratch["folded"], piece, row)

    def _multiply(self, first: Index) -> Tiles:
        """The sums of each row with each of a few lines, lane by lane. Past the last line it repeats that."""
        layout, rounding, instruction = self.layout, Rounding.of(self.layout), self.layout.instruction
        lines = [
            minimum(first + i, self.lines - 1) if layout.is_ragged[1] else first + i
            for i in range(layout.partition.columns)
        ]
        rounded = self.scratch["folded"] if layout.folds else self.inputs["pieces"]
        rows = range(len(self.sources)) if layout.folds else self.sources
        zeros, is_whole = jnp.zeros(layout.lanes, np.int32), instruction.sums == "int32"

        def add(weights: Quantized[Ref], piece: Index, tiles: Tiles) -> Tiles:
            @functools.cache
            def entry(i: int, start: int) -> jax.Array:
                return rounded[indexer(piece, rows[i], span(start, layout.lanes))]

            tiles = [list(row) for row in tiles]
            for j, line in enumerate(lines):
                words = staging.words_of(layout, weights, line, None, piece * layout.piece)
                words = words if j else self._prefetch(words, weights, first, piece)
                planes, scales = (
                    staging.planes(layout, words),
                    1 / LIFT if layout.folds else self._scales(weights, line, piece),
                )
                for i in range(len(rows)):
                    sums = entry(i, rounding.starts) if is_whole else zeros
                    for number, plane in enumerate(planes):
                        sums = native.add_bytes(instruction, sums, plane, entry(i, number * layout.lanes))
                    sums = (
                        sums if is_whole else native.byte_sums(instruction, sums) + entry(i, rounding.starts)
                    )
                    scaled = sums.astype(np.float32) * scales
                    tiles[i][j] += scaled * lax.bitcast_convert_type(entry(i, rounding.scales), np.float32)
            return tiles

        return self._along(add, [[zeros.astype(np.float32)] * len(lines)] * len(rows))

    def _prefetch(self, anchor: jax.Array, weights: Quantized[Ref], line: Index, piece: Index) -> jax.Array:
        """Fetches as much of some later lines as a step reads, in their order in memory."""
        layout, done = self.layout, piece * (self.layout.piece * self.layout.partition.columns)
        moves = range(0, layout.lanes * WORD * layout.partition.columns, CACHE_LINE)
        reads = [weights.codes[indexer(line + self.ahead, done // layout.per_byte + move)] for move in moves]
        if not layout.folds:
            reads.append(
                weights.scales[
                    indexer(self.first + line + self.ahead, done // layout.block if layout.block else 0)
                ]
            )
        return native.prefetch(anchor, *reads)

    def _scales(self, weights: Quantized[Ref], line: Index, piece: Index) -> jax.Array:
        """The scale of each lane's codes. A block divides a piece, or a piece divides it."""
        layout, block = self.layout, self.layout.block
        count, row = (
            cdiv(layout.piece, block) if block else 1,
            0 if layout.scaling and layout.scaling.is_uniform else self.first + line,
        )
        start = piece * count // cdiv(block, layout.piece) if block else 0
        scales = weights.scales[indexer(row, span(start, count))].astype(np.float32)
        spread = lax.broadcast_in_dim(scales, (count, layout.lanes // count), [0]).ravel()
        return self._existing(weights, spread, piece)

    def _existing(self, weights: Quantized[Ref], scales: jax.Array, piece: Index) -> jax.Array:
        if weights is self.inputs["interior"]:
            return scales
        return existing(
            scales, steps(self.depth - piece * self.layout.piece, self.layout.piece // len(scales))
        )
