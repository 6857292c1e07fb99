"""A blocking with the layout of its two stages, the segments of its sums, and what it prefetches."""

import dataclasses
import functools
import math

from pallas_kernels.cpu import tile_product
from pallas_kernels.cpu.matmul import stages
from pallas_kernels.cpu.matmul.blocking import SHORT_SUM, Blocking
from pallas_kernels.cpu.matmul.stages import COLUMN, PANEL, PART, WORD, Run, Stage
from pallas_kernels.language import summation
from pallas_kernels.planning.device import CACHE_LINE, NARROWEST_VECTOR
from pallas_kernels.problems.contraction import Access
from pallas_kernels.problems.geometry import cdiv, round_up

# In partitions. It bounds the code of the inner loop.
_MAX_UNROLL = 16
# Finding the taps that read only padding pays once a partition of rows takes this many steps along k.
_WORTH_SKIPPING = 1024
_STRIP_COLUMNS = 256  # Their sums stay in L1 until they are written.
# With fewer multiply-adds to each cache line, memory is busy all the time, and prefetching only adds work...
_TILES_TO_HIDE_A_LINE = 24
# ...unless the block is more stretches of memory than the hardware's own prefetcher follows.
_TILES_TO_HIDE_A_SCATTERED_LINE, _STREAMS = 4, 8
# So many prefetches in a row do not hold the multiplying up. For more, k is cut into shorter segments.
_LINES_IN_A_BURST, _SHORTEST_PIECE = 6, 16


