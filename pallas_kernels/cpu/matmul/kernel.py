"""The main loop: every matmul and every convolution pass on CPU.

for each block of the result, in parallel:
  for each stride phase, and each block along k:
    pack the two stages, unless they hold these blocks already
    list where the rows and the segments of k start
    for each partition of rows:             its slice of the left stage stays in L1
      for each batch element, and strip of panels:
        the block product                   the right stage streams from L2, and the next block arrives
        after the last block along k, finish each row of sums and write it

A short sum skips the lists and the call: each panel is multiplied in line, and written from its registers.
Loops along k stop at the array's end, so a NaN is never multiplied by a masking zero.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from pallas_kernels import native
from pallas_kernels.cpu import block_product, tile_product
from pallas_kernels.cpu.block_product import Destination, Factor, Listed, Place, Plain, Tiles
from pallas_kernels.cpu.blocks import Blocked, Coordinates, Span
from pallas_kernels.cpu.call import Call, Kernel
from pallas_kernels.cpu.dynamic import Dynamic, subroutine
from pallas_kernels.cpu.fusion import epilogues
from pallas_kernels.cpu.fusion.prologues import Computed
from pallas_kernels.cpu.matmul import lists, loaders, prepacking, sources
from pallas_kernels.cpu.matmul.loaders import Loader
from pallas_kernels.cpu.matmul.schedule import (
    Grid,
    Operand,
    Point,
    Position,
    Schedule,
    Scheduler,
    blocked,
)
from pallas_kernels.cpu.matmul.sources import Codes
from pallas_kernels.cpu.matmul.stages import PANEL
from pallas_kernels.cpu.matmul.tiling import Tiling
from pallas_kernels.cpu.matmul.writers import Writer
from pallas_kernels.language import loops, summation
from pallas_kernels.language.indices import (
    Condition,
    Index,
    Int32,
    Ref,
    Refs,
    Traced,
    indexer,
    int32,
    is_known,
    minimum,
    span,
    steps,
)
from pallas_kernels.planning.device import NARROWEST_VECTOR
from pallas_kernels.problems import Quantized, dtypes
from pallas_kernels.problems.geometry import round_up


def call(name: str, tiling: Tiling) -> Call:
    """With k split, each output is a stack of partial results."""
    scheduler, axes = Scheduler(tiling), tiling.contraction
    schedule, shape = scheduler.schedule, scheduler.shape()
    inputs: dict[str, Blocked | Quantized[Blocked]] = {}
    scratch, codes = {}, {}
    for stage, operand in ((tiling.lhs, schedule.lhs), (tiling.rhs, schedule.rhs)):
        if operand.comes_packed:
            inputs[prepacking.name(operand.name)] = prepacking.blocked(scheduler, operand)
            continue
        inputs[operand.name], codes[operand.name] = sources.described(scheduler, stage, operand)
        if operand.strips:
            scratch[operand.name] = Blocked.whole([operand.room], operand.dtype)
    if axes.bias:
        inputs["bias"] = blocked(schedule.ending.bias, axes.bias.dtype)
    sums = round_up(tiling.sums, tiling.lanes)
    scratch["sums"] = Blocked.whole([Dynamic(sums)], tiling.accumulator)
    scratch["totals"] = Blocked.whole(
        [Dynamic(sums if tiling.steps > tiling.period else tiling.lanes)], tiling.accumulator
    )
    scratch |= lists.scratch(tiling, schedule)
    for own, array in tile_product.scratch(schedule.partition).items():
        scratch[own] = Blocked.whole(array.shape, array.dtype)
    spans = (
        *[Span.tiled(shape[0], None, "split")] * (tiling.splits > 1),
        *(each.span for each in schedule.ending.dimensions),
    )
    kernel = Kernel(
        Partial(_kernel, schedule, codes, Dynamic(sums // tiling.lanes)),
        Partial(Grid.locate, schedule.grid),
        shape,
        inputs,
        outputs={"result": Blocked(spans, tiling.problem.finishing)},
        lanes=max(tiling.lanes, NARROWEST_VECTOR),
        scratch=scratch,
        sequential=len(axes.phases) + 1,
    )
    kernel = epilogues.with_outputs(kernel, tiling.problem.outputs)
    return Call(name, kernel, flops=2 * math.prod(axes.sizes.values()))


def _kernel(
    schedule: Schedule,
    codes: Mapping[str, Codes | None],
    vectors: Index,
    coordinates: Coordinates,
    inputs: Refs,
    outputs: Refs,
    scratch: Refs,
) -> None:
    grid, point = schedule.grid, schedule.grid.point(coordinates)

    def given(operand: Operand) -> Ref:
        return inputs[prepacking.name(operand.name) if operand.comes_packed else operand.name]

    def loader(operand: Operand) -> Loader:
        source = sources.source(given(operand), codes.get(operand.name), coordinates)
        if operand.name in scratch:
            stage = scratch[operand.name]
            loops.when(
                loaders.is_new(grid, operand, point),
                lambda: loaders.pack(grid, operand, source, stage, point),
            )
            return Loader.of(schedule, operand, Plain(stage), point)
        return Loader.of(schedule, operand, source, point)

    def run_block() -> None:
        lhs, rhs = loader(schedule.lhs), loader(schedule.rhs)
        if dtypes.is_float(schedule.partition.dtype) and not is_known(point.steps, 1):
            sums = scratch["sums"], scratch["totals"], vectors, schedule.partition.lanes
            _bank(*sums, point.step, point.steps, schedule.period)
        writer = Writer(schedule, point, inputs.get("bias"), outputs["result"], inputs.get("upcoming", ()))
        first = int32(0)
        if not schedule.is_short:
            first = _queued(first, point.is_last, [*writer.upcoming, outputs["result"]], is_next=False)
        for operand in (schedule.lhs, schedule.rhs):
            own = given(operand)
            arrays = own.arrays if isinstance(own, Computed) else jax.tree.leaves(own)
            first = _queued(first, operand.is_prefetched > 0, arrays, is_next=True)
        _Block(schedule, point, lhs, rhs, writer, scratch).run(first)

    loops.when(grid.longer is None or point.is_busy, run_block)


def _queued(anchor: Int32, condition: Condition, refs: Sequence[Ref], is_next: bool) -> Int32:
    def queue(anchor: Int32) -> Int32:
        return native.queue(anchor, *(ref[indexer(*[0] * len(ref.shape))] for ref in refs), is_next=is_next)

    return lax.cond(condition, queue, lambda anchor: anchor, anchor)


@subroutine
def _bank(
    sums: Ref, totals: Ref, vectors: Index, lanes: int, step: Index, steps: Index, period: Index
) -> None:
    """Every `period` steps the sums go to compensated totals, which come back to them for the last step."""
    is_due = lax.bitwise_or(step % period == 0, step == steps - 1)

    def bank(i: Index) -> None:
        here, zeros = indexer(span(i * lanes, lanes)), jnp.zeros(lanes, sums.dtype)
        total, lost = summation.two_sum(jnp.where(step == period, zeros, totals[here]), sums[here], zeros)
        totals[here], sums[here] = total, jnp.where(step == steps - 1, total, lost)

    loops.when(lax.bitwise_and(is_due, Traced(int32(step)) >= period), lambda: loops.each(vectors, bank))


class _Rows(NamedTuple):
    """Those of a partition: the first one's number in the block, how many exist, and where each lies."""

    first: Index
    length: Index
    position: Callable[[Index], Position]


