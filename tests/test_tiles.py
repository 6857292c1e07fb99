"""Products on a matrix unit. They run on AMX where the host has it, and else in its software form."""

import contextlib
import dataclasses
import functools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import cubek_jax as ck
from pallas_kernels import native
from pallas_kernels.cpu import tile_product
from pallas_kernels.cpu.routines import BACKEND
from pallas_kernels.errors import CompileError
from pallas_kernels.native import system, targets, tiles
from pallas_kernels.planning import device, instructions, tuning
from tests import draws
from tests.checks import check, random
from tests.fusion import layers
from tests.fusion.test_loops import gru, gru_arguments
from tests.native.assembly import kernels, matmul_assembly
from tests.test_any_blueprint import passes

pytestmark = pytest.mark.usefixtures("matrix_unit")

BF16 = jnp.bfloat16
SEEDS = int(os.environ.get("CUBEK_SEEDS", "4"))
FEATURES = "+amx-tile,+amx-bf16,+amx-int8"
SAPPHIRE_RAPIDS = targets.target(device.AVX512, targets.AVX512.triple, "sapphirerapids", FEATURES)
AMX = SAPPHIRE_RAPIDS.with_tiles(True)
# The relative L2 error that each algorithm has on normal numbers, within a factor of 2.
ERRORS = {"BF16_BF16_F32": 2.3e-3, "BF16_BF16_F32_X3": 4.4e-6, "BF16_BF16_F32_X6": 1.5e-7}


def blueprint(stage=(2, 2, 9), depth=32, **knobs):
    return ck.Blueprint((16, 16, depth), (2, 2, 1), stage, **knobs)


def everywhere(op):
    roles = ("lhs_grad", "rhs_grad") if op == "matmul" else ("input_grad", "weight_grad")
    return dict.fromkeys(("forward", *roles), blueprint())


def tiles_of(function, *args):
    return [plan.blueprint.tile.m for plan in ck.explain(function, *args) if plan.blueprint]


def multiplies_tiles(function, *args):
    """For each chain or recurrence of a fused program, whether its kernel does."""
    plans = [plan for plan in ck.explain(ck.jit(function), *args) if plan.op in ("chain", "recurrence")]
    with native.configure(target=AMX):
        return [any("tdpbf16ps" in ir for ir in kernels(plan)[0].subroutines.values()) for plan in plans]


@pytest.fixture
def free_tiles(monkeypatch):
    """Makes plans take tiles even where a problem is too small to repay them."""
    monkeypatch.setattr(tile_product, "cycles", lambda *_: -(10**4))


@pytest.mark.short
@pytest.mark.parametrize("backend", ["cpu", "interpret"])
def test_a_matmul_that_is_ragged_on_every_side(backend):
    arrays = random((71, 301), (301, 51), (51,), dtype=BF16)
    check("matmul", *arrays, blueprint=everywhere("matmul"), backend=backend, gradients=backend == "cpu")


@pytest.mark.parametrize("depth", [2, 30, 512, 1100])
def test_a_left_operand_that_is_gathered_where_it_lies(depth):
    arrays = random((70, depth), (50, depth), dtype=BF16)
    forced = blueprint((2, 2, 40), lhs_order="unpacked")
    check("matmul", *arrays, transpose_b=True, blueprint=forced, gradients=False)


@pytest.mark.parametrize("left", [np.int8, np.uint8])
@pytest.mark.parametrize("right", [np.int8, np.uint8])
def test_bytes_of_either_sign(left, right):
    arrays = *random((70, 201), dtype=left), *random((201, 50), dtype=right)
    check("matmul", *arrays, blueprint=blueprint((2, 1, 2), 64), dtype=np.int32)


@pytest.mark.parametrize(
    ("x", "w", "strides"), [((2, 9, 7, 40), (3, 3, 40, 35), 1), ((2, 37, 41, 3), (7, 5, 3, 34), 2)]
)
def test_every_pass_of_a_convolution(x, w, strides):
    check("conv", *random(x, w, dtype=BF16), strides=strides, padding="SAME", blueprint=everywhere("conv"))


def test_an_infinity_reaches_only_the_sums_that_read_it():
    """Rows of 7 end within a word, whose other half would be another tap's."""
    x, w = random((2, 9, 9, 40), (3, 3, 40, 35), dtype=BF16)
    x[0, 4, 8, 3], x[1, 0, 0, 5], x[1, 3, 7, 39] = np.inf, np.nan, -np.inf
    check("conv", x, w, blueprint=everywhere("conv"))


