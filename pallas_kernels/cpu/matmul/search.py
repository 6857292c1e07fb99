"""Infers a product's blueprint: chooses a register tile, and then prices all its usual blocks at once.

Every register tile and way of packing is another kernel to compile. So a product leaves the usual ones only
for a clear gain.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.matmul import constraints, cost
from pallas_kernels.cpu.matmul.blocking import Blocking, Count, contraction, least, most, where
from pallas_kernels.native import tiles
from pallas_kernels.planning.blueprint import Blueprint, Order, Size
from pallas_kernels.planning.device import Cpu
from pallas_kernels.planning.instructions import Instruction
from pallas_kernels.problems import Product
from pallas_kernels.problems.contraction import Access
from pallas_kernels.problems.geometry import cdiv, round_up

# Along m, n and k: roughly a factor of 2 apart, and then evened out. Those of k hold whole 3 x 3 windows.
_BLOCK_SIZES = (
    (8, 16, 32, 64, 128, 256, 512, 1024, 2048),
    (32, 64, 128, 192, 256, 512, 1024, 4096, 16384),
    (8, 16, 32, 64, 144, 288, 400, 640, 1200, 2400, 4800),
)
_USUAL_BLOCK = 256, 128, 256  # Register tiles are compared on it.
# An unusual kernel must save this share of the time, and so many cycles.
_CLEAR_SHARE, _CLEAR_CYCLES = 0.03, 2_000
_ALIGNED = 32  # A block along channels starts on a cache line, and on the usual block of scales.
_THIN = 32  # Under so few columns, the left operand is reused too little to be sure that packing pays.
_MOST_ROWS, _WIDTHS = 12, (1, 2, 3, 4, 8)  # Taller or wider partitions save next to no loads.
_FEWEST_SUMS = 10  # With fewer in registers, each multiply-add waits for the one before it.
_FEW_ROWS = 4  # These reuse a transposed right operand too little to repay transposing it.
# A static loop along k of up to so many tiles is unrolled whole, and any other by the usual number.
_SHORT_LOOP, _USUAL_UNROLL = 8, 4
_PROGRAMS_PER_CORE = 8  # Enough to even out the cores' speeds.
_FEWEST_SHARING = 3  # Two threads repeat too little packing to repay a second kernel.
# For measuring: the register tiles, the blocks of each, and the places in the ranking that a candidate loses
# for each choice that it shares with an earlier one.
_TUNED_TILES, _TUNED_BLOCKS, _REPEAT_PENALTY = 5, 12, 8


def best(problem: Product, device: Cpu) -> Blueprint:
    return ranked(problem, device, count=1, blocks=1)[0]


def ranked(problem: Product, device: Cpu, count: int, blocks: int) -> list[Blueprint]:
    """Blueprints, best first: `blocks` for each packing of `count` register tiles of each kind."""
    device = dataclasses.replace(device, cores=speeds.workers(problem, device))
    found: list[tuple[float, Blueprint]] = []

    def multiplying(base: Blueprint) -> float:
        return cost.priced(cost.multiplying(_blocked(Blocking(problem, base), *_USUAL_BLOCK), device))

    for kind_number, kind in enumerate(_kinds(problem, device)):
        bases = _partitions(problem, kind, device)
        bases = bases[:1] if count == 1 and bases and _fills(Blocking(problem, bases[0])) else bases
        times = [_doubted(multiplying(base), base != bases[0]) for base in bases] if bases[1:] else [0]
        for base in [bases[i] for i in np.argsort(times)[:count]]:
            for number, packing in enumerate(_packings(Blocking(problem, base), device)):
                for time, blueprint in _best_blocks(Blocking(problem, packing), device, blocks):
                    found.append((_doubted(time * device.cores, kind_number + number > 0), blueprint))
    return [blueprint for _, blueprint in sorted(found, key=lambda pair: pair[0])]


def _fills(blocking: Blocking) -> bool:
    """Whether the partitions reach so little past the result that no others could clearly gain."""
    axes = blocking.contraction
    rows, columns = (
        blocking.size([blocking.sliding_axis] if blocking.sliding_axis else axes.m),
        axes.sizes[axes.n],
    )
    covered = round_up(rows, blocking.height) * round_up(columns, blocking.panel_width)
    is_usual = not (axes.shares_columns or blocking.has_short_k)
    return is_usual and covered <= rows * columns * (1 + _CLEAR_SHARE)


def _doubted(cycles: float, is_unusual: bool) -> float:
    return cycles * (1 + _CLEAR_SHARE) + _CLEAR_CYCLES if is_unusual else cycles


def varied(problem: Product, device: Cpu) -> list[Blueprint]:
    """Varied blueprints to time. Near neighbours differ little, so each repeat of a choice ranks lower."""
    remaining, chosen = ranked(problem, device, _TUNED_TILES, _TUNED_BLOCKS), []
    seen: collections.Counter[object] = collections.Counter()

    def choices(blueprint: Blueprint) -> list[object]:
        sizes = [
            (side, round(math.log2(size))) for side, size in enumerate(dataclasses.astuple(blueprint.block))
        ]
        registers = blueprint.tile, blueprint.partition, blueprint.across_groups
        return [registers, (blueprint.lhs_order, blueprint.rhs_order), *sizes]

    own = {blueprint: choices(blueprint) for blueprint in remaining}

    def rank(place: int) -> int:
        return place + _REPEAT_PENALTY * sum(seen[choice] for choice in own[remaining[place]])

    while remaining:
        chosen.append(remaining.pop(min(range(len(remaining)), key=rank)))
        seen.update(own[chosen[-1]])
    return list(dict.fromkeys(chosen))


def _dots(problem: Product, device: Cpu) -> list[Instruction]:
    axes = contraction(problem)
    factors = axes.lhs.dtype, axes.rhs.dtype
    return [row for row in reversed(device.dots) if row.takes(factors, problem.accumulator, problem.parts)]


def matrix_tiles(problem: Product, device: Cpu) -> list[Size]:
    """The tile of the device's matrix unit, if it has one that can run the problem."""
    rows = _dots(problem, device) if constraints.has_words_along_k(contraction(problem)) else []
    return [Size(row.rows, tiles.WORDS, row.depth) for row in rows if row.rows > 1]


