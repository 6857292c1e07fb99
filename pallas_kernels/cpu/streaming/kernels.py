"""The kernel, which reads every code once while the next block arrives.

for each block of the results, in parallel:
  put the rows in the order that they are read in, unless an earlier program has
  for each block along the sum, and each panel:     a strip of `[in, out]`, or a few lines of `[out, in]`
    the block product of the rows and the fields    down the lines, or along the strips
    add it to the panel's sums
  for each panel: put its sums in order, or add up their lanes, and write them

A scale multiplies whatever it has the fewest of: the rows' elements, the partial sums or, rarely, the codes.
Those sums are too large by a power of two, and may overflow where the true ones would not. So any that are
not finite are computed again, carefully, from the weights' own values.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import native
from pallas_kernels.cpu import block_product
from pallas_kernels.cpu.block_product import Factor, Partition, Place, Plain, Tiles
from pallas_kernels.cpu.blocks import Coordinates
from pallas_kernels.cpu.streaming.layout import F32, FEWEST_LINES, RUN, Layout
from pallas_kernels.cpu.streaming.matrix import Matrix
from pallas_kernels.language import loops, summation
from pallas_kernels.language.indices import Index, Int32, Refs, Traced, extent, indexer, int32, span, steps
from pallas_kernels.planning.device import CACHE_LINE
from pallas_kernels.problems.geometry import cdiv

# A division in the inner loop is slow, so it multiplies by a reciprocal with so many bits after the point.
_RECIPROCAL_BITS = 20


def kernel(
    layout: Layout[Index],
    finishing: np.dtype,
    coordinates: Coordinates,
    inputs: Refs,
    outputs: Refs,
    scratch: Refs,
) -> None:
    """Runs one program. The bias is added in the dtype `finishing`."""

    def write(sums: jax.Array, first: Index) -> None:
        """Adds any bias to `[rows, results]`, and stores them."""
        here, sums, result = span(first, sums.shape[1]), sums.astype(finishing), outputs["result"]
        if "bias" in inputs:
            sums += inputs["bias"][indexer(here)][None].astype(finishing)
        result[indexer(span(0, layout.rows), here)] = sums.astype(result.dtype)

    if layout.sums_lines:
        block = layout.block_strips * layout.width
        own = layout._replace(columns=extent(layout.columns, coordinates["block"] * block, block))
        _SummingLines(own, inputs, scratch, write).run(steps(own.columns, layout.width))
    else:
        block = layout.block_lines
        own = layout._replace(lines=extent(layout.lines, coordinates["block"] * block, block))
        _SummingColumns(own, inputs, scratch, write).run(steps(own.lines, FEWEST_LINES))


@dataclasses.dataclass(frozen=True)
class _Program(abc.ABC):
    """Computes one block of the results. Its layout has only the lines and columns that it reads."""

    layout: Layout[Index]
    inputs: Refs
    scratch: Refs
    write: Callable[[jax.Array, Index], None]

    def run(self, panels: Index) -> None:
        layout, sums = self.layout, self.scratch["sums"]
        runs, zeros = steps(layout.blocks, RUN), jnp.zeros(sums.shape[2:], F32)

        def clear(run: Index, panel: Index) -> None:
            sums[indexer(run, panel)] = zeros

        def finish(panel: Index) -> None:
            total = loops.loop(runs, lambda run, total: total + sums[indexer(run, panel)], zeros)
            quick = total.mT.reshape(layout.rows, -1) if layout.sums_lines else total.sum(-1)
            # The codes were at the top of an int32, and the rows were lifted by the codes' own bits.
            lax.cond(
                lax.is_finite(quick).all(),
                lambda: self.write(quick * np.float32(2.0**-32), panel * quick.shape[1]),
                lambda: self.write_carefully(panel),
            )

        self.order_rows()
        loops.each(runs, lambda run: loops.each(panels, functools.partial(clear, run)))
        loops.each(layout.blocks, lambda block: loops.each(panels, functools.partial(self.multiply, block)))
        loops.each(panels, finish)

    @abc.abstractmethod
    def order_rows(self) -> None:
        """Fills "ordered" with the rows' lifted elements, for each step along the sum."""

    @abc.abstractmethod
    def multiply(self, block: Index, panel: Index) -> None:
        """Adds one block's products to a panel's sums."""

    @abc.abstractmethod
    def write_carefully(self, panel: Index) -> None:
        """Computes a panel's results from the weights' own values, and writes them."""

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.inputs["matrix"], self.layout, range(self.layout.fields))

    @property
    def interior(self) -> Matrix:
        """The matrix for strips that do not overhang it, which need no guard."""
        layout = self.layout._replace(overhangs=(self.layout.overhangs[0], False))
        return self.matrix._replace(refs=self.inputs.get("interior", self.inputs["matrix"]), layout=layout)

    @property
    def lift(self) -> np.float32:
        """A factor of the rows, so that no term is flushed where a scale meets a row before its code."""
        return np.float32(2**self.matrix.refs.quantization.bits)

    def rows(self, first: Index, length: int) -> jax.Array:
        return self.inputs["rows"][indexer(slice(None), span(first, length))].astype(F32)

    def add_products(
        self,
        partition: Partition,
        tiles: Tiles,
        matrix: Matrix,
        corner: Place,
        length: Index,
        prefetch: Callable[[Index, jax.Array], jax.Array] | None,
    ) -> Tiles:
        """Runs the block product for `length` steps from a line and a strip."""
        layout, origin = self.layout, (0, 0)
        first, stride = (corner[0], (1, 0)) if layout.sums_lines else (corner[1], (0, 1))
        # Down the lines, a row's element multiplies one long tile of all the chosen fields.
        left = () if layout.sums_lines else (layout.fields, layout.lanes)
        right, size = left or (partition.lanes,), math.prod(left)
        scales = None if layout.scales_columns else matrix.word_scales
        lhs = Factor(Plain(self.scratch["ordered"]), origin, (1, 0), None, origin, {1: size}, left, F32)
        rhs = Factor(matrix, corner, stride, (1, 0), origin, {}, right, F32, scales=scales)
        rows = [(first, row * size) for row in range(layout.rows)]
        return block_product.along(partition, tiles, lhs, rhs, rows, length, origin, origin, prefetch)

    def long_sum(self, count: Index, term: Callable[[Index], jax.Array]) -> jax.Array:
        """Adds up any number of `[rows, lanes]` terms."""
        zeros = jnp.zeros((self.layout.rows, self.layout.lanes), F32)
        return summation.loop(count, lambda i, total: total + term(i), zeros, most=native.BOUND, run=RUN)


