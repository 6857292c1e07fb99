"""The matrices that a chain keeps in scratch, and the subroutines that load, multiply and store them.

Each is a number of lines. Vectors run along a line, which is cut into panels of a partition's width.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import native
from pallas_kernels.cpu import block_product, tile_product
from pallas_kernels.cpu.block_product import Destination, Factor, Partition, Plain, Tiles
from pallas_kernels.cpu.dynamic import subroutine
from pallas_kernels.cpu.tile_product import Panels, Worker
from pallas_kernels.language import loops
from pallas_kernels.language.indices import Index, Indexer, Ref, Traced, indexer, int32, minimum, span, steps

# Of the terms that are summed in registers. So many lines of one panel stay in L1.
_RUN = 192  # Whole panels of every width.
# Copying prefetches so many lines ahead. They may lie a page apart, where the hardware's prefetcher stops.
_LINES_AHEAD = 16


class Matrix(NamedTuple):
    """A matrix in a flat ref from `start` on, with so many elements between its lines and its panels."""

    ref: Ref
    start: Index
    line: Index
    panel: Index
    width: int

    def at(self, line: Index, panel: Index, first: Index = 0, length: int | None = None) -> Indexer:
        """One line of one panel, or a part of that."""
        return indexer(span(self.start + line * self.line + panel * self.panel + first, length or self.width))


class Window(NamedTuple):
    """A matrix in a block of two dimensions: `shape` lines and elements, from `corner` on.

    If it `is_transposed`, its lines run along the block's first dimension.
    """

    ref: Ref
    corner: tuple[Index, Index]
    shape: tuple[Index, Index]
    is_transposed: bool

    def at(self, line: Index, lines: int | None, first: Index, length: int) -> Indexer:
        entries = span(self.corner[0] + line, lines), span(self.corner[1] + first, length)
        return indexer(*(entries[::-1] if self.is_transposed else entries))


def _each_line(window: Window, width: int, body: Callable[[Index, Index], None]) -> None:
    panels = steps(window.shape[1], width)
    loops.each(window.shape[0], lambda line: loops.each(panels, lambda panel: body(line, panel)))


def _each_square(window: Window, width: int, lanes: int, body: Callable[[Index, Index, Index], None]) -> None:
    """Calls `body(line, panel, first)` at the corner of each square of vectors, in the window's own order."""

    def across(vector: Index) -> None:
        panel, first = vector // (width // lanes), vector % (width // lanes) * lanes
        loops.each(steps(window.shape[0], lanes), lambda group: body(group * lanes, panel, first))

    loops.each(steps(window.shape[1], lanes), across)


@subroutine
def load(window: Window, matrix: Matrix, lanes: int) -> None:
    """Copies a window into a matrix, which must have room for whole squares of vectors."""
    width = matrix.width

    def copy_line(line: Index, panel: Index) -> None:
        values = window.ref[window.at(line, None, panel * width, width)]
        values = native.prefetch(
            values, window.ref[window.at(line + _LINES_AHEAD, None, panel * width, width)]
        )
        matrix.ref[matrix.at(line, panel)] = lax.convert_element_type(values, matrix.ref.dtype)

    def copy_square(line: Index, panel: Index, first: Index) -> None:
        square = window.ref[window.at(line, lanes, panel * width + first, lanes)]
        square = native.prefetch(
            square, window.ref[window.at(line, lanes, panel * width + first + lanes, lanes)]
        )
        # Behind the barrier, the lines share their shuffles.
        for i, values in enumerate(lax.optimization_barrier(square.astype(matrix.ref.dtype).T)):
            matrix.ref[matrix.at(line + i, panel, first, lanes)] = values

    if window.is_transposed:
        _each_square(window, width, lanes, copy_square)
    else:
        _each_line(window, width, copy_line)


@subroutine
def store(matrix: Matrix, window: Window, lanes: int) -> None:
    """Copies a matrix into a window. Past its shape that must leave the array, or be written again later."""
    width = matrix.width

    def copy_line(line: Index, panel: Index) -> None:
        values = lax.convert_element_type(matrix.ref[matrix.at(line, panel)], window.ref.dtype)
        window.ref[window.at(line, None, panel * width, width)] = values

    def copy_square(line: Index, panel: Index, first: Index) -> None:
        square = jnp.stack([matrix.ref[matrix.at(line + i, panel, first, lanes)] for i in range(lanes)])
        square = lax.optimization_barrier(square.T).astype(window.ref.dtype)
        window.ref[window.at(line, lanes, panel * width + first, lanes)] = square

    if window.is_transposed:
        _each_square(window, width, lanes, copy_square)
    else:
        _each_line(window, width, copy_line)


