"""Which kernel computes each stored value and each reduction.

In the program's order, each joins the kernel that gives or reads the most of its arrays, unless something
else that it needs has to wait for that kernel. If none will do, it starts a sweep of its own.
"""

import collections
import dataclasses
import functools
import operator
from collections.abc import Collection, Iterable

from cubek_jax.programs.fusion import storing
from cubek_jax.programs.fusion.graph import Anchor, Map, Node, Put, Readers, in_order
from pallas_kernels.problems.strided import Cuts, Strided, cuts_in, shape_with

# These bound the code of one kernel, and the reductions that it keeps in registers.
_MOST_WORK, _MOST_MEMBERS = 256, 10

Leaf = tuple[Node, Strided]


@dataclasses.dataclass(eq=False)
class Group:
    """One kernel: an anchor with its epilogue, or a sweep.

    Attributes:
      bit: stands for it in a set of groups.
      waiting: the groups that run after it, and itself.
      members: the stored maps and the reductions that it sweeps.
      cuts: those of their broadcasts.
    """

    bit: int
    waiting: int
    anchor: Node | None = None
    members: list[Node] = dataclasses.field(default_factory=list)
    cuts: Cuts = frozenset()
    work: int = 0


def expanded(roots: Collection[Node], inlined: Collection[Node]) -> tuple[list[Node], list[Leaf]]:
    """The maps and reductions that give the roots, in order, and the stored values that those read."""
    steps = in_order(roots, lambda node: [operand for operand in node.operands if operand in inlined])
    steps.sort(key=lambda node: node.number)
    own = set(steps)
    leaves = (leaf for node in steps for leaf in storing.broadcast_operands(node) if leaf[0] not in own)
    return steps, list(dict.fromkeys(leaves))


def groups(readers: Readers, inlined: Collection[Node]) -> list[Group]:
    grouping = _Grouping(inlined)
    for node in readers:
        grouping.add(node)
    return grouping.groups


class _Grouping:
    def __init__(self, inlined: Collection[Node]) -> None:
        self.inlined = inlined
        self.groups: list[Group] = []
        # For each node, the latest groups that it waits for, and those that have its elements in registers.
        self.needs: dict[Node, int] = {}
        self.holders: dict[Node, list[Group]] = collections.defaultdict(list)
        self.givers: dict[Node, Group] = {}

    def add(self, node: Node) -> None:
        if isinstance(node.op, Anchor):
            self._join(self._started(node), node, self._needs(node.operands))
        elif storing.is_swept(node) and node not in self.inlined:
            self._sweep(node)
        else:
            self.needs[node] = self._needs(node.operands)
            if node.anchor and storing.takes_epilogue(node):
                self.givers[node] = self.givers[node.anchor]
                self.holders[node].append(self.givers[node])

    def _sweep(self, node: Node) -> None:
        steps, leaves = expanded([node], self.inlined)
        arrays = [leaf for leaf, broadcast in leaves if broadcast.is_whole]
        cuts = cuts_in(broadcast for _, broadcast in leaves) | storing.cuts_of_output(node)
        work = sum(step.op.operation.work for step in steps if isinstance(step.op, Map))

        def outside(group: Group) -> int:
            """What the node waits for, other than the values that the group has in registers."""
            held = [
                array for array in arrays if self.givers.get(array) is group and group in self.holders[array]
            ]
            others = node.operands[1:] if isinstance(node.op, Put) else ()
            if isinstance(node.op, Put) and node.op.is_part and others and self.givers[others[0]] is group:
                others = ()  # One kernel may write several parts.
            return self._needs(
                [*others, *(leaf for leaf, broadcast in leaves if not (broadcast.is_whole and leaf in held))]
            )

        def admits(group: Group) -> bool:
            is_full = group.work + work > _MOST_WORK or len(group.members) >= _MOST_MEMBERS
            return (
                not is_full and _has_cuts(group, arrays[0].size, cuts) and not outside(group) & group.waiting
            )

        shared = collections.Counter(group for array in arrays for group in self.holders[array])
        best = max(filter(admits, shared), key=lambda group: (shared[group], group.bit), default=None)
        group = best or self._started(None)
        self._join(group, node, outside(group))
        group.members.append(node)
        group.cuts, group.work = group.cuts | cuts, group.work + work
        for array in [*arrays, node] if isinstance(node.op, Map) else arrays:
            self.holders[array] += [] if group in self.holders[array] else [group]

    def _started(self, anchor: Node | None) -> Group:
        bit = 1 << len(self.groups)
        self.groups.append(Group(bit, bit, anchor))
        return self.groups[-1]

    def _join(self, group: Group, node: Node, needs: int) -> None:
        self.needs[node], self.givers[node] = group.bit, group
        for earlier in self.groups:
            if earlier.waiting & needs:
                earlier.waiting |= group.waiting

    def _needs(self, nodes: Iterable[Node]) -> int:
        return functools.reduce(operator.or_, map(self.needs.__getitem__, nodes), 0)


def _has_cuts(group: Group, size: int, cuts: Cuts) -> bool:
    """Whether the group's kernel can take these cuts. An anchor's blocks have the axes of its result."""
    if group.anchor and isinstance(group.anchor.op, Anchor):
        return cuts <= storing.cuts_for(group.anchor.op.problem, group.anchor.op.problem.result.shape)
    return shape_with(size, group.cuts | cuts) is not None
