"""Work on what a program closes over is done once, and such weights are packed once, while it is compiled."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from pallas_kernels.cpu.matmul.tiling import Tiling
from pallas_kernels.problems import Fused
from tests.checks import random
from tests.fusion import layers

IMAGES, ROWS = random((2, 9, 11, 21), (70, 300))
DENSE, DEPTHWISE, GROUPED, LAYER, SCALES = random(
    (3, 3, 21, 37), (3, 3, 1, 21), (2, 2, 7, 15), (300, 131), 131
)
CODES, BYTES = random((300, 131), (70, 300), dtype=np.int8)


def packed_once(function, x):
    """For each product, the factors that its kernel finds packed."""
    plans = [plan.core or plan for plan in ck.explain(ck.jit(function), x) if plan.blueprint]
    tilings = [Tiling(plan.problem, plan.blueprint) for plan in plans]
    return [[stage.view.name for stage in (t.lhs, t.rhs) if t.is_prepacked(stage)] for t in tilings]


def channels_first(x):
    return lax.conv(jnp.moveaxis(x, -1, 1), jnp.asarray(DENSE).transpose(3, 2, 0, 1), (2, 2), "SAME")


PROGRAMS = {
    "dense": (lambda x: jnp.tanh(layers.conv(x, DENSE)), IMAGES, [["w"]]),
    "depthwise": (lambda x: layers.conv(x, DEPTHWISE), IMAGES, [["w"]]),
    "grouped": (lambda x: layers.conv(x, GROUPED), IMAGES, [["w"]]),
    "transposed": (channels_first, IMAGES, [["w"]]),
    "scaled": (lambda x: jax.nn.relu(x @ (LAYER * jnp.exp(SCALES) - jnp.mean(LAYER, 0))), ROWS, [["w"]]),
    "on_the_left": (lambda x: jax.nn.relu(jnp.matmul(LAYER.T, x)), ROWS.T, [["x"]]),
    "with_its_gradient": (layers.step(lambda x: jnp.tanh(layers.conv(x, DENSE))), IMAGES, [["w"], ["w"]]),
    "stride_phases": (layers.step(lambda x: jnp.tanh(layers.conv(x, DENSE, 2))), IMAGES, [["w"], []]),
}


@pytest.mark.short
@pytest.mark.parametrize("name", PROGRAMS)
def test_captured_weights(name):
    function, x, expected = PROGRAMS[name]
    assert packed_once(function, x) == expected
    assert layers.errors(layers.fused(function, x), jax.jit(function)(x)).max() < 1e-5


def test_captured_integers():
    exact = BYTES.astype(np.int32) @ CODES.astype(np.int32)
    np.testing.assert_array_equal(
        layers.fused(lambda x: ck.matmul(x, CODES, out_dtype=np.int32), BYTES), exact
    )


def test_the_users_checks_do_not_see_the_steps_of_a_captured_weight():
    x, w = jnp.asarray(IMAGES), jnp.asarray(DEPTHWISE)

    def function(x):
        return layers.conv(x, jnp.where(w > 0, jnp.sqrt(w), 0))

    with jax.debug_nans(True), jax.transfer_guard("disallow"):
        actual = ck.jit(function)(x)
    assert layers.errors(actual, jax.jit(function)(x)).max() < 1e-5


def unrolled(x):
    weights = jnp.asarray(DEPTHWISE)
    return layers.conv(layers.conv(layers.conv(x, weights), weights), weights)


@pytest.mark.parametrize(
    "function, x",
    [
        (lambda x: jnp.tanh(x @ (jnp.asarray(CODES).astype(np.float32) * SCALES)), ROWS),
        (lambda x: jnp.tanh(x @ jnp.broadcast_to(SCALES, LAYER.shape)), ROWS),
        (unrolled, IMAGES),
    ],
)
def test_the_executable_does_not_grow_far_past_what_was_captured(function, x):
    problems = [plan.problem for plan in ck.explain(ck.jit(function), x)]
    assert problems and not any(isinstance(problem, Fused) and problem.constants for problem in problems)


TABLE = jnp.asarray(random((600, 10, 10))[0])
KEY, SMALL = jax.random.key(0), ck.quantize(LAYER, "int4", block_size=20, axis=0)


def summed(s):
    return TABLE.sum(-1) * s


ONCE = {
    "sum": summed,
    "put": lambda s: jax.device_put(TABLE).sum(-1) * s,
    "variance": lambda s: jnp.exp(TABLE).var((1, 2))[:, None] * s,
    "sort": lambda s: jnp.sort(TABLE * 2)[..., 3] + s,
    "product": lambda s: (jnp.asarray(ROWS) @ LAYER).sum() * s,
    "quantized": lambda s: (ROWS @ SMALL).max() * s,
    "pool": lambda s: ck.max_pool(TABLE, (10,), 10)[:, 0] * s,
    "key": lambda s: jax.random.normal(KEY, (600, 10)) * s,
    "result": lambda s: (TABLE.sum(-1), s),
    "scan": lambda s: lax.scan(lambda s, _: (jnp.tanh(summed(s)), None), s, length=3)[0],
    "before a scan": lambda s: (lambda t: lax.fori_loop(0, 3, lambda _, s: t.max(-1) - s, s))(TABLE.mT * 2),
    "while": lambda s: lax.while_loop(lambda s: summed(s).max() < 1e4, lambda s: abs(summed(s)), s),
    "cond": lambda s: lax.cond(s[0, 0] < 9, summed, lambda s: TABLE.min(1) * s, s),
    "checkpoint": jax.grad(lambda s: jnp.tanh(jax.checkpoint(summed)(s)).sum()),
}


@pytest.mark.short
@pytest.mark.parametrize("name", ONCE)
def test_work_on_captured_arrays_is_done_once(name):
    (s,) = random((600, 10))
    lowered = ck.jit(ONCE[name]).lower(s)
    assert not re.search(
        r"cubek_(matmul|max_pool)|stablehlo\.(sort|dot_general|exponential|xor)", lowered.as_text()
    )
    assert all(plan.problem.size <= s.size for plan in ck.explain(ck.jit(ONCE[name]), s))
    assert not re.search(r"stablehlo.reduce\(.*600x10x10", lowered.as_text())
    assert layers.errors(lowered.compile()(s), jax.jit(ONCE[name])(s)).max() < 1e-5


def test_a_callback_on_captured_arrays_runs_in_every_call():
    calls = []
    like = jax.ShapeDtypeStruct((), np.float32)
    function = ck.jit(lambda s: jax.pure_callback(lambda x: calls.append(1) or x, like, TABLE.sum()) * s)
    for _ in range(2):
        function(1.0).block_until_ready()
    assert len(calls) == 2


def test_weights_that_a_loop_captures_are_packed_once():
    def function(x):
        return lax.scan(lambda x, _: (jnp.tanh(layers.conv(x, DEPTHWISE)), None), x, length=3)[0]

    assert packed_once(function, IMAGES) == [["w"]]
    assert layers.errors(layers.fused(function, IMAGES), jax.jit(function)(IMAGES)).max() < 1e-5


def test_many_branches_share_one_large_array_and_a_loop_is_left_for_the_call():
    w = jnp.asarray(random((1024, 1024))[0])

    def function(x):
        for _ in range(4):
            x = lax.cond(x[0, 0] > 0, lambda x: jnp.tanh(x @ w), jnp.sin, x)
        return x + lax.fori_loop(0, 10**9, lambda _, table: jnp.tanh(table), TABLE).sum()

    # Its text has two digits to a byte.
    assert len(ck.jit(function).lower(jnp.ones((64, 1024))).as_text()) < 3 * w.nbytes
