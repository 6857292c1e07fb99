"""Infers a product's blueprint: lists the register tiles that suit it, and searches their blocks by cost."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from pallas_kernels.blueprint import Blueprint, Size
from pallas_kernels.contraction import Contraction, axes_of, contraction
from pallas_kernels.cpu import constraints, cost, loaders
from pallas_kernels.cpu.tiling import Tiling
from pallas_kernels.device import Cpu
from pallas_kernels.geometry import cdiv
from pallas_kernels.problems import Product

Block = tuple[int, ...]

_SIZES = (
    (8, 32, 64, 128, 256, 512, 1024, 2048),
    (32, 64, 128, 256, 512, 1024, 4096, 16384),
    (8, 16, 64, 128, 256, 400, 640, 1200, 4096),
)
_FIRST_BLOCK: Block = (256, 128, 256)
_MAX_PARTIAL_SUMS = 4 << 20
_SHORTLIST = 80


def ranked(problem: Product, device: Cpu, breadth: int = 2) -> list[Blueprint]:
    """The candidates tried, fastest first. `breadth` register tiles of each kind of vector are searched."""
    c = contraction(problem)
    estimates: dict[Blueprint, float] = {}

    @functools.cache
    def estimate(base: Blueprint, block: Block) -> float:
        t = Tiling(problem, _blocked(c, base, *block))
        by_splits = cost.cycles(t, device, {1, _splits(t, device)})
        splits = min(by_splits, key=by_splits.__getitem__)
        estimates[dataclasses.replace(t.blueprint, split_k=splits)] = by_splits[splits]
        return by_splits[splits]

    def descend(base: Blueprint) -> Block:
        block, choices = _FIRST_BLOCK, _block_sizes(c, base)
        for axis in (2, 0, 1, 2):
            trials = [(*block[:axis], size, *block[axis + 1 :]) for size in choices[axis]]
            block = min(trials, key=functools.partial(estimate, base))
        return block

    def quality(base: Blueprint) -> float:
        return cost.multiplying(Tiling(problem, _blocked(c, base, *_FIRST_BLOCK)), device)

    for kind in _kinds(problem, device):
        for base in sorted(_partitions(problem, kind, device), key=quality)[:breadth]:
            packed, *others = _packings(Tiling(problem, base))
            # Unpacked operands want other blocks, and pay only where little is reused.
            is_thin = min(math.prod(c.sizes[axis] for axis in c.m), c.sizes[c.n], c.sizes[c.k[-1]]) <= 32
            for block in {descend(start) for start in [packed, *others[-1:] * is_thin]}:
                for variant in (packed, *others):
                    estimate(variant, block)
    return sorted(estimates, key=estimates.__getitem__)


def varied(problem: Product, device: Cpu) -> list[Blueprint]:
    """For measuring. Near neighbours differ little, so each repeat of a choice ranks lower."""
    remaining, chosen = ranked(problem, device, breadth=5)[:_SHORTLIST], []
    seen: collections.Counter[object] = collections.Counter()

    def choices(b: Blueprint) -> list[object]:
        sizes = [(level, round(math.log2(size))) for level, size in enumerate(dataclasses.astuple(b.block))]
        return [(b.tile, b.partition, b.across_groups), (b.lhs_order, b.rhs_order), *sizes]

    while remaining:
        best = min(
            enumerate(remaining), key=lambda pair: pair[0] + 8 * sum(seen[c] for c in choices(pair[1]))
        )[1]
        remaining.remove(best)
        chosen.append(best)
        seen.update(choices(best))
    return chosen


def _kinds(problem: Product, device: Cpu) -> Iterator[Blueprint]:
    """The kinds of vector that suit the problem, each with the widest partition that is of use."""
    c, lanes = contraction(problem), device.lanes(problem.accumulator)
    rows, columns = math.prod(c.sizes[axis] for axis in c.m), c.sizes[c.n]

    def narrowed(size: int) -> int:
        return min(lanes, 1 << (size - 1).bit_length())

    def kind(tile: Size, widest: int, across_groups: bool = False) -> Blueprint:
        partition = Size(min(rows, 12), min(widest, 8), 1)
        return Blueprint(tile, partition, Size(1, 1, 1), across_groups=across_groups)

    yield kind(Size(1, narrowed(columns), 1), cdiv(columns, lanes))
    if constraints.has_plain_k(c) and c.sizes[c.k[-1]] > 1:
        if columns < 2 * lanes or rows <= 4:
            yield kind(Size(1, 1, narrowed(c.sizes[c.k[-1]])), columns)
        depth = constraints.dot_depth(problem, device)
        if depth > 1 and columns >= lanes and c.n not in axes_of(c.lhs):
            yield kind(Size(1, lanes, depth), cdiv(columns, lanes))
    if constraints.has_lanes_across_groups(c) and columns < lanes:
        yield kind(Size(1, narrowed(c.sizes[c.batch[-1]]), 1), columns, across_groups=True)


def _partitions(problem: Product, widest: Blueprint, device: Cpu) -> list[Blueprint]:
    """Those that fit the registers, without the ones that a further row and column would still improve."""
    c = contraction(problem)
    # Overlapping windows share left vectors between taps, which need registers too.
    most = device.registers * 3 // 5 if c.n in axes_of(c.lhs) else device.registers
    sizes = itertools.product(range(1, widest.partition.m + 1), range(1, widest.partition.n + 1))
    shapes = [dataclasses.replace(widest, partition=Size(m, n, 1)) for m, n in sizes if m * n <= most]
    fitting = [b for b in shapes if constraints.registers(b, problem.accumulator, device) <= device.registers]
    largest = max(b.partition.m * b.partition.n for b in fitting)
    return [b for b in fitting if 2 * b.partition.m * b.partition.n >= largest]


def _packings(t: Tiling) -> Iterator[Blueprint]:
    """With each operand packed, and then unpacked where that needs no zeros and no gather."""
    orders: list[list[object]] = []
    for stage in (t.lhs, t.rhs):
        gathers = t.lane_axis in axes_of(stage.dims) and (t.lane_axis, 1) not in stage.dims[-1].terms
        orders.append([None] if gathers or loaders.needs_packing(t, stage) else [None, "unpacked"])
    for lhs, rhs in itertools.product(*orders):
        yield dataclasses.replace(t.blueprint, lhs_order=lhs, rhs_order=rhs)  # type: ignore[arg-type]


def _block_sizes(c: Contraction, blueprint: Blueprint) -> list[list[int]]:
    choices = []
    for axes, sizes in zip((c.m, (c.n, *c.batch[-1:]), c.k), _SIZES, strict=True):
        total = math.prod(c.sizes[axis] for axis in axes) + blueprint.tile.k - 1
        choices.append(
            [size for size in sizes if size < total] + [size for size in sizes if size >= total][:1]
        )
    return choices


def _blocked(c: Contraction, blueprint: Blueprint, m: int, n: int, k: int) -> Blueprint:
    """With a stage near these block sizes, evened out so that the last block is not much shorter."""
    tile, partition = blueprint.tile, blueprint.partition
    inner = cdiv(c.sizes[c.k[-1]], tile.k)
    unrolled = inner if inner <= 8 else 4
    if c.stored[1] and blueprint.rhs_order == "unpacked":
        unrolled = min(inner, 8)  # So that the tiles of one trip share their scales.
    partition = Size(partition.m, partition.n, unrolled)

    def stage(axes: tuple[str, ...], wanted: int, unit: int) -> int:
        inside = 1
        for axis in reversed(axes):
            size = c.sizes[axis] + (-c.sizes[axis] % tile.k if axis == c.k[-1] else 0)
            if inside * size > wanted:
                return cdiv(inside * cdiv(size, cdiv(size, max(wanted // inside, 1))), unit)
            inside *= size
        return cdiv(inside, unit)

    width = partition.n * (1 if blueprint.across_groups else tile.n)
    stages = Size(stage(c.m, m, partition.m), stage((c.n,), n, width), stage(c.k, k, tile.k * partition.k))
    batch = stage(c.batch[-1:], max(n // (stages.n * width), 1), 1) if c.batch else 1
    return dataclasses.replace(blueprint, partition=partition, stage=stages, batch=batch)


def _splits(t: Tiling, device: Cpu) -> int:
    """Enough partial sums to keep the cores busy, where the result alone has too few blocks."""
    if t.accumulator != t.problem.finishing:
        return 1
    programs = t.count((*t.c.batch, *t.c.m, t.c.n))
    room = 1 + _MAX_PARTIAL_SUMS // (t.problem.result.size * t.accumulator.itemsize)
    return max(min(cdiv(8 * device.cores, programs), t.count(t.c.k) // 2, room), 1)
