"""A quantized operand. TMA brings its codes and scales, and each warpgroup unpacks its own tiles."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper.call import Entry, ThreadBlock, part
from pallas_kernels.hopper.lanes import VECTOR_BYTES, WARPGROUP, Lanes
from pallas_kernels.hopper.matmul import operands
from pallas_kernels.hopper.matmul.boxes import Side
from pallas_kernels.hopper.matmul.operands import Point
from pallas_kernels.hopper.matmul.stages import as_stored
from pallas_kernels.hopper.pipeline import Copy
from pallas_kernels.language import loops
from pallas_kernels.language.indices import Index, Ref, minimum, ravel, unravel
from pallas_kernels.problems import Quantized
from pallas_kernels.problems.contraction import Access, Dims
from pallas_kernels.problems.geometry import cdiv, round_up

_SHARED_ALIGNMENT = 128  # In bytes, for whatever TMA writes.
_FEWEST_ROWS = 32  # Each of four warps stores a tile of 8.
_ELEMENTS_AT_ONCE = 16  # The most that a thread unpacks at once, since it also holds its sums.
_TF32_PLACE = 1 << 13  # The last place of a tf32, in the bits of an f32.


class _Cover(NamedTuple):
    """The TMA box that covers one tile's codes, or scales. The tile starts at most `skews` into it."""

    dims: Dims
    dtype: np.dtype
    shape: tuple[int, ...]
    skews: list[int]

    @staticmethod
    def of(dims: Dims, dtype: np.dtype, extents: dict[str, int]) -> "_Cover":
        lengths, steps = [extents.get(dim.axis, 1) for dim in dims], [dim.per for dim in dims]
        steps[-1] *= (unit := VECTOR_BYTES // dtype.itemsize)
        # A tile starts at a multiple of its length, and a box at one of its step.
        skews = [step - math.gcd(step, length) for step, length in zip(steps, lengths, strict=True)]
        *outer, last = (cdiv(skew + n, dim.per) for dim, skew, n in zip(dims, skews, lengths, strict=True))
        whole = _SHARED_ALIGNMENT // dtype.itemsize
        last = round_up(last, max(whole // math.gcd(whole, math.prod(outer)), unit))
        return _Cover(dims, dtype, (*outer, last), skews)

    @property
    def unit(self) -> int:
        return VECTOR_BYTES // self.dtype.itemsize

    def starts(self, corner: Point) -> list[Index]:
        *outer, last = (operands.index(dim, corner) // dim.per for dim in self.dims)
        return [*outer, last // self.unit * self.unit]

    def places(self, corner: Point, moves: Point) -> list[Index]:
        """The offsets of `moves` from the start of the box, by dimension, in elements of the operand."""
        return [
            moves.get(dim.axis, 0) + (skew and operands.index(dim, corner) - start * dim.per)
            for dim, skew, start in zip(self.dims, self.skews, self.starts(corner), strict=True)
        ]

    def arranged(self, array: jax.Array) -> jax.Array:
        array = array.reshape([dim.size for dim in self.dims])
        return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % self.unit)])


@dataclasses.dataclass(frozen=True)
class Codes:
    """A quantized stage. Each warpgroup unpacks `length` of `own`, the side not summed, into `dtype`."""

    view: Access
    dtypes: tuple[np.dtype, np.dtype]  # Those of the codes and of the scales.
    dtype: np.dtype
    swizzle: int
    own: Side
    k: Side
    k_major: bool
    length: int

    in_panels = False

    @functools.cached_property
    def covers(self) -> list[_Cover]:
        assert self.view.stored
        extents = self.own.extents(self.own.tile) | self.k.extents(self.k.tile)
        return [_Cover.of(*pair, extents) for pair in zip(self.view.stored[1:], self.dtypes, strict=True)]

    @property
    def panel(self) -> int:
        return self.swizzle // self.dtype.itemsize

    @property
    def _tiles(self) -> list[tuple[int, int]]:
        own, k = (range(0, side.length, side.tile) for side in (self.own, self.k))
        return list(itertools.product(own, k))

    @property
    def count(self) -> int:
        return len(self.covers) * len(self._tiles)

    @property
    def slot_bytes(self) -> list[int]:
        """The bytes of one slot, in the buffer of the codes and in that of the scales."""
        return [len(self._tiles) * math.prod(cover.shape) * cover.dtype.itemsize for cover in self.covers]

    @property
    def nbytes(self) -> int:
        return sum(self.slot_bytes)

    @property
    def unpacked_shape(self) -> tuple[int, int]:
        rows, columns = as_stored(self.k_major, self.length, self.k.tile)
        return round_up(rows, _FEWEST_ROWS), columns

    def arranged(self, array: Quantized[jax.Array]) -> list[jax.Array]:
        return list(map(_Cover.arranged, self.covers, (array.codes, array.scales)))

    def buffer(self, slots: int) -> list[object]:
        shapes = [[n for n in cover.shape[:-1] if n > 1] + [cover.shape[-1]] for cover in self.covers]
        return [
            plgpu.SMEM((slots, len(self._tiles), *shape), dtype)
            for shape, dtype in zip(shapes, self.dtypes, strict=True)
        ]

    def copies(self, arrays: Sequence[Ref], buffers: Sequence[Ref]) -> Iterator[Copy]:
        def box(cover: _Cover, own: int, k: int, point: Point) -> list[Entry]:
            starts = cover.starts(self.k.moved(self.own.moved(point, own), k))
            # TMA checks no bound along a dimension of which it takes one element.
            spans = zip(starts, cover.shape, cover.dims, strict=True)
            return [(start, n) if n > 1 else minimum(start, dim.size - 1) for start, n, dim in spans]

        for number, tile in enumerate(self._tiles):
            for cover, array, buffer in zip(self.covers, arrays, buffers, strict=True):
                yield Copy(array, functools.partial(box, cover, *tile), buffer.at[:, number])

    def unpack(
        self,
        threads: ThreadBlock,
        buffers: Sequence[Ref],
        slot: Index,
        point: Point,
        first: Index,
        k: int,
        matrix: Ref,
    ) -> None:
        """Fills `matrix` from `first` along its own side, and from `k` along the sum."""
        assert self.view.stored
        quantization, k_major = self.view.stored.quantization, self.k_major
        (rows, columns), (height, _) = self.unpacked_shape, as_stored(k_major, self.length, self.k.tile)
        _, across = as_stored(k_major, self.own, self.k)
        shape = _FEWEST_ROWS, math.gcd(self.panel, across.tile, _ELEMENTS_AT_ONCE * WARPGROUP // _FEWEST_ROWS)
        lanes = threads.lanes(shape, plgpu.Layout.SMEM_GMEM_COPY(shape, self.dtype, self.swizzle))
        along = across.axes[-1], math.gcd(lanes.width, across.extents(across.tile)[across.axes[-1]])

        def chunk(number: Index) -> None:
            starts = list(map(operator.mul, unravel(number, [rows // shape[0], columns // shape[1]]), shape))
            row, column = (start + lanes.iota(axis) for axis, start in enumerate(starts))
            own, summed = as_stored(k_major, row, column)
            # A chunk that lies in one tile has one corner, and most of its arithmetic is then constant.
            own_axis = int(not k_major)
            start = own if self.own.tile % shape[own_axis] else starts[own_axis]
            tile, skipped = (first + start) // self.own.tile, start // self.own.tile * self.own.tile
            corner = self.k.moved(self.own.moved(point, tile * self.own.tile), k)
            moves = self.own.moves(own - skipped) | self.k.moves(summed)
            wanted = [corner[axis] + moves[axis] < size for axis, size in self.k.ragged.items()]
            wanted += [row < height] if rows > height else []
            places, mask = [cover.places(corner, moves) for cover in self.covers], lanes.all(wanted)

            def gather(cover: _Cover, place: list[Index], buffer: Ref) -> jax.Array:
                within = [each // dim.per for each, dim in zip(place, cover.dims, strict=True)]
                number = tile * (self.k.length // self.k.tile) + k // self.k.tile
                offset = number * math.prod(cover.shape) + ravel(within, cover.shape)
                return lanes.gather(part(buffer, slot), offset, mask, *operands.access(cover.dims, *along))

            values = operands.dequantized(
                quantization, places[0][-1], *map(gather, self.covers, places, buffers)
            )
            part(matrix, *zip(starts, shape, strict=True))[...] = _as(values, self.dtype, lanes)

        loops.each(rows * columns // math.prod(shape), chunk)


def _as(values: jax.Array, dtype: np.dtype, lanes: Lanes) -> jax.Array:
    """Casts `values` to `dtype`. An f32 is rounded to tf32, since tensor cores would truncate it."""
    if values.dtype != np.float32:
        return values if values.dtype == dtype else values.astype(np.float32).astype(dtype)
    bits = lax.bitcast_convert_type(values, np.int32) + np.int32(_TF32_PLACE // 2)
    bits &= np.int32(-_TF32_PLACE)
    return lanes.where(values == values, lax.bitcast_convert_type(bits, dtype), values)
