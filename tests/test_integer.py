"""Products in int32: of bytes, and of integer codes with activations that are rounded to bytes."""

import dataclasses
import functools
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from pallas_kernels import native
from pallas_kernels.native import targets
from pallas_kernels.planning import instructions
from pallas_kernels.problems.quantization import KINDS
from tests.checks import check, random
from tests.fusion import layers
from tests.native.assembly import kernels

# The processors whose instructions differ, each by the features that it needs.
X86 = {
    "avx2": (targets.AVX2, ""),
    "avx_vnni": (targets.AVX2, "avxvnni"),
    "avx512": (targets.AVX512, ""),
    "avx512_vnni": (targets.AVX512, "avx512vnni"),
}
DEFAULT = native.settings().target.device

pytestmark = pytest.mark.skipif(
    not instructions.for_codes(DEFAULT.dots, 8), reason="no instruction for bytes"
)


@pytest.fixture(autouse=True)
def always(prefer):
    prefer("integer")
    prefer("integer_apart")
    with native.configure(checked=True):
        yield


def target_named(name):
    base, feature = X86[name]
    if lacking := targets.host().lacks(
        base.triple, {base.device.name.replace("512", "512bw"), feature} - {""}
    ):
        pytest.skip(f"this processor lacks {lacking}")
    return targets.target(base.device, base.triple, base.cpu, feature and f"+{feature}")


def routines(function, *args):
    return [
        (plan.core or plan).routine for plan in ck.explain(function, *args) if plan.op in ("matmul", "conv")
    ]


def rounded(x, w, **options):
    return ck.matmul(x, w, activations="int8", **options)


def on_the_grid(*shape, seed=0):
    """Activations that bytes hold exactly: each four have 127 times a power of two that is the row's own."""
    rng = np.random.default_rng(seed)
    x = rng.integers(-127, 128, shape).astype(np.float32)
    x[..., ::4] = rng.choice([-127, 127], x[..., ::4].shape)
    return x * np.float32(2.0) ** rng.integers(-9, 9, (*shape[:-1], 1)).astype(np.float32)


def assert_within_rounding(actual, x, w, bias=0):
    """Each term may be off by half a step of the largest in its group."""
    x, w = np.asarray(x, np.float64), np.asarray(w, np.float64)
    largest = abs(x).max(-1, keepdims=True)
    allowed = np.sqrt(len(w)) * largest * abs(w).max() / 100 + 2**-8 * (actual.dtype != np.float32) * abs(
        x @ w + bias
    )
    assert (abs(np.asarray(actual, np.float64) - (x @ w + bias)) <= allowed).all()
    assert np.linalg.norm(actual - (x @ w + bias)) <= 0.012 * np.linalg.norm(x @ w)


def extreme_codes(kind, shape, axis):
    """Columns of the lowest code, of the highest and of both, with scales of 1."""
    lowest, largest = int(KINDS[kind].lowest), int(KINDS[kind].largest)
    numbers = np.random.default_rng(0).choice([lowest, largest], shape)
    np.moveaxis(numbers, axis, 0)[:, :2] = lowest, largest
    ones = ck.quantize(np.ones(shape, np.float32), kind, block_size=128, axis=axis)
    codes = ones.quantization.pack(jnp.asarray(numbers) & 2 ** KINDS[kind].bits - 1)
    return dataclasses.replace(ones, values=codes, scales=jnp.ones_like(ones.scales))


def check_extremes(kind, rows, is_transposed):
    w = extreme_codes(kind, (40, 256) if is_transposed else (256, 40), int(is_transposed))
    w, x = (
        w.T if is_transposed else w,
        np.random.default_rng(1).choice([-127.0, 127.0], (rows, 256)).astype("f"),
    )
    x[0], x[-1, :128] = -127, 127
    assert routines(rounded, x, w) == ["integer"]
    np.testing.assert_array_equal(jax.jit(lambda *both: rounded(*both))(x, w), x @ np.asarray(w))


@pytest.mark.parametrize("name", X86)
@pytest.mark.parametrize(
    ("kind", "rows", "is_transposed"), [("int8", 1, True), ("int8", 7, False), ("int4", 7, True)]
)
def test_no_instruction_saturates(name, kind, rows, is_transposed):
    with native.configure(target=target_named(name)):
        check_extremes(kind, rows, is_transposed)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (targets.AVX2, "vpmaddubsw"),
        (targets.target(targets.AVX2.device, targets.AVX2.triple, "alderlake", "+avxvnni"), "vpdpbusd"),
        (targets.target(targets.NEON.device, targets.NEON.triple, "generic", "+neon,+dotprod"), "sdot"),
    ],
)
def test_the_instruction_is_selected(target, instruction):
    with native.configure(target=target, checked=False):
        (plan,) = ck.explain(rounded, jnp.ones((16, 128)), ck.quantize(jnp.ones((128, 128)), "int4"))
        assert instruction in kernels(plan)[-1].assembly()


