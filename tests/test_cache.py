"""The cache on disk, and what a process compiles."""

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
from pallas_kernels import native
from pallas_kernels.cpu import call
from pallas_kernels.planning import cache
from tests.checks import random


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


def test_layers_share_a_kernel_and_settings_do_not(folder, monkeypatch):
    compiles, compiled = [], call.Call.compiled
    monkeypatch.setattr(call.Call, "compiled", lambda *args: compiles.append(args) or compiled(*args))
    x, w = random((3, 17, 7), (3, 7, 7))
    for depth in (3, 2):
        jax.jit(lambda x, depth=depth: [x := ck.conv(x, w, padding=1) for _ in range(depth)])(x)
    assert len(compiles) == 1
    with native.configure(checked=not native.settings().checked):
        ck.conv(x, w, padding=1)
    assert len(compiles) == 2


SCRIPT = """
import sys, jax, numpy as np, cubek_jax as ck
assert "llvmlite" not in sys.modules and "jax.experimental.pallas" not in sys.modules
from pallas_kernels.cpu import call
from pallas_kernels.cpu.matmul import search
if sys.argv[1] == "warm":
    call.Call.compiled = search.ranked = None
a = np.ones((5, 7), np.float32)
print(*(ck.matmul(a, a.T, epilogue=lambda x: jax.nn.relu(x) * c).sum() for c in (1, 2)))
"""


@pytest.mark.short
def test_a_second_process_neither_plans_nor_compiles(folder):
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


def test_the_kernels_of_a_plain_jit_compile_on_other_threads(monkeypatch):
    threads, compile_ = [], native.Kernel.object_code
    monkeypatch.setattr(
        native.Kernel,
        "object_code",
        lambda kernel: threads.append(threading.current_thread()) or compile_(kernel),
    )
    x, w = jnp.ones((13, 29)), jnp.ones((29, 31))
    result = jax.jit(lambda x, w: ck.matmul(ck.matmul(x, w), w, transpose_b=True))(x, w)
    assert (result == 29 * 31).all()
    assert len(threads) == 2 and threading.current_thread() not in threads
