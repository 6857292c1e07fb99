"""The operands and results of a pass, as pytrees by name.

One structure serves every layer. Its leaves are `Array`s in a problem, JAX arrays in a call, and refs inside
a kernel:

    {"x": leaf, "w": Quantized(codes=leaf, scales=leaf), "bias": leaf}
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Generic, Protocol, TypeVar

import jax
import numpy as np

from pallas_kernels.problems.quantization import Quantization


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


@dataclasses.dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    dtype: np.dtype

    @staticmethod
    def like(other: Shaped) -> "Array":
        return Array(tuple(other.shape), other.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


Leaf = TypeVar("Leaf", bound=Shaped, covariant=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized(Generic[Leaf]):
    """An operand that is stored as codes and scales, both of its own rank. It is never differentiated."""

    codes: Leaf
    scales: Leaf
    quantization: Quantization = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.quantization.columns)

    @property
    def dtype(self) -> np.dtype:
        return self.quantization.dtype

    @property
    def sharing(self) -> tuple[int, int]:
        """How many neighbours share a scale along each of the last two axes, which is 0 for all of them."""
        counts, stored = self.scales.shape, self.quantization
        lines, columns = (
            0 if counts[axis] == 1 else (axis == stored.axis and stored.block_size) or 1 for axis in (-2, -1)
        )
        return lines, columns


Operands = Mapping[str, Leaf | Quantized[Leaf]]
Results = dict[str, jax.Array]


def plain(operand: Leaf | Quantized[Leaf]) -> Leaf:
    """The operand as an array, asserting that it is not quantized."""
    assert not isinstance(operand, Quantized)
    return operand


def leaves(operands: Operands[Leaf]) -> list[Leaf]:
    """The operands' leaves, in the order of the operands. JAX would sort them by name."""
    return jax.tree.leaves(list(operands.values()))


def described(operands: Operands[Shaped]) -> Operands[Array]:
    return {name: jax.tree.map(Array.like, operand) for name, operand in operands.items()}
