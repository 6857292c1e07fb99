"""Lets a backward loop compute again what is cheap, in place of reading it from the forward loop's stacks.

JAX saves every factor of a derivative: `1 - tanh` beside `tanh`, and all the scores of attention. Outside a
loop, fusion decides what to store. Between two loops, this does.
"""

import collections
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

from cubek_jax.primitives import quantized
from cubek_jax.programs import gains
from cubek_jax.programs.loops import scanning
from cubek_jax.programs.loops.body import Body, flattened, nbytes
from pallas_kernels.problems import dtypes
from pallas_kernels.problems.formula import PRIMITIVES, Operation
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Equation, Jaxpr, read, variables

_SMALLEST = 2**16  # Elements in a stack that is worth sparing.
_MOST_WORK = 64  # Vector instructions. They take as long as to store an element and read it again.
_MUCH_SMALLER = 16  # A value so many times smaller than the one that it serves is stacked for it.
_VIEWS = "broadcast_in_dim", "reshape", "squeeze", "transpose"
_JUMPS = "ceil", "floor", "rem", "round", "sign"


class _Pair(NamedTuple):
    """A forward loop's body, and what its backward loop does.

    Attributes:
      spared: the forward loop's results that are no longer stacked, each with its value in the body.
      sources: the values of the body that those are computed from.
    """

    body: Body
    spared: dict[core.Var, core.Var]
    sources: list[core.Var]


def lightened(jaxpr: Jaxpr) -> Jaxpr:
    """The program with fewer stacks between its loops."""
    names = collections.Counter(equation.primitive.name for equation in jaxprs.walk(jaxpr))
    if names["scan"] < 2 or names[quantized.mark.name] or jaxprs.has_effects(jaxpr):
        return jaxpr
    flat = jaxprs.opened(closed := flattened(jaxpr))[0]
    scans = [each for each in flat.eqns if each.primitive.name == "scan" and traces.is_plain(each)]
    uses = collections.Counter(
        variables([*flat.outvars, *(x for equation in flat.eqns for x in equation.invars)])
    )
    pairs: dict[tuple[int, int], _Pair] = {}
    only_scanned = [
        {x for x in variables(scan.invars[sum(jaxprs.scan_operands(scan)) :]) if uses[x] == 1}
        for scan in scans
    ]
    for forward in scans:
        for backward, stacks in zip(scans, only_scanned, strict=True):
            is_free = not any(id(each) in key for key in pairs for each in (forward, backward))
            if is_free and (pair := _paired(forward, stacks)):
                pairs[id(forward), id(backward)] = pair
    if not pairs:
        return jaxpr

    def run(*arguments: jax.Array) -> list[jax.Array]:
        results: Any
        known, passed = jaxprs.bound(closed, arguments), {}
        for equation in flat.eqns:
            key = next((key for key in pairs if id(equation) in key), None)
            if key is None:
                results = traces.rebind(equation, [read(known, atom) for atom in equation.invars])
            elif id(equation) == key[0]:
                results, passed[key] = _forward(
                    equation, pairs[key], [read(known, atom) for atom in equation.invars]
                )
            else:
                results = _backward(
                    equation, pairs[key], [read(known, atom) for atom in equation.invars], *passed[key]
                )
            known.update(zip(equation.outvars, results, strict=True))
        return [read(known, atom) for atom in flat.outvars]

    return jax.make_jaxpr(run)(*jaxprs.avals(flat.invars))


def _paired(forward: Equation, for_backward: Collection[core.Var]) -> _Pair | None:
    """Goes through the forward loop's stacks in the order of its body, and spares each one that it can."""
    stacks = forward.outvars[jaxprs.scan_operands(forward)[1] :]
    if not any(stack in for_backward for stack in stacks):
        return None
    body = Body(forward)
    stacked = [
        (stack, x) for stack, x in zip(stacks, body.loop.stacked, strict=True) if isinstance(x, core.Var)
    ]
    # From jax 0.12 on, values that are the same in every turn are stacked too.
    kept = {
        x
        for stack, x in stacked
        if stack not in for_backward
        or (jaxprs.aval(stack).size < _SMALLEST and body.varies(x))
        or not body.producer(x)
    }
    stored, spared, sources = {*kept, *body.loop.scanned}, set[core.Var](), dict[core.Var, None]()
    candidates = {x for _, x in stacked} - kept
    for value in filter(candidates.__contains__, body.producers):
        if (own := _sources(body, value, stored, spared)) is None:
            stored.add(value)
        else:
            spared.add(value)
            sources |= dict.fromkeys(own)
    return _Pair(body, {stack: x for stack, x in stacked if x in spared}, list(sources)) if spared else None


