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
from cubek_jax.programs.fusion.graph import Builder, Fold, Map, Move, Node, Pick
from cubek_jax.programs.fusion.views import View
from pallas_kernels.problems import dtypes
from pallas_kernels.problems.formula import Operation
from pallas_kernels.problems.spread import Shape, Spread, cuts_in, shape_with
from pallas_kernels.problems.sweep import MOMENTS

# How many operations may lie between the deviations and their sum. A variance's derivative has about four.
_NEAR = 8


class _Deviations(NamedTuple):
    """`x - mean`. The first stage of its fold leaves `fine`, over which the mean lies as `spread_mean`."""

    x: Node
    mean: Node
    spread_mean: Node
    fine: Spread


@dataclasses.dataclass(frozen=True)
class Sums:
    builder: Builder
    depth: int = _NEAR

    def of(self, node: Node, spread: Spread) -> Node:
        """The sum along the axes that `spread` lacks."""
        return (
            self._of_squares(node, spread)
            or self._with_residue(node, spread)
            or arithmetic.fold(self.builder, "sum", node, spread)
        )

    def _of_squares(self, node: Node, spread: Spread) -> Node | None:
        if not (_is_square(node) and (deviations := self._deviations(node.operands[0], spread))):
            return None
        # On an array that is left to XLA, two passes take less time than the arithmetic here.
        if not storing.is_swept(self.builder.node(Fold("sum", deviations.fine), [deviations.x])):
            return None
        shift, first, second, moved = self._moments(deviations)
        squares = self._apply(
            lax.add_p, second, self._apply(lax.mul_p, shift, self._apply(lax.add_p, first, moved))
        )
        # Rounding may go below zero. An overflow is an infinity, and a NaN only if `x` was not finite.
        overflowed = self._apply(lax.add_p, self._apply(lax.abs_p, shift), np.inf)
        total = self._where_finite(squares, self._apply(lax.max_p, squares, 0), overflowed)
        return views.dense(self.builder, self._across_channels(total, spread))

    def _with_residue(self, node: Node, spread: Spread) -> Node | None:
        """The sum, if it is a residue, or if it joins cotangents of which one is."""
        if node.name == "neg":
            return self._negated(node, spread, self._deeper._with_residue)
        if node.name != "add_any":
            return self._residue(node, spread)
        terms, axes = self._terms(node, spread)
        residues = [self._along(term, axes, self._deeper._with_residue) for term in terms]
        if not any(residues):
            return None
        totals = [
            residue or arithmetic.folded_by(self.builder, "sum", term, axes, self._deeper.of)
            for residue, term in zip(residues, terms, strict=True)
        ]
        return views.dense(self.builder, self._apply(lax.add_p, *filter(None, totals)))

    def _residue(self, node: Node, spread: Spread) -> Node | None:
        """The sum of deviations whose moments are known, under any factors that are constant along it."""
        if deviations := self._deviations(node, spread):
            if not self.builder.find(Fold("moments", deviations.fine), deviations.x):
                return None
            total = self._across_channels(self._moments(deviations)[-1], spread)
            bounded = self._where_finite(total, total, self._constant(0, node.dtype))
            return views.dense(
                self.builder, self._where_finite(View.of(deviations.mean, total.shape), bounded, total)
            )
        if node.name == "neg":
            return self._negated(node, spread, self._deeper._residue)
        terms, axes = self._terms(node, spread) if node.name == "mul" else ([], [])
        for factor, term in zip(terms, terms[::-1], strict=True):
            is_constant = not any(stride for axis in axes for _, stride in factor.axes[axis])
            if is_constant and (residue := self._along(term, axes, self._deeper._residue)):
                kept = tuple(() if i in axes else own for i, own in enumerate(factor.axes))
                factor = View(factor.node, kept)
                # Under an infinite factor, terms of both signs add up to a NaN.
                poison = self._apply(lax.sub_p, factor, factor)
                product = self._apply(lax.mul_p, factor, residue)
                return views.dense(self.builder, self._apply(lax.add_p, product, poison))
        return None

    def _negated(self, node: Node, spread: Spread, folding: arithmetic.Folding) -> Node | None:
        terms, axes = self._terms(node, spread)
        total = self._along(terms[0], axes, folding) if terms else None
        return views.dense(self.builder, self._apply(lax.neg_p, total)) if total else None

    def _deviations(self, node: Node, spread: Spread) -> _Deviations | None:
        """The node as an array less its own mean along the axes that `spread` lacks, if it is that."""
        builder, (fine, across) = self.builder, arithmetic.stages(spread)
        is_difference = node.op == Map(Operation(lax.sub_p), (Spread.whole(node.size), fine))
        if not is_difference or node.dtype not in dtypes.FLOATS[:2]:
            return None
        x, spread_mean = node.operands
        mean = spread_mean.operands[0] if isinstance(spread_mean.op, Move) else spread_mean
        total, population = arithmetic.fold(builder, "sum", x, spread), spread.size // spread.count
        is_mean = (mean.name, mean.operands) in [
            ("div", (total, builder.constant(population, x.dtype))),
            ("mul", (total, builder.constant(1 / population, x.dtype))),
            ("mul", (builder.constant(1 / population, x.dtype), total)),
        ]
        if not is_mean or spread_mean is not views.dense(builder, View.spread(mean, across, across.shape)):
            return None
        return _Deviations(x, mean, spread_mean, fine)

    def _moments(self, deviations: _Deviations) -> tuple[View, View, View, View]:
        """The pivot less the mean, the two moments about the pivot, and the first about the mean."""
        x, _, mean, fine = deviations
        moments, shape = self.builder.node(Fold("moments", fine), [x]), arithmetic.kept_shape(fine)
        pivot, first, second = (
            View.of(self.builder.node(Pick(i), [moments], shape, x.dtype)) for i in range(len(MOMENTS))
        )
        shift = self._apply(lax.sub_p, pivot, View.of(mean, shape))
        moved = self._apply(lax.add_p, first, self._apply(lax.mul_p, shift, fine.size // fine.count))
        return shift, first, second, moved

    def _across_channels(self, view: View, spread: Spread) -> View:
        """The second stage of a sum."""
        node, (_, across) = views.dense(self.builder, view), arithmetic.stages(spread)
        return View.of(node if across.is_whole else arithmetic.fold(self.builder, "sum", node, across))

    def _terms(self, node: Node, spread: Spread) -> tuple[list[View], list[int]]:
        """A map's operands in one shape, and the axes of that to sum. None are given if it is too deep."""
        assert isinstance(node.op, Map)
        shape = shape_with(node.size, cuts_in([spread, *node.op.spreads]))
        if not (shape and self.depth) or any(operand.dtype != node.dtype for operand in node.operands):
            return [], []
        terms = [_unmoved(*pair, shape) for pair in zip(node.operands, node.op.spreads, strict=True)]
        return terms, [axis for axis, has in enumerate(spread.over(shape)) if not has]

    @property
    def _deeper(self) -> "Sums":
        return Sums(self.builder, self.depth - 1)

    def _along(self, view: View, axes: list[int], folding: arithmetic.Folding) -> View | None:
        """A term's sum. One that is constant along it, or along a part of it, holds no residue."""
        is_repeated = any(not stride for axis in axes for _, stride in view.axes[axis])
        return None if is_repeated else arithmetic.folded_by(self.builder, "sum", view, axes, folding)

    def _constant(self, value: float, dtype: np.dtype) -> View:
        return View.of(self.builder.constant(value, dtype))

    def _apply(self, primitive: core.Primitive, first: View, *others: View | float) -> View:
        operands = (x if isinstance(x, View) else self._constant(x, first.node.dtype) for x in others)
        return arithmetic.applied(self.builder, primitive, first, *operands)

    def _where_finite(self, tested: View, finite: View, otherwise: View) -> View:
        is_finite = arithmetic.mapped(self.builder, Operation(lax.is_finite_p), [tested], dtypes.BOOL)
        return arithmetic.applied(self.builder, lax.select_n_p, is_finite, otherwise, finite)


def _unmoved(node: Node, spread: Spread, shape: Shape) -> View:
    """A map's operand. A group's statistic was copied for each channel, which hides that it is constant."""
    if isinstance(node.op, Move) and not spread.is_whole:
        source = View(node.operands[0], tuple((piece,) for piece in node.op.pieces))
        if view := source.reshaped(spread.within(shape)):
            return view.placed(shape, range(len(shape)))
    return View.spread(node, spread, shape)


def _is_square(node: Node) -> bool:
    if (
        not isinstance(node.op, Map)
        or not node.op.spreads[0].is_whole
        or node.dtype != node.operands[0].dtype
    ):
        return False
    is_self_product = node.name == "mul" and len({*node.operands}) == 1 == len({*node.op.spreads})
    is_second_power = node.op.operation == Operation(lax.integer_pow_p, (("y", 2),))
    return is_self_product or is_second_power or node.name == "square"
