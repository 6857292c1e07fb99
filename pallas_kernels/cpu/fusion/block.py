"""The loops that sweep one block. Vectors run along its last axis, the columns.

    for each place on the outer axes, and each run of rows:
      for each chunk of columns:
        for each row of the run:        the folds stay in registers
          load the terms, evaluate the formula, store or accumulate

A fold leaves its registers after the loops along the innermost axes that it folds, and is merged into the
block's partial result. That lies in scratch until the end, since next to another core's it would be several
times slower. XLA merges those of all blocks, in a fixed order. For moments, an earlier round of the same
loops finds the block's mean, which serves as its pivot.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.cpu.call import Blocked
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
from pallas_kernels.problems import Array, Results, dtypes
from pallas_kernels.problems.geometry import cdiv
from pallas_kernels.problems.spread import Shape, Spread
from pallas_kernels.problems.sweep import Sink, Sweep

# Enough rows to make little of merging their folds, and few enough for the prefetcher to follow each.
_RUN = 8
# Independent vectors hide each other's latency. A long formula needs fewer, and would spill with more.
_MOST_VECTORS, _LONG_FORMULA = 4, 32

_COMBINE = {"sum": lax.add, "max": lax.max, "min": lax.min}
_NEUTRAL = {"sum": 0, "max": -np.inf, "min": np.inf}

Totals = dict[str, jax.Array]


def chunk_width(sweep: Sweep, columns: int, lanes: int) -> int:
    """The columns in a chunk: all of them, or as many vectors as divide them best."""
    most = _MOST_VECTORS if sweep.work < _LONG_FORMULA else _MOST_VECTORS // 2
    if columns <= most * lanes:
        return columns
    return lanes * next(count for count in range(most, 0, -1) if cdiv(columns, lanes) % count == 0)


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A sweep's elements as an array of `shape`, cut into blocks.

    Attributes:
      numbers: the index map, which gives the number of a grid point's block on each axis.
      width: the columns in a chunk. It divides the block's.
    """

    sweep: Sweep
    shape: Shape
    block: Shape
    numbers: Callable[..., Indexer]
    width: int

    @property
    def counts(self) -> Shape:
        return tuple(map(cdiv, self.shape, self.block))

    @property
    def operands(self) -> dict[str, Blocked]:
        return {
            name: self._blocked(term.spread, term.dtype, [1] * len(self.shape))
            for name, term in zip(self.sweep.operands, self.sweep.terms, strict=True)
        }

    @property
    def partial_results(self) -> dict[str, Blocked]:
        """Along a folded axis they have one element for each block."""
        return {
            name: self._blocked(sink.spread, sink.accumulator, self.counts)
            for i, sink in enumerate(self.sweep.sinks)
            for name in sink.names(i)
        }

    @property
    def scratch(self) -> dict[str, Array]:
        return {
            name: Array(tuple(np.where(varies, self.block, 1).tolist()), sink.accumulator)
            for name, (sink, varies) in self._folds.items()
        }

    @functools.cached_property
    def _folds(self) -> dict[str, tuple[Sink, tuple[bool, ...]]]:
        return {
            name: (sink, sink.spread.over(self.shape))
            for i, sink in enumerate(self.sweep.sinks)
            for name in sink.names(i)
            if sink.kind != "store"
        }

    def _blocked(self, spread: Spread, dtype: np.dtype, sizes_elsewhere: Sequence[int]) -> Blocked:
        varies = spread.over(self.shape)
        shape = tuple(np.where(varies, self.shape, sizes_elsewhere).tolist())

        def numbers(*along_grid: jax.Array) -> Indexer:
            pairs = zip(self.numbers(*along_grid), shape, strict=True)
            return tuple(number if size > 1 else int32(0) for number, size in pairs)

        return Blocked(shape, dtype, pl.BlockSpec(np.where(varies, self.block, 1).tolist(), numbers))

    def run(
        self, along_grid: Sequence[jax.Array], terms: Sequence[Ref], outputs: Refs, scratch: Refs
    ) -> None:
        """Sweeps the block of a grid point. A result that is missing from `outputs` is not stored."""
        extents = [
            extent(size, Traced(number) * length, length) if size > length else size  # type: ignore[arg-type]
            for size, length, number in zip(self.shape, self.block, self.numbers(*along_grid), strict=True)
        ]
        for is_for_pivots in (True, False):
            this_round = _Round(self, extents, terms, {**outputs, **scratch}, is_for_pivots)
            if this_round.folds or not is_for_pivots:
                this_round.run()
        for varies in dict.fromkeys(varies for _, varies in self._folds.values()):
            names = [name for name, (_, own) in self._folds.items() if own == varies]
            self._copy([(scratch[name], outputs[name]) for name in names], varies, extents)

    def _copy(
        self,
        pairs: Sequence[tuple[Ref, Ref]],
        varies: Sequence[bool],
        extents: Sequence[Index],
        *place: Index,
    ) -> None:
        """From the first ref of each pair to the second. It loops along the next axis that has no place."""
        if (axis := len(place)) == len(varies):
            here = _indexer(varies, place, self.width)
            for source, destination in pairs:
                destination[here] = source[here]
            return
        length = self.width if axis == len(varies) - 1 else 1
        count = steps(extents[axis], length) if varies[axis] else 1
        loops.each(count, lambda i: self._copy(pairs, varies, extents, *place, i * length))

    def merged(self, partial: Results) -> Results:
        """The sweep's results, from the partial ones."""
        results: Results = {}
        for i, sink in enumerate(self.sweep.sinks):
            parts = [partial[name] for name in sink.names(i)]
            axes = [axis for axis, has in enumerate(sink.spread.over(self.shape)) if not has]
            if sink.kind != "store" and parts[0].size > sink.spread.count:
                if sink.kind == "moments":
                    parts = _merged_moments(parts, self._populations(axes), axes)
                else:
                    parts = [getattr(parts[0], sink.kind)(axes)]
            results |= {
                name: part.astype(sink.dtype).ravel() for name, part in zip(sink.names(i), parts, strict=True)
            }
        return results

    def _populations(self, axes: Sequence[int]) -> np.ndarray:
        """How many elements each block folds into one."""
        lengths = [
            np.diff([*range(0, size, length), size]) if axis in axes else [1]
            for axis, (size, length) in enumerate(zip(self.shape, self.block, strict=True))
        ]
        return functools.reduce(np.multiply, np.ix_(*lengths))