def _sources(
    body: Body, value: core.Var, stored: Collection[core.Var], spared: Collection[core.Var]
) -> list[core.Var] | None:
    """The stacked values that one follows from by cheap work, beside those that are computed again anyway."""
    size, sources, work, waiting = jaxprs.aval(value).size, [], 0, [value]
    for variable in waiting:
        if not body.varies(variable) or variable in spared:
            continue
        equation = body.producer(variable, *PRIMITIVES, *_VIEWS, "dot_general")
        if variable in stored or jaxprs.aval(variable).size * _MUCH_SMALLER <= size:
            sources.append(variable)
        elif equation and _is_repeatable(body, equation, stored):
            work += Operation.of(equation).work * (equation.primitive.name in PRIMITIVES)
            waiting += [operand for operand in variables(equation.invars) if operand not in waiting]
        else:
            return None
    return sources if work <= _MOST_WORK else None


def _is_repeatable(body: Body, equation: Equation, stored: Collection[core.Var]) -> bool:
    *operands, result = jaxprs.avals([*equation.invars, *equation.outvars])
    if equation.primitive is lax.dot_general_p:
        (summed, _), (batch, _) = equation.params["dimension_numbers"]
        depth, is_larger = (
            math.prod(operands[0].shape[i] for i in summed),
            all(result.size > x.size for x in operands),
        )
        # A product with a weight would only be moved before the backward loop, and be stored after all.
        is_weighted = not batch and not all(map(body.varies, equation.invars))
        return is_larger and depth <= gains.DEEPEST_RECOMPUTED and not is_weighted
    # A float that is computed again may differ in its last bit, and so must not meet a jump.
    jumps = equation.primitive.name in _JUMPS or not dtypes.is_inexact(result.dtype)
    floats = [
        x for x in variables(equation.invars) if body.varies(x) and dtypes.is_inexact(jaxprs.aval(x).dtype)
    ]
    return not jumps or all(x in stored for x in floats)


def _forward(
    scan: Equation, pair: _Pair, operands: Sequence[jax.Array]
) -> tuple[list[jax.Array | None], tuple[dict[core.Var, jax.Array], list[jax.Array]]]:
    """The loop's results, with None for the spared ones. Then its constants, and the sources' stacks."""
    body, loop = pair.body, pair.body.loop
    constants, first, stacks = body.bound(operands)
    outputs = {
        stack: x
        for stack, x in zip(scan.outvars[len(first) :], loop.stacked, strict=True)
        if stack not in pair.spared
    }
    further = [x for x in pair.sources if x not in stacks and x not in variables(outputs.values())]

    def turn(carries: list[jax.Array], slices: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        values = constants | dict(zip([*first, *stacks], [*carries, *slices], strict=True))
        return body.extend(values, list(loop.carries.values())), body.extend(
            values, [*outputs.values(), *further]
        )

    with traces.in_scope("/".join(jaxprs.scopes(scan))):
        last, stacked = lax.scan(
            turn, list(first.values()), list(stacks.values()), **jaxprs.scan_options(scan)
        )
    by_value = stacks | {
        x: stack
        for x, stack in zip([*outputs.values(), *further], stacked, strict=True)
        if isinstance(x, core.Var)
    }
    results = dict(zip(outputs, stacked, strict=False))
    return [*last, *map(results.get, scan.outvars[len(first) :])], (
        constants,
        [by_value[x] for x in pair.sources],
    )


def _backward(
    scan: Equation,
    pair: _Pair,
    operands: Sequence[jax.Array],
    constants: dict[core.Var, jax.Array],
    sources: Sequence[jax.Array],
) -> list[jax.Array]:
    fixed, carried = jaxprs.scan_operands(scan)
    names, stacks = scan.invars[fixed + carried :], operands[fixed + carried :]
    # A stack that it reads already must not count twice, nor be copied twice.
    distinct = {id(stack): stack for stack in (*stacks, *sources) if stack is not None}

    def turn(carries: list[jax.Array], slices: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        own = dict(zip(distinct, slices, strict=True))
        values = constants | {x: own[id(stack)] for x, stack in zip(pair.sources, sources, strict=True)}
        given = [
            pair.body.extend(values, [pair.spared[name]])[0] if stack is None else own[id(stack)]
            for name, stack in zip(names, stacks, strict=True)
        ]
        results = jaxprs.evaluate(scan.params["jaxpr"], *operands[:fixed], *carries, *given)
        return results[:carried], results[carried:]

    def loop() -> list[jax.Array]:
        with traces.in_scope("/".join(jaxprs.scopes(scan))):
            last, stacked = lax.scan(
                turn, list(operands[fixed:][:carried]), list(distinct.values()), **jaxprs.scan_options(scan)
            )
        return [*last, *stacked]

    # The work that moves out of this loop may take the memory that was spared.
    traced, captured = jaxprs.opened(jax.make_jaxpr(loop)())
    known = dict(zip(traced.constvars, captured, strict=True))
    for equation in traced.eqns:
        given = [read(known, atom) for atom in equation.invars]
        faster = (
            scanning.rewritten(equation, {}, nbytes(pair.spared.values()))
            if equation.primitive.name == "scan"
            else None
        )
        results = jaxprs.evaluate(faster, *given) if faster else traces.rebind(equation, given)
        known.update(zip(equation.outvars, results, strict=True))
    return [read(known, atom) for atom in traced.outvars]
