"""Which values are stored. Any other is computed again by each kernel that reads it, from stored ones.

Costs are in bytes moved for each element. A value with one reader is never stored, unless that reader is an
anchor. For the others, in the program's order, storing is weighed against computing again.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from cubek_jax.programs.fusion.graph import Anchor, Map, Node, Put, Readers, Reduction
from pallas_kernels import native
from pallas_kernels.problems import Pool, Product, Quantized
from pallas_kernels.problems.formula import PRIMITIVES
from pallas_kernels.problems.geometry import MAX_AXIS
from pallas_kernels.problems.strided import Cuts, Strided, cuts_in, cuts_of, shape_with

# XLA reduces or broadcasts a smaller array in about a microsecond.
SMALLEST = 1 << 12
# In elements. Along a shorter last axis, most of a vector would be idle.
SHORTEST_ROW = 8
# A core moves an f32 to or from memory in the time of about 20 vector instructions on it.
BYTES_PER_INSTRUCTION = 4 / 20
# Writing costs more than reading: the system zeroes each page, and the cache fetches each line first.
_WRITING = 3
# A product loads an operand once more for about every so many products that each element is in.
_PRODUCTS_PER_LOAD = 512
# These bound the code of one formula, and the streams of memory that it follows.
_LONGEST_FORMULA, _MOST_ARRAYS = 192, 8
# Of a captured array, in the executable. These suffice for a layer and its input gradient.
MOST_COPIES = 2


def is_vectorised(node: Node) -> bool:
    """Whether it is a map that the kernels evaluate in whole vectors."""
    return bool(node.name) and "cpu" in PRIMITIVES[node.name] and node.name not in native.SCALAR_FUNCTIONS


def is_swept(node: Node) -> bool:
    """Whether the kernels evaluate this map, reduction or put, and at least as fast as XLA."""
    if isinstance(node.op, Map) and is_vectorised(node):
        broadcasts = node.op.broadcasts
    elif isinstance(node.op, Reduction):
        broadcasts = (node.op.broadcast,)
    else:
        return isinstance(node.op, Put)
    size, cuts = broadcasts[0].size, cuts_in(broadcasts)
    is_by_channel = isinstance(node.op, Map) and not cuts
    return (is_by_channel or size >= SMALLEST) and size <= MAX_AXIS and has_shape(size, cuts)


def has_shape(size: int, cuts: Cuts) -> bool:
    """Whether some shape has all the cuts, and rows that are long enough for vectors."""
    shape = shape_with(size, cuts)
    return shape is not None and shape[-1] >= SHORTEST_ROW


def takes_epilogue(node: Node) -> bool:
    """Whether it is an anchor's result that may get an epilogue. XLA does a weight's update, in place."""
    return bool(node.anchor and node.is_activation)


def prologue_places(anchor: Node) -> dict[str, int]:
    """The operands that an anchor can compute as it loads them, and where each is among its leaves."""
    assert isinstance(anchor.op, Anchor)
    places, place = {}, 0
    for name, operand in anchor.op.problem.operands.items():
        if name not in ("bias", "taps") and not isinstance(operand, Quantized):
            places[name] = place
        place += 2 if isinstance(operand, Quantized) else 1
    return places


def cuts_for(problem: Product | Pool, shape: Sequence[int]) -> Cuts:
    """The cuts that an anchor's blocks keep in an array of `shape`. A pool has one axis for all images."""
    return cuts_of(
        shape if isinstance(problem, Product) else (problem.images, *shape[len(problem.batch_shape) :])
    )


def broadcast_operands(node: Node) -> Iterator[tuple[Node, Strided]]:
    """The operands that a sweep reads for a map, a reduction or a put, each with its broadcast."""
    broadcasts = node.op.broadcasts if isinstance(node.op, Map) else [Strided.whole(node.operands[0].size)]
    return zip(node.operands, broadcasts, strict=False)


def cuts_of_output(node: Node) -> Cuts:
    """The cuts that a sweep needs in order to give a node, beside those of its operands."""
    return (
        node.op.broadcast.cuts
        if isinstance(node.op, Reduction)
        else node.op.view.cuts
        if isinstance(node.op, Put)
        else frozenset()
    )


