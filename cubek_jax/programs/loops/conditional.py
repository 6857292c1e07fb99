"""A `while_loop` as one kernel, if its rows never meet, in its condition either.

So runs a `fori_loop` of unknown length, and under `vmap` an iteration that each example ends by itself.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax.programs import gains
from cubek_jax.programs.loops import rows
from cubek_jax.programs.loops.body import Body
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Equation, Jaxpr

_USUAL_TURNS = 32  # The plan assumes so many, when it decides how many threads to wake.


def rewritten(loop: Equation) -> Jaxpr | None:
    if jaxprs.has_effects(loop) or not rows.has_products(loop.params["body_jaxpr"]):
        return None
    avals = jaxprs.avals(loop.invars)
    closed = jax.make_jaxpr(functools.partial(_as_scan, loop))(*avals)
    whole = jaxprs.opened(closed)[0]
    scan = whole.eqns[-1]
    # JAX drops a carry that no turn changes. If that is the condition, the loop never starts or never ends.
    if scan.primitive.name != "scan" or not scan.outvars or scan.outvars[0] is not whole.outvars[0]:
        return None
    body = Body(scan)
    kernel = rows.kernel_of(body, body.loop, _USUAL_TURNS, is_reversed=False, is_conditional=True)
    if not (kernel and gains.recurrence_gains(kernel.problem)):
        return None

    def run(*operands: jax.Array) -> list[jax.Array]:
        known = jaxprs.bound(closed, operands)
        constants, first, _ = body.bound(traces.extend(whole, known, scan.invars))
        known.update(zip(scan.outvars, kernel.run(constants, list(first.values()), [])[0], strict=True))
        return traces.extend(whole, known, whole.outvars[1:])

    return jax.make_jaxpr(run)(*avals)


def _as_scan(loop: Equation, *operands: jax.Array) -> list[jax.Array]:
    """Some of the loop's turns. The first carry says whether it goes on, or in which examples."""
    parameters, first = loop.params, loop.params["cond_nconsts"]
    second = first + parameters["body_nconsts"]

    def holds(carries: list[jax.Array]) -> jax.Array:
        return jaxprs.evaluate(parameters["cond_jaxpr"], *operands[:first], *carries)[0]

    def turn(
        state: tuple[jax.Array, list[jax.Array]], _: None
    ) -> tuple[tuple[jax.Array, list[jax.Array]], None]:
        goes_on, carries = state
        new = jaxprs.evaluate(parameters["body_jaxpr"], *operands[first:second], *carries)
        if goes_on.ndim:
            masks = (lax.broadcast_in_dim(goes_on, x.shape, range(goes_on.ndim)) for x in carries)
            new = list(map(jnp.where, masks, new, carries))
        return (holds(new), new), None

    carries = list(operands[second:])
    return jax.tree.leaves(lax.scan(turn, (holds(carries), carries), length=_USUAL_TURNS))
