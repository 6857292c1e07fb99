"""Products in a row run as one kernel, however they are spelt, and store nothing that passes between them."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from pallas_kernels.problems.chain import by_columns
from tests.checks import random
from tests.fusion import layers
from tests.fusion.layers import chains, fused, training

QUERIES, KEYS = 150, 170
PLACES = np.arange(QUERIES)[:, None] - np.arange(KEYS)
IS_TOKEN = (np.arange(KEYS) < np.array([[40], [160]]))[:, None, None]
LOWEST = np.finfo(np.float32).min
dot_product_attention = jax.nn.dot_product_attention


def operands(dtype=np.float32, key_heads=2):
    return random((2, QUERIES, 4, 24), *[(2, KEYS, key_heads, 24)] * 2, dtype=dtype)


def by_hand(change=lambda logits: logits, softmax=jax.nn.softmax):
    def attention(query, key, value):
        key, value = (jnp.repeat(x, 2, 2) for x in (key, value))
        logits = change(jnp.einsum("bqhd,bkhd->bhqk", query, key) / 5)
        return jnp.einsum("bhqk,bkhd->bqhd", softmax(logits), value)

    return attention


def causal(logits):
    return jnp.where(jnp.tri(QUERIES, KEYS, dtype=bool), logits, -np.inf)


def textbook_softmax(logits):
    """Its gradient goes through the maximum too."""
    powers = jnp.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def with_dropout(logits):
    is_kept = jax.random.uniform(jax.random.key(0), logits.shape, np.float32) < 0.8
    return jnp.where(is_kept, jax.nn.softmax(logits) / 0.8, 0)


def heads_first(query, key, value):
    query, key, value = (x[:, :, :2].swapaxes(1, 2) for x in (query, key, value))
    return jax.nn.softmax(query @ key.mT, where=PLACES >= 0) @ value


def keys_as_rows(query, key, value):
    logits = jnp.einsum("bkhd,bqhd->khqb", key, query[:, :, 2:])
    return jnp.einsum("khqb,bkhd->dqbh", jax.nn.softmax(logits, 0), value)


SPELLINGS = {
    "padding mask": by_hand(lambda logits: jnp.where(IS_TOKEN, logits, -1e9)),
    "added mask": by_hand(lambda logits: logits + (1 - IS_TOKEN.astype(np.float32)) * LOWEST),
    "bias and soft cap": by_hand(
        lambda logits: causal(3 * jnp.tanh(logits / 3) - abs(PLACES) / np.float32(50))
    ),
    "textbook softmax": by_hand(causal, textbook_softmax),
    "dropout": by_hand(causal, with_dropout),
    "heads first": heads_first,
    "keys as rows": keys_as_rows,
}


def assert_stores_nothing_between(function, *args, count):
    found = chains(function, *args)
    assert len(found) == count
    assert not any(by_columns(chain.steps)[output.step] for chain in found for output in chain.outputs)
    assert not {"matmul", "dot_general"} & {work.op for work in ck.explain(ck.jit(function), *args).works}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_of_attention(name):
    step = training(SPELLINGS[name])
    assert_stores_nothing_between(step, *operands(), count=2)
    layers.assert_as_close_as_jax(step, *operands())


@pytest.mark.short
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_jaxs_own_attention(dtype):
    step = training(functools.partial(dot_product_attention, local_window_size=(20, 30)))
    assert_stores_nothing_between(step, *operands(dtype), count=2)
    layers.assert_as_close_as_jax(step, *operands(dtype))


def scanned(attention):
    return lambda q, k, v: lax.scan(lambda q, _: (attention(q, k, v), None), q, length=2)[0]


def mapped(attention):
    return lambda *operands: jax.vmap(lambda *own: attention(*(x[None] for x in own))[0])(*operands)


@pytest.mark.parametrize("transform", [mapped, scanned, jax.checkpoint, lambda f: scanned(jax.checkpoint(f))])
def test_under_a_transformation(transform):
    step = training(transform(by_hand(causal)))
    assert_stores_nothing_between(step, *operands(), count=2)
    layers.assert_as_close_as_jax(step, *operands())


def test_huge_logits_and_the_same_bits_on_every_run():
    (query, key, value), step = operands(), training(by_hand(causal))
    query[..., 11], key[..., 11] = 100, 500  # Logits near 1e4, many of which count in each row.
    arguments = query, key, value
    layers.assert_as_close_as_jax(step, *arguments)
    first, *others = (jax.tree.leaves(ck.jit(step)(*arguments)) for _ in range(4))
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, first, other)


MASKINGS = {
    "select": lambda logits, mask: jnp.where(mask, logits, -1e9),
    "select an infinity": lambda logits, mask: jnp.where(~mask, -np.inf, logits),
    "add": lambda logits, mask: logits + jnp.where(mask, 0, LOWEST),
}


@pytest.mark.parametrize("name", MASKINGS)
def test_what_a_mask_hides(name):
    @ck.jit
    def step(mask, *operands):
        return training(by_hand(lambda logits: MASKINGS[name](logits, mask)))(*operands)

    def assert_as_jax(mask, poisoned):
        actual, expected = step(mask, query, *poisoned), jax.jit(step.__wrapped__)(mask, query, key, value)
        for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-5)

    query, key, value = operands()
    mask = np.broadcast_to(np.arange(KEYS) < 30, (QUERIES, KEYS)).copy()
    # Whole chunks of keys are never read.
    assert_as_jax(mask, [np.where(np.arange(KEYS)[:, None, None] < 100, x, np.nan) for x in (key, value)])
    # A row that is wholly masked gives the mean of all the values, or with an infinity NaNs.
    mask[7] = False
    assert_as_jax(mask, [key, value])


@pytest.mark.parametrize("low", [-50.0, -1e9])
def test_a_hidden_column_counts_where_the_others_are_as_low(low):
    def attention(offsets, *operands):
        return by_hand(lambda logits: jnp.where(np.arange(KEYS) < 30, logits + offsets, low))(*operands)

    offsets = np.float32(low * (np.arange(QUERIES) == 140))[:, None]
    assert chains(attention, offsets, *operands())
    np.testing.assert_allclose(
        fused(attention, offsets, *operands()), attention(offsets, *operands()), atol=1e-4
    )


def test_the_weights_and_a_biass_gradient_are_stored_when_they_are_wanted():
    def attention(query, key, value, bias):
        weights = jax.nn.softmax(causal(jnp.einsum("bqhd,bkhd->bhqk", query, key) + bias))
        return jnp.einsum("bhqk,bkhd->bhqd", weights, value)[..., :1] + weights

    arguments = *operands(key_heads=4), *random((4, QUERIES, KEYS))
    assert chains(training(attention), *arguments)
    layers.assert_as_close_as_jax(training(attention), *arguments)


def test_a_product_that_is_written_twice():
    def both(query, key, value):
        shares = jax.nn.softmax(query[0, :, 0] @ key[0, :, 0].T)
        return shares @ value[0, :, 0], (value[0, :, 0].T @ shares.T).T

    assert len(chains(both, *operands())) == 1
    layers.assert_as_close_as_jax(both, *operands())


def test_the_memory_of_long_attention_grows_with_its_length(two_avx2_cores):
    def megabytes(length):
        step = training(functools.partial(dot_product_attention, is_causal=True))
        return layers.temporaries(step, *[jax.ShapeDtypeStruct((1, length, 4, 64), np.float32)] * 3) / 1e6

    assert megabytes(8192) <= 80 and megabytes(32768) <= 320


def mlp(x, gate, up, bias, down):
    return (jax.nn.silu(x @ gate) * (x @ up + bias)) @ down


@pytest.mark.usefixtures("always_chained")
@pytest.mark.parametrize(("width", "stored"), [(40, 0), (300, 2)])
def test_an_mlps_hidden_layer_is_computed_again_or_if_it_is_deep_stored(width, stored):
    x, *weights = random((2, 70, width), (width, 410), (width, 410), (410,), (410, width))
    arguments = x, *(w / len(w) ** 0.5 for w in weights)
    assert_stores_nothing_between(mlp, *arguments, count=1)
    forward, _ = chains(training(mlp), *arguments)
    assert sum(by_columns(forward.steps)[output.step] for output in forward.outputs) == stored
    layers.assert_as_close_as_jax(training(mlp), *arguments)


LABELS = np.random.default_rng(0).integers(-900, 900, (3, 50))
LOSSES = {
    "picked": lambda logits: -jnp.take_along_axis(jax.nn.log_softmax(logits), LABELS[..., None], -1).mean(),
    "one-hot": lambda logits: -(jax.nn.one_hot(LABELS % 900, 900) * jax.nn.log_softmax(logits)).sum(),
}


@pytest.mark.usefixtures("always_chained")
@pytest.mark.parametrize("name", LOSSES)
def test_a_cross_entropy_and_its_gradients_are_one_chain(name):
    step = jax.value_and_grad(lambda x, w, bias: LOSSES[name](x @ w + bias), (0, 1, 2))
    arguments = random((3, 50, 40), (40, 900), (900,))
    assert_stores_nothing_between(step, *arguments, count=1)
    layers.assert_as_close_as_jax(step, *arguments)


def test_the_cost_model_chains_many_logits_and_no_wide_mlp():
    def types(*shapes):
        return [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]

    assert chains(lambda x, w: jax.nn.logsumexp(x @ w, -1), *types((4096, 128), (128, 30000)))
    assert chains(mlp, *types((50000, 64), (64, 256), (64, 256), (256,), (256, 64)))
    assert not chains(mlp, *types((256, 1024), (1024, 4096), (1024, 4096), (4096,), (4096, 1024)))


@pytest.mark.parametrize("mode", ["fill", "clip"])
@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_a_label_outside_its_row(mode, dtype):
    labels = np.random.default_rng(0).integers(-150, 250, (200, 1)).astype(dtype)
    step = training(lambda x, w: jnp.take_along_axis(ck.matmul(x, w), labels, 1, mode))
    arguments = random((200, 16), (16, 100))
    assert not {"gather", "scatter-add"} & {work.op for work in ck.explain(ck.jit(step), *arguments).works}
    close = functools.partial(np.testing.assert_allclose, atol=1e-4)
    jax.tree.map(close, fused(step, *arguments), jax.jit(step)(*arguments))


def test_a_picked_nan_stays_one():
    x, w = random((4000, 16), (16, 4))
    x[5, 0], labels = np.nan, np.ones((4000, 1), int)
    picked = ck.jit(lambda x, w: jnp.take_along_axis(ck.matmul(x, w), labels, 1))(x, w)
    np.testing.assert_allclose(picked, x @ w[:, 1:2], atol=1e-5)


def flax_linen(x, mask):
    linen = pytest.importorskip("flax.linen")
    layer = linen.MultiHeadDotProductAttention(4, dropout_rate=0.1, deterministic=False)
    rngs = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
    return lambda weights, x: layer.apply(
        weights, x, x[:, 10:], mask=mask[:, None, :, 10:], rngs=rngs
    ), layer.init(rngs, x)


def flax_nnx(x, mask):
    nnx = pytest.importorskip("flax.nnx")
    graph, weights = nnx.split(
        nnx.MultiHeadAttention(4, 64, normalize_qk=True, decode=False, rngs=nnx.Rngs(0))
    )
    return lambda weights, x: nnx.merge(graph, weights)(x, mask=mask[:, None]), weights


def equinox(x, mask):
    eqx = pytest.importorskip("equinox")
    weights, rest = eqx.partition(eqx.nn.MultiheadAttention(4, 64, key=jax.random.key(0)), eqx.is_array)
    return lambda weights, x: jax.vmap(eqx.combine(weights, rest))(x, x, x, mask), weights


def keras(x, mask, is_grouped=False):
    os.environ["KERAS_BACKEND"] = "jax"
    layers = pytest.importorskip("keras").layers
    layer = layers.GroupQueryAttention(16, 4, 2) if is_grouped else layers.MultiHeadAttention(4, 16)
    layer.build(x.shape, x.shape)
    state = [variable.value for variable in layer.non_trainable_variables]
    weights = [variable.value for variable in layer.trainable_variables]
    return lambda weights, x: layer.stateless_call(weights, state, x, x, attention_mask=mask)[0], weights


def haiku(x, mask):
    hk = pytest.importorskip("haiku")
    start = hk.initializers.VarianceScaling()
    layer = hk.transform(lambda x: hk.MultiHeadAttention(4, 16, w_init=start)(x, x, x, mask[:, None]))
    return lambda weights, x: layer.apply(weights, None, x), layer.init(jax.random.key(0), x)


@pytest.mark.parametrize(
    "library", [flax_linen, flax_nnx, equinox, keras, functools.partial(keras, is_grouped=True), haiku]
)
def test_a_librarys_attention(library):
    (x,), is_token = random((2, 150, 64)), np.arange(150) < np.array([[150], [60]])
    apply, weights = library(x, is_token[:, None] & is_token[..., None] & np.tri(150, dtype=bool))
    found = [chain for chain in chains(training(apply), weights, x) if np.prod(chain.shape) >= 8 * 150 * 140]
    assert len(found) == 2
    assert not any(by_columns(chain.steps)[output.step] for chain in found for output in chain.outputs)
    actual, expected = (jax.tree.leaves(run(training(apply))(weights, x)) for run in (ck.jit, jax.jit))
    assert layers.errors(np.concatenate(actual, None), np.concatenate(expected, None)) < 2e-5
