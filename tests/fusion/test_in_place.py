"""Kernels read slices, transposes and broadcasts where they lie."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from pallas_kernels import native
from pallas_kernels.cpu.call import Launcher
from pallas_kernels.cpu.routines import BACKEND
from pallas_kernels.problems import Fused
from tests.fusion import layers


def whole_numbers(*shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, shape).astype(np.float32) for shape in shapes]


def gate(x, w):
    value, weight = jnp.split(x @ w, 2, -1)
    return (value * jax.nn.relu(weight)) @ w[:, :72].T


def heads(x, w):
    q, k, _ = (part.reshape(2, 88, 4, 40) for part in jnp.split(x @ w, 3, -1))
    return jnp.einsum("bqhd,bkhd->bhqk", q, k)


def max_pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


# Each with its arguments' shapes, and the views that its kernels should read.
PROGRAMS = {
    "gate": (gate, [(2, 90, 100), (100, 144)], 3),
    "heads": (heads, [(2, 88, 64), (64, 480)], 2),
    "crop": (lambda x, w: layers.conv(x[1:, 2:-3, 1:, 5:26], w), [(3, 19, 17, 40), (3, 3, 21, 24)], 1),
    "every other": (lambda x, w: layers.conv(x[:, ::2, 1::3], w), [(3, 19, 37, 24), (3, 3, 1, 24)], 1),
    "pool": (lambda x: max_pool(x[..., 3:20]), [(2, 19, 17, 24)], 1),
    "residual": (lambda x, w, y: x @ w + y[7:, 9:90], [(190, 70), (70, 81), (197, 93)], 1),
    "sum": (lambda x: (x[:, 3:70] * x[:, 70:137]).sum(0), [(301, 139)], 2),
    "broadcast": (
        lambda x, w: layers.conv(jnp.broadcast_to(x, (3, 12, 11, 16)), w),
        [(3, 1, 1, 16), (3, 3, 16, 8)],
        1,
    ),
}


def views(function, *arguments):
    found = []
    for plan in layers.passes(function, *arguments):
        problem = plan.problem
        sweeps = [*dict(problem.heads).values(), problem.tail] if isinstance(problem, Fused) else [problem]
        for sweep in sweeps:
            terms = getattr(sweep, "terms", ())
            found += [term for term in terms if term.is_strided or sweep.work == 1]
    return found


@pytest.mark.parametrize("name", PROGRAMS)
def test_views_are_read_in_place(name):
    function, shapes, count = PROGRAMS[name]
    arguments = whole_numbers(*shapes)
    assert len(views(function, *arguments)) == count
    assert not re.search("slice|transpose", ck.jit(function).lower(*arguments).as_text())
    np.testing.assert_array_equal(layers.fused(function, *arguments), jax.jit(function)(*arguments))


def layer_of_a_stack(x, stack, layer, column):
    return (
        x
        @ lax.dynamic_slice(stack, (layer, 0 * layer, column), (1, 96, 130), allow_negative_indices=False)[0]
    )


@pytest.mark.parametrize("dtype", [np.int32, np.int8, np.uint32])
def test_a_start_at_run_time_is_clamped_as_in_lax(dtype):
    x, stack = whole_numbers((100, 96), (5, 96, 330))
    (term,) = views(layer_of_a_stack, x, stack, dtype(0), dtype(0))
    assert term.has_offset
    limits = np.iinfo(dtype)
    for starts in np.array([(0, 0), (3, 101), (5, limits.max), (limits.max, 1), (limits.min, 7)], dtype):
        layer, column = (
            min(max(int(start), 0), limit) for start, limit in zip(starts, (4, 200), strict=True)
        )
        actual = layers.fused(layer_of_a_stack, x, stack, *starts)
        np.testing.assert_array_equal(actual, x @ stack[layer, :, column : column + 130])


def test_the_interpreter_reads_the_same_view():
    x, stack = whole_numbers((100, 96), (5, 96, 330))
    (plan,) = layers.passes(layer_of_a_stack, x, stack, 0, 0)
    operands = {"x": x, "w.term0": stack.ravel(), "w.term0.offset": np.int32(2 * 96 * 330 + 17)}
    launcher = Launcher(native.settings(), interprets=True)
    result = jax.jit(lambda operands: BACKEND.launch(plan, operands, launcher))(operands)["result"]
    np.testing.assert_array_equal(result.reshape(100, 130), x @ stack[2, :, 17:147])


def test_an_array_that_is_updated_in_place_is_not_held_for_a_later_kernel():
    def step(ring, w, i):
        oldest = lax.dynamic_index_in_dim(ring, i, keepdims=False)
        ring = lax.dynamic_update_index_in_dim(ring, 2 * oldest, i, 0)
        return ring, (oldest + ring.max()) @ w

    assert not any(term.has_offset for term in views(step, *whole_numbers((40, 128, 128), (128, 128)), 3))
