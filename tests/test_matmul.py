"""Matmul: its routines, its dtypes and its fused output."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from tests.checks import BACKENDS, check, random


@pytest.mark.parametrize(
    ("a", "b", "chosen"),
    [
        ((1, 1500), (1500, 4096), lambda b: b.rhs_order == "unpacked"),
        ((512, 2048), (2048,), lambda b: b.tile.k > 1 and b.lhs_order == "unpacked"),
        ((3000, 3, 5), (3000, 5, 2), lambda b: b.batch > 1),
        ((12, 100_000), (100_000, 16), lambda b: b.split_k > 1),
    ],
    ids=["one row", "matrix-vector", "many small batches", "long k"],
)
def test_thin_shapes_get_their_routines(a, b, chosen, two_avx2_cores):
    arrays = random(a, b)
    assert chosen(ck.explain(ck.matmul, *arrays)[0].blueprint)
    check("matmul", *arrays)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("a", "b"), [((0, 3), (3, 4)), ((2, 0), (0, 4)), ((2, 3), (3, 0)), ((0, 2, 3), (1, 3, 4))]
)
def test_empty_axes(backend, a, b):
    check("matmul", *random(a, b, b[-1:]), backend=backend)


def test_a_broadcast_or_a_transpose_is_not_copied():
    a, b = (
        jax.ShapeDtypeStruct((64, 1, 48, 40), np.float32),
        jax.ShapeDtypeStruct((1, 32, 24, 48), np.float32),
    )
    function = jax.jit(functools.partial(ck.matmul, transpose_a=True, transpose_b=True))
    assert function.lower(a, b).compile().memory_analysis().temp_size_in_bytes < 1024


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("dtypes", list(itertools.product([np.int8, np.uint8], repeat=2)))
def test_bytes_are_summed_exactly(backend, dtypes):
    (a,), (b,) = random((37, 301), dtype=dtypes[0]), random((301, 45), dtype=dtypes[1])
    check("matmul", a, b, np.arange(45, dtype=np.int32), dtype=np.int32, backend=backend)


def test_byte_sums_wrap():
    a = np.full(40_000, 255, np.uint8)
    assert ck.matmul(a, a) == 40_000 * 255**2 - 2**32


@pytest.mark.parametrize(("dtype", "depth"), [(jnp.bfloat16, 2), (np.int8, 2), (np.int8, 4), (np.uint8, 4)])
@pytest.mark.parametrize("lanes", [4, 8])
def test_dot_product_tiles_run_with_or_without_the_instruction(dtype, depth, lanes):
    forced = ck.Blueprint((1, lanes, depth), (2, 1, 2), (3, 3, 3))
    result = np.int32 if dtype != jnp.bfloat16 else dtype
    turned = {"transpose_a": lanes == 4, "transpose_b": lanes == 4}
    shapes = [shape[:: -1 if lanes == 4 else 1] for shape in [(13, 59), (59, 29)]]
    check("matmul", *random(*shapes, dtype=dtype), blueprint=forced, dtype=result, gradients=False, **turned)
    if lanes == 4:
        x, w = random((2, 9, 7), (3, 7, 9), dtype=dtype)
        check("conv", x, w, padding=1, blueprint=forced, dtype=result, gradients=False)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize(
    "dtypes",
    [
        (jnp.bfloat16, np.float32, jnp.bfloat16),
        (np.float16, jnp.bfloat16, np.float16),
        (np.int8, np.float32, np.float32),
        (jnp.bfloat16, jnp.bfloat16, np.float32),
        (np.int8, np.int8, np.float32),
    ],
)
def test_mixed_operands_promote_and_each_gradient_has_its_dtype(backend, dtypes):
    shapes = [(9, 33), (33, 18), (18,)]
    check("matmul", *(random(s, dtype=d)[0] for s, d in zip(shapes, dtypes, strict=True)), backend=backend)


def test_other_dtypes_go_to_xla_and_say_why():
    a = (np.arange(6).reshape(2, 3) * (1 + 2j)).astype(np.complex64)
    np.testing.assert_allclose(ck.matmul(a, a, transpose_b=True), a @ a.T)
    (plan,) = ck.explain(ck.matmul, a, a.T)
    assert plan.backend == "xla" and "complex64" in plan.reason
    with pytest.raises(ck.SetupError, match="complex64"):
        ck.matmul(a, a.T, backend="cpu")
    (plan,) = ck.explain(functools.partial(ck.matmul, precision="F16_F16_F16"), a.real, a.real.T)
    assert plan.backend == "xla" and "algorithm" in plan.reason


ACTIVATIONS = {
    **{
        name: getattr(jax.nn, name)
        for name in ["relu", "relu6", "leaky_relu", "gelu", "silu", "sigmoid", "tanh"]
    },
    **{name: getattr(jax.nn, name) for name in ["softplus", "elu", "hard_swish"]},
    "exact gelu": functools.partial(jax.nn.gelu, approximate=False),
    "whole powers": lambda x: jnp.power(x, 3.0) / 9 + x**2,
    "scalar constants": lambda x: jnp.where(x > np.float32(0.5), x * jnp.float32(3), 0),
}


def assert_fused(op, arrays, epilogue, tolerance=1e-5, **options):
    def fused(*arrays):
        return op(*arrays, epilogue=epilogue, **options)

    def apart(*arrays):
        return epilogue(op(*arrays, out_dtype=np.float32, **options)).astype(arrays[0].dtype)

    outcomes = []
    for function in (fused, apart):
        result, vjp = jax.vjp(jax.jit(function), *arrays)
        outcomes.append([result, *vjp(*random(result.shape, dtype=result.dtype))])
    for actual, expected in zip(*outcomes, strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(np.float32(actual), np.float32(expected), rtol=tolerance, atol=tolerance)
    return jax.jit(fused).lower(*arrays).as_text()


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.usefixtures("optimizing_xla")
def test_activations_run_in_the_kernel_and_are_differentiated(name):
    text = assert_fused(ck.matmul, random((7, 12), (12, 21), (21,)), ACTIVATIONS[name])
    assert text.count("custom_call") == 1
    assert not any(op in text for op in ("maximum", "exponential", "tanh", "select", "stablehlo.add"))


@pytest.mark.short
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_epilogue_on_a_convolution(backend):
    assert_fused(ck.conv, random((2, 6, 3), (3, 3, 9), (9,)), jax.nn.gelu, backend=backend)


def test_the_epilogue_follows_the_whole_sum_and_precedes_the_rounding():
    split = ck.Blueprint((1, 4, 1), (2, 2, 1), (2, 2, 8), split_k=3)
    assert_fused(ck.matmul, random((7, 50), (50, 21), (21,)), jax.nn.relu, blueprint=split)
    arrays = random((2, 6, 8), (3, 9, 8), (9,), dtype=jnp.bfloat16)
    assert_fused(ck.conv_transpose, arrays, lambda x: x - jnp.round(x), tolerance=2**-8, strides=2)


@pytest.mark.short
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_epilogue_may_capture_a_jax_scalar(backend):
    scale = jnp.float32(0.5)
    assert_fused(ck.matmul, random((3, 4), (4, 5)), lambda x: x * scale, backend=backend)


def test_an_epilogue_may_scale_integer_sums_to_floats():
    a, b = random((5, 9), (9, 8), dtype=np.int8)
    result = ck.matmul(a, b, epilogue=lambda sums: sums * 0.5)
    np.testing.assert_array_equal(result, np.float32(a.astype(int) @ b / 2), strict=True)


def test_epilogues_that_differ_only_in_a_constant_or_a_derivative_are_not_confused():
    a = np.ones((1, 1), np.float32)
    assert [ck.matmul(a, a, epilogue=lambda x, c=c: x * c).item() for c in (2.0, 2.0000002)] == [
        2,
        np.float32(2.0000002),
    ]

    def slope(value):
        step = jax.custom_jvp(lambda x: jnp.sign(x))
        step.defjvps(lambda dx, *_: value * dx)
        return jax.grad(lambda a: ck.matmul(a, np.ones((1, 1), np.float32), epilogue=step).sum())(a).item()

    assert [slope(2.0), slope(3.0)] == [2, 3]


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (jax.nn.softmax, "elementwise, but it uses 'reduce_max'"),
        (lambda x: x[::-1], "elementwise, but it uses 'rev'"),
        (lambda x: x / x.size, "depends on the shape"),
        (lambda x: x / x.shape[-1], "depends on the shape"),
        (lambda x: (x + np.arange(4.0)).cumsum(1), "elementwise, but it uses 'cumsum'"),
        (lambda x: x + np.ones((2, 4, 4)), "elementwise, but it"),
        ("relu", "epilogue must be"),
    ],
)
def test_bad_epilogues(epilogue, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ck.matmul(np.ones((4, 4)), np.ones((4, 4)), epilogue=epilogue)