@subroutine
def clear(ref: Ref, length: Index, width: int) -> None:
    def clear_line(line: Index) -> None:
        ref[indexer(span(line * width, width))] = jnp.zeros(width, ref.dtype)

    loops.each(steps(length, width), clear_line)


@subroutine
def pair(matrix: Matrix, lines: Index, panels: Index, paired: Panels, parts: int) -> None:
    """Copies a matrix into the right factor of a matrix unit, in which two lines share each word."""

    def pair_lines(panel: Index, word: Index) -> None:
        first, second = (matrix.ref[matrix.at(minimum(2 * word + i, lines - 1), panel)] for i in range(2))
        both = jnp.stack([first, jnp.where(int32(2 * word + 1) < int32(lines), second, 0)])
        for plane, values in enumerate(tile_product.split(both, paired.ref.dtype, parts)):
            start = paired.start + plane * paired.plane + panel * paired.panel + word * both.size
            paired.ref[indexer(span(start, both.size))] = values.T.ravel()

    loops.each(panels, lambda panel: loops.each(steps(lines, 2), lambda word: pair_lines(panel, word)))


class Scalars(NamedTuple):
    """The factor whose elements are broadcast: a flat ref, with its strides along the lines and the sum.

    If the sum runs across its own panels, those have `width` elements and lie `panel` apart.
    """

    ref: Ref
    start: Index
    line: Index
    step: Index
    panel: Index = 0
    width: int | None = None


@subroutine
def multiply(
    partition: Partition,
    left: Scalars,
    right: Matrix,
    result: Matrix,
    shape: tuple[Index, Index],
    depth: Index,
    adds: Index,
) -> None:
    """Gives `result`, or unless `adds` is 0 adds to it, `shape` lines and panels of a product.

    The sum runs down `depth` lines of `right`. Past the last line, a partition reads and writes a few more.
    """
    width, lanes, dtype = right.width, partition.lanes, partition.dtype
    lhs = Factor(Plain(left.ref), [0], [left.step], None, [0], {}, (), dtype)
    rhs = Factor(
        Plain(right.ref), [right.start], [right.line], [lanes], [right.panel], {0: lanes}, (lanes,), dtype
    )

    def add_partition(done: Index, panel: Index, line: Index) -> None:
        here = indexer(span(result.start + panel * result.panel + line * width, partition.rows * width))
        length = Traced(native.prefetch(int32(minimum(depth - done, _RUN)), result.ref[here]))
        rows = [[left.start + (line + i) * left.line] for i in range(partition.rows)]

        def add(first: Index, place: Index, length: Index, tiles: Tiles) -> Tiles:
            moves = [place], [first * right.line]
            return block_product.along(partition, tiles, lhs, rhs.for_panel(panel), rows, length, *moves)

        def add_panel(first: Index, tiles: Tiles) -> Tiles:
            assert left.width
            return add(
                done + first,
                (done + first) // left.width * left.panel,
                minimum(length - first, left.width),
                tiles,
            )

        if left.width is None:
            tiles = add(done, done * left.step, length, partition.zeros())
        else:
            tiles = loops.strided(length, left.width, add_panel, partition.zeros())
        own: jax.Array = block_product.flattened(partition, tiles)
        result.ref[here] = lax.cond(int32(adds + done) == 0, lambda: own, lambda: result.ref[here] + own)

    def add_run(done: Index, _: None) -> None:
        loops.each(
            shape[1],
            lambda panel: loops.strided(
                shape[0], partition.rows, lambda line, _: add_partition(done, panel, line), None
            ),
        )

    loops.strided(depth, _RUN, add_run, None)


@subroutine
def multiply_tiles(
    worker: Worker,
    left: Scalars,
    right: Panels,
    result: Matrix,
    shape: tuple[Index, Index],
    depth: Index,
    adds: Index,
) -> None:
    """`multiply` on a matrix unit. The sum must run along the lines of `left`."""

    def read(line: Index, first: Index, count: int) -> jax.Array:
        place = first // left.width * left.panel + first % left.width if left.width else first
        return left.ref[indexer(span(left.start + line * left.line + place, count))]

    sums = Destination(result.ref, result.start, adds)
    worker.multiply(read, (*shape, depth), right, sums, result.panel, left.width)
