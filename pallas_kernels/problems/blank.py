"""An array that a loop is about to fill."""

import dataclasses

from pallas_kernels.problems.arrays import Array


@dataclasses.dataclass(frozen=True)
class Blank:
    """An array of unspecified values. Its `number` keeps XLA from taking it for another, and copying that."""

    array: Array
    number: int

    @property
    def operands(self) -> dict[str, Array]:
        return {}

    @property
    def results(self) -> dict[str, Array]:
        return {"result": self.array}
