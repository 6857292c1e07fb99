"""Arithmetic and rearranging inside a kernel, against Pallas' interpreter."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from tests.native.kernels import agree_on, elementwise, like, random, run

pytestmark = pytest.mark.short

FLOATS = [np.float32, np.float64, jnp.bfloat16, np.float16]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def comparisons(x, y):
    return x < y, x <= y, x > y, x >= y, x == y, x != y


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_arithmetic(dtype):
    x, y = random((3, 19), dtype), random((3, 19), dtype, seed=1)
    x[0, :5], y[0, :5] = [np.nan, 1, np.inf, -np.inf, 2], [1, np.nan, np.inf, 0, 2]

    def function(x, y):
        exact = x + y, x - y, x * y, -x, abs(x), jnp.maximum(x, y), jnp.minimum(x, y), jnp.sign(x)
        return exact, comparisons(x, y), jnp.floor(x), jnp.ceil(x), jnp.isfinite(x), jnp.clip(x, -1, 1)

    agree_on(function, x, y)
    rounded = 4 * float(jnp.finfo(dtype).eps)
    agree_on(lambda x, y: (x / y, jnp.sqrt(x), lax.rsqrt(x), x**3, x**-2), x, y, tolerance=rounded)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_wraps_and_never_traps(dtype):
    x, y = random((21,), dtype), random((21,), dtype, seed=1)
    x[:3], y[:3] = [5, np.iinfo(dtype).min, 7], np.array([0, -1, 7]).astype(dtype)
    by = (np.arange(21) * 4).astype(dtype)

    def function(x, y, by):
        shifts = lax.shift_left(x, by), lax.shift_right_logical(x, by), lax.shift_right_arithmetic(x, by)
        arithmetic = x + y, x - y, x * y, lax.div(x, y), lax.rem(x, y), -x, abs(x), jnp.maximum(x, y)
        return arithmetic, shifts, comparisons(x, y), x & y, x | y, x ^ y, ~x, jnp.minimum(x, y)

    agree_on(function, x, y, by)


@pytest.mark.parametrize("source", [*FLOATS, np.int8, np.uint8, np.int32, np.uint32, np.int64, bool])
def test_conversions(source):
    x = random((37,), source)
    if source in FLOATS:
        x = x * np.asarray(300, source)
        x[:3] = np.nan, np.inf, -np.inf
    targets = [*FLOATS, np.int8, np.uint8, np.int32, np.uint32, np.int64, bool]
    agree_on(lambda x: [x.astype(target) for target in targets], x)


@pytest.mark.parametrize(("dtype", "step"), [(jnp.bfloat16, 2.0**-7), (np.float16, 2.0**-10)])
def test_f64_is_rounded_once(dtype, step):
    x = 1 + np.array([step / 2 + 2.0**-40, step / 2, 1.5 * step - 2.0**-40, 1.5 * step])

    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...].astype(dtype)

    (result,) = run(kernel, x, out_shape=like((4,), dtype))
    assert result.astype(float).tolist() == [1 + step, 1, 1 + step, 1 + 2 * step]


@pytest.mark.parametrize("lanes", [1, 4, 8, 16])
@pytest.mark.parametrize("shape", [(8, 8), (16, 16), (3, 21), (12, 2), (1, 5)])
def test_rearranging(shape, lanes):
    def function(x):
        rows = lax.broadcasted_iota(np.int32, shape, 0)
        return (
            x.T,
            x.reshape(-1)[1::2],
            x[::-1, ::-1],
            jnp.concatenate([x, x[:, :1] + 1], 1),
            jnp.stack([x[0], x[-1]], 1),
            x * x[:1] - 0 * x[:, :1],
            jnp.where(rows > 0, x, x[0, 0]),
            jnp.split(x, [1], axis=1),
            lax.bitcast_convert_type(x, np.int32),
        )

    agree_on(function, random(shape), lanes=lanes)


@pytest.mark.parametrize("shape", [(12, 8), (5, 13), (2, 3, 16)])
def test_reductions(shape):
    def function(x):
        return x.sum(-1), x.sum(0), x.sum(), x.max(-1), x.min(0), (x > 1).any(-1), (x > -1).all(0)

    agree_on(function, random(shape), tolerance=1e-5)


def test_dots():
    x, y = random((6, 5)), random((5, 19), seed=1)
    agree_on(lambda x, y: (1 + x @ y, x[0] @ y, jnp.einsum("ik,jk->ij", x, x)), x, y, tolerance=1e-5)
    x, y = random((3, 9), np.int8), random((9, 8), np.int8, seed=1)
    agree_on(lambda x, y: jnp.dot(x, y, preferred_element_type=np.int32), x, y)


def test_a_bitcast_joins_bytes():
    agree_on(lambda x: lax.bitcast_convert_type(x, np.int32), random((2, 11, 4), np.uint8))


def test_rounding():
    x = np.concatenate([np.arange(-6, 7) / 2, [0.49999997, 2**23 + 1, np.inf, np.nan]]).astype(np.float32)
    agree_on(lambda x: (jnp.round(x), lax.round(x)), x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc"])
def test_transcendentals_are_within_a_few_ulps(name, dtype):
    sizes = np.concatenate(
        [np.geomspace(1e-30, 1e30, 400), np.linspace(0, 30, 1500), [87, 88.5, 700, np.inf]]
    )
    x = np.concatenate([sizes, -sizes, [np.nan] * 32]).astype(dtype)
    exact = {
        "logistic": lambda x: 1 / (1 + np.exp(-x)),
        "erf": np.vectorize(math.erf),
        "erfc": np.vectorize(math.erfc),
    }

    def kernel(x_ref, out_ref):
        out_ref[...] = getattr(lax, name)(x_ref[...])

    spec = pl.BlockSpec((16,), lambda i: (i,))
    (result,) = run(
        kernel, x, grid=(x.size // 16,), in_specs=[spec], out_specs=spec, out_shape=like(x.shape, dtype)
    )
    with np.errstate(all="ignore"):
        expected = (exact.get(name) or getattr(np, name))(x.astype(np.float64)).astype(dtype)
        # erfc(x) moves by 2 x^2 ulps with the last bit of x.
        ulps = 4 + (60 + np.clip(np.nan_to_num(x), 0, 30) ** 2 if name == "erfc" else 4 * (name == "erf"))
        info = np.finfo(dtype)
        close = np.isclose(result, expected, ulps * info.eps, 4 * info.tiny, equal_nan=True)
    assert close.all(), (x[~close], result[~close], expected[~close])


def on_each(function, x):
    kernel, call = elementwise(function, x, block=64)
    return run(kernel, x, **call)[0]


EVERY_BF16 = np.arange(1 << 16, dtype=np.uint16).view(jnp.bfloat16)


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (lax.logistic, lambda x: 1 / (1 + np.exp(-x))),
        (lax.tanh, np.tanh),
        (lax.erfc, np.vectorize(math.erfc)),
    ],
    ids=["logistic", "tanh", "erfc"],
)
def test_an_activation_of_every_bf16_is_nearly_the_nearest(function, exact):
    with np.errstate(all="ignore"):
        result, wanted = (
            on_each(function, EVERY_BF16).astype(float),
            exact(EVERY_BF16.astype(float)),
        )
        last_place = 2.0 ** (np.floor(np.log2(abs(wanted))) - 7)
        is_close = abs(result - wanted) <= np.maximum(0.54 * last_place, 2.0**-125)  # Subnormals are flushed.
    assert np.where(np.isnan(wanted), np.isnan(result), is_close).all()


@pytest.mark.parametrize("low_bits", [0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_narrowing_to_bf16_rounds_ties_to_even_and_keeps_every_nan(low_bits):
    x = (np.arange(1 << 16, dtype=np.uint32) << 16 | low_bits).view(np.float32)
    with np.errstate(all="ignore"):
        result = on_each(lambda x: x.astype(jnp.bfloat16).astype(np.float32), x)
        np.testing.assert_array_equal(result, x.astype(jnp.bfloat16).astype(np.float32))


@pytest.mark.parametrize("narrow", [jnp.bfloat16, np.int8])
def test_a_bitcast_that_splits_words(narrow):
    words = random((3, 19), np.int32) & 0x3F3F3F3F  # No half is a NaN.
    agree_on(lambda x: lax.bitcast_convert_type(x, narrow), words)