@pytest.mark.parametrize("seed", range(int(os.environ.get("CUBEK_SEEDS", 16))))
def test_a_random_matmul(seed):
    rng = np.random.default_rng([seed, 25])
    is_transposed, along_depth, is_thin = (bool(seed >> bit & 1) for bit in range(3))
    rows, kind = rng.choice([1, 1, 2, 5] if is_thin else [9, 40, 300]), rng.choice(["int8", "int4", "int2"])
    depth, columns = rng.choice([32, 100, 256, 576, 1000]), rng.choice([17, 64, 200, 512, 1500])
    x, w, bias = random(
        (rows, depth), (columns, depth) if is_transposed else (depth, columns), (columns,), seed=seed
    )
    w = ck.quantize(
        w,
        kind,
        block_size=[16, 32, 48, 128, 4096, None][rng.integers(6)],
        axis=int(is_transposed == along_depth),
        scale_dtype=[np.float32, jnp.bfloat16][rng.integers(2)],
        search=True,
    )
    w, backend = w.T if is_transposed else w, "interpret" if seed % 7 == 3 and rows < 300 else None
    x = (
        x.astype(jnp.bfloat16)
        if seed % 5 == 0
        else x
        if w.block_size and not along_depth
        else on_the_grid(rows, depth)
    )
    function = functools.partial(rounded, bias=bias, backend=backend)
    assert routines(function, x, w) == ["integer"]
    actual = jax.jit(function)(x, w)
    assert_within_rounding(actual, x, w, bias)
    if along_depth and seed % 5:
        exact, floats = np.float64(x), np.asarray(w, np.float64)
        assert (abs(actual - (exact @ floats + bias)) <= 1e-6 * (abs(exact) @ abs(floats) + abs(bias))).all()


@pytest.mark.parametrize(
    ("shape", "window", "axis", "options"),
    [
        ((2, 9, 8, 40), (3, 3), -2, {"padding": "SAME"}),
        ((1, 11, 160), (4,), -1, {"strides": 2, "dilation": 2, "padding": [(3, -1)]}),
    ],
)
def test_a_convolution(shape, window, axis, options):
    x, w, bias = random(shape, (*window, shape[-1], 70), (70,))
    w, conv = (
        ck.quantize(w, "int8", block_size=32, axis=axis),
        functools.partial(ck.conv, epilogue=jnp.abs, **options),
    )
    assert routines(functools.partial(conv, activations="int8"), x, w, bias) == ["integer"]
    assert (
        0 < layers.errors(conv(x, w, bias, activations="int8"), conv(x, w.dequantize(), bias)).max() < 0.012
    )


@pytest.mark.parametrize(
    ("left", "right"), [(np.int8, np.int8), (np.uint8, np.int8), (np.int8, np.uint8), (np.uint8, np.uint8)]
)
def test_bytes_are_multiplied_exactly(left, right):
    is_transposed = left == right
    with native.configure(target=target_named("avx512_vnni" if is_transposed else "avx_vnni")):
        (x,), (w,) = (
            random((13, 300), dtype=left),
            random((70, 300) if is_transposed else (300, 70), dtype=right),
        )
        x[0], x[1], w[0], w[1] = (
            np.iinfo(left).min,
            np.iinfo(left).max,
            np.iinfo(right).min,
            np.iinfo(right).max,
        )
        assert routines(functools.partial(ck.matmul, transpose_b=is_transposed), x, w) == ["integer"]
        check("matmul", x, w, dtype=np.int32, transpose_b=is_transposed)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_each_row_keeps_its_own_magnitude_and_its_own_nan(axis, is_transposed):
    x, w = random((4, 200), (200, 200))
    w = ck.quantize(w / 100, "int8", block_size=32, axis=axis)
    w, function = w.T if is_transposed else w, jax.jit(lambda *both: rounded(*both))
    sized = x * np.array([1e-30, 1e30, 0, 1], np.float32)[:, None]
    actual = np.asarray(function(sized, w))
    for row in range(4):
        assert_within_rounding(actual[row].astype(np.float64), sized[row], w)
    sized[0, 199], sized[1, 3], sized[2, 64] = np.nan, np.inf, -np.inf
    special = function(sized, w)
    assert not np.isfinite(special[:3]).any() and (special[3] == actual[3]).all()


