"""The arrays of a contraction, read and written by threads at any point of its axes."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels import scalars as s
from pallas_kernels.contraction import Contraction, Dim, Dims, Stored, axes_of, first_outputs, shift_names
from pallas_kernels.hopper.lanes import Lanes
from pallas_kernels.problems import Product

# The value of each axis and of each phase's shifts: a Python int, a scalar, or one for each lane.
Point = Mapping[str, Any]


def index(dim: Dim, point: Point) -> Any:
    shift = point[dim.shift] if dim.shift else 0
    return s.add(dim.offset, shift, *(s.mul(point[axis], factor) for axis, factor in dim.terms))


def leaves(dim: Dim, extents: Mapping[str, int]) -> tuple[bool, bool]:
    """Whether the index falls below the array, and above it, while each axis runs through its extent."""
    first, last = dim.reach(extents)
    return dim.offset + first < 0, dim.offset + last >= dim.size


def phased(c: Contraction, phases: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The shifts in one phase of each strided window, and its number of taps."""
    shifts: dict[str, Any] = {}
    taps = {}
    for (axis, window), phase in zip(c.phases.items(), phases, strict=True):
        tap, output, taps[axis] = s.readers(window, phase)
        shifts |= zip(shift_names(axis), (phase, tap, s.sub(output, first_outputs(window)[0])), strict=True)
    return shifts, taps


class Refs(NamedTuple):
    """An array, or a ref to it, with its scales if it is quantized."""

    values: Any
    scales: Any = None


@dataclasses.dataclass(frozen=True)
class Operand:
    """An array of `dims`. If it is quantized, they index the array that its `stored` codes stand for."""

    dims: Dims
    dtype: np.dtype
    stored: Stored | None = None

    def ends_with(self, axis: str) -> bool:
        """Whether `axis` alone indexes the last dimension."""
        return self.dims[-1] == Dim(self.dims[-1].size, ((axis, 1),))

    def run(self, along: str, width: int) -> int:
        """How many steps of an aligned vector `along` an axis make one access."""
        return _run(self.dims, along, width)[0]

    def locate(self, point: Point, extents: Mapping[str, int]) -> tuple[Any, list[Any]]:
        """The row-major offset of `point`, and those of its bounds checks that can fail within `extents`."""
        checks = []
        for dim in self.dims:
            below, above = leaves(dim, extents)
            checks += [s.less(-1, index(dim, point))] if below else []
            checks += [s.less(index(dim, point), dim.size)] if above else []
        return _offset(self.dims, point), checks

    def load(
        self,
        lanes: Lanes,
        refs: Refs,
        point: Point,
        extents: Mapping[str, int],
        along: tuple[str, int],
        wanted: Sequence[Any] = (),
    ) -> jax.Array:
        """The elements at `point`; zero outside the array, and unless all of `wanted` hold.

        `along` is the axis that the vectors of `point` step through, and the length of their aligned runs.
        """
        offset, checks = self.locate(point, extents)
        mask, (run, repeat) = lanes.all([*checks, *wanted]), _run(self.dims, *along)
        if not self.stored:
            return lanes.gather(refs.values, offset, mask, run, repeat)
        q = self.stored.quantization
        codes, scales = (
            lanes.gather(ref, _offset(each, point), mask, *_run(each, along[0], run))
            for ref, each in zip(refs, (self.stored.values, self.stored.scales), strict=True)
        )
        field = s.rem(index(self.stored.values[-1], point), q.per_byte)
        return q.scaled(q.decode(codes << s.int32(s.sub(32 - q.bits, s.mul(field, q.bits)))), scales)


def _offset(dims: Dims, point: Point) -> Any:
    offset: Any = 0
    for dim in dims:
        offset = s.add(s.mul(offset, dim.size), s.div(index(dim, point), dim.per))
    return offset


def _run(dims: Dims, along: str, width: int) -> tuple[int, int]:
    """The `run` and the `repeat` with which to gather `width` aligned steps along an axis."""
    last = dims[-1]
    if along not in axes_of(dims):
        return width, width
    if last.terms != ((along, 1),) or last.offset or last.shift:
        return 1, 1
    repeat = math.gcd(width, last.per)
    return repeat * (math.gcd(width // repeat, last.size) if repeat == last.per else 1), repeat


def factors(problem: Product, c: Contraction) -> tuple[Operand, Operand]:
    """The left and the right operand."""
    first, second = problem.factors[:: -1 if c.swapped else 1]
    return Operand(c.lhs, first.dtype, c.stored[0]), Operand(c.rhs, second.dtype, c.stored[1])


def arguments(problem: Product, c: Contraction, operands: Sequence[Any]) -> tuple[Refs, Refs, Any]:
    """The problem's operands as the left factor, the right factor and the bias, or None."""
    others = iter(operands[2:])
    pairs = zip(operands[:2], problem.packed, strict=True)
    lhs, rhs = [Refs(x, next(others) if packed else None) for x, packed in pairs][:: -1 if c.swapped else 1]
    return lhs, rhs, next(others, None)
