"""`quantize`, `QuantizedArray`, and quantized operands of `matmul` and the convolutions."""

import dataclasses
import functools
import os
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from pallas_kernels import native
from pallas_kernels.planning import device
from tests import draws, reference
from tests.checks import assert_close, random, x64_for

KINDS = {"int8": 8, "int4": 4, "int2": 2, "float8_e4m3fn": 8, "float8_e5m2": 8, "float4_e2m1fn": 4}


@pytest.mark.short
@pytest.mark.parametrize("kind", KINDS)
def test_quantizing_rounds_each_block_to_the_nearest_code(kind):
    (x,) = random((2, 21, 12))
    x[0, :8] = 0
    q = ck.quantize(x, kind, block_size=8, axis=1)
    assert (q.shape, q.dtype, q.values.dtype) == (x.shape, x.dtype, np.uint8)
    assert q.values.nbytes == x.size * KINDS[kind] // 8
    largest = 2 ** (KINDS[kind] - 1) - 1 if "int" in kind else float(jnp.finfo(kind).max)
    scales = np.stack([abs(x[:, i : i + 8]).max(1) / largest for i in (0, 8, 16)], 1)
    np.testing.assert_allclose(q.scales, scales, rtol=2e-7)
    spread = np.repeat(np.asarray(q.scales), 8, 1)[:, :21]
    numbers = np.clip(x / np.where(spread, spread, 1), -largest, largest)
    nearest = np.round(numbers) if "int" in kind else numbers.astype(getattr(jnp, kind)).astype(np.float32)
    np.testing.assert_array_equal(q.dequantize(), nearest * spread)


@pytest.mark.parametrize("scale_dtype", [np.float32, jnp.bfloat16, np.float16])
def test_zeros_and_extremes_stay_finite(scale_dtype):
    x = np.float32([[0, 0], [1e-3, -1e-3], [1e6, 1]])
    for kind in ("int4", "float8_e5m2"):
        back = ck.quantize(x, kind, block_size=2, scale_dtype=scale_dtype).dequantize()
        assert np.isfinite(back).all() and not back[0].any()
        np.testing.assert_allclose(back[1], x[1], rtol=0.15)


def test_half_precision_scales_at_both_ends():
    small = 3e-4 * random((64, 32))[0]
    back = ck.quantize(small, "int8", block_size=32, scale_dtype=np.float16).dequantize()
    assert np.linalg.norm(back - small) < 0.01 * np.linalg.norm(small)
    for scale_dtype in (np.float16, jnp.bfloat16):
        assert (
            64_000
            < ck.quantize(np.float16([65504, 1]), "int8", scale_dtype=scale_dtype).dequantize()[0]
            < np.inf
        )


@pytest.mark.parametrize("kind", ["int4", "int2", "float4_e2m1fn"])
def test_a_search_lowers_the_error_and_raises_it_in_no_block(kind):
    (x,) = random((64, 70))
    plain, searched = (ck.quantize(x, kind, block_size=16, axis=0, search=flag) for flag in (False, True))
    before, after = (np.square(q.dequantize() - x).reshape(4, 16, 70).sum(1) for q in (plain, searched))
    assert (after <= before * 1.0001).all() and after.sum() < 0.85 * before.sum()
    if "int" in kind:
        assert len(np.unique(searched.values % 2 ** KINDS[kind])) == 2 ** KINDS[kind]


@pytest.mark.parametrize(("dtype", "scale_dtype"), [(np.float32, jnp.bfloat16), (np.float16, np.float16)])
def test_a_search_on_zeros_extremes_and_nans(dtype, scale_dtype):
    most = np.finfo(dtype).max
    x = np.array([[0, 0, 0], [1e-3, -1e-3, 0], [most, -most, 1], [np.nan, 1, 2]], dtype)
    back = np.float64(ck.quantize(x, "int4", block_size=3, scale_dtype=scale_dtype, search=True))
    np.testing.assert_allclose(back[:3, :2], x[:3, :2], rtol=0.15)
    assert np.isnan(back[3]).all()


