"""exp, log, tanh and erf for f32 and f64 vectors, in plain JAX, to a few units in the last place.

LLVM would call the C library once for each lane. Like XLA, these flush subnormal results to zero.
"""

import decimal
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_LN2_HIGH = 0.693359375  # 9 bits, so that its product with an exponent is exact.
_LN2_LOW = -2.1219444005469058e-4


def _is_double(x: jax.Array) -> bool:
    return x.dtype == np.float64


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.int64 if _is_double(x) else np.int32)


def _polynomial(x: jax.Array, coefficients: Sequence[float]) -> Any:
    """The constant term comes first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _exponential(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`(p, a, b)` with `exp(x) = (1 + p) * a * b`. Two powers of two reach overflow and underflow."""
    info = jnp.finfo(x.dtype)
    limit, magic = (info.maxexp + 30) * math.log(2), 1.5 * 2.0**info.nmant
    x = jnp.clip(x, -limit, limit)
    # Adding `magic` rounds to an integer, and leaves it in the low bits.
    shifted = x * math.log2(math.e) + magic
    n = shifted - magic
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    p = r + r * r * _polynomial(r, [1 / math.factorial(i) for i in range(2, 14 if _is_double(x) else 8)])
    exponent = _bits(shifted) - _bits(jnp.full_like(x, magic))
    halves = exponent >> 1, exponent - (exponent >> 1)
    a, b = (lax.bitcast_convert_type((half + (info.maxexp - 1)) << info.nmant, x.dtype) for half in halves)
    return p, a, b


def exp(x: jax.Array) -> jax.Array:
    p, a, b = _exponential(x)
    return (1 + p) * a * b


def expm1(x: jax.Array) -> jax.Array:
    p, a, b = _exponential(x)
    return jnp.where(x > 40, (1 + p) * a * b, p * (a * b) + (a * b - 1))


def tanh(x: jax.Array) -> jax.Array:
    p, a, b = _exponential(2 * jnp.minimum(abs(x), 20))
    grown = p * (a * b) + (a * b - 1)
    return jnp.where(x < 0, -grown, grown) / (grown + 2)


def logistic(x: jax.Array) -> jax.Array:
    return 1 / (1 + exp(-x))


def log(x: jax.Array) -> jax.Array:
    """With `x = m * 2^n` and `m` near 1, `log(m)` is the series of `2 * atanh((m - 1) / (m + 1))`."""
    mantissa = jnp.finfo(x.dtype).nmant
    exponent = (_bits(x) - _bits(jnp.full_like(x, math.sqrt(0.5)))) >> mantissa
    m, n = lax.bitcast_convert_type(_bits(x) - (exponent << mantissa), x.dtype), exponent.astype(x.dtype)
    s = (m - 1) / (m + 1)
    series = s * _polynomial(s * s, [2 / i for i in range(1, 23 if _is_double(x) else 11, 2)])
    ordinary = n * _LN2_HIGH + (series + n * _LN2_LOW)
    return jnp.where(
        x > 0, jnp.where(x < np.inf, ordinary, x), jnp.where(x == 0, -np.inf, jnp.full_like(x, np.nan))
    )


def log1p(x: jax.Array) -> jax.Array:
    """The quotient undoes the rounding of `1 + x`."""
    u = 1 + x
    return jnp.where((u == 1) | (u == np.inf), x, log(u) * (x / (u - 1)))


@functools.cache
def _erfc_fit(largest: float, degree: int) -> tuple[float, list[float]]:
    """The lowest `t = 2 / (2 + x)`, and a polynomial in `t` for the smooth `erfc(x) * exp(x^2) / t`."""

    def scaled(t: float) -> float:
        x = 2 / t - 2
        return float(decimal.Decimal(math.erfc(x)) * (decimal.Decimal(x) ** 2).exp()) / t

    least = 2 / (2 + largest)
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(scaled), degree, domain=(least, 1))
    return least, np.polynomial.chebyshev.cheb2poly(fit.coef).tolist()


def erfc(x: jax.Array) -> jax.Array:
    least, coefficients = _erfc_fit(*((26.0, 24) if _is_double(x) else (10.0, 10)))
    t = 2 / (2 + abs(x))
    tail = t * _polynomial((2 * t - (1 + least)) * (1 / (1 - least)), coefficients) * exp(-x * x)
    return jnp.where(x < 0, 2 - tail, tail)


def erf(x: jax.Array) -> jax.Array:
    terms = range(18 if _is_double(x) else 11)
    series = [2 / math.sqrt(math.pi) * (-1) ** i / (math.factorial(i) * (2 * i + 1)) for i in terms]
    far = 1 - erfc(abs(x))
    return jnp.where(abs(x) < 1, x * _polynomial(x * x, series), jnp.where(x < 0, -far, far))


def _rule(function: Callable[[jax.Array], jax.Array]) -> Callable[..., jax.Array]:
    """Half types are computed in f32. The primitive's `accuracy` parameter is not needed."""
    return lambda x, **_: function(x.astype(jnp.promote_types(x.dtype, np.float32))).astype(x.dtype)


RULES = {f.__name__: _rule(f) for f in (exp, expm1, tanh, logistic, log, log1p, erfc, erf)}
