"""Fusion changes a result by rounding alone, however flat, huge, tiny or infinite the numbers are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from pallas_kernels.support import parameters
from tests.checks import random
from tests.fusion import layers

pytestmark = pytest.mark.usefixtures("optimizing_xla")  # It contracts only then.
F32, BF16 = np.float32, jnp.bfloat16


def normalised(v, axis=1):
    return (v - v.mean(axis, keepdims=True)) * lax.rsqrt(v.var(axis, keepdims=True) + 1e-12)


FLAT = {
    "product": lambda u: normalised(u * 1.1),
    "quotient": lambda u: normalised(u / 1.1),
    "two products": lambda u: normalised(u * 1.1 + jnp.sqrt(u) * 0.3),
    "exponential": lambda u: normalised(jnp.exp(u / 3000)),
    "returned": lambda u: (lambda v: normalised(v) + 0 * jnp.sort(v))(u * u),
    "after a product": lambda u: normalised((u[:, :64] @ jnp.ones((64, 200))) * 1.1),
    "transposed": lambda u: normalised(u.T * 1.1, 0),
    "groups": lambda u: normalised((u * 1.1).reshape(len(u), -1, 4, 2), (1, 3)),
    "bf16": lambda u: normalised(u.astype(BF16) * 1.1 + 0.3),
}


@pytest.mark.short
@pytest.mark.parametrize("shape", [(255, 1024), (9, 1000), (3, 200)])
@pytest.mark.parametrize("name", FLAT)
def test_the_layer_norm_of_flat_rows_stays_within_one(name, shape):
    u = np.broadcast_to(100 * np.arange(1, shape[0] + 1, dtype=F32)[:, None], shape)
    assert abs(layers.fused(FLAT[name], u)).max() <= 1.01


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: y.astype(F32), lambda y: y.max(1)])
@pytest.mark.parametrize("before", [lambda u: u * 1.1, lambda u: u[:, :64] @ jnp.full((64, 1000), 1.1, BF16)])
def test_flat_rows_of_every_bf16_number(before, finish):
    """Some of their products lie just half way between two."""
    u = np.broadcast_to(np.arange(128, 256).astype(BF16)[:, None], (128, 1000))
    assert abs(layers.fused(lambda u: finish(normalised(before(u))), u)).max() <= 1.01


@pytest.mark.parametrize("rows", [40, 300])
@pytest.mark.parametrize("function", [lambda x: x * 1.1, jnp.tanh, lambda x: x * x + x * 0.3])
def test_a_value_less_its_maximum_is_zero_at_the_winner(function, rows):
    def program(x):
        v = function(x)
        return v - v.max(1, keepdims=True), v == v.max(1, keepdims=True)

    differences, winners = layers.fused(program, *random((rows, 200)))
    assert (differences.max(1) == 0).all() and winners.any(1).all()


def assert_like_jax(function, *arrays):
    ours, theirs = (jax.tree.leaves(f(*arrays)) for f in (ck.jit(function), jax.jit(function)))
    for actual, expected in zip(ours, theirs, strict=True):
        scale = np.abs(np.nan_to_num(np.float64(expected), posinf=0, neginf=0)).max()
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5 * scale)


@pytest.mark.short
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x * (1 / w.sum(1, keepdims=True))).sum(1),
        lambda x, w: (x * (1 / x.max())).sum(),
        lambda x, w: (x.sum(1), (x * (w[:, :1] / 1000)).sum(1)),
        lambda x, w: (w.sum(1), (w * (x[:, :1] * 100)).sum(1)),
        lambda x, w: (x.var(1), x.var(0), (x / 1e10 * jnp.arange(128)).var(1)),
    ],
)
def test_huge_terms(function):
    assert_like_jax(function, np.full((256, 128), 1e37, F32), np.ones((256, 128), F32))


@pytest.mark.short
@pytest.mark.parametrize(
    "centre", [lambda mean: mean, lambda mean: jnp.maximum(mean, 0), jnp.nan_to_num, lambda mean: 2 * mean]
)
def test_deviations_keep_their_infinities(centre):
    def function(v):
        deviations = v - centre(v.mean(1, keepdims=True))
        return (deviations**2).mean(1), (3 * deviations).sum(1) + 1e3

    (v,) = random((256, 128))
    v[:3, 5], v[2:5, 9], v[7, 0] = -np.inf, np.inf, np.nan
    assert_like_jax(function, v)


@pytest.mark.parametrize("channels", [1, 64])
def test_an_infinite_weight_meets_the_zeros_that_were_padded(channels):
    x, w = random((2, 14, 14, 64), (3, 3, channels, 64))
    w[0, 0, 0, 0] = np.inf
    assert_like_jax(
        lambda x, w: layers.conv(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), w, 1, "VALID"), x, w
    )


WIDENED = {
    "sigmoid": lambda a, b: jnp.log1p(-jax.nn.sigmoid(a).astype(F32)).mean(),
    "cast back": lambda a, b: jnp.log1p(-jax.nn.sigmoid(a.astype(F32)).astype(a.dtype).astype(F32)).mean(),
    "checkpoint": lambda a, b: jnp.log1p(-jax.checkpoint(jax.nn.sigmoid)(a).astype(F32)).mean(),
    "product": lambda a, b: (a * b).astype(F32),
    "chain": lambda a, b: (jax.nn.silu(a * b + a) * b).sum(1, F32),
    "maximum": lambda a, b: jnp.log1p(-jax.nn.sigmoid(a)).min(1),
    "matmul": lambda a, b: ((a @ b) * a).astype(F32).sum(1),
    "left to XLA": lambda a, b: ((a @ b[:, :8]).astype(F32) ** 2).sum(),
    "convolution": lambda a, b: layers.conv(a.reshape(4, 16, 16, 64), b[:144].reshape(3, 3, 64, 64)).astype(
        F32
    ),
}


@pytest.mark.short
@pytest.mark.parametrize("name", WIDENED)
def test_bf16_is_rounded_no_more_than_by_xla(name):
    a, b = random((256, 256), (256, 256), dtype=BF16)
    a[3, 4] = 8
    exact = layers.in_f64(WIDENED[name], a, b)
    ours, theirs = (layers.errors(jit(WIDENED[name])(a, b), exact) for jit in (ck.jit, jax.jit))
    assert ours <= 1.01 * theirs + 1e-5


def test_a_rounding_that_the_program_asks_for_stays():
    def function(a, b):
        total = a + b
        return (
            total,
            (b - (total - a)).astype(F32),
            (a.astype(F32) * b).astype(BF16).astype(F32),
            a * b == b * a,
        )

    a, b = random((256, 256), (256, 256), dtype=BF16)
    total, lost, product, are_equal = layers.fused(function, 100 + a, b)
    np.testing.assert_array_equal(F32(total) + lost, F32(100 + a) + F32(b))
    assert (product == F32((100 + a) * b)).all() and are_equal.all()


def test_a_program_can_measure_the_error_of_a_cast():
    def function(x):
        return jnp.square(jnp.exp(x).astype(BF16).astype(F32) - jnp.exp(x)).mean()

    (x,) = random((256, 256))
    np.testing.assert_allclose(layers.fused(function, x), function(x), rtol=1e-2)


def test_bf16_that_becomes_a_subnormal_f16():
    def model(x, y):
        return (x * y).astype(np.float16)

    x, y = jnp.linspace(1e-3, 0.1, 8192, dtype=BF16), jnp.full(8192, 1e-4, BF16)
    np.testing.assert_allclose(ck.jit(model)(x, y), jax.jit(model)(x, y), rtol=2**-8, atol=2**-24)


def test_the_gradient_of_flaxs_attention_in_bf16():
    from flax import linen

    layer, (x,) = linen.MultiHeadDotProductAttention(8, dtype=BF16), random((4, 16, 64))
    gradient = jax.grad(lambda x, weights: (layer.apply(weights, x).astype(F32) ** 2).sum())
    weights = jax.jit(layer.init)(jax.random.key(0), x)
    assert layers.errors(ck.jit(gradient)(x, weights), jax.jit(gradient)(x, weights)) < 2e-2


def test_a_tail_rounds_as_lax_does():
    x = np.resize(F32([-0.25, -0.49999997, 0.49999997, -0.5, 2.5, -0.0]), (64, 1)) * np.eye(64, dtype=F32)
    for rounding in (jnp.round, lax.round):
        function = lambda x, rounding=rounding: 1 / rounding(x @ jnp.ones((64, 1024)))  # noqa: E731
        assert layers.kernels(function, x) == ["<matmul>"]
        np.testing.assert_array_equal(ck.jit(function)(x), jax.jit(function)(x))


@pytest.mark.short
@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, np.int8, bool, np.complex64])
def test_dequantized_weights_can_be_cast_to_anything(dtype):
    q = ck.quantize(*random((64, 128)), "int8")
    function = lambda q: ck.dequantize(q).astype(dtype).real.astype(F32)  # noqa: E731
    np.testing.assert_array_equal(ck.jit(function)(q), jax.jit(function)(q))


@pytest.mark.short
@pytest.mark.parametrize(
    ("primitive", "function", "trace"),
    [
        ("reduce_sum", lambda x, q: x.sum(1), "stablehlo.reduce"),
        ("dot_general", lambda x, q: x @ x, "stablehlo.dot_general"),
        ("dot_general", lambda x, q: x @ ck.dequantize(q), "stablehlo.dot_general"),
        ("mul", lambda x, q: (x @ x) * x, "stablehlo.multiply"),
        ("mul", lambda x, q: ck.matmul(x, x, epilogue=lambda sums: sums * 3), "stablehlo.multiply"),
        ("transpose", lambda x, q: x.T @ x, "stablehlo.transpose"),
    ],
)
def test_a_parameter_that_no_rule_knows_leaves_its_equation_to_xla(primitive, function, trace, monkeypatch):
    def lowered():
        jax.clear_caches()
        return ck.jit(function).lower(x, q).as_text()

    (x,) = random((128, 128))
    q = ck.quantize(x, "int8")
    before = lowered().count(trace)
    monkeypatch.setitem(parameters._NAMES, primitive, frozenset())
    assert lowered().count(trace) > before


def test_a_request_for_accuracy_reaches_xla():
    function = ck.jit(lambda x: lax.tanh(x @ x, accuracy=lax.AccuracyMode.HIGHEST))
    assert "stablehlo.tanh" in function.lower(*random((128, 128))).as_text()


def test_a_mapped_bias_gradient_in_bf16_is_one_sum():
    """Under `vmap` it is summed over the pixels and then over the batch, with a rounding between."""

    def loss(bias, x, w):
        return jnp.square(jax.vmap(lambda image: layers.conv(image[None], w)[0] + bias)(x)).astype(F32).sum()

    arrays = random((32,), (8, 12, 12, 16), (3, 3, 16, 32), dtype=BF16)
    assert layers.kernels(jax.grad(loss), *arrays) == ["conv>"]
    layers.assert_as_close_as_jax(jax.grad(loss), *arrays)
