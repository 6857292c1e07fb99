"""Plans and launches a product of bytes, or of codes and activations that may be rounded to bytes."""

import dataclasses
import functools
import math

import jax

from pallas_kernels import problems
from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.call import Launcher
from pallas_kernels.cpu.fusion import sweep
from pallas_kernels.cpu.integer import calls
from pallas_kernels.cpu.integer.blocks import Blocks, blocks_of
from pallas_kernels.cpu.integer.layout import WORD, Layout, layout_of
from pallas_kernels.cpu.matmul import routine as matmul
from pallas_kernels.planning import tuning
from pallas_kernels.planning.blueprint import Blueprint, Size
from pallas_kernels.planning.device import MEMORY_BYTES_PER_CYCLE, Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Array, Operands, Product, Quantized, Results
from pallas_kernels.problems.arrays import plain
from pallas_kernels.problems.geometry import cdiv, round_up

# In cycles on a core with two multipliers, set by hand on Zen 5: to stage a vector of words, and to scale a
# vector of sums into memory or into a register.
_STAGING, _SCALING, _SCALING_IN_REGISTERS = 1.5, 2.5, 1.0
_LOADS = 1.15  # They slow the multiplying by this factor.


def accepts(problem: Product, blueprint: Blueprint | None, device: Cpu) -> bool:
    """Whether the kernels can take the problem's own arrays. Blueprints are for the main loop."""
    # To them, all the rows are one axis.
    by_rows = all(set(work.cuts) <= {getattr(problem, work.slot).shape[-1]} for work in problem.fused_work)
    if blueprint or not by_rows or not layout_of(problem, device):
        return False
    return problem.is_quantized or not tuning.lookup(problem, device)


def accepts_apart(problem: Product, blueprint: Blueprint | None, device: Cpu) -> bool:
    """Whether they can take it with nothing fused, and with the codes on the right."""
    return not accepts(problem, blueprint, device) and accepts(_usual(problem), blueprint, device)


def _usual(problem: Product) -> Product:
    """The matmul with its codes on the right, its floats by rows, and nothing fused."""
    form, x, w, y = problem.form, problem.x, problem.w, problem.y
    if _is_mirrored(problem):
        form = dataclasses.replace(form, transpose_x=not form.transpose_w, transpose_w=not form.transpose_x)
        x, w, y = w, x, _transposed(problem.result)
    if form.transpose_x and isinstance(x, Array):
        form, x = form.transposed("x"), _transposed(x)
    return dataclasses.replace(problem, form=form, x=x, w=w, y=y, fused_work=())


def _is_mirrored(problem: Product) -> bool:
    return (
        problem.slot == "y"
        and isinstance(problem.x, Quantized)
        and not (problem.bias or problem.form.windows)
    )


def _transposed(array: Array) -> Array:
    *instances, rows, columns = array.shape
    return Array((*instances, columns, rows), array.dtype)


def _laid_out(problem: Product, device: Cpu) -> tuple[Layout, Blocks]:
    layout = layout_of(usual := _usual(problem), device)
    assert layout
    return layout, blocks_of(usual, layout, device)


def plan(problem: Product, blueprint: Blueprint | None, device: Cpu) -> Plan:
    layout, blocks = _laid_out(problem, device)
    return Plan(
        problem,
        "cpu",
        _nearest_blueprint(layout, blocks),
        grid=(*blocks.grid[1:3], 1),
        scratch_bytes=sum(array.nbytes for array in calls.scratch(layout, blocks).values()),
        origin="inferred",
        left_to_xla=sweep.lacking(*(output.epilogue for output in problem.outputs)),
    )


def _nearest_blueprint(layout: Layout, blocks: Blocks) -> Blueprint:
    """The blueprint that would give the main loop the same blocks, for `explain` to show."""
    tile = (
        Size(1, 1, layout.lanes) if layout.sums_lanes else Size(1, layout.lanes, 1 if layout.scaling else 2)
    )
    partition = Size(layout.partition.rows, layout.partition.row_length // layout.lanes, WORD)
    block = blocks.rows[1], blocks.columns[1], blocks.depth[1]
    stage = map(cdiv, block, (partition.m, partition.n * tile.n, partition.k * tile.k))
    return Blueprint(tile, partition, Size(*stage), split_k=blocks.splits)


def cost(problem: Product, plan: Plan, device: Cpu) -> float:
    layout, blocks = _laid_out(problem, device)
    rows, terms = (
        round_up(blocks.rows[0], layout.partition.rows),
        blocks.taps * round_up(blocks.depth[0], layout.group),
    )
    vectors = round_up(blocks.columns[0], layout.strip) / layout.lanes
    tiles = vectors * terms / WORD
    scaling = _SCALING_IN_REGISTERS / layout.per_byte if layout.sums_lanes else _SCALING * WORD / layout.group
    rounded = blocks.sources * round_up(blocks.depth[0], layout.piece) / layout.lanes
    rounded += rows * terms * vectors / layout.span if layout.folds else 0
    staged = tiles * blocks.grid[1] * (not layout.sums_lanes) * (1 + (layout.folds and layout.sums_lines))
    others = staged * _STAGING + rows * tiles * scaling + rounded * calls.ROUNDING_CYCLES
    arithmetic = (rows * tiles * layout.instruction.slots * _LOADS + 2 * others) / device.multipliers
    reading = problems.nbytes(problem) / MEMORY_BYTES_PER_CYCLE
    return speeds.parallel(speeds.overlapping(arithmetic, reading), math.prod(blocks.grid[:3]), device.cores)


def launch(problem: Product, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    layout, blocks = _laid_out(problem, launcher.device)

    def run(problem: Product) -> Results:
        given = {
            **operands,
            **launcher(calls.rounding_call(problem, layout, blocks, launcher.device), operands),
        }
        given |= dict.fromkeys(("interior", "upcoming_weights"), operands["w"])
        given |= {"sources": calls.sources(problem)} if calls.has_windows(problem) else {}
        return launcher(calls.call(plan.op, problem, layout, blocks), given)

    return matmul.finishing(problem, plan, functools.partial(matmul.in_splits, plan, run, launcher))


def launch_apart(problem: Product, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    """XLA transposes the activations and the results, if they are stored as columns."""
    usual, is_mirrored = _usual(problem), _is_mirrored(problem)
    floats, codes = ("w", "x") if is_mirrored else ("x", "w")
    x = plain(operands[floats]).reshape(getattr(problem, floats).shape)
    is_by_columns = not problem.form.transpose_w if is_mirrored else problem.form.transpose_x
    results = launch(
        usual, plan, {**operands, "x": x.mT if is_by_columns else x, "w": operands[codes]}, launcher
    )
    return {name: y.reshape(usual.y.shape).mT if is_mirrored else y for name, y in results.items()}
