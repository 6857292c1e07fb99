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

The codes are read once for each block of rows. A few rows take `[depth, columns]` straight from the
interleaving, and `[columns, depth]` as `along_lines.py` does.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import native
from pallas_kernels.cpu import block_product
from pallas_kernels.cpu.block_product import Factor, Plain
from pallas_kernels.cpu.blocks import Coordinates
from pallas_kernels.cpu.integer import along_lines, staging
from pallas_kernels.cpu.integer.layout import WORD, Layout
from pallas_kernels.cpu.integer.rounding import LIFT, Rounding, existing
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
    maximum,
    minimum,
    span,
    steps,
)
from pallas_kernels.problems import dtypes
from pallas_kernels.support.compat.private import Slice


class Axis(NamedTuple):
    size: Index
    block: Index


class Schedule(NamedTuple):
    """The sizes that the kernel gets.

    Attributes:
      taps, steps: the grid's two sequential axes. The last split may have steps with nothing left to add.
      reading_lines, panel_lines: the cache lines to prefetch as codes are read, and before each panel.
      ahead: where the lanes run along the depth, the lines between one that is read and one prefetched.
    """

    rows: Axis
    columns: Axis
    depth: Axis
    taps: Index
    steps: Index
    reading_lines: Index
    panel_lines: Index
    ahead: Index


