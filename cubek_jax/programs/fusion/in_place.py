"""Lets a kernel read a transposed, broadcast or sliced array where it lies, in place of XLA's copy of it.

The graph keeps its copies. One that only kernels read is then never evaluated.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from cubek_jax.programs.fusion import storing
from cubek_jax.programs.fusion.graph import (
    Argument,
    Move,
    Node,
    Offset,
    Opaque,
    Pick,
    Put,
    Readers,
    Rearrange,
)
from cubek_jax.programs.fusion.views import View
from pallas_kernels.problems import Array, Sweep, dtypes
from pallas_kernels.problems.geometry import MAX_AXIS
from pallas_kernels.problems.strided import Cuts, Shape, Strided
from pallas_kernels.problems.sweep import Term
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces

AnyView = TypeVar("AnyView", bound=Strided)

# A copy that is so many times smaller than its source is worth making, since the source may then be freed.
_MUCH_SMALLER = 8
_DEEPEST = 8  # Copies of copies. A program may have too many in a row for recursion.


class Start(NamedTuple):
    """Where a `dynamic_slice` starts along one axis: a scalar, which is clamped to `[0, limit]`."""

    node: Node
    limit: int
    stride: int


class Source(NamedTuple):
    """Where a node's elements lie: in a view of an earlier node, moved on by any `starts`."""

    view: View
    starts: tuple[Start, ...] = ()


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
            offsets += [offset(node, starts)] if starts else []
    return sweep, arrays + offsets


def offset(node: Node, starts: Sequence[Start], first: int = 0) -> Node:
    """A node for how far these starts move the view that stands for `node`."""
    op = Offset(tuple(start.limit for start in starts), tuple(start.stride for start in starts), first)
    return Node(node.number, op, tuple(start.node for start in starts), (), dtypes.INT32)


def stretch(node: Node, readers: Readers) -> tuple[Node, Node]:
    """The array in which a node's elements lie side by side, which may be the node, and their offset."""
    view, starts = origin(node, readers)
    if not (all(stride == 1 for _, stride in view.pieces) and may_read(view)):
        view, starts = View.of(node), ()
    return view.node, offset(node, starts, view.offset)


def source(node: Node, readers: Readers, fits: Callable[[Cuts], bool]) -> Source | None:
    """Where a sweep should read a copy's elements. The view needs rows for vectors, and cuts that fit."""
    if node.size < storing.SMALLEST or (found := origin(node, readers)).view.node is node:
        return None
    view = found.view
    has_rows = view.pieces[-1][1] <= 1 and storing.has_shape(view.size, view.cuts)
    return found if has_rows and may_read(view) and fits(view.cuts) else None


def may_read(view: View) -> bool:
    """Whether a view's array may stay in memory until it is read, and is small enough for int32 indices."""
    array = view.node
    is_kept = isinstance(array.op, Argument) or _is_updated(array) or array.size < _MUCH_SMALLER * view.count
    return is_kept and array.size <= MAX_AXIS


def _is_updated(node: Node) -> bool:
    """Whether it is an array with a part replaced, such as a cache, which takes the place of the old one."""
    return node.op == Pick(0) and is_named(node.operands[0], "dynamic_update_slice", "scatter")


def origin(
    node: Node, readers: Readers, is_later: Callable[[Node], bool] = lambda _: False, depth: int = _DEEPEST
) -> Source:
    """Follows a node back through its copies, as far as one view can say them.

    `is_later` tells the nodes that are certain to run after the kernel.
    """
    if not (depth and (copy := _copy(node))):
        return Source(View.of(node))
    operand, shape, change = copy
    # XLA may update such a reader's operand in place, and would have to copy all of it for a later kernel.
    if any(reader and _may_update(reader) and not is_later(reader) for reader in readers[operand]):
        return Source(View.of(node))
    earlier, starts = origin(operand, readers, is_later, depth - 1)
    if (view := earlier.reshaped(shape)) and (found := change(view)):
        return Source(found.view, starts + found.starts)
    return change(View.of(operand, shape)) or Source(View.of(node))


def _may_update(node: Node) -> bool:
    only_read = "dot_general", "dynamic_slice", "gather"
    return isinstance(node.op, Opaque | Put) and not is_named(node, *only_read)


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
    if is_named(whole, "dynamic_slice"):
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


def is_named(node: Node, *names: str) -> bool:
    """Whether it is a plain equation of one of these primitives."""
    if not isinstance(node.op, Opaque) or node.op.equation.primitive.name not in names:
        return False
    return traces.is_plain(node.op.equation)


def sliced(
    view: AnyView, ranges: Sequence[range], scalars: Sequence[Node] = ()
) -> tuple[AnyView, tuple[Start, ...]] | None:
    """A slice of a view, and where it starts. `scalars`, one for each axis, may move it at run time."""
    if not (part := view.sliced(ranges)):
        return None
    starts = map(Start, scalars, map(operator.sub, view.shape, part.shape), view.strides)
    return part, tuple(start for start in starts if start.limit and start.stride)


def _sliced(view: View, ranges: Sequence[range], scalars: Sequence[Node] = ()) -> Source | None:
    found = sliced(view, ranges, scalars)
    return Source(*found) if found else None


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
