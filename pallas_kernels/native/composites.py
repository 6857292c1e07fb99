"""Primitives written in terms of simpler ones, in plain JAX."""

from collections.abc import Callable
from typing import Any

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


def _sign(x: jax.Array) -> jax.Array:
    one = jnp.ones_like(x)
    return jnp.where(x > 0, one, jnp.where(x < 0, -one, x))


def _round(x: jax.Array, *, rounding_method: lax.RoundingMethod) -> jax.Array:
    below = jnp.floor(x)
    is_odd = jnp.floor(below / 2) * 2 != below
    tie_goes_up = is_odd if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN else x > 0
    return jnp.where((x - below > 0.5) | ((x - below == 0.5) & tie_goes_up), below + 1, below)


def _split(x: jax.Array, *, sizes: tuple[int, ...], axis: int) -> list[jax.Array]:
    ends = np.cumsum(sizes).tolist()
    return [lax.slice_in_dim(x, end - size, end, axis=axis) for size, end in zip(sizes, ends, strict=True)]


def _unstack(x: jax.Array, *, axis: int) -> list[jax.Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


RULES: dict[str, Callable[..., Any]] = {
    **transcendentals.RULES,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "integer_pow": _integer_pow,
    "is_finite": lambda x: abs(x) < np.inf,
    "round": _round,
    "rsqrt": lambda x, **_: 1 / lax.sqrt(x),
    "sign": _sign,
    "split": _split,
    "square": lambda x: x * x,
    "unstack": _unstack,
}
