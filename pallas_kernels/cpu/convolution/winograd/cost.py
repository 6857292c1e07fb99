"""Estimates the cycles of the one kernel, mostly at the main loop's prices, and searches its blueprints."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.convolution.winograd import points
from pallas_kernels.cpu.convolution.winograd.layout import Layout
from pallas_kernels.cpu.matmul import constraints
from pallas_kernels.cpu.matmul.cost import Amounts, priced, stepping
from pallas_kernels.language import summation
from pallas_kernels.planning.blueprint import Blueprint, Size
from pallas_kernels.planning.device import CACHE_LINE, Cpu
from pallas_kernels.problems import Product
from pallas_kernels.problems.geometry import cdiv, round_up

# In cycles, beside the main loop's. `python -m benchmarks.costs.fit` finds them.
PRICES = {
    "point transformed": 1.2,  # A vector, at one of the points, on its way there or back.
    "point beyond L2": 6.1,  # A line of those.
}

# Of the tiles, of n and of the depth.
_BLOCK_SIZES = (16, 32, 48, 72, 96, 144), (32, 64, 128, 256), (32, 64, 128, 256)
_FIRST_BLOCK = 72, 128, 64
_MOST_ROWS = 8  # Each takes a pointer.
_UNROLL = 4
_PROGRAMS_PER_CORE = 2  # That a split of k aims for. Each partial sum is brought back from the points.


def cycles(layout: Layout, device: Cpu) -> float:
    """The estimated cycles. Partial sums take one more kernel."""
    found = amounts(layout, device)
    work = sum(price * found.pop(name) for name, price in PRICES.items()) + priced(found)
    return speeds.parallel(work, layout.programs, device.cores) + speeds.KERNEL_CYCLES * (
        layout.blueprint.split_k > 1
    )


def amounts(layout: Layout, device: Cpu) -> Amounts:
    """How much of each priced thing all the programs do together."""
    problem, blueprint, scratch = layout.problem, layout.blueprint, layout.scratch
    partition, boxes, tiles = blueprint.partition, math.prod(layout.boxes), math.prod(layout.tiles)
    depth, panels = layout.shape(layout.patched)[-1], cdiv(layout.shape(layout.tiled)[-1], layout.panel_width)
    if layout.sums_tiles:
        partitions = layout.rows // partition.m * depth / layout.depth
        terms, runs, rights, results = tiles, boxes, tiles * layout.depths, depth * blueprint.split_k
    else:
        partitions = layout.rows // partition.m * tiles / math.prod(layout.box)
        terms, runs, rights, results = depth, layout.depths, depth * boxes, tiles

    half, lines = 2 / device.multipliers, device.vector_bytes / CACHE_LINE  # Of a vector.
    calls, columns = blueprint.batch * partitions * panels * runs, panels * partition.n
    patches = tiles * round_up(depth, layout.width) // blueprint.tile.n * layout.grid[-2]
    staged, sums = blueprint.batch * (patches + columns * rights), calls * partition.m * partition.n
    room = speeds.USABLE_SHARE_OF_L2 * device.l2
    stages = scratch["lhs"].nbytes + scratch["rhs"].nbytes + scratch["sums"].nbytes / scratch["sums"].shape[0]
    carried = sums * (layout.steps > 1) * speeds.share_beyond(layout.scratch_bytes, room)
    return stepping(calls / runs * terms, blueprint, partition.m + partition.n, device) | {
        **dict.fromkeys(("call", "partition", "segment"), calls),
        "sum stored": sums * half,
        "sum beyond L1": sums * lines,
        "point transformed": (staged + blueprint.batch * columns * results) * half,
        "vector transposed": 9 * rights * columns * half * (problem.slot == "x"),
        "point beyond L2": (staged * speeds.share_beyond(stages, room) + carried) * lines,
        "line awaited": sum(factor.nbytes for factor in problem.factors) / CACHE_LINE,
        "line written": problem.result.nbytes / CACHE_LINE * blueprint.split_k,
    }


@functools.lru_cache(maxsize=256)
def ranked(problem: Product, device: Cpu) -> list[Blueprint]:
    """The candidates tried, fastest first: for each register tile, one block size is changed at a time."""
    device = dataclasses.replace(device, cores=speeds.workers(problem, device))
    estimates: dict[Blueprint, float] = {}

    @functools.cache
    def estimate(base: Blueprint, block: tuple[int, ...]) -> float:
        layouts = _split(_blocked(problem, base, *block), device)
        estimates.update(own := {layout.blueprint: cycles(layout, device) for layout in layouts})
        return min(own.values())

    for base in _bases(problem, device):
        block: tuple[int, ...] = _FIRST_BLOCK
        for side in (0, 1, 2, 0):
            trials = [(*block[:side], size, *block[side + 1 :]) for size in _BLOCK_SIZES[side]]
            block = min(trials, key=functools.partial(estimate, base))
    return sorted(estimates, key=estimates.__getitem__)


def _bases(problem: Product, device: Cpu) -> Iterator[Blueprint]:
    """For each size of tile, the tallest partitions of a few widths, all of whole cache lines."""
    lanes, per_line = device.lanes(problem.accumulator), max(CACHE_LINE // device.vector_bytes, 1)
    widths = {per_line, max(per_line, device.registers // 8), max(per_line, device.registers // 16)}
    for side, width in itertools.product(points.PAIRS, sorted(widths)):
        bases = [
            Blueprint(Size(1, lanes, 1), Size(rows, width, _UNROLL), Size(1, 1, 1), batch=(side + 2) ** 2)
            for rows in range(min(_MOST_ROWS, constraints.most_accumulators(device) // width), 0, -1)
        ]
        yield from bases[:3]


def _blocked(problem: Product, base: Blueprint, tiles: int, columns: int, depth: int) -> Layout:
    """The layout of `base` with blocks near these sizes, evened out."""
    layout, unit = Layout(problem, base), base.block

    def evened(size: int, wanted: int) -> int:
        return cdiv(size, cdiv(size, wanted))

    tiles, depth = min(tiles, math.prod(layout.tiles)), evened(layout.shape(layout.patched)[-1], depth)
    m, k = (depth, tiles) if layout.sums_tiles else (tiles, depth)
    stage = Size(
        cdiv(m, unit.m), cdiv(evened(layout.shape(layout.tiled)[-1], columns), unit.n), cdiv(k, unit.k)
    )
    return Layout(problem, dataclasses.replace(base, stage=stage))


def _split(layout: Layout, device: Cpu) -> list[Layout]:
    """The splits of k to try. A weight gradient is split to fill the cores, and to keep its sums short."""
    if not layout.sums_tiles:
        return [layout]
    boxes = math.prod(layout.boxes)
    least = cdiv(boxes, summation.LONG_RUN)
    wanted = cdiv(_PROGRAMS_PER_CORE * device.cores, layout.programs)
    counts = {cdiv(boxes, cdiv(boxes, max(count, least))) for count in (1, cdiv(wanted, 2), wanted)}
    return [
        Layout(layout.problem, dataclasses.replace(layout.blueprint, split_k=count))
        for count in sorted(counts)
    ]
