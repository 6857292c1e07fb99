"""Any `Product` as one sum over named axes, `out[...] = sum(lhs[...] * rhs[...])`.

Each dimension of an operand is an affine function of the axes. That is all that separates a convolution from
a matmul, or a gradient from the forward pass, so one main loop runs them all.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pallas_kernels.problems.arrays import Array, Quantized
from pallas_kernels.problems.geometry import MAX_AXIS, Window, cdiv
from pallas_kernels.problems.product import SLOTS, Form, Product, Slot
from pallas_kernels.problems.quantization import Quantization
from pallas_kernels.problems.strided import strides_of

Terms = tuple[tuple[str, int], ...]


class Dim(NamedTuple):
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

    @property
    def axis(self) -> str:
        """The first axis that moves along it, or "" if none does."""
        return self.terms[0][0] if self.terms else ""

    def reach(self, extents: Mapping[str, int]) -> tuple[int, int]:
        """The first and last index, less the offset, while each axis runs from 0 through its extent."""
        ends = [factor * (extents[axis] - 1) for axis, factor in self.terms]
        return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + self.slack

    def leaves(self, extents: Mapping[str, int]) -> tuple[bool, bool]:
        """Whether the index falls below the array, and above it, while each axis runs through its extent."""
        first, last = self.reach(extents)
        return self.offset + first < 0, self.offset + last >= self.size


Dims = tuple[Dim, ...]
_SCALAR = (Dim(1, ()),)


def axes_of(dims: Dims) -> list[str]:
    return [axis for dim in dims for axis, _ in dim.terms]


class Stored(NamedTuple):
    """The codes and scales of a quantized operand."""

    quantization: Quantization
    codes: Dims
    scales: Dims


@dataclasses.dataclass(frozen=True)
class Access:
    """A free reshape of the operand or result called `name`, or of the array that its codes stand for."""

    name: str
    dims: Dims
    dtype: np.dtype
    stored: Stored | None = None

    @property
    def axes(self) -> list[str]:
        return axes_of(self.dims)

    def led_by(self, dim: Dim) -> "Access":
        return dataclasses.replace(self, dims=(dim, *self.dims))


@dataclasses.dataclass(frozen=True, eq=False)
class Contraction:
    """A sum over axes: `m` is in lhs and out, `n` in rhs and out, `batch` in all, and `k` is summed.

    A strided adjoint is one dense sum for each phase, the input's position modulo the stride. `phases` maps
    each such axis of taps to its window.
    """

    sizes: Mapping[str, int]
    lhs: Access
    rhs: Access
    out: Access
    bias: Access | None
    phases: Mapping[str, Window]
    n: str

    @functools.cached_property
    def k(self) -> tuple[str, ...]:
        return tuple(axis for axis in self.sizes if axis not in self.out.axes)

    @functools.cached_property
    def m(self) -> tuple[str, ...]:
        return tuple(axis for axis in self.out.axes if axis in self.lhs.axes and axis not in self.rhs.axes)

    @functools.cached_property
    def batch(self) -> tuple[str, ...]:
        return tuple(axis for axis in self.out.axes if axis not in (*self.m, self.n))

    @functools.cached_property
    def shares_columns(self) -> bool:
        """Whether the left operand varies along n too, as in a depthwise convolution."""
        return self.n in self.lhs.axes

    def plain(self, axis: str) -> Dim:
        return _plain(self.sizes, axis)

    def is_plain(self, dim: Dim) -> bool:
        """Whether a dimension is just one of the axes, with no window."""
        return bool(dim.terms) and dim == self.plain(dim.axis)

    def pads(self, dim: Dim) -> bool:
        """Whether the sum reads `dim` outside its array."""
        return any(dim.leaves(self.sizes))


def is_tap(axis: str) -> bool:
    return axis.startswith("tap")


def shift_names(tap_axis: str) -> tuple[str, str, str]:
    """Names the shifts of x, w and y in one phase: the phase, its first tap, and that tap's output."""
    return f"{tap_axis}.x", f"{tap_axis}.w", f"{tap_axis}.y"


