"""Finds where a chain might be: a region of values that products give, and the rows and columns of those.

A region is all the maps and transposes of one size that follow from some products, and that meet each other.
In training it holds the forward and the backward pass. The rest of the model then runs between the two, and
so the region is cut into stages. Each becomes one chain.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cubek_jax.programs.fusion import axes, storing
from cubek_jax.programs.fusion.axes import LEFT, RESULT, RIGHT, Dot, Strides, Unfit
from cubek_jax.programs.fusion.graph import SEVERAL, Move, Node, Readers, Reduction, in_order
from pallas_kernels.problems.strided import Shape

# Several times the nodes of attention with its gradients. A model's residual stream has more.
_MOST_NODES = 160


def regions(readers: Readers) -> list[list[Node]]:
    """The regions, the largest values first. Each starts with a product's result."""
    # For each value that follows from a product, the size of that. Reductions are smaller.
    sizes, products = dict[Node, int](), [node for node in readers if Dot.giving(node)]
    sizes.update((node, node.size) for node in products)
    for node in readers:
        if _passes_on(node) or isinstance(node.op, Reduction):
            fitting = [sizes[operand] for operand in node.operands if sizes.get(operand, 0) >= node.size]
            sizes.update([(node, min(fitting))] if fitting else [])

    def neighbours(node: Node) -> list[Node]:
        beside = [*node.operands, *(reader for reader in readers[node] if reader and _passes_on(reader))]
        return [each for each in _alike(node, beside) if sizes.get(each) == each.size]

    found, seen = [], set[Node]()
    for node in products:
        if node not in seen:
            region = in_order([node], neighbours)
            seen.update(region)
            found += [region[::-1]] if len(region) <= _MOST_NODES else []
    return sorted(found, key=lambda region: -region[0].size)


def _passes_on(node: Node) -> bool:
    return isinstance(node.op, Move) or storing.is_vectorised(node)


def _alike(node: Node, others: Sequence[Node]) -> list[Node]:
    return [other for other in others if other.size == node.size and other.dtype != SEVERAL]


