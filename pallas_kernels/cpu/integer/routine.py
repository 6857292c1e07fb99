"""Plans and launches a product whose activations may be rounded to bytes."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from pallas_kernels import problems
from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.blocks import Blocked, Span
from pallas_kernels.cpu.call import Call, Kernel, Launcher, named
from pallas_kernels.cpu.dynamic import Dynamic
from pallas_kernels.cpu.fusion import epilogues, sweep
from pallas_kernels.cpu.integer import kernel, rounding
from pallas_kernels.cpu.integer.kernel import Axis, Schedule
from pallas_kernels.cpu.integer.layout import WORD, Blocks, Layout, blocks_of, layout_of
from pallas_kernels.cpu.integer.rounding import Rounding
from pallas_kernels.cpu.matmul import routine as matmul
from pallas_kernels.cpu.matmul import sources
from pallas_kernels.planning.blueprint import Blueprint, Size
from pallas_kernels.planning.device import CACHE_LINE, MEMORY_BYTES_PER_CYCLE, Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Array, Operands, Product, Quantized, Results, dtypes
from pallas_kernels.problems.arrays import plain
from pallas_kernels.problems.geometry import cdiv, round_up

F32, I32 = dtypes.FLOAT32, dtypes.INT32

# In cycles, on a core with two multipliers: to stage a vector of words, to scale a vector of sums, and to
# round a vector of activations.
_STAGING, _SCALING, _ROUNDING = 1.5, 1.2, 4.0
_AHEAD = 8 << 10  # In bytes: more than memory delivers while it finds one line.


def accepts(problem: Product, blueprint: Blueprint | None, device: Cpu) -> bool:
    """Whether the kernels can take the problem's own arrays. To them all the rows are one axis."""
    by_rows = all(set(work.cuts) <= {problem.array(work.slot).shape[-1]} for work in problem.fused_work)  # type: ignore[arg-type]
    return by_rows and not blueprint and layout_of(problem, device) is not None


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
    """Its blueprint is the one that would give the main loop the same blocks, for `explain` to show."""
    (layout, blocks), lacking = (
        _laid_out(problem, device),
        sweep.lacking(*(output.epilogue for output in problem.outputs)),
    )
    tile, height, vectors = (
        Size(1, layout.lanes, WORD),
        layout.partition.rows,
        layout.partition.row_length // layout.lanes,
    )
    if layout.sums_lanes:
        tile = Size(1, 1, layout.lanes * WORD)
    partition = Size(height, vectors, max(layout.group // tile.k, 1))
    stage = Size(
        blocks.rows[1] // height,
        blocks.columns[1] // (vectors * tile.n),
        blocks.depth[1] // (partition.k * tile.k),
    )
    return Plan(
        problem,
        "cpu",
        Blueprint(tile, partition, stage, split_k=blocks.splits),
        grid=(*blocks.grid[1:3], 1),
        scratch_bytes=sum(array.nbytes for array in _scratch(layout, blocks).values()),
        origin="inferred",
        left_to_xla=lacking,
    )


def cost(problem: Product, plan: Plan, device: Cpu) -> float:
    layout, blocks = _laid_out(problem, device)
    rows, vectors = (
        round_up(blocks.rows[0], layout.partition.rows),
        round_up(blocks.columns[0], layout.strip) / layout.lanes,
    )
    terms = blocks.taps * round_up(blocks.depth[0], layout.group)
    multiplying = rows * vectors * terms / WORD * layout.instruction.slots / device.multipliers
    folded = rows * terms * vectors / layout.span if layout.folds else 0
    rounded = blocks.sources * round_up(blocks.depth[0], layout.piece) / layout.lanes + folded
    others = (
        vectors * terms * (blocks.grid[1] * _STAGING / WORD + rows * _SCALING / layout.group)
        + rounded * _ROUNDING
    )
    arithmetic = multiplying + others * 2 / device.multipliers
    reading = problems.nbytes(problem) / MEMORY_BYTES_PER_CYCLE
    return speeds.parallel(speeds.overlapping(arithmetic, reading), math.prod(blocks.grid[:3]), device.cores)


def launch(problem: Product, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    layout, blocks = _laid_out(problem, launcher.device)

    def run(problem: Product) -> Results:
        given = {**operands, **launcher(_rounding_call(problem, layout, blocks, launcher.device), operands)}
        given |= dict.fromkeys(("interior", "upcoming_weights"), operands["w"])
        given |= {"sources": _sources(problem)} if _has_windows(problem) else {}
        return launcher(_call(plan.op, problem, layout, blocks), given)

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


def _has_windows(problem: Product) -> bool:
    return any(
        (each.taps, each.stride, each.low, each.overhang) != (1, 1, 0, 0) for each in problem.form.windows
    )


def _sources(problem: Product) -> jax.Array:
    """For each tap and each row of the result, the row of `x` that it reads. Padding is one past the last."""
    windows, count = problem.form.windows, math.prod(problem.x.shape[:-1])
    rows = lax.iota(I32, count).reshape(-1, *(window.size for window in windows))
    padded = lax.pad(rows, np.int32(count), [(0, 0, 0), *((each.low, each.overhang, 0) for each in windows)])

    def of_tap(taps: tuple[int, ...]) -> jax.Array:
        pairs = zip(windows, taps, strict=True)
        return padded[
            :,
            *(
                slice(
                    tap * each.dilation,
                    tap * each.dilation + (each.outputs - 1) * each.stride + 1,
                    each.stride,
                )
                for each, tap in pairs
            ),
        ]

    return jnp.stack([of_tap(taps) for taps in np.ndindex(*(window.taps for window in windows))])


def _pieces(problem: Product, layout: Layout, blocks: Blocks) -> Array:
    """The array that the first kernel gives."""
    length, dtype = (layout.piece, F32) if layout.folds else (Rounding.of(layout).length, I32)
    return Array((cdiv(blocks.depth[0], layout.piece), blocks.sources + _has_windows(problem), length), dtype)


def _rounding_call(problem: Product, layout: Layout, blocks: Blocks, device: Cpu) -> Call:
    """It is the same call for all the products that share their activations, and so XLA makes it once."""
    (count, rows, length), depth = (pieces := _pieces(problem, layout, blocks)).shape, blocks.depth[0]
    x = problem.array("x")
    block = min(cdiv(speeds.bytes_per_program(x.nbytes, device), depth * x.dtype.itemsize), rows)
    sizes = rounding.Sizes(
        Dynamic(blocks.sources),
        Dynamic(depth),
        Dynamic(block),
        depth % layout.piece != 0,
        rows > blocks.sources,
    )
    along = Span(sizes.depth, Dynamic(count * layout.piece), overhangs=sizes.is_ragged)
    written = Span.whole(Dynamic(count)), Span.tiled(Dynamic(rows), sizes.block, "block"), Span.whole(length)
    described = Kernel(
        Partial(rounding.kernel, layout.piece if layout.folds else Rounding.of(layout), sizes),
        named("block"),
        (Dynamic(cdiv(rows, block)),),
        {"x": Blocked((Span.tiled(sizes.rows, sizes.block, "block"), along), x.dtype)},
        {"pieces": Blocked(written, pieces.dtype)},
        layout.lanes,
    )
    return Call("rounding", described, cycles=x.size / layout.lanes * _ROUNDING)


def _scratch(layout: Layout, blocks: Blocks) -> dict[str, Blocked]:
    sums = (
        Dynamic(blocks.columns[1] // layout.strip),
        layout.partition.rows if layout.streams else Dynamic(blocks.rows[1]),
        layout.strip,
    )
    arrays, height = {"sums": Blocked.whole(sums, F32)}, layout.partition.rows
    if layout.sums_lanes:
        arrays["lanes"] = Blocked.whole((height, layout.lanes, layout.lanes), F32)
    else:
        arrays["scales"] = Blocked.whole((layout.spans, layout.piece if layout.folds else layout.strip), F32)
    if not layout.streams:
        arrays["codes"] = Blocked.whole((layout.piece // WORD, layout.strip), I32)
    if layout.folds:
        pieces = Dynamic(cdiv(blocks.depth[0], layout.piece)) if layout.streams else 1
        arrays["folded"] = Blocked.whole((pieces, height, Rounding.of(layout).length), I32)
        arrays["sources"] = Blocked.whole((height,), I32)
    return arrays


def _call(name: str, problem: Product, layout: Layout, blocks: Blocks) -> Call:
    rows, columns, depth = (Axis(*map(Dynamic, pair)) for pair in (blocks.rows, blocks.columns, blocks.depth))
    by_rows, is_ragged = Span.tiled(*rows, "rows"), layout.is_ragged[1]
    by_columns, pieces = Span.tiled(*columns, "columns", is_ragged), _pieces(problem, layout, blocks)
    inputs: dict[str, Blocked | Quantized[Blocked]] = {
        "pieces": Blocked.whole((*map(Dynamic, pieces.shape[:2]), pieces.shape[2]), pieces.dtype),
        "interior": _weights(problem, layout, blocks, overhangs=False),
        "upcoming_weights": _weights(problem, layout, blocks, overhangs=False, blocks_scales=True),
    }
    if any(layout.is_ragged):
        inputs["w"] = _weights(problem, layout, blocks, overhangs=True)
    if _has_windows(problem):
        inputs["sources"] = Blocked((Span.tiled(Dynamic(blocks.taps), None, "tap"), by_rows), I32)
    if problem.bias:
        inputs["bias"] = Blocked((by_columns,), problem.bias.dtype)
    grid, split = (
        tuple(map(Dynamic, blocks.grid)),
        [Span.tiled(Dynamic(blocks.splits), None, "split")] * (blocks.splits > 1),
    )
    schedule = Schedule(
        rows, columns, depth, grid[3], grid[4], *map(Dynamic, _prefetches(problem, layout, blocks))
    )
    described = Kernel(
        Partial(kernel.kernel, layout, schedule, problem.finishing),
        Partial(kernel.locate, grid[4]),
        grid,
        inputs,
        {"result": Blocked((*split, by_rows, by_columns), problem.finishing)},
        layout.lanes,
        _scratch(layout, blocks),
        sequential=2,
    )
    return Call(name, epilogues.with_outputs(described, problem.outputs), flops=2 * problem.products)


def _weights(
    problem: Product, layout: Layout, blocks: Blocks, overhangs: bool, blocks_scales: bool = False
) -> Quantized[Blocked]:
    """One tap's weights: a block of the codes, and all the scales, unless those are to be prefetched."""
    weights = problem.w
    assert isinstance(weights, Quantized)
    axes = [("depth", blocks.depth[1]), ("columns", blocks.columns[1])][problem.form.order("w")]

    def blocked(array: Array, pers: tuple[int, int], is_whole: bool) -> tuple[Span, ...]:
        spans = [
            Span.tiled(Dynamic(blocks.taps), None, "tap")
            if array.shape[:-2] == weights.shape[:-2]
            else Span(1, None)
        ]
        for (name, block), size, per in zip(axes, array.shape[-2:], pers, strict=True):
            if is_whole or not per:
                spans.append(
                    Span(Dynamic(size), Dynamic(size + layout.piece + layout.strip), overhangs=overhangs)
                )
            else:
                spans.append(
                    Span(
                        Dynamic(size), Dynamic(cdiv(block, per)), ((name, Dynamic(block)),), 0, per, overhangs
                    )
                )
        return tuple(spans)

    codes = blocked(weights.codes, (1, layout.per_byte), is_whole=False)
    return sources.quantized(weights, codes, blocked(weights.scales, weights.sharing, not blocks_scales))


def _prefetches(problem: Product, layout: Layout, blocks: Blocks) -> tuple[int, int, int]:
    """The last three sizes of a `Schedule`. The fewer the rows, the more of the time goes to reading."""
    weights, partition, codes = problem.w, layout.partition, layout.piece * layout.strip
    assert isinstance(weights, Quantized)
    # Short stretches of scales take up whole lines.
    nbytes = (weights.codes.nbytes + 2 * weights.scales.nbytes) * codes / math.prod(weights.shape)
    lines, ahead = (
        math.ceil(nbytes / CACHE_LINE),
        round_up(cdiv(_AHEAD, weights.codes.shape[-1]), partition.columns),
    )
    vectors = WORD if layout.sums_lines else layout.lanes
    reads = max(codes // (vectors * layout.lanes * WORD * layout.per_byte), 1)
    if layout.streams:
        return cdiv(lines, reads), 0, ahead
    reading, panels = (
        lines // (1 + blocks.rows[1] // 4) // reads,
        blocks.rows[1] * layout.strip // (partition.rows * partition.row_length),
    )
    return reading, cdiv(lines - reading * reads, panels), ahead
