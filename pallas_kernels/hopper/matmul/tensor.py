"""The tensor-core kernel: matmul, and convolution as the same sum with a moving box for its left operand.

    one persistent block of threads on each multiprocessor, for each of its blocks of the result:
      a pipeline along K, with a BlockSpec for each copy:     its producer runs ahead of the consumers
        each consumer warpgroup unpacks any codes, and runs its `wgmma`s
      each consumer warpgroup finishes its sums, and stores them by TMA while the next block loads

The stores are written by hand, since the pipeline takes no output from more than one warpgroup.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper import pipeline
from pallas_kernels.hopper.call import Call, Launcher, ThreadBlock, part
from pallas_kernels.hopper.matmul.codes import Codes
from pallas_kernels.hopper.matmul.operands import Point
from pallas_kernels.hopper.matmul.stages import Range, as_stored, tiled
from pallas_kernels.hopper.matmul.tiling import WGMMA_ROWS, Tiling
from pallas_kernels.language import loops
from pallas_kernels.language.indices import Index, Ref, Refs, Traced, minimum, steps, unravel
from pallas_kernels.language.windows import Phase
from pallas_kernels.problems import Array, Operands, Results
from pallas_kernels.problems.geometry import cdiv

# Blocks run down this many rows of blocks before they move right, so those that run together form a patch of
# about 8 x 16 and share their operands in L2.
_BAND = 8

Corner = tuple[int, int]  # Where one `wgmma`'s sums start, within a warpgroup's.


class _Shared(NamedTuple):
    """The ring of each factor, each warpgroup's own matrices, and the barriers of the pipeline."""

    factors: Sequence[Ref]
    unpacked: Sequence[Ref | None]
    results: Refs
    filled: Ref
    freed: Ref


@dataclasses.dataclass(frozen=True)
class _Block:
    """One block of the result. Its sum has `counts` steps by axis, of which it runs `steps` from `first`."""

    tiling: Tiling
    origin: Point
    counts: list[Index]
    first: Index
    steps: Traced

    def point(self, step: Index) -> Point:
        places, rest = [], self.first + step
        for count in self.counts[:0:-1]:
            rest, place = rest // count, rest % count
            places.append(place)
        return {**self.origin, **self.tiling.k.origin([rest, *places[::-1]])}


def launch(name: str, tiling: Tiling, arrays: Operands[jax.Array], launcher: Launcher) -> Results:
    pairs = list(zip(tiling.factors, tiling.stages, strict=True))
    given: dict[str, Any] = dict(arrays)
    given |= {view.name: stage.arranged(given[view.name]) for view, stage in pairs}
    consumers = tiling.consumers
    shared = _Shared(
        [stage.buffer(tiling.slots) for stage in tiling.stages],
        [
            tiled((consumers, *stage.unpacked_shape), stage.dtype, stage.swizzle)
            if isinstance(stage, Codes)
            else None
            for stage in tiling.stages
        ],
        {name: stage.buffer(2 * consumers) for name, stage in tiling.results.items()},
        plgpu.Barrier(num_arrivals=sum(stage.count for stage in tiling.stages), num_barriers=tiling.slots),
        plgpu.Barrier(num_arrivals=consumers, num_barriers=tiling.slots),
    )
    outputs = {name: Array(stage.box.view, stage.dtype) for name, stage in tiling.results.items()}
    call = Call(name, functools.partial(_kernel, tiling), outputs, _resident(tiling), consumers + 1, [shared])
    stored = [dim.size for dim in tiling.stored]
    wanted = [tiling.blueprint.split_k, *(dim.size for dim in tiling.contraction.out.dims)]
    cropped = {
        name: lax.slice(result.reshape(stored), [0] * len(stored), wanted)
        for name, result in launcher(call, given).items()
    }
    return tiling.ending.after(cropped, arrays)


def _resident(tiling: Tiling) -> int:
    return min(math.prod(tiling.grid), tiling.device.multiprocessors)


