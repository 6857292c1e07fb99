"""Turns each region that gains by it into chains, and changes the graph in place to read their results."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cubek_jax.primitives import fused
from cubek_jax.programs import gains
from cubek_jax.programs.fusion import axes, in_place, regions, storing
from cubek_jax.programs.fusion.axes import LEFT, RESULT, RIGHT, Cut, Dot, Strides, Unfit
from cubek_jax.programs.fusion.graph import (
    SEVERAL,
    Anchor,
    Constant,
    Graph,
    Map,
    Move,
    Node,
    Opaque,
    Pick,
    Reduction,
    Whole,
)
from cubek_jax.programs.fusion.regions import Frame, Region, Sink
from pallas_kernels.problems import Array, Chain, chain, dtypes, precision
from pallas_kernels.problems.chain import COLUMNS, ROWS
from pallas_kernels.problems.formula import Operation, Scalar, Source
from pallas_kernels.problems.geometry import MAX_AXIS
from pallas_kernels.problems.strided import Strided
from pallas_kernels.problems.sweep import Term

_DEEPEST_INLINED = 12  # Maps in a row, of those that make a mask or a bias.


class _Stage(NamedTuple):
    """A chain, with the nodes that it reads and those that it gives."""

    problem: Chain
    operands: list[Node]
    results: list[Node]


def chain_products(graph: Graph) -> None:
    readers = graph.readers()
    for nodes in regions.regions(readers):
        # An earlier chain may have taken one of its products.
        if not all(node in readers and (Dot.giving(node) or not isinstance(node.op, Pick)) for node in nodes):
            continue
        found = filter(None, (_staged(Region(readers, nodes, frame)) for frame in Frame.candidates(nodes[0])))
        scope = nodes[0].scope
        choices = [
            (
                bool(region.of_rows),
                gains.saved_by_chains([stage.problem for stage in stages], _apart(region, stages)),
                stages,
            )
            for region, stages in found
        ]
        # A frame in which the reductions run along the columns is the one that keeps the most in cache.
        reduces, saved, stages = max(choices, key=lambda choice: choice[:2], default=(False, 0, []))
        if saved > 0 or (reduces and fused.ALWAYS_CHAINED in scope):
            for problem, operands, results in stages:
                node = Node(results[0].number, Whole("chain", problem), tuple(operands), (), SEVERAL, scope)
                for number, result in enumerate(results):
                    result.op, result.operands = Pick(number), (node,)
            readers = graph.readers()
    graph.renumber()


def _staged(region: Region) -> tuple[Region, list[_Stage]] | None:
    """The region in a frame that is fine enough for all its arrays, and its chains."""
    while True:
        try:
            if not region.sinks and not region.of_rows:
                return None
            return region, _Writer(region).stages()
        except Cut as cut:
            if cut.axis >= len(region.frame.shape) - 1:
                return None
            region = dataclasses.replace(region, frame=region.frame.split(cut.axis, cut.inner))
        except Unfit:
            return None


def _apart(region: Region, stages: Sequence[_Stage]) -> gains.Apart:
    """What the region costs with no chain."""
    ops = [dot.node.op for dot in region.dots]
    copies = {node for node in region.wide if isinstance(node.op, Move)}
    copies |= {array for dot in region.dots for array in dot.arrays[:RESULT] if isinstance(array.op, Move)}
    reductions = sum(isinstance(node.op, Reduction) for node in region.of_rows)
    stored = sum(result in region.wide for stage in stages for result in stage.results)
    return gains.Apart(
        ours=[op.problem for op in ops if isinstance(op, Anchor)],
        theirs=[gains.Op.of(op.equation) for op in ops if isinstance(op, Opaque)],
        size=region.nodes[0].size,
        work=sum(node.op.operation.work for node in region.wide if isinstance(node.op, Map)),
        reductions=reductions,
        spared=len(region.producers) + reductions - stored,
        copied=sum(node.size for node in copies),
    )


class _Place(NamedTuple):
    """Where a chain reads an array: at these strides of a node, along the frame's axes and the depth."""

    node: Node
    strides: Strides
    depth: int = 1
    offset: int = 0
    starts: tuple[in_place.Start, ...] = ()


