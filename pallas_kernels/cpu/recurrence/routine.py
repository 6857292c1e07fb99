"""Cuts a recurrence into blocks of rows, and launches its kernel."""

import functools
from typing import NamedTuple

import jax
from jax.tree_util import Partial

from pallas_kernels import problems
from pallas_kernels.cpu import speeds, tile_product
from pallas_kernels.cpu.block_product import Partition
from pallas_kernels.cpu.blocks import Blocked, Span
from pallas_kernels.cpu.call import Call, Kernel, Launcher, named
from pallas_kernels.cpu.dynamic import Dynamic
from pallas_kernels.cpu.matmul.constraints import most_accumulators
from pallas_kernels.cpu.recurrence import kernel
from pallas_kernels.cpu.recurrence.schedule import schedule_of
from pallas_kernels.native import tiles
from pallas_kernels.planning import instructions
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import MEMORY_BYTES_PER_CYCLE, NARROWEST_VECTOR, Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Array, Operands, Recurrence, Results, dtypes
from pallas_kernels.problems.geometry import cdiv, round_up
from pallas_kernels.problems.recurrence import Apply, Multiply, Part

_MOST_ROWS = (
    32  # In a block. They repay each load of the weights, and their values still fit L2 beside those.
)
_MOST_SIDE = 8  # Of a register tile.
_UNROLL = 4


class _Blocking(NamedTuple):
    problem: Recurrence
    device: Cpu
    block: int
    lanes: int
    partitions: dict[int, Partition]

    @staticmethod
    def of(problem: Recurrence, device: Cpu) -> "_Blocking":
        workers = device.workers(problems.nbytes(problem), 2 * problem.products)
        block = cdiv(problem.rows, round_up(cdiv(problem.rows, _MOST_ROWS), workers))
        (dtype,) = {step.dtype for step in problem.body.steps if isinstance(step, Multiply)}
        sides, lanes = range(_MOST_SIDE, 0, -1), device.lanes(dtype)
        on_vectors = [
            Partition(rows, vectors, lanes, dtype, 1, _UNROLL)
            for rows in sides
            for vectors in sides
            if rows * vectors <= most_accumulators(device)
            and rows * vectors + min(rows, vectors) < device.registers
        ]
        partitions, instruction = {}, instructions.for_parts(device.dots)
        for number, weights in problem.weights.items():
            parts = {x.parts for x in problem.body.steps if isinstance(x, Multiply) and x.operand == number}
            own = list(on_vectors)
            if instruction and all(parts):
                own.append(tile_product.partition_of(instruction, max(parts), cdiv(block, tiles.ROWS), 2))
            partitions[number] = min(own, key=functools.partial(_product_cycles, block, weights, device))
        return _Blocking(problem, device, block, lanes, partitions)

    @property
    def blocks(self) -> int:
        return cdiv(self.problem.rows, self.block)

    @property
    def lines(self) -> int:
        """The rows of a block in scratch, with room for whole partitions."""
        return max(round_up(self.block, partition.rows) for partition in self.partitions.values())

    @property
    def scratch(self) -> dict[str, Array]:
        body, arrays = self.problem.body, {}
        for number, weights in self.problem.weights.items():
            partition, (depth, width) = self.partitions[number], weights.shape
            arrays[f"packed{number}"] = Array(
                (depth * round_up(width, partition.row_length),), partition.dtype
            )
            if partition.on_tiles:
                size = round_up(depth, 2) * round_up(width, partition.row_length)
                arrays[f"paired{number}"] = Array(
                    (size * tile_product.planes(partition.parts),), dtypes.BFLOAT16
                )
                arrays[f"sums{number}"] = Array(
                    (partition.rows * round_up(width, partition.row_length),), partition.dtype
                )
        arrays |= tile_product.scratch(*(each for each in self.partitions.values() if each.on_tiles))
        for i, number in enumerate(body.carried):
            arrays[f"carry{i}"] = Array((2 * self.lines, body.steps[number].width), body.steps[number].dtype)
        for number, (step, place) in enumerate(zip(body.steps, schedule_of(body).places, strict=True)):
            if place and place[:2] == ("values", number):
                unit = self.partitions[step.operand].row_length if isinstance(step, Multiply) else 1
                arrays[place.name] = Array((self.lines, round_up(step.width, unit)), step.dtype)
        return arrays

    @property
    def work(self) -> float:
        """The cycles of all the programs together."""
        problem, device, cycles = self.problem, self.device, 0.0
        beyond = speeds.share_beyond(sum(array.nbytes for array in self.scratch.values()), device.l2)
        for step in problem.body.steps:
            if isinstance(step, Multiply):
                weights = problem.arrays[step.operand]
                multiplying = _product_cycles(self.block, weights, device, self.partitions[step.operand])
                cycles += multiplying + weights.nbytes * beyond / device.l3_bytes_per_cycle
            elif isinstance(step, Apply):
                along, across = (self.block, step.width)[:: 1 if step.width < NARROWEST_VECTOR else -1]
                cycles += cdiv(along, self.lanes) * across * step.operation.work / speeds.OPERATIONS_PER_CYCLE
        return cycles * problem.turns * self.blocks + problems.nbytes(problem) / MEMORY_BYTES_PER_CYCLE


