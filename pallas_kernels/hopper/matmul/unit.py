"""The unit routine: any product from ordinary multiply-adds, for what tensor cores serve badly.

each thread owns a few rows and vectors of the result:
  for each step of the sum:
    load each distinct vector once:     neighbouring outputs of a depthwise convolution share most inputs
    multiply and add
  finish the sums, and store them
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax

from pallas_kernels.hopper import speeds
from pallas_kernels.hopper.call import Call, Launcher, ThreadBlock
from pallas_kernels.hopper.lanes import WARPGROUP, Lanes
from pallas_kernels.hopper.matmul import operands, tiling
from pallas_kernels.hopper.matmul.operands import Point
from pallas_kernels.hopper.matmul.unit_schedule import Schedule, infer, validated
from pallas_kernels.language import summation
from pallas_kernels.language.indices import Condition, Index, Refs, minimum, unravel
from pallas_kernels.language.windows import Phase
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Gpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Array, Operands, Product, Results
from pallas_kernels.problems.contraction import Access
from pallas_kernels.problems.geometry import cdiv, round_up

Move = dict[str, int]  # From a thread's first element to another of its own.


def accepts(problem: Product, blueprint: Blueprint | None, device: Gpu) -> bool:
    return problem.form.algorithm == "direct" and not tiling.wants_tensor_cores(problem, blueprint)


def plan(problem: Product, blueprint: Blueprint | None, device: Gpu) -> Plan:
    schedule = validated(problem, blueprint or infer(problem, device))
    return Plan(
        problem,
        "hopper",
        schedule.blueprint,
        grid=(*schedule.threads[:2], 1),
        bounds_checks=operands.bounds_checks(schedule.contraction, schedule.extents),
        origin="forced" if blueprint else "inferred",
        left_to_xla=schedule.ending.left_to_xla,
    )


def cost(problem: Product, plan: Plan, device: Gpu) -> float:
    assert plan.blueprint
    multiply_adds = math.prod(Schedule(problem, plan.blueprint).extents.values())
    multiplying = multiply_adds / (speeds.PLAIN_MULTIPLY_ADDS * device.multiprocessors)
    return max(multiplying, speeds.streaming(problem, plan, device))


def launch(problem: Product, plan: Plan, arrays: Operands[jax.Array], launcher: Launcher) -> Results:
    assert plan.blueprint
    schedule, size = Schedule(problem, plan.blueprint), plan.blueprint.split_k * problem.result.size
    outputs = {name: Array((size,), dtype) for name, dtype in schedule.ending.dtypes.items()}
    call = Call(
        plan.op, functools.partial(_kernel, schedule), outputs, cdiv(math.prod(schedule.threads), WARPGROUP)
    )
    return schedule.ending.after(launcher(call, arrays), arrays)


def _kernel(schedule: Schedule, block: ThreadBlock, inputs: Refs, outputs: Refs) -> None:
    axes, blueprint, ending = schedule.contraction, schedule.blueprint, schedule.ending
    lanes = block.rows(blueprint.tile.n)
    thread = _Thread.of(schedule, lanes, block)
    moves = [
        dict.fromkeys(axes.m[-1:], i) | {axes.n: j * blueprint.tile.n}
        for i in range(blueprint.partition.m if axes.m else 1)
        for j in range(blueprint.partition.n)
    ]

    def bias(move: Move) -> jax.Array:
        return ending.bias(lanes, inputs, _moved(thread.origin, move), schedule.extents)

    is_cut = blueprint.split_k > 1 or blueprint.unroll
    own_steps = (
        round_up(cdiv(schedule.steps, blueprint.split_k), blueprint.stage.k) if is_cut else schedule.steps
    )

    def step(i: Index, sums: list[jax.Array]) -> list[jax.Array]:
        number = thread.split * own_steps + i
        is_wanted: Condition = True
        if own_steps * blueprint.split_k > schedule.steps:
            is_wanted, number = number < schedule.steps, minimum(number, schedule.steps - 1)
        point = thread.origin | _starts(schedule, axes.k, number)
        return _multiply(schedule, lanes, inputs, point, thread.taps, is_wanted, moves, sums)

    starts_from_bias = ending.adds_bias and blueprint.bias_first
    totals = summation.loop(
        own_steps,
        step,
        [lanes.full(0, schedule.problem.accumulator)] * len(moves),
        first=list(map(bias, moves)) if starts_from_bias else None,
        most=own_steps,
        run=max(summation.LONG_RUN // blueprint.partition.k, 1),
        unroll=blueprint.stage.k if blueprint.unroll else 1,
    )

    run, _ = operands.access(axes.out.dims, axes.n, lanes.width)
    for move, sums in zip(moves, totals, strict=True):
        offset, checks = operands.locate(axes.out, _moved(thread.origin, move), schedule.extents)
        offset, mask = (
            thread.split * schedule.problem.result.size + offset,
            lanes.all([*checks, thread.exists]),
        )
        added = bias(move) if ending.adds_bias and not starts_from_bias else None
        for name, values in ending.in_kernel(lanes, sums, added).items():
            lanes.scatter(outputs[name], offset, mask, values, run)


@dataclasses.dataclass(frozen=True)
class _Thread:
    """Each thread's partial sum, its first output, the taps of its phases, and whether it has any output."""

    split: Index
    origin: dict[str, Index]
    taps: dict[str, Index]
    exists: jax.Array

    @staticmethod
    def of(schedule: Schedule, lanes: Lanes, block: ThreadBlock) -> "_Thread":
        number, stage, n = block.thread(lanes), schedule.blueprint.stage, schedule.contraction.n
        band, strip, down, across = unravel(number, schedule.threads)
        row, column = band * stage.m + down, strip * stage.n + across
        rows, columns = math.prod(schedule.rows), math.prod(schedule.columns)
        exists = lanes.all([number < math.prod(schedule.threads), row < rows, column < columns])
        # Threads past the end repeat the last one, so that their loads need no check of their own.
        split, *places = unravel(minimum(row, rows - 1), schedule.rows)
        phase = Phase.of(schedule.contraction.phases, places[len(schedule.row_axes) :])
        origin = {
            axis: place * schedule.held[axis] for axis, place in zip(schedule.row_axes, places, strict=False)
        }
        origin |= _starts(schedule, schedule.column_axes, minimum(column, columns - 1)) | phase.shifts
        return _Thread(split, origin | {n: origin[n] + lanes.iota(1)}, phase.taps, exists)


