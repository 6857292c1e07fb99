"""`QuantizedArray`: its leaves, and what people expect of an array."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import GetAttrKey
from jax.typing import DTypeLike

from cubek_jax.primitives import quantized
from pallas_kernels.problems import Quantized
from pallas_kernels.problems.geometry import cdiv
from pallas_kernels.problems.quantization import KINDS, Quantization
from pallas_kernels.support.compat import hooks, traces


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedArray:
    """An array as packed codes and their scales, made by `quantize` or `quantize_tree`.

    `matmul`, `conv`, `@` and `q[rows]` read the codes, and `q.T` copies none. `jnp.asarray` and the other
    functions of `jax.numpy` take its floats. It is a constant under differentiation, and a pytree that can be
    sliced, stacked and mapped along the axes before its last two.

    Attributes:
      values: the codes, `8 / bits` to a uint8 along the last axis.
      scales: the array's shape with one entry for each block along the quantized axis. With no blocks it is
        a scalar, which a stack of matrices repeats as `[*batch, 1, 1]`, so that both leaves slice alike.
    """

    values: jax.Array
    scales: jax.Array
    quantization: Quantization = dataclasses.field(metadata={"static": True})

    is_transposed = False  # If so, the leaves and `quantization` are those of `self.mT`.
    __iter__ = None  # Python would count on `__getitem__` to raise, where JAX clamps.
    __array_priority__ = 100  # NumPy's `@` then defers to `__rmatmul__`.
    # `matmul.py` gives it these, as `jax.numpy` gives arrays theirs.
    __matmul__: ClassVar[Callable[..., jax.Array]]
    __rmatmul__: ClassVar[Callable[..., jax.Array]]

    def __post_init__(self) -> None:
        if type(self) is QuantizedArray and KINDS[self.kind].mantissa is not None:
            object.__setattr__(self, "__class__", _Labelled)

    def __setstate__(self, state: dict[str, object]) -> None:
        """Unpickles, and gives each matrix of a stack a scale: the first release stored one scalar."""
        vars(self).update(state)
        if isinstance(self.scales, jax.Array | np.ndarray):
            vars(self)["scales"] = for_each_matrix(self.scales, self.values.shape)
        self.__post_init__()

    @property
    def shape(self) -> tuple[int, ...]:
        stored = (*self.values.shape[:-1], self.quantization.columns)
        return (*stored[:-2], *stored[:-3:-1]) if self.is_transposed else stored

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the codes and the scales take."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in (self.values, self.scales))

    @property
    def dtype(self) -> np.dtype:
        return self.quantization.dtype

    @property
    def kind(self) -> str:
        return self.quantization.kind

    @property
    def block_size(self) -> int | None:
        return self.quantization.block_size

    @property
    def mT(self) -> "QuantizedArray":
        """The array with its last two axes swapped. It shares the leaves."""
        if self.ndim < 2:
            raise ValueError(f"a transposed QuantizedArray needs its last two axes, unlike {self.shape}")
        fields = self.values, self.scales, self.quantization
        return QuantizedArray(*fields) if self.is_transposed else _Transposed(*fields)

    @property
    def T(self) -> "QuantizedArray":
        """The array with its axes reversed. The codes are copied only if there are more than two axes."""
        if self.ndim <= 2:
            return self.mT if self.ndim == 2 else self
        transposed = quantized.transposed(as_operand(self), range(self.ndim)[::-1])
        return QuantizedArray(transposed.codes, transposed.scales, transposed.quantization)

    def dequantize(self) -> jax.Array:
        """The array that the codes stand for, with the original shape and dtype."""
        floats = quantized.dequantize(checked_leaves(self))
        return floats.mT if self.is_transposed else floats

    @property
    def __jax_array__(self) -> Callable[[], jax.Array]:
        if hooks.is_asked_by_matmul_operator():
            raise AttributeError("`@` reads the codes, through `__rmatmul__`")
        return self.dequantize

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.dequantize(), dtype, copy=copy)

    def __getitem__(self, index: object) -> jax.Array:
        """Indexes the floats. Where only the first axis is indexed, only those rows are dequantized."""
        first, *others = index if isinstance(index, tuple) and index else [index]
        is_one_axis = isinstance(first, int | np.integer | slice) or (
            isinstance(first, jax.Array | np.ndarray) and first.dtype != bool
        )
        are_whole = all(
            other is ... or (isinstance(other, slice) and other == slice(None)) for other in others
        )
        if not (is_one_axis and are_whole and len(others) < self.ndim):
            return self.dequantize()[index]
        return _rows(self, jnp.arange(self.shape[0], dtype=np.int32)[first])


@jax.tree_util.register_pytree_with_keys_class
class _Labelled(QuantizedArray):
    """An array whose pytree names its kind, since float codes would fit the leaves of integer ones as wide.

    A third child holds no leaf, and its key says what they are. Orbax stores the keys, and compares them.
    """

    empty: object = ()  # Orbax puts notes of its own here, as it does in a leaf's place.

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, object]], Quantization]:
        label = f"{self.kind}_transposed" if self.is_transposed else self.kind
        children = {"values": self.values, "scales": self.scales, label: self.empty}
        return [(GetAttrKey(name), child) for name, child in children.items()], self.quantization

    @classmethod
    def tree_unflatten(cls, quantization: Quantization, children: Sequence[jax.Array]) -> "_Labelled":
        array = cls(children[0], children[1], quantization)
        vars(array)["empty"] = children[2]
        return array


@jax.tree_util.register_pytree_with_keys_class
class _Transposed(_Labelled):
    is_transposed = True


@jax.jit
@traces.own_settings()
def _rows(x: QuantizedArray, positions: jax.Array) -> jax.Array:
    def select(array: jax.Array, axis: int) -> jax.Array:
        return jnp.take(array, positions.ravel(), axis, mode="clip")

    axis = int(x.is_transposed and x.ndim == 2)
    floats = quantized.dequantize(quantized.selected(checked_leaves(x), axis, select))
    return (floats.mT if x.is_transposed else floats).reshape(*positions.shape, *x.shape[1:])


def for_each_matrix(scales: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(scales, (*shape[:-2], 1, 1)) if len(shape) > 2 and not scales.shape else scales


def as_operand(x: QuantizedArray) -> Quantized[jax.Array]:
    """`x` as a pass's operand. If it is transposed, its codes are copied into the order of its shape."""
    order = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2] if x.is_transposed else range(x.ndim)
    return quantized.transposed(checked_leaves(x), order)


