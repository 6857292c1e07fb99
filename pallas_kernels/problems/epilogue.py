"""Epilogues: the elementwise functions that a kernel applies to its sums, and their derivatives.

An epilogue is traced once, on scalars. `PRIMITIVES` says what it may hold, and which kernels evaluate that in
registers. Where a kernel cannot, it stores its sums and XLA applies the epilogue.
"""

import dataclasses
import functools
import hashlib
import itertools
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval
from jax.typing import ArrayLike

from pallas_kernels.problems import dtypes
from pallas_kernels.problems.arrays import Results
from pallas_kernels.problems.formula import Formula, Operation, Scalar
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import meshes, traces

IDENTITIES = frozenset({"copy", "stage", "stop_gradient"})
_BY_BACKENDS = {
    ("cpu", "hopper"): f"""
        abs add add_any and convert_element_type cos div eq erf exp exp2 ge gt integer_pow le log logistic lt
        max min mul ne neg not one_minus_square or rsqrt select_n sin sqrt square sub tanh xor
        {" ".join(IDENTITIES)}
    """,
    ("cpu",): """
        acos acosh asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp clz cosh digamma erf_inv
        erfc expm1 floor fma fmuladd is_finite lgamma log1p log2 nextafter polynomial population_count pow
        reduce_precision rem round shift_left shift_right_arithmetic shift_right_logical sign sinh tan
    """,
    (): """
        acospi asinpi atan2pi atanpi bessel_i0e bessel_i1e complex conj cospi eq_to exp2m1 igamma
        igamma_grad_a igammac imag le_to log2p1 lt_to mulhi polygamma real regularized_incomplete_beta sinpi
        tanpi zeta
    """,
}
# Each of JAX's elementwise primitives, with the backends whose kernels evaluate it.
PRIMITIVES = {name: backends for backends, names in _BY_BACKENDS.items() for name in names.split()}

Function = Callable[[jax.Array], jax.Array]
Scalars = Mapping[str, jax.Array]


class Constant(NamedTuple):
    value: ArrayLike
    dtype: np.dtype


Source = int | Constant  # The number of an argument or of an earlier result, or a constant.


class Step(NamedTuple):
    equation: jaxprs.Equation
    operands: list[Source]
    results: list[int]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def dtypes(self) -> list[np.dtype]:
        """Those of the operands, and then of the results."""
        return [aval.dtype for aval in jaxprs.avals([*self.equation.invars, *self.equation.outvars])]


