"""Plans and launches a few rows times a matrix of codes."""

import math
from typing import Any

import jax
from jax.tree_util import Partial

from pallas_kernels import problems
from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.blocks import Blocked, Span
from pallas_kernels.cpu.call import Call, Kernel, Launcher, named
from pallas_kernels.cpu.dynamic import Dynamic
from pallas_kernels.cpu.fusion import epilogues, sweep
from pallas_kernels.cpu.matmul import routine as matmul
from pallas_kernels.cpu.matmul import sources
from pallas_kernels.cpu.streaming import kernels
from pallas_kernels.cpu.streaming.layout import (
    EXTENTS,
    F32,
    Layout,
    layout_of,
    programs,
    scratch_shapes,
    sides,
)
from pallas_kernels.planning.blueprint import Blueprint, Size
from pallas_kernels.planning.device import MEMORY_BYTES_PER_CYCLE, Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Operands, Product, Quantized, Results
from pallas_kernels.problems.arrays import plain
from pallas_kernels.problems.contraction import contract
from pallas_kernels.problems.geometry import cdiv, round_up

# For a vector of codes, beside the multiply-adds: a shift or a shuffle, and a conversion.
_UNPACKING_INSTRUCTIONS = 2


def accepts(problem: Product, blueprint: Blueprint | None, device: Cpu) -> bool:
    """Whether the routine can run a problem. A forced blueprint is for the main loop."""
    return problem.is_quantized and not blueprint and layout_of(problem, device) is not None


def plan(problem: Product, blueprint: Blueprint | None, device: Cpu) -> Plan:
    layout = layout_of(problem, device)
    assert layout
    return Plan(
        problem,
        "cpu",
        _nearest_blueprint(layout),
        grid=(1, programs(layout), 1),
        scratch_bytes=sum(map(math.prod, scratch_shapes(layout))) * F32.itemsize,
        origin="inferred",
        left_to_xla=sweep.lacking(*(output.epilogue for output in problem.outputs)),
    )


def _nearest_blueprint(layout: Layout[int]) -> Blueprint:
    """The blueprint that would give the main loop the same blocks, for `explain` to show."""
    vectors, sums_per_row = layout.block_strips * layout.fields, layout.sums_per_row
    if layout.sums_lines:
        tile, stage = Size(1, layout.lanes, 1), Size(1, cdiv(vectors, sums_per_row), layout.block_lines)
    else:
        tile, stage = Size(1, 1, layout.lanes), Size(1, layout.block_lines // sums_per_row, vectors)
    return Blueprint(tile, Size(layout.rows, sums_per_row, 1), stage)


def cost(problem: Product, plan: Plan, device: Cpu) -> float:
    assert plan.blueprint
    rows = plan.blueprint.partition.m
    vectors = problem.products / rows / device.lanes(F32)
    arithmetic = vectors * max(rows, (rows + _UNPACKING_INSTRUCTIONS) / 2) / device.multipliers
    reading = problems.nbytes(problem) / MEMORY_BYTES_PER_CYCLE
    return speeds.parallel(speeds.overlapping(arithmetic, reading), math.prod(plan.grid), device.cores)


def launch(problem: Product, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    """Runs the kernel. XLA transposes the few rows, and their results, if they are stored as columns."""
    axes = contract(problem)
    matrix, other = sides(axes)
    (kept,) = set(matrix.axes) - set(axes.k)
    row_axes = [axis for axis in axes.out.axes if axis != kept]

    def transposed(array: jax.Array, stored: list[str], wanted: list[str]) -> jax.Array:
        shaped = array.reshape([axes.sizes[axis] for axis in stored])
        return shaped.transpose([stored.index(axis) for axis in wanted if axis in stored])

    def run(problem: Product) -> Results:
        rows = transposed(plain(operands[other.name]), other.axes, [*row_axes, *axes.k])
        given = {**operands, "rows": rows, "matrix": operands[matrix.name], "interior": operands[matrix.name]}
        results = launcher(call(plan.op, problem, launcher.device), given)
        return {name: transposed(each, [*row_axes, kept], axes.out.axes) for name, each in results.items()}

    return matmul.finishing(problem, plan, run)


def call(name: str, problem: Product, device: Cpu) -> Call:
    """Describes the kernel's call, which takes "rows", "matrix" and any "bias", and gives `[rows, out]`."""
    layout, (stored, other) = layout_of(problem, device), sides(contract(problem))
    assert layout
    operand: Quantized = getattr(problem, stored.name)
    summed, kept = (0, 1) if layout.sums_lines else (1, 0)

    def along(axis: int, per: int = 1, overhangs: bool = True) -> Span:
        """A program's lines or columns, with `per` of them to an element, or with 0 all."""
        if not per:
            return Span.whole(1)
        size, block = operand.shape[axis - 2], (layout.block_lines, layout.block_strips * layout.width)[axis]
        terms = (("block", Dynamic(block)),) if axis == kept else ()
        length = block if terms else round_up(size, layout.width)
        return Span(Dynamic(cdiv(size, per)), Dynamic(cdiv(length, per)), terms, 0, per, overhangs)

    def matrix(overhangs: bool) -> Quantized[Blocked]:
        codes, scales = (
            (along(0, lines, overhangs=False), along(1, columns, overhangs))
            for lines, columns in ((1, operand.quantization.per_byte), layout.sharing)
        )
        return sources.quantized(operand, codes, scales)

    rows, (ordered, sums) = Span.whole(layout.rows), scratch_shapes(layout)
    inputs: dict[str, Blocked | Quantized[Blocked]] = {
        "rows": Blocked(
            (rows, along(summed, overhangs=layout.sums_lines or layout.overhangs[1])), other.dtype
        ),
        "matrix": matrix(layout.overhangs[1]),
    }
    if layout.overhangs[1]:
        inputs["interior"] = matrix(overhangs=False)  # The same arrays, to read whole strips with no guard.
    if problem.bias:
        inputs["bias"] = Blocked((along(kept),), problem.bias.dtype)
    outputs = {"result": Blocked((rows, along(kept)), problem.finishing)}
    scratch = {
        "ordered": Blocked.whole([Dynamic(ordered[0]), ordered[1]], F32),
        "sums": Blocked.whole([*map(Dynamic, sums[:2]), *sums[2:]], F32),
    }
    extents: dict[str, Any] = {name: Dynamic(getattr(layout, name)) for name in EXTENTS}
    body = Partial(kernels.kernel, layout._replace(**extents), problem.finishing)
    kernel = Kernel(
        body, named("block"), (Dynamic(programs(layout)),), inputs, outputs, layout.lanes, scratch
    )
    return Call(name, epilogues.with_outputs(kernel, problem.outputs), flops=2 * problem.products)
