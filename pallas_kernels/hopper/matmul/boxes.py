"""How a block of a contraction is a matrix, and what TMA needs in order to copy it.

M, N and K are each a `Side`: a box over several axes, such as 8 images of 4 x 4 pixels, counted row-major. A
tap of a convolution only moves that box, and TMA fills what lies outside the image with zeros.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.hopper.call import Entry
from pallas_kernels.hopper.lanes import VECTOR_BYTES
from pallas_kernels.hopper.matmul.operands import Point, index, is_plain
from pallas_kernels.language.indices import Index, unravel
from pallas_kernels.problems.contraction import Access, Dim
from pallas_kernels.problems.geometry import cdiv, round_up

# The limits of a TMA descriptor.
MOST_DIMS, LONGEST = 5, 256


@dataclasses.dataclass(frozen=True)
class Side:
    """A block's M, N or K: `length` elements, as boxes of `atom` stacked along `axes[grows]`.

    The atom has extent 1 along the axes outside that one. One `wgmma` takes a `tile` of the elements.
    """

    axes: tuple[str, ...]
    sizes: tuple[int, ...]
    atom: tuple[int, ...]
    grows: int
    length: int
    tile: int

    def extents(self, length: int | None = None) -> dict[str, int]:
        """The box of the whole side, or of `length` elements of it."""
        atoms = (length or self.length) // math.prod(self.atom)
        return {axis: self.atom[i] * (atoms if i == self.grows else 1) for i, axis in enumerate(self.axes)}

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        """The number of blocks along each axis."""
        return {
            axis: cdiv(size, extent)
            for size, (axis, extent) in zip(self.sizes, self.extents().items(), strict=True)
        }

    @functools.cached_property
    def blocks(self) -> int:
        return math.prod(self.counts.values())

    @functools.cached_property
    def padded(self) -> dict[str, int]:
        return {axis: self.counts[axis] * extent for axis, extent in self.extents().items()}

    @property
    def ragged(self) -> dict[str, int]:
        """The size of each axis that the blocks overhang."""
        return {
            axis: size for axis, size in zip(self.axes, self.sizes, strict=True) if self.padded[axis] > size
        }

    def origin(self, numbers: Sequence[Index]) -> dict[str, Index]:
        """The first element of the block that has these numbers along the axes."""
        return {
            axis: number * extent
            for number, (axis, extent) in zip(numbers, self.extents().items(), strict=True)
        }

    def moves(self, element: Index) -> dict[str, Index]:
        """The offset along each axis from the origin of a block to its `element`."""
        return dict(zip(self.axes, unravel(element, list(self.extents().values())), strict=True))

    def moved(self, point: Point, element: Index) -> Point:
        return {**point, **{axis: point[axis] + move for axis, move in self.moves(element).items()}}


@functools.lru_cache(maxsize=256)
def sides(axes: tuple[str, ...], sizes: tuple[int, ...], atom: int, length: int, tile: int) -> list[Side]:
    """The sides whose atoms are powers of two: the fewest blocks first, then the widest inner axes."""

    def atoms(rest: Sequence[int], volume: int) -> Iterator[tuple[int, ...]]:
        if not rest:
            yield from [()] if volume == 1 else []
            return
        for power in reversed(range(volume.bit_length())):
            yield from ((*outer, 1 << power) for outer in atoms(rest[:-1], volume >> power))

    found = []
    for extents in atoms(sizes, atom):
        outermost = next(i for i, extent in enumerate(extents) if extent > 1)
        growths = reversed(range(outermost + 1)) if length > atom else [outermost]
        found += [Side(axes, sizes, extents, grows, length, tile) for grows in growths]
    return sorted(found, key=lambda side: side.blocks)


class _Span(NamedTuple):
    """A dimension of a box. A `stride` above 1 views it as `[size / stride, stride]`: TMA takes no steps."""

    dim: Dim
    extent: int
    stride: int
    overhangs: bool

    @property
    def is_squeezed(self) -> bool:
        return self.extent == 1 and not self.overhangs

    def loses_its_check(self, tile: int = 1) -> bool:
        """Whether it overhangs unchecked: Mosaic drops a dimension of one element or tile, check and all."""
        return self.overhangs and self.dim.size == self.extent == tile

    def is_tiled_by(self, tile: int) -> bool:
        dim, is_whole = self.dim, self.dim.size % tile == self.extent % tile == 0
        is_plain = len(dim.terms) == self.stride == 1 and not (dim.offset or dim.shift)
        return is_plain and is_whole and not self.loses_its_check(tile)


@dataclasses.dataclass(frozen=True)
class Box:
    """What one TMA copy moves, as slices of a free reshape of the array."""

    spans: tuple[_Span, ...]

    @property
    def view(self) -> tuple[int, ...]:
        pairs = [(span.dim.size // span.stride, span.stride) for span in self.spans]
        return tuple(size for pair in pairs for size in (pair if pair[1] > 1 else pair[:1]))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(span.extent for span in self.spans if not span.is_squeezed)

    def is_matrix(self, tiling: tuple[int, int]) -> bool:
        """Whether Pallas' own tiled copy serves. It tiles the array too, so no shift or ragged tile."""
        spans = [span for span in self.spans if not span.is_squeezed]
        return len(spans) == 2 and all(map(_Span.is_tiled_by, spans, tiling))

    def entries(self, point: Point) -> list[Entry]:
        entries: list[Entry] = []
        for span in self.spans:
            dim, extent, stride, _ = span
            # Division rounds towards zero, so the index is made positive first.
            lift = cdiv(max(-dim.offset, 0), stride) if stride > 1 else 0
            lifted = index(dim, point) + lift * stride
            start = lifted // stride - lift
            entries.append(start if span.is_squeezed else (start, extent))
            entries += [lifted % stride] if stride > 1 else []
        return entries


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """An array as TMA can address it: with the dimensions of `source` in `order`, and padded with zeros."""

    source: Access
    order: tuple[int, ...]
    view: Access

    @staticmethod
    def of(
        source: Access, dtype: np.dtype, extents: Mapping[str, int], padded: Mapping[str, int]
    ) -> "Arrangement | None":
        """Arranges `source` for a box of `extents`, last axis contiguous. None if that is a window's."""
        *others, last = extents
        factors = [
            {axis: factor for axis, factor in dim.terms if extents.get(axis, 1) > 1} for dim in source.dims
        ]
        wide = [i for axis in (*others, last) for i, own in enumerate(factors) if axis in own]
        if not wide or len(set(wide)) < len(wide) or not is_plain(source.dims[wide[-1]], last):
            return None
        order = list(range(len(factors)))
        if wide != sorted(wide) or wide[-1] != order[-1]:
            order = [i for i in order if i not in wide] + wide

        # TMA checks a bound only along one of its few dimensions, and not if that has a single element.
        checked = [i for i in order if i not in wide and any(source.dims[i].leaves(padded))]
        is_folded = any(dim.size > 1 for i, dim in enumerate(source.dims) if i not in (*wide, *checked))
        is_folded |= any(factor > 1 for own in factors for factor in own.values())
        is_crowded = len(wide) + len(checked) + is_folded > MOST_DIMS

        def grown(i: int) -> Dim:
            dim = source.dims[i]
            if i in checked and (is_crowded or dim.size == 1):
                first, last = dim.reach(padded)
                offset = max(dim.offset, -first)
                size = max(dim.size + offset - dim.offset, offset + last + 1)
                return dim._replace(size=size, offset=offset)
            unit = VECTOR_BYTES // dtype.itemsize if i == order[-1] else max([1, *factors[i].values()])
            return dim._replace(size=round_up(dim.size, unit))

        return Arrangement(source, tuple(order), Access(source.name, tuple(map(grown, order)), dtype))

    def in_whole_tiles(self, tiling: tuple[int, int]) -> "Arrangement":
        """Pads a matrix that XLA copies anyway to whole tiles, so that Pallas' tiled copy takes it."""
        outer, pairs = self.view.dims[:-2], list(zip(self.view.dims[-2:], tiling, strict=False))
        if not (self.copied_bytes and len(pairs) == 2 and all(dim.size > tile for dim, tile in pairs)):
            return self
        grown = (dim._replace(size=round_up(dim.size, tile)) for dim, tile in pairs)
        return dataclasses.replace(self, view=dataclasses.replace(self.view, dims=(*outer, *grown)))

    @property
    def copied_bytes(self) -> int:
        """The bytes that XLA reads and writes to arrange the array."""
        if self.view == self.source and self.view.dtype != np.float32:
            return 0
        return sum(
            math.prod(dim.size for dim in each.dims) * each.dtype.itemsize
            for each in (self.source, self.view)
        )

    def apply(self, array: jax.Array) -> jax.Array:
        """Transposes and pads `array`, and rounds f32 to tf32: tensor cores truncate, biasing each sum."""
        array = array.reshape([dim.size for dim in self.source.dims]).transpose(self.order)
        array = (
            lax.reduce_precision(array, 8, 10) if array.dtype == np.float32 else array.astype(self.view.dtype)
        )
        pairs = zip(self.view.dims, (self.source.dims[i] for i in self.order), strict=True)
        extras = [(low := new.offset - old.offset, new.size - old.size - low) for new, old in pairs]
        return jnp.pad(array, extras) if np.any(extras) else array


def box(operand: Access, extents: Mapping[str, int], padded: Mapping[str, int]) -> Box | None:
    """The copy of `extents`, whose last axis is the operand's last, if TMA can make it."""
    wide = [axis for axis, extent in extents.items() if extent > 1]
    if [axis for axis in operand.axes if axis in wide] != wide:
        return None
    spans = []
    for dim in operand.dims:
        terms = [(extents[axis], factor) for axis, factor in dim.terms if axis in wide]
        extent, stride = terms[0] if terms else (1, 1)
        spans.append(_Span(dim, extent, stride, any(dim.leaves(padded))))
        if len(terms) > 1 or stride < 1 or dim.size % stride or spans[-1].loses_its_check():
            return None
    found = Box(tuple(spans))
    # Mosaic folds all the squeezed dimensions into one.
    folded = any(span.stride > 1 or (span.is_squeezed and span.dim.size > 1) for span in spans)
    return found if len(found.shape) + int(folded) <= MOST_DIMS else None


def ends_in_zeros(operand: Access, k: Side) -> bool:
    """Whether a block that overhangs the sum overhangs the array too, so that TMA fills it with zeros."""
    return all(Dim(size, ((axis, 1),)) in operand.dims for axis, size in k.ragged.items())
