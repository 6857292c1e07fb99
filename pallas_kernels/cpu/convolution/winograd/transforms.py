"""The two transform kernels of `apart.py`, from an image's tiles to their points and back.

for each image, row of tiles and block of slices, in parallel:
  for each tile, slice and vector of channels:
    multiply the tile by the matrix on both sides, in registers
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.cpu.call import Blocked, Call, program_id
from pallas_kernels.cpu.convolution.winograd.points import Transform
from pallas_kernels.language import loops
from pallas_kernels.language.indices import Index, Refs, indexer, int32, span
from pallas_kernels.planning.device import NARROWEST_VECTOR, Cpu
from pallas_kernels.problems import Product
from pallas_kernels.problems.geometry import cdiv, round_up
from pallas_kernels.problems.product import Slot

# A program's points, which should stay in L2 beside its part of the image.
_BYTES_PER_PROGRAM = 128 << 10
_ALL = slice(None)


class Tiles(NamedTuple):
    """How one array is cut up: it is `[images, rows, columns, slices, channels]`.

    A tile of it starts every `step` positions from `-lows`, and `transform` takes each side to the points.
    """

    shape: tuple[int, ...]
    transform: Transform
    counts: tuple[int, ...]
    step: int
    lows: tuple[int, ...] = (0, 0)
    is_reversed: bool = False

    @property
    def side(self) -> int:
        return self.transform.side

    @property
    def points_shape(self) -> tuple[int, ...]:
        images, _, _, slices, channels = self.shape
        return images, *self.counts, slices, len(self.transform.rows) ** 2, channels

    def reach(self, axis: int) -> int:
        """The positions that the tiles cover along the rows (0) or the columns (1)."""
        return (self.counts[axis] - 1) * self.step + self.side


@dataclasses.dataclass(frozen=True)
class _Block:
    """One row of tiles, for `slices` slices and all `channels`, which are whole vectors of `lanes`."""

    tiles: Tiles
    slices: int
    channels: int
    lanes: int

    @staticmethod
    def of(tiles: Tiles, dtype: np.dtype, device: Cpu) -> "_Block":
        _, _, across, slices, points, channels = tiles.points_shape
        lanes = min(max(device.lanes(dtype), NARROWEST_VECTOR), channels)
        channels = round_up(channels, lanes)
        fitting = _BYTES_PER_PROGRAM // (across * points * channels * dtype.itemsize)
        return _Block(tiles, min(max(fitting, 1), slices), channels, lanes)

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.tiles.shape[0], self.tiles.counts[0], cdiv(self.tiles.shape[3], self.slices)

    def points(self, dtype: np.dtype) -> Blocked:
        _, _, across, _, points, _ = self.tiles.points_shape
        block = (None, None, across, self.slices, points, self.channels)
        return Blocked(
            self.tiles.points_shape,
            dtype,
            pl.BlockSpec(block, lambda image, row, part: (image, row, 0, part, 0, 0)),
        )

    def each_vector(self, body: Callable[[Index, Index, Index | pl.Slice], None]) -> None:
        """Calls `body(tile, slice, channels)`."""

        def along_channels(tile: Index, i: Index) -> None:
            loops.each(self.channels // self.lanes, lambda j: body(tile, i, span(j * self.lanes, self.lanes)))

        loops.each(
            self.tiles.counts[1],
            lambda tile: loops.each(self.slices, functools.partial(along_channels, tile)),
        )


def to_points(name: str, problem: Product, slot: Slot, tiles: Tiles, device: Cpu) -> Call:
    block = _Block.of(tiles, problem.accumulator, device)

    def kernel(inputs: Refs, outputs: Refs, _: Refs) -> None:
        top = program_id(1) * tiles.step

        def inside(axis: int, start: Index) -> jax.Array:
            places = jnp.arange(tiles.side, dtype=np.int32) + int32(start - tiles.lows[axis])
            return (places >= 0) & (places < tiles.shape[1 + axis])

        def transform(tile: Index, i: Index, channels: Index | pl.Slice) -> None:
            left = tile * tiles.step
            patch = inputs["image"][indexer(0, _ALL, span(left, tiles.side), i, channels)]
            patch = patch.astype(problem.accumulator)
            real = inside(0, top)[:, None, None] & inside(1, left)[:, None]
            patch = jnp.where(real, patch, jnp.zeros_like(patch))
            points = _both_sides(
                tiles.transform.forth, jnp.flip(patch, (0, 1)) if tiles.is_reversed else patch
            )
            outputs["points"][indexer(tile, i, _ALL, channels)] = points.reshape(-1, block.lanes)

        block.each_vector(transform)

    def element(axis: int, length: int, end: int, low: int = 0) -> pl.Element:
        return pl.Element(length, (max(low, 0), max(end - low - tiles.shape[axis], 0)))

    top_crop, left_crop = (max(-low, 0) for low in tiles.lows)
    patches = pl.BlockSpec(
        [
            pl.Element(1),
            element(1, tiles.side, tiles.reach(0), tiles.lows[0]),
            element(2, tiles.reach(1), tiles.reach(1), tiles.lows[1]),
            element(3, block.slices, block.grid[2] * block.slices),
            element(4, block.channels, block.channels),
        ],
        lambda image, row, part: (image, row * tiles.step + top_crop, left_crop, part * block.slices, 0),
    )
    inputs = {"image": Blocked(tiles.shape, problem.array(slot).dtype, patches)}
    outputs = {"points": block.points(problem.accumulator)}
    return Call(name, problem, kernel, block.grid, inputs, outputs, max(block.lanes, NARROWEST_VECTOR))


def from_points(name: str, problem: Product, tiles: Tiles, device: Cpu) -> Call:
    block = _Block.of(tiles, problem.accumulator, device)

    def kernel(inputs: Refs, outputs: Refs, _: Refs) -> None:
        def transform(tile: Index, i: Index, channels: Index | pl.Slice) -> None:
            points = inputs["points"][indexer(tile, i, _ALL, channels)]
            sums = _both_sides(
                tiles.transform.back, points.reshape(len(tiles.transform.rows), -1, block.lanes)
            )
            bias = inputs["bias"][indexer(channels)] if problem.bias else None
            for name, values in problem.finish(sums, bias).items():
                outputs[name][indexer(0, _ALL, span(tile * tiles.side, tiles.side), i, channels)] = values

        block.each_vector(transform)

    inputs = {"points": block.points(problem.accumulator)}
    if problem.bias:
        by_image = pl.BlockSpec((None, block.channels), lambda image, row, part: (image, 0))
        inputs["bias"] = Blocked((tiles.shape[0], tiles.shape[-1]), problem.bias.dtype, by_image)
    shape = (1, tiles.side, tiles.reach(1), block.slices, block.channels)
    rows = pl.BlockSpec(shape, lambda image, row, part: (image, row, 0, part, 0))
    outputs = {name: Blocked(tiles.shape, array.dtype, rows) for name, array in problem.results.items()}
    return Call(name, problem, kernel, block.grid, inputs, outputs, max(block.lanes, NARROWEST_VECTOR))


def _both_sides(
    transform: Callable[[Sequence[jax.Array]], Sequence[jax.Array]], square: jax.Array
) -> jax.Array:
    for axis in (1, 0):
        square = jnp.stack(transform(jnp.unstack(square, axis=axis)), axis)
    return square
