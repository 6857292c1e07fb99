"""Normalisations, activations and gates: what they are fused into, and how right that is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from cubek_jax.programs import gains
from tests.checks import random
from tests.fusion import layers
from tests.fusion.layers import assert_as_close_as_jax, conv, fused, kernels, step

NORMS = [layers.two_pass, layers.one_pass, layers.centred, layers.rms]
BATCH = (0, 1, 2)


def block(norm, axes=BATCH, activation=jax.nn.silu):
    def function(x, first, scale, shift, second):
        return conv(activation(norm(conv(x, first), scale, shift, axes)), second)

    return function


def block_arrays(channels=24, dtype=np.float32):
    shapes = (3, 15, 17, 16), (3, 3, 16, channels), (channels,), (channels,), (1, 1, channels, 16)
    return random(*shapes, dtype=dtype)


@pytest.mark.parametrize("axes", [BATCH, (3,), (1, 2)], ids=["batch", "layer", "instance"])
@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_between_two_products_takes_no_pass_of_its_own(norm, axes):
    found = kernels(step(block(norm, axes)), *block_arrays())
    assert found[:2] == ["conv>", "<conv"]
    assert sorted(op.strip("<") for op in found[2:] if op != "sweep") == [
        "conv_transpose",
        "conv_transpose>",
        *["conv_weight_grad"] * 2,
    ]
    # A sweep may store the cotangent, which two products read, but none sums anything.
    sweeps = layers.sweeps(step(block(norm, axes)), *block_arrays())
    assert [[sink.kind for sink in sweep.sinks] for sweep in sweeps] in ([], [["store"]])


def test_a_norms_arithmetic_by_channel_is_one_kernel_each_way():
    plans = ck.explain(ck.jit(step(block(layers.two_pass))), *block_arrays())
    assert [plan.problem.size for plan in plans if plan.op == "sweep"].count(24) == 2


@pytest.mark.short
@pytest.mark.parametrize("axes", [BATCH, (3,)], ids=["batch", "layer"])
def test_a_mean_of_a_thousand_deviations_costs_no_more_digits_than_in_jax(axes):
    def function(x, first, scale, shift, second):
        y = conv(x, first) / 12 + 1000
        return conv(jnp.tanh(layers.two_pass(y, scale, shift, axes)), second), y.var(axes)

    assert_as_close_as_jax(step(lambda *arrays: function(*arrays)[0]), *block_arrays())
    assert_as_close_as_jax(function, *block_arrays())


def test_the_variance_of_a_constant_is_not_negative():
    x = np.broadcast_to(np.float32(np.random.default_rng(0).uniform(1, 1e4, 64)), (1001, 64))
    deviation = fused(lambda x: x.std(0), x)
    assert np.all(deviation >= 0) and np.all(deviation <= 1e-6 * x[0])


@pytest.mark.parametrize("axis", [0, 1, None])
def test_long_sums_keep_their_digits(axis):
    x = np.full((3000, 3000), 0.1, np.float32)
    assert kernels(lambda x: x.mean(axis), x) == ["sweep"]
    np.testing.assert_allclose(ck.jit(lambda x: x.mean(axis))(x), 0.1, rtol=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("axes", [BATCH, (3,)], ids=["batch", "layer"])
def test_nans_and_infinities_go_where_they_went(axes, value):
    def function(x, w, scale, bias):
        y = conv(x, w) + bias
        return conv(jax.nn.relu(layers.two_pass(y, scale, 0, axes)), w) + y

    arrays, function = random((2, 16, 16, 24), (3, 3, 1, 24), (24,), (24,)), step(function)
    for spoiled in (0, 2):
        given = [array.copy() for array in arrays]
        given[spoiled].flat[1000 % given[spoiled].size] = value
        results = map(jax.tree.leaves, (fused(function, *given), jax.jit(function)(*given)))
        for ours, theirs in zip(*results, strict=True):
            np.testing.assert_array_equal(*(np.where(np.isfinite(x), 0, x) for x in (ours, theirs)))


def test_padding_is_zero_after_the_head():
    def function(x, w):
        return conv(jnp.pad(1 / (x * x + 1), [(0, 0), (2, 0), (1, 1), (0, 0)]), w, 2, "VALID")

    arrays = random((2, 16, 16, 16), (3, 3, 16, 8))
    assert kernels(function, *arrays) == ["<conv"]
    assert "stablehlo.pad" not in ck.jit(step(function)).lower(*arrays).as_text()
    assert_as_close_as_jax(step(function), *arrays)


def test_the_same_bits_come_out_on_every_run():
    function, arrays = ck.jit(step(block(layers.two_pass))), block_arrays()
    first, *others = (jax.tree.leaves(function(*arrays)) for _ in range(5))
    assert all(np.array_equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_bf16():
    assert_as_close_as_jax(step(block(layers.two_pass)), *block_arrays(dtype=jnp.bfloat16))


def test_a_gate_and_a_residual():
    def function(x, w, squeeze, project):
        y = jax.nn.silu(conv(x, w))
        return x + conv(y * jax.nn.sigmoid(y.mean((1, 2), keepdims=True) @ squeeze), project)

    arrays = random((2, 14, 14, 32), (3, 3, 1, 32), (32, 32), (1, 1, 32, 32))
    assert kernels(function, *arrays) == ["conv>", "<conv>"]
    assert_as_close_as_jax(step(function), *arrays)


def test_a_pool_takes_a_head_and_a_tail():
    def function(x, scale):
        y = lax.reduce_window(x * scale, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return jnp.tanh(y), y.sum(BATCH)

    arrays = random((2, 30, 30, 20), (20,))
    assert kernels(function, *arrays) == ["<max_pool>"]
    assert_as_close_as_jax(function, *arrays)


def test_a_dense_layer_moves_to_the_kernels_and_its_gradient_is_not_transposed(monkeypatch):
    monkeypatch.setattr(gains, "saved_by_chains", lambda *_: 0)

    def function(x, first, second):
        return jax.nn.gelu(layers.rms(x, 1, 0, -1) @ first) @ second

    arrays = random((2, 70, 128), (128, 96), (96, 128))
    assert [op.strip("<>") for op in kernels(step(function), *arrays)].count("matmul") == 6
    assert "stablehlo.dot_general" not in ck.jit(step(function)).lower(*arrays).as_text()
    assert "transpose" not in repr(ck.explain(ck.jit(step(function)), *arrays))
    assert_as_close_as_jax(step(function), *arrays)


def test_a_maximum_still_equals_its_winner():
    def function(x, scale, shift):
        y = x * scale + shift
        return y.max(-1) + jnp.clip(y, -1, 1).sum(-1) + jnp.maximum(y, x).mean(-1)

    arrays = random((300, 100), (100,), (100,))
    assert layers.errors(fused(step(function), *arrays), layers.in_f64(step(function), *arrays)).max() < 1e-6


def test_a_maximum_that_is_left_to_xla_equals_its_winner_too():
    x, weights = random((2, 18, 12, 9), (18, 9, 12, 2))

    @jax.grad
    def function(x):
        y = lax.reduce_window(x, 0.0, lax.add, (2, 1, 1, 3), (1, 1, 1, 1), "SAME")
        y -= y.var((0, 2, 3), keepdims=True)
        return y.max((0, 3)).sum() + (y.transpose(1, 3, 2, 0) * weights).sum()

    assert layers.errors(ck.jit(function)(x), function(x)).max() < 1e-6


def test_cheap_residuals_are_not_stored():
    def function(x, w, scale):
        for _ in range(8):
            x = jax.nn.silu(layers.two_pass(conv(x, w), scale, 0, BATCH))
        return x.sum()

    arrays = random((4, 32, 32, 32), (1, 1, 32, 32), (32,))
    compiled = ck.jit(jax.grad(function, 1)).lower(*arrays).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 12 * arrays[0].nbytes


@pytest.mark.parametrize("shape", [(48,), (10, 1), (2, 1, 1, 1), (2, 10, 10, 48), ()])
def test_an_epilogue_may_capture_arrays(shape):
    def ours(x, w, scale, residual):
        return ck.conv(x, w, padding="SAME", epilogue=lambda sums: jnp.tanh(sums * scale) + residual)

    def plain(x, w, scale, residual):
        return jnp.tanh(conv(x, w) * scale) + residual

    x, w, *others = random((2, 10, 10, 4), (3, 3, 4, 48), shape, (2, 10, 10, 48))
    arrays = x, w / 6, *others
    (plan,) = ck.explain(ours, *arrays)
    assert plan.problem.tail
    expected = layers.in_f64(step(plain), *arrays)
    for function in (jax.jit(step(ours)), step(ours))[: 1 + (not shape)]:
        assert layers.errors(function(*arrays), expected).max() < 2e-6


@pytest.mark.parametrize(
    ("reduce", "floor", "low", "is_absorbed"),
    [(lax.max, 0.0, 1, True), (lax.add, -9.0, 3, True), (lax.max, -9.0, 1, False), (lax.max, 1.0, 3, False)],
)
def test_a_pool_absorbs_zeros_that_change_nothing(reduce, floor, low, is_absorbed):
    def pool(x):
        padded = jnp.pad(jnp.maximum(x, floor), [(0, 0), (low, 1), (1, 2), (0, 0)])
        return lax.reduce_window(
            padded, -np.inf if reduce is lax.max else 0.0, reduce, (1, 3, 3, 1), (1, 2, 2, 1), "VALID"
        )

    x = jnp.asarray(np.random.default_rng(0).integers(-5, 3, (2, 20, 18, 16)), np.float32)
    compiled = ck.jit(pool).lower(x)
    assert ("stablehlo.pad" not in compiled.as_text()) == is_absorbed
    np.testing.assert_array_equal(compiled.compile()(x), pool(x))


def test_an_images_colours_are_normalised_in_long_rows():
    def stem(x, mean, w):
        return layers.conv((x - mean) * jnp.exp(mean), w)

    arrays = random((2, 40, 36, 3), (3,), (3, 3, 3, 16))
    assert layers.kernels(stem, *arrays) == ["<conv"]
    layers.assert_as_close_as_jax(layers.step(stem), *arrays)
