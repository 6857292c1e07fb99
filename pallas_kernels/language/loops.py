"""Loops and branches over indices. What is known while tracing emits no control flow."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from jax import lax

from pallas_kernels.language.indices import Condition, Index, Int32, Traced, int32, is_known

Carry = TypeVar("Carry")


def loop(
    count: Index,
    body: Callable[[Index, Carry], Carry],
    carry: Carry,
    unroll: int = 1,
    lead: Callable[[Index, Carry], Carry] | None = None,
) -> Carry:
    """`fori_loop` from 0, but with an int32 index under x64 too, and unrolled even if `count` is traced.

    `lead` runs before each whole trip of `unroll` steps, and is given the number of the trip.
    """
    if is_known(count, 1) and not lead:
        return body(0, carry)

    def step(state: tuple[Int32, Carry]) -> tuple[Int32, Carry]:
        index = Traced(state[0])
        return (index + 1).array, body(index, state[1])

    def unrolled(state: tuple[Int32, Carry], length: int) -> tuple[Int32, Carry]:
        return lax.scan(lambda state, _: (step(state), None), state, length=length, unroll=unroll)[0]

    def trip(number: Index, carry: Carry) -> Carry:
        return unrolled((int32(number * unroll), lead(number, carry) if lead else carry), unroll)[1]

    state = int32(0), carry
    if unroll > 1 and isinstance(count, int) and not lead:
        return unrolled(state, count)[1]
    if unroll > 1 or lead:
        trips = count // unroll
        state = int32(trips * unroll), loop(trips, trip, carry)
        if is_known(count % unroll, 0):
            return state[1]
    return lax.while_loop(lambda state: Traced(state[0]) < count, step, state)[1]


def strided(end: Index, step: Index, body: Callable[[Index, Carry], Carry], carry: Carry) -> Carry:
    """A loop over `range(0, end, step)`, which needs no division.

    It counts by ones. The interpreter's loops are XLA's, and jaxlib 0.10 drops one whose step passes its end.
    """
    if isinstance(end, int) and isinstance(step, int) and 0 < end <= step:
        return body(0, carry)

    def advance(state: tuple[Int32, Carry]) -> tuple[Int32, Carry]:
        return int32(Traced(state[0]) + 1), body(Traced(state[0]) * step, state[1])

    return lax.while_loop(lambda state: Traced(state[0]) * step < end, advance, (int32(0), carry))[1]


def each(count: Index, body: Callable[[Index], None]) -> None:
    loop(count, lambda index, _: body(index), None)


def when(condition: Condition | np.bool_, body: Callable[[], None]) -> None:
    if condition is True:
        body()
    elif condition is not False:
        lax.cond(condition, body, lambda: None)
