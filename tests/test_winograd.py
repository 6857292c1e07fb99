"""`algorithm="winograd"`. Its error follows the size of a whole tile's values, not that of each sum."""

import functools
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from pallas_kernels import native
from tests import reference
from tests.checks import random, x64_for

winograd = functools.partial(ck.conv, algorithm="winograd")


@pytest.fixture
def always_winograd(prefer):
    prefer("winograd")
    prefer("winograd_apart")


def _routines(function, *arrays):
    plans = [plan.core or plan for plan in ck.explain(function, *arrays)]
    return [plan.routine for plan in plans if plan.op.startswith("conv") or hasattr(plan.problem, "form")]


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
        ((2, 2, 13, 9, 35), 19, {"padding": [(3, 0), (-1, 2)]}, jnp.bfloat16, "cpu"),
        ((5, 3, 30, 9), 10, {"padding": [(0, 1), (-2, -1)]}, np.float64, "cpu"),
        pytest.param((1, 6, 5, 3), 4, {}, np.float32, "interpret", marks=pytest.mark.short),
    ],
)
def test_all_three_passes(always_winograd, x, outputs, options, dtype, backend):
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


@pytest.mark.parametrize("seed", range(int(os.environ.get("CUBEK_SEEDS", "3"))))
def test_any_blocks_in_one_kernel(seed):
    rng = np.random.default_rng(seed)
    lanes = native.settings().target.device.lanes(np.dtype(np.float32))

    def blueprint(split_k=1):
        partition, stage = rng.integers(1, [5, 3, 4]).tolist(), rng.integers(1, [8, 4, 5]).tolist()
        return ck.Blueprint((1, lanes, 1), partition, stage, batch=int(rng.choice([16, 36])), split_k=split_k)

    blueprints = {"forward": blueprint(), "input_grad": blueprint(), "weight_grad": blueprint(split_k=2)}
    inputs, outputs = rng.integers(1, 40, 2).tolist()
    arrays = random((3, *rng.integers(9, 20, 2), inputs), (3, 3, inputs, outputs), (outputs,))
    padding = rng.integers(-1, 3, (2, 2)).tolist()
    expected, expected_vjp = reference.conv(*map(np.float64, arrays), padding=padding)
    (cotangent,) = random(expected.shape, seed=1)

    def passes(*arrays):
        result, vjp = jax.vjp(functools.partial(winograd, padding=padding, blueprint=blueprints), *arrays)
        return result, *vjp(cotangent)

    assert _routines(passes, *arrays) == ["winograd"] * 3
    with native.configure(checked=True):
        results = jax.jit(passes)(*arrays)
    for actual, wanted in zip(results, [expected, *expected_vjp(np.float64(cotangent))], strict=True):
        assert_near(actual, wanted, np.float32)


def test_any_other_blueprint_goes_through_memory_in_chunks():
    blueprint = ck.Blueprint((1, 4, 1), (4, 2, 2), (16, 2, 8), lhs_order="unpacked")
    by_role = dict.fromkeys(("forward", "input_grad", "weight_grad"), blueprint)
    winograd = functools.partial(ck.conv, algorithm="winograd", blueprint=by_role)
    x, w, bias, cotangent = random((3, 120, 124, 16), (3, 3, 16, 16), (16,), (3, 120, 124, 16))

    def passes(conv):
        result, vjp = jax.vjp(functools.partial(conv, padding=1, epilogue=jnp.tanh), x, w / 50, bias)
        return result, *vjp(cotangent)

    assert "stablehlo.while" in jax.jit(winograd).lower(x, w).as_text()
    for actual, expected in zip(passes(winograd), passes(ck.conv), strict=True):
        assert_near(actual, np.float64(expected), np.float32)


def test_an_ensemble_with_an_epilogue(always_winograd):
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


def test_it_gives_way_where_direct_is_faster(two_avx2_cores):
    def routines(x, w):
        return _routines(
            functools.partial(winograd, padding=1),
            *(jax.ShapeDtypeStruct(shape, np.float32) for shape in (x, w)),
        )

    assert routines((8, 28, 28, 128), (3, 3, 128, 128)) == ["winograd"]
    assert routines((1, 2, 2, 512), (3, 3, 512, 512)) == ["direct"]


def _layer(x, w):
    numbers = "NHWC", "HWIO", "NHWC"
    return jnp.tanh(lax.conv_general_dilated(x * 2, w, (1, 1), "SAME", dimension_numbers=numbers)) + x


def _model(x, w):
    """A 3x3 of lax's and one of ours, another in a loop, and a strided one."""
    x = ck.conv(_layer(x, w), w, padding=1)
    x = lax.scan(lambda x, _: (_layer(x, w), None), x, length=2)[0]
    return ck.conv(x, w, strides=2)


def _in_accelerated(function):
    def call(*arrays):
        with ck.accelerated(algorithm="winograd"):
            return jax.jit(function)(*arrays)

    return call


@pytest.mark.parametrize(
    "wrap",
    [
        ck.jit(algorithm="winograd"),
        lambda function: ck.jit(ck.jit(function, algorithm="winograd")),
        lambda function: pickle.loads(
            pickle.dumps(ck.accelerate(ck.accelerate(function), algorithm="winograd"))
        ),
        _in_accelerated,
    ],
)
def test_whole_programs_may_allow_it(wrap):
    x, w = random((2, 16, 16, 32), (3, 3, 32, 32))
    assert "winograd" not in _routines(ck.jit(_model), x, w)
    assert _routines(wrap(_model), x, w) == ["winograd"] * 3 + ["direct"]
    assert_near(wrap(_model)(x, w / 30), np.float64(_model(x, w / 30)), np.float32)


def test_a_training_step_fuses_round_it():
    x, w = random((2, 16, 16, 32), (3, 3, 32, 32))
    step = jax.grad(lambda x, w: (_layer(_layer(x, w), w) ** 2).sum(), (0, 1))
    fast = ck.jit(step, algorithm="winograd")
    assert _routines(fast, x, w) == ["winograd"] * 6
    assert any(plan.core and plan.problem.tail for plan in ck.explain(fast, x, w))
    with native.configure(checked=True):
        for actual, expected in zip(fast(x, w / 30), step(x, w / 30), strict=True):
            assert_near(actual, np.float64(expected), np.float32)


@pytest.mark.parametrize("start", [ck.jit, ck.accelerated, functools.partial(ck.accelerate, _model)])
def test_an_unknown_algorithm_is_refused_at_once(start):
    with pytest.raises(ValueError, match='"direct" or "winograd"'):
        start(algorithm="fft")
