"""The block product: a partition's rows times some panels, over segments of k. Any kernel can call it.

for each run of segments, and each panel:               the sums stay in registers
  for each segment, and each step along it:
    for each tile along the partition's longer side:    loaded once, and dropped
      for each tile along its shorter side:             loaded once, and held
        multiply and add

It knows nothing of matmuls or windows. Where its rows and its segments start, it reads from two lists.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import native
from pallas_kernels.cpu.dynamic import subroutine
from pallas_kernels.language import loops
from pallas_kernels.language.indices import (
    Index,
    Int32,
    Ref,
    Traced,
    indexer,
    int32,
    is_known,
    maximum,
    minimum,
    span,
    steps,
)
from pallas_kernels.planning.device import CACHE_LINE
from pallas_kernels.planning.instructions import Instruction

Tiles = list[list[jax.Array]]  # One vector for each row and column of the partition.
Place = Sequence[Index]  # Along each dimension of a source.
_State = tuple[list[Int32], Tiles]  # Of the inner loop: how far the factors have moved, and the sums.

_PANELS_AHEAD = 4  # Of a factor that is read from memory: one or two KB along each row.


class Source(Protocol):
    def read(self, starts: Place, lengths: Mapping[int, int]) -> jax.Array:
        """Reads from `starts` in the block: a slice of each dimension in `lengths`, else one index."""

    def prefetch(self, anchor: jax.Array, starts: Place, lengths: Mapping[int, int]) -> jax.Array:
        """Prefetches what `read` would give, which may lie anywhere, and returns `anchor`."""


class Plain(NamedTuple):
    ref: Ref

    def read(self, starts: Place, lengths: Mapping[int, int]) -> jax.Array:
        return self.ref[indexer(*(span(start, lengths.get(i)) for i, start in enumerate(starts)))]

    def prefetch(self, anchor: jax.Array, starts: Place, lengths: Mapping[int, int]) -> jax.Array:
        arrays = getattr(self.ref, "arrays", [self.ref])
        return native.prefetch(anchor, *(Plain(array).read(starts, lengths) for array in arrays))


class Partition(NamedTuple):
    """The shape of the sums that stay in registers: `rows` by `columns` vectors.

    Attributes:
      unit: the elements along k in a tile.
      unroll: the tiles along k in one trip of the inner loop.
      sums_lanes: whether the lanes run along k, so that each vector ends as one sum.
      loads_ahead: whether each right-hand tile is loaded one column early.
      on_words: for tiles that are words of four bytes, the instruction that multiplies those.
      is_swapped: whether the left tile is then its first factor.
      on_tiles: the instruction of a matrix unit, which `tile_product.py` runs. A `unit` is then one word.
      parts: the bf16s that it splits an f32 into.
    """

    rows: int
    columns: int
    lanes: int
    dtype: np.dtype
    unit: int
    unroll: int
    sums_lanes: bool = False
    loads_ahead: bool = False
    on_words: Instruction | None = None
    is_swapped: bool = False
    on_tiles: Instruction | None = None
    parts: int = 1

    @property
    def row_length(self) -> int:
        return self.columns * (1 if self.sums_lanes else self.lanes)

    def zeros(self) -> Tiles:
        return [[jnp.zeros(self.lanes, self.dtype)] * self.columns] * self.rows


class Factor(NamedTuple):
    """Where the tiles of one side lie.

    Attributes:
      start: the first one, which the place of a row and that of a segment then move.
      stride: what each step along k adds to it.
      across: what each further column adds, unless all have the same tile.
      beyond: what each further panel adds.
      lengths: the slices that make a tile.
      shape: a tile's. It is a scalar, with an axis of lanes if the factor has that, and then one of the parts
        that a dot-product instruction adds up. Where each lane has parts of its own in both factors, as the
        codes in a word are, both tiles are `[parts, lanes]`.
      is_cold: whether it is read from memory, as it lies. A later panel's tiles are then prefetched.
      is_ragged: whether the lanes past a segment's end must be cleared. In a window they hold another tap's.
      scales: for a right factor, gives the vector that multiplies the products of the tile at a place.
    """

    source: Source
    start: Place
    stride: Place
    across: Place | None
    beyond: Place
    lengths: Mapping[int, int]
    shape: tuple[int, ...]
    dtype: np.dtype
    is_cold: bool = False
    is_ragged: bool = False
    scales: Callable[[Place], jax.Array] | None = None

    def for_panel(self, panel: Index) -> "Factor":
        return self._replace(start=_sum(self.start, [panel * each for each in self.beyond]))

    def in_column(self, place: Place, column: int) -> Place:
        return _sum(place, [column * each for each in self.across]) if self.across else place

    def tile(self, place: Place, column: int, remaining: Index = 0) -> jax.Array:
        place = self.in_column(place, column)
        tile = lax.convert_element_type(
            lax.reshape(self.source.read(place, self.lengths), self.shape), self.dtype
        )
        if self.is_cold and column * tile.size * self.dtype.itemsize % CACHE_LINE == 0:
            tile = self.source.prefetch(
                tile, self._replace(start=place).for_panel(_PANELS_AHEAD).start, self.lengths
            )
        if not self.is_ragged:
            return tile
        return lax.select(lax.iota(np.int32, tile.size) < int32(remaining), tile, lax.full_like(tile, 0))


class Listed(NamedTuple):
    """A list that lies in `length` rows of a table of int32s, from row `first`."""

    table: Ref
    first: Index
    length: Index

    def row(self, number: Index) -> list[Index]:
        return [Traced(self.table[indexer(self.first + number, i)]) for i in range(self.table.shape[1])]


def put(table: Ref, number: Index, entries: Sequence[Index]) -> None:
    """Writes a row of the table of a `Listed`."""
    for i, entry in enumerate(entries):
        table[indexer(number, i)] = jnp.asarray(int32(entry))


def _sum(first: Place, second: Place) -> Place:
    return list(map(operator.add, first, second))


class Destination(NamedTuple):
    """Where the panels' sums go: to a flat ref, row by row from `start`. Unless `adds` is 0, they add."""

    ref: Ref
    start: Index
    adds: Index


