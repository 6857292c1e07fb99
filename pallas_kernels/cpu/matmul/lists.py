"""The lists that the block product reads: where a block's rows start, and its segments along k."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from jax import lax

from pallas_kernels.cpu import block_product
from pallas_kernels.cpu.blocks import Blocked
from pallas_kernels.cpu.dynamic import Dynamic
from pallas_kernels.cpu.matmul.loaders import Loader
from pallas_kernels.cpu.matmul.schedule import Grid, Point, Position, Schedule, index
from pallas_kernels.cpu.matmul.tiling import Tiling
from pallas_kernels.language import loops
from pallas_kernels.language.indices import (
    Index,
    Int32,
    Refs,
    Traced,
    indexer,
    int32,
    maximum,
    minimum,
    steps,
)
from pallas_kernels.problems import dtypes

Carry = TypeVar("Carry")


def scratch(tiling: Tiling, schedule: Schedule) -> dict[str, Blocked]:
    """The scratch for the lists. Rows have their "positions" listed too, if m has several axes."""
    left, right = (
        1 if operand.strips else len(operand.dimensions) for operand in (schedule.lhs, schedule.rhs)
    )
    m, shapes = schedule.grid.m, dict[str, list[Index]]()
    if not schedule.is_short:
        shapes |= {"segments": [Dynamic(tiling.segments), 2 + left + right], "count": [1]}
    if not (tiling.is_short or tiling.sliding_axis):
        rows = Dynamic(tiling.volume(m) + schedule.partition.rows)
        shapes["rows"] = [rows, left]
        shapes |= {"positions": [rows, len(m)]} if len(m) > 1 else {}
    return {name: Blocked.whole(shape, dtypes.INT32) for name, shape in shapes.items()}


def walk(point: Point, axes: Sequence[str], body: Callable[[Position, Carry], Carry], carry: Carry) -> Carry:
    """Loops over a block's positions on some axes, passing `carry` through `body`."""

    def inside(outer: Position, carry: Carry) -> Carry:
        if len(outer) == len(axes):
            return body(outer, carry)
        axis = axes[len(outer)]
        return loops.loop(point.extents[axis], lambda i, carry: inside({**outer, axis: i}, carry), carry)

    return inside({}, carry)


def tiles(grid: Grid, point: Point, axis: str) -> Index:
    unit = grid.axes[axis].unit
    return point.extents[axis] if unit == 1 else steps(point.extents[axis], unit)


def list_rows(
    schedule: Schedule, point: Point, lhs: Loader, scratch: Refs
) -> tuple[Index, Callable[[Index], Position]]:
    """Lists where the block's rows start. Gives their number, and a function from a row to its position.

    The last row is repeated to fill a partition.
    """
    m, positions = schedule.grid.m, scratch.get("positions")

    def put(position: Position, number: Int32) -> Int32:
        block_product.put(scratch["rows"], Traced(number), lhs.move(position))
        if positions is not None:
            block_product.put(positions, Traced(number), [position[axis] for axis in m])
        return int32(Traced(number) + 1)

    def look_up(row: Index) -> Position:
        if positions is None:
            return dict.fromkeys(m, row)
        return {axis: Traced(positions[indexer(row, i)]) for i, axis in enumerate(m)}

    count, last = walk(point, m, put, int32(0)), {axis: point.extents[axis] - 1 for axis in m}
    loops.loop(schedule.partition.rows - 1, lambda _, number: put(last, number), count)
    return Traced(count), look_up


def list_segments(
    schedule: Schedule,
    point: Point,
    lhs: Loader,
    rhs: Loader,
    scratch: Refs,
    rows: Callable[[Index], Position] | None = None,
) -> None:
    """Lists the segments: pieces of the innermost summed axis. Given `rows`, it may leave out padding."""
    *outer, inner = schedule.grid.k
    unit, positions = (
        schedule.grid.axes[inner].unit,
        list(map(rows, range(schedule.partition.rows))) if rows else [],
    )
    firsts, extents = dict[str, Index](), dict(point.extents)
    for axis in schedule.skipped:
        first, end = _reach(schedule, point, axis, positions)
        firsts[axis] = first * schedule.skips
        extents[axis] = Traced(
            lax.select(schedule.skips > 0, int32(minimum(end, extents[axis]) - first), int32(extents[axis]))
        )

    for axis in outer[-1:]:
        others = tiles(schedule.grid, point, inner) * unit * (schedule.joined - 1)
        extents |= {axis: extents[axis] // schedule.joined, inner: extents[inner] + others}
    point = point._replace(extents=extents)

    def put_pieces(place: Position, number: Int32) -> Int32:
        def put(first: Index, number: Int32) -> Int32:
            at = {axis: i + firsts.get(axis, 0) for axis, i in place.items()} | {inner: first}
            length = minimum(extents[inner] - first * unit, schedule.piece * unit)
            lines = lax.select(number & int32(schedule.spacing - 1) == 0, int32(schedule.lines), int32(0))
            block_product.put(
                scratch["segments"],
                Traced(number),
                [length, Traced(lines), *lhs.along_k(at), *rhs.along_k(at)],
            )
            return int32(Traced(number) + 1)

        return loops.strided(tiles(schedule.grid, point, inner), schedule.piece, put, number)

    scratch["count"][int32(0)] = walk(point, outer, put_pieces, int32(0))


def _reach(schedule: Schedule, point: Point, axis: str, rows: Sequence[Position]) -> tuple[Index, Index]:
    """The first place on a summed axis where some row reads more than padding, and the one after the last."""
    dimension = schedule.lhs.dimensions[schedule.skipped[axis]]
    corner = dimension.span.start(point.coordinates) + dimension.origin + point.shift(dimension)
    places, size = [index(corner, dimension.terms, row) for row in rows], dimension.span.size
    low, high = functools.reduce(minimum, places), functools.reduce(maximum, places)
    if (step := dict(dimension.terms)[axis]) < 0:
        low, high, step = size - 1 - high, size - 1 - low, -step
    return steps(-high, step), steps(size - low, step)
