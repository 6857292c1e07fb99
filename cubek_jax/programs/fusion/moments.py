"""Sums of deviations from a mean, from the pass over memory that gave the mean.

A normalisation and its derivative are a chain of sums, each waiting for the one before. Two kinds need not
wait: that of `(x - mean) ** 2`, and that of `x - mean` times factors which are constant along the sum. The
second is zero but for the mean's rounding, so its factors can move out of it. Those of any other sum cannot,
because it might overflow without them.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import lax
from jax.extend import core

from cubek_jax.programs.fusion import arithmetic, storing, views
from cubek_jax.programs.fusion.graph import Builder, Map, Move, Node, Pick, Reduction
from cubek_jax.programs.fusion.views import View
from pallas_kernels.problems import dtypes
from pallas_kernels.problems.formula import Operation
from pallas_kernels.problems.strided import Shape, Strided, cuts_in, shape_with
from pallas_kernels.problems.sweep import MOMENTS

# How many operations may lie between the deviations and their sum. A variance's derivative has about four.
_NEAR = 8


class _Deviations(NamedTuple):
    """`x - mean`. Its reduction's first stage leaves `fine`, over which the mean lies as `broadcast_mean`."""

    x: Node
    mean: Node
    broadcast_mean: Node
    fine: Strided


@dataclasses.dataclass(frozen=True)
class Sums:
    builder: Builder
    depth: int = _NEAR

    def of(self, node: Node, broadcast: Strided) -> Node:
        """The sum along the axes that `broadcast` lacks."""
        return (
            self._of_squares(node, broadcast)
            or self._with_residue(node, broadcast)
            or arithmetic.reduction(self.builder, "sum", node, broadcast)
        )

    def _of_squares(self, node: Node, broadcast: Strided) -> Node | None:
        if not (_is_square(node) and (deviations := self._deviations(node.operands[0], broadcast))):
            return None
        # On an array that is left to XLA, two passes take less time than the arithmetic here.
        if not storing.is_swept(self.builder.node(Reduction("sum", deviations.fine), [deviations.x])):
            return None
        shift, first, second, moved = self._moments(deviations)
        squares = self._apply(
            lax.add_p, second, self._apply(lax.mul_p, shift, self._apply(lax.add_p, first, moved))
        )
        # Rounding may go below zero. An overflow is an infinity, and a NaN only if `x` was not finite.
        overflowed = self._apply(lax.add_p, self._apply(lax.abs_p, shift), np.inf)
        total = self._where_finite(squares, self._apply(lax.max_p, squares, 0), overflowed)
        return views.dense(self.builder, self._across_channels(total, broadcast))

    def _with_residue(self, node: Node, broadcast: Strided) -> Node | None:
        """The sum, if it is a residue, or if it joins cotangents of which one is."""
        if node.name == "neg":
            return self._negated(node, broadcast, self._deeper._with_residue)
        if node.name != "add_any":
            return self._residue(node, broadcast)
        terms, axes = self._terms(node, broadcast)
        residues = [self._along(term, axes, self._deeper._with_residue) for term in terms]
        if not any(residues):
            return None
        totals = [
            residue or arithmetic.reduced_by(self.builder, "sum", term, axes, self._deeper.of)
            for residue, term in zip(residues, terms, strict=True)
        ]
        return views.dense(self.builder, self._apply(lax.add_p, *filter(None, totals)))

    def _residue(self, node: Node, broadcast: Strided) -> Node | None:
        """The sum of deviations with known moments, times any factors constant along it; else None."""
        if deviations := self._deviations(node, broadcast):
            if not self.builder.find(Reduction("moments", deviations.fine), deviations.x):
                return None
            total = self._across_channels(self._moments(deviations)[-1], broadcast)
            bounded = self._where_finite(total, total, self._constant(0, node.dtype))
            return views.dense(
                self.builder, self._where_finite(View.of(deviations.mean, total.shape), bounded, total)
            )
        if node.name == "neg":
            return self._negated(node, broadcast, self._deeper._residue)
        terms, axes = self._terms(node, broadcast) if node.name == "mul" else ([], [])
        for factor, term in zip(terms, terms[::-1], strict=True):
            is_constant = not any(stride for axis in axes for _, stride in factor.axes[axis])
            if is_constant and (residue := self._along(term, axes, self._deeper._residue)):
                kept = tuple(() if i in axes else own for i, own in enumerate(factor.axes))
                factor = View(kept, factor.node)
                # Under an infinite factor, terms of both signs add up to a NaN.
                poison = self._apply(lax.sub_p, factor, factor)
                product = self._apply(lax.mul_p, factor, residue)
                return views.dense(self.builder, self._apply(lax.add_p, product, poison))
        return None

    def _negated(self, node: Node, broadcast: Strided, reducing: arithmetic.Reducing) -> Node | None:
        terms, axes = self._terms(node, broadcast)
        total = self._along(terms[0], axes, reducing) if terms else None
        return views.dense(self.builder, self._apply(lax.neg_p, total)) if total else None

    def _deviations(self, node: Node, broadcast: Strided) -> _Deviations | None:
        """The node as an array less its own mean along the axes that `broadcast` lacks, if it is that."""
        builder, (fine, across) = self.builder, arithmetic.stages(broadcast)
        is_difference = node.op == Map(Operation(lax.sub_p), (Strided.whole(node.size), fine))
        if not is_difference or node.dtype not in dtypes.FLOATS[:2]:
            return None
        x, broadcast_mean = node.operands
        mean = broadcast_mean.operands[0] if isinstance(broadcast_mean.op, Move) else broadcast_mean
        total, population = (
            arithmetic.reduction(builder, "sum", x, broadcast),
            broadcast.size // broadcast.count,
        )
        is_mean = (mean.name, mean.operands) in [
            ("div", (total, builder.constant(population, x.dtype))),
            ("mul", (total, builder.constant(1 / population, x.dtype))),
            ("mul", (builder.constant(1 / population, x.dtype), total)),
        ]
        if not is_mean or broadcast_mean is not views.dense(
            builder, views.broadcast_to(mean, across, across.shape)
        ):
            return None
        return _Deviations(x, mean, broadcast_mean, fine)

    def _moments(self, deviations: _Deviations) -> tuple[View, View, View, View]:
        """The pivot less the mean, the two moments about the pivot, and the first about the mean."""
        x, _, mean, fine = deviations
        moments, shape = self.builder.node(Reduction("moments", fine), [x]), arithmetic.kept_shape(fine)
        pivot, first, second = (
            View.of(self.builder.node(Pick(i), [moments], shape, x.dtype)) for i in range(len(MOMENTS))
        )
        shift = self._apply(lax.sub_p, pivot, View.of(mean, shape))
        moved = self._apply(lax.add_p, first, self._apply(lax.mul_p, shift, fine.size // fine.count))
        return shift, first, second, moved

    def _across_channels(self, view: View, broadcast: Strided) -> View:
        """The second stage of a sum."""
        node, (_, across) = views.dense(self.builder, view), arithmetic.stages(broadcast)
        return View.of(node if across.is_whole else arithmetic.reduction(self.builder, "sum", node, across))

    def _terms(self, node: Node, broadcast: Strided) -> tuple[list[View], list[int]]:
        """A map's operands in one shape, and the axes of that to sum. None are given if it is too deep."""
        assert isinstance(node.op, Map)
        shape = shape_with(node.size, cuts_in([broadcast, *node.op.broadcasts]))
        if not (shape and self.depth) or any(operand.dtype != node.dtype for operand in node.operands):
            return [], []
        terms = [_unmoved(*pair, shape) for pair in zip(node.operands, node.op.broadcasts, strict=True)]
        return terms, [axis for axis, has in enumerate(broadcast.over(shape)) if not has]

    @property
    def _deeper(self) -> "Sums":
        return Sums(self.builder, self.depth - 1)

    def _along(self, view: View, axes: list[int], reducing: arithmetic.Reducing) -> View | None:
        """Sums a term along `axes`. One that is constant along any part of them has no residue: None."""
        is_repeated = any(not stride for axis in axes for _, stride in view.axes[axis])
        return None if is_repeated else arithmetic.reduced_by(self.builder, "sum", view, axes, reducing)

    def _constant(self, value: float, dtype: np.dtype) -> View:
        return View.of(self.builder.constant(value, dtype))

    def _apply(self, primitive: core.Primitive, first: View, *others: View | float) -> View:
        operands = (x if isinstance(x, View) else self._constant(x, first.node.dtype) for x in others)
        return arithmetic.applied(self.builder, primitive, first, *operands)

    def _where_finite(self, tested: View, finite: View, otherwise: View) -> View:
        is_finite = arithmetic.mapped(self.builder, Operation(lax.is_finite_p), [tested], dtypes.BOOL)
        return arithmetic.applied(self.builder, lax.select_n_p, is_finite, otherwise, finite)


def _unmoved(node: Node, broadcast: Strided, shape: Shape) -> View:
    """A map's operand as a view, without the per-channel copy that hides that a statistic is constant."""
    source = View(node.op.view.axes, node.operands[0]) if isinstance(node.op, Move) else None
    if source and not broadcast.is_whole and (view := source.reshaped(broadcast.within(shape))):
        return view.placed(shape, range(len(shape)))
    return views.broadcast_to(node, broadcast, shape)


def _is_square(node: Node) -> bool:
    if (
        not isinstance(node.op, Map)
        or not node.op.broadcasts[0].is_whole
        or node.dtype != node.operands[0].dtype
    ):
        return False
    is_self_product = node.name == "mul" and len({*node.operands}) == 1 == len({*node.op.broadcasts})
    is_second_power = node.op.operation == Operation(lax.integer_pow_p, (("y", 2),))
    return is_self_product or is_second_power or node.name == "square"
