"""Launching a Mosaic GPU kernel, on a GPU or under JAX's interpreter."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import compat, scalars
from pallas_kernels.problems import Array

WARPGROUP_AXIS = "warpgroup"
# The interpreter keeps its memory in globals, and XLA may run two independent callbacks at once.
_INTERPRETING = threading.Lock()


def run(
    name: str,
    kernel: Callable[..., None],
    inputs: Any,
    outputs: Sequence[Array],
    *,
    blocks: int,
    warpgroups: int = 1,
    scratch: Sequence[Any] = (),
) -> list[jax.Array]:
    """Runs `kernel(block, inputs, outputs, *scratch)` on refs. `inputs` may be any pytree."""
    arrays, tree = jax.tree.flatten(inputs)
    results = [jax.ShapeDtypeStruct(*output) for output in outputs]

    interpreter = compat.forced_interpreter()
    # An interpreted scatter rewrites its whole array, which would look like a race between blocks. It checks
    # each element itself, and the blocks run as one loop.
    looped = blocks if interpreter and warpgroups == 1 else 1

    def body(*refs: Any) -> None:
        block, rest = lax.axis_index("block"), refs[len(arrays) :]
        arguments = jax.tree.unflatten(tree, refs[: len(arrays)]), rest[: len(outputs)], *rest[len(outputs) :]
        scalars.each(looped, lambda i: kernel(scalars.add(block, i), *arguments))

    def call(*arrays: jax.Array) -> list[jax.Array]:
        # Under Lane semantics the kernel states every register layout, which per-thread addressing needs.
        params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
        launch = plgpu.kernel(
            body,
            out_type=results,
            scratch_types=scratch,
            grid=(blocks // looped,),
            grid_names=("block",),
            num_threads=warpgroups,
            thread_name=WARPGROUP_AXIS,
            compiler_params=params,
            kernel_name=name,
        )
        return list(launch(*arrays))

    if interpreter:
        return jax.pure_callback(functools.partial(_interpret, call, interpreter), results, *arrays)
    return call(*arrays)


def _interpret(call: Callable[..., Any], interpreter: Any, *arrays: Any) -> list[np.ndarray]:
    """The interpreter has ordered effects, which a lowering rule may not add, so it runs on its own."""
    with _INTERPRETING, plgpu.force_gpu_interpret_mode(interpreter):  # type: ignore[attr-defined]
        # Optimising would take longer than running.
        program = jax.jit(call, compiler_options={"xla_backend_optimization_level": 0})
        results = [np.asarray(result) for result in program(*arrays)]
        jax.effects_barrier()
        return results
