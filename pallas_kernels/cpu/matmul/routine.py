"""Plans and launches a product on the main loop."""

import functools
from collections.abc import Callable

import jax

from pallas_kernels.cpu.call import Launcher
from pallas_kernels.cpu.fusion import sweep
from pallas_kernels.cpu.matmul import constraints, kernel, prepacking, search
from pallas_kernels.cpu.matmul.cost import cycles
from pallas_kernels.cpu.matmul.tiling import tiling_of
from pallas_kernels.errors import SetupError
from pallas_kernels.planning import tuning
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Cpu
from pallas_kernels.planning.plan import Origin, Plan
from pallas_kernels.problems import Array, Operands, Product, Reduction, Results

_PLANS_IN_MEMORY = 1024  # Like layers share theirs.


def accepts(problem: Product, blueprint: Blueprint | None, device: Cpu) -> bool:
    return not problem.form.windows


def plan(
    problem: Product, blueprint: Blueprint | None, device: Cpu, on_main_loop: Product | None = None
) -> Plan:
    """Validates `blueprint`, or else the tuned one, or else infers one.

    `on_main_loop` is the product that the blueprint is for, if that is not the problem itself.
    """
    inner = on_main_loop or problem

    def validated(blueprint: Blueprint, origin: Origin) -> Plan:
        tiling = constraints.validated(inner, blueprint, device)
        axes = tiling.contraction
        return Plan(
            problem,
            "cpu",
            blueprint,
            grid=(tiling.count(axes.m), tiling.counts[axes.n], tiling.count(axes.batch)),
            bounds_checks=tiling.bounds_checks,
            scratch_bytes=tiling.scratch_bytes,
            origin=origin,
            left_to_xla=sweep.lacking(*(output.epilogue for output in problem.outputs)),
        )

    if blueprint:
        return validated(blueprint, "forced")
    tuned = tuning.lookup(problem, device)
    # It was tuned with nothing fused, and a prologue under an unpacked operand would run at every use.
    is_unsuited = tuned and problem.fused_work and "unpacked" in (tuned.lhs_order, tuned.rhs_order)
    if tuned and not is_unsuited and (tuned.tile.m == 1 or tuned.tile in search.matrix_tiles(inner, device)):
        try:
            return validated(tuned, "tuned")
        except SetupError as error:
            if not problem.fused_work:
                tuning.report_stale(problem, error)
    return validated(inferred(inner, device), "inferred")


inferred = functools.lru_cache(maxsize=_PLANS_IN_MEMORY)(search.best)


def candidates(problem: Product, device: Cpu) -> list[Blueprint]:
    return list(dict.fromkeys([inferred(problem, device), *search.varied(problem, device)]))


def cost(problem: Product, plan: Plan, device: Cpu) -> float:
    assert plan.blueprint
    return float(cycles(tiling_of(problem, plan.blueprint), device))


def launch(problem: Product, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    return finishing(problem, plan, functools.partial(multiply, plan, operands, launcher))


def finishing(problem: Product, plan: Plan, run: Callable[[Product], Results]) -> Results:
    """What `run` gives for the problem, with XLA applying an epilogue that the compiler cannot translate."""
    if plan.left_to_xla:
        return problem.finish(run(problem.unfinished())["result"])
    return run(problem)


def multiply(plan: Plan, operands: Operands[jax.Array], launcher: Launcher, problem: Product) -> Results:
    """Runs the main loop under the plan's blueprint."""

    def run(problem: Product) -> Results:
        assert plan.blueprint
        tiling = tiling_of(problem, plan.blueprint)
        packed = prepacking.packed(plan.op, tiling, operands, launcher)
        return launcher(kernel.call(plan.op, tiling), {**operands, **packed})

    return in_splits(plan, run, launcher, problem)


def in_splits(plan: Plan, run: Callable[[Product], Results], launcher: Launcher, problem: Product) -> Results:
    """Runs the product. With k split, `run` gives a stack of partial sums, and a reduction finishes them."""
    assert plan.blueprint
    if (splits := plan.blueprint.split_k) == 1:
        return run(problem)
    partial_sums = run(problem.unfinished())["result"]
    stack = Array((splits, *problem.result.shape), problem.finishing)
    adding = Reduction(stack, tuple(axis == 0 for axis in range(len(stack.shape))), problem.outputs)
    return sweep.run("add_splits", adding, {"source": partial_sums}, launcher)
