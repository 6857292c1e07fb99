"""Packs a loop's weights once, before it.

Such a body is fused along with the program round it. A factor that is the same in every turn gets a kernel of
its own to pack it, and those kernels then leave the body's jaxpr.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax

from cubek_jax.programs import marking
from cubek_jax.programs.forwarding import Parameters
from cubek_jax.programs.fusion import storing
from cubek_jax.programs.fusion.graph import (
    Anchor,
    Argument,
    Constant,
    Graph,
    Map,
    Move,
    Node,
    Opaque,
    Pick,
    Readers,
    Rearrange,
)
from cubek_jax.programs.loops import constants
from cubek_jax.programs.loops.body import FEW_BYTES, nbytes
from pallas_kernels.cpu.matmul.prepacking import PACKING
from pallas_kernels.problems import Product
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Equation, Jaxpr, variables

_SMALLEST = 2**14  # Elements. Fewer are packed in about a microsecond.


class Turn(NamedTuple):
    """What a loop's body knows: its `steady` arguments, and the bytes that their packed copies may take."""

    steady: Collection[int]
    room: int


NO_TURN = Turn((), 0)
# Gives the function that runs the body of a marked `jit`, from its parameters.
Fuse = Callable[[Parameters, Turn], Callable[..., Sequence[jax.Array]]]


def steady_factors(readers: Readers, inlined: Collection[Node], turn: Turn) -> set[tuple[Node, str]]:
    """The anchors' factors that are to be packed before the loop, as far as there is room."""
    steady, found, room = set[Node](), set[tuple[Node, str]](), turn.room
    for node in readers if turn.steady else ():
        if isinstance(node.op, Argument) and node.op.number in turn.steady:
            steady.add(node)
        elif isinstance(node.op, Constant | Map | Move | Pick | Rearrange) and node not in inlined:
            steady |= {node} if steady.issuperset(node.operands) else set()
        elif isinstance(node.op, Anchor) and isinstance(problem := node.op.problem, Product):
            for name, place in storing.prologue_places(node).items() if not problem.form.windows else ():
                factor = node.operands[place]
                if factor in steady and factor.size >= _SMALLEST and factor.nbytes <= room:
                    found.add((node, name))
                    room -= factor.nbytes
    return found


def hoist(graph: Graph, fuse: Fuse) -> None:
    """Changes each loop with large constants into a call that packs those, and then runs the loop."""
    for node in graph.nodes():
        if isinstance(node.op, Opaque) and _may_pack(loop := node.op.equation):
            run = jax.jit(functools.partial(_hoisted, loop, fuse))
            (call,) = jax.make_jaxpr(run)(*jaxprs.avals(loop.invars)).eqns
            node.op = Opaque(call)


def _may_pack(loop: Equation) -> bool:
    if not constants.is_loop(loop):
        return False
    equations, given = jaxprs.opened(constants.body_of(loop))[0].eqns, constants.places(loop)
    is_large = any(jaxprs.aval(loop.invars[place]).size >= _SMALLEST for place in given)
    return is_large and len(equations) == 1 and marking.is_worth_fusing(equations[0].params)


def _hoisted(loop: Equation, fuse: Fuse, *operands: jax.Array) -> list[jax.Array]:
    places, whole = constants.places(loop), constants.body_of(loop)
    body = jaxprs.opened(whole)[0]
    (call,), own = body.eqns, set(body.invars[: len(places)])
    steady = [i for i, atom in enumerate(call.invars) if not own.isdisjoint(variables([atom]))]
    run = fuse(call.params, Turn(steady, max(nbytes(loop.outvars), FEW_BYTES)))

    def fused(*arguments: jax.Array) -> list[jax.Array]:
        known = jaxprs.bound(whole, arguments)
        known.update(zip(call.outvars, run(*(jaxprs.read(known, x) for x in call.invars)), strict=True))
        return [jaxprs.read(known, atom) for atom in body.outvars]

    before, turn = _split(jax.make_jaxpr(fused)(*jaxprs.avals(body.invars)), len(places))
    return constants.rerun(loop, operands, before(*(operands[place] for place in places)), turn)


def _split(closed: Jaxpr, count: int) -> tuple[Callable[..., list[jax.Array]], constants.Turn]:
    """The kernels that pack the first `count` arguments, and a body that takes their results too."""
    jaxpr, captured = jaxprs.opened(closed)
    steady, moved = {*jaxpr.constvars, *jaxpr.invars[:count]}, list[Equation]()
    for equation in jaxpr.eqns:
        if steady.issuperset(variables(equation.invars)):
            steady.update(equation.outvars)
            is_kernel = equation.primitive.name == jaxprs.KERNEL
            moved += [equation] * (is_kernel and equation.params["work"].name.endswith(PACKING))
    passed = [*jaxpr.invars[:count], *(result for equation in moved for result in equation.outvars)]

    def evaluate(
        given: Sequence[jaxprs.Atom], wanted: Sequence[jaxprs.Atom], *values: jax.Array
    ) -> list[jax.Array]:
        known = dict(zip([*jaxpr.constvars, *variables(given)], [*captured, *values], strict=True))
        return traces.extend(jaxpr, known, wanted)

    return (
        functools.partial(evaluate, jaxpr.invars[:count], passed),
        functools.partial(evaluate, [*passed, *jaxpr.invars[count:]], jaxpr.outvars),
    )
