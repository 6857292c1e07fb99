"""Pooling, beyond the seeded random problems."""

import jax
import numpy as np
import pytest

import cubek_jax as ck
from pallas_kernels import native
from tests import reference
from tests.checks import BACKENDS, assert_close, check, random, x64_for


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64])
def test_integer_max(backend, dtype):
    (x,) = random((2, 7, 6, 11), dtype=dtype)
    x[0, :3] = np.iinfo(dtype).min
    with x64_for(dtype):
        check("max_pool", x, window_shape=(2, 3), strides=2, padding=2, return_indices=True, backend=backend)


@pytest.mark.parametrize("op", ["max_pool", "avg_pool"])
@pytest.mark.parametrize(("shape", "window"), [((2, 40, 37, 5), (17, 16)), ((1, 70_000, 2), (66_000,))])
def test_windows_with_more_taps_than_a_byte_counts(op, shape, window):
    check(op, *random(shape), window_shape=window, strides=[size // 4 for size in window], padding=3)


def test_a_wide_global_pool():
    check("adaptive_avg_pool", *random((3, 50, 47, 300)), output_shape=1)


@pytest.mark.parametrize("op", ["max_pool", "avg_pool"])
def test_many_programs_and_non_finite_inputs(op):
    (x,) = random((3, 61, 50, 44))
    x.flat[::997], x.flat[::1009] = np.nan, np.inf
    check(op, x, window_shape=3, strides=2, padding=1)


def test_many_small_images():
    check("max_pool", *random((70, 301, 4, 3)), window_shape=(2,), strides=2, return_indices=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sizes", [(9,), (3, 5), (2, 3, 4)])
def test_unpooling_any_indices(backend, sizes):
    y, cotangent = random((2, *[3] * len(sizes), 19), (2, *sizes, 19))
    indices = np.random.default_rng(0).integers(-3, np.prod(sizes) + 3, y.shape, np.int32)
    with native.configure(checked=True):
        result, vjp = jax.vjp(lambda y: ck.max_unpool(y, indices, sizes, backend=backend), y)
        (gradient,) = vjp(cotangent)
    expected, expected_vjp = reference.max_unpool(y, indices, sizes)
    assert_close(result, expected, np.zeros(expected.shape), 0, np.float32)
    np.testing.assert_array_equal(gradient, expected_vjp(cotangent)[0])


def test_a_float_with_no_infinity():
    x = np.float32([1, 2, 3, 4, 5]).astype(jax.numpy.float8_e4m3fn).reshape(1, 5, 1)
    assert np.float32(ck.max_pool(x, 2, 2)).ravel().tolist() == [2, 4]


@pytest.mark.parametrize("x64", [False, True])
def test_wide_indices_do_not_wrap_into_range(x64):
    with jax.enable_x64(x64):
        indices = np.int64([2**32 + 1, 0]).reshape(1, 2, 1)
        result = ck.max_unpool(np.ones((1, 2, 1)), jax.numpy.asarray(indices) if x64 else indices, 2)
    assert result.ravel().tolist() == [1, 0]


def test_max_saves_one_byte_per_output_and_not_its_input():
    (x,) = random((2, 8, 8, 4))
    _, vjp = jax.vjp(lambda x: ck.max_pool(x, 3, 2, 1), x)
    assert [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(vjp)] == [((2, 4, 4, 4), np.uint8)]