class Program(NamedTuple):
    """A jaxpr as a straight line, with its calls inlined."""

    steps: list[Step]
    results: list[Source]

    @staticmethod
    def of(jaxpr: jaxprs.Jaxpr) -> "Program":
        steps: list[Step] = []
        numbers = itertools.count()

        def inline(jaxpr: jaxprs.Jaxpr, arguments: Sequence[Source]) -> list[Source]:
            body, constants = jaxprs.opened(jaxpr)
            sources = dict(zip(body.invars, arguments, strict=True))
            for variable, value in zip(body.constvars, constants, strict=True):
                sources[variable] = Constant(value, jaxprs.aval(variable).dtype)

            def read(atom: jaxprs.Atom) -> Source:
                return (
                    Constant(atom.val, jaxprs.aval(atom).dtype)
                    if isinstance(atom, core.Literal)
                    else sources[atom]
                )

            for equation in body.eqns:
                operands = list(map(read, equation.invars))
                results: Sequence[Source]
                if equation.primitive.name in jaxprs.CALLS:
                    results = inline(jaxprs.callee(equation), operands)
                else:
                    results = [next(numbers) for _ in equation.outvars]
                    steps.append(Step(equation, operands, results))
                sources.update(zip(equation.outvars, results, strict=True))
            return list(map(read, body.outvars))

        return Program(steps, inline(jaxpr, [next(numbers) for _ in jaxprs.opened(jaxpr)[0].invars]))

    def _constants(self) -> list[ArrayLike]:
        sources = itertools.chain(*(step.operands for step in self.steps), self.results)
        return [source.value for source in sources if isinstance(source, Constant)]

    def constants(self) -> list[str]:
        """Each in full. They must be known scalars."""
        return [repr(np.asarray(value).item()) for value in self._constants()]

    @property
    def captures_arrays(self) -> bool:
        return any(isinstance(value, jax.core.Tracer) or np.ndim(value) for value in self._constants())

    def text(self) -> str:
        """All that decides what it computes."""

        def numbered(sources: Sequence[Source]) -> list[int | None]:
            return [source if isinstance(source, int) else None for source in sources]

        lines = [
            (step.name, step.equation.params, step.dtypes, numbered(step.operands)) for step in self.steps
        ]
        return repr((lines, numbered(self.results), self.constants()))


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """A function from named scalars to a scalar. Equal ones have the same values and derivatives.

    Attributes:
      arguments: the name and dtype of each, in the jaxpr's order. A product's epilogue has one, "sums".
      jaxpr: the function, with any custom derivatives that it has.
      key: its text, and that of its derivative if that is a custom one.
      origin: the function, if the derivative has a custom derivative in turn, which the key cannot show.
    """

    arguments: tuple[tuple[str, np.dtype], ...]
    jaxpr: core.ClosedJaxpr = dataclasses.field(compare=False)
    key: str
    origin: Callable[..., object] | None = None

    @staticmethod
    def of(
        function: Callable[[Scalars], jax.Array],
        arguments: Mapping[str, np.dtype],
        parent: "Epilogue | None" = None,
    ) -> "Epilogue":
        """Traces a function of ours. One that calls an epilogue names it as `parent`."""
        scalars = {name: jax.ShapeDtypeStruct((), dtype) for name, dtype in sorted(arguments.items())}
        with meshes.without_mesh(), traces.own_settings():
            jaxpr = jax.make_jaxpr(function)(scalars)
        key = repr((Program.of(jaxpr).text(), jaxpr.out_avals, parent))
        return Epilogue(tuple(sorted(arguments.items())), jaxpr, key, parent.origin if parent else None)

    @property
    def dtype(self) -> np.dtype:
        return jaxprs.aval(self.jaxpr.jaxpr.outvars[0]).dtype

    @functools.cached_property
    def program(self) -> Program:
        return Program.of(self.jaxpr)

    @functools.cached_property
    def formula(self) -> Formula:
        """The same as plain data. It first converts its arguments."""
        steps: list[tuple[Operation, tuple[int | Scalar, ...]]] = [
            (Operation.conversion(dtype), (number,)) for number, (_, dtype) in enumerate(self.arguments)
        ]

        def moved(source: Source) -> int | Scalar:
            return Scalar.of(*source) if isinstance(source, Constant) else source + len(self.arguments)

        for step in self.program.steps:
            own = Operation(step.equation.primitive, tuple(step.equation.params.items()))
            operation = Operation.conversion(step.dtypes[0]) if step.name in IDENTITIES else own
            steps.append((operation, tuple(map(moved, step.operands))))
        steps.append((Operation.conversion(self.dtype), (moved(self.program.results[0]),)))
        return Formula(tuple(steps), (len(self.arguments) + len(steps) - 1,))

    def lacking(self, backend: str, takes: Callable[[Step], bool]) -> str | None:
        """The first primitive that the backend's kernels do not evaluate. `takes` checks its dtypes."""

        def is_evaluated(step: Step) -> bool:
            return (
                backend in PRIMITIVES.get(step.name, ())
                and jaxprs.is_understood(step.equation)
                and takes(step)
            )

        return next((step.name for step in self.program.steps if not is_evaluated(step)), None)

    def is_linear_in(self, argument: str) -> bool:
        """True only where the steps show it."""
        linear = {[name for name, _ in self.arguments].index(argument)}
        zeros: set[int] = set()

        def is_linear(source: Source) -> bool:
            return bool(source.value == 0) if isinstance(source, Constant) else source in linear | zeros

        for step in self.program.steps:
            varies = [isinstance(source, int) and source in linear for source in step.operands]
            if not any(varies):
                if step.name in ("convert_element_type", *IDENTITIES) and is_linear(step.operands[0]):
                    zeros.update(step.results)
                continue
            keeps_linearity = {
                **dict.fromkeys(
                    ("add", "add_any", "sub", "neg", *IDENTITIES), all(map(is_linear, step.operands))
                ),
                "mul": not all(varies),
                "div": not varies[-1],
                "select_n": all(map(is_linear, step.operands[1:])),
                "convert_element_type": dtypes.is_float(step.dtypes[-1]),
            }
            if not keeps_linearity.get(step.name):
                return False
            linear.update(step.results)
        return is_linear(self.program.results[0])

    def __call__(self, arrays: Scalars) -> jax.Array:
        """On arrays of one shape, which are converted to the arguments' dtypes."""
        # A kernel may hold NumPy scalars, which trace as literals, but no JAX array.
        jaxpr, constants = jaxprs.opened(self.jaxpr)
        function: Callable[..., list[jax.Array]]
        function = functools.partial(
            jax.core.eval_jaxpr, jaxpr, [np.asarray(value)[()] for value in constants]
        )
        converted = [arrays[name].astype(dtype) for name, dtype in self.arguments]
        for _ in converted[0].shape:
            function = jax.vmap(function)
        return function(*converted)[0]

    def __repr__(self) -> str:
        """Tells epilogues apart, since kernels on disk are keyed by it."""
        return f"Epilogue({hashlib.sha256(repr((self.arguments, self.key)).encode()).hexdigest()[:32]})"


