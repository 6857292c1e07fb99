"""The arrays, blocks and sizes of the two kernels: the one that rounds, and the one that multiplies."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.blocks import Blocked, Span
from pallas_kernels.cpu.call import Call, Kernel, named
from pallas_kernels.cpu.dynamic import Dynamic
from pallas_kernels.cpu.fusion import epilogues
from pallas_kernels.cpu.integer import kernel, rounding
from pallas_kernels.cpu.integer.blocks import Blocks
from pallas_kernels.cpu.integer.kernel import Axis, Schedule
from pallas_kernels.cpu.integer.layout import WORD, Layout
from pallas_kernels.cpu.integer.rounding import Rounding
from pallas_kernels.cpu.matmul.sources import quantized
from pallas_kernels.planning.device import CACHE_LINE, Cpu
from pallas_kernels.problems import Array, Product, Quantized, dtypes
from pallas_kernels.problems.geometry import cdiv, round_up

F32, I32 = dtypes.FLOAT32, dtypes.INT32

ROUNDING_CYCLES = 7.0  # For a vector of activations, on a core with two multipliers.
_ROWS_LIKE_STAGING = 4  # Multiplying so many takes as long.
_AHEAD = 8 << 10  # In bytes: more than memory delivers while it finds one line.


def has_windows(problem: Product) -> bool:
    return any(
        (each.taps, each.stride, each.low, each.overhang) != (1, 1, 0, 0) for each in problem.form.windows
    )


def sources(problem: Product) -> jax.Array:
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
    return Array((cdiv(blocks.depth[0], layout.piece), blocks.sources + has_windows(problem), length), dtype)


def rounding_call(problem: Product, layout: Layout, blocks: Blocks, device: Cpu) -> Call:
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
    return Call("rounding", described, cycles=x.size / layout.lanes * ROUNDING_CYCLES)


def scratch(layout: Layout, blocks: Blocks) -> dict[str, Blocked]:
    sums = (
        Dynamic(blocks.columns[1] // layout.strip),
        layout.partition.rows if layout.streams else Dynamic(blocks.rows[1]),
        layout.strip,
    )
    arrays, height = {"sums": Blocked.whole(sums, F32 if layout.scaling else I32)}, layout.partition.rows
    if layout.sums_lanes:
        arrays["lanes"] = Blocked.whole((height, layout.lanes, layout.lanes), F32)
    elif layout.scaling:
        arrays["scales"] = Blocked.whole((layout.spans, layout.piece if layout.folds else layout.strip), F32)
    if not layout.streams:
        arrays["codes"] = Blocked.whole((layout.piece // WORD, layout.strip), I32)
    if layout.folds:
        pieces = Dynamic(cdiv(blocks.depth[0], layout.piece)) if layout.streams else 1
        arrays["folded"] = Blocked.whole((pieces, height, Rounding.of(layout).length), I32)
        arrays["sources"] = Blocked.whole((height,), I32)
    return arrays


def call(name: str, problem: Product, layout: Layout, blocks: Blocks) -> Call:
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
    if has_windows(problem):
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
        scratch(layout, blocks),
        sequential=2,
    )
    return Call(name, epilogues.with_outputs(described, problem.outputs), flops=2 * problem.products)


def _weights(
    problem: Product, layout: Layout, blocks: Blocks, overhangs: bool, blocks_scales: bool = False
) -> Blocked | Quantized[Blocked]:
    """One tap's weights: a block of the codes, and all the scales, unless those are to be prefetched."""
    weights, axes = problem.w, [("depth", blocks.depth[1]), ("columns", blocks.columns[1])]

    def span(size: int, per: int, name: str, block: int) -> Span:
        """With `per` elements of the axis to each of the array's, or with 0 the whole array."""
        if not per:
            return Span(Dynamic(size), Dynamic(size + layout.piece + layout.strip), overhangs=overhangs)
        return Span(Dynamic(size), Dynamic(cdiv(block, per)), ((name, Dynamic(block)),), 0, per, overhangs)

    def spans(array: Array, pers: tuple[int, int]) -> tuple[Span, ...]:
        has_taps = array.shape[:-2] == weights.shape[:-2]
        own = zip(array.shape[-2:], pers, axes[problem.form.order("w")], strict=True)
        tap = Span.tiled(Dynamic(blocks.taps), None, "tap") if has_taps else Span(1, None)
        return tap, *(span(size, per, *axis) for size, per, axis in own)

    if not isinstance(weights, Quantized):
        return Blocked(spans(weights, (1, 1)), weights.dtype)
    scales = spans(weights.scales, weights.sharing if blocks_scales else (0, 0))
    return quantized(weights, spans(weights.codes, (1, layout.per_byte)), scales)


def _prefetches(problem: Product, layout: Layout, blocks: Blocks) -> tuple[int, int, int]:
    """The last three sizes of a `Schedule`. The fewer the rows, the more of the time goes to reading."""
    (codes, *scales), partition, rows = jax.tree.leaves(problem.w), layout.partition, blocks.rows[1]
    # Short stretches of scales take up whole lines.
    nbytes, stage = codes.nbytes + 2 * sum(each.nbytes for each in scales), layout.piece * layout.strip
    lines = cdiv(nbytes * stage, math.prod(problem.w.shape) * CACHE_LINE)
    ahead = round_up(cdiv(_AHEAD, codes.shape[-1]), partition.columns)
    vectors = WORD if layout.sums_lines else layout.lanes  # In one step of reading.
    reads = max(stage // (vectors * layout.lanes * WORD * layout.per_byte), 1)
    if layout.streams:
        return cdiv(lines, reads), 0, ahead
    reading = lines // (1 + rows // _ROWS_LIKE_STAGING) // reads
    panels = rows * layout.strip // (partition.rows * partition.row_length)
    return reading, cdiv(lines - reading * reads, panels), ahead
