"""Estimates the cycles that a tiling takes.

The constants are for a core with two vector FMAs and two loads a cycle. They were fitted on Zen 3.
"""

import math
from collections.abc import Iterable

from pallas_kernels.contraction import Dims, axes_of
from pallas_kernels.cpu import constraints, grid
from pallas_kernels.cpu.tiling import Stage, Tiling
from pallas_kernels.device import CACHE_LINE, Cpu
from pallas_kernels.geometry import cdiv

_FMA_LATENCY = 4.2
_POINTER_REGISTERS = 7
_LOOP_ENTRY = 6
_BLOCK_ENTRY = 300
_WAKE = 30_000
_FAR_BYTES_PER_CYCLE = 6  # From beyond L2, in long runs.
_RUN_START = 40  # Until the hardware prefetcher has found a new run.
_WRITE_START = 200  # Scattered writes also fault fresh pages in long before they fill them.
_STREAMS = 8  # The runs that it follows at once.
_DEQUANTIZE = 2  # For each vector.
_MAX_SCRATCH = 2 << 20


def cycles(t: Tiling, device: Cpu, splits: Iterable[int]) -> dict[int, float]:
    """For each of these values of `split_k`."""
    c = t.c
    phases = math.prod(min(window.stride, window.size) for window in c.phases.values())
    packing = sum(_reading(t, side) for side in (0, 1)) + _BLOCK_ENTRY
    work = phases * (multiplying(t, device) + t.count(tuple(c.sizes)) * packing)
    work *= max(constraints.scratch_bytes(t) / _MAX_SCRATCH, 1) ** 2
    blocks = t.count((*c.batch, *c.m, c.n))
    writing = t.problem.result.size * t.accumulator.itemsize / _FAR_BYTES_PER_CYCLE
    writing += blocks * _runs_in(t, c.out) * _WRITE_START

    def with_splits(count: int) -> float:
        total, programs = work + writing * (2 * count if count > 1 else 1), blocks * count
        # The last programs leave cores idle, and a core that is held up costs part of a program's time.
        rounds = cdiv(programs, device.cores) + 0.25 * (device.cores > 1)
        return min(total / programs * rounds + _WAKE, total) + _WAKE * (count > 1)

    return {count: with_splits(count) for count in sorted(splits)}


def multiplying(t: Tiling, device: Cpu) -> float:
    """The loops over partitions, for one stride phase."""
    c, partition = t.c, t.blueprint.partition
    tiles, (rows, elements, panels) = partition.m * partition.n, t.partitions
    spilled = _share_beyond(constraints.scratch_bytes(t), device.l2)
    depth, inner = t.volume(c.k), t.volume(c.k[-1:])
    summing = depth * _step(t, device) + depth // inner * _LOOP_ENTRY * (1 if inner > partition.k else 0.3)
    taps = math.prod(w.taps / (min(w.stride, w.size) * c.sizes[axis]) for axis, w in c.phases.items())
    summing *= taps * math.prod(_used(t, axis) for axis in c.k)

    ending = 12 + tiles * (1.5 + 2 * (t.lane_axis != c.n) + 3 * spilled * (t.steps > 1)) + 2 * partition.m
    addressing = len(c.m) * (4 if t.rows_are_regular else 3 * partition.m) / (elements * panels)
    outer = [axis for axis in c.m if t.blocks[axis] > 1][:1]
    used = math.prod(_used(t, axis) for axis in (*c.batch[-1:], c.n, *outer))
    refetching = spilled * t.lhs.nbytes / 16
    return t.count(tuple(c.sizes)) * (
        rows * elements * panels * used * (summing + ending + addressing) + refetching
    )


