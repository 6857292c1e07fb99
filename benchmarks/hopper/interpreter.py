"""JAX's Mosaic GPU interpreter, extended by what the Hopper kernels assume of the hardware.

  The two views of a `RefUnion` hold the same bytes.
  A TMA box may start below zero, and what lies outside the array reads as zero.
  `wgmma` takes its left operand from registers too.

`assumptions.py` tests these on a GPU. The extension is also stricter than the original: a `wgmma` stays in
flight until it is awaited, so a slot that is freed too early shows, and any race raises.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import io_callback
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import compat

callbacks, jaxprs = compat.gpu_interpreter()
_Interpreter = jaxprs.JaxprInterpreter
_in_flight: dict[Any, list[Callable[[], Any]]] = collections.defaultdict(list)
# From jax 0.12 the interpreter hands over only the indexers of a ref.
_indexers = getattr(callbacks, "_remove_noop_transforms", tuple)
_compiling = threading.Lock()
_QUICKLY = {"xla_backend_optimization_level": 0}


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


@functools.lru_cache(maxsize=1)
def _jitted(jaxpr: Any) -> Any:
    return jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr), compiler_options=_QUICKLY)


def _run_warpgroup(jaxpr: Any, *args: Any) -> None:
    """For speed alone: the warpgroups of a kernel share one compilation."""
    with _compiling:
        compiled = _jitted(jaxpr).lower(*args).compile()
    jax.block_until_ready(compiled(*args))


def _call_back(*args: Any, callback: Any, result_avals: Any, **_: Any) -> Any:
    """For speed alone: the arguments do not become JAX arrays."""
    results = callback(*(np.array(x) if np.ndim(x) else x.item() for x in args))
    return [np.asarray(result, aval.dtype) for result, aval in zip(results, result_avals, strict=True)]


def _buffer(key: Any) -> Any:
    return callbacks._get_shared_memory().mem[callbacks.HostAllocationKey.from_array(key)]


def _share_bytes(token: Any, member_keys_as_array: Any, alias_group_idxs: Any) -> Any:
    first, second = map(_buffer, member_keys_as_array)
    with callbacks._get_shared_memory().lock:
        if not np.may_share_memory(first.content, second.content):
            first._content = np.array(first.content)
            second._content = first.content.reshape(second.shape)
    return token


def _copy_in(task: Any, tma_thread: int) -> None:
    memory = callbacks._get_shared_memory()
    task.pre_read(tma_thread, memory)
    source = memory.mem[task.src_allocation_key].content
    places = [
        np.arange(r.start, r.stop) if isinstance(r, slice) else np.array([r]) for r in task.src_access.range
    ]
    inside = [(at >= 0) & (at < size) for at, size in zip(places, source.shape, strict=True)]
    for r, within, size in zip(task.src_access.range, inside, source.shape, strict=True):
        # Mosaic may fold or drop these dimensions, and TMA then checks nothing along them.
        if not within.all() and (not isinstance(r, slice) or size == len(within) == 1):
            raise IndexError(f"{task.src_access.range} leaves {source.shape} along an unchecked dimension")
    box = np.zeros([len(at) for at in places], source.dtype)
    box[np.ix_(*inside)] = source[np.ix_(*(at[within] for at, within in zip(places, inside, strict=True)))]
    task.post_read(tma_thread, memory)
    memory.mem[task.dst_allocation_key][task.dst_access.range] = box.reshape(task.src_access.shape)
    task.post_write(tma_thread, memory)


@callbacks.fail_on_exception
def _start_wgmma(*, token: Any, thread: Any, **arguments: Any) -> Any:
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

    sums, a, b = map(view, ("acc", "a", "b"))
    seen = a.tobytes(), b.tobytes()

    def finish() -> None:
        if (a.tobytes(), b.tobytes()) != seen:
            raise RuntimeError("an operand was overwritten under a wgmma in flight")
        with np.errstate(invalid="ignore", over="ignore"):
            sums[...] += a.astype(np.float32) @ b.astype(np.float32)

    _in_flight[repr(thread)].append(finish)
    return token


@callbacks.fail_on_exception
def _wait(allowed: int, *, token: Any, thread: Any, mesh_location: Any) -> Any:
    pending = _in_flight[repr(thread)]
    while len(pending) > allowed:
        pending.pop(0)()
    return token


def _read_accumulator(original: Any = callbacks.wgmma_accumulator_deref, **arguments: Any) -> Any:
    _wait(
        int(arguments["wait_n"]), **{name: arguments[name] for name in ("token", "thread", "mesh_location")}
    )
    return original(**arguments)


def _raise_on_race(token: Any, original: Any = callbacks._clean_up_shared_memory) -> Any:
    if callbacks.get_races().races_found:
        raise RuntimeError("the kernel has a race")
    return original(token)


def _interpret(self: Any, jaxpr: Any, token: Any, *args: Any, original: Any = _Interpreter.interpret) -> Any:
    """The interpreter skips `wgmma_wait` with no method to replace, so that is sent to `commit_smem`'s."""
    primitives = jaxprs.gpu_primitives
    eqns = [
        eqn.replace(primitive=primitives.commit_smem_p) if eqn.primitive is primitives.wgmma_wait_p else eqn
        for eqn in jaxpr.eqns
    ]
    return original(self, jaxpr.replace(eqns=eqns), token, *args)


def _commit_or_wait(
    self: Any, eqn: Any, token: Any, inputs: Any, original: Any = _Interpreter._interpret_commit_smem_p
) -> Any:
    if "n" not in eqn.params:
        return original(self, eqn, token, inputs)
    wait = functools.partial(_wait, eqn.params["n"])
    where = {"thread": self.thread, "mesh_location": self.mesh_location}
    return io_callback(wait, callbacks.TOKEN_SHAPE_DTYPE, token=token, **where), []
