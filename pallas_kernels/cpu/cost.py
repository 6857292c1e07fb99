"""Infers a product's blueprint: lists the candidates, and ranks them by an estimate of their cycles.

The constants are cycles on a core with two vector FMAs and two loads a cycle. They were fitted on Zen 3.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from pallas_kernels.blueprint import Blueprint, Size
from pallas_kernels.contraction import Contraction, axes_of, contraction
from pallas_kernels.cpu import constraints, grid, loaders
from pallas_kernels.cpu.tiling import Stage, Tiling
from pallas_kernels.device import CACHE_LINE, Cpu
from pallas_kernels.geometry import cdiv
from pallas_kernels.problems import Product

_FMA_LATENCY = 4
_POINTER_REGISTERS = 7
_LOOP_ENTRY = 6
_PROGRAM = 300
_WAKE = 30_000
_BYTES_PER_CYCLE_FAR = 8  # From beyond L2, in long runs.
_RUN_START = 20  # Until the prefetcher has found a new run.
_MAX_SCRATCH = 4 << 20
_MAX_PARTIAL_SUMS = 4 << 20


def ranked(problem: Product, device: Cpu) -> list[Blueprint]:
    """The candidates, fastest first."""
    c, dtype = contraction(problem), problem.accumulator

    def estimate(blueprint: Blueprint) -> float:
        return cycles(problem, Tiling(c, blueprint, dtype), device)

    def best(blueprints: Iterator[Blueprint], count: int) -> list[Blueprint]:
        return sorted(dict.fromkeys(blueprints), key=estimate)[:count]

    fitting = (
        b
        for b in _partitions(c, device.lanes(dtype))
        if constraints.registers(b, dtype, device) <= device.registers
    )
    results = []
    for blueprint in best((_blocked(c, b, 256, 128, 256) for b in fitting), 4):
        tilings = (Tiling(c, staged, dtype) for staged in _stages(c, blueprint))
        staged = best((_split(problem, t, device) for t in tilings), 3)
        results += [variant for b in staged for variant in _packings(Tiling(c, b, dtype))]
    return best(iter(results), len(results))


def _partitions(c: Contraction, lanes: int) -> Iterator[Blueprint]:
    """Every kind of vector that suits the problem, with each register tile that is not wider than it."""
    rows, columns = math.prod(c.sizes[axis] for axis in c.m), c.sizes[c.n]

    def narrowed(size: int) -> int:
        return min(lanes, 1 << (size - 1).bit_length())

    kinds = [(Size(1, narrowed(columns), 1), False, cdiv(columns, lanes))]
    if constraints.has_lanes_along_k(c) and c.sizes[c.k[-1]] > 1 and (columns < 2 * lanes or rows <= 4):
        kinds.append((Size(1, 1, narrowed(c.sizes[c.k[-1]])), False, columns))
    if constraints.has_lanes_across_groups(c) and columns < lanes:
        kinds.append((Size(1, narrowed(c.sizes[c.batch[-1]]), 1), True, columns))
    for tile, across_groups, widest in kinds:
        for m, n in itertools.product(range(1, min(rows, 14) + 1), range(1, min(widest, 8) + 1)):
            yield Blueprint(tile, Size(m, n, 1), Size(1, 1, 1), across_groups=across_groups)


def _blocked(c: Contraction, blueprint: Blueprint, m: int, n: int, k: int) -> Blueprint:
    """With a stage near these block sizes, evened out so that the last block is not much shorter."""
    tile, partition = blueprint.tile, blueprint.partition
    inner = cdiv(c.sizes[c.k[-1]], tile.k)
    partition = Size(partition.m, partition.n, inner if inner <= 8 else 4)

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


def _stages(c: Contraction, blueprint: Blueprint) -> Iterator[Blueprint]:
    def sizes(axes: tuple[str, ...], choices: list[int]) -> list[int]:
        total = math.prod(c.sizes[axis] for axis in axes) + blueprint.tile.k
        return [size for size in choices if size < total] + [size for size in choices if size >= total][:1]

    ms = sizes(c.m, [32, 64, 128, 256, 512, 1024, 2048])
    ns = sizes((c.n, *c.batch[-1:]), [32, 64, 128, 256, 512, 1024, 4096])
    ks = sizes(c.k, [16, 64, 128, 256, 400, 640, 1200, 4096])
    yield from dict.fromkeys(_blocked(c, blueprint, *block) for block in itertools.product(ms, ns, ks))


def _split(problem: Product, t: Tiling, device: Cpu) -> Blueprint:
    """Splits k where the result alone has too few blocks to keep the cores busy."""
    programs = t.count((*t.c.batch, *t.c.m, t.c.n))
    room = 1 + _MAX_PARTIAL_SUMS // (problem.result.size * t.accumulator.itemsize)
    room = room if problem.accumulator == problem.finishing else 1
    splits = min(cdiv(8 * device.cores, programs), t.count(t.c.k) // 2, room)
    split = dataclasses.replace(t.blueprint, split_k=max(splits, 1))
    return min(t.blueprint, split, key=lambda b: cycles(problem, Tiling(t.c, b, t.accumulator), device))


def _packings(t: Tiling) -> Iterator[Blueprint]:
    """With each operand packed, and unpacked where that leaves no bounds check or gather in the inner loop."""
    unpacked = Tiling(
        t.c, dataclasses.replace(t.blueprint, lhs_order="unpacked", rhs_order="unpacked"), t.accumulator
    )
    orders = []
    for stage in (unpacked.lhs, unpacked.rhs):
        gathers = t.lane_axis in axes_of(stage.dims) and (t.lane_axis, 1) not in stage.dims[-1].terms
        possible = not gathers and not loaders.needs_packing(t, stage)
        orders.append([None, "unpacked"][: 1 + possible])
    for lhs, rhs in itertools.product(*orders):
        yield dataclasses.replace(t.blueprint, lhs_order=lhs, rhs_order=rhs)


def cycles(problem: Product, t: Tiling, device: Cpu) -> float:
    c = t.c
    if constraints.scratch_bytes(t) > _MAX_SCRATCH:
        return math.inf
    phases = math.prod(min(window.stride, window.size) for window in c.phases.values())
    itemsizes = [array.dtype.itemsize for array in problem.factors[:: -1 if c.swapped else 1]]
    programs = t.count((*c.batch, *c.m, c.n)) * t.splits
    blocks = t.count(tuple(c.sizes)) * phases
    reading = sum(_reading(t, stage, size) for stage, size in zip((t.lhs, t.rhs), itemsizes, strict=True))
    total = _multiplying(t, device) * phases + blocks * (reading + _PROGRAM)
    result = problem.result.size * t.accumulator.itemsize
    total += result / _BYTES_PER_CYCLE_FAR * (2 * t.splits if t.splits > 1 else 1)
    total += t.count((*c.batch, *c.m, c.n)) * t.splits * _runs_in(t, c.out) * _RUN_START
    # The last programs leave cores idle, and a core that is held up costs up to a program's time.
    rounds = cdiv(programs, device.cores) + 0.25 * (device.cores > 1)
    return min(total / programs * rounds + _WAKE, total) + _WAKE * (t.splits > 1)


def _multiplying(t: Tiling, device: Cpu) -> float:
    """The cycles of the loops over partitions, for one phase."""
    c, partition, itemsize = t.c, t.blueprint.partition, t.accumulator.itemsize
    tiles = partition.m * partition.n
    left = tiles if c.n in axes_of(c.lhs) else partition.m
    loads = left + partition.n + (0 if t.rows_are_regular else max(partition.m - _POINTER_REGISTERS, 0))
    for stage, count in ((t.lhs, left), (t.rhs, partition.n)):
        if not stage.is_packed:
            loads += 3 * count * sum(any(grid.overhang(t, stage, i)) for i in range(len(stage.dims)))
    step = max(tiles / 2, loads / 2, (tiles + loads + 1) / 5, _FMA_LATENCY) + 0.03 * loads

    rows, elements, panels = t.partitions
    depth = t.volume(c.k)
    # A panel streams from L2, or from further away once the right stage outgrows it.
    streamed = partition.n * t.lanes * itemsize
    if rows > 1 and t.rhs.size * itemsize > device.l1 / 2:
        step = max(step, streamed / 20) + streamed / 400
    if rows > 1:
        step += streamed / 50 * _share_beyond(t.rhs.size * itemsize, device.l2 / 2)
    if panels > 1:
        step += 0.3 * _share_beyond(partition.m * t.volume(c.k) * t.unit(c.k[-1]) * itemsize, device.l1 / 2)
    held = (t.lhs.size + t.rhs.size + math.prod(t.scratch_shapes[2])) * itemsize
    spilled = _share_beyond(held, device.l2)

    entries = depth // t.volume(c.k[-1:]) * (t.volume(c.k[-1:]) > partition.k)
    ending = 12 + 1.5 * tiles + (2 * tiles if t.lane_axis != c.n else 0) + 3 * spilled * tiles * (t.steps > 1)
    addressing = len(c.m) * (4 if t.rows_are_regular else 3 * partition.m) / (elements * panels)
    outer = next((axis for axis in c.m if t.blocks[axis] > 1), None)
    used = math.prod(_used(t, axis) for axis in (*c.batch[-1:], c.n, *([outer] if outer else [])))
    taps = math.prod(w.taps / (min(w.stride, w.size) * c.sizes[axis]) for axis, w in c.phases.items())
    summed = math.prod(_used(t, axis) for axis in c.k) * taps
    each = summed * (depth * step + entries * _LOOP_ENTRY) + ending + addressing
    refetching = spilled * t.lhs.size * itemsize / 16
    return t.count(tuple(c.sizes)) * (rows * elements * panels * used * each + refetching)


def _share_beyond(size: float, capacity: float) -> float:
    return max(0.0, 1 - capacity / max(size, 1))


def _used(t: Tiling, axis: str) -> float:
    """The share of the blocks along `axis` that is not skipped."""
    unit = t.panel_width if axis == t.c.n else t.unit(axis)
    return cdiv(t.c.sizes[axis], unit) * unit / (t.counts[axis] * t.blocks[axis])


def _runs_in(t: Tiling, dims: tuple) -> float:
    """The separate stretches of memory in one block."""
    runs, whole = 1.0, True
    for dim in reversed(dims):
        first, last = dim.reach(t.blocks)
        length = min(last - first + 1, dim.size)
        runs *= 1 if whole else length
        whole = whole and length == dim.size
    return runs


def _reading(t: Tiling, stage: Stage, itemsize: int) -> float:
    """The cycles to bring one block of an operand in."""
    elements = math.prod(min(run.extent, cdiv(stage.dims[run.dim].size, run.step)) for run in stage.runs)
    runs = min(_runs_in(t, stage.dims), elements)
    fetching = max(elements * itemsize, runs * CACHE_LINE) / _BYTES_PER_CYCLE_FAR + runs * _RUN_START
    if not stage.is_packed:
        return fetching * (1 if t.partitions[0] == 1 else 3)
    chunks = [run.chunk for run in stage.runs if run.chunk > 1]
    vectors = cdiv(math.prod(chunks), t.lanes) * (3 if len(chunks) > 1 else 1)
    scattered = 0 if stage.runs[-1].chunk > 1 else math.prod(chunks)
    return fetching + stage.size / math.prod(chunks) * (2 + vectors + scattered)