def first_outputs(window: Window) -> tuple[int, int]:
    """Bounds, over all phases, on the output whose first tap reads the phase's first input."""
    earliest = cdiv(window.low - (window.tap_period - 1) * window.dilation, window.stride)
    return earliest, max(earliest, (window.stride - 1 + window.low) // window.stride)


def _plain(sizes: Mapping[str, int], axis: str) -> Dim:
    return Dim(sizes[axis], ((axis, 1),))


_SIDES: dict[Slot, tuple[Slot, Slot]] = {"y": ("x", "w"), "w": ("x", "y"), "x": ("y", "w")}


@functools.lru_cache(maxsize=1024)
def contract(problem: Product, keeps_batch: bool = False) -> Contraction:
    """The product as a `Contraction`. Axes of size 1 are left out, but for the batch if `keeps_batch`."""
    sizes, arrays, phases = _describe(problem)
    for name, operand in problem.operands.items():
        if isinstance(operand, Quantized):
            stored = _stored_dims(operand, arrays[name], problem.form)
            arrays[f"{name}.codes"], arrays[f"{name}.scales"] = stored
    sizes, arrays = _squeezed(sizes, arrays, kept={*phases, *["batch"] * keeps_batch})
    for work in problem.fused_work:
        # An array with just the axes inside a cut keeps those apart from the others.
        dims = arrays[work.slot]
        strides = strides_of([dim.size for dim in dims])
        arrays |= {f"{work.slot}.{cut}": dims[strides.index(cut) + 1 :] for cut in work.cuts}
    sizes, arrays = _merged(sizes, arrays)

    def view(name: str) -> Access:
        operand, stored = getattr(problem, name), None
        if isinstance(operand, Quantized):
            codes, scales = (arrays[f"{name}.{part}"] or _SCALAR for part in ("codes", "scales"))
            stored = Stored(operand.quantization, codes, scales)
        return Access(name, arrays[name], operand.dtype, stored)

    def at_least_1d(view: Access) -> Access:
        return dataclasses.replace(view, dims=view.dims or _SCALAR)

    lhs, rhs, out = map(view, (*_SIDES[problem.slot], problem.slot))
    # Vectors run along the result's last axis, so the operand that has it goes on the right.
    # A matrix times a vector is not worth transposing for that, and is treated as having a single column.
    last = axes_of(out.dims[-1:])
    n = last[0] if last and out.dims[-1] == _plain(sizes, last[0]) else ""
    has_columns = bool(set(rhs.axes) & set(out.axes) - set(lhs.axes))
    if n not in rhs.axes and any((n, 1) in dim.terms for dim in (lhs.dims if has_columns else lhs.dims[-1:])):
        lhs, rhs = rhs, lhs
    if n not in rhs.axes:
        n, sizes = "single", {"single": 1, **sizes}
        rhs, out = rhs.led_by(_plain(sizes, n)), out.led_by(_plain(sizes, n))
    if set(sizes) <= set(out.axes):
        sizes = {"sum": 1, **sizes}
        lhs, rhs = lhs.led_by(_plain(sizes, "sum")), rhs.led_by(_plain(sizes, "sum"))
    bias = at_least_1d(view("bias")) if problem.bias else None
    return Contraction(sizes, at_least_1d(lhs), rhs, out, bias, phases, n)


def _stored_dims(operand: Quantized[Array], dims: Dims, form: Form) -> tuple[Dims, Dims]:
    """The dimensions of the codes and of the scales, from those of the array that they stand for."""
    quantization, instances = operand.quantization, operand.shape[: -form.rank]
    # One for each of its axes, but that groups cut the last in two.
    own = [dim for dim in dims if dim.axis != "group" or form.groups > 1]
    own = own[:-1] if form.groups > 1 and own[-1].size == 1 else own
    axes = [axis for axis, size in enumerate(instances) if size > 1]
    axes += range(len(instances), len(operand.shape))
    axes += axes[-1:] * (len(own) - len(axes))

    def serving(dim: Dim, per: int) -> Dim:
        return dim._replace(size=cdiv(dim.size, per), per=per)

    block_axis = len(operand.shape) + quantization.axis
    blocked = max((i for i, axis in enumerate(axes) if axis == block_axis), default=None)
    scales = [
        serving(dim, quantization.block_size or 1) if i == blocked else dim
        for i, (dim, axis) in enumerate(zip(own, axes, strict=True))
        if operand.scales.shape[axis] > 1
    ]
    return (*own[:-1], serving(own[-1], quantization.per_byte)), tuple(scales)


def _describe(problem: Product) -> tuple[dict[str, int], dict[str, Dims], dict[str, Window]]:
    """The sizes of the axes, outermost first, the dimensions of every array, and the phases."""
    form = problem.form
    shapes = [problem.array(slot).shape[: -form.rank] for slot in SLOTS]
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
            x = plain(position)
            y = (Dim(window.outputs, ((position, 1), (tap, -window.dilation)), window.low),)
        else:
            phases[tap] = window
            sizes[position], sizes[tap] = cdiv(window.size, window.stride), window.readers
            x, w, y = ((dim,) for dim in _phased(window, position, tap))
        spatial = {slot: spatial[slot] + dims for slot, dims in zip(SLOTS, (x, w, y), strict=True)}

    own = {
        "x": plain("batch") + spatial["x"] + plain("group", "in"),
        "w": spatial["w"] + plain("in", "group", "out"),
        "y": plain("batch") + spatial["y"] + plain("group", "out"),
    }
    arrays: dict[str, Dims] = {
        slot: instances(problem.array(slot)) + own[slot][form.order(slot)] for slot in SLOTS
    }
    if problem.bias:
        arrays["bias"] = instances(problem.bias) + plain("group", "in" if problem.slot == "x" else "out")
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
    sizes: dict[str, int], arrays: dict[str, Dims], kept: set[str]
) -> tuple[dict[str, int], dict[str, Dims]]:
    """Drops the axes of size 1, except those in `kept`, and the dimensions of size 1."""
    sizes = {axis: size for axis, size in sizes.items() if size > 1 or axis in kept}

    def squeeze(dim: Dim) -> Dim:
        return dim._replace(terms=tuple(term for term in dim.terms if term[0] in sizes))

    return sizes, {
        name: tuple(dim for dim in map(squeeze, dims) if dim != Dim(1, ())) for name, dims in arrays.items()
    }


def _merged(sizes: dict[str, int], arrays: dict[str, Dims]) -> tuple[dict[str, int], dict[str, Dims]]:
    """Merges two axes into one wherever every array that has either has both, side by side."""
    neighbours = {
        (first.axis, second.axis) for dims in arrays.values() for first, second in itertools.pairwise(dims)
    }
    for outer, inner in filter(neighbours.__contains__, itertools.permutations(sizes, 2)):
        pair = _plain(sizes, outer), _plain(sizes, inner)
        users = (dims for dims in arrays.values() if not {outer, inner}.isdisjoint(axes_of(dims)))
        fits = sizes[outer] * sizes[inner] <= MAX_AXIS
        if fits and all(pair in itertools.pairwise(dims) for dims in users):
            sizes = {**sizes, inner: sizes[outer] * sizes[inner]}
            del sizes[outer]
            both = _plain(sizes, inner)
            joined = {
                name: tuple(both if dim == pair[1] else dim for dim in dims if dim != pair[0])
                for name, dims in arrays.items()
            }
            return _merged(sizes, joined)
    return sizes, arrays
