"""Refs as pointers and strides, and loads and stores that stay inside their array.

Only an axis on which some block overhangs the array is guarded. An access that lies inside takes the plain
path; one on the edge skips whole rows and masks lanes.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pallas_kernels.errors import CompileError
from pallas_kernels.native import values
from pallas_kernels.native.affine import Affine
from pallas_kernels.native.ir import Builder, Vec, mangled, splat_constant, vector_constant, vector_type
from pallas_kernels.native.sizes import BOUND
from pallas_kernels.native.values import BOOL, Value
from pallas_kernels.problems.arrays import Shaped

_TRUE, _ZERO = Vec("true", "i1"), Vec("0", "i64")


class Extent(NamedTuple):
    """The part of one array axis that a ref sees: `limit` elements from `start`.

    Attributes:
      length: that number as the kernel was traced with it, or None if the ref has one element and no axis.
      guarded: whether it may overhang the array.
      vouched: whether it may too, but the kernel says that it keeps inside.
      starts_inside: whether the kernel says that it can overhang only the end.
    """

    size: Affine
    stride: Affine
    start: Affine
    limit: Affine
    length: int | None
    step: int = 1
    guarded: bool = False
    vouched: bool = False
    starts_inside: bool = False

    def block(self, start: Affine, limit: Affine, length: int | None, vouched: bool) -> Extent:
        """A block of this whole axis. It is guarded unless vouched for, or proved to lie inside."""
        is_inside = start.bounds[0] >= 0 and (start + limit + self.size * -1).bounds[1] <= 0
        guarded, vouched = not (is_inside or vouched), vouched and not is_inside
        return Extent(self.size, self.stride, start, limit, length, 1, guarded, vouched)


class Selection(NamedTuple):
    """One entry of an indexer: a slice, or an integer when `length` is None."""

    start: Affine
    length: int | None = None
    step: int = 1


@dataclasses.dataclass(frozen=True)
class Ref:
    """A ref as a pointer and extents. `poisons` is whether what lies outside the array reads as NaN."""

    dtype: np.dtype
    pointer: Vec
    extents: tuple[Extent, ...]
    poisons: bool
    checks_indices: bool
    is_input: bool

    @staticmethod
    def whole(
        array: Shaped,
        sizes: Sequence[Affine],
        pointer: Vec,
        poisons: bool,
        checks_indices: bool,
        is_input: bool,
    ) -> Ref:
        strides = list(itertools.accumulate(reversed(sizes), Affine.__mul__, initial=Affine(1)))[-2::-1]
        axes = zip(sizes, strides, array.shape, strict=True)
        extents = (Extent(size, stride, Affine(), size, length) for size, stride, length in axes)
        return Ref(array.dtype, pointer, tuple(extents), poisons, checks_indices, is_input)

    def strided(self, builder: Builder, offset: Affine, strides: Sequence[Affine]) -> Ref:
        """A whole array of the same shape, whose elements lie so far apart from `offset` on."""
        extents = (
            extent._replace(stride=stride) for extent, stride in zip(self.extents, strides, strict=True)
        )
        pointer = offset.offset(builder, self.pointer, _stored_type(self.dtype))
        return dataclasses.replace(self, pointer=pointer, extents=tuple(extents))

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(extent.length for extent in self.extents if extent.length is not None)

    @functools.cached_property
    def origin(self) -> Affine:
        """Where the ref starts in its array, in elements."""
        return sum((extent.start * extent.stride for extent in self.extents), Affine())

    def unguarded(self) -> Ref:
        """The same ref without guards, for code that runs only where it lies inside its array."""
        return dataclasses.replace(self, extents=tuple(each._replace(guarded=False) for each in self.extents))

    def view(self, builder: Builder, selections: Sequence[Selection], source: Callable[[], str]) -> Ref:
        def outside() -> str:
            return f"an index lies outside its block of shape {self.shape}".replace(str(BOUND), "?")

        remaining = iter(selections)
        extents = []
        for extent in self.extents:
            if extent.length is not None:
                start, length, step = next(remaining)
                reach = ((length or 1) - 1) * step + 1
                if not (start.terms or extent.limit.terms or self.poisons):
                    if not 0 <= start.constant <= extent.limit.constant - reach:
                        raise CompileError(outside())
                elif self.checks_indices:
                    fits = _lies_below(builder, start, reach, extent.limit)
                    builder.fail_unless(fits, lambda: f"{outside()}, at {source()}")
                start, step = extent.start + start * extent.step, extent.step * step
                extent = extent._replace(start=start, limit=Affine(length or 1), length=length, step=step)
                if extent.vouched and self.checks_indices:
                    fits = _lies_below(builder, start, reach, extent.size)
                    builder.fail_unless(fits, lambda: f"an index lies outside its array, at {source()}")
                elif extent.starts_inside and extent.guarded and self.checks_indices:
                    fits = builder.binary("icmp sge", start.emit(builder), 0)
                    builder.fail_unless(fits, lambda: f"an index lies before its array, at {source()}")
            extents.append(extent)
        return dataclasses.replace(self, extents=tuple(extents))


def _coalesced(ref: Ref, lanes: int) -> Ref:
    """The ref with a short, whole last axis folded into the one before, so that vectors span rows."""
    if len(ref.extents) < 2:
        return ref
    *others, outer, inner = ref.extents
    size = inner.length or 0
    is_whole = inner.start == Affine() and Affine(size) == inner.size == outer.stride and size % lanes
    if not is_whole or outer.length is None or outer.step != 1:
        return ref
    both = Extent(
        outer.size * size,
        Affine(1),
        outer.start * size,
        outer.limit * size,
        outer.length * size,
        1,
        outer.guarded,
        starts_inside=outer.starts_inside,
    )
    return dataclasses.replace(ref, extents=(*others, both))


class _Run(NamedTuple):
    """Consecutive elements in memory: where they start, whether their row exists, and their vectors."""

    offset: Affine
    exists: Vec
    widths: list[int]


def _lies_below(builder: Builder, first: Affine, count: int, end: Affine) -> Vec:
    """Whether `count` elements from `first` lie in `[0, end)`. Unsigned, a negative `first` is large."""
    if first.bounds[0] >= 0 and first.bounds[1] + count <= end.bounds[0]:
        return _TRUE
    starts = builder.intrinsic("smax", (end + (1 - count)).emit(builder), _ZERO)
    return builder.binary("icmp ult", first.emit(builder), starts)


def _inside(builder: Builder, extent: Extent, first: Affine, count: int = 1) -> Vec:
    return _lies_below(builder, first, count, extent.size)


def _all(builder: Builder, conditions: Sequence[Vec]) -> Vec:
    needed = [condition for condition in conditions if condition != _TRUE]
    return functools.reduce(functools.partial(builder.binary, "and"), needed) if needed else _TRUE


def lie_inside(builder: Builder, refs: Sequence[Ref]) -> Vec:
    """Whether no block overhangs its array."""
    guarded = [extent for ref in refs for extent in ref.extents if extent.guarded]
    return _all(builder, [_inside(builder, extent, extent.start, extent.length or 1) for extent in guarded])


def _runs(builder: Builder, ref: Ref, lanes: int) -> tuple[list[_Run], Extent | None]:
    """The ref's memory in row-major order, and the axis along the runs if that needs a guard."""
    widths = values.row_widths(ref.shape, lanes)
    last = next((extent for extent in reversed(ref.extents) if extent.length is not None), None)
    if last is None or last.stride * last.step != Affine(1) or last.length == 1:
        last, widths = None, [1]
    across = [extent for extent in ref.extents if extent is not last]
    origin, runs = ref.origin, []
    for position in itertools.product(
        *(range(1 if extent.length is None else extent.length) for extent in across)
    ):
        moves = list(zip(across, position, strict=True))
        exists = _all(
            builder,
            [
                _inside(builder, extent, extent.start + i * extent.step)
                for extent, i in moves
                if extent.guarded
            ],
        )
        runs.append(
            _Run(sum((extent.stride * (i * extent.step) for extent, i in moves if i), origin), exists, widths)
        )
    return runs, last if last and last.guarded else None