def check_quantized(a, b, *bias, backend="cpu", **options):
    """Against the reference on the dequantized operands, with the gradient of each float one."""
    operands = [a, b, *bias]
    floats = [x.dequantize() if isinstance(x, ck.QuantizedArray) else x for x in operands]
    moving = [i for i, x in enumerate(operands) if not isinstance(x, ck.QuantizedArray)]
    exact = [np.asarray(x, np.float64) for x in floats]
    turned = {name: value for name, value in options.items() if name.startswith("transpose")}
    expected, expected_vjp = reference.matmul(*exact, **turned)
    magnitude, magnitude_vjp = reference.matmul(*map(abs, exact), **turned)
    dtype = jnp.result_type(*floats)
    (cotangent,) = random(expected.shape, dtype=dtype)

    @jax.jit
    def both(operands):
        def function(some):
            return ck.matmul(*(some.get(i, x) for i, x in enumerate(operands)), backend=backend, **options)

        result, vjp = jax.vjp(function, {i: operands[i] for i in moving})
        return result, vjp(cotangent)[0]

    with native.configure(checked=True):
        result, gradients = both(operands)
    products = expected.size * exact[0].shape[-2 if turned.get("transpose_a") and a.ndim > 1 else -1]
    assert_close(result, expected, magnitude, products / max(expected.size, 1), dtype)
    wide = cotangent.astype(np.float64)
    for i, gradient in gradients.items():
        terms = (products if i < 2 else expected.size) / max(gradient.size, 1)
        assert_close(gradient, expected_vjp(wide)[i], magnitude_vjp(abs(wide))[i], terms, floats[i].dtype)


@pytest.mark.parametrize("seed", range(int(os.environ.get("CUBEK_SEEDS", "18"))))
def test_quantized_operands(seed):
    arrays, options = draws.matmul(100 + seed)
    rng = np.random.default_rng(seed)
    if seed % 4 == 3:
        options["blueprint"] = {role: draws.blueprint(seed) for role in ("forward", "lhs_grad", "rhs_grad")}
    with x64_for(arrays[0].dtype):
        for side in [[1], [0], [0, 1]][seed // 6 % 3]:
            arrays[side] = ck.quantize(
                arrays[side],
                list(KINDS)[(seed + side) % 6],
                block_size=draws.pick(rng, [None, 1, 3, 8, 32]),
                axis=int(rng.integers(arrays[side].ndim)),
                scale_dtype=draws.pick(rng, [np.float32, jnp.bfloat16]),
            )
        check_quantized(*arrays, **options)


@pytest.mark.short
@pytest.mark.parametrize("backend", ["cpu", "interpret", "xla"])
@pytest.mark.parametrize("transposed", [False, True])
def test_one_row_times_int4_weights(backend, transposed):
    x, w = random((1, 128), (128, 64)[:: -1 if transposed else 1])
    check_quantized(
        x,
        ck.quantize(w, "int4", block_size=64, axis=int(transposed)),
        backend=backend,
        transpose_b=transposed,
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("CUBEK_SEEDS", "10"))))
def test_a_few_rows_times_a_matrix_of_codes(seed, prefer):
    """LLVM splits vectors that are wider than the host's, so any host can run the kernels of any other."""
    prefer("streaming")
    host, like = native.settings().target, [device.AVX512, device.AVX2, device.NEON][seed % 3]
    target = dataclasses.replace(host, device=dataclasses.replace(like, name="other", l1=4096))
    with native.configure(target=target):
        check_a_few_rows(seed)


@pytest.mark.parametrize("seed", range(4))
def test_a_few_rows_under_the_interpreter(seed, prefer):
    prefer("streaming")
    check_a_few_rows(seed, backend="interpret")


