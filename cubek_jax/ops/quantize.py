"""`quantize`: how codes and scales are chosen."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from cubek_jax.ops import arguments
from cubek_jax.ops.quantized_array import QuantizedArray, for_each_matrix
from pallas_kernels.problems import dtypes
from pallas_kernels.problems.geometry import cdiv
from pallas_kernels.problems.quantization import KINDS, Quantization
from pallas_kernels.support.compat import traces

_FLOATS = tuple(dtype.name for dtype in dtypes.FLOATS)
# What a search first maps a block's extreme to, as multiples of the lowest number. Past 1, it is clipped.
_REACHES = tuple(np.linspace(0.8, 1.15, 8))
_MOST_SLICES = 64  # More take long to compile.


def kind_name(kind: DTypeLike) -> str:
    name = getattr(kind, "__name__", None) or str(kind)
    if name not in KINDS:
        raise ValueError(f"kind must be one of {tuple(KINDS)}, not {kind!r}")
    return name


def quantize(
    x: ArrayLike,
    kind: DTypeLike,
    *,
    block_size: int | None = None,
    axis: int = -1,
    scale_dtype: DTypeLike = jnp.float32,
    search: bool = False,
) -> QuantizedArray:
    """Quantizes symmetrically: each block's largest magnitude maps to the kind's largest number.

    Args:
      x: floats, with at least one axis.
      kind: "int8", "int4", "int2", "float8_e4m3fn", "float8_e5m2" or "float4_e2m1fn", or that dtype.
      block_size: the elements along `axis` that share a scale; the last block may be short. None gives the
        whole array one scale.
      axis: the axis along which the blocks lie.
      scale_dtype: f32, f64, bf16 or f16.
      search: whether to try other scales, of either sign, and keep the one with the least squared error in
        each block. An integer's lowest code is then used too, so int4 has all 16.

    Example:
      >>> w = ck.quantize(jnp.ones((128, 32)), "int4", block_size=64, axis=0)
      >>> w.values.shape, w.scales.shape, ck.matmul(jnp.ones((1, 128)), w).shape
      ((128, 16), (2, 32), (1, 32))
    """
    x = arguments.array("x", x)
    name = kind_name(kind)
    if x.dtype.name not in _FLOATS:
        raise TypeError(f"x must be one of {_FLOATS}, not {x.dtype}; cast it")
    if (getattr(scale_dtype, "__name__", None) or str(scale_dtype)) not in _FLOATS:
        raise TypeError(f"scale_dtype must be one of {_FLOATS}, not {scale_dtype!r}")
    axis = arguments.integer("axis", axis, least=None)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis={axis} is not an axis of x, which has shape {x.shape}")
    if len(arguments.known(fixed := (x.shape[-1], x.shape[axis]))) < len(fixed):
        raise ValueError(f"the last axis of x and the quantized one may not be symbolic, unlike {x.shape}")
    if block_size is not None:
        block_size = min(arguments.integer("block_size", block_size, least=1), max(x.shape[axis], 1))
    axis = -1 if block_size is None else axis % x.ndim - x.ndim
    quantization = Quantization(name, block_size, axis, x.shape[-1], x.dtype)
    values, scales = _quantize(x, quantization, jax.dtypes.canonicalize_dtype(scale_dtype), bool(search))
    return QuantizedArray(values, scales, quantization)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
@traces.own_settings()
def _quantize(
    x: jax.Array, quantization: Quantization, scale_dtype: np.dtype, search: bool
) -> tuple[jax.Array, jax.Array]:
    x, kind = lax.stop_gradient(x).astype(quantization.working_dtype), KINDS[quantization.kind]
    blocks = blocks_of(x, quantization.block_size, quantization.axis)
    largest = abs(blocks).max(0, initial=0)
    scales = _storable(largest / kind.largest, quantization, scale_dtype, kind.largest)
    scales = jnp.where((largest > 0) & jnp.isfinite(largest), scales, largest.astype(scale_dtype))
    if search:
        scales = _searched(blocks, scales, quantization)
    divisors = jnp.where(largest == 0, 1, scales.astype(x.dtype))
    numbers = x / quantization.spread(divisors, x.shape)
    codes = quantization.encode(numbers if search else jnp.maximum(numbers, -kind.largest))
    return quantization.pack(codes), for_each_matrix(scales, x.shape)


def blocks_of(x: jax.Array, size: int | None, axis: int) -> jax.Array:
    """`x` cut into blocks, as `[element, *scales.shape]`. A short block is padded with zeros."""
    if size is None:
        return x.ravel()
    axis, size = axis % x.ndim, min(size, max(x.shape[axis], 1))
    x = jnp.pad(x, [(0, -length % size * (i == axis)) for i, length in enumerate(x.shape)])
    split = x.reshape(*x.shape[:axis], cdiv(x.shape[axis], size), size, *x.shape[axis + 1 :])
    return jnp.moveaxis(split, axis + 1, 0)


def _storable(sizes: jax.Array, quantization: Quantization, scale_dtype: np.dtype, reach: float) -> jax.Array:
    """Casts positive scales to `scale_dtype` so that none vanishes, or overflows when times `reach`."""
    limits = jnp.finfo(min(scale_dtype, sizes.dtype, key=lambda dtype: dtype.itemsize))
    least = float(limits.tiny)
    if scale_dtype == np.float16:
        # Its subnormals are coarse, and a scale that rounded down would clip the block.
        least = float(limits.smallest_subnormal)
        sizes = jnp.where(sizes < float(limits.tiny), jnp.ceil(sizes / least) * least, sizes)
    # A scale that rounded up must not take the largest code past the array's own range.
    most = min(float(limits.max), float(jnp.finfo(quantization.dtype).max) / reach * (1 - 2**-8))
    return jnp.clip(sizes, least, most).astype(scale_dtype)


def _searched(blocks: jax.Array, plain: jax.Array, quantization: Quantization) -> jax.Array:
    """Each block's scale of least squared error: `plain`, or the best fit to one reach's codes."""
    lowest, high, low = KINDS[quantization.kind].lowest, blocks.max(0, initial=0), blocks.min(0, initial=0)
    extremes = jnp.where(high > -low, high, low)
    shares = blocks / extremes  # No square of these overflows. A block of zeros gives NaNs, which never win.

    def error(scales: jax.Array) -> jax.Array:
        steps = scales.astype(blocks.dtype) / extremes
        return _total(jnp.square(quantization.nearest(shares / steps) * steps - shares))

    def better(i: int, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        numbers = quantization.nearest(shares * (jnp.array(_REACHES, blocks.dtype)[i] * lowest))
        fitted = _total(numbers * shares) / _total(jnp.square(numbers)) * extremes
        sizes = _storable(abs(fitted), quantization, plain.dtype, -lowest)
        scales = jnp.where(fitted < 0, -sizes, sizes)
        wins = (own := error(scales)) < best[1]
        return jnp.where(wins, scales, best[0]), jnp.where(wins, own, best[1])

    return lax.fori_loop(0, len(_REACHES), better, (plain, error(plain)))[0]


def _total(terms: jax.Array) -> jax.Array:
    """Sums the first axis, by slices if they are few: XLA's CPU code adds those many times faster."""
    return functools.reduce(jnp.add, list(terms)) if 0 < len(terms) <= _MOST_SLICES else terms.sum(0)
