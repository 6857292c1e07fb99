"""Puts a program's calls in line. A function that is called twice may be sharded in two ways."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from cubek_jax.primitives import fused, quantized
from cubek_jax.primitives.liberties import Liberties
from cubek_jax.programs import forwarding, marking
from cubek_jax.programs.fusion import dequantizing
from pallas_kernels.problems import Quantized
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Equation, Jaxpr

HOLDERS = marking.HOLDERS | {"shard_map"}


def flattened(jaxpr: Jaxpr, liberties: Liberties | None = None) -> Jaxpr:
    """The jaxpr with no call but those that mean something. `liberties` are those of any mark round it."""
    return forwarding.traced_like(jaxpr, functools.partial(_evaluated, jaxpr, liberties))


def with_bodies(equation: Equation, change: Callable[[Jaxpr], Jaxpr]) -> Equation:
    if equation.primitive.name not in HOLDERS:
        return equation
    with equation.ctx.manager, traces.inside(equation):
        return equation.replace(params=forwarding.with_jaxprs(equation.params, change))


def _evaluated(
    jaxpr: Jaxpr, liberties: Liberties | None, *arguments: jax.Array, origins: dict[int, Any] | None = None
) -> list[jax.Array]:
    """Evaluates a jaxpr. `origins` has each dequantized array and its codes, by the identity of the array."""
    body, known = jaxprs.opened(jaxpr)[0], jaxprs.bound(jaxpr, arguments)
    origins = {} if origins is None else origins
    for equation in body.eqns:
        operands, own = [jaxprs.read(known, atom) for atom in equation.invars], liberties
        if fused.is_marked(equation.params) or _is_op(equation):
            own = fused.liberties_in(equation.params, liberties or Liberties())
        codes = [origins[id(x)][1] if id(x) in origins else x for x in operands]
        results: Sequence[jax.Array]
        if own == liberties and _is_call(equation):
            with traces.in_place_of(equation):
                results = _evaluated(jaxprs.callee(equation), liberties, *operands, origins=origins)
        elif _is_op(equation) and own is not None:
            with traces.in_place_of(equation):
                results = fused.marked(functools.partial(_evaluated, jaxprs.callee(equation), own))(*operands)
        elif own and (holding := dequantizing.holding_codes(equation, codes)):
            with traces.in_place_of(equation):
                results = _evaluated(holding, liberties, *jax.tree.leaves(codes))
        else:
            results = traces.rebind(
                with_bodies(equation, functools.partial(flattened, liberties=own)), operands
            )
        if equation.primitive is quantized.mark:
            origins[id(results[0])] = (
                results[0],
                Quantized(operands[1], operands[2], equation.params["quantization"]),
            )
        known.update(zip(equation.outvars, results, strict=True))
    return [jaxprs.read(known, atom) for atom in body.outvars]


def _is_call(equation: Equation) -> bool:
    """Whether it only calls a jaxpr. Until it is differentiated, a checkpoint does."""
    is_call = equation.primitive.name in jaxprs.CALLS or equation.params.get("differentiated") is False
    return _is_op(equation) or (is_call and traces.is_plain(equation))


def _is_op(equation: Equation) -> bool:
    """Whether it is an op that is a program, which stands for a mark."""
    return equation.primitive.name == jaxprs.ENCLOSED and equation.params["backend"] in (None, "cpu")


def bodies(equation: Equation) -> list[Jaxpr]:
    return list(core.jaxprs_in_params(equation.params)) if equation.primitive.name in HOLDERS else []