# (address, index among all vectors, width, lane mask or None) -> what was loaded
_Transfer = Callable[[Vec, int, int, Vec | None], list[Vec]]


def _access(
    builder: Builder,
    ref: Ref,
    lanes: int,
    transfer: _Transfer,
    missing: Callable[[int], list[Vec]],
    hides_masks: bool = False,
) -> list[Vec]:
    """Calls `transfer` on each vector of `ref` that exists, and `missing(width)` for the others."""
    runs, along = _runs(builder, ref, lanes)
    is_alone = len(runs) == 1 == len(runs[0].widths)

    def on_the_edge(
        along: Extent, run: _Run, first: int, width: int, with_mask: Callable[[Vec | None], list[Vec]]
    ) -> list[Vec]:
        """Transfers a vector that may overhang the array.

        Without mask registers a mask is slow: it costs AMD's AVX2 as much as ten stores.
        """

        def masked() -> list[Vec]:
            return with_mask(_lane_mask(builder, along, first, width, run.exists, hides_masks))

        def partly() -> list[Vec]:
            if not _may_straddle(along, first, width):
                return missing(width)
            touches = _lies_below(builder, along.start + (first + width - 1), 1, along.size + (width - 1))
            return builder.branch(touches, masked, lambda: missing(width))

        if builder.target.has_mask_registers and not (is_alone and run.exists != _TRUE):
            return masked()
        is_whole = _all(builder, [run.exists, _inside(builder, along, along.start + first, width)])
        return builder.branch(
            is_whole,
            lambda: with_mask(None),
            masked if builder.target.has_mask_registers else partly,
            likely=is_alone,
        )

    def move(i: int, masked: bool) -> list[Vec]:
        run, first, results = runs[i], 0, []
        for j, width in enumerate(run.widths):
            address = (run.offset + first).offset(builder, ref.pointer, _stored_type(ref.dtype))
            with_mask = functools.partial(transfer, address, i * len(run.widths) + j, width)
            if along and masked:
                results += on_the_edge(along, run, first, width, with_mask)
            else:
                results += with_mask(None)
            first += width
        return results

    def move_all(masked: bool) -> list[Vec]:
        return [vec for i in range(len(runs)) for vec in move(i, masked)]

    if along and is_alone:
        return move_all(True)
    if along:
        inside = _all(
            builder,
            [runs[0].exists, runs[-1].exists, _inside(builder, along, along.start, along.length or 1)],
        )
        return builder.branch(inside, lambda: move_all(False), lambda: move_all(True), likely=True)
    results = []
    for i, run in enumerate(runs):
        if run.exists == _TRUE:
            results += move(i, False)
        else:
            absent = [vec for width in run.widths for vec in missing(width)]
            results += builder.branch(run.exists, functools.partial(move, i, False), absent.copy, likely=True)
    return results


