"""Compiles every Hopper kernel to machine code for an H100, on a host with no GPU, and reads the result.

    python -m benchmarks.hopper.sass [--filter=conv/resnet] [--keep=DIR]

For each tensor-core kernel it prints what `bounds.py` reads from its main loop, as for JAX's own matmul.
It fails if a kernel spills, if ptxas serialises a `wgmma` or ignores `setmaxnreg`, if a tensor-core kernel
lacks HGMMA, UTMALDG or UTMASTG, or if any kernel has an atomic. It needs jax 0.11.2 with the packages
jax-cuda13-plugin, jax-cuda13-pjrt, nvidia-cuda-nvcc and nvidia-cuda-nvdisasm.
"""

import contextlib
import functools
import os
import pathlib
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

from benchmarks.hopper import bounds, cases, offline
from pallas_kernels.hopper import convolution, routines
from pallas_kernels.hopper.call import Launcher
from pallas_kernels.hopper.matmul.tiling import Tiling, validated
from pallas_kernels.planning.blueprint import Size
from pallas_kernels.planning.device import H100
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Array, Product

FILTER = flags.DEFINE_string("filter", "", "A regular expression for the names of the cases.")
KEEP = flags.DEFINE_string("keep", None, "A directory for each kernel's listing.")

_SHOWN = ("LDG", "STG", "FFMA")


@contextlib.contextmanager
def _redirected(file: IO[str]) -> Iterator[None]:
    """The compiler prints from C++, so the descriptors themselves are moved."""
    sys.stdout.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        for descriptor in saved:
            os.dup2(file.fileno(), descriptor)
        yield
    finally:
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)


def listing(function: Callable[..., object], arrays: object, sharding: jax.sharding.Sharding) -> str:
    """The report of ptxas and the SASS of the kernel that `function` launches."""
    lowered = jax.jit(function).lower(
        jax.tree.map(lambda array: array.struct.update(sharding=sharding), arrays)
    )
    with tempfile.TemporaryFile("w+") as file:
        with _redirected(file):
            lowered.compile()
        file.seek(0)
        return file.read()


def _tiling(plan: Plan) -> Tiling:
    problem = plan.problem
    assert isinstance(problem, Product)
    inner = convolution.as_it_runs(problem, plan, H100) if plan.routine == "conv" else problem
    assert plan.blueprint
    return validated(inner, plan.blueprint, H100)


def _step(plan: Plan) -> bounds.Step:
    tiling = _tiling(plan)
    return bounds.Step(
        tiling.blueprint.block,
        tiling.consumers,
        copied_bytes=sum(stage.nbytes for stage in tiling.stages),
        shared_bytes=plan.scratch_bytes,
        unpacked_bytes=sum(tiling.unpacked_bytes) * tiling.blueprint.partition.k,
    )


def _jaxs_own(sharding: jax.sharding.Sharding) -> str:
    """In the configuration of its own search that has our largest blocks."""
    from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as theirs

    block, slots, square = Size(128, 256, 64), 4, Array((8192, 8192), np.dtype(jnp.bfloat16))
    config = theirs.TuningConfig(block.m, block.n // 2, block.k, slots, grid_tile_width=8)
    with mock.patch.object(theirs, "get_num_sms", lambda: H100.multiprocessors):
        text = listing(lambda pair: theirs.matmul(pair[0], pair[1], None, config), [square, square], sharding)
    copied = (block.m + block.n) * block.k * square.dtype.itemsize
    facts = bounds.row(text, bounds.Step(block, 2, copied, slots * copied))
    return f"{'matmul/square_8192':28} {'by JAX':27} {facts}"


def faults(plan: Plan, text: str) -> Iterator[str]:
    if not (used := re.search(r"Used (\d+) registers", text)) or "EXIT" not in text:
        yield "the compiler printed no listing"
        return
    if re.search(r"[1-9]\d* bytes (stack frame|spill)", text):
        yield "spills"
    if "Potential Performance Loss" in text:
        yield "ptxas serialised the wgmmas or ignored setmaxnreg"
    if re.search(r"\b(ATOM[GS]?|REDG?|UTMAREDG)\b", text):
        yield "has an atomic"
    if plan.routine not in ("matmul", "conv"):
        return
    needed = "HGMMA", "UTMASTG", "UTMALDG"
    yield from (f"lacks {instruction}" for instruction in needed if instruction not in text)
    asked = {action: int(count, 16) for action, count in re.findall(r"USETMAXREG\.(\w+).*?(0x\w+)", text)}
    consumers = _tiling(plan).consumers
    if asked and asked["DEALLOC"] + consumers * asked["TRY_ALLOC"] > int(used[1]) * (consumers + 1):
        yield "would wait for ever for more registers than its block has"


def main(argv: Sequence[str]) -> int:
    if argv[1:]:
        raise app.UsageError(f"unexpected arguments {argv[1:]}")
    os.environ.update(MOSAIC_GPU_DUMP_PTXAS="1", MOSAIC_GPU_DUMP_SASS="1")
    sharding = offline.h100()
    everything = cases.workloads() + cases.variants() + cases.small()
    chosen = [case for case in everything if re.search(FILTER.value, case.name)]
    # Mosaic prints a kernel only the first time that it compiles it.
    kernels = {
        (plan.op, plan.problem, plan.blueprint): (case, plan) for case in chosen for plan in case.plans()
    }
    if not kernels:
        raise app.UsageError(f"no case matches --filter={FILTER.value}")
    failures = 0
    print(_jaxs_own(sharding))
    for case, plan in kernels.values():
        launch = functools.partial(routines.BACKEND.launch, plan, launcher=Launcher(H100))
        text = listing(launch, plan.problem.operands, sharding)
        if KEEP.value:
            pathlib.Path(KEEP.value).mkdir(parents=True, exist_ok=True)
            pathlib.Path(KEEP.value, f"{case.name.replace('/', '.')}.{plan.op}.sass").write_text(text)
        found = list(faults(plan, text))
        failures += bool(found)
        counts = " ".join(f"{name}={n}" for name in _SHOWN if (n := len(re.findall(rf"\b{name}\b", text))))
        facts = (
            bounds.row(text, _step(plan))
            if plan.loaders
            else f"{bounds.registers(text):3} registers {counts}"
        )
        verdict = f"FAILS: {', '.join(found)}" if found else "ok"
        print(f"{case.name:28} {plan.op:27} {facts} {verdict}", flush=True)
    print(f"{len(kernels) - failures} of {len(kernels)} kernels pass")
    return int(failures > 0)


if __name__ == "__main__":
    app.run(main)
