"""One kernel for each pass, in which no point ever leaves the caches.

for each block of the result, in parallel:
  for each block along k:
    take the patches to the points:            the left stage
    for each panel:
      take its weights or tiles to the points: the right stage
      for each point and partition of rows:    the matmul's micro-kernel
      after the last block, bring the sums back, and finish them
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.cpu.call import Call
from pallas_kernels.cpu.convolution.winograd import points
from pallas_kernels.cpu.convolution.winograd.layout import Layout
from pallas_kernels.cpu.matmul import micro_kernel
from pallas_kernels.cpu.matmul.micro_kernel import Tiles
from pallas_kernels.language import loops
from pallas_kernels.language.indices import Index, Refs, extent, indexer, int32, span, steps
from pallas_kernels.planning.device import NARROWEST_VECTOR
from pallas_kernels.problems.product import Slot

Line = Sequence[jax.Array]  # One row or column of a square, with some channels at each place.
Tile = Sequence[Index]  # Its image, row and column in the block.


def call(name: str, layout: Layout) -> Call:
    return Call(
        name,
        layout,
        functools.partial(_kernel, layout),
        grid=layout.grid,
        sequential=1,
        inputs=layout.inputs,
        outputs=layout.outputs,
        scratch=layout.scratch,
        lanes=max(layout.blueprint.tile.n, NARROWEST_VECTOR),
        flops=2 * layout.problem.products * layout.blueprint.batch // (3 * layout.side) ** 2,
    )


def _kernel(layout: Layout, inputs: Refs, outputs: Refs, scratch: Refs) -> None:
    block = _Block(layout, inputs, outputs, scratch)
    loops.when(isinstance(block.point.steps, int) or block.point.step < block.point.steps, block.run)


class _Block:
    """One grid point. `box`, `depth` and `columns` are the parts of its block that lie inside the arrays."""

    def __init__(self, layout: Layout, inputs: Refs, outputs: Refs, scratch: Refs) -> None:
        self.layout, self.inputs, self.outputs, self.scratch = layout, inputs, outputs, scratch
        self.point = point = layout.point([pl.program_id(axis) for axis in range(len(layout.grid))])
        self.corner = [number * size for number, size in zip(point.box, layout.box, strict=True)]
        self.box = list(map(extent, layout.tiles, self.corner, layout.box))
        self.tiles = self.box[0] * self.box[1] * self.box[2]
        self.depth = extent(layout.shape(layout.patched)[-1], point.depth * layout.depth, layout.depth)
        self.columns = extent(layout.shape(layout.tiled)[-1], point.n * layout.columns, layout.columns)
        self.transforms = points.transforms(layout.side)
        self.dtype = layout.problem.accumulator

    def run(self) -> None:
        layout = self.layout
        self._each_tile(
            lambda number, tile: self._each_width(self.depth, functools.partial(self._patch, number, tile))
        )

        def panel(i: Index) -> None:
            # Over several blocks along k, the sums of every panel are held.
            first, held = i * layout.panel_width, i if layout.steps > 1 else 0
            if layout.sums_tiles:
                self._each_tile(functools.partial(self._tile, first))
            else:
                self._windows(first)
            loops.each(layout.blueprint.batch, functools.partial(self._multiply, held))
            is_last = self.point.step == self.point.steps - 1
            loops.when(
                is_last,
                functools.partial(
                    self._write_windows if layout.sums_tiles else self._write_tiles, first, held
                ),
            )

        loops.each(steps(self.columns, layout.panel_width), panel)

    # To the points.

    def _patch(self, number: Index, tile: Tile, channel: Index) -> None:
        read = functools.partial(self._pixels, self.layout.patched, self.layout.lows, tile, channel)
        self._to_points(self.transforms.patch, read, "lhs", number, channel)

    def _tile(self, first: Index, number: Index, tile: Tile) -> None:
        def transform(column: Index) -> None:
            read = functools.partial(self._pixels, "y", (0, 0), tile, first + column)
            self._to_points(self.transforms.tile, read, "rhs", number, column)

        self._each_width(self.layout.panel_width, transform)

    def _pixels(
        self, slot: Slot, lows: Sequence[int], tile: Tile, channel: Index, i: Index, j: Index
    ) -> jax.Array:
        """With zeros for padding."""
        layout, (image, *along) = self.layout, tile
        places = [number * layout.side + move for number, move in zip(along, (i, j), strict=True)]
        values = self.inputs[slot][indexer(image, *places, span(channel, layout.width))].astype(self.dtype)
        inside = []
        for place, corner, low, size in zip(
            places, self.corner[1:], lows, layout.shape(slot)[1:3], strict=True
        ):
            coordinate = int32(corner * layout.side + place - low)
            inside += [lax.ge(coordinate, int32(0)), lax.lt(coordinate, int32(size))]
        return lax.select(functools.reduce(lax.bitwise_and, inside), values, lax.full_like(values, 0))

    def _windows(self, first: Index) -> None:
        """An input gradient has k as the weights' minor axis, so it first turns a few k of all nine taps."""
        layout, weights, lanes = self.layout, self.inputs["w"], self.layout.blueprint.tile.n

        def as_they_lie(k: Index, column: Index) -> None:
            def read(i: Index, j: Index) -> jax.Array:
                return weights[indexer(i, j, k, span(first + column, layout.width))].astype(self.dtype)

            self._to_points(self.transforms.window, read, "rhs", k, column)

        def turned(chunk: Index, column: Index) -> None:
            start, taps = chunk * lanes, self.scratch["turned"]

            def turn(tap: Index) -> None:
                i, j = tap // 3, tap % 3
                values = weights[indexer(i, j, span(first + column, layout.width), span(start, lanes))]
                taps[indexer(2 - i, 2 - j)] = values.astype(self.dtype).T

            def transform(k: Index) -> None:
                self._to_points(
                    self.transforms.window, lambda i, j: taps[indexer(i, j, k)], "rhs", start + k, column
                )

            loops.each(9, turn)
            loops.each(extent(self.depth, start, lanes), transform)

        count, body = (
            (self.depth, as_they_lie) if layout.problem.slot == "y" else (steps(self.depth, lanes), turned)
        )
        loops.each(count, lambda k: self._each_width(layout.panel_width, functools.partial(body, k)))

    def _to_points(
        self,
        transform: points.Transform,
        read: Callable[[Index, Index], jax.Array],
        stage: str,
        row: Index,
        column: Index,
    ) -> None:
        def write(i: Index, line: Line) -> None:
            for j, values in enumerate(line):
                self.scratch[stage][indexer(i * len(line) + j, row, span(column, self.layout.width))] = values

        self._both_sides(transform.forth, transform.side, len(transform.rows), read, write)

    # At the points.

    def _multiply(self, held: Index, point: Index) -> None:
        layout, lhs, rhs = self.layout, self.scratch["lhs"], self.scratch["rhs"]
        partition, lanes = layout.blueprint.partition, layout.blueprint.tile.n
        rows, terms = (self.depth, self.tiles) if layout.sums_tiles else (self.tiles, self.depth)

        def along_m(number: Index) -> None:
            first = number * partition.m

            def step(k: Index, sums: Tiles) -> Tiles:
                return micro_kernel.multiply(
                    sums,
                    lambda i, _: lhs[
                        indexer(point, *((k, first + i) if layout.sums_tiles else (first + i, k)))
                    ],
                    lambda j: rhs[indexer(point, k, span(j * lanes, lanes))],
                    shares_columns=False,
                    loads_ahead=False,
                )

            zeros = [[jnp.zeros(lanes, self.dtype)] * partition.n] * partition.m
            tiles = loops.loop(terms, step, zeros, partition.k)
            sums = lax.concatenate([tile for row in tiles for tile in row], 0).reshape(partition.m, -1)
            here = indexer(held, point, span(first, partition.m))
            if layout.steps > 1:
                sums = lax.cond(self.point.step == 0, lambda: sums, lambda: self.scratch["sums"][here] + sums)
            self.scratch["sums"][here] = sums

        loops.each(steps(rows, partition.m), along_m)

    # And back.

    def _write_tiles(self, first: Index, held: Index) -> None:
        side = self.layout.side

        def write(number: Index, tile: Tile) -> None:
            image, row, column = tile
            self._from_points(
                self.transforms.tile,
                first,
                held,
                number,
                lambda i, j: (image, row * side + i, column * side + j),
            )

        self._each_tile(write)

    def _write_windows(self, first: Index, held: Index) -> None:
        loops.each(
            self.depth,
            lambda row: self._from_points(self.transforms.window, first, held, row, lambda i, j: (i, j, row)),
        )

    def _from_points(
        self,
        transform: points.Transform,
        first: Index,
        held: Index,
        row: Index,
        place: Callable[[Index, Index], Sequence[Index]],
    ) -> None:
        problem, width, count = self.layout.problem, self.layout.width, len(transform.rows)

        def bring_back(column: Index) -> None:
            channels = span(first + column, width)

            def read(i: Index, j: Index) -> jax.Array:
                return self.scratch["sums"][indexer(held, i * count + j, row, span(column, width))]

            def write(i: Index, line: Line) -> None:
                bias = self.inputs["bias"][indexer(channels)][None] if problem.bias else None
                for name, finished in problem.finish(jnp.stack(line), bias).items():
                    for j, values in enumerate(jnp.unstack(finished)):
                        self.outputs[name][indexer(*place(i, j), channels)] = values

            self._both_sides(transform.back, count, transform.side, read, write)

        self._each_width(self.layout.panel_width, bring_back)

    # What they share.

    def _both_sides(
        self,
        transform: Callable[[Line], Line],
        before: int,
        after: int,
        read: Callable[[Index, Index], jax.Array],
        write: Callable[[Index, Line], None],
    ) -> None:
        """Down each column of a square, and then along each row. A whole square would spill the registers."""
        square = self.scratch["square"]

        def column(j: Index) -> None:
            for i, values in enumerate(transform([read(i, j) for i in range(before)])):
                square[indexer(i, j)] = values

        loops.each(before, column)
        loops.each(after, lambda i: write(i, transform([square[indexer(i, j)] for j in range(before)])))

    def _each_tile(self, body: Callable[[Index, Tile], None]) -> None:
        """The tiles inside the arrays are numbered without gaps."""
        images, rows, columns = self.box

        def along_row(image: Index, row: Index) -> None:
            loops.each(
                columns, lambda column: body((image * rows + row) * columns + column, (image, row, column))
            )

        loops.each(images, lambda image: loops.each(rows, functools.partial(along_row, image)))

    def _each_width(self, channels: Index, body: Callable[[Index], None]) -> None:
        loops.each(steps(channels, self.layout.width), lambda i: body(i * self.layout.width))
