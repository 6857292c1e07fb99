"""Lets a kernel read a transposed, broadcast or sliced array where it lies, in place of XLA's copy of it.

The graph keeps its copies. One that only kernels read is then never evaluated.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cubek_jax.programs.fusion import storing
from cubek_jax.programs.fusion.graph import Argument, Move, Node, Offset, Opaque, Pick, Readers, Rearrange
from cubek_jax.programs.fusion.views import View
from pallas_kernels.problems import Array, Sweep, dtypes
from pallas_kernels.problems.geometry import MAX_AXIS
from pallas_kernels.problems.strided import Cuts, Shape
from pallas_kernels.problems.sweep import Term
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces

# A copy that is so many times smaller than its source is worth making, since the source may then be freed.
_MUCH_SMALLER = 8
_DEEPEST = 8  # Copies of copies. A program may have too many in a row for recursion.


class _Start(NamedTuple):
    """Where a `dynamic_slice` starts along one axis: a scalar, which is clamped to `[0, limit]`."""

    node: Node
    limit: int
    stride: int


class Source(NamedTuple):
    """Where a node's elements lie: in a view of an earlier node, moved on by any `starts`."""

    view: View
    starts: tuple[_Start, ...] = ()


def reading(
    sweep: Sweep, operands: Sequence[Node], readers: Readers, allowed: Cuts | None
) -> tuple[Sweep, list[Node]]:
    """The sweep and its operands, with each copy read in place if its cuts fit. `allowed` may list them."""
    arrays, offsets = list(operands), []

    def fits(cuts: Cuts) -> bool:
        return storing.has_shape(sweep.size, sweep.cuts | cuts) if allowed is None else cuts <= allowed

    for i, node in enumerate(operands):
        if node.size == sweep.size and (found := source(node, readers, fits)):
            view, starts = found
            arrays[i], term = view.node, Term(Array((view.node.size,), node.dtype), view.merged, bool(starts))
            sweep = dataclasses.replace(sweep, terms=(*sweep.terms[:i], term, *sweep.terms[i + 1 :]))
            if starts:
                scalars, limits, strides = zip(*starts, strict=True)
                offsets.append(Node(node.number, Offset(limits, strides), scalars, (), dtypes.INT32))
    return sweep, arrays + offsets


def source(node: Node, readers: Readers, fits: Callable[[Cuts], bool]) -> Source | None:
    """Where a kernel should read a copy's elements. The view needs rows for vectors, and cuts that fit."""
    if node.size < storing.SMALLEST or (found := _source(node, readers)).view.node is node:
        return None
    view, array = found.view, found.view.node
    has_rows = view.pieces[-1][1] <= 1 and storing.has_shape(view.size, view.cuts)
    may_stay = isinstance(array.op, Argument) or array.size < _MUCH_SMALLER * view.count
    return found if has_rows and may_stay and array.size <= MAX_AXIS and fits(view.cuts) else None


def _source(node: Node, readers: Readers, depth: int = _DEEPEST) -> Source:
    """Follows a node back through its copies, as far as one view can say them."""
    if not (depth and (copy := _copy(node))):
        return Source(View.of(node))
    operand, shape, change = copy
    # XLA may update such a reader's operand in place, and would have to copy all of it for a later kernel.
    if any(
        reader and isinstance(reader.op, Opaque) and not _is_dynamic_slice(reader)
        for reader in readers[operand]
    ):
        return Source(View.of(node))
    earlier, starts = _source(operand, readers, depth - 1)
    if (view := earlier.reshaped(shape)) and (found := change(view)):
        return Source(found.view, starts + found.starts)
    return change(View.of(operand, shape)) or Source(View.of(node))


def _copy(node: Node) -> tuple[Node, Shape, Callable[[View], Source | None]] | None:
    """If the node is a copy: its operand, the shape in which it reads that, and what it does to a view."""
    if isinstance(node.op, Move):
        moved = node.op.view
        order = [axis for axis in moved.order if moved.strides[axis]]
        return (
            node.operands[0],
            moved.taken(order).shape,
            lambda view: Source(view.placed(moved.shape, order)),
        )
    if not isinstance(node.op, Pick):
        return None
    (whole,) = node.operands
    if _is_dynamic_slice(whole):
        assert isinstance(whole.op, Opaque)
        shape, sizes = jaxprs.aval(whole.op.equation.invars[0]).shape, whole.op.equation.params["slice_sizes"]
        return (
            whole.operands[0],
            shape,
            lambda view: _sliced(view, list(map(range, sizes)), whole.operands[1:]),
        )
    if isinstance(whole.op, Rearrange) and (ranges := _ranges(whole.op, node.op.number)):
        return (
            whole.operands[0],
            whole.op.shapes[0],
            lambda view: _sliced(view, ranges),
        )
    return None


def _is_dynamic_slice(node: Node) -> bool:
    if not isinstance(node.op, Opaque) or node.op.equation.primitive.name != "dynamic_slice":
        return False
    return jaxprs.is_understood(node.op.equation) and not traces.is_annotated(node.op.equation)


def _sliced(view: View, ranges: Sequence[range], scalars: Sequence[Node] = ()) -> Source | None:
    """The source for a slice of a view. `scalars`, one for each axis, may move it at run time."""
    if not (sliced := view.sliced(ranges)):
        return None
    starts = map(_Start, scalars, map(operator.sub, view.shape, sliced.shape), view.strides)
    return Source(sliced, tuple(start for start in starts if start.limit and start.stride))


def _ranges(op: Rearrange, result: int) -> list[range] | None:
    """The part of each axis that a slice takes, or that one result of a split does."""
    parameters, shape = dict[str, Any](op.operation.parameters), op.shapes[0]
    if op.operation.name == "slice":
        steps = parameters["strides"] or [1] * len(shape)
        return list(map(range, parameters["start_indices"], parameters["limit_indices"], steps))
    if op.operation.name == "split":
        part = range(sum(parameters["sizes"][:result]), sum(parameters["sizes"][: result + 1]))
        return [part if axis == parameters["axis"] else range(size) for axis, size in enumerate(shape)]
    return None
