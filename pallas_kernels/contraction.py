"""Any `Product` as one sum over named axes, `out[...] = sum(lhs[...] * rhs[...])`.

Each dimension of an operand is an affine function of the axes. That is all that separates a convolution from
a matmul, or a gradient from the forward pass, so one main loop runs them all.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from pallas_kernels.geometry import MAX_AXIS, Window, cdiv
from pallas_kernels.problems import SLOTS, Array, Packed, Product
from pallas_kernels.quantization import Quantization

Terms = tuple[tuple[str, int], ...]


@dataclasses.dataclass(frozen=True)
class Dim:
    """A dimension of `size` elements, indexed by `offset + sum(axis * factor for axis, factor in terms)`.

    Under a stride phase it is also moved by the scalar named `shift`, which lies in `[0, slack]`. In the
    codes and scales of a quantized operand, each element serves `per` values of that index.
    """

    size: int
    terms: Terms
    offset: int = 0
    shift: str | None = None
    slack: int = 0
    per: int = 1

    def reach(self, extents: Mapping[str, int]) -> tuple[int, int]:
        """The first and last index, less the offset, while each axis runs from 0 through its extent."""
        ends = [factor * (extents[axis] - 1) for axis, factor in self.terms]
        return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + self.slack


Dims = tuple[Dim, ...]
_SCALAR = (Dim(1, ()),)


class Stored(NamedTuple):
    """The codes and scales of a quantized operand."""

    quantization: Quantization
    values: Dims
    scales: Dims


def axes_of(dims: Dims) -> list[str]:
    return [axis for dim in dims for axis, _ in dim.terms]


@dataclasses.dataclass(frozen=True, eq=False)
class Contraction:
    """The operands are free reshapes of the problem's, and `swapped` if its second factor is `lhs`.

    A strided adjoint is one dense sum for each phase, the input's position modulo the stride. `phases` maps
    each such axis of taps to its window. `stored` describes `lhs` and `rhs` where they are quantized.
    """

    sizes: Mapping[str, int]
    lhs: Dims
    rhs: Dims
    out: Dims
    bias: Dims
    phases: Mapping[str, Window]
    n: str
    swapped: bool
    stored: tuple[Stored | None, Stored | None]

    @functools.cached_property
    def k(self) -> tuple[str, ...]:
        return tuple(axis for axis in self.sizes if axis not in axes_of(self.out))

    @functools.cached_property
    def m(self) -> tuple[str, ...]:
        own = set(axes_of(self.lhs)) - set(axes_of(self.rhs))
        return tuple(axis for axis in axes_of(self.out) if axis in own)

    @functools.cached_property
    def batch(self) -> tuple[str, ...]:
        return tuple(axis for axis in axes_of(self.out) if axis not in (*self.m, self.n))

    def plain(self, axis: str) -> Dim:
        return _plain(self.sizes, axis)

    def pads(self, dim: Dim) -> bool:
        """Whether the sum reads `dim` outside its array."""
        first, last = dim.reach(self.sizes)
        return dim.offset + first < 0 or dim.offset + last >= dim.size


def is_tap(axis: str) -> bool:
    return axis.startswith("tap")


def shift_names(tap_axis: str) -> tuple[str, str, str]:
    """The shifts of x, w and y in one phase: the phase itself, its first tap, and that tap's output."""
    return f"{tap_axis}.x", f"{tap_axis}.w", f"{tap_axis}.y"


