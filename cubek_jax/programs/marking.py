"""Marks the large programs that a primitive holds, so that each is fused while it is lowered."""

import functools
from collections.abc import Callable, Mapping

import jax
from jax import lax
from jax.extend import core
from jax.typing import ArrayLike

from cubek_jax.primitives import fused
from cubek_jax.primitives.liberties import Liberties
from cubek_jax.programs import forwarding, gains
from cubek_jax.programs.forwarding import Parameters
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import private
from pallas_kernels.support.jaxprs import Equation, Jaxpr

# The primitives whose bodies are fused each on its own. A checkpoint thus shares no work with its outside.
HOLDERS = frozenset({"jit", "scan", "while", "cond", "remat2"})


def is_worth_fusing(parameters: Parameters) -> bool:
    return fused.is_marked(parameters) and is_large(parameters["jaxpr"])


def is_fused(equation: Equation) -> bool:
    """Whether lowering for a CPU will fuse the equation's body."""
    if equation.primitive.name == jaxprs.ENCLOSED:
        return equation.params["backend"] != "xla" and is_large(equation.params["jaxpr"])
    return is_worth_fusing(equation.params)


def is_large(jaxpr: Jaxpr) -> bool:
    """Whether the jaxpr has a kernel, or any array that is large enough to be worth one."""

    def counts(equation: Equation) -> bool:
        sizes = (getattr(atom.aval, "size", 0) for atom in (*equation.invars, *equation.outvars))
        has_array = any(isinstance(size, int) and size >= gains.TINY for size in sizes)
        return has_array or equation.primitive is fused.placeholder

    return any(map(counts, jaxprs.walk(jaxpr)))


@private.weakref_lru_cache
def _marked_jaxpr(jaxpr: Jaxpr, liberties: Liberties) -> Jaxpr | None:
    """The jaxpr marked, or None if nothing changes. The cache lets `jit` find what it compiled before."""
    equations = jaxprs.opened(jaxpr)[0].eqns
    is_done = len(equations) == 1 and _is_marked_for(equations[0].params, liberties)
    marked = functools.partial(fused.marked, liberties=liberties)
    return forwarding.retraced(jaxpr, marked) if is_large(jaxpr) and not is_done else None


def _is_marked_for(parameters: Parameters, liberties: Liberties) -> bool:
    return fused.is_marked(parameters) and fused.liberties_in(parameters, liberties) == fused.liberties_in(
        parameters
    )


def with_marked_bodies(primitive: core.Primitive, parameters: Parameters, liberties: Liberties) -> Parameters:
    if primitive.name not in HOLDERS or _is_marked_for(parameters, liberties):
        return parameters
    return forwarding.with_jaxprs(parameters, lambda jaxpr: _marked_jaxpr(jaxpr, liberties) or jaxpr)


def with_captured(equation: Equation, arrays: Mapping[int, ArrayLike]) -> Parameters:
    """The parameters, with these operands as constants of each marked body that they reach unchanged.

    Each body is fused on its own, and would otherwise repeat the work that depends on them alone.
    """
    if not arrays or equation.primitive.name not in HOLDERS or not jaxprs.is_understood(equation):
        return equation.params
    parameters = dict(equation.params)
    for name, places in _unchanged_operands(equation).items():
        own = {i: arrays[place] for i, place in enumerate(places) if place in arrays}
        parameters |= forwarding.with_jaxprs({name: parameters[name]}, functools.partial(_capturing, own))
    return parameters


def _unchanged_operands(equation: Equation) -> dict[str, range]:
    """For each parameter that holds bodies, the operands that are their first arguments in every call."""
    parameters, count = equation.params, len(equation.invars)
    match equation.primitive.name:
        case "scan":
            return {"jaxpr": range(jaxprs.scan_operands(equation)[0])}
        case "while":
            first, second = parameters["cond_nconsts"], parameters["body_nconsts"]
            return {"cond_jaxpr": range(first), "body_jaxpr": range(first, first + second)}
        case "cond":
            return {"branches": range(1, count)}
    return {"jaxpr": range(count)}


def _capturing(arrays: Mapping[int, ArrayLike], jaxpr: Jaxpr) -> Jaxpr:
    body = jaxprs.opened(jaxpr)[0]
    avals = jaxprs.avals(body.invars)
    arrays = {i: array for i, array in arrays.items() if isinstance(avals[i], jaxprs.Aval)}  # No refs.
    if not (arrays and len(body.eqns) == 1 and fused.is_marked(body.eqns[0].params)):
        return jaxpr

    def with_arrays(function: Callable[..., object], *operands: jax.Array) -> object:
        return function(
            *(lax.reshape(arrays[i], x.shape) if i in arrays else x for i, x in enumerate(operands))
        )

    return forwarding.retraced(jaxpr, lambda function: fused.marked(functools.partial(with_arrays, function)))
