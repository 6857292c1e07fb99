"""Runs the routine of a fused problem's core, and puts the prologues and the epilogue on its call."""

import dataclasses
from typing import Any

import jax

from pallas_kernels.cpu.call import Call, Launcher, Within
from pallas_kernels.cpu.fusion import epilogues, prologues, sweep
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.planning.routine import Backend
from pallas_kernels.problems import Fused, Operands, Quantized, Results, Sweep
from pallas_kernels.problems.arrays import plain
from pallas_kernels.problems.sweep import offset_of

Cores = Backend[Cpu, Launcher]


def plan(cores: Cores, problem: Fused, blueprint: Blueprint | None, device: Cpu) -> Plan:
    core = cores.plan(problem.as_planned, blueprint, device)
    return dataclasses.replace(core, problem=problem, core=core)


def cost(problem: Fused, plan: Plan, device: Cpu) -> float:
    return plan.cycles


def launch(
    cores: Cores, problem: Fused, plan: Plan, operands: Operands[jax.Array], launcher: Launcher
) -> Results:
    """Runs the fused problem. If the core gives no finished blocks, the epilogue is a kernel of its own."""
    assert plan.core and plan.blueprint
    core, routine = dataclasses.replace(plan.core, op=plan.op), cores.routine(plan.core)
    operands = {**operands, **{name: _within_stack(name, operands) for name, _ in problem.stacks}}
    if routine.fuses:
        is_finished = plan.blueprint.split_k == 1 and not plan.left_to_xla
        fusing = _Fusing(
            launcher.settings, launcher.interprets, inner=launcher, problem=problem, has_epilogue=is_finished
        )
        results = routine.launch(core.problem, core, operands, fusing)
    else:
        stored = {name: _stored(name, prologue, operands, launcher) for name, prologue in problem.heads}
        results = routine.launch(core.problem, core, {**operands, **stored}, launcher)
    if not problem.tail or "result" not in results:
        return results
    terms = {name: operands.get(f"epilogue.{name}", results["result"]) for name in problem.tail.operands}
    return results | sweep.run("sweep", problem.tail, terms, launcher)


def _within_stack(name: str, operands: Operands[jax.Array]) -> Any:
    stack = operands[name]
    assert isinstance(stack, Quantized)
    codes, scales = (
        Within(getattr(stack, part), plain(operands[offset_of(f"{name}.{part}")]))
        for part in ("codes", "scales")
    )
    return Quantized[Any](codes, scales, stack.quantization)


def _stored(name: str, prologue: Sweep, operands: Operands[jax.Array], launcher: Launcher) -> jax.Array:
    terms = {own: operands[f"{name}.{own}"] for own in prologue.operands}
    (values,) = sweep.run("sweep", prologue, terms, launcher).values()
    return values


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Fusing(Launcher):
    inner: Launcher
    problem: Fused
    has_epilogue: bool

    def __call__(self, call: Call, inputs: Operands[jax.Array]) -> Results:
        kernel = call.kernel
        for name, prologue in self.problem.heads:
            kernel = prologues.with_prologue(kernel, name, prologue) if name in kernel.inputs else kernel
        epilogue = self.problem.tail if self.has_epilogue and "result" in kernel.outputs else None
        blocks = epilogues.blocks_of(kernel, epilogue) if epilogue else None
        kernel = epilogues.with_epilogue(kernel, blocks) if blocks else kernel
        results = self.inner(dataclasses.replace(call, kernel=kernel), inputs)
        return results | blocks.merged(results) if blocks else results