def _may_straddle(along: Extent, first: int, width: int) -> bool:
    """Whether an edge may cut through a vector."""
    places = along.size, along.start + first
    factors = [factor for place in places for factor in (place.constant, *dict(place.terms).values())]
    return any(factor % width for factor in factors)


def _lane_mask(builder: Builder, along: Extent, first: int, width: int, exists: Vec, is_hidden: bool) -> Vec:
    start, lanes = along.start + first, vector_constant(range(width), "i32")

    def lane(place: Affine) -> Vec:
        number = (
            place.emit(builder)
            if along.starts_inside
            else builder.intrinsic("smax", place.emit(builder), _ZERO)
        )
        number = builder.cast("trunc", builder.intrinsic("smin", number, Vec(str(width), "i64")), "i32")
        return builder.splat(builder.opaque(number) if is_hidden else number, width)

    masks = [builder.binary("icmp slt", lanes, lane(along.size + start * -1))]
    masks += [] if along.starts_inside else [builder.binary("icmp sge", lanes, lane(start * -1))]
    return _all(builder, masks if exists == _TRUE else [*masks, builder.splat(exists, width)])


def _stored_type(dtype: np.dtype) -> str:
    return "i8" if dtype == BOOL else values.element_type(dtype)


def load(builder: Builder, ref: Ref) -> Value:
    """Loads a ref. Elements outside the array read as 0, or in checked mode as NaN (integers: all ones)."""
    if (flat := _coalesced(ref, builder.lanes)) is not ref:
        return load(builder, flat).moved(lambda places: places.reshape(ref.shape))
    element, align = _stored_type(ref.dtype), ref.dtype.itemsize
    poison = np.nan if values.is_float(ref.dtype) else -1
    outside = values.literal(poison if ref.poisons else 0, ref.dtype)

    def missing(width: int) -> list[Vec]:
        return [splat_constant(outside, element, width)]

    def transfer(address: Vec, _: int, width: int, mask: Vec | None) -> list[Vec]:
        kind = vector_type(element, width)
        if mask is None:
            return [builder.effect(f"load {kind}, {address}, align {align}", element, width)]
        if width == 1:
            return builder.branch(mask, lambda: transfer(address, 0, 1, None), lambda: missing(1))
        (fill,) = missing(width)
        name = f"llvm.masked.load.{mangled(fill)}.p0"
        return [builder.effect(builder.call(name, kind, address, mask, fill), element, width)]

    # Bytes that fill one register are loaded at once, since they may be taken for words.
    fills_register = ref.dtype == np.uint8 and ref.shape == (4 * builder.lanes,)
    parts = _access(builder, ref, builder.lanes * (4 if fills_register else 1), transfer, missing)
    if ref.dtype == BOOL:
        parts = [builder.binary("icmp ne", part, 0) for part in parts]
    if not ref.shape or 1 < parts[0].width <= builder.lanes:
        return values.from_vectors(ref.dtype, ref.shape, parts)
    return values.from_pieces(ref.dtype, ref.shape, parts)