def checked_leaves(x: QuantizedArray) -> Quantized[jax.Array]:
    """The leaves as stored, with scales of the array's rank. Raises if slicing or stacking broke them."""
    x = x.mT if x.is_transposed else x
    quantization = dataclasses.replace(x.quantization, dtype=jax.dtypes.canonicalize_dtype(x.dtype))
    scales = jnp.asarray(x.scales)
    if quantization.block_size is None:
        if scales.ndim > x.ndim and scales.shape[-2:] == (1, 1):
            # Only the values were sliced. That has a meaning if the scales are copies of one.
            first = scales[(0,) * (scales.ndim - x.ndim)]
            scales = jnp.where((scales == first.reshape(-1)[0]).all(), first, np.nan)
        scales = jnp.expand_dims(scales, range(scales.ndim, x.ndim))
        allowed: list[tuple[int, ...]] = [(1, size) for size in x.shape]
    else:
        blocks = {x.ndim + quantization.axis: quantization.block_size}
        quantization = (
            dataclasses.replace(quantization, axis=-1)
            if quantization.block_size == 1 and quantization.axis < -x.ndim
            else quantization
        )
        allowed = [(cdiv(size, blocks.get(axis, 1)),) for axis, size in enumerate(x.shape)]
    is_packed = x.values.dtype == np.uint8 and x.values.shape[-1:] == (
        cdiv(quantization.columns, quantization.per_byte),
    )
    fits = scales.ndim == x.ndim >= -quantization.axis and all(map(operator.contains, allowed, scales.shape))
    if not (is_packed and fits):
        raise ValueError(
            f"the values {x.values.dtype}{list(x.values.shape)} and scales {list(x.scales.shape)} of a "
            f"QuantizedArray do not fit {quantization}; restore them into the kind that was saved, and "
            "slice, stack or map only leading axes along which no block lies"
        )
    return Quantized(x.values, lax.stop_gradient(scales), quantization)
