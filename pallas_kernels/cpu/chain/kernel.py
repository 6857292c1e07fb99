"""The kernel of a chain. Vectors run across the rows, so a row's reduction never crosses lanes.

for each place on the outer axes and each block of rows, in parallel unless a product sums the rows:
  load the factors that have these rows
  list the chunks of columns that no mask wholly hides
  for each pass, and each listed chunk:
    expand: load a chunk of each factor that has columns, and multiply the rows by it
    sweep: for each panel of rows and each column, evaluate the elementwise steps and the reductions
    in the last pass, contract: multiply the chunk by each further factor, and add that to its sums
  before the last pass, start again with all the chunks if the hidden ones would have counted
  store the sums
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.cpu.block_product import Partition
from pallas_kernels.cpu.blocks import Coordinates
from pallas_kernels.cpu.chain import matrices
from pallas_kernels.cpu.chain.matrices import Matrix, Scalars, Window
from pallas_kernels.cpu.chain.schedule import Pass, Schedule
from pallas_kernels.cpu.tile_product import Panels, Worker
from pallas_kernels.language import loops
from pallas_kernels.language.indices import (
    Index,
    Int32,
    Refs,
    Traced,
    indexer,
    int32,
    maximum,
    minimum,
    span,
    steps,
)
from pallas_kernels.problems import dtypes
from pallas_kernels.problems.chain import (
    COLUMNS,
    DEPTH,
    ROWS,
    Apply,
    Contract,
    Expand,
    Read,
    Reduce,
    by_columns,
    sources_of,
)
from pallas_kernels.problems.formula import Scalar, Source
from pallas_kernels.problems.sweep import COMBINE, NEUTRAL, term_name

Values = dict[int, jax.Array]  # By the number of a step: one panel of its rows, in one column.
# A subroutine takes these at run time, so that more of its calls share its code.
_OFF, _ON = Traced(np.int32(0)), Traced(np.int32(1))


class Product(NamedTuple):
    """A product's register tile and depth, and in scratch the lines that its depth takes.

    Attributes:
      minor, pitch: the axis along the lines of its staged factor, and their stride.
      paired: on a matrix unit, the elements between the panels of its right factor, and between the planes.
    """

    partition: Partition
    depth: Index
    lines: Index
    minor: int
    pitch: Index
    paired: tuple[Index, Index]


class Layout(NamedTuple):
    """All that the kernel knows of a chain's sizes and arrays.

    Attributes:
      block: the rows in a block, which are whole panels of `width`.
      chunk: the columns in a chunk. In scratch a chunk takes `lines` lines, and all the columns `all_lines`.
      turns: the blocks that one program takes in turn.
      minors: by name, the axis along which each array lies in memory.
      outputs: by name, the step that each holds.
    """

    rows: Index
    columns: Index
    block: Index
    chunk: Index
    lines: Index
    all_lines: Index
    turns: Index
    width: int
    lanes: int
    products: Mapping[int, Product]
    minors: Mapping[str, int]
    outputs: Mapping[str, int]


def kernel(
    schedule: Schedule, layout: Layout, coordinates: Coordinates, inputs: Refs, outputs: Refs, scratch: Refs
) -> None:
    rows = maximum(minimum(layout.rows - coordinates["block"] * layout.block, layout.block), 0)
    _Block(schedule, layout, rows, {**inputs, **outputs}, scratch).run(coordinates["turn"])


@dataclasses.dataclass(frozen=True)
class _Block:
    """The work on one block of `rows` rows."""

    schedule: Schedule
    layout: Layout
    rows: Index
    arrays: Refs
    scratch: Refs

    @functools.cached_property
    def panels(self) -> Index:
        return steps(self.rows, self.layout.width)

    @functools.cached_property
    def chunks(self) -> Index:
        return steps(self.layout.columns, self.layout.chunk)

    def run(self, turn: Index) -> None:
        *earlier, last = self.schedule.passes
        _ = self.panels, self.chunks  # Traced here, outside every loop.
        for number in self.layout.products:
            self._prepare(number, turn)
        if self.schedule.skipping:
            count = self._skipping(earlier[0], earlier[1:])
        else:
            count = self.chunks
            for each in earlier:
                self._pass(each, count)
        self._pass(last, count)
        for name, number in self.layout.outputs.items():
            self._store(name, number, turn)

    def _prepare(self, number: int, turn: Index) -> None:
        """Loads a product's factor that has the block's rows, and clears its sums."""
        step, product, layout = self.schedule.steps[number], self.layout.products[number], self.layout
        extents = {ROWS: self.rows, DEPTH: product.depth}
        if isinstance(step, Expand):
            self._load(term_name(step.rows), extents, factor := self._by_depth(f"factor{number}", number))
            return self._pair(number, factor, product.depth, self.panels)
        assert isinstance(step, Contract)
        sums = self.scratch[f"sums{number}"]
        if step.axis == COLUMNS:
            matrices.clear(sums, product.lines * layout.block, layout.width)
            return
        extents = {DEPTH: product.depth, ROWS: self.rows}
        width = product.partition.row_length
        factor = self._matrix(f"factor{number}", layout.block, width=width)
        self._load(term_name(step.term), extents, factor)
        self._pair(number, factor, self.rows, steps(product.depth, width))
        length = steps(product.depth, width) * layout.all_lines * width
        loops.when(turn == 0, lambda: matrices.clear(sums, length, width))

    def _store(self, name: str, number: int, turn: Index) -> None:
        step, layout = self.schedule.steps[number], self.layout
        if isinstance(step, Contract):
            depth = layout.products[number].depth
            if step.axis == COLUMNS:
                window = self._window(name, {ROWS: self.rows, DEPTH: depth})
                matrices.store(self._by_depth(f"sums{number}", number), window, layout.lanes)
            else:
                sums = self._matrix(
                    f"sums{number}", layout.all_lines, width=layout.products[number].partition.row_length
                )
                window = self._window(name, {DEPTH: depth, COLUMNS: layout.columns})
                loops.when(turn == layout.turns - 1, lambda: matrices.store(sums, window, layout.lanes))
        elif not by_columns(self.schedule.steps)[number]:

            def store_panel(panel: Index) -> None:
                self.arrays[name][self._panel(panel)] = self._of_rows(number, panel, {})

            loops.each(self.panels, store_panel)

    # Skipping.

    def _skipping(self, looking: Pass, passes: Sequence[Pass]) -> Index:
        """Runs the passes on the chunks that count, which it lists. It gives their number."""
        skipping, seen, every = self.schedule.skipping, self.scratch["seen"], int32(self.chunks)
        assert skipping

        def look(chunk: Index, count: Int32) -> Int32:
            self._fill(looking, chunk)

            def shows(panel: Index) -> jax.Array:
                def add(values: Values, shown: Values) -> Values:
                    mask = self._evaluated(skipping.mask, values)
                    return {0: shown[0] | (~mask if skipping.hiding else mask)}

                none = {0: jnp.zeros(self.layout.width, bool)}
                shown = self._sweep(looking, chunk, panel, [skipping.mask], add, none)[0]
                seen[self._panel(panel)] = shown | (seen[self._panel(panel)] & (chunk > 0))
                return shown

            self.scratch["chunks"][indexer(Traced(count))] = int32(chunk)
            return count + self._in_any_row(shows).astype(np.int32)

        def would_count(panel: Index) -> jax.Array:
            known: Values = {}
            return functools.reduce(
                lax.bitwise_or, [self._of_rows(x, panel, known) != 0 for x in skipping.zeros]
            )

        def attempt(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            count = state[0]
            for each in passes:
                self._pass(each, Traced(count))
            is_done = (count == every) | ~self._in_any_row(would_count) if skipping.zeros else jnp.bool(True)
            return lax.select(is_done, count, every), is_done

        count = loops.loop(self.chunks, look, int32(0))
        # With a row that is wholly masked, the first attempt would most likely be in vain.
        first = (
            lax.select(self._in_any_row(lambda panel: ~seen[self._panel(panel)]), every, count),
            jnp.bool(False),
        )
        return Traced(lax.while_loop(lambda state: ~state[1], attempt, first)[0])

    def _in_any_row(self, holds: Callable[[Index], jax.Array]) -> jax.Array:
        """Whether something `holds` in any row of any panel."""
        width = self.layout.width

        def add(panel: Index, found: jax.Array) -> jax.Array:
            return found | (holds(panel) & (lax.iota(np.int32, width) < int32(self.rows - panel * width)))

        return loops.loop(self.panels, add, jnp.zeros(width, bool)).any()

    # Passes.

    def _pass(self, own: Pass, count: Index) -> None:
        """Runs a pass on the first `count` listed chunks."""
        skipping, reductions = self.schedule.skipping, {n: self._reduction(n) for n in own.reduced}
        hidden = dict(skipping.extremes) if skipping else {}

        def start(panel: Index) -> None:
            for number, step in reductions.items():
                first = self._neutral(step)
                if number in hidden:
                    first = lax.select(count == self.chunks, first, self._of_rows(hidden[number], panel, {}))
                self.scratch[f"reduced{number}"][self._panel(panel)] = first

        def add(values: Values, totals: Values) -> Values:
            return {
                number: COMBINE[step.kind](totals[number], self._evaluated(step.source, values))
                for number, step in reductions.items()
            }

        def sweep(chunk: Index, panel: Index) -> None:
            neutral = {number: self._neutral(step) for number, step in reductions.items()}
            roots = [step.source for step in reductions.values()]
            for number, total in self._sweep(own, chunk, panel, roots, add, neutral).items():
                ref, here = self.scratch[f"reduced{number}"], self._panel(panel)
                ref[here] = COMBINE[reductions[number].kind](ref[here], total)

        def run_chunk(chunk: Index) -> None:
            if skipping:
                listed = self.scratch["chunks"][indexer(chunk)]
                chunk = Traced(lax.select(count == self.chunks, int32(chunk), listed))
            self._fill(own, chunk)
            if own.evaluated or own.reduced:
                loops.each(self.panels, functools.partial(sweep, chunk))
            for number in own.finished:
                self._finish(number, chunk)

        if reductions:
            loops.each(self.panels, start)
        loops.each(count, run_chunk)

    def _fill(self, own: Pass, chunk: Index) -> None:
        for number in own.filled:
            step, buffer = self.schedule.steps[number], self._buffer(number, chunk)
            if isinstance(step, Read):
                self._load(
                    term_name(step.term), {ROWS: self.rows, COLUMNS: self._length(chunk)}, buffer, chunk
                )
            else:
                assert isinstance(step, Expand)
                left = self._staged(number, step.columns, chunk, COLUMNS)
                right, shape = self._by_depth(f"factor{number}", number), (self._length(chunk), self.panels)
                self._multiply(number, left, right, buffer, shape, self.layout.products[number].depth, _OFF)

    def _finish(self, number: int, chunk: Index) -> None:
        step, layout, length = self.schedule.steps[number], self.layout, self._length(chunk)
        if not isinstance(step, Contract):
            for name in (name for name, own in layout.outputs.items() if own == number):
                window = self._window(name, {ROWS: self.rows, COLUMNS: length}, chunk)
                matrices.store(self._buffer(number, chunk), window, layout.lanes)
            return
        (partition, depth, *_), values = layout.products[number], self._buffer(step.source, chunk)
        if step.axis == COLUMNS:
            left, sums = (
                self._staged(number, step.term, chunk, DEPTH),
                self._by_depth(f"sums{number}", number),
            )
            self._pair(number, values, length, self.panels)
            self._multiply(number, left, values, sums, (depth, self.panels), length, _ON)
        else:
            left, width = (
                Scalars(values.ref, values.start, layout.width, 1, values.panel, layout.width),
                partition.row_length,
            )
            sums = self._matrix(f"sums{number}", layout.all_lines, chunk * layout.chunk * width, width)
            right, shape = (
                self._matrix(f"factor{number}", layout.block, width=width),
                (length, steps(depth, width)),
            )
            self._multiply(number, left, right, sums, shape, self.rows, _ON)

    def _pair(self, product: int, right: Matrix, lines: Index, panels: Index) -> None:
        """Gives a product its right factor, if it runs on a matrix unit."""
        if (partition := self.layout.products[product].partition).on_tiles:
            matrices.pair(right, lines, panels, self._paired(product), partition.parts)

    def _multiply(
        self,
        product: int,
        left: Scalars,
        right: Matrix,
        result: Matrix,
        shape: tuple[Index, Index],
        depth: Index,
        adds: Index,
    ) -> None:
        if (partition := self.layout.products[product].partition).on_tiles:
            worker = Worker.of(partition, self.scratch)
            matrices.multiply_tiles(worker, left, self._paired(product), result, shape, depth, adds)
        else:
            matrices.multiply(partition, left, right, result, shape, depth, adds)

    def _sweep(
        self,
        own: Pass,
        chunk: Index,
        panel: Index,
        roots: Sequence[int],
        add: Callable[[Values, Values], Values],
        totals: Values,
    ) -> Values:
        """Evaluates a pass's steps in each column of one panel, and lets `add` take `roots` into `totals`."""
        steps_, is_wide, of_rows = self.schedule.steps, by_columns(self.schedule.steps), Values()
        read = {*roots, *(source for number in own.evaluated for source in sources_of(steps_[number]))}
        for number in sorted(read):
            if not is_wide[number]:
                self._of_rows(number, panel, of_rows)
        loaded = sorted(number for number in read - {*own.evaluated} if is_wide[number])
        buffers = {n: self._buffer(n, chunk) for n in (*loaded, *own.evaluated) if self.schedule.buffers[n]}

        def in_column(column: Index, totals: Values) -> Values:
            values = dict(of_rows)
            for number in loaded:
                if isinstance(step := steps_[number], Read) and not step.by_rows:
                    place = indexer(chunk * self.layout.chunk + column)
                    values[number] = jnp.full(self.layout.width, self.arrays[term_name(step.term)][place])
                else:
                    values[number] = buffers[number].ref[buffers[number].at(column, panel)]
            for number in filter(buffers.__contains__, own.evaluated):
                buffers[number].ref[buffers[number].at(column, panel)] = self._evaluated(number, values)
            return add(values, totals)

        return loops.loop(self._length(chunk), in_column, totals)

    # Values.

    def _evaluated(
        self, source: Source, known: Values, read: Callable[[int], jax.Array] | None = None
    ) -> jax.Array:
        """A value, from those that are `known`, which it joins. `read` gives any other that is no `Apply`."""
        shape = (self.layout.width,)
        if isinstance(source, Scalar):
            return jnp.full(shape, source.value)
        if source not in known:
            if isinstance(step := self.schedule.steps[source], Apply):
                operands = [
                    x.value if isinstance(x, Scalar) else self._evaluated(x, known, read)
                    for x in step.sources
                ]
                value = step.operation(operands, shape)
                known[source] = lax.optimization_barrier(value) if step.is_rounded else value
            else:
                assert read
                known[source] = read(source)
        return known[source]

    def _of_rows(self, source: Source, panel: Index, known: Values) -> jax.Array:
        """One panel of a value that has no columns."""

        def read(number: int) -> jax.Array:
            if not isinstance(step := self.schedule.steps[number], Read):
                return self.scratch[f"reduced{number}"][self._panel(panel)]
            ref = self.arrays[term_name(step.term)]
            return ref[self._panel(panel)] if step.by_rows else jnp.full(self.layout.width, ref[indexer(0)])

        return self._evaluated(source, known, read)

    def _reduction(self, number: int) -> Reduce:
        step = self.schedule.steps[number]
        assert isinstance(step, Reduce) and dtypes.is_float(step.dtype)
        return step

    def _neutral(self, step: Reduce) -> jax.Array:
        return jnp.full(self.layout.width, NEUTRAL[step.kind], step.dtype)

    # Where things lie.

    def _panel(self, panel: Index) -> tuple[object, ...]:
        return indexer(span(panel * self.layout.width, self.layout.width))

    def _length(self, chunk: Index) -> Index:
        return minimum(self.layout.columns - chunk * self.layout.chunk, self.layout.chunk)

    def _matrix(self, name: str, lines: Index, start: Index = _OFF, width: int | None = None) -> Matrix:
        """A matrix whose panels lie one after another, each with room for so many lines."""
        width = width or self.layout.width
        return Matrix(self.scratch[name], start, width, lines * width, width)

    def _by_depth(self, name: str, product: int) -> Matrix:
        return self._matrix(name, self.layout.products[product].lines)

    def _paired(self, product: int) -> Panels:
        return Panels(self.scratch[f"paired{product}"], 0, *self.layout.products[product].paired)

    def _buffer(self, number: int, chunk: Index) -> Matrix:
        buffer, layout = self.schedule.buffers[number], self.layout
        assert buffer
        return self._matrix(
            buffer.name, layout.lines, chunk * layout.lines * layout.block if buffer.is_kept else _OFF
        )

    def _window(self, name: str, extents: Mapping[int, Index], chunk: Index = 0) -> Window:
        """A part of an array. `extents` has the axis that vectors run along, and then that of the lines."""
        (along, length), (across, lines) = extents.items()
        corner = [chunk * self.layout.chunk if axis == COLUMNS else 0 for axis in (across, along)]
        return Window(
            self.arrays[name], (corner[0], corner[1]), (lines, length), self.layout.minors[name] != along
        )

    def _load(self, name: str, extents: Mapping[int, Index], matrix: Matrix, chunk: Index = 0) -> None:
        matrices.load(self._window(name, extents, chunk), matrix, self.layout.lanes)

    def _staged(self, product: int, term: int, chunk: Index, lines: int) -> Scalars:
        """Loads a chunk of a product's factor that has columns. The axis `lines` is not summed."""
        (_, depth, _, minor, pitch, _), stage = self.layout.products[product], self.scratch["stage"]
        name, width, extents = (
            term_name(term),
            self.layout.width,
            {COLUMNS: self._length(chunk), DEPTH: depth},
        )
        self._load(name, {minor: extents[minor]} | extents, Matrix(stage, 0, pitch, width, width), chunk)
        return Scalars(stage, _OFF, 1, pitch) if minor == lines else Scalars(stage, _OFF, pitch, 1)
