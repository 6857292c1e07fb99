"""A blueprint laid over a contraction: the block on each axis, and the layout of the two stages."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from pallas_kernels.cpu.matmul import stages
from pallas_kernels.cpu.matmul.stages import COLUMN, PANEL, PART, WORD, Run, Stage
from pallas_kernels.language import summation
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import CACHE_LINE, NARROWEST_VECTOR
from pallas_kernels.problems import Array, Product, dtypes
from pallas_kernels.problems.contraction import Contraction, Dim, Dims, View, contract, is_tap
from pallas_kernels.problems.geometry import cdiv, round_up

# In partitions. It bounds the code of the inner loop.
_MAX_UNROLL = 16
# Finding the taps that read only padding pays once a partition of rows takes this many micro-kernel steps.
_WORTH_SKIPPING = 1024
# With fewer multiply-adds to each cache line, memory is busy all the time, and prefetching only adds work...
_TILES_TO_HIDE_A_LINE = 24
# ...unless the block is more stretches of memory than the hardware's own prefetcher follows.
_TILES_TO_HIDE_A_SCATTERED_LINE = 4
STREAMS = 8  # Those that it follows.
# So many prefetches at its start do not hold a partition up. More are spread over its trips, a few at a time.
_LINES_AT_THE_START, _LINES_IN_A_BURST = 12, 4
# A right stage that is kept from block to block is not prefetched. Under so many rows, the wait is small.
MANY_ROWS = 512


@dataclasses.dataclass(frozen=True, eq=False)
class Tiling:
    problem: Product
    blueprint: Blueprint

    @functools.cached_property
    def contraction(self) -> Contraction:
        return contract(self.problem)

    @functools.cached_property
    def accumulator(self) -> np.dtype:
        return self.problem.accumulator

    # The tile and the partition.

    @functools.cached_property
    def lanes(self) -> int:
        tile = self.blueprint.tile
        return tile.n if tile.n > 1 else tile.k

    @functools.cached_property
    def depth(self) -> int:
        """The products that one instruction adds to each lane."""
        return self.blueprint.tile.n * self.blueprint.tile.k // self.lanes

    @functools.cached_property
    def lane_axis(self) -> str:
        axes = self.contraction
        if self.blueprint.across_groups:
            return axes.batch[-1]
        return axes.k[-1] if self.blueprint.tile.n < self.lanes else axes.n

    def unit(self, axis: str) -> int:
        """The elements of `axis` in one tile."""
        if axis == self.lane_axis:
            return self.lanes
        return self.depth if axis == self.contraction.k[-1] else 1

    @property
    def panel_width(self) -> int:
        return self.blueprint.partition.n * self.unit(self.contraction.n)

    @property
    def unroll(self) -> int:
        """The tiles along k in one trip of the inner loop."""
        blueprint = self.blueprint
        tiles = blueprint.partition.k * (min(blueprint.stage.k, _MAX_UNROLL) if blueprint.unroll else 1)
        return min(tiles, self.volume(self.contraction.k[-1:]))

    # The block.

    @functools.cached_property
    def blocks(self) -> dict[str, int]:
        """The elements of each axis in one block."""
        axes, blueprint = self.contraction, self.blueprint
        blocks = dict.fromkeys(axes.batch, 1)
        blocks |= self._box(axes.m, blueprint.block.m) | self._box(axes.k, blueprint.block.k)
        blocks[axes.n] = min(
            blueprint.stage.n * self.panel_width, round_up(axes.sizes[axes.n], self.panel_width)
        )
        for axis in axes.batch[-1:]:
            blocks[axis] = round_up(min(blueprint.batch, axes.sizes[axis]), self.unit(axis))
        return blocks

    def _box(self, axes: Sequence[str], budget: int) -> dict[str, int]:
        """Blocks that hold at most `budget` elements together, filled from the innermost axis.

        Taps go before all but a cache line of the channels, since every further tap reuses the same patch.
        """
        sizes, blocks = self.contraction.sizes, {}
        for axis in reversed(axes):
            size, room = round_up(sizes[axis], self.unit(axis)), budget
            taps = math.prod(sizes[other] for other in axes if is_tap(other))
            if axis == axes[-1] and not is_tap(axis) and taps > 1 and budget < size * taps:
                line = max(CACHE_LINE // self.accumulator.itemsize, self.unit(axis))
                room = min(budget, max(line, budget // taps // line * line))
            blocks[axis] = min(size, room) if axis == axes[-1] else cdiv(size, cdiv(size, room))
            budget //= blocks[axis]
        return blocks

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        """The blocks along each axis."""
        return {axis: cdiv(size, self.blocks[axis]) for axis, size in self.contraction.sizes.items()}

    def count(self, axes: Sequence[str]) -> int:
        return math.prod(self.counts[axis] for axis in axes)

    def volume(self, axes: Sequence[str]) -> int:
        """The tiles in one block along `axes`."""
        return math.prod(self.blocks[axis] // self.unit(axis) for axis in axes)

    @property
    def partitions(self) -> tuple[int, int, int]:
        """The partitions in one block: along m, the batch and n."""
        axes = self.contraction
        rows = cdiv(self.volume(axes.m), self.blueprint.partition.m)
        return rows, self.volume(axes.batch), self.blocks[axes.n] // self.panel_width

    @functools.cached_property
    def phases(self) -> list[int]:
        """The stride phases along each axis that has any."""
        return [min(window.stride, window.size) for window in self.contraction.phases.values()]

    @property
    def splits(self) -> int:
        return self.blueprint.split_k

    @property
    def steps(self) -> int:
        """The blocks along k that one program adds up, at most."""
        return cdiv(self.count(self.contraction.k), self.splits)

    @functools.cached_property
    def outer_axes(self) -> tuple[str, ...]:
        """Those along which programs lie, as a thread walks them: in the order that packs less."""
        axes = self.contraction

        def packing(order: tuple[str, ...]) -> float:
            return sum(self._span(view) / self._sharers(view, order) for view in (axes.lhs, axes.rhs))

        n_first, m_first = (*axes.batch, *axes.m, axes.n), (*axes.batch, axes.n, *axes.m)
        has_many_rows = math.prod(axes.sizes[axis] for axis in axes.m) >= MANY_ROWS
        return min(n_first, m_first, key=packing) if has_many_rows else n_first

    # What the main loop may leave out.

    def sharers(self, view: View) -> int:
        """How many programs in a row have one and the same block of an operand, and no other."""
        return self._sharers(view, self.outer_axes)

    def _sharers(self, view: View, order: Sequence[str]) -> int:
        if self.steps > 1 or any(dim.shift for dim in view.dims):
            return 1
        others = itertools.takewhile(
            lambda axis: self.counts[axis] == 1 or axis not in view.axes, reversed(order)
        )
        return self.count(tuple(others))

    @functools.cached_property
    def shares_phases(self) -> bool:
        """Whether the left stage is packed once for all stride phases, with room for their shifts.

        That cannot be the weights, of which each phase has other taps.
        """
        view, is_packed = self.contraction.lhs, self.blueprint.lhs_order != "unpacked"
        if not (self.contraction.phases and view.name == "y" and self.steps == 1 and is_packed):
            return False
        runs = (run for run in self._runs(view) if view.dims[run.dim].shift)
        return all(run.step == 1 and run.terms == view.dims[run.dim].terms for run in runs)

    @functools.cached_property
    def rows_are_regular(self) -> bool:
        """Whether the rows of every partition lie at the same offsets from its first."""
        rows = self.blueprint.partition.m
        for axis in reversed(self.contraction.m):
            if self.blocks[axis] % rows == 0:
                return True
            if rows % self.blocks[axis]:
                return False
            rows //= self.blocks[axis]
        return rows == 1

    @functools.cached_property
    def skipped(self) -> dict[str, Dim]:
        """The outer summed axes whose loops leave out padding, with the dimension that has it."""
        axes, found = self.contraction, {}
        work = self.volume(axes.k) * self.volume(axes.batch) * self.blocks[axes.n] // self.panel_width
        for dim in axes.lhs.dims if work >= _WORTH_SKIPPING and not self.problem.multiplies_padding else ():
            summed = [axis for axis, _ in dim.terms if axis not in axes.m]
            if len(summed) == 1 and summed[0] in axes.k[:-1] and axes.pads(dim):
                found[summed[0]] = dim
        return found

    @functools.cached_property
    def scales_sums(self) -> bool:
        """Whether a block's sums are scaled, in place of each value of a quantized right operand.

        That saves one operation in five. It needs one scale all along the block's k, and values that are not
        rounded to a half type.
        """
        axes = self.contraction
        if not axes.rhs.stored or self.rhs.is_packed or self.lane_axis != axes.n or self.blueprint.bias_first:
            return False
        along_k = [dim for dim in axes.rhs.stored.scales if dim.axis in axes.k]
        return axes.rhs.dtype == self.accumulator and all(
            dim.per % self.blocks[dim.axis] == 0 for dim in along_k
        )

    # The working memory.

    @functools.cached_property
    def scratch(self) -> dict[str, Array]:
        """The packed stages, the sums that are carried along k, and over very many blocks their totals."""
        both = {"lhs": self.lhs, "rhs": self.rhs}
        scratch = {side: Array(stage.shape, stage.dtype) for side, stage in both.items() if stage.is_packed}
        if self.steps > 1:
            lanes = 1 if self.lane_axis in self.contraction.k else self.lanes
            partition = self.blueprint.partition
            scratch["sums"] = Array((*self.partitions, partition.m * partition.n * lanes), self.accumulator)
        if self.steps > summation.SHORT_RUN and dtypes.is_float(self.accumulator):
            scratch["totals"] = scratch["sums"]
        return scratch

    @functools.cached_property
    def scratch_bytes(self) -> int:
        """What every step works on. The totals are left out, since they are seldom touched."""
        return sum(array.nbytes for name, array in self.scratch.items() if name != "totals")

    @functools.cached_property
    def lhs(self) -> Stage:
        """A patch of the operand, with its padding, in which windows overlap as they do in the operand."""
        axes, order = self.contraction, self.blueprint.lhs_order
        inner = {"row_major": axes.k[-1:], "column_major": axes.m[-1:]}.get(order or "", ())

        def nesting(run: Run) -> tuple[bool, bool]:
            has_lanes = any(self.unit(axis) > 1 for axis, _ in run.terms)
            return has_lanes, any(axis in inner for axis, _ in run.terms)

        view, runs = axes.lhs, self._runs(axes.lhs)
        if self.shares_phases:
            runs = [run._replace(extent=run.extent + view.dims[run.dim].slack) for run in runs]
        stage = self._stage(view, sorted(runs, key=nesting), order != "unpacked")
        return dataclasses.replace(stage, holds_shifts=True) if self.shares_phases else stage

    @functools.cached_property
    def rhs(self) -> Stage:
        """Panels, each read from end to end by one partition. Row-major order interleaves them.

        Where windows slide along n, as in a signal of one channel, it is a patch like the left stage.
        """
        axes, order = self.contraction, self.blueprint.rhs_order
        runs = self._runs(axes.rhs)
        if self.lane_axis == axes.n and order != "unpacked" and not any(map(self._slides_along_n, runs)):
            runs = stages.split(runs, axes.n, PANEL, COLUMN, self.panel_width)
        if self.depth > 1:
            runs = stages.split(runs, axes.k[-1], WORD, PART, self.depth)
        across, down = (PANEL, axes.n), (*axes.k, WORD)
        nesting = [
            *axes.batch,
            *((*down, *across) if order == "row_major" else (*across, *down)),
            COLUMN,
            PART,
        ]
        runs.sort(key=lambda run: (self.lane_axis in dict(run.terms), nesting.index(run.terms[-1][0])))
        return self._stage(axes.rhs, runs, order != "unpacked")

    @functools.cached_property
    def slides_along_n(self) -> bool:
        return any(map(self._slides_along_n, self.rhs.runs))

    def _slides_along_n(self, run: Run) -> bool:
        return len(run.terms) > 1 and self.contraction.n in dict(run.terms)

    def lines(self, stage: Stage) -> int:
        """The cache lines that one block spans, in all the arrays that give its operand."""
        return cdiv(stage.nbytes, CACHE_LINE) if self.comes_packed(stage) else self.lines_in_place(stage)

    def lines_in_place(self, stage: Stage) -> int:
        stored, head = stage.view.stored, self.problem.burden(stage.view.name)
        bits = stored.quantization.bits if stored else 8 * stage.view.dtype.itemsize
        return cdiv(stage.span * bits, 8 * CACHE_LINE) * (max(head.arrays, 1) if head else 1)

    @functools.cached_property
    def fetched_early(self) -> list[Stage]:
        """Those whose next block is prefetched: it is another, and has no gaps that go unread."""

        def is_worth_it(stage: Stage) -> bool:
            is_dense = 2 * stage.size > stage.span or self.comes_packed(stage)
            return is_dense and self.count(stage.view.axes) > 1 and self.sharers(stage.view) == 1

        stages = list(filter(is_worth_it, (self.lhs, self.rhs)))
        is_scattered = any(self.stretches(stage.dims) > STREAMS for stage in stages)
        enough = _TILES_TO_HIDE_A_SCATTERED_LINE if is_scattered else _TILES_TO_HIDE_A_LINE
        tiles = self.volume(tuple(self.contraction.sizes))
        return stages if tiles >= enough * sum(map(self.lines, stages)) else []

    @functools.cached_property
    def trips(self) -> int:
        """The whole trips of the inner loop in one block."""
        *outer, inner = self.contraction.k
        return math.prod(self.partitions) * self.volume(outer) * (self.volume([inner]) // self.unroll)

    @functools.cached_property
    def fetching_period(self) -> int | None:
        """Every so many trips prefetch a share of the next block; with None, each partition's start."""
        lines = sum(map(self.lines, self.fetched_early))
        if lines <= _LINES_AT_THE_START * math.prod(self.partitions):
            return None
        return 1 << max((self.trips * _LINES_IN_A_BURST // lines).bit_length() - 1, 0)

    @property
    def shares(self) -> int:
        """Into how many the next block is cut."""
        return cdiv(self.trips, self.fetching_period) if self.fetching_period else math.prod(self.partitions)

    def stretches(self, dims: Dims) -> int:
        """The separate stretches of memory in one block."""
        stretches, is_whole = 1, True
        for dim in reversed(dims):
            first, last = dim.reach(self.blocks)
            length = min(last - first + 1, dim.size)
            stretches *= 1 if is_whole else length
            is_whole = is_whole and length == dim.size
        return stretches

    def comes_packed(self, stage: Stage) -> bool:
        """Whether the main loop is given an array of stages in place of the operand."""
        return self.is_prepacked(stage) or self.is_shared(stage)

    def is_shared(self, stage: Stage) -> bool:
        return stage is self.rhs and self.blueprint.shared_packing and not self.is_prepacked(stage)

    def is_prepacked(self, stage: Stage) -> bool:
        """A constant is, unless its stages would be larger: for their dtype, or since windows overlap."""
        return (
            stage.view.name in self.problem.constants
            and stage.is_packed
            and stage.dtype == stage.view.dtype
            and all(dim.terms and dim == self.contraction.plain(dim.axis) for dim in stage.dims)
        )

    def _span(self, view: View) -> int:
        return math.prod(last - first + 1 for first, last in (dim.reach(self.blocks) for dim in view.dims))

    def _runs(self, view: View) -> list[Run]:
        """One run for a dimension whose windows overlap, else one for each of its axes."""
        runs = []
        for i, dim in enumerate(view.dims):
            apart = [Run.over(i, (term,), self.blocks) for term in dim.terms]
            if len(apart) > 1 and dict(dim.terms).get(self.contraction.n, 1) == 1:
                whole = Run.over(i, dim.terms, self.blocks)
                apart = [whole] if whole.extent <= math.prod(run.extent for run in apart) else apart
            runs += apart
        return runs

    def _stage(self, view: View, runs: list[Run], is_packed: bool) -> Stage:
        # Dot-product instructions take 32 bits of narrow values. Bytes in pairs are widened to int16.
        dtype = self.accumulator if self.depth == 1 else view.dtype
        dtype = np.dtype(np.int16) if self.depth * dtype.itemsize == 2 else dtype
        if is_packed and runs:
            head = self.problem.burden(view.name)
            return Stage.packed(
                view, runs, dtype, max(self.lanes, NARROWEST_VECTOR), head.work if head else 0
            )
        return Stage(view, tuple(runs), dtype)
