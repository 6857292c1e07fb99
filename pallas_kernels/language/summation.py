"""Long sums of floats, within 1e-5 of their terms' magnitude in f32 however many terms there are.

Adding n equal terms one by one errs by up to 1.5e-8 * n, so a long sum is cut into runs. Where the runs are
many, their total also keeps what each addition rounds away.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax

from pallas_kernels.language import loops
from pallas_kernels.language.indices import Index, extent, steps
from pallas_kernels.problems import dtypes
from pallas_kernels.problems.geometry import cdiv, round_up

Sums = TypeVar("Sums")  # Any pytree of arrays.

LONG_RUN = 512  # For the innermost level of a sum, which may take most of the error.
SHORT_RUN = 64  # For the levels round it.


def two_sum(high: jax.Array, low: jax.Array, zero: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`high + low`, and exactly what its rounding lost (Knuth), or `zero` where it is not finite."""
    total = high + low
    from_low = total - high
    lost = (high - (total - from_low)) + (low - from_low)
    return total, lax.select(lost == lost, lost, zero)


def loop(
    count: Index,
    add_term: Callable[[Index, Sums], Sums],
    zeros: Sums,
    *,
    most: int,
    run: int,
    first: Sums | None = None,
    unroll: int = 1,
) -> Sums:
    """`loops.loop` for a body that adds to its sums, which start from `first` or else from `zeros`.

    `count`, at `most`, goes in runs of up to `run`. Only the caller can lay the zeros out as its sums are.
    """
    first = zeros if first is None else first
    if most <= run or not dtypes.is_float(jax.tree.leaves(first)[0].dtype):
        return loops.loop(count, add_term, first, unroll)
    run = round_up(cdiv(most, cdiv(most, run)), unroll)

    def add_run(number: Index, sums: Sums) -> Sums:
        start = number * run
        return loops.loop(
            extent(count, start, run),
            lambda i, sums: add_term(start + i, sums),
            sums,
            unroll,
        )

    def add_plainly(number: Index, total: Sums) -> Sums:
        return jax.tree.map(lax.add, total, add_run(number, zeros))

    def add_compensated(number: Index, state: tuple[Sums, Sums]) -> tuple[Sums, Sums]:
        total, lost = state
        pairs = jax.tree.map(two_sum, total, add_run(number, lost), zeros)
        return jax.tree.transpose(jax.tree.structure(first), None, pairs)

    if cdiv(most, run) <= SHORT_RUN:
        return loops.loop(steps(count, run), add_plainly, first)
    return loops.loop(steps(count, run), add_compensated, (first, zeros))[0]
