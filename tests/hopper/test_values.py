"""Every routine and knob, interpreted with race detection, against the f64 reference."""

import contextlib
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from benchmarks.hopper import cases
from cubek_jax.primitives.product import ROLES
from pallas_kernels.problems import Product
from tests import draws, reference
from tests.checks import assert_close, check, random, tf32
from tests.test_quantized import KINDS, check_quantized

pytestmark = pytest.mark.usefixtures("interpreter")
SMALL = cases.small()
SEEDS = os.environ.get("CUBEK_HOPPER_SEEDS", "0:1")
GELU = (lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))), None)
EPILOGUES = {jax.nn.gelu: GELU, jax.nn.relu: (lambda x: np.maximum(x, 0), lambda x: x > 0)}


def check_fused(arrays, epilogue, function, slope, **options):
    """`function` and `slope` are the epilogue and its derivative in NumPy. No slope, no gradients."""
    exact = [x.astype(np.float64) for x in arrays]
    (sums, vjp), (sizes, sizes_vjp) = reference.matmul(*exact), reference.matmul(*map(abs, exact))

    def fused(*arrays):
        return ck.matmul(*arrays, epilogue=epilogue, backend="hopper", **options)

    result, pullback = jax.vjp(fused, *arrays) if slope else (fused(*arrays), None)
    assert_close(result, function(sums), sizes, len(arrays[1]), options.get("out_dtype", arrays[0].dtype))
    if slope:
        (cotangent,) = random(result.shape, dtype=result.dtype)
        through = cotangent.astype(np.float64) * slope(sums)
        for x, *outcome in zip(
            arrays, pullback(cotangent), vjp(through), sizes_vjp(abs(through)), strict=True
        ):
            assert_close(*outcome, max(sums.shape), x.dtype)


@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.name)
def test_small_cases(case):
    arrays, options = list(map(tf32, random(*case.shapes, dtype=case.dtype))), dict(case.options)
    if case.quantized and case.has_gradients:
        check_quantized(arrays[0], ck.quantize(arrays[1], **case.quantized), backend="hopper")
    elif case.quantized:
        w = ck.quantize(arrays[1], **case.quantized)
        a, b = (np.asarray(x, np.float64) for x in (arrays[0], w.dequantize()))
        assert_close(ck.matmul(arrays[0], w, backend="hopper"), a @ b, abs(a) @ abs(b), len(b), case.dtype)
    elif epilogue := options.pop("epilogue", None):
        check_fused(arrays, epilogue, *EPILOGUES[epilogue], **options)
    else:
        check(case.op, *arrays, backend="hopper", gradients=case.has_gradients, **options)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_f32_is_rounded_to_tf32_and_not_cut_short(is_quantized):
    a, b = (1 + abs(x) % 1 for x in random((16, 96), (96, 16)))
    b = ck.quantize(b, "int8", block_size=8, axis=0) if is_quantized else b
    ratios = ck.matmul(a, b, backend="hopper") / (np.float64(a) @ np.float64(b))
    assert abs(ratios.mean() - 1) < 2e-5 and abs(ratios - 1).max() < 2e-4


def test_an_epilogue_with_arrays():
    x, w, scales, residual = random((24, 16), (16, 32), (32,), (24, 32), dtype=jnp.bfloat16)

    def layer(scales, residual, backend):
        return ck.matmul(x, w, epilogue=lambda sums: jnp.tanh(sums * scales) + residual, backend=backend)

    step = jax.jit(
        jax.value_and_grad(lambda *arrays: layer(*arrays).astype(np.float32).var(), (0, 1)), static_argnums=2
    )
    for pair in zip(
        *(jax.tree.leaves(step(scales, residual, backend)) for backend in ("hopper", "xla")), strict=True
    ):
        np.testing.assert_allclose(*map(np.float32, pair), rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "taps", "options"),
    [(np.float16, (3, 1, 3), {"strides": (2, 1, 2), "padding": 1}), (np.float32, (1, 1, 1), {"padding": 1})],
)
def test_more_dimensions_than_tma_has(dtype, taps, options):
    arrays = map(tf32, random((2, 3, 2, 3, 32), (*taps, 16, 32), dtype=dtype))
    check("conv", *arrays, groups=2, backend="hopper", **options)


