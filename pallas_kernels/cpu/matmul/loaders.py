"""How the main loop reads its operands: packed into a stage, or where they lie."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import native
from pallas_kernels.cpu import tile_product
from pallas_kernels.cpu.block_product import Factor, Place, Source
from pallas_kernels.cpu.dynamic import subroutine
from pallas_kernels.cpu.matmul.schedule import Grid, Operand, Point, Position, Schedule, Strip, index
from pallas_kernels.cpu.matmul.stages import COLUMN, PANEL, PART, WORD
from pallas_kernels.language import loops
from pallas_kernels.language.indices import (
    Condition,
    Index,
    Int32,
    Ref,
    indexer,
    int32,
    is_known,
    span,
    steps,
)
from pallas_kernels.problems import dtypes
from pallas_kernels.problems.geometry import MAX_AXIS

# Packing prefetches so far ahead. Its short loops leave the hardware's own prefetcher behind.
_ROWS_AHEAD = 16


class Loader(NamedTuple):
    """Finds tiles in `source`, each of whose dimensions is `origin + sum(axis * factor)`."""

    schedule: Schedule
    operand: Operand
    source: Source
    dims: Sequence[tuple[Index, Sequence[tuple[str, Index]]]]

    @staticmethod
    def of(schedule: Schedule, operand: Operand, source: Source, point: Point) -> "Loader":
        """The loader for `source`, which is the operand's block, or its flat stage."""
        if not operand.strips:
            dims = [(point.shift(each) + each.origin, each.terms) for each in operand.dimensions]
            return Loader(schedule, operand, source, dims)
        shifts = [point.shift(each) if operand.holds_shifts else 0 for each in operand.dimensions]
        origin = sum((shifts[strip.dim] + strip.origin) * strip.stride for strip in operand.strips)
        terms = [(axis, strip.stride * factor) for strip in operand.strips for axis, factor in strip.terms]
        # A step that no stage could hold is never taken, since its axis has blocks of one.
        terms = [
            (axis, 0 if isinstance(step, int) and abs(step) > MAX_AXIS else step) for axis, step in terms
        ]
        return Loader(schedule, operand, source, [(origin, terms)])

    def move(self, by: Position) -> Place:
        return [index(0, terms, by) for _, terms in self.dims]

    def along_k(self, tiles: Mapping[str, Index]) -> Place:
        """The move by so many tiles along the summed axes."""
        grid = self.schedule.grid
        words = {WORD: tiles[grid.k[-1]]} if grid.k[-1] in tiles else {}
        return self.move({axis: count * grid.axes[axis].unit for axis, count in tiles.items()} | words)

    def factor(self, element: Index, panel: Index) -> Factor:
        """The block product's `Factor` for one panel of one batch element."""
        schedule, grid = self.schedule, self.schedule.grid
        lengths = dict.fromkeys((grid.k[-1], PART), schedule.depth) if schedule.depth > 1 else {}
        lengths |= dict.fromkeys((schedule.lane_axis, COLUMN), schedule.partition.lanes)
        sliced = [(i, axis) for i, (_, terms) in enumerate(self.dims) for axis, _ in terms if axis in lengths]
        shape = tuple(lengths[axis] for _, axis in sliced)
        has_columns = any(axis in (grid.n, COLUMN) for _, terms in self.dims for axis, _ in terms)
        # A static number of columns is too few to look ahead in.
        is_wide = has_columns and schedule.lane_axis == grid.n and not isinstance(grid.axes[grid.n].size, int)
        corner = {axis: element * grid.axes[axis].unit for axis in grid.batch[-1:]}
        corner |= {PANEL: panel, grid.n: panel * schedule.panel_width}
        return Factor(
            self.source,
            start=[index(origin, terms, corner) for origin, terms in self.dims],
            stride=self.along_k({grid.k[-1]: 1}),
            across=self.move(dict.fromkeys((grid.n, COLUMN), grid.axes[grid.n].unit))
            if has_columns
            else None,
            beyond=self.move({PANEL: 1, grid.n: schedule.panel_width}),
            lengths={i: math.prod(shape) if self.operand.strips else lengths[axis] for i, axis in sliced},
            shape=shape,
            dtype=self.operand.dtype,
            is_cold=is_wide and not self.operand.strips,
            is_ragged=self.operand.is_ragged_window,
        )


def is_new(grid: Grid, operand: Operand, point: Point) -> Condition:
    """Whether the stage does not hold this point's block yet."""
    if operand.holds_shifts:
        return point.coordinates["phase"] == 0
    if is_known(operand.is_kept, 0):
        return point.has_terms
    follows = native.follows(
        grid.parallel_axes([axis for each in operand.dimensions for axis, _ in each.terms])
    )
    return lax.bitwise_and(point.has_terms, lax.bitwise_not(lax.bitwise_and(follows, operand.is_kept > 0)))


class _Edge(NamedTuple):
    """A block's place on a dimension of `size`: it starts at `corner`, and its stride phase `shift` later."""

    corner: Index
    size: Index
    shift: Index
    needs_zeros: bool

    def has(self, place: Int32) -> jax.Array:
        """Whether places in the block lie inside the array. Unsigned, a negative one is too large."""
        pair = lax.add(place, int32(self.corner)), int32(self.size)
        return lax.lt(*(lax.convert_element_type(each, np.uint32) for each in pair))


def pack(grid: Grid, operand: Operand, source: Source, stage: Ref, point: Point) -> None:
    """Copies a block into its stage, in the operand's memory order, with zeros for padding."""
    edges = [
        _Edge(
            each.span.start(point.coordinates),
            each.span.size,
            0 if operand.holds_shifts else point.shift(each),
            each.needs_zeros,
        )
        if each.needs_zeros or each.shift or i in operand.checked
        else _Edge(0, 0, 0, False)
        for i, each in enumerate(operand.dimensions)
    ]
    strips = [
        strip._replace(extent=strip.needed(grid, point.extents), terms=(), origin=0)
        for strip in operand.strips
    ]
    _pack(
        strips, edges, operand.checked, source, stage, operand.parts, operand.size if operand.parts > 1 else 0
    )


