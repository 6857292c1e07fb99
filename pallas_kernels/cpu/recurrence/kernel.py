"""The kernel of a recurrence. Vectors run along the features, whose numbers are compiled in.

for each block of rows, in parallel:
  pack the weights, unless an earlier block has, and load the carries
  for each turn, and each action of the body:
    a sweep, a product with packed weights, or a reduction
  store the carries

Each carry has two blocks of scratch. A turn reads one and writes the other.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import native
from pallas_kernels.cpu import block_product
from pallas_kernels.cpu.block_product import Destination, Factor, Partition, Plain
from pallas_kernels.cpu.blocks import Coordinates
from pallas_kernels.cpu.chain import matrices
from pallas_kernels.cpu.dynamic import subroutine
from pallas_kernels.cpu.recurrence.schedule import Place, Schedule, Sweep
from pallas_kernels.cpu.tile_product import Panels, Worker
from pallas_kernels.language import loops, summation
from pallas_kernels.language.indices import (
    Index,
    Indexer,
    Int32,
    Ref,
    Refs,
    Traced,
    extent,
    indexer,
    int32,
    span,
)
from pallas_kernels.planning.device import NARROWEST_VECTOR
from pallas_kernels.problems.formula import Scalar
from pallas_kernels.problems.geometry import cdiv, round_up
from pallas_kernels.problems.recurrence import Apply, Multiply, Read, Reduce, sources_of
from pallas_kernels.problems.sweep import COMBINE, NEUTRAL

_VECTORS = 2  # In one trip of a sweep. Independent ones hide each other's latency.


class Layout(NamedTuple):
    """All that the kernel knows of a recurrence's sizes.

    Attributes:
      block: the rows in a block. In scratch they take `lines`, which leaves room for whole partitions.
      start, stride: the place of the first turn in the stacked arrays, and how far each turn moves it.
      partitions: the register tile for each of the weights, by its number among the operands.
    """

    rows: Index
    turns: Index
    start: Index
    stride: Index
    block: int
    lines: int
    lanes: int
    partitions: Mapping[int, Partition]
    is_conditional: bool


class _Spot(NamedTuple):
    """Some elements of a value: from a row and a feature on, along one of the two."""

    row: Index
    feature: Index
    length: int
    is_along_rows: bool = False


def kernel(
    schedule: Schedule, layout: Layout, coordinates: Coordinates, inputs: Refs, outputs: Refs, scratch: Refs
) -> None:
    rows, body = extent(layout.rows, coordinates["block"] * layout.block, layout.block), schedule.body

    def pack() -> None:
        for number, partition in layout.partitions.items():
            (depth, width), panel = _shape_of_weights(schedule, number), partition.row_length
            window = matrices.Window(inputs[f"operand{number}"], (0, 0), (depth, width), False)
            packed = matrices.Matrix(scratch[f"packed{number}"], 0, panel, depth * panel, panel)
            matrices.load(window, packed, layout.lanes)
            if partition.on_tiles:
                paired = _paired(scratch[f"paired{number}"], partition, depth, width)
                matrices.pair(packed, depth, cdiv(width, panel), paired, partition.parts)

    def copy(source: Ref, first: Index, destination: Ref, to: Index, width: int) -> None:
        def copy_spot(spot: _Spot) -> None:
            destination[_at(spot, to)] = source[_at(spot, first)]

        _each_spot(width, rows, layout, copy_spot)

    def run_turn(turn: Index) -> None:
        own = _Turn(
            schedule,
            layout,
            rows,
            turn % 2,
            layout.start + turn * layout.stride,
            {**inputs, **outputs, **scratch},
        )
        for action in schedule.actions:
            own.run(action)

    def goes_on(parity: Int32) -> jax.Array:
        def add(row: Index, found: jax.Array) -> jax.Array:
            return found | scratch["carry0"][indexer(Traced(parity) * layout.lines + row, 0)]

        return loops.loop(rows, add, jnp.zeros((), bool))

    def run_and_flip(parity: Int32) -> Int32:
        run_turn(Traced(parity))
        return int32(1 - Traced(parity))

    loops.when(~native.follows(()), pack)
    for i, number in enumerate(body.carried):
        copy(inputs[f"first{i}"], 0, scratch[f"carry{i}"], 0, body.steps[number].width)
    if layout.is_conditional:
        parity: Index = Traced(lax.while_loop(goes_on, run_and_flip, int32(0)))
    else:
        loops.each(layout.turns, run_turn)
        parity = layout.turns % 2
    for i, number in enumerate(body.carried):
        copy(
            scratch[f"carry{i}"],
            parity * layout.lines,
            outputs[f"last{i}"],
            0,
            body.steps[number].width,
        )


def _shape_of_weights(schedule: Schedule, operand: int) -> tuple[int, int]:
    step = next(
        step for step in schedule.body.steps if isinstance(step, Multiply) and step.operand == operand
    )
    return schedule.body.steps[step.source].width, step.width


def _paired(ref: Ref, partition: Partition, depth: int, width: int) -> Panels:
    panel = round_up(depth, partition.unit) * partition.row_length
    return Panels(ref, 0, panel, panel * cdiv(width, partition.row_length))


def _at(spot: _Spot, first_row: Index = 0, first_feature: Index = 0) -> Indexer:
    lengths = (spot.length, None) if spot.is_along_rows else (None, spot.length)
    return indexer(*map(span, (first_row + spot.row, first_feature + spot.feature), lengths))


def _each_spot(width: int, rows: Index, layout: Layout, body: Callable[[_Spot], None]) -> None:
    """Covers a block of values with vectors. Those run down the rows if the features are too few for one."""
    if width < NARROWEST_VECTOR:
        loops.each(width, lambda feature: body(_Spot(0, feature, layout.block, is_along_rows=True)))
        return
    length = _VECTORS * layout.lanes
    whole, rest = divmod(width, length)

    def along(row: Index) -> None:
        if whole:
            loops.each(whole, lambda i: body(_Spot(row, i * length, length)))
        if rest:
            body(_Spot(row, whole * length, rest))

    loops.each(rows, along)


@dataclasses.dataclass(frozen=True)
class _Turn:
    """One turn on a block of `rows`. It reads the carries of this `parity`, and the stacks at `place`."""

    schedule: Schedule
    layout: Layout
    rows: Index
    parity: Index
    place: Index
    refs: Refs

    def run(self, action: Sweep | int) -> None:
        if isinstance(action, Sweep):
            _each_spot(action.width, self.rows, self.layout, functools.partial(self._sweep, action))
        elif isinstance(step := self.schedule.body.steps[action], Reduce):
            loops.each(self.rows, functools.partial(self._reduce, step, self.refs[f"values{action}"]))
        else:
            assert isinstance(step, Multiply)
            source, (depth, width) = self._place(step.source), _shape_of_weights(self.schedule, step.operand)
            corner = [Traced(int32(each)) for each in (self._first_row(source), source.start)]
            left, result, partition = (
                self.refs[source.name],
                self.refs[f"values{action}"],
                self.layout.partitions[step.operand],
            )
            sizes = corner, self.rows, depth, width
            if partition.on_tiles:
                paired, sums = (self.refs[f"{name}{step.operand}"] for name in ("paired", "sums"))
                _multiply_tiles(Worker.of(partition, self.refs), left, paired, sums, result, *sizes)
            else:
                _multiply(partition, left, self.refs[f"packed{step.operand}"], result, *sizes)

    def _sweep(self, sweep: Sweep, spot: _Spot) -> None:
        body, values = self.schedule.body, dict[int, jax.Array]()

        def value(number: int) -> jax.Array:
            if number not in values:
                values[number] = self._load(number, spot, sweep.width)
            return values[number]

        for number in sweep.evaluated:
            step = body.steps[number]
            assert isinstance(step, Apply)
            for source in sources_of(step):
                value(source)
            operands = [x.value if isinstance(x, Scalar) else values[x] for x in step.sources]
            result = step.operation(operands, (spot.length,))
            values[number] = lax.optimization_barrier(result) if self.schedule.is_rounded(number) else result
        for stored, place in [(value(number), place) for number, place in sweep.stores]:
            ref = self.refs[place.name]
            if place.kind == "stacked":
                ref[*indexer(self.place), *_at(spot)] = self._prefetching(stored, ref, spot, 0)
            else:
                first_row = (1 - self.parity) * self.layout.lines if place.kind == "carry" else 0
                ref[_at(spot, first_row, place.start)] = stored

    def _load(self, number: int, spot: _Spot, width: int) -> jax.Array:
        """A step's values at a spot of a sweep of this width, over which it may be broadcast."""
        place, steps_ = self._place(number), self.schedule.body.steps
        read = next(
            (step for step in steps_ if isinstance(step, Read) and place[:2] == ("operand", step.operand)),
            None,
        )
        by_rows, by_features = not read or read.by_rows, steps_[number].width == width
        varies = by_rows if spot.is_along_rows else by_features
        own = _Spot(
            spot.row * by_rows, spot.feature * by_features, spot.length if varies else 1, spot.is_along_rows
        )
        ref, here = self.refs[place.name], _at(own, self._first_row(place), place.start)
        if read and read.by_turns:
            loaded = self._prefetching(ref[*indexer(self.place), *here], ref, own, place.start)
        else:
            loaded = ref[*indexer(0), *here] if read else ref[here]
        return jnp.broadcast_to(loaded, spot.length)

    def _prefetching(self, anchor: jax.Array, ref: Ref, spot: _Spot, start: int) -> jax.Array:
        """Prefetches a spot of the next turn. That lies too far away for the hardware to foresee."""
        if spot.is_along_rows:
            return anchor
        return native.prefetch(anchor, ref[*indexer(self.place + self.layout.stride), *_at(spot, 0, start)])

    def _reduce(self, step: Reduce, result: Ref, row: Index) -> None:
        width, lanes = self.schedule.body.steps[step.source].width, self.layout.lanes
        whole, rest = divmod(width, lanes)

        def add(i: Index, total: jax.Array) -> jax.Array:
            return COMBINE[step.kind](total, self._load(step.source, _Spot(row, i * lanes, lanes), width))

        parts = [loops.loop(whole, add, jnp.full(lanes, NEUTRAL[step.kind], step.dtype))] if whole else []
        parts += [self._load(step.source, _Spot(row, whole * lanes, rest), width)] if rest else []
        result[indexer(row, 0)] = getattr(lax, f"reduce_{step.kind}")(jnp.concatenate(parts), [0])

    def _place(self, number: int) -> Place:
        place = self.schedule.places[number]
        assert place
        return place

    def _first_row(self, place: Place) -> Index:
        return self.parity * self.layout.lines if place.kind == "carry" else 0