def block_product(
    partition: Partition,
    lhs: Factor,
    rhs: Factor,
    rows: Listed,
    segments: Listed,
    run: Index,
    panels: Index,
    sums: Destination,
) -> None:
    """Runs `multiply` as a subroutine, which is compiled once for each partition and kind of factor."""
    lhs, rhs = (factor._replace(start=[Traced(int32(i)) for i in factor.start]) for factor in (lhs, rhs))
    _shared(partition, lhs, rhs, rows, segments, run, panels, sums)


@subroutine
def _shared(partition: Partition, lhs: Factor, rhs: Factor, rows: Listed, *others: Any) -> None:
    multiply(partition, lhs, rhs, list(map(rows.row, range(partition.rows))), *others)


def multiply(
    partition: Partition,
    lhs: Factor,
    rhs: Factor,
    rows: Sequence[Place],
    segments: Listed,
    run: Index,
    panels: Index,
    sums: Destination,
    first: Callable[[Index, Index], Tiles] | None = None,
    last: Callable[[Tiles, Factor], Tiles] | None = None,
) -> None:
    """Multiplies the rows by each panel, in line, and stores the sums after each `run` of segments.

    The caller may give a panel's `first` tiles, and change a run's `last`.
    A segment is its length, the queued cache lines to prefetch before it, and its place in each factor.
    """
    rank, size = len(lhs.start), partition.rows * partition.row_length

    def add_run(done: Index, panel: Index) -> None:
        left, right, adds = lhs.for_panel(panel), rhs.for_panel(panel), sums.adds + done
        places = [_sum(left.start, row) for row in rows]

        def add(number: Index, tiles: Tiles) -> Tiles:
            length, lines, *moves = segments.row(done + number)
            length = Traced(native.prefetch_queued(int32(length), int32(lines)))
            return along(partition, tiles, left, right, places, length, moves[:rank], moves[rank:])

        tiles = loops.loop(
            minimum(segments.length - done, run), add, first(panel, adds) if first else partition.zeros()
        )
        own = flattened(partition, last(tiles, right) if last else tiles)
        here = indexer(span(sums.start + panel * size, size))
        sums.ref[here] = lax.cond(int32(adds) == 0, lambda: own, lambda: sums.ref[here] + own)

    loops.strided(
        maximum(segments.length, 1),
        run,
        lambda done, _: loops.each(panels, functools.partial(add_run, done)),
        None,
    )


