"""What follows from a blueprint of the unit routine, and how one is inferred and validated.

A tile is one thread's vector along n. A thread holds `partition.m x partition.n` of them, and loads
`partition.k` steps of the sum at a time. `stage.m x stage.n` neighbouring threads share operands through L1.
"""

import dataclasses
import functools
import math

from pallas_kernels.errors import require
from pallas_kernels.hopper import speeds
from pallas_kernels.hopper.lanes import MOST_ELEMENTS, WARP, WARPGROUP, vector_width
from pallas_kernels.hopper.matmul.ending import Ending
from pallas_kernels.planning.blueprint import Blueprint, Size
from pallas_kernels.planning.device import Gpu
from pallas_kernels.problems import Product
from pallas_kernels.problems.contraction import Contraction, contract
from pallas_kernels.problems.geometry import cdiv

# The most sums that a thread holds. The rest of its 255 registers hold operands and addresses.
_MOST_SUMS = 128
# A thread holds a whole axis up to the size of a usual window, and otherwise a few of its elements.
_WHOLE_AXIS, _PART_OF_AXIS = 7, 4
_MOST_VECTORS, _MOST_COLUMNS = 4, 8
# Enough steps for a partial sum to repay its store.
_FEWEST_STEPS = 16


@dataclasses.dataclass(frozen=True)
class Schedule:
    problem: Product
    blueprint: Blueprint

    @property
    def contraction(self) -> Contraction:
        return contract(self.problem)

    @functools.cached_property
    def ending(self) -> Ending:
        return Ending(self.problem, self.contraction, self.blueprint.split_k)

    @functools.cached_property
    def held(self) -> dict[str, int]:
        """How far along each axis one thread reaches in one step."""
        axes, own = self.contraction, self.blueprint.tile * self.blueprint.partition
        return (
            dict.fromkeys(axes.sizes, 1)
            | dict.fromkeys(axes.m[-1:], own.m)
            | {axes.n: own.n, axes.k[-1]: own.k}
        )

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        return {axis: cdiv(size, self.held[axis]) for axis, size in self.contraction.sizes.items()}

    @functools.cached_property
    def extents(self) -> dict[str, int]:
        return {axis: count * self.held[axis] for axis, count in self.counts.items()}

    @functools.cached_property
    def row_axes(self) -> list[str]:
        """The result's axes that make the rows, where the threads are laid out in rows and columns."""
        out, rows = self.contraction.out.axes, self.contraction.m
        return out[: out.index(rows[-1]) + 1] if rows else out[:-1]

    @property
    def column_axes(self) -> list[str]:
        return self.contraction.out.axes[len(self.row_axes) :]

    @property
    def rows(self) -> list[int]:
        phases = [window.stride for window in self.contraction.phases.values()]
        return [self.blueprint.split_k, *(self.counts[axis] for axis in self.row_axes), *phases]

    @property
    def columns(self) -> list[int]:
        return [self.counts[axis] for axis in self.column_axes]

    @property
    def steps(self) -> int:
        return math.prod(self.counts[axis] for axis in self.contraction.k)

    @property
    def threads(self) -> tuple[int, int, int, int]:
        """The grid of threads: the stages down and across, and one stage's threads down and across."""
        stage = self.blueprint.stage
        return cdiv(math.prod(self.rows), stage.m), cdiv(math.prod(self.columns), stage.n), stage.m, stage.n


def infer(problem: Product, device: Gpu) -> Blueprint:
    def held(size: int) -> int:
        return size if size <= _WHOLE_AXIS else _PART_OF_AXIS

    axes = contract(problem)
    n, height = axes.sizes[axes.n], axes.sizes[axes.m[-1]] if axes.m else 1
    width = vector_width(n, *(factor.dtype for factor in problem.factors))
    # Where the left operand does not vary along n, a wider thread loads it less often.
    vectors = 1 if axes.shares_columns else min(n // width, _MOST_VECTORS, _MOST_COLUMNS // width)
    levels = Size(1, width, 1), Size(held(height), vectors, held(axes.sizes[axes.k[-1]]))
    probe = Schedule(problem, Blueprint(*levels, Size(1, 1, 1)))
    # Up to a warp runs along a row, with no thread idle unless that would leave it under a quarter as wide.
    columns = math.prod(probe.columns)
    across = max(count for count in range(1, WARP + 1) if columns % count == 0)
    across = across if across >= min(columns, WARP // 4) else WARP // 2
    wanted = device.multiprocessors * speeds.BUSY_THREADS // math.prod(probe.threads)
    splits = max(min(wanted, probe.steps // _FEWEST_STEPS), 1)
    splits = cdiv(probe.steps, cdiv(probe.steps, splits))
    return Blueprint(*levels, Size(WARPGROUP // across, across, 1), split_k=splits)


def validated(problem: Product, blueprint: Blueprint) -> Schedule:
    tile, partition = blueprint.tile, blueprint.partition
    blueprint.require_defaults("these belong to the CPU", "batch", "across_groups", "shared_packing")
    require(
        tile.k == 1 and tile.n in (1, 2, 4, 8, 16),
        "the unit routine's tile is one vector: (1, n, 1) with n in 1, 2, 4, 8, 16",
        tile=tile,
    )
    sums = partition.m * partition.n * tile.n
    require(sums <= _MOST_SUMS, "a thread's sums exceed its registers", sums=sums, budget=_MOST_SUMS)
    # The preset's two orders describe how the routine multiplies. They are no choice.
    preset = Blueprint.unit()
    if (blueprint.lhs_order, blueprint.rhs_order) != (preset.lhs_order, preset.rhs_order):
        blueprint.require_defaults(
            "the unit routine multiplies a column of the left operand by a row of the right, and has no "
            "stage to order; leave both orders None, or as in Blueprint.unit()",
            "lhs_order",
            "rhs_order",
        )
    require(
        not (blueprint.lhs_swizzle or blueprint.rhs_swizzle or blueprint.loading)
        and blueprint.buffering == "single",
        "the unit routine stages nothing in shared memory, so it has no swizzle, loading or buffering",
        blueprint=blueprint,
    )
    is_one_sum = blueprint.split_k == 1 and problem.finishing == problem.accumulator
    require(
        is_one_sum or not (blueprint.bias_first and problem.bias),
        "bias_first needs one unsplit sum in the bias's dtype",
        split_k=blueprint.split_k,
        sums=problem.accumulator,
    )
    schedule = Schedule(problem, blueprint)
    schedule.ending.check()
    counts = {
        "threads": math.prod(schedule.threads),
        "steps": schedule.steps + blueprint.stage.k * blueprint.split_k,
    }
    require(max(counts.values()) <= MOST_ELEMENTS - WARPGROUP, "the unit routine counts in int32", **counts)
    return schedule
