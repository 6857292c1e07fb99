"""The loops that sweep one block. Vectors run along its last axis, the columns.

    for each place on the outer axes, and each run of rows:
      for each chunk of columns:
        for each row of the run:        the reductions stay in registers
          load the terms, evaluate the formula, store or accumulate

A reduction leaves its registers after the loops along its innermost axes, and is merged into the block's
partial result. That lies in scratch until the end, since next to another core's it would be several times
slower. XLA merges those of all blocks, in a fixed order. For moments, an earlier round of the same loops
finds the block's mean, which serves as its pivot.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.cpu.blocks import Blocked, Placed, Span
from pallas_kernels.cpu.dynamic import Dynamic, value
from pallas_kernels.cpu.fusion import factors
from pallas_kernels.language import loops
from pallas_kernels.language.indices import (
    Index,
    Indexer,
    Ref,
    Refs,
    Traced,
    extent,
    indexer,
    int32,
    span,
    steps,
)
from pallas_kernels.problems import Results, dtypes
from pallas_kernels.problems.formula import Formula
from pallas_kernels.problems.geometry import cdiv
from pallas_kernels.problems.strided import Shape, Strided
from pallas_kernels.problems.sweep import COMBINE, NEUTRAL, Kind, Sweep, Term, base_of, offset_of

# Enough rows to make little of merging their reductions, and few enough for the prefetcher to follow each.
_RUN = 8
# Independent vectors hide each other's latency. A long formula needs fewer, and would spill with more.
_MOST_VECTORS, _LONG_FORMULA = 4, 32
_MANY_CHUNKS = 8  # Beside so many, a last one that is mostly empty matters little.

# A pivot sums this much of each value, so that no block's can overflow. A power of two is exact.
_SHARE = 2.0**-31

Totals = dict[str, jax.Array]
Varies = tuple[bool, ...]  # Along which axes an array is not broadcast.


def chunk_width(sweep: Sweep, columns: int, lanes: int) -> int:
    """The columns in a chunk: all of a few, or else whole vectors. Each width is one more kernel."""
    most = _MOST_VECTORS if sweep.work < _LONG_FORMULA else _MOST_VECTORS // 2
    if columns < 2 * lanes:
        return columns
    return lanes * (most if columns % (most * lanes) == 0 or columns > _MANY_CHUNKS * most * lanes else 2)


class _Output(NamedTuple):
    """An output, without its sizes."""

    kind: Kind
    accumulator: np.dtype
    varies: Varies
    names: Sequence[str]


class Loops(NamedTuple):
    """What a kernel knows of a sweep. A chunk has `width` columns, and may be `ragged` at the array's end."""

    formula: Formula
    terms: tuple[Varies, ...]
    outputs: tuple[_Output, ...]
    width: int
    is_ragged: bool

    def run(self, extents: Sequence[Index], terms: Sequence[Ref], outputs: Refs, scratch: Refs) -> None:
        """Sweeps a block. A result that is missing from `outputs` is not stored."""
        for is_for_pivots in (True, False):
            this_round = _Round(self, extents, terms, {**outputs, **scratch}, is_for_pivots)
            if this_round.reductions or not is_for_pivots:
                this_round.run()
        reductions = [output for output in self.outputs if output.kind != "store"]
        for varies in dict.fromkeys(reduction.varies for reduction in reductions):
            names = [
                name for reduction in reductions if reduction.varies == varies for name in reduction.names
            ]
            self._copy([(scratch[name], outputs[name]) for name in names], varies, extents)

    def _copy(
        self, pairs: Sequence[tuple[Ref, Ref]], varies: Varies, extents: Sequence[Index], *place: Index
    ) -> None:
        """Copies each pair's first ref to its second, looping along the axes that have no `place` yet."""
        if (axis := len(place)) == len(varies):
            here = _indexer(varies, place, self.width)
            for source, destination in pairs:
                destination[here] = source[here]
            return
        length = self.width if axis == len(varies) - 1 else 1
        count = steps(extents[axis], length) if varies[axis] else 1
        loops.each(count, lambda i: self._copy(pairs, varies, extents, *place, i * length))


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A sweep's elements as an array that is cut into blocks, side by side."""

    sweep: Sweep
    spans: tuple[Span, ...]
    width: int

    @functools.cached_property
    def shape(self) -> Shape:
        return tuple(value(along.size) for along in self.spans)

    @functools.cached_property
    def block(self) -> Shape:
        return tuple(1 if along.length is None else value(along.length) for along in self.spans)

    @functools.cached_property
    def loops(self) -> Loops:
        outputs = (
            _Output(
                output.kind, output.accumulator, varying(output.broadcast, self.shape, True), output.names(i)
            )
            for i, output in enumerate(self.sweep.sinks)
        )
        terms = (varying(term.view, self.shape) for term in self.sweep.terms)
        return Loops(
            factors.dynamic(self.sweep.formula),
            tuple(terms),
            tuple(outputs),
            self.width,
            self.spans[-1].overhangs,
        )

    @property
    def operands(self) -> dict[str, Blocked]:
        terms = zip(self.sweep.names, self.sweep.terms, strict=True)
        return {name: blocked_term(term, self.spans) for name, term in terms}

    @functools.cached_property
    def partial_results(self) -> dict[str, Blocked]:
        """The blocked outputs of the kernel. Along a reduced axis they have one element for each block."""
        reduced = [
            Span(Dynamic(cdiv(size, length)), 1, ((along.terms[0][0], 1),)) if along.terms else Span.whole(1)
            for along, size, length in zip(self.spans, self.shape, self.block, strict=True)
        ]
        arrays = {
            name: Blocked(
                tuple(
                    own if has else other
                    for own, other, has in zip(self.spans, reduced, output.varies, strict=True)
                ),
                output.accumulator,
            )
            for output in self.loops.outputs
            for name in output.names
        }
        return arrays | {
            name: _strided(arrays[name], each.term.view) for name, each in self.sweep.targets.items()
        }

    def placed(self, prefix: str = "") -> dict[str, Placed]:
        """The outputs that are views of larger arrays. The kernel's operands have this prefix."""
        return {
            name: Placed(
                self.loops.outputs[home].names[0],
                Dynamic(term.array.size),
                prefix + base_of(self.loops.outputs[home].names[0]) if has_base else None,
                prefix + offset_of(name) if term.has_offset else None,
            )
            for name, (term, home, has_base) in self.sweep.targets.items()
        }

    @property
    def scratch(self) -> dict[str, Blocked]:
        return {
            name: self.one_block(output.accumulator, output.varies)
            for output in self.loops.outputs
            for name in output.names
            if output.kind != "store"
        }

    def one_block(self, dtype: np.dtype, varies: Varies) -> Blocked:
        return Blocked.whole(
            [1 if along.length is None else along.length for along in _broadcast_spans(self.spans, varies)],
            dtype,
        )

    def merged(self, partial: Results) -> Results:
        """The sweep's results, from the partial ones."""
        results: Results = {}
        for wanted, output in zip(self.sweep.sinks, self.loops.outputs, strict=True):
            if wanted.target:
                results |= {name: partial[name] for name in output.names if name in partial}
                continue
            parts = [partial[name] for name in output.names]
            axes = [axis for axis, has in enumerate(output.varies) if not has]
            if wanted.kind != "store" and parts[0].size > wanted.broadcast.count:
                if wanted.kind == "moments":
                    parts = _merged_moments(parts, self._populations(axes), axes)
                else:
                    parts = [getattr(lax, f"reduce_{wanted.kind}")(parts[0], axes)]
            for name, part in zip(output.names, parts, strict=True):
                results[name] = lax.reshape(lax.convert_element_type(part, wanted.dtype), (part.size,))
        return results

    def _populations(self, axes: Sequence[int]) -> np.ndarray:
        """How many elements each block reduces to one."""
        lengths = [
            np.diff([*range(0, size, length), size]) if axis in axes else [1]
            for axis, (size, length) in enumerate(zip(self.shape, self.block, strict=True))
        ]
        return functools.reduce(np.multiply, np.ix_(*lengths))


