"""Finds the factors of products that do not depend on the program's arguments, such as captured weights."""

import dataclasses

from cubek_jax.programs.fusion import storing
from cubek_jax.programs.fusion.graph import (
    Anchor,
    Captured,
    Constant,
    Fold,
    Graph,
    Map,
    Move,
    Node,
    Pick,
    Precomputed,
    Rearrange,
    in_order,
)
from pallas_kernels.problems import Product

# Each product keeps a copy of its own in the executable. These suffice for a layer and its input gradient.
_MOST_COPIES = 2


def precompute(graph: Graph) -> None:
    """Puts a `Precomputed` node in the place of each."""
    readers, known = graph.readers(), set[Node]()
    for node in readers:
        is_pure = isinstance(node.op, Captured | Constant | Map | Fold | Move | Rearrange | Pick)
        if is_pure and known.issuperset(node.operands):
            known.add(node)
        elif isinstance(node.op, Anchor) and isinstance(node.op.problem, Product):
            factors = storing.head_places(node).values()
            node.operands = tuple(
                dataclasses.replace(operand, op=Precomputed(operand), operands=())
                if place in factors and operand in known and _is_worth_keeping(operand, len(readers[operand]))
                else operand
                for place, operand in enumerate(node.operands)
            )


def _is_worth_keeping(node: Node, copies: int) -> bool:
    """A broadcast or a widened copy would take more memory, and more time to read, than its sources."""
    needed = in_order([node], lambda node: node.operands)
    sources = sum(source.size * source.dtype.itemsize for source in needed if isinstance(source.op, Captured))
    return copies <= _MOST_COPIES and node.size * node.dtype.itemsize <= sources
