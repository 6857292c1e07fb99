"""The body of a `scan` as one list of equations, any part of which can be evaluated alone."""

import collections
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
from jax.extend import core

from cubek_jax.primitives import fused
from cubek_jax.programs import picking
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Atom, Equation, Jaxpr

Values = Mapping[core.Var, jax.Array]


class Loop(NamedTuple):
    """A loop over part of a body: each carry with its next value, and the stacked inputs and outputs."""

    carries: Mapping[core.Var, Atom]
    scanned: Sequence[core.Var]
    stacked: Sequence[Atom]


def variables(atoms: Iterable[Atom]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def nbytes(atoms: Iterable[Atom]) -> int:
    return sum(aval.size * aval.dtype.itemsize for aval in jaxprs.avals(atoms))


def flattened(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with its calls in line."""
    return jax.make_jaxpr(functools.partial(_inlined, jaxpr))(*jaxprs.avals(jaxprs.opened(jaxpr)[0].invars))


def _inlined(jaxpr: Jaxpr, *arguments: jax.Array) -> list[jax.Array]:
    """Evaluates a jaxpr with its calls in line. It has been differentiated already."""
    body, constants = jaxprs.opened(jaxpr)
    known = dict(zip([*body.constvars, *body.invars], [*constants, *arguments], strict=True))
    for equation in body.eqns:
        operands = [read(known, atom) for atom in equation.invars]
        is_plain = traces.is_plain(equation)
        if (
            equation.primitive.name in jaxprs.CALLS
            and is_plain
            and fused.algorithm_in(equation.params) == "direct"
        ):
            with traces.in_scope("/".join(jaxprs.scopes(equation))):
                results = _inlined(jaxprs.callee(equation), *operands)
        elif equation.primitive.name == "scatter" and is_plain and (update := picking.scatter(equation)):
            results = _inlined(update, *operands)
        else:
            results = traces.rebind(equation, operands)
        known.update(zip(equation.outvars, results, strict=True))
    return [read(known, atom) for atom in body.outvars]


def read(known: Mapping[core.Var, jax.typing.ArrayLike], atom: Atom) -> jax.Array:
    return atom.val if isinstance(atom, core.Literal) else known[atom]  # type: ignore[return-value]


class Body:
    """A scan's body.

    Attributes:
      constants: the variables that the scan's first operands are bound to.
      loop: all that the scan does.
    """

    def __init__(self, scan: Equation) -> None:
        self.jaxpr, captured = jaxprs.opened(flattened(scan.params["jaxpr"]))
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
        missing, found = set(variables(wanted)).difference(known), []
        for equation in reversed(self.jaxpr.eqns):
            if not missing.isdisjoint(equation.outvars):
                found.append(equation)
                missing.update(variable for variable in variables(equation.invars) if variable not in known)
        return found[::-1]

    def extend(self, values: dict[core.Var, jax.Array], wanted: Sequence[Atom]) -> list[jax.Array]:
        """Evaluates some values from those that are known. All that it computes becomes known too."""
        values |= self._captured  # type: ignore[arg-type]
        for equation in self.needed(wanted, values):
            results = traces.rebind(equation, [read(values, atom) for atom in equation.invars])
            values |= {
                x: result for x, result in zip(equation.outvars, results, strict=True) if x not in values
            }
        return [read(values, atom) for atom in wanted]

    def evaluate_turns(
        self, wanted: Sequence[Atom], constants: Values, stacks: Values, turns: int
    ) -> list[jax.Array]:
        """Evaluates some values for all the turns at once, from the stacks of others."""

        def one_turn(slices: Sequence[jax.Array]) -> list[jax.Array]:
            return self.extend({**constants, **dict(zip(stacks, slices, strict=True))}, wanted)

        return jax.vmap(one_turn, axis_size=turns)(list(stacks.values()))
