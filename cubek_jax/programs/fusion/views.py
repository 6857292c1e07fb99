"""A jaxpr's value as a view of a node. Transposing, broadcasting and reshaping only change the view.

So they cost nothing until a reader needs the elements in its own order, and two that cancel never run.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

from cubek_jax.programs.fusion.graph import Builder, Move, Node
from pallas_kernels.problems.broadcast import Broadcast, Cuts, Shape, cuts_of, shape_with, strides_of

Piece = tuple[int, int]  # A size above 1, and its stride in the node, which is 0 where that is broadcast.


@dataclasses.dataclass(frozen=True)
class View:
    """Each axis is a few pieces, outermost first: one, unless a reshape has joined transposed axes."""

    node: Node
    axes: tuple[tuple[Piece, ...], ...]

    @staticmethod
    def of(node: Node, shape: Shape | None = None) -> "View":
        """The node's elements in their own order."""
        shape = node.shape if shape is None else shape
        pieces = zip(shape, strides_of(shape), strict=True)
        return View(node, tuple((piece,) if piece[0] != 1 else () for piece in pieces))

    @staticmethod
    def broadcast(node: Node, broadcast: Broadcast, shape: Shape) -> "View":
        """The node broadcast to `shape`, which has the cuts of `broadcast`."""
        return View.of(node, broadcast.within(shape)).placed(shape, range(len(shape)))

    @functools.cached_property
    def shape(self) -> Shape:
        return tuple(math.prod(size for size, _ in axis) for axis in self.axes)

    @property
    def strides(self) -> list[int]:
        """That of each axis's outermost piece."""
        return [axis[0][1] if axis else 0 for axis in self.axes]

    @property
    def order(self) -> list[int]:
        """The axes as the node has them, outermost first. Those that it lacks stay where they are."""
        strides = self.strides
        own = iter(sorted((i for i, stride in enumerate(strides) if stride), key=lambda i: -strides[i]))
        return [next(own) if stride else i for i, stride in enumerate(strides)]

    def taken(self, axes: Iterable[int]) -> "View":
        """With these axes, in this order. It must not vary along the others."""
        return View(self.node, tuple(self.axes[axis] for axis in axes))

    def placed(self, shape: Shape, places: Iterable[int]) -> "View":
        """With its axes at `places` of `shape`, and broadcast along the others."""
        own = dict(zip(places, self.axes, strict=True))
        return View(
            self.node, tuple(own.get(i) or (((size, 0),) if size > 1 else ()) for i, size in enumerate(shape))
        )

    def reshaped(self, shape: Shape) -> "View | None":
        """None if an axis would end part of the way through a piece."""
        if shape == self.shape:
            return self
        pieces, axes = list(self.pieces), []
        for size in reversed(shape):
            axis: tuple[Piece, ...] = ()
            while size > 1:
                length, stride = pieces.pop()
                if max(length, size) % min(length, size):
                    return None
                if length > size:
                    pieces.append((length // size, stride * size))
                axis, size = ((min(length, size), stride), *axis), size // min(length, size)
            axes.append(axis)
        return View(self.node, tuple(reversed(axes)))

    @functools.cached_property
    def pieces(self) -> tuple[Piece, ...]:
        """Those of all the axes, as few as can be."""
        pieces: list[Piece] = []
        for size, stride in (piece for axis in self.axes for piece in axis):
            joins = pieces and pieces[-1][1] == size * stride
            pieces.append((pieces.pop()[0] * size if joins else size, stride))
        return tuple(pieces)

    @property
    def is_dense(self) -> bool:
        """Whether its elements are the node's, in their order."""
        return self == View.of(self.node) or all(stride == 1 for _, stride in self.pieces)

    def cuts(self, axis: int) -> Cuts:
        return cuts_of([size for size, _ in self.axes[axis]])


def dense(builder: Builder, view: View) -> Node:
    """A node that holds the view's elements in the view's order."""
    if view.is_dense:
        return view.node
    return builder.node(Move(view.pieces), [view.node], view.shape, view.node.dtype)


def reshaped(builder: Builder, view: View, shape: Shape) -> View:
    return view.reshaped(shape) or View.of(dense(builder, view), shape)


def aligned(builder: Builder, views: Sequence[View]) -> tuple[list[View], list[int]]:
    """Views of one shape, split until each axis is one piece in all, and the axis that each came from."""
    shape = views[0].shape
    splits = [
        shape_with(size, frozenset().union(*(view.cuts(axis) for view in views)))
        for axis, size in enumerate(shape)
    ]
    if not all(splits):
        return aligned(builder, [View.of(dense(builder, view), shape) for view in views])
    parts = [(size, axis) for axis, split in enumerate(splits) for size in split or ()]
    finer = tuple(size for size, _ in parts)
    return [reshaped(builder, view, finer) for view in views], [axis for _, axis in parts]
