"""Grids, blocks, edges, control flow, threads and the checked mode."""

import concurrent.futures
import ctypes
import dataclasses
import gc
import mmap
import platform
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import native
from pallas_kernels.errors import CompileError
from pallas_kernels.native import machine_code, targets
from tests.native.kernels import agree, like, lower, random, run, scratch

pytestmark = pytest.mark.short


def double(x_ref, out_ref):
    out_ref[...] = x_ref[...] + x_ref[...]


def tiled(shape, block, dtype=np.float32):
    spec = pl.BlockSpec(block, lambda i, j: (i, j))
    grid = (pl.cdiv(shape[0], block[0]), pl.cdiv(shape[1], block[1]))
    return {"grid": grid, "in_specs": [spec], "out_specs": spec, "out_shape": like(shape, dtype)}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16, np.int8, bool])
@pytest.mark.parametrize(("shape", "block"), [((7, 37), (3, 17)), ((7, 32), (2, 16)), ((2, 3), (4, 16))])
def test_ragged_blocks(shape, block, dtype):
    agree(double, random(shape, dtype), **tiled(shape, block, dtype))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int16, np.int8])
def test_one_narrowed_element_at_the_edge_leaves_the_next_row_alone(dtype):
    """The rows are written upwards, so that a store that is too wide shows."""
    x = (random((3, 17)) * 20).astype(np.float32 if dtype == jnp.bfloat16 else np.int32)

    def kernel(x_ref, out_ref):
        for row in (2, 1, 0):
            out_ref[row, :] = jnp.maximum(x_ref[row, :], -9).astype(dtype)

    spec = pl.BlockSpec((3, 32), lambda: (0, 0))
    call = {"out_shape": like(x.shape, dtype), "in_specs": [spec], "out_specs": spec, "lanes": 16}
    agree(kernel, x, **call)
    with native.configure(target=targets.AVX512):
        assert re.search(r"vpmovd[wb].*\{%k", lower(kernel, x, **call).assembly())


def test_only_overhanging_axes_are_guarded():
    assert "icmp ult" not in lower(double, like((8, 32)), **tiled((8, 32), (2, 16))).ir
    rows = lower(double, like((7, 32)), **tiled((7, 32), (2, 16))).ir
    assert "icmp ult" in rows and "masked" not in rows
    assert "masked" in lower(double, like((8, 30)), **tiled((8, 30), (2, 16))).ir


def blur(x_ref, out_ref):
    at = pl.program_id(0) * 16 - 1 + jnp.arange(18, dtype=np.int32)
    x = jnp.where((at >= 0) & (at < 48), x_ref[...], 0)
    out_ref[...] = x[:-2] + x[2:]


BLUR = {
    "grid": (3,),
    "in_specs": [pl.BlockSpec((pl.Element(18, (1, 1)),), lambda i: (16 * i,))],
    "out_specs": pl.BlockSpec((16,), lambda i: (i,)),
    "out_shape": like((48,)),
}


def test_element_blocks_with_padding():
    agree(blur, random((48,)), **BLUR)


