"""Chooses what becomes of a `scan`: one kernel, a lighter loop, or the loop that it was."""

import functools

import jax

from cubek_jax.primitives import quantized
from cubek_jax.programs import gains
from cubek_jax.programs.loops import fission, indexing, rows
from cubek_jax.programs.loops.body import Body, nbytes
from pallas_kernels.support import jaxprs
from pallas_kernels.support.jaxprs import Equation, Jaxpr

# Moved work may add as many bytes as the loop's own stacks have, or so many.
_FEW_BYTES = 1 << 20


def rewritten(scan: Equation, spared: int = 0) -> Jaxpr | None:
    """A jaxpr that does the scan's work faster, if there is one. Each turn has been `spared` some bytes."""
    turns, names = scan.params["length"], {each.primitive.name for each in jaxprs.walk(scan.params["jaxpr"])}
    # A loop that dequantizes must go on reading the codes.
    if (
        scan.effects
        or turns < 2
        or "dot_general" not in names
        or quantized.mark.name in names
        or indexing.SCOPE in jaxprs.scopes(scan)
    ):
        return None
    body = Body(scan)
    budget = max(nbytes([*body.loop.scanned, *body.loop.stacked]) + 2 * spared, _FEW_BYTES // turns)

    def within_budget(reductions: bool) -> fission.Fission | None:
        ways = (fission.Fission(body, hoists, reductions) for hoists in (True, False))
        return next((way for way in ways if way.added_bytes <= budget), None)

    for way in filter(None, [within_budget(reductions=True), lighter := within_budget(reductions=False)]):
        kernel = rows.kernel_of(body, way.loop, turns, scan.params["reverse"])
        if kernel and gains.recurrence_gains(kernel.problem):
            return _traced(scan, way, kernel.run)
    way = lighter or fission.Fission(body, hoists=False, reductions=False, sinks=False)
    if way.moves_work or any(map(indexing.is_large, [*way.loop.scanned, *way.loop.stacked])):
        return _traced(scan, way, functools.partial(indexing.run, scan, body, way.loop))
    return None


def _traced(scan: Equation, way: fission.Fission, run: fission.Run) -> Jaxpr:
    return jax.make_jaxpr(lambda *operands: way.run(operands, scan.params["length"], run))(
        *jaxprs.avals(scan.invars)
    )
