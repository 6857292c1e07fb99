"""Fusion, however Flax, Equinox, Keras and Haiku spell their layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from tests.checks import random
from tests.fusion import layers
from tests.fusion.layers import fused, kernels

eqx = pytest.importorskip("equinox")
nnx = pytest.importorskip("flax.nnx")


@pytest.mark.parametrize(
    "norm", [nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, functools.partial(nnx.GroupNorm, num_groups=4)]
)
def test_flax(norm):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Conv(8, 32, (3, 3), rngs=rngs), norm(32, rngs=rngs), nnx.gelu, nnx.Conv(32, 8, (1, 1), rngs=rngs)
    )
    graph, weights, statistics = nnx.split(model, nnx.Param, ...)

    @functools.partial(jax.grad, has_aux=True)
    def gradients(weights, x):
        model = nnx.merge(graph, weights, statistics, copy=True)
        return jnp.square(model(x)).mean(), nnx.state(model, nnx.BatchStat)

    (x,) = random((2, 16, 16, 8))
    assert kernels(gradients, weights, x)[:2] == ["conv>", "<conv>"]
    assert layers.errors(fused(gradients, weights, x), jax.jit(gradients)(weights, x)).max() < 2e-5


def test_transposes_round_equinoxs_layers_cancel():
    keys = jax.random.split(jax.random.key(0), 3)
    model = eqx.nn.Sequential(
        [
            *(eqx.nn.Conv2d(3, 32, 3, padding=1, key=keys[0]), eqx.nn.GroupNorm(4, 32)),
            *(eqx.nn.Lambda(jax.nn.silu), eqx.nn.AvgPool2d(2, 2), eqx.nn.Conv2d(32, 16, 3, key=keys[1])),
        ]
    )
    gradients = eqx.filter_jit(eqx.filter_grad(lambda model, x: jnp.square(jax.vmap(model)(x)).mean()))
    (x,) = random((4, 3, 24, 24))
    works = ck.explain(ck.accelerate(gradients), model, x).works
    assert max(work.nbytes for work in works if work.op == "transpose") <= 2 * max(x.nbytes, 4 * 9 * 32 * 16)
    with ck.accelerated():
        actual = gradients(model, x)
    assert layers.errors(actual, gradients(model, x)).max() < 2e-5


def test_a_method_and_a_module_that_updates_itself():
    (x,) = random((2, 16, 16, 16))

    class Owner:
        @ck.jit(static_argnums=0)
        def run(self, norm, x):
            norm(x)
            return norm

    norm = Owner().run(nnx.BatchNorm(16, rngs=nnx.Rngs(0), momentum=0), x)
    np.testing.assert_allclose(norm.mean[...], x.mean((0, 1, 2)), atol=1e-6)


def test_explain_takes_equinox_models_and_keywords():
    model = eqx.nn.Sequential(
        [
            eqx.nn.Conv2d(3, 8, 3, key=jax.random.key(0)),
            eqx.nn.Lambda(jax.nn.relu),
            eqx.nn.Dropout(inference=True),
        ]
    )
    plans = ck.explain(ck.accelerate(lambda model, *, x: model(x)), model, x=jnp.ones((3, 8, 8)))
    assert [plan.op for plan in plans] == ["conv"]


def test_keras_fits_to_the_same_weights(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    x, y = random((8, 16, 16, 8), (8, 40))

    def fitted():
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [
                *(keras.Input(x.shape[1:]), keras.layers.Conv2D(48, 3, use_bias=False)),
                *(keras.layers.BatchNormalization(), keras.layers.Activation("silu")),
                *(keras.layers.SeparableConv2D(40, 3, strides=2), keras.layers.GlobalAveragePooling2D()),
            ]
        )
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(x, y, batch_size=4, verbose=0, shuffle=False)
        return model

    with ck.accelerated():
        model = fitted()
    assert layers.errors(model.get_weights(), fitted().get_weights()).max() < 1e-4
    variables = jax.tree.map(
        lambda each: each.value, (model.trainable_variables, model.non_trainable_variables)
    )
    assert kernels(model.stateless_call, *variables, x) == ["conv>", "conv", "conv>"]


def test_haiku():
    hk = pytest.importorskip("haiku")

    @hk.transform_with_state
    def network(x):
        x = hk.BatchNorm(True, True, 0.9)(hk.Conv2D(48, 3, with_bias=False)(x), is_training=True)
        return jnp.square(hk.Conv2D(16, 1)(hk.max_pool(jax.nn.silu(x), 2, 2, "VALID", -1))).mean()

    (x,) = random((2, 16, 16, 8))
    weights, state = network.init(jax.random.key(0), x)
    gradients = jax.grad(lambda weights, x: network.apply(weights, state, None, x), has_aux=True)
    assert kernels(gradients, weights, x)[0] == "conv>"
    assert layers.errors(fused(gradients, weights, x), jax.jit(gradients)(weights, x)).max() < 2e-5
