"""How much code a kernel will take, counted on its jaxpr so that a huge one is refused at once."""

import math

from jax.extend import core

from pallas_kernels.errors import CompileError
from pallas_kernels.native import library, transcendentals
from pallas_kernels.problems.geometry import cdiv
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Equation, Jaxpr

# Translating and compiling take about 0.3 ms for each, so this many take 20 s. It admits a 64 x 64 x 64 dot.
MAX_OPERATIONS = 2**16
_OPERATIONS_PER_TRANSCENDENTAL = 30


def check(jaxpr: Jaxpr, lanes: int) -> None:
    costs = _costs(jaxpr, lanes)
    if (total := sum(costs.values())) > MAX_OPERATIONS:
        largest = max(costs, key=costs.__getitem__)
        raise CompileError(
            f"the kernel unrolls into {total} vector operations, and the limit is {MAX_OPERATIONS}; "
            f"{costs[largest]} come from {largest}. Use smaller blocks, or loop over slices of them "
            "with lax.fori_loop"
        )


def _costs(jaxpr: Jaxpr, lanes: int, copies: int = 1) -> dict[str, int]:
    """The vector operations, by primitive and line."""
    costs: dict[str, int] = {}
    for equation in jaxprs.opened(jaxpr)[0].eqns:
        bodies = [
            _costs(body, lanes, copies * _copies(equation)) for body in core.jaxprs_in_params(equation.params)
        ]
        own = {
            f"'{equation.primitive.name}' at {traces.source_line(equation)}": copies
            * _operations(equation, lanes)
        }
        for part in bodies or [own]:
            costs |= {place: costs.get(place, 0) + count for place, count in part.items()}
    return costs


def _copies(equation: Equation) -> int:
    """How often the body of a loop is written out."""
    if equation.primitive.name != "scan":
        return 1
    length = equation.params["length"]
    unroll = equation.params["unroll"] or max(length, 1)
    return min(length, unroll + length % unroll)


def _operations(equation: Equation, lanes: int) -> int:
    def vectors(atom: jaxprs.Atom) -> int:
        *rows, length = jaxprs.aval(atom).shape or (1,)
        return math.prod(rows) * cdiv(length, lanes)

    name = equation.primitive.name
    moved = [atom for atom in (*equation.invars, *equation.outvars) if not traces.is_ref(atom.aval)]
    count = max(map(vectors, moved), default=1)
    if name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        return vectors(equation.outvars[0]) * math.prod(
            jaxprs.aval(equation.invars[0]).shape[axis] for axis in summed
        )
    if name in ("slice", "squeeze"):
        return vectors(equation.outvars[0])
    is_long = name in transcendentals.RULES or name in library.FUNCTIONS
    return count * _OPERATIONS_PER_TRANSCENDENTAL if is_long else count
