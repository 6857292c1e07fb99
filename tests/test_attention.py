"""`ck.attention` against a NumPy reference, and under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import cubek_jax as ck
from pallas_kernels import native
from tests import reference
from tests.checks import BACKENDS, random

SHAPES = (2, 70, 6, 20), (2, 83, 2, 20), (2, 83, 2, 20)
PLACES = np.arange(70)[:, None] - np.arange(83)
close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)


def check(options, *meaning, backend="cpu", shapes=SHAPES):
    *operands, cotangent = random(*shapes, shapes[0])
    expected, vjp = reference.attention(*map(np.float64, operands), *meaning, scale=options.get("scale"))
    attention = functools.partial(ck.attention, **options, backend=backend)
    assert [plan.op for plan in ck.explain(attention, *operands)] == ["chain"] * (backend != "xla")
    with native.configure(checked=True):
        result, pullback = jax.vjp(attention, *operands)
        jax.tree.map(close, (result, pullback(cotangent)), (expected, vjp(np.float64(cotangent))))


@pytest.mark.short
@pytest.mark.parametrize("backend", BACKENDS)
def test_causal_attention_with_grouped_keys(backend):
    check({"is_causal": True}, 0, PLACES >= 0, backend=backend)


def test_a_bias_a_mask_and_a_scale():
    bias, mask = random((6, 70, 83), (2, 1, 70, 83), seed=1)
    mask[1, 0, 3] = 0
    check({"bias": bias, "mask": mask > 0, "scale": 0.3}, bias, mask > 0)


def test_a_window_and_lengths():
    lengths = np.int32([83, 75])
    mask = (PLACES <= 9) & (PLACES >= -4) & (np.arange(83) < lengths[:, None, None, None])
    check({"local_window_size": (9, 4), "key_value_seq_lengths": lengths}, 0, mask)


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 1, 5, 33), *[(3, 200, 5, 33)] * 2),
        ((1, 700, 1, 1), *[(1, 3, 1, 1)] * 2),
        ((1, 2, 1, 8), *[(1, 60000, 1, 8)] * 2),
    ],
)
def test_thin_shapes(shapes):
    check({}, shapes=shapes)


def summed(function):
    return lambda *operands: jnp.square(function(*operands)).sum()


def gradient(function):
    return jax.grad(summed(function), (0, 1, 2))


TRANSFORMS = {
    "vmap": lambda f: lambda q, k, v: jax.vmap(gradient(f), (0, None, None))(q, k[0], v[0]),
    "jvp": lambda f: lambda *operands: jax.jvp(f, operands, operands),
    "second order": lambda f: gradient(lambda *operands: gradient(f)(*operands)[0] / 10),
    "checkpoint": lambda f: gradient(jax.checkpoint(f)),
    "scan": lambda f: gradient(lambda q, k, v: lax.scan(lambda q, _: (f(q, k, v), None), q, length=2)[0]),
    "checkify": lambda f: lambda *operands: checkify.checkify(f, checkify.nan_checks)(*operands)[1],
    "transpose": lambda f: lambda q, k, v: jax.linear_transpose(lambda v: f(q, k, v), v)(q),
    "a traced window": lambda f: lambda q, k, v: f(q, k, v, local_window_size=((q > 3).sum(), 0)),
    "export": lambda f: lambda *operands: jax.export.export(jax.jit(f))(*operands).call(*operands),
    "the other arguments": lambda f: (
        lambda q, k, v: jax.vjp(
            lambda bias, scale: f(
                q, k, v, bias, scale=scale, query_seq_lengths=np.int32([9, 70]), return_residual=True
            )[0],
            q[0, :, 0, :1],
            jnp.float32(0.2),
        )[1](q)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_a_transformation(name):
    ours, theirs = (
        jax.jit(TRANSFORMS[name](f))(*random(*SHAPES)) for f in (ck.attention, jax.nn.dot_product_attention)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), ours, theirs)


def test_f16():
    operands = random(*SHAPES, dtype=np.float16)
    result = ck.attention(*operands)
    assert result.dtype == np.float16
    np.testing.assert_allclose(result, reference.attention(*map(np.float64, operands))[0], 1e-3, 1e-5)


def test_reverse_mode_goes_through_a_custom_vjp_that_saves_only_the_operands():
    operands = random(*SHAPES)
    saved = jax.tree.leaves(jax.vjp(ck.attention, *operands)[1])
    assert sorted(x.shape for x in saved) == sorted(SHAPES)


@pytest.mark.parametrize("transform", [gradient, TRANSFORMS["scan"], TRANSFORMS["checkpoint"]])
def test_its_memory_under_jax_jit(transform, two_avx2_cores):
    operand = jax.ShapeDtypeStruct((1, 8192, 4, 64), np.float32)
    compiled = (
        jax.jit(transform(functools.partial(ck.attention, is_causal=True))).lower(*[operand] * 3).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes <= 80e6


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_get_jaxs_own_products(platform):
    def dots(function):
        lowered = jax.jit(gradient(function)).trace(*random(*SHAPES)).lower(lowering_platforms=(platform,))
        text = lowered.as_text()
        assert "custom_call" not in text and "optimization_barrier" not in text
        return {line.split(",", 2)[2].split(" loc")[0] for line in text.splitlines() if "dot_general" in line}

    assert dots(ck.attention) == dots(jax.nn.dot_product_attention)


def test_bad_arguments():
    query, key, value = random(*SHAPES)
    with pytest.raises(ValueError, match="multiple of"):
        ck.attention(query[:, :, :5], key, value)
    with pytest.raises(TypeError, match="takes floats"):
        ck.attention(*(x.astype(np.int32) for x in (query, key, value)))
    with pytest.raises(ck.SetupError, match="no Hopper kernel"):
        ck.attention(query, key, value, backend="hopper")
    with pytest.raises(ck.SetupError, match="for the CPU"):
        jax.export.export(jax.jit(functools.partial(ck.attention, backend="cpu")))(query, key, value)
    assert ck.attention(query[:0], key[:0], value[:0]).shape == (0, 70, 6, 20)
