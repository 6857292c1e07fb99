"""Calls outside `jit` skip their Python, and still see every change to their arguments."""

import contextlib
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from cubek_jax.ops import products
from cubek_jax.programs import accelerate
from pallas_kernels.support.compat import traces

pytestmark = pytest.mark.short

A, B = np.ones((2, 3), np.float32), np.ones((3, 4), np.float32)
SCALE = 1.0


def _matmul(epilogue):
    return float(ck.matmul(jnp.asarray(A), jnp.asarray(B), epilogue=epilogue)[0, 0])


def _scaled(sums):
    return sums * SCALE


@contextlib.contextmanager
def _never_called(owner, name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *_, **__: pytest.fail(f"{name} ran again"))
        yield


@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        lambda: jax.nn.relu,
        lambda: jax.nn.gelu,
        lambda: jax.nn.silu,
        lambda: jnp.tanh,
        lambda: functools.partial(jax.nn.leaky_relu, negative_slope=0.2),
    ],
)
def test_a_second_call_checks_and_traces_nothing(make):
    first = _matmul(make())
    with _never_called(products, "apply"):
        assert _matmul(make()) == first


def test_an_epilogue_is_traced_again_when_what_it_reads_changes(monkeypatch):
    scale, listed, table, options, array = (
        1.0,
        [1.0],
        {"scale": 1.0},
        types.SimpleNamespace(scale=1.0),
        np.ones(()),
    )
    epilogues = [
        lambda sums: sums * scale,
        lambda sums: sums * listed[0],
        lambda sums: sums * table["scale"],
        lambda sums: sums * options.scale,
        lambda sums: sums * float(array),
        lambda sums: (lambda: _scaled(sums))(),
    ]
    assert set(map(_matmul, epilogues)) == {3}
    scale = listed[0] = table["scale"] = options.scale = array[()] = 2.0
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert set(map(_matmul, epilogues)) == {6}


def test_an_epilogue_may_read_a_file_or_an_odd_object(tmp_path):
    class Options(dict):
        __getattr__ = dict.__getitem__

    file, options = str(tmp_path / "scale.npy"), Options()
    for scale in (1.0, 2.0):
        np.save(file, scale)
        options["scale"] = scale
        assert _matmul(lambda sums: sums * float(np.load(file))) == 3 * scale
        assert _matmul(lambda sums: sums * options.scale) == 3 * scale


def test_options_that_only_compare_equal_stay_apart():
    x = jnp.ones((1, 4, 4, 2))
    ck.max_pool(x, (1, 1), 1)
    for window, strides in [((1, 1), True), ((1.0, 1), 1)]:
        with pytest.raises(TypeError, match="integers"):
            ck.max_pool(x, window, strides)
    signs = [np.signbit(_matmul(lambda sums, zero=zero: sums * zero)) for zero in (0.0, -0.0)]
    assert signs == [False, True]
    with pytest.raises(TypeError, match="multiple values"):
        ck.max_pool(x, 1, 1, strides=1)


def test_accelerate_runs_no_rule_for_a_second_call_and_leaves_plain_calls_plain():
    x, w = jnp.ones((1, 8, 6, 6)), jnp.ones((8, 8, 3, 3))
    layer = jax.jit(lambda x: lax.conv(x, w, (1, 1), "SAME"))
    # The two differ in a long sum, where XLA adds the terms in their order, and loses all but the first.
    pool = jax.jit(lambda x: lax.reduce_window(x, 0.0, lax.add, (2000,), (2000,), "VALID"))
    terms = jnp.ones(2000).at[0].set(2**24)

    def model():
        return jnp.tanh(layer(x) + lax.conv(x, w, (1, 1), "SAME")), pool(terms)

    plain, accelerated = model(), ck.accelerate(model)()
    assert (plain[1] != accelerated[1]).all()
    with _never_called(accelerate, "_rewritten"), _never_called(accelerate._Replacing, "replace"):
        jax.tree.map(np.testing.assert_array_equal, ck.accelerate(model)(), accelerated)
        jax.tree.map(np.testing.assert_array_equal, model(), plain)


def test_jax_still_blames_the_users_own_line():
    (call,) = jax.make_jaxpr(lambda x: jax.jit(lambda x: jnp.sin(x))(x))(1.0).eqns
    assert all(
        "test_eager.py" in traces.source_line(equation) for equation in (call, *call.params["jaxpr"].eqns)
    )