def check_a_few_rows(seed, backend="cpu"):
    rng, is_out_in, axis = np.random.default_rng(seed), bool(seed % 2), seed // 2 % 2
    rows, sides = int(rng.integers(1, 7)), [int(rng.integers(256, 700)), int(rng.integers(256, 700))]
    x, w, bias = random((rows, sides[is_out_in]), sides, (sides[not is_out_in],))
    kind, size = draws.pick(rng, ["int8", "int4", "int4", "int2"]), draws.pick(rng, [None, 16, 32, 256])
    q = ck.quantize(
        w, kind, block_size=size, axis=axis, scale_dtype=draws.pick(rng, [np.float32, jnp.bfloat16])
    )
    assert ck.explain(functools.partial(ck.matmul, transpose_b=is_out_in), x, q)[0].routine == "streaming"
    if seed % 5 == 4:
        check_quantized(q, x.T, backend=backend, transpose_a=not is_out_in)
    else:
        check_quantized(x, q, *[bias][: seed % 3], backend=backend, transpose_b=is_out_in)


@pytest.mark.parametrize(
    ("is_out_in", "axis", "kind", "rows"),
    [(False, 0, "int8", 1), (False, 1, "int4", 2), (True, 0, "int2", 3), (True, 1, "int8", 6)],
)
def test_a_few_rows_keep_the_range_of_the_floats(is_out_in, axis, kind, rows, prefer):
    prefer("streaming")
    x, w = random((rows, 300), (300, 300))
    x, w = 1 + abs(x) / 8, np.sign(w) + w / 64
    spoiled = np.where(np.arange(300) == 7, np.inf, x)
    product = jax.jit(functools.partial(ck.matmul, transpose_b=is_out_in))
    for rows, size in [(x, 1e35), (x * 1e35, 1), (x * 1e-20, 4e-18), (x * 1e30, 1e-30), (spoiled, 1)]:
        q = ck.quantize(np.float32(abs(w) * size if size < 1 else w * size), kind, block_size=32, axis=axis)
        assert ck.explain(product, rows, q)[0].routine == "streaming"
        floats = np.float64(np.asarray(q)).T if is_out_in else np.float64(np.asarray(q))
        with native.configure(checked=True), np.errstate(invalid="ignore"):
            np.testing.assert_allclose(
                product(rows, q), rows @ floats, 0, 1e-5 * (x @ abs(floats)).max() * rows.min()
            )


@pytest.mark.parametrize("is_out_in", [False, True])
def test_a_few_rows_times_fewer_lines_than_fill_a_vector(is_out_in, prefer):
    prefer("streaming")
    x, w = random((3, (21, 130)[is_out_in]), (21, 130))
    q = ck.quantize(w, "int4", block_size=8, axis=0)
    assert ck.explain(functools.partial(ck.matmul, transpose_b=is_out_in), x, q)[0].routine == "streaming"
    check_quantized(x, q, transpose_b=is_out_in)


@pytest.mark.parametrize("is_out_in", [False, True])
def test_a_long_sum_of_codes_stays_accurate(is_out_in, prefer):
    prefer("streaming")
    q = ck.quantize(np.ones((140_000, 64)[:: -1 if is_out_in else 1], np.float32), "int8")
    result = ck.matmul(np.full(140_000, 0.1, np.float32), q, transpose_b=is_out_in)
    np.testing.assert_allclose(result, 14_000, rtol=1e-5)


@pytest.mark.short
def test_the_matmul_operator_reads_the_codes():
    x, w = random((3, 40), (40, 40))
    q = ck.quantize(w, "int4", block_size=8)
    floats = np.asarray(q)
    assert (q.T.values is q.values) and jax.tree.structure(q.T.T) == jax.tree.structure(q)
    for product in (lambda x, w: x @ w, lambda x, w: x @ w.T, lambda x, w: w.T @ x[0]):
        for actual in (product(x, q), product(jnp.asarray(x), q), jax.jit(product)(x, q)):
            np.testing.assert_allclose(actual, product(x, floats), atol=1e-4)
        assert [plan.problem.is_quantized for plan in ck.explain(product, x, q)] == [True]


