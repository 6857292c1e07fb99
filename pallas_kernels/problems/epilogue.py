"""Epilogues: the elementwise functions that users give an op, and their derivatives.

An epilogue is traced once, on scalars. Its jaxpr serves for derivatives and for XLA, and its `Formula` for
kernels. Where a kernel cannot evaluate that, it stores its sums and XLA applies the epilogue.
"""

import dataclasses
import functools
import hashlib
import itertools
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from pallas_kernels.problems import dtypes
from pallas_kernels.problems.arrays import Results
from pallas_kernels.problems.formula import PRIMITIVES, Formula, Operation
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import meshes, traces

Function = Callable[[jax.Array], jax.Array]
Scalars = Mapping[str, jax.Array]
# How a value depends on an argument. A zero and any other "fixed" value do not.
Dependence = Literal["zero", "fixed", "linear", "nonlinear"]


def on_scalars(function: Callable[..., object], *arguments: object) -> core.ClosedJaxpr:
    """Traces a function on a scalar for each dtype in the pytrees `arguments`."""
    with meshes.without_mesh(), traces.own_settings():
        return jax.make_jaxpr(function)(*jax.tree.map(functools.partial(jax.ShapeDtypeStruct, ()), arguments))


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """A function from named scalars to a scalar. Equal ones have the same values and derivatives.

    Attributes:
      arguments: the name and dtype of each, in the jaxpr's order. A product's epilogue has one, "sums".
      jaxpr: the function, with any custom derivatives that it has.
      key: the text of its formula, and of its derivative's if that is a custom one.
      origin: the function, if the derivative has a custom derivative in turn, which the key cannot show.
    """

    arguments: tuple[tuple[str, np.dtype], ...]
    jaxpr: core.ClosedJaxpr = dataclasses.field(compare=False)
    formula: Formula = dataclasses.field(compare=False)
    key: str
    origin: Callable[..., object] | None = None

    @staticmethod
    def of(
        function: Callable[[Scalars], jax.Array],
        arguments: Mapping[str, np.dtype],
        parent: "Epilogue | None" = None,
    ) -> "Epilogue":
        """Traces a function of ours. One that calls an epilogue names it as `parent`."""
        jaxpr = on_scalars(function, dict(arguments))
        key = repr((formula := Formula.of(jaxpr), jaxpr.out_avals, parent))
        return Epilogue(tuple(sorted(arguments.items())), jaxpr, formula, key, parent and parent.origin)

    @property
    def dtype(self) -> np.dtype:
        return jaxprs.aval(self.jaxpr.jaxpr.outvars[0]).dtype

    def lacking(self, backend: str, takes: Callable[[jaxprs.Equation], bool]) -> str | None:
        """The first primitive that the backend's kernels do not evaluate, if any. `takes` checks dtypes."""
        for equation in _steps(self.jaxpr):
            is_listed = backend in PRIMITIVES.get(equation.primitive.name, ())
            if not (is_listed and jaxprs.is_understood(equation) and takes(equation)):
                return equation.primitive.name
        return None

    def is_linear_in(self, argument: str) -> bool:
        """Whether its steps show it to be linear in that argument."""
        arguments: list[Dependence] = [
            "linear" if name == argument else "fixed" for name, _ in self.arguments
        ]
        (result,) = self.formula.interpret(
            arguments, lambda scalar: "zero" if scalar.value == 0 else "fixed", _dependence
        )
        return result in ("zero", "linear")

    def __call__(self, arrays: Scalars) -> jax.Array:
        """Evaluates the function, custom derivatives and all, on arrays of one shape and of any dtypes."""
        # NumPy scalars trace as literals, and so need no device.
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
        """A short text that tells epilogues apart, for the keys of caches."""
        return f"Epilogue({hashlib.sha256(repr((self.arguments, self.key)).encode()).hexdigest()[:32]})"


def _steps(jaxpr: jaxprs.Jaxpr) -> Iterator[jaxprs.Equation]:
    """The equations, with those inside each call in its place."""
    equations = jaxprs.walk(jaxpr, lambda equation: equation.primitive.name in jaxprs.CALLS)
    return (equation for equation in equations if equation.primitive.name not in jaxprs.CALLS)


def _dependence(operation: Operation, operands: list[Dependence]) -> Dependence:
    """How the result of an operation depends on an argument, given how its operands do."""
    is_conversion = operation.name == "convert_element_type"
    if {"zero", "fixed"}.issuperset(operands):
        return operands[0] if is_conversion else "fixed"
    keeps_linearity = {
        **dict.fromkeys(("add", "add_any", "sub", "neg"), "fixed" not in operands),
        "mul": operands.count("linear") == 1,
        "div": operands[-1] != "linear",
        "select_n": "fixed" not in operands[1:],
        "convert_element_type": dict(operation.parameters).get("new_dtype") in dtypes.FLOATS,
    }
    return "linear" if keeps_linearity.get(operation.name) and "nonlinear" not in operands else "nonlinear"


