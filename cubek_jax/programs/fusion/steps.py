"""The steps of fusion, in their order."""

import functools
from collections.abc import Callable, Sequence

import jax

from cubek_jax.primitives import fused
from cubek_jax.primitives.liberties import Liberties
from cubek_jax.programs.forwarding import Parameters
from cubek_jax.programs.fusion import (
    absorbing,
    capturing,
    chaining,
    hoisting,
    kernels,
    placing,
    reading,
    running,
    widening,
)
from cubek_jax.programs.fusion.hoisting import NO_TURN, Turn
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Jaxpr


def fusing(
    launch: fused.Launch, parameters: Parameters, turn: Turn = NO_TURN
) -> Callable[..., Sequence[jax.Array]]:
    """The function that runs the body of a marked `jit`, fused."""
    return functools.partial(_fused, parameters["jaxpr"], fused.liberties_in(parameters), launch, turn)


@traces.own_settings()
def _fused(
    jaxpr: Jaxpr, liberties: Liberties, launch: fused.Launch, turn: Turn, *arguments: jax.Array
) -> Sequence[jax.Array]:
    with jaxprs.x64_for(jaxpr), traces.one_traceback():
        absorbing.absorb(graph := widening.widened(reading.read(jaxpr, liberties)))
        if launch is not fused.describe:
            capturing.precompute(graph, capturing.evaluated)
        elif arguments:  # A program without any is shown as it runs, that one time.
            capturing.precompute(graph, capturing.blank)
        chaining.chain_products(graph)
        placing.place(graph)
        hoisting.hoist(graph, functools.partial(fusing, launch))
        shapes = jaxprs.shapes(jaxprs.opened(jaxpr)[0].outvars)
        return running.run(graph, kernels.kernels(graph, turn), launch, arguments, shapes)