def locate(steps: Index, ids: Sequence[Traced]) -> Coordinates:
    at: dict[str, Index] = dict(zip(("split", "rows", "columns", "tap", "step"), ids, strict=True))
    return at | {"depth": at["split"] * steps + at["step"]}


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
        sums[indexer(strip, row)] = jnp.zeros(layout.strip, sums.dtype)

    def multiply(strip: Index, piece: Index) -> None:
        inside = piece * layout.piece, strip * layout.strip
        corners = (Corner(own, start + own) for own, start in zip(inside, starts[:0:-1], strict=True))
        stager = Stager(
            layout, inputs["interior"], next(corners), next(corners), minimum(depth - inside[0], layout.piece)
        )
        stage = _Stage(
            layout, schedule, stager, inputs, scratch, strip, minimum(columns - inside[1], layout.strip)
        )
        stage.run(rows, sources)

    def sources(first: Index) -> list[Index]:
        """The rows of the activations that a partition reads. Past the last, it repeats that."""
        own = [
            first + i if layout.streams else minimum(first + i, rows - 1)
            for i in range(layout.partition.rows)
        ]
        return [
            Traced(inputs["sources"][indexer(row)]) if "sources" in inputs else starts[0] + row for row in own
        ]

    def write(row: Index, strip: Index) -> None:
        here = span(strip * layout.strip, layout.strip)
        values = staging.in_order(layout, sums[indexer(strip, row)]).astype(finishing)
        if "bias" in inputs:
            values += jnp.where(coordinates["split"] == 0, inputs["bias"][indexer(here)].astype(finishing), 0)
        result[indexer(row, here)] = values.astype(result.dtype)

    is_first = (coordinates["tap"] == 0) & (coordinates["step"] == 0)
    is_last = (coordinates["tap"] == schedule.taps - 1) & (coordinates["step"] == schedule.steps - 1)
    loops.when(
        is_first, lambda: loops.each(strips, lambda strip: loops.each(lines, functools.partial(clear, strip)))
    )
    if layout.sums_lanes:
        own = along_lines.Program(
            layout, inputs, scratch, starts[1], columns, depth, sources(0), schedule.ahead
        )
        loops.each(strips, own.add_strip)
    else:
        upcoming = [ref[indexer(0, 0)] for ref in jax.tree.leaves(inputs["upcoming_weights"])]
        count, pieces = (
            Traced(native.queue(int32(strips), *upcoming, is_next=True)),
            steps(depth, layout.piece),
        )
        loops.each(count, lambda strip: loops.each(pieces, functools.partial(multiply, strip)))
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
    columns: Index

    def run(self, rows: Index, sources: Callable[[Index], Sequence[Index]]) -> None:
        layout = self.layout

        def read(name: str) -> None:
            own = dataclasses.replace(self, stager=self.stager._replace(weights=self.inputs[name]))
            if layout.scaling:
                own.stager.scales(self.scratch["scales"])
            if layout.streams:
                own._multiply(0, sources(0))
            else:
                own.stager.codes(self.scratch["codes"], self._prefetch)

        if any(layout.is_ragged):
            is_inside = (self.stager.terms == layout.piece) & (self.columns == layout.strip)
            lax.cond(is_inside, lambda: read("interior"), lambda: read("w"))
        else:
            read("interior")
        if not layout.streams:
            loops.strided(rows, layout.partition.rows, lambda row, _: self._multiply(row, sources(row)), None)

    def _prefetch(self, anchor: jax.Array) -> jax.Array:
        return native.prefetch_queued(anchor, int32(self.schedule.reading_lines))

    def _multiply(self, row: Index, sources: Sequence[Index]) -> None:
        layout, pieces, width = self.layout, self.inputs["pieces"], self.layout.partition.row_length
        piece, columns = self.stager.depth.whole // layout.piece, self.columns

        def fold(number: Index) -> None:
            scales = self.scratch["scales"][indexer(number)] * LIFT
            scales = existing(scales, self.stager.terms) if layout.is_ragged[0] else scales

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
        lanes, words, instruction = partition.lanes, layout.group // WORD, layout.instruction
        lhs = Factor(Plain(rounded), (0, 0, 0), (0, 0, 1), None, (0, 0, 0), {}, (), dtypes.INT32)
        rhs = Factor(
            self.stager if layout.streams else Plain(self.scratch["codes"]),
            (0, column),
            (1, 0),
            (0, lanes),
            (0, 0),
            {1: lanes},
            (lanes,),
            dtypes.INT32,
        )

        prefetch = (lambda _, anchor: self._prefetch(anchor)) if layout.streams else None

        def add_group(record: Index, group: Index) -> None:
            def entry(place: tuple[Index, Index], first: int) -> jax.Array:
                return jnp.broadcast_to(rounded[indexer(*place, record + first + group)], lanes)

            starts = [entry(place, rounding.starts) for place in places]
            is_whole = instruction.sums == "int32"
            tiles = [[start] * partition.columns for start in starts] if is_whole else partition.zeros()
            rows, first = [(*place, record) for place in places], group * words
            tiles = block_product.along(
                partition, tiles, lhs, rhs, rows, words, (0, 0, first), (first, 0), prefetch
            )
            vectors = [span(column + j * lanes, lanes) for j in range(partition.columns)]
            scales = [self._scales(group, vector) for vector in vectors]
            for i, (place, start, own) in enumerate(zip(places, starts, tiles, strict=True)):
                factor = lax.bitcast_convert_type(entry(place, rounding.scales), np.float32)
                for tile, scale, vector in zip(own, scales, vectors, strict=True):
                    exact = tile if is_whole else native.byte_sums(instruction, tile) + start
                    # In this order nothing overflows or is flushed, unless the result would be.
                    added = exact if scale is None else exact.astype(np.float32) * scale * factor
                    self.scratch["sums"][indexer(self.strip, row + i, vector)] += added

        groups = steps(self.stager.terms, layout.group)
        counts: list[Index] = [
            Traced(rounded[indexer(*place, rounding.records)]) for place in places if layout.refines
        ]
        records = native.prefetch_queued(
            int32(functools.reduce(maximum, counts or [1])), int32(self.schedule.panel_lines)
        )
        loops.each(
            Traced(records),
            lambda number: loops.each(groups, functools.partial(add_group, number * rounding.record)),
        )

    def _scales(self, group: Index, columns: Index | Slice) -> jax.typing.ArrayLike | None:
        """What the weights' side multiplies a group's sums by."""
        layout = self.layout
        if not layout.scaling or layout.folds:
            return 1 / LIFT if layout.folds else None
        return self.scratch["scales"][indexer(group * layout.group // layout.span, columns)]
