"""Elementwise work and sums on views. Each runs in the order of its operand's node, and so moves nothing.

Differentiating a normalisation gives a chain of sums, each waiting for the one before. Here they become
independent, and most turn out to be known already, so that one pass over memory gives them all.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax
from jax.extend import core

from cubek_jax.programs.fusion import views
from cubek_jax.programs.fusion.graph import Builder, Constant, Fold, Map, Node, Pick
from cubek_jax.programs.fusion.views import View
from pallas_kernels.problems import dtypes
from pallas_kernels.problems.formula import Operation
from pallas_kernels.problems.spread import Spread, cuts_in, shape_with
from pallas_kernels.problems.sweep import MOMENTS, Kind

# A group of up to so many channels is too short for vectors, so its statistics are kept for each channel...
_SHORT_GROUP = 64
# ...if there are still at least so many elements to each.
_FEWEST_SHARING = 16
# A fold of fewer elements than this is merged with the next, so that its result need not be stored.
_SHORT_FOLD = 1024
# How many operations apart a sum and its use may be for the two to be matched. A mean takes about three.
_NEAR = 8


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


def folded(builder: Builder, kind: Kind, view: View, axes: Sequence[int]) -> View:
    """The sum, maximum or minimum along `axes`."""
    shape = tuple(size for i, size in enumerate(view.shape) if i not in axes)
    if unfolded := _unfolded(view, kind):
        view, axes = unfolded, [*axes, len(view.shape)]
    result = _folded(builder, kind, view, axes, _Sums(builder, may_fold=True))
    assert result
    return views.reshaped(builder, result, shape)


def _unfolded(view: View, kind: Kind) -> View | None:
    """What an earlier fold made the view from, with the folded elements along one more axis.

    Under `vmap` a scale's gradient is summed over the batch first, which alone would leave a large array.
    """
    op = view.node.op
    if not (isinstance(op, Fold) and op.kind == kind and op.spread.size < _SHORT_FOLD * op.spread.count):
        return None
    runs = View.of(view.node.operands[0], tuple(size for size, _ in op.spread.runs))
    kept_first = runs.taken(sorted(range(len(runs.axes)), key=lambda axis: not op.spread.runs[axis][1]))
    order, length = view.order, op.spread.size // op.spread.count
    if math.prod(view.shape) > view.node.size or any(len(axis) > 1 for axis in view.axes):
        return None
    unfolded = kept_first.reshaped((*view.taken(order).shape, length))
    return unfolded and unfolded.placed((*view.shape, length), [*order, len(order)])


def _folded(builder: Builder, kind: Kind, view: View, axes: Sequence[int], sums: "_Sums") -> View | None:
    """The folded axes stay, with size 1."""
    (split,), origins = views.aligned(builder, [view])
    order = [axis for axis in split.order if split.strides[axis]]
    sizes = [split.shape[axis] for axis in order]
    wanted = [origins[axis] not in axes for axis in order]
    node: Node | None = view.node
    for varies in (_by_channel(sizes, wanted), wanted):
        spread = Spread.of(sizes, varies)
        sizes = list(spread.within(sizes))
        if node and not spread.is_whole:
            node = sums.of(node, spread) if kind == "sum" else _fold(builder, kind, node, spread)
    if not node:
        return None
    kept = tuple(1 if origin in axes else size for origin, size in zip(origins, split.shape, strict=True))
    result = View.of(node, tuple(sizes)).placed(kept, order)
    repeats = math.prod(split.shape) // math.prod(kept) * node.size // view.node.size
    if kind == "sum" and repeats > 1:
        result = _apply(builder, lax.mul_p, result, View.of(builder.constant(repeats, node.dtype)))
    return views.reshaped(
        builder, result, tuple(1 if i in axes else size for i, size in enumerate(view.shape))
    )


def _fold(builder: Builder, kind: Kind, node: Node, spread: Spread) -> Node:
    return builder.node(Fold(kind, spread), [node], _kept(spread), node.dtype)


def _kept(spread: Spread) -> tuple[int, ...]:
    return tuple(size for size, has in spread.runs if has)


@functools.cache
def _operation(primitive: core.Primitive) -> Operation:
    return Operation(primitive, (("out_dtype", None),) if primitive is lax.mul_p else ())


def _apply(builder: Builder, primitive: core.Primitive, *operands: View) -> View:
    return mapped(builder, _operation(primitive), operands, operands[0].node.dtype)


def _name(node: Node) -> str:
    return node.op.operation.name if isinstance(node.op, Map) else ""


class _Sums:
    """Writes a sum in terms of those that the graph has. Unless it `may_fold`, it adds none."""

    def __init__(self, builder: Builder, may_fold: bool, depth: int = _NEAR) -> None:
        self.builder, self.may_fold, self.depth = builder, may_fold, depth

    def of(self, node: Node, spread: Spread) -> Node | None:
        if known := self.builder.find(Fold("sum", spread), node):
            return known
        # In half precision each term is rounded, and a factor cannot move past that.
        if self.depth and isinstance(node.op, Map) and node.dtype in dtypes.FLOATS[:2]:
            rewritten = self._from_moments(node, spread) or self._term_by_term(node, node.op, spread)
            if rewritten:
                return views.dense(self.builder, rewritten)
        return _fold(self.builder, "sum", node, spread) if self.may_fold else None

    def _term_by_term(self, node: Node, op: Map, spread: Spread) -> View | None:
        builder, shape = self.builder, shape_with(node.size, cuts_in([spread, *op.spreads]))
        if not shape or any(operand.dtype != node.dtype for operand in node.operands):
            return None
        axes = [axis for axis, has in enumerate(spread.over(shape)) if not has]
        terms = [View.spread(*pair, shape) for pair in zip(node.operands, op.spreads, strict=True)]

        if _name(node) == "neg":
            total = self._further(terms[0], axes, self.may_fold)
            return total and _apply(builder, lax.neg_p, total)
        # `add_any` joins cotangents. A sum that the user wrote, such as `x - mean`, may cancel.
        rule = {"add_any": self._distributed, "mul": self._factored}.get(_name(node))
        return (rule(terms[0], terms[1], axes) or rule(terms[1], terms[0], axes)) if rule else None

    def _distributed(self, known: View, other: View, axes: Sequence[int]) -> View | None:
        """If the known term is a product, whose factor may wait for a sum, the other is worth a new fold."""
        first = self._further(known, axes)
        second = first and self._further(other, axes, self.may_fold and _name(known.node) == "mul")
        return _apply(self.builder, lax.add_p, first, second) if first and second else None

    def _factored(self, factor: View, term: View, axes: Sequence[int]) -> View | None:
        """The term is summed first, along those axes on which the factor is constant."""
        inner = [axis for axis in axes if not factor.strides[axis]]
        if inner != axes and math.prod(term.shape[axis] for axis in inner) < _FEWEST_SHARING:
            return None
        # Terms are divided by their maximum just because their own sum might overflow.
        if _follows(factor.node, lambda fold: fold.is_extreme):
            return None
        would_wait = self.may_fold and inner == axes and _follows(factor.node, lambda fold: True)
        if not (total := self._further(term, inner, may_fold=would_wait)):
            return None
        apply = functools.partial(_apply, self.builder)
        factor = View(factor.node, tuple(() if i in inner else own for i, own in enumerate(factor.axes)))
        # Under an infinite factor, terms of both signs add up to a NaN.
        product = apply(lax.add_p, apply(lax.mul_p, factor, total), apply(lax.sub_p, factor, factor))
        return self._further(product, axes, may_fold=True)

    def _further(self, term: View, axes: Sequence[int], may_fold: bool = False) -> View | None:
        return _folded(self.builder, "sum", term, axes, _Sums(self.builder, may_fold, self.depth - 1))

    def _from_moments(self, node: Node, spread: Spread) -> View | None:
        """The sum of `x - mean` or of its square, where the mean comes from the same sum of `x`."""
        builder, is_squared = self.builder, _is_square(node)
        centred = node.operands[0] if is_squared else node
        if centred.op != Map(Operation(lax.sub_p), (Spread.whole(node.size), spread)):
            return None
        x, mean = centred.operands
        total, is_known = builder.find(Fold("sum", spread), x), builder.find(Fold("moments", spread), x)
        if not ((self.may_fold or is_known) and _follows(mean, lambda fold: fold is total)):
            return None
        moments = builder.node(Fold("moments", spread), [x])
        pivot, first, second = (
            View.of(builder.node(Pick(i), [moments], _kept(spread), x.dtype)) for i in range(len(MOMENTS))
        )
        apply = functools.partial(_apply, builder)
        shift = apply(lax.sub_p, pivot, View.of(mean, _kept(spread)))
        population = View.of(builder.constant(spread.size // spread.count, x.dtype))
        moved = apply(lax.add_p, first, apply(lax.mul_p, population, shift))
        if not is_squared:
            return moved
        squares = apply(lax.add_p, second, apply(lax.mul_p, shift, apply(lax.add_p, first, moved)))
        return apply(lax.max_p, squares, View.of(builder.constant(0, x.dtype)))  # Rounding may go below it.


def _is_square(node: Node) -> bool:
    if not isinstance(node.op, Map) or not node.op.spreads[0].is_whole:
        return False
    is_self_product = _name(node) == "mul" and len({*node.operands}) == 1 == len({*node.op.spreads})
    is_second_power = node.op.operation == Operation(lax.integer_pow_p, (("y", 2),))
    return is_self_product or is_second_power or _name(node) == "square"


def _follows(node: Node, matches: Callable[[Node], bool]) -> bool:
    """Whether a few operations on arrays no larger than `node` lead to it from a fold that `matches`."""
    nearby = {node}
    for _ in range(2 * _NEAR):
        if any(isinstance(near.op, Fold) and matches(near) for near in nearby):
            return True
        nearby = {operand for near in nearby for operand in near.operands if operand.size <= node.size}
    return False


def constant_of(view: View) -> np.number | None:
    return view.node.op.scalar.value if isinstance(view.node.op, Constant) else None
