"""Chooses a tensor-core blueprint: lists the candidates, drops those that do not fit, and ranks the rest.

Costs are clock cycles of one multiprocessor. Like those of `speeds.py`, the constants have not been measured.
"""

import itertools
import math
from collections.abc import Iterator

from pallas_kernels.errors import SetupError, require
from pallas_kernels.hopper import speeds
from pallas_kernels.hopper.lanes import WARPGROUP
from pallas_kernels.hopper.matmul.codes import Codes
from pallas_kernels.hopper.matmul.stages import SWIZZLES
from pallas_kernels.hopper.matmul.tiling import (
    WGMMA_COLUMNS,
    WGMMA_ROWS,
    Tiling,
    compute_dtype,
    matrices,
    validated,
)
from pallas_kernels.planning.blueprint import Blueprint, Size
from pallas_kernels.planning.device import Gpu
from pallas_kernels.problems import Product
from pallas_kernels.problems.geometry import cdiv, round_up

_BARRIERS = 100  # The cycles of one step's barriers.
_ISSUING = 64  # The cycles to issue one TMA copy, whose coordinates a single thread works out.
_UNPACKED = 16  # The elements that the threads unpack in a cycle, at eight instructions each.
# 128 sums a thread leave room for an epilogue.
_MOST_SUMS = 128 * WARPGROUP
_WIDTHS = (256, 192, 128, 96, 64, 32, 16)
# The tiles of a warpgroup along m, and the warpgroups along m and n. Those along m unpack the same codes.
_HEIGHTS = ((1, 2, 1), (2, 2, 1), (1, 1, 1))
_QUANTIZED_HEIGHTS = ((1, 1, 2), (2, 1, 2), (4, 1, 2))
# Enough steps for a partial sum to repay its store.
_FEWEST_STEPS = 4


def infer(problem: Product, device: Gpu) -> Blueprint:
    candidates = list(_candidates(problem, device))
    require(bool(candidates), "no tensor-core blueprint fits; use Blueprint.unit()", result=problem.result)
    return min(candidates, key=lambda pair: pair[0])[1]


def _candidates(problem: Product, device: Gpu) -> Iterator[tuple[float, Blueprint]]:
    axes, itemsize = matrices(problem), compute_dtype(problem).itemsize
    rows, columns = math.prod(axes.sizes[axis] for axis in axes.m), axes.sizes[axes.n]
    # A tile is at least half full, and no narrower than it is tall unless the columns are few.
    widths = [n for n in _WIDTHS if min(columns / 4, WGMMA_ROWS) <= n < 2 * round_up(columns, WGMMA_COLUMNS)]
    # A narrower swizzle pays only where the channels would leave a wider one part empty.
    depths = [swizzle // itemsize for swizzle in SWIZZLES]
    depths = [k for k in depths if k == depths[0] or axes.sizes[axes.k[-1]] % (2 * k)]
    heights = _HEIGHTS + _QUANTIZED_HEIGHTS * problem.is_quantized
    for (tiles, warpgroups, across), n, k in itertools.product(heights, widths, depths):
        height = WGMMA_ROWS * tiles * warpgroups
        if WGMMA_ROWS * tiles * n > _MOST_SUMS or height >= 2 * round_up(rows, WGMMA_ROWS):
            continue
        levels = Size(WGMMA_ROWS, n, k), Size(tiles, 1, 1), Size(warpgroups, across, 1)
        try:
            tiling = validated(problem, Blueprint(*levels), device)
        except SetupError:
            continue
        splits = min(device.multiprocessors // math.prod(tiling.grid), tiling.k.blocks // _FEWEST_STEPS)
        for split_k in {1, max(splits, 1)}:
            yield cycles(tiling, split_k), Blueprint(*levels, split_k=split_k)


def cycles(tiling: Tiling, splits: int) -> float:
    """The estimated cycles with K cut into `splits`, whatever the tiling's own blueprint says."""
    block, problem, multiprocessors = tiling.blueprint.block, tiling.problem, tiling.device.multiprocessors
    stored = problem.accumulator if splits > 1 else problem.result.dtype
    storing = block.m * block.n * stored.itemsize / speeds.L2_BYTES
    waves = cdiv(math.prod(tiling.grid[1:]) * splits, multiprocessors)
    total = waves * (cdiv(tiling.k.blocks, splits) * _step(tiling) + storing + _BARRIERS)
    if tiling.copied_bytes:
        total += speeds.copying(tiling.copied_bytes, tiling.device)
    if splits > 1:
        written_and_read = 2 * splits * problem.result.size * stored.itemsize
        total += speeds.copying(written_and_read, tiling.device)
    return total


def _step(tiling: Tiling) -> float:
    """The cycles of one stage along K: its slowest part's, if there are warpgroups to overlap the others."""
    block, itemsize = tiling.blueprint.block, tiling.dtype.itemsize
    multiplying = block.m * block.n * block.k * itemsize / 2 / speeds.TENSOR_MULTIPLY_ADDS
    calls = block.m // WGMMA_ROWS * (block.n // tiling.piece.n)
    reading = calls * (WGMMA_ROWS + tiling.piece.n) * block.k * itemsize / speeds.SHARED_BYTES
    # Short rows make more requests of L2 for the same bytes.
    copying = (
        sum(stage.nbytes * math.sqrt(SWIZZLES[0] / stage.swizzle) for stage in tiling.stages)
        / speeds.L2_BYTES
    )
    issuing = _ISSUING * sum(stage.count for stage in tiling.stages)
    codes = [stage for stage in tiling.stages if isinstance(stage, Codes)]
    unpacking = tiling.consumers * sum(stage.length for stage in codes) * block.k / _UNPACKED
    busy = (
        max(multiplying, reading, unpacking)
        if tiling.consumers > 1
        else max(multiplying, reading) + unpacking + _BARRIERS
    )
    return max(busy, copying, issuing) + (_BARRIERS / (tiling.slots - 1) if tiling.slots > 1 else copying)
