"""The derivatives of an epilogue, and the elementwise passes that apply them.

The product's kernel has the sums in registers, so it also evaluates the epilogue's slope and saves that.
Tangents and cotangents are then multiplied by the slope.

A `custom_vjp` that clips its cotangent has no slope, and nor has a complex function. For those the product
saves its sums, and an elementwise pass runs JAX's own derivative of the epilogue.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax.primitives.base import Arrays, Pass, Tangents, Type
from cubek_jax.primitives.sharding import Cuts
from pallas_kernels.problems import Array, Elementwise, Operands, Product, Results, dtypes
from pallas_kernels.problems.arrays import plain
from pallas_kernels.problems.epilogue import Epilogue, Output, Scalars

# More than the distinct epilogues of a model, with their derivatives.
_cached = functools.lru_cache(maxsize=256)


def saved_for(output: Output, problem: Product) -> Output:
    """What the product must save for the derivative of an output that has an epilogue."""
    if not (slope := _slope(_widened(output))):
        return Output("sums", problem.finishing)
    # bf16 has f32's range. In f16 a small slope would vanish before a scaled loss could lift it.
    is_bf16 = problem.result.dtype == jnp.bfloat16 and all(
        factor.dtype.itemsize <= 2 for factor in problem.factors
    )
    return Output(f"{output.name}'", problem.result.dtype if is_bf16 else problem.finishing, slope)


def tangent(
    output: Output, problem: Product, results: Results, change: jax.Array, backend: str | None
) -> jax.Array:
    """The tangent of an output, from that of the sums. `results` holds what was saved for it."""
    if not output.epilogue:
        return change.astype(output.dtype)
    saved = saved_for(output, problem)
    if saved.epilogue:
        return _chain(results[saved.name], change, output.dtype, backend)
    return ElementwisePass(_widened(output), output.dtype, backend).tangent(
        {"sums": results["sums"]}, {"sums": change}
    )


def cotangent(problem: Product, saved: Results, incoming: jax.Array, backend: str | None) -> jax.Array:
    """The cotangent of the sums, from that of the result."""
    ((name, array),) = saved.items()
    if name != "sums":
        return _chain(array, incoming, problem.finishing, backend)
    pullback = ElementwisePass(_pullback(_widened(problem.outputs[0])), problem.finishing, backend)
    return pullback.bind({"sums": array, "cotangent": incoming})["result"]


@dataclasses.dataclass(frozen=True)
class ElementwisePass(Pass):
    """`function` of operands that have its arguments' names, rounded to `dtype`."""

    function: Epilogue
    dtype: np.dtype
    backend: str | None = None

    @property
    def name(self) -> str:
        return "epilogue_derivative"

    def problem(self, operands: Operands[Array]) -> Elementwise:
        arrays = tuple(plain(operands[name]) for name, _ in self.function.arguments)
        return Elementwise(self.function, arrays, self.dtype)

    def cuts(self, operands: Operands[Array]) -> Cuts:
        problem = self.problem(operands)
        names = tuple(f"axis{i}" for i in range(len(problem.result.shape)))
        return Cuts.of(problem, dict.fromkeys(operands, names), names)

    def jvp(self, operands: Arrays, tangents: Tangents) -> tuple[Results, Tangents]:
        return self.bind(operands), {"result": self.tangent(operands, tangents)}

    def tangent(self, operands: Arrays, tangents: Tangents) -> jax.Array:
        # More primes than any operand has make a new name, at any order.
        primes = "'" * (1 + max(name.count("'") for name in operands))
        pushforward = _pushforward(self.function, tuple(sorted(tangents)), primes)
        changes = {name + primes: change for name, change in tangents.items()}
        return ElementwisePass(pushforward, self.dtype, self.backend).bind({**operands, **changes})["result"]

    def transpose(self, name: str, like: Type, cotangent: jax.Array, known: Arrays) -> jax.Array:
        adjoint = ElementwisePass(
            _transposed(self.function, name, frozenset(known)), like.aval.dtype, self.backend
        )
        return adjoint.bind({**known, name: cotangent})["result"]


class _ChainPass(ElementwisePass):
    """Slope times (co)tangent. Its derivatives are written out, as JAX cannot transpose its NaN test."""

    def tangent(self, operands: Arrays, tangents: Tangents) -> jax.Array:
        others = {"slope": "change", "change": "slope"}
        terms = [
            _chain(plain(operands[others[name]]), tangents[name], self.dtype, self.backend)
            for name in tangents
        ]
        return functools.reduce(lax.add, terms)

    def transpose(self, name: str, like: Type, cotangent: jax.Array, known: Arrays) -> jax.Array:
        (factor,) = known.values()
        return _chain(plain(factor), cotangent, like.aval.dtype, self.backend)


