"""Scalar indices as sums of multiples of unknowns.

A kernel computes its indices in int32. Keeping them as sums lets the compiler form each address in 64 bits,
with the constant part in the instruction's displacement, and prove which blocks stay inside their array.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

from pallas_kernels.native.ir import Builder, Vec

INT32_RANGE = (-(2**31), 2**31 - 1)


class Unknown(NamedTuple):
    """An int32 known at run time to lie in `[low, high]`. `age` orders outer loops before inner ones."""

    age: int
    vec: Vec
    low: int
    high: int


@dataclasses.dataclass(frozen=True)
class Affine:
    constant: int = 0
    terms: tuple[tuple[Unknown, int], ...] = ()

    @staticmethod
    def unknown(builder: Builder, vec: Vec, bounds: tuple[int, int] = INT32_RANGE) -> Affine:
        if bounds[0] == bounds[1]:
            return Affine(bounds[0])
        return Affine(0, ((Unknown(builder.fresh(), vec, *bounds), 1),))

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.constant + other, self.terms)
        if not (self.terms and other.terms):
            return Affine(self.constant + other.constant, self.terms or other.terms)
        factors = dict(self.terms)
        for unknown, factor in other.terms:
            factors[unknown] = factors.get(unknown, 0) + factor
        return Affine(
            self.constant + other.constant, tuple(sorted(term for term in factors.items() if term[1]))
        )

    def __mul__(self, scale: int) -> Affine:
        return Affine(
            self.constant * scale, tuple((unknown, factor * scale) for unknown, factor in self.terms if scale)
        )

    @property
    def bounds(self) -> tuple[int, int]:
        ends = [(unknown.low * factor, unknown.high * factor) for unknown, factor in self.terms]
        return self.constant + sum(map(min, ends)), self.constant + sum(map(max, ends))

    def emit(self, builder: Builder) -> Vec:
        """The value as an i64."""
        total = Vec("0", "i64")
        for unknown, factor in self.terms:
            total = builder.binary("add", total, _scaled(builder, unknown, factor))
        return builder.binary("add", total, self.constant) if self.constant else total

    def offset(self, builder: Builder, pointer: Vec, element: str) -> Vec:
        """`pointer` moved by this many elements, a term at a time so that outer loops' terms are hoisted."""

        def moved(pointer: Vec, step: Vec) -> Vec:
            return builder.pure(f"getelementptr {element}, {pointer}, {step}", "ptr")

        def by_terms() -> Vec:
            return functools.reduce(moved, (_scaled(builder, *term) for term in self.terms), pointer)

        base = builder.once((pointer, element, self.terms), by_terms)
        return moved(base, Vec(str(self.constant), "i64")) if self.constant else base


def _scaled(builder: Builder, unknown: Unknown, factor: int) -> Vec:
    return builder.binary("mul", builder.cast("sext", unknown.vec, "i64"), factor)


def combine(builder: Builder, primitive: str, operands: list[Affine], result: Vec) -> Affine:
    """What is known of `result`, which `primitive` computed from `operands`."""
    x, y = operands[0], operands[-1]
    (x_low, x_high), (y_low, y_high) = x.bounds, y.bounds
    # Bounds past int32 say only that the sum may wrap, and then nothing is known of what follows from it.
    bounded = INT32_RANGE[0] <= min(x_low, y_low) and max(x_high, y_high) <= INT32_RANGE[1]
    divides = bounded and x_low >= 0 and y_low == y_high > 0
    match primitive:
        case "add":
            return x + y
        case "sub":
            return x + y * -1
        case "neg":
            return x * -1
        case "mul" if not (x.terms and y.terms):
            return x * y.constant if x.terms else y * x.constant
        case "div" if divides:
            return Affine.unknown(builder, result, (x_low // y_low, x_high // y_low))
        case "rem" if divides:
            return x if x_high < y_low else Affine.unknown(builder, result, (0, y_low - 1))
        case "min" if bounded:
            return Affine.unknown(builder, result, (min(x_low, y_low), min(x_high, y_high)))
        case "max" if bounded:
            return Affine.unknown(builder, result, (max(x_low, y_low), max(x_high, y_high)))
    return Affine.unknown(builder, result)
