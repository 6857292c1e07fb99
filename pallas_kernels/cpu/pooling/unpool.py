"""`max_unpool` and its adjoint on CPU.

    for each image and cache line of channels, in parallel:
      clear the result
      for each element, in order: store it at its index

One program owns all the places of its channels, so nothing races. The adjoint first notes which element owns
each place, and then gathers.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from pallas_kernels import problems
from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.blocks import Blocked, Coordinates, Span
from pallas_kernels.cpu.call import Call, Kernel, Launcher, named
from pallas_kernels.cpu.dynamic import Dynamic
from pallas_kernels.language import loops
from pallas_kernels.language.indices import Index, Int32, Refs, int32
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import CACHE_LINE, Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Array, Operands, Results, Unpool, dtypes
from pallas_kernels.problems.geometry import cdiv

# Two loads, a branch and a store.
_CYCLES_PER_ELEMENT = 2


def _width(problem: Unpool) -> int:
    return min(problem.indices.shape[-1], CACHE_LINE // problem.source.dtype.itemsize)


def plan(problem: Unpool, blueprint: Blueprint | None, device: Cpu) -> Plan:
    *batch, _, channels = problem.indices.shape
    return Plan(problem, "cpu", grid=(math.prod(batch), cdiv(channels, _width(problem))))


def cost(problem: Unpool, plan: Plan, device: Cpu) -> float:
    return speeds.streaming(
        problems.nbytes(problem),
        _CYCLES_PER_ELEMENT * problem.indices.size,
        math.prod(plan.grid),
        device.cores,
    )


def launch(problem: Unpool, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    images, lines = map(Dynamic, plan.grid)
    width, count, places = _width(problem), Dynamic(problem.indices.shape[-2]), Dynamic(problem.places)
    channels = Span.tiled(Dynamic(problem.indices.shape[-1]), width, "line", overhangs=True)

    def blocked(array: Array, rows: Index) -> Blocked:
        return Blocked((Span.tiled(images, None, "image"), Span.whole(rows), channels), array.dtype)

    before, after = (places, count) if problem.is_adjoint else (count, places)
    kernel = Kernel(
        Partial(_kernel, problem.is_adjoint, count, places, channels),
        named("image", "line"),
        (images, lines),
        inputs={"source": blocked(problem.source, before), "indices": blocked(problem.indices, count)},
        outputs={"result": blocked(problem.result, after)},
        lanes=launcher.device.lanes(dtypes.INT32),
        scratch={"owners": Blocked.whole((places, width), dtypes.INT32)} if problem.is_adjoint else {},
    )
    return launcher(Call(plan.op, kernel), operands)


def _kernel(
    is_adjoint: bool,
    count: Index,
    places: Index,
    line: Span,
    coordinates: Coordinates,
    inputs: Refs,
    outputs: Refs,
    scratch: Refs,
) -> None:
    source, indices, result = inputs["source"], inputs["indices"], outputs["result"]
    channels, width = line.extent(coordinates), result.shape[1]

    def clear(row: Index) -> None:
        result[int32(row), :] = jnp.zeros(width, result.dtype)

    def for_each_index(action: Callable[[Int32, Int32, Int32], None]) -> None:
        def element(row: Int32, channel: Int32) -> None:
            place = indices[row, channel]
            loops.when((place >= 0) & (place < int32(places)), lambda: action(row, place, channel))

        loops.each(
            count, lambda row: loops.each(channels, lambda channel: element(int32(row), int32(channel)))
        )

    def scatter(row: Int32, place: Int32, channel: Int32) -> None:
        result[place, channel] = source[row, channel]

    def claim(row: Int32, place: Int32, channel: Int32) -> None:
        scratch["owners"][place, channel] = row

    def gather(row: Int32, place: Int32, channel: Int32) -> None:
        value = source[place, channel]
        result[row, channel] = jnp.where(
            scratch["owners"][place, channel] == row, value, jnp.zeros_like(value)
        )

    loops.each(count if is_adjoint else places, clear)
    for action in (claim, gather) if is_adjoint else (scatter,):
        for_each_index(action)