def _kernel(tiling: Tiling, threads: ThreadBlock, inputs: Refs, outputs: Refs, shared: _Shared) -> None:
    resident = _resident(tiling)

    def turn(i: Index) -> None:
        _work(tiling, threads, inputs, outputs, shared, _locate(tiling, threads.number + i * resident))

    loops.each(steps(math.prod(tiling.grid) - threads.number, resident), turn)
    plgpu.wait_smem_to_gmem(0)


def _work(
    tiling: Tiling, threads: ThreadBlock, inputs: Refs, outputs: Refs, shared: _Shared, block: _Block
) -> None:
    blueprint, piece = tiling.blueprint, tiling.piece
    own = blueprint.tile * blueprint.partition
    down, across = unravel(threads.warpgroup, [blueprint.stage.m, blueprint.stage.n])
    top, left = down * own.m, across * own.n
    corners = list(itertools.product(range(0, own.m, piece.m), range(0, own.n, piece.n)))

    sources = zip(tiling.factors, tiling.stages, shared.factors, strict=True)
    copies = [copy for view, stage, buffer in sources for copy in stage.copies(inputs[view.name], buffer)]

    def multiply(step: Index, accumulators: Sequence[Ref]) -> None:
        by_corner = dict(zip(corners, accumulators, strict=True))
        _multiply(tiling, threads, shared, block.point(step), step % tiling.slots, (top, left), by_corner)

    def consume(run: Callable[[Sequence[Ref]], object]) -> None:
        def add_up(*accumulators: Ref) -> list[jax.Array]:
            run(accumulators)
            return [accumulator[...] for accumulator in accumulators]

        sums = pl.run_scoped(add_up, *[plgpu.ACC((piece.m, piece.n), jnp.float32)] * len(corners))
        tiles = [(top + i, left + j, tile) for (i, j), tile in zip(corners, sums, strict=True)]
        _store(tiling, threads, inputs, outputs, shared.results, block.origin, tiles)

    pipeline.run(
        block.steps,
        block.point,
        copies,
        multiply,
        consume,
        tiling.consumers,
        tiling.registers,
        tiling.slots,
        shared.filled,
        shared.freed,
    )


