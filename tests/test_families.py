"""A small sample of every family of kernels, for processors on which the whole suite does not run.

`.ci/aarch64` runs it on Arm. On x86-64 it also runs with nothing beyond SSE2.
"""

import dataclasses
import functools
import os
import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from pallas_kernels import native
from pallas_kernels.native import targets
from pallas_kernels.planning import instructions
from tests import reference
from tests.checks import assert_close, check, random
from tests.native.assembly import matmul_assembly
from tests.test_integer import check_extremes

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True, params=["host", "sse2"] if platform.machine() == "x86_64" else ["host"])
def processor(request):
    target = targets.host()
    if request.param == "sse2":
        target = dataclasses.replace(targets.SSE, triple=target.triple)
    with native.configure(target=target):
        yield


@pytest.mark.parametrize(
    ("op", "shapes", "options"),
    [
        pytest.param("conv", [(2, 7, 9, 5), (3, 2, 5, 11), (11,)], {"padding": 1}, id="dense"),
        pytest.param("conv", [(2, 9, 11, 6), (3, 2, 6, 7)], {"strides": (2, 3), "padding": 1}, id="strided"),
        pytest.param("conv", [(2, 7, 6, 10), (3, 3, 1, 10)], {"groups": 10, "padding": 1}, id="depthwise"),
        pytest.param("conv", [(2, 13, 12), (3, 4, 15)], {"groups": 3, "dilation": 2}, id="grouped"),
        pytest.param("conv_transpose", [(2, 7, 6), (3, 5, 6)], {"strides": 2, "padding": 1}, id="transposed"),
    ],
)
def test_convolutions(op, shapes, options):
    check(op, *random(*shapes), **options)


def test_winograd():
    """Its error follows the size of a whole tile's values, not that of each sum."""
    arrays = random((1, 7, 9, 5), (3, 3, 5, 6))
    expected, expected_vjp = reference.conv(*map(np.float64, arrays), padding=1)
    (cotangent,) = random(expected.shape, seed=1)
    result, vjp = jax.vjp(functools.partial(ck.conv, padding=1, algorithm="winograd", backend="cpu"), *arrays)
    wanted = [expected, *expected_vjp(np.float64(cotangent))]
    for actual, want in zip([result, *vjp(cotangent)], wanted, strict=True):
        assert_close(actual, want, np.full(want.shape, abs(want).max()), 100**2, np.float32)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_matmul_of_floats(dtype):
    check("matmul", *random((13, 37), (37, 21), dtype=dtype))


@pytest.mark.parametrize(("dtype", "instruction"), [(np.int8, "sdot"), (np.uint8, "udot")])
def test_matmul_of_bytes(dtype, instruction):
    arrays = random((45, 131), (131, 53), dtype=dtype)
    check("matmul", *arrays, dtype=np.int32)
    has_it = any(row.depth == 4 and row.family == "neon" for row in native.settings().target.device.dots)
    assert has_it or "CUBEK_REQUIRE_SDOT" not in os.environ
    assert (instruction in matmul_assembly(*arrays)) == has_it


@pytest.mark.skipif(not instructions.for_codes(native.settings().target.device.dots, 8), reason="no dot")
@pytest.mark.parametrize(("kind", "rows", "is_transposed"), [("int8", 1, True), ("int4", 7, False)])
def test_rounded_activations(kind, rows, is_transposed, prefer):
    prefer("integer")
    check_extremes(kind, rows, is_transposed)


def test_a_forced_tile_of_bf16_pairs():
    forced = ck.Blueprint((1, 4, 2), (2, 2, 2), (2, 2, 3))
    check("matmul", *random((13, 37), (37, 21), dtype=jnp.bfloat16), blueprint=forced, gradients=False)


def test_split_k():
    forced = ck.Blueprint((1, 4, 1), (2, 2, 1), (2, 2, 8), split_k=3)
    check("matmul", *random((7, 50), (50, 21), (21,)), blueprint=forced, gradients=False)


