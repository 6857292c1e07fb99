"""Scalar indices as sums of multiples of unknowns, or of their products where a stride is unknown too.

A kernel computes its indices in int32. Keeping them as sums lets the compiler form each address in 64 bits,
with the constant part in the instruction's displacement, and prove which blocks stay inside their array.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from pallas_kernels.native.ir import Builder, Vec

INT32_RANGE = (-(2**31), 2**31 - 1)
# A product of sums is multiplied out up to so many terms. A longer one would only take more instructions.
_MOST_TERMS = 16


class Unknown(NamedTuple):
    """An integer known at run time to lie in `[low, high]`."""

    vec: Vec
    low: int
    high: int


Product = tuple[Unknown, ...]
Term = tuple[Product, int]


@dataclasses.dataclass(frozen=True)
class Affine:
    constant: int = 0
    terms: tuple[Term, ...] = ()

    @staticmethod
    def unknown(vec: Vec, bounds: tuple[int, int] = INT32_RANGE) -> Affine:
        if bounds[0] == bounds[1]:
            return Affine(bounds[0])
        return Affine(0, (((Unknown(vec, *bounds),), 1),))

    @staticmethod
    def _of(constant: int, terms: Iterable[Term]) -> Affine:
        factors: dict[Product, int] = {}
        for product, factor in terms:
            factors[product] = factors.get(product, 0) + factor
        return Affine(constant, tuple(sorted(term for term in factors.items() if term[1])))

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.constant + other, self.terms)
        if not (self.terms and other.terms):
            return Affine(self.constant + other.constant, self.terms or other.terms)
        return Affine._of(self.constant + other.constant, self.terms + other.terms)

    def __mul__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            scaled = tuple((product, factor * other) for product, factor in self.terms if other)
            return Affine(self.constant * other, scaled)
        if not (self.terms and other.terms):
            return self * other.constant if self.terms else other * self.constant
        crossed = [
            (tuple(sorted(first + second)), x * y)
            for (first, x), (second, y) in itertools.product(self.terms, other.terms)
        ]
        straight = (self * other.constant).terms + (other * self.constant).terms
        return Affine._of(self.constant * other.constant, [*crossed, *straight])

    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        low = high = self.constant
        for product, factor in self.terms:
            ends = [factor]
            for unknown in product:
                ends = [end * limit for end in ends for limit in (unknown.low, unknown.high)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def emit(self, builder: Builder) -> Vec:
        """The value as an i64."""
        parts = sorted((_emitted(builder, term) for term in self.terms), key=builder.depth)
        parts += [Vec(str(self.constant), "i64")] if self.constant or not parts else []
        return functools.reduce(functools.partial(builder.binary, "add"), parts)

    def offset(self, builder: Builder, pointer: Vec, element: str) -> Vec:
        """`pointer` moved by this many elements, a term at a time so that outer loops' terms are hoisted."""
        steps = sorted((_emitted(builder, term) for term in self.terms), key=builder.depth)
        for step in steps + [Vec(str(self.constant), "i64")] * bool(self.constant):
            pointer = builder.pure(f"getelementptr {element}, {pointer}, {step}", "ptr")
        return pointer


def _emitted(builder: Builder, term: Term) -> Vec:
    def emit() -> Vec:
        vecs = sorted((unknown.vec for unknown in term[0]), key=builder.depth)
        wide = [vec if vec.element == "i64" else builder.cast("sext", vec, "i64") for vec in vecs]
        product = functools.reduce(functools.partial(builder.binary, "mul"), wide)
        return product if term[1] == 1 else builder.binary("mul", product, term[1])

    return builder.once(term, emit)


def combine(primitive: str, operands: list[Affine], result: Vec) -> Affine:
    """What is known of `result`, which `primitive` computed from `operands`."""
    x, y = operands[0], operands[-1]
    match primitive:
        case "add":
            return x + y
        case "sub":
            return x + y * -1
        case "neg":
            return x * -1
        case "mul" if len(x.terms) * len(y.terms) <= _MOST_TERMS:
            return x * y
    (x_low, x_high), (y_low, y_high) = x.bounds, y.bounds
    # Bounds past int32 say only that the sum may wrap, and then nothing is known of what follows from it.
    bounded = INT32_RANGE[0] <= min(x_low, y_low) and max(x_high, y_high) <= INT32_RANGE[1]
    divides = bounded and x_low >= 0 and y_low == y_high > 0
    match primitive:
        case "div" if divides:
            return Affine.unknown(result, (x_low // y_low, x_high // y_low))
        case "rem" if divides:
            return x if x_high < y_low else Affine.unknown(result, (0, y_low - 1))
        case "min" if bounded:
            return Affine.unknown(result, (min(x_low, y_low), min(x_high, y_high)))
        case "max" if bounded:
            return Affine.unknown(result, (max(x_low, y_low), max(x_high, y_high)))
    return Affine.unknown(result)
