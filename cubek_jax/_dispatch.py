"""Chooses the backend of a pass for the platform that it is compiled for, and runs the plan."""

import dataclasses
from typing import Any

import jax

from cubek_jax import _xla
from pallas_kernels import cpu, native
from pallas_kernels.blueprint import Blueprint
from pallas_kernels.errors import SetupError, require
from pallas_kernels.plan import Plan
from pallas_kernels.problems import Problem


def plan(op: str, problem: Problem, backend: str | None, blueprint: Blueprint | None, platform: str) -> Plan:
    """What was asked for by name runs or raises. Only the default may go to `xla`."""
    if backend == "hopper":
        raise SetupError("the hopper backend is not built yet")
    obstacle = cpu.unsupported(problem)
    if platform != "cpu" and backend != "interpret":
        obstacle = f"the call is compiled for {platform}"
    if backend == "xla" or (backend is None and obstacle):
        reason = "asked for" if backend else str(obstacle)
        require(
            blueprint is None, f"{op} runs on xla ({reason}), which takes no blueprint", blueprint=blueprint
        )
        return Plan(problem, "xla", op=op, reason=reason)
    if obstacle:
        raise SetupError(f"{op} cannot run on backend={backend!r}: {obstacle}")
    if _xla.is_empty(problem):
        return Plan(
            problem, backend or "cpu", blueprint, op=op, reason="an array is empty, so no kernel runs"
        )
    planned = cpu.plan(problem, blueprint, native.settings().target.device)
    reason = f"{'asked for' if backend else 'the default on CPU'}; {planned.reason}"
    return dataclasses.replace(planned, backend=backend or "cpu", op=op, reason=reason)


def run(plan: Plan, *operands: Any) -> list[jax.Array]:
    if plan.backend == "xla" or _xla.is_empty(plan.problem):
        return _xla.run(plan.problem, *operands)
    return cpu.launch(plan, operands, native.settings())