class _Writer:
    """Writes a region's chains, from the last to the first, since each may ask earlier ones for values."""

    def __init__(self, region: Region) -> None:
        self.region, self.shape = region, region.frame.shape
        accumulators = {dot.accumulator for dot in region.dots}
        if len(accumulators) > 1:
            raise Unfit
        (self.accumulator,) = accumulators
        self.stored = dict.fromkeys(region.exported)
        self.read: set[Node] = set()
        self.rows = self._row_axis()

    def stages(self) -> list[_Stage]:
        region = self.region
        return [_Steps(self, stage).written() for stage in sorted(set(region.stages.values()), reverse=True)]

    # The axes.

    def _row_axis(self) -> int | None:
        """The longest axis that every factor with columns lacks, and that only sums along the rows lose."""
        region, lacking, having = self.region, list[Strides](), list[Strides]()
        for node in region.producers:
            lacking.append(self.factors(node)[1].strides)
        for sink in region.sinks.values():
            if not sink.sums_columns:
                lacking.append(sink.strides)
            elif sink.dot:
                lacking.append(self.other_factor(sink).strides)
                having.append(sink.strides)
        fitting = [
            axis
            for axis in range(len(self.shape) - 1)
            if not any(strides[axis] for strides in lacking) and all(strides[axis] for strides in having)
        ]
        return max(fitting, key=self.shape.__getitem__, default=None)

    def arranged(self, values: Sequence[int], absent: int) -> tuple[int, ...]:
        """Values for the frame's axes and any depth, in a chain's order. Without rows, those are `absent`."""
        count = len(self.shape) - 1
        outer = [value for axis, value in enumerate(values[:count]) if axis != self.rows]
        return *outer, absent if self.rows is None else values[self.rows], *values[count:]

    def view(self, strides: Strides, depth: int = 1, offset: int = 0) -> Strided:
        pieces = zip(self.arranged((*self.shape, depth), 1), self.arranged(strides, 0), strict=True)
        return Strided(tuple((piece,) if piece[0] > 1 else () for piece in pieces), offset=offset)

    def has_rows(self, strides: Strides) -> bool:
        return self.rows is not None and strides[self.rows] > 0

    # The arrays.

    def factors(self, node: Node) -> tuple[_Place, _Place]:
        """The factors of one of the region's values: the one without the columns, and the one with them."""
        dot = self.region.producers[node]
        places = [self._factor(dot, RESULT, side, node) for side in (LEFT, RIGHT)]
        first, second = sorted(places, key=lambda place: place.strides[-2])
        if first.strides[-2]:
            raise Unfit
        return first, second

    def other_factor(self, sink: Sink) -> _Place:
        assert sink.dot
        return self._factor(sink.dot, 1 - sink.other, sink.other, sink.source)

    def _factor(self, dot: Dot, own: int, side: int, node: Node) -> _Place:
        strides = dot.beside(own, side, self.shape, self.region.wide[node])
        place = self.place(
            _unwidened(dot.arrays[side]), strides, dot.depth(own), self.region.levels[dot.node]
        )
        return place._replace(node=_unwidened(place.node))

    def place(self, node: Node, strides: Strides, depth: int, level: int) -> _Place:
        """Where to read a node: in the array that it is a copy of, if vectors can run along that."""
        region, own = self.region, _Place(node, strides, depth)
        if node.size > MAX_AXIS:
            raise Unfit
        # Whatever waits for the chain's results may update its operands in place.
        view, starts = in_place.origin(
            node, region.readers, lambda reader: region.levels.get(reader, 0) > level
        )
        if node in region or view.node in region or not in_place.may_read(view):
            return own
        try:
            moved = axes.through(view, (*self.shape, depth), strides)
        except Unfit as unfit:
            if isinstance(unfit, Cut) and unfit.axis < len(self.shape) - 1:
                raise
            return own
        return (
            _Place(view.node, moved, depth, view.offset, starts)
            if min(filter(None, moved), default=1) == 1
            else own
        )


def _unwidened(node: Node) -> Node:
    """The node, or the narrower floats that it was converted from."""
    source = node.operands[0] if node.name == "convert_element_type" else node
    return source if source.dtype in dtypes.FLOATS and source.dtype.itemsize < node.dtype.itemsize else node


