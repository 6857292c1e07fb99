"""The cache on disk, and what a process compiles."""

import functools
import os
import pathlib
import shutil
import stat
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
import pallas_kernels
from cubek_jax.programs import gains
from pallas_kernels import native
from pallas_kernels.cpu import call
from pallas_kernels.planning import cache
from tests.checks import check, random
from tests.native.assembly import calls, kernels


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBEK_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def test_an_entry_is_computed_once_and_kept_private(folder):
    assert [cache.fetch("key", lambda c=content: c) for content in (b"first", b"second")] == [b"first"] * 2
    assert cache.fetch("other", lambda: b"third") == b"third"
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + b"?", lambda data: b""])
def test_a_damaged_entry_is_computed_again(folder, damage):
    cache.fetch("key", lambda: b"content")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [cache.fetch("key", lambda c=content: c) for content in (b"again", b"unused")] == [b"again"] * 2


@pytest.mark.parametrize("trouble", ["turned off", "shared", "unwritable"])
def test_without_a_usable_folder_everything_is_computed(folder, monkeypatch, trouble):
    cache.fetch("key", lambda: b"stored")
    if trouble == "turned off":
        monkeypatch.setenv("CUBEK_CACHE", "0")
    elif trouble == "shared":
        folder.chmod(0o777)
    else:  # Permissions do not stop root, but a file in the way does.
        monkeypatch.setenv("CUBEK_CACHE_DIR", str(next(folder.iterdir())))
    assert [cache.fetch("key", lambda c=content: c) for content in (b"one", b"two")] == [b"one", b"two"]


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 35_000)
    monkeypatch.setattr(cache, "_WRITES_PER_TRIM", 1)
    for key in (0, 1, 2, 0, 3):
        cache.fetch(key, lambda: bytes(10_000))
        for path in folder.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert [len(cache.fetch(key, bytes)) for key in (0, 2, 3, 1)] == [10_000, 10_000, 10_000, 0]


@pytest.fixture
def compiled(folder, monkeypatch):
    """The thread on which each kernel is compiled, from an empty cache."""
    threads, object_code = [], native.Kernel.object_code
    monkeypatch.setattr(
        native.Kernel,
        "object_code",
        lambda kernel: threads.append(threading.current_thread()) or object_code(kernel),
    )
    monkeypatch.setattr(call, "_code", functools.cache(call._Code))
    return threads


def test_layers_of_any_size_share_a_kernel_and_settings_do_not(compiled):
    forced = ck.Blueprint((1, 4, 1), (4, 2, 2), (5, 3, 72))
    for images, length, inputs, outputs, taps in [(3, 17, 48, 40, 3), (1, 50, 80, 64, 3), (2, 9, 64, 56, 5)]:
        x, w = random((images, length, inputs), (taps, inputs, outputs))
        check("conv", x, w, padding=1, blueprint=forced, gradients=False)
    assert len(compiled) == 1
    with native.configure(checked=False):
        ck.conv(x, w, padding=1, blueprint=forced)
    assert len(compiled) == 2


@pytest.mark.parametrize(("is_out_in", "axis"), [(False, 0), (False, 1), (True, 0), (True, 1)])
def test_weights_of_any_shape_share_a_streaming_kernel(is_out_in, axis, compiled, prefer):
    prefer("streaming")
    product = functools.partial(ck.matmul, transpose_b=is_out_in)
    for shape in [(96, 256), (328, 1152)]:
        x, w = random((2, shape[is_out_in]), shape)
        q = ck.quantize(w, "int4", block_size=32, axis=axis)
        assert ck.explain(product, x, q)[0].routine == "streaming"
        floats = np.float64(np.asarray(q))
        np.testing.assert_allclose(product(x, q), x @ (floats.T if is_out_in else floats), atol=1e-3)
    assert len(compiled) == 1


def test_kernels_share_their_block_product():
    def block_products(op, *shapes):
        forced = ck.Blueprint((1, 4, 1), (4, 2, 2), (5, 3, 72))
        (plan,) = ck.explain(functools.partial(op, blueprint=forced), *random(*shapes))
        return {name for name, ir in kernels(plan)[0].subroutines.items() if "fmuladd" in ir}

    (shared,) = block_products(ck.matmul, (40, 200), (200, 50))
    assert block_products(ck.conv, (2, 9, 9, 48), (3, 3, 48, 40)) == {shared}
    assert block_products(functools.partial(ck.conv_transpose, strides=2), (2, 9, 48), (4, 40, 48)) == {
        shared
    }


