"""Writes a loop as a `Recurrence`, if the rows of a batch never meet in it.

It goes back from the loop's results. Each value is asked for with the axis that has its rows, and a rule
finds that axis in the operands. The other axes, in their order, are its features. A value with no such axis
is the same in all the rows, and each computes it.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from cubek_jax.primitives import fused
from cubek_jax.programs import gains
from cubek_jax.programs.loops.body import Body, Loop, Values
from pallas_kernels.problems import Array, Recurrence, dtypes, precision, recurrence
from pallas_kernels.problems.formula import IDENTITIES, PRIMITIVES, Operation, Scalar, Source
from pallas_kernels.problems.geometry import MAX_AXIS
from pallas_kernels.problems.recurrence import Apply, Carried, Join, Multiply, Part, Read, Reduce, Value
from pallas_kernels.problems.strided import Shape
from pallas_kernels.support import jaxprs
from pallas_kernels.support.jaxprs import Atom, Equation, Jaxpr

Axis = int | None

_MOST_EQUATIONS = 1500  # A longer body takes long to compile, and has enough work to hide XLA's loop.
_DEEPEST = 150  # Equations in a row, at a few Python frames each.
_WIDEST = 4096  # Features. A sum of so many is still accurate, and their rows fit a cache.
_NO_STEPS = recurrence.Body((), (), ())


class _RowsMeet(Exception):
    """Raised where a loop is not, or cannot be shown to be, a recurrence of this many rows."""


class _Operand(NamedTuple):
    """An operand of the kernel: a value of the body with its axes in this order, as an array of this type."""

    atom: core.Var
    order: tuple[int, ...]
    array: Array


def has_products(body: Jaxpr) -> bool:
    """Whether a turn multiplies enough for any rewriting to repay its copies."""
    dots = (equation for equation in jaxprs.walk(body) if equation.primitive is lax.dot_general_p)
    return sum(gains.multiplications(gains.Op.of(dot)) for dot in dots) >= gains.TINY


def kernel_of(
    body: Body, loop: Loop, turns: int, is_reversed: bool, is_conditional: bool = False
) -> "Kernel | None":
    """The loop as one kernel. Its rows are the free axis of its first product with a constant weight."""
    equations = body.needed([*loop.carries.values(), *loop.stacked], loop.scanned)
    products = [
        each
        for each in equations
        if each.primitive is lax.dot_general_p and any(map(body.varies, each.invars))
    ]
    if not products or len(equations) > _MOST_EQUATIONS:
        return None
    side = int(not body.varies(products[0].invars[0]))
    shape, summed = (
        jaxprs.aval(products[0].invars[side]).shape,
        products[0].params["dimension_numbers"][0][side],
    )
    rows = math.prod(size for axis, size in enumerate(shape) if axis not in summed)
    for choose in (min, max):  # Where several axes of a result are as long as the rows.
        with contextlib.suppress(_RowsMeet):
            return Kernel(
                body, loop, Recurrence(_NO_STEPS, (), turns, rows, is_reversed, is_conditional), choose
            )
    return None


def _features(shape: Shape, axis: Axis) -> list[int]:
    """The axes of the features, less those of size 1."""
    return [i for i, size in enumerate(shape) if i != axis and size > 1]


def _width(atom: Atom, axis: Axis) -> int:
    shape = jaxprs.aval(atom).shape
    return math.prod(shape[i] for i in _features(shape, axis))


def _rows_first(rank: int, axis: Axis) -> tuple[int, ...]:
    return tuple(sorted(range(rank), key=lambda i: i != axis))


def _require(holds: object) -> None:
    if not holds:
        raise _RowsMeet


class Kernel:
    """A loop as a `problem`, and how to `run` that on the loop's own arrays."""

    def __init__(self, body: Body, loop: Loop, outline: Recurrence, choose: Callable[..., Axis]) -> None:
        turns, rows = outline.turns, outline.rows
        self._body, self._loop, self._turns, self._rows = body, loop, turns, rows
        self._steps: dict[Value, int] = {}
        self._list: list[Value] = []
        self._operands: dict[_Operand, int] = {}
        self._value, self._depth = functools.cache(self._found), 0

        def axis_of(atom: Atom) -> Axis:
            return choose(
                (i for i, size in enumerate(jaxprs.aval(atom).shape) if size == rows > 1), default=None
            )

        self._results = [(atom, axis_of(atom)) for atom in (*loop.carries.values(), *loop.stacked)]
        self._carries = {carry: (i, self._results[i][1]) for i, carry in enumerate(loop.carries)}
        results = tuple(self._whole(*result) for result in self._results)
        carried, stacked = results[: len(loop.carries)], results[len(loop.carries) :]
        distinct = tuple(dict.fromkeys(stacked))
        self._numbers = [*range(len(carried)), *(len(carried) + distinct.index(step) for step in stacked)]
        steps = recurrence.Body(tuple(self._list), carried, distinct)
        self.problem = dataclasses.replace(
            outline, body=steps, arrays=tuple(each.array for each in self._operands)
        )
        _require(not outline.is_conditional or self._list[carried[0]].width == 1)
        _require(
            len({step.dtype for step in self._list if isinstance(step, Multiply)}) == 1
            and max(turns, rows) <= MAX_AXIS
        )

    def run(
        self, constants: Values, first: Sequence[jax.Array], stacks: Sequence[jax.Array]
    ) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
        scanned, leaves = dict(zip(self._loop.scanned, stacks, strict=True)), []
        for carry, (atom, axis) in zip(first, self._results, strict=False):
            by_rows = jnp.transpose(carry, _rows_first(np.ndim(carry), axis)).reshape(-1, _width(atom, axis))
            leaves.append(jnp.broadcast_to(by_rows, (self._rows, by_rows.shape[1])))
        for atom, order, array in self._operands:
            stack = (
                scanned[atom]
                if atom in scanned
                else jnp.expand_dims(self._body.extend(dict(constants), [atom])[0], 0)
            )
            leaves.append(stack.transpose(0, *(axis + 1 for axis in order)).reshape(array.shape))
        given, results = fused.placeholder.bind(*leaves, op="recurrence", problem=self.problem), []
        for result, (atom, axis) in zip(map(given.__getitem__, self._numbers), self._results, strict=True):
            shape, turns = jaxprs.aval(atom).shape, result.shape[:-2]
            if axis is None:
                results.append(lax.slice_in_dim(result, 0, 1, axis=-2).reshape((*turns, *shape)))
            else:
                by_rows = result.reshape(*turns, *(shape[i] for i in _rows_first(len(shape), axis)))
                results.append(jnp.moveaxis(by_rows, len(turns), len(turns) + axis))
        return results[: len(first)], results[len(first) :]

    # Values.

    def _found(self, variable: core.Var, axis: Axis) -> Source:
        """The step for a value. It has only one feature if all of the value's are alike."""
        aval, width = jaxprs.aval(variable), _width(variable, axis)
        _require(
            aval.dtype in dtypes.IN_KERNELS and aval.size and width <= _WIDEST and self._depth < _DEEPEST
        )
        if variable in self._carries:
            number, own = self._carries[variable]
            _require(own == axis)
            return self._step(Carried(width, aval.dtype, number))
        is_scanned, varies = variable in self._loop.scanned, self._body.varies(variable)
        equation = self._body.producer(variable, *(_RULES if varies else ["broadcast_in_dim"]))
        if equation and not is_scanned and (varies or _is_simple_broadcast(equation, axis)):
            self._depth += 1
            found = _RULES[equation.primitive.name](self, equation, variable, axis)
            self._depth -= 1
            return found
        _require(is_scanned or not varies)
        shape = self._turns if is_scanned else 1, 1 if axis is None else self._rows, width
        number = self._operand(variable, _rows_first(aval.ndim, axis), shape)
        return self._step(Read(width, aval.dtype, number, is_scanned, axis is not None))

    def _source(self, atom: Atom, axis: Axis) -> Source:
        aval = jaxprs.aval(atom)
        if isinstance(atom, core.Literal):
            _require(aval.size == 1 and aval.dtype in dtypes.IN_KERNELS)
            return Scalar.of(atom.val, aval.dtype)
        return self._value(atom, axis if axis is not None and aval.shape and aval.shape[axis] > 1 else None)

    def _whole(self, atom: Atom, axis: Axis) -> int:
        """The step for a value, with all its features."""
        source, width = self._source(atom, axis), _width(atom, axis)
        is_whole = isinstance(source, int) and self._list[source].width == width
        return source if is_whole else self._copied(source, width, jaxprs.aval(atom).dtype)  # type: ignore[return-value]

    def _copied(self, source: Source, width: int, dtype: np.dtype) -> int:
        return self._step(Apply(width, dtype, Operation.conversion(dtype), (source,)))

    def _step(self, step: Value) -> int:
        if step not in self._steps:
            self._steps[step] = len(self._list)
            self._list.append(step)
        return self._steps[step]

    def _operand(self, variable: core.Var, order: Sequence[int], shape: Shape) -> int:
        array = Array(shape, jaxprs.aval(variable).dtype)
        return self._operands.setdefault(_Operand(variable, tuple(order), array), len(self._operands))

    # A rule for each primitive.

    def _elementwise(self, equation: Equation, result: core.Var, axis: Axis) -> Source:
        sources = tuple(self._source(atom, axis) for atom in equation.invars)
        if equation.primitive.name in IDENTITIES:
            return sources[0]
        widths = {self._list[source].width for source in sources if isinstance(source, int)} | {1}
        shapes, operation = jaxprs.shapes([*equation.invars, result]), Operation.of(equation)
        _require(
            widths <= {1, _width(result, axis)}
            and all(len(shape) in (0, len(shapes[-1])) for shape in shapes)
        )
        return self._step(Apply(max(widths), jaxprs.aval(result).dtype, operation, sources))

    def _broadcast(self, equation: Equation, result: core.Var, axis: Axis) -> Source:
        _require(_is_simple_broadcast(equation, axis))
        return self._source(equation.invars[0], _axis_before_broadcast(equation, axis))

    def _transpose(self, equation: Equation, result: core.Var, axis: Axis) -> Source:
        order = equation.params["permutation"]
        features = [order[i] for i in _features(jaxprs.aval(result).shape, axis)]
        _require(features == sorted(features))
        return self._source(equation.invars[0], None if axis is None else order[axis])

    def _reshape(self, equation: Equation, result: core.Var, axis: Axis) -> Source:
        _require(equation.primitive.name == "squeeze" or not equation.params["dimensions"])
        before, after = jaxprs.shapes([equation.invars[0], result])
        if axis is not None:
            outer = math.prod(after[:axis])
            axis = next(
                (i for i, size in enumerate(before) if (size, math.prod(before[:i])) == (self._rows, outer)),
                None,
            )
            _require(axis is not None)
        return self._source(equation.invars[0], axis)

    def _inner(self, atom: Atom, axis: Axis, cut: int) -> int:
        """The features within each place on the axis `cut`, which must be the outermost that has any."""
        shape = jaxprs.aval(atom).shape
        _require(cut != axis and all(i >= cut for i in _features(shape, axis)))
        return _width(atom, axis) // shape[cut]

    def _slice(self, equation: Equation, result: core.Var, axis: Axis) -> Source:
        (whole,), parameters = equation.invars, equation.params
        before, after = jaxprs.shapes([whole, result])
        if not (cuts := [i for i in range(len(before)) if before[i] != after[i]]):
            return self._source(whole, axis)
        _require(len(cuts) == 1 and set(parameters.get("strides") or ()) <= {1})
        is_split = equation.primitive.name == "split"
        start = (
            sum(parameters["sizes"][: equation.outvars.index(result)])
            if is_split
            else parameters["start_indices"][cuts[0]]
        )
        first = int(start) * self._inner(whole, axis, cuts[0])
        return self._step(
            Part(_width(result, axis), jaxprs.aval(result).dtype, self._whole(whole, axis), first)
        )

    def _concatenate(self, equation: Equation, result: core.Var, axis: Axis) -> Source:
        self._inner(result, axis, equation.params["dimension"])
        parts = tuple(self._whole(atom, axis) for atom in equation.invars)
        return self._step(Join(_width(result, axis), jaxprs.aval(result).dtype, parts))

    def _stack(self, equation: Equation, result: core.Var, axis: Axis) -> Source:
        self._inner(result, axis, new := equation.params["axis"])
        parts = tuple(
            self._whole(atom, None if axis is None else axis - (axis > new)) for atom in equation.invars
        )
        return self._step(Join(_width(result, axis), jaxprs.aval(result).dtype, parts))

    def _unstack(self, equation: Equation, result: core.Var, axis: Axis) -> Source:
        (whole,), old, width = equation.invars, equation.params["axis"], _width(result, axis)
        own = None if axis is None else axis + (axis >= old)
        start = equation.outvars.index(result) * self._inner(whole, own, old)
        return self._step(Part(width, jaxprs.aval(result).dtype, self._whole(whole, own), start))

    def _pad(self, equation: Equation, result: core.Var, axis: Axis) -> Source:
        (x, filler), dtype = equation.invars, jaxprs.aval(result).dtype
        padded = [(i, config) for i, config in enumerate(equation.params["padding_config"]) if any(config)]
        if not padded:
            return self._source(x, axis)
        cut, (low, high, gap) = padded[0]
        _require(len(padded) == 1 and min(low, high) >= 0 and not gap)
        inner, value = self._inner(result, axis, cut), self._source(filler, None)
        before, after = (
            [self._copied(value, int(count) * inner, dtype)] if count else [] for count in (low, high)
        )
        return self._step(Join(_width(result, axis), dtype, (*before, self._whole(x, axis), *after)))

    def _reduce(self, equation: Equation, result: core.Var, axis: Axis) -> Source:
        (x,), dtype = equation.invars, jaxprs.aval(result).dtype
        kept = [i for i in range(jaxprs.aval(x).ndim) if i not in equation.params["axes"]]
        own = None if axis is None else kept[axis]
        if _width(x, own) == _width(result, axis):
            return self._source(x, own)
        _require(_width(result, axis) == 1 and dtypes.is_float(dtype))
        kind: Any = equation.primitive.name.removeprefix("reduce_")
        wide, source = dtypes.accumulator(dtype), self._whole(x, own)
        source = source if wide == dtype else self._copied(source, _width(x, own), wide)
        reduced = self._step(Reduce(1, wide, kind, source))
        return reduced if wide == dtype else self._copied(reduced, 1, dtype)

    def _dot(self, equation: Equation, result: core.Var, axis: Axis) -> Source:
        (summed, batch), avals = (
            equation.params["dimension_numbers"],
            jaxprs.avals([*equation.invars, result]),
        )
        side = int(not self._body.varies(equation.invars[0]))
        x, weights = equation.invars[side], equation.invars[1 - side]
        asked, types = equation.params["precision"], [aval.dtype for aval in avals]
        is_plain = precision.is_met(asked, types) and set(types) <= set(dtypes.FLOATS)
        _require(
            is_plain and not batch[0] and isinstance(weights, core.Var) and not self._body.varies(weights)
        )
        assert isinstance(weights, core.Var)
        free = [
            [i for i in range(aval.ndim) if i not in own] for aval, own in zip(avals, summed, strict=False)
        ]
        origin, own = (
            [(i, each) for i in (0, 1) for each in free[i]][axis] if axis is not None else (side, None)
        )
        _require(origin == side and set(_features(avals[side].shape, own)) <= set(summed[side]))
        order = [theirs for _, theirs in sorted(zip(summed[side], summed[1 - side], strict=True))]
        depth, width, wide = (
            _width(x, own),
            _width(result, axis),
            dtypes.accumulator(*(aval.dtype for aval in avals)),
        )
        source = whole = self._whole(x, own)
        while isinstance(part := self._list[whole], Part):
            whole = part.source
        if isinstance(self._list[whole], Read) or avals[side].dtype != wide:
            source = self._copied(source, depth, wide)
        operand = self._operand(weights, order + free[1 - side], (depth, width))
        product = self._step(Multiply(width, wide, source, operand, precision.parts(asked, types[:2], wide)))
        return product if avals[-1].dtype == wide else self._copied(product, width, avals[-1].dtype)


