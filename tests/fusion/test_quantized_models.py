"""Unchanged models on dequantized weights, whose floats `ck.jit` never builds."""

import math
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from pallas_kernels import native
from tests import draws
from tests.checks import random
from tests.fusion import layers


def check_model(model, small, *inputs, builds_floats=False, tolerance=2e-5):
    def function(small, *inputs):
        return model(ck.dequantize(small), *inputs)

    with native.configure(checked=True):
        lowered = ck.jit(function).lower(small, *inputs)
        actual = lowered.compile()(small, *inputs)
    expected = jax.jit(model)(ck.dequantize(small), *inputs)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    assert layers.errors(actual, expected).max() < tolerance
    weights = jax.tree.leaves(small, is_leaf=lambda node: isinstance(node, ck.QuantizedArray))
    least = min(leaf.size for leaf in weights if isinstance(leaf, ck.QuantizedArray))
    shapes = re.findall(r"tensor<([\dx]+)xb?f\d+>", lowered.as_text())
    largest = max(math.prod(map(int, shape.split("x"))) for shape in shapes)
    assert builds_floats is None or (largest >= least) == builds_floats


def quantized(shape, kind="int4", block_size=16, axis=-2, dtype=np.float32):
    return ck.quantize(
        *random(shape, dtype=dtype), kind, block_size=block_size, axis=axis, search=kind == "int4"
    )


TOKENS = np.int32([[3, 0, 95], [-1, 3, 17]])
READERS = {
    "in_out": lambda w, x: x @ w,
    "out_in": lambda w, x: x[:, :64] @ w.T,
    "on_the_left": lambda w, x: w @ x[0, :64],
    "heads": lambda w, x: jnp.einsum("bi,ihd->bhd", x, w.reshape(96, 2, 32)),
    "tied": lambda w, x: jnp.tanh(w[TOKENS]) @ w.T,
    "columns": lambda w, x: w.T[TOKENS % 64],
    "slices": lambda w, x: w[5:8] + lax.dynamic_slice_in_dim(w, (x[0, 0] > 9) + 90, 3),
    "split": lambda w, x: [x @ part for part in jnp.split(w, 2, 1)],
    "gradient": lambda w, x: jax.grad(lambda x: jnp.square(x @ w).sum())(x),
    "own_op": lambda w, x: ck.matmul(x, w, x[0, :64], epilogue=jax.nn.relu),
    "loop": lambda w, x: lax.fori_loop(0, 2, lambda _, x: jnp.tanh(x @ w / 9) @ w.T, x),
    "while": lambda w, x: lax.while_loop(lambda x: abs(x).max() < 99, lambda x: x @ w @ w.T, x),
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: w[:2]),
    "checkpoint": lambda w, x: jax.grad(
        lambda x: jax.checkpoint(lambda x, w: jnp.tanh(x @ w / 9))(x, w).sum()
    )(x),
}


@pytest.mark.parametrize(
    "reader", [pytest.param(name, marks=[pytest.mark.short] * (i % 2 == 0)) for i, name in enumerate(READERS)]
)
def test_each_reader_takes_the_codes(reader):
    kind, axis = [("int4", -2), ("int8", -1), ("int4", -1)][list(READERS).index(reader) % 3]
    check_model(READERS[reader], quantized((96, 64), kind, axis=axis), *random((2, 96)))


def test_a_lookup_past_the_end_is_filled_as_in_jax():
    rows = ck.jit(lambda w, tokens: jnp.take(ck.dequantize(w), tokens, 0))(
        w := quantized((96, 64)), TOKENS + 1
    )
    np.testing.assert_array_equal(rows, jnp.take(w.dequantize(), TOKENS + 1, 0))


def test_chosen_experts_and_weights_that_the_model_widens():
    (x,) = random((12, 96))
    experts = quantized((4, 96, 64), dtype=jnp.bfloat16)
    model = ck.jit(lambda w, i: x @ jnp.take(ck.dequantize(w), i, 0).astype(np.float32))
    np.testing.assert_allclose(model(experts, 2), x @ np.float32(experts)[2], atol=1e-4)
    assert np.isnan(model(experts, 4)).all() and "uint8[" in ck.explain(model, experts, 2).table()


def test_any_other_reader_gets_the_floats():
    check_model(lambda w, x: (x @ w, jnp.sin(w)), quantized((96, 64)), *random((2, 96)), builds_floats=True)


@pytest.mark.parametrize("rows", [2, 12])
def test_weights_that_the_model_casts_to_bf16(rows):
    (x,) = random((rows, 96), dtype=jnp.bfloat16)
    check_model(lambda w, x: x @ w.astype(x.dtype), quantized((96, 64)), x, tolerance=2**-7)


