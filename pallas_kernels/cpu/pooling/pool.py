"""Every pooling pass on CPU, as one gather.

    for each block of images, rows and channels, in parallel:
      for each position of the result:
        for each partition of channels:       its vectors stay in registers
          for each tap that lies in the array: combine

A forward pass visits the inputs of an output. An adjoint visits the outputs that read an input, so no two
programs write one element. The loops cover only real elements, so padding needs no mask.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from pallas_kernels import problems
from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.blocks import Blocked, Coordinates
from pallas_kernels.cpu.call import Call, Launcher
from pallas_kernels.cpu.dynamic import Dynamic
from pallas_kernels.cpu.pooling import scans
from pallas_kernels.cpu.pooling.blocks import Blocks, Gathering
from pallas_kernels.language import loops, summation, windows
from pallas_kernels.language.indices import Index, Refs, Traced, indexer, int32, minimum, span, steps
from pallas_kernels.language.windows import Axis, Reach, Visit
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Operands, Pool, Results, dtypes
from pallas_kernels.problems.geometry import cdiv

# Cycles for one tap of one vector. A maximum that keeps its taps takes twice as long.
_PER_TAP = {"max": 1, "max_pick": 1, "max_route": 1.3}
_PER_TAP_OF_A_SUM = 0.6
_VECTORS_PER_LOOP = 2  # The indices and the branch of a loop take as long as this many more.

Carry = TypeVar("Carry")


def plan(problem: Pool, blueprint: Blueprint | None, device: Cpu) -> Plan:
    return Blocks.inferred(problem, device).plan()


def cost(problem: Pool, plan: Plan, device: Cpu) -> float:
    return speeds.streaming(
        problems.nbytes(problem), _cycles(problem, plan), math.prod(plan.grid), device.cores
    )


def _cycles(problem: Pool, plan: Plan) -> float:
    assert plan.blueprint
    vectors, width = plan.blueprint.partition.n, plan.blueprint.tile.n * plan.blueprint.partition.n
    taps = problem.taps.size // problem.channels * problem.window_size * cdiv(problem.channels, width)
    per_tap = _PER_TAP.get(problem.kind, _PER_TAP_OF_A_SUM) * (1 + problem.keeps_taps)
    return taps * (vectors + _VECTORS_PER_LOOP) * per_tap


def launch(problem: Pool, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    assert plan.blueprint
    blocks, is_long = Blocks(problem, plan.blueprint), math.prod(problem.visits) > summation.LONG_RUN
    most = [1 << (count - 1).bit_length() for count in problem.visits] if is_long else None
    kernel = blocks.kernel(
        Partial(_kernel, blocks.described, windows.axes(problem, Dynamic), most), launcher.device
    )
    # Tables are no blocks of anything, so each program sees all of them.
    tables = {"tables": [windows.tables(window, problem.is_adjoint) for window in problem.windows]}
    whole = jax.tree.map(lambda table: Blocked.whole([Dynamic(len(table))], table.dtype), tables)
    call = Call(plan.op, kernel._replace(inputs={**kernel.inputs, **whole}), cycles=_cycles(problem, plan))
    return launcher(call, {**operands, **jax.tree.map(jnp.asarray, tables)})


def _kernel(
    problem: Gathering,
    axes: Sequence[Axis],
    most: Sequence[int] | None,
    coordinates: Coordinates,
    inputs: Refs,
    outputs: Refs,
    _: Refs,
) -> None:
    axes = windows.with_tables(axes, inputs["tables"], lambda table, index: Traced(table[int32(index)]))
    first_row, first_source_row = problem.spans[1].start(coordinates), coordinates["source_row"]
    images, *positions, channels = (along.extent(coordinates) for along in problem.spans)
    width = problem.width

    def walk(image: Index, places: list[Index], position: list[Index], reaches: list[Reach]) -> None:
        """Loops over the next spatial axis. `places` are in the block, and `position` in the array."""

        def along_axis(place: Index) -> None:
            coordinate = place if places else first_row + place
            reach = windows.reach(problem.is_adjoint, axes[len(places)], coordinate)
            walk(image, [*places, place], [*position, coordinate], [*reaches, reach])

        def partition(i: Index) -> None:
            lanes = span(i * width, width)
            here = indexer(image, *places, lanes)

            def read(name: str, place: Sequence[Index] | None) -> jax.Array:
                if place is None:
                    return inputs[name][here]
                return inputs[name][indexer(image, place[0] - first_source_row, *place[1:], lanes)]

            gather = _Gather(problem, axes, position, reaches, read, most)
            for name, values in getattr(gather, problem.kind)().items():
                outputs[name][here] = values.astype(outputs[name].dtype)

        if len(places) < len(axes):
            loops.each(positions[len(places)], along_axis)
        else:
            loops.each(steps(channels, width), partition)

    loops.each(images, lambda image: walk(image, [], [], []))


@dataclasses.dataclass(frozen=True)
class _Gather:
    """One partition of channels at one position. Each public method is the pass of that name.

    `read(name, place)` gives an operand's partition at a place of the source, or with None at this position.
    If a sum is long, it has at `most` so many terms along each axis.
    """

    problem: Gathering
    axes: Sequence[Axis]
    position: Sequence[Index]
    reaches: Sequence[Reach]
    read: Callable[[str, Sequence[Index] | None], jax.Array]
    most: Sequence[int] | None

    def max(self) -> Results:
        as_lax = self.problem.selects_as_lax

        def step(visit: Visit, best: Results) -> Results:
            element = {"result": self._source(visit), "taps": jnp.asarray(int32(self._tap(visit)))}
            return scans.larger(best, scans.as_candidate(element) if as_lax else element)

        best = {
            "result": jnp.full(
                self.problem.width, dtypes.lowest(self.problem.dtype), self.problem.accumulator
            )
        }
        if as_lax:
            best |= {"selected": best["result"], "taps": jnp.zeros(self.problem.width, np.int32)}
            return scans.as_winner(self._fold(step, best), self.problem.window_size)
        if self.problem.keeps_taps:
            # The first tap wins until a larger value comes, even if it holds the lowest value itself.
            is_empty = functools.reduce(minimum, [reach.count for reach in self.reaches]) == 0
            first = jnp.where(
                is_empty, int32(self.problem.window_size), int32(self._tap([0] * len(self.axes)))
            )
            best["taps"] = jnp.full(self.problem.width, first, np.int32)
        return self._fold(step, best)

    def max_pick(self) -> Results:
        winners = self.read("taps", None).astype(np.int32)

        def step(visit: Visit, picked: jax.Array) -> jax.Array:
            return jnp.where(winners == int32(self._tap(visit)), self._source(visit), picked)

        return {"result": self._fold(step, self._zeros())}

    def max_route(self) -> Results:
        def term(visit: Visit) -> jax.Array:
            won = self.read("taps", self._place(visit)).astype(np.int32) == int32(self._tap(visit))
            return jnp.where(won, self._source(visit), self._zeros())

        return {"result": self._sum(term)}

    def sum(self) -> Results:
        return {"result": self._sum(self._source)}

    sum_spread = sum

    def average(self) -> Results:
        return {"result": self._sum(self._source) / self._divisor(self.position)}

    def average_spread(self) -> Results:
        return {
            "result": self._sum(lambda visit: self._source(visit) * (1 / self._divisor(self._place(visit))))
        }

    def _zeros(self) -> jax.Array:
        return jnp.zeros(self.problem.width, self.problem.accumulator)

    def _place(self, visit: Visit) -> list[Index]:
        return list(map(Reach.place, self.reaches, visit))

    def _tap(self, visit: Visit) -> Index:
        return windows.tap(self.axes, self.reaches, visit)

    def _source(self, visit: Visit) -> jax.Array:
        return self.read("source", self._place(visit)).astype(self.problem.accumulator)

    def _divisor(self, output: Sequence[Index]) -> jax.Array:
        return windows.divisor(self.axes, output, self.problem.accumulator)

    def _fold(self, step: Callable[[Visit, Carry], Carry], carry: Carry, visit: Visit = ()) -> Carry:
        """Passes `carry` through `step` for each visit, in row-major order."""
        if len(visit) == len(self.axes):
            return step(visit, carry)
        return loops.loop(
            self.reaches[len(visit)].count, lambda i, carry: self._fold(step, carry, (*visit, i)), carry
        )

    def _sum(self, term: Callable[[Visit], jax.Array], visit: Visit = ()) -> jax.Array:
        if self.most is None:
            return self._fold(lambda visit, total: total + term(visit), self._zeros())
        if len(visit) == len(self.axes):
            return term(visit)
        return summation.loop(
            self.reaches[len(visit)].count,
            lambda i, total: total + self._sum(term, (*visit, i)),
            self._zeros(),
            most=self.most[len(visit)],
            run=summation.SHORT_RUN,
        )
