"""A tiling as the kernel gets it: its structure, with `Dynamic` for each size that arrives at run time.

The parallel axes of the grid are the split of k, the batch, and m with n on both sides of it. One of those
two has length 1, which sets the order of the blocks. Each program then walks its stride phases, and within a
phase its blocks along k.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from pallas_kernels.cpu import tile_product
from pallas_kernels.cpu.block_product import Partition
from pallas_kernels.cpu.blocks import Blocked, Coordinates, Span
from pallas_kernels.cpu.dynamic import Dynamic, value
from pallas_kernels.cpu.matmul.stages import COLUMN, PANEL, PART, WORD, Stage
from pallas_kernels.cpu.matmul.tiling import Tiling
from pallas_kernels.language.indices import (
    Condition,
    Index,
    Traced,
    clamp,
    extent,
    int32,
    minimum,
    ravel,
    steps,
    unravel,
)
from pallas_kernels.language.windows import Phase
from pallas_kernels.problems.contraction import Access, Dim, Terms
from pallas_kernels.problems.geometry import Window, round_up

Position = Mapping[str, Index]  # Within the block, by axis.


def index(origin: Index, terms: Iterable[tuple[str, Index]], position: Position) -> Index:
    """`origin + sum(position[axis] * factor)`. An axis that the position lacks is at 0."""
    return sum((position[axis] * factor for axis, factor in terms if axis in position), origin)


class Axis(NamedTuple):
    """An axis of `size`, covered by `blocks` blocks of `block` elements. A tile has `unit` elements."""

    size: Index
    block: Index
    blocks: Index
    unit: int


class Point(NamedTuple):
    """One grid point.

    Attributes:
      extents: how much of its block lies inside each axis.
      shifts: those of its stride phase.
      steps: the blocks of its partial sum. Shorter sums leave their last grid point idle.
      has_terms: whether any tap falls in the block and the phase.
    """

    coordinates: Coordinates
    extents: Mapping[str, Index]
    shifts: Mapping[str, Index]
    steps: Index
    has_terms: Condition

    @property
    def step(self) -> Index:
        return self.coordinates["step"]

    @property
    def is_busy(self) -> Condition:
        return self.step < self.steps

    @property
    def is_last(self) -> Condition:
        return lax.eq(int32(self.step), int32(self.steps - 1))

    def shift(self, dimension: "Dimension") -> Index:
        return self.shifts[dimension.shift] if dimension.shift else 0


class Grid(NamedTuple):
    """The axes of a contraction, by kind. A split has `steps` blocks along k, and the `longer` one more."""

    axes: Mapping[str, Axis]
    batch: tuple[str, ...]
    m: tuple[str, ...]
    n: str
    k: tuple[str, ...]
    phases: tuple[tuple[str, Window], ...]
    steps: Index
    longer: Index | None

    def locate(self, ids: Sequence[Traced]) -> Coordinates:
        """The number of the block on each axis, and the "split", the "phase" and the "step"."""
        names = (
            "split",
            *self.batch,
            "before",
            *self.m,
            "after",
            *(f"{axis}.phase" for axis, _ in self.phases),
            "step",
        )
        at: dict[str, Index] = dict(zip(names, ids, strict=True))
        along_k = at["step"]
        if self.longer is not None:
            along_k += at["split"] * self.steps + minimum(at["split"], self.longer)
        at |= zip(self.k, unravel(along_k, [self.axes[axis].blocks for axis in self.k]), strict=True)
        at[self.n] = at["before"] + at["after"]
        phases = [at[f"{axis}.phase"] for axis, _ in self.phases]
        at["phase"] = ravel(phases, [min(window.stride, window.size) for _, window in self.phases])
        return at | {
            name: 0 for name, axis in self.axes.items() if isinstance(axis.blocks, int) and axis.blocks == 1
        }

    def point(self, at: Coordinates) -> Point:
        starts = {name: at[name] * axis.block for name, axis in self.axes.items()}
        phase = Phase.of(dict(self.phases), [at[f"{axis}.phase"] for axis, _ in self.phases])
        taps = {
            axis: clamp(count - starts[axis], 0, self.axes[axis].block) for axis, count in phase.taps.items()
        }
        extents = {name: extent(axis.size, starts[name], axis.block) for name, axis in self.axes.items()}
        steps = self.steps if self.longer is None else self.steps + clamp(self.longer - at["split"], 0, 1)
        has_terms = functools.reduce(minimum, taps.values()) > 0 if taps else True
        return Point(at, extents | taps, phase.shifts, steps, has_terms)

    def parallel_axes(self, view: Iterable[str]) -> tuple[int, ...]:
        """The numbers of the parallel grid axes along which an operand with these axes changes its block."""
        names = *self.batch, self.n, *self.m, self.n
        return 0, *(i for i, name in enumerate(names, 1) if name in view)


class Dimension(NamedTuple):
    """An array's dimension. A position is at `origin + terms` in the block, plus its phase's `shift`."""

    span: Span
    terms: Terms
    origin: Index = 0
    shift: str | None = None
    needs_zeros: bool = False

    @property
    def axis(self) -> str:
        return self.terms[0][0] if self.terms else ""


class Strip(NamedTuple):
    """A `Run` of a stage, whose elements lie `stride` apart there."""

    dim: int
    step: int
    extent: Index
    terms: Terms
    origin: Index
    chunk: int
    stride: Index

    def needed(self, grid: Grid, extents: Mapping[str, Index]) -> Index:
        """How much of the strip a block of these extents uses."""
        (axis, factor), *others = self.terms
        if axis in (PANEL, WORD):
            return steps(extents[grid.n if axis == PANEL else grid.k[-1]], self.step)
        if others or factor < 0 or axis in (COLUMN, PART):
            return self.extent
        unit = grid.axes[axis].unit
        return extents[axis] if unit == 1 else steps(extents[axis], unit) * unit


class Operand(NamedTuple):
    """One factor. With no `strips` it is read where it lies.

    Attributes:
      checked: the dimensions with windows that are packed an element at a time. Each is looked for first.
      size: the elements of its stage, in each plane.
      dtype, parts: the stage's, and those that each value is split into there.
      holds_shifts: whether the stage serves every stride phase.
      comes_packed: whether the kernel is given its stages.
      is_kept: whether programs in a row may have the same block, which is then packed once.
      is_prefetched: whether its next block is fetched while this one is multiplied.
      is_ragged_window: whether the last tile along k reaches into what another tap reads.
    """

    name: str
    dimensions: tuple[Dimension, ...]
    strips: tuple[Strip, ...]
    checked: tuple[int, ...]
    size: Index
    dtype: np.dtype
    parts: int
    holds_shifts: bool
    comes_packed: bool
    is_kept: Index
    is_prefetched: Index
    is_ragged_window: bool

    @property
    def room(self) -> Index:
        """The elements in all its planes, before the kernel is traced."""
        planes = tile_product.planes(self.parts)
        if planes == 1 or isinstance(self.size, int):
            return self.size * planes
        return Dynamic(value(self.size) * planes)


class Ending(NamedTuple):
    """What becomes of finished sums. They are of `dtype` once the bias is added."""

    dimensions: tuple[Dimension, ...]
    bias: tuple[Dimension, ...]
    bias_first: bool
    dtype: np.dtype


class Schedule(NamedTuple):
    """All that the main loop's kernel knows of a tiling.

    Attributes:
      lane_axis, depth: the axis along a tile's lanes, and the elements along k in each lane's word.
      repeats: whether a partition repeats the last row. If not, it multiplies what follows in the stage.
      is_short: whether the sum is so short that its loops are in line, and need no lists.
      inlines: whether the kernel has its own copy of the block product.
      joined: the places on the second innermost summed axis that make one with the innermost.
      piece, run: the most tiles in a segment, and the most segments that are summed in registers.
      strip: the most panels in one block product.
      skipped: the summed axes whose segments leave out padding, with the left dimension that has it.
      skips: whether they do, which is 0 or 1.
      lines, spacing: so many cache lines are prefetched before one in so many segments, a power of two.
      advance: how far apart the panels keep their sums, which is 0 if k is one block.
      period: after so many blocks along k, the sums are banked.
    """

    grid: Grid
    partition: Partition
    lane_axis: str
    depth: int
    lhs: Operand
    rhs: Operand
    ending: Ending
    repeats: bool
    is_short: bool
    inlines: bool
    joined: Index
    piece: Index
    run: Index
    strip: Index
    skipped: Mapping[str, int]
    skips: Index
    lines: Index
    spacing: Index
    advance: Index
    period: Index

    @property
    def panel_width(self) -> int:
        return self.partition.columns * self.grid.axes[self.grid.n].unit


class Scheduler:
    """Makes a tiling's schedule, and the blocks of its arrays."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling, axes = tiling, tiling.contraction
        self.axes = {
            name: Axis(
                self.on([name], size),
                self.on([name], tiling.blocks[name]),
                self.on([name], tiling.counts[name]),
                tiling.unit(name),
            )
            for name, size in axes.sizes.items()
        }
        each, longer = divmod(tiling.count(axes.k), tiling.splits)
        phases = tuple(
            (axis, dataclasses.replace(window, size=min(window.size, window.stride), outputs=0, high=0))
            for axis, window in axes.phases.items()
        )
        steps, split = self.on(axes.k, each), Dynamic(longer) if tiling.splits > 1 else None
        self.grid = Grid(self.axes, axes.batch, axes.m, axes.n, axes.k, phases, steps, split)

    def on(self, axes: Iterable[str], size: int) -> Index:
        """`size` as a static int if all these axes are static, and else as a `Dynamic`."""
        return size if all(map(self.tiling.is_static, axes)) else Dynamic(size)

    def shape(self, view: Access | None = None) -> tuple[Index, ...]:
        """The shape of the grid, or of its part along which `view` changes its block."""
        tiling, grid = self.tiling, self.grid

        def counts(*axes: str) -> list[Index]:
            return [1 if view and axis not in view.axes else self.axes[axis].blocks for axis in axes]

        n = 1 if view and grid.n not in view.axes else tiling.counts[grid.n]
        before, after = (n, 1) if tiling.walks_down else (1, n)
        splits = 1 if tiling.splits == 1 else Dynamic(tiling.splits)
        parallel = splits, *counts(*grid.batch), Dynamic(before), *counts(*grid.m), Dynamic(after)
        return *parallel, *tiling.phases, grid.steps if tiling.splits == 1 else Dynamic(tiling.steps)

    @functools.cached_property
    def schedule(self) -> Schedule:
        tiling, axes, blueprint = self.tiling, self.tiling.contraction, self.tiling.blueprint
        partition = tiling.on_tiles or Partition(
            blueprint.partition.m,
            blueprint.partition.n,
            tiling.lanes,
            tiling.accumulator,
            tiling.unit(axes.k[-1]),
            tiling.unroll,
            sums_lanes=tiling.lane_axis in axes.k,
            loads_ahead=blueprint.buffering == "double",
        )
        bias = self.results(axes.bias) if axes.bias else ()
        bias_first = bool(bias) and blueprint.bias_first
        reads_codes = any(stage.view.stored and not stage.is_packed for stage in (tiling.lhs, tiling.rhs))
        return Schedule(
            self.grid,
            partition,
            tiling.lane_axis,
            tiling.depth,
            self.operand(tiling.lhs),
            self.operand(tiling.rhs),
            Ending(self.results(axes.out), bias, bias_first, tiling.problem.finishing),
            repeats=tiling.sliding_axis is None,
            is_short=tiling.is_short,
            inlines=tiling.sliding_axis is not None or bias_first or reads_codes,
            joined=Dynamic(tiling.joined) if len(axes.k) > 1 else 1,
            piece=Dynamic(tiling.piece),
            run=Dynamic(tiling.run),
            skipped=tiling.skipped,
            skips=Dynamic(tiling.skips),
            lines=Dynamic(tiling.burst),
            spacing=Dynamic(tiling.spacing),
            strip=Dynamic(tiling.strip),
            advance=self.on(axes.k, partition.rows * partition.row_length * (tiling.steps > 1)),
            period=Dynamic(tiling.period),
        )

    def operand(self, stage: Stage) -> Operand:
        tiling, axes, k = self.tiling, self.tiling.contraction, self.grid.k[-1]
        strips, stride, inside = list[Strip](), 1, list[str]()
        for run, room in reversed(list(zip(stage.runs, stage.shape, strict=False))):
            own = [
                {PANEL: axes.n, WORD: k}.get(axis, axis)
                for axis, _ in run.terms
                if axis not in (COLUMN, PART)
            ]
            origin = self.on(own, run.origin) if any(factor < 0 for _, factor in run.terms) else 0
            strips.append(
                Strip(
                    run.dim,
                    run.step,
                    self.on(own, run.extent),
                    run.terms,
                    origin,
                    run.chunk,
                    self.on(inside, stride),
                )
            )
            stride, inside = stride * room, [] if stage.has_pitch and len(strips) == 1 else inside + own
        is_shared = any(axis not in stage.view.axes for axis in (*axes.m, axes.n))
        return Operand(
            stage.view.name,
            tuple(self._dimension(stage, i) for i in range(len(stage.dims))),
            tuple(reversed(strips)),
            tuple(i for i in range(len(stage.dims)) if self._is_checked(stage, i)),
            self.on(inside, stride),
            stage.dtype,
            tiling.on_tiles.parts if tiling.on_tiles and stage is tiling.rhs else 1,
            stage.holds_shifts,
            tiling.comes_packed(stage),
            is_kept=Dynamic(tiling.sharers(stage.view) > 1) if is_shared else 0,
            is_prefetched=Dynamic(any(stage is early for early in tiling.fetched_early)),
            is_ragged_window=tiling.is_ragged_window(stage),
        )

    def _dimension(self, stage: Stage, i: int) -> Dimension:
        """Dimension `i` of an operand. Blocks begin at any element, since neighbouring patches overlap."""
        tiling, dim = self.tiling, stage.dims[i]
        own, first = [axis for axis, _ in dim.terms], dim.reach(tiling.blocks)[0]
        length = self.on(own, stage.length(i))
        if tiling.contraction.is_plain(dim):
            axis = self.axes[dim.axis]
            span = Span(axis.size, length, ((dim.axis, axis.block),), overhangs=self._overhangs(stage, i))
            return Dimension(span, dim.terms, needs_zeros=tiling.needs_zeros(stage.view, i))
        terms = tuple((axis, self.on([axis], factor * tiling.blocks[axis])) for axis, factor in dim.terms)
        overhangs = not self._is_checked(stage, i) if stage.is_packed else self._overhangs(stage, i)
        span = Span(Dynamic(dim.size), length, terms, Dynamic(dim.offset + first), overhangs=overhangs)
        origin = self.on(own, -first) if any(factor < 0 for _, factor in dim.terms) else 0
        return Dimension(span, dim.terms, origin, dim.shift, tiling.needs_zeros(stage.view, i))

    def _is_checked(self, stage: Stage, i: int) -> bool:
        is_plain = self.tiling.contraction.is_plain(stage.dims[i])
        return stage.is_packed and not is_plain and all(run.chunk == 1 for run in stage.runs if run.dim == i)

    def _overhangs(self, stage: Stage, i: int) -> bool:
        """Whether whole partitions may reach past the array, or on a plain dimension the packed chunks."""
        tiling, dim, sizes = self.tiling, stage.dims[i], self.tiling.contraction.sizes
        if stage.is_packed:
            units = [run.chunk * run.step for run in stage.runs if run.dim == i] + [tiling.unit(dim.axis)]
            units += [tiling.panel_width] * (dim.axis == tiling.contraction.n)
            return any(
                size % unit for size in (dim.size, tiling.blocks[dim.axis] % dim.size) for unit in units
            )
        return any(dim.leaves({axis: round_up(size, tiling.granule(axis)) for axis, size in sizes.items()}))

    def results(self, view: Access) -> tuple[Dimension, ...]:
        """The dimensions of a result or of the bias, which have at most one axis each."""

        def span(dim: Dim) -> Span:
            if not dim.terms:
                return Span.whole(dim.size)
            ((name, factor),), axis = dim.terms, self.axes[dim.axis]
            if dim.shift:
                return Span.tiled(
                    Dynamic(dim.size), Dynamic(self.tiling.blocks[name] * factor), name, overhangs=True
                )
            granule, is_sliding = self.tiling.granule(name), name == self.tiling.sliding_axis
            is_ragged = (self.tiling.is_short and granule > 1) if is_sliding else dim.size % granule != 0
            return Span.tiled(axis.size, axis.block, name, is_ragged)

        return tuple(Dimension(span(dim), dim.terms, shift=dim.shift) for dim in view.dims)


def blocked(dimensions: Sequence[Dimension], dtype: np.dtype) -> Blocked:
    return Blocked(tuple(dimension.span for dimension in dimensions), dtype)
