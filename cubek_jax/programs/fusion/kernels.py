"""Each group as a problem for the CPU's routines, with the nodes that it reads and gives."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from cubek_jax.programs import gains
from cubek_jax.programs.fusion import grouping, hoisting, in_place, storing
from cubek_jax.programs.fusion.graph import (
    Anchor,
    Captured,
    Constant,
    Graph,
    Map,
    Node,
    Pick,
    Put,
    Readers,
    Reduction,
    Whole,
)
from cubek_jax.programs.fusion.grouping import Group, Leaf
from cubek_jax.programs.fusion.hoisting import NO_TURN, Turn
from pallas_kernels.problems import Array, Fused, Pool, Problem, Product, Quantized, Sweep, dtypes
from pallas_kernels.problems.formula import Formula, Source, Step
from pallas_kernels.problems.strided import Cuts, Strided
from pallas_kernels.problems.sweep import Output, Target, Term


class Kernel(NamedTuple):
    """A problem, and its place in the graph.

    Attributes:
      operands: the leaves of the problem's, less its constants.
      results: the node for each result that is read.
      constants: the array for each of the problem's.
    """

    name: str
    scope: str
    problem: Problem
    operands: list[Node]
    results: dict[str, Node]
    constants: Sequence[ArrayLike] = ()


def kernels(graph: Graph, turn: Turn = NO_TURN) -> list[Kernel]:
    """The graph's kernels. XLA computes the nodes that none of them gives."""
    readers = graph.readers()
    inlined = storing.inlined(readers)
    groups = grouping.groups(readers, inlined)
    steady = hoisting.steady_factors(readers, inlined, turn)
    writer = _Writer(readers, inlined, _read_from_memory(readers, inlined, groups), steady)
    wholes = [writer.whole(node, node.op) for node in readers if isinstance(node.op, Whole)]
    return wholes + [
        writer.anchored(group.anchor, group.members) if group.anchor else writer.alone(group.members)
        for group in _ours(groups, inlined, writer.read_from_memory)
    ]


def _ours(
    groups: Sequence[Group], inlined: Collection[Node], read_from_memory: Collection[Node]
) -> list[Group]:
    """The groups to run as kernels: those that gain, and any that computes a float which those do too.

    XLA would give that float other bits.
    """

    def computed(group: Group) -> set[Node]:
        prologues = [node for node in group.anchor.operands if node in inlined] if group.anchor else []
        steps, _ = grouping.expanded([*prologues, *group.members], inlined)
        return {node for node in steps if dtypes.is_float(node.dtype)}

    others = {group: computed(group) for group in groups}
    joining = [group for group in groups if group.anchor or _gains(group.members, read_from_memory)]
    while joining:
        ours = set[Node]().union(*map(others.pop, joining))
        joining = [group for group, nodes in others.items() if not nodes.isdisjoint(ours)]
    return [group for group in groups if group not in others]


def _gains(members: Sequence[Node], read_from_memory: Collection[Node]) -> bool:
    return any(isinstance(node.op, Put) for node in members) or gains.sweep_gains(
        size=max(node.size for node in (members[0], *members[0].operands)),
        results=sum(node in read_from_memory for node in members),
        is_update=not any(isinstance(node.op, Reduction) or node.is_activation for node in members),
    )


def _read_from_memory(readers: Readers, inlined: Collection[Node], groups: Sequence[Group]) -> set[Node]:
    """The stored values that have a reader outside the group that computes them."""
    homes = {node: group for group in groups for node in (group.anchor, *group.members) if node}
    homes |= {node: homes[node.anchor] for node in readers if node.anchor}
    # The groups that evaluate each node, where None is XLA, a prologue or the caller.
    places: dict[Node, set[Group | None]] = {}
    outside = set()
    for node in reversed(list(readers)):
        reading = set().union(*(places[reader] if reader else {None} for reader in readers[node]))
        places[node] = reading if node in inlined else {homes.get(node) if storing.is_swept(node) else None}
        if reading != {homes.get(node)} or isinstance(node.op, Put):
            outside.add(node)
    return outside


def _whole(node: Node) -> Leaf:
    return node, Strided.whole(node.size)


def _target(node: Node, roots: Sequence[Node]) -> Target | None:
    """Where a put goes. The parts of a concatenation that one sweep writes have the array of the first."""
    if not isinstance(node.op, Put):
        return None
    first = node
    while node.op.is_part and first.operands[1:] and first.operands[1] in roots:
        first = first.operands[1]
    # XLA would copy an array that is reshaped on its way to or from an update in place.
    term = Term(
        Array((node.size,) if node.op.is_part else node.shape, node.dtype),
        node.op.view,
        has_offset=len(node.operands) > 2,
    )
    return Target(term, roots.index(first), has_base=len(first.operands) > 1)


