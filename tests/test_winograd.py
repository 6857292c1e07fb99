"""`algorithm="winograd"`. Its error follows the size of a whole tile's values, not that of each sum."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from pallas_kernels import native
from tests import reference
from tests.checks import random, x64_for

winograd = functools.partial(ck.conv, algorithm="winograd")


def assert_near(actual, expected, dtype):
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    allowed = max(float(jnp.finfo(dtype).eps), 100 * np.finfo(jnp.promote_types(dtype, np.float32)).eps)
    np.testing.assert_allclose(np.float64(actual), expected, rtol=0, atol=allowed * abs(expected).max())


@pytest.mark.parametrize(
    ("x", "outputs", "options", "dtype", "backend"),
    [
        ((2, 19, 22, 11), 21, {"padding": "SAME"}, np.float32, "cpu"),
        ((2, 2, 4, 3, 40), 34, {"padding": [(3, 0), (0, 1)], "groups": 2}, np.float64, "cpu"),
        ((13, 16, 3), 3, {"padding": [(-1, 0), (1, -2)], "groups": 3}, jnp.bfloat16, "cpu"),
        pytest.param((1, 6, 5, 3), 4, {}, np.float32, "interpret", marks=pytest.mark.short),
    ],
)
def test_all_three_passes(x, outputs, options, dtype, backend):
    arrays = random(x, (3, 3, x[-1] // options.get("groups", 1), outputs), (outputs,), dtype=dtype)
    expected, expected_vjp = reference.conv(*map(np.float64, arrays), **options)
    (cotangent,) = random(expected.shape, dtype=dtype, seed=1)
    with x64_for(dtype), native.configure(checked=True):
        result, vjp = jax.vjp(functools.partial(winograd, backend=backend, **options), *arrays)
        gradients = vjp(cotangent)
    for actual, wanted in zip(
        [result, *gradients], [expected, *expected_vjp(np.float64(cotangent))], strict=True
    ):
        assert_near(actual, wanted, dtype)


def test_a_batch_that_runs_in_chunks():
    x, w, bias, cotangent = random((3, 120, 124, 16), (3, 3, 16, 16), (16,), (3, 120, 124, 16))

    def passes(conv):
        result, vjp = jax.vjp(functools.partial(conv, padding=1, epilogue=jnp.tanh), x, w / 50, bias)
        return result, *vjp(cotangent)

    assert "stablehlo.while" in jax.jit(winograd).lower(x, w).as_text()
    for actual, expected in zip(passes(winograd), passes(ck.conv), strict=True):
        assert_near(actual, np.float64(expected), np.float32)


def test_an_ensemble_with_an_epilogue():
    x, ws, biases = random((2, 8, 8, 8), (3, 3, 3, 8, 8), (3, 8))
    result = jax.vmap(lambda w, bias: winograd(x, w, bias, padding=1, epilogue=jax.nn.relu))(ws, biases)
    expected = [
        reference.conv(np.float64(x), w, bias, padding=1)[0] for w, bias in zip(ws, biases, strict=True)
    ]
    assert_near(result, np.maximum(expected, 0), np.float32)


def test_it_is_never_inferred_and_serves_every_pass():
    x, w = random((2, 8, 8, 8), (3, 3, 8, 8))
    for conv, used in [(ck.conv, False), (winograd, True)]:
        plans = ck.explain(jax.grad(lambda x, w, conv=conv: (conv(x, w) ** 2).sum(), (0, 1)), x, w)
        assert ["Winograd" in plan.reason for plan in plans] == [used] * 3


@pytest.mark.parametrize(("window", "options"), [((5, 5), {}), ((3, 3), {"strides": 2}), ((3,), {})])
def test_other_windows_are_refused(window, options):
    with pytest.raises(ck.SetupError, match="3x3 window"):
        winograd(*random((2, 8, 8, 8), (*window, 8, 8)), **options)
