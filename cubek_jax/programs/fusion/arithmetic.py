"""Elementwise work and folds on views. Each runs in the order of its operand's node, and so moves nothing."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax
from jax.extend import core

from cubek_jax.programs.fusion import views
from cubek_jax.programs.fusion.graph import Builder, Constant, Fold, Map, Node
from cubek_jax.programs.fusion.views import View
from pallas_kernels.problems.formula import Operation
from pallas_kernels.problems.spread import Spread
from pallas_kernels.problems.sweep import Kind

# A group of up to so many channels is too short for vectors, so its statistics are kept for each channel...
_SHORT_GROUP = 64
# ...if there are still at least so many elements to each.
_FEWEST_SHARING = 16
# A fold of fewer elements than this is merged with the next, so that its result need not be stored.
_SHORT_FOLD = 1024

# Gives a node's fold along the axes that a spread lacks, if it can.
Folding = Callable[[Node, Spread], Node | None]


def mapped(builder: Builder, operation: Operation, operands: Sequence[View], dtype: np.dtype) -> View:
    """Operands broadcast against each other, as in lax."""
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    split, _ = views.aligned(builder, [view.placed(shape, range(len(view.shape))) for view in operands])
    sizes, strides = split[0].shape, [view.strides for view in split]
    order = [axis for axis in _leader(split).order if any(own[axis] for own in strides)]
    nodes, spreads = zip(*(_spread(builder, view.taken(order)) for view in split), strict=True)
    is_activation = any(node.is_activation and own.is_whole for node, own in zip(nodes, spreads, strict=True))
    node = builder.node(
        Map(operation, spreads), nodes, tuple(sizes[axis] for axis in order), dtype, is_activation
    )
    return views.reshaped(builder, View.of(node, tuple(sizes[i] for i in order)).placed(sizes, order), shape)


def _leader(operands: Sequence[View]) -> View:
    """The largest. Among equals the latest activation, since an earlier one may predate a transpose."""

    def rank(view: View) -> tuple[int, bool, int]:
        node = view.node
        return node.size, node.is_activation, node.number if node.is_activation else -node.number

    return max(operands, key=rank)


def _spread(builder: Builder, view: View) -> tuple[Node, Spread]:
    varies = _by_channel(view.shape, [stride > 0 for stride in view.strides])
    node = views.dense(builder, view.taken(axis for axis, has in enumerate(varies) if has))
    return node, Spread.of(view.shape, varies)


def _by_channel(shape: Sequence[int], varies: Sequence[bool]) -> list[bool]:
    """`varies`, and along a short group of channels too."""
    start = max((axis + 1 for axis, has in enumerate(varies) if has), default=0)
    sharing = math.prod(size for size, has in zip(shape[:start], varies, strict=False) if not has)
    is_group = math.prod(shape[start:]) <= _SHORT_GROUP and sharing >= _FEWEST_SHARING
    return [has or (is_group and axis >= start) for axis, has in enumerate(varies)]


def folded(builder: Builder, kind: Kind, view: View, axes: Sequence[int], folding: Folding) -> View:
    """The sum, maximum or minimum along `axes`."""
    shape = tuple(size for i, size in enumerate(view.shape) if i not in axes)
    if unfolded := _unfolded(view, kind):
        view, axes = unfolded, [*axes, len(view.shape)]
    result = folded_by(builder, kind, view, axes, folding)
    assert result
    return views.reshaped(builder, result, shape)


def _unfolded(view: View, kind: Kind) -> View | None:
    """What an earlier fold made the view from, with the folded elements along one more axis.

    Under `vmap` a scale's gradient is summed over the batch first, which alone would leave a large array.
    """
    op = view.node.op
    if not (isinstance(op, Fold) and op.kind == kind and op.spread.size < _SHORT_FOLD * op.spread.count):
        return None
    runs = View.of(view.node.operands[0], op.spread.shape)
    kept_first = runs.taken(sorted(range(len(runs.axes)), key=lambda axis: not op.spread.runs[axis][1]))
    order, length = view.order, op.spread.size // op.spread.count
    if math.prod(view.shape) > view.node.size or any(len(axis) > 1 for axis in view.axes):
        return None
    unfolded = kept_first.reshaped((*view.taken(order).shape, length))
    return unfolded and unfolded.placed((*view.shape, length), [*order, len(order)])


def folded_by(builder: Builder, kind: Kind, view: View, axes: Sequence[int], folding: Folding) -> View | None:
    """The folded axes stay, with size 1."""
    (split,), origins = views.aligned(builder, [view])
    order = [axis for axis in split.order if split.strides[axis]]
    sizes = [split.shape[axis] for axis in order]
    spread = Spread.of(sizes, [origins[axis] not in axes for axis in order])
    if not (node := view.node if spread.is_whole else folding(view.node, spread)):
        return None
    kept = tuple(1 if origin in axes else size for origin, size in zip(origins, split.shape, strict=True))
    result = View.of(node, spread.within(sizes)).placed(kept, order)
    repeats = math.prod(split.shape) // math.prod(kept) * node.size // view.node.size
    if kind == "sum" and repeats > 1:
        result = applied(builder, lax.mul_p, result, View.of(builder.constant(repeats, node.dtype)))
    return views.reshaped(
        builder, result, tuple(1 if i in axes else size for i, size in enumerate(view.shape))
    )


def stages(spread: Spread) -> tuple[Spread, Spread]:
    """A fold's two: down to the channels of a short group, and across those. The second may be whole."""
    sizes, varies = zip(*spread.runs, strict=True)
    first = Spread.of(sizes, _by_channel(sizes, varies))
    return first, Spread.of(first.within(sizes), varies)


def fold(builder: Builder, kind: Kind, node: Node, spread: Spread) -> Node:
    """The plain `Folding`."""
    for stage in stages(spread):
        if not stage.is_whole:
            node = builder.node(Fold(kind, stage), [node], kept_shape(stage), node.dtype)
    return node


def kept_shape(spread: Spread) -> tuple[int, ...]:
    return tuple(size for size, has in spread.runs if has)


@functools.cache
def _operation(primitive: core.Primitive) -> Operation:
    return Operation(primitive, (("out_dtype", None),) if primitive is lax.mul_p else ())


def applied(builder: Builder, primitive: core.Primitive, *operands: View) -> View:
    """For a primitive without parameters, whose result has the dtype of its last operand."""
    return mapped(builder, _operation(primitive), operands, operands[-1].node.dtype)


def conversion(dtype: np.dtype) -> Operation:
    return Operation(
        lax.convert_element_type_p, (("new_dtype", dtype), ("weak_type", False), ("sharding", None))
    )


def constant_of(view: View) -> np.number | None:
    return view.node.op.scalar.value if isinstance(view.node.op, Constant) else None
