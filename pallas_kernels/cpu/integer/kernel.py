"""The integer product's main loop.

for each block of the result, in parallel:
  for each tap, and each block along the depth:       the next block's codes arrive meanwhile
    for each strip, and each piece:
      stage the codes and their scales
      for each partition of rows:
        if it folds, round the rows times the scales of each span of columns
        for each panel, and each group:
          the block product, in int32
          add that, times both scales, to the sums
  put the sums in order, and write them

The codes are read once for each block of rows, and a few rows are one block.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import native
from pallas_kernels.cpu import block_product
from pallas_kernels.cpu.block_product import Factor, Plain
from pallas_kernels.cpu.blocks import Coordinates
from pallas_kernels.cpu.integer import staging
from pallas_kernels.cpu.integer.layout import WORD, Layout
from pallas_kernels.cpu.integer.rounding import Rounding, existing
from pallas_kernels.cpu.integer.staging import Corner, Stager
from pallas_kernels.language import loops
from pallas_kernels.language.indices import (
    Index,
    Ref,
    Refs,
    Traced,
    extent,
    indexer,
    int32,
    minimum,
    span,
    steps,
)
from pallas_kernels.problems import Quantized, dtypes

# Folded activations are so many times too large, so that none is flushed where its product would not be.
_LIFT = np.float32(2**7)


class Axis(NamedTuple):
    size: Index
    block: Index


class Schedule(NamedTuple):
    """The sizes that the kernel gets.

    Attributes:
      last_tap, last_step: those of the grid's two sequential axes.
      staging_lines, panel_lines: the cache lines to prefetch in each step of staging, and before each panel.
    """

    rows: Axis
    columns: Axis
    depth: Axis
    last_tap: Index
    last_step: Index
    staging_lines: Index
    panel_lines: Index


def kernel(
    layout: Layout,
    schedule: Schedule,
    finishing: np.dtype,
    coordinates: Coordinates,
    inputs: Refs,
    outputs: Refs,
    scratch: Refs,
) -> None:
    """Runs one block. The bias is added in the dtype `finishing`."""
    axes = {"rows": schedule.rows, "columns": schedule.columns, "depth": schedule.depth}
    starts = [coordinates[name] * axis.block for name, axis in axes.items()]
    rows, columns, depth = (
        extent(axis.size, start, axis.block) for axis, start in zip(axes.values(), starts, strict=True)
    )
    strips, sums, result = steps(columns, layout.strip), scratch["sums"], outputs["result"]
    lines = steps(rows, layout.partition.rows) * layout.partition.rows

    def clear(strip: Index, row: Index) -> None:
        sums[indexer(strip, row)] = jnp.zeros(layout.strip, np.float32)

    def multiply(strip: Index, piece: Index) -> None:
        inside = piece * layout.piece, strip * layout.strip
        corners = (Corner(own, start + own) for own, start in zip(inside, starts[:0:-1], strict=True))
        stager = Stager(
            layout, inputs["interior"], next(corners), next(corners), minimum(depth - inside[0], layout.piece)
        )
        _Stage(layout, schedule, stager, inputs, scratch, strip).run(starts[0], rows, columns - inside[1])

    def write(row: Index, strip: Index) -> None:
        here = span(strip * layout.strip, layout.strip)
        values = staging.in_order(layout, sums[indexer(strip, row)]).astype(finishing)
        if "bias" in inputs:
            values += inputs["bias"][indexer(here)].astype(finishing)
        result[indexer(row, here)] = values.astype(result.dtype)

    is_first = (coordinates["tap"] == 0) & (coordinates["depth"] == 0)
    is_last = (coordinates["tap"] == schedule.last_tap) & (coordinates["depth"] == schedule.last_step)
    loops.when(
        is_first, lambda: loops.each(strips, lambda strip: loops.each(lines, functools.partial(clear, strip)))
    )
    upcoming = [ref[indexer(0, 0)] for ref in jax.tree.leaves(inputs["upcoming_weights"])]
    count = Traced(native.queue(int32(strips), *upcoming, is_next=True))
    loops.each(
        count, lambda strip: loops.each(steps(depth, layout.piece), functools.partial(multiply, strip))
    )
    loops.when(
        is_last, lambda: loops.each(rows, lambda row: loops.each(strips, functools.partial(write, row)))
    )


@dataclasses.dataclass(frozen=True)
class _Stage:
    """One piece of one strip."""

    layout: Layout
    schedule: Schedule
    stager: Stager
    inputs: Refs
    scratch: Refs
    strip: Index

    def run(self, first_row: Index, rows: Index, columns: Index) -> None:
        """Multiplies the block's rows. So many `columns` are left in it, from this strip on."""
        layout, height = self.layout, self.layout.partition.rows
        if layout.is_ragged:
            is_inside = (self.stager.terms == layout.piece) & (columns >= layout.strip)
            lax.cond(
                is_inside, lambda: self._fill(self.inputs["interior"]), lambda: self._fill(self.inputs["w"])
            )
        else:
            self._fill(self.inputs["interior"])

        def source(row: Index) -> Index:
            """Past the last row, a partition repeats it."""
            row = minimum(row, rows - 1)
            return (
                Traced(self.inputs["sources"][indexer(row)]) if "sources" in self.inputs else first_row + row
            )

        def partition(row: Index, _: None) -> None:
            self._multiply(row, [source(row + i) for i in range(height)], minimum(columns, layout.strip))

        loops.strided(rows, height, partition, None)

    def _fill(self, weights: Quantized[Ref]) -> None:
        stager = self.stager._replace(weights=weights)
        stager.codes(
            self.scratch["codes"],
            lambda anchor: native.prefetch_queued(anchor, int32(self.schedule.staging_lines)),
        )
        stager.scales(self.scratch["scales"])

    def _multiply(self, row: Index, sources: Sequence[Index], columns: Index) -> None:
        layout, pieces, width = self.layout, self.inputs["pieces"], self.layout.partition.row_length
        piece = self.stager.depth.whole // layout.piece

        def fold(number: Index) -> None:
            scales = self.scratch["scales"][indexer(number)] * _LIFT
            scales = existing(scales, self.stager.terms) if layout.is_ragged else scales

            def round_row(i: Index) -> None:
                values = pieces[indexer(piece, Traced(self.scratch["sources"][indexer(i)]))] * scales
                Rounding.of(layout).store(values, self.scratch["folded"], 0, i)

            loops.each(len(sources), round_row)
            places = [(0, i) for i in range(len(sources))]
            first = number * layout.span
            loops.each(
                layout.span // width,
                lambda i: self._panel(self.scratch["folded"], places, row, first + i * width),
            )

        if layout.folds:
            for i, source in enumerate(sources):
                self.scratch["sources"][indexer(i)] = jnp.asarray(int32(source))
            loops.each(steps(columns, layout.span), fold)
        else:
            places = [(piece, source) for source in sources]
            # Shuffled columns may lie in any panel.
            count = layout.strip // width if layout.sums_lines else steps(columns, width)
            loops.each(count, lambda i: self._panel(pieces, places, row, i * width))

    def _panel(self, rounded: Ref, places: Sequence[tuple[Index, Index]], row: Index, column: Index) -> None:
        layout, partition, rounding = self.layout, self.layout.partition, Rounding.of(self.layout)
        lanes, words, instruction = layout.lanes, layout.group // WORD, layout.instruction
        lhs = Factor(Plain(rounded), (0, 0, 0), (0, 0, 1), None, (0, 0, 0), {}, (), dtypes.INT32)
        rhs = Factor(
            Plain(self.scratch["codes"]),
            (0, column),
            (1, 0),
            (0, lanes),
            (0, 0),
            {1: lanes},
            (lanes,),
            dtypes.INT32,
        )

        def add_group(group: Index) -> None:
            def entry(place: tuple[Index, Index], first: int) -> jax.Array:
                return jnp.broadcast_to(rounded[indexer(*place, first + group)], lanes)

            starts = [entry(place, rounding.starts) for place in places]
            is_whole = instruction.sums == "int32"
            tiles = [[start] * partition.columns for start in starts] if is_whole else partition.zeros()
            rows, first = [(*place, 0) for place in places], group * words
            tiles = block_product.along(partition, tiles, lhs, rhs, rows, words, (0, 0, first), (first, 0))
            vectors = [span(column + j * lanes, lanes) for j in range(partition.columns)]
            scales = [
                1 / _LIFT
                if layout.folds
                else self.scratch["scales"][indexer(group * layout.group // layout.span, own)]
                for own in vectors
            ]
            for i, (place, start, own) in enumerate(zip(places, starts, tiles, strict=True)):
                factor = lax.bitcast_convert_type(entry(place, rounding.scales), np.float32)
                for tile, scale, vector in zip(own, scales, vectors, strict=True):
                    exact = tile if is_whole else native.byte_sums(instruction, tile) + start
                    # In this order nothing overflows or is flushed, unless the result would be.
                    self.scratch["sums"][indexer(self.strip, row + i, vector)] += (
                        exact.astype(np.float32) * scale * factor
                    )

        groups = steps(self.stager.terms, layout.group)
        loops.each(Traced(native.prefetch_queued(int32(groups), int32(self.schedule.panel_lines))), add_group)