@subroutine
def _multiply(
    partition: Partition,
    left: Ref,
    packed: Ref,
    result: Ref,
    corner: Sequence[Index],
    rows: Index,
    depth: int,
    width: int,
) -> None:
    """Multiplies rows of `left`, from `corner` on, by packed weights. It writes whole partitions."""
    panel, lanes, dtype = partition.row_length, partition.lanes, partition.dtype
    lhs = Factor(Plain(left), corner, [0, 1], None, [0, 0], {}, (), dtype)
    rhs = Factor(Plain(packed), [0], [panel], [lanes], [depth * panel], {0: lanes}, (lanes,), dtype)

    def multiply(number: Index, row: Index) -> None:
        places = [[corner[0] + row + i, corner[1]] for i in range(partition.rows)]

        def run(first: int) -> jax.Array:
            length, moves = min(depth - first, summation.LONG_RUN), ([0, first], [first * panel])
            tiles = block_product.along(
                partition, partition.zeros(), lhs, rhs.for_panel(number), places, length, *moves
            )
            return block_product.flattened(partition, tiles)

        sums = functools.reduce(lax.add, map(run, range(0, depth, summation.LONG_RUN)))
        result[indexer(span(row, partition.rows), span(number * panel, panel))] = sums.reshape(
            partition.rows, panel
        )

    loops.each(
        cdiv(width, panel),
        lambda number: loops.strided(rows, partition.rows, lambda row, _: multiply(number, row), None),
    )


@subroutine
def _multiply_tiles(
    worker: Worker,
    left: Ref,
    paired: Ref,
    sums: Ref,
    result: Ref,
    corner: Sequence[Index],
    rows: Index,
    depth: int,
    width: int,
) -> None:
    """`_multiply` on a matrix unit, whose one partition holds all the rows."""
    height, panel = worker.partition.rows, worker.partition.row_length
    panels, right = cdiv(width, panel), _paired(paired, worker.partition, depth, width)

    def read(row: Index, first: Index, count: int) -> jax.Array:
        return left[indexer(corner[0] + row, span(corner[1] + first, count))]

    def copy(row: Index, number: Index) -> None:
        own = sums[indexer(span((number * height + row) * panel, panel))]
        result[indexer(row, span(number * panel, panel))] = own

    worker.multiply(read, (rows, panels, depth), right, Destination(sums, 0, 0), height * panel)
    loops.each(rows, lambda row: loops.each(panels, functools.partial(copy, row)))
