"""Plans and launches Winograd: in one kernel, unless the problem or a blueprint needs it `apart`."""

import dataclasses
import functools
import math

import jax

from pallas_kernels.cpu.call import Launcher
from pallas_kernels.cpu.convolution.winograd import apart, kernel, points
from pallas_kernels.cpu.convolution.winograd.cost import cycles, ranked
from pallas_kernels.cpu.convolution.winograd.layout import Layout
from pallas_kernels.cpu.fusion import sweep
from pallas_kernels.cpu.matmul import constraints
from pallas_kernels.cpu.matmul import routine as matmul
from pallas_kernels.planning import tuning
from pallas_kernels.planning.blueprint import Blueprint, Size
from pallas_kernels.planning.device import Cpu
from pallas_kernels.planning.plan import Origin, Plan
from pallas_kernels.problems import Operands, Product, Results, dtypes
from pallas_kernels.problems.geometry import MAX_AXIS, cdiv
from pallas_kernels.problems.strided import cuts_of

_SHORTLIST = 24  # For measuring.
# The estimates of the direct kernel run high, and in a close race that one rounds less.
_CAUTION = 1.35


def accepts(problem: Product, blueprint: Blueprint | None, device: Cpu) -> bool:
    return _is_allowed(problem) and _layout(problem, blueprint, device)[0] is not None


def accepts_apart(problem: Product, blueprint: Blueprint | None, device: Cpu) -> bool:
    return _is_allowed(problem) and _layout(problem, blueprint, device)[0] is None


def _is_allowed(problem: Product) -> bool:
    return problem.form.algorithm == "winograd" and dtypes.is_float(problem.accumulator)


def plan(problem: Product, blueprint: Blueprint | None, device: Cpu) -> Plan:
    layout, origin = _layout(problem, blueprint, device)
    assert layout
    return Plan(
        problem,
        "cpu",
        layout.blueprint,
        grid=(math.prod(layout.grid[:-2]) // layout.blueprint.split_k, layout.grid[-2], 1),
        bounds_checks=layout.bounds_checks,
        scratch_bytes=layout.scratch_bytes,
        origin=origin,
        left_to_xla=sweep.lacking(*(output.epilogue for output in problem.outputs)),
    )


def candidates(problem: Product, device: Cpu) -> list[Blueprint]:
    """The blueprints to time: the one kernel's if it can run, even if an earlier winner was `apart`."""
    return (
        ranked(problem, device)[:_SHORTLIST]
        if _has_one_window(problem)
        else apart.candidates(problem, device)
    )


def cost(problem: Product, plan: Plan, device: Cpu) -> float:
    assert plan.blueprint
    return _CAUTION * cycles(Layout(problem, plan.blueprint), device)


def launch(problem: Product, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    def run(problem: Product) -> Results:
        assert plan.blueprint
        return launcher(kernel.call(plan.op, Layout(problem, plan.blueprint)), operands)

    return matmul.finishing(problem, plan, functools.partial(matmul.in_splits, plan, run, launcher))


def _layout(problem: Product, forced: Blueprint | None, device: Cpu) -> tuple[Layout | None, Origin]:
    """The layout of the forced, tuned or inferred blueprint, if the one kernel runs it, and its origin."""
    if not _has_one_window(problem):
        return None, "inferred"
    if not (blueprint := forced or tuning.lookup(problem, device)):
        return Layout(problem, ranked(problem, device)[0]), "inferred"
    layout = Layout(problem, blueprint)
    return layout if _is_honoured(layout, device) else None, "forced" if forced else "tuned"


def _has_one_window(problem: Product) -> bool:
    """Whether all the images have the same weights and bias, so that the kernel can take them as one axis."""
    x, y = (problem.array(slot).shape[:-3] for slot in ("x", "y"))
    shared = [problem.w.shape[:-4], problem.bias.shape[:-1] if problem.bias else ()]
    return (
        problem.form.groups == 1
        and x == y
        and math.prod(x) <= MAX_AXIS
        and all(math.prod(instances) == 1 for instances in shared)
        and all(
            set(work.cuts) <= cuts_of(Layout.four_axes(getattr(problem, work.slot)))
            for work in problem.fused_work
        )
    )


def _is_honoured(layout: Layout, device: Cpu) -> bool:
    """Whether the one kernel can run the blueprint, which must hold all the points and set only sizes."""
    blueprint, splits = layout.blueprint, layout.blueprint.split_k
    plain = Blueprint(
        Size(1, device.lanes(layout.problem.accumulator), 1), blueprint.partition, blueprint.stage
    )
    counts = [(side + 2) ** 2 for side in points.PAIRS]
    if not any(blueprint == dataclasses.replace(plain, batch=count, split_k=splits) for count in counts):
        return False
    blueprint.check_fields()
    boxes = math.prod(layout.boxes) if layout.sums_tiles else 1
    return (
        cdiv(boxes, cdiv(boxes, splits)) == splits
        and constraints.registers(blueprint, layout.problem.accumulator, device) <= device.registers
        and blueprint.partition.m * blueprint.partition.n * blueprint.partition.k <= constraints.MAX_UNROLLED
        and layout.scratch_bytes <= constraints.MAX_SCRATCH_BYTES
    )
