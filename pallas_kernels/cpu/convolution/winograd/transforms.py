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
from jax.tree_util import Partial

from pallas_kernels.cpu.blocks import Blocked, Coordinates, Span
from pallas_kernels.cpu.call import Call, Kernel, named
from pallas_kernels.cpu.convolution.winograd.points import Transform
from pallas_kernels.cpu.dynamic import Dynamic, value
from pallas_kernels.cpu.fusion import epilogues
from pallas_kernels.language import loops
from pallas_kernels.language.indices import Index, Refs, indexer, int32, span, steps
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


class _Block(NamedTuple):
    """One row of `across` tiles, for some slices and all the channels, which are whole vectors of `lanes`."""

    transform: Transform
    step: int
    is_reversed: bool
    dtype: np.dtype
    lanes: int
    across: Index
    image: Span
    slices: Span
    channels: Span

    @staticmethod
    def of(tiles: Tiles, dtype: np.dtype, device: Cpu) -> "_Block":
        images, _, across, slices, points, channels = tiles.points_shape
        lanes = min(max(device.lanes(dtype), NARROWEST_VECTOR), channels)
        fitting = _BYTES_PER_PROGRAM // (across * points * round_up(channels, lanes) * dtype.itemsize)
        spans = (
            Span.tiled(Dynamic(images), None, "image"),
            Span.tiled(Dynamic(slices), Dynamic(min(max(fitting, 1), slices)), "part"),
            Span(Dynamic(channels), Dynamic(round_up(channels, lanes)), overhangs=channels % lanes != 0),
        )
        return _Block(tiles.transform, tiles.step, tiles.is_reversed, dtype, lanes, Dynamic(across), *spans)

    def points(self, tiles: Tiles) -> Blocked:
        rows, points = Span.tiled(Dynamic(tiles.counts[0]), None, "row"), Span.whole(tiles.points_shape[-2])
        return Blocked(
            (self.image, rows, Span.whole(self.across), self.slices, points, self.channels), self.dtype
        )

    def pixels(self, tiles: Tiles, dtype: np.dtype) -> Blocked:
        (_, height, width, *_), (top, left) = map(Dynamic, tiles.shape), (Dynamic(-low) for low in tiles.lows)
        rows = Span(height, tiles.side, (("row", tiles.step),), top, overhangs=True)
        columns = Span(width, Dynamic(tiles.reach(1)), (), left, overhangs=True)
        return Blocked((self.image, rows, columns, self.slices, self.channels), dtype)

    def call(
        self, name: str, tiles: Tiles, body: Partial, inputs: dict[str, Blocked], outputs: dict[str, Blocked]
    ) -> Call:
        assert self.slices.length is not None
        counts = tiles.shape[0], tiles.counts[0], cdiv(tiles.shape[3], value(self.slices.length))
        grid, lanes = tuple(map(Dynamic, counts)), max(self.lanes, NARROWEST_VECTOR)
        return Call(name, Kernel(body, named("image", "row", "part"), grid, inputs, outputs, lanes))

    def each_vector(
        self, coordinates: Coordinates, body: Callable[[Index, Index, Index | pl.Slice], None]
    ) -> None:
        """Calls `body(tile, slice, channels)`."""

        def along_channels(tile: Index, i: Index) -> None:
            loops.each(
                steps(self.channels.size, self.lanes),
                lambda j: body(tile, i, span(j * self.lanes, self.lanes)),
            )

        slices = self.slices.extent(coordinates)
        loops.each(self.across, lambda tile: loops.each(slices, functools.partial(along_channels, tile)))


def to_points(name: str, problem: Product, slot: Slot, tiles: Tiles, device: Cpu) -> Call:
    block = _Block.of(tiles, problem.accumulator, device)
    image = block.pixels(tiles, problem.array(slot).dtype)
    body = Partial(_to_points, block, image.spans[1:3])
    return block.call(name, tiles, body, {"image": image}, {"points": block.points(tiles)})


def _to_points(
    block: _Block, spans: Sequence[Span], coordinates: Coordinates, inputs: Refs, outputs: Refs, _: Refs
) -> None:
    side = block.transform.side

    def inside(along: Span, move: Index) -> jax.Array:
        places = jnp.arange(side, dtype=np.int32) + int32(along.start(coordinates) + move)
        return (places >= 0) & (places < int32(along.size))

    def transform(tile: Index, i: Index, channels: Index | pl.Slice) -> None:
        left = tile * block.step
        patch = inputs["image"][indexer(_ALL, span(left, side), i, channels)].astype(block.dtype)
        real = inside(spans[0], 0)[:, None, None] & inside(spans[1], left)[:, None]
        patch = jnp.where(real, patch, jnp.zeros_like(patch))
        points = _both_sides(block.transform.forth, jnp.flip(patch, (0, 1)) if block.is_reversed else patch)
        outputs["points"][indexer(tile, i, _ALL, channels)] = points.reshape(-1, block.lanes)

    block.each_vector(coordinates, transform)


def from_points(name: str, problem: Product, tiles: Tiles, device: Cpu) -> Call:
    block = _Block.of(tiles, problem.accumulator, device)
    inputs = {"points": block.points(tiles)}
    inputs |= {"bias": Blocked((block.image, block.channels), problem.bias.dtype)} if problem.bias else {}
    outputs = {"result": block.pixels(tiles, problem.finishing)}
    call = block.call(name, tiles, Partial(_from_points, block, problem.finishing), inputs, outputs)
    return dataclasses.replace(call, kernel=epilogues.with_outputs(call.kernel, problem.outputs))


def _from_points(
    block: _Block, finishing: np.dtype, coordinates: Coordinates, inputs: Refs, outputs: Refs, _: Refs
) -> None:
    side = block.transform.side

    def transform(tile: Index, i: Index, channels: Index | pl.Slice) -> None:
        points = inputs["points"][indexer(tile, i, _ALL, channels)].reshape(
            len(block.transform.rows), -1, block.lanes
        )
        sums = _both_sides(block.transform.back, points).astype(finishing)
        if "bias" in inputs:
            sums += inputs["bias"][indexer(channels)].astype(finishing)
        result = outputs["result"]
        result[indexer(_ALL, span(tile * side, side), i, channels)] = sums.astype(result.dtype)

    block.each_vector(coordinates, transform)


def _both_sides(
    transform: Callable[[Sequence[jax.Array]], Sequence[jax.Array]], square: jax.Array
) -> jax.Array:
    for axis in (1, 0):
        square = jnp.stack(transform(jnp.unstack(square, axis=axis)), axis)
    return square
