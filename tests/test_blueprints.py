"""Planning: forced blueprints, each knob, the presets, the errors and `explain`."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from pallas_kernels import native
from pallas_kernels.cpu.matmul.tiling import Tiling
from pallas_kernels.native import targets
from pallas_kernels.planning import device
from tests.checks import check, random
from tests.native.assembly import calls, kernels, whole_ir

BASE = ck.Blueprint(ck.Size(1, 4, 1), ck.Size(3, 2, 1), ck.Size(3, 3, 10))
PROBLEMS = {
    "matmul": ([(2, 23, 37), (2, 37, 29), (29,)], {}),
    "conv": ([(2, 9, 7, 12), (3, 2, 6, 28), (28,)], {"groups": 2}),
}


def kernel(op, arrays, **options):
    (plan,) = ck.explain(functools.partial(getattr(ck, op), **options), *arrays)
    return kernels(plan)[0]


@pytest.mark.parametrize("op", PROBLEMS)
@pytest.mark.parametrize(
    "knob",
    [
        {"tile": ck.Size(1, 2, 1)},
        {"tile": ck.Size(1, 1, 4)},
        {"partition": ck.Size(2, 3, 2)},
        {"stage": ck.Size(5, 1, 7)},
        {"batch": 2},
        {"split_k": 3},
        {"across_groups": True},
        {"lhs_order": "column_major"},
        {"lhs_order": "unpacked"},
        {"rhs_order": "row_major"},
        {"rhs_order": "unpacked"},
        {"shared_packing": True},
        {"buffering": "double"},
        {"unroll": True},
        {"bias_first": True},
    ],
    ids=str,
)
def test_each_knob_changes_the_kernel_or_its_sizes_and_not_the_result(op, knob):
    shapes, options = PROBLEMS[op]
    arrays, forced = random(*shapes), dataclasses.replace(BASE, **knob)
    check(op, *arrays, blueprint=forced, gradients=False, **options)

    def launched(blueprint):
        (plan,) = ck.explain(functools.partial(getattr(ck, op), blueprint=blueprint, **options), *arrays)
        _, sizes = calls(plan)[0].split(native.settings().target.device)
        return whole_ir(kernels(plan)[0]), [size.value for size in sizes]

    assert launched(forced) != launched(BASE)


@pytest.mark.parametrize("backend", ["cpu", "interpret"])
def test_shared_packing_of_stride_phases_and_uneven_splits(backend):
    forced = dataclasses.replace(BASE, stage=ck.Size(2, 1, 5), split_k=3, shared_packing=True)
    arrays = random((2, 5, 4, 11), (3, 4, 9, 11))
    check("conv_transpose", *arrays, strides=(2, 3), blueprint=forced, backend=backend, gradients=False)


@pytest.mark.parametrize("lanes", [2, 4, 8])
def test_the_vector_width_follows_from_the_tile(lanes):
    forced = ck.Blueprint((1, lanes, 1), (2, 1, 1), (4, 4, 8))
    assert set(
        re.findall(
            r"call <(\d+) x float> @llvm.fmuladd",
            whole_ir(kernel("matmul", random((8, 8), (8, 32)), blueprint=forced)),
        )
    ) == {str(lanes)}


@pytest.mark.parametrize("backend", ["cpu", "interpret"])
def test_an_odd_number_of_blocks_along_k_double_buffered(backend):
    forced = dataclasses.replace(BASE, buffering="double")
    check("matmul", *random((11, 50), (50, 30)), blueprint=forced, backend=backend, gradients=False)


@pytest.mark.parametrize(
    "arguments", [{}, {"block_m": 24, "block_k": 12, "block_n": 18, "tile": 3, "unroll": True}]
)
def test_tiling2d(arguments):
    preset, sizes = (
        ck.Blueprint.tiling2d(**arguments),
        {"block_m": 64, "block_k": 32, "block_n": 64, "tile": 4} | arguments,
    )
    square = preset.tile * preset.partition
    assert (square.m, square.n) == (sizes["tile"],) * 2
    assert preset.block == ck.Size(sizes["block_m"], sizes["block_n"], sizes["block_k"])
    arrays = random((3, 130, 70), (3, 70, 100))
    (plan,) = ck.explain(functools.partial(ck.matmul, blueprint=preset), *arrays)
    assert plan.grid == (-(-130 // sizes["block_m"]), -(-100 // sizes["block_n"]), 3)
    check("matmul", *arrays, blueprint=preset, gradients=False)


@pytest.mark.parametrize(
    ("arguments", "message"), [({"tile": 3}, "must divide"), ({"block_k": 128}, "block_k may")]
)
def test_tiling2d_refuses(arguments, message):
    with pytest.raises(ck.SetupError, match=message):
        ck.Blueprint.tiling2d(**arguments)


def test_numpy_integers_in_a_blueprint():
    forced = dataclasses.replace(BASE, stage=ck.Size(*np.array([2, 1, 2])), split_k=np.int64(2))
    check("matmul", *random((37, 50), (50, 21)), blueprint=forced, gradients=False)


def test_the_unit_routine_serves_every_pass():
    unit = ck.Blueprint.unit()
    check(
        "matmul",
        *random((70, 69), (69, 75), (75,)),
        blueprint=dict.fromkeys(["forward", "lhs_grad", "rhs_grad"], unit),
    )
    passes = dict.fromkeys(["forward", "input_grad", "weight_grad"], unit)
    check("conv", *random((2, 9, 8, 10), (3, 3, 10, 7), (7,)), strides=2, padding=1, blueprint=passes)
    check("conv", *random((2, 9, 6), (3, 1, 6)), groups=6, blueprint=passes)


@pytest.mark.short
@pytest.mark.parametrize(
    ("knob", "message"),
    [
        ({"tile": (1, 3, 1)}, "power of two.*tile=1x3x1"),
        ({"tile": (2, 4, 1)}, "tile=2x4x1"),
        ({"tile": (1, 4, 2)}, "bf16.*float32"),
        ({"partition": (8, 8, 1)}, "vector registers.*registers=73"),
        ({"stage": (0, 1, 1)}, "stage must hold positive integers"),
        ({"partition": (2, 1, 1), "buffering": "double"}, "partition.n >= 2.*partition=2x1x1"),
        ({"split_k": 99}, "split_k=99, blocks="),
        ({"lhs_order": "unpacked"}, "padding.*must be packed"),
        ({"across_groups": True}, "across_groups needs"),
        ({"rhs_order": "diagonal"}, "rhs_order must be in"),
        ({"lhs_swizzle": 64}, "Hopper alone.*lhs_swizzle=64"),
        ({"loading": "tilewise"}, "Hopper alone"),
    ],
)
def test_a_broken_constraint_is_named_with_its_values(knob, message):
    with pytest.raises(ck.SetupError, match=message):
        ck.conv(*random((2, 9, 12), (3, 12, 8)), padding=1, blueprint=dataclasses.replace(BASE, **knob))


def test_what_is_asked_for_by_name_never_falls_back():
    a = np.ones((4, 4), np.float32)
    with pytest.raises(ck.SetupError, match="takes no blueprint"):
        ck.matmul(a, a, backend="xla", blueprint=BASE)
    with pytest.raises(ck.SetupError, match="compiled for tpu"):
        ck.explain(functools.partial(ck.matmul, backend="cpu"), a, a, platform="tpu")
    with pytest.raises(ValueError, match=r"keys of blueprint.*'input_grad'"):
        ck.matmul(a, a, blueprint={"input_grad": BASE})
    assert ck.explain(ck.matmul, a, a, platform="tpu")[0].backend == "xla"


def test_bounds_checks_exist_only_where_they_are_needed():
    def checks(op, shapes, **options):
        arrays = random(*shapes)
        (plan,) = ck.explain(functools.partial(getattr(ck, op), blueprint=BASE, **options), *arrays)
        is_masked = "llvm.masked" in whole_ir(kernel(op, arrays, blueprint=BASE, **options))
        assert is_masked == ("out" in plan.bounds_checks)
        return plan.bounds_checks

    assert checks("matmul", [(18, 20), (20, 48)]) == ()
    assert checks("matmul", [(19, 20), (20, 48)]) == ("batch",)
    assert checks("matmul", [(18, 21), (21, 47)]) == ("in", "out")
    assert checks("conv", [(2, 10, 5), (2, 5, 24)]) == ()
    assert checks("conv", [(2, 8, 5), (2, 5, 24)], padding=1) == ("position0",)


@pytest.mark.short
def test_explain_lists_the_passes_that_run_and_returns_a_forced_blueprint():
    x, w, bias = random((2, 8, 8, 4), (3, 3, 4, 8), (8,))

    def loss(x, w, bias):
        return (ck.max_pool(ck.conv(x, w, bias, blueprint={"weight_grad": BASE}), 2, 2) ** 2).sum()

    plans = ck.explain(jax.grad(loss, (1, 2)), x, w, bias)
    assert [plan.op for plan in plans] == [
        "conv",
        "max_pool",
        "max_pool_grad",
        "conv_weight_grad",
        "bias_grad",
    ]
    assert plans[3].blueprint == BASE and {plan.backend for plan in plans} == {"cpu"}
    header, *rows = plans.table().splitlines()
    assert header.split()[:3] == ["op", "operands", "backend"] and str(BASE) in rows[3]


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        (targets.AVX2, np.float32, "vfmadd.*ymm"),
        (targets.AVX2, np.int8, "vpmaddwd"),
        (targets.AVX512, np.float32, "vfmadd.*zmm"),
        (
            targets.target(device.AVX512, targets.AVX512.triple, "znver4", "+avx512bf16"),
            jnp.bfloat16,
            "vdpbf16ps",
        ),
        (targets.target(device.AVX512, targets.AVX512.triple, "znver4", "+avx512vnni"), np.uint8, "vpdpwssd"),
        (targets.NEON, np.float32, "fmla"),
        (targets.target(device.NEON, targets.NEON.triple, "neoverse-n1", "+dotprod"), np.int8, "sdot"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_convolution_compiles_for_other_cpus(target, dtype, instruction):
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(2, 30, 30, 64), (3, 3, 64, 70)]]
    with native.configure(target=target):
        assert re.search(instruction, kernel("conv", arrays, padding=1).assembly())


@pytest.mark.parametrize("kind", [device.AVX512, device.NEON], ids=lambda kind: kind.name)
@pytest.mark.parametrize("groups", [1, 10, 40])
def test_plans_for_other_cpus_are_right_on_this_one(kind, groups):
    """LLVM splits or widens their vectors."""
    target = dataclasses.replace(native.settings().target, device=dataclasses.replace(kind, name="other"))
    with native.configure(target=target):
        check(
            "conv",
            *random((2, 9, 17, 40), (3, 3, 40 // groups, 40)),
            strides=(2, 1),
            padding=1,
            groups=groups,
        )


@pytest.mark.parametrize(
    ("op", "shapes", "stage"),
    [
        ("matmul", [(50, 2503), (2503, 70)], (4, 2, 300)),
        ("conv", [(2, 9, 9, 203), (3, 3, 203, 50)], (3, 2, 300)),
    ],
)
def test_a_long_loop_along_k_prefetches_as_it_goes(op, shapes, stage, two_avx2_cores):
    arrays, blueprint = random(*shapes), ck.Blueprint((1, 8, 1), (6, 2, 4), stage)
    (plan,) = ck.explain(functools.partial(getattr(ck, op), blueprint=blueprint), *arrays)
    tiling = Tiling(plan.problem, blueprint)
    assert tiling.fetched_early and tiling.segments > tiling.spacing
    check(op, *arrays, blueprint=blueprint, gradients=False)
