"""Launches Hopper kernels under the interpreter."""

import dataclasses
import functools
import threading

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper.call import Call, Inputs, Launcher, ThreadBlock
from pallas_kernels.language import loops
from pallas_kernels.planning.device import Gpu
from pallas_kernels.problems import Results
from pallas_kernels.simulator.threads import SimulatedLanes
from pallas_kernels.support.compat import mosaic

# The interpreter keeps its memory in globals, and XLA may run two independent callbacks at once.
_interpreting = threading.Lock()
# Optimising would take longer than running.
QUICKLY = {"xla_backend_optimization_level": 0}


def launcher(device: Gpu) -> Launcher:
    """The GPU's launcher, or the interpreter's inside `plgpu.force_gpu_interpret_mode`."""
    return _Interpreter(device) if mosaic.forced_interpreter() else Launcher(device)


class _Interpreter(Launcher):
    def __call__(self, call: Call, inputs: Inputs) -> Results:
        # A simulated scatter rewrites its whole array, which would look like a race between blocks. It checks
        # each element itself, and the blocks run as one loop.
        looped = call.blocks if call.warpgroups == 1 else 1

        def kernel(block: ThreadBlock, *refs: object) -> None:
            loops.each(looped, lambda i: call.kernel(ThreadBlock(block.number + i, SimulatedLanes), *refs))

        launch = functools.partial(
            super().__call__, dataclasses.replace(call, kernel=kernel, blocks=call.blocks // looped)
        )
        parameters = mosaic.forced_interpreter()

        def interpret(inputs: Inputs) -> dict[str, np.ndarray]:
            """Runs the kernel in its own `jit`: a lowering rule may not add the interpreter's effects."""
            with _interpreting, plgpu.force_gpu_interpret_mode(parameters):  # type: ignore[attr-defined]
                results = jax.tree.map(np.asarray, jax.jit(launch, compiler_options=QUICKLY)(inputs))
                jax.effects_barrier()
                return results

        return jax.pure_callback(
            interpret, {name: array.struct for name, array in call.outputs.items()}, inputs
        )