def _kinds(problem: Product, device: Cpu) -> Iterator[Blueprint]:
    """The kinds of vector that suit the problem, the usual one first."""
    axes, lanes = contraction(problem), device.lanes(problem.accumulator)
    rows, columns = math.prod(axes.sizes[axis] for axis in axes.m), axes.sizes[axes.n]
    depth = axes.sizes[axes.k[-1]]

    def covering(axis: str) -> int:
        """The narrowest vector that holds the axis, or else the widest."""
        return min(lanes, 1 << (axes.sizes[axis] - 1).bit_length())

    def narrowed(axis: str) -> int:
        """`covering` for an axis whose size is compiled in, and else the widest vector."""
        return covering(axis) if is_static(axis) else lanes

    def kind(tile: Size, across_groups: bool = False) -> Blueprint:
        return Blueprint(tile, Size(1, 1, 1), Size(1, 1, 1), across_groups=across_groups)

    is_static = Blocking(problem, kind(Size(1, lanes, 1))).is_static
    yield from map(kind, matrix_tiles(problem, device))
    for row in _dots(problem, device) if depth > 1 and columns >= lanes else ():
        # A window's last word would have to be masked at every step.
        is_even = constraints.has_words_along_k(axes) and depth % row.depth == 0
        if row.rows == 1 and (is_even or constraints.has_plain_k(axes)):
            yield kind(Size(1, lanes, row.depth))
    yield kind(Size(1, narrowed(axes.n), 1))
    is_thin = columns < lanes or (rows <= _FEW_ROWS and axes.rhs.dims[-1].axis in axes.k)
    if constraints.has_lanes_along_k(axes) and depth > 1 and is_thin:
        yield kind(Size(1, 1, narrowed(axes.k[-1])))
    if constraints.has_lanes_across_groups(axes) and columns < lanes:
        yield kind(Size(1, covering(axes.batch[-1]), 1), across_groups=True)


