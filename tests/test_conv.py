"""Convolution: each routine, non-finite inputs, determinism, memory and size."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from benchmarks import conv as conv_benchmark
from benchmarks import harness
from cubek_jax.primitives.product import ProductPass
from pallas_kernels import native
from pallas_kernels.problems.geometry import Window
from pallas_kernels.problems.product import Form
from tests.checks import check, random
from tests.native.assembly import calls
from tests.transforms.comparing import assert_same, on_kernels, whole_numbers, with_vjp

ROUTINES = {
    "dense": ((2, 13, 11, 20), (3, 2, 20, 37), {"padding": 1}),
    "stem": ((2, 23, 19, 3), (7, 5, 3, 32), {"strides": 2, "padding": (3, 2)}),
    "patches": ((2, 12, 8, 3), (4, 2, 3, 24), {"strides": (4, 2)}),
    "one output": ((2, 9, 12, 27), (3, 3, 27, 1), {"padding": "SAME"}),
    "one channel": ((2, 10, 45, 1), (3, 5, 1, 1), {"padding": "SAME"}),
    "depthwise": ((2, 11, 14, 43), (3, 3, 1, 43), {"strides": (2, 1), "padding": 1, "groups": 43}),
    "multiplier": ((2, 17, 19), (5, 1, 57), {"dilation": 2, "padding": "SAME", "groups": 19}),
    "narrow groups": ((2, 7, 9, 38), (3, 3, 2, 38), {"padding": 1, "groups": 19}),
    "wide groups": ((1, 4, 5, 6, 48), (2, 3, 2, 16, 51), {"strides": (1, 2, 3), "padding": 1, "groups": 3}),
}


@pytest.mark.parametrize("routine", ROUTINES)
def test_a_non_finite_input_reaches_only_its_windows(routine):
    x_shape, w_shape, options = ROUTINES[routine]
    x, w, bias = random(x_shape, w_shape, w_shape[-1:])
    clean = check("conv", x, w, bias, checked=False, **options)
    for poisoned in (x, y := np.array(clean)):
        poisoned.flat[[0, poisoned.size // 3, -1]] = np.nan, np.inf, np.nan
    assert np.isfinite(check("conv", x, w, bias, checked=False, gradients=False, **options)).any()
    check("conv_transpose", y, w, checked=False, gradients=False, **options)


@pytest.mark.parametrize("routine", ["stem", "narrow groups"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_integers_are_exact(routine, dtype):
    x_shape, w_shape, options = ROUTINES[routine]
    check("conv", *random(x_shape, dtype=dtype), *random(w_shape, dtype=np.int8), dtype=np.int32, **options)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_integers_are_exact_when_transposed(backend):
    arrays = random((2, 5, 4, 6), (3, 2, 4, 6), dtype=np.int8)
    options = {
        "strides": (2, 3),
        "dilation": (2, 1),
        "padding": [(1, 2), 0],
        "output_padding": (1, 2),
        "groups": 2,
    }
    check("conv_transpose", *arrays, dtype=np.int32, backend=backend, **options)


def test_an_integer_weight_gradient_is_exact_on_xla():
    x, y = random((3, 9, 8, 4), (3, 4, 3, 6), dtype=np.int8)
    form = Form((Window(9, 4, 3, 2, 1, 1, 0), Window(8, 3, 2, 3, 2, -1, 2)), groups=2)
    on_cpu, on_xla = (
        ProductPass("conv", form, "w", (), np.dtype(np.int32), backend=backend).bind({"x": x, "y": y})[
            "result"
        ]
        for backend in ("cpu", "xla")
    )
    np.testing.assert_array_equal(on_xla, on_cpu)


def test_input_that_no_window_touches_has_a_zero_gradient():
    """Checked mode starts results as NaN. With stride 4 and dilation 2, odd positions have no reader."""
    check(
        "conv", *random((2, 23, 10, 5), (2, 1, 5, 9)), strides=(4, 3), dilation=(2, 1), padding=[(0, -3), 0]
    )


def test_one_input_channel_whose_first_phase_has_no_taps():
    check("conv", *random((2, 11, 20, 1), (3, 3, 1, 5)), strides=(2, 1), dilation=(2, 1), padding=1)


def test_output_padding_up_to_the_dilation():
    check("conv_transpose", *random((2, 5, 3), (2, 4, 3), (4,)), dilation=3, output_padding=2, padding=1)


def test_out_dtype_rounds_once():
    x, w, bias = random((2, 30, 64), (5, 64, 9), (9,), dtype=jnp.bfloat16)
    check("conv", x, w, bias, out_dtype=np.float32)
    check("conv", x.astype(np.float32), w, out_dtype=np.float16)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(4, 7, 1, 32), (3, 1, 32, 5)], {"strides": 2, "padding": (0, 1), "dilation": (1, 2)}),
        ([(2, 1, 8), (2, 1, 8)], {"strides": 4, "padding": [(3, 9)], "dilation": 6, "groups": 8}),
        ([(2, 1, 3), (1, 3, 4)], {"strides": 2, "padding": [(-1, 6)], "dilation": 4}),
        ([(2, 3, 3), (2, 3, 4)], {"strides": 5, "padding": [(2, 2)], "dilation": 6}),
    ],
)
def test_phases_and_taps_that_touch_nothing(shapes, options, backend):
    assert not check("conv", *random(*shapes), backend=backend, **options).any()


@pytest.mark.parametrize(
    ("padding", "shapes", "strides", "dilation"),
    [
        ("CAUSAL", [(2, 11, 4), (3, 2, 6)], 2, 3),
        ("CIRCULAR", [(2, 7, 6, 4), (4, 3, 2, 6)], (2, 1), (1, 2)),
        ("circular", [(3, 4), (9, 2, 6)], 1, 2),
        ("REFLECT", [(2, 2, 5, 3, 4), (2, 5, 2, 6)], (1, 2), (3, 2)),
    ],
)
def test_flaxs_paddings(padding, shapes, strides, dilation):
    from flax import linen

    layer = linen.Conv(6, shapes[1][:-2], strides, padding.upper(), 1, dilation, feature_group_count=2)
    ours = functools.partial(ck.conv, strides=strides, padding=padding, dilation=dilation, groups=2)
    theirs = jax.jit(with_vjp(lambda x, w, bias: layer.apply({"params": {"kernel": w, "bias": bias}}, x)))
    arrays = whole_numbers(*shapes, (6,))
    assert_same(on_kernels(with_vjp(ours), *arrays), theirs(*arrays))


def test_results_have_the_same_bits_in_any_order_of_programs():
    x, w = random((8, 20, 20, 8), (3, 3, 8, 16))
    split = {"weight_grad": ck.Blueprint((1, 4, 1), (2, 2, 1), (9, 1, 50), split_k=7)}
    gradients = jax.jit(jax.grad(lambda *xw: (ck.conv(*xw, padding=1, blueprint=split) ** 2).sum(), (0, 1)))
    runs = [gradients(x, w) for _ in range(5)]
    with native.configure(checked=True):
        runs.append(gradients(x, w))
    assert len({tuple(np.asarray(gradient).tobytes() for gradient in run) for run in runs}) == 1


def with_gradients(function, cotangent, *operands):
    result, vjp = jax.vjp(function, *operands)
    return result, vjp(cotangent)


@pytest.mark.parametrize("batch", [8, 80])
@pytest.mark.parametrize("spec", harness.workloads("conv"), ids=lambda spec: spec["name"])
def test_working_memory_is_bounded(spec, batch, two_avx2_cores):
    """Beyond operands and results there are only partial sums, and scratch for each thread.

    Neither grows with the image. Both are read from the calls, and not from what the plans say of them.
    """
    x, w = conv_benchmark.operand_shapes(spec | {"x": [batch, *spec["x"][1:]]})
    x, w = (jax.ShapeDtypeStruct(shape, np.float32) for shape in (x, w))
    y = jax.eval_shape(conv_benchmark.ours(spec), x, w)
    for plan in ck.explain(functools.partial(with_gradients, conv_benchmark.ours(spec)), y, x, w):
        first = calls(plan)[0].kernel
        scratch = {name: array.nbytes for name, array in first.scratch.items() if name != "totals"}
        lists = sum(scratch.get(name, 0) for name in ("rows", "positions", "segments", "count"))
        assert plan.scratch_bytes <= sum(scratch.values()) - lists < plan.scratch_bytes + 64
        assert sum(scratch.values()) <= 2.5 * 2**20
        assert first.outputs["result"].nbytes <= plan.problem.result.nbytes + 4 * 2**20


def test_neither_the_program_nor_xla_holds_a_copy_that_grows_with_the_image():
    sizes = {}
    forced = dict.fromkeys(
        ["forward", "input_grad", "weight_grad"], ck.Blueprint((1, 4, 1), (4, 2, 1), (4, 2, 16))
    )
    conv = functools.partial(ck.conv, strides=2, padding=1, blueprint=forced)
    for batch, side in [(2, 64), (80, 4096)]:
        x, w = (
            jax.ShapeDtypeStruct(shape, np.float32) for shape in [(batch, side, side, 16), (3, 3, 16, 16)]
        )
        lowered = jax.jit(functools.partial(with_gradients, conv)).lower(jax.eval_shape(conv, x, w), x, w)
        assert lowered.compile().memory_analysis().temp_size_in_bytes < 1024
        sizes[side] = lowered.as_text().count("\n")
    assert sizes[64] == sizes[4096]


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    """Needs 10 GB."""
    rows, columns, channels = 8200, 8192, 32
    ramp = (np.arange(rows) % 101).astype(np.int8)
    x = jax.jit(lambda: jnp.broadcast_to(ramp[:, None, None], (1, rows, columns, channels)))()
    assert x.size > 2**31

    def assert_rows(result, expected):
        np.testing.assert_array_equal(jax.jit(lambda y: y[0].min((1, 2)))(result), expected)
        np.testing.assert_array_equal(jax.jit(lambda y: y[0].max((1, 2)))(result), expected)

    w = np.ones((1, 1, 1, channels), np.int8)
    assert_rows(ck.conv(x, w, groups=channels, padding=[(1, -1), 0], out_dtype=np.int8), [0, *ramp[:-1]])
    assert_rows(ck.max_pool(x, (2, 1), 1, [(0, 1), 0]), np.maximum(ramp, [*ramp[1:], 0]))
    assert_rows(ck.matmul(x, np.ones((channels, 1), np.int8)), channels * ramp.astype(int))


def test_strides_and_dilations_near_the_limit():
    x, w = random((2, 9, 8), (3, 8, 33))
    np.testing.assert_allclose(ck.conv(x, w, dilation=2**28, padding="SAME"), x @ w[1], atol=1e-5)
    strided = ck.conv(x, w[:1], strides=2**28, padding=[(2**28, 0)])
    np.testing.assert_allclose(strided, np.stack([0 * x[:, 0], x[:, 0]], 1) @ w[0], atol=1e-5)


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((1, 9, 7, 47), (3, 3, 47, 70), {"padding": 1}),
        ((2, 6, 6, 72), (1, 1, 72, 100), {}),
        ((2, 11, 50), (4, 50, 33), {"strides": 2, "dilation": 3}),
        ((1, 8, 9, 130), (3, 3, 1, 130), {"padding": 1, "strides": 2, "groups": 130}),
    ],
)
def test_channels_that_are_too_many_to_compile_in(x, w, options):
    check("conv", *random(x, w), **options)
