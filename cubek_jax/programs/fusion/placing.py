"""Spares the copies that would make a larger array: a concatenation, or a cache that is updated.

Kernels write their results straight into it, or read a concatenation's parts where they lie. The graph is
changed in place.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import lax

from cubek_jax.programs.fusion import in_place, storing
from cubek_jax.programs.fusion.graph import (
    Anchor,
    Captured,
    Graph,
    Map,
    Move,
    Node,
    Op,
    Opaque,
    Pick,
    Put,
    Readers,
    Rearrange,
    Whole,
)
from pallas_kernels.problems import dtypes
from pallas_kernels.problems.formula import Operation
from pallas_kernels.problems.geometry import MAX_AXIS
from pallas_kernels.problems.strided import Strided, cuts_of
from pallas_kernels.support import jaxprs

_UPDATE = "dynamic_update_slice"
# Beside so many elements, and so many times its factors', an outer product does not notice two more kernels.
_SMALLEST_OUTER_PRODUCT, _MUCH_SMALLER = 2**16, 32


def place(graph: Graph) -> None:
    readers, for_kernels = graph.readers(), set[Node]()
    for node in reversed(list(readers)):
        if any(
            (reader and isinstance(reader.op, Anchor | Whole)) or reader in for_kernels
            for reader in readers[node]
        ):
            is_copy = isinstance(node.op, Move | Pick | Rearrange) or in_place.is_named(
                node, "dynamic_slice", _UPDATE
            )
            for_kernels |= {node} if is_copy else set()
    for node in readers:
        if node.op == Pick(0) and storing.SMALLEST <= node.size <= MAX_AXIS and node.dtype in dtypes.NUMBERS:
            giver = node.operands[0]
            if isinstance(giver.op, Rearrange) and giver.op.operation.name == "concatenate":
                if all(_is_slice(part, readers) for part in giver.operands):
                    _select_parts(node, giver, readers)
                else:
                    _place_parts(node, giver, readers)
            elif in_place.is_named(giver, _UPDATE) and (
                node in for_kernels or _is_for_a_kernel(giver.operands[1])
            ):
                _place_update(node, giver, readers)
        elif _is_outer_product(node):
            node.operands = tuple(map(_stored, node.operands))
    graph.renumber()


def _is_for_a_kernel(values: Node) -> bool:
    """Whether a kernel should write these values into a larger array. XLA would widen all of a bf16 one."""
    is_half = dtypes.is_float(values.dtype) and dtypes.accumulator(values.dtype) != values.dtype
    return values.size >= storing.SMALLEST and (is_half or bool(values.anchor) or _is_computed(values))


def _is_outer_product(node: Node) -> bool:
    """Whether it is a large product of far smaller factors."""
    is_large = node.name == "mul" and node.size >= _SMALLEST_OUTER_PRODUCT
    return is_large and all(
        storing.has_shape(x.size, frozenset()) and x.size * _MUCH_SMALLER <= node.size for x in node.operands
    )


def _stored(factor: Node) -> Node:
    """A kernel's copy of a factor. XLA would compute or transpose it again for each element that reads it."""
    copy = Put(Strided.whole(factor.size), is_part=True)
    return Node(factor.number, copy, (factor,), factor.shape, factor.dtype, factor.scope)


def _is_computed(node: Node) -> bool:
    """Whether a kernel would give it, and could as well store it anywhere."""
    return node.is_activation and bool(node.anchor or storing.is_swept(node))


def _is_slice(node: Node, readers: Readers) -> bool:
    """Whether a sweep can read it in another array, but for a change of sign."""
    return bool(in_place.source(node.operands[0] if node.name == "neg" else node, readers, lambda _: True))


def _select_parts(node: Node, concatenation: Node, readers: Readers) -> None:
    """Two equal slices become a select between them, each broadcast over both places."""
    (first, *others), parts = _views(concatenation), concatenation.operands
    is_swept = all(reader and reader.name and storing.is_swept(reader) for reader in readers[node])
    if not (is_swept and len(others) == 1 and others[0].size == first.size):
        return
    op = concatenation.op
    assert isinstance(op, Rearrange)
    run = math.prod(op.shapes[0][_axis(op) :])
    shape, whole = (first.size // run, 2, run), Strided.whole(node.size)
    if not storing.has_shape(node.size, cuts_of(shape)):
        return

    def new(op: Op, *operands: Node) -> Node:
        return Node(node.number, op, operands, shape, node.dtype, node.scope)

    def doubled(part: Node) -> Node:
        if isinstance(part.op, Map):
            return new(Map(part.op.operation, (whole,)), doubled(part.operands[0]))
        return new(Move(Strided.broadcast(shape, (True, False, True))), part)

    is_second = Node(node.number, Captured(np.array([False, True])), (), (2,), dtypes.BOOL)
    node.op = Map(Operation(lax.select_n_p), (Strided.broadcast(shape, (False, True, False)), whole, whole))
    node.operands, node.shape = (is_second, *map(doubled, parts)), shape


def _place_parts(node: Node, concatenation: Node, readers: Readers) -> None:
    """Each part is stored in its place, if kernels compute all the parts, and for nothing else."""
    parts = sorted(
        zip(concatenation.operands, _views(concatenation), strict=True), key=lambda part: part[0].number
    )
    for part, view in parts:
        if not (_is_computed(part) and len(readers[part]) == 1 and storing.has_shape(view.size, view.cuts)):
            return
    earlier: tuple[Node, ...] = ()
    for part, view in parts:
        node.op, node.operands = Put(view, is_part=True), (part, *earlier)
        earlier = (Node(node.number, node.op, node.operands, node.shape, node.dtype, node.scope),)


def _axis(concatenation: Rearrange) -> int:
    return dict[str, Any](concatenation.operation.parameters)["dimension"]


def _views(concatenation: Node) -> Iterator[Strided]:
    """Where each operand lies in the result."""
    op = concatenation.op
    assert isinstance(op, Rearrange)
    axis = _axis(op)
    ends = list(itertools.accumulate((shape[axis] for shape in op.shapes), initial=0))
    whole = (*op.shapes[0][:axis], ends[-1], *op.shapes[0][axis + 1 :])
    for start, end in itertools.pairwise(ends):
        view = Strided.dense(whole).sliced(
            [range(start, end) if i == axis else range(size) for i, size in enumerate(whole)]
        )
        assert view
        yield view.merged


def _place_update(node: Node, update: Node, readers: Readers) -> None:
    """A kernel updates an array, with its own results, or one that kernels then read.

    XLA would make the update once more for the shape in which they read it, in a copy of the whole array. It
    would also widen all of an array of a half type.
    """
    assert isinstance(update.op, Opaque)
    (base, values, *scalars), (whole, part, *_) = update.operands, jaxprs.shapes(update.op.equation.invars)
    found = in_place.sliced(Strided.dense(whole), list(map(range, part)), scalars)
    # One kernel must not read the array that it is updating.
    is_read = any(reader and isinstance(reader.op, Anchor | Map) for reader in readers[base])
    if (
        found
        and not is_read
        and 0 < values.size < base.size
        and storing.has_shape(values.size, found[0].cuts)
    ):
        view, starts = found
        values.is_activation |= bool(values.anchor)  # Even a weight's gradient then takes an epilogue.
        node.op, node.operands = (
            Put(view.merged),
            (values, base, *([in_place.offset(node, starts)] if starts else [])),
        )
