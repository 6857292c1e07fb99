"""Elementwise work that was found in a program, as plain data. Like layers have equal formulas."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.typing import ArrayLike

# The other primitives take a scalar beside arrays.
_TAKE_ONE_SHAPE = frozenset({"add_any", "select_n", "clamp", "fma", "fmuladd", "polynomial"})
_NEVER_PRODUCTS = frozenset({"add", "add_any", "sub", "max", "min", "select_n", "convert_element_type"})
# In vector instructions, roughly, where that is not 1. A division counts as the time that it takes.
_WORK = {
    **dict.fromkeys(("div", "sqrt", "rem", "round", "reduce_precision", "nextafter"), 8),
    **dict.fromkeys(("exp", "rsqrt"), 16),
    **dict.fromkeys(("expm1", "log", "logistic", "tanh"), 26),
    **dict.fromkeys(("erfc", "log1p"), 40),
    "erf": 60,
    **dict.fromkeys(("digamma", "erf_inv"), 250),
}


class Scalar(NamedTuple):
    """A constant, by its bytes, so that a NaN equals itself and -0.0 does not equal 0.0."""

    content: bytes
    dtype: np.dtype

    @staticmethod
    def of(value: object, dtype: np.dtype) -> "Scalar":
        return Scalar(np.asarray(value, dtype).tobytes(), dtype)

    @property
    def value(self) -> np.number:
        return np.frombuffer(self.content, self.dtype)[0]


class Operation(NamedTuple):
    """One of JAX's elementwise primitives, with its parameters."""

    primitive: core.Primitive
    parameters: tuple[tuple[str, object], ...] = ()

    @staticmethod
    def conversion(dtype: np.dtype) -> "Operation":
        return Operation(
            lax.convert_element_type_p, (("new_dtype", dtype), ("weak_type", False), ("sharding", None))
        )

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def work(self) -> int:
        return _WORK.get(self.name, 1)

    @property
    def may_contract(self) -> bool:
        """Whether its last instruction may be a multiplication, which an addition could then swallow."""
        return self.name not in _NEVER_PRODUCTS

    def __call__(self, operands: Sequence[ArrayLike], shape: tuple[int, ...]) -> jax.Array:
        """Each operand is a scalar, or has the rank of `shape`."""
        takes_scalars = self.name not in _TAKE_ONE_SHAPE and any(np.ndim(operand) for operand in operands)
        operands = [
            operand if takes_scalars and not np.ndim(operand) else _broadcast(operand, shape)
            for operand in operands
        ]
        return self.primitive.bind(*operands, **dict(self.parameters))


def _broadcast(array: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    return lax.broadcast_in_dim(array, shape, range(np.ndim(array)))


def rounded_in_xla(product: jax.Array) -> jax.Array:
    """XLA computes a value again in each loop that reads it, and in some contracts it with an addition.

    A select stops that in every version. A barrier does so only from jax 0.11 on.
    """
    return lax.select(product != product, lax.full_like(product, np.nan), product)


class Formula(NamedTuple):
    """A straight line of steps. Values are numbered: first the arguments, and then each step's result.

    An addition is contracted with a product that it reads, unless that is one of the `rounded` values. Those
    are the ones that anything else reads too, here or in another kernel, and must have the same bits there.
    """

    steps: tuple[tuple[Operation, tuple[int | Scalar, ...]], ...]
    results: tuple[int, ...]
    rounded: tuple[int, ...] = ()

    @property
    def work(self) -> int:
        return sum(operation.work for operation, _ in self.steps)

    def __call__(self, arguments: Sequence[jax.Array], shape: tuple[int, ...]) -> list[jax.Array]:
        """The results, of `shape`, to which the arguments broadcast."""
        values: list[jax.Array] = []

        def add(value: jax.Array) -> None:
            values.append(lax.optimization_barrier(value) if len(values) in self.rounded else value)

        for argument in arguments:
            add(argument)
        for operation, sources in self.steps:
            operands = [values[source] if isinstance(source, int) else source.value for source in sources]
            add(operation(operands, shape))
        return [_broadcast(values[result], shape) for result in self.results]