INDICES = [-1, np.s_[1:9:3], np.int32([[2, -2], [0, 99]]), (2, ...), np.s_[:, 3], None, np.arange(10) > 6]


@pytest.mark.parametrize(("shape", "size"), [((10, 10), 4), ((10, 5, 10), None)])
def test_it_is_indexed_and_transposed_as_its_floats_are(shape, size):
    q = ck.quantize(*random(shape), "int4", block_size=size, axis=0)
    floats = jnp.asarray(q)
    for turned, expected in ((q, floats), (q.T, floats.T), (q.mT, floats.mT)):
        assert turned.shape == expected.shape
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(turned)), expected)
        for index in INDICES if turned is q else INDICES[2:3]:
            np.testing.assert_array_equal(turned[index], expected[index])
    np.testing.assert_array_equal(
        jax.jit(jnp.negative)(q.dequantize()), jax.jit(lambda q: jnp.negative(jnp.asarray(q)))(q)
    )
    with pytest.raises(TypeError, match="not iterable"):
        list(q)


@pytest.mark.parametrize("seed", range(int(os.environ.get("CUBEK_SEEDS", "10"))))
def test_quantized_weights_of_a_convolution(seed):
    rng, op = np.random.default_rng(seed), ["conv", "conv", "conv_transpose"][seed % 3]
    rank, groups = int(rng.integers(1, 3)), draws.pick(rng, [1, 1, 2, 6])
    shape = (*rng.integers(1, 4, rank), draws.pick(rng, [1, 5, 8]), groups * draws.pick(rng, [1, 3, 8]))
    x, w = random((2, *[6] * rank, shape[-2] * groups if op == "conv" else shape[-1]), shape)
    size, axis = draws.pick(rng, [None, 1, 4]), draws.pick(rng, [-1, -2, -2, 0])
    q = ck.quantize(w, list(KINDS)[seed % 4], block_size=size, axis=axis)
    options = {"groups": groups, "strides": int(rng.integers(1, 3)), "padding": "SAME"}

    @functools.partial(jax.jit, static_argnums=1)
    def with_gradient(w, backend):
        result, pullback = jax.vjp(lambda x: getattr(ck, op)(x, w, backend=backend, **options), x)
        return result, *pullback(result)

    with native.configure(checked=True):
        for actual, expected in zip(
            with_gradient(q, "cpu"), with_gradient(q.dequantize(), "xla"), strict=True
        ):
            np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_a_convolution_reads_the_codes(algorithm):
    x, w = random((1, 6, 6, 16), (3, 3, 16, 8))
    (plan,) = ck.explain(
        functools.partial(ck.conv, algorithm=algorithm), x, ck.quantize(w, "int4", block_size=8, axis=2)
    )
    assert plan.problem.is_quantized and plan.routine == "direct"


@pytest.mark.parametrize(
    ("op", "shapes"), [("matmul", [(70, 90), (90, 64)]), ("conv", [(2, 9, 9, 20), (3, 3, 20, 48)])]
)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_bytes_are_requantized_by_channel_in_one_kernel(op, shapes, dtype):
    (x,), (w,) = random(shapes[0], dtype=dtype), random(shapes[1], dtype=np.int8)
    rng, channels = np.random.default_rng(0), w.shape[-1]
    bias, factors = (
        rng.integers(-9999, 9999, channels, np.int32),
        np.float32(2.0 ** -rng.integers(9, 13, channels)),
    )

    def layer(x, w, bias, factors):
        return getattr(ck, op)(
            x,
            w,
            bias,
            epilogue=lambda sums: jnp.clip(jnp.round(sums * factors) + 3, -128, 127),
            out_dtype=np.int8,
        )

    sums, _ = getattr(reference, op)(*map(np.float64, (x, w, bias)))
    for result in (jax.jit(layer)(x, w, bias, factors), layer(x, w, bias, factors)):
        assert_close(result, np.clip(np.round(sums * factors) + 3, -128, 127), None, 0, np.int8)
    (plan,) = ck.explain(layer, x, w, bias, factors)
    assert [array.dtype for array in plan.problem.results.values()] == [np.int8]


