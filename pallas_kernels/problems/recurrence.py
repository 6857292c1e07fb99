"""A whole loop whose rows never meet: a recurrent cell, a solver's step, a simulation.

Each value of its body is some features for each row. So a thread can take its own rows through all the turns.
"""

import dataclasses
from typing import Literal

import numpy as np

from pallas_kernels.problems.arrays import Array
from pallas_kernels.problems.formula import Operation, Source


@dataclasses.dataclass(frozen=True)
class Value:
    """A step of the body, with `width` features. An operation broadcasts a source that has only one."""

    width: int
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Read(Value):
    """An operand of `[turns, rows, width]`. It may have one turn for all, and one row for all."""

    operand: int
    by_turns: bool
    by_rows: bool


@dataclasses.dataclass(frozen=True)
class Carried(Value):
    """What the turn before left in a carry."""

    carry: int


@dataclasses.dataclass(frozen=True)
class Apply(Value):
    """An elementwise operation."""

    operation: Operation
    sources: tuple[Source, ...]


@dataclasses.dataclass(frozen=True)
class Part(Value):
    """A source's features from `start` on."""

    source: int
    start: int


@dataclasses.dataclass(frozen=True)
class Join(Value):
    """The features of all the sources, one after another."""

    sources: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Reduce(Value):
    """A reduction of all a source's features."""

    kind: Literal["sum", "max", "min"]
    source: int


@dataclasses.dataclass(frozen=True)
class Multiply(Value):
    """The product of a source, which is no `Read` or part of one, with an operand of `[its width, width]`.

    `parts` is as in a `Product`.
    """

    source: int
    operand: int
    parts: int = 0


def sources_of(step: Value) -> list[int]:
    """The numbers of the steps that a step reads."""
    if isinstance(step, Apply | Join):
        return [source for source in step.sources if isinstance(source, int)]
    return [step.source] if isinstance(step, Part | Reduce | Multiply) else []


@dataclasses.dataclass(frozen=True)
class Body:
    """Steps that read earlier ones by number, with those that are `carried` on, and those `stacked`."""

    steps: tuple[Value, ...]
    carried: tuple[int, ...]
    stacked: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """A body that runs so many `turns` on its rows. Its operands are the first carries, and then `arrays`.

    If it `is_conditional`, it runs instead for as long as its first carry, a boolean, holds in any row.
    A turn must then leave the other rows as they are.
    """

    body: Body
    arrays: tuple[Array, ...]
    turns: int
    rows: int
    is_reversed: bool
    is_conditional: bool = False

    @property
    def operands(self) -> dict[str, Array]:
        first = {f"first{i}": self._array(step) for i, step in enumerate(self.body.carried)}
        return first | {f"operand{i}": array for i, array in enumerate(self.arrays)}

    @property
    def results(self) -> dict[str, Array]:
        last = {f"last{i}": self._array(step) for i, step in enumerate(self.body.carried)}
        return last | {
            f"stacked{i}": self._array(step, self.turns) for i, step in enumerate(self.body.stacked)
        }

    @property
    def weights(self) -> dict[int, Array]:
        """The operands that it multiplies by, by number."""
        return {
            step.operand: self.arrays[step.operand] for step in self.body.steps if isinstance(step, Multiply)
        }

    @property
    def products(self) -> int:
        """The number of multiplications in its products."""
        sizes = (self.arrays[step.operand].size for step in self.body.steps if isinstance(step, Multiply))
        return self.turns * self.rows * sum(sizes)

    def _array(self, number: int, *turns: int) -> Array:
        return Array((*turns, self.rows, self.body.steps[number].width), self.body.steps[number].dtype)
