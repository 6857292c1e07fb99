"""The block product on a matrix unit, whose instruction multiplies a tile of 16 rows by one of 16 columns.

for each run of segments that lie end to end in the right factor:
  gather the partition's rows into L1, with their segments end to end too
  for each panel:                                       the sums stay in tiles
    for each tile along k:                              the right factor streams from L2
      load, multiply and add
    add the run's sums to those of earlier runs         on the vector units

A tile's rows must lie evenly apart, and be whole cache lines long. Gathering makes them so, whatever the
windows, the strides and the segments. A last tile along k that is short is copied and filled with zeros on
both sides, so no caller has to pad or to clear anything.

An f32 may be split into two or three bf16 *parts*. Each factor is then several *planes*.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import native
from pallas_kernels.cpu.block_product import Destination, Factor, Listed, Partition
from pallas_kernels.cpu.dynamic import subroutine
from pallas_kernels.cpu.speeds import Number
from pallas_kernels.language import loops, summation
from pallas_kernels.language.indices import (
    Index,
    Int32,
    Ref,
    Refs,
    Traced,
    indexer,
    int32,
    maximum,
    minimum,
    span,
    steps,
)
from pallas_kernels.native import tiles
from pallas_kernels.planning.instructions import Instruction
from pallas_kernels.problems import Array, dtypes

Read = Callable[[Index, Index, int], jax.Array]  # Of a row, so many elements from a first.

_RUN_TILES = 16  # Along k, in all planes. Two such rows of tiles take two thirds of L1.
_UNROLL = 8  # Rows, in gathering and in adding.
_LARGEST_BF16 = np.float32(jnp.finfo(jnp.bfloat16).max)

# In cycles, from the throughputs and latencies in Intel's optimization manual. None has been measured.
_LATENCY = 52  # Of one instruction.
_STREAMING = 32  # A tile from L2.
_DRAINING = 150  # Tiles are not renamed, so a panel's sums are stored before the next panel's are begun.
_TAIL = 60  # To copy a short tile.
_GATHERING, _SPLITTING = 2.5, 5  # For a cache line of one plane.


def partition_of(instruction: Instruction, parts: int, down: int, across: int) -> Partition:
    """So many tiles of sums, for factors of so many parts."""
    sums, unit = np.dtype(instruction.sums), instruction.depth // tiles.WORDS
    return Partition(down * tiles.ROWS, across, tiles.WORDS, sums, unit, 1, on_tiles=instruction, parts=parts)


def planes(parts: int) -> int:
    return parts + (parts > 1)


def split(values: jax.Array, dtype: np.dtype, parts: int) -> list[jax.Array]:
    """The planes of some values. Of several, the last is the first again, with the infinities and NaNs.

    Those must meet only the other factor's largest part, since its others may be 0 or of the other sign.
    """
    if parts == 1:
        return [values if values.dtype == dtype else native.may_flush(values).astype(dtype)]
    values = values.astype(np.float32)
    is_finite = lax.is_finite(values)
    rest, found = jnp.where(is_finite, values, 0), []
    for part in range(parts):
        found.append((rest if part else lax.clamp(-_LARGEST_BF16, rest, _LARGEST_BF16)).astype(dtype))
        rest -= found[-1].astype(np.float32)
    return [*found, jnp.where(is_finite, found[0], values.astype(dtype))]


def pairs(parts: int) -> list[tuple[int, int]]:
    """The planes that are multiplied. The products of the others lie below the last part's digits."""
    smaller = [(i, j) for i in range(parts) for j in range(parts - i) if i or j]
    return [*smaller, (planes(parts) - 1,) * 2]  # type: ignore[list-item]


def longest_run(partition: Partition) -> int:
    """The elements along k that are gathered at once."""
    return _RUN_TILES // planes(partition.parts) * tiles.WORDS * partition.unit


def longest_sum(partition: Partition) -> int:
    """The elements along k that may be added to the same sums, even if each run has only one tile."""
    return summation.LONG_RUN // 2 * tiles.WORDS * partition.unit


