"""Runs a small Pallas kernel compiled and interpreted."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels import native


def random(shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    if np.dtype(dtype) == bool:
        return rng.random(shape) < 0.5
    if jnp.issubdtype(dtype, jnp.integer):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.standard_normal(shape).astype(dtype)


def like(shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def scratch(shape, dtype=np.float32):
    return pl.ANY(shape, np.dtype(dtype))


def lower(kernel, *arrays, semantics=None, lanes=None, **call):
    semantics = semantics or ["parallel"] * len(call.get("grid", ()))
    return native.lower(pl.pallas_call(kernel, **call), *arrays, semantics=semantics, lanes=lanes)


def run(kernel, *arrays, **options):
    return [np.asarray(out) for out in lower(kernel, *arrays, **options)(*arrays)]


def agree(kernel, *arrays, semantics=None, lanes=None, tolerance=0, **call):
    """Asserts that the compiled kernel, plain and checked, gives what the interpreter gives."""
    expected = jax.tree.leaves(pl.pallas_call(kernel, interpret=True, **call)(*arrays))
    for checked in (False, True):
        with native.configure(checked=checked):
            results = run(kernel, *arrays, semantics=semantics, lanes=lanes, **call)
        for result, want in zip(results, map(np.asarray, expected), strict=True):
            assert (result.shape, result.dtype) == (want.shape, want.dtype)
            if jnp.issubdtype(want.dtype, jnp.floating):
                np.testing.assert_allclose(result.astype(float), want.astype(float), tolerance, tolerance)
            else:
                np.testing.assert_array_equal(result, want)


def agree_on(function, *arrays, **options):
    """The same for a function of whole arrays."""
    shapes = jax.tree.leaves(jax.eval_shape(function, *arrays))

    def kernel(*refs):
        results = function(*(ref[...] for ref in refs[: len(arrays)]))
        for ref, result in zip(refs[len(arrays) :], jax.tree.leaves(results), strict=True):
            ref[...] = result

    agree(kernel, *arrays, out_shape=[like(s.shape, s.dtype) for s in shapes], **options)


def elementwise(function, *arrays, block):
    """The kernel and the call's options for a function of blocks of one-dimensional arrays."""
    shapes = jax.tree.leaves(jax.eval_shape(function, *arrays))
    spec = pl.BlockSpec((block,), lambda i: (i,))

    def kernel(*refs):
        results = jax.tree.leaves(function(*(ref[...] for ref in refs[: len(arrays)])))
        for ref, result in zip(refs[len(arrays) :], results, strict=True):
            ref[...] = result

    specs = {"in_specs": [spec] * len(arrays), "out_specs": [spec] * len(shapes)}
    return kernel, {"out_shape": shapes, "grid": (pl.cdiv(arrays[0].shape[0], block),), **specs}
