"""Unchanged Flax and Equinox models give their own outputs and gradients, with nothing left to XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from tests.checks import random
from tests.transforms.comparing import assert_same, left_to_xla, on_kernels, ops


def initial(_, shape, dtype):
    """The libraries' own initializers compile for a second per shape."""
    return jnp.asarray(random(shape, dtype=dtype)[0] / 4)


INITIAL = {"kernel_init": initial, "bias_init": initial}


@pytest.fixture
def nnx():
    # The short suite is collected where Flax and Equinox are not installed.
    from flax import nnx

    return nnx


def flax_model(name, nnx):
    """A model, and the shape of its input."""
    rngs = nnx.Rngs(0)
    norm = functools.partial(nnx.BatchNorm, rngs=rngs)
    conv, transposed = (
        functools.partial(layer, **INITIAL, rngs=rngs) for layer in (nnx.Conv, nnx.ConvTranspose)
    )

    class Skip(nnx.Module):
        def __init__(self, join, *layers):
            self.join, self.body = join, nnx.Sequential(*layers)

        def __call__(self, x):
            return self.join(x, self.body(x))

    def pool(function, *args):
        return lambda x: function(x, *args)

    if name == "resnet":
        block = Skip(
            jnp.add, conv(8, 8, (3, 3)), norm(8), nnx.relu, conv(8, 8, (3, 3), use_bias=False), norm(8)
        )
        layers = [conv(3, 8, (5, 5), 2), pool(nnx.max_pool, (3, 3), (2, 2), "SAME"), block, nnx.relu]
        return nnx.Sequential(*layers), (2, 14, 12, 3)
    if name == "depthwise":
        depthwise = conv(12, 12, (3, 3), 2, feature_group_count=12)
        return nnx.Sequential(conv(4, 12, (1, 1)), nnx.relu6, depthwise, nnx.silu), (2, 9, 8, 4)
    if name == "unet":
        up = transposed(4, 6, (3, 3), (2, 2))
        level = Skip(
            lambda *both: jnp.concatenate(both, -1), pool(nnx.max_pool, (2, 2), (2, 2)), nnx.gelu, up
        )
        last = transposed(10, 2, (2, 2), (2, 2), transpose_kernel=True)
        return nnx.Sequential(level, last), (2, 8, 6, 4)
    causal = conv(6, 6, 3, kernel_dilation=4, padding="CAUSAL")
    layers = [conv(1, 6, 9, 4), jnp.tanh, causal, pool(nnx.avg_pool, (3,), (2,), "SAME", False)]
    return nnx.Sequential(*layers), (2, 101, 1)


def equinox_model(name):
    import equinox as eqx
    from equinox import nn

    class Skip(eqx.Module):
        join: object
        body: nn.Sequential

        def __call__(self, x, key=None):
            return self.join(x, self.body(x))

    def layer(kind, *args, **options):
        shapes = eqx.filter_eval_shape(kind, *args, **options, key=jax.random.key(0))
        return jax.tree.map(lambda x: initial(None, x.shape, x.dtype), shapes)

    conv, relu = functools.partial(layer, nn.Conv2d), nn.Lambda(jax.nn.relu)
    if name == "resnet":
        body = nn.Sequential([conv(8, 8, 3, padding=1), nn.GroupNorm(2, 8), relu, conv(8, 8, 3, padding=1)])
        return nn.Sequential([conv(3, 8, 5, 2, 2), nn.MaxPool2d(3, 2, 1), Skip(jnp.add, body)]), (
            2,
            3,
            14,
            12,
        )
    if name == "depthwise":
        return nn.Sequential([conv(4, 12, 1), relu, conv(12, 12, 3, 2, 1, groups=12)]), (2, 4, 9, 8)
    if name == "unet":
        up = layer(nn.ConvTranspose2d, 4, 6, 3, 2, padding=1, output_padding=1)
        level = Skip(lambda *both: jnp.concatenate(both), nn.Sequential([nn.MaxPool2d(2, 2), relu, up]))
        return nn.Sequential([level, conv(10, 2, 1)]), (2, 4, 8, 6)
    causal = layer(nn.Conv1d, 6, 6, 3, padding=[(8, 0)], dilation=4)
    return nn.Sequential([layer(nn.Conv1d, 1, 6, 9, 4), relu, causal, nn.AvgPool1d(3, 2, 1)]), (2, 1, 101)


