"""Kernels write the parts of a concatenation, and the updates of a cache, in place."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from cubek_jax.primitives import fused
from tests.checks import random
from tests.fusion import layers


def rotary(x, w):
    first, second = jnp.split((x @ w).reshape(2, 90, 3, 48), 2, -1)
    cos, sin = (wave(np.arange(90 * 24).reshape(90, 1, 24), dtype=np.float32) for wave in (np.cos, np.sin))
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def rotated_halves(x, w):
    """As Hugging Face spells it."""
    y, angles = (x @ w).reshape(2, 90, 3, 48), np.arange(90 * 48, dtype=np.float32).reshape(90, 1, 48)
    return y * np.cos(angles) + jnp.concatenate([-y[..., 24:], y[..., :24]], -1) * np.sin(angles)


def branches(x, w):
    """The second part comes first, and the third needs it."""
    narrow = ck.matmul(x, w[:, :72])
    return jnp.concatenate(
        [jax.nn.relu(ck.matmul(x, w)), narrow * 2, ck.matmul(x, w[:, 30:]) * narrow.max()], -1
    )


def stacked(x, w):
    return jnp.concatenate([x[0] @ w, jnp.square(x[1] @ w)])


@pytest.mark.parametrize("function", [rotary, rotated_halves, branches, stacked])
def test_a_concatenation_is_no_copy(function, monkeypatch):
    x, w = random((2, 90, 100), (100, 144))
    assert not re.search("concatenate|slice.*x90x", ck.jit(function).lower(x, w).as_text())
    layers.assert_as_close_as_jax(layers.step(function), x, w / 10)
    monkeypatch.setattr(fused, "compiling", lambda: fused.interpret)
    np.testing.assert_allclose(
        ck.jit(lambda *args: function(*args))(x, w / 10), function(x, w / 10), atol=1e-4
    )


def by_slice(cache, new, place):
    return lax.dynamic_update_slice(cache, new[None, None], (*place, 0, 0))


def by_index(cache, new, place):
    return cache.at[place].set(new)


def decoding(write, cache, x, position):
    """Two layers on one array of keys and values, `[4, slots, heads, depth]`."""
    for layer in range(2):
        for place in (2 * layer, 2 * layer + 1):
            cache = write(cache, x[:2] * (place + 1), (place, position))
        is_filled = jnp.arange(cache.shape[1])[None] <= position
        x = jax.nn.dot_product_attention(x[None], cache[2 * layer], cache[2 * layer + 1], mask=is_filled)[0]
    return x, cache


@pytest.mark.parametrize(("write", "dtype"), [(by_slice, np.float32), (by_index, jnp.bfloat16)])
def test_a_step_of_decoding_touches_only_the_filled_part_of_its_cache(write, dtype):
    step, (cache, x) = functools.partial(decoding, write), random((4, 1000, 2, 32), (6, 32), dtype=dtype)
    assert layers.temporaries(step, cache, x, 0, donate_argnums=0) < cache.nbytes / 50
    tolerance = 20 * float(jnp.finfo(dtype).eps)
    for position in (0, 130, 999, 1000, -3):
        actual, expected = layers.fused(step, cache, x, position), jax.jit(step)(cache, x, position)
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_allclose(np.float32(ours), np.float32(theirs), tolerance, tolerance)
    given = jnp.asarray(cache).at[:, 300:].set(np.nan)
    address = given.unsafe_buffer_pointer()
    result, updated = ck.jit(step, donate_argnums=0)(given, x, 130)
    assert np.isfinite(np.float32(result)).all() and updated.unsafe_buffer_pointer() == address


def test_an_update_that_reads_its_own_array_and_leaves_the_callers_alone():
    def shifted(x, w, start):
        return lax.dynamic_update_slice(x, x[:-10] + x[:-10] @ w, (start, 0)) @ w

    x, w = map(jnp.asarray, random((300, 64), (64, 64)))
    before = np.array(x)
    np.testing.assert_allclose(ck.jit(shifted)(x, w / 8, 5), shifted(x, w / 8, 5), atol=1e-4)
    np.testing.assert_array_equal(x, before)


def test_slices_that_are_interleaved():
    def interleaved(x, w):
        return jnp.tanh(jnp.dstack(jnp.split(x @ w, 2, -1)))

    x, w = random((180, 100), (100, 144))
    layers.assert_as_close_as_jax(interleaved, x, w / 10)


def test_a_scatter_that_applies_a_function():
    assert ck.jit(lambda x: x.at[0].apply(jnp.negative))(jnp.ones(5000))[0] == -1