def _partitions(problem: Product, kind: Blueprint, device: Cpu) -> list[Blueprint]:
    """Partitions of a few widths: the tallest that fits, and one that divides m. The usual one is first."""
    blocking, axes = Blocking(problem, kind), contraction(problem)
    if blocking.on_tiles:  # A square has the fewest loads.
        down, across = (min(cdiv(blocking.size(side), kind.tile.m), 2) for side in (axes.m, [axes.n]))
        return [dataclasses.replace(kind, partition=Size(down, across, 1))]
    # Overlapping windows share left vectors between taps, which then take two registers in five.
    sums = device.registers * 3 // 5 if axes.shares_columns else constraints.most_accumulators(device)
    rows = blocking.size([blocking.sliding_axis] if blocking.sliding_axis else axes.m)
    needed, inner = cdiv(axes.sizes[axes.n], blocking.unit(axes.n)), cdiv(axes.sizes[axes.k[-1]], kind.tile.k)
    is_unrolled_whole = blocking.is_static(axes.k[-1]) and inner <= _SHORT_LOOP
    is_static = not axes.m or (blocking.sliding_axis and blocking.is_static(blocking.sliding_axis))
    found: list[Blueprint] = []
    for width in (2 if axes.shares_columns else device.registers // 8, *_WIDTHS):
        width = min(width, needed) if found or blocking.is_static(axes.n) else width
        tallest = min(sums // width, _MOST_ROWS)
        heights = range(min(tallest, rows), 0, -1)
        evened = min(heights, key=lambda height: cdiv(rows, height) * _rows_worth(height, width))
        for height in [evened] if is_static else [tallest, evened]:
            partition = Size(height, width, inner if is_unrolled_whole else _USUAL_UNROLL)
            found.append(dataclasses.replace(kind, partition=partition))
    fitting = [
        each for each in found if constraints.registers(each, problem.accumulator, device) <= device.registers
    ]
    return list(dict.fromkeys(fitting))


def _rows_worth(height: int, width: int) -> float:
    """The time of a partition's step, in rows. Its right tiles cost half a row, and a reloaded row more."""
    return max(height, _FEWEST_SUMS / width) + 0.5 + 0.25 * max(height - cost.POINTER_REGISTERS, 0)


def _packings(blocking: Blocking, device: Cpu) -> Iterator[Blueprint]:
    """The packings to try: both operands packed, a thin product's in place, or the weights packed once."""
    axes, problem, blueprint = blocking.contraction, blocking.problem, blocking.blueprint

    def orders(view: Access, others: Sequence[str], thin: int) -> list[Order | None]:
        gathers = blocking.lane_axis in view.axes and (blocking.lane_axis, 1) not in view.dims[-1].terms
        is_thin = blocking.size(others) <= thin and not axes.shares_columns
        is_computed = (prologue := problem.work_on(view.name)) and prologue.work
        if blocking.on_tiles:  # Gathering is packing enough, for plain rows.
            is_open = view.dims[-1].axis == axes.k[-1] and not (prologue or blocking.needs_packing(view))
            return ["unpacked", None] if is_open else [None]
        is_open = is_thin and not (gathers or is_computed or blocking.needs_packing(view))
        is_read_once = blocking.size(others) == 1 and view.name not in problem.constants
        return [None] if not is_open else ["unpacked"] if is_read_once else [None, "unpacked"]

    for lhs, rhs in itertools.product(
        orders(axes.lhs, [axes.n], _THIN), orders(axes.rhs, axes.m, blueprint.partition.m)
    ):
        # The tiles of one trip share the scales of a quantized operand that is unpacked as it is read.
        unroll = _SHORT_LOOP if rhs and axes.rhs.stored else blueprint.partition.k
        partition = dataclasses.replace(blueprint.partition, k=unroll)
        yield dataclasses.replace(blueprint, partition=partition, lhs_order=lhs, rhs_order=rhs)
    are_weights = axes.rhs.name == "w" and not (
        problem.is_weight_gradient or axes.rhs.stored or "w" in problem.constants
    )
    fits_l3 = problem.array("w").size * blocking.itemsize(axes.rhs) <= device.cache * device.cores
    if are_weights and fits_l3 and device.cores >= _FEWEST_SHARING:
        yield dataclasses.replace(blueprint, shared_packing=True)


def _best_blocks(base: Blocking, device: Cpu, count: int) -> Iterator[tuple[float, Blueprint]]:
    axes, wanted = base.contraction, []
    for side, sizes in zip((axes.m, (axes.n, *axes.batch[-1:]), axes.k), _BLOCK_SIZES, strict=True):
        total = base.size(side) + base.blueprint.tile.k - 1
        wanted.append(sizes[: 1 + sum(size < total for size in sizes)])
    blocking = _blocked(base, *np.ix_(*wanted))
    if np.any((splits := _splits(blocking, device)) > 1):
        both = np.stack(np.broadcast_arrays(1, splits))
        blocking = Blocking(base.problem, dataclasses.replace(blocking.blueprint, split_k=both))  # type: ignore[arg-type]
    all_, times = blocking.blueprint, cost.cycles(blocking, device)
    times = times * most(_scratch(blocking) / max(device.cache, device.l2), 1) ** 2  # Each thread keeps it.
    times, *columns = np.broadcast_arrays(
        times, all_.stage.m, all_.stage.n, all_.stage.k, all_.batch, all_.split_k
    )
    for i in [times.argmin()] if count == 1 else np.argsort(times, None, "stable")[:count]:
        *stage, batch, split = (int(column.flat[i]) for column in columns)
        yield (
            times.flat[i],
            dataclasses.replace(base.blueprint, stage=Size(*stage), batch=batch, split_k=split),
        )


def _scratch(blocking: Blocking) -> Count:
    """The bytes of a thread's scratch, roughly."""
    sums = math.prod(blocking.blocks[axis] for axis in blocking.contraction.out.axes)
    return blocking.stage_bytes + sums * blocking.accumulator.itemsize * (blocking.steps > 1)


def _blocked(base: Blocking, m: Count, n: Count, k: Count) -> Blocking:
    """`base` with a stage near these block sizes, evened out so that the last is not much shorter."""
    axes, blueprint = base.contraction, base.blueprint

    def stage(side: Sequence[str], wanted: Count, unit: int) -> Count:
        inside = 1
        for axis in reversed(side):
            size = round_up(axes.sizes[axis], base.granule(axis))
            length = cdiv(size, cdiv(size, most(wanted // inside, 1)))
            if axis in axes.k[-1:] and axes.lhs.dims[-1] == axes.plain(axis):
                length = where(length > _ALIGNED, least(round_up(length, _ALIGNED), size), length)
            inside = inside * length
        return cdiv(inside, unit)

    stages = Size(
        stage(axes.m, m, base.height),
        stage([axes.n], n, base.panel_width),
        stage(axes.k, k, blueprint.tile.k * blueprint.partition.k),
    )
    batch = stage(axes.batch[-1:], most(n // (stages.n * base.panel_width), 1), 1)
    return Blocking(base.problem, dataclasses.replace(blueprint, stage=stages, batch=batch))


def _splits(blocking: Blocking, device: Cpu) -> Count:
    """Enough partial sums to keep the cores busy, where the result alone has too few blocks."""
    problem = blocking.problem
    if blocking.accumulator != problem.finishing or device.cores == 1:
        return 1
    room = 1 + device.cache * device.cores // (problem.result.size * blocking.accumulator.itemsize)  # In L3.
    wanted = least(cdiv(_PROGRAMS_PER_CORE * device.cores, blocking.programs), room)
    return most(least(wanted, blocking.count(blocking.contraction.k) // 2), 1)
