"""Keeps in f32 the bf16 work whose result is widened or reduced, as XLA does.

Rounding there would cost both digits and time: `sigmoid(8)` is 1 in bf16, and the log of `1 - 1` is infinite.
A value still has one definition. Whatever reads it as bf16 gets the rounding of what the others get.
"""

import dataclasses

import numpy as np

from cubek_jax.programs.fusion.graph import (
    Anchor,
    Builder,
    Constant,
    Graph,
    Map,
    Node,
    Op,
    Opaque,
    Pick,
    Readers,
    Reduction,
)
from pallas_kernels.problems import Array, Product, dtypes
from pallas_kernels.problems.formula import Operation
from pallas_kernels.problems.strided import Strided

_BF16, _F32 = dtypes.BFLOAT16, dtypes.FLOAT32
# These ask for the rounded value: they read its bits, or jump where it does.
_TAKE_ROUNDED = {
    *("bitcast_convert_type", "convert_element_type", "nextafter", "reduce_precision"),
    *("ceil", "floor", "rem", "round", "sign"),
}


def _chosen(readers: Readers) -> tuple[set[Node], set[Node]]:
    """The nodes to compute in f32, and those of them that no reader needs rounded."""
    wide, unrounded, only_reduced = set[Node](), set[Node](), set[Node]()
    for node, own in reversed(list(readers.items())):
        if isinstance(node.op, Map) and all(_reduces(reader) or reader in only_reduced for reader in own):
            only_reduced.add(node)
        if _can_be_wide(node) or (node in only_reduced and _ends_f32_work(node, readers)):
            if all(reader in wide or _widens(reader) for reader in own) and not _meets_its_reduction(
                node, readers
            ):
                unrounded.add(node)
            if node in unrounded or any(_widens(reader) or _reduces(reader) for reader in own):
                wide.add(node)
    return wide, unrounded


def _meets_its_reduction(node: Node, readers: Readers) -> bool:
    """Whether it may be compared with its own mean or maximum. Then all must read the same rounded value."""
    own = {reader for reader in readers[node] if reader and isinstance(reader.op, Map | Reduction)}
    return len(own) > 1 and any(
        _reduces(reader) or (_widens(reader) and any(map(_reduces, readers[reader]))) for reader in own
    )


def widened(graph: Graph) -> Graph:
    readers = graph.readers()
    wide, unrounded = _chosen(readers)
    if not wide:
        return graph

    builder, copies, in_f32 = Builder(), dict[Node, Node](), dict[Node, Node]()

    def copied(node: Node, op: Op, operands: list[Node], dtype: np.dtype) -> Node:
        return builder.node(op, operands, node.shape, dtype, node.is_activation)

    def converted(node: Node, dtype: np.dtype) -> Node:
        if isinstance(node.op, Constant):
            return builder.constant(node.op.scalar.value, dtype)
        op = Map(Operation.conversion(dtype), (Strided.whole(node.size),))
        return node if node.dtype == dtype else copied(node, op, [node], dtype)

    def widened_operand(node: Node) -> Node:
        if node in unrounded:
            return in_f32[node]
        return converted(copies[node], _F32) if node.dtype == _BF16 else copies[node]

    for node, own in readers.items():
        builder.scope, operands = node.scope, [copies[operand] for operand in node.operands]
        if node in wide:
            operands = list(map(widened_operand, node.operands))
            is_cast = node.name == "convert_element_type"
            in_f32[node] = operands[0] if is_cast else copied(node, node.op, operands, _F32)
            copies[node] = converted(in_f32[node], _BF16)
        elif (
            _widens(node) and node.operands[0] in wide and not _meets_its_reduction(node.operands[0], readers)
        ):
            copies[node] = converted(in_f32[node.operands[0]], node.dtype)
        elif any(reader in wide and reader.op == Pick(0) for reader in own if reader):
            op = _summing_into_f32(node.op)
            assert op
            # XLA has no loop for some dots of bf16 into f32.
            factors = [converted(x, _F32) for x in operands] if isinstance(op, Opaque) else operands
            copies[node] = copied(node, op, factors, node.dtype)
        else:
            copies[node] = copied(node, node.op, operands, node.dtype)
    return Graph(*([copies[node] for node in nodes] for nodes in graph))


def _widens(node: Node | None) -> bool:
    return bool(node and node.name == "convert_element_type" and node.dtype in dtypes.FLOATS[:2])


def _reduces(node: Node | None) -> bool:
    return bool(node and isinstance(node.op, Reduction))


def _can_be_wide(node: Node) -> bool:
    if node.dtype != _BF16:
        return False
    if isinstance(node.op, Map):
        return node.name not in _TAKE_ROUNDED and not dict(node.op.operation.parameters).get("out_dtype")
    return node.op == Pick(0) and bool(_summing_into_f32(node.operands[0].op))


def _ends_f32_work(node: Node, readers: Readers) -> bool:
    """Whether it casts to bf16 a result that nothing else reads. One that measures its own error would."""
    if node.name != "convert_element_type" or node.dtype != _BF16:
        return False
    (source,) = node.operands
    return source.dtype == _F32 and isinstance(source.op, Map) and len(readers[source]) == 1


def _summing_into_f32(op: Op) -> Op | None:
    """The same product with an f32 result, if `op` is a product that can give its sums as they are."""
    if isinstance(op, Anchor) and isinstance(problem := op.problem, Product):
        is_plain = problem.finishing == _F32 and not (problem.epilogue or problem.saved)
        result = {problem.slot: Array(problem.result.shape, _F32)}
        return Anchor(op.name, dataclasses.replace(problem, **result)) if is_plain else None  # type: ignore[arg-type]
    if isinstance(op, Opaque) and op.equation.primitive.name in ("dot_general", "conv_general_dilated"):
        parameters = op.equation.params
        if isinstance(parameters["precision"], tuple | None):  # An algorithm names its own types.
            return Opaque(op.equation.replace(params=parameters | {"preferred_element_type": _F32}))
    return None
