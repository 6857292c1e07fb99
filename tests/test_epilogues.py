"""What an epilogue may hold, and how it is differentiated."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.interpreters import batching

import cubek_jax as ck
from pallas_kernels.native import translate
from pallas_kernels.problems.formula import PRIMITIVES
from tests.checks import random
from tests.native.kernels import like, run

pytestmark = pytest.mark.short

UNARY = """abs acos acosh asin asinh atan atanh cbrt ceil cos cosh digamma erf erf_inv erfc exp exp2 expm1
floor lgamma log log1p logistic neg round rsqrt sign sin sinh sqrt square tan tanh log2 one_minus_square"""
FUNCTIONS = {name: getattr(lax, name) for name in UNARY.split() if hasattr(lax, name)} | {
    "atan2": lambda x: lax.atan2(x, 1 - x),
    "clamp": lambda x: jnp.clip(x, -1, 2),
    "integer_pow": lambda x: x**-3,
    "pow": lambda x: abs(x) ** 0.3,
    "rem": lambda x: lax.rem(x, x.dtype.type(0.75)),
}
TO_THE_BIT = {
    "clz": lambda x: lax.clz(x.astype(np.int32)),
    "nextafter": lambda x: lax.nextafter(x, jnp.flip(x)),
    "population_count": lambda x: lax.population_count(x.astype(np.int32)),
    "reduce_precision": lambda x: lax.reduce_precision(x, 4, 3),
}
EDGES = [-np.inf, np.inf, np.nan, 0, 1, -1, -2, 0.999, -0.999, 1e-4, 300, 248, 2.0**-7, 1.0625, 1.1875]
VALUES = np.concatenate([EDGES, np.linspace(-4.6, 6.3, 21), np.linspace(-0.95, 0.9, 12)])


def through_a_matmul(epilogue, x, **options):
    """The epilogue of a product whose sums are `x`."""
    return ck.matmul(x[:, None], np.ones((1, 1), x.dtype), epilogue=epilogue, **options)[:, 0]


def test_the_table_has_every_elementwise_primitive_of_jax():
    def is_elementwise(primitive):
        rule = batching.fancy_primitive_batchers.get(primitive)
        return re.search("(vectorized|broadcast)_batcher", repr(rule))

    public = [getattr(lax, name) for name in dir(lax) if name.endswith("_p")]
    names = {primitive.name for primitive in public if is_elementwise(primitive)}
    assert len(names) > 60 and names - {"tie"} <= PRIMITIVES.keys()


def test_the_compiler_has_a_rule_for_all_that_the_table_promises():
    assert {name for name, backends in PRIMITIVES.items() if "cpu" in backends} <= translate._RULES.keys()


def in_one_kernel(functions, x):
    def kernel(x_ref, *refs):
        for ref, function in zip(refs, functions.values(), strict=True):
            ref[...] = function(x_ref[...])

    types = [like(x.shape, jax.eval_shape(function, x).dtype) for function in functions.values()]
    return dict(zip(functions, run(kernel, x, out_shape=types), strict=True))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_function_is_close_to_xlas_in_f64(dtype):
    x = VALUES.astype(dtype)
    with jax.enable_x64():
        actual = in_one_kernel(FUNCTIONS, x)
        exact = jax.jit(lambda x: {name: function(x) for name, function in FUNCTIONS.items()})(np.float64(x))
    # XLA's own f64 is the limit there: its erf_inv and lgamma lose a few digits.
    tolerance = 4e-6 if dtype == np.float32 else 1e-12
    for name, values in actual.items():
        with np.errstate(over="ignore"):
            expected = np.asarray(exact[name]).astype(dtype)
        if name == "digamma":  # JAX 0.10 has NaN at the pole, and later ones its limit.
            expected[x == 0] = -np.inf
        tiny = tolerance if name in ("digamma", "lgamma") else np.finfo(dtype).tiny  # They cancel at roots.
        np.testing.assert_allclose(values, expected, tolerance, tiny, err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_functions_of_bits_are_xlas(dtype):
    x = VALUES.astype(dtype)
    for name, values in in_one_kernel(TO_THE_BIT, x).items():
        np.testing.assert_array_equal(values, jax.jit(TO_THE_BIT[name])(x), err_msg=name, strict=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_and_its_slope_are_planned_into_the_kernel(name):
    gradient = jax.value_and_grad(lambda x: through_a_matmul(FUNCTIONS[name], x).sum())
    plans = ck.explain(gradient, np.ones(4, np.float32))
    assert [plan.op for plan in plans] == ["matmul", "epilogue_derivative", "matmul_lhs_grad"]
    assert {plan.backend for plan in plans} == {"cpu"}
    assert [plan.left_to_xla for plan in plans] == ["polygamma" if name == "digamma" else None, None, None]


@jax.custom_vjp
def clipping(x):
    return jnp.sin(x)


clipping.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (jnp.clip(g * jnp.cos(x), -0.5, 0.5),))


@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (jnp.round(x), x), lambda x, g: (jnp.where(abs(x) <= 1, g, 0),))


@pytest.mark.parametrize(
    ("epilogue", "left_to_xla"),
    [
        (lambda x: x + jnp.sin(x) ** 2, None),
        (clipping, None),
        (lax.bessel_i0e, "bessel_i0e"),
        (lambda x: jnp.exp(lax.complex(x / 4, x)).real, "complex"),
    ],
)
def test_values_and_gradients_on_a_named_backend(epilogue, left_to_xla):
    x, cotangent = random((37,), (37,))
    ours = functools.partial(through_a_matmul, epilogue, backend="cpu")

    def both(function):
        result, pullback = jax.vjp(function, x)
        return result, *pullback(cotangent)

    np.testing.assert_allclose(jax.jit(lambda: both(ours))(), jax.jit(lambda: both(epilogue))(), 1e-5, 1e-6)
    (plan,) = ck.explain(ours, x)
    assert plan.left_to_xla == left_to_xla and ("XLA applies" in plan.reason) == bool(left_to_xla)


@pytest.mark.parametrize("epilogue", [jax.nn.gelu, straight_through])
def test_a_bf16_layer_saves_no_f32_and_leaves_xla_no_arithmetic(epilogue):
    arrays = random((2, 6, 5), (3, 5, 7), (7,), dtype=jnp.bfloat16)
    layer = functools.partial(ck.conv, epilogue=epilogue)
    result, pullback = jax.eval_shape(lambda *arrays: jax.vjp(layer, *arrays), *arrays)
    saved = jax.tree.leaves(pullback)
    assert {array.dtype for array in saved} == {result.dtype}
    assert sorted(array.size for array in saved) == sorted([arrays[0].size, arrays[1].size, result.size])
    text = jax.jit(lambda g, *arrays: jax.vjp(layer, *arrays)[1](g)).lower(result, *arrays).as_text()
    # But for rounding the seven sums of the bias's gradient.
    text = re.sub(r"stablehlo\.convert .* -> tensor<(1x)*7xbf16>", "", text)
    assert set(re.findall(r"stablehlo\.(\w+)", text)) <= {
        "custom_call",
        "constant",
        "reshape",
        "broadcast_in_dim",
    }


@pytest.mark.parametrize(
    "epilogue", [lambda x: jnp.sqrt(jax.nn.relu(x)), lambda x: jnp.where(x > 0, jnp.sqrt(x), 0)]
)
def test_a_selection_guards_an_infinite_derivative_in_both_modes(epilogue):
    x, function = np.float32([-1, 4]), functools.partial(through_a_matmul, epilogue, backend="xla")
    assert jax.jvp(function, (x,), (np.ones_like(x),))[1].tolist() == [0, 0.25]
    assert jax.grad(lambda x: function(x).sum())(x).tolist() == [0, 0.25]


@pytest.mark.parametrize(
    ("epilogue", "dtype", "parts", "scale", "expected"),
    [
        (jax.nn.sigmoid, np.float16, [-9, -9], 2**15, 2**15 * np.exp(-18)),
        (jnp.log, np.float16, [2**-18, 2**-18], 2**-10, 2**7),
        (straight_through, jnp.bfloat16, [1, 2**-9], 1, 0),
        (clipping, jnp.bfloat16, [512, 1], 0.25, 0.25 * np.cos(513)),
    ],
)
def test_what_is_saved_keeps_the_range_and_the_digits_of_the_sums(epilogue, dtype, parts, scale, expected):
    def loss(x):
        return ck.matmul(x, np.ones(2, dtype), epilogue=epilogue, backend="xla").astype(np.float32) * scale

    np.testing.assert_allclose(np.float64(jax.jit(jax.grad(loss))(np.array(parts, dtype))), expected, 2**-8)


@pytest.mark.parametrize("out_dtype", [np.float32, jnp.float8_e4m3fn])
def test_gradients_under_strict_promotion(out_dtype):
    def loss(x):
        return through_a_matmul(jax.nn.relu, x, out_dtype=out_dtype, backend="xla").astype(np.float32).sum()

    with jax.numpy_dtype_promotion("strict"):
        assert jax.jit(jax.grad(loss))(np.array([-1, 2], jnp.bfloat16)).tolist() == [0, 1]


def test_a_dead_unit_stops_a_nan():
    _, pullback = jax.vjp(functools.partial(through_a_matmul, jax.nn.relu), np.float32([-1, 2, -3, 4]))
    np.testing.assert_array_equal(pullback(np.float32([np.nan, np.nan, np.inf, 5]))[0], [0, np.nan, 0, 5])


def test_a_slope_of_zero_still_has_a_derivative():
    hessian = jax.hessian(lambda x: through_a_matmul(jnp.square, x, backend="xla").sum())(jnp.zeros(1))
    assert hessian.item() == 2


def test_a_custom_vjp_has_forward_mode_only_if_it_is_linear():
    x = np.float32([0.5, 2])
    assert jax.jvp(functools.partial(through_a_matmul, straight_through), (x,), (x,))[1].tolist() == [0.5, 0]
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(functools.partial(through_a_matmul, clipping), (x,), (x,))
