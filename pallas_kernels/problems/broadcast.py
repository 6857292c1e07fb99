"""How a smaller array lies across a larger one, whatever shape either is given.

Fused work runs across reshapes, so it counts elements in row-major order and has no axes of its own. A bias
of 64 channels is broadcast over `[8, 56, 56, 64]` just as it is over `[25088, 64]`.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence

Shape = tuple[int, ...]
# A place between two axes, as the number of elements in the axes after it.
Cuts = frozenset[int]


@dataclasses.dataclass(frozen=True)
class Broadcast:
    """Runs of the larger array's axes, outermost first: their size, and whether the smaller one has them.

    It describes an operand that is broadcast, and just as well the result of a sum.
    """

    runs: tuple[tuple[int, bool], ...]

    @staticmethod
    def of(shape: Sequence[int], varies: Iterable[bool]) -> "Broadcast":
        axes = [axis for axis in zip(shape, varies, strict=True) if axis[0] != 1]
        runs = itertools.groupby(axes, key=lambda axis: axis[1])
        return Broadcast(tuple((math.prod(size for size, _ in run), has) for has, run in runs))

    @staticmethod
    def whole(size: int) -> "Broadcast":
        return Broadcast.of([size], [True])

    @property
    def shape(self) -> Shape:
        """The larger array's, with one axis for each run."""
        return tuple(size for size, _ in self.runs)

    @functools.cached_property
    def size(self) -> int:
        """The elements of the larger array."""
        return math.prod(self.shape)

    @functools.cached_property
    def count(self) -> int:
        """The elements of the smaller one."""
        return math.prod(size for size, has in self.runs if has)

    @property
    def is_whole(self) -> bool:
        return self.count == self.size

    @functools.cached_property
    def cuts(self) -> Cuts:
        return cuts_of(self.shape)

    def over(self, shape: Sequence[int]) -> tuple[bool, ...]:
        """Along which axes it varies. The shape must have its cuts."""
        starts = list(zip(strides_of(self.shape), self.runs, strict=True))
        return tuple(
            size > 1 and next(has for start, (_, has) in starts if start <= stride)
            for size, stride in zip(shape, strides_of(shape), strict=True)
        )

    def within(self, shape: Sequence[int]) -> Shape:
        """The smaller array's shape, such that it broadcasts to `shape`."""
        return tuple(size if has else 1 for size, has in zip(shape, self.over(shape), strict=True))


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def cuts_of(shape: Sequence[int]) -> Cuts:
    return frozenset(strides_of(shape)) - {1, math.prod(shape)}


def cuts_in(broadcasts: Iterable[Broadcast]) -> Cuts:
    return frozenset().union(*(broadcast.cuts for broadcast in broadcasts))


def shape_with(size: int, cuts: Cuts) -> Shape | None:
    """The shape of fewest axes that has these cuts, if there is one: `[6, 4]` and `[4, 6]` have none."""
    pairs = list(itertools.pairwise([size, *sorted(cuts, reverse=True), 1]))
    if any(outer % inner for outer, inner in pairs):
        return None
    return tuple(outer // inner for outer, inner in pairs)