def _product_cycles(rows: int, weights: Array, device: Cpu, partition: Partition) -> float:
    depth, panels = weights.shape[0], cdiv(weights.shape[1], partition.row_length)
    if partition.on_tiles:
        copying = rows * panels * partition.columns / speeds.OPERATIONS_PER_CYCLE
        return tile_product.cycles(partition, depth, 1, panels, depth) + copying
    steps = cdiv(rows, partition.rows) * panels * depth
    return steps * speeds.step_cycles(partition.rows, partition.columns, device)


def plan(problem: Recurrence, blueprint: Blueprint | None, device: Cpu) -> Plan:
    blocking = _Blocking.of(problem, device)
    scratch = sum(array.nbytes for array in blocking.scratch.values())
    return Plan(problem, "cpu", grid=(blocking.blocks,), scratch_bytes=scratch)


def cost(problem: Recurrence, plan: Plan, device: Cpu) -> float:
    blocking = _Blocking.of(problem, device)
    return float(speeds.parallel(blocking.work, blocking.blocks, device.cores))


def launch(problem: Recurrence, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    blocking = _Blocking.of(problem, launcher.device)
    rows, turns = Dynamic(problem.rows), Dynamic(problem.turns)

    is_ragged = problem.rows % blocking.block != 0
    has_narrow_part = any(isinstance(x, Part) and x.width < NARROWEST_VECTOR for x in problem.body.steps)

    def blocked(array: Array) -> Blocked:
        """An array that ends in `[rows, width]`. Only vectors that run down the rows can overhang it."""
        *stacked, count, width = array.shape
        own = Span(
            rows,
            blocking.block,
            (("block", blocking.block),),
            overhangs=is_ragged and (width < NARROWEST_VECTOR or has_narrow_part),
        )
        spans = [
            *(Span.whole(turns if size > 1 else 1) for size in stacked),
            own if count == problem.rows else Span.whole(1),
        ]
        return Blocked((*spans, Span.whole(width)), array.dtype)

    inputs = {name: blocked(array) for name, array in problem.operands.items()}
    for number, weights in problem.weights.items():
        (depth, width), panel = weights.shape, blocking.partitions[number].row_length
        inputs[f"operand{number}"] = Blocked(
            (Span.whole(depth), Span(width, round_up(width, panel), overhangs=True)), weights.dtype
        )
    start, stride = map(Dynamic, (problem.turns - 1, -1) if problem.is_reversed else (0, 1))
    layout = kernel.Layout(
        rows,
        turns,
        start,
        stride,
        blocking.block,
        blocking.lines,
        blocking.lanes,
        blocking.partitions,
        problem.is_conditional,
    )
    described = Kernel(
        Partial(kernel.kernel, schedule_of(problem.body), layout),
        named("block"),
        (Dynamic(blocking.blocks),),
        inputs,
        {name: blocked(array) for name, array in problem.results.items()},
        blocking.lanes,
        {name: Blocked.whole(array.shape, array.dtype) for name, array in blocking.scratch.items()},
    )
    return launcher(Call(plan.op, described, 2 * problem.products, blocking.work), operands)
