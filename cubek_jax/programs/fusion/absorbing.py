"""What an anchor can do for nothing: pad its input, crop its result, transpose it, or leave out its taps.

Each rule changes nodes in place, and leaves every needed node's value as it was.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cubek_jax.programs.fusion.graph import Anchor, Constant, Graph, Map, Move, Node, Pick, Readers, Rearrange
from pallas_kernels.problems import Array, Pool, Product
from pallas_kernels.problems.geometry import Window
from pallas_kernels.problems.strided import Strided

Margins = list[tuple[int, int]]  # What is added before and after each axis.


def absorb(graph: Graph) -> None:
    readers = graph.readers()
    for node in readers:
        if isinstance(node.op, Anchor):
            if isinstance(node.op.problem, Pool):
                _drop_taps(node, node.op.name, node.op.problem, readers)
                _absorb_pool_padding(node)
            elif node.op.problem.form.windows:
                _absorb_padding(node, node.op.name, node.op.problem, readers)
            else:
                _absorb_transpose(node, node.op.name, node.op.problem, readers)


def _drop_taps(node: Node, name: str, problem: Pool, readers: Readers) -> None:
    if not any(reader and reader.op == Pick(1) for reader in readers[node]):
        node.op = Anchor(name, dataclasses.replace(problem, keeps_taps=False, selects_as_lax=False))


def _absorb_pool_padding(node: Node) -> None:
    """Moves zero padding into the windows of a sum pool, or of a max pool after a ReLU.

    Zeros change neither result. But they could win a tie, so the pool must not keep its taps.
    """
    assert isinstance(node.op, Anchor) and isinstance(node.op.problem, Pool)
    problem = node.op.problem
    padded, sliding = node.operands[0], [window for window in problem.windows if isinstance(window, Window)]
    if padded.op != Pick(0) or len(sliding) < len(problem.windows) or problem.keeps_taps:
        return
    padding = padded.operands[0]
    if not (narrower := _without_margins(problem.source, sliding, _margins(padding), padded.shape)):
        return
    source, windows = narrower
    all_hold_inputs = all(window.is_never_empty for window in windows)
    if problem.kind == "sum" or (
        problem.kind == "max" and all_hold_inputs and _is_rectified(padding.operands[0])
    ):
        node.op = Anchor(node.op.name, dataclasses.replace(problem, source=source, windows=windows))
        node.operands = padding.operands[:1]


def _is_rectified(node: Node) -> bool:
    is_maximum = isinstance(node.op, Map) and node.op.operation.name == "max"
    return is_maximum and any(
        isinstance(operand.op, Constant) and operand.op.scalar.value >= 0 for operand in node.operands
    )


def _sole_reader(node: Node | None, readers: Readers) -> Node | None:
    return readers[node][0] if node and len(readers[node]) == 1 else None


def _absorb_padding(node: Node, name: str, problem: Product, readers: Readers) -> None:
    """Zeros round `x` become the windows' padding, and so does what is cropped from its gradient."""
    if problem.slot != "x":
        padding = node.operands[0].operands[0] if node.operands[0].op == Pick(0) else None
        if padding and (narrower := _unpadded(problem, _margins(padding), node.operands[0].shape)):
            narrower = dataclasses.replace(narrower, multiplies_padding=True)
            node.op, node.operands = Anchor(name, narrower), (padding.operands[0], *node.operands[1:])
        return
    crop = _sole_reader(_sole_reader(node, readers), readers)
    if crop and isinstance(crop.op, Rearrange) and not problem.saved:
        margins = [(-low, -high) for low, high in _margins(crop)]
        if narrower := _unpadded(problem, margins, crop.op.shapes[0]):
            node.op = Anchor(name, narrower)
            for cropped in filter(None, readers[crop]):
                cropped.operands = (node,)


def _margins(node: Node) -> Margins:
    """The margins that a zero padding adds, or the negative ones of a slice. Other nodes have none."""
    if not isinstance(node.op, Rearrange):
        return []
    name, parameters = node.op.operation.name, dict[str, Any](node.op.operation.parameters)
    if name == "slice" and set(parameters["strides"] or ()) <= {1}:
        ends = zip(parameters["start_indices"], parameters["limit_indices"], node.op.shapes[0], strict=True)
        return [(-start, limit - size) for start, limit, size in ends]
    if name == "pad" and not any(gap for _, _, gap in parameters["padding_config"]):
        is_zero = isinstance(filler := node.operands[1].op, Constant) and filler.scalar.value == 0
        return [(int(low), int(high)) for low, high, _ in parameters["padding_config"]] if is_zero else []
    return []


def _unpadded(problem: Product, margins: Margins, shape: Sequence[int]) -> Product | None:
    """The product whose `x` lacks the margins that it has as an array of `shape`, if they are spatial."""
    if not (narrower := _without_margins(problem.array("x"), problem.form.windows, margins, shape)):
        return None
    return dataclasses.replace(
        problem, form=dataclasses.replace(problem.form, windows=narrower[1]), x=narrower[0]
    )


def _without_margins(
    x: Array, windows: Sequence[Window], margins: Margins, shape: Sequence[int]
) -> tuple[Array, tuple[Window, ...]] | None:
    """`x` without the margins, and the windows with them as padding. None if they are not spatial."""
    axes, own = ([i for i, size in enumerate(sizes) if size > 1] for sizes in (shape, x.shape))
    if not margins or [shape[i] for i in axes] != [x.shape[i] for i in own]:
        return None
    by_axis, first = (
        {place: margins[i] for i, place in zip(axes, own, strict=True)},
        len(x.shape) - len(windows) - 1,
    )
    spatial = [by_axis.get(first + i, (0, 0)) for i in range(len(windows))]
    if min(map(min, margins)) < 0 or sum(map(sum, spatial)) != sum(map(sum, margins)):
        return None
    wider = tuple(
        dataclasses.replace(
            window, size=window.size - low - high, low=window.low + low, high=window.high + high
        )
        for window, (low, high) in zip(windows, spatial, strict=True)
    )
    return Array((*x.shape[:first], *(window.size for window in wider), x.shape[-1]), x.dtype), wider


def _absorb_transpose(node: Node, name: str, problem: Product, readers: Readers) -> None:
    """Folds a transpose of a matmul's result into it. lax writes a dense layer's weight gradient so."""
    move = _sole_reader(_sole_reader(node, readers), readers)
    *instances, rows, columns = problem.y.shape
    is_plain = problem.slot == "y" and len(node.operands) == 2 and not problem.saved
    if move and is_plain and move.op == Move(Strided.dense([rows, columns]).taken([1, 0])):
        form = problem.form
        form = dataclasses.replace(form, transpose_x=not form.transpose_w, transpose_w=not form.transpose_x)
        y = Array((*instances, columns, rows), problem.y.dtype)
        node.op = Anchor(name, dataclasses.replace(problem, form=form, x=problem.w, w=problem.x, y=y))
        node.operands = node.operands[::-1]
        move.op, move.operands = Pick(0), (node,)
