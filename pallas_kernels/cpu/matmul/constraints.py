"""What a blueprint must satisfy on a CPU, whether it was forced or inferred."""

import numpy as np

from pallas_kernels.cpu.matmul.blocking import contraction, instructions_for
from pallas_kernels.cpu.matmul.tiling import Tiling, tiling_of
from pallas_kernels.errors import require
from pallas_kernels.native import tiles
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Cpu
from pallas_kernels.problems import Product
from pallas_kernels.problems.contraction import Contraction
from pallas_kernels.problems.geometry import cdiv

# Each thread keeps its scratch for good.
MAX_SCRATCH_BYTES = 1 << 30
# More tiles than this take many seconds to compile.
MAX_UNROLLED = 4096


def registers(blueprint: Blueprint, dtype: np.dtype, device: Cpu) -> int:
    """The registers needed: the accumulators, the partition's shorter side, and one tile of the longer."""
    tile, partition = blueprint.tile, blueprint.partition
    per_vector = cdiv((tile.n if tile.n > 1 else tile.k) * dtype.itemsize, device.vector_bytes)
    return (partition.m * partition.n + min(partition.m, partition.n) + 1) * per_vector


def most_accumulators(device: Cpu) -> int:
    """The most accumulators that a search tries. LLVM spills unless operands get one register in four."""
    return device.registers * 3 // 4


def has_plain_k(axes: Contraction) -> bool:
    return (
        all(axes.plain(axes.k[-1]) in view.dims for view in (axes.lhs, axes.rhs)) and not axes.shares_columns
    )


def has_words_along_k(axes: Contraction) -> bool:
    """Whether the right operand is a plain matrix along k, and the left one can be packed to match it."""
    inner = axes.k[-1]
    ascends = any(dict(dim.terms).get(inner, 0) > 0 for dim in axes.lhs.dims)
    is_plain = all(axes.plain(axis) in axes.rhs.dims for axis in (inner, axes.n))
    return ascends and is_plain and not axes.shares_columns


def has_lanes_along_k(axes: Contraction) -> bool:
    """Whether a step along k is a step of 1 in both operands, if only within a window."""
    return all(any((axes.k[-1], 1) in dim.terms for dim in view.dims) for view in (axes.lhs, axes.rhs))


def has_lanes_across_groups(axes: Contraction) -> bool:
    return bool(axes.batch) and all(
        axes.plain(axes.batch[-1]) in view.dims for view in (axes.lhs, axes.rhs, axes.out)
    )


def validated(problem: Product, blueprint: Blueprint, device: Cpu) -> Tiling:
    blueprint.check_fields()
    blueprint.require_defaults("these are for Hopper alone", "lhs_swizzle", "rhs_swizzle", "loading")
    _check_tile(problem, blueprint, device)
    require(
        problem.accumulator == problem.finishing or not (blueprint.bias_first or blueprint.split_k > 1),
        "integer sums under a float bias take neither bias_first nor split_k",
        bias=problem.bias,
    )
    tiling = tiling_of(problem, blueprint)
    _check_block(tiling)
    return tiling


def _check_tile(problem: Product, blueprint: Blueprint, device: Cpu) -> None:
    axes, tile = contraction(problem), blueprint.tile
    instruction = instructions_for(problem).get(tile.k if tile.n > 1 else 1)
    require(
        int(tile.n * tile.k).bit_count() == 1
        and instruction is not None
        and tile.m == instruction.rows
        and tile.m in (1, tile.n),
        "on CPU a tile is (1, lanes, 1) or (1, 1, lanes) with lanes a power of two, or (1, lanes, k) "
        "with k = 2 for two bf16 or 8-bit operands and 4 for two of one 8-bit type; a matrix unit's is "
        "(16, 16, 32) for bf16 or a dot algorithm of that, and (16, 16, 64) for 8-bit operands",
        tile=tile,
        operands=" and ".join(map(str, problem.factors)),
    )
    if tile.m > 1:
        _check_matrix_unit(blueprint)
    else:
        needed = registers(blueprint, problem.accumulator, device)
        require(
            needed <= device.registers,
            f"the partition and its operands must fit the {device.registers} vector registers "
            f"of {device.name}",
            tile=tile,
            partition=blueprint.partition,
            registers=needed,
        )
    if tile.k > 1:
        require(
            not blueprint.across_groups
            and (
                has_lanes_along_k(axes)
                if tile.n == 1
                else has_words_along_k(axes) or (tile.m == 1 and has_plain_k(axes))
            ),
            "a tile along k needs channels or positions to sum over, and no vector across groups",
            tile=tile,
            summed_axes=axes.k,
        )
        require(
            tile.n > 1 or not blueprint.bias_first, "a vector along k cannot start from the bias", tile=tile
        )
        require(
            blueprint.lhs_order != "column_major",
            "tiles along k need a row-major left stage",
            tile=tile,
            lhs_order=blueprint.lhs_order,
        )
    if blueprint.across_groups:
        require(has_lanes_across_groups(axes), "across_groups needs groups or a batch", batch_axes=axes.batch)


def _check_matrix_unit(blueprint: Blueprint) -> None:
    partition = blueprint.partition
    require(
        partition.m * partition.n + partition.m + partition.n <= tiles.REGISTERS and partition.k == 1,
        f"a matrix unit's partition and its operands must fit {tiles.REGISTERS} tiles, with one along k",
        partition=partition,
    )
    blueprint.require_defaults("these are not for a matrix unit", "buffering", "unroll", "bias_first")
    require(
        blueprint.rhs_order != "row_major",
        "a matrix unit needs a column-major right stage",
        rhs_order=blueprint.rhs_order,
    )


def _check_block(tiling: Tiling) -> None:
    summed, partition = tiling.contraction.k, tiling.blueprint.partition
    unrolled = tiling.unroll * partition.m * partition.n
    require(unrolled <= MAX_UNROLLED, f"at most {MAX_UNROLLED} tiles can be unrolled", unrolled=unrolled)
    require(
        tiling.splits <= tiling.count(summed),
        "split_k cannot exceed the number of blocks along k",
        split_k=tiling.splits,
        blocks=tiling.count(summed),
    )
    for side, stage in (("lhs", tiling.lhs), ("rhs", tiling.rhs)):
        require(
            stage.is_packed or not tiling.needs_packing(stage.view),
            "an operand with padding, a ragged tile along k or a dot-product tile must be packed",
            **{f"{side}_order": "unpacked"},
        )
    require(
        tiling.rhs.is_packed or not tiling.blueprint.shared_packing,
        "shared_packing needs a right operand that is packed",
        rhs_order=tiling.blueprint.rhs_order,
    )
    require(
        tiling.scratch_bytes <= MAX_SCRATCH_BYTES,
        f"a thread's stages may take at most {MAX_SCRATCH_BYTES} bytes",
        block=tiling.blueprint.block,
        bytes=tiling.scratch_bytes,
    )
