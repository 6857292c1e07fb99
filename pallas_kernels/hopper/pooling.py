"""Every pass of every pool on Hopper, as one gather.

    each thread owns one vector of channels of one result:
      for each step through its window:
        load a few unrolled visits together, and combine them

An adjoint walks the outputs whose windows hold its input, so nothing is stored twice and no atomic is needed.
Overlapping windows share their loads through L1.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.hopper import speeds
from pallas_kernels.hopper.call import Call, Launcher, ThreadBlock
from pallas_kernels.hopper.lanes import WARPGROUP, Lanes, vector_width, widened
from pallas_kernels.language import loops, summation, windows
from pallas_kernels.language.indices import Condition, Index, Ref, Refs, Traced, int32, minimum, unravel
from pallas_kernels.language.windows import Axis, Reach, Visit
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Gpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Array, Operands, Pool, Results, dtypes
from pallas_kernels.problems.geometry import cdiv

# The visits that are unrolled, so that their loads are in flight together: a 5 x 5 or 3 x 3 x 3 window, or a
# piece of a longer row.
_MOST_UNROLLED, _PIECE = 27, 8
# Enough steps for a part of a split window to repay its store.
_FEWEST_STEPS = 8


@dataclasses.dataclass(frozen=True)
class _Schedule:
    problem: Pool
    device: Gpu

    @property
    def width(self) -> int:
        return vector_width(self.problem.channels, self.problem.source.dtype)

    @functools.cached_property
    def unrolled(self) -> list[int]:
        """Visits unrolled per axis: whole inner axes, or a piece of the last, to keep row-major order."""
        visits = self.problem.visits
        if visits[-1] > _MOST_UNROLLED:
            return [1] * (len(visits) - 1) + [_PIECE]
        return [count if math.prod(visits[i:]) <= _MOST_UNROLLED else 1 for i, count in enumerate(visits)]

    @property
    def steps(self) -> list[int]:
        return list(map(cdiv, self.problem.visits, self.unrolled))

    @property
    def owners(self) -> tuple[int, ...]:
        """The result's counts of images, positions and vectors. Each combination belongs to a thread."""
        return self.problem.images, *self.problem.positions, self.problem.channels // self.width

    @functools.cached_property
    def splits(self) -> int:
        """The parts that each window is split into. Only sums over few, large ones are; XLA adds them."""
        wanted = self.device.multiprocessors * speeds.BUSY_THREADS // math.prod(self.owners)
        splits = max(min(wanted, math.prod(self.steps) // _FEWEST_STEPS), 1)
        return splits if self.problem.kind in ("average", "sum") else 1

    @property
    def threads(self) -> int:
        return self.splits * math.prod(self.owners)


def plan(problem: Pool, blueprint: Blueprint | None, device: Gpu) -> Plan:
    schedule = _Schedule(problem, device)
    left_to_xla = "reduce_sum" if schedule.splits > 1 else None
    return Plan(problem, "hopper", grid=(cdiv(schedule.threads, WARPGROUP),), left_to_xla=left_to_xla)


def launch(problem: Pool, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    return run(plan.op, problem, problem.source.dtype, operands, launcher)


def run(
    name: str, problem: Pool, dtype: np.dtype, operands: Operands[jax.Array], launcher: Launcher
) -> Results:
    """Launches the pool's kernel, with a result of `dtype`."""
    schedule = _Schedule(problem, launcher.device)
    stored = dtype if schedule.splits == 1 else dtypes.accumulator(dtype)
    outputs = problem.results | {"result": Array((schedule.splits, *problem.result.shape), stored)}
    tables = [windows.tables(window, problem.is_adjoint) for window in problem.windows]
    call = Call(name, functools.partial(_kernel, schedule), outputs, blocks=cdiv(schedule.threads, WARPGROUP))
    results = launcher(call, {**operands, "tables": jax.tree.map(jnp.asarray, tables)})
    parts = results["result"]
    return results | {"result": parts[0] if schedule.splits == 1 else parts.sum(0, stored).astype(dtype)}


def _kernel(schedule: _Schedule, block: ThreadBlock, inputs: Refs, outputs: Refs) -> None:
    problem, lanes = schedule.problem, block.rows(schedule.width)
    # Threads past the end repeat the last one, so that their loads need no check of their own.
    exists = block.thread(lanes) < schedule.threads
    thread = minimum(block.thread(lanes), schedule.threads - 1)
    split, image, *position, vector = unravel(thread, (schedule.splits, *schedule.owners))

    def look_up(table: Ref, index: Index) -> Index:
        return Traced(lanes.gather(table, minimum(index, table.shape[0] - 1), True, lanes.width, lanes.width))

    axes = windows.with_tables(windows.axes(problem), inputs["tables"], look_up)
    reaches = [
        windows.reach(problem.is_adjoint, axis, along) for axis, along in zip(axes, position, strict=True)
    ]
    own = thread * lanes.width
    picked = lanes.gather(inputs["taps"], own, True, lanes.width) if problem.kind == "max_pick" else None
    gather = _Gather(problem, lanes, inputs, axes, reaches, image, vector, picked)
    all_steps = math.prod(schedule.steps)
    own_steps = cdiv(all_steps, schedule.splits)

    def step(i: Index, state: Results) -> Results:
        number = split * own_steps + i
        is_wanted = own_steps * schedule.splits == all_steps or number < all_steps
        along_axes = [
            [place * unrolled + j for j in range(unrolled)]
            for place, unrolled in zip(unravel(number, schedule.steps), schedule.unrolled, strict=True)
        ]
        for visit in itertools.product(*along_axes):
            state = gather.combine(state, visit, is_wanted)
        return state

    if problem.kind in ("max", "max_pick"):
        results = loops.loop(own_steps, step, gather.initial())
    else:
        run = summation.LONG_RUN // math.prod(schedule.unrolled)
        results = summation.loop(own_steps, step, gather.initial(), most=own_steps, run=run)
    if problem.kind == "average":
        results["result"] /= gather.divisor(position)
    for name, values in results.items():
        lanes.scatter(outputs[name], own, exists, values, lanes.width)


@dataclasses.dataclass(frozen=True)
class _Gather:
    """What each thread does at one visit. `picked` holds the winning taps of its own position."""

    problem: Pool
    lanes: Lanes
    inputs: Refs
    axes: Sequence[Axis]
    reaches: Sequence[Reach]
    image: Index
    vector: Index
    picked: jax.Array | None

    def initial(self) -> Results:
        problem, dtype = self.problem, self.problem.source.dtype
        if problem.kind != "max":
            return {"result": self.lanes.full(0, dtypes.accumulator(dtype))}
        taps = {"taps": self.lanes.full(problem.window_size, dtypes.INT32)} if problem.keeps_taps else {}
        return {"result": self.lanes.full(dtypes.lowest(dtype), widened(dtype)), **taps}

    def combine(self, state: Results, visit: Visit, is_wanted: Condition) -> Results:
        problem, lanes = self.problem, self.lanes
        place = list(map(Reach.place, self.reaches, visit))
        offset = self.image
        for size, along in zip(problem.source.shape[len(problem.batch_shape) : -1], place, strict=True):
            offset = offset * size + along
        offset = offset * problem.channels + self.vector * lanes.width
        mask = lanes.all(
            [is_wanted, *(i < reach.count for i, reach in zip(visit, self.reaches, strict=True))]
        )
        values = lanes.gather(self.inputs["source"], offset, mask, lanes.width)
        if problem.kind == "max":
            return self._larger(state, values, mask, visit)
        total, values = state["result"], values.astype(state["result"].dtype)
        if problem.kind == "average_spread":
            values *= np.float32(1) / self.divisor(place)
        if "taps" not in problem.operands:
            assert problem.kind in ("average", "average_spread", "sum", "sum_spread"), problem.kind
            return {"result": total + values}
        winner = (
            lanes.gather(self.inputs["taps"], offset, mask, lanes.width)
            if self.picked is None
            else self.picked
        )
        return {"result": lanes.where(Traced(winner) == self._tap(visit), total + values, total)}

    def divisor(self, output: Sequence[Index]) -> jax.Array:
        counts = [
            self.lanes.index(axis.divisor(along)) for axis, along in zip(self.axes, output, strict=True)
        ]
        return functools.reduce(lax.mul, [count.astype(np.float32) for count in counts])

    def _tap(self, visit: Visit) -> Index:
        return windows.tap(self.axes, self.reaches, visit)

    def _larger(self, state: Results, values: jax.Array, mask: jax.Array, visit: Visit) -> Results:
        """Updates the maximum. The first one wins, or the last NaN; padding never, even against -inf."""
        best, where = state["result"], self.lanes.where
        if not self.problem.keeps_taps:
            return {"result": where(mask, lax.max(best, values), best)}
        is_first = Traced(state["taps"]) == self.problem.window_size
        wins = mask & ((values > best) | (values != values) | is_first)
        return {
            "result": where(wins, values, best),
            "taps": where(wins, int32(self._tap(visit)), state["taps"]),
        }
