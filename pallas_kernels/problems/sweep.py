"""One pass over arrays that evaluates a formula, and stores or folds each of its results."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.problems import dtypes
from pallas_kernels.problems.arrays import Array
from pallas_kernels.problems.formula import Formula, rounded_in_xla
from pallas_kernels.problems.spread import Cuts, Shape, Spread, cuts_in, shape_with

# "moments" is a two-pass variance that needs no second pass over memory. It gives a pivot near the mean, and
# the sums of the deviations from that and of their squares.
Kind = Literal["store", "sum", "max", "min", "moments"]
MOMENTS = ("pivot", "first", "second")


class Term(NamedTuple):
    """An argument of the formula."""

    dtype: np.dtype
    spread: Spread


class Sink(NamedTuple):
    """What becomes of a result of the formula. A fold runs along the axes that `spread` lacks."""

    kind: Kind
    dtype: np.dtype
    spread: Spread

    @property
    def accumulator(self) -> np.dtype:
        return self.dtype if self.kind == "store" else dtypes.accumulator(self.dtype)

    def names(self, number: int) -> list[str]:
        """Those of its arrays among the results."""
        return [f"{part}{number}" for part in (MOMENTS if self.kind == "moments" else [self.kind])]


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Its operands and results are flat. Some shape has the cuts of all their spreads."""

    formula: Formula
    terms: tuple[Term, ...]
    sinks: tuple[Sink, ...]

    @property
    def size(self) -> int:
        return self.sinks[0].spread.size

    @functools.cached_property
    def cuts(self) -> Cuts:
        return cuts_in([term.spread for term in self.terms] + [sink.spread for sink in self.sinks])

    @property
    def shape(self) -> Shape:
        shape = shape_with(self.size, self.cuts)
        assert shape
        return shape

    @property
    def operands(self) -> dict[str, Array]:
        return {f"term{i}": Array((term.spread.count,), term.dtype) for i, term in enumerate(self.terms)}

    @property
    def results(self) -> dict[str, Array]:
        return {
            name: Array((sink.spread.count,), sink.dtype)
            for i, sink in enumerate(self.sinks)
            for name in sink.names(i)
        }

    @property
    def work(self) -> int:
        """For each element, as `Operation.work` counts it."""
        return self.formula.work + len(self.results)


def fold(kind: Kind, array: jax.Array, axes: Sequence[int]) -> list[jax.Array]:
    """A whole array's fold, in lax."""
    if kind != "moments":
        return [getattr(lax, f"reduce_{kind}")(array, axes)]
    population = math.prod(array.shape[axis] for axis in axes)
    share = 0.5 ** population.bit_length()  # So that the sum cannot overflow.
    pivot = rounded_in_xla((array * share).sum(axes, keepdims=True) / (population * share))
    deviations = array - pivot
    return [pivot.squeeze(axes), deviations.sum(axes), jnp.square(deviations).sum(axes)]
