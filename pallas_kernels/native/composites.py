"""Primitives written in terms of simpler ones, in plain JAX."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.native import transcendentals


def _integer_pow(x: jax.Array, *, y: int) -> jax.Array:
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    root = _integer_pow(x, y=y // 2)
    return root * root * x if y % 2 else root * root


def _fmuladd(*operands: jax.Array) -> jax.Array:
    """`x * y + addend`. A half type is computed in f32, and rounded once."""
    x, y, addend = (each.astype(jnp.promote_types(each.dtype, np.float32)) for each in operands)
    return (x * y + addend).astype(operands[0].dtype)


def _sign(x: jax.Array) -> jax.Array:
    one = jnp.ones_like(x)
    return jnp.where(x > 0, one, jnp.where(x < 0, -one, x * 0))


def _round(x: jax.Array, *, rounding_method: lax.RoundingMethod) -> jax.Array:
    """Rounds to an integer. It works on the magnitude, whose fraction is exact."""
    size = abs(x)
    below = jnp.floor(size)
    goes_up = size - below >= 0.5
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        goes_up &= (size - below > 0.5) | (jnp.floor(below / 2) * 2 != below)
    return transcendentals.with_sign_of(x, jnp.where(goes_up, below + 1, below))


def _unsigned(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.dtype(f"u{x.dtype.itemsize}"))


def _nextafter(x: jax.Array, towards: jax.Array) -> jax.Array:
    """Steps to the next float through its bits, which are in order. As floats, subnormals would equal 0."""
    x, towards = jnp.broadcast_arrays(x, towards)
    bits, goal = _unsigned(x), _unsigned(towards)
    sign = bits.dtype.type(1 << 8 * x.dtype.itemsize - 1)
    size, goal_size = bits & ~sign, goal & ~sign
    shrinks = (size > goal_size) | ((bits ^ goal) >= sign)
    moved = jnp.where(size == 0, goal & sign | 1, jnp.where(shrinks, bits - 1, bits + 1))
    moved = jnp.where((bits == goal) | ((size | goal_size) == 0), goal, moved)
    return jnp.where((x != x) | (towards != towards), np.nan, lax.bitcast_convert_type(moved, x.dtype))


def _reduce_precision(x: jax.Array, *, exponent_bits: int, mantissa_bits: int) -> jax.Array:
    """Rounds to a narrower float, ties to even. What its exponent cannot hold becomes infinite or zero."""
    info, bits = jnp.finfo(x.dtype), _unsigned(x)
    if (dropped := info.nmant - mantissa_bits) > 0:
        bits = (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped << dropped
    rounded = lax.bitcast_convert_type(bits, x.dtype)
    if exponent_bits < info.nexp:
        bias, one = 2 ** (exponent_bits - 1) - 1, _sign(rounded)
        rounded = jnp.where(abs(rounded) < 2.0 ** (1 - bias), one * 0, rounded)
        rounded = jnp.where(abs(rounded) >= 2.0 ** (bias + 1), one * np.inf, rounded)
    return jnp.where(x != x, x, rounded)


def _split(x: jax.Array, *, sizes: tuple[int, ...], axis: int) -> list[jax.Array]:
    ends = np.cumsum(sizes).tolist()
    return [lax.slice_in_dim(x, end - size, end, axis=axis) for size, end in zip(sizes, ends, strict=True)]


def _unstack(x: jax.Array, *, axis: int) -> list[jax.Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


RULES: dict[str, Callable[..., jax.Array | list[jax.Array]]] = {
    **transcendentals.RULES,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "integer_pow": _integer_pow,
    "is_finite": lambda x: abs(x) < np.inf,
    "fmuladd": _fmuladd,
    "nextafter": _nextafter,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "polynomial": lambda x, *coefficients, **_: transcendentals.polynomial(x, coefficients),
    "reduce_precision": _reduce_precision,
    "round": _round,
    "rsqrt": lambda x, **_: 1 / lax.sqrt(x),
    "sign": _sign,
    "split": _split,
    "square": lambda x: x * x,
    "unstack": _unstack,
}