def test_a_process_that_sees_many_image_sizes_stops_compiling():
    """Nothing is compiled here: the kernels are told apart by their keys."""

    def model(x, first, depthwise, last):
        x = ck.max_pool(jax.nn.relu(ck.conv(x, first, strides=2, padding=1)), 3, 2, 1)
        x = ck.conv(x - x.mean((1, 2), keepdims=True), depthwise, padding=1, groups=64)
        return ck.matmul(jax.nn.silu(ck.conv(x, last, padding=1)).mean((1, 2)), last[0, 0])

    weights = [
        jax.ShapeDtypeStruct(shape, np.float32) for shape in [(3, 3, 3, 64), (3, 3, 1, 64), (3, 3, 64, 64)]
    ]
    seen, counts, rng = set(), [], np.random.default_rng(0)
    for height, width in rng.integers(64, 400, (int(os.environ.get("CUBEK_SEEDS", 40)), 2)):
        x = jax.ShapeDtypeStruct((2, int(height), int(width), 3), np.float32)
        plans = [plan for plan in ck.explain(ck.jit(model), x, *weights) if plan.routine]
        seen |= {each.split(native.settings().target.device)[0] for plan in plans for each in calls(plan)}
        counts.append(len(seen))
    assert counts[-1] <= 25 and counts[-1] - counts[len(counts) // 2] <= 3


SCRIPT = """
import sys, jax, numpy as np, cubek_jax as ck
assert "llvmlite" not in sys.modules and "jax.experimental.pallas" not in sys.modules
from pallas_kernels.cpu import call
if sys.argv[1] == "warm":
    call.Kernel.translated = None
a = np.ones((5, 7), np.float32)
print(*(ck.matmul(a, a.T, epilogue=lambda x: jax.nn.relu(x) * c).sum() for c in (1, 2)))
"""


@pytest.mark.short
def test_a_second_process_compiles_nothing(folder):
    for state in ("cold", "warm"):
        output = subprocess.run(
            [sys.executable, "-c", SCRIPT, state], stdout=subprocess.PIPE, check=True
        ).stdout
        assert np.float32(output.split()).tolist() == [175, 350]


UPGRADE = """
import pathlib, sys, numpy as np, cubek_jax as ck
source = pathlib.Path(ck.__file__).parent.parent / "pallas_kernels" / "language" / "summation.py"
if sys.argv[1] == "upgraded":
    source.write_text(source.read_text() + "# A newer version.")
print(ck.avg_pool(np.ones((1, 4, 2), np.float32), 2, 2).sum())
"""


def test_a_process_that_is_upgraded_while_it_runs_files_nothing(folder, tmp_path):
    for package in (ck, pallas_kernels):
        shutil.copytree(pathlib.Path(package.__file__).parent, tmp_path / package.__name__)
    for state, entries in (("upgraded", 0), ("fresh", 1)):
        command = [sys.executable, "-c", UPGRADE, state]
        assert subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout == b"4.0\n"
        assert len(list(folder.iterdir())) == entries


def test_epilogues_that_differ_only_in_a_second_derivative_are_told_apart():
    def epilogue(curvature):
        slope = jax.custom_jvp(lambda x: x)
        slope.defjvp(lambda x, t: (x[0], curvature * t[0]))
        function = jax.custom_jvp(lambda x: x * x / 2)
        function.defjvp(lambda x, t: (function(*x), slope(*x) * t[0]))
        return function

    def second(function):
        return jax.grad(
            jax.grad(lambda a: ck.matmul(a[None], np.ones(1, "f"), epilogue=function, backend="xla"))
        )

    assert [second(epilogue(curvature))(jax.numpy.ones(())) for curvature in (2, 3)] == [2, 3]


def test_the_kernels_of_a_fused_program_compile_on_other_threads(compiled, monkeypatch):
    monkeypatch.setattr(gains, "saved_by_chains", lambda *_: 0)
    x, w = jnp.ones((130, 29)), jnp.ones((29, 31))
    result = ck.jit(lambda x, w: ck.matmul(ck.matmul(x, w), w, transpose_b=True))(x, w)
    assert (result == 29 * 31).all()
    assert len(compiled) == 2 and threading.current_thread() not in compiled
