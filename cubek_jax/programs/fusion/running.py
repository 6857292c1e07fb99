"""A graph as JAX operations again: a call for each kernel, and lax for everything else."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from cubek_jax.primitives import fused
from cubek_jax.programs.fusion import graph as nodes
from cubek_jax.programs.fusion import in_place, storing
from cubek_jax.programs.fusion.graph import Graph, Node, in_order
from cubek_jax.programs.fusion.kernels import Kernel
from pallas_kernels.problems import formula, sweep
from pallas_kernels.problems.strided import Shape, cuts_of
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Equation

_BF16 = jnp.finfo(jnp.bfloat16)
Value = Any  # An array, a token or a ref, or a list of the results of one node.


def run(
    graph: Graph,
    kernels: Sequence[Kernel],
    launch: fused.Launch,
    arguments: Sequence[Value],
    shapes: Sequence[Shape],
    given: Iterable[tuple[Node, Value]] = (),
) -> list[Value]:
    """The graph's results, in these shapes. The nodes that are `given` a value are not evaluated."""
    givers = {node: kernel for kernel in kernels for node in kernel.results.values()}
    values = dict(given)
    order = in_order([*graph.effects, *graph.results], lambda node: givers.get(node, node).operands)
    shared = _shared_products(order, givers)
    for node in order:
        if node in values:
            continue
        operands = [values[operand] for operand in givers.get(node, node).operands]
        if node in givers:
            values |= _launched(givers[node], launch, operands)
        elif isinstance(node.op, nodes.Argument):
            values[node] = arguments[node.op.number]
        elif node in shared:
            values[node] = formula.rounded_in_xla(_in_lax(node, operands))
        else:
            values[node] = _in_lax(node, operands)
    return [_shaped(values[node], shape) for node, shape in zip(graph.results, shapes, strict=True)]


def _shared_products(order: Sequence[Node], givers: Mapping[Node, Kernel]) -> set[Node]:
    """The products of XLA's that must have the same bits for all their readers.

    Those are `exact` that a kernel or a reduction reads, that are tested for equality, or that are broadcast.
    """
    readers, exact = collections.Counter[Node](), set[Node]()
    for node in reversed(order):
        operands = givers.get(node, node).operands
        readers.update(operands)
        is_copy = isinstance(node.op, nodes.Move | nodes.Rearrange | nodes.Pick)
        if node in givers or isinstance(node.op, nodes.Reduction) or (is_copy and node in exact):
            exact.update(operands)
        elif isinstance(node.op, nodes.Map):
            # A statistic is read both by the array that it is broadcast over, and by the other statistics.
            pairs = storing.broadcast_operands(node)
            is_test = node.op.operation.name in ("eq", "ne")
            exact.update(operand for operand, broadcast in pairs if is_test or not broadcast.is_whole)
    return {node for node in exact if node.may_contract and readers[node] > 1}


def _launched(kernel: Kernel, launch: fused.Launch, arrays: Sequence[jax.Array]) -> dict[Node, jax.Array]:
    with traces.in_scope(kernel.scope), jax.transfer_guard("allow"):
        given = launch(kernel.name, kernel.problem, kernel.constants, arrays)
    results = dict(zip(kernel.problem.results, given, strict=True))
    return {node: results[name] for name, node in kernel.results.items()}


def _shaped(value: Value, shape: Shape) -> Value:
    return value if getattr(value, "shape", shape) == shape else lax.reshape(value, shape)


def _widens_rounded(node: Node) -> bool:
    source = node.operands[0]
    is_computed = source.dtype == _BF16.dtype and source.name not in ("", node.name)
    return is_computed and node.name == "convert_element_type" and node.dtype in (np.float32, np.float64)


def _in_lax(node: Node, operands: Sequence[Value]) -> Value:
    match node.op:
        case nodes.Captured(array):
            return array
        case nodes.Constant(scalar):
            return scalar.value
        case nodes.Pick(number):
            return operands[0][number]
        case nodes.Map(operation, broadcasts):
            shapes = [broadcast.within(node.shape) if broadcast.count > 1 else () for broadcast in broadcasts]
            value = operation(list(map(_shaped, operands, shapes)), node.shape)
            # XLA would leave out the rounding of an operation that is widened at once.
            return lax.reduce_precision(value, _BF16.nexp, _BF16.nmant) if _widens_rounded(node) else value
        case nodes.Reduction(kind, broadcast):
            own = node.operands[0].shape
            shape = own if broadcast.cuts <= cuts_of(own) else broadcast.shape
            axes = [axis for axis, has in enumerate(broadcast.over(shape)) if not has]
            results = sweep.reduction(kind, _shaped(operands[0], shape), axes)
            return results if kind == "moments" else results[0]
        case nodes.Move(view):
            order = [axis for axis in view.order if view.strides[axis]]
            source = _shaped(operands[0], view.taken(order).shape)
            transposed = lax.transpose(source, [order.index(axis) for axis in sorted(order)])
            return lax.broadcast_in_dim(transposed, view.shape, sorted(order))
        case nodes.Offset(limits, strides, first):
            starts = [_shaped(start, ()) for start in operands]
            clamped = (
                jnp.clip(x, 0, min(limit, jnp.iinfo(x.dtype).max))
                for x, limit in zip(starts, limits, strict=True)
            )
            moves = (start.astype(np.int32) * stride for start, stride in zip(clamped, strides, strict=True))
            return sum(moves, np.int32(first))
        case nodes.Rearrange(operation, shapes):
            results = operation.primitive.bind(*map(_shaped, operands, shapes), **dict(operation.parameters))
            return results if operation.primitive.multiple_results else [results]
        case nodes.Opaque(equation):
            shaped = list(map(_shaped, operands, jaxprs.shapes(equation.invars)))
            is_copy = in_place.is_named(node, "dynamic_slice", "dynamic_update_slice", "gather")
            return (
                _on_bits(equation, shaped)
                if is_copy and shaped[0].dtype == _BF16.dtype
                else traces.rebind(equation, shaped)
            )
    raise AssertionError(f"{node.op} is a kernel's")


def _on_bits(equation: Equation, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Copies a part of a bf16 array as integers. XLA would first widen all of the array."""

    def bits(x: ArrayLike) -> ArrayLike:
        return lax.bitcast_convert_type(x, np.uint16) if jnp.result_type(x) == _BF16.dtype else x

    parameters = dict(equation.params)
    if parameters.get("fill_value") is not None:
        parameters["fill_value"] = int(np.array(parameters["fill_value"], _BF16.dtype).view(np.uint16))
    (result,) = traces.rebind(equation.replace(params=parameters), list(map(bits, operands)))
    return [lax.bitcast_convert_type(result, _BF16.dtype)]