def _pitch(partition: Partition) -> int:
    """Between gathered rows, with room to clear a tile. An odd number of cache lines spreads them over L1."""
    depth = tiles.WORDS * partition.unit
    return (longest_run(partition) // depth + 1 | 1) * depth


def scratch(*partitions: Partition) -> dict[str, Array]:
    """The arrays that workers share, for partitions of one instruction."""
    if not (partitions and (instruction := partitions[0].on_tiles)):
        return {}
    gathered = max(planes(each.parts) * each.rows * _pitch(each) for each in partitions)
    tail = max(planes(each.parts) * tiles.ROWS * each.row_length * each.unit for each in partitions)
    return {
        "tiles": Array(tiles.SHAPE, dtypes.INT32),
        "gathered": Array((gathered,), instruction.factors[0]),
        "tail": Array((tail,), instruction.factors[1]),
        "run": Array((max(each.rows * each.row_length for each in partitions),), partitions[0].dtype),
    }


class Panels(NamedTuple):
    """A right factor in a flat ref. For each word along k, a line has that word of a panel's columns."""

    ref: Ref
    start: Index
    panel: Index
    plane: Index


class Worker(NamedTuple):
    """Multiplies one partition's rows, in the arrays of `scratch`."""

    partition: Partition
    tiles: Ref
    gathered: Ref
    tail: Ref
    run: Ref

    @staticmethod
    def of(partition: Partition, refs: Refs) -> "Worker":
        return Worker(partition, *(refs[name] for name in scratch(partition)))

    def multiply(
        self,
        read: Read,
        shape: tuple[Index, Index, Index],
        right: Panels,
        sums: Destination,
        apart: Index,
        segment: int | None = None,
    ) -> None:
        """Multiplies whole matrices, of a `shape` of rows, panels and elements along k.

        Past the last row, a partition repeats it. No piece that is read crosses a multiple of `segment`.
        """
        (rows, panels, length), width, longest = shape, self.partition.row_length, longest_run(self.partition)

        def add(top: Index, done: Index, _: None) -> None:
            run = minimum(length - done, longest)

            def gather(filled: Index, _: None) -> None:
                def piece(row: Index, first: Index, count: int) -> jax.Array:
                    return read(minimum(top + row, rows - 1), done + filled + first, count)

                self.gather(piece, minimum(run - filled, segment or longest), filled)

            loops.strided(run, segment or longest, gather, None)
            own = Destination(sums.ref, sums.start + top * width, sums.adds + done)
            self.add_run(run, right._replace(start=right.start + done * width), panels, own, apart)

        def add_partition(top: Index, _: None) -> None:
            loops.strided(length, longest, functools.partial(add, top), None)

        loops.strided(rows, self.partition.rows, add_partition, None)

    def gather(self, read: Read, length: Index, filled: Index) -> None:
        """Appends a segment of `length` elements to rows that have `filled`.

        It moves the widest pieces that fit, of which the last overlaps, so that it reads nothing else.
        """

        def move(width: int) -> None:
            def move_piece(done: Index, _: None) -> None:
                first = minimum(done, length - width)
                self._put(filled + first, lambda row: split(read(row, first, width), dtype, parts))

            loops.strided(length, width, move_piece, None)

        def from_width(width: int) -> None:
            if isinstance(length, int):  # A wider piece might not fit its ref.
                return move(min(width, 1 << length.bit_length() - 1))
            if width == 1:
                return move(1)
            lax.cond(int32(length) >= width, lambda: move(width), lambda: from_width(width // 2))

        dtype, parts = self.gathered.dtype, self.partition.parts
        from_width(self._depth)

    def clear_from(self, filled: Index) -> None:
        """Gives each row a tile of zeros after its first `filled` elements."""
        self._put(filled, lambda _: [jnp.zeros(self._depth, self.gathered.dtype)] * self._planes)

    def add_run(
        self, length: Index, right: Panels, panels: Index, sums: Destination, apart: Index, lines: Index = 0
    ) -> None:
        """Multiplies the gathered rows by each panel, whose sums lie `apart`, and prefetches queued `lines`.

        If `length` ends within a word, the rest of that must be zeros in `right`.
        """
        line, words = self._line, steps(length, self.partition.unit)
        whole, rest = words // tiles.ROWS, words % tiles.ROWS
        is_short, tail = int32(length % self._depth) > 0, Panels(self.tail, 0, 0, tiles.ROWS * line)

        def to_tail(word: Index, values: Callable[[int], jax.Array]) -> None:
            for plane in range(self._planes):
                self.tail[indexer(span(plane * tail.plane + word * line, line))] = values(plane)

        def clear_ends() -> None:
            self.clear_from(length)
            zeros = jnp.zeros(line, self.tail.dtype)
            loops.each(tiles.ROWS - rest, lambda word: to_tail(rest + word, lambda _: zeros))

        def add_panel(panel: Index) -> None:
            own = right._replace(start=right.start + panel * right.panel)

            def copy(word: Index) -> None:
                first = own.start + (whole * tiles.ROWS + word) * line
                to_tail(word, lambda plane: own.ref[indexer(span(first + plane * own.plane, line))])

            def step(i: Index) -> None:
                i = Traced(native.prefetch_queued(int32(i), int32(lines)))
                self._step(i, own._replace(start=own.start + i * tiles.ROWS * line))

            loops.each(rest, copy)  # It comes first, since a tile cannot be loaded from stores in flight.
            for number in range(len(self._places)):
                tiles.clear(self.tiles, number)
            loops.each(whole, step)
            loops.when(int32(rest) > 0, lambda: self._step(whole, tail))
            self._drain(sums._replace(start=sums.start + panel * apart))

        loops.when(is_short, clear_ends)
        loops.each(panels, add_panel)

    def _drain(self, sums: Destination) -> None:
        """Stores the tiles of sums, or adds them. Had they gone on from large sums, each step would round."""
        width = self.partition.row_length

        def store(ref: Ref, first: Index) -> None:
            for number, (i, j) in enumerate(self._places):
                tiles.store(
                    self.tiles, number, ref, int32(first + i * tiles.ROWS * width + j * tiles.WORDS), width
                )

        def add_row(row: Index, _: None) -> None:
            sums.ref[indexer(span(sums.start + row * width, width))] += self.run[
                indexer(span(row * width, width))
            ]

        def add() -> None:
            store(self.run, 0)
            loops.loop(self.partition.rows, add_row, None, _UNROLL)

        lax.cond(int32(sums.adds) == 0, lambda: store(sums.ref, sums.start), add)

    def _step(self, number: Index, right: Panels) -> None:
        """Adds the products of one tile along k. Each tile is loaded just before its first use."""
        partition, pitch = self.partition, _pitch(self.partition)
        lefts = len(self._places)
        rights = lefts + partition.rows // tiles.ROWS
        assert partition.on_tiles
        for (own, other), (sums, (i, j)) in itertools.product(
            pairs(partition.parts), enumerate(self._places)
        ):
            if not j:
                start = (own * partition.rows + i * tiles.ROWS) * pitch + number * self._depth
                tiles.load(self.tiles, lefts + i, self.gathered, int32(start), pitch)
            if not i:
                start = right.start + other * right.plane + j * self._depth
                tiles.load(self.tiles, rights + j, right.ref, int32(start), self._line, streams=True)
            tiles.multiply(self.tiles, partition.on_tiles, sums, lefts + i, rights + j)

    def _put(self, first: Index, values: Callable[[Index], list[jax.Array]]) -> None:
        """Writes some elements of each plane of each row."""
        rows, pitch = self.partition.rows, _pitch(self.partition)

        def put(row: Index, _: None) -> None:
            for plane, own in enumerate(values(row)):
                self.gathered[indexer(span((plane * rows + row) * pitch + first, len(own)))] = own

        loops.loop(rows, put, None, _UNROLL // self._planes)

    @property
    def _places(self) -> list[tuple[int, int]]:
        """Of the tiles of sums."""
        return list(np.ndindex(self.partition.rows // tiles.ROWS, self.partition.columns))  # type: ignore[arg-type]

    @property
    def _planes(self) -> int:
        return planes(self.partition.parts)

    @property
    def _depth(self) -> int:
        """The elements in a row of a tile."""
        return tiles.WORDS * self.partition.unit

    @property
    def _line(self) -> int:
        return self.partition.row_length * self.partition.unit


def tile_product(
    worker: Worker,
    lhs: Factor,
    right: Panels,
    rows: Listed,
    segments: Listed,
    panels: Index,
    sums: Destination,
) -> None:
    """`block_product` on tiles, compiled once for each kind of factor. No segment may exceed the longest run.

    A run's first segment says how many queued lines to prefetch before each of its steps.
    """
    lhs = lhs._replace(start=[Traced(int32(i)) for i in lhs.start])
    _shared(worker, lhs, right._replace(start=Traced(int32(right.start))), rows, segments, panels, sums)


@subroutine
def _shared(
    worker: Worker,
    lhs: Factor,
    right: Panels,
    rows: Listed,
    segments: Listed,
    panels: Index,
    sums: Destination,
) -> None:
    partition, (along,) = worker.partition, lhs.lengths

    def add_run(done: Int32) -> Int32:
        _, lines, *_, first = segments.row(Traced(done))

        def fits(state: tuple[Int32, Int32]) -> jax.Array:
            number, filled = map(Traced, state)
            length, *_, place = segments.row(maximum(minimum(number, segments.length - 1), 0))
            follows = Traced(int32(place)) == first + filled * partition.row_length
            return (number < segments.length) & follows & (filled + length < longest_run(partition) + 1)

        def gather(state: tuple[Int32, Int32]) -> tuple[Int32, Int32]:
            number, filled = map(Traced, state)
            length, _, *moves, _ = segments.row(number)

            def read(row: Index, first: Index, count: int) -> jax.Array:
                place = [sum(each) for each in zip(lhs.start, moves, rows.row(row), strict=True)]
                place[along] += first
                return lhs.source.read(place, {along: count})

            worker.gather(read, length, filled)
            loops.when(int32(length % partition.unit) > 0, lambda: worker.clear_from(filled + length))
            return int32(number + 1), int32(filled + steps(length, partition.unit) * partition.unit)

        end, length = lax.while_loop(fits, gather, (done, int32(0)))
        own, adding = right._replace(start=right.start + first), sums._replace(adds=sums.adds + Traced(done))
        worker.add_run(Traced(length), own, panels, adding, partition.rows * partition.row_length, lines)
        return lax.max(end, done + int32(1))

    # With no segment at all, one empty run clears the sums.
    lax.while_loop(lambda done: Traced(done) < maximum(segments.length, 1), add_run, int32(0))


def cycles(partition: Partition, length: Number, segments: Number, panels: Number, segment: Number) -> Number:
    """The time of one partition's rows times so many panels, over `length` elements in so many segments.

    A whole one has `segment` elements.
    """
    assert partition.on_tiles
    depth, sums = partition.on_tiles.depth, partition.rows // tiles.ROWS * partition.columns
    step = max(sums * partition.on_tiles.slots / 2, partition.columns * _STREAMING, _LATENCY)
    runs, count, is_ragged = (
        np.ceil(length / longest_run(partition)),
        planes(partition.parts),
        segment % depth > 0,
    )
    tails = runs * is_ragged
    steps_ = np.maximum(length / depth + tails / 2, 1)
    multiplying = steps_ * step * len(pairs(partition.parts)) + tails * _TAIL * count
    pieces = np.maximum(length / depth, segments) + (segments + runs) * is_ragged
    gathering = partition.rows * pieces * count * (_GATHERING + _SPLITTING * (count > 1))
    return gathering + panels * (multiplying + runs * _DRAINING)
