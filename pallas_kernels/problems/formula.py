"""Elementwise work as plain data: a user's epilogue, or what fusion found in a program.

Every kernel evaluates such work from a `Formula`. Like layers have equal formulas, and so share kernels.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.typing import ArrayLike

from pallas_kernels.support import jaxprs

Value = TypeVar("Value")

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
# The other primitives take a scalar beside arrays.
_TAKE_ONE_SHAPE = frozenset({"add_any", "select_n", "clamp", "fma", "fmuladd", "polynomial"})
_NEVER_PRODUCTS = frozenset({"add", "add_any", "sub", "max", "min", "select_n", "convert_element_type"})
# In vector instructions, roughly, where that is not 1. A division counts as the time that it takes.
_WORK = {
    **dict.fromkeys(("div", "sqrt", "rem", "round", "reduce_precision", "nextafter"), 8),
    **dict.fromkeys(("exp", "rsqrt"), 16),
    **dict.fromkeys(("expm1", "log", "logistic", "tanh"), 26),
    **dict.fromkeys(("erfc", "log1p"), 40),
    "erf": 60,
    **dict.fromkeys(("digamma", "erf_inv"), 250),
}


class Scalar(NamedTuple):
    """A constant, by its bytes, so that a NaN equals itself and -0.0 does not equal 0.0."""

    content: bytes
    dtype: np.dtype

    @staticmethod
    def of(value: object, dtype: np.dtype) -> "Scalar":
        return Scalar(np.asarray(value, dtype).tobytes(), dtype)

    @property
    def value(self) -> np.number:
        return np.frombuffer(self.content, self.dtype)[0]


class Operation(NamedTuple):
    """One of JAX's elementwise primitives, with its parameters."""

    primitive: core.Primitive
    parameters: tuple[tuple[str, object], ...] = ()

    @staticmethod
    def of(equation: jaxprs.Equation) -> "Operation":
        return Operation(equation.primitive, tuple(equation.params.items()))

    @staticmethod
    def conversion(dtype: np.dtype) -> "Operation":
        return Operation(
            lax.convert_element_type_p, (("new_dtype", dtype), ("weak_type", False), ("sharding", None))
        )

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def work(self) -> int:
        return _WORK.get(self.name, 1)

    @property
    def may_contract(self) -> bool:
        """Whether its last instruction may be a multiplication, which an addition could then swallow."""
        return self.name not in _NEVER_PRODUCTS

    def __call__(self, operands: Sequence[ArrayLike], shape: tuple[int, ...]) -> jax.Array:
        """Binds the primitive, for a result of `shape`. Each operand is a scalar, or has that rank."""
        takes_scalars = self.name not in _TAKE_ONE_SHAPE and any(np.ndim(operand) for operand in operands)
        operands = [
            operand if takes_scalars and not np.ndim(operand) else _broadcast(operand, shape)
            for operand in operands
        ]
        return self.primitive.bind(*operands, **dict(self.parameters))


def _broadcast(array: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    return lax.broadcast_in_dim(array, shape, range(np.ndim(array)))


def rounded_in_xla(product: jax.Array) -> jax.Array:
    """The same product, which XLA cannot contract with an addition, as it would in some loops that read it.

    A select stops that in every version. A barrier does so only from jax 0.11 on.
    """
    return lax.select(product != product, lax.full_like(product, np.nan), product)


Source = int | Scalar  # The number of a value, or a constant.


class Step(NamedTuple):
    operation: Operation
    sources: tuple[Source, ...]


class Formula(NamedTuple):
    """A straight line of steps. Values are numbered: first the arguments, and then each step's result.

    An addition is contracted with a product that it reads, unless that is one of the `rounded` values. Those
    are the ones that anything else reads too, here or in another kernel, and must have the same bits there.
    """

    steps: tuple[Step, ...]
    results: tuple[Source, ...]
    rounded: tuple[int, ...] = ()

    @staticmethod
    def of(jaxpr: jaxprs.Jaxpr) -> "Formula":
        """Converts a jaxpr whose constants are known scalars, inlining calls and dropping identities."""
        steps, arguments = list[Step](), len(jaxprs.opened(jaxpr)[0].invars)

        def inline(jaxpr: jaxprs.Jaxpr, operands: Sequence[Source]) -> tuple[Source, ...]:
            body, constants = jaxprs.opened(jaxpr)
            known = dict(zip(body.invars, operands, strict=True))
            for variable, value in zip(body.constvars, constants, strict=True):
                known[variable] = Scalar.of(value, jaxprs.aval(variable).dtype)

            def read(atom: jaxprs.Atom) -> Source:
                if isinstance(atom, core.Literal):
                    return Scalar.of(atom.val, jaxprs.aval(atom).dtype)
                return known[atom]

            for equation in body.eqns:
                sources = tuple(map(read, equation.invars))
                if equation.primitive.name in jaxprs.CALLS:
                    sources = inline(jaxprs.callee(equation), sources)
                elif equation.primitive.name not in IDENTITIES:
                    steps.append(Step(Operation.of(equation), sources))
                    sources = (arguments + len(steps) - 1,) * len(equation.outvars)
                known.update(zip(equation.outvars, sources, strict=True))
            return tuple(map(read, body.outvars))

        results = inline(jaxpr, range(arguments))
        return Formula(tuple(steps), results)

    @property
    def work(self) -> int:
        return sum(step.operation.work for step in self.steps)

    @property
    def constants(self) -> list[Scalar]:
        sources = [*(source for step in self.steps for source in step.sources), *self.results]
        return [source for source in sources if isinstance(source, Scalar)]

    def interpret(
        self,
        arguments: Sequence[Value],
        constant: Callable[[Scalar], Value],
        apply: Callable[[Operation, list[Value]], Value],
        rounding: Callable[[Value], Value] = lambda value: value,
    ) -> list[Value]:
        """Runs the steps on values of any kind, and gives the results."""
        values: list[Value] = []

        def add(value: Value) -> None:
            values.append(rounding(value) if len(values) in self.rounded else value)

        def read(source: Source) -> Value:
            return values[source] if isinstance(source, int) else constant(source)

        for argument in arguments:
            add(argument)
        for operation, sources in self.steps:
            add(apply(operation, list(map(read, sources))))
        return list(map(read, self.results))

    def __call__(self, arguments: Sequence[ArrayLike], shape: tuple[int, ...]) -> list[jax.Array]:
        """Evaluates the formula in lax. The arguments broadcast to `shape`, which each result has."""
        results = self.interpret(
            arguments,
            lambda scalar: scalar.value,
            lambda operation, operands: operation(operands, shape),
            lax.optimization_barrier,
        )
        return [_broadcast(result, shape) for result in results]