def _axis_before_broadcast(equation: Equation, axis: Axis) -> Axis:
    places, shape = list(equation.params["broadcast_dimensions"]), jaxprs.aval(equation.invars[0]).shape
    return places.index(axis) if axis in places and shape[places.index(axis)] > 1 else None


def _is_simple_broadcast(equation: Equation, axis: Axis) -> bool:
    """Whether a broadcast keeps the features as they are, or repeats just one."""
    places = list(equation.params["broadcast_dimensions"])
    width = _width(equation.invars[0], _axis_before_broadcast(equation, axis))
    return width in (1, _width(equation.outvars[0], axis)) and places == sorted(places)


_RULES: dict[str, Callable[[Kernel, Equation, core.Var, Axis], Source]] = {
    **{name: Kernel._elementwise for name, backends in PRIMITIVES.items() if "cpu" in backends},
    "broadcast_in_dim": Kernel._broadcast,
    "concatenate": Kernel._concatenate,
    "dot_general": Kernel._dot,
    "pad": Kernel._pad,
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min"), Kernel._reduce),
    **dict.fromkeys(("reshape", "squeeze"), Kernel._reshape),
    **dict.fromkeys(("slice", "split"), Kernel._slice),
    "stack": Kernel._stack,
    "transpose": Kernel._transpose,
    "unstack": Kernel._unstack,
}
