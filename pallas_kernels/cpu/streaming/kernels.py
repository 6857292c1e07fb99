"""The two kernels. Each reads every code once, while the next block arrives.

[in, out], for each block of columns in parallel:     [out, in], for each block of lines in parallel:
  for each block of lines:                              put the rows in the order of the fields
    for each strip:                                     for each span of strips, and each few lines:
      for each line:                                      for each strip:
        add row[line] * field, for each field               add up row[strip, field] * field, for each field
      add the strip's sums to those before                add the lines' sums to those before
  put the sums in order, and write                      add up the lanes, and write

A scale multiplies whatever it has the fewest of: the rows' elements, the partial sums or, rarely, the codes.
Those sums are too large by a power of two, and may overflow where the true ones would not. So any that are
not finite are computed again, carefully, from the weights' own values.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from pallas_kernels import native
from pallas_kernels.cpu.blocks import Blocked, Coordinates, Span
from pallas_kernels.cpu.call import Call, Kernel, named
from pallas_kernels.cpu.streaming.layout import Layout
from pallas_kernels.language import loops, summation
from pallas_kernels.language.indices import (
    Index,
    Refs,
    Traced,
    extent,
    indexer,
    int32,
    minimum,
    span,
    steps,
    unravel,
)
from pallas_kernels.planning.device import CACHE_LINE
from pallas_kernels.problems import Array, dtypes
from pallas_kernels.problems.geometry import cdiv

Vectors = list[list[jax.Array]]  # For each row, one for each field or line.
F32 = dtypes.FLOATS[0]


def call(name: str, layout: Layout) -> Call:
    """It takes "rows", "codes", "scales" and any "bias", and gives `[rows, out]`."""
    problem, operand, (down, across) = layout.problem, layout.operand, layout.counts
    lines, columns = layout.block_lines, layout.strips * layout.width
    # Under `[out, in]`, the blocks that share their columns' scales lie along the second axis. Some at
    # the end may have no lines, and still order the rows, since another program may follow them.
    sharers = (layout.scales_columns and layout.sharing[0] // lines) or down
    grid = (across, down) if layout.sums_lines else (cdiv(down, sharers), min(sharers, down))

    def blocked(array: Array, *axes: tuple[str, int]) -> Blocked:
        """Each axis follows the "lines" or the "columns", with so many to an element, or with 0 is whole."""
        lengths = {"lines": lines, "columns": columns}
        spans = [
            Span(size, cdiv(lengths[side], per), ((side, lengths[side]),), per=per, overhangs=True)
            if per
            else Span.whole(size)
            for size, (side, per) in zip(array.shape, axes, strict=True)
        ]
        return Blocked(tuple(spans), array.dtype)

    summed, kept = ("lines", "columns") if layout.sums_lines else ("columns", "lines")
    sizes, whole = {"lines": layout.lines, "columns": layout.columns}, ("", 0)
    inputs = {
        "rows": blocked(Array((layout.rows, sizes[summed]), layout.other.dtype), whole, (summed, 1)),
        "codes": blocked(_last_two(operand.codes), ("lines", 1), ("columns", layout.quantization.per_byte)),
        "scales": blocked(_last_two(operand.scales), *zip(("lines", "columns"), layout.sharing, strict=True)),
    }
    if problem.bias:
        inputs["bias"] = blocked(Array((sizes[kept],), problem.bias.dtype), (kept, 1))
    by_fields = Blocked.whole((layout.strips, layout.rows, layout.fields, layout.lanes), F32)
    if layout.sums_lines:
        scratch = dict.fromkeys(["sums", "totals"][: 1 + (down > summation.LONG_RUN)], by_fields)
    else:
        scratch = {"ordered": by_fields, "sums": Blocked.whole((layout.rows, lines, layout.lanes), F32)}
    outputs = {
        output.name: blocked(Array((layout.rows, sizes[kept]), output.dtype), whole, (kept, 1))
        for output in problem.outputs
    }
    locate = named("columns", "lines") if layout.sums_lines else Partial(_by_lines, grid[1])
    kernel = Kernel(
        Partial(_kernel, layout),
        locate,
        grid,
        inputs,
        outputs,
        layout.lanes,
        scratch,
        int(layout.sums_lines),
        edges_apart=True,
    )
    return Call(name, kernel, flops=2 * problem.products)


def _kernel(layout: Layout, coordinates: Coordinates, inputs: Refs, outputs: Refs, scratch: Refs) -> None:
    kind = _SummingLines if layout.sums_lines else _SummingColumns
    kind(layout, coordinates["lines"], coordinates["columns"], inputs, outputs, scratch).run()


def _last_two(array: Array) -> Array:
    return Array(array.shape[-2:], array.dtype)


def _by_lines(sharers: int, ids: Sequence[Traced]) -> Coordinates:
    return {"lines": ids[0] * sharers + ids[1], "columns": 0}


@dataclasses.dataclass(frozen=True)
class _Block:
    """What both kernels do with the block that is number `down` and `across`."""

    layout: Layout
    down: Index
    across: Index
    inputs: Refs
    outputs: Refs
    scratch: Refs

    @property
    def lines(self) -> Index:
        layout = self.layout
        if not layout.sums_lines:  # A program may lie past the end.
            return minimum(layout.lines - self.down * layout.block_lines, layout.block_lines)
        return extent(layout.lines, self.down * layout.block_lines, layout.block_lines)

    def numbers(self, line: Index, strip: Index, fields: Sequence[int]) -> list[jax.Array]:
        """Those of some fields, at the top of an int32."""
        nbytes = self.layout.strip_bytes
        codes = self.inputs["codes"][indexer(line, span(strip * nbytes, nbytes))]
        words = lax.bitcast_convert_type(codes.reshape(-1, 4), np.int32)
        return [native.top_field(words, self.layout.quantization.bits, field) for field in fields]

    def weights(self, line: Index, strip: Index, fields: Sequence[int]) -> list[jax.Array]:
        """The floats that some fields stand for."""
        layout = self.layout
        scales = self.by_fields(self.column_scales(strip)) if layout.scales_columns else None
        return [
            number * layout.code_unit * (self.line_scales(line, strip) if scales is None else scales[field])
            for field, number in zip(fields, self.numbers(line, strip, fields), strict=True)
        ]

    def line_scales(self, line: Index, strip: Index) -> jax.Array:
        """One for each word of a strip."""
        layout, (per_line, per) = self.layout, self.layout.sharing
        count, first = (cdiv(layout.width, per), strip * layout.width // per) if per else (1, 0)
        scales = self.inputs["scales"][indexer(line * per_line, span(first, count))].astype(F32)
        return lax.broadcast_in_dim(scales, (count, layout.lanes // count), [0]).reshape(-1)

    def column_scales(self, strip: Index) -> jax.Array:
        return self.inputs["scales"][indexer(0, span(strip * self.layout.width, self.layout.width))].astype(
            F32
        )

    def by_fields(self, values: jax.Array) -> jax.Array:
        """`[..., width]` as `[..., fields, lanes]`."""
        return values.reshape(*values.shape[:-1], self.layout.lanes, self.layout.fields).mT

    def fetching(self, sums: Vectors, name: str, share: Index, shares: int) -> Vectors:
        """The same sums, while one of so many shares of an operand's next block, the one below, arrives."""
        (anchor, *others), *lower = sums
        (height, length), ref = self.inputs[name].shape, self.inputs[name]
        line = CACHE_LINE // ref.dtype.itemsize
        across = cdiv(length, line)
        count = cdiv(height * across, shares) if name == "codes" or self.layout.sharing[0] else 0
        together = math.gcd(count, across)
        for first in range(0, count, together):
            row, column = unravel(share * count + first, (shares * count, across))
            reads = (ref[indexer(height + row, (column + i) * line)] for i in range(together))
            anchor = native.prefetch(anchor, *reads)
        return [[anchor, *others], *lower]

    def zeros(self) -> Vectors:
        return [[jnp.zeros(self.layout.lanes, F32)] * self.layout.sums_per_row] * self.layout.rows

    def write(self, sums: jax.Array, first: Index) -> None:
        """Finishes `[rows, columns]` of the result."""
        here, problem = span(first, sums.shape[1]), self.layout.problem
        bias = self.inputs["bias"][indexer(here)][None] if problem.bias else None
        for name, result in problem.finish(sums, bias).items():
            self.outputs[name][indexer(slice(None), here)] = result


