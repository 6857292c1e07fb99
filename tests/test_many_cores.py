"""Machines unlike this one: what the system says of them, their plans, and a large pool of threads."""

import ctypes
import dataclasses
import math
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import cubek_jax as ck
from pallas_kernels import native
from pallas_kernels.cpu.routines import BACKEND
from pallas_kernels.native import machine_code, system, targets
from pallas_kernels.planning import device, tuning
from tests.checks import random


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/pods/a", {"pods/cpu.max": "400000 100000", "pods/a/cpu.max": "max 100000"}, 4),
        (
            "4:cpuset:/b\n3:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": "50000\n", "cpu/a/cpu.cfs_period_us": "100000\n"},
            1,
        ),
        ("3:cpu:/hidden", {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ("", {}, None),
    ],
)
def test_a_cgroups_quota(tmp_path, own, files, expected):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.quota(tmp_path, tmp_path / "own") == expected


def test_a_quota_leaves_the_key_of_a_tuning_file_alone():
    limited = dataclasses.replace(device.AVX2, cores=2, withheld=14)
    assert tuning.device_key(limited) == tuning.device_key(dataclasses.replace(device.AVX2, cores=16))


@pytest.fixture
def hybrid(tmp_path):
    """Two large cores with two threads each, and a cluster of four small ones. All share 32 MB."""
    for cpu in range(8):
        pair = f"{0b101 << cpu % 2:x}"
        own = [("48K", pair), ("2048K", pair)] if cpu < 4 else [("32K", f"{1 << cpu:x}"), ("2048K", "f0")]
        for level, (size, mask) in enumerate([*own, ("32768K", "00000000,000000ff")], 1):
            (folder := tmp_path / f"cpu{cpu}/cache/index{level}").mkdir(parents=True)
            for name, text in {"type": "Data", "level": level, "size": size, "shared_cpu_map": mask}.items():
                (folder / name).write_text(f"{text}\n")
    return tmp_path


@pytest.mark.parametrize(
    ("cpus", "threads", "l1", "l2"),
    [
        ({0, 1}, 2, 48, 2048),
        ({0, 2}, 2, 24, 1024),
        ({0, 1, 2, 3}, 4, 24, 1024),
        ({0, 1, 2, 3}, 2, 48, 2048),
        ({5}, 1, 32, 2048),
        ({4, 5, 6, 7}, 4, 32, 512),
        (set(range(8)), 8, 24, 512),
    ],
)
def test_a_thread_plans_for_its_share_of_the_caches_where_it_may_run(hybrid, cpus, threads, l1, l2):
    assert system.data_caches(cpus, threads, hybrid) == {1: l1 << 10, 2: l2 << 10, 3: 4 << 20}


@pytest.mark.parametrize(
    ("variables", "cores"),
    [
        ({}, 16),
        ({"NPROC": "4"}, 4),
        ({"NPROC": "4", "PJRT_NPROC": " 3 "}, 3),
        ({"NPROC": "4", "PJRT_NPROC": "all"}, 4),
        ({"NPROC": "0"}, 1),
        ({"NPROC": "64"}, 16),
    ],
)
def test_planning_counts_only_the_threads_that_xla_has(monkeypatch, variables, cores):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(system, "affinity", lambda: set(range(16)))
    monkeypatch.setattr(system, "quota", lambda: None)
    found = targets.host.__wrapped__().device
    assert (found.cores, found.withheld) == (cores, 16 - cores)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: ck.conv(x, w, padding=1), [(1, 56, 56, 128), (3, 3, 128, 128)]),
        (lambda x, w: ck.conv(x, w, padding=1, groups=144), [(8, 56, 56, 144), (3, 3, 1, 144)]),
        (ck.matmul, [(512, 768), (768, 3072)]),
        (lambda x: ck.max_pool(x, 3, 2, 1), [(1, 224, 224, 96)]),
    ],
)
@pytest.mark.parametrize("cores", [8, 32, 96])
def test_every_core_has_its_share_and_little_work_is_repeated(function, shapes, cores):
    step = jax.value_and_grad(lambda arrays: function(*arrays).sum())
    alone, many = (dataclasses.replace(device.AVX512, cores=count) for count in (1, cores))
    for problem in (
        plan.problem
        for plan in ck.explain(step, [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes])
    ):
        plan = BACKEND.plan(problem, None, many)
        programs = math.prod(plan.grid) * plan.blueprint.split_k
        assert programs / math.ceil(programs / cores) >= 0.55 * cores
        assert (
            BACKEND.routine(plan).cost(problem, plan, alone) < 2 * BACKEND.plan(problem, None, alone).cycles
        )