class Tiling(Blocking):
    @property
    def unroll(self) -> int:
        """The tiles along k in one trip of the inner loop."""
        blueprint, inner = self.blueprint, self.contraction.k[-1]
        tiles = blueprint.partition.k * (min(blueprint.stage.k, _MAX_UNROLL) if blueprint.unroll else 1)
        return min(tiles, self.volume([inner])) if self.is_static(inner) or blueprint.unroll else tiles

    # What the main loop may leave out.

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
    def skipped(self) -> dict[str, int]:
        """The outer summed axes whose segments may leave out padding, with the left dimension that has it."""
        axes, found = self.contraction, {}
        is_whole = self.sliding_axis or self.has_static_k or self.on_tiles or self.problem.multiplies_padding
        for i, dim in enumerate(() if is_whole else axes.lhs.dims):
            summed = [axis for axis, _ in dim.terms if axis not in axes.m]
            if len(summed) == 1 and summed[0] in axes.k[:-1] and axes.pads(dim):
                found[summed[0]] = i
        return found

    @property
    def skips(self) -> bool:
        work = self.volume(self.contraction.k) * math.prod(self.partitions[1:])
        return bool(self.skipped) and work >= _WORTH_SKIPPING

    @property
    def bounds_checks(self) -> tuple[str, ...]:
        """The axes that the blocks do not divide, or on which a window reaches into padding."""
        axes = self.contraction
        checked = {axis for axis, size in axes.sizes.items() if size % self.blocks[axis]}
        checked |= {dim.axis for view in (axes.lhs, axes.rhs) for dim in view.dims if axes.pads(dim)}
        return tuple(axis for axis in axes.sizes if axis in checked)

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
    def sums(self) -> int:
        """The number of sums held: those of one strip, or of the whole block if they are carried along k."""
        lanes = 1 if self.lane_axis in self.contraction.k else self.lanes
        partitions = math.prod(self.partitions) if self.steps > 1 else self.strip
        return self.height * self.blueprint.partition.n * lanes * partitions

    @functools.cached_property
    def scratch_bytes(self) -> int:
        """The bytes of the packed stages and the sums. Their totals are seldom touched, so left out."""
        stages = (each for each in (self.lhs, self.rhs) if each.is_packed)
        gathered = tile_product.scratch(self.on_tiles).values() if self.on_tiles else ()
        packed = sum(math.prod(stage.shape) * self.itemsize(stage.view) for stage in stages)
        return packed + self.sums * self.accumulator.itemsize + sum(array.nbytes for array in gathered)

    @functools.cached_property
    def lhs(self) -> Stage:
        """The left stage: a padded patch of the operand, in which windows overlap as they do there."""
        axes, order = self.contraction, self.blueprint.lhs_order
        inner = {"row_major": axes.k[-1:], "column_major": axes.m[-1:]}.get(order or "", ())

        def nesting(run: Run) -> tuple[bool, ...]:
            """Sorts the runs. Each batch element has its own patch, unless too narrow to be packed alone."""
            own = [axis for axis, _ in run.terms]
            is_inside = own[0] not in axes.batch or axes.lhs.dims[-1].size < self.lanes
            return any(self.unit(axis) > 1 for axis in own), any(axis in inner for axis in own), is_inside

        view, runs = axes.lhs, self._runs(axes.lhs)
        if self.shares_phases:
            runs = [run._replace(extent=run.extent + view.dims[run.dim].slack) for run in runs]
        runs.sort(key=nesting)
        if order != "unpacked" and runs and runs[-1].terms == ((axes.n, 1),) and self.lane_axis == axes.n:
            # One patch for each panel, so that the pixels of a depthwise window lie at static offsets.
            *others, panels, columns = stages.split(runs, axes.n, PANEL, COLUMN, self.panel_width)
            runs = [panels, *others, columns]
        stage = self._stage(view, runs, order != "unpacked")
        if (
            stage.is_packed
            and self.has_short_k
            and not self.has_static_k
            and runs[-1].terms == ((axes.k[-1], 1),)
        ):
            stage = stage.with_pitch(SHORT_SUM * self.depth)
        return dataclasses.replace(stage, holds_shifts=True) if self.shares_phases else stage

    @functools.cached_property
    def rhs(self) -> Stage:
        """The right stage: panels, each read end to end by one partition. Row-major interleaves them.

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

    def _slides_along_n(self, run: Run) -> bool:
        return len(run.terms) > 1 and self.contraction.n in dict(run.terms)

    def lines(self, stage: Stage) -> int:
        """The cache lines that one block spans, in all the arrays that give its operand."""
        if self.comes_packed(stage):
            return cdiv(stage.size * self.itemsize(stage.view), CACHE_LINE)
        stored, prologue = stage.view.stored, self.problem.work_on(stage.view.name)
        bits = stored.quantization.bits if stored else 8 * stage.view.dtype.itemsize
        return cdiv(stage.span * bits, 8 * CACHE_LINE) * (max(prologue.arrays, 1) if prologue else 1)

    @functools.cached_property
    def fetched_early(self) -> list[Stage]:
        """The stages whose next block is prefetched: it is another, and has no gaps that go unread."""

        def is_worth_it(stage: Stage) -> bool:
            is_dense = 2 * stage.size > stage.span or self.comes_packed(stage)
            return is_dense and self.count(stage.view.axes) > 1 and self.sharers(stage.view) == 1

        stages = list(filter(is_worth_it, (self.lhs, self.rhs)))
        is_scattered = any(self.stretches(stage.dims) > _STREAMS for stage in stages)
        enough = _TILES_TO_HIDE_A_SCATTERED_LINE if is_scattered else _TILES_TO_HIDE_A_LINE
        tiles = self.volume(tuple(self.contraction.sizes))
        return stages if tiles >= enough * sum(map(self.lines, stages)) else []

    @functools.cached_property
    def _lines_per_partition(self) -> int:
        """The cache lines that each partition prefetches: of the operands' next blocks, and the results."""
        lines = sum(map(self.lines, self.fetched_early))
        if not self.is_short:
            epilogue, block = (
                self.problem.work_on(self.problem.slot),
                self.problem.result.nbytes // self.programs,
            )
            lines += cdiv(block, CACHE_LINE) * (epilogue.arrays if epilogue else 1) // self.steps
        return cdiv(lines, math.prod(self.partitions))

    @functools.cached_property
    def joined(self) -> int:
        """The places on the second innermost summed axis that lie end to end in both stages."""
        axes = self.contraction
        if len(axes.k) < 2 or self.skips or axes.phases or self.count(axes.k[-2:]) > 1:
            return 1
        *_, outer, inner = axes.k
        if self.lane_axis == inner or self.is_ragged_window(self.lhs):
            return 1
        are_adjacent = (
            stage.is_packed
            and stage.stride(outer)
            == self.volume([inner]) * (stage.stride(inner) * self.depth + stage.stride(WORD))
            for stage in (self.lhs, self.rhs)
        )
        return axes.sizes[outer] if all(are_adjacent) else 1

    def is_ragged_window(self, stage: Stage) -> bool:
        """Whether the last tile along k reaches into what another tap reads."""
        axes, inner = self.contraction, self.contraction.k[-1]
        return axes.sizes[inner] % self.unit(inner) != 0 and axes.plain(inner) not in stage.dims

    @property
    def _inner(self) -> int:
        return self.volume(self.contraction.k[-1:]) * self.joined

    @functools.cached_property
    def piece(self) -> int:
        """The tiles in a segment, which is a piece of the innermost summed axis."""
        if self.on_tiles:
            pieces = cdiv(self._inner * self.depth, tile_product.longest_run(self.on_tiles))
            return min(round_up(cdiv(self._inner, pieces), self.instruction.rows), self._inner)
        bursts = max(cdiv(self._lines_per_partition, _LINES_IN_A_BURST), 1)
        longest = min(max(self.volume(self.contraction.k) // bursts, _SHORTEST_PIECE), summation.LONG_RUN)
        return min(round_up(cdiv(self._inner, cdiv(self._inner, longest)), self.unroll), self._inner)

    @functools.cached_property
    def segments(self) -> int:
        return (
            1
            if self.is_short
            else self.volume(self.contraction.k) // self._inner * cdiv(self._inner, self.piece)
        )

    @property
    def runs(self) -> int:
        """How often the registers are added to the sums in one block."""
        return cdiv(self.segments, max(summation.LONG_RUN // self.piece, 1))

    @property
    def run(self) -> int:
        return cdiv(self.segments, self.runs)

    @property
    def strip(self) -> int:
        panels = self.partitions[2]
        if self.on_tiles:  # Each strip would gather the rows again.
            return panels
        return cdiv(panels, cdiv(panels, max(_STRIP_COLUMNS // self.panel_width, 1)))

    @property
    def spacing(self) -> int:
        if self.on_tiles:
            return 1
        return 1 << max(
            (self.segments * _LINES_IN_A_BURST // max(self._lines_per_partition, 1)).bit_length() - 1, 0
        )

    @property
    def burst(self) -> int:
        if self.on_tiles:
            steps = max(self.volume(self.contraction.k) // self.instruction.rows, 1)
            return cdiv(self._lines_per_partition, steps)
        return cdiv(self._lines_per_partition, cdiv(self.segments, self.spacing))

    @property
    def period(self) -> int:
        """The number of blocks along k that add no more than a short run of products to each sum."""
        if self.on_tiles:
            return max(
                tile_product.longest_sum(self.on_tiles) // (self.volume(self.contraction.k) * self.depth), 1
            )
        return max(summation.SHORT_RUN // self.runs, 1)

    def comes_packed(self, stage: Stage) -> bool:
        """Whether the main loop is given an array of stages in place of the operand."""
        return self.is_prepacked(stage) or self.is_shared(stage)

    def is_shared(self, stage: Stage) -> bool:
        return stage is self.rhs and self.blueprint.shared_packing and not self.is_prepacked(stage)

    def is_prepacked(self, stage: Stage) -> bool:
        """Whether it is a constant that is packed once: while compiling, or before its loop.

        One is not if its stages would be larger: for their dtype, or since windows overlap.
        """
        return (
            stage.view.name in self.problem.constants
            and stage.is_packed
            and stage.dtype == stage.view.dtype
            and all(map(self.contraction.is_plain, stage.dims))
        )

    def _runs(self, view: Access) -> list[Run]:
        """A stage's runs: one for a dimension whose windows overlap, else one for each of its axes."""
        runs = []
        for i, dim in enumerate(view.dims):
            apart = [Run.over(i, (term,), self.blocks) for term in dim.terms]
            if len(apart) > 1 and dict(dim.terms).get(self.contraction.n, 1) == 1:
                whole = Run.over(i, dim.terms, self.blocks)
                has_words = self.depth == 1 or dict(whole.terms).get(self.contraction.k[-1], 1) == 1
                apart = (
                    [whole] if has_words and whole.extent <= math.prod(run.extent for run in apart) else apart
                )
            runs += apart
        return runs

    def _stage(self, view: Access, runs: list[Run], is_packed: bool) -> Stage:
        dtype = self.stage_dtype(view)
        if is_packed and runs:
            lanes = max(self.lanes, NARROWEST_VECTOR)
            return Stage.packed(view, runs, dtype, lanes, self._chunk(view, runs[-1], lanes))
        return Stage(view, tuple(runs), dtype)

    def _chunk(self, view: Access, run: Run, lanes: int) -> int:
        """What packing copies at once: all of a static run or of a panel, or else a cache line.

        A prologue takes two vectors if it can, which hide each other's latency.
        """
        axes = [axis for axis, _ in run.terms]
        if all(axis == COLUMN or (axis in self.blocks and self.is_static(axis)) for axis in axes):
            return run.extent
        has_pairs = self.problem.work_on(view.name) and view.dims[run.dim].size % (2 * lanes) == 0
        return max(lanes * (2 if has_pairs else 1), CACHE_LINE // self.itemsize(view))


# One for each product and blueprint, since its plan, its cost and its launch all work out the same things.
tiling_of = functools.lru_cache(maxsize=64)(Tiling)