def _with_products(sums: Vectors, factors: Sequence[jax.Array], numbers: Sequence[jax.Array]) -> Vectors:
    return [
        [total + factor * number for total, number in zip(own, numbers, strict=True)]
        for own, factor in zip(sums, factors, strict=True)
    ]


def _are_finite(values: jax.Array) -> jax.Array:
    return lax.is_finite(values).all()


class _SummingLines(_Block):
    def run(self) -> None:
        layout, block = self.layout, self.layout.strips * self.layout.width
        strips = steps(extent(layout.columns, self.across * block, block), layout.width)
        loops.when(self.down == 0, lambda: loops.each(strips, self._clear))
        loops.each(strips, self._strip)
        if "totals" in self.scratch:
            loops.when(self.down % summation.LONG_RUN == 0, lambda: loops.each(strips, self._bank))
        loops.when(self.down == layout.counts[0] - 1, lambda: loops.each(strips, self._finish))

    def _clear(self, strip: Index) -> None:
        for ref in self.scratch.values():
            ref[indexer(strip)] = jnp.zeros(ref.shape[1:], F32)

    def _strip(self, strip: Index) -> None:
        """Fields that lie alike in their bytes go together, since they share some of the unpacking."""
        layout, sums_per_row = self.layout, self.layout.sums_per_row
        order = sorted(range(layout.fields), key=lambda field: field % layout.quantization.per_byte)
        scales = self.by_fields(self.column_scales(strip)) if layout.scales_columns else None
        for first in range(0, layout.fields, sums_per_row):
            fields = order[first : first + sums_per_row]
            sums = self._down_the_lines(strip, fields, fetches=not first)
            if scales is not None:
                sums = [
                    [part * scales[field] for field, part in zip(fields, own, strict=True)] for own in sums
                ]
            sums = lax.cond(
                _are_finite(functools.reduce(lax.add, (part for own in sums for part in own))),
                functools.partial(jax.tree.map, lambda part: part * layout.sum_unit, sums),
                functools.partial(self._carefully, strip, fields),
            )
            for row, own in enumerate(sums):
                for field, part in zip(fields, own, strict=True):
                    self.scratch["sums"][indexer(strip, row, field)] += part

    def _rows(self, line: Index) -> list[jax.Array]:
        return [self.inputs["rows"][indexer(row, line)].astype(F32) for row in range(self.layout.rows)]

    def _carefully(self, strip: Index, fields: Sequence[int]) -> Vectors:
        def add(line: Index, sums: Vectors) -> Vectors:
            return _with_products(sums, self._rows(line), self.weights(line, strip, fields))

        return loops.loop(self.lines, add, self.zeros())

    def _down_the_lines(self, strip: Index, fields: Sequence[int], fetches: bool) -> Vectors:
        layout = self.layout

        def add(line: Index, sums: Vectors) -> Vectors:
            factors, numbers = self._rows(line), self.numbers(line, strip, fields)
            if not layout.scales_columns:
                scales = self.line_scales(line, strip) * layout.lift
                fewer = min(factors, numbers, key=len)
                fewer[:] = [each * scales for each in fewer]
            return _with_products(sums, factors, numbers)

        # A trip reads as much as it prefetches, which is two cache lines.
        unroll = 2 * CACHE_LINE // layout.strip_bytes
        trips = layout.block_lines // unroll

        def fetch(trip: Index, sums: Vectors) -> Vectors:
            return self.fetching(sums, "codes", strip * trips + trip, layout.strips * trips)

        first = self.fetching(self.zeros(), "scales", strip, layout.strips) if fetches else self.zeros()
        return loops.loop(self.lines, add, first, unroll, fetch if fetches else None)

    def _bank(self, strip: Index) -> None:
        """Keeps each run of additions short."""
        sums, totals, slot = self.scratch["sums"], self.scratch["totals"], indexer(strip)
        totals[slot] += sums[slot]
        sums[slot] = jnp.zeros_like(sums[slot])

    def _finish(self, strip: Index) -> None:
        sums = functools.reduce(lax.add, (ref[indexer(strip)] for ref in self.scratch.values()))
        self.write(sums.mT.reshape(self.layout.rows, -1), strip * self.layout.width)


