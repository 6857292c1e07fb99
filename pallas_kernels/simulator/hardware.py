"""JAX's Mosaic GPU interpreter, extended by what the Hopper kernels assume of the hardware.

  The two views of a `RefUnion` hold the same bytes.
  A TMA box may start below zero, and what lies outside the array reads as zero.
  `wgmma` takes its left operand from registers too.

`benchmarks/hopper/assumptions.py` tests these on a GPU. The extension is also stricter than the original: a
`wgmma` ignores the last 13 bits of an f32, and stays in flight until it is awaited, so a slot that is freed
too early shows. Any race raises.
"""

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import io_callback
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper.matmul.stages import TILE_ROWS
from pallas_kernels.simulator.launcher import QUICKLY
from pallas_kernels.support.compat import mosaic

callbacks, jaxprs = mosaic.gpu_interpreter()
_Interpreter = jaxprs.JaxprInterpreter
_in_flight: dict[str, list[Callable[[], None]]] = collections.defaultdict(list)
# From jax 0.12 the interpreter hands over only the indexers of a ref.
_indexers = getattr(callbacks, "_remove_noop_transforms", tuple)
_compiling = threading.Lock()

Private = Any  # An object of the interpreter's own, whose class JAX does not publish.


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Runs `backend="hopper"` on the CPU. Results must be awaited inside the block."""
    replacements = [
        (callbacks, "_tag_ref_union", _share_bytes),
        (callbacks.AsyncCopyGmemToSmemTask, "__call__", _copy_in),
        (callbacks, "wgmma", _start_wgmma),
        (callbacks, "wgmma_accumulator_deref", _read_accumulator),
        (callbacks, "_clean_up_shared_memory", _raise_on_race),
        (jaxprs.thread_map, "_run_jaxpr", _run_warpgroup),
        (callbacks.callback, "io_callback_impl", _call_back),
        (callbacks.callback, "pure_callback_impl", _call_back),
        (_Interpreter, "interpret", _interpret),
        (_Interpreter, "_interpret_commit_smem_p", _commit_or_wait),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        params = plgpu.InterpretGPUParams(detect_races=True)  # type: ignore[attr-defined]
        stack.enter_context(plgpu.force_gpu_interpret_mode(params))  # type: ignore[attr-defined]
        stack.callback(callbacks.reset_gpu_interpret_mode_state)
        stack.callback(_in_flight.clear)
        yield


@functools.cache
def _roomy_cpu() -> Private:
    """A CPU device with 16 threads. Each of a block's 8 warpgroups may block one, even on a few cores."""
    with mock.patch.dict(os.environ, PJRT_NPROC="16"):
        return mosaic.new_cpu_client().devices()[0]


@functools.lru_cache(maxsize=1)
def _jitted(jaxpr: Private) -> Private:
    return jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr), compiler_options=QUICKLY)


def _run_warpgroup(jaxpr: Private, *args: Private) -> None:
    """Runs one warpgroup's jaxpr. The warpgroups of a kernel share one compilation."""
    with _compiling:
        args = jax.device_put(jax.tree.map(np.asarray, args), _roomy_cpu())
        compiled = _jitted(jaxpr).lower(*args).compile()
    jax.block_until_ready(compiled(*args))


def _call_back(*args: Private, callback: Private, result_avals: Private, **_: Private) -> Private:
    """Calls a callback without making JAX arrays of its arguments. This is only for speed."""
    results = callback(*(np.array(x) if np.ndim(x) else x.item() for x in args))
    return [np.asarray(result, aval.dtype) for result, aval in zip(results, result_avals, strict=True)]


def _buffer(key: Private) -> Private:
    return callbacks._get_shared_memory().mem[callbacks.HostAllocationKey.from_array(key)]


def _share_bytes(token: Private, member_keys_as_array: Private, alias_group_idxs: Private) -> Private:
    first, second = map(_buffer, member_keys_as_array)
    with callbacks._get_shared_memory().lock:
        if not np.may_share_memory(first.content, second.content):
            first._content = np.array(first.content)
            second._content = first.content.reshape(second.shape)
            first.matrices = second.content
    return token