def trace(function: Function, shape: tuple[int, ...], dtype: np.dtype) -> Epilogue | None:
    """A user's function of the sums, or None if it holds arrays and so is no function of one scalar.

    It is traced on all the sums first, where a reduction would show.
    """
    if not callable(function):
        raise TypeError(f"epilogue must be an elementwise function such as jax.nn.relu, not {function!r}")
    with meshes.without_mesh(), traces.own_settings():
        constants = _constants_if_elementwise(function, jax.ShapeDtypeStruct(shape, dtype))
        if constants is None:
            return None
        try:
            epilogue = Epilogue.of(lambda scalars: function(scalars["sums"]), {"sums": dtype})
        except IndexError:
            epilogue = None
        if epilogue is None or set(epilogue.program.constants()) != constants:
            raise ValueError("epilogue must be elementwise, but it depends on the shape of its argument")
        if not (
            _has_custom_derivative(epilogue.jaxpr) and all(map(dtypes.is_float, (dtype, epilogue.dtype)))
        ):
            return epilogue
        # Functions with one value can still differ in a custom derivative.
        derivative = jax.make_jaxpr(jax.grad(function))(jax.ShapeDtypeStruct((), dtype))
    is_deep = _has_custom_derivative(partial_eval.dce_jaxpr(derivative.jaxpr, [True])[0])
    # A bound method compares by the identity of its object, which may itself be unhashable.
    origin = types.MethodType(operator.call, function) if is_deep else None
    return dataclasses.replace(epilogue, key=epilogue.key + Program.of(derivative).text(), origin=origin)


def _constants_if_elementwise(function: Function, sums: jax.ShapeDtypeStruct) -> set[str] | None:
    """None if some are arrays."""
    try:
        # Through a new function, since JAX would reuse the trace of one whose closure has changed.
        jaxpr, result = jax.make_jaxpr(lambda sums: function(sums), return_shape=True)(sums)
    except TypeError as error:
        error.add_note(f"The epilogue is given the sums as {sums.dtype}; it may cast them with astype.")
        raise
    program = Program.of(jaxpr)
    holds_arrays, from_sums = program.captures_arrays, {0}
    for step in program.steps:
        spreads_a_scalar = step.name == "broadcast_in_dim" and not jaxprs.aval(step.equation.invars[0]).shape
        if not any(isinstance(source, int) and source in from_sums for source in step.operands):
            holds_arrays |= step.name not in PRIMITIVES and not spreads_a_scalar
            continue
        from_sums.update(step.results)
        if step.name not in PRIMITIVES and not spreads_a_scalar:
            raise ValueError(
                f"epilogue must be elementwise, but it uses '{step.name}' at "
                f"{traces.source_line(step.equation)}; apply it to the result instead"
            )
    if getattr(result, "shape", None) != sums.shape:
        raise ValueError(
            f"epilogue must be elementwise, but it turns an array of shape {sums.shape} into {result}"
        )
    return None if holds_arrays else set(program.constants())


def _has_custom_derivative(jaxpr: jaxprs.Jaxpr) -> bool:
    return any(equation.primitive.name in jaxprs.CUSTOM_DERIVATIVE_CALLS for equation in jaxprs.walk(jaxpr))


class Output(NamedTuple):
    """One array that a pass stores: `epilogue` of its sums, or the sums themselves, rounded to `dtype`."""

    name: str
    dtype: np.dtype
    epilogue: Epilogue | None = None

    def of(self, sums: jax.Array) -> jax.Array:
        return (self.epilogue({"sums": sums}) if self.epilogue else sums).astype(self.dtype)


def finish(outputs: Sequence[Output], sums: jax.Array) -> Results:
    return {output.name: output.of(sums) for output in outputs}
