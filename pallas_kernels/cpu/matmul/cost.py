"""Estimates the cycles of the main loop, as a sum of things that it does, each at a measured price.

`python -m benchmarks.costs.fit` finds the prices, from the times that lie beside it.
"""

import math

import numpy as np

from pallas_kernels.cpu import speeds, tile_product
from pallas_kernels.cpu.matmul.blocking import Blocking, Count, least, most, where
from pallas_kernels.cpu.speeds import share_beyond
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import CACHE_LINE, Cpu
from pallas_kernels.problems.contraction import Access, axes_of
from pallas_kernels.problems.geometry import cdiv, round_up

Amounts = dict[str, Count]

# In cycles, beside those of the inner loop's tightest limit, its "step". A vector counts double on a core
# that takes it in halves.
PRICES = {
    "load": 0.061,  # Of a vector, in that loop.
    "row reloaded": 0.4,  # Its address, in that loop.
    "segment": 0.94,
    "sum stored": 1.1,  # A vector, after each block along k.
    "sum beyond L1": 2.2,  # A line of those, that the next block finds in L2.
    "partition": 18.0,
    "call": 36.0,  # Of the block product.
    "block": 150.0,
    "vector packed": 0.58,
    "vector transposed": 1.0,
    "row packed": 4.3,
    "operation": 0.7,  # On a vector, in a prologue or an epilogue, or to decode it.
    "line awaited": 8.7,  # Of an operand, with too little multiplying to hide it.
    "stretch read": 18.0,
    "line read in place": 0.079,
    "line among streams": 2.7,  # Read in place, where each k is another stream.
    "line packed into L2": 3.4,
    "line from L3": 0.77,  # Of a right stage, in the inner loop.
    "line reread": 1.2,  # Of stages that L2 does not hold, by each block.
    "line evicted": 6.6,  # Touched again by a block that L2 does not hold.
    "line written": 17.0,
    "stretch written": 26.0,
    "column swept": 11.0,  # In each block, for an epilogue's operands and reductions.
}

# A usual core.
_LOADS_PER_CYCLE, _INSTRUCTIONS_PER_CYCLE, _L2_BYTES_PER_CYCLE = 2, 5, 32
POINTER_REGISTERS = 8  # Those that the inner loop leaves free for rows.
_LOADS_PER_GUARD = 3  # Of a vector that may lie past the array's end.
_STREAMS = 16  # With more, the lines that are prefetched for a later panel crowd each other out.
_STEPS_TO_HIDE_A_LINE = 12  # In cycles. With so many to each, half of the wait is hidden.
_FITTED_L3 = 16  # The bytes that it gives in a cycle, on the processors that were measured.
_DECODING = 4  # The operations that turn codes into a vector of values.
_SPLITTING = 6  # Those that give one more plane of a vector.


def cycles(blocking: Blocking, device: Cpu) -> Count:
    """The estimated cycles. Partial sums and shared packing each take one more kernel."""
    kernels = (blocking.splits > 1) + int(blocking.blueprint.shared_packing)
    work, programs = priced(amounts(blocking, device)), blocking.programs * blocking.splits
    return speeds.parallel(work, programs, device.cores) + kernels * speeds.KERNEL_CYCLES


def priced(amounts: Amounts) -> Count:
    return sum(amount if name == "step" else PRICES[name] * amount for name, amount in amounts.items())


def stepping(steps: Count, blueprint: Blueprint, loads: float, device: Cpu, slots: float = 1) -> Amounts:
    """The amounts of so many steps of the block product, each with so many loads, from L1."""
    tiles = blueprint.partition.m * blueprint.partition.n
    limits = (
        tiles * slots / device.multipliers,
        loads / _LOADS_PER_CYCLE,
        (tiles + loads + 1) / _INSTRUCTIONS_PER_CYCLE,
        speeds.FMA_LATENCY,
    )
    return {"step": steps * max(limits), "load": steps * loads * 2 / device.multipliers}


