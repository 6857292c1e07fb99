"""Index arithmetic for kernels, with Python's operators.

An `Index` is a Python int where it is known while tracing, and otherwise a `Traced` int32, with x64 on or
off. Known parts fold away, which keeps loops static and kernels quick to trace.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_kernels.support.compat.private import Slice

Int32 = np.int32 | jax.Array


class Traced:
    """An int32 that is known only at run time: a scalar, or on a GPU one for each lane.

    `//` and `%` round towards zero, so they are for indices that are not negative, or that divide exactly.
    """

    def __init__(self, array: Int32) -> None:
        self.array = array

    @property
    def zero(self) -> "Traced":
        """A traced 0 that depends on this index, whereas `0 * index` folds to a Python int."""
        return Traced(lax.mul(self.array, int32(0)))

    def __add__(self, other: "Index") -> "Traced":
        return self if is_known(other, 0) else Traced(lax.add(self.array, int32(other)))

    def __mul__(self, other: "Index") -> "Index":
        if is_known(other, 0):
            return 0
        return self if is_known(other, 1) else Traced(lax.mul(self.array, int32(other)))

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: "Index") -> "Traced":
        return self + -other if isinstance(other, int) else Traced(lax.sub(self.array, other.array))

    def __rsub__(self, other: int) -> "Traced":
        return Traced(lax.sub(int32(other), self.array))

    def __neg__(self) -> "Traced":
        return 0 - self

    def __floordiv__(self, other: "Index") -> "Traced":
        return self if is_known(other, 1) else Traced(lax.div(self.array, int32(other)))

    def __rfloordiv__(self, other: int) -> "Traced":
        return Traced(lax.div(int32(other), self.array))

    def __mod__(self, other: "Index") -> "Index":
        return 0 if is_known(other, 1) else Traced(lax.rem(self.array, int32(other)))

    def __rmod__(self, other: int) -> "Traced":
        return Traced(lax.rem(int32(other), self.array))

    def __eq__(self, other: "Index") -> jax.Array:  # type: ignore[override]
        return lax.eq(self.array, int32(other))

    def __lt__(self, other: "Index") -> jax.Array:
        return lax.lt(self.array, int32(other))

    def __gt__(self, other: "Index") -> jax.Array:
        return lax.gt(self.array, int32(other))

    def __ge__(self, other: "Index") -> jax.Array:
        return lax.ge(self.array, int32(other))

    def __bool__(self) -> bool:
        raise TypeError("a traced index has no truth value; use loops.when")


Index = int | Traced
Condition = bool | jax.Array
Ref = Any  # What a kernel is given for an array. Pallas has no public type that covers its kinds.
Refs = Mapping[str, Ref]


def is_known(index: Index, value: int) -> bool:
    return isinstance(index, int) and index == value


def int32(index: Index) -> Int32:
    return np.int32(index) if isinstance(index, int) else index.array


def minimum(first: Index, second: Index) -> Index:
    if isinstance(first, int) and isinstance(second, int):
        return min(first, second)
    return Traced(lax.min(int32(first), int32(second)))


def maximum(first: Index, second: Index) -> Index:
    if isinstance(first, int) and isinstance(second, int):
        return max(first, second)
    return Traced(lax.max(int32(first), int32(second)))


def clamp(index: Index, low: Index, high: Index) -> Index:
    return minimum(maximum(index, low), high)


def steps(distance: Index, step: Index) -> Index:
    """How many multiples of `step` lie in `[0, distance)`."""
    return (maximum(distance, 0) + (step - 1)) // step


def extent(size: Index, start: Index, block: Index) -> Index:
    """How much of the block from `start`, a multiple of `block`, lies inside an axis."""
    divides = isinstance(size, int) and isinstance(block, int) and size % block == 0
    return block if divides or is_known(block, 1) else minimum(size - start, block)


def ravel(coordinates: Sequence[Index], shape: Sequence[Index]) -> Index:
    """The row-major position of `coordinates` in `shape`."""
    return sum(coordinate * _product(shape[axis + 1 :]) for axis, coordinate in enumerate(coordinates))


def unravel(index: Index, shape: Sequence[Index]) -> list[Index]:
    """The coordinates of a row-major position. The outermost that varies does not wrap round."""
    coordinates: list[Index] = []
    for axis, size in enumerate(shape):
        quotient = 0 if is_known(size, 1) else index // _product(shape[axis + 1 :])
        coordinates.append(quotient if all(is_known(outer, 1) for outer in shape[:axis]) else quotient % size)
    return coordinates


def _product(factors: Sequence[Index]) -> Index:
    return functools.reduce(operator.mul, factors, 1)


def span(start: Index, length: int | None) -> Index | Slice:
    """`length` elements from `start`, or with None that one element."""
    return start if length is None else Slice(int32(start), length)  # type: ignore[arg-type]


Indexer = tuple[Int32 | Slice | slice, ...]


def indexer(*entries: Index | Slice | slice) -> Indexer:
    """The entries, with each index as an int32, as a ref or an index map takes them."""
    return tuple(int32(entry) if isinstance(entry, int | Traced) else entry for entry in entries)
