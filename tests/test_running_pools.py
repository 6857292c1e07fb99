"""Pools whose large windows are scanned, and not gathered."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from tests.checks import check, random


@pytest.fixture
def always_running(prefer):
    prefer("running")


def _routines(op, x, **options):
    step = jax.value_and_grad(lambda x: getattr(ck, op)(x, **options).sum())
    return [plan.routine for plan in ck.explain(step, x)]


@pytest.mark.parametrize("op", ["max_pool", "avg_pool"])
def test_large_windows_run_and_small_ones_gather(op, two_avx2_cores):
    x = jnp.ones((8, 20, 20, 256))
    assert _routines(op, x, window_shape=9, strides=1, padding=4) == ["running"] * 2
    assert _routines(op, x, window_shape=3, strides=2, padding=1) == ["pool"] * 2
    assert _routines(op, x, window_shape=9, strides=1, dilation=2) == ["pool"] * 2


@pytest.mark.parametrize("seed", range(int(os.environ.get("CUBEK_SEEDS", "8"))))
def test_any_window_with_ties_and_nans(always_running, seed):
    rng = np.random.default_rng(seed)
    rank, op = seed % 3 + 1, "avg_pool" if seed % 4 == 3 else "max_pool"
    window = rng.integers(1, 8, rank).tolist()
    sizes = [taps + int(rng.integers(0, 9 if axis else 50)) for axis, taps in enumerate(window)]
    options = {
        "window_shape": window,
        "strides": rng.choice([1, 1, 2, 3, 5], rank).tolist(),
        "padding": [rng.integers(0, taps, 2).tolist() for taps in window],
        "ceil_mode": bool(rng.integers(2)),
    }
    options |= {"count_include_pad": seed % 8 == 3} if op == "avg_pool" else {"return_indices": seed % 2 == 0}
    values = [-np.inf, -0.0, 0.0, 1, 2, np.nan] if op == "max_pool" else [-3, -1, 0.5, 1, 2, np.nan]
    shape = (2, *sizes, int(rng.choice([1, 3, 8, 37])))
    x = rng.choice(np.float32(values), shape, p=[0.5, 0.2, 0.2, 0.06, 0.03, 0.01])
    assert (
        _routines(op, x, **{**options, **({"return_indices": False} if op == "max_pool" else {})})
        == ["running"] * 2
    )
    check(op, x, **options)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int8])
def test_narrow_maxima(always_running, dtype):
    check("max_pool", *random((1, 21, 19, 11), dtype=dtype), window_shape=(17, 16), strides=1, padding=5)


def test_a_huge_value_leaves_no_trace_in_later_windows(always_running):
    (x,) = random((1, 200, 2))
    x[0, 10], x[0, 60] = 1e30, np.inf
    check("avg_pool", x, window_shape=20, strides=1, backend="interpret")


def test_a_long_moving_average_keeps_its_digits():
    x = jnp.full((1, 60_000, 1), 0.1)
    assert _routines("avg_pool", x, window_shape=20_000, strides=1) == ["running"] * 2
    np.testing.assert_allclose(ck.avg_pool(x, 20_000, 1), 0.1, rtol=1e-6)