@pytest.mark.short
@pytest.mark.parametrize("is_out_in", [False, True])
def test_layers_that_are_stacked_under_scan(is_out_in):
    def model(weights, x):
        def layer(x, own):
            return jnp.tanh(x @ (own["kernel"].T if is_out_in else own["kernel"]) / 9 + own["bias"]), x.sum()

        return lax.scan(layer, x, weights)

    kernel, bias, x = random((3, 128, 128), (3, 128), (2, 128))
    check_model(model, ck.quantize_tree({"kernel": kernel, "bias": bias}, "int4"), x)


def test_mapped_models_and_weights_that_are_closed_over():
    stack, (x,) = quantized((3, 64, 64)), random((2, 64))
    check_model(lambda stack, x: x @ stack, stack, x)
    closed = ck.jit(lambda: x @ ck.dequantize(stack))
    for function, *given in ((ck.jit(jax.vmap(lambda w: x @ ck.dequantize(w))), stack), (closed,)):
        np.testing.assert_allclose(function(*given), x @ stack.dequantize(), atol=1e-4)
        assert "uint8[" in ck.explain(function, *given).table()


@pytest.mark.parametrize("seed", range(int(os.environ.get("CUBEK_SEEDS", "8"))))
def test_random_views_of_the_weights(seed):
    rng = np.random.default_rng(seed)
    shape = [draws.pick(rng, [1, 2, 3, 4, 6, 8, 12]) for _ in range(rng.integers(2, 5))]
    kind, size = (
        draws.pick(rng, ["int8", "int4", "int2", "float4_e2m1fn"]),
        draws.pick(rng, [None, 1, 2, 4, 5]),
    )
    weights = ck.quantize(*random(shape), kind, block_size=size, axis=int(rng.integers(len(shape))))
    order, cut = rng.permutation(len(shape)), int(rng.integers(1, len(shape)))
    depth = math.prod(shape[axis] for axis in order[:cut])

    def model(w, x, rows):
        turned = w.transpose(order)
        matrix = turned.reshape(depth, -1)
        return x @ matrix, turned[rows], matrix[:, rows], jnp.flip(turned, cut)[::2]

    check_model(model, weights, *random((2, depth)), rng.integers(0, 9, 3), builds_floats=None)


def test_a_flax_transformer_with_tied_embeddings():
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.table = nnx.Embed(1000, 128, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(4, 128, decode=False, rngs=rngs)
            self.norm, self.dense = nnx.LayerNorm(128, rngs=rngs), nnx.Linear(128, 128, rngs=rngs)

        def __call__(self, tokens):
            x = self.table(tokens)
            return self.table.attend(nnx.gelu(self.dense(self.norm(x + self.attention(x)))))

    small = ck.quantize_tree(Model(nnx.Rngs(0)), "int4")
    assert (small.table.embedding.get_value().kind, small.attention.key.kernel.get_value().kind) == (
        "int8",
        "int4",
    )
    check_model(Model.__call__, small, TOKENS[:1])


def test_a_flax_network_of_convolutions():
    from flax import linen

    model = linen.Sequential([linen.Conv(64, (3, 3)), linen.relu, linen.ConvTranspose(64, (2, 2), (2, 2))])
    (x,) = random((1, 4, 4, 64))
    parameters = jax.tree.map(
        lambda leaf: random(leaf.shape)[0], jax.eval_shape(model.init, jax.random.key(0), x)
    )
    check_model(model.apply, ck.quantize_tree(parameters), x)


def test_an_equinox_network_whose_weights_are_out_by_in():
    import equinox as eqx

    key = jax.random.key(0)
    small = ck.quantize_tree([eqx.nn.Conv2d(64, 64, 3, key=key), eqx.nn.Linear(256, 96, key=key)], "int4")
    check_model(
        lambda model, x: jax.vmap(lambda x: model[1](model[0](x).ravel()))(x), small, *random((2, 64, 4, 4))
    )


@pytest.mark.short
@pytest.mark.parametrize(
    "loop",
    [
        lambda rows, stack: lax.scan(lambda x, w: (jnp.tanh(x @ w / 8), None), rows, stack)[0],
        lambda rows, stack: lax.fori_loop(0, 3, lambda i, x: jnp.tanh(x @ stack[i] / 8), rows),
        lambda rows, stack: lax.while_loop(lambda x: abs(x).max() < 99, lambda x: x @ stack[0], rows),
        lambda rows, stack: lax.scan(lambda h, x: (jnp.tanh(h @ stack[1] / 8 + x), h), rows[0], rows)[1],
    ],
)
def test_a_loop_that_starts_from_a_lookup_still_reads_codes(loop):
    small = quantized((96, 64)), quantized((3, 64, 64))
    check_model(lambda tree, tokens: loop(tree[0][tokens], tree[1]), small, TOKENS[0])
