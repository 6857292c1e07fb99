"""An operand that is packed once, into an array with the stage of each of its blocks.

A constant is packed while compiling. Otherwise a kernel does it: before a loop whose turns all share the
operand, or under `shared_packing` just before the main loop.
"""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from pallas_kernels.cpu.blocks import Blocked, Coordinates, Span
from pallas_kernels.cpu.call import Call, Kernel, Launcher
from pallas_kernels.cpu.matmul import loaders, sources
from pallas_kernels.cpu.matmul.schedule import Grid, Operand, Scheduler
from pallas_kernels.cpu.matmul.sources import Codes
from pallas_kernels.cpu.matmul.stages import Stage
from pallas_kernels.cpu.matmul.tiling import Tiling
from pallas_kernels.language import loops
from pallas_kernels.language.indices import Refs
from pallas_kernels.planning.device import NARROWEST_VECTOR
from pallas_kernels.problems import Operands, Results

PACKING = "_packing"  # It ends the name of each such kernel.


def name(operand: str) -> str:
    """The name of an operand's packed stages, which the main loop takes in its place."""
    return f"{operand}.stages"


def packed(op: str, tiling: Tiling, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    """The stages of each operand that comes packed."""
    found: dict[str, Any] = {}
    for stage in filter(tiling.comes_packed, (tiling.lhs, tiling.rhs)):
        if tiling.is_prepacked(stage) and isinstance(values := operands[stage.view.name], np.ndarray):
            found[name(stage.view.name)] = _packed_now(tiling, stage, values)
        else:
            found |= launcher(_call(op, tiling, stage), operands)
    return found


def blocked(scheduler: Scheduler, operand: Operand) -> Blocked:
    """The array of packed stages, blocked so that each grid point sees its own."""
    own = [axis for dimension in operand.dimensions for axis, _ in dimension.terms]
    spans = [
        Span.tiled(scheduler.axes[axis].blocks, None, axis)
        for axis in _outermost_first(scheduler.tiling, own)
    ]
    phases = Span.tiled(math.prod(scheduler.tiling.phases), None, "phase")
    return Blocked((phases, *spans, Span.whole(operand.room)), operand.dtype)


def _call(op: str, tiling: Tiling, stage: Stage) -> Call:
    """The call that packs an operand. Its grid is the main loop's, less the axes that this lacks."""
    scheduler = Scheduler(tiling)
    operand = scheduler.operand(stage)
    given, codes = sources.described(scheduler, stage, operand)
    kernel = Kernel(
        Partial(_kernel, scheduler.grid, operand, codes),
        Partial(Grid.locate, scheduler.grid),
        scheduler.shape(stage.view),
        inputs={operand.name: given},
        outputs={name(operand.name): blocked(scheduler, operand)},
        lanes=max(tiling.lanes, NARROWEST_VECTOR),
    )
    return Call(op + PACKING, kernel)


def _kernel(
    grid: Grid,
    operand: Operand,
    codes: Codes | None,
    coordinates: Coordinates,
    inputs: Refs,
    outputs: Refs,
    _: Refs,
) -> None:
    point, source = grid.point(coordinates), sources.source(inputs[operand.name], codes, coordinates)
    pack = functools.partial(loaders.pack, grid, operand, source, outputs[name(operand.name)], point)
    loops.when(point.is_busy, lambda: loops.when(point.has_terms, pack))


def _packed_now(tiling: Tiling, stage: Stage, values: np.ndarray) -> np.ndarray:
    """Packs a constant into its stages, in NumPy, with zeros wherever a stage reaches past the operand."""
    axes = _outermost_first(tiling, stage.view.axes)
    along = np.indices((*(tiling.counts[axis] for axis in axes), *stage.shape), sparse=True)
    numbers, places = dict(zip(axes, along, strict=False)), along[len(axes) :]
    indices = [
        numbers[dim.axis] * tiling.blocks[dim.axis]
        + sum(place * run.step for run, place in zip(stage.runs, places, strict=True) if run.dim == i)
        for i, dim in enumerate(stage.dims)
    ]
    sizes = [dim.size for dim in stage.dims]
    is_inside = functools.reduce(np.logical_and, map(np.less, indices, sizes))
    gathered = values.reshape(sizes)[tuple(map(np.mod, indices, sizes))]
    return np.where(is_inside, gathered, np.zeros((), stage.dtype))


def _outermost_first(tiling: Tiling, axes: list[str]) -> list[str]:
    """The axes with the summed ones last, so that each program reads one stretch of memory."""
    return sorted(axes, key=tiling.contraction.k.__contains__)