def _copy_in(task: Private, tma_thread: int) -> None:
    memory = callbacks._get_shared_memory()
    task.pre_read(tma_thread, memory)
    source = memory.mem[task.src_allocation_key].content
    places = [
        np.arange(entry.start, entry.stop) if isinstance(entry, slice) else np.array([entry])
        for entry in task.src_access.range
    ]
    inside = [(place >= 0) & (place < size) for place, size in zip(places, source.shape, strict=True)]
    for entry, within, size in zip(task.src_access.range, inside, source.shape, strict=True):
        # Mosaic may fold or drop these dimensions, and TMA then checks nothing along them.
        if not within.all() and (not isinstance(entry, slice) or size == len(within) == 1):
            raise IndexError(f"{task.src_access.range} leaves {source.shape} along an unchecked dimension")
    box = np.zeros([len(place) for place in places], source.dtype)
    box[np.ix_(*inside)] = source[
        np.ix_(*(place[within] for place, within in zip(places, inside, strict=True)))
    ]
    task.post_read(tma_thread, memory)
    target = memory.mem[task.dst_allocation_key]
    if (matrices := getattr(target, "matrices", None)) is not None and matrices.shape[-1] > target.shape[-1]:
        # The interpreter ignores tiling. Box `number` is that tile of a matrix, in row-major order.
        (slot, number, *_), width = task.dst_access.range, target.shape[-1]
        tiles = matrices[slot].reshape(-1, TILE_ROWS, matrices.shape[-1] // width, width).swapaxes(1, 2)
        tiles[divmod(number, tiles.shape[1])] = box.reshape(TILE_ROWS, width)
    else:
        target[task.dst_access.range] = box.reshape(task.src_access.shape)
    task.post_write(tma_thread, memory)


@callbacks.fail_on_exception
def _start_wgmma(*, token: Private, thread: Private, **arguments: Private) -> Private:
    def view(name: str) -> np.ndarray:
        key, transforms = arguments[f"{name}_allocation_key_as_array"], arguments[f"{name}_transforms"]
        if np.ndim(key) == 2:
            return np.array(key)
        transforms = jax.tree.map(int, _indexers(transforms))
        access = callbacks._get_shared_memory().access(
            callbacks.HostAllocationKey.from_array(key), transforms
        )
        values = _buffer(key).content[access.range]
        return values.transpose(access.permutation) if access.permutation else values

    sums, left, right = map(view, ("acc", "a", "b"))
    seen = left.tobytes(), right.tobytes()

    def finish() -> None:
        if (left.tobytes(), right.tobytes()) != seen:
            raise RuntimeError("an operand was overwritten under a wgmma in flight")
        with np.errstate(invalid="ignore", over="ignore"):
            sums[...] += _as_tf32(left) @ _as_tf32(right)

    _in_flight[repr(thread)].append(finish)
    return token


def _as_tf32(x: np.ndarray) -> np.ndarray:
    return (x.astype(np.float32).view(np.int32) & np.int32(-1 << 13)).view(np.float32)


@callbacks.fail_on_exception
def _wait(allowed: int, *, token: Private, thread: Private, mesh_location: Private) -> Private:
    pending = _in_flight[repr(thread)]
    while len(pending) > allowed:
        pending.pop(0)()
    return token


def _read_accumulator(original: Private = callbacks.wgmma_accumulator_deref, **arguments: Private) -> Private:
    _wait(
        int(arguments["wait_n"]), **{name: arguments[name] for name in ("token", "thread", "mesh_location")}
    )
    return original(**arguments)


def _raise_on_race(token: Private, original: Private = callbacks._clean_up_shared_memory) -> Private:
    if callbacks.get_races().races_found:
        raise RuntimeError("the kernel has a race")
    return original(token)


def _interpret(
    self: Private, jaxpr: Private, token: Private, *args: Private, original: Private = _Interpreter.interpret
) -> Private:
    """Sends `wgmma_wait` to `commit_smem`'s method: the interpreter skips it, with no method to replace."""
    primitives = jaxprs.gpu_primitives
    equations = [
        equation.replace(primitive=primitives.commit_smem_p)
        if equation.primitive is primitives.wgmma_wait_p
        else equation
        for equation in jaxpr.eqns
    ]
    return original(self, jaxpr.replace(eqns=equations), token, *args)


def _commit_or_wait(
    self: Private,
    equation: Private,
    token: Private,
    inputs: Private,
    original: Private = _Interpreter._interpret_commit_smem_p,
) -> Private:
    if "n" not in equation.params:
        return original(self, equation, token, inputs)
    wait = functools.partial(_wait, equation.params["n"])
    where = {"thread": self.thread, "mesh_location": self.mesh_location}
    return io_callback(wait, callbacks.TOKEN_SHAPE_DTYPE, token=token, **where), []
