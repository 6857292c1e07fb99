"""The layout of a stage: the block of one operand, in the order in which the main loop reads it."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pallas_kernels.planning.device import CACHE_LINE
from pallas_kernels.problems.contraction import Access, Dims, Terms
from pallas_kernels.problems.geometry import round_up

# The axis n is `PANEL * panel_width + COLUMN`. A panel is as wide as the partition. Under a dot-product
# instruction the innermost axis of k is `WORD * depth + PART`.
PANEL, COLUMN, WORD, PART = "panel", "column", "word", "part"

# Strides, in cache lines, at which rows, and planes of rows, fall into a few sets of L1.
_CROWDED_ROWS, _CROWDED_PLANES = 4, 32


class Run(NamedTuple):
    """An axis of a stage: `extent` elements that lie `step` apart on dimension `dim` of the operand.

    The main loop finds an element at `origin + sum(axis * factor for axis, factor in terms)`. Packing moves
    `chunk` of them at a time.
    """

    dim: int
    step: int
    extent: int
    terms: Terms
    origin: int = 0
    chunk: int = 1

    @staticmethod
    def over(dim: int, terms: Terms, blocks: Mapping[str, int]) -> "Run":
        """The run that covers all that `terms` reach within a block."""
        if len(terms) == 1 and terms[0][1] == 1:
            return Run(dim, 1, blocks[terms[0][0]], terms)
        step = math.gcd(*(factor for _, factor in terms))
        terms = tuple((axis, factor // step) for axis, factor in terms)
        ends = [factor * (blocks[axis] - 1) for axis, factor in terms]
        return Run(dim, step, 1 + sum(map(abs, ends)), terms, origin=-sum(end for end in ends if end < 0))

    @property
    def packed(self) -> int:
        return round_up(self.extent, self.chunk)


@dataclasses.dataclass(frozen=True)
class Stage:
    """A block of `view` as `runs` in memory order, with values of `dtype`.

    It is packed into scratch of `shape`, or with no shape read where it lies. If it `holds_shifts`, its runs
    are long enough for every stride phase. If it `has_pitch`, its rows lie as far apart for any block.
    """

    view: Access
    runs: tuple[Run, ...]
    dtype: np.dtype
    shape: tuple[int, ...] = ()
    holds_shifts: bool = False
    has_pitch: bool = False

    @staticmethod
    def packed(view: Access, runs: list[Run], dtype: np.dtype, lanes: int, chunk: int) -> "Stage":
        """A packed stage. Packing moves whole vectors, or transposes squares if the minor runs differ.

        It copies the last run `chunk` elements at a time.
        """
        last = len(view.dims) - 1
        adjacent = [run for run in runs if run.dim == last and run.step == 1][-1:]
        if runs[-1].terms == ((PART, 1),):
            runs[-2:] = [run._replace(chunk=run.extent) for run in runs[-2:]]
            if runs[-1].dim == last:  # It transposes squares of words.
                *others, words, columns, parts = runs
                squares = (run._replace(chunk=min(run.extent, lanes)) for run in (words, columns))
                is_square = columns.extent % lanes == 0 and words.dim == last and words.extent > 1
                runs = [*others, *squares, parts] if is_square else runs
        elif _has_short_pixels(view, runs, lanes):
            runs[-2:] = runs[-2]._replace(chunk=lanes), runs[-1]._replace(chunk=runs[-1].extent)
        elif adjacent == runs[-1:]:
            runs[-1] = runs[-1]._replace(chunk=chunk)
        else:
            transposed = adjacent + [
                run for run in runs[-1:] if run.dim != last and (adjacent or run.step == 1)
            ]
            runs = [run._replace(chunk=min(run.extent, lanes)) if run in transposed else run for run in runs]
        return Stage(view, tuple(runs), dtype, _staggered(runs, dtype))

    def with_pitch(self, longest: int) -> "Stage":
        """The same stage with room for rows of `longest` elements, whatever its own rows' length."""
        *others, last = self.runs
        shape = _staggered([*others, last._replace(extent=longest)], self.dtype)
        return dataclasses.replace(self, shape=shape, has_pitch=True)

    @property
    def dims(self) -> Dims:
        return self.view.dims

    @property
    def is_packed(self) -> bool:
        return bool(self.shape)

    @functools.cached_property
    def size(self) -> int:
        return math.prod(run.packed for run in self.runs)

    @functools.cached_property
    def span(self) -> int:
        """The elements of the operand that one block spans, with any that strides skip."""
        return math.prod(min(self.length(i), dim.size) for i, dim in enumerate(self.dims))

    def stride(self, axis: str) -> int:
        """How far a step along an axis moves in a packed stage."""
        return sum(
            dict(run.terms).get(axis, 0) * math.prod(self.shape[i + 1 :]) for i, run in enumerate(self.runs)
        )

    def length(self, dim: int) -> int:
        """How much of the operand's dimension `dim` one block spans."""
        slack = 0 if self.holds_shifts else self.dims[dim].slack
        return 1 + slack + sum((run.packed - 1) * run.step for run in self.runs if run.dim == dim)


def split(runs: Sequence[Run], axis: str, outer: str, inner: str, width: int) -> list[Run]:
    """The runs, with the one along `axis` split in two, as `outer * width + inner`."""
    (whole,) = (run for run in runs if run.terms == ((axis, 1),))
    pieces = (
        Run(whole.dim, width, whole.extent // width, ((outer, 1),)),
        Run(whole.dim, 1, width, ((inner, 1),)),
    )
    return [*(run for run in runs if run != whole), *pieces]


def _has_short_pixels(view: Access, runs: Sequence[Run], lanes: int) -> bool:
    """Whether the last two runs are one stretch of memory, in pieces that are shorter than a vector."""
    last = len(view.dims) - 1
    are_adjacent = [(run.dim, run.step) for run in runs[-2:]] == [(last - 1, 1), (last, 1)]
    return are_adjacent and runs[-1].extent == view.dims[last].size < lanes <= runs[-2].extent


def _staggered(runs: Sequence[Run], dtype: np.dtype) -> tuple[int, ...]:
    """The runs' extents, enlarged where a round stride would crowd the rows into a few cache sets."""
    line = CACHE_LINE // dtype.itemsize
    shape = [run.packed for run in runs]
    if len(runs) > 1 and runs[-1].terms != ((COLUMN, 1),) and shape[-1] % (_CROWDED_ROWS * line) == 0:
        shape[-1] += line
    elif len(runs) > 2 and math.prod(shape[-2:]) % (_CROWDED_PLANES * line) == 0:
        shape[-2] += 1
    return tuple(shape)
