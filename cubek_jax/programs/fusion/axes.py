"""Follows some axes through the graph, whose nodes are flat and have none of their own.

In each node an axis is a stride, which is 0 where the node does not vary along it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from cubek_jax.programs.fusion.graph import Anchor, Node, Opaque, Pick
from pallas_kernels.problems import Product, dtypes
from pallas_kernels.problems.precision import Precision, is_met
from pallas_kernels.problems.product import SLOTS, factor_slots
from pallas_kernels.problems.strided import Shape, Strided, strides_of
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces

Strides = tuple[int, ...]
LEFT, RIGHT, RESULT = range(3)  # The places of a product's arrays.


class Unfit(Exception):
    """The axes cannot be followed."""


class Cut(Unfit):
    """They could be, if `axis` were split in two, with `inner` elements in the second."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


def through(view: Strided, shape: Shape, strides: Strides) -> Strides:
    """The strides in a view's array, of axes that have these `strides` among the view's own elements."""
    units = strides_of([size for size, _ in view.pieces])

    def moved(axis: int, size: int, stride: int) -> int:
        if not stride:
            return 0
        unit, (length, step) = next(
            pair for pair in zip(units, view.pieces, strict=True) if pair[0] <= stride
        )
        room, rest = divmod(unit * length, stride)
        if rest or stride % unit or max(size, room) % min(size, room):
            raise Unfit
        if size > room:
            raise Cut(axis, room)
        return stride // unit * step

    return tuple(map(moved, range(len(shape)), shape, strides))


def mapping(sizes: Sequence[int], sources: Sequence[int], targets: Sequence[int]) -> Strided:
    """The view from one array's elements to another's, given the strides of some axes in both."""
    axes = sorted(zip(sources, sizes, targets, strict=True), reverse=True)
    return Strided(tuple(((size, target),) for source, size, target in axes if source and size > 1))


def inverse(view: Strided) -> Strided:
    """The view that undoes a transpose."""
    sizes = [size for size, _ in view.pieces]
    return mapping(sizes, [stride for _, stride in view.pieces], strides_of(sizes))


class Dot(NamedTuple):
    """A plain product of floats, whether it is an anchor or was left to XLA.

    Attributes:
      arrays: its two factors and its result.
      sizes: those of all its axes.
      strides: theirs in each array.
    """

    node: Node
    arrays: tuple[Node, Node, Node]
    sizes: Shape
    strides: tuple[Strides, ...]
    precision: Precision

    @staticmethod
    def giving(result: Node) -> "Dot | None":
        """The product whose result this is, if it is one."""
        if result.op != Pick(0) or len((node := result.operands[0]).operands) != 2:
            return None
        arrays = node.operands[0], node.operands[1], result
        if any(array.dtype not in dtypes.FLOATS for array in arrays):
            return None
        if isinstance(node.op, Anchor) and isinstance(problem := node.op.problem, Product):
            if problem.form.windows or problem.form.groups > 1 or problem.epilogue or problem.saved:
                return None
            return Dot(node, arrays, *_merged(*_product_axes(problem)), problem.precision)
        if isinstance(node.op, Opaque) and _is_plain_dot(equation := node.op.equation):
            return Dot(node, arrays, *_merged(*_dot_axes(equation)), equation.params["precision"])
        return None

    @property
    def accumulator(self) -> np.dtype:
        return dtypes.accumulator(*(array.dtype for array in self.arrays))

    def beside(self, own: int, other: int, shape: Shape, strides: Strides) -> Strides:
        """The strides in the array `other`, of axes with `strides` in `own`, and then of the depth.

        The depth is the one axis that `own` lacks.
        """
        found = through(mapping(self.sizes, self.strides[own], self.strides[other]), shape, strides)
        return *found, next((self.strides[other][axis] for axis in self._lacking(own)), 0)

    def depth(self, own: int) -> int:
        return next((self.sizes[axis] for axis in self._lacking(own)), 1)

    def has_depth(self, own: int) -> bool:
        """Whether the array `own` lacks no more than one axis, which both the others have."""
        lacking = self._lacking(own)
        return len(lacking) <= 1 and all(
            sum(bool(each[axis]) for each in self.strides) == 2 for axis in lacking
        )

    def _lacking(self, own: int) -> list[int]:
        return [axis for axis, stride in enumerate(self.strides[own]) if not stride]


def _is_plain_dot(equation: jaxprs.Equation) -> bool:
    if equation.primitive is not lax.dot_general_p or not traces.is_plain(equation):
        return False
    avals = jaxprs.avals([*equation.invars, *equation.outvars])
    is_known = is_met(equation.params["precision"], (x.dtype for x in avals))
    return is_known and all(x.size and traces.is_on_device(x) for x in avals)


Labelled = Sequence[tuple[object, int]]  # The name and the size of each axis of an array.


def _product_axes(problem: Product) -> list[Labelled]:
    names = dict(zip(SLOTS, ("mk", "kn", "mn"), strict=True))
    arrays: list[Labelled] = []
    for slot in (*factor_slots(problem.slot), problem.slot):
        shape = problem.array(slot).shape
        labels = [*range(len(shape) - 2), *names[slot][problem.form.order(slot)]]
        arrays.append(list(zip(labels, shape, strict=True)))
    return arrays


def _dot_axes(equation: jaxprs.Equation) -> list[Labelled]:
    (summed, batch), arrays = equation.params["dimension_numbers"], []
    for side, shape in enumerate(jaxprs.shapes(equation.invars)):
        shared = {axis: number for number, axis in enumerate((*batch[side], *summed[side]))}
        arrays.append([(shared.get(axis, (side, axis)), size) for axis, size in enumerate(shape)])
    free = [axis for array in arrays for axis in array if isinstance(axis[0], tuple)]
    return [*arrays, [*(arrays[0][axis] for axis in batch[0]), *free]]


def _merged(*arrays: Labelled) -> tuple[Shape, tuple[Strides, ...]]:
    """The axes' sizes and strides, with any two joined that lie side by side in every array."""
    axes: dict[object, list[int]] = {}
    for place, array in enumerate(arrays, 1):
        for (label, size), stride in zip(array, strides_of([size for _, size in array]), strict=True):
            if size > 1:
                axes.setdefault(label, [size, 0, 0, 0])[place] = stride
    joined: list[list[int]] = []
    for size, *strides in sorted(axes.values(), key=lambda axis: axis[:0:-1]):
        inner = next((axis for axis in joined if strides == [axis[0] * stride for stride in axis[1:]]), None)
        if inner:
            inner[0] *= size
        else:
            joined.append([size, *strides])
    sizes, *by_array = zip(*joined[::-1], strict=True) if joined else [()] * 4
    return sizes, tuple(by_array)
