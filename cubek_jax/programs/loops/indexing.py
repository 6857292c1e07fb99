"""Runs a loop as a `scan` whose body indexes the large stacks itself, so that its kernels find them in place.

XLA would copy each slice that a kernel reads or writes. A stack that goes through the loop with only a part
of each slice replaced, as a cache does, is carried and updated in place.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from cubek_jax.programs.loops.body import Body, Loop, Values
from pallas_kernels.problems import dtypes
from pallas_kernels.support import jaxprs
from pallas_kernels.support.jaxprs import Atom, Equation

# The name of the scope round such a loop.
SCOPE = "indexed"
_LARGE = 2**14  # Elements in a slice. XLA copies fewer in about a microsecond.

_Arrays = list[jax.Array]


def is_large(atom: Atom) -> bool:
    aval = jaxprs.aval(atom)
    return aval.size >= _LARGE and aval.dtype in dtypes.NUMBERS


def _updates(body: Body, loop: Loop) -> dict[core.Var, Equation]:
    """For each scanned input that is stacked again with a part replaced, that update. They are in order."""
    found: dict[core.Var, Equation] = {}
    for equation in body.needed(loop.stacked, loop.scanned):
        if body.producer(equation.outvars[0], "dynamic_update_slice") and equation.outvars[0] in loop.stacked:
            base, last_start = equation.invars[0], jaxprs.aval(equation.invars[-1])
            if (
                isinstance(base, core.Var)
                and base in loop.scanned
                and is_large(base)
                and last_start.dtype.itemsize >= 4
            ):
                found.setdefault(base, equation)
    return found


def run(
    scan: Equation,
    body: Body,
    loop: Loop,
    constants: Values,
    first: Sequence[jax.Array],
    given: Sequence[jax.Array],
) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
    turns, stacks, updates = (
        scan.params["length"],
        dict(zip(loop.scanned, given, strict=True)),
        _updates(body, loop),
    )
    bases: dict[Atom, core.Var] = {equation.outvars[0]: base for base, equation in updates.items()}
    # Scales are read beside their codes, and XLA would widen a whole stack of a half type to slice it.
    sliced = [x for x in loop.scanned if jaxprs.aval(x).dtype not in dtypes.NUMBERS]
    written, returned = ([y for y in loop.stacked if is_large(y) == wanted] for wanted in (True, False))

    def turn(
        state: tuple[_Arrays, _Arrays], inputs: tuple[jax.Array, _Arrays]
    ) -> tuple[tuple[_Arrays, _Arrays], _Arrays]:
        (carries, arrays), (place, slices) = state, inputs
        buffers = dict(zip(written, arrays, strict=True))
        current = stacks | {base: buffers[result] for result, base in bases.items()}
        values = {**constants, **dict(zip([*loop.carries, *sliced], [*carries, *slices], strict=True))}
        values |= {x: _slice(current[x], place) for x in loop.scanned if x not in sliced}
        for equation in updates.values():
            (new, *starts), result = body.extend(values, equation.invars[1:]), equation.outvars[0]
            starts = [place.astype(jnp.result_type(starts[0])), *starts]
            buffers[result] = lax.dynamic_update_slice(
                buffers[result], jnp.expand_dims(new, 0), starts, allow_negative_indices=False
            )
            values[result] = _slice(buffers[result], place)
        for atom in (atom for atom in written if atom not in bases):
            new = jnp.expand_dims(body.extend(values, [atom])[0], 0)
            buffers[atom] = lax.dynamic_update_slice_in_dim(
                buffers[atom], new, place, 0, allow_negative_indices=False
            )
        return (body.extend(values, list(loop.carries.values())), list(buffers.values())), body.extend(
            values, returned
        )

    empty = [
        stacks[bases[y]] if y in bases else lax.empty((turns, *jaxprs.aval(y).shape), jaxprs.aval(y).dtype)
        for y in written
    ]
    inputs = lax.iota(np.int32, turns), [stacks[x] for x in sliced]
    with jax.named_scope(SCOPE):
        (last, full), others = lax.scan(turn, (list(first), empty), inputs, **jaxprs.scan_options(scan))
    results = dict(zip([*written, *returned], [*full, *others], strict=True))
    return last, [results[y] for y in loop.stacked]


def _slice(stack: jax.Array, place: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(stack, place, keepdims=False, allow_negative_indices=False)