class _Block(NamedTuple):
    """The loops inside one block, from the outermost to the innermost. They carry the place of the sums."""

    schedule: Schedule
    point: Point
    lhs: Loader
    rhs: Loader
    writer: Writer
    scratch: Refs

    def run(self, slot: Int32) -> None:
        schedule = self.schedule
        if not (schedule.is_short or schedule.skipped):
            lists.list_segments(schedule, self.point, self.lhs, self.rhs, self.scratch)
        panels = steps(self.point.extents[schedule.grid.n], schedule.panel_width)
        if any(axis == PANEL for strip in schedule.lhs.strips for axis, _ in strip.terms):
            # Each panel has a patch of its own, whose rows then stay in L1 for the next row of windows.
            loops.loop(panels, lambda panel, slot: self._along_m(panel, 1, slot), slot)
        else:
            self._along_m(0, panels, slot)

    def _along_m(self, first_panel: Index, panels: Index, slot: Int32) -> Int32:
        schedule, m = self.schedule, self.schedule.grid.m

        def partitions(count: Index, position: Callable[[Index], Position], slot: Int32) -> Int32:
            def partition(i: Index, slot: Int32) -> Int32:
                first = i * schedule.partition.rows
                length = minimum(count - first, schedule.partition.rows)
                return self._along_n(
                    _Rows(first, length, lambda row: position(first + row)), first_panel, panels, slot
                )

            return loops.loop(steps(count, schedule.partition.rows), partition, slot)

        def along_last(outer: Position, slot: Int32) -> Int32:
            return partitions(self.point.extents[m[-1]], lambda row: {**outer, m[-1]: row}, slot)

        if "rows" in self.scratch:
            return partitions(*lists.list_rows(schedule, self.point, self.lhs, self.scratch), slot)
        return lists.walk(self.point, m[:-1], along_last, slot) if m else partitions(1, lambda _: {}, slot)

    def _along_n(self, rows: _Rows, first_panel: Index, panels: Index, slot: Int32) -> Int32:
        schedule, grid = self.schedule, self.schedule.grid
        if schedule.skipped:
            relist = functools.partial(
                lists.list_segments, schedule, self.point, self.lhs, self.rhs, self.scratch
            )
            loops.when(lax.bitwise_or(rows.first == 0, schedule.skips > 0), lambda: relist(rows.position))

        def along_batch(element: Index, slot: Int32) -> Int32:
            def from_panel(done: Index, slot: Int32) -> Int32:
                panel = first_panel + done
                corner = {axis: element * grid.axes[axis].unit for axis in grid.batch[-1:]}
                corner[grid.n] = panel * schedule.panel_width
                own = rows._replace(position=lambda row: {**rows.position(row), **corner})
                factors = self.lhs.factor(element, panel), self.rhs.factor(element, panel)
                if schedule.is_short:
                    return self._short(own, *factors, slot)
                return self._long(own, *factors, minimum(panels - done, schedule.strip), slot)

            return (
                loops.loop(panels, from_panel, slot)
                if schedule.is_short
                else loops.strided(panels, schedule.strip, from_panel, slot)
            )

        return loops.loop(
            lists.tiles(grid, self.point, grid.batch[-1]) if grid.batch else 1, along_batch, slot
        )

    def _short(self, rows: _Rows, lhs: Factor, rhs: Factor, anchor: Int32) -> Int32:
        """A short sum takes too little time for lists, or for sums in memory."""
        schedule, partition, (*outer, inner) = self.schedule, self.schedule.partition, self.schedule.grid.k
        positions = self._positions(rows)
        for position in positions:
            anchor = self.writer.prefetch(position, anchor)
        anchor = native.prefetch_queued(anchor, int32(schedule.lines))
        places = [list(map(operator.add, lhs.start, place)) for place in self._places(rows)]

        def add(taps: Position, tiles: Tiles) -> Tiles:
            moves = self.lhs.along_k(taps), self.rhs.along_k(taps)
            return block_product.along(partition, tiles, lhs, rhs, places, self.point.extents[inner], *moves)

        tiles = self._scaled(lists.walk(self.point, outer, add, self._initial(rows, 0, 0)), rhs)
        for position, sums in zip(
            positions, jnp.split(block_product.flattened(partition, tiles), partition.rows), strict=True
        ):
            self.writer.write(position, sums)
        return anchor

    def _long(self, rows: _Rows, lhs: Factor, rhs: Factor, panels: Index, slot: Int32) -> Int32:
        schedule, partition, n = self.schedule, self.schedule.partition, self.schedule.grid.n
        segments = Listed(self.scratch["segments"], 0, Traced(self.scratch["count"][int32(0)]))
        sums, length = Destination(self.scratch["sums"], Traced(slot), self.point.step), partition.row_length
        loops_along = segments, schedule.run, panels, sums
        if schedule.inlines:
            first = functools.partial(self._initial, rows)
            block_product.multiply(partition, lhs, rhs, self._places(rows), *loops_along, first, self._scaled)
        elif partition.on_tiles:
            assert isinstance(rhs.source, Plain)
            right = tile_product.Panels(rhs.source.ref, rhs.start[0], rhs.beyond[0], schedule.rhs.size)
            worker = tile_product.Worker.of(partition, self.scratch)
            tile_product.tile_product(worker, lhs, right, self._listed(rows), segments, panels, sums)
        else:
            block_product.block_product(partition, lhs, rhs, self._listed(rows), *loops_along)

        def write_row(row: Index) -> None:
            position = rows.position(row)

            def write(panel: Index) -> None:
                own = sums.ref[indexer(span(sums.start + (panel * partition.rows + row) * length, length))]
                self.writer.write({**position, n: position[n] + panel * schedule.panel_width}, own)

            loops.each(panels, write)

        loops.each(Traced(lax.select(self.point.is_last, int32(rows.length), int32(0))), write_row)
        return int32(sums.start + schedule.advance * panels)

    def _positions(self, rows: _Rows) -> list[Position]:
        """Past the last row a partition repeats it, unless its rows lie at offsets that are worth knowing."""
        numbers = range(self.schedule.partition.rows)
        return [
            rows.position(minimum(row, rows.length - 1) if row and self.schedule.repeats else row)
            for row in numbers
        ]

    def _places(self, rows: _Rows) -> list[Place]:
        """In the left factor."""
        m, count = self.schedule.grid.m, self.schedule.partition.rows
        if "rows" in self.scratch:
            return list(map(self._listed(rows).row, range(count)))
        return [self.lhs.move({axis: position[axis] for axis in m}) for position in self._positions(rows)]

    def _listed(self, rows: _Rows) -> Listed:
        return Listed(self.scratch["rows"], rows.first, self.schedule.partition.rows)

    def _initial(self, rows: _Rows, panel: Index, adds: Index) -> Tiles:
        partition, n = self.schedule.partition, self.schedule.grid.n
        if not self.schedule.ending.bias_first:
            return partition.zeros()
        positions = [rows.position(minimum(row, rows.length - 1)) for row in range(partition.rows)]
        biases = [
            self.writer.bias({**each, n: each[n] + panel * self.schedule.panel_width}) for each in positions
        ]
        return [
            list(jnp.where(adds == 0, bias, jnp.zeros_like(bias)).reshape(-1, partition.lanes))
            for bias in biases
        ]

    def _scaled(self, tiles: Tiles, rhs: Factor) -> Tiles:
        """If the right factor gave its codes without their scales."""
        if not (isinstance(rhs.source, sources.Unpacking) and rhs.source.part == "numbers"):
            return tiles
        only_scales = rhs._replace(source=rhs.source._replace(part="scales"))
        scales = [only_scales.tile(rhs.start, column) for column in range(self.schedule.partition.columns)]
        return [list(map(lax.mul, row, scales)) for row in tiles]
