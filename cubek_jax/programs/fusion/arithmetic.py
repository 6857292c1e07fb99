"""Elementwise work and reductions on views. Each runs in its operand's own order, and so moves nothing."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax
from jax.extend import core

from cubek_jax.programs.fusion import storing, views
from cubek_jax.programs.fusion.graph import Builder, Constant, Map, Node, Reduction
from cubek_jax.programs.fusion.views import View
from pallas_kernels.problems.formula import Operation
from pallas_kernels.problems.strided import Strided
from pallas_kernels.problems.sweep import Kind

# A group of up to so many channels is too short for vectors, so its statistics are kept for each channel...
_SHORT_GROUP = 64
# ...if there are still at least so many elements to each.
_FEWEST_SHARING = 16
# A reduction of fewer elements than this is merged with the next, so that its result need not be stored.
_SHORT_REDUCTION = 1024

# Gives a node's reduction along the axes that a broadcast lacks, if it can.
Reducing = Callable[[Node, Strided], Node | None]


def mapped(builder: Builder, operation: Operation, operands: Sequence[View], dtype: np.dtype) -> View:
    """Applies an elementwise operation to views, which broadcast against each other as in lax."""
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    split, _ = views.aligned(builder, [view.placed(shape, range(len(view.shape))) for view in operands])
    sizes, strides = split[0].shape, [view.strides for view in split]
    order = [axis for axis in _leader(split).order if any(own[axis] for own in strides)]
    nodes, broadcasts = zip(*(_broadcast(builder, view.taken(order)) for view in split), strict=True)
    is_activation = any(
        node.is_activation and own.is_whole for node, own in zip(nodes, broadcasts, strict=True)
    )
    node = builder.node(
        Map(operation, broadcasts), nodes, tuple(sizes[axis] for axis in order), dtype, is_activation
    )
    return views.reshaped(builder, View.of(node, tuple(sizes[i] for i in order)).placed(sizes, order), shape)


def _leader(operands: Sequence[View]) -> View:
    """The operand whose order a map takes: the largest.

    Among equals it is the latest activation, since an earlier one may predate a transpose.
    """

    def rank(view: View) -> tuple[int, bool, int]:
        node = view.node
        return node.size, node.is_activation, node.number if node.is_activation else -node.number

    return max(operands, key=rank)


def _broadcast(builder: Builder, view: View) -> tuple[Node, Strided]:
    varies = _in_long_rows(view.shape, _by_channel(view.shape, [stride > 0 for stride in view.strides]))
    node = views.dense(builder, view.taken(axis for axis, has in enumerate(varies) if has))
    return node, Strided.broadcast(view.shape, varies)


def _by_channel(shape: Sequence[int], varies: Sequence[bool]) -> list[bool]:
    """`varies`, with the last axes set too if they are a short group of channels."""
    start = max((axis + 1 for axis, has in enumerate(varies) if has), default=0)
    sharing = math.prod(size for size, has in zip(shape[:start], varies, strict=False) if not has)
    is_group = math.prod(shape[start:]) <= _SHORT_GROUP and sharing >= _FEWEST_SHARING
    return [has or (is_group and axis >= start) for axis, has in enumerate(varies)]


def _in_long_rows(shape: Sequence[int], varies: Sequence[bool]) -> list[bool]:
    """`varies`, with one more axis set if the last are too short for vectors, as an image's colours are."""
    axis = max((axis for axis, has in enumerate(varies) if not has), default=0)
    sharing = math.prod(size for size, has in zip(shape[:axis], varies, strict=False) if not has)
    is_short = 1 < math.prod(shape[axis + 1 :]) < storing.SHORTEST_ROW and sharing >= _FEWEST_SHARING
    return [has or (is_short and own == axis) for own, has in enumerate(varies)]


def reduced(builder: Builder, kind: Kind, view: View, axes: Sequence[int], reducing: Reducing) -> View:
    """The sum, maximum or minimum along `axes`."""
    shape = tuple(size for i, size in enumerate(view.shape) if i not in axes)
    if unreduced := _unreduced(view, kind):
        view, axes = unreduced, [*axes, len(view.shape)]
    result = reduced_by(builder, kind, view, axes, reducing)
    assert result
    return views.reshaped(builder, result, shape)


def _unreduced(view: View, kind: Kind) -> View | None:
    """What an earlier reduction made the view from, with the reduced elements along one more axis.

    Under `vmap` a scale's gradient is summed over the batch first, which alone would leave a large array.
    """
    op = view.node.op
    if not (
        isinstance(op, Reduction)
        and op.kind == kind
        and op.broadcast.size < _SHORT_REDUCTION * op.broadcast.count
    ):
        return None
    runs = View.of(view.node.operands[0], op.broadcast.shape)
    kept_first = runs.taken(sorted(range(len(runs.axes)), key=lambda axis: not op.broadcast.strides[axis]))
    order, length = view.order, op.broadcast.size // op.broadcast.count
    if math.prod(view.shape) > view.node.size or any(len(axis) > 1 for axis in view.axes):
        return None
    unreduced = kept_first.reshaped((*view.taken(order).shape, length))
    return unreduced and unreduced.placed((*view.shape, length), [*order, len(order)])


def reduced_by(
    builder: Builder, kind: Kind, view: View, axes: Sequence[int], reducing: Reducing
) -> View | None:
    """Reduces a view along `axes`, which stay with size 1. It gives None if `reducing` does."""
    (split,), origins = views.aligned(builder, [view])
    order = [axis for axis in split.order if split.strides[axis]]
    sizes = split.taken(order).shape
    broadcast = Strided.broadcast(sizes, [origins[axis] not in axes for axis in order])
    if not (node := view.node if broadcast.is_whole else reducing(view.node, broadcast)):
        return None
    kept = tuple(1 if origin in axes else size for origin, size in zip(origins, split.shape, strict=True))
    result = View.of(node, broadcast.within(sizes)).placed(kept, order)
    repeats = math.prod(split.shape) // math.prod(kept) * node.size // view.node.size
    if kind == "sum" and repeats > 1:
        result = applied(builder, lax.mul_p, result, View.of(builder.constant(repeats, node.dtype)))
    return views.reshaped(
        builder, result, tuple(1 if i in axes else size for i, size in enumerate(view.shape))
    )


def stages(broadcast: Strided) -> tuple[Strided, Strided]:
    """Splits a reduction in two: to a short group's channels, and across those. The second may be whole."""
    sizes, varies = broadcast.shape, broadcast.over(broadcast.shape)
    first = Strided.broadcast(sizes, _by_channel(sizes, varies))
    return first, Strided.broadcast(first.within(sizes), varies)


def reduction(builder: Builder, kind: Kind, node: Node, broadcast: Strided) -> Node:
    """Adds a node for each stage of a reduction. This is the plain `Reducing`."""
    for stage in stages(broadcast):
        if not stage.is_whole:
            node = builder.node(Reduction(kind, stage), [node], kept_shape(stage), node.dtype)
    return node


def kept_shape(broadcast: Strided) -> tuple[int, ...]:
    return tuple(size for size, stride in broadcast.pieces if stride)


@functools.cache
def _operation(primitive: core.Primitive) -> Operation:
    return Operation(primitive, (("out_dtype", None),) if primitive is lax.mul_p else ())


def applied(builder: Builder, primitive: core.Primitive, *operands: View) -> View:
    """Maps a primitive that has no parameters. The result has the dtype of the last operand."""
    return mapped(builder, _operation(primitive), operands, operands[-1].node.dtype)


def constant_of(view: View) -> np.number | None:
    return view.node.op.scalar.value if isinstance(view.node.op, Constant) else None
