"""A jaxpr's value as a view of a node. Transposing, broadcasting and reshaping only change the view.

So they cost nothing until a reader needs the elements in its own order, and two that cancel never run.
"""

import dataclasses
from collections.abc import Sequence

from cubek_jax.programs.fusion.graph import Builder, Move, Node
from pallas_kernels.problems.strided import Shape, Strided, cuts_of, shape_with


@dataclasses.dataclass(frozen=True)
class View(Strided):
    node: Node

    @staticmethod
    def of(node: Node, shape: Shape | None = None) -> "View":
        """The node's elements in their own order."""
        return View(Strided.dense(node.shape if shape is None else shape).axes, node)

    @property
    def is_dense(self) -> bool:
        """Whether its elements are the node's, in their order."""
        return self.size == self.node.size and all(stride == 1 for _, stride in self.pieces)


def broadcast_to(node: Node, broadcast: Strided, shape: Shape) -> View:
    """The node broadcast to `shape`, which has the cuts of `broadcast`."""
    return View.of(node, broadcast.within(shape)).placed(shape, range(len(shape)))


def dense(builder: Builder, view: View) -> Node:
    """A node that holds the view's elements in the view's order."""
    if view.is_dense:
        return view.node
    return builder.node(Move(view.merged), [view.node], view.shape, view.node.dtype)


def reshaped(builder: Builder, view: View, shape: Shape) -> View:
    return view.reshaped(shape) or View.of(dense(builder, view), shape)


def aligned(builder: Builder, views: Sequence[View]) -> tuple[list[View], list[int]]:
    """Views of one shape, split until each axis is one piece in all, and the axis that each came from."""
    shape = views[0].shape
    splits = [
        shape_with(
            size, frozenset().union(*(cuts_of([size for size, _ in view.axes[axis]]) for view in views))
        )
        for axis, size in enumerate(shape)
    ]
    if not all(splits):
        return aligned(builder, [View.of(dense(builder, view), shape) for view in views])
    parts = [(size, axis) for axis, split in enumerate(splits) for size in split or ()]
    finer = tuple(size for size, _ in parts)
    return [reshaped(builder, view, finer) for view in views], [axis for _, axis in parts]
