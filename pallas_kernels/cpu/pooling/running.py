"""Pools whose windows overlap, in a time that does not grow with the window (van Herk; Gil and Werman).

    for each block of an image, of rows and of channels, in parallel:
      for each spatial axis, through scratch:
        for each group of positions whose windows meet at one pivot, and each line along the axis:
          scan backwards from the pivot, and keep each position's share
          scan forwards from the pivot, and merge the two shares

A forward pass takes the innermost axis first, so ties fall as in row-major order. An adjoint goes back.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from pallas_kernels import problems
from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.blocks import Blocked, Coordinates
from pallas_kernels.cpu.call import Call, Launcher
from pallas_kernels.cpu.dynamic import Dynamic
from pallas_kernels.cpu.pooling import scans
from pallas_kernels.cpu.pooling.blocks import Blocks, Gathering
from pallas_kernels.language import loops, summation, windows
from pallas_kernels.language.indices import (
    Index,
    Indexer,
    Int32,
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
from pallas_kernels.language.windows import Sliding
from pallas_kernels.planning.blueprint import Blueprint, Size
from pallas_kernels.planning.device import Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Operands, Pool, Results, dtypes
from pallas_kernels.problems.geometry import Window, cdiv, round_up

# Cycles for a vector: to absorb an element, to finish a position, and to start a group. Taps double them.
_PER_ELEMENT, _PER_POSITION, _PER_GROUP = 1.2, 2.4, 6
_VECTORS_PER_LOOP = 1  # The indices and the branch of a loop take as long as this many more.
# Of rows, in a block. Its neighbours scan the rows that they share with it again.
_FEWEST_GROUPS = 3
# Each thread keeps its scratch for good. This is what the window of one row of results may span.
_MAX_POSITIONS = 1 << 20

Place = Sequence[Index]  # Along each spatial axis of the array.


def accepts(problem: Pool, blueprint: Blueprint | None, device: Cpu) -> bool:
    """Whether scans can run the pool. Every window must hold an input, so that it has a pivot."""
    first, *inner = problem.windows
    return (
        problem.kind != "max_pick"
        and all(isinstance(window, Window) and window.is_never_empty for window in problem.windows)
        and min(first.taps, first.size) * math.prod(window.size for window in inner) <= _MAX_POSITIONS
    )


@dataclasses.dataclass(frozen=True)
class _Layout:
    """The order of the axes, and what lies between their scans."""

    blocks: Blocks

    @property
    def problem(self) -> Pool:
        return self.blocks.problem

    @property
    def order(self) -> Sequence[int]:
        return range(len(self.problem.windows))[:: 1 if self.problem.is_adjoint else -1]

    @property
    def has_taps(self) -> bool:
        return self.problem.keeps_taps or self.problem.kind == "max_route"

    @property
    def selects_as_lax(self) -> bool:
        return self.problem.keeps_taps and self.problem.selects_as_lax

    @property
    def fields(self) -> dict[str, np.dtype]:
        """The name and dtype of each field of an element."""
        dtype = dtypes.accumulator(self.problem.source.dtype)
        fields = {"result": dtype, "taps": dtypes.INT32} if self.has_taps else {"result": dtype}
        return fields | {"selected": dtype} if self.selects_as_lax else fields

    def window(self, axis: int) -> Window:
        window = self.problem.windows[axis]
        assert isinstance(window, Window)
        return window

    def group(self, axis: int) -> int:
        """The most positions whose windows meet."""
        window = self.window(axis)
        return min(window.taps if self.problem.is_adjoint else window.readers, self.problem.positions[axis])

    def shape(self, scanned: int) -> list[int]:
        """The spatial sizes of a block once so many axes are scanned."""
        before = [self.blocks.source_rows, *self.problem.source.shape[-len(self.order) : -1]]
        after = [self.blocks.blueprint.block.m, *self.problem.positions[1:]]
        return [(after if axis in self.order[:scanned] else before)[axis] for axis in range(len(after))]

    @property
    def scratch_bytes(self) -> int:
        """The bytes for the shares of one group, and for the block after each axis but the last."""
        places = max(map(self.group, self.order)) + sum(
            math.prod(self.shape(i)) for i in range(1, len(self.order))
        )
        return places * self.blocks.blueprint.block.n * sum(dtype.itemsize for dtype in self.fields.values())

    @property
    def cycles(self) -> float:
        """The estimated cycles of all programs. Each element is absorbed by two scans."""
        per_vector = sum(
            2 * _PER_ELEMENT * math.prod(self.shape(scanned))
            + (_PER_POSITION + _PER_GROUP / self.group(axis)) * math.prod(self.shape(scanned + 1))
            for scanned, axis in enumerate(self.order)
        )
        vectors = self.blocks.blueprint.partition.n + _VECTORS_PER_LOOP
        return math.prod(self.blocks.grid) * vectors * per_vector * (1 + self.has_taps)


def plan(problem: Pool, blueprint: Blueprint | None, device: Cpu) -> Plan:
    """Plans blocks of one partition of channels, and as many rows as fit L2 and keep each core busy."""
    tile = min(problem.channels, device.lanes(dtypes.accumulator(problem.source.dtype)))
    vectors = cdiv(problem.channels, tile)
    partition = cdiv(vectors, cdiv(vectors, device.registers // 4))

    def layout(rows: int) -> _Layout:
        return _Layout(Blocks(problem, Blueprint(Size(1, tile, 1), Size(1, partition, 1), Size(rows, 1, 1))))

    rows = problem.positions[0]
    whole = layout(rows)
    count = max(
        cdiv(whole.scratch_bytes, device.l2 // 2) if len(problem.windows) > 1 else 1,
        cdiv(speeds.PROGRAMS_PER_CORE * device.cores, math.prod(whole.blocks.grid)),
    )
    count = max(min(count, rows // (_FEWEST_GROUPS * whole.group(0))), 1)
    chosen = layout(min(round_up(cdiv(rows, count), whole.group(0)), rows))
    return dataclasses.replace(chosen.blocks.plan(), scratch_bytes=chosen.scratch_bytes)


def cost(problem: Pool, plan: Plan, device: Cpu) -> float:
    assert plan.blueprint
    cycles = _Layout(Blocks(problem, plan.blueprint)).cycles
    return speeds.streaming(problems.nbytes(problem), cycles, math.prod(plan.grid), device.cores)


def launch(problem: Pool, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    assert plan.blueprint
    layout = _Layout(Blocks(problem, plan.blueprint))
    axes = [
        Sliding.of(layout.window(axis), problem.count_include_pad, Dynamic) for axis in sorted(layout.order)
    ]
    shapes = [list(map(Dynamic, layout.shape(scanned))) for scanned in range(len(axes) + 1)]
    groups = [Dynamic(layout.group(axis)) for axis in range(len(axes))]
    is_long = sum(problem.visits) > summation.LONG_RUN and dtypes.is_float(problem.source.dtype)
    scanning = _Scanning(
        layout.blocks.described, axes, list(layout.order), shapes, groups, layout.fields, is_long
    )
    sizes = {"shares": [Dynamic(max(map(layout.group, layout.order)))]}
    sizes |= {f"after{scanned}": shapes[scanned] for scanned in range(1, len(axes))}
    scratch = {
        f"{name}.{field}": Blocked.whole([*shape, plan.blueprint.block.n], dtype)
        for name, shape in sizes.items()
        for field, dtype in layout.fields.items()
    }
    kernel = layout.blocks.kernel(Partial(_kernel, scanning), launcher.device)._replace(scratch=scratch)
    return launcher(Call(plan.op, kernel, cycles=layout.cycles), operands)


class _Scanning(NamedTuple):
    """What the kernel knows of a `_Layout`. `is_long` is whether its sums must be compensated."""

    problem: Gathering
    axes: Sequence[Sliding]
    order: Sequence[int]
    shapes: Sequence[Sequence[Index]]
    groups: Sequence[Index]
    fields: Mapping[str, np.dtype]
    is_long: bool


def _kernel(layout: _Scanning, coordinates: Coordinates, inputs: Refs, outputs: Refs, scratch: Refs) -> None:
    _Block(layout, coordinates, inputs, outputs, scratch).run()


class _Block:
    """One program. The block is read as it stands after so many axes, and written as after one more."""

    def __init__(
        self, layout: _Scanning, coordinates: Coordinates, inputs: Refs, outputs: Refs, scratch: Refs
    ) -> None:
        self.layout, self.problem, self.axes, self.fields = layout, layout.problem, layout.axes, layout.fields
        self.inputs, self.outputs, self.scratch = inputs, outputs, scratch
        self.dtype, self.width, rows = self.problem.accumulator, self.problem.width, self.problem.spans[1]
        self.first_row, self.rows = rows.start(coordinates), rows.extent(coordinates)
        self.first_source_row = coordinates["source_row"]

    def run(self) -> None:
        for scanned in range(len(self.axes)):
            self._walk(scanned, [], 0)

    def _walk(self, scanned: int, place: Place, count: Index) -> None:
        """Loops over the next axis: by groups, of `count` positions, if it is the one to scan."""
        axis = len(place)
        if axis == len(self.axes):
            return self._group(scanned, place, count)
        first = self._top(scanned + 1) if axis == 0 else 0
        inside = (
            self.rows if axis == 0 and self._has_rows(scanned + 1) else self.layout.shapes[scanned + 1][axis]
        )
        if axis != self.layout.order[scanned]:
            return loops.each(inside, lambda i: self._walk(scanned, [*place, first + i], count))
        group = self.layout.groups[axis]
        loops.each(
            steps(inside, group),
            lambda i: self._walk(scanned, [*place, first + i * group], extent(inside, i * group, group)),
        )

    def _group(self, scanned: int, place: Place, count: Index) -> None:
        """Runs the two scans for `count` positions from `place` on."""
        axis, is_adjoint = self.layout.order[scanned], self.problem.is_adjoint
        sliding, first = self.axes[axis], place[axis]
        bounds = functools.partial(_bounds, sliding, is_adjoint)
        pivot = bounds(first + count - 1)[0]
        taps_per_input = math.prod(inner.window.taps for inner in self.axes[axis + 1 :])
        scan = self._scan(count, taps_per_input)

        def first_tap(index: Index, is_output: bool) -> Index:
            start = sliding.start(index) if is_output else index
            return (start - (first if is_adjoint else pivot)) * taps_per_input

        def read(index: Index) -> Results:
            element = self._read(scanned, [*place[:axis], index, *place[axis + 1 :]])
            return _shifted(element, first_tap(index, is_adjoint))

        def run(backwards: bool, finish: Callable[[Index, Results], None]) -> None:
            def step(i: Index, carry: tuple[Int32, Results]) -> tuple[Int32, Results]:
                number = count - 1 - i if backwards else i
                done, state = Traced(carry[0]), carry[1]
                low, high = bounds(first + number)
                reach = pivot - low if backwards else high - pivot

                def absorb(j: Index, state: Results) -> Results:
                    return scan.absorb(
                        state, read(pivot - 1 - done - j if backwards else pivot + done + j), backwards
                    )

                state = loops.loop(reach - done, absorb, state)
                share, state = scan.emit(state, first_tap(first + number, not is_adjoint), backwards)
                finish(number, share)
                return int32(reach), state

            loops.loop(count, step, (int32(0), scan.start(lambda: read(pivot))))

        def keep(number: Index, share: Results) -> None:
            for field in self.fields:
                self.scratch[f"shares.{field}"][indexer(number)] = share[field]

        def write(number: Index, share: Results) -> None:
            kept = {field: self.scratch[f"shares.{field}"][indexer(number)] for field in self.fields}
            element = _shifted(scan.merge(kept, share), -first_tap(first + number, not is_adjoint))
            self._write(scanned + 1, [*place[:axis], first + number, *place[axis + 1 :]], element)

        run(True, keep)
        run(False, write)

    def _scan(self, count: Index, taps_per_input: int) -> scans.Scan:
        if self.problem.kind == "max":
            return scans.Maximum()
        sums = scans.Sum(self.width, self.dtype, is_compensated=self.layout.is_long)
        return scans.Route(sums, count, taps_per_input) if self.problem.kind == "max_route" else sums

    def _has_rows(self, scanned: int) -> bool:
        """Whether the block's rows are the result's by now."""
        return 0 in self.layout.order[:scanned]

    def _top(self, scanned: int) -> Index:
        return self.first_row if self._has_rows(scanned) else self.first_source_row

    def _within(self, scanned: int, place: Place) -> Indexer:
        return indexer(place[0] - self._top(scanned), *place[1:], span(0, self.width))

    def _read(self, scanned: int, place: Place) -> Results:
        here = self._within(scanned, place)
        if scanned:
            return {field: self.scratch[f"after{scanned}.{field}"][here] for field in self.fields}
        here = int32(0), *here
        element = {"result": self.inputs["source"][here].astype(self.dtype)}
        if self.problem.kind == "average_spread":
            element["result"] *= 1 / windows.divisor(self.axes, place, self.dtype)
        if self.problem.kind == "max_route":
            element["taps"] = self.inputs["taps"][here].astype(dtypes.INT32)
        elif self.problem.keeps_taps:
            element["taps"] = jnp.zeros(self.width, dtypes.INT32)
        return scans.as_candidate(element) if self.problem.selects_as_lax else element

    def _write(self, scanned: int, place: Place, element: Results) -> None:
        here = self._within(scanned, place)
        if scanned < len(self.axes):
            for field, values in element.items():
                self.scratch[f"after{scanned}.{field}"][here] = values
            return
        if self.problem.kind == "average":
            element = {"result": element["result"] / windows.divisor(self.axes, place, self.dtype)}
        elif self.problem.selects_as_lax:
            element = scans.as_winner(element, self.problem.window_size)
        for name in ["result", "taps"][: 1 + self.problem.keeps_taps]:
            self.outputs[name][int32(0), *here] = element[name].astype(self.outputs[name].dtype)


def _bounds(axis: Sliding, is_adjoint: bool, position: Index) -> tuple[Index, Index]:
    """The first element that a position gathers, and the one after its last. Neither ever moves back."""
    window = axis.window
    if is_adjoint:
        padded = position + window.low
        first, end = steps(padded - window.taps + 1, window.stride), padded // window.stride + 1
        return minimum(first, axis.length), minimum(end, axis.length)
    start = position * window.stride - window.low
    return maximum(start, 0), minimum(start + window.taps, axis.size)


def _shifted(element: Results, shift: Index) -> Results:
    return element | {"taps": element["taps"] + int32(shift)} if "taps" in element else element
