"""Chooses the backend of a pass for the platform that it is compiled for, and runs the plan.

The backends are imported on first use, since Pallas takes longer to import than all of `cubek_jax`, and a CPU
has no need of Mosaic GPU.
"""

import dataclasses
import functools
import hashlib
import pathlib
import uuid

import jax

from cubek_jax.primitives import xla
from pallas_kernels import native, problems
from pallas_kernels.errors import SetupError, require
from pallas_kernels.planning import tuning
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import H100, Cpu, Gpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Operands, Problem, Product, Results
from pallas_kernels.support import software
from pallas_kernels.support.compat import mosaic, traces

BACKENDS = ("cpu", "hopper", "interpret", "xla")
# The Hopper routines that `benchmarks.hopper.on_gpu` has found right, and no slower than XLA, on an H100.
# Only these are the default there. None has run on one yet.
MEASURED: frozenset[str] = frozenset()
_SOURCE = software.Source(pathlib.Path(__file__).parents[1])


def plan(op: str, problem: Problem, backend: str | None, blueprint: Blueprint | None, platform: str) -> Plan:
    """Chooses a backend and plans on it. A named one runs or raises; only the default may go to `xla`."""
    chosen = backend or ("hopper" if platform == "cuda" else "cpu")
    if chosen == "xla":
        obstacle = None
    elif any(
        jax.export.is_symbolic_dim(size) for array in problems.arrays_of(problem) for size in array.shape
    ):
        obstacle = "a size is symbolic"
    elif chosen == "hopper":
        obstacle = _hopper_obstacle(op, problem, blueprint, platform, by_default=backend is None)
    else:
        obstacle = cpu_obstacle(problem, "cpu" if chosen == "interpret" else platform)
    if obstacle and backend:
        raise SetupError(f"{op} cannot run on backend={backend!r}: {obstacle}")
    if obstacle or chosen == "xla":
        why = obstacle or "asked for"
        require(blueprint is None, f"{op} runs on xla ({why}), which takes no blueprint", blueprint=blueprint)
        return Plan(problem, "xla", op=op, is_named=bool(backend), obstacle=obstacle)
    planned = (
        Plan(problem, chosen, blueprint)
        if problems.is_empty(problem)
        else _on_kernels(problem, chosen, blueprint)
    )
    return dataclasses.replace(planned, backend=chosen, op=op, is_named=bool(backend))


def plan_on_cpu(op: str, problem: Problem, device: Cpu | None = None) -> Plan:
    """Plans a problem that the CPU's kernels are known to take, by default for the present target."""
    return dataclasses.replace(_on_kernels(problem, "cpu", None, device), op=op)


def _on_kernels(
    problem: Problem, backend: str, blueprint: Blueprint | None, device: Cpu | None = None
) -> Plan:
    if backend == "hopper":
        from pallas_kernels.hopper import routines as hopper

        return hopper.BACKEND.plan(problem, blueprint, _gpu())
    from pallas_kernels.cpu import routines as cpu

    return cpu.BACKEND.plan(problem, blueprint, device or native.settings().target.device)


@traces.own_settings()
def run(plan: Plan, operands: Operands[jax.Array], defers: bool = False) -> Results:
    """Runs a plan. `defers`, for a program about to be lowered, compiles CPU kernels in the background."""
    if plan.routine is None:
        return xla.run(plan.problem, operands)
    if plan.backend == "hopper":
        from pallas_kernels.hopper import routines as hopper
        from pallas_kernels.simulator.launcher import launcher

        return hopper.BACKEND.launch(plan, operands, launcher(_gpu()))
    from pallas_kernels.cpu import routines as cpu
    from pallas_kernels.cpu.call import Launcher

    return cpu.BACKEND.launch(
        plan, operands, Launcher(native.settings(), plan.backend == "interpret", defers)
    )


def cpu_obstacle(problem: Problem, platform: str = "cpu") -> str | None:
    if platform != "cpu":
        return f"the call is compiled for {platform}"
    from pallas_kernels.cpu import routines as cpu

    return cpu.BACKEND.obstacle(problem)


def _hopper_obstacle(
    op: str, problem: Problem, blueprint: Blueprint | None, platform: str, by_default: bool
) -> str | None:
    if platform != "cuda" and not (platform == "cpu" and mosaic.forced_interpreter()):
        return f"the call is compiled for {platform}, and these kernels for cuda"
    if (gpu := _local_gpu()) and gpu.compute_capability != "9.0":
        return f"the {gpu.device_kind} is not a Hopper GPU"
    from pallas_kernels.hopper import routines as hopper

    if obstacle := hopper.obstacle(problem):
        return obstacle
    if problems.is_empty(problem):
        return "an array is empty" if by_default else None
    routines = [routine.name for routine in hopper.BACKEND.accepting(problem, blueprint, _gpu())]
    if not routines:
        subject = problem.form.algorithm.title() if isinstance(problem, Product) else op
        return f"there is no Hopper kernel for {subject}"
    if not by_default:
        return None
    if unmeasured := [name for name in routines if name not in MEASURED]:
        return (
            f"the {unmeasured[0]} routine of hopper has not been measured on a GPU, so it runs only by name"
        )
    return None if gpu else "the call is compiled for cuda on a host without a GPU, so the model is unknown"


@functools.cache
def _local_gpu() -> "jax.Device | None":
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


def _gpu() -> Gpu:
    """The GPU of this host, whose multiprocessors vary with the model, or else an H100."""
    gpu = _local_gpu()
    return Gpu(gpu.device_kind, gpu.core_count) if gpu else H100


def fingerprint(*inputs: object) -> str:
    """A hash of `inputs`, and of all else that decides what `plan` and `run` make of them."""
    settings, sources = native.settings(), [_SOURCE.digest(), software.KERNELS.digest()]
    facts = inputs, settings, tuning.everything(settings.target.device), _gpu(), software.versions()
    return hashlib.sha256(repr((facts, sources if all(sources) else uuid.uuid4())).encode()).hexdigest()