def test_a_tile_too_large_to_unpack_at_once():
    a, b = random((24, 160), (160, 16), dtype=jnp.bfloat16)
    a, blueprint = ck.quantize(a, "int8", block_size=32), ck.Blueprint((256, 64, 128), (1, 1, 1), (1, 2, 1))
    product = functools.partial(ck.matmul, backend="hopper", blueprint=blueprint)
    assert ck.explain(product, a, b, platform="cuda")[0].blueprint == blueprint
    exact = [np.asarray(x, np.float64) for x in (a, b)]
    assert_close(product(a, b), np.matmul(*exact), np.matmul(*map(abs, exact)), 160, jnp.bfloat16)


def test_both_operands_quantized():
    a, b = random((2, 40, 24), (16, 40), dtype=jnp.float16)
    a, b = ck.quantize(a, "int4", block_size=8), ck.quantize(b, "int8", block_size=16)
    check_quantized(a, b, transpose_a=True, transpose_b=True, backend="hopper")


@pytest.mark.parametrize(("axis", "groups"), [(2, 1), (3, 4)])
def test_quantized_weights_of_a_convolution(axis, groups):
    x, w = random((2, 5, 5, 16), (2, 3, 16 // groups, 16), dtype=jnp.bfloat16)
    q = ck.quantize(w, "int4", block_size=4, axis=axis)
    exact = [np.asarray(array, np.float64) for array in (x, q)]
    (expected, _), (sizes, _) = (reference.conv(*pair, groups=groups) for pair in (exact, map(abs, exact)))
    assert_close(ck.conv(x, q, groups=groups, backend="hopper"), expected, sizes, 96, jnp.bfloat16)


def test_an_epilogue_that_mosaic_lacks_is_applied_after_the_kernel():
    arrays = random((24, 16), (16, 32), (32,), dtype=jnp.bfloat16)
    check_fused(arrays, jax.nn.softplus, lambda x: np.logaddexp(x, 0), None)


def test_a_mapped_bias_and_a_shared_weight():
    x, w, bias = random((3, 24, 16), (16, 32), (3, 32), dtype=jnp.bfloat16)
    result = jax.vmap(lambda x, bias: ck.matmul(x, w, bias, backend="hopper"))(x, bias)
    x, w, bias = (array.astype(np.float64) for array in (x, w, bias[:, None]))
    assert_close(result, x @ w + bias, abs(x) @ abs(w) + abs(bias), 16, jnp.bfloat16)


@pytest.mark.parametrize("blueprint", [None, ck.Blueprint.unit()], ids=["tensor", "unit"])
def test_padding_of_a_block_spreads_no_infinity(blueprint):
    """The last row is in no window, but a block of four output rows would reach it."""
    x, w, cotangent = random((1, 8, 6, 64), (2, 1, 64, 16), (1, 3, 6, 16), dtype=jnp.bfloat16)
    x[:, 6:] = np.inf
    options = {"strides": (2, 1), "padding": [(0, -1), (0, 0)]}

    def conv(w):
        return ck.conv(x, w, backend="hopper", blueprint={"weight_grad": blueprint}, **options)

    (gradient,) = jax.jit(lambda w: jax.vjp(conv, w)[1](cotangent))(w)
    x[:, 6:] = 0
    exact = [array.astype(np.float64) for array in (x, w, cotangent)]
    expected = reference.conv(*exact[:2], **options)[1](exact[2])[1]
    sizes = reference.conv(*map(abs, exact[:2]), **options)[1](abs(exact[2]))[1]
    assert_close(gradient, expected, sizes, 18, jnp.bfloat16)


def test_integer_maxima_with_x64_on():
    with jax.enable_x64():
        (x,) = random((2, 7, 8), dtype=np.int8)
        check("max_pool", x, window_shape=3, strides=2, padding=2, return_indices=True, backend="hopper")


def test_the_interpreter_notices_a_slot_freed_under_a_wgmma(monkeypatch):
    from jax.experimental.pallas import mosaic_gpu

    monkeypatch.setattr(mosaic_gpu, "wgmma_wait", lambda _: None)
    blueprint = ck.Blueprint((64, 16, 16), (1, 1, 1), (1, 1, 1))
    with pytest.raises(Exception, match="overwritten under a wgmma"):
        check("matmul", *random((8, 400), (400, 16), dtype=np.float16), backend="hopper", blueprint=blueprint)


def covered(arrays):
    return [x.astype(jnp.bfloat16) if x.dtype == np.float64 else tf32(x) for x in arrays]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(*map(int, SEEDS.split(":"))))
@pytest.mark.parametrize("kind", ["matmul", "conv", "conv_transpose", "pool"])
def test_random_problems(kind, seed):
    """CUBEK_HOPPER_SEEDS=0:100 draws more of them."""
    if kind == "pool":
        op, *arrays, options = draws.pool(seed)
    else:
        op = kind
        arrays, options = draws.matmul(seed) if kind == "matmul" else draws.convolution(seed, kind != "conv")
    check(op, *covered(arrays), backend="hopper", **options)


def drawn_blueprint(rng):
    """One for tensor cores, which may not fit."""
    pick, partition = functools.partial(draws.pick, rng), rng.integers(1, 3, 3).tolist()
    return ck.Blueprint(
        (pick([64, 64, 128]), pick([16, 32, 48, 64, 128]), pick([16, 32, 64])),
        partition,
        (*pick([(1, 1), (2, 1), (1, 2), (2, 2), (3, 1)]), 1),
        split_k=pick([1, 1, 3]),
        lhs_swizzle=pick([None, None, 32, 64, 128]),
        loading=pick(["cyclic", "tilewise"]),
        buffering=pick(["single", "double"][: partition[1]]),
    )


def drawn_case(kind, op, seed):
    """A problem, with a random blueprint for each of its passes, or None if some pass has no quick one."""
    rng = np.random.default_rng(seed)
    arrays, options = draws.matmul(seed) if op == "matmul" else draws.convolution(seed, op != "conv")
    arrays = [x.astype(np.float16) for x in arrays[:2]] if seed % 4 or op != kind else covered(arrays[:2])
    for side in [[1], [0], [0, 1]][seed % 3] if kind == "quantized" else []:
        size, axis = draws.pick(rng, [None, 1, 3, 8, 32]), int(rng.integers(arrays[side].ndim))
        arrays[side] = ck.quantize(arrays[side], draws.pick(rng, list(KINDS)), block_size=size, axis=axis)

    def plans(blueprints):
        def step(*arrays):
            forward = functools.partial(getattr(ck, op), backend="hopper", blueprint=blueprints, **options)
            result, pullback = jax.vjp(forward, *arrays)
            return result, pullback(result)

        return ck.explain(step, *arrays, platform="cuda")

    def is_quick(blueprints):
        with contextlib.suppress(ck.SetupError):
            return all((plan.cycles or 0) < 1e5 for plan in plans(blueprints))

    forced = {}
    for role in ROLES[op].values():
        forced |= next(filter(is_quick, ({role: drawn_blueprint(rng)} for _ in range(20))), {})
    origins = {plan.origin for plan in plans(forced) if isinstance(plan.problem, Product)}
    return (arrays, options | {"blueprint": forced}) if origins == {"forced"} else None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(*map(int, SEEDS.split(":"))))
@pytest.mark.parametrize("kind", ["matmul", "conv", "conv_transpose", "quantized"])
def test_random_blueprints(kind, seed):
    """Every pass runs under a drawn blueprint. A problem that allows none gives way to another."""
    op = "matmul" if kind == "quantized" else kind
    arrays, options = next(filter(None, (drawn_case(kind, op, seed + 1200 * i) for i in range(10))))
    checking = check_quantized if kind == "quantized" else functools.partial(check, op)
    checking(*arrays, backend="hopper", **options)
