"""Moves work out of a loop, to where it is done for all the turns at once.

Before the loop: the product of a scanned input with a constant weight. After it: what no later turn needs,
if it is such a product too, or a sum of products over the turns, as a weight's gradient is.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from cubek_jax.programs.loops.body import Body, Loop, Values, nbytes
from pallas_kernels.problems import dtypes
from pallas_kernels.problems.formula import PRIMITIVES
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Atom, Equation, variables

_ADDITIONS = "add", "add_any"
_READ_AND_WRITTEN = 2  # A sum is, in every turn.
_VIEWS = "transpose", "reshape", "squeeze"
_REDUCTIONS = "reduce_sum", "reduce_max", "reduce_min"
# Under `vmap` these mean what they do in a loop. A random generator or a callback may not.
_MOVABLE = (
    *(*PRIMITIVES, *_VIEWS, *_REDUCTIONS, "dot_general", "broadcast_in_dim", "gather", "dynamic_slice"),
    *("concatenate", "pad", "rev", "slice", "split", "stack", "unstack"),
)
_DEEPEST = 64  # Sums and views in a row, which are followed by recursion.

# Runs a loop from its constants, its first carries and its stacks. Gives its last carries and its new stacks.
Run = Callable[
    [Values, Sequence[jax.Array], Sequence[jax.Array]], tuple[Sequence[jax.Array], Sequence[jax.Array]]
]


class Fission:
    """One way to cut up a body. It `hoists` work before the loop, and `sinks` work after it.

    With `reductions` those sink too, so that the rows of what stays may never meet.

    Attributes:
      loop: what stays in the loop.
      added_bytes: what each turn adds to the stacks in memory.
    """

    def __init__(self, body: Body, hoists: bool, reductions: bool, sinks: bool = True) -> None:
        self.body, whole = body, body.loop
        additions = (
            each for each in body.jaxpr.eqns if each.outvars and body.producer(each.outvars[0], *_ADDITIONS)
        )
        self._additions = {operand: each for each in additions for operand in variables(each.invars)}
        self._in_products = self._linear_in_products()
        sums = {carry: self._addends(carry, following) for carry, following in whole.carries.items()}
        self.sums = {
            carry: addends
            for carry, addends in sums.items()
            if sinks
            and addends
            and dtypes.is_float(jaxprs.aval(carry).dtype)
            and (reductions or any(map(self._has_thin_product, addends)))
        }
        carries = {carry: following for carry, following in whole.carries.items() if carry not in self.sums}
        self._live = {x for equation in body.needed(carries.values()) for x in equation.outvars}
        self._moved = ("dot_general", *_REDUCTIONS) if reductions else ("dot_general",) * sinks
        self._is_after = functools.cache(self._follows_moved)
        self.wanted = [
            *whole.stacked,
            *(x for addends in self.sums.values() for addend in addends for x in self._stacks_for(addend)),
        ]
        cuts, after = self._cuts()
        fixed = (x for x in body.producers if body.varies(x) and not body.producer(x, *_MOVABLE))
        waiting = body.following([*whole.carries, *fixed])
        staying = body.needed([*carries.values(), *cuts])
        hoisted = [
            each.outvars[0]
            for each in staying
            if hoists and self._is_weighted(each) and each.outvars[0] not in waiting
        ]
        self.hoisted, self.loop = hoisted, Loop(carries, [*whole.scanned, *hoisted], cuts)
        before = [x for equation in body.needed(hoisted) for x in equation.outvars if body.varies(x)]
        new = {*before, *cuts, *after} - {*variables(whole.stacked)}
        self.added_bytes = nbytes(x for x in new if x in cuts or not body.producer(x, *_VIEWS))
        self.moves_work = bool(hoisted or self.sums or any(body.producer(x, "dot_general") for x in after))

    def run(self, turns: int, run_loop: Run, *operands: jax.Array) -> list[jax.Array]:
        """Gives the scan's results, from its operands."""
        body, whole = self.body, self.body.loop
        constants, first, stacks = body.bound(operands)
        stacks |= zip(self.hoisted, body.evaluate_turns(self.hoisted, constants, stacks, turns), strict=True)
        last, cuts = run_loop(constants, [first[carry] for carry in self.loop.carries], list(stacks.values()))
        stacks |= zip(variables(self.loop.stacked), cuts, strict=True)
        found = body.evaluate_turns(self.wanted, constants, stacks, turns)
        stacked, for_sums = found[: len(whole.stacked)], iter(found[len(whole.stacked) :])
        carries = dict(zip(self.loop.carries, last, strict=True))
        for carry, addends in self.sums.items():
            carries[carry] = functools.reduce(
                jnp.add, (self._total(x, for_sums.__next__) for x in addends), first[carry]
            )
        return [*(carries[carry] for carry in whole.carries), *stacked]

    # Sums over the turns.

    def _addends(self, carry: core.Var, following: Atom) -> list[Atom]:
        """What is added to a carry to give its next value, if nothing else reads either."""
        addends, total = [], carry
        while self.body.uses[total] == 1 and total is not following:
            addition = self._additions.get(total)
            if not addition:
                return []
            addends.append(addition.invars[addition.invars[0] is total])
            total = addition.outvars[0]
        return addends if self.body.uses[total] == 1 else []

    def _linear_in_products(self) -> dict[core.Var, Equation]:
        """The products, and their sums and views. To add those up over the turns needs only the factors."""
        body, found, depths = self.body, dict[core.Var, Equation](), dict[core.Var, int]()
        for variable in body.producers:
            equation = body.producer(variable, *_ADDITIONS, *_VIEWS, "pad", "slice", "split", "dot_general")
            if not equation:
                continue
            name, operands = equation.primitive.name, equation.invars
            if name == "pad":
                operands = operands[: 1 + (getattr(operands[1], "val", None) != 0)]
            depth = 1 + max((depths.get(x, 0) for x in variables(operands)), default=0)
            is_tree = name not in _ADDITIONS or body.uses[variable] == 1
            if (
                all(map(body.varies, operands))
                and is_tree
                and (name == "dot_general" or 1 < depth <= _DEEPEST)
            ):
                found[variable], depths[variable] = equation, 1 if name == "dot_general" else depth
        return found

    def _linear(self, atom: Atom) -> Equation | None:
        return self._in_products.get(atom) if isinstance(atom, core.Var) else None

    def _has_thin_product(self, atom: Atom) -> bool:
        """Whether an addend has a product that takes longer to add up than its factors take to store."""
        equation = self._linear(atom)
        if equation and equation.primitive is lax.dot_general_p:
            return nbytes(equation.invars) <= _READ_AND_WRITTEN * nbytes(equation.outvars)
        return bool(equation and any(map(self._has_thin_product, equation.invars)))

    def _stacks_for(self, atom: Atom) -> list[Atom]:
        """The values whose stacks `_total` takes for an addend, in its order."""
        if not (equation := self._linear(atom)):
            return [atom]
        if equation.primitive is lax.dot_general_p:
            return list(equation.invars)
        return [x for operand in equation.invars for x in self._stacks_for(operand)]

    def _total(self, atom: Atom, next_stack: Callable[[], jax.Array]) -> jax.Array:
        if not (equation := self._linear(atom)):
            return next_stack().sum(0)
        if equation.primitive is not lax.dot_general_p:
            totals = traces.rebind(
                equation, [self._total(operand, next_stack) for operand in equation.invars]
            )
            return dict[Atom, jax.Array](zip(equation.outvars, totals, strict=True))[atom]
        summed, batch = (
            tuple(tuple(axis + 1 for axis in axes) for axes in pair)
            for pair in equation.params["dimension_numbers"]
        )
        numbers = tuple((0, *axes) for axes in summed), batch
        return traces.rebind(
            equation.replace(params=equation.params | {"dimension_numbers": numbers}),
            [next_stack(), next_stack()],
        )[0]

    # Where the loop ends.

    def _is_weighted(self, equation: Equation) -> bool:
        """Whether it is a product with one constant matrix."""
        if (
            not self.body.producer(equation.outvars[0], "dot_general")
            or equation.params["dimension_numbers"][1][0]
        ):
            return False
        return sum(map(self.body.varies, equation.invars)) == 1

    def _follows_moved(self, variable: core.Var) -> bool:
        """Whether a value that no later turn needs is, or follows from, a product or reduction that moves."""
        equation = self.body.producer(variable, *_MOVABLE)
        if not equation or variable in self._live or not self.body.varies(variable):
            return False
        if self._moved and self.body.producer(variable, *self._moved):
            return equation.primitive is not lax.dot_general_p or self._is_weighted(equation)
        return any(map(self._is_after, variables(equation.invars)))

    def _cuts(self) -> tuple[list[core.Var], list[core.Var]]:
        """The values that the loop stacks, and those that are computed after it."""
        body, cuts, after = self.body, dict[core.Var, None](), dict[core.Var, None]()
        for equation in body.jaxpr.eqns:  # In order, so that the cache keeps the recursion shallow.
            for variable in equation.outvars:
                self._is_after(variable)
        waiting, results = variables(self.wanted), set(variables(body.loop.stacked))
        for variable in waiting:
            if not body.varies(variable) or variable in body.loop.scanned or variable in after:
                continue
            # A transpose of a whole stack would be a copy, unless a product reads it.
            is_view = body.producer(variable, *_VIEWS) and variable not in results
            if self._is_after(variable) or is_view:
                after[variable] = None
                waiting += variables(body.producers[variable].invars)
            else:
                cuts[variable] = None
        return list(cuts), list(after)