def _step(t: Tiling, device: Cpu) -> float:
    """One tile along k of one partition."""
    c, partition, (rows, _, panels) = t.c, t.blueprint.partition, t.partitions
    tiles = partition.m * partition.n
    left: float = tiles if c.n in axes_of(c.lhs) else partition.m
    if c.n in axes_of(c.lhs) and t.rows_are_regular and _slides(t):
        left *= (partition.m + partition.k - 1) / (partition.m * partition.k)
    loads = left + partition.n + (0 if t.rows_are_regular else 2 * max(partition.m - _POINTER_REGISTERS, 0))
    # Integers take a multiply and an add, unless a dot-product instruction does both.
    arithmetic = tiles / 2 * (2 if t.accumulator.kind == "i" and t.depth == 1 else 1)
    for stage, stored, count in zip((t.lhs, t.rhs), c.stored, (left, partition.n), strict=True):
        if not stage.is_packed:
            loads += 3 * count * sum(any(grid.overhang(t, stage, i)) for i in range(len(stage.dims)))
            dequantizing = _DEQUANTIZE - 0.5 * (stage is t.rhs and t.scales_sums)
            arithmetic += count * (dequantizing if stored else 0.5 * (stage.source != t.accumulator))
    step = max(arithmetic, loads / 2, (tiles + loads + 1) / 5, _FMA_LATENCY) + 0.04 * loads

    # A panel streams from L2, or from further away once the right stage outgrows that.
    streamed = partition.n * t.lanes * t.accumulator.itemsize
    if rows > 1 and t.rhs.nbytes > device.l1 / 2:
        step = max(step, streamed / 20) + streamed / 400
        step += streamed / 50 * _share_beyond(t.rhs.nbytes, device.l2 / 2)
    # The rows' slice of the left stage should stay in L1. Where k is not minor, each k takes a line or two.
    if panels > 1:
        rows_bytes = partition.m * t.unit(c.k[-1]) * t.lhs.dtype.itemsize
        is_across = bool(t.lhs.runs) and any(axis in c.m for axis, _ in t.lhs.runs[-1].terms)
        slice_bytes = t.volume(c.k) * (CACHE_LINE + rows_bytes if is_across else rows_bytes)
        step += 0.5 * _share_beyond(slice_bytes, device.l1 / 2)
    return step


def _slides(t: Tiling) -> bool:
    """Whether the next row at one k reads what this row reads at a neighbouring k."""
    pair = {*t.c.m[-1:], t.c.k[-1]}
    return any({axis for axis, factor in run.terms if abs(factor) == 1} == pair for run in t.lhs.runs)


def _share_beyond(size: float, capacity: float) -> float:
    return max(0.0, 1 - capacity / max(size, 1))


def _used(t: Tiling, axis: str) -> float:
    """The share of the blocks along `axis` that is not skipped."""
    unit = t.panel_width if axis == t.c.n else t.unit(axis)
    return cdiv(t.c.sizes[axis], unit) * unit / (t.counts[axis] * t.blocks[axis])


def _runs_in(t: Tiling, dims: Dims) -> int:
    """The separate stretches of memory in one block."""
    runs, whole = 1, True
    for dim in reversed(dims):
        first, last = dim.reach(t.blocks)
        length = min(last - first + 1, dim.size)
        runs *= 1 if whole else length
        whole = whole and length == dim.size
    return runs


def _reading(t: Tiling, side: int) -> float:
    """Bringing one block of an operand in, and packing it."""
    stage: Stage = (t.lhs, t.rhs)[side]
    stored = t.c.stored[side]
    elements = math.prod(min(run.extent, cdiv(stage.dims[run.dim].size, run.step)) for run in stage.runs)
    runs = min(_runs_in(t, stage.dims), elements)
    size = elements * (stored.quantization.bits / 8 if stored else stage.source.itemsize)
    fetching = max(size, runs * CACHE_LINE) / _FAR_BYTES_PER_CYCLE + runs * _RUN_START
    if not stage.is_packed:
        # Unless k is its minor axis, every k of the block is a stream of its own.
        streams = 1 if set(axes_of(stage.dims[-1:])) & set(t.c.k) else t.volume(t.c.k)
        crowding = min(max(math.log2(streams / _STREAMS), 0) / 3, 1) * elements / 2
        return (fetching + crowding) * (0.8 if t.partitions[0 if side else 2] == 1 else 2)
    chunks = [run.chunk for run in stage.runs if run.chunk > 1]
    vectors = cdiv(math.prod(chunks), t.lanes) * ((3 if len(chunks) > 1 else 1) + _DEQUANTIZE * bool(stored))
    scattered = 0 if stage.runs[-1].chunk > 1 else math.prod(chunks)
    return fetching + stage.size / math.prod(chunks) * (2 + vectors + scattered)
