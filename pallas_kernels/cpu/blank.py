"""Gives an array without filling it. As any kernel's result does, it gets huge pages."""

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from pallas_kernels.cpu.blocks import Blocked, Coordinates
from pallas_kernels.cpu.call import Call, Kernel, Launcher, named
from pallas_kernels.cpu.dynamic import Dynamic
from pallas_kernels.language.indices import Index, Refs, indexer
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import NARROWEST_VECTOR, Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Blank, Operands, Results


def plan(problem: Blank, blueprint: Blueprint | None, device: Cpu) -> Plan:
    return Plan(problem, "cpu", grid=(1,))


def cost(problem: Blank, plan: Plan, device: Cpu) -> float:
    return 0


def launch(problem: Blank, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    result = Blocked.whole(list(map(Dynamic, problem.array.shape)), problem.array.dtype)
    body = Partial(_kernel, Dynamic(problem.number))
    return launcher(
        Call(plan.op, Kernel(body, named("only"), (1,), {}, {"result": result}, NARROWEST_VECTOR)), {}
    )


def _kernel(number: Index, coordinates: Coordinates, inputs: Refs, outputs: Refs, scratch: Refs) -> None:
    """Writes one element, since Pallas drops a kernel that does nothing."""
    result = outputs["result"]
    result[indexer(*[0] * len(result.shape))] = jnp.zeros((), result.dtype)
