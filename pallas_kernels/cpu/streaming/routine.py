"""Plans and launches a few rows times a matrix of codes."""

import math

import jax

from pallas_kernels import problems
from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.call import Launcher
from pallas_kernels.cpu.fusion import sweep
from pallas_kernels.cpu.matmul import routine as matmul
from pallas_kernels.cpu.streaming import kernels
from pallas_kernels.cpu.streaming.layout import Layout
from pallas_kernels.planning.blueprint import Blueprint, Size
from pallas_kernels.planning.device import MEMORY_BYTES_PER_CYCLE, Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Operands, Product, Quantized, Results
from pallas_kernels.problems.arrays import plain
from pallas_kernels.problems.geometry import cdiv

# For a vector of codes, beside the multiply-adds: a shift or a shuffle, and a conversion.
_UNPACKING_INSTRUCTIONS = 2


def accepts(problem: Product, blueprint: Blueprint | None, device: Cpu) -> bool:
    """A forced blueprint is the main loop's."""
    return not blueprint and Layout(problem, device).is_supported


def plan(problem: Product, blueprint: Blueprint | None, device: Cpu) -> Plan:
    layout = Layout(problem, device)
    call = kernels.call("", layout)
    down, across = layout.counts
    return Plan(
        problem,
        "cpu",
        _nearest_blueprint(layout),
        grid=(1, across if layout.sums_lines else down, 1),
        scratch_bytes=sum(array.nbytes for array in call.kernel.scratch.values()),
        origin="inferred",
        left_to_xla=sweep.lacking(*(output.epilogue for output in problem.outputs)),
    )


def _nearest_blueprint(layout: Layout) -> Blueprint:
    """The main loop's for the same blocks."""
    vectors, sums_per_row = layout.strips * layout.fields, layout.sums_per_row
    if layout.sums_lines:
        tile, stage = Size(1, layout.lanes, 1), Size(1, cdiv(vectors, sums_per_row), layout.block_lines)
    else:
        tile, stage = Size(1, 1, layout.lanes), Size(1, layout.block_lines // sums_per_row, vectors)
    return Blueprint(tile, Size(layout.rows, sums_per_row, 1), stage)


def cost(problem: Product, plan: Plan, device: Cpu) -> float:
    """Prefetching hides the shorter of the reading and the arithmetic."""
    layout = Layout(problem, device)
    vectors = layout.lines * layout.columns / layout.lanes
    arithmetic = vectors * max(layout.rows, (layout.rows + _UNPACKING_INSTRUCTIONS) / 2) / device.multipliers
    reading = problems.nbytes(problem) / MEMORY_BYTES_PER_CYCLE
    return speeds.parallel(max(arithmetic, reading), math.prod(plan.grid), device.cores)


def launch(problem: Product, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    """XLA transposes the few rows, and their results, if they are stored as columns."""

    def run(problem: Product) -> Results:
        layout = Layout(problem, launcher.device)
        axes, matrix = layout.contraction, operands[layout.matrix.name]
        assert isinstance(matrix, Quantized)

        def transposed(array: jax.Array, stored: list[str], wanted: list[str]) -> jax.Array:
            shaped = array.reshape([axes.sizes[axis] for axis in stored])
            return shaped.transpose([stored.index(axis) for axis in wanted if axis in stored])

        rows = transposed(plain(operands[layout.other.name]), layout.other.axes, [*layout.row_axes, *axes.k])
        given = {**operands, "rows": rows, "codes": matrix.codes, "scales": matrix.scales}
        results = launcher(kernels.call(plan.op, layout), given)
        computed = [*layout.row_axes, layout.kept_axis]
        return {name: transposed(result, computed, axes.out.axes) for name, result in results.items()}

    return matmul.finishing(problem, plan, run)