def _chain(slope: jax.Array, change: jax.Array, dtype: np.dtype, backend: str | None) -> jax.Array:
    function = _product(dtypes.accumulator(slope.dtype, change.dtype))
    return _ChainPass(function, dtype, backend).bind({"slope": slope, "change": change})["result"]


@_cached
def _product(dtype: np.dtype) -> Epilogue:
    """`slope * change`, where a slope of 0 stops even a NaN, as JAX's derivative of `relu` does."""

    def product(scalars: Scalars) -> jax.Array:
        slope, product = scalars["slope"], scalars["slope"] * scalars["change"]
        return lax.select((slope == 0) & (product != product), slope, product)

    return Epilogue.of(product, {"slope": dtype, "change": dtype})


@_cached
def _widened(output: Output) -> Epilogue:
    """The output's epilogue, with its result in the accumulator's dtype, before the last rounding."""
    epilogue, dtype = output.epilogue, dtypes.accumulator(output.dtype)
    assert epilogue
    return Epilogue.of(lambda scalars: epilogue(scalars).astype(dtype), dict(epilogue.arguments), epilogue)


@_cached
def _slope(function: Epilogue) -> Epilogue | None:
    """The derivative of a function of "sums", if multiplying by it is all that differentiation does."""
    arguments = dict(function.arguments)
    if not (dtypes.is_float(arguments["sums"]) and dtypes.is_float(function.dtype)):
        return None
    pullback, pushforward = _pullback(function), _pushforward(function, ("sums",), "'")
    forward_steps = {step.operation.name for step in pushforward.formula.steps}
    has_custom_vjp = "custom_lin" in forward_steps
    if has_custom_vjp and not pullback.is_linear_in("cotangent"):
        return None

    def slope(scalars: Scalars) -> jax.Array:
        one = jnp.ones_like(scalars["sums"])
        backward = pullback({**scalars, "cotangent": one})
        if has_custom_vjp or "select_n" not in forward_steps:
            return backward
        # Next to an infinite derivative, a selection gives a NaN in one mode and 0 in the other: in reverse
        # for `where(x > 0, sqrt(x), 0)`, and forwards for `sqrt(relu(x))`. One slope must serve both.
        forward = pushforward({**scalars, "sums'": one}).astype(backward.dtype)
        return lax.select(backward == backward, backward, forward)

    return Epilogue.of(slope, arguments, function)


def _of_some(function: Epilogue, fixed: Scalars) -> Callable[[Scalars], jax.Array]:
    return lambda some: function({**fixed, **some})


@_cached
def _pushforward(function: Epilogue, moving: tuple[str, ...], primes: str) -> Epilogue:
    """The JVP. It takes the tangent of each `moving` argument under that name with `primes`."""
    arguments = dict(function.arguments)

    def pushforward(scalars: Scalars) -> jax.Array:
        primals, changes = ({name: scalars[name + suffix] for name in moving} for suffix in ("", primes))
        return jax.jvp(_of_some(function, scalars), [primals], [changes])[1]

    return Epilogue.of(pushforward, arguments | {name + primes: arguments[name] for name in moving}, function)


@_cached
def _pullback(function: Epilogue) -> Epilogue:
    """The VJP of a function of "sums"."""

    def pullback(scalars: Scalars) -> jax.Array:
        return jax.vjp(function, {"sums": scalars["sums"]})[1](scalars["cotangent"])[0]["sums"]

    return Epilogue.of(pullback, dict(function.arguments) | {"cotangent": function.dtype}, function)


@_cached
def _transposed(function: Epilogue, name: str, known: frozenset[str]) -> Epilogue:
    """The adjoint in `name`, if the function is linear in all but `known`. The cotangent takes that name."""
    arguments: Mapping[str, np.dtype] = dict(function.arguments)
    linear = {
        other: jax.ShapeDtypeStruct((), dtype) for other, dtype in arguments.items() if other not in known
    }

    def transposed(scalars: Scalars) -> jax.Array:
        return jax.linear_transpose(_of_some(function, scalars), linear)(scalars[name])[0][name]

    return Epilogue.of(
        transposed, {other: arguments[other] for other in known} | {name: function.dtype}, function
    )