def _multiply(
    tiling: Tiling,
    threads: ThreadBlock,
    shared: _Shared,
    point: Point,
    slot: Index,
    starts: tuple[Index, Index],
    accumulators: Mapping[Corner, Ref],
) -> None:
    """Runs one step of K. It awaits every `wgmma`, so only another consumer keeps the tensor cores busy."""
    blueprint, tile, piece = tiling.blueprint, tiling.blueprint.tile, tiling.piece
    in_registers = tiling.is_left_in_registers

    def operand(i: int, own: Range, summed: Range) -> Ref:
        """A ref to part of factor `i`: `[own, summed]` for the left one, `[summed, own]` for the right."""
        stage, k_major = tiling.stages[i], tiling.k_major[i]
        if isinstance(stage, Codes):
            within = as_stored(k_major, own, (summed[0] % tile.k, summed[1]))
            ref = part(shared.unpacked[i], threads.warpgroup, *within)
        else:
            within = as_stored(k_major, (starts[i] + own[0], own[1]), summed)
            ref = stage.matrix(shared.factors[i], slot, *within)
        return ref.transpose((1, 0)) if k_major == (i == 1) else ref

    def load(row: int, start: int) -> jax.Array:
        width = tiling.stages[0].panel if tiling.k_major[0] else tile.k
        options: dict[str, Any] = {"layout": plgpu.Layout.WGMMA, "optimized": tiling.k_major[0]}
        refs = [operand(0, (row, piece.m), (k, width)) for k in range(start, start + tile.k, width)]
        return jnp.concatenate([plgpu.load(ref, **options) for ref in refs], axis=1)

    for start in range(0, blueprint.block.k, tile.k):
        for stage, buffers, first, matrices in zip(
            tiling.stages, shared.factors, starts, shared.unpacked, strict=True
        ):
            if isinstance(stage, Codes):
                stage.unpack(threads, buffers, slot, point, first, start, part(matrices, threads.warpgroup))
                plgpu.commit_smem()
        held = {row: load(row, start) for row, column in accumulators if in_registers and not column}
        for number in range(blueprint.partition.n):
            corners = [(row, column) for row, column in accumulators if column // tile.n == number]
            calls = list(itertools.product(range(0, tile.k, piece.k), corners))
            for k, (row, column) in calls:
                summed = start + k, piece.k
                rows = held[row][:, k : k + piece.k] if in_registers else operand(0, (row, piece.m), summed)
                plgpu.wgmma(accumulators[row, column], rows, operand(1, (column, piece.n), summed))
            # Each call is one group. Double buffering starts the next right-hand tile while this one runs.
            is_ahead = blueprint.buffering == "double" and number < blueprint.partition.n - 1
            plgpu.wgmma_wait(len(calls) if is_ahead else 0)
        if in_registers:  # TMA may overwrite what threads have read only after a fence.
            plgpu.commit_smem()


def _store(
    tiling: Tiling,
    threads: ThreadBlock,
    inputs: Refs,
    outputs: Refs,
    buffers: Refs,
    origin: Point,
    tiles: Sequence[tuple[Index, Index, jax.Array]],
) -> None:
    """Finishes and stores slabs of 64 rows, through two buffers, so one fills while TMA drains the other."""
    first, ending, warpgroup = tiling.results["result"], tiling.ending, threads.warpgroup
    width, padded = first.panel, tiling.padded(tiling.m, tiling.n)
    lanes = threads.lanes((WGMMA_ROWS, width), plgpu.Layout.WGMMA)

    def point(row: Index, column: Index) -> Point:
        return tiling.m.moved(tiling.n.moved(origin, column), row)

    slabs = itertools.product(tiles, range(0, tiling.piece.m, WGMMA_ROWS), range(0, tiling.piece.n, width))
    for number, ((top, left, sums), i, j) in enumerate(slabs):
        row, column, bias = top + i, left + j, None
        if ending.adds_bias:
            bias = ending.bias(lanes, inputs, point(row + lanes.iota(0), column + lanes.iota(1)), padded)
        results = ending.in_kernel(lanes, sums[i : i + WGMMA_ROWS, j : j + width], bias)
        slot = warpgroup * 2 + number % 2
        plgpu.wait_smem_to_gmem(len(outputs) if number else 0, wait_read_only=True)
        for name, stage in tiling.results.items():
            stage.matrix(buffers[name], slot, (0, WGMMA_ROWS), (0, width))[...] = results[name].astype(
                stage.dtype
            )
        plgpu.commit_smem()
        for name, stage in tiling.results.items():
            for copy in stage.copies(outputs[name], buffers[name]):
                target = part(copy.array, *copy.entries(point(row, column), warpgroup))
                plgpu.copy_smem_to_gmem(part(copy.slots, slot), target)


def _locate(tiling: Tiling, number: Traced) -> _Block:
    axes, (*outer, rows, columns) = tiling.contraction, tiling.grid
    split, *batch, place = unravel(number, [*outer, rows * columns])
    band, place = unravel(place, [cdiv(rows, _BAND), _BAND * columns])
    height = minimum(rows - band * _BAND, _BAND)
    row, column = band * _BAND + place % height, place // height
    *phases, column = unravel(column, [*(window.stride for window in axes.phases.values()), tiling.n.blocks])
    phase = Phase.of(axes.phases, phases)
    point = dict(zip(axes.batch, batch, strict=True)) | phase.shifts | {"split": split}
    point |= tiling.n.origin([column]) | tiling.m.origin(unravel(row, list(tiling.m.counts.values())))

    counts: list[Index] = list((tiling.k.counts | phase.taps).values())
    total = functools.reduce(operator.mul, counts)
    each = steps(total, tiling.blueprint.split_k)
    first = minimum(split * each, total)
    return _Block(tiling, point, counts, first, number.zero + minimum(total - first, each))
