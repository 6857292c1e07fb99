"""Strided views of a flat array: any mix of reshapes, transposes, broadcasts and slices, as plain data.

Fused work runs across reshapes, so it counts elements in row-major order and has no axes of its own. A bias
of 64 channels is broadcast over `[8, 56, 56, 64]` just as it is over `[25088, 64]`: both have the same
`merged` view. What matters of a shape is only its cuts.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Self

Shape = tuple[int, ...]
# A place between two axes, as the number of elements in the axes after it.
Cuts = frozenset[int]
# A size other than 1, and its stride in the array, which is 0 where that is broadcast.
Piece = tuple[int, int]
Axis = tuple[Piece, ...]  # Outermost first. It is one piece, unless a reshape has joined axes that lie apart.


@dataclasses.dataclass(frozen=True)
class Strided:
    """A view whose first element is number `offset` of the array.

    A broadcast also describes a reduction, whose result is the array.
    """

    axes: tuple[Axis, ...]
    offset: int = dataclasses.field(default=0, kw_only=True)

    @staticmethod
    def dense(shape: Sequence[int]) -> "Strided":
        """The view of a whole row-major array of this shape."""
        pieces = zip(shape, strides_of(shape), strict=True)
        return Strided(tuple((piece,) if piece[0] != 1 else () for piece in pieces))

    @staticmethod
    def whole(size: int) -> "Strided":
        return Strided.dense([size]).merged

    @staticmethod
    def broadcast(shape: Sequence[int], varies: Iterable[bool]) -> "Strided":
        """The merged view of an array that has only the axes of `shape` along which it `varies`."""
        own = [size if has else 1 for size, has in zip(shape, varies, strict=True)]
        return Strided.dense(own).placed(shape, range(len(shape))).merged

    @functools.cached_property
    def shape(self) -> Shape:
        return tuple(math.prod(size for size, _ in axis) for axis in self.axes)

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def count(self) -> int:
        """The number of distinct elements that the view reads."""
        return math.prod(size for size, stride in self.pieces if stride)

    @property
    def is_whole(self) -> bool:
        """Whether it is broadcast along no axis."""
        return self.count == self.size

    @property
    def strides(self) -> list[int]:
        """The stride of each axis's outermost piece."""
        return [axis[0][1] if axis else 0 for axis in self.axes]

    @property
    def order(self) -> list[int]:
        """The axes as the array has them, outermost first. Those that it lacks stay where they are."""
        strides = self.strides
        own = iter(sorted((i for i, stride in enumerate(strides) if stride), key=lambda i: -strides[i]))
        return [next(own) if stride else i for i, stride in enumerate(strides)]

    @functools.cached_property
    def pieces(self) -> Axis:
        """The pieces of all the axes, as few as can be."""
        pieces: list[Piece] = []
        for size, stride in itertools.chain(*self.axes):
            joins = pieces and pieces[-1][1] == size * stride
            pieces.append((pieces.pop()[0] * size if joins else size, stride))
        return tuple(pieces)

    @property
    def merged(self) -> "Strided":
        """The same elements with an axis for each piece. It is equal for all reshapes of a view."""
        return Strided(tuple((piece,) for piece in self.pieces), offset=self.offset)

    @property
    def without_repeats(self) -> Self:
        """The view with size 1 on each axis along which it is only broadcast."""
        axes = (axis if any(stride for _, stride in axis) else () for axis in self.axes)
        return dataclasses.replace(self, axes=tuple(axes))

    @functools.cached_property
    def cuts(self) -> Cuts:
        return cuts_of([size for size, _ in self.pieces])

    def strides_in(self, shape: Shape) -> list[int]:
        """The view's stride along each axis of `shape`, which must have the view's cuts."""
        view = self.reshaped(shape)
        assert view
        return view.strides

    def over(self, shape: Shape) -> tuple[bool, ...]:
        """For each axis of `shape`, which must have the view's cuts, whether the view varies along it."""
        return tuple(map(bool, self.strides_in(shape)))

    def within(self, shape: Shape) -> Shape:
        """`shape`, with size 1 on the axes along which the view is broadcast."""
        return tuple(size if has else 1 for size, has in zip(shape, self.over(shape), strict=True))

    def taken(self, axes: Iterable[int]) -> Self:
        """The view with only these axes, in this order. It must not vary along the others."""
        return dataclasses.replace(self, axes=tuple(self.axes[axis] for axis in axes))

    def placed(self, shape: Sequence[int], places: Iterable[int]) -> Self:
        """The view broadcast to `shape`, with its own axes at `places`."""
        own = dict(zip(places, self.axes, strict=True))
        axes = (own.get(i) or (((size, 0),) if size > 1 else ()) for i, size in enumerate(shape))
        return dataclasses.replace(self, axes=tuple(axes))

    def reshaped(self, shape: Shape) -> Self | None:
        """The view reshaped to `shape`, or None if an axis would end part of the way through a piece."""
        if shape == self.shape:
            return self
        pieces, axes = list(self.pieces), []
        for size in reversed(shape):
            axis: Axis = ()
            while size > 1:
                length, stride = pieces.pop()
                if max(length, size) % min(length, size):
                    return None
                if length > size:
                    pieces.append((length // size, stride * size))
                axis, size = ((min(length, size), stride), *axis), size // min(length, size)
            axes.append(axis)
        return dataclasses.replace(self, axes=tuple(reversed(axes)))

    def sliced(self, ranges: Sequence[range]) -> Self | None:
        """The view sliced to a range of each axis, or None if that would cut an axis of several pieces."""
        axes, offset = list(self.axes), self.offset
        for i, (wanted, size, stride) in enumerate(zip(ranges, self.shape, self.strides, strict=True)):
            if len(wanted) < size:
                if len(axes[i]) > 1:
                    return None
                axes[i] = ((len(wanted), stride * wanted.step),) if len(wanted) > 1 else ()
                offset += stride * wanted.start
        return dataclasses.replace(self, axes=tuple(axes), offset=offset)


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def cuts_of(shape: Sequence[int]) -> Cuts:
    return frozenset(strides_of(shape)) - {1, math.prod(shape)}


def cuts_in(views: Iterable[Strided]) -> Cuts:
    return frozenset().union(*(view.cuts for view in views))


def shape_with(size: int, cuts: Cuts) -> Shape | None:
    """The shape of fewest axes that has these cuts, if there is one: `[6, 4]` and `[4, 6]` have none."""
    pairs = list(itertools.pairwise([size, *sorted(cuts, reverse=True), 1]))
    if any(outer % inner for outer, inner in pairs):
        return None
    return tuple(outer // inner for outer, inner in pairs)
