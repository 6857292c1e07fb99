"""What `explain` prints: a whole program on one screen."""

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Fused, Sweep, leaves

_COLUMNS = 100
# With the totals and the headings, these fit a screen of 40 lines.
_KERNEL_ROWS, _XLA_ROWS = 20, 8


class Work(NamedTuple):
    """One kernel, or one equation that XLA runs. A `scan` multiplies the two amounts.

    Attributes:
      layer: the names that the program gave to the code round it.
      flops: those of products and windows.
      nbytes: what it reads from memory and writes there.
      why: for XLA's, the reason.
    """

    op: str
    layer: str
    flops: int
    nbytes: int
    plan: Plan | None = None
    why: str = ""


def summary(works: Sequence[Work], unfused: Sequence[str]) -> str:
    ours, theirs = [work for work in works if not work.why], [work for work in works if work.why]
    distinct = {work.plan.problem for work in ours if work.plan}
    lines = [f"Kernels: {len(ours)}, of which {len(distinct)} distinct."]
    for title, unit, amount in (("Products", "FLOP", _flops), ("Memory", "B moved", _nbytes)):
        if total := amount(works):
            share = amount(ours) / total
            lines.append(f"{title}: {_rounded(total)}{unit}, {share:.1%} ours and {1 - share:.1%} XLA's.")
    lines += [f"Sharded and not fused: {reason}." for reason in dict.fromkeys(unfused)][:_XLA_ROWS]
    if ours:
        groups = _grouped(ours, lambda work: (_kind_of(work), work.op))
        rows = [(_name(group), group[0].op, _fusing(group)) for group in groups]
        lines += _section(("layers", "op", "fused in"), rows, groups, _KERNEL_ROWS)
    if theirs:
        groups = _grouped(theirs, lambda work: (work.op, work.why))
        reasons = [(group[0].op, group[0].why) for group in groups]
        lines += _section(("left to XLA", "why"), reasons, groups, _XLA_ROWS)
    return "\n".join([*lines, "", "`.table()` lists each kernel with its shapes and its blueprint."])


def _flops(works: Iterable[Work]) -> int:
    return sum(work.flops for work in works)


def _nbytes(works: Iterable[Work]) -> int:
    return sum(work.nbytes for work in works)


def _rounded(amount: float) -> str:
    prefix = min((len(str(int(amount))) - 1) // 3, 5)
    scaled = amount / 1000**prefix
    return f"{scaled:.{int(prefix > 0 and scaled < 100)}f} {' kMGTP'[prefix].strip()}"


def _grouped(works: Sequence[Work], key: Callable[[Work], Hashable]) -> list[list[Work]]:
    """Groups `works` by `key`, the largest group first, by its shares of the FLOPs and of the bytes."""
    groups = collections.defaultdict(list)
    for work in works:
        groups[key(work)].append(work)
    flops, nbytes = _flops(works) or 1, _nbytes(works) or 1
    return sorted(groups.values(), key=lambda group: -_flops(group) / flops - _nbytes(group) / nbytes)


def _kind_of(work: Work) -> str:
    """The layer's name with `*` for its numbers, so that like layers, such as block2a and block3b, match."""
    return re.sub(r"\d+([a-z](?![a-z]))?", "*", work.layer)


def _name(group: Sequence[Work]) -> str:
    """A group's label: its layer's name, or its layers' pattern, or for unnamed code its shapes."""
    first = group[0]
    if first.layer:
        return first.layer if len({work.layer for work in group}) == 1 else _kind_of(first)
    problems = [(work.plan.core or work.plan).problem for work in group if work.plan]
    shapes = {" ".join(map(str, leaves(problem.operands)[:2])).replace("float", "f") for problem in problems}
    return shapes.pop() if len(shapes) == 1 else f"{len(shapes)} shapes"


def _fusing(group: Sequence[Work]) -> str:
    problems = [work.plan.problem for work in group if work.plan]
    fused = [problem for problem in problems if isinstance(problem, Fused)]
    epilogues = [problem.tail for problem in fused if problem.tail]
    sweeps = epilogues + [problem for problem in problems if isinstance(problem, Sweep)]
    parts = {
        "load": any(problem.heads for problem in fused),
        "store": any(epilogue.formula.steps for epilogue in epilogues),
        "sums": any(output.kind != "store" for sweep in sweeps for output in sweep.sinks),
    }
    return " ".join(part for part, is_there in parts.items() if is_there) or "-"


def _section(
    titles: Sequence[str], rows: Sequence[Sequence[str]], groups: Sequence[Sequence[Work]], most: int
) -> list[str]:
    """A table of at `most` so many rows."""
    if len(rows) > most:
        rows = [*rows[: most - 1], [f"{len(rows) - most + 1} more kinds", *[""] * (len(titles) - 1)]]
        groups = [*groups[: most - 1], [work for group in groups[most - 1 :] for work in group]]
    amounts = [f"{'calls':>5} {'FLOP':>7} {'bytes':>7}"]
    amounts += [
        f"{len(group):5} {_rounded(_flops(group)):>7} {_rounded(_nbytes(group)):>7}" for group in groups
    ]
    return ["", *aligned([titles, *rows], amounts)]


def aligned(cells: Sequence[Sequence[str]], amounts: Sequence[str]) -> list[str]:
    """Rows of words, each before its amounts. The first column gives way if the lines would be too long."""
    widths = [min(max(map(len, column)), _COLUMNS // 2) for column in zip(*cells, strict=True)]
    widths[0] = min(widths[0], _COLUMNS - max(map(len, amounts)) - sum(widths[1:]) - 2 * len(widths))
    return [
        "  ".join([*map(_fitted, row, widths), amount]) for row, amount in zip(cells, amounts, strict=True)
    ]


def _fitted(text: str, width: int) -> str:
    """Pads or cuts `text` to `width`. It cuts the middle, as a name has both the model and the layer."""
    kept = (width - len("...")) // 2
    return (text if len(text) <= width else f"{text[:kept]}...{text[-kept:]}").ljust(width)
