"""The tensor-core routine: matmul, and convolution as the same sum with a moving box for its left operand.

One persistent block on each multiprocessor takes its turn at the blocks of the result.
  The producer warpgroup runs ahead through K, and into the next block, filling a ring of slots.
  Each consumer warpgroup waits for a slot, starts its `wgmma`s, and frees the slot before, which those of
  the step before have by then finished reading. It then finishes its sums and stores them by TMA.

Pallas' `emit_pipeline` gives a buffer one view and one way to fill it, so the ring is written out here.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import scalars as s
from pallas_kernels.geometry import cdiv
from pallas_kernels.hopper import call, operands
from pallas_kernels.hopper.lanes import Lanes
from pallas_kernels.hopper.operands import Operand, Point, Refs
from pallas_kernels.hopper.stages import Stage
from pallas_kernels.hopper.tiling import WGMMA_ROWS, Tiling
from pallas_kernels.problems import Array

# Blocks run down this many rows of blocks before they move right, so those that run together form a patch of
# about 8 x 16 and share their operands in L2.
_BAND = 8


class _Shared(NamedTuple):
    factors: Sequence[Any]
    results: Sequence[Any]
    filled: Any
    freed: Any


class _Block(NamedTuple):
    """The origin of a block, the number of blocks along each axis of the sum, and its own steps of those."""

    point: Point
    counts: list[Any]
    first: Any
    steps: Any


def launch(name: str, t: Tiling, arrays: Sequence[Any]) -> list[jax.Array]:
    *factors, bias = operands.arguments(t.problem, t.c, arrays)
    views = list(map(_viewed, factors, t.factors, t.stages))
    arrivals = sum(stage.copies for stage in t.stages) + (not all(stage.box for stage in t.stages))
    shared = _Shared(
        [stage.buffer(t.slots) for stage in t.stages],
        [stage.buffer(2 * t.consumers) for stage in t.results],
        plgpu.Barrier(num_arrivals=arrivals, num_barriers=t.slots),
        plgpu.Barrier(num_arrivals=t.consumers, num_barriers=t.slots),
    )
    outputs = call.run(
        name,
        functools.partial(_kernel, t),
        (views, bias),
        [Array(stage.box.view, stage.dtype) for stage in t.results if stage.box],
        blocks=_resident(t),
        warpgroups=t.consumers + 1,
        scratch=[shared],
    )
    stored, wanted = [dim.size for dim in t.stored], [t.blueprint.split_k, *(dim.size for dim in t.c.out)]
    return t.ending.after([lax.slice(x.reshape(stored), [0] * len(stored), wanted) for x in outputs], bias)


def _viewed(refs: Refs, factor: Operand, stage: Stage) -> Refs:
    values = refs.values
    if extra := stage.operand.dims[-1].size - factor.dims[-1].size:
        values = jnp.pad(values.reshape(-1, factor.dims[-1].size), [(0, 0), (0, extra)])
    return refs._replace(values=values.reshape(stage.box.view) if stage.box else values)


def _resident(t: Tiling) -> int:
    return min(math.prod(t.grid), t.device.multiprocessors)


def _kernel(
    t: Tiling, turn: Any, inputs: tuple[Sequence[Refs], Any], outputs: Sequence[Any], shared: _Shared
) -> None:
    warpgroup = lax.axis_index(call.WARPGROUP_AXIS)
    lax.cond(
        s.equal(warpgroup, t.consumers),
        lambda: _produce(t, turn, inputs[0], shared),
        lambda: _consume(t, turn, inputs[1], outputs, shared, warpgroup),
    )


def _for_each_block(t: Tiling, turn: Any, body: Callable[[_Block, Any], None]) -> None:
    """Calls `body` with each of this multiprocessor's blocks, and the slot of its first step."""
    resident = _resident(t)

    def step(i: Any, slot: Any) -> Any:
        block = _locate(t, s.add(turn, s.mul(i, resident)))
        body(block, slot)
        return s.rem(s.add(slot, block.steps), t.slots)

    s.loop(s.steps(s.sub(math.prod(t.grid), turn), resident), step, np.int32(0))