def assert_close(actual, expected):
    """Each array on its own scale, except that a bias before a norm has a gradient of pure rounding."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert jax.tree.structure(ours) == jax.tree.structure(theirs)
        pairs = list(zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True))
        noise = 1e-5 * max(abs(np.asarray(wanted)).max() for _, wanted in pairs)
        for found, wanted in pairs:
            if abs(np.asarray(wanted)).max() > noise:
                assert_same(found, wanted, 1e-5)
            else:
                assert found.shape == wanted.shape and abs(np.asarray(found)).max() <= noise


models = pytest.mark.parametrize("name", ["resnet", "depthwise", "unet", "audio"])


@models
def test_flax(name, nnx):
    model, shape = flax_model(name, nnx)
    graph, state = nnx.split(model)

    def step(on_model, state, x):
        def loss(model, x):
            y = on_model(model)(x)
            return jnp.sin(y).sum(), y

        model = nnx.merge(graph, state, copy=True)
        gradients, y = nnx.grad(loss, argnums=(0, 1), has_aux=True)(model, x)
        return y, *gradients, nnx.state(model)

    plain, (x,) = functools.partial(step, lambda model: model), random(shape)
    expected = jax.jit(plain)(state, x)
    assert_close(on_kernels(functools.partial(step, ck.accelerate), state, x), expected)
    assert_close(on_kernels(ck.accelerate(plain), state, x), expected)


@models
def test_equinox(name):
    import equinox as eqx

    model, shape = equinox_model(name)
    arrays, static = eqx.partition(model, eqx.is_array)

    def step(on_model, arrays, x):
        def loss(both):
            y = jax.vmap(on_model(both[0]))(both[1])
            return jnp.sin(y).sum(), y

        gradients, y = eqx.filter_grad(loss, has_aux=True)((eqx.combine(arrays, static), x))
        return y, *gradients

    plain, (x,) = functools.partial(step, lambda model: model), random(shape)
    expected = jax.jit(plain)(arrays, x)
    assert_close(on_kernels(functools.partial(step, ck.accelerate), arrays, x), expected)
    assert_close(on_kernels(ck.accelerate(eqx.filter_jit(plain)), arrays, x), expected)


@pytest.mark.parametrize("order", ["inside jit", "outside jit"])
def test_a_flax_module_still_updates_itself(order, nnx):
    def call(model, x):
        return model(x)

    def build():
        rngs = nnx.Rngs(0)
        layers = (
            nnx.Conv(8, 8, (3, 3), **INITIAL, rngs=rngs),
            nnx.BatchNorm(8, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )
        return nnx.Sequential(*layers)

    ours = {
        "inside jit": nnx.jit(ck.accelerate(call)),
        "outside jit": ck.accelerate(nnx.jit(call)),
    }[order]
    theirs = nnx.jit(call)
    first, second, (x,) = build(), build(), random((2, 4, 3, 8))
    for _ in range(2):
        assert_same(ours(first, x), theirs(second, x), 1e-5)
    assert abs(first.layers[1].mean[...]).max() > 0
    assert_same(nnx.state(first, nnx.BatchStat), nnx.state(second, nnx.BatchStat), 1e-5)


def test_the_drop_ins_fit_the_hooks_of_flax(nnx):
    def build(module):
        rngs = nnx.Rngs(0)
        conv = nnx.Conv(8, 8, (3, 3), conv_general_dilated=module.conv_general_dilated, **INITIAL, rngs=rngs)
        return nnx.Sequential(conv, nnx.Linear(8, 5, dot_general=module.dot_general, **INITIAL, rngs=rngs))

    def gradients(module, x):
        return jax.tree.leaves(nnx.value_and_grad(lambda model: jnp.sin(model(x)).sum())(build(module)))

    (x,) = random((2, 4, 3, 8))
    assert_same(on_kernels(functools.partial(gradients, ck.lax), x), gradients(jax.lax, x), 1e-5)
    assert ops(build(ck.lax), x) == ["conv", "matmul"]


def test_the_digits_example(nnx):
    from examples import flax_digits

    assert flax_digits.train() > 0.95
    model = flax_digits.Classifier(nnx.Rngs(0))
    batch = jnp.ones((flax_digits.BATCH, 8, 8, 1)), jnp.zeros(flax_digits.BATCH, int)
    assert not left_to_xla(nnx.jit(flax_digits.loss).lower(model, *batch))