class _SummingColumns(_Block):
    def run(self) -> None:
        layout = self.layout
        is_ordered = native.follows((0,))
        loops.when(lax.bitwise_not(is_ordered), lambda: loops.each(layout.strips, self._order))
        turns, sums = steps(self.lines, layout.sums_per_row), self.scratch["sums"]
        loops.each(layout.block_lines, self._clear)
        loops.each(layout.spans, lambda part: loops.each(turns, functools.partial(self._few_lines, part)))
        count = min(layout.block_lines, layout.lanes)

        def finish(i: Index) -> None:
            def totals() -> jax.Array:
                return sums[indexer(slice(None), span(i * count, count))].sum(-1)

            def carefully() -> jax.Array:
                loops.each(count, lambda line: self._carefully(i * count + line))
                return totals()

            quick = totals()
            self.write(lax.cond(_are_finite(quick), lambda: quick * layout.sum_unit, carefully), i * count)

        loops.each(steps(self.lines, count), finish)

    def _rows(self, strip: Index) -> jax.Array:
        return self.inputs["rows"][
            indexer(slice(None), span(strip * self.layout.width, self.layout.width))
        ].astype(F32)

    def _existing(self, strip: Index, values: jax.Array) -> jax.Array:
        """`[..., width]`, with zeros past the last column."""
        layout = self.layout
        if not layout.columns % layout.width:
            return values
        return jnp.where(
            lax.iota(np.int32, layout.width) < int32(layout.columns - strip * layout.width), values, 0
        )

    def _order(self, strip: Index) -> None:
        rows = self._rows(strip)
        if self.layout.scales_columns:
            rows *= self.column_scales(strip) * self.layout.lift
        self.scratch["ordered"][indexer(strip)] = self.by_fields(self._existing(strip, rows))

    def _carefully(self, line: Index) -> None:
        """Replaces the sums of one line."""
        layout, sums = self.layout, self.scratch["sums"]

        def add(strip: Index, total: jax.Array) -> jax.Array:
            weights = jnp.stack(self.weights(line, strip, range(layout.fields)), -1).reshape(1, -1)
            return total + self._existing(strip, self._rows(strip) * weights).reshape(
                layout.rows, -1, layout.lanes
            ).sum(1)

        zeros = jnp.zeros((layout.rows, layout.lanes), F32)
        sums[indexer(slice(None), line)] = summation.loop(
            layout.strips, add, zeros, most=layout.strips, run=summation.LONG_RUN
        )

    def _clear(self, line: Index) -> None:
        self.scratch["sums"][indexer(slice(None), line)] = jnp.zeros(
            (self.layout.rows, self.layout.lanes), F32
        )

    def _few_lines(self, part: Index, number: Index) -> None:
        layout, sums_per_row, length = (
            self.layout,
            self.layout.sums_per_row,
            cdiv(self.layout.strips, self.layout.spans),
        )
        lines, turns = (
            [number * sums_per_row + i for i in range(sums_per_row)],
            layout.block_lines // sums_per_row,
        )
        turn = part * turns + number

        def add(step: Index, sums: Vectors) -> Vectors:
            sums = self.fetching(sums, "codes", turn * length + step, layout.spans * turns * length)
            by_line = [self._products(line, part * length + step) for line in lines]
            return [[total + by_line[i][row] for i, total in enumerate(own)] for row, own in enumerate(sums)]

        first = self.fetching(self.zeros(), "scales", turn, layout.spans * turns)
        sums = loops.loop(extent(layout.strips, part * length, length), add, first)
        for row, own in enumerate(sums):
            self.scratch["sums"][indexer(row, span(lines[0], sums_per_row))] += jnp.stack(own)

    def _products(self, line: Index, strip: Index) -> list[jax.Array]:
        """For each row, those with one strip of a line, added up within each word."""
        layout, ordered = self.layout, self.scratch["ordered"]
        products: list[jax.Array] = []
        for field, number in enumerate(self.numbers(line, strip, range(layout.fields))):
            terms = [ordered[indexer(strip, row, field)] * number for row in range(layout.rows)]
            products = list(map(lax.add, products, terms)) if field else terms
        if layout.scales_columns:
            return products
        scales = self.line_scales(line, strip)
        if layout.columns % layout.width:  # What lies past the last scale may be a NaN.
            places = lax.iota(np.int32, layout.lanes) * np.int32(layout.fields)
            scales = jnp.where(places < int32(layout.columns - strip * layout.width), scales, 0)
        return [product * scales for product in products]