class Frame(NamedTuple):
    """The axes of a region, with their strides in its first node. The last is the columns."""

    shape: Shape
    strides: Strides

    @staticmethod
    def candidates(first: Node) -> Iterator["Frame"]:
        """One for each axis that only one factor of the first product has."""
        dot = Dot.giving(first)
        assert dot
        own = [axis for axis, stride in enumerate(dot.strides[RESULT]) if stride]
        for columns in reversed(own):
            if not (dot.strides[LEFT][columns] and dot.strides[RIGHT][columns]):
                order = [*(axis for axis in own if axis != columns), columns]
                yield Frame(
                    *(tuple(each[axis] for axis in order) for each in (dot.sizes, dot.strides[RESULT]))
                )

    def split(self, axis: int, inner: int) -> "Frame":
        (size, stride), shape, strides = (
            (self.shape[axis], self.strides[axis]),
            list(self.shape),
            list(self.strides),
        )
        shape[axis : axis + 1], strides[axis : axis + 1] = (size // inner, inner), (stride * inner, stride)
        return Frame(tuple(shape), tuple(strides))


class Sink(NamedTuple):
    """A sum of a region's value that the region does not read again: a product, or with no `dot` a reduction.

    Its strides, and any other factor's, end with that of the depth.
    """

    result: Node
    strides: Strides
    source: Node
    dot: Dot | None = None

    @property
    def other(self) -> int:
        """The place of the other factor."""
        assert self.dot
        return RIGHT if self.dot.arrays[LEFT] is self.source else LEFT

    @property
    def sums_columns(self) -> bool:
        return not self.strides[-2]


@dataclasses.dataclass(frozen=True)
class Region:
    """A region in a frame. Its properties raise `Unfit` if the two do not go together."""

    readers: Readers
    nodes: Sequence[Node]
    frame: Frame

    @functools.cached_property
    def wide(self) -> dict[Node, Strides]:
        """The strides of the values that have all the axes."""
        found, own, shape = {self.nodes[0]: self.frame.strides}, set(self.nodes), self.frame.shape
        waiting = [self.nodes[0]]
        for node in waiting:
            beside = [(operand, node.op) for operand in node.operands if operand in own]
            beside += [(reader, reader.op) for reader in self.readers[node] if reader and reader in own]
            for other, op in beside:
                strides = found[node]
                if isinstance(op, Move):
                    strides = axes.through(
                        op.view if op is node.op else axes.inverse(op.view), shape, strides
                    )
                waiting += [other] * (other not in found)
                if found.setdefault(other, strides) != strides:
                    raise Unfit  # A value meets its own transpose.
        return found

    @functools.cached_property
    def producers(self) -> dict[Node, Dot]:
        found = {node: dot for node in self.wide if (dot := Dot.giving(node))}
        if not all(dot.has_depth(RESULT) for dot in found.values()):
            raise Unfit
        return found

    @functools.cached_property
    def of_rows(self) -> set[Node]:
        """The reductions along the columns alone, and the work on those that the region reads again."""
        found = {
            reader
            for node in self.wide
            for reader in self.readers[node]
            if reader and self._reduces_rows(reader)
        }
        following = in_order(found, self._work_on)
        for node in following:
            if any(reader in self.wide or reader in found for reader in self._following(node)):
                found.add(node)
        return found

    def _reduces_rows(self, node: Node) -> bool:
        if not isinstance(node.op, Reduction) or node.op.kind == "moments":
            return False
        *outer, columns = axes.through(node.op.broadcast, self.frame.shape, self.wide[node.operands[0]])
        return all(outer) and not columns

    def _following(self, node: Node) -> list[Node]:
        return [reader for reader in self.readers[node] if reader and _passes_on(reader)]

    def _work_on(self, node: Node) -> list[Node]:
        return [reader for reader in self._following(node) if reader.size == node.size]

    @functools.cached_property
    def sinks(self) -> dict[Node, Sink]:
        """The sinks, by the node that reads the region."""
        pairs = ((reader, node) for node in self.wide for reader in self.readers[node] if reader)
        return {reader: sink for reader, node in pairs if (sink := self._sink(reader, node))}

    def _sink(self, reader: Node, source: Node) -> Sink | None:
        shape, strides = self.frame.shape, self.wide[source]
        if isinstance(reader.op, Reduction) and reader.op.kind == "sum" and reader not in self.of_rows:
            sink = Sink(reader, (*axes.through(reader.op.broadcast, shape, strides), 0), source)
            return sink if sink.sums_columns or reader.size == shape[-1] else None
        result = next(iter(self.readers[reader]), None)
        dot = Dot.giving(result) if result and result not in self.wide else None
        if (
            not (result and dot)
            or sum(array in self.wide or array in self.of_rows for array in dot.arrays) > 1
        ):
            return None
        own = dot.arrays.index(source)
        if not dot.has_depth(own):
            return None
        sink = Sink(result, dot.beside(own, RESULT, shape, strides), source, dot)
        return sink if sink.sums_columns == bool(dot.beside(own, sink.other, shape, strides)[-2]) else None

    @property
    def dots(self) -> list[Dot]:
        """The products into the region, and those out of it."""
        return [*self.producers.values(), *(sink.dot for sink in self.sinks.values() if sink.dot)]

    def __contains__(self, node: Node | None) -> bool:
        return node in self.wide or node in self.of_rows

    @functools.cached_property
    def exported(self) -> list[Node]:
        """The region's values that something outside needs in memory."""
        return [
            node
            for node in sorted([*self.wide, *self.of_rows], key=lambda node: node.number)
            if any(reader not in self and reader not in self.sinks for reader in self.readers[node])
        ]

    @functools.cached_property
    def levels(self) -> dict[Node, int]:
        """For every node, how many times the way to it leaves the region. A sink is left once it is done."""
        levels: dict[Node, int] = {}
        inside = {*self.wide, *self.of_rows}
        for node in self.readers:
            level, is_inside = 0, node in inside or node in self.sinks
            for operand in node.operands:
                level = max(
                    level, levels[operand] + (operand in self.sinks or (operand in inside and not is_inside))
                )
            levels[node] = level
        return levels

    @functools.cached_property
    def stages(self) -> Mapping[Node, int]:
        """For each of the region's values and sinks, the first stage that needs it."""
        stages = {node: self.levels[node] for node in (*self.sinks, *self.exported)}
        for node in reversed([node for node in self.readers if node in self]):
            own = [stages[reader] for reader in (node, *self.readers[node]) if reader in stages]
            stages[node] = min(own)
        return stages