def test_an_unpacked_quantized_operand():
    x, w = random((5, 14), (14, 22))
    forced = ck.Blueprint((1, 2, 1), (2, 3, 1), (1, 1, 5), lhs_order="unpacked", rhs_order="unpacked")
    check_quantized(*(ck.quantize(v, "int2", block_size=5) for v in (x, w)), blueprint=forced)


@pytest.mark.parametrize(("block_size", "axis"), [(8, 0), (6, 0), (None, 0), (3, 1)])
def test_scales_that_hold_for_a_whole_block_of_k(block_size, axis):
    """All but blocks of 6 let the kernel scale its sums."""
    x, w, bias = random((3, 22), (22, 19), (19,))
    forced = ck.Blueprint((1, 4, 1), (2, 2, 2), (1, 2, 2), rhs_order="unpacked", split_k=2)
    check_quantized(x, ck.quantize(w, "int4", block_size=block_size, axis=axis), bias, blueprint=forced)


def test_no_dequantized_matrix_is_made(two_avx2_cores):
    x = jax.ShapeDtypeStruct((16, 2048), np.float32)
    w = jax.eval_shape(lambda: ck.quantize(jnp.zeros((2048, 4096)), "int4", block_size=64, axis=0))
    function = jax.value_and_grad(lambda x, w: (ck.matmul(x, w) ** 2).sum())
    temporary = jax.jit(function).lower(x, w).compile().memory_analysis().temp_size_in_bytes
    assert temporary + max(plan.scratch_bytes for plan in ck.explain(function, x, w)) < 2048 * 4096


def test_a_quantized_array_is_a_pytree_that_scan_can_slice():
    x, layers = random((3, 16), (4, 16, 16))
    q = ck.quantize(layers, "int8", block_size=8, axis=1)
    result, _ = jax.lax.scan(lambda x, w: (ck.matmul(x, w), None), x, q)
    np.testing.assert_allclose(result, np.linalg.multi_dot([x, *q.dequantize()]), rtol=1e-4, atol=1e-3)
    with pytest.raises(ValueError, match="do not fit"):
        ck.matmul(x, dataclasses.replace(q, scales=q.scales[:, :1]))


SCALINGS = [{}, {"block_size": 8}, {"block_size": 5, "axis": -2}, {"block_size": 1, "axis": 0}]


@pytest.mark.parametrize("options", SCALINGS, ids=str)
def test_leading_axes_can_be_scanned_mapped_sliced_and_stacked(options):
    x, layers = random((2, 16), (3, 2, 16, 16))
    q = ck.quantize(layers, "int4", **options)
    floats = np.asarray(q.dequantize())

    def scan(function, stack):
        return jax.lax.scan(lambda _, part: (None, function(part)), None, stack)[1]

    def with_leaves(function):
        return jax.tree.map(function, q).dequantize()

    products = scan(lambda pair: scan(lambda w: ck.matmul(x, w), pair), q)
    np.testing.assert_allclose(products, x @ floats, atol=1e-5)
    np.testing.assert_array_equal(jax.vmap(ck.QuantizedArray.dequantize)(q), floats)
    np.testing.assert_array_equal(with_leaves(lambda leaf: leaf[2, 1]), floats[2, 1])
    np.testing.assert_array_equal(with_leaves(lambda leaf: leaf[:0:-1]), floats[:0:-1])
    np.testing.assert_array_equal(with_leaves(lambda leaf: jnp.stack([leaf, leaf]))[1], floats)
    shapes = jax.eval_shape(lambda: ck.quantize(layers, "int4", **options))
    assert [leaf.shape for leaf in jax.tree.leaves(shapes)] == [leaf.shape for leaf in jax.tree.leaves(q)]