class _Writer(NamedTuple):
    readers: Readers
    inlined: Collection[Node]
    read_from_memory: Collection[Node]
    steady: Collection[tuple[Node, str]]

    def alone(self, members: Sequence[Node]) -> Kernel:
        roots = [node for node in members if node in self.read_from_memory]
        sweep, terms = self._sweep(members, roots)
        return Kernel("sweep", members[0].scope, sweep, terms, dict(self._results(sweep, roots)))

    def whole(self, node: Node, op: Whole) -> Kernel:
        results = dict(self._picks(node, list(op.problem.results)))
        return Kernel(op.name, node.scope, op.problem, list(node.operands), results)

    def anchored(self, anchor: Node, members: Sequence[Node]) -> Kernel:
        assert isinstance(anchor.op, Anchor)
        core, places = anchor.op.problem, storing.prologue_places(anchor)
        results = dict(self._picks(anchor, list(core.results)))
        prologues, all_terms, computed, constants = [], [], set(), {}
        steady = tuple(name for name in places if (anchor, name) in self.steady)
        for name, place in (pair for pair in places.items() if pair[0] not in steady):
            operand, cuts = anchor.operands[place], storing.cuts_for(core, core.operands[name].shape)
            if operand in self.inlined or in_place.source(operand, self.readers, cuts.issuperset):
                sweep, terms = self._sweep([operand] * (operand in self.inlined), [operand], cuts)
                prologues.append((name, sweep))
                all_terms += terms
                computed.add(place)
            elif isinstance(operand.op, Captured) and self._is_packed_once(operand, core):
                constants[name] = operand.op.array
                computed.add(place)
        leaves, stacks, offsets = self._in_stacks(anchor.operands, core)
        operands = [operand for place, operand in enumerate(leaves) if place not in computed]
        epilogue = None
        if members:
            own = results.pop("result")
            roots = [node for node in (own, *members) if node in self.read_from_memory]
            epilogue, (_, *epilogue_terms) = self._sweep(
                members, roots, storing.cuts_for(core, core.result.shape), own
            )
            all_terms += epilogue_terms
            results |= self._results(epilogue, roots)
        whole = Fused(core, tuple(prologues), epilogue, tuple(constants), steady, tuple(stacks.items()))
        problem = core if whole == Fused(core) else whole
        operands += all_terms + offsets
        return Kernel(anchor.op.name, anchor.scope, problem, operands, results, list(constants.values()))

    def _in_stacks(
        self, given: Sequence[Node], core: Product | Pool
    ) -> tuple[list[Node], dict[str, Quantized[Array]], list[Node]]:
        """The leaves, with a stack's codes and scales for one layer's. Then those stacks, and the offsets."""
        leaves, stacks, offsets, place = list(given), {}, [], 0
        for name, operand in (
            core.operands.items() if isinstance(core, Product) and not core.form.windows else ()
        ):
            if isinstance(operand, Quantized):
                found = [in_place.stretch(node, self.readers) for node in given[place : place + 2]]
                arrays = [array for array, _ in found]
                if arrays != leaves[place : place + 2]:
                    codes, scales = (Array((array.size,), array.dtype) for array in arrays)
                    stacks[name], leaves[place : place + 2] = (
                        Quantized(codes, scales, operand.quantization),
                        arrays,
                    )
                    offsets += [offset for _, offset in found]
            place += len(jax.tree.leaves(operand))
        return leaves, stacks, offsets

    def _is_packed_once(self, captured: Node, reader: Problem) -> bool:
        return isinstance(reader, Product) and len(self.readers[captured]) <= storing.MOST_COPIES

    def _sweep(
        self, members: Sequence[Node], roots: Sequence[Node], cuts: Cuts | None = None, *sums: Node
    ) -> tuple[Sweep, list[Node]]:
        """The sweep that evaluates the members and gives the roots, and its operands.

        In an anchor it may have only certain `cuts`, and in its epilogue the anchor's `sums` come first.
        """
        steps, leaves = grouping.expanded(members, self.inlined)
        leaves = [*map(_whole, sums if members else roots), *leaves]
        leaves = [leaf for leaf in dict.fromkeys(leaves) if not isinstance(leaf[0].op, Constant)]
        maps = {node: node.op for node in steps if isinstance(node.op, Map)}
        numbers = {leaf: number for number, leaf in enumerate([*leaves, *map(_whole, maps)])}

        def source(leaf: Leaf) -> Source:
            return leaf[0].op.scalar if isinstance(leaf[0].op, Constant) else numbers[leaf]

        lines = [
            Step(op.operation, tuple(map(source, storing.broadcast_operands(node))))
            for node, op in maps.items()
        ]
        swept = [root.operands[0] if isinstance(root.op, Reduction | Put) else root for root in roots]
        # An anchor's sums come straight from its registers.
        rounded = [numbers[_whole(node)] for node in (*sums, *filter(self._is_rounded, maps))]
        formula = Formula(tuple(lines), tuple(numbers[_whole(node)] for node in swept), tuple(rounded))
        outputs = tuple(
            Output(root.op.kind, node.dtype, root.op.broadcast)
            if isinstance(root.op, Reduction)
            else Output("store", node.dtype, Strided.whole(node.size), _target(root, roots))
            for root, node in zip(roots, swept, strict=True)
        )
        sweep = Sweep(formula, tuple(Term.of(node.dtype, broadcast) for node, broadcast in leaves), outputs)
        sweep, operands = in_place.reading(sweep, [node for node, _ in leaves], self.readers, cuts)
        for number, (root, output) in enumerate(zip(roots, outputs, strict=True)):
            operands += root.operands[1:] if output.target and output.target.home == number else ()
        return sweep, operands

    def _is_rounded(self, node: Node) -> bool:
        """Whether a product must be rounded, since it has several readers or is stored. All get one value."""
        return node.may_contract and (node not in self.inlined or len(self.readers[node]) > 1)

    def _results(self, sweep: Sweep, roots: Sequence[Node]) -> Iterator[tuple[str, Node]]:
        for i, (output, root) in enumerate(zip(sweep.sinks, roots, strict=True)):
            yield from (
                self._picks(root, output.names(i))
                if output.kind == "moments"
                else [(output.names(output.target.home if output.target else i)[0], root)]
            )

    def _picks(self, node: Node, names: Sequence[str]) -> Iterator[tuple[str, Node]]:
        for pick in self.readers[node]:
            assert pick and isinstance(pick.op, Pick)
            yield names[pick.op.number], pick
