"""A sweep as a kernel of its own: each program sweeps one block, if it can a stretch of memory."""

import math

import jax
from jax.experimental import pallas as pl

from pallas_kernels import problems
from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.call import Call, Launcher
from pallas_kernels.cpu.fusion.block import Blocks, chunk_width
from pallas_kernels.language.indices import Refs
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Operands, Results, Sweep, dtypes
from pallas_kernels.problems.geometry import cdiv, round_up

# A page of f32, so that a row's lanes add few terms each, and a block of wide rows still holds many.
_MOST_COLUMNS = 1024
# Its values stay in L2 for a second round, and its partial results are few beside them.
_BLOCK_ELEMENTS = 1 << 15


def plan(problem: Sweep, blueprint: Blueprint | None, device: Cpu) -> Plan:
    return Plan(problem, "cpu", grid=_blocks(problem, device).counts)


def cost(problem: Sweep, plan: Plan, device: Cpu) -> float:
    return speeds.streaming(
        problems.nbytes(problem), cycles(problem, device), math.prod(plan.grid), device.cores
    )


def launch(problem: Sweep, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    blocks = _blocks(problem, launcher.device)

    def kernel(inputs: Refs, outputs: Refs, scratch: Refs) -> None:
        along_grid = [pl.program_id(axis) for axis in range(len(blocks.counts))]
        blocks.run(along_grid, [inputs[name] for name in problem.operands], outputs, scratch)

    call = Call(
        "sweep",
        problem,
        kernel,
        grid=blocks.counts,
        inputs=blocks.operands,
        outputs=blocks.partial_results,
        scratch=blocks.scratch,
        lanes=_lanes(problem, launcher.device),
        flops=problem.size * problem.work,
        cycles=cycles(problem, launcher.device),
    )
    return blocks.merged(launcher(call, operands))


def cycles(problem: Sweep, device: Cpu) -> float:
    """Those of the arithmetic."""
    return problem.size / _lanes(problem, device) * problem.work / speeds.OPERATIONS_PER_CYCLE


def _lanes(problem: Sweep, device: Cpu) -> int:
    return device.lanes(dtypes.accumulator(*(array.dtype for array in problems.arrays_of(problem))))


def _blocks(problem: Sweep, device: Cpu) -> Blocks:
    *outer, columns = problem.shape
    lanes, is_folded = _lanes(problem, device), any(sink.kind != "store" for sink in problem.sinks)
    elements = min(_BLOCK_ELEMENTS, speeds.bytes_per_program(4 * problem.size, device) // 4)  # As if of f32.
    length = cdiv(columns, cdiv(columns, _MOST_COLUMNS if is_folded else elements))
    width = chunk_width(problem, length if length == columns else round_up(length, 4 * lanes), lanes)
    block = [round_up(length, width)]
    for size in reversed(outer):
        room = max(elements // math.prod(block), 1)
        block.insert(0, cdiv(size, cdiv(size, room)))
    return Blocks(problem, problem.shape, tuple(block), lambda *numbers: numbers, width)
