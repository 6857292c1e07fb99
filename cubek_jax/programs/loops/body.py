"""The body of a `scan` as one list of equations, any part of which can be evaluated alone."""

import collections
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
from jax.extend import core

from cubek_jax.primitives import fused, liberties
from cubek_jax.programs import lax_rules, picking
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Atom, Equation, Jaxpr, read, variables

Values = Mapping[core.Var, jax.Array]

FEW_BYTES = 1 << 20  # Work that leaves a loop may always add so many.


class Loop(NamedTuple):
    """A loop over part of a body: each carry with its next value, and the stacked inputs and outputs."""

    carries: Mapping[core.Var, Atom]
    scanned: Sequence[core.Var]
    stacked: Sequence[Atom]


def nbytes(atoms: Iterable[Atom]) -> int:
    return sum(aval.size * aval.dtype.itemsize for aval in jaxprs.avals(atoms))


def flattened(jaxpr: Jaxpr, opens_checkpoint: bool = False) -> Jaxpr:
    """The jaxpr with its calls in line."""
    inlined = functools.partial(_inlined, jaxpr, opens_checkpoint=opens_checkpoint)
    return jax.make_jaxpr(inlined)(*jaxprs.avals(jaxprs.opened(jaxpr)[0].invars))


def is_checkpointed(jaxpr: Jaxpr) -> bool:
    """Whether all of a body's products lie in one checkpoint. The loop alone keeps them from being shared."""
    outside = jaxprs.walk(jaxpr, enters=lambda equation: not _is_checkpoint(equation))
    found = [each for each in outside if _is_checkpoint(each) or each.primitive in lax_rules.RULES]
    return len(found) == 1 and _is_checkpoint(found[0])


def _is_checkpoint(equation: Equation) -> bool:
    return equation.primitive.name == "remat2" and equation.params["differentiated"]


def _inlined(jaxpr: Jaxpr, *arguments: jax.Array, opens_checkpoint: bool = False) -> list[jax.Array]:
    """Evaluates a jaxpr with its calls in line. It has been differentiated already."""
    body, known = jaxprs.opened(jaxpr)[0], jaxprs.bound(jaxpr, arguments)
    for equation in body.eqns:
        operands = [read(known, atom) for atom in equation.invars]
        is_plain, is_checkpoint = traces.is_plain(equation), _is_checkpoint(equation)
        is_call = equation.primitive.name in (*jaxprs.CALLS, "remat2") and (
            opens_checkpoint or not is_checkpoint
        )
        if is_call and is_plain and fused.liberties_in(equation.params) == liberties.NONE:
            with traces.in_scope("/".join(jaxprs.scopes(equation))):
                opens = opens_checkpoint and not is_checkpoint
                results = _inlined(jaxprs.callee(equation), *operands, opens_checkpoint=opens)
        elif equation.primitive.name == "scatter" and is_plain and (update := picking.scatter(equation)):
            results = _inlined(update, *operands)
        else:
            results = traces.rebind(equation, operands)
        known.update(zip(equation.outvars, results, strict=True))
    return [read(known, atom) for atom in body.outvars]


class Body:
    """A scan's body.

    Attributes:
      constants: the variables that the scan's first operands are bound to.
      loop: all that the scan does.
    """

    def __init__(self, scan: Equation) -> None:
        self.is_checkpointed = is_checkpointed(scan.params["jaxpr"])
        self.jaxpr, captured = jaxprs.opened(flattened(scan.params["jaxpr"], self.is_checkpointed))
        self._captured = dict(zip(self.jaxpr.constvars, captured, strict=True))
        (constants, carries), inputs, outputs = (
            jaxprs.scan_operands(scan),
            self.jaxpr.invars,
            self.jaxpr.outvars,
        )
        self.constants = inputs[:constants]
        self.loop = Loop(
            dict(zip(inputs[constants:][:carries], outputs, strict=False)),
            inputs[constants + carries :],
            outputs[carries:],
        )
        self.producers = {variable: equation for equation in self.jaxpr.eqns for variable in equation.outvars}
        self.uses = collections.Counter(
            variables([*outputs, *(x for equation in self.jaxpr.eqns for x in equation.invars)])
        )
        self._varying = self.following([*self.loop.carries, *self.loop.scanned])

    def bound(self, operands: Iterable[jax.Array]) -> list[dict[core.Var, jax.Array]]:
        """The scan's operands by their variables: the constants, the first carries, and the stacks."""
        remaining, groups = iter(operands), (self.constants, self.loop.carries, self.loop.scanned)
        return [dict(zip(own, remaining, strict=False)) for own in groups]

    def following(self, starts: Iterable[core.Var]) -> set[core.Var]:
        """Some values, and all that depend on them."""
        found = set(starts)
        for equation in self.jaxpr.eqns:
            if not found.isdisjoint(variables(equation.invars)):
                found.update(equation.outvars)
        return found

    def varies(self, atom: Atom) -> bool:
        """Whether a value may differ between the turns."""
        return isinstance(atom, core.Var) and atom in self._varying

    def producer(self, atom: Atom, *names: str) -> Equation | None:
        """The equation that gives a value, if any does, and if it is a plain one of any primitives named."""
        equation = self.producers.get(atom) if isinstance(atom, core.Var) else None
        if not equation or not names:
            return equation
        return equation if traces.is_plain(equation) and equation.primitive.name in names else None

    def needed(self, wanted: Iterable[Atom], known: Collection[core.Var] = ()) -> list[Equation]:
        """The equations that give some values from those that are known, in order."""
        return jaxprs.needed(self.jaxpr, wanted, known)

    def extend(self, values: dict[core.Var, jax.Array], wanted: Sequence[Atom]) -> list[jax.Array]:
        """Evaluates some values from those that are known. All that it computes becomes known too."""
        values |= self._captured  # type: ignore[arg-type]
        return traces.extend(self.jaxpr, values, wanted)

    def evaluate_turns(
        self, wanted: Sequence[Atom], constants: Values, stacks: Values, turns: int
    ) -> list[jax.Array]:
        """Evaluates some values for all the turns at once, from the stacks of others."""

        def one_turn(slices: Sequence[jax.Array]) -> list[jax.Array]:
            return self.extend({**constants, **dict(zip(stacks, slices, strict=True))}, wanted)

        return jax.vmap(one_turn, axis_size=turns)(list(stacks.values()))