def _starts(schedule: Schedule, axes: Sequence[str], number: Index) -> dict[str, Index]:
    places = unravel(number, [schedule.counts[axis] for axis in axes])
    return {axis: place * schedule.held[axis] for axis, place in zip(axes, places, strict=True)}


def _moved(point: Point, move: Move) -> Point:
    return {**point, **{axis: point[axis] + distance for axis, distance in move.items()}}


def _multiply(
    schedule: Schedule,
    lanes: Lanes,
    inputs: Refs,
    point: Point,
    taps: dict[str, Index],
    is_wanted: Condition,
    moves: list[Move],
    sums: list[jax.Array],
) -> list[jax.Array]:
    """Adds one step of the sum. Past its end nothing is multiplied, as zero times infinity is not zero."""
    axes, inner = schedule.contraction, schedule.contraction.k[-1]
    limits = {axis: axes.sizes[axis] for axis in axes.k if schedule.extents[axis] > axes.sizes[axis]} | taps
    wanted = [is_wanted, *(point[axis] < limit for axis, limit in limits.items() if axis != inner)]
    loaded: dict[tuple[object, ...], jax.Array] = {}

    def load(view: Access, move: Move) -> jax.Array:
        key = view.name, *(sum(move.get(axis, 0) * factor for axis, factor in dim.terms) for dim in view.dims)
        if key not in loaded:
            here, along = _moved(point, move), (axes.n, lanes.width)
            values = operands.load(view, lanes, inputs[view.name], here, schedule.extents, along, wanted)
            loaded[key] = values.astype(schedule.problem.accumulator)
        return loaded[key]

    for k in range(schedule.held[inner]):
        places = [move | {inner: k} for move in moves]
        added = [
            total + load(axes.lhs, place) * load(axes.rhs, place)
            for total, place in zip(sums, places, strict=True)
        ]
        if inner in limits:
            # Steps along this axis share their loads, so its end is checked here.
            inside = lanes.all([point[inner] + k < limits[inner]])
            added = [lanes.where(inside, new, old) for new, old in zip(added, sums, strict=True)]
        sums = added
    return sums
