"""exp, log, tanh, erf and their relatives for f32 and f64 vectors, in plain JAX, to a few last places.

LLVM would call the C library once for each lane. Like XLA, these flush subnormal results to zero.
"""

import decimal
import functools
import math
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_LN2_HIGH = 0.693359375  # 9 bits, so that its product with an exponent is exact.
_LN2_LOW = -2.1219444005469058e-4
_ONE_IS_LOST = 40  # Beside exp of this, even in f64.
_WINITZKI = 0.147  # The constant of his approximation to erf, whose inverse is within 0.4%.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # The even ones, from the second.
_ASYMPTOTIC = 10  # From here on, those give digamma to f64's precision.


def _is_double(x: jax.Array) -> bool:
    return x.dtype == np.float64


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.int64 if _is_double(x) else np.int32)


def with_sign_of(x: jax.Array, size: jax.Array) -> jax.Array:
    """`size`, which is not negative, with the sign of `x`, even if that is a zero."""
    bits = np.dtype(f"i{x.dtype.itemsize}")
    sign = lax.bitcast_convert_type(x, bits) & np.iinfo(bits).min
    return lax.bitcast_convert_type(lax.bitcast_convert_type(size, bits) | sign, x.dtype)


def polynomial(x: jax.Array, coefficients: Sequence[float | jax.Array]) -> jax.Array:
    """Evaluates a polynomial by Horner's rule. The constant term comes first."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return cast(jax.Array, total)


def _reduced(x: jax.Array, lowest: int, highest: int, is_coarse: bool = False) -> tuple[jax.Array, jax.Array]:
    """`exp(x) = (1 + fraction) * 2**doublings`, with the doublings kept within these two.

    They come as an integer whose low bits hold them as a float's exponent does. If it `is_coarse`, the
    fraction is within a thirtieth of a bf16's last place.
    """
    info = jnp.finfo(x.dtype)
    x = jnp.clip(x, lowest * math.log(2), highest * math.log(2))
    magic = 1.5 * 2.0**info.nmant + (info.maxexp - 1)  # Adding it rounds to an integer.
    shifted = x * math.log2(math.e) + magic
    doublings = shifted - magic
    rest = x - doublings * math.log(2) if is_coarse else x - doublings * _LN2_HIGH - doublings * _LN2_LOW
    series = [1 / math.factorial(i) for i in range(2, 5 if is_coarse else 14 if _is_double(x) else 8)]
    return rest + rest * rest * polynomial(rest, series), _bits(shifted)


def _power_of_two(exponent: jax.Array, dtype: np.dtype) -> jax.Array:
    return lax.bitcast_convert_type(exponent << jnp.finfo(dtype).nmant, dtype)


def exp(x: jax.Array) -> jax.Array:
    """`exp(x)`. It scales by two powers of two, so as to reach overflow and underflow."""
    limit = jnp.finfo(x.dtype).maxexp
    fraction, exponent = _reduced(x, -limit - 2, limit + 2)
    half = (exponent + (limit - 1)) >> 1
    first, second = (_power_of_two(part, x.dtype) for part in (half, exponent + (limit - 1) - half))
    return (1 + fraction) * first * second


def _exponential(x: jax.Array, is_coarse: bool) -> tuple[jax.Array, jax.Array]:
    """`exp(x) = (1 + fraction) * power`, which may become 0 or infinite up to a factor of 2 early."""
    limit = jnp.finfo(x.dtype).maxexp
    fraction, exponent = _reduced(x, 1 - limit, limit, is_coarse)
    return fraction, _power_of_two(exponent, x.dtype)


def _quick_exp(x: jax.Array, is_coarse: bool) -> jax.Array:
    fraction, power = _exponential(x, is_coarse)
    return (1 + fraction) * power


def _small_expm1(x: jax.Array, is_coarse: bool = False) -> jax.Array:
    """`expm1(x)`, for an `x` up to `_ONE_IS_LOST`."""
    fraction, power = _exponential(x, is_coarse)
    return fraction * power + (power - 1)


def expm1(x: jax.Array) -> jax.Array:
    return jnp.where(x > _ONE_IS_LOST, exp(x), jnp.where(x == 0, x, _small_expm1(x)))


def tanh(x: jax.Array, is_coarse: bool = False) -> jax.Array:
    grown = _small_expm1(2 * jnp.minimum(abs(x), _ONE_IS_LOST // 2), is_coarse)
    return with_sign_of(x, grown) / (grown + 2)


def logistic(x: jax.Array, is_coarse: bool = False) -> jax.Array:
    return 1 / (1 + _quick_exp(-x, is_coarse))


def log(x: jax.Array) -> jax.Array:
    """`log(x)`. Less its powers of two, `x` is `(1 + ratio) / (1 - ratio)`, of log `2 * atanh(ratio)`."""
    mantissa = jnp.finfo(x.dtype).nmant
    exponent = (_bits(x) - _bits(jnp.full_like(x, math.sqrt(0.5)))) >> mantissa
    near_one, doublings = (
        lax.bitcast_convert_type(_bits(x) - (exponent << mantissa), x.dtype),
        exponent.astype(x.dtype),
    )
    ratio = (near_one - 1) / (near_one + 1)
    series = ratio * polynomial(ratio * ratio, [2 / i for i in range(1, 23 if _is_double(x) else 11, 2)])
    ordinary = doublings * _LN2_HIGH + (series + doublings * _LN2_LOW)
    return jnp.where(
        x > 0, jnp.where(x < np.inf, ordinary, x), jnp.where(x == 0, -np.inf, jnp.full_like(x, np.nan))
    )


def log1p(x: jax.Array) -> jax.Array:
    """`log(1 + x)`, times a quotient that undoes the rounding of `1 + x`."""
    rounded = 1 + x
    return jnp.where((rounded == 1) | (rounded == np.inf), x, log(rounded) * (x / (rounded - 1)))


@functools.cache
def _erfc_fit(largest: float, degree: int) -> tuple[float, list[float]]:
    """The lowest `t = 2 / (2 + x)`, and a polynomial in `t` for the smooth `erfc(x) * exp(x^2) / t`."""

    def scaled(squashed: float) -> float:
        x = 2 / squashed - 2
        return float(decimal.Decimal(math.erfc(x)) * (decimal.Decimal(x) ** 2).exp()) / squashed

    least = 2 / (2 + largest)
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(scaled), degree, domain=(least, 1))
    return least, np.polynomial.chebyshev.cheb2poly(fit.coef).tolist()


def erfc(x: jax.Array, is_coarse: bool = False) -> jax.Array:
    least, coefficients = _erfc_fit(*((26.0, 24) if _is_double(x) else (10.0, 6 if is_coarse else 10)))
    squashed = 2 / (2 + abs(x))
    centred = squashed * (2 / (1 - least)) - (1 + least) / (1 - least)
    tail = squashed * polynomial(centred, coefficients) * _quick_exp(-x * x, is_coarse)
    return jnp.where(x < 0, 2 - tail, tail)


def erf(x: jax.Array) -> jax.Array:
    terms = range(18 if _is_double(x) else 11)
    series = [2 / math.sqrt(math.pi) * (-1) ** i / (math.factorial(i) * (2 * i + 1)) for i in terms]
    far = 1 - erfc(abs(x))
    return jnp.where(abs(x) < 1, x * polynomial(x * x, series), jnp.where(x < 0, -far, far))


def erf_inv(x: jax.Array) -> jax.Array:
    """Inverts erf by Halley's steps from Winitzki's guess. Near 1 it solves `erfc`, to keep its digits."""
    size = abs(x)
    logarithm = log((1 - size) * (1 + size))
    middle = 2 / (math.pi * _WINITZKI) + logarithm / 2
    root = jnp.sqrt(jnp.maximum(jnp.sqrt(middle * middle - logarithm / _WINITZKI) - middle, 0))
    root = jnp.where(size < 0.125, size * (math.sqrt(math.pi) / 2), root)  # There the guess cancels.
    for _ in range(3 if _is_double(x) else 2):
        excess = jnp.where(size < 0.5, erf(root) - size, (1 - size) - erfc(root))
        newton = excess * exp(root * root) * (math.sqrt(math.pi) / 2)
        root -= newton / (1 + root * newton)
    root = jnp.where(size == 1, np.inf, root)
    return with_sign_of(x, root)


def digamma(x: jax.Array) -> jax.Array:
    """Digamma, by reflection to the positive half, recurrence upwards, and then the asymptotic series."""
    positive = jnp.where(x < 0.5, 1 - x, x)
    far = positive + _ASYMPTOTIC
    inverse_square = 1 / (far * far)
    series = polynomial(inverse_square, [number / (2 * i) for i, number in enumerate(_BERNOULLI, 1)])
    result = log(far) - 0.5 / far - inverse_square * series
    result -= sum(1 / (positive + i) for i in reversed(range(_ASYMPTOTIC)))
    offset = x - jnp.round(x)
    reflected = result - math.pi / jnp.tan(math.pi * offset)
    reflected = jnp.where(x == 0, -1 / x, jnp.where(offset == 0, np.nan, reflected))
    return jnp.where(x < 0.5, reflected, result)


def _rule(function: Callable[[jax.Array], jax.Array]) -> Callable[..., jax.Array]:
    """Makes a rule that computes half types in f32. An `accuracy` that it may not meet never gets here."""
    return lambda x, **_: function(x.astype(jnp.promote_types(x.dtype, np.float32))).astype(x.dtype)


_FUNCTIONS = exp, expm1, tanh, logistic, log, log1p, erfc, erf, erf_inv, digamma
RULES = {function.__name__: _rule(function) for function in _FUNCTIONS}
# The activations, for f32s that were bf16s and will be again.
COARSE = {
    function.__name__: functools.partial(function, is_coarse=True) for function in (erfc, logistic, tanh)
}
