"""Gives a `scan` or a `while_loop` other constants, which are the operands that every turn gets unchanged."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Equation, Jaxpr

Turn = Callable[..., Sequence[jax.Array]]  # Takes the constants, the carries and any slices.


def is_loop(equation: Equation) -> bool:
    """Whether it is a loop that may be written anew."""
    is_named = equation.primitive.name in ("scan", "while")
    return is_named and not jaxprs.has_effects(equation) and traces.is_plain(equation)


def body_of(loop: Equation) -> Jaxpr:
    return loop.params["jaxpr" if loop.primitive.name == "scan" else "body_jaxpr"]


def places(loop: Equation) -> range:
    """Where the body's constants are among the loop's operands."""
    if loop.primitive.name == "scan":
        return range(jaxprs.scan_operands(loop)[0])
    return range(loop.params["cond_nconsts"], loop.params["cond_nconsts"] + loop.params["body_nconsts"])


def rerun(
    loop: Equation, operands: Sequence[jax.Array], constants: Sequence[jax.Array], turn: Turn
) -> list[jax.Array]:
    """Runs the loop on its operands, but with another body and that one's constants."""
    old = places(loop)
    others = list(operands[old.stop :])
    if loop.primitive.name == "while":
        avals = jaxprs.avals(jaxprs.opened(body_of(loop))[0].invars[len(old) :])
        changes = {"body_jaxpr": jax.make_jaxpr(turn)(*constants, *avals), "body_nconsts": len(constants)}
        changed = loop.replace(params=loop.params | changes)
        return traces.rebind(changed, [*operands[: old.start], *constants, *others])
    carried = jaxprs.scan_operands(loop)[1]

    def step(carries: list[jax.Array], slices: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        results = list(turn(*constants, *carries, *slices))
        return results[:carried], results[carried:]

    with traces.in_place_of(loop):
        last, stacked = lax.scan(step, others[:carried], others[carried:], **jaxprs.scan_options(loop))
    return [*last, *stacked]


def broadcasting_inside(
    loop: Equation, types: Sequence[jaxprs.Aval], uniform: Mapping[int, ArrayLike]
) -> Jaxpr:
    """The loop for operands of these `types`, in which a constant may have axes of size 1 that it broadcasts.

    Some are `uniform`, with one known number everywhere. JAX moves broadcasts out of a loop that it
    differentiates, where they would be stored, and would hide a mask's form from the body.
    """
    own, body = places(loop), body_of(loop)
    avals = jaxprs.avals(jaxprs.opened(body)[0].invars)

    def turn(*arguments: jax.Array) -> list[jax.Array]:
        given = (uniform.get(place, x) for place, x in zip(own, arguments, strict=False))
        wide = [
            x if jnp.shape(x) == aval.shape else jnp.broadcast_to(x, aval.shape)
            for x, aval in zip(given, avals, strict=False)
        ]
        return jaxprs.evaluate(body, *wide, *arguments[len(own) :])

    return jax.make_jaxpr(lambda *operands: rerun(loop, operands, operands[own.start : own.stop], turn))(
        *types
    )
