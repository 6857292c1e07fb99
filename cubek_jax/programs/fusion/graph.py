"""A program as a graph. A node's elements lie in row-major order, and its readers give them any shape."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from pallas_kernels.problems import Blank, Chain, Pool, Product, Recurrence, dtypes
from pallas_kernels.problems.formula import Operation, Scalar
from pallas_kernels.problems.strided import Shape, Strided
from pallas_kernels.problems.sweep import Kind
from pallas_kernels.support.jaxprs import Equation


@dataclasses.dataclass(frozen=True)
class Argument:
    number: int


@dataclasses.dataclass(frozen=True, eq=False)
class Captured:
    """An array that the program closes over, or one that was computed from such arrays while compiling."""

    array: ArrayLike


@dataclasses.dataclass(frozen=True)
class Constant:
    scalar: Scalar


@dataclasses.dataclass(frozen=True)
class Map:
    """An elementwise operation, with each operand broadcast over the result."""

    operation: Operation
    broadcasts: tuple[Strided, ...]


@dataclasses.dataclass(frozen=True)
class Reduction:
    """A reduction along the axes that `broadcast` lacks. Moments have three results."""

    kind: Kind
    broadcast: Strided


@dataclasses.dataclass(frozen=True)
class Move:
    """A copy of a merged view of its operand, which is transposed or broadcast."""

    view: Strided


@dataclasses.dataclass(frozen=True)
class Offset:
    """A `dynamic_slice`'s start in a flat array: `first`, plus each clamped operand times its stride."""

    limits: tuple[int, ...]
    strides: tuple[int, ...]
    first: int = 0


@dataclasses.dataclass(frozen=True)
class Put:
    """An array with new values in a merged view. Its operands are those, any earlier array, and any offset.

    If it `is_part` of a concatenation, the parts are disjoint, and nothing else reads the earlier array.
    """

    view: Strided
    is_part: bool = False


@dataclasses.dataclass(frozen=True)
class Rearrange:
    """A primitive that pads, slices, reverses or joins operands of `shapes`."""

    operation: Operation
    shapes: tuple[Shape, ...]


@dataclasses.dataclass(frozen=True)
class Anchor:
    """A product or a pool, under the name of its pass. It takes and gives the leaves of its problem."""

    name: str
    problem: Product | Pool


@dataclasses.dataclass(frozen=True, eq=False)
class Whole:
    """A chain, a loop or a blank array: one kernel with nothing more fused to it, on its problem's arrays."""

    name: str
    problem: Chain | Recurrence | Blank


@dataclasses.dataclass(frozen=True, eq=False)
class Opaque:
    """An equation that goes to XLA as it is. If it has an effect, its last operand is the one before."""

    equation: Equation


@dataclasses.dataclass(frozen=True)
class Pick:
    """One of the results of a node that has several."""

    number: int


Op = (
    Argument
    | Captured
    | Constant
    | Map
    | Reduction
    | Move
    | Offset
    | Put
    | Rearrange
    | Anchor
    | Whole
    | Opaque
    | Pick
)


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """A value, or with no dtype several. Nodes are numbered in the order of the program.

    Attributes:
      shape: the one that XLA computes it in.
      scope: the name that the program gave to the code which it came from.
      is_activation: whether it is an anchor's result, other than a weight gradient, or is mapped from one.
        Such a value is already laid out as the next anchor will want it.
    """

    number: int
    op: Op
    operands: tuple["Node", ...]
    shape: Shape
    dtype: np.dtype
    scope: str = ""
    is_activation: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def name(self) -> str:
        """The name of a map's primitive, or "" for any other node."""
        return self.op.operation.name if isinstance(self.op, Map) else ""

    @property
    def may_contract(self) -> bool:
        """Whether an addition that reads it might get it unrounded. A half type is always rounded."""
        return isinstance(self.op, Map) and self.op.operation.may_contract and self.dtype in dtypes.FLOATS[:2]

    @property
    def anchor(self) -> "Node | None":
        """The anchor whose main result it is."""
        is_result = self.op == Pick(0) and isinstance(self.operands[0].op, Anchor)
        return self.operands[0] if is_result else None

    def __hash__(self) -> int:
        """Hashes by number, so that sets of nodes, and so the kernels, have one order in every process."""
        return self.number


Readers = Mapping[Node, Sequence[Node | None]]
SEVERAL = np.dtype(np.void)  # The dtype of a node with several results, or of a token.


class Builder:
    """Makes each distinct node once."""

    def __init__(self) -> None:
        self.scope = ""
        self._numbers = itertools.count()
        self._known: dict[tuple[Op, tuple[Node, ...]], Node] = {}

    def find(self, op: Op, *operands: Node) -> Node | None:
        return self._known.get((op, operands))

    def node(
        self,
        op: Op,
        operands: Sequence[Node] = (),
        shape: Shape = (),
        dtype: np.dtype = SEVERAL,
        is_activation: bool = False,
    ) -> Node:
        key = op, tuple(operands)
        if (node := self._known.get(key)) is None:
            node = self._known[key] = Node(next(self._numbers), *key, shape, dtype, self.scope, is_activation)
        return node

    def constant(self, value: object, dtype: np.dtype) -> Node:
        return self.node(Constant(Scalar.of(value, dtype)), dtype=dtype)


class Graph(NamedTuple):
    """A program's results, and in `effects` its last effect, if any. That runs even if no result needs it."""

    results: list[Node]
    effects: list[Node]

    def nodes(self) -> list[Node]:
        """The nodes that the results and effects need, each after its operands, and else by number."""
        needed = in_order([*self.effects, *self.results], lambda node: node.operands)
        return in_order(sorted(needed, key=lambda node: node.number), lambda node: node.operands)

    def renumber(self) -> None:
        """Numbers the nodes in order again, after a change that made some wait for later ones."""
        for number, node in enumerate(self.nodes()):
            node.number = number

    def readers(self) -> dict[Node, list[Node | None]]:
        """The readers of each needed node, in order. None stands for the program's caller."""
        readers: dict[Node, list[Node | None]] = {node: [] for node in self.nodes()}
        for node in readers:
            for operand in node.operands:
                readers[operand].append(node)
        for node in self.results:
            readers[node].append(None)
        return readers


def in_order(roots: Iterable[Node], needs: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The roots and all that they need, each after what it needs. A program may be too deep for recursion."""
    order, seen = [], set()
    path: list[tuple[Node | None, Iterable[Node]]] = [(None, iter(roots))]
    while path:
        node, remaining = path[-1]
        if unseen := next((needed for needed in remaining if needed not in seen), None):
            seen.add(unseen)
            path.append((unseen, iter(needs(unseen))))
        else:
            path.pop()
            order += [node] if node else []
    return order
