"""Does once, while compiling, the work that depends on captured arrays alone. XLA would fold it too."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from cubek_jax.primitives import fused
from cubek_jax.programs import marking
from cubek_jax.programs.fusion import kernels, running, storing
from cubek_jax.programs.fusion.graph import (
    SEVERAL,
    Argument,
    Captured,
    Constant,
    Graph,
    Map,
    Move,
    Node,
    Opaque,
    Readers,
    Whole,
    in_order,
)
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import meshes, traces

Evaluate = Callable[[Sequence[Node]], Sequence[ArrayLike]]

# A result may be so many times as large as what it came from, as floats are beside bytes, or have so many
# bytes. A larger one would swell the executable.
_MOST_GROWTH, _FEW_BYTES = 4, 16 << 20
# These have no effect for JAX. But they run the user's code, take unbounded time, or ask to be left be.
_LEFT_FOR_THE_CALL = {
    *("ffi_call", "pallas_call", "pure_callback", "rng_uniform"),
    *("scan", "while"),
    *("device_put", "optimization_barrier"),
}


def precompute(graph: Graph, evaluate: Evaluate) -> None:
    """Replaces nodes that need no argument by captured arrays, where reading is cheaper than computing."""
    readers, known = graph.readers(), set[Node]()
    for node in readers:
        if known.issuperset(node.operands) and _is_pure(node):
            known.add(node)
    chosen, needed = [], set(graph.results)
    for node in reversed(list(readers)):
        if node in known and node in needed and _is_worth_keeping(node):
            chosen.append(node)
        elif node in needed or node not in known:
            needed.update(node.operands)
    for node, array in zip(chosen, evaluate(chosen) if chosen else (), strict=True):
        node.op, node.operands, node.is_activation = Captured(array), (), False
    _pass_into_bodies(graph.readers())


def _pass_into_bodies(readers: Readers) -> None:
    """Copies captured arrays into the bodies of loops and branches, but not a large one into many."""

    def is_passed(node: Node) -> bool:
        equations = (each.op.equation for each in readers[node] if each and isinstance(each.op, Opaque))
        copies = sum(len(list(core.jaxprs_in_params(equation.params))) for equation in equations)
        return copies <= storing.MOST_COPIES or copies * node.nbytes <= _FEW_BYTES

    for node in readers:
        if isinstance(node.op, Opaque):
            arrays = {
                place: operand.op.array
                for place, operand in enumerate(node.operands)
                if isinstance(operand.op, Captured) and is_passed(operand)
            }
            node.op = Opaque(node.op.equation.replace(params=marking.with_captured(node.op.equation, arrays)))


def _is_pure(node: Node) -> bool:
    match node.op:
        case Captured(array):
            return not isinstance(array, jax.core.Tracer)
        case Opaque(equation):
            inner = (each for body in core.jaxprs_in_params(equation.params) for each in jaxprs.walk(body))
            return not any(
                each.effects or each.primitive.name in _LEFT_FOR_THE_CALL or traces.is_annotated(each)
                for each in (equation, *inner)
            )
    return not isinstance(node.op, Argument | Whole)


def _is_worth_keeping(node: Node) -> bool:
    """Whether reading the node's value moves no more bytes than computing it, and it is not too large.

    A broadcast or a widened copy takes longer to read than its sources.
    """
    if (
        isinstance(node.op, Captured | Constant)
        or not isinstance(node.dtype, np.dtype)
        or node.dtype == SEVERAL
    ):
        return False
    needed = in_order([node], lambda node: node.operands)
    sources = sum(each.nbytes for each in needed if isinstance(each.op, Captured))
    work = sum(each.size * each.op.operation.work for each in needed if isinstance(each.op, Map))
    stored = sum(each.nbytes for each in needed if not isinstance(each.op, Constant | Map | Move))
    most = max(_MOST_GROWTH * sources, _FEW_BYTES) if sources else 0
    return 0 < node.nbytes <= min(stored + work * storing.BYTES_PER_INSTRUCTION, most)


def evaluated(nodes: Sequence[Node]) -> list[np.ndarray]:
    """Computes the nodes in one `jit`, without the user's checks, which would not show these values."""
    graph, cpu = Graph(list(nodes), []), jax.local_devices(backend="cpu")[0]
    arrays = {node: node.op.array for node in graph.nodes() if isinstance(node.op, Captured)}

    @jax.jit  # The arrays are its arguments, since XLA's own folding is slow.
    def run(*given: jax.Array) -> list[jax.Array]:
        values, shapes = zip(arrays, given, strict=True), [node.shape for node in nodes]
        return running.run(graph, kernels.kernels(graph), fused.compiling(), (), shapes, values)

    with meshes.eagerly(), jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
        return jax.device_get(run(*jax.device_put(list(arrays.values()), cpu)))


def blank(nodes: Sequence[Node]) -> list[np.ndarray]:
    """Zeros for the nodes' values, in a program that is only looked at. They take no memory."""
    return [np.broadcast_to(np.zeros((), node.dtype), node.shape) for node in nodes]
