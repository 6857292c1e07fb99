"""Cuts a chain into blocks, and launches its kernel."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.tree_util import Partial

from pallas_kernels.cpu.blocks import Blocked, Coordinates, Span
from pallas_kernels.cpu.call import Call, Kernel, Launcher
from pallas_kernels.cpu.chain import kernel
from pallas_kernels.cpu.chain.blocking import Blocking, blocking_of
from pallas_kernels.cpu.dynamic import Dynamic
from pallas_kernels.cpu.fusion import sweep
from pallas_kernels.language.indices import Index, Traced
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Array, Chain, Operands, Reduction, Results, epilogue
from pallas_kernels.problems.chain import COLUMNS, DEPTH, ROWS, Expand, Output
from pallas_kernels.problems.strided import Strided
from pallas_kernels.problems.sweep import term_name


def plan(problem: Chain, blueprint: Blueprint | None, device: Cpu) -> Plan:
    blocking = blocking_of(problem, device)
    scratch = sum(array.nbytes for array in blocking.scratch.values())
    return Plan(problem, "cpu", grid=(*problem.shape[:-2], blocking.splits), scratch_bytes=scratch)


def cost(problem: Chain, plan: Plan, device: Cpu) -> float:
    return blocking_of(problem, device).cycles


def launch(problem: Chain, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    """Runs the kernel. Where several programs add to one output, a reduction adds up their partial sums."""
    results = launcher(_Describer(blocking_of(problem, launcher.device)).call(plan.op), operands)
    for name, array in problem.results.items():
        if (count := results[name].size // array.size) > 1:
            stack = Array((count, array.size), problem.accumulator)
            adding = Reduction(stack, (True, False), (epilogue.Output("result", array.dtype),))
            results[name] = sweep.run("add_splits", adding, {"source": results[name]}, launcher)["result"]
    return results


def _locate(splits: Index, ids: Sequence[Traced]) -> Coordinates:
    """A split takes every so many blocks, and so as many hidden columns as any other."""
    *outer, split, turn = ids
    named: dict[str, Index] = {f"outer{axis}": place for axis, place in enumerate(outer)}
    return named | {"split": split, "turn": turn, "block": turn * splits + split}


class _Describer:
    """Describes a blocking to the kernel. Each size is wrapped once, so that the arrays share it."""

    def __init__(self, blocking: Blocking) -> None:
        self.blocking, self.problem = blocking, blocking.problem
        *outer, rows, columns = map(Dynamic, self.problem.shape)
        self.outer = [Span.tiled(size, None, f"outer{axis}") for axis, size in enumerate(outer)]
        self.split = Span.tiled(Dynamic(blocking.splits), None, "split")
        self.rows = Span.tiled(rows, Dynamic(blocking.block), "block", overhangs=True)
        self.columns = Span(columns, Dynamic(blocking.all_lines + blocking.widest), overhangs=True)

    def call(self, name: str) -> Call:
        blocking, problem, minors = self.blocking, self.problem, dict[str, int]()
        inputs, outputs = {}, {}
        for number, axes in problem.term_axes.items():
            term = problem.terms[number]
            axes = _in_memory_order(term.view, axes)
            inputs[term_name(number)] = self._input(term.view, axes, term.array.dtype)
            minors[term_name(number)] = axes[-1] if axes else COLUMNS
        for own, output in zip(problem.results, problem.outputs, strict=True):
            axes = _in_memory_order(output.view, problem.axes_of(output.step))
            outputs[own], minors[own] = self._output(output, axes), axes[-1]
        assert self.rows.length is not None
        layout = kernel.Layout(
            rows=self.rows.size,
            columns=self.columns.size,
            block=self.rows.length,
            chunk=Dynamic(blocking.chunk),
            lines=Dynamic(blocking.lines),
            all_lines=Dynamic(blocking.all_lines),
            turns=Dynamic(blocking.turns),
            width=blocking.width,
            lanes=blocking.lanes,
            products={number: self._product(number, minors) for number in problem.depths},
            minors=minors,
            outputs={own: output.step for own, output in zip(problem.results, problem.outputs, strict=True)},
        )
        grid = *(span.size for span in self.outer), self.split.size, layout.turns
        body, locate = Partial(kernel.kernel, blocking.schedule, layout), Partial(_locate, self.split.size)
        described = Kernel(body, locate, grid, inputs, outputs, blocking.lanes, self.scratch(), sequential=1)
        return Call(name, described, 2 * blocking.problem.products, blocking.work)

    def scratch(self) -> dict[str, Blocked]:
        return {
            name: Blocked.whole(array.shape if array.shape[1:] else [Dynamic(array.size)], array.dtype)
            for name, array in self.blocking.scratch.items()
        }

    def _product(self, number: int, minors: Mapping[str, int]) -> kernel.Product:
        """A staged factor keeps its own order, unless a matrix unit needs the sum along its lines."""
        blocking, partition, term = (
            self.blocking,
            self.blocking.partition(number),
            self.blocking.staged(number),
        )
        sizes = map(Dynamic, (self.problem.depths[number], blocking.depth_lines(number)))
        panel, plane = map(Dynamic, blocking.paired(number)) if partition.on_tiles else (0, 0)
        if term is None:
            return kernel.Product(partition, next(sizes), next(sizes), ROWS, 0, (panel, plane))
        summed = DEPTH if isinstance(self.problem.steps[number], Expand) else COLUMNS
        minor = summed if partition.on_tiles else minors[term_name(term)]
        pitch = Dynamic(blocking.pitch(term, minor))
        return kernel.Product(partition, next(sizes), next(sizes), minor, pitch, (panel, plane))

    def _span(self, view: Strided, axis: int) -> Span:
        if axis == DEPTH:
            depth = view.shape[DEPTH]
            return Span(Dynamic(depth), Dynamic(depth + self.blocking.widest), overhangs=True)
        return self.rows if axis == ROWS else self.columns

    def _input(self, view: Strided, axes: Sequence[int], dtype: np.dtype) -> Blocked:
        spans = [self._span(view, axis) for axis in axes] or [Span.whole(1)]
        if tuple(axes) == (COLUMNS,):  # The kernel reads one element at a time.
            spans = [Span.whole(self.columns.size)]
        strides: list[Index] = [Dynamic(view.strides[axis]) for axis in (*range(len(self.outer)), *axes)]
        if not axes or view.strides[axes[-1]] == 1 or view.shape[axes[-1]] == 1:
            strides[len(strides) - bool(axes) :] = [1]
        return Blocked((*self.outer, *spans), dtype, tuple(strides), Dynamic(view.offset))

    def _output(self, output: Output, axes: Sequence[int]) -> Blocked:
        """An output's array, after an axis for each of those along which it has partial sums."""
        view, spans = output.view, dict(enumerate(self.outer))
        summed = [spans.pop(axis) for axis in range(len(self.outer)) if not view.strides[axis]]
        summed += [self.split] * (ROWS not in axes and self.blocking.splits > 1)
        # An axis of one element has no stride, and stays beside the other of the block.
        places = {axis: view.strides[axis] or view.strides[axes[i - 1]] or 0.5 for i, axis in enumerate(axes)}
        places |= {axis: view.strides[axis] for axis in spans}
        spans |= {axis: self._span(view, axis) for axis in axes}
        if tuple(axes) == (ROWS,) and view.shape[ROWS] > 1 and not view.strides[ROWS]:
            summed.append(self.rows)
            del places[ROWS]
        order = sorted(places, key=lambda axis: -places[axis])
        return Blocked(
            (*summed, *(spans[axis] for axis in order)), self.problem.accumulator if summed else output.dtype
        )


def _in_memory_order(view: Strided, axes: Sequence[int]) -> tuple[int, ...]:
    """The axes, with one of stride 1 last. Failing that, the last has one element, or the least stride."""
    return tuple(
        sorted(axes, key=lambda axis: (view.strides[axis] == 1, view.shape[axis] == 1, -view.strides[axis]))
    )