def test_separately_quantized_layers_keep_their_own_scales_in_a_stack():
    layers = [ck.quantize(w * 10**i, "int8") for i, w in enumerate(random(*[(4, 6)] * 3))]
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    np.testing.assert_array_equal(stack.dequantize(), [layer.dequantize() for layer in layers])


def test_the_values_may_be_mapped_without_their_one_scale():
    q = ck.quantize(*random((3, 4, 6)), "int8")
    mapped = jax.vmap(ck.QuantizedArray.dequantize, (ck.QuantizedArray(0, None, q.quantization),))
    np.testing.assert_array_equal(mapped(q), q.dequantize())
    assert np.isnan(mapped(dataclasses.replace(q, scales=q.scales.at[1].mul(2)))).all()


def test_a_kind_of_floats_keeps_its_fields_and_a_subclass_its_class():
    class Own(ck.QuantizedArray):
        pass

    q = ck.quantize(*random((4, 4)), "float8_e4m3fn")
    fields = {field.name: getattr(q, field.name) for field in dataclasses.fields(q)}
    assert jax.tree.structure(ck.QuantizedArray(**fields)) == jax.tree.structure(q)
    assert type(Own(**fields)) is Own and dataclasses.replace(q.T).is_transposed


def test_f64_weights_run_without_x64():
    with jax.enable_x64():
        q = ck.quantize(np.ones((8, 8)), "int8")
    np.testing.assert_allclose(np.ones((1, 8), np.float32) @ q, 8, rtol=1e-6)


def test_a_slice_across_blocks_is_refused():
    q = ck.quantize(*random((4, 6, 6)), "int8", block_size=2, axis=0)
    with pytest.raises(ValueError, match="along which no block lies"):
        jax.tree.map(lambda leaf: leaf[1], q).dequantize()


@pytest.mark.short
def test_arrays_and_leaves_of_format_1_open_whole():
    """The stored file stands for what users hold. It is never regenerated."""
    stored = pickle.loads(pathlib.Path(__file__).with_name("quantized_format_1.pickle").read_bytes())
    assert len(stored["arrays"]) == 5
    for case in stored["arrays"]:
        q = case["array"]
        for opened in (q, case["structure"].unflatten(case["leaves"]), jax.jit(lambda q: q)(q)):
            np.testing.assert_array_equal(np.float32(opened.dequantize()), case["floats"])
        check_quantized(*random((2, 6), dtype=q.dtype), q, backend="xla")
    again = ck.quantize(stored["weights"], "int8")
    np.testing.assert_array_equal(again.values, stored["arrays"][0]["leaves"][0])
    np.testing.assert_array_equal(again.scales, stored["arrays"][0]["leaves"][1])
    assert jax.vmap(ck.QuantizedArray.dequantize)(stored["arrays"][0]["array"]).shape == again.shape


def test_a_loader_that_checks_shapes_takes_a_template_with_a_scalar(tmp_path):
    import equinox as eqx

    q = ck.quantize(*random((3, 4, 6)), "int8")
    eqx.tree_serialise_leaves(tmp_path / "format_1.eqx", [q.values, q.scales[0, 0, 0]])
    template = dataclasses.replace(q, scales=q.scales.ravel()[0])
    opened = eqx.tree_deserialise_leaves(tmp_path / "format_1.eqx", template)
    np.testing.assert_array_equal(opened.dequantize(), q.dequantize())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "int3"}, "kind must be one of .* 'int3'"),
        ({"block_size": 0}, "block_size must be at least 1"),
        ({"block_size": 2.0}, "block_size takes"),
        ({"axis": 2}, "axis=2"),
        ({"scale_dtype": np.int32}, "scale_dtype"),
        ({"x": np.ones(3, np.int32)}, "x must be one of"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ck.quantize(**({"x": np.ones((4, 4), np.float32), "kind": "int8"} | options))
