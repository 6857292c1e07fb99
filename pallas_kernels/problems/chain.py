"""Products in a row, with the work between them: attention, an MLP's hidden layer, a classifier's loss.

What passes between them is a matrix of rows by columns, for each place on any outer axes. Its rows never
meet, except in a last sum. So a kernel can take a block of rows through all the steps, and store none of it.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from pallas_kernels.problems.arrays import Array
from pallas_kernels.problems.formula import Operation, Source
from pallas_kernels.problems.geometry import MAX_AXIS
from pallas_kernels.problems.strided import Shape, Strided
from pallas_kernels.problems.sweep import Term, operands_of

# The last three axes of every view in a chain. Depth is the further axis of a product's other arrays.
ROWS, COLUMNS, DEPTH = -3, -2, -1
# Within these, the sums stay accurate in two levels, and a matrix in scratch has int32 indices.
_MOST_COLUMNS, _DEEPEST, _LARGEST_FACTOR = 2**19, 2**16, 2**29


@dataclasses.dataclass(frozen=True)
class Read:
    """A term's elements, which may vary along the rows and along the columns."""

    term: int
    by_rows: bool
    by_columns: bool
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Expand:
    """The product of two terms, `[rows, depth]` and `[columns, depth]`, along the depth.

    `parts` is as in a `Product`.
    """

    rows: int
    columns: int
    dtype: np.dtype
    parts: int = 0


@dataclasses.dataclass(frozen=True)
class Apply:
    """An elementwise operation. Unless it `is_rounded`, it may be contracted with an addition."""

    operation: Operation
    sources: tuple[Source, ...]
    dtype: np.dtype
    is_rounded: bool = False


@dataclasses.dataclass(frozen=True)
class Reduce:
    """A reduction along the columns, which leaves one value for each row."""

    kind: Literal["sum", "max", "min"]
    source: int
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Contract:
    """The product of a step and a term, along the rows or the columns. It can only be an output."""

    source: int
    term: int
    axis: int
    dtype: np.dtype
    parts: int = 0


Step = Read | Expand | Apply | Reduce | Contract


def sources_of(step: Step) -> list[int]:
    """The numbers of the steps that a step reads."""
    if isinstance(step, Apply):
        return [source for source in step.sources if isinstance(source, int)]
    return [step.source] if isinstance(step, Reduce | Contract) else []


def by_columns(steps: Sequence[Step]) -> list[bool]:
    """For each step, whether it has a value for each column of each row."""
    found: list[bool] = []
    for step in steps:
        if isinstance(step, Apply):
            found.append(any(found[source] for source in sources_of(step)))
        else:
            found.append(isinstance(step, Expand) or (isinstance(step, Read) and step.by_columns))
    return found


class Output(NamedTuple):
    """A step that is stored, as a dense view. A product is summed along the outer axes that this lacks."""

    step: int
    dtype: np.dtype
    view: Strided


@dataclasses.dataclass(frozen=True)
class Chain:
    """Steps, each of which reads earlier ones by number, over `[*outer, rows, columns]`.

    Attributes:
      accumulator: the dtype in which all its products are summed.
    """

    shape: Shape
    terms: tuple[Term, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]
    accumulator: np.dtype

    @property
    def operands(self) -> dict[str, Array]:
        return operands_of(self.terms)

    @property
    def results(self) -> dict[str, Array]:
        return {f"output{i}": Array((each.view.count,), each.dtype) for i, each in enumerate(self.outputs)}

    @property
    def depths(self) -> dict[int, int]:
        """The depth of each product, by its number among the steps."""
        return {
            number: self.terms[step.columns if isinstance(step, Expand) else step.term].view.shape[DEPTH]
            for number, step in enumerate(self.steps)
            if isinstance(step, Expand | Contract)
        }

    @property
    def term_axes(self) -> dict[int, tuple[int, ...]]:
        """For each term by number, the axes that it has beside the outer ones."""
        axes: dict[int, tuple[int, ...]] = {}
        for step in self.steps:
            if isinstance(step, Read):
                axes[step.term] = (ROWS,) * step.by_rows + (COLUMNS,) * step.by_columns
            elif isinstance(step, Expand):
                axes |= {step.rows: (ROWS, DEPTH), step.columns: (COLUMNS, DEPTH)}
            elif isinstance(step, Contract):
                axes[step.term] = step.axis, DEPTH
        return axes

    def axes_of(self, number: int) -> tuple[int, ...]:
        """The axes that a step has beside the outer ones, if it is stored."""
        if isinstance(step := self.steps[number], Contract):
            return ROWS if step.axis == COLUMNS else COLUMNS, DEPTH
        return (ROWS, COLUMNS) if by_columns(self.steps)[number] else (ROWS,)

    @property
    def is_too_large(self) -> bool:
        columns, depth = self.shape[-1], max(self.depths.values(), default=1)
        return (
            columns > _MOST_COLUMNS
            or depth > _DEEPEST
            or columns * depth > _LARGEST_FACTOR
            or max(self.shape) > MAX_AXIS
        )

    @property
    def products(self) -> int:
        """The number of multiplications in its products, including those that a mask would spare."""
        return math.prod(self.shape) * sum(self.depths.values())
