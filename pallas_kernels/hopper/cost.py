"""Chooses a tensor-core blueprint: lists the candidates, drops those that do not fit, and ranks the rest.

The figures are clock cycles of one multiprocessor. They follow from the H100's data sheet or are guesses;
none has been measured.
"""

import itertools
import math
from collections.abc import Iterator

from pallas_kernels.blueprint import Blueprint, Size
from pallas_kernels.device import Gpu
from pallas_kernels.errors import SetupError
from pallas_kernels.geometry import cdiv, round_up
from pallas_kernels.hopper import tiling
from pallas_kernels.hopper.lanes import WARPGROUP
from pallas_kernels.hopper.stages import SWIZZLES
from pallas_kernels.hopper.tiling import WGMMA_ROWS, Tiling
from pallas_kernels.problems import Product

# Per cycle: multiply-adds of 16-bit operands, and bytes from shared memory, from L2 and to or from HBM.
_MULTIPLY_ADDS, _SHARED_BYTES, _L2_BYTES, _MEMORY_BYTES = 4096, 128, 48, 14
# A step's barriers, a round of gathered loads, and the launch that adds partial sums.
_STEP, _ROUND_TRIP, _LAUNCH = 100, 800, 5000
# 128 sums a thread leave room for an epilogue.
_MOST_SUMS = 64 * 256


def infer(problem: Product, device: Gpu) -> Blueprint:
    return min(_candidates(problem, device), key=lambda pair: pair[0])[1]


def _candidates(problem: Product, device: Gpu) -> Iterator[tuple[float, Blueprint]]:
    c, itemsize = tiling.matrices(problem), tiling.compute_dtype(problem).itemsize
    rows, columns = math.prod(c.sizes[axis] for axis in c.m), c.sizes[c.n]
    widths = [
        n for n in (256, 192, 128, 96, 64, 32, 16) if min(columns / 4, 64) <= n < 2 * round_up(columns, 16)
    ]
    # A narrower swizzle pays only where the channels would leave a wider one part empty.
    depths = [swizzle // itemsize for swizzle in SWIZZLES]
    depths = [k for k in depths if k == depths[0] or c.sizes[c.k[-1]] % (2 * k)]
    for (tiles, warpgroups), n, k in itertools.product([(1, 2), (2, 2), (1, 1)], widths, depths):
        height = WGMMA_ROWS * tiles * warpgroups
        if WGMMA_ROWS * tiles * n > _MOST_SUMS or height >= 2 * round_up(rows, WGMMA_ROWS):
            continue
        levels = Size(WGMMA_ROWS, n, k), Size(tiles, 1, 1), Size(warpgroups, 1, 1)
        try:
            t = tiling.validated(problem, Blueprint(*levels), device)
        except SetupError:
            continue
        splits = min(device.multiprocessors // math.prod(t.grid), t.k.blocks // 4)
        for split_k in {1, max(splits, 1)}:
            yield _cycles(t, split_k), Blueprint(*levels, split_k=split_k)


def _cycles(t: Tiling, splits: int) -> float:
    block, itemsize, multiprocessors = t.blueprint.block, t.dtype.itemsize, t.device.multiprocessors
    calls = block.m // WGMMA_ROWS * (block.n // t.piece)
    multiplying = block.m * block.n * block.k * itemsize / 2 / _MULTIPLY_ADDS
    reading = calls * (WGMMA_ROWS + t.piece) * block.k * itemsize / _SHARED_BYTES
    # Short rows make more requests of L2 for the same bytes.
    copying = sum(stage.nbytes * math.sqrt(SWIZZLES[0] / stage.swizzle) for stage in t.stages) / _L2_BYTES
    rounds = [cdiv(x.nbytes, itemsize * x.run * x.loads * WARPGROUP) for x in t.stages if not x.box]
    gathering = _ROUND_TRIP * sum(rounds)
    step = max(multiplying, reading, copying, gathering) + _STEP / (t.slots - 1)
    storing = block.m * block.n * (4 if splits > 1 else t.problem.result.dtype.itemsize) / _L2_BYTES
    waves = cdiv(math.prod(t.grid) * splits, multiprocessors)
    adding = _LAUNCH + 8 * splits * t.problem.result.size / (_MEMORY_BYTES * multiprocessors)
    return waves * (cdiv(t.k.blocks, splits) * step + storing + _STEP) + adding * (splits > 1)