@pytest.mark.parametrize("kind", ["int4", "float8_e4m3fn"])
def test_quantized_weights(kind):
    x, w, cotangent = random((5, 32), (32, 19), (5, 19))
    quantized = ck.quantize(w, kind, block_size=8, axis=0, scale_dtype=np.float16)
    exact = np.float64(x), np.float64(quantized.dequantize())
    expected, expected_vjp = reference.matmul(*exact)
    magnitude, magnitude_vjp = reference.matmul(*map(abs, exact))
    result, vjp = jax.vjp(lambda x: ck.matmul(x, quantized, backend="cpu"), x)
    assert_close(result, expected, magnitude, 32, np.float32)
    wide = np.float64(cotangent)
    assert_close(vjp(cotangent)[0], expected_vjp(wide)[0], magnitude_vjp(abs(wide))[0], 19, np.float32)


def test_an_epilogue_with_transcendentals():
    def epilogue(x, library=jnp):
        return library.tanh(x) + library.log1p(library.exp(x))

    a, b, cotangent = random((7, 12), (12, 21), (7, 21))
    sums, sums_vjp = reference.matmul(np.float64(a), np.float64(b))
    magnitude, magnitude_vjp = reference.matmul(abs(np.float64(a)), abs(np.float64(b)))
    slope = 1 - np.tanh(sums) ** 2 + 1 / (1 + np.exp(-sums))
    result, vjp = jax.vjp(functools.partial(ck.matmul, epilogue=epilogue, backend="cpu"), a, b)
    # Neither the slope nor the curvature exceeds 2, and the functions add a few roundings of their own.
    spread = 2 * magnitude + 4
    assert_close(result, epilogue(sums, np), spread, 12, np.float32)
    wanted = zip(
        vjp(cotangent), sums_vjp(cotangent * slope), magnitude_vjp(abs(cotangent) * spread), strict=True
    )
    for gradient, want, size in wanted:
        assert_close(gradient, want, size, 21, np.float32)


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("max_pool", {"window_shape": (3, 2), "strides": 2, "padding": 1, "return_indices": True}),
        ("avg_pool", {"window_shape": (2, 3), "strides": (1, 2), "padding": 1}),
        ("adaptive_avg_pool", {"output_shape": (3, 4)}),
        ("adaptive_max_pool", {"output_shape": (4, 2)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pools(op, options):
    check(op, *random((2, 7, 9, 6)), **options)


def test_unpooling():
    y, cotangent = random((2, 3, 4, 6), (2, 5, 7, 6))
    indices = np.random.default_rng(0).integers(35, size=y.shape, dtype=np.int32)
    expected, expected_vjp = reference.max_unpool(y, indices, (5, 7))
    result, vjp = jax.vjp(lambda y: ck.max_unpool(y, indices, (5, 7), backend="cpu"), y)
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(vjp(cotangent)[0], expected_vjp(cotangent)[0])


def test_a_chain():
    *operands, cotangent = random((1, 50, 2, 12), *[(1, 90, 1, 12)] * 2, (1, 50, 2, 12))
    expected, expected_vjp = reference.attention(*map(np.float64, operands), mask=np.tri(50, 90, dtype=bool))
    result, vjp = jax.vjp(functools.partial(ck.attention, is_causal=True, backend="cpu"), *operands)
    for actual, want in zip([result, *vjp(cotangent)], [expected, *expected_vjp(cotangent)], strict=True):
        np.testing.assert_allclose(actual, want, atol=1e-5)


def test_a_recurrence():
    def loop(h, xs, w):
        return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), h, xs)[0]

    expected, xs, w = arguments = random((7, 21), (15, 7, 21), (21, 21))
    w /= 5
    assert [plan.op for plan in ck.explain(ck.jit(loop), *arguments)] == ["recurrence"]
    for x in xs:
        expected = np.tanh(np.float64(expected) @ w + x)
    np.testing.assert_allclose(ck.jit(loop)(*arguments), expected, atol=1e-5)