@subroutine
def _pack(
    strips: Sequence[Strip],
    edges: Sequence[_Edge],
    checked: Sequence[int],
    source: Source,
    stage: Ref,
    parts: int,
    plane: Index,
) -> None:
    order = sorted(range(len(strips)), key=lambda i: (strips[i].dim, -strips[i].step))
    counts = [strip.extent if strip.chunk == 1 else steps(strip.extent, strip.chunk) for strip in strips]
    # Whether a place exists is asked just outside the innermost loop, unless that loop changes the answer.
    asked_at = len(strips) - (strips[order[-1]].dim not in checked)

    # The innermost loop over rows, as opposed to along them.
    rows = next(
        (
            strips[i]
            for i in reversed(order)
            if strips[i].dim != strips[order[-1]].dim and not is_known(counts[i], 1)
        ),
        None,
    )

    def walk(places: Mapping[int, Index], is_zeros: bool | None) -> None:
        starts = [edge.shift for edge in edges]
        for i, place in places.items() if len(places) >= asked_at else ():
            starts[strips[i].dim] += place * strips[i].step
        if len(places) == asked_at and is_zeros is None:
            exists = functools.reduce(lax.bitwise_and, [edges[i].has(int32(starts[i])) for i in checked])
            pads = any(edges[i].needs_zeros for i in checked)
            lax.cond(exists, lambda: walk(places, False), lambda: walk(places, True) if pads else None)
        elif len(places) < len(strips):
            i = order[len(places)]
            loops.each(counts[i], lambda number: walk({**places, i: number * strips[i].chunk}, is_zeros))
        else:
            size = math.prod(strip.chunk for strip in strips)
            dtype = dtypes.FLOAT32 if parts > 1 else stage.dtype
            piece = lax.full((size,), 0, dtype) if is_zeros else _chunk(strips, edges, source, starts, dtype)
            if rows and not is_zeros:
                ahead = list(starts)
                ahead[rows.dim] += min(max(_ROWS_AHEAD, rows.chunk) * rows.step, MAX_AXIS)
                for corner, lengths in _reads(strips, ahead):
                    piece = source.prefetch(piece, corner, lengths)
            first = sum(place * strips[i].stride for i, place in places.items())
            for number, values in enumerate(tile_product.split(piece, stage.dtype, parts)):
                _store(strips, stage, first + number * plane, values)

    walk({}, None if checked else False)


def _reads(strips: Sequence[Strip], starts: Sequence[Index]) -> list[tuple[Place, dict[int, int]]]:
    """The reads that make a chunk: one, or one for each element of a strip that has gaps."""
    lengths, places = dict[int, int](), [list(starts)]
    for strip in reversed([strip for strip in strips if strip.chunk > 1]):
        if strip.step == lengths.get(strip.dim, 1):
            lengths[strip.dim] = strip.step * strip.chunk
        else:
            (only,), dim = places, strip.dim
            places = [[*only[:dim], only[dim] + i * strip.step, *only[dim + 1 :]] for i in range(strip.chunk)]
    return [(place, lengths) for place in places]


def _chunk(
    strips: Sequence[Strip], edges: Sequence[_Edge], source: Source, starts: Sequence[Index], dtype: np.dtype
) -> jax.Array:
    """Reads one chunk of each strip, in the stage's order. It is flat, so short rows share vectors."""
    chunked = [strip for strip in strips if strip.chunk > 1]
    order = sorted(range(len(chunked)), key=lambda i: (chunked[i].dim, -chunked[i].step))  # In memory.
    shape, reads = [chunked[i].chunk for i in order], [source.read(*read) for read in _reads(strips, starts)]
    piece = lax.convert_element_type(jnp.stack(reads) if reads[1:] else reads[0], dtype).ravel()
    for dim in sorted({strip.dim for strip in chunked if edges[strip.dim].needs_zeros}):
        moves = (
            lax.broadcasted_iota(np.int32, shape, axis).ravel() * np.int32(chunked[i].step)
            for axis, i in enumerate(order)
            if chunked[i].dim == dim
        )
        places = functools.reduce(lax.add, moves, int32(starts[dim]))
        piece = lax.select(edges[dim].has(places), piece, lax.full_like(piece, 0))
    if (
        len(chunked) == 3 and shape[-1] * dtype.itemsize == 4
    ):  # Whole words move, which takes fewer and cheaper shuffles.
        words = lax.bitcast_convert_type(piece.reshape(*shape), np.int32)
        return lax.bitcast_convert_type(words.T.ravel(), dtype).ravel()
    return piece if order == sorted(order) else piece.reshape(shape).transpose(np.argsort(order)).ravel()


def _store(strips: Sequence[Strip], stage: Ref, first: Index, piece: jax.Array) -> None:
    """Stores a chunk in the stage from `first` on, in as few rows as the strides allow."""
    chunked, length = [strip for strip in strips if strip.chunk > 1], 1
    while chunked and is_known(chunked[-1].stride, length):
        length *= chunked.pop().chunk
    moves = itertools.product(*([strip.stride * i for i in range(strip.chunk)] for strip in chunked))
    # Behind the barrier, the rows of a transpose share their shuffles.
    rows = jnp.split(lax.optimization_barrier(piece), piece.size // length) if chunked else [piece]
    for move, values in zip(moves, rows, strict=True):
        stage[indexer(span(sum(move, first), length))] = values
