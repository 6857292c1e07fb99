"""One helper that checks an op on any backend against the f64 reference."""

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np

import cubek_jax as ck
from pallas_kernels import native
from tests import reference

BACKENDS = ["cpu", "interpret", "xla"]
_NOT_FOR_THE_REFERENCE = {"blueprint", "out_dtype", "precision", "algorithm"}


def random(*shapes, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind in "iu":
        info = np.iinfo(dtype)
        return [rng.integers(info.min, info.max, shape, dtype, endpoint=True) for shape in shapes]
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def tf32(x):
    """Rounded as tensor cores must get an f32, so that their products are exact."""
    return np.asarray(jax.lax.reduce_precision(x, 8, 10)) if x.dtype == np.float32 else x


def x64_for(dtype):
    return jax.enable_x64() if np.dtype(dtype).itemsize == 8 else contextlib.nullcontext()


def assert_close(actual, expected, magnitude, terms, dtype):
    """Allows one rounding to `dtype`, and that of a sum of `terms` whose sizes add up to `magnitude`."""
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    actual = np.asarray(actual)
    if not jnp.issubdtype(dtype, jnp.floating):
        return np.testing.assert_array_equal(actual, expected)
    actual, finite, info = actual.astype(np.float64), np.isfinite(expected), jnp.finfo(dtype)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    summing = np.finfo(np.float64 if dtype == np.float64 else np.float32).eps * (2 + math.sqrt(terms) / 2)
    actual, expected, magnitude = actual[finite], expected[finite], np.nan_to_num(magnitude, posinf=0)[finite]
    allowed = float(info.eps) / 2 * (abs(expected) + float(info.tiny)) + summing * magnitude
    wrong = ~(abs(actual - expected) <= allowed)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} differ: {actual[wrong][:4]} != {expected[wrong][:4]}"
    )


def check(op, *arrays, backend="cpu", checked=True, gradients=True, dtype=None, **options):
    """Checks the shape, dtype and every element of `ck.<op>`, and of its VJP under a random cotangent."""
    dtype = np.dtype(dtype or options.get("out_dtype") or jnp.result_type(*arrays))
    known = {name: value for name, value in options.items() if name not in _NOT_FOR_THE_REFERENCE}
    exact = [x if "max" in op and x.dtype.kind in "iu" else x.astype(np.float64) for x in arrays]
    with np.errstate(invalid="ignore"):
        expected, expected_vjp = getattr(reference, op)(*exact, **known)
        magnitude, magnitude_vjp = getattr(reference, op)(*map(abs, exact), **known)
    if "max" in op:
        magnitude_vjp = expected_vjp
    expected, expected_indices = expected if options.get("return_indices") else (expected, None)
    magnitude = np.zeros(expected.shape) if "max" in op else magnitude
    (cotangent,) = random(expected.shape, dtype=dtype, seed=99)
    cotangent = tf32(cotangent) if backend == "hopper" else cotangent
    gradients = gradients and jnp.issubdtype(dtype, jnp.floating)

    def function(*arrays):
        result = getattr(ck, op)(*arrays, backend=backend, **options)
        return result if options.get("return_indices") else (result, None)

    def with_gradients(cotangent, *arrays):
        result, vjp, indices = jax.vjp(function, *arrays, has_aux=True)
        return result, indices, vjp(cotangent)

    with native.configure(checked=checked):
        if gradients:
            result, indices, actual = jax.jit(with_gradients)(cotangent, *arrays)
        else:
            result, indices = function(*arrays)
    sizes = [max(x.size, 1) for x in (*arrays[:2], expected)]
    products = math.sqrt(math.prod(sizes)) if len(sizes) == 3 else max(sizes)
    taps = math.prod(arrays[1].shape[:-2]) if "conv" in op else 1
    assert_close(result, expected, magnitude, taps * products / sizes[-1], dtype)
    if expected_indices is not None:
        assert_close(indices, expected_indices, None, 0, np.int32)
    if gradients:
        cotangent = cotangent.astype(np.float64)
        with np.errstate(invalid="ignore"):
            wanted = zip(arrays, actual, expected_vjp(cotangent), magnitude_vjp(abs(cotangent)), strict=True)
        for x, gradient, want, size in wanted:
            if jnp.issubdtype(x.dtype, jnp.floating):
                assert_close(gradient, want, size, max(taps * products, sizes[-1]) / max(x.size, 1), x.dtype)
    return result
