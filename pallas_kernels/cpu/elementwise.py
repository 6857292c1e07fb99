"""An elementwise function of whole arrays on CPU, such as the derivative of an epilogue.

for each block of the flattened arrays, in parallel:
  for each few vectors: load the operands, apply the function, store
"""

import jax
from jax.experimental import pallas as pl

from pallas_kernels import problems
from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.call import Blocked, Call, Launcher, program_id
from pallas_kernels.language import loops
from pallas_kernels.language.indices import Index, Refs, extent, indexer, span, steps
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Array, Elementwise, Operands, Results, dtypes
from pallas_kernels.problems.epilogue import Epilogue, Step
from pallas_kernels.problems.geometry import MAX_AXIS, cdiv, round_up

# Independent vectors in one trip of the loop, which hide each other's latency.
_VECTORS = 4


def lacking(*functions: Epilogue | None) -> str | None:
    """The first primitive in these that the compiler does not translate, if there is one."""

    def takes(step: Step) -> bool:
        return set(step.dtypes) <= {*dtypes.FLOATS, *dtypes.INTEGERS, dtypes.BOOL}

    return next(filter(None, (function.lacking("cpu", takes) for function in functions if function)), None)


def plan(problem: Elementwise, blueprint: Blueprint | None, device: Cpu) -> Plan:
    rows, blocks = _call("", problem, device).grid
    return Plan(problem, "cpu", grid=(rows, blocks, 1), left_to_xla=lacking(problem.function))


def cost(problem: Elementwise, plan: Plan, device: Cpu) -> float:
    return speeds.streaming(
        problems.nbytes(problem), _cycles(problem, device), plan.grid[0] * plan.grid[1], device.cores
    )


def launch(problem: Elementwise, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    if plan.left_to_xla:
        return problem.apply(operands)
    return launcher(_call(plan.op, problem, launcher.device), operands)


def _lanes(problem: Elementwise, device: Cpu) -> int:
    return device.lanes(dtypes.accumulator(problem.function.dtype))


def _cycles(problem: Elementwise, device: Cpu) -> float:
    """A cycle for each step on each vector."""
    return problem.result.size / _lanes(problem, device) * len(problem.function.program.steps)


def _flattened(array: Array) -> tuple[int, int]:
    """As one row, unless that would be too long for an int32 index."""
    columns = 1
    for size in reversed(array.shape):
        if columns * size > MAX_AXIS:
            break
        columns *= size
    return array.size // columns, columns


def _call(name: str, problem: Elementwise, device: Cpu) -> Call:
    rows, columns = _flattened(problem.result)
    width = _VECTORS * _lanes(problem, device)
    bytes_per_element = sum(array.dtype.itemsize for array in problems.arrays_of(problem))
    block = round_up(
        min(speeds.bytes_per_program(problem.result.nbytes, device) // bytes_per_element, columns), width
    )

    def kernel(inputs: Refs, outputs: Refs, _: Refs) -> None:
        def apply(i: Index) -> None:
            here = indexer(span(i * width, width))
            vectors = {name: ref[here] for name, ref in inputs.items()}
            outputs["result"][here] = problem.apply(vectors)["result"]

        loops.each(steps(extent(columns, program_id(1) * block, block), width), apply)

    def blocked(array: Array) -> Blocked:
        return Blocked((rows, columns), array.dtype, pl.BlockSpec((None, block), lambda row, i: (row, i)))

    return Call(
        name,
        problem,
        kernel,
        grid=(rows, cdiv(columns, block)),
        inputs=jax.tree.map(blocked, problem.operands),
        outputs=jax.tree.map(blocked, problem.results),
        lanes=_lanes(problem, device),
        flops=problem.result.size * len(problem.function.program.steps),
        cycles=_cycles(problem, device),
    )
