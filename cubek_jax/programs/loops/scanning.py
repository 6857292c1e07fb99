"""Chooses what becomes of a `scan`: one kernel, a lighter loop, or the loop that it was."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax import lax

from cubek_jax.primitives import quantized
from cubek_jax.programs import gains
from cubek_jax.programs.loops import counting, fission, indexing, rows
from cubek_jax.programs.loops.body import FEW_BYTES, Body, nbytes
from pallas_kernels.support import jaxprs
from pallas_kernels.support.jaxprs import Equation, Jaxpr

# Moved work may add as many bytes as the loop's own stacks have. Under a checkpoint it may add this share.
_CHECKPOINTS_SHARE = 1 / 16
_FEWEST_TURNS = 4  # In a chunk. Fewer would not repay the packing of the weights.
# A loop that would add so many bytes runs in chunks, whose stacks stay in L3.
_MANY_BYTES, _CHUNK_BYTES = 24 << 20, 4 << 20

_Function = Callable[..., list[jax.Array]]


def rewritten(scan: Equation, known: Mapping[int, np.number], spared: int = 0) -> Jaxpr | None:
    """A jaxpr that does the scan's work faster, if there is one.

    Some scalar operands are `known`, by their place. Each turn has been `spared` some bytes.
    """
    if (
        jaxprs.has_effects(scan)
        or scan.params["length"] < 2
        or indexing.SCOPE in jaxprs.scopes(scan)
        or not rows.has_products(scan.params["jaxpr"])
    ):
        return None
    body = Body(scan)
    stacking = counting.Counting(scan, body, known)
    function = stacking.run if stacking else _faster(scan, body, spared)
    return jax.make_jaxpr(function)(*jaxprs.avals(scan.invars)) if function else None


def _faster(scan: Equation, body: Body, spared: int) -> _Function | None:
    turns, share = scan.params["length"], _CHECKPOINTS_SHARE if body.is_checkpointed else 1
    room = max(share * turns * (nbytes([*body.loop.scanned, *body.loop.stacked]) + 2 * spared), FEW_BYTES)
    # A loop that dequantizes must go on reading the codes.
    moves = all(equation.primitive is not quantized.mark for equation in jaxprs.walk(body.jaxpr))
    way_for = functools.cache(functools.partial(fission.Fission, body))

    def fitting(reductions: bool, turns: int) -> fission.Fission | None:
        ways = (way_for(hoists, reductions) for hoists in (True, False) if moves)
        return next((way for way in ways if way.added_bytes * turns <= room), None)

    for chunk in (turns, _FEWEST_TURNS) if turns > _FEWEST_TURNS else (turns,):
        for way in filter(None, (fitting(reductions, chunk) for reductions in (True, False))):
            length = _chunk_length(turns, max(way.added_bytes, 1), room)
            kernel = (
                rows.kernel_of(body, way.loop, length, scan.params["reverse"])
                if length >= min(turns, _FEWEST_TURNS)
                else None
            )
            if kernel and gains.recurrence_gains(kernel.problem):
                return _in_chunks(scan, length, functools.partial(way.run, length, kernel.run))
    way = fitting(False, turns) or way_for(False, False, sinks=False)
    if way.moves_work or any(map(indexing.is_large, [*way.loop.scanned, *way.loop.stacked])):
        return functools.partial(way.run, turns, functools.partial(indexing.run, scan, body, way.loop))
    return None


def _chunk_length(turns: int, nbytes: int, room: float) -> int:
    """A divisor of `turns`, of which each adds `nbytes`. It is all of them, unless they would add many."""
    small = [i for i in range(1, math.isqrt(turns) + 1) if turns % i == 0]
    fitting = [i for i in (*small, *(turns // i for i in small)) if i * nbytes <= room]
    modest = [i for i in fitting if i >= _FEWEST_TURNS and i * nbytes <= _CHUNK_BYTES]
    return max(modest if modest and turns * nbytes > _MANY_BYTES else fitting, default=1)


def _in_chunks(scan: Equation, length: int, run_chunk: _Function) -> _Function:
    """The scan as a loop over chunks of so many turns. Moved work then needs the memory of only one."""
    (fixed, carried), turns = jaxprs.scan_operands(scan), scan.params["length"]

    def run(*operands: jax.Array) -> list[jax.Array]:
        def chunk(
            carries: list[jax.Array], stacks: Sequence[jax.Array]
        ) -> tuple[list[jax.Array], list[jax.Array]]:
            results = run_chunk(*operands[:fixed], *carries, *stacks)
            return results[:carried], results[carried:]

        stacks = [x.reshape(turns // length, length, *x.shape[1:]) for x in operands[fixed + carried :]]
        with jax.named_scope(indexing.SCOPE):
            last, stacked = lax.scan(
                chunk, list(operands[fixed:][:carried]), stacks, turns // length, scan.params["reverse"]
            )
        return [*last, *(y.reshape(turns, *y.shape[2:]) for y in stacked)]

    return run_chunk if length == turns else run