def along(
    partition: Partition,
    tiles: Tiles,
    lhs: Factor,
    rhs: Factor,
    rows: Sequence[Place],
    length: Index,
    left: Place,
    right: Place,
    prefetch: Callable[[Index, jax.Array], jax.Array] | None = None,
) -> Tiles:
    """Adds the products of one segment, of `length` elements from `left` and `right`, to `tiles`.

    `rows` are whole places. `prefetch` runs once in each trip of the loop, on its number and an anchor.
    """
    strides, unit = [*lhs.stride, *rhs.stride], partition.unit
    shares_columns = lhs.across is not None
    shares_loads = shares_columns and isinstance(length, int)

    def advanced(move: Int32, stride: Index) -> Int32:
        """Moves an index on. Unless it is hidden, LLVM needs a register for each row and unrolled step."""
        following = int32(Traced(move) + stride)
        return following if isinstance(stride, int) or lhs.across else lax.optimization_barrier(following)

    def lead(trip: Index, state: _State) -> _State:
        assert prefetch
        moves, ((anchor, *others), *lower) = state
        return moves, [[prefetch(trip, anchor), *others], *lower]

    def step(i: Index, state: _State) -> _State:
        moving = iter(state[0])
        moves = [
            move if is_known(stride, 0) else Traced(next(moving))
            for move, stride in zip([*left, *right], strides, strict=True)
        ]
        remaining = length - i * unit if lhs.is_ragged or rhs.is_ragged else 0
        places = [_sum(row, moves[: len(left)]) for row in rows], _sum(rhs.start, moves[len(left) :])
        readers = (
            functools.cache(lambda i, j: lhs.tile(places[0][i], j, remaining)),
            functools.cache(lambda j: rhs.tile(places[1], j, remaining)),
            functools.cache(lambda j: rhs.scales(rhs.in_column(places[1], j)) if rhs.scales else None),
        )
        if len(lhs.shape) == 2:
            tiles = _step_in_parts(partition, state[1], *readers)
        else:
            tiles = _step(partition, state[1], *readers, shares_columns, shares_loads)
        return list(map(advanced, state[0], [stride for stride in strides if not is_known(stride, 0)])), tiles

    first = [
        int32(move) for move, stride in zip([*left, *right], strides, strict=True) if not is_known(stride, 0)
    ]
    count = length if unit == 1 else steps(length, unit)
    return loops.loop(count, step, (first, tiles), partition.unroll, lead if prefetch else None)[1]


def _step(
    partition: Partition,
    tiles: Tiles,
    left: Callable[[int, int], jax.Array],
    right: Callable[[int], jax.Array],
    scales: Callable[[int], jax.Array | None],
    shares_columns: bool,
    shares_loads: bool,
) -> Tiles:
    """Adds `left(i, j) * right(j)` to each `tiles[i][j]`. Each tile is loaded just before its first use."""
    order = list(itertools.product(range(partition.rows), range(partition.columns)))
    tiles = [list(row) for row in tiles]
    if not shares_loads:
        # LLVM would start this step's loads during the one before, and spill accumulators to make room.
        tiles[0][0] = native.fence(tiles[0][0])
    for i, j in order if partition.rows >= partition.columns else sorted(order, key=lambda place: place[1]):
        right_tile = right(j)
        if partition.loads_ahead and j + 1 < partition.columns:
            right(j + 1)
        left_tile = left(i, j if shares_columns else 0)
        if partition.on_words:
            factors = (left_tile, right_tile) if partition.is_swapped else (right_tile, left_tile)
            tiles[i][j] = native.add_bytes(partition.on_words, tiles[i][j], *factors)
        else:
            tiles[i][j] = lax.add(tiles[i][j], _product(partition, left_tile, right_tile, scales(j)))
    return tiles


def _product(partition: Partition, left: jax.Array, right: jax.Array, scales: jax.Array | None) -> jax.Array:
    """Multiplies two tiles. `scales` go on the side that then takes fewer instructions."""
    if right.ndim == 2:
        return lax.dot(right, left, preferred_element_type=partition.dtype)
    if scales is None:
        return lax.mul(left, right)
    # A tile may be several vectors long, and those then share their scales.
    vectors = right.size // scales.size
    scales = lax.concatenate([scales] * vectors, 0)
    return (left * scales) * right if partition.rows <= vectors else left * (right * scales)


def _step_in_parts(
    partition: Partition,
    tiles: Tiles,
    left: Callable[[int, int], jax.Array],
    right: Callable[[int], jax.Array],
    scales: Callable[[int], jax.Array | None],
) -> Tiles:
    """`_step` for tiles of `[parts, lanes]`. It adds up the parts' products, and then scales their sum."""
    rights = [list(right(j)) for j in range(partition.columns)]
    lefts = [list(left(i, 0)) for i in range(partition.rows)]
    sums: Tiles = []
    # A part at a time for all the tiles. With a tile at a time, LLVM would hold all its parts, and spill.
    for part in range(len(rights[0])):
        products = [[lax.mul(x[part], y[part]) for y in rights] for x in lefts]
        sums = jax.tree.map(lax.add, sums, products) if part else products
    for j in range(partition.columns):
        if (scale := scales(j)) is not None:
            for row in sums:
                row[j] = lax.mul(row[j], scale)
    return jax.tree.map(lax.add, tiles, sums)


def flattened(partition: Partition, tiles: Tiles) -> jax.Array:
    """Joins the sums into one vector, row by row."""
    own = lax.concatenate([tile for row in tiles for tile in row], 0)
    return own.reshape(-1, partition.lanes).sum(1, dtype=partition.dtype) if partition.sums_lanes else own