@pytest.mark.parametrize(("rows", "axis"), [(1, 0), (9, 0), (9, 1)])
def test_an_outlier_leaves_its_neighbours_their_digits(rows, axis):
    x, w = random((rows, 256), (256, 128))
    w[70], plain = 0, x.copy()
    w, x[0, 70] = (
        ck.quantize(w + (axis == 1) * (np.arange(256) == 70)[:, None], "int8", block_size=128, axis=axis),
        1000,
    )
    function, exact = jax.jit(lambda *both: rounded(*both)), x @ np.asarray(w, np.float64)
    actual = function(x, w)
    assert np.linalg.norm(actual[0] - exact[0]) < 0.02 * np.linalg.norm(plain[0] @ np.asarray(w))
    np.testing.assert_array_equal(actual[1:], function(plain, w)[1:])


def model(weights, x):
    weights = ck.dequantize(weights)
    return jnp.tanh(x @ weights["gate"]) * (x @ weights["up"]) + (weights["gate"].T @ x.T).T


def model_arguments():
    x, gate, up = random((12, 128), (128, 128), (128, 128))
    return ck.quantize_tree({"gate": gate / 11, "up": up / 11}), x


def in_a_block(weights, x):
    with ck.accelerated(activations="int8"):
        return jax.jit(model)(weights, x)


@pytest.mark.short
@pytest.mark.parametrize(
    "function",
    [
        ck.jit(model, activations="int8"),
        jax.jit(ck.accelerate(jax.jit(model), activations=jnp.int8)),
        in_a_block,
    ],
)
def test_a_whole_program_may_round(function):
    arguments = model_arguments()
    assert 1e-4 < layers.errors(function(*arguments), jax.jit(model)(*arguments)).max() < 0.02


def test_nothing_is_rounded_unless_it_is_allowed():
    arguments = model_arguments()
    assert not {"integer", "integer_apart"} & set(routines(ck.jit(model), *arguments))
    restored = pickle.loads(pytest.importorskip("cloudpickle").dumps(ck.jit(model, activations="int8")))
    assert set(routines(restored, *arguments)) == {"integer", "integer_apart"}


def test_projections_share_their_rounding():
    text = ck.jit(model, activations="int8").lower(*model_arguments()).compile().as_text()
    assert sum("cubek_rounding" in line for line in text.splitlines()) == 1


@pytest.mark.parametrize(
    "way", ["grad inside", "grad outside", "grad of a closure", "jvp inside", "jvp outside", "grad of an op"]
)
def test_derivatives_are_those_of_the_unrounded_product(way):
    (weights, x), jit = model_arguments(), ck.jit(activations="int8")

    def derivative(function):
        if "jvp" in way:
            return lambda x: jax.jvp(function, (x,), (jnp.cos(x),))[1]
        return jax.grad(lambda x: (function(x) * jnp.cos(lax.stop_gradient(x))).sum())

    def plain(x):
        return jnp.tanh(x @ ck.dequantize(weights)["up"])

    functions = {
        "inside": jit(derivative(plain)),
        "outside": derivative(jit(plain)),
        "closure": derivative(lambda x: jit(lambda: plain(x))()),
        "op": derivative(lambda x: rounded(x, weights["up"], epilogue=jnp.tanh)),
    }
    assert layers.errors(jax.jit(functions[way.split()[-1]])(x), derivative(plain)(x)).max() < 1e-5


def test_a_program_that_gives_only_integers_rounds():
    function = ck.jit(lambda *arguments: model(*arguments).argmax(), activations="int8")
    assert "integer" in routines(function, *model_arguments())


@pytest.mark.parametrize(
    ("activations", "rows", "dtype"),
    [("int8", 1, jnp.bfloat16), (None, 1, np.float32), (None, 9, np.float32)],
)
def test_stacked_codes_are_read_where_they_lie(activations, rows, dtype):
    def stacked(weights, x):
        return lax.scan(lambda x, own: (jnp.tanh(x @ own["w"]), None), x, ck.dequantize(weights))[0]

    w, x = random((3, 512, 512), (rows, 512))
    weights, x = ck.quantize_tree({"w": (w / 23).astype(dtype)}, "int4"), x.astype(dtype)
    compiled = ck.jit(stacked, activations=activations).lower(weights, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < weights["w"].values[0].nbytes / 2
    assert layers.errors(compiled(weights, x), jax.jit(stacked)(weights, x)).max() < (
        0.03 if activations else 1e-5
    )


@pytest.mark.parametrize("wrong", ["int4", np.float32, True, "", 8])
def test_only_int8_is_offered(wrong):
    for call in (
        functools.partial(ck.jit, abs),
        ck.accelerated,
        functools.partial(ck.matmul, np.ones(2), np.ones(2)),
    ):
        with pytest.raises(ValueError, match='activations must be None or "int8"'):
            call(activations=wrong)