def test_many_threads_share_weights_that_a_head_computes_once():
    def layer(x, w):
        return jax.nn.relu(ck.conv_transpose(x, w * 0.5, strides=4, padding=2))

    x, w = random((1, 64, 512), (8, 256, 512))
    target = native.settings().target
    many = dataclasses.replace(target, device=dataclasses.replace(target.device, cores=96))
    with native.configure(target=many):
        (plan,) = [plan for plan in ck.explain(ck.jit(layer), x, w) if plan.core]
        result = ck.jit(layer)(x, w)
    assert plan.blueprint.shared_packing and plan.problem.heads
    np.testing.assert_allclose(result, jax.jit(layer)(x, w), atol=1e-3)


def test_a_shared_copy_of_the_weights_is_never_large():
    x, w = (jax.ShapeDtypeStruct(shape, jax.numpy.bfloat16) for shape in [(2048, 4096), (4096, 128000)])
    (plan,) = ck.explain(ck.matmul, x, w)
    assert not BACKEND.plan(
        plan.problem, None, dataclasses.replace(device.AVX2, cores=4)
    ).blueprint.shared_packing


THREADS = """
import dataclasses, jax, numpy as np, cubek_jax as ck
from pallas_kernels import native
target = native.settings().target
many = dataclasses.replace(target.device, cores=24)
with native.configure(target=dataclasses.replace(target, device=many)):
    x = np.random.default_rng(0).integers(-3, 4, (4, 96, 96, 32)).astype(np.float32)
    # Each turn has other values, so a program that did not run leaves a wrong block, and that is counted.
    def turn(i, wrong):
        return wrong + (ck.max_pool(x + i, 3, 1, 1) != expected + i).sum()
    expected = ck.max_pool(x, 3, 1, 1, backend="xla")
    assert jax.jit(lambda: jax.lax.fori_loop(0, 200, turn, 0))() == 0
"""


def test_workers_that_wake_each_other_run_every_program():
    subprocess.run([sys.executable, "-c", THREADS], env=os.environ | {"NPROC": "24"}, check=True, timeout=120)


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_advice_on_huge_pages_stays_inside_a_result_and_on_linux(platform):
    asked, page = [], 2 << 20
    record = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
        lambda start, length, _: asked.append((start, length)) or 0
    )
    text = machine_code.source("runtime.ll").replace("internal void @advise", "void @advise")
    code = machine_code.object_code(text.replace("@madvise", "@record"), targets.host())
    linked = machine_code.link(
        code, ["advise", "initialize"], record=ctypes.cast(record, ctypes.c_void_p).value
    )
    ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_bool)(linked["initialize"])(platform == "linux")
    for start, length in [(page + 64, 3 * page), (page + 64, page), (8 * page, page)]:
        ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t)(linked["advise"])(start, length)
    assert asked == ([(2 * page, 2 * page), (8 * page, page)] if platform == "linux" else [])


def test_a_long_chain_of_a_few_blocks_is_not_for_many_cores():
    def loss(x, up, down):
        return jax.numpy.square(jax.nn.gelu(x @ up) @ down).sum()

    def fewest_programs(cores):
        many = dataclasses.replace(targets.AVX512, device=dataclasses.replace(device.AVX512, cores=cores))
        with native.configure(target=many):
            plans = ck.explain(ck.jit(jax.grad(loss, (0, 1, 2))), *arrays)
        return min((math.prod(plan.grid) for plan in plans if plan.op == "chain"), default=math.inf)

    arrays = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(25088, 96), (96, 384), (384, 96)]]
    assert fewest_programs(2) <= 6 and fewest_programs(64) >= 32