def test_edges_touch_nothing_past_the_buffer():
    """The input lies between two pages that fault when read."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.float32)
    x = memory[page // 4 : page // 2]
    x[:] = np.arange(x.size)
    for start in (0, 2 * page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    array = jax.dlpack.from_dlpack(x)
    assert array.unsafe_buffer_pointer() == x.ctypes.data
    blocks = pl.cdiv(x.size + 5, 24)
    spec = pl.BlockSpec((pl.Element(24, (5, 24)),), lambda i: (24 * i,))
    out_spec = pl.BlockSpec((24,), lambda i: (i,))
    (result,) = run(
        double, array, grid=(blocks,), in_specs=[spec], out_specs=out_spec, out_shape=like((24 * blocks,))
    )
    np.testing.assert_array_equal(result[5 : 5 + x.size], 2 * x)


def test_scratch_is_as_the_program_before_left_it():
    def kernel(x_ref, out_ref, was_kept_ref, row_ref):
        is_kept = native.follows((0,))

        @pl.when(~is_kept)
        def _():
            row_ref[...] = x_ref[...]

        out_ref[...], was_kept_ref[...] = row_ref[...], jnp.full(8, is_kept)

    x, spec = random((5, 8)), pl.BlockSpec((None, None, 8), lambda i, j: (i, j, 0))
    call = {
        "grid": (5, 40),
        "in_specs": [pl.BlockSpec((None, 8), lambda i, j: (i, 0))],
        "out_specs": [spec, spec],
        "out_shape": [like((5, 40, 8)), like((5, 40, 8), bool)],
        "scratch_shapes": [scratch((8,))],
    }
    for checked in (True, False):
        with native.configure(checked=checked):
            rows, was_kept = run(kernel, x, **call)
        np.testing.assert_array_equal(rows, np.broadcast_to(x[:, None], rows.shape))
    assert was_kept[:, 1:].all() and not was_kept[:, 0].any()  # So little work takes one thread.
    assert not pl.pallas_call(kernel, interpret=True, **call)(x)[1].any()


def test_prefetching_the_next_block_changes_nothing():
    def kernel(x_ref, out_ref):
        out_ref[0] = native.queue(x_ref[0], x_ref[0, 0], is_next=True)
        for row in (1, 2):
            out_ref[row] = native.prefetch_queued(x_ref[row], np.int32(7))

    call = tiled((7, 100), (3, 64))
    agree(kernel, random((7, 100)), **call)
    assert lower(kernel, like((7, 100)), **call).ir.count("call void @llvm.prefetch") == 2


def test_squeezed_strided_and_nested_views():
    def kernel(x_ref, out_ref):
        row = pl.program_id(0)
        out_ref[0, :] = x_ref[row, pl.ds(1, 9, stride=2)]
        out_ref.at[1][...] = x_ref.at[:, 2:][pl.ds(0, 9), 3]
        out_ref[2, :] = jnp.zeros(9, np.float32)
        out_ref[pl.ds(2, 1), pl.ds(0, 5, stride=2)] = x_ref[:1, :5]
        jax.ref.addupdate(out_ref, (2, slice(None)), jax.ref.swap(out_ref, 0, out_ref[1]))

    in_spec = pl.BlockSpec((None, 9, 20), lambda i: (2 - i, 0, 0))
    out_spec = pl.BlockSpec((None, 3, 9), lambda i: (i, 0, 0))
    agree(
        kernel,
        random((3, 9, 20)),
        grid=(3,),
        in_specs=[in_spec],
        out_specs=out_spec,
        out_shape=like((3, 3, 9)),
    )


def test_loops_and_branches():
    def kernel(x_ref, n_ref, out_ref):
        def step(i, total):
            return total + x_ref[i]

        start, zeros = np.int32(0), jnp.zeros(11, np.float32)
        total = lax.fori_loop(start, np.int32(11), step, zeros, unroll=4)
        total = lax.fori_loop(start, np.int32(3), step, total, unroll=True)
        total = lax.fori_loop(start, n_ref[pl.program_id(0)], step, total)
        out_ref[...] = lax.switch(pl.program_id(0), [jnp.negative, jnp.abs, lambda x: x], total)

        @pl.when(pl.program_id(0) == pl.num_programs(0) - 1)
        def _():
            out_ref[0] = np.float32(7)

    out_spec = pl.BlockSpec((None, 11), lambda i: (i, 0))
    counts = np.array([0, 5, 11, 1], np.int32)
    agree(kernel, random((11, 11)), counts, grid=(4,), out_specs=out_spec, out_shape=like((4, 11)))


def row_sums(x_ref, out_ref, total_ref):
    @pl.when(pl.program_id(0) == 0)
    def _():
        total_ref[...] = jnp.zeros(16, np.float32)

    total_ref[...] += x_ref[...]
    out_ref[...] = total_ref[...]


def sums_of(rows, columns):
    return {
        "grid": (rows, pl.cdiv(columns, 16)),
        "semantics": ["sequential", "parallel"],
        "in_specs": [pl.BlockSpec((None, 16), lambda k, j: (k, j))],
        "out_specs": pl.BlockSpec((16,), lambda k, j: (j,)),
        "out_shape": like((columns,)),
        "scratch_shapes": [scratch((16,))],
    }


def test_reduction_axis_with_scratch_of_its_own_thread():
    x = random((50, 20_001))
    expected = np.cumsum(x, axis=0)[-1]
    kernel = jax.jit(lower(row_sums, x, **sums_of(*x.shape)))
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        for result in threads.map(lambda i: np.asarray(kernel(x * 2**i)[0]) / 2**i, range(24)):
            np.testing.assert_array_equal(result, expected)


def test_caller_and_workers_treat_subnormals_alike():
    x = np.full((4096, 512), 1e-40, np.float32)
    for _ in range(5):
        (result,) = run(double, x, **tiled(x.shape, (2, 512)))
        assert np.unique(result.view(np.int32)).size == 1


def test_small_calls_skip_the_pool():
    assert "@llvm.smin.i64(i64 1, i64 8)" in lower(double, like((8, 32)), **tiled((8, 32), (2, 16))).ir


def test_offsets_are_64_bit():
    shape = (2**20, 2**20)
    spec = pl.BlockSpec((1, 16), lambda i: (i * 2**11, 0))
    ir = lower(double, like(shape), grid=(2**9,), in_specs=[spec], out_specs=spec, out_shape=like(shape)).ir
    assert any("mul i64" in line and line.endswith(str(2**31)) for line in ir.splitlines())


class TestCheckedMode:
    @pytest.fixture(autouse=True)
    def checked(self):
        with native.configure(checked=True):
            yield

    def test_scratch_does_not_survive_between_parallel_programs(self):
        call = sums_of(3, 16) | {"semantics": ["parallel", "parallel"], "out_shape": like((3, 16))}
        call["out_specs"] = call["in_specs"][0]
        (result,) = run(row_sums, random((3, 16)), **call)
        assert np.isnan(result).all(axis=1).tolist() == [False, True, True]

    def test_programs_run_out_of_order(self):
        def kernel(out_ref):
            out_ref[0] = pl.program_id(0)

        assert any(run(kernel, grid=(50,), out_shape=like((1,), np.int32))[0] != 49 for _ in range(3))

    def test_overhang_and_unwritten_output_are_nan(self):
        def kernel(x_ref, out_ref):
            out_ref[:8] = x_ref[...]

        (result,) = run(
            kernel, random((5,)), in_specs=[pl.BlockSpec((8,), lambda: (0,))], out_shape=like((10,))
        )
        assert np.isnan(result).tolist() == [False] * 5 + [True] * 5

    @pytest.mark.parametrize("start", [-1, 5])
    def test_an_index_outside_the_block_is_an_error(self, start):
        def kernel(x_ref, at_ref, out_ref):
            out_ref[...] = x_ref[pl.ds(at_ref[0], 4)]

        with pytest.raises(Exception, match=r"outside its block of shape \(8,\), at .*test_programs.py"):
            run(kernel, random((8,)), np.array([start], np.int32), out_shape=like((4,)))


class TestRefusals:
    def test_unknown_primitive_is_reported_with_its_line(self):
        def kernel(x_ref, out_ref):
            out_ref[...] = lax.sort(x_ref[...])

        line = kernel.__code__.co_firstlineno + 1
        with pytest.raises(CompileError, match=rf"'sort', at .*test_programs.py:{line}"):
            lower(kernel, like((8,)), out_shape=like((8,)))

    def test_huge_value(self):
        with pytest.raises(CompileError, match="loop over"):
            lower(double, like((4096, 4096)), out_shape=like((4096, 4096)))

    @pytest.mark.parametrize(
        ("function", "culprit"),
        [
            (lambda x: jnp.dot(x, x), "dot_general"),
            (lambda x: lax.fori_loop(0, 5000, lambda _, x: x * x, x, unroll=True), "mul"),
            (lambda x: jnp.exp(jnp.exp(jnp.exp(x))), "exp"),
        ],
    )
    def test_too_much_code(self, function, culprit):
        def kernel(x_ref, out_ref):
            out_ref[...] = function(x_ref[...])

        with pytest.raises(CompileError, match=rf"limit is 65536.*'{culprit}' at .*test_programs.*fori_loop"):
            lower(kernel, like((128, 128)), out_shape=like((128, 128)))

    @pytest.mark.parametrize(
        "write",
        [
            lambda ref: ref.set(ref[...] + 1),
            lambda ref: jax.ref.addupdate(ref, slice(2), jnp.ones(2)),
            lambda ref: pl.when(ref[0] > 0)(lambda: ref.at[2:4].set(jnp.ones(2))),
        ],
    )
    def test_a_write_to_an_input(self, write):
        def kernel(x_ref, out_ref):
            write(x_ref)
            out_ref[...] = x_ref[...]

        with pytest.raises(CompileError, match="may not write to an input"):
            lower(kernel, like((8,)), out_shape=like((8,)))

    def test_undeclared_grid_axis(self):
        with pytest.raises(CompileError, match="parallel or sequential"):
            lower(double, like((8, 32)), semantics=["parallel"], **tiled((8, 32), (2, 16)))

    def test_other_operands_than_compiled_for(self):
        with pytest.raises(TypeError, match="was compiled for"):
            lower(double, like((8,)), out_shape=like((8,)))(random((4,)))


def test_long_blocks_are_cut_inside_loops_too():
    def kernel(x_ref, y_ref, out_ref):
        out_ref[...] = lax.fori_loop(0, 3, lambda _, total: total + x_ref[...] @ y_ref[...], jnp.ones((1, 4)))

    x, y = np.round(random((1, 900))), np.round(random((900, 4)))
    compiled = lower(kernel, x, y, out_shape=like((1, 4)))
    with machine_code._machine(compiled.target) as machine:
        assert ".cut" in str(machine_code._optimized(compiled.ir, compiled.target, machine))
    np.testing.assert_array_equal(compiled(x, y)[0], 1 + 3 * x @ y)


def multiply_add(x_ref, out_ref):
    out_ref[...] = x_ref[...] + jnp.dot(x_ref[:, :1], x_ref[:1, :])


@pytest.mark.parametrize(
    ("target", "instruction"),
    [(targets.AVX2, "vfmadd.*ymm"), (targets.AVX512, "vfmadd.*zmm"), (targets.NEON, r"fmla.*\.4s")],
    ids=lambda value: getattr(value, "cpu", ""),
)
def test_every_target_compiles_to_its_own_fma(target, instruction):
    with native.configure(target=target):
        kernel = lower(multiply_add, like((7, 37)), **tiled((7, 37), (3, 32)))
    assert re.search(instruction, kernel.assembly())
    for name in ("runtime.ll", "dispatch.ll"):
        assert machine_code.object_code(machine_code.source(name), target)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 code runs only on x86-64")
def test_avx2_code_runs():
    with native.configure(target=dataclasses.replace(targets.AVX2, triple=targets.host().triple)):
        agree(multiply_add, random((7, 37)), tolerance=1e-6, **tiled((7, 37), (3, 32)))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the features are those of x86-64")
@pytest.mark.parametrize(
    ("changes", "lacking"), [({"features": "+xop,+lwp"}, "lwp, xop"), (vars(targets.NEON), "aarch64")]
)
def test_code_for_another_processor_is_refused_when_it_is_loaded(changes, lacking):
    with native.configure(target=dataclasses.replace(targets.host(), **changes)):
        kernel = lower(double, like((8,)), out_shape=like((8,)))
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"processor with {lacking}, which this one lacks"):
        kernel(random((8,)))


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc to count the heap")
def test_compiling_leaks_next_to_nothing():
    class Heap(ctypes.Structure):
        _fields_ = [(f"field{i}" if i != 7 else "in_use", ctypes.c_size_t) for i in range(10)]

    kernel, heap = lower(multiply_add, like((7, 37)), **tiled((7, 37), (3, 32))), ctypes.CDLL(None).mallinfo2
    heap.restype, sizes = Heap, []
    for _ in range(2):
        for _ in range(20):
            kernel.object_code()
        gc.collect()
        sizes.append(heap().in_use)
    assert sizes[1] - sizes[0] < 20 * 20_000


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize("start", [-1, 13, 2**30])
@pytest.mark.parametrize("writes", [False, True])
def test_an_index_from_memory_is_guarded(start, checked, writes):
    def kernel(start_ref, x_ref, out_ref):
        here = pl.ds(start_ref[0], 4)
        out_ref[...] = x_ref[...]
        out_ref[here if writes else slice(4)] = x_ref[slice(4) if writes else here]

    x = random((16,))
    with native.configure(checked=checked):
        compiled = lower(kernel, np.int32([0]), x, out_shape=like(x.shape))
    assert compiled(np.int32([12]), x)[0][12 if writes else 0] == x[0 if writes else 12]
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="outside its block"):
        jax.block_until_ready(compiled(np.int32([start]), x))
