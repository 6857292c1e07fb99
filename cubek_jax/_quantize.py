"""`quantize` and `QuantizedArray`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from cubek_jax import _arguments
from pallas_kernels.geometry import cdiv
from pallas_kernels.quantization import KINDS, Quantization

_FLOATS = ("float32", "float64", "bfloat16", "float16")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedArray:
    """An array as packed codes and their scales, made by `quantize`, for `matmul`.

    It is a pytree, and a constant under differentiation.

    Attributes:
      values: the codes, `8 / bits` to a uint8 along the last axis.
      scales: a scalar, or the array's shape with one entry for each block along the quantized axis.
    """

    values: jax.Array
    scales: jax.Array
    quantization: Quantization = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], self.quantization.columns)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.quantization.dtype

    @property
    def kind(self) -> str:
        return self.quantization.kind

    @property
    def block_size(self) -> int | None:
        return self.quantization.block_size

    @jax.jit
    def dequantize(self) -> jax.Array:
        """The array that the codes stand for, with the original shape and dtype."""
        return self.quantization.dequantize(self.values, ranked_scales(self))


def ranked_scales(x: QuantizedArray) -> jax.Array:
    """The scales with the array's rank. The leaves may be stacked or sliced, if they still match."""
    q, scales = x.quantization, jnp.expand_dims(x.scales, range(x.scales.ndim, x.ndim))
    if q.block_size is None:
        expected = [*x.shape[: min(x.scales.ndim, x.ndim - 1)], *[1] * max(x.ndim - x.scales.ndim, 1)]
    else:
        expected = [
            cdiv(size, q.block_size) if i - x.ndim == q.axis else size for i, size in enumerate(x.shape)
        ]
    packed = x.values.dtype == np.uint8 and x.values.shape[-1:] == (cdiv(q.columns, q.per_byte),)
    if not packed or list(scales.shape) != expected or q.axis < -x.ndim:
        raise ValueError(
            f"the values {x.values.dtype}{list(x.values.shape)} and scales {list(x.scales.shape)} of a "
            f"QuantizedArray do not fit {q}; map or slice only leading axes that have their own scales"
        )
    return lax.stop_gradient(scales)


def quantize(
    x: ArrayLike,
    kind: Any,
    *,
    block_size: int | None = None,
    axis: int = -1,
    scale_dtype: DTypeLike = jnp.float32,
) -> QuantizedArray:
    """Quantizes symmetrically: each block's largest magnitude maps to the kind's largest number.

    Args:
      x: floats, with at least one axis.
      kind: "int8", "int4", "int2", "float8_e4m3fn", "float8_e5m2" or "float4_e2m1fn", or that dtype.
      block_size: the elements along `axis` that share a scale; the last block may be short. None gives the
        whole array one scale.
      axis: the axis along which the blocks lie.
      scale_dtype: f32, f64, bf16 or f16.

    Example:
      >>> w = ck.quantize(jnp.ones((128, 32)), "int4", block_size=64, axis=0)
      >>> w.values.shape, w.scales.shape, ck.matmul(jnp.ones((1, 128)), w).shape
      ((128, 16), (2, 32), (1, 32))
    """
    x = _arguments.array("x", x)
    name = getattr(kind, "__name__", None) or str(kind)
    if name not in KINDS:
        raise ValueError(f"kind must be one of {tuple(KINDS)}, not {kind!r}")
    if x.dtype.name not in _FLOATS:
        raise TypeError(f"x must be one of {_FLOATS}, not {x.dtype}; cast it")
    if (getattr(scale_dtype, "__name__", None) or str(scale_dtype)) not in _FLOATS:
        raise TypeError(f"scale_dtype must be one of {_FLOATS}, not {scale_dtype!r}")
    axis = _arguments.integer("axis", axis, least=None)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis={axis} is not an axis of x, which has shape {x.shape}")
    if block_size is not None:
        block_size = min(_arguments.integer("block_size", block_size, least=1), max(x.shape[axis], 1))
    axis = -1 if block_size is None else axis % x.ndim - x.ndim
    quantization = Quantization(name, block_size, axis, x.shape[-1], x.dtype)
    return _quantize(x, quantization, jax.dtypes.canonicalize_dtype(scale_dtype))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(x: jax.Array, q: Quantization, scale_dtype: np.dtype) -> QuantizedArray:
    x = lax.stop_gradient(x).astype(q.working_dtype)
    if q.block_size is None:
        largest = abs(x).max(initial=0)
    else:
        sizes = jnp.moveaxis(abs(x), q.axis, -1)
        *others, length = sizes.shape
        sizes = jnp.pad(sizes, [(0, 0)] * len(others) + [(0, -length % q.block_size)])
        largest = jnp.moveaxis(
            sizes.reshape(*others, cdiv(length, q.block_size), q.block_size).max(-1), -1, q.axis
        )
    scales = largest / KINDS[q.kind].largest
    limits = jnp.finfo(min(scale_dtype, x.dtype, key=lambda dtype: dtype.itemsize))
    least = float(limits.tiny)
    if scale_dtype == np.float16:
        # Its subnormals are coarse, and a scale that rounded down would clip the block.
        least = float(limits.smallest_subnormal)
        scales = jnp.where(scales < float(limits.tiny), jnp.ceil(scales / least) * least, scales)
    # A scale that rounded up must not take the largest code past the array's own range.
    most = min(float(limits.max), float(jnp.finfo(q.dtype).max) / KINDS[q.kind].largest * (1 - 2**-8))
    kept = jnp.clip(scales, least, most)
    scales = jnp.where((largest > 0) & jnp.isfinite(largest), kept, scales).astype(scale_dtype)
    return QuantizedArray(q.encode(x / q.spread(scales, x.shape).astype(x.dtype)), scales, q)