def multiplying(blocking: Blocking, device: Cpu) -> Amounts:
    """The amounts that the partition decides. Its rows lie along one axis, or are cut from all of m."""
    axes, partition, half = blocking.contraction, blocking.blueprint.partition, 2 / device.multipliers
    loads = _left_loads(blocking) + partition.n
    if blocking.blueprint.rhs_order == "unpacked" and axes.sizes[axes.n] % blocking.panel_width:
        loads += _LOADS_PER_GUARD * partition.n
    # The right stage streams past each partition of rows.
    stage, streamed = _right_stage(blocking), partition.n * device.vector_bytes * (blocking.partitions[0] > 1)
    from_l3 = share_beyond(stage, device.l2 / 2) * _FITTED_L3 / device.l3_bytes_per_cycle

    def covered(axis: str) -> int:
        return cdiv(axes.sizes[axis], blocking.granule(axis))

    rows = math.prod(map(covered, axes.m))
    if not blocking.sliding_axis:
        # Blocks start anew on each place of the axes outside the one that they cut.
        span = math.prod(where(blocking.blocks[axis] > 1, axes.sizes[axis], 1) for axis in axes.m)
        whole, rest = np.divmod(span, blocking.volume(axes.m))
        rows = rows // span * (whole * blocking.partitions[0] + cdiv(rest, blocking.height))
    strips = rows * math.prod(map(covered, axes.batch)) * math.prod(blocking.phases)
    partitions, blocks = strips * covered(axes.n), blocking.count(axes.k)
    taps = math.prod(
        window.taps / (min(window.stride, window.size) * axes.sizes[axis])
        for axis, window in axes.phases.items()
    )
    segments, is_long = partitions * taps * blocking.size(axes.k[:-1]), 1 - blocking.is_short
    steps = segments * covered(axes.k[-1])
    if blocking.on_tiles:
        calls, length = (
            strips * blocks * blocking.counts[axes.n],
            steps * blocking.depth / (partitions * blocks),
        )
        # A row of a window over a few channels is one segment.
        inner = axes.k[-2:] if blocking.is_static(axes.k[-1]) and not axes.phases else axes.k[-1:]
        pieces, panels = (
            blocking.volume(axes.k[: -len(inner)]) * taps,
            covered(axes.n) / blocking.counts[axes.n],
        )
        step = calls * tile_product.cycles(
            blocking.on_tiles, length, pieces, panels, blocking.volume(inner) * blocking.depth
        )
        return {
            "step": step,
            "line from L3": steps * streamed * blocking.planes / CACHE_LINE * from_l3,
            "sum stored": partitions * blocking.height * partition.n * half,
            "call": calls,
        }
    found = stepping(steps, blocking.blueprint, loads, device, blocking.instruction.slots)
    return found | {
        "step": most(found["step"], steps * (stage > device.l1 / 2) * streamed / _L2_BYTES_PER_CYCLE),
        "row reloaded": steps * max(partition.m - POINTER_REGISTERS, 0) * (not blocking.sliding_axis),
        "line from L3": steps * streamed / CACHE_LINE * from_l3,
        "segment": segments * blocking.counts[axes.k[-1]] * is_long,
        "sum stored": partitions
        * partition.m
        * partition.n
        * half
        * (blocks * is_long + (blocking.lane_axis != axes.n)),
        "partition": partitions * blocks,
        "call": strips * blocks * blocking.counts[axes.n] * is_long,
    }


def _left_loads(blocking: Blocking) -> float:
    """The left operand's loads in one step. A depthwise window's rows and unrolled taps share theirs."""
    axes, partition = blocking.contraction, blocking.blueprint.partition
    if not axes.shares_columns:
        return partition.m
    for dim in axes.lhs.dims if blocking.has_static_k else ():
        stride, dilation = (
            abs(dict(dim.terms).get(axis or "", 0)) for axis in (blocking.sliding_axis, axes.k[-1])
        )
        if stride and dilation:
            reached = {
                stride * row + dilation * tap for row in range(partition.m) for tap in range(partition.k)
            }
            return len(reached) * partition.n / partition.k
    return partition.m * partition.n


def amounts(blocking: Blocking, device: Cpu) -> Amounts:
    """How much of each priced thing all the programs do together."""
    axes, blueprint = blocking.contraction, blocking.blueprint
    found = multiplying(blocking, device)
    found["block"] = math.prod(blocking.phases) * blocking.programs * blocking.count(axes.k)
    left, left_bytes = _reading(blocking, axes.lhs, blueprint.lhs_order != "unpacked", device)
    right, right_bytes = _reading(blocking, axes.rhs, blueprint.rhs_order != "unpacked", device)
    found |= {name: left[name] + right[name] for name in left}
    found["line awaited"] /= 1 + found["step"] / (found["line awaited"] * _STEPS_TO_HIDE_A_LINE)

    problem, itemsize = blocking.problem, blocking.accumulator.itemsize
    epilogue, lines = problem.work_on(problem.slot), problem.result.size * itemsize / CACHE_LINE
    arrays, carried = epilogue.arrays if epilogue else 1, lines * (blocking.count(axes.k) - 1)
    results = math.prod(blocking.blocks[axis] for axis in axes.out.axes) * itemsize
    stages, room = blocking.stage_bytes, speeds.USABLE_SHARE_OF_L2 * device.l2
    footprint = left_bytes + right_bytes + results * where(blocking.steps > 1, 1, arrays)
    packed = found["vector packed"] * device.multipliers * device.vector_bytes / (2 * CACHE_LINE)
    packed = packed * blocking.itemsize(axes.rhs) / itemsize
    return found | {
        "sum beyond L1": carried * share_beyond(results, device.l1),
        "line packed into L2": packed * share_beyond(stages, device.l1),
        "line reread": found["block"] * stages / CACHE_LINE * share_beyond(stages, room),
        "line evicted": (packed + carried + lines * arrays * bool(epilogue)) * share_beyond(footprint, room),
        "line written": lines * (arrays + (blocking.splits > 1) * (blocking.splits + bool(epilogue))),
        "stretch written": blocking.programs * blocking.splits * blocking.stretches(axes.out.dims) * arrays,
        "column swept": blocking.programs * blocking.blocks[axes.n] * bool(epilogue),
        "operation": found["operation"]
        + (epilogue.work if epilogue else 0) * _vectors(problem.result.size, blocking, device),
    }


