"""What a profile counts, and the names in JAX's own trace. No time is judged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from tests.checks import random

X, W = random((128, 96), (96, 96))
FLOPS = 2 * 128 * 96 * 96


def model(x, w):
    for name in ("stem", 'the "größte"'):
        with jax.named_scope("net"), jax.named_scope(name):
            x = jnp.sort(jax.nn.relu(x @ w / 8), 0)

    @jax.named_scope("cell")
    def turn(x, _):
        return jnp.sort(jnp.tanh(x @ w), 0), None

    with jax.named_scope("loop"):
        return lax.scan(turn, x, length=3)[0]


@pytest.mark.short
def test_kernels_have_the_layers_and_the_work_that_explain_gives():
    step = ck.jit(model)
    profile = ck.profile(step, X, W, steps=2)
    found = {row.layer: (row.calls, row.flops) for row in profile if row.op == "matmul"}
    assert found == {"net/stem": (1, FLOPS), 'net/the "größte"': (1, FLOPS), "loop/cell": (3, 3 * FLOPS)}
    assert found.keys() == {work.layer for work in ck.explain(step, X, W).works if work.op == "matmul"}
    assert all(row.nbytes >= 2 * X.nbytes + W.nbytes for row in profile if row.op == "matmul")
    assert [row.seconds for row in profile] == sorted((row.seconds for row in profile), reverse=True)
    assert "XLA sort" in repr(profile) and "while" not in profile.table() and "GFLOP/s" in repr(profile)


@pytest.mark.short
def test_the_events_of_a_trace_are_named_by_layer(tmp_path):
    step = ck.jit(model)
    step(X, W)
    with jax.profiler.trace(tmp_path):
        jax.block_until_ready(step(X, W))
    trace = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    names = {
        event.name.partition(".")[0]
        for plane in trace.planes
        for line in plane.lines
        for event in line.events
    }
    assert "net-stem-matmul" in names and {"cell-matmul", "loop-cell-matmul"} & names


def test_a_donated_argument_survives():
    x = jnp.asarray(X)
    profile = ck.profile(ck.jit(lambda x, times: times * x @ W, donate_argnums=0, static_argnums=1), x, 2)
    assert sum(row.flops for row in profile) == FLOPS
    np.testing.assert_array_equal(x, X)


def test_a_step_that_runs_nothing_and_no_step():
    assert "A step takes" in repr(ck.profile(lambda: ()))
    with pytest.raises(ValueError, match="steps must be"):
        ck.profile(ck.matmul, X, W, steps=0)