def trace(function: Function, shape: tuple[int, ...], dtype: np.dtype) -> Epilogue | None:
    """Traces a user's function of the sums. It gives None for one that holds arrays.

    It is traced on all the sums first, where a reduction would show.
    """
    if not callable(function):
        raise TypeError(f"epilogue must be an elementwise function such as jax.nn.relu, not {function!r}")
    with meshes.without_mesh(), traces.own_settings():
        whole = _elementwise_jaxpr(function, jax.ShapeDtypeStruct(shape, dtype))
        if _holds_arrays(whole):
            return None
        try:
            epilogue = Epilogue.of(lambda scalars: function(scalars["sums"]), {"sums": dtype})
        except IndexError:
            epilogue = None
        if epilogue is None or _constants(epilogue.formula) != _constants(Formula.of(whole)):
            raise ValueError("epilogue must be elementwise, but it depends on the shape of its argument")
        if not (
            _has_custom_derivative(epilogue.jaxpr) and all(map(dtypes.is_float, (dtype, epilogue.dtype)))
        ):
            return epilogue
        # Functions with one value can still differ in a custom derivative.
        derivative = on_scalars(jax.grad(function), dtype)
    is_deep = _has_custom_derivative(partial_eval.dce_jaxpr(derivative.jaxpr, [True])[0])
    # A bound method compares by the identity of its object, which may itself be unhashable.
    origin = types.MethodType(operator.call, function) if is_deep else None
    return dataclasses.replace(epilogue, key=epilogue.key + repr(Formula.of(derivative)), origin=origin)


def _constants(formula: Formula) -> set[str]:
    return {repr(scalar.value.item()) for scalar in formula.constants}


def _elementwise_jaxpr(function: Function, sums: jax.ShapeDtypeStruct) -> core.ClosedJaxpr:
    """Traces the function on all the sums, and raises unless it treats each of them alone."""
    try:
        # Through a new function, since JAX would reuse the trace of one whose closure has changed.
        jaxpr, result = jax.make_jaxpr(lambda sums: function(sums), return_shape=True)(sums)
    except TypeError as error:
        error.add_note(f"The epilogue is given the sums as {sums.dtype}; it may cast them with astype.")
        raise
    _follow_sums(jaxpr, [True])
    if getattr(result, "shape", None) != sums.shape:
        raise ValueError(
            f"epilogue must be elementwise, but it turns an array of shape {sums.shape} into {result}"
        )
    return jaxpr


def _follow_sums(jaxpr: jaxprs.Jaxpr, arguments: Sequence[bool]) -> list[bool]:
    """Which results depend on the sums, given which arguments do. Raises where one is not elementwise."""
    body = jaxprs.opened(jaxpr)[0]
    dependent = set(itertools.compress(body.invars, arguments))

    def depend(atoms: Sequence[jaxprs.Atom]) -> list[bool]:
        return [isinstance(atom, core.Var) and atom in dependent for atom in atoms]

    for equation in body.eqns:
        if equation.primitive.name in jaxprs.CALLS:
            results = _follow_sums(jaxprs.callee(equation), depend(equation.invars))
            dependent.update(itertools.compress(equation.outvars, results))
        elif any(depend(equation.invars)):
            dependent.update(equation.outvars)
            if not _is_elementwise(equation):
                raise ValueError(
                    f"epilogue must be elementwise, but it uses '{equation.primitive.name}' at "
                    f"{traces.source_line(equation)}; apply it to the result instead"
                )
    return depend(body.outvars)


def _is_elementwise(equation: jaxprs.Equation) -> bool:
    name = equation.primitive.name
    return name in PRIMITIVES or (name == "broadcast_in_dim" and not jaxprs.aval(equation.invars[0]).shape)


def _holds_arrays(jaxpr: jaxprs.Jaxpr) -> bool:
    """Whether the jaxpr makes an array of its own, or closes over an array or a tracer."""
    body, constants = jaxprs.opened(jaxpr)
    atoms = itertools.chain(*(equation.invars for equation in body.eqns), body.outvars)
    constants += [atom.val for atom in atoms if isinstance(atom, core.Literal)]
    return any(isinstance(value, jax.core.Tracer) or np.ndim(value) for value in constants) or any(
        _holds_arrays(jaxprs.callee(each))
        if each.primitive.name in jaxprs.CALLS
        else not _is_elementwise(each)
        for each in body.eqns
    )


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


@functools.lru_cache(maxsize=256)  # More than the distinct epilogues of a model.
def formula_of(outputs: tuple[Output, ...], sums: np.dtype) -> Formula:
    """The one formula that gives all the outputs, from sums of this dtype."""
    return Formula.of(on_scalars(lambda sums: [output.of(sums) for output in outputs], sums))
