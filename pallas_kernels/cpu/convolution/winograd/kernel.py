"""One kernel for each pass, in which no point ever leaves the caches.

for each block of the result, in parallel:
  for each block along k:
    take the patches to the points:            the left stage
    for each panel:
      take its weights or tiles to the points: the right stage
      for each point and partition of rows:    the block product
      after the last block, bring the sums back, and finish them
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.tree_util import Partial

from pallas_kernels.cpu.block_product import Destination, Factor, Listed, Partition, Plain, block_product, put
from pallas_kernels.cpu.blocks import Blocked, Coordinates, Span
from pallas_kernels.cpu.call import Call, Kernel
from pallas_kernels.cpu.convolution.winograd import points
from pallas_kernels.cpu.convolution.winograd.layout import Layout
from pallas_kernels.cpu.dynamic import Dynamic
from pallas_kernels.cpu.fusion import epilogues
from pallas_kernels.language import loops
from pallas_kernels.language.indices import (
    Index,
    Refs,
    Traced,
    extent,
    indexer,
    int32,
    minimum,
    span,
    steps,
    unravel,
)
from pallas_kernels.planning.device import NARROWEST_VECTOR
from pallas_kernels.problems import dtypes
from pallas_kernels.problems.geometry import round_up
from pallas_kernels.problems.product import Slot

Line = Sequence[jax.Array]  # One row or column of a square, with some channels at each place.
Tile = Sequence[Index]  # Its image, row and column in the block.

_BOX = "image", "row", "column"


class _Schedule(NamedTuple):
    """What the kernel knows of a `Layout`.

    Attributes:
      spans: how the blocks cut the tiles, the depth and n.
      images: for the patches and any tiles that are read, the name of the operand and its spans.
      strides: those of the stages and the sums, which are flat. The last axis of each is left out.
      boxes, steps: the boxes in all, and the blocks along k that a program adds up at most.
    """

    slot: Slot
    side: int
    width: int
    partition: Partition
    spans: Sequence[Span]
    images: Sequence[tuple[str, Sequence[Span]]]
    strides: Mapping[str, Sequence[Index]]
    boxes: Index
    steps: Index
    finishing: np.dtype


def call(name: str, layout: Layout) -> Call:
    """The kernel's call for a layout. With k split, each output is a stack of partial results."""
    problem, blueprint, side = layout.problem, layout.blueprint, layout.side
    (*_, all_depth), (*sizes, all_columns) = layout.shape(layout.patched), layout.shape(layout.tiled)
    tiles = list(map(Span.tiled, map(Dynamic, layout.tiles), map(Dynamic, layout.box), _BOX))
    depth = Span.tiled(Dynamic(all_depth), Dynamic(layout.depth), "depth")
    n = Span.tiled(Dynamic(all_columns), Dynamic(layout.columns), "n", all_columns % layout.panel_width != 0)

    def in_chunks(chunk: int) -> Span:
        is_ragged = all_depth % chunk != 0 or layout.depth % chunk != 0
        return depth._replace(length=Dynamic(round_up(layout.depth, chunk)), overhangs=is_ragged)

    def images(slot: Slot, reach: int, lows: Sequence[int], channels: Span) -> tuple[str, tuple[Span, ...]]:
        """The name and spans of an image operand, of which each tile reads `reach` positions."""
        spatial = [
            Span(
                Dynamic(size),
                Dynamic((count - 1) * side + reach),
                ((axis, Dynamic(count * side)),),
                Dynamic(-low),
                overhangs=True,
            )
            for size, count, axis, low in zip(
                layout.shape(slot)[1:3], layout.box[1:], _BOX[1:], lows, strict=True
            )
        ]
        return slot, (tiles[0], *spatial, channels)

    read = [images(layout.patched, side + 2, layout.lows, in_chunks(layout.width))]
    read += [images("y", side, (0, 0), n)] if layout.sums_tiles else []
    inputs = {slot: Blocked(spans, getattr(problem, slot).dtype) for slot, spans in read}
    grid, taps = tuple(map(Dynamic, layout.grid)), (Span.whole(3), Span.whole(3))
    written: tuple[Span, ...]
    if layout.sums_tiles:
        written = Span.tiled(grid[0], None, "split"), *taps, depth, n
    else:
        channels = (depth, n) if problem.slot == "y" else (n, in_chunks(blueprint.tile.n))
        inputs["w"] = Blocked((*taps, *channels), problem.w.dtype)
        inputs |= {"bias": Blocked((n,), problem.bias.dtype)} if problem.bias else {}
        lengths = [Dynamic(count * side) for count in layout.box[1:]]
        written = tiles[0], *map(Span.tiled, map(Dynamic, sizes[1:]), lengths, _BOX[1:], (True, True)), n
    scratch = {
        "rows": Blocked.whole([Dynamic(blueprint.partition.m), 1], dtypes.INT32),
        "segments": Blocked.whole([1, 4], dtypes.INT32),
    }
    strides = {}
    for buffer, array in layout.scratch.items():
        is_flat = buffer in ("lhs", "rhs", "sums")
        scratch[buffer] = Blocked.whole([Dynamic(array.size)] if is_flat else array.shape, array.dtype)
        if is_flat:
            *outer, rows = (math.prod(array.shape[axis:]) for axis in range(1, len(array.shape)))
            strides[buffer] = [*map(Dynamic, outer), Dynamic(rows) if buffer == "lhs" else rows]
    strides["sums"][0] = Dynamic(layout.scratch["sums"].size // layout.panels * (layout.steps > 1))
    partition = Partition(
        blueprint.partition.m,
        blueprint.partition.n,
        blueprint.tile.n,
        problem.accumulator,
        1,
        blueprint.partition.k,
    )
    schedule = _Schedule(
        problem.slot,
        side,
        layout.width,
        partition,
        [*tiles, depth, n],
        read,
        strides,
        Dynamic(math.prod(layout.boxes)),
        grid[-1],
        problem.finishing,
    )
    kernel = Kernel(
        Partial(_kernel, schedule),
        Partial(
            _locate, list(map(Dynamic, layout.boxes)) if layout.sums_tiles else None, schedule.boxes, grid[-1]
        ),
        grid,
        inputs,
        outputs={"result": Blocked(written, problem.finishing)},
        lanes=max(blueprint.tile.n, NARROWEST_VECTOR),
        scratch=scratch,
        sequential=1,
    )
    kernel = epilogues.with_outputs(kernel, problem.outputs)
    return Call(name, kernel, flops=2 * problem.products * blueprint.batch // (3 * side) ** 2)


def _locate(summed: Sequence[Index] | None, boxes: Index, steps: Index, ids: Sequence[Traced]) -> Coordinates:
    """A grid point's coordinates. A weight gradient's programs walk boxes, in an array of shape `summed`."""
    *along_m, n, step = ids
    if summed is None:
        return {**dict(zip(_BOX, along_m, strict=True)), "depth": step, "n": n, "step": step}
    split, depth = along_m
    box = unravel(minimum(split * steps + step, boxes - 1), summed)
    return {**dict(zip(_BOX, box, strict=True)), "split": split, "depth": depth, "n": n, "step": step}


def _kernel(layout: _Schedule, coordinates: Coordinates, inputs: Refs, outputs: Refs, scratch: Refs) -> None:
    block = _Block(layout, coordinates, inputs, outputs, scratch)
    loops.when(not block.sums_tiles or block.step < block.steps, block.run)


class _Block:
    """One grid point. `box`, `depth` and `columns` are the parts of its block that lie inside the arrays."""

    def __init__(
        self, layout: _Schedule, coordinates: Coordinates, inputs: Refs, outputs: Refs, scratch: Refs
    ) -> None:
        self.layout, self.inputs, self.outputs, self.scratch = layout, inputs, outputs, scratch
        self.coordinates, self.sums_tiles = coordinates, layout.slot == "w"
        *self.box, self.depth, self.columns = (along.extent(coordinates) for along in layout.spans)
        self.tiles = self.box[0] * self.box[1] * self.box[2]
        self.step, self.steps = coordinates["step"], layout.steps
        if self.sums_tiles:
            self.steps = extent(layout.boxes, coordinates["split"] * layout.steps, layout.steps)
        self.transforms, self.dtype = points.transforms(layout.side), layout.partition.dtype
        self.panel_width = layout.partition.row_length

    def _place(self, buffer: str, *places: Index) -> Index:
        """The offset of an element in a flat buffer."""
        return sum(
            place * stride for place, stride in zip(places, [*self.layout.strides[buffer], 1], strict=True)
        )

    def run(self) -> None:
        layout = self.layout
        down, terms = (1, self.tiles) if self.sums_tiles else (layout.strides["lhs"][1], self.depth)
        for row in range(layout.partition.rows):
            put(self.scratch["rows"], row, [row * down])
        put(self.scratch["segments"], 0, [terms, 0, 0, 0])
        self._each_tile(
            lambda number, tile: self._each_width(self.depth, functools.partial(self._patch, number, tile))
        )

        def panel(i: Index) -> None:
            first, held = i * self.panel_width, i
            if self.sums_tiles:
                self._each_tile(functools.partial(self._tile, first))
            else:
                self._windows(first)
            loops.each((layout.side + 2) ** 2, functools.partial(self._multiply, held))
            is_last = self.step == self.steps - 1
            loops.when(
                is_last,
                functools.partial(self._write_windows if self.sums_tiles else self._write_tiles, first, held),
            )

        loops.each(steps(self.columns, self.panel_width), panel)

    # To the points.

    def _patch(self, number: Index, tile: Tile, channel: Index) -> None:
        read = functools.partial(self._pixels, *self.layout.images[0], tile, channel)
        self._to_points(self.transforms.patch, read, "lhs", number, channel)

    def _tile(self, first: Index, number: Index, tile: Tile) -> None:
        def transform(column: Index) -> None:
            read = functools.partial(self._pixels, *self.layout.images[1], tile, first + column)
            self._to_points(self.transforms.tile, read, "rhs", number, column)

        self._each_width(self.panel_width, transform)

    def _pixels(
        self, slot: str, spans: Sequence[Span], tile: Tile, channel: Index, i: Index, j: Index
    ) -> jax.Array:
        """Reads some channels of pixel `(i, j)` of a tile, with zeros for padding."""
        layout, (image, *along) = self.layout, tile
        places = [number * layout.side + move for number, move in zip(along, (i, j), strict=True)]
        values = self.inputs[slot][indexer(image, *places, span(channel, layout.width))].astype(self.dtype)
        inside = []
        for place, across in zip(places, spans[1:3], strict=True):
            coordinate = int32(across.start(self.coordinates) + place)
            inside += [lax.ge(coordinate, int32(0)), lax.lt(coordinate, int32(across.size))]
        return lax.select(functools.reduce(lax.bitwise_and, inside), values, lax.full_like(values, 0))

    def _windows(self, first: Index) -> None:
        """Takes a panel's weights to the points, in the right stage.

        An input gradient has k as the weights' minor axis, so it first transposes a few k of all nine taps.
        """
        layout, weights, lanes = self.layout, self.inputs["w"], self.layout.partition.lanes

        def as_they_lie(k: Index, column: Index) -> None:
            def read(i: Index, j: Index) -> jax.Array:
                return weights[indexer(i, j, k, span(first + column, layout.width))].astype(self.dtype)

            self._to_points(self.transforms.window, read, "rhs", k, column)

        def transposed(chunk: Index, column: Index) -> None:
            start, taps = chunk * lanes, self.scratch["transposed"]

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
            (self.depth, as_they_lie) if layout.slot == "y" else (steps(self.depth, lanes), transposed)
        )
        loops.each(count, lambda k: self._each_width(self.panel_width, functools.partial(body, k)))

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
                start = self._place(stage, i * len(line) + j, row, column)
                self.scratch[stage][indexer(span(start, self.layout.width))] = values

        self._both_sides(transform.forth, transform.side, len(transform.rows), read, write)

    # At the points.

    def _multiply(self, held: Index, point: Index) -> None:
        partition, lanes, (_, pitch) = (
            self.layout.partition,
            self.layout.partition.lanes,
            self.layout.strides["lhs"],
        )
        left, right = (self._place(stage, point, 0, 0) for stage in ("lhs", "rhs"))
        rhs = Factor(
            Plain(self.scratch["rhs"]),
            [right],
            [self.panel_width],
            [lanes],
            [0],
            {0: lanes},
            (lanes,),
            self.dtype,
        )
        down, along = (1, pitch) if self.sums_tiles else (pitch, 1)
        lists = Listed(self.scratch["rows"], 0, partition.rows), Listed(self.scratch["segments"], 0, 1)

        def along_m(number: Index) -> None:
            first = number * partition.rows
            lhs = Factor(
                Plain(self.scratch["lhs"]), [left + first * down], [along], None, [0], {}, (), self.dtype
            )
            sums = Destination(self.scratch["sums"], self._place("sums", held, point, first, 0), self.step)
            block_product(partition, lhs, rhs, *lists, 1, 1, sums)

        loops.each(steps(self.depth if self.sums_tiles else self.tiles, partition.rows), along_m)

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
        layout, width, count = self.layout, self.layout.width, len(transform.rows)
        result = self.outputs["result"]

        def bring_back(column: Index) -> None:
            channels = span(first + column, width)

            def read(i: Index, j: Index) -> jax.Array:
                return self.scratch["sums"][
                    indexer(span(self._place("sums", held, i * count + j, row, column), width))
                ]

            def write(i: Index, line: Line) -> None:
                for j, sums in enumerate(line):
                    sums = sums.astype(layout.finishing)
                    if "bias" in self.inputs:
                        sums += self.inputs["bias"][indexer(channels)].astype(layout.finishing)
                    result[indexer(*place(i, j), channels)] = sums.astype(result.dtype)

            self._both_sides(transform.back, count, transform.side, read, write)

        self._each_width(self.panel_width, bring_back)

    # What they share.

    def _both_sides(
        self,
        transform: Callable[[Line], Line],
        before: int,
        after: int,
        read: Callable[[Index, Index], jax.Array],
        write: Callable[[Index, Line], None],
    ) -> None:
        """Transforms a square's columns, and then its rows. All of it at once would spill the registers."""
        square = self.scratch["square"]

        def column(j: Index) -> None:
            for i, values in enumerate(transform([read(i, j) for i in range(before)])):
                square[indexer(i, j)] = values

        loops.each(before, column)
        loops.each(after, lambda i: write(i, transform([square[indexer(i, j)] for j in range(before)])))

    def _each_tile(self, body: Callable[[Index, Tile], None]) -> None:
        """Calls `body(number, tile)` for each tile inside the arrays. They are numbered without gaps."""
        images, rows, columns = self.box

        def along_row(image: Index, row: Index) -> None:
            loops.each(
                columns, lambda column: body((image * rows + row) * columns + column, (image, row, column))
            )

        loops.each(images, lambda image: loops.each(rows, functools.partial(along_row, image)))

    def _each_width(self, channels: Index, body: Callable[[Index], None]) -> None:
        loops.each(steps(channels, self.layout.width), lambda i: body(i * self.layout.width))