def varying(view: Strided, shape: Shape, is_output: bool = False) -> Varies:
    """The axes along which a view varies.

    Along a batch of one it does as it most likely would along a larger one, so that the two have one kernel.
    """
    first, *others = view.over(shape)
    return first or (shape[0] == 1 and bool(others) and (is_output or view.is_whole)), *others


def _broadcast_spans(spans: Sequence[Span], varies: Varies) -> tuple[Span, ...]:
    """The spans of an array that lacks some of the axes."""
    return tuple(along if has else Span.whole(1) for along, has in zip(spans, varies, strict=True))


def blocked_term(term: Term, spans: Sequence[Span]) -> Blocked:
    """A term of a sweep whose elements are cut into blocks by these spans."""
    shape = tuple(value(along.size) for along in spans)
    own = Blocked(_broadcast_spans(spans, varying(term.view, shape)), term.array.dtype)
    return _strided(own, term.view, shape) if term.is_strided else own


def _strided(array: Blocked, view: Strided, shape: Shape | None = None) -> Blocked:
    """The array as a view, whose own shape this is unless it is broadcast."""
    strides = [Dynamic(stride) if stride > 1 else 1 for stride in view.strides_in(shape or array.shape)]
    return dataclasses.replace(array, strides=tuple(strides), offset=Dynamic(view.offset))