def test_a_stride_phase_with_no_tap():
    check("conv", *random((2, 9, 8, 40), (1, 1, 40, 36), dtype=BF16), strides=2, blueprint=everywhere("conv"))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_problem_under_random_tiles(seed):
    rng, forced = np.random.default_rng([seed, 5]), {}
    while not forced:
        op, number = draws.pick(rng, ["matmul", "conv", "conv", "conv_transpose"]), int(rng.integers(2**31))
        arrays, options = draws.matmul(number) if op == "matmul" else draws.convolution(number, op != "conv")
        dtype = draws.pick(rng, [BF16, BF16, BF16, np.int8, np.uint8])
        arrays = random(*(x.shape for x in arrays), dtype=dtype)[: 3 if dtype == BF16 else 2]
        with contextlib.suppress(ValueError):  # The padding may crop more than there is.
            for plan in passes(op, arrays, options):
                own = draws.on_tiles(rng, 32 if dtype == BF16 else 64)
                with contextlib.suppress(ck.SetupError):
                    assert plan.problem.result.size
                    BACKEND.plan(plan.problem, own, native.settings().target.device)
                    forced[plan.op[len(op) + 1 :] or "forward"] = own
    check(op, *arrays, blueprint=forced, dtype=None if dtype == BF16 else np.int32, **options)


@pytest.mark.parametrize("stage_k", [1, 100_000])
def test_a_long_sum(stage_k):
    a, b = jnp.ones((2, 1_000_000), BF16), jnp.full((1_000_000, 3), 0.1, BF16)
    result = ck.matmul(a, b, blueprint=blueprint((1, 1, stage_k)), out_dtype=np.float32)
    np.testing.assert_allclose(result, 1_000_000 * float(b[0, 0]), rtol=1e-5)


def test_a_long_sum_in_a_chain(always_chained, free_tiles):
    step = jax.grad(lambda w, x: jax.nn.relu(jnp.dot(x, w, precision="BF16_BF16_F32_X6")).sum())
    w, x = np.ones((64, 64), np.float32), np.tile(np.linspace(0.5, 1, 64, dtype=np.float32), (65536, 1))
    assert multiplies_tiles(step, w, x) == [True]
    np.testing.assert_allclose(ck.jit(step)(w, x).T, np.tile(x[0] * len(x), (64, 1)), rtol=1e-5)


@pytest.mark.parametrize("algorithm", [*ERRORS, "TF32_TF32_F32"])
def test_bytes_stay_exact_under_any_algorithm(algorithm):
    a = np.full((4, 3001), 255, np.uint8)
    with jax.default_matmul_precision(algorithm):
        np.testing.assert_array_equal(ck.matmul(a, a.T), np.full((4, 4), 255 * 255 * 3001))


@pytest.mark.parametrize(
    ("changes", "dtype", "message"),
    [
        ({}, np.float32, "bf16 or a dot algorithm"),
        ({"tile": (16, 8, 32)}, BF16, "a matrix unit's is"),
        ({"partition": (2, 3, 1)}, BF16, "must fit 8 tiles"),
        ({"bias_first": True}, BF16, "not for a matrix unit"),
        ({"rhs_order": "row_major"}, BF16, "column-major right stage"),
        ({"rhs_order": "unpacked"}, BF16, "must be packed"),
    ],
)
def test_what_tiles_cannot_do_is_refused(changes, dtype, message):
    forced = dataclasses.replace(blueprint(), **changes)
    with pytest.raises(ck.SetupError, match=message):
        ck.matmul(*random((40, 64), (64, 40), dtype=dtype), blueprint=forced)


# What is planned.


def test_large_products_take_tiles_and_plain_f32_never_does():
    def step(x, w):
        return jax.value_and_grad(lambda *both: ck.conv(*both, padding=1).sum(), (0, 1))(x, w)

    shapes = (8, 28, 28, 128), (3, 3, 128, 128)
    assert tiles_of(step, *(jax.ShapeDtypeStruct(shape, BF16) for shape in shapes)) == [16] * 3
    wide = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    assert tiles_of(step, *wide) == [1] * 3
    with jax.default_matmul_precision("BF16_BF16_F32_X3"):
        assert tiles_of(step, *wide) == [16] * 3
        assert re.search("on AMX.*rounded to 2 bf16", ck.explain(step, *wide)[0].reason)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_prompt_takes_tiles_only_if_it_may_round(kind, prefer):
    x, w = random((128, 1024), (1024, 1024))
    w, rounded = ck.quantize(w, kind, block_size=32, axis=0), functools.partial(ck.matmul, activations="int8")
    assert tiles_of(ck.matmul, x, w) == [1] and tiles_of(rounded, x[:1], w) == [1]
    prefer("matmul")
    assert tiles_of(rounded, x, w) == [16]
    assert layers.errors(rounded(x, w), x @ np.asarray(w)) < 2 * ERRORS["BF16_BF16_F32"]


