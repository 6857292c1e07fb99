"""The arrays of a contraction, read by threads at any point of its axes."""

import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from pallas_kernels.hopper.lanes import Lanes
from pallas_kernels.language.indices import Condition, Index, Ref, int32
from pallas_kernels.problems import Quantized
from pallas_kernels.problems.contraction import Access, Contraction, Dim, Dims, axes_of
from pallas_kernels.problems.quantization import Quantization

# The value of each axis and of each phase's shifts: a Python int, a scalar, or one for each lane.
Point = Mapping[str, Index]


def index(dim: Dim, point: Point) -> Index:
    shift = point[dim.shift] if dim.shift else 0
    return sum((point[axis] * factor for axis, factor in dim.terms), shift) + dim.offset


def bounds_checks(axes: Contraction, extents: Mapping[str, int]) -> tuple[str, ...]:
    """The axes that the blocks overhang, or on which a window reaches into padding."""
    padded = {dim.axis for dim in (*axes.lhs.dims, *axes.rhs.dims) if axes.pads(dim)}
    return tuple(axis for axis, size in axes.sizes.items() if axis in padded or extents[axis] > size)


def is_plain(dim: Dim, axis: str) -> bool:
    """Whether `axis` alone indexes it."""
    return dim == Dim(dim.size, ((axis, 1),))


def locate(view: Access, point: Point, extents: Mapping[str, int]) -> tuple[Index, list[Condition]]:
    """The row-major offset of `point`, and those of its bounds checks that can fail within `extents`."""
    checks = []
    for dim in view.dims:
        below, above = dim.leaves(extents)
        checks += [index(dim, point) >= 0] if below else []
        checks += [index(dim, point) < dim.size] if above else []
    return _offset(view.dims, point), checks


def load(
    view: Access,
    lanes: Lanes,
    ref: Ref | Quantized[Ref],
    point: Point,
    extents: Mapping[str, int],
    along: tuple[str, int],
    wanted: Sequence[Condition] = (),
) -> jax.Array:
    """The elements at `point`; zero outside the array, and unless all of `wanted` hold.

    `along` is the axis that the vectors of `point` step through, and the length of their aligned runs.
    """
    offset, checks = locate(view, point, extents)
    mask, (run, repeat) = lanes.all([*checks, *wanted]), access(view.dims, *along)
    if not view.stored:
        return lanes.gather(ref, offset, mask, run, repeat)

    def gather(part: Ref, dims: Dims) -> jax.Array:
        return lanes.gather(part, _offset(dims, point), mask, *access(dims, along[0], run))

    parts = map(gather, (ref.codes, ref.scales), view.stored[1:])
    return dequantized(view.stored.quantization, index(view.stored.codes[-1], point), *parts)


def dequantized(quantization: Quantization, column: Index, codes: jax.Array, scales: jax.Array) -> jax.Array:
    """Dequantizes elements, given their columns, the bytes that hold their codes, and their scales."""
    field = int32(column) & np.int32(quantization.per_byte - 1) if quantization.per_byte > 1 else np.int32(0)
    top = codes << np.int32(32 - quantization.bits) - field * np.int32(quantization.bits)
    return quantization.scaled(quantization.decode(top), scales)


def access(dims: Dims, along: str, width: int) -> tuple[int, int]:
    """The `run` and the `repeat` with which to gather `width` aligned steps along an axis."""
    last = dims[-1]
    if along not in axes_of(dims):
        return width, width
    if last.terms != ((along, 1),) or last.offset or last.shift:
        return 1, 1
    repeat = math.gcd(width, last.per)
    return repeat * (math.gcd(width // repeat, last.size) if repeat == last.per else 1), repeat


def _offset(dims: Dims, point: Point) -> Index:
    offset: Index = 0
    for dim in dims:
        offset = offset * dim.size + index(dim, point) // dim.per
    return offset