def _parts(dot: Dot) -> int:
    return precision.parts(dot.precision, (_unwidened(x).dtype for x in dot.arrays[:RESULT]), dot.accumulator)


class _Steps:
    """Writes the chain of one stage."""

    def __init__(self, writer: _Writer, stage: int) -> None:
        self.writer, self.region, self.stage = writer, writer.region, stage
        self.steps: dict[chain.Step, int] = {}
        self.terms: dict[tuple[_Place, str], int] = {}
        self.value = functools.cache(self._value)
        self.wide_bytes = functools.cache(self._wide_bytes)

    def written(self) -> _Stage:
        writer, region, outputs = self.writer, self.region, dict[Node, chain.Output]()
        for reader, sink in region.sinks.items():
            if region.stages[reader] == self.stage:
                step, (node, strides) = self._sum(sink), self._destination(sink)
                depth = sink.dot.depth(1 - sink.other) if sink.dot else 1
                outputs[node] = chain.Output(step, node.dtype, writer.view(strides, depth))
        for node in [node for node in writer.stored if region.stages[node] == self.stage]:
            strides = region.wide.get(node) or self._row_strides(node)
            step = self._converted(self.value(node, strides), node.dtype)
            outputs[node] = chain.Output(step, node.dtype, writer.view((*strides, 0)))
        if not any(chain.by_columns(list(self.steps))):
            raise Unfit
        places = [place for place, _ in self.terms]
        terms = tuple(
            Term(Array((node.size,), node.dtype), writer.view(strides, depth, offset), bool(starts))
            for node, strides, depth, offset, starts in places
        )
        offsets = [in_place.offset(place.node, place.starts) for place in places if place.starts]
        problem = Chain(
            writer.arranged(writer.shape, 1),
            terms,
            tuple(self.steps),
            tuple(outputs.values()),
            writer.accumulator,
        )
        if problem.is_too_large or max(node.size for node in outputs) > MAX_AXIS:
            raise Unfit
        return _Stage(problem, [place.node for place in places] + offsets, list(outputs))

    def _row_strides(self, node: Node) -> Strides:
        """The strides of a value that follows from a reduction of the region."""
        shape, source = (
            self.writer.shape,
            next(operand for operand in node.operands if operand in self.region),
        )
        if isinstance(node.op, Reduction):
            return axes.through(node.op.broadcast, shape, self.region.wide[source])
        strides = self._row_strides(source)
        return (
            axes.through(axes.inverse(node.op.view), shape, strides) if isinstance(node.op, Move) else strides
        )

    def _destination(self, sink: Sink) -> tuple[Node, Strides]:
        """A sink's result, or the transpose of it that is all that the program reads."""
        (reader, *others), writer = self.region.readers[sink.result], self.writer
        is_transposed = reader and isinstance(reader.op, Move) and reader.size == sink.result.size
        if sink.dot and is_transposed and not others and sink.result not in writer.read:
            assert reader and isinstance(reader.op, Move)
            shape = (*writer.shape, sink.dot.depth(1 - sink.other))
            try:
                return reader, axes.through(axes.inverse(reader.op.view), shape, sink.strides)
            except Unfit as unfit:
                if isinstance(unfit, Cut) and unfit.axis < len(writer.shape) - 1:
                    raise
        return sink.result, sink.strides

    def _sum(self, sink: Sink) -> int:
        writer, source = self.writer, self.value(sink.source, self.region.wide[sink.source])
        source = self._converted(source, writer.accumulator)
        if not sink.dot and sink.result.dtype != writer.accumulator:
            raise Unfit
        if sink.sums_columns and not sink.dot:
            return self._step(chain.Reduce("sum", source, writer.accumulator))
        one = Node(sink.result.number, Constant(Scalar.of(1, writer.accumulator)), (), (), writer.accumulator)
        factor = writer.other_factor(sink) if sink.dot else _Place(one, (0,) * len(sink.strides))
        axis, role = (COLUMNS, "columns") if sink.sums_columns else (ROWS, "rows")
        parts = _parts(sink.dot) if sink.dot else 0
        return self._step(chain.Contract(source, self._term(factor, role), axis, writer.accumulator, parts))

    def _value(self, node: Node, strides: Strides) -> Source:
        """The step for a node in which the frame's axes have these strides."""
        writer, region, op = self.writer, self.region, node.op
        if isinstance(op, Constant):
            return op.scalar
        if node in region and self._is_read_back(node):
            writer.stored[node] = None
            return self._read(node, strides)
        if node in region.of_rows and strides != self._row_strides(node):
            raise Unfit  # A row's value goes to other rows.
        if node in region.producers:
            rows, columns = map(self._term, writer.factors(node), ("rows", "columns"))
            product = chain.Expand(rows, columns, writer.accumulator, _parts(region.producers[node]))
            return self._converted(self._step(product), node.dtype)
        if node in region and isinstance(op, Reduction):
            source = self.value(node.operands[0], region.wide[node.operands[0]])
            assert isinstance(source, int) and op.kind in ("sum", "max", "min")
            return self._step(chain.Reduce(op.kind, source, node.dtype))
        if node in region or self._is_inlined(node, strides):
            sources = tuple(self.value(*pair) for pair in self._operands(node, strides))
            if not isinstance(op, Map):
                return sources[0]
            return self._step(chain.Apply(op.operation, sources, node.dtype, self._is_rounded(node)))
        return self._read(node, strides)

    def _operands(self, node: Node, strides: Strides) -> Iterator[tuple[Node, Strides]]:
        assert isinstance(node.op, Map | Move)
        views = node.op.broadcasts if isinstance(node.op, Map) else [node.op.view]
        for operand, view in zip(node.operands, views, strict=True):
            yield operand, axes.through(view, self.writer.shape, strides)

    def _is_read_back(self, node: Node) -> bool:
        """Whether an earlier stage stores one of the region's values for this one."""
        region = self.region
        is_deep = node in region.producers and region.producers[node].depth(RESULT) > gains.DEEPEST_RECOMPUTED
        return region.stages[node] < self.stage and (
            is_deep or node in region.of_rows or node in region.exported
        )

    def _is_inlined(self, node: Node, strides: Strides) -> bool:
        """Whether to compute a value from outside the region, such as a mask. It must read no more memory."""
        return self._is_wide(strides) and self.wide_bytes(node, strides, _DEEPEST_INLINED)[1]

    def _wide_bytes(self, node: Node, strides: Strides, depth: int) -> tuple[int, bool]:
        """The fewest bytes to read for each element of a value, and whether computing it achieves that."""
        if not self._is_wide(strides):
            return 0, False
        if depth and (isinstance(node.op, Move) or storing.is_vectorised(node)):
            computed = sum(self.wide_bytes(*pair, depth - 1)[0] for pair in self._operands(node, strides))
            if computed <= node.dtype.itemsize:
                return computed, True
        return node.dtype.itemsize, False

    def _is_wide(self, strides: Strides) -> bool:
        return self.writer.has_rows(strides) and strides[-1] > 0

    def _is_rounded(self, node: Node) -> bool:
        """Whether a product has several readers, in any stage, which must all get the same bits."""
        readers = self.region.readers[node]
        while len(readers) == 1 and readers[0] and isinstance(readers[0].op, Move):
            readers = self.region.readers[readers[0]]
        return node.may_contract and len(readers) > 1

    def _read(self, node: Node, strides: Strides) -> int:
        place = self.writer.place(node, (*strides, 0), 1, self.stage)
        by_rows, by_columns = (
            node in self.region or self.writer.has_rows(place.strides),
            place.strides[-2] > 0,
        )
        term = self._term(place, f"read {by_rows}")
        return self._step(chain.Read(term, by_rows, by_columns, node.dtype))

    def _converted(self, source: Source, dtype: np.dtype) -> int:
        assert isinstance(source, int)
        is_same = list(self.steps)[source].dtype == dtype
        return source if is_same else self._step(chain.Apply(Operation.conversion(dtype), (source,), dtype))

    def _term(self, place: _Place, role: str) -> int:
        self.writer.read.add(place.node)
        return self.terms.setdefault((place, role), len(self.terms))

    def _step(self, step: chain.Step) -> int:
        return self.steps.setdefault(step, len(self.steps))