def _locate(t: Tiling, number: Any) -> _Block:
    *outer, rows, columns = t.grid
    split, *batch, place = s.unravel(number, [*outer, rows * columns])
    band, place = s.unravel(place, [cdiv(rows, _BAND), _BAND * columns])
    height = s.minimum(s.sub(rows, s.mul(band, _BAND)), _BAND)
    column, down = _divide(place, height)
    *phases, column = s.unravel(column, [*(window.stride for window in t.c.phases.values()), t.n.blocks])
    shifts, taps = operands.phased(t.c, phases)
    point = dict(zip(t.c.batch, batch, strict=True)) | shifts | {"split": split} | t.n.origin([column])
    point |= t.m.origin(s.unravel(s.add(s.mul(band, _BAND), down), list(t.m.counts.values())))

    counts = list((t.k.counts | taps).values())
    total = functools.reduce(lambda a, b: a * b, counts)
    each = s.steps(total, t.blueprint.split_k)
    first = s.minimum(split * each, total)
    return _Block(point, counts, first, s.minimum(s.sub(total, first), each))


def _divide(x: Any, divisor: Any) -> tuple[Any, Any]:
    if isinstance(divisor, int):
        return s.div(x, divisor), s.rem(x, divisor)
    return lax.div(s.int32(x), divisor), lax.rem(s.int32(x), divisor)


def _produce(t: Tiling, turn: Any, factors: Sequence[Refs], shared: _Shared) -> None:
    if t.registers:
        plgpu.set_max_registers(t.registers["producer"], action="decrease")
    zero = s.mul(turn, 0)
    loaders = list(zip(t.stages, factors, shared.factors, strict=True))

    def fill(block: _Block, first_slot: Any, step: Any) -> None:
        places, rest = [], s.add(block.first, step)
        for count in block.counts[:0:-1]:
            rest, place = _divide(rest, count)
            places.append(place)
        point = {**block.point, **t.k.origin([rest, *places[::-1]])}
        slot = s.rem(s.add(first_slot, step), t.slots)
        plgpu.barrier_wait(shared.freed.at[slot])
        for stage, refs, buffer in loaders:
            for source, target in (
                stage.transfers(refs.values, buffer, slot, point, zero) if stage.box else ()
            ):
                plgpu.copy_gmem_to_smem(source, target, shared.filled.at[slot])
        if gathered := [loader for loader in loaders if not loader[0].box]:
            for stage, refs, buffer in gathered:
                stage.gather(refs, buffer, slot, point)
            plgpu.commit_smem()
            plgpu.barrier_arrive(shared.filled.at[slot])

    _for_each_block(t, turn, lambda block, slot: s.each(block.steps, functools.partial(fill, block, slot)))
    # Pallas requires that every phase of a barrier is awaited.
    s.each(t.slots, lambda slot: plgpu.barrier_wait(shared.freed.at[slot]))


def _consume(
    t: Tiling, turn: Any, bias: Any, outputs: Sequence[Any], shared: _Shared, warpgroup: Any
) -> None:
    if t.registers:
        plgpu.set_max_registers(t.registers["consumer"], action="increase")
    b, own = t.blueprint, t.blueprint.tile * t.blueprint.partition
    top, left = map(s.mul, s.unravel(warpgroup, [b.stage.m, b.stage.n]), (own.m, own.n))
    corners = list(itertools.product(range(0, own.m, b.tile.m), range(0, own.n, t.piece)))

    def free(slot: Any) -> None:
        plgpu.barrier_arrive(shared.freed.at[s.rem(slot, t.slots)])

    def add_up(block: _Block, first_slot: Any, *accumulators: Any) -> list[jax.Array]:
        def step(i: Any) -> None:
            slot = s.rem(s.add(first_slot, i), t.slots)
            plgpu.barrier_wait(shared.filled.at[slot])
            _multiply(t, shared.factors, slot, top, left, dict(zip(corners, accumulators, strict=True)))
            s.when(s.less(0, i), lambda: free(s.add(first_slot, i, -1)))

        s.each(block.steps, step)
        sums = [accumulator[...] for accumulator in accumulators]
        s.when(s.less(0, block.steps), lambda: free(s.add(first_slot, block.steps, -1)))
        return sums

    def work(block: _Block, first_slot: Any) -> None:
        accumulators = [plgpu.ACC((b.tile.m, t.piece), jnp.float32)] * len(corners)
        sums = pl.run_scoped(functools.partial(add_up, block, first_slot), *accumulators)
        tiles = [(s.add(top, i), s.add(left, j), x) for (i, j), x in zip(corners, sums, strict=True)]
        _store(t, bias, outputs, shared.results, warpgroup, block.point, tiles)

    s.each(t.slots, free)
    _for_each_block(t, turn, work)
    plgpu.wait_smem_to_gmem(0)