def store(builder: Builder, ref: Ref, value: Value) -> None:
    """Stores a value to a ref. Elements outside the array are dropped."""
    value = value.broadcast(ref.shape)
    if (flat := _coalesced(ref, builder.lanes)) is not ref:
        return store(builder, flat, value.moved(lambda places: places.reshape(flat.shape)))
    if _runs(builder, ref, builder.lanes)[0][0].widths == [1] and ref.shape:
        value = value.moved(lambda places: places.reshape(-1, 1))
    parts = [
        builder.cast("zext", part, "i8") if ref.dtype == BOOL else part for part in value.vectors(builder)
    ]

    def transfer(address: Vec, index: int, width: int, mask: Vec | None) -> list[Vec]:
        part = parts[index]
        if mask is None:
            builder.do(f"store {part}, {address}, align {ref.dtype.itemsize}")
        elif width == 1:
            builder.branch(mask, lambda: transfer(address, index, 1, None), list)
        else:
            builder.do(builder.call(f"llvm.masked.store.{mangled(part)}.p0", "void", part, address, mask))
        return []

    # Where LLVM 22.1.0 sees that a truncating store's mask has one lane, it stores that lane at its full
    # width, over the elements that follow (llvm-project issue 179489).
    may_truncate = builder.target.has_mask_registers and parts[0].element.startswith("i")
    _access(builder, ref, builder.lanes, transfer, lambda _: [], hides_masks=may_truncate)