def _right_stage(blocking: Blocking) -> Count:
    """The bytes of the right stage."""
    axes = set(blocking.contraction.rhs.axes)
    return math.prod(blocking.blocks[axis] for axis in axes) * blocking.itemsize(blocking.contraction.rhs)


def _vectors(elements: Count, blocking: Blocking, device: Cpu) -> Count:
    return elements * (blocking.accumulator.itemsize * 2 / (device.vector_bytes * device.multipliers))


def _reading(blocking: Blocking, view: Access, is_packed: bool, device: Cpu) -> tuple[Amounts, Count]:
    """What it takes to bring an operand in and pack it, and the bytes of L2 that one block needs for it."""
    axes, prologue, sizes = (
        blocking.contraction,
        blocking.problem.work_on(view.name),
        blocking.contraction.sizes,
    )
    reaches = blocking.reaches(view.dims)
    apart = [math.prod(blocking.blocks[axis] for axis, _ in dim.terms) for dim in view.dims]
    elements = math.prod(map(least, reaches, apart))
    # Blocks at the ends of plain dimensions are packed no further than the array goes.
    plain = [dim.axis for dim in view.dims if len(dim.terms) == 1]
    used = math.prod(
        round_up(sizes[axis], blocking.granule(axis)) / (blocking.counts[axis] * blocking.blocks[axis])
        for axis in plain
    )
    sharers = least(blocking.sharers(view), cdiv(blocking.programs, device.cores))
    phases = where((view.name == "y") & (blocking.steps == 1), 1, math.prod(blocking.phases))
    blocks = phases * used * blocking.programs * blocking.count(axes.k) / (sharers if is_packed else 1)

    is_constant = view.name in blocking.problem.constants and is_packed and not axes.phases
    is_shared = view is axes.rhs and blocking.blueprint.shared_packing
    itemsize = view.stored.quantization.bits / 8 if view.stored else view.dtype.itemsize
    arrays, stretches = (
        max(prologue.arrays, 1) if prologue else 1,
        1 if is_constant or is_shared else least(blocking.stretches(view.dims), elements),
    )
    lines = arrays * most(elements * (itemsize / CACHE_LINE), stretches)
    packed = (
        0
        if is_constant or not is_packed
        else phases * used * blocking.count(view.axes)
        if is_shared
        else blocks
    )
    vectors, minor = packed * _vectors(elements, blocking, device), axes_of(view.dims[-1:])
    along = axes.k[-1] if blocking.depth > 1 and view is axes.lhs else blocking.lane_axis
    is_transposed = along in view.axes and along not in minor
    work = (
        (prologue.work if prologue else 0)
        + _DECODING * bool(view.stored)
        + (view.dtype != blocking.stage_dtype(view))
        + _SPLITTING * (blocking.planes - 1) * (view is axes.rhs)
    )
    # In place, each use decodes it again.
    uses = 1 if blocking.on_tiles else blocking.partitions[0 if view is axes.rhs else 2]
    decoded = vectors if is_packed else blocks * uses * _vectors(elements, blocking, device)
    streams = 1 if set(minor) & set(axes.k) else blocking.volume(axes.k)
    in_place = blocks * lines * (not is_packed)
    found = {
        "vector packed": vectors,
        "vector transposed": vectors * is_transposed,
        "row packed": packed * elements / least(reaches[-1], apart[-1]),
        "operation": decoded * work,
        "line awaited": blocks * lines,
        "stretch read": blocks * arrays * stretches,
        "line read in place": in_place * uses,
        "line among streams": in_place * share_beyond(streams, _STREAMS),
    }
    return found, lines * CACHE_LINE * (sharers == 1) + elements * blocking.itemsize(view) * is_packed
