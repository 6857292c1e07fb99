"""A block of an operand in swizzled shared memory, and the three ways in which it gets there.

Matrix: Pallas' tiled TMA copy, one for the stage. For aligned matrices.
Panels: TMA boxes, each one swizzle wide. For windows and ragged edges. TMA writes them as boxes and `wgmma`
  reads them as matrices, through two views of the same bytes.
Gathered: the producer's threads load, convert and store. For all else: quantized operands, unaligned
  channels, a stride that does not divide the image, and the transposes that tf32 lacks.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import scalars as s
from pallas_kernels.geometry import round_up
from pallas_kernels.hopper import boxes
from pallas_kernels.hopper.boxes import Box, Side
from pallas_kernels.hopper.lanes import VECTOR_BYTES, WARPGROUP, Lanes
from pallas_kernels.hopper.operands import Operand, Point, Refs

SWIZZLES = (128, 64, 32)
# Each of four warps stores a tile of 8 rows.
_GATHERED_ROWS = 32


@dataclasses.dataclass(frozen=True)
class Stage:
    """A `rows x columns` matrix whose columns are adjacent. It is gathered unless it has a `box`.

    `padded` is how far the blocks reach along each axis, and `limits` the axes of the sum that they overhang.
    """

    operand: Operand
    dtype: np.dtype
    swizzle: int
    rows: Side
    columns: Side
    padded: Mapping[str, int]
    k_major: bool = True
    limits: Mapping[str, int] = dataclasses.field(default_factory=dict)
    box: Box | None = None
    is_matrix: bool = True

    @property
    def panel(self) -> int:
        return self.swizzle // self.dtype.itemsize

    def copied(self, tile_rows: int, tilewise: bool = False, in_panels: bool = True) -> "Stage":
        """This stage with the best copy that TMA has for it, or unchanged."""
        last, columns = self.columns.axes[-1], self.columns.extents()
        if not self.operand.ends_with(last) or columns[last] % self.panel:
            return self
        if not tilewise and columns[last] == self.columns.length:
            whole = boxes.box(self.operand, self.rows.extents() | columns, self.padded)
            if whole and whole.is_matrix((8, self.panel)):
                return dataclasses.replace(self, box=whole)
        too_long = max(self.rows.extents().values()) > boxes.LONGEST
        rows = self.rows.extents(tile_rows if tilewise or too_long else None)
        box = boxes.box(self.operand, rows | {last: self.panel}, self.padded)
        return dataclasses.replace(self, box=box, is_matrix=False) if box and in_panels else self

    @property
    def run(self) -> int:
        """The adjacent elements that a gathering thread can load at once."""
        last = self.columns.axes[-1]
        width = math.gcd(VECTOR_BYTES // self.dtype.itemsize, self.columns.extents()[last])
        return self.operand.run(last, width) if self.operand.ends_with(last) else 1

    @property
    def loads(self) -> int:
        """How many of them a thread has in flight. Unpacking needs registers too."""
        return 8 if self.operand.stored else min(32, 128 // (self.run * self.dtype.itemsize))

    @property
    def penalty(self) -> float:
        """Roughly how much slower than the best this stage makes a block. An estimate, not a measurement."""
        if not self.box:
            return 2 + 4 / self.run
        return 1.25 if not (self.is_matrix or self.k_major) and self.columns.length > self.panel else 1

    @property
    def _height(self) -> int:
        return self.rows.length if self.box else round_up(self.rows.length, _GATHERED_ROWS)

    @property
    def nbytes(self) -> int:
        return self._height * self.columns.length * self.dtype.itemsize

    @property
    def _copies(self) -> tuple[int, int]:
        """Along the columns and along the rows."""
        assert self.box
        return self.columns.length // self.box.shape[-1], self.rows.length // math.prod(self.box.shape[:-1])

    @property
    def copies(self) -> int:
        return math.prod(self._copies) if self.box else 0

    def buffer(self, slots: int) -> Any:
        swizzle = plgpu.SwizzleTransform(self.swizzle)
        tiled = (plgpu.TilingTransform((8, self.panel)), swizzle)
        if self.is_matrix:
            return plgpu.SMEM((slots, self._height, self.columns.length), self.dtype, transforms=tiled)
        assert self.box
        return plgpu.RefUnion(
            plgpu.SMEM((slots, *self._copies, *self.box.shape), self.dtype, transforms=(swizzle,)),
            plgpu.SMEM((slots, self._copies[0], self._height, self.panel), self.dtype, transforms=tiled),
        )

    def matrix(self, buffer: Any, slot: Any, rows: tuple[Any, int], columns: tuple[Any, int]) -> Any:
        """A ref to the `(start, size)` ranges of a slot. In panels, the columns are one panel."""
        if self.is_matrix:
            return buffer.at[slot, pl.ds(*rows), pl.ds(*columns)]
        return buffer[1].at[slot, s.div(columns[0], self.panel), pl.ds(*rows), :]

    def transfers(
        self, array: Any, buffer: Any, slot: Any, point: Point, zero: Any
    ) -> Iterator[tuple[Any, Any]]:
        """The global and the shared ref of each copy of the block at `point`."""
        assert self.box
        for panel, piece in np.ndindex(self._copies):
            at = self.columns.moved(point, panel * self.panel)
            at = self.rows.moved(at, piece * math.prod(self.box.shape[:-1]))
            shared = buffer.at[slot] if self.is_matrix else buffer[0].at[slot, panel, piece]
            yield array.at[self.box.slices(at, zero)], shared

    def gather(self, refs: Refs, buffer: Any, slot: Any, point: Point) -> None:
        """Fills a slot in chunks, so that the loads of one fit the registers."""
        most = max(self.loads * self.run * WARPGROUP, _GATHERED_ROWS * self.panel)
        heights = [n for n in (256, 128, 64, 32) if self._height % n == 0 and n * self.panel <= most]
        widths = [n for n in range(self.columns.length, 0, -self.panel) if self.columns.length % n == 0]
        shape = heights[0], next(n for n in widths if heights[0] * n <= most)
        lanes = Lanes(shape, plgpu.Layout.SMEM_GMEM_COPY(shape, self.dtype, self.swizzle))
        counts = self._height // shape[0], self.columns.length // shape[1]
        along = self.columns.axes[-1], min(self.run, lanes.width)

        def chunk(number: Any) -> None:
            top, left = map(s.mul, s.unravel(number, counts), shape)
            row, column = s.add(top, lanes.iota(0)), s.add(left, lanes.iota(1))
            at = self.rows.moved(self.columns.moved(point, column), row)
            wanted = [s.less(at[axis], limit) for axis, limit in self.limits.items()]
            wanted += [s.less(row, self.rows.length)] if self._height > self.rows.length else []
            values = self.operand.load(lanes, refs, at, self.padded, along, wanted)
            values = values if values.dtype == self.dtype else values.astype(np.float32).astype(self.dtype)
            self.matrix(buffer, slot, (top, shape[0]), (left, shape[1]))[...] = values

        s.each(math.prod(counts), chunk)
