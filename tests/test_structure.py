"""The rules that docs/architecture.md states, and the import paths that releases have used."""

import ast
import dataclasses
import functools
import importlib
import pathlib
import pickle

import jax
import numpy as np
import pytest

import cubek_jax as ck
from pallas_kernels.cpu import routines
from pallas_kernels.cpu.blocks import blocked_leaves
from pallas_kernels.cpu.dynamic import value
from pallas_kernels.planning.routine import Routine
from pallas_kernels.problems import Product
from tests.checks import random
from tests.native.assembly import calls

ROOT = pathlib.Path(__file__).parent.parent
# From the bottom. Those on one line know nothing of each other.
LAYERS = [
    ["pallas_kernels.errors", "pallas_kernels.support"],
    ["pallas_kernels.problems"],
    ["pallas_kernels.planning"],
    ["pallas_kernels.native", "pallas_kernels.language"],
    ["pallas_kernels.cpu", "pallas_kernels.hopper"],
    ["pallas_kernels.simulator"],
    ["cubek_jax.primitives"],
    ["cubek_jax.ops"],
    ["cubek_jax.programs"],
    ["cubek_jax.tools"],
]
HEIGHTS = {layer: height for height, layers in enumerate(LAYERS) for layer in layers}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", [layer for layer in HEIGHTS if layer != "pallas_kernels.errors"])
def test_a_folder_imports_only_from_those_below_it(layer):
    paths = list(ROOT.joinpath(*layer.split(".")).rglob("*.py"))
    assert paths
    for path in paths:
        for name in imports(path):
            other = ".".join(name.split(".")[:2])
            assert other == layer or HEIGHTS.get(other, -1) < HEIGHTS[layer], f"{path} imports {name}"
            assert not name.startswith(("tests", "benchmarks")), f"{path} imports {name}"
            assert not name.startswith("jax._src") or path.parent.name == "compat", f"{path} imports {name}"


def test_examples_import_nothing_private():
    names = {name for path in ROOT.glob("examples/*.py") for name in imports(path)}
    assert {name for name in names if name.startswith(("cubek_jax", "pallas_kernels"))} == {"cubek_jax"}


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("_accelerate", "accelerate"),
        ("_autotune", "autotune"),
        ("_checkpoint", "dots_saveable dots_with_no_batch_dims_saveable"),
        ("_conv", "conv conv_transpose"),
        ("_explain", "explain"),
        ("_matmul", "matmul"),
        ("_pools", "max_pool avg_pool adaptive_avg_pool adaptive_max_pool max_unpool"),
        ("_quantize", "quantize QuantizedArray"),
    ],
)
def test_a_pickled_public_name_still_opens(module, names):
    for name in names.split():
        assert pickle.loads(f"ccubek_jax.{module}\n{name}\n.".encode()) is getattr(ck, name)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("cubek_jax.lax", "conv_general_dilated dot_general"),
        ("pallas_kernels.native", "configure lower prefetch settings"),
        ("pallas_kernels.native.targets", "AVX2 AVX512 NEON"),
        ("pallas_kernels.errors", "SetupError"),
        ("benchmarks.hopper.interpreter", "interpreted"),
    ],
)
def test_documented_import_paths(module, names):
    if "hopper" in module and jax.__version_info__ < (0, 11, 2):
        pytest.skip("the Hopper kernels need jax 0.11.2")
    assert all(hasattr(importlib.import_module(module), name) for name in names.split())


def test_each_convolution_has_its_routine():
    def routine(w, **options):
        return ck.explain(functools.partial(ck.conv, **options), *random((1, 6, 6, 8), w))[0].routine

    assert routine((3, 3, 8, 8)) == routine((3, 3, 2, 8), groups=4) == "direct"
    assert routine((3, 3, 1, 8), groups=8) == "depthwise"
    assert routine((3, 3, 8, 8), algorithm="winograd") == "winograd"


def test_a_routine_is_one_more_row_and_the_cheapest_runs(monkeypatch):
    def scale(problem, plan, operands, launcher):
        return {"result": operands["x"] * operands["w"]}

    scaling = Routine(
        "scaling",
        Product,
        plan=lambda problem, blueprint, device: ck.Plan(problem, "cpu"),
        cost=lambda problem, plan, device: 0 if problem.x.size == 13 else np.inf,
        launch=scale,
        accepts=lambda problem, blueprint, device: problem.w.size == 1 and not blueprint,
    )
    table = [*routines.BACKEND.routines, scaling]
    monkeypatch.setattr(routines, "BACKEND", dataclasses.replace(routines.BACKEND, routines=table))
    x, w, longer = random((13, 1), (1, 1), (14, 1))
    assert [ck.explain(ck.matmul, rows, w)[0].routine for rows in (x, longer)] == ["scaling", "matmul"]
    np.testing.assert_array_equal(ck.matmul(x, w), x * w)
    assert (
        ck.explain(functools.partial(ck.matmul, blueprint=ck.Blueprint.unit()), x, w)[0].routine == "matmul"
    )


def test_a_program_sees_blocks_of_quantized_operands_and_of_a_pools_rows():
    def share(array):
        return np.prod([value(span.length) for span in array.spans]) / array.size

    x, w = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(1, 256, 256, 64), (1024, 1024)])
    packed = jax.eval_shape(lambda w: ck.quantize(w, "int4", block_size=32, axis=0), w)
    blueprint = ck.Blueprint((1, 4, 1), (2, 2, 1), (8, 8, 64))
    plans = ck.explain(functools.partial(ck.matmul, blueprint=blueprint), w, packed)
    plans += ck.explain(jax.grad(lambda x: ck.max_pool(x, 3, 2, 1).sum()), x)
    assert max(share(array) for plan in plans for array in blocked_leaves(calls(plan)[0].kernel.inputs)) < 0.1