def _multiply(
    t: Tiling,
    buffers: Sequence[Any],
    slot: Any,
    top: Any,
    left: Any,
    accumulators: dict[tuple[int, int], Any],
) -> None:
    """One step. On return, no `wgmma` of an earlier step is in flight."""
    b, (lhs, rhs) = t.blueprint, t.stages
    in_registers = lhs.swizzle != rhs.swizzle
    in_panels = any(stage.k_major and not stage.is_matrix for stage in t.stages[in_registers:])
    depth = rhs.panel if in_panels else b.tile.k

    def operand(i: int, own: tuple[Any, int], k: tuple[int, int]) -> Any:
        ref = t.stages[i].matrix(buffers[i], slot, *((own, k) if t.stages[i].k_major else (k, own)))
        return ref if t.stages[i].k_major != bool(i) else ref.transpose((1, 0))

    def load(rows: tuple[Any, int], start: int) -> jax.Array:
        width = lhs.panel if lhs.k_major else b.tile.k
        refs = [operand(0, rows, (k, width)) for k in range(start, start + b.tile.k, width)]
        options: dict[str, Any] = {"layout": plgpu.Layout.WGMMA, "optimized": lhs.k_major}
        return jnp.concatenate([plgpu.load(ref, **options) for ref in refs], axis=1)

    for start in range(0, b.block.k, b.tile.k):
        rows = {i: (s.add(top, i), b.tile.m) for i, _ in accumulators}
        held = {i: load(rows[i], start) for i in rows} if in_registers else {}
        for tile in range(b.partition.n):
            corners = [(i, j) for i, j in accumulators if j // b.tile.n == tile]
            calls = list(itertools.product(range(0, b.tile.k, depth), corners))
            for k, (i, j) in calls:
                a = held[i][:, k : k + depth] if held else operand(0, rows[i], (start + k, depth))
                plgpu.wgmma(accumulators[i, j], a, operand(1, (s.add(left, j), t.piece), (start + k, depth)))
            # Each call is one group. Double buffering keeps two right-hand tiles in flight, and single one.
            plgpu.wgmma_wait(len(calls) * (2 if b.buffering == "double" else 1))
        if in_registers:
            # The next loads reuse the registers, and TMA may overwrite what threads read only after a fence.
            plgpu.wgmma_wait(0)
            plgpu.commit_smem()


def _store(
    t: Tiling,
    bias: Any,
    outputs: Sequence[Any],
    buffers: Sequence[Any],
    warpgroup: Any,
    origin: Point,
    tiles: Sequence[tuple[Any, Any, jax.Array]],
) -> None:
    """Finishes slabs of 64 rows into two buffers in turn, so that one fills while the other leaves."""
    width, zero = t.results[0].panel, s.mul(warpgroup, 0)
    lanes = Lanes((WGMMA_ROWS, width), plgpu.Layout.WGMMA)
    slabs = itertools.product(tiles, range(0, t.blueprint.tile.m, WGMMA_ROWS), range(0, t.piece, width))
    for number, ((top, left, sums), i, j) in enumerate(slabs):
        row, column = s.add(top, i), s.add(left, j)
        added = None
        if bias is not None:
            each = t.m.moved(t.n.moved(origin, s.add(column, lanes.iota(1))), s.add(row, lanes.iota(0)))
            added = t.ending.bias(lanes, bias, each, t.results[0].padded)
        results = t.ending.in_kernel(lanes, sums[i : i + WGMMA_ROWS, j : j + width], added)
        slot, corner = s.add(s.mul(warpgroup, 2), number % 2), t.m.moved(t.n.moved(origin, column), row)
        plgpu.wait_smem_to_gmem(len(outputs) if number else 0, wait_read_only=True)
        for stage, buffer, values in zip(t.results, buffers, results, strict=True):
            stage.matrix(buffer, slot, (0, WGMMA_ROWS), (0, width))[...] = values.astype(
                np.dtype(stage.dtype)
            )
        plgpu.commit_smem()
        for stage, buffer, output in zip(t.results, buffers, outputs, strict=True):
            for target, source in stage.transfers(output, buffer, slot, corner, zero):
                plgpu.copy_smem_to_gmem(source, target)