def first_outputs(window: Window) -> tuple[int, int]:
    """Bounds, over all phases, on the output whose first tap reads the phase's first input."""
    earliest = cdiv(window.low - (window.tap_period - 1) * window.dilation, window.stride)
    return earliest, max(earliest, (window.stride - 1 + window.low) // window.stride)


def _plain(sizes: Mapping[str, int], axis: str) -> Dim:
    return Dim(sizes[axis], ((axis, 1),))


@functools.lru_cache(maxsize=1024)
def contraction(problem: Product) -> Contraction:
    sizes, arrays, phases = _describe(problem)
    lhs, rhs = {"y": ("x", "w"), "w": ("x", "y"), "x": ("y", "w")}[problem.slot]
    operands = [arrays[lhs], arrays[rhs], arrays[problem.slot], arrays["bias"]]
    factors = [slot for slot in SLOTS if slot != problem.slot]
    for slot, packed in zip(factors, problem.packed, strict=True):
        operands += _stored(packed, arrays[slot]) if packed else [(), ()]
    sizes, operands = _merged(*_squeezed(sizes, operands, kept=set(phases)))
    left, right, out, bias, *others = operands
    first, second = (
        packed and Stored(packed.quantization, values or _SCALAR, scales or _SCALAR)
        for packed, values, scales in zip(problem.packed, others[::2], others[1::2], strict=True)
    )

    # Vectors run along the result's last axis, so the operand that has it goes on the right.
    # A matrix times a vector is not worth transposing for that, and is treated as having a single column.
    last = axes_of(out[-1:])
    n = last[0] if last and out[-1] == _plain(sizes, last[0]) else ""
    has_columns = bool(set(axes_of(right)) & set(axes_of(out)) - set(axes_of(left)))
    flip = n not in axes_of(right) and any(
        (n, 1) in dim.terms for dim in (left if has_columns else left[-1:])
    )
    if flip:
        left, right = right, left
    if n not in axes_of(right):
        n, sizes = "single", {"single": 1, **sizes}
        right, out = (_plain(sizes, n), *right), (_plain(sizes, n), *out)
    if set(sizes) <= set(axes_of(out)):
        sizes = {"sum": 1, **sizes}
        left, right = (_plain(sizes, "sum"), *left), (_plain(sizes, "sum"), *right)
    swapped = flip != (problem.slot == "x")
    stored = (second, first) if swapped else (first, second)
    return Contraction(sizes, left or _SCALAR, right, out, bias or _SCALAR, phases, n, swapped, stored)


def _stored(packed: Packed, dims: Dims) -> list[Dims]:
    """The dimensions of the codes and of the scales, from those of the matrices that they stand for."""
    q, rank = packed.quantization, len(packed.values.shape)
    axes = [f"instance{i}" for i in range(rank - 2)] + [
        axis for axis in axes_of(dims[-3:]) if axis != "group"
    ]
    scales = [
        Dim(size, ((axis, 1),), per=q.block_size if q.block_size and i - rank == q.axis else 1)
        for i, (axis, size) in enumerate(zip(axes, packed.scales.shape, strict=True))
        if size > 1
    ]
    return [(*dims[:-1], Dim(packed.values.shape[-1], dims[-1].terms, per=q.per_byte)), tuple(scales)]


def _describe(problem: Product) -> tuple[dict[str, int], dict[str, Dims], dict[str, Window]]:
    """The sizes of the axes, outermost first, the dimensions of every array, and the phases."""
    form = problem.form
    shapes = [array.shape[: -form.rank] for array in (problem.x, problem.w, problem.y)]
    sizes = {f"instance{i}": max(along) for i, along in enumerate(zip(*shapes, strict=True))}
    sizes["batch"] = problem.y.shape[-form.rank]
    sizes |= {f"{name}{i}": 0 for name in ("position", "tap") for i in range(len(form.windows))}
    sizes["group"] = form.groups
    sizes["in"] = problem.w.shape[-1 if form.transpose_w else -2]
    sizes["out"] = problem.y.shape[-1] // form.groups

    def plain(*axes: str) -> Dims:
        return tuple(_plain(sizes, axis) for axis in axes)

    def instances(array: Array) -> Dims:
        return plain(*(f"instance{i}" for i, size in enumerate(array.shape[: len(shapes[0])]) if size > 1))

    spatial: dict[str, Dims] = dict.fromkeys(SLOTS, ())
    phases = {}
    for i, window in enumerate(form.windows):
        position, tap = f"position{i}", f"tap{i}"
        sizes[position], sizes[tap] = window.outputs, window.taps
        w, y = plain(tap), plain(position)
        if window.is_tiling:
            x = plain(position, tap)
        elif problem.slot != "x":
            x = (Dim(window.size, ((position, window.stride), (tap, window.dilation)), -window.low),)
        elif window.stride == 1:
            sizes[position] = window.size
            x, y = (
                plain(position),
                (Dim(window.outputs, ((position, 1), (tap, -window.dilation)), window.low),),
            )
        else:
            phases[tap] = window
            sizes[position], sizes[tap] = (
                cdiv(window.size, window.stride),
                cdiv(window.taps, window.tap_period),
            )
            x, w, y = ((dim,) for dim in _phased(window, position, tap))
        spatial = {slot: spatial[slot] + dims for slot, dims in zip(SLOTS, (x, w, y), strict=True)}

    x = plain("batch") + spatial["x"] + plain("group", "in")
    w = spatial["w"] + plain("in", "group", "out")
    arrays = {
        "x": instances(problem.x) + x[:: -1 if form.transpose_x else 1],
        "w": instances(problem.w) + w[:: -1 if form.transpose_w else 1],
        "y": instances(problem.y) + plain("batch") + spatial["y"] + plain("group", "out"),
    }
    channels = plain("group", "in" if problem.slot == "x" else "out")
    arrays["bias"] = instances(problem.bias) + channels if problem.bias else ()
    return sizes, arrays, phases


def _phased(window: Window, position: str, tap: str) -> Dims:
    phase, first_tap, first_output = shift_names(tap)
    earliest, latest = first_outputs(window)
    readers = ((position, 1), (tap, -window.output_period))
    return (
        Dim(window.size, ((position, window.stride),), 0, phase, window.stride - 1),
        Dim(window.taps, ((tap, window.tap_period),), 0, first_tap, window.tap_period - 1),
        Dim(window.outputs, readers, earliest, first_output, latest - earliest),
    )


def _squeezed(
    sizes: dict[str, int], operands: list[Dims], kept: set[str]
) -> tuple[dict[str, int], list[Dims]]:
    """Without the axes and dimensions of size 1."""
    sizes = {axis: size for axis, size in sizes.items() if size > 1 or axis in kept}

    def squeeze(dim: Dim) -> Dim:
        return dataclasses.replace(dim, terms=tuple(term for term in dim.terms if term[0] in sizes))

    return sizes, [tuple(dim for dim in map(squeeze, dims) if dim != Dim(1, ())) for dims in operands]


def _merged(sizes: dict[str, int], operands: list[Dims]) -> tuple[dict[str, int], list[Dims]]:
    """With two axes made one wherever every operand that has either has both, side by side."""
    for outer, inner in itertools.permutations(sizes, 2):
        pair = _plain(sizes, outer), _plain(sizes, inner)
        users = [dims for dims in operands if {outer, inner} & set(axes_of(dims))]
        if sizes[outer] * sizes[inner] <= MAX_AXIS and all(
            pair in itertools.pairwise(dims) for dims in users
        ):
            sizes = {**sizes, inner: sizes[outer] * sizes[inner]}
            del sizes[outer]
            both = _plain(sizes, inner)
            joined = [tuple(both if d == pair[1] else d for d in dims if d != pair[0]) for dims in operands]
            return _merged(sizes, joined)
    return sizes, operands