def _merged_moments(
    parts: Sequence[jax.Array], populations: np.ndarray, axes: Sequence[int]
) -> list[jax.Array]:
    """Each block's deviations are moved from its own pivot to the mean of all the pivots."""
    pivots, firsts, seconds = parts
    pivot = (pivots * (populations / populations.sum()).astype(pivots.dtype)).sum(axes, keepdims=True)
    shifts = pivots - pivot
    moved = firsts + populations.astype(pivots.dtype) * shifts
    return [pivot, moved.sum(axes), (seconds + shifts * (firsts + moved)).sum(axes)]


class _Fold(NamedTuple):
    """One partial result: how it combines, along which axes it varies, and if it is divided into a mean."""

    kind: str
    varies: tuple[bool, ...]
    is_mean: bool = False


class _Loop(NamedTuple):
    """It steps along `axis`, `length` elements at a time."""

    axis: int
    length: int


Place = tuple[Index, ...]  # In the block. On the last axis, that of the chunk's first column.


@dataclasses.dataclass(frozen=True)
class _Round:
    """The loops, once."""

    blocks: Blocks
    extents: Sequence[Index]
    terms: Sequence[Ref]
    outputs: Refs
    is_for_pivots: bool

    @functools.cached_property
    def folds(self) -> dict[str, _Fold]:
        folds: dict[str, _Fold] = {}
        for i, sink in enumerate(self.blocks.sweep.sinks):
            names, varies = sink.names(i), self._varies(sink.spread)
            if sink.kind == "moments":
                own = names[:1] if self.is_for_pivots else names[1:]
                folds |= dict.fromkeys(own, _Fold("sum", varies, self.is_for_pivots))
            elif sink.kind != "store" and not self.is_for_pivots:
                folds[names[0]] = _Fold(sink.kind, varies)
        return folds

    @functools.cached_property
    def nest(self) -> list[_Loop]:
        """Rows go in runs only for folds along them, and not if another fold has a value for each row."""
        *outer, columns = range(len(self.extents))
        nest = [*(_Loop(axis, 1) for axis in outer), _Loop(columns, self.blocks.width)]
        if not outer or not self.folds or any(fold.varies[-2] for fold in self.folds.values()):
            return nest
        return [*nest[:-2], _Loop(outer[-1], _RUN), nest[-1], _Loop(outer[-1], 1)]

    @property
    def _share(self) -> float:
        """A pivot sums this much of each value, so that it cannot overflow. A power of two is exact."""
        return 0.5 ** math.prod(self.blocks.block).bit_length()

    def run(self) -> None:
        self._loops(0, (0,) * len(self.extents), self.extents, {})

    def _loops(self, depth: int, place: Place, lengths: Sequence[Index], totals: Totals) -> Totals:
        """The loops from `depth` inwards, over the box of `lengths` at `place`."""
        held = {name: fold for name, fold in self.folds.items() if self._held_from(fold) == depth}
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

    def _held_from(self, fold: _Fold) -> int:
        """The outermost loop through which a fold stays in registers. Runs keep its sums short."""
        fixed = [depth + 1 for depth, loop in enumerate(self.nest) if fold.varies[loop.axis]]
        return max([len(self.extents) - 1, *fixed])

    def _chunk(self, place: Place, columns: Index, totals: Totals) -> Totals:
        sweep, width = self.blocks.sweep, self.blocks.width
        arguments = [
            self._read(ref, self._varies(term.spread), place)
            for ref, term in zip(self.terms, sweep.terms, strict=True)
        ]
        addends: Totals = {}
        for i, (sink, values) in enumerate(zip(sweep.sinks, sweep.formula(arguments, (width,)), strict=True)):
            addends |= self._sink(sink, sink.names(i), values.astype(sink.accumulator), place)

        def accumulated(name: str) -> jax.Array:
            fold, addend = self.folds[name], addends[name]
            if not fold.varies[-1] and self.blocks.shape[-1] % width:
                exists = lax.iota(dtypes.INT32, width) < int32(columns)
                addend = lax.select(exists, addend, self._neutral(name))
            return _COMBINE[fold.kind](totals[name], addend)

        return {name: accumulated(name) for name in totals}

    def _sink(
        self, sink: Sink, names: Sequence[str], values: jax.Array, place: Place
    ) -> Mapping[str, jax.Array]:
        """Stores the values, or gives what they add to each fold."""
        varies = self._varies(sink.spread)
        if self.is_for_pivots and sink.kind == "moments":
            return {names[0]: lax.mul(values, np.asarray(self._share, values.dtype))}
        if self.is_for_pivots or sink.kind not in ("store", "moments"):
            return {names[0]: values}
        if sink.kind == "moments":
            deviations = lax.sub(values, self._read(self.outputs[names[0]], varies, place))
            return {names[1]: deviations, names[2]: lax.mul(deviations, deviations)}
        if names[0] in self.outputs:
            self.outputs[names[0]][_indexer(varies, place, self.blocks.width)] = (
                values if varies[-1] else values[0]
            )
        return {}

    def _merge(self, name: str, place: Place, total: jax.Array) -> None:
        """Into the block's partial result, which holds nothing until the first time."""
        fold, ref = self.folds[name], self.outputs[name]
        folded = [axis for axis, has in enumerate(fold.varies) if not has]
        if not fold.varies[-1]:
            total = getattr(lax, f"reduce_{fold.kind}")(total, [0])
        if fold.is_mean:
            population = math.prod(self.extents[axis] for axis in folded)  # type: ignore[misc]
            total = lax.mul(total, 1 / (jnp.asarray(int32(population), total.dtype) * self._share))
        here, earlier = _indexer(fold.varies, place, self.blocks.width), sum(place[axis] for axis in folded)
        if isinstance(earlier, Traced):
            total = lax.select(earlier == 0, total, _COMBINE[fold.kind](ref[here], total))
        ref[here] = total

    def _neutral(self, name: str) -> jax.Array:
        return lax.full((self.blocks.width,), _NEUTRAL[self.folds[name].kind], self.outputs[name].dtype)

    def _varies(self, spread: Spread) -> tuple[bool, ...]:
        return spread.over(self.blocks.shape)

    def _read(self, ref: Ref, varies: Sequence[bool], place: Place) -> jax.Array:
        return ref[_indexer(varies, place, self.blocks.width)]


def _indexer(varies: Sequence[bool], place: Place, width: int) -> Indexer:
    entries = [*place[:-1], span(place[-1], width)]
    return indexer(*(entry if has else 0 for entry, has in zip(entries, varies, strict=True)))