def test_a_tuned_tile_is_left_out_where_there_is_no_matrix_unit(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBEK_TUNING_FILE", str(tmp_path / "tuning.json"))
    arrays, target = random((40, 64), (64, 40), dtype=BF16), native.settings().target
    tuning.remember(ck.explain(ck.matmul, *arrays)[0].problem, target.device, blueprint(), 1.0)
    assert ck.explain(ck.matmul, *arrays)[0].blueprint == blueprint()
    with native.configure(
        target=dataclasses.replace(target, device=dataclasses.replace(target.device, dots=()))
    ):
        assert tiles_of(ck.matmul, *arrays) == [1]


# Dot algorithms.


@pytest.mark.parametrize("algorithm", ERRORS)
@pytest.mark.parametrize("shared_packing", [False, True])
def test_the_error_of_an_algorithm(algorithm, shared_packing):
    a, b = random((70, 401), (401, 50))
    with native.configure(checked=True):
        result = ck.matmul(a, b, precision=algorithm, blueprint=blueprint(shared_packing=shared_packing))
    assert 0.5 < layers.errors(result, a.astype(float) @ b) / ERRORS[algorithm] < 2


@pytest.mark.parametrize("algorithm", ["BF16_BF16_F32_X3", "BF16_BF16_F32_X6"])
def test_splitting_keeps_infinities_and_the_largest_numbers(algorithm):
    a, b = random((70, 401), (401, 50))
    a[:4, 0], b[0], b[7, 3] = [np.inf, -np.inf, np.nan, np.finfo(np.float32).max], b[0] / 8, np.inf
    a[5, 7], b[0, 0] = 1, 0.5  # Their smaller parts are zeros.
    with native.configure(checked=True), np.errstate(invalid="ignore"):
        result = ck.matmul(a, b, precision=algorithm, blueprint=blueprint(shared_packing=False))
        np.testing.assert_allclose(result, a.astype(float) @ b, rtol=1e-4, atol=1e-3)


def test_without_tiles_an_algorithm_runs_on_the_kernels_in_f32():
    a, b = random((64, 300), (300, 200))
    dot, target = functools.partial(jnp.dot, precision="BF16_BF16_F32"), native.settings().target
    with native.configure(
        target=dataclasses.replace(target, device=dataclasses.replace(target.device, dots=()))
    ):
        assert layers.kernels(dot, a, b) == ["matmul"]
        assert layers.errors(layers.fused(dot, a, b), a.astype(float) @ b) < 1e-6


# Fused programs.


def test_a_fused_layer_with_constant_weights(free_tiles):
    x, w, scale = random((3, 13, 11, 40), (3, 3, 40, 48), (40,), dtype=BF16)

    def layer(x, scale):
        return layers.two_pass(jax.nn.silu(layers.conv(x * scale, w.astype(x.dtype))), 1, 0, (0, 1, 2))

    assert 16 in tiles_of(ck.jit(layer), x, scale)
    layers.assert_as_close_as_jax(layers.training(layer), x, scale)


@pytest.mark.short
def test_attention_with_gradients(free_tiles):
    step = layers.training(functools.partial(jax.nn.dot_product_attention, is_causal=True))
    arrays = random((2, 151, 4, 25), *[(2, 171, 2, 25)] * 2, dtype=BF16)
    assert multiplies_tiles(step, *arrays) == [True, True]
    layers.assert_as_close_as_jax(step, *arrays)


def test_an_mlp_under_an_algorithm(free_tiles, always_chained):
    def mlp(x, up, bias, down):
        with jax.default_matmul_precision("BF16_BF16_F32_X3"):
            return jnp.tanh(x @ up / 16 + bias) @ down / 16

    step, arrays = layers.training(mlp), random((90, 203), (203, 301), (301,), (301, 37))
    assert multiplies_tiles(step, *arrays) == [True, True]
    assert layers.errors(layers.fused(step, *arrays), jax.jit(step)(*arrays)).max() < 3e-5


@pytest.mark.parametrize(("rows", "dtype"), [(7, BF16), (50, np.float32)])
def test_a_recurrence(free_tiles, rows, dtype):
    def step(*arrays):
        with jax.default_matmul_precision("BF16_BF16_F32_X6" if dtype == np.float32 else None):
            return layers.training(gru)(*arrays)

    arrays = gru_arguments(rows=rows, dtype=dtype)
    assert multiplies_tiles(step, *arrays) == [True, True]
    ours, plain = layers.fused(step, *arrays), jax.jit(step)(*arrays)
    exact = layers.in_f64(layers.training(gru), *arrays)
    assert (layers.errors(ours, exact) < 3 * layers.errors(plain, exact)).all()


# The machine.


def test_a_tile_that_leaves_its_array_is_caught():
    def kernel(x, result, registers):
        tiles.load(registers, 0, x, pl.program_id(0) + 1, 16)
        tiles.store(registers, 0, result, 0, 16)

    x, registers = np.zeros(256, np.int32), pl.ANY(tiles.SHAPE, np.int32)
    call = pl.pallas_call(
        kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=(1,), scratch_shapes=[registers]
    )
    with pytest.raises((CompileError, jax.errors.JaxRuntimeError), match="outside its block"):
        jax.block_until_ready(native.lower(call, x, semantics=["parallel"])(x))


@pytest.mark.parametrize(
    "row", [row for row in instructions.DOTS if row.rows > 1], ids=lambda row: row.intrinsic
)
def test_the_code_for_amx(row):
    """The thread's own configuration is saved and put back, and the tiles come in the right order."""
    a, b = (jax.ShapeDtypeStruct((512, 512), dtype) for dtype in row.factors)
    with native.configure(target=AMX):
        code = matmul_assembly(a, b, blueprint=blueprint(depth=row.depth))
    assert re.findall(r"\b(\w+tilecfg|callq\s+body)", code.replace("\t", " ")) == [
        *("sttilecfg", "ldtilecfg", "callq body", "ldtilecfg")
    ]
    name = row.intrinsic.removeprefix("x86.")
    found = set(re.findall(rf"{name}\s+%tmm(\d), %tmm(\d), %tmm(\d)", code))
    assert found == {("6", "4", "0"), ("7", "4", "1"), ("6", "5", "2"), ("7", "5", "3")}


@pytest.mark.parametrize(
    ("asked", "granted", "features", "is_on"),
    [
        ("1", True, FEATURES, True),
        ("", True, FEATURES, False),
        ("1", False, FEATURES, False),
        ("1", True, "", False),
    ],
)
def test_amx_needs_the_user_the_processor_and_the_system(monkeypatch, asked, granted, features, is_on):
    monkeypatch.setenv("CUBEK_AMX", asked)
    monkeypatch.setattr(system, "grants_tiles", lambda: granted)
    monkeypatch.setattr(targets, "detect", lambda *_: dataclasses.replace(SAPPHIRE_RAPIDS, features=features))
    host = targets.host.__wrapped__()
    assert host.has_amx == bool(instructions.for_parts(host.device.dots)) == is_on


def test_code_for_amx_is_refused_where_it_would_kill_the_process(monkeypatch):
    host = targets.host()
    if host.lacks(AMX.triple, ()):
        pytest.skip("this is no x86-64")
    arrays, matmul = (
        random((33, 64), (64, 33), dtype=BF16),
        functools.partial(ck.matmul, blueprint=blueprint()),
    )
    monkeypatch.setattr(system, "grants_tiles", lambda: False)
    target = dataclasses.replace(AMX, triple=host.triple)
    lacking = dataclasses.replace(host, features=f"{host.features},-amx-tile")
    having = dataclasses.replace(host, features=f"{host.features},{FEATURES}")
    for here, message in (
        (lacking, "amx-tile, which this one lacks"),
        (having, "the operating system refuses"),
    ):
        with native.configure(target=target):
            lowered = jax.jit(matmul).lower(*arrays)
        with monkeypatch.context() as patch, pytest.raises(jax.errors.JaxRuntimeError, match=message):
            patch.setattr(targets, "host", lambda here=here: here)
            lowered.compile()


@pytest.mark.skipif(not targets.offers_amx(targets.host()), reason="needs AMX")
def test_pytorch_keeps_its_tiles_on_a_thread_that_we_use():
    torch = pytest.importorskip("torch")
    (x,) = random((1, 2, 64, 64))
    tensor, arrays = torch.from_numpy(x).bfloat16(), random((33, 64), (64, 33), dtype=BF16)

    def theirs():
        return torch.nn.functional.scaled_dot_product_attention(*[tensor] * 3) @ tensor

    before = theirs()
    check("matmul", *arrays, blueprint=blueprint(), gradients=False)
    assert torch.equal(theirs(), before)