@dataclasses.dataclass(frozen=True)
class _Expression:
    """The maps that compute a value, the stored arrays of its size that they read, and all their cuts."""

    maps: frozenset[Node]
    arrays: frozenset[Node]
    cuts: Cuts

    @property
    def work(self) -> int:
        return sum(node.op.operation.work for node in self.maps if isinstance(node.op, Map))

    @property
    def cost(self) -> float:
        return sum(node.dtype.itemsize for node in self.arrays) + self.work * BYTES_PER_INSTRUCTION


def inlined(readers: Readers) -> set[Node]:
    """The maps that are not stored."""
    swept = {node for node in readers if is_swept(node)}
    free = {node for node in swept if isinstance(node.op, Map)} - set(_pinned(readers, swept))
    users = _users(readers, free)
    expressions: dict[Node, _Expression] = {}
    for node in filter(swept.__contains__, readers):
        expression = _expression(node, expressions)
        size = node.size if isinstance(node.op, Map) else node.operands[0].size
        is_too_long = expression.work > _LONGEST_FORMULA or len(expression.arrays) > _MOST_ARRAYS
        if is_too_long or not has_shape(size, expression.cuts):
            for operand in node.operands:
                expressions.pop(operand, None)
            expression = _expression(node, expressions)
        if node in free and not _is_worth_storing(node, expression, users):
            expressions[node] = expression
    return set(expressions)


def _pinned(readers: Readers, swept: set[Node]) -> Iterator[Node]:
    """The values that some reader needs in memory."""
    for node, own in readers.items():
        if None in own:
            yield node
        if isinstance(node.op, Anchor):
            prologues = prologue_places(node).values()
            yield from (operand for place, operand in enumerate(node.operands) if place not in prologues)
        elif node not in swept:
            yield from node.operands
        else:
            yield from (operand for operand, broadcast in broadcast_operands(node) if not broadcast.is_whole)
            yield from node.operands[1:] if isinstance(node.op, Put) else ()


def _users(readers: Readers, free: set[Node]) -> dict[Node, set[Node | None]]:
    """Where each value is needed, looking through the maps that are certain not to be stored."""
    users: dict[Node, set[Node | None]] = {}
    for node in reversed(list(readers)):
        users[node] = set()
        for reader in readers[node]:
            is_passed_on = reader in free and reader and _has_one_sweep(users[reader])
            users[node] |= users[reader] if reader and is_passed_on else {reader}
    return users


def _has_one_sweep(users: set[Node | None]) -> bool:
    return len(users) == 1 and not any(user and isinstance(user.op, Anchor) for user in users)


def _expression(node: Node, known: Mapping[Node, _Expression]) -> _Expression:
    operands = list(broadcast_operands(node))
    parts = [known[operand] for operand, _ in operands if operand in known]
    arrays = [operand for operand, broadcast in operands if broadcast.is_whole and operand not in known]
    cuts = cuts_of_output(node) | cuts_in(broadcast for _, broadcast in operands)
    return _Expression(
        frozenset([node]).union(*(part.maps for part in parts)),
        frozenset(arrays).union(*(part.arrays for part in parts)),
        cuts.union(*(part.cuts for part in parts)),
    )


def _is_worth_storing(node: Node, expression: _Expression, users: Mapping[Node, set[Node | None]]) -> bool:
    if _has_one_sweep(users[node]):
        return False
    # It takes the place of an anchor's result, which nothing else reads.
    if any(takes_epilogue(array) and users[array] == {node} for array in expression.arrays):
        return True
    kinds = [user.op for user in users[node] if user]
    # Its reductions will share one sweep.
    loads = sum(isinstance(op, Map | Put) for op in kinds) + any(isinstance(op, Reduction) for op in kinds)
    again = loads * (expression.cost - node.dtype.itemsize)
    for anchor in users[node]:
        if anchor and isinstance(anchor.op, Anchor):
            problem = anchor.op.problem
            for name in (
                name for name, place in prologue_places(anchor).items() if anchor.operands[place] is node
            ):
                if not expression.cuts <= cuts_for(problem, problem.operands[name].shape):
                    return True
                again += _loads(problem, node.size) * (expression.cost - node.dtype.itemsize)
    return expression.cost + _WRITING * node.dtype.itemsize < again


def _loads(problem: Product | Pool, size: int) -> float:
    """How often an anchor loads each element of an operand of `size`."""
    if isinstance(problem, Pool):
        return max(problem.result.size * math.prod(problem.visits) / size, 1)
    return 1 + problem.products / size / _PRODUCTS_PER_LOAD