def _merged_moments(
    parts: Sequence[jax.Array], populations: np.ndarray, axes: Sequence[int]
) -> list[jax.Array]:
    """Merges the blocks' moments, moving each one's deviations from its pivot to the mean of all pivots."""
    pivots, firsts, seconds = parts
    pivot = (pivots * (populations / populations.sum()).astype(pivots.dtype)).sum(axes, keepdims=True)
    shifts = pivots - pivot
    moved = firsts + populations.astype(pivots.dtype) * shifts
    return [pivot, moved.sum(axes), (seconds + shifts * (firsts + moved)).sum(axes)]


class _Reduction(NamedTuple):
    """One partial result: how it combines, along which axes it varies, and if it is divided into a mean."""

    kind: str
    varies: tuple[bool, ...]
    is_mean: bool = False


class _Loop(NamedTuple):
    """A loop that steps along `axis`, `length` elements at a time."""

    axis: int
    length: int


Place = tuple[Index, ...]  # In the block. On the last axis, that of the chunk's first column.


@dataclasses.dataclass(frozen=True)
class _Round:
    """One round of the loops over a block: for the pivots of moments, or for all the rest."""

    sweep: Loops
    extents: Sequence[Index]
    terms: Sequence[Ref]
    outputs: Refs
    is_for_pivots: bool

    @functools.cached_property
    def reductions(self) -> dict[str, _Reduction]:
        reductions: dict[str, _Reduction] = {}
        for output in self.sweep.outputs:
            names, varies = output.names, output.varies
            if output.kind == "moments":
                own = names[:1] if self.is_for_pivots else names[1:]
                reductions |= dict.fromkeys(own, _Reduction("sum", varies, self.is_for_pivots))
            elif output.kind != "store" and not self.is_for_pivots:
                reductions[names[0]] = _Reduction(output.kind, varies)
        return reductions

    @functools.cached_property
    def nest(self) -> list[_Loop]:
        """The loops, outermost first. Rows go in runs only if there are reductions, all along the rows."""
        *outer, columns = range(len(self.extents))
        nest = [*(_Loop(axis, 1) for axis in outer), _Loop(columns, self.sweep.width)]
        if (
            not outer
            or not self.reductions
            or any(reduction.varies[-2] for reduction in self.reductions.values())
        ):
            return nest
        return [*nest[:-2], _Loop(outer[-1], _RUN), nest[-1], _Loop(outer[-1], 1)]

    def run(self) -> None:
        self._loops(0, (0,) * len(self.extents), self.extents, {})

    def _loops(self, depth: int, place: Place, lengths: Sequence[Index], totals: Totals) -> Totals:
        """The loops from `depth` inwards, over the box of `lengths` at `place`."""
        held = {
            name: reduction
            for name, reduction in self.reductions.items()
            if self._held_from(reduction) == depth
        }
        totals = totals | {name: self._neutral(name) for name in held}
        if depth == len(self.nest):
            totals = self._chunk(place, lengths[-1], totals)
        else:
            axis, length = self.nest[depth]

            def step(i: Index, totals: Totals) -> Totals:
                inner_place, inner_lengths = list(place), list(lengths)
                inner_place[axis] += i * length
                inner_lengths[axis] = extent(lengths[axis], i * length, length)
                return self._loops(depth + 1, tuple(inner_place), inner_lengths, totals)

            totals = loops.loop(steps(lengths[axis], length), step, totals)
        for name in held:
            self._merge(name, place, totals[name])
        return {name: total for name, total in totals.items() if name not in held}

    def _held_from(self, reduction: _Reduction) -> int:
        """The outermost loop through which a reduction stays in registers. Runs keep its sums short."""
        fixed = [depth + 1 for depth, loop in enumerate(self.nest) if reduction.varies[loop.axis]]
        return max([len(self.extents) - 1, *fixed])

    def _chunk(self, place: Place, columns: Index, totals: Totals) -> Totals:
        sweep, width = self.sweep, self.sweep.width
        arguments = [
            self._read(ref, varies, place) for ref, varies in zip(self.terms, sweep.terms, strict=True)
        ]
        addends: Totals = {}
        for output, values in zip(sweep.outputs, sweep.formula(arguments, (width,)), strict=True):
            addends |= self._output(output, lax.convert_element_type(values, output.accumulator), place)

        def accumulated(name: str) -> jax.Array:
            reduction, addend = self.reductions[name], addends[name]
            if not reduction.varies[-1] and sweep.is_ragged:
                exists = lax.iota(dtypes.INT32, width) < int32(columns)
                addend = lax.select(exists, addend, self._neutral(name))
            return COMBINE[reduction.kind](totals[name], addend)

        return {name: accumulated(name) for name in totals}

    def _output(self, output: _Output, values: jax.Array, place: Place) -> Mapping[str, jax.Array]:
        """Stores the values, or gives what they add to each reduction."""
        names, varies = output.names, output.varies
        if self.is_for_pivots and output.kind == "moments":
            return {names[0]: lax.mul(values, np.asarray(_SHARE, values.dtype))}
        if self.is_for_pivots or output.kind not in ("store", "moments"):
            return {names[0]: values}
        if output.kind == "moments":
            deviations = lax.sub(values, self._read(self.outputs[names[0]], varies, place))
            return {names[1]: deviations, names[2]: lax.mul(deviations, deviations)}
        if names[0] in self.outputs:
            self.outputs[names[0]][_indexer(varies, place, self.sweep.width)] = (
                values if varies[-1] else values[0]
            )
        return {}

    def _merge(self, name: str, place: Place, total: jax.Array) -> None:
        """Merges a total into the block's partial result, which holds nothing until the first time."""
        reduction, ref = self.reductions[name], self.outputs[name]
        reduced = [axis for axis, has in enumerate(reduction.varies) if not has]
        if not reduction.varies[-1]:
            total = getattr(lax, f"reduce_{reduction.kind}")(total, [0])
        if reduction.is_mean:
            population = math.prod(self.extents[axis] for axis in reduced)  # type: ignore[misc]
            total = lax.mul(total, 1 / (jnp.asarray(int32(population), total.dtype) * _SHARE))
        here, earlier = (
            _indexer(reduction.varies, place, self.sweep.width),
            sum(place[axis] for axis in reduced),
        )
        if isinstance(earlier, Traced):
            total = lax.select(earlier == 0, total, COMBINE[reduction.kind](ref[here], total))
        ref[here] = total

    def _neutral(self, name: str) -> jax.Array:
        return lax.full((self.sweep.width,), NEUTRAL[self.reductions[name].kind], self.outputs[name].dtype)

    def _read(self, ref: Ref, varies: Sequence[bool], place: Place) -> jax.Array:
        return ref[_indexer(varies, place, self.sweep.width)]


def _indexer(varies: Sequence[bool], place: Place, width: int) -> Indexer:
    entries = [*place[:-1], span(place[-1], width)]
    return indexer(*(entry if has else 0 for entry, has in zip(entries, varies, strict=True)))
