"""One pass over arrays that evaluates a formula, and stores or reduces each of its results."""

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
from pallas_kernels.problems.strided import Cuts, Shape, Strided, cuts_in, shape_with

# "moments" is a two-pass variance that needs no second pass over memory. It gives a pivot near the mean, and
# the sums of the deviations from that and of their squares.
Kind = Literal["store", "sum", "max", "min", "moments"]
MOMENTS = ("pivot", "first", "second")
COMBINE = {"sum": lax.add, "max": lax.max, "min": lax.min}
NEUTRAL = {"sum": 0, "max": -np.inf, "min": np.inf}


class Term(NamedTuple):
    """An argument of the formula: a merged view of a flat array.

    If it `has_offset`, an int32 operand moves the view further into the array when the kernel runs.
    """

    array: Array
    view: Strided
    has_offset: bool = False

    @staticmethod
    def of(dtype: np.dtype, broadcast: Strided) -> "Term":
        """The term for a dense array that is broadcast, if at all, but not transposed or sliced."""
        return Term(Array((broadcast.count,), dtype), broadcast)

    @property
    def is_strided(self) -> bool:
        """Whether it is transposed or sliced."""
        return self.view.count < self.array.size or self.view.order != sorted(self.view.order)


class Target(NamedTuple):
    """A view of a larger array, which a store writes to.

    Attributes:
      home: the number of the first output that writes to this array, whose result it is.
      has_base: whether the array is an operand too, and keeps the rest of its values.
    """

    term: Term
    home: int
    has_base: bool


class Output(NamedTuple):
    """What becomes of a result of the formula. A reduction runs along the axes that `broadcast` lacks."""

    kind: Kind
    dtype: np.dtype
    broadcast: Strided
    target: Target | None = None

    @property
    def accumulator(self) -> np.dtype:
        return self.dtype if self.kind == "store" else dtypes.accumulator(self.dtype)

    def names(self, number: int) -> list[str]:
        """The names of this output's arrays among the sweep's results, if it is output `number`."""
        return [f"{part}{number}" for part in (MOMENTS if self.kind == "moments" else [self.kind])]


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A formula from inputs (`terms`) to outputs (`sinks`). All are flat; one shape has all their cuts."""

    formula: Formula
    terms: tuple[Term, ...]
    sinks: tuple[Output, ...]

    @property
    def size(self) -> int:
        return self.sinks[0].broadcast.size

    @functools.cached_property
    def cuts(self) -> Cuts:
        terms = [*self.terms, *(target.term for target in self.targets.values())]
        return cuts_in([term.view for term in terms] + [output.broadcast for output in self.sinks])

    @property
    def targets(self) -> dict[str, Target]:
        """The targets, by the names of their outputs."""
        return {output.names(i)[0]: output.target for i, output in enumerate(self.sinks) if output.target}

    @property
    def shape(self) -> Shape:
        shape = shape_with(self.size, self.cuts)
        assert shape
        return shape

    @property
    def names(self) -> list[str]:
        """The name of each term's array among the operands."""
        return list(map(term_name, range(len(self.terms))))

    @property
    def operands(self) -> dict[str, Array]:
        operands = operands_of(self.terms)
        for name, (term, _, has_base) in self.targets.items():
            if name in self.results:
                operands |= {base_of(name): term.array} if has_base else {}
                operands |= {offset_of(name): Array((), dtypes.INT32)} if term.has_offset else {}
        return operands

    @property
    def results(self) -> dict[str, Array]:
        return {
            name: output.target.term.array
            if output.target
            else Array((output.broadcast.count,), output.dtype)
            for i, output in enumerate(self.sinks)
            for name in output.names(i)
            if not output.target or output.target.home == i
        }

    @property
    def work(self) -> int:
        """The vector instructions for each element, as `Operation.work` counts them, and one per result."""
        return self.formula.work + len(self.results)


def term_name(number: int) -> str:
    return f"term{number}"


def operands_of(terms: Sequence[Term]) -> dict[str, Array]:
    """The terms' arrays by name, and then their offsets."""
    named = {term_name(number): term for number, term in enumerate(terms)}
    offsets = {offset_of(name): Array((), dtypes.INT32) for name, term in named.items() if term.has_offset}
    return {name: term.array for name, term in named.items()} | offsets


def offset_of(operand: str) -> str:
    """The name of the operand that has another's offset."""
    return f"{operand}.offset"


def base_of(result: str) -> str:
    """The name of the operand that a result takes the place of."""
    return f"{result}.base"


def reduction(kind: Kind, array: jax.Array, axes: Sequence[int]) -> list[jax.Array]:
    """Reduces a whole array in lax. Moments give three results, and the other kinds one."""
    if kind != "moments":
        return [getattr(lax, f"reduce_{kind}")(array, axes)]
    population = math.prod(array.shape[axis] for axis in axes)
    share = 0.5 ** population.bit_length()  # So that the sum cannot overflow.
    pivot = rounded_in_xla((array * share).sum(axes, keepdims=True) / (population * share))
    deviations = array - pivot
    return [pivot.squeeze(axes), deviations.sum(axes), jnp.square(deviations).sum(axes)]