class _SummingLines(_Program):
    """For `[in, out]`. A panel is a strip, and each of its fields has a vector of sums."""

    def order_rows(self) -> None:
        lanes = self.layout.lanes

        def order(i: Index) -> None:
            rows = self.rows(i * lanes, lanes) * self.lift
            self.scratch["ordered"][indexer(span(i * lanes, lanes))] = rows.T

        loops.when(~native.follows(()), lambda: loops.each(steps(self.layout.lines, lanes), order))

    def multiply(self, block: Index, panel: Index) -> None:
        inside = functools.partial(self._multiply, self.interior, block, panel)
        edge = functools.partial(self._multiply, self.matrix, block, panel)
        if self.layout.overhangs[1]:
            lax.cond(int32(panel) < int32(self.layout.columns // self.layout.width), inside, edge)
        else:
            inside()

    def _multiply(self, matrix: Matrix, block: Index, panel: Index) -> None:
        layout, count = self.layout, self.layout.sums_per_row
        first = block * layout.block_lines
        lines = extent(layout.lines, first, layout.block_lines)
        # A trip reads as much as it prefetches, which is two cache lines.
        unroll = 2 * CACHE_LINE // layout.strip_bytes
        partition = Partition(layout.rows, 1, count * layout.lanes, F32, 1, unroll)

        def ahead(step: Index) -> Place:
            """Where a step prefetches: in the next block, line by line, as memory prefers."""
            done = panel * layout.block_lines + step
            reciprocal = 2**_RECIPROCAL_BITS // layout.block_strips + 1
            line = Traced(lax.shift_right_logical(int32(done * reciprocal), int32(_RECIPROCAL_BITS)))
            return first + layout.block_lines + line, done - line * layout.block_strips

        def prefetch(trip: Index, anchor: jax.Array) -> jax.Array:
            return matrix.prefetch(anchor, ahead(trip * unroll), {1: unroll})

        def prefetch_scales(step: Index, anchor: Int32) -> Int32:
            return matrix.prefetch_scales(anchor, ahead(step))

        scales = None
        if layout.scales_columns:  # Transposed at once, they share their shuffles.
            scales = lax.optimization_barrier(matrix.by_fields(matrix.column_scales(first, panel)))
        elif layout.sharing[1]:  # One for each cache line. The inner loop has no registers for this.
            strips = cdiv(CACHE_LINE // F32.itemsize * layout.sharing[1], layout.width)
            lines = Traced(loops.strided(layout.block_lines, strips, prefetch_scales, int32(lines)))
        # Fields that lie alike in their bytes go together, since they share some of the unpacking.
        order = sorted(matrix.chosen, key=lambda field: field % matrix.refs.quantization.per_byte)
        for start in range(0, layout.fields, count):
            own = matrix._replace(chosen=order[start : start + count])
            tiles = self.add_products(
                partition, partition.zeros(), own, (first, panel), lines, None if start else prefetch
            )
            sums = block_product.flattened(partition, tiles).reshape(layout.rows, count, -1)
            for i, field in enumerate(own.chosen):
                scaled = sums[:, i] if scales is None else sums[:, i] * scales[field][None]
                self.scratch["sums"][indexer(block // RUN, panel, slice(None), field)] += scaled

    def write_carefully(self, panel: Index) -> None:
        def write_vector(i: Index) -> None:
            column = panel * self.layout.width + i * self.layout.lanes

            def term(line: Index) -> jax.Array:
                return self.rows(line, 1) * self.matrix.values(line, column)[None]

            self.write(self.long_sum(self.layout.lines, term), column)

        loops.each(self.layout.fields, write_vector)


class _SummingColumns(_Program):
    """For `[out, in]`. A panel is a few lines, and each has a vector of sums, whose lanes add up to one."""

    def order_rows(self) -> None:
        layout, matrix, width = self.layout, self.matrix, self.layout.width

        def order(strip: Index) -> None:
            rows = matrix.existing(self.rows(strip * width, width), strip * width) * self.lift
            if layout.scales_columns:
                rows *= matrix.column_scales(0, strip)[None]
            self.scratch["ordered"][indexer(strip)] = matrix.by_fields(rows).reshape(-1)

        # What an earlier program ordered still serves, unless it holds that one's own scales.
        is_stale = (layout.scales_columns and layout.sharing[0] > 0) or ~native.follows(())
        loops.when(is_stale, lambda: loops.each(steps(self.layout.columns, width), order))

    def multiply(self, block: Index, panel: Index) -> None:
        layout, count = self.layout, self.layout.sums_per_row
        first, whole = block * layout.block_strips, layout.columns // layout.width
        strips = extent(steps(layout.columns, layout.width), first, layout.block_strips)
        partition = Partition(layout.rows, count, layout.lanes, F32, 1, 1)

        def add_lines(turn: Index) -> None:
            line = panel * FEWEST_LINES + turn * count

            def add(matrix: Matrix, start: Index, length: Index, tiles: Tiles) -> Tiles:
                def prefetch(trip: Index, anchor: jax.Array) -> jax.Array:
                    """Fetches the next program's lines, which are one stretch of memory."""
                    done = first * layout.block_lines + line * strips + (start - first + trip) * count
                    place = layout.block_lines, done
                    return matrix.prefetch_scales(matrix.prefetch(anchor, place, {1: count}), place)

                return self.add_products(partition, tiles, matrix, (line, start), length, prefetch)

            tiles = add(self.interior, first, extent(whole, first, layout.block_strips), partition.zeros())
            if layout.overhangs[1]:
                add_last = functools.partial(add, self.matrix, whole, 1)
                tiles = lax.cond(block == layout.blocks - 1, add_last, lambda tiles: tiles, tiles)
            sums = block_product.flattened(partition, tiles).reshape(layout.rows, count, -1)
            self.scratch["sums"][indexer(block // RUN, panel, slice(None), span(turn * count, count))] += sums

        loops.each(FEWEST_LINES // count, add_lines)

    def write_carefully(self, panel: Index) -> None:
        matrix, lanes = self.matrix, self.layout.lanes

        def write_line(i: Index) -> None:
            line = panel * FEWEST_LINES + i

            def term(vector: Index) -> jax.Array:
                column = vector * lanes
                return matrix.existing(self.rows(column, lanes) * matrix.values(line, column)[None], column)

            self.write(self.long_sum(steps(self.layout.columns, lanes), term).sum(1, keepdims=True), line)

        loops.each(FEWEST_LINES, write_line)
