"""Turns what a `fori_loop` indexes by its counter, `xs[i]` and `ys.at[i].set(y)`, into a scan's stacks."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.typing import ArrayLike

from cubek_jax.programs.loops.body import Body, nbytes
from pallas_kernels.problems import dtypes
from pallas_kernels.support import jaxprs
from pallas_kernels.support.jaxprs import Atom, Equation, variables

# What an index goes through on its way from the counter, such as the wrapping of negative ones.
_ON_SCALARS: dict[str, Callable[..., np.ndarray]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "and": np.bitwise_and},
    **{"neg": np.negative, "lt": np.less, "le": np.less_equal, "ge": np.greater_equal},
    "select_n": lambda which, *cases: np.choose(which, cases, mode="clip"),
    **dict.fromkeys(("convert_element_type", "broadcast_in_dim", "slice", "squeeze"), np.asarray),
}
# In bytes. A walk over all of the first axis, upwards, is a stack as it lies. Any other has to be copied.
_MOST_COPIED = 4 << 20

_Arrays = list[jax.Array]


class _Walk(NamedTuple):
    """An axis of an array, and the places on it that the turns visit."""

    axis: int
    places: range

    def stack(self, array: jax.Array) -> jax.Array:
        part = lax.slice_in_dim(array, min(self.places), max(self.places) + 1, axis=self.axis)
        return self._ordered(jnp.moveaxis(part, self.axis, 0))

    def put(self, array: jax.Array, stack: jax.Array) -> jax.Array:
        part = jnp.moveaxis(self._ordered(stack), 0, self.axis)
        is_whole = part.shape == array.shape
        return part if is_whole else lax.dynamic_update_slice_in_dim(array, part, min(self.places), self.axis)

    def _ordered(self, stack: jax.Array) -> jax.Array:
        return stack if self.places.step > 0 else jnp.flip(stack, 0)


class Counting:
    """A loop's reads of constants and writes to carries that walk along an axis, one place in each turn.

    `known` has the numbers of the scalar operands that are known while compiling, by their place.
    """

    def __init__(self, scan: Equation, body: Body, known: Mapping[int, np.number]) -> None:
        self._scan, self._body, self._turns = scan, body, scan.params["length"]
        self._counters: dict[core.Var, tuple[int, int]] = {}  # The first value and the step.
        for place, (carry, following) in enumerate(body.loop.carries.items(), len(body.constants)):
            addition = body.producer(following, "add")
            base, step = addition.invars if addition else (None, None)
            is_known = place in known and jaxprs.aval(carry).dtype in dtypes.INTEGERS
            if base is carry and isinstance(step, core.Literal) and is_known:
                self._counters[carry] = int(known[place]), int(step.val)
        self._room = _MOST_COPIED
        self._reads: dict[core.Var, tuple[core.Var, _Walk]] = {}
        self._writes: dict[core.Var, tuple[Atom, _Walk]] = {}
        if self._counters and not scan.params["reverse"]:
            self._find_reads()
            self._find_writes()

    def __bool__(self) -> bool:
        return bool(self._reads or self._writes)

    def run(self, *operands: jax.Array) -> list[jax.Array]:
        body, loop = self._body, self._body.loop
        constants, first, stacks = body.bound(operands)
        kept = {carry: following for carry, following in loop.carries.items() if carry not in self._writes}

        def turn(
            carries: _Arrays, slices: tuple[_Arrays, _Arrays]
        ) -> tuple[_Arrays, tuple[_Arrays, _Arrays]]:
            values = constants | dict(zip([*kept, *stacks], [*carries, *slices[0]], strict=True))
            for (result, (_, walk)), own in zip(self._reads.items(), slices[1], strict=True):
                values[result] = jnp.expand_dims(own, walk.axis)
            written = [
                jnp.squeeze(body.extend(values, [x])[0], walk.axis) for x, walk in self._writes.values()
            ]
            return body.extend(values, list(kept.values())), (body.extend(values, loop.stacked), written)

        read = [walk.stack(constants[array]) for array, walk in self._reads.values()]
        stacked: _Arrays
        written: _Arrays
        last, (stacked, written) = lax.scan(
            turn,
            [first[carry] for carry in kept],
            (list(stacks.values()), read),
            **jaxprs.scan_options(self._scan),
        )
        carries = dict(zip(kept, last, strict=True))
        for (carry, (_, walk)), stack in zip(self._writes.items(), written, strict=True):
            carries[carry] = walk.put(first[carry], stack)
        return [*(carries[carry] for carry in loop.carries), *stacked]

    def _find_reads(self) -> None:
        for result in self._body.producers:
            equation = self._body.producer(result, "dynamic_slice")
            if equation and (array := equation.invars[0]) in self._body.constants:
                assert isinstance(array, core.Var)
                if walk := self._walk(array, result, equation.invars[1:]):
                    self._reads[result] = array, walk

    def _find_writes(self) -> None:
        body, loop = self._body, self._body.loop
        for carry, following in loop.carries.items():
            update = body.producer(following, "dynamic_update_slice")
            if not update or update.invars[0] is not carry or body.uses[update.outvars[0]] > 1:
                continue
            if not (walk := self._walk(carry, values := update.invars[1], update.invars[2:])):
                continue
            # `at[i].set` keeps the old values where the index does not fit.
            if choice := body.producer(values, "select_n"):
                fits = self._in_each_turn(choice.invars[0])
                values = choice.invars[2] if fits is not None and np.all(fits == 1) else values
            others = [values, *loop.stacked, *(x for own, x in loop.carries.items() if own is not carry)]
            if carry not in variables([*others, *(x for each in body.needed(others) for x in each.invars)]):
                self._writes[carry] = values, walk

    def _walk(self, array: Atom, part: Atom, starts: Sequence[Atom]) -> _Walk | None:
        whole, own = jaxprs.shapes([array, part])
        cut = [axis for axis in range(len(whole)) if whole[axis] != own[axis]]
        if len(cut) != 1 or own[axis := cut[0]] != 1 or whole[axis] < self._turns:
            return None
        places = self._in_each_turn(starts[axis])
        if places is None or places.min() < 0 or places.max() >= whole[axis]:
            return None
        first, step = int(places[0]), 1 if places[1] > places[0] else -1
        walk = _Walk(axis, range(first, first + step * self._turns, step))
        copied = 0 if walk == _Walk(0, range(whole[0])) else self._turns * nbytes([part])
        if not np.array_equal(places, walk.places) or copied > self._room:
            return None
        self._room -= copied
        return walk

    def _in_each_turn(self, atom: Atom) -> np.ndarray | None:
        """The values of a single integer or boolean, if they follow from the counters alone."""
        values: dict[core.Var, ArrayLike] = {}
        for counter, (first, step) in self._counters.items():
            values[counter] = (np.arange(self._turns) * step + first).astype(jaxprs.aval(counter).dtype)
        for equation in self._body.needed([atom], values):
            result = jaxprs.aval(equation.outvars[0])
            is_known = all(x in values for x in variables(equation.invars))
            if not (
                is_known
                and self._body.producer(equation.outvars[0], *_ON_SCALARS)
                and result.size == 1
                and not dtypes.is_inexact(result.dtype)
            ):
                return None
            operands = (np.asarray(jaxprs.read(values, x), jaxprs.aval(x).dtype) for x in equation.invars)
            values[equation.outvars[0]] = _ON_SCALARS[equation.primitive.name](*operands).astype(result.dtype)
        return (
            np.broadcast_to(values[atom], self._turns)
            if isinstance(atom, core.Var) and atom in values
            else None
        )
