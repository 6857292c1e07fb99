"""Orders a chain's steps into passes over the columns. Sizes play no part in it.

A reduction along the columns must end before anything reads it, and so ends a pass. Each value is computed in
the first pass that needs it. One that a later pass reads too is kept, for all the columns of a block of rows.
Any other lasts for one chunk of columns. Only the last pass gives results, so the others may run twice.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pallas_kernels.cpu.chain import skipping
from pallas_kernels.cpu.chain.skipping import Skipping
from pallas_kernels.problems import dtypes
from pallas_kernels.problems.chain import Apply, Contract, Expand, Read, Reduce, Step, by_columns, sources_of


class Buffer(NamedTuple):
    """A matrix in scratch, for a block of rows: all its columns if it `is_kept`, and else one chunk."""

    name: str
    dtype: np.dtype
    is_kept: bool


class Pass(NamedTuple):
    """One pass over the columns, as numbers of steps. For each chunk it fills, sweeps, and then finishes.

    Attributes:
      filled: the terms that are loaded into their buffers, and the products that are expanded into theirs.
      evaluated: the elementwise steps of the sweep, in order.
      reduced: the reductions that the sweep accumulates.
      finished: the contractions, and the steps that are stored for each column.
    """

    filled: tuple[int, ...]
    evaluated: tuple[int, ...]
    reduced: tuple[int, ...]
    finished: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A chain's steps, with any that skipping adds, and its passes. With `skipping` the first only looks.

    Attributes:
      buffers: for each step, where its values lie, if not only in registers.
    """

    steps: tuple[Step, ...]
    passes: tuple[Pass, ...]
    buffers: tuple[Buffer | None, ...]
    skipping: Skipping | None

    @property
    def distinct_buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(filter(None, self.buffers)))


@functools.lru_cache(maxsize=256)  # Like layers share theirs.
def schedule_of(steps: tuple[Step, ...], outputs: tuple[int, ...]) -> Schedule:
    steps, skipped = skipping.found(steps, outputs)
    is_wide, levels = by_columns(steps), list[int]()
    for step in steps:
        levels.append(
            max((levels[source] for source in sources_of(step)), default=0) + isinstance(step, Reduce)
        )
    reductions = [number for number, step in enumerate(steps) if isinstance(step, Reduce)]
    finished = tuple(
        number for number in dict.fromkeys(outputs) if is_wide[number] or isinstance(steps[number], Contract)
    )
    last = max([*(levels[number] for number in finished), *(levels[number] - 1 for number in reductions)])

    planner = _Planner(steps)
    if skipped:
        planner.add((), (), skipped.mask)
    for level in range(last + 1):
        planner.add([each for each in reductions if levels[each] == level + 1], finished * (level == last))
    return Schedule(steps, tuple(planner.passes), planner.buffers(), skipped)


class _Planner:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps, self.is_wide, self.is_mask = steps, by_columns(steps), skipping.from_terms(steps)
        self.passes: list[Pass] = []
        # For each step that needs a buffer, the last pass that reads it. And for all, the one that gave it.
        self.last_reads: dict[int, int] = {}
        self.givers: dict[int, int] = {}

    def add(self, reduced: Iterable[int], finished: Sequence[int], *others: int) -> None:
        now, reduced, own = len(self.passes), tuple(reduced), set[int]()

        def need(number: int, in_memory: bool = False) -> None:
            step = self.steps[number]
            if not self.is_wide[number] or (isinstance(step, Read) and not step.by_rows):
                return
            # A mask is quicker to compute again than to keep.
            is_redone = isinstance(step, Apply) and self.is_mask[number] and not dtypes.is_float(step.dtype)
            if number not in own and (number not in self.givers or is_redone):
                own.add(number)
                self.givers[number] = now
                for source in sources_of(step):
                    need(source)
            if in_memory or number not in own or not isinstance(step, Apply):
                self.last_reads[number] = now

        for number in (*others, *(source for each in reduced for source in sources_of(self.steps[each]))):
            need(number)
        for number in finished:
            step = self.steps[number]
            need(step.source if isinstance(step, Contract) else number, in_memory=True)
        filled = tuple(number for number in sorted(own) if isinstance(self.steps[number], Read | Expand))
        self.passes.append(Pass(filled, tuple(sorted(own - {*filled})), reduced, tuple(finished)))

    def buffers(self) -> tuple[Buffer | None, ...]:
        """Gives each step its buffer. A sweep may write over a value that it is the last to read."""
        found: dict[int, Buffer] = {}
        holders: dict[Buffer, int] = {}
        for number in sorted(self.last_reads, key=lambda number: (self.givers[number], number)):
            step, given = self.steps[number], self.givers[number]
            own = Buffer(f"values{number}", step.dtype, self.last_reads[number] > given)
            # A mask's terms must outlast a first attempt, and the last pass reads buffers after its sweep.
            latest = given - (not isinstance(step, Apply) or given == len(self.passes) - 1)
            free = (
                buffer
                for buffer, holder in holders.items()
                if buffer[1:] == own[1:] and self.last_reads[holder] <= latest and not self.is_mask[holder]
            )
            found[number] = next(free, own)
            holders[found[number]] = number
        return tuple(map(found.get, range(len(self.steps))))
