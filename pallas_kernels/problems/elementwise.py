"""An elementwise function of a few arrays, such as the derivative of an epilogue."""

import dataclasses
import functools

import jax
import numpy as np

from pallas_kernels.problems.arrays import Array, Operands, Results, plain
from pallas_kernels.problems.epilogue import Epilogue, on_scalars
from pallas_kernels.problems.formula import Formula


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """`function` of arrays of one shape, rounded to `dtype`. `arrays` has one for each of its arguments."""

    function: Epilogue
    arrays: tuple[Array, ...]
    dtype: np.dtype

    @property
    def operands(self) -> dict[str, Array]:
        return {name: array for (name, _), array in zip(self.function.arguments, self.arrays, strict=True)}

    @property
    def result(self) -> Array:
        return Array(self.arrays[0].shape, self.dtype)

    @property
    def results(self) -> dict[str, Array]:
        return {"result": self.result}

    @functools.cached_property
    def formula(self) -> Formula:
        """The function, with the conversions before and after it."""
        return Formula.of(
            on_scalars(self.apply, {name: array.dtype for name, array in self.operands.items()})
        )

    def apply(self, operands: Operands[jax.Array]) -> Results:
        """Evaluates the function on the operands, in lax."""
        arrays = {name: plain(operand) for name, operand in operands.items()}
        return {"result": self.function(arrays).astype(self.dtype)}
