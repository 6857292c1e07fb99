"""A block of an array in swizzled shared memory, and the TMA copies that fill or empty it.

Aligned matrices take Pallas' tiled copy, one for the stage. Windows and ragged edges take boxes, each one
swizzle wide: TMA writes them as boxes and `wgmma` reads them as a matrix, through two views of one buffer.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import TypeVar

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper.call import Entry, part
from pallas_kernels.hopper.matmul import boxes
from pallas_kernels.hopper.matmul.boxes import Arrangement, Box, Side
from pallas_kernels.hopper.matmul.operands import Point
from pallas_kernels.hopper.pipeline import Copy
from pallas_kernels.language.indices import Index, Ref
from pallas_kernels.support.compat import mosaic

SWIZZLES = (128, 64, 32)
TILE_ROWS = 8  # The rows of a swizzle's pattern.
Range = tuple[Index, int]  # A start and a size.
T = TypeVar("T")


def as_stored(k_major: bool, own: T, summed: T) -> tuple[T, T]:
    """Orders `(own, summed)` as a stage's `(rows, columns)`. It is its own inverse."""
    return (own, summed) if k_major else (summed, own)


def tiled(shape: tuple[int, ...], dtype: np.dtype, swizzle: int) -> object:
    """A buffer of matrices in shared memory, tiled and swizzled as `wgmma` reads them."""
    transforms = (
        plgpu.TilingTransform((TILE_ROWS, swizzle // dtype.itemsize)),
        plgpu.SwizzleTransform(swizzle),
    )
    return plgpu.SMEM(shape, dtype, transforms=transforms)


@dataclasses.dataclass(frozen=True)
class Stage:
    """A `rows x columns` matrix whose columns are adjacent.

    Attributes:
      box: what one copy moves.
      is_matrix: whether that is the tiled copy.
      in_panels: whether the boxes lie in panels, one swizzle wide. If not, they are the tiles of one matrix.
    """

    array: Arrangement
    swizzle: int
    rows: Side
    columns: Side
    box: Box
    is_matrix: bool
    in_panels: bool

    @staticmethod
    def of(
        array: Arrangement,
        swizzle: int,
        rows: Side,
        columns: Side,
        padded: Mapping[str, int],
        height: int | None,
    ) -> "Stage | None":
        """The stage with the best TMA copy, or None if there is none. `height` limits a copy's rows."""
        view, last, extents = array.view, columns.axes[-1], columns.extents()
        if extents[last] % (panel := swizzle // view.dtype.itemsize):
            return None
        whole = boxes.box(view, rows.extents() | extents, padded) if extents[last] == columns.length else None
        if whole and whole.is_matrix((TILE_ROWS, panel)) and height in (None, TILE_ROWS):
            return Stage(array, swizzle, rows, columns, whole, is_matrix=True, in_panels=False)
        longest = height or (rows.length if max(rows.extents().values()) <= boxes.LONGEST else rows.tile)
        if not (box := boxes.box(view, rows.extents(longest) | {last: panel}, padded)):
            return None
        return Stage(array, swizzle, rows, columns, box, is_matrix=False, in_panels=height != TILE_ROWS)

    @property
    def dtype(self) -> np.dtype:
        return self.array.view.dtype

    @property
    def panel(self) -> int:
        return self.swizzle // self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.rows.length * self.columns.length * self.dtype.itemsize

    @property
    def slot_bytes(self) -> list[int]:
        """The bytes of one slot, in the stage's only buffer."""
        return [self.nbytes]

    @property
    def count(self) -> int:
        """The number of TMA copies that fill one slot."""
        return self.rows.length * self.columns.length // math.prod(self.box.shape)

    def arranged(self, array: jax.Array) -> jax.Array:
        return self.array.apply(array).reshape(self.box.view)

    def buffer(self, slots: int) -> object:
        if self.is_matrix:
            return tiled((slots, *self.box.shape), self.dtype, self.swizzle)
        height, width = self.rows.length, self.columns.length
        matrix = (width // self.panel, height, self.panel) if self.in_panels else (height, width)
        swizzle = plgpu.SwizzleTransform(self.swizzle)
        return mosaic.ref_union(
            plgpu.SMEM((slots, self.count, *self.box.shape), self.dtype, transforms=(swizzle,)),
            tiled((slots, *matrix), self.dtype, self.swizzle),
        )

    def matrix(self, buffer: Ref, slot: Index, rows: Range, columns: Range) -> Ref:
        """A ref to a part of a slot. In panels, the columns are one panel."""
        if self.in_panels:
            return part(buffer[1], slot, columns[0] // self.panel, rows, (0, self.panel))
        return part(buffer if self.is_matrix else buffer[1], slot, rows, columns)

    def copies(self, array: Ref, buffer: Ref) -> Iterator[Copy]:
        def box(row: int, column: int, point: Point) -> list[Entry]:
            return self.box.entries(self.rows.moved(self.columns.moved(point, column), row))

        rows = range(0, self.rows.length, math.prod(self.box.shape[:-1]))
        corners = itertools.product(rows, range(0, self.columns.length, self.box.shape[-1]))
        for number, corner in enumerate(sorted(corners, key=lambda corner: corner[self.in_panels])):
            slots = buffer if self.is_matrix else buffer[0].at[:, number]
            yield Copy(array, functools.partial(box, *corner), slots)
