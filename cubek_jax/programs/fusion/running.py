"""A graph as JAX operations again: a call for each kernel, and lax for everything else."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from cubek_jax.primitives import fused
from cubek_jax.programs.fusion import graph as nodes
from cubek_jax.programs.fusion import storing
from cubek_jax.programs.fusion.graph import Graph, Node, in_order
from cubek_jax.programs.fusion.kernels import Kernel
from pallas_kernels.problems import dtypes, sweep
from pallas_kernels.problems.spread import Shape, cuts_of
from pallas_kernels.support import compat, jaxprs

Value = Any  # An array, a token or a ref, or a list of the results of one node.


def run(
    graph: Graph,
    kernels: Sequence[Kernel],
    launch: fused.Launch,
    arguments: Sequence[Value],
    shapes: Sequence[Shape],
) -> list[Value]:
    """The graph's results, in these shapes."""
    givers = {node: kernel for kernel in kernels for node in kernel.results.values()}
    values: dict[Node, Value] = {}
    order = in_order([*graph.effects, *graph.results], lambda node: givers.get(node, node).operands)
    shared = _shared_products(order, givers)
    for node in order:
        if node in values:
            continue
        operands = [values[operand] for operand in givers.get(node, node).operands]
        if node in givers:
            values |= _launched(givers[node], launch, operands)
        elif node in shared:
            value = _in_lax(node, operands, arguments)
            values[node] = lax.select(value != value, lax.full_like(value, np.nan), value)
        else:
            values[node] = _in_lax(node, operands, arguments)
    return [_shaped(values[node], shape) for node, shape in zip(graph.results, shapes, strict=True)]


def _shared_products(order: Sequence[Node], givers: Mapping[Node, Kernel]) -> set[Node]:
    """The products of XLA's that must have the same bits for all their readers.

    XLA computes a value again in each loop that reads it, and LLVM contracts it with an addition in some. So
    these go through a select, which stops that in every XLA. A barrier does so only from jax 0.11 on.
    """
    readers, exact = collections.Counter[Node](), set[Node]()
    for node in reversed(order):
        operands = givers.get(node, node).operands
        readers.update(operands)
        is_copy = isinstance(node.op, nodes.Move | nodes.Rearrange | nodes.Pick)
        if node in givers or (is_copy and node in exact):
            exact.update(operands)
        elif isinstance(node.op, nodes.Map):
            # A statistic is read both by the array that it is spread over, and by the other statistics.
            pairs = storing.spread_operands(node)
            is_test = node.op.operation.name in ("eq", "ne")
            exact.update(operand for operand, spread in pairs if is_test or not spread.is_whole)
    return {
        node
        for node in exact
        if isinstance(node.op, nodes.Map) and node.op.operation.may_contract
        if node.dtype in dtypes.FLOATS[:2] and readers[node] > 1
    }


def _launched(kernel: Kernel, launch: fused.Launch, arrays: Sequence[jax.Array]) -> dict[Node, jax.Array]:
    constants = tuple(functools.partial(_evaluated, node) for node in kernel.constants)
    with compat.in_scope(kernel.scope):
        given = launch(kernel.name, kernel.problem, constants, arrays)
    results = dict(zip(kernel.problem.results, given, strict=True))
    return {node: results[name] for name, node in kernel.results.items()}


def _evaluated(node: Node) -> np.ndarray:
    """Step by step, so the checks that the user asked for would see values that a `jit` never shows."""
    with (
        jax.ensure_compile_time_eval(),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        return np.asarray(run(Graph([node], []), [], fused.describe, [], [node.shape])[0])


def _shaped(value: Value, shape: Shape) -> Value:
    return value if getattr(value, "shape", shape) == shape else lax.reshape(value, shape)


def _in_lax(node: Node, operands: Sequence[Value], arguments: Sequence[Value]) -> Value:
    match node.op:
        case nodes.Argument(number):
            return arguments[number]
        case nodes.Captured(array):
            return array
        case nodes.Constant(scalar):
            return scalar.value
        case nodes.Pick(number):
            return operands[0][number]
        case nodes.Map(operation, spreads):
            shapes = [spread.within(node.shape) if spread.count > 1 else () for spread in spreads]
            return operation(list(map(_shaped, operands, shapes)), node.shape)
        case nodes.Fold(kind, spread):
            own = node.operands[0].shape
            shape = own if spread.cuts <= cuts_of(own) else tuple(size for size, _ in spread.runs)
            axes = [axis for axis, has in enumerate(spread.over(shape)) if not has]
            results = sweep.fold(kind, _shaped(operands[0], shape), axes)
            return results if kind == "moments" else results[0]
        case nodes.Move(pieces):
            order = sorted((i for i, (_, stride) in enumerate(pieces) if stride), key=lambda i: -pieces[i][1])
            source = _shaped(operands[0], tuple(pieces[i][0] for i in order))
            turned = lax.transpose(source, [order.index(i) for i in sorted(order)])
            return lax.broadcast_in_dim(turned, [size for size, _ in pieces], sorted(order))
        case nodes.Rearrange(operation, shapes):
            results = operation.primitive.bind(*map(_shaped, operands, shapes), **dict(operation.parameters))
            return results if operation.primitive.multiple_results else [results]
        case nodes.Opaque(equation):
            return compat.rebind(equation, list(map(_shaped, operands, jaxprs.shapes(equation.invars))))
    raise AssertionError(f"{node.op} is a kernel's")
