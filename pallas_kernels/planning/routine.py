"""A routine is one way to run a kind of problem, and a backend is a table of routines."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from pallas_kernels import problems
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Operands, Problem, Product, Results, dtypes, precision

Taken = TypeVar("Taken", bound=Problem)
Device = TypeVar("Device")
Launcher = TypeVar("Launcher")


@dataclasses.dataclass(frozen=True)
class Routine(Generic[Taken, Device, Launcher]):
    """One row of a backend's table. Each function gets a problem of the class `takes`, with no empty array.

    Attributes:
      plan: validates a forced blueprint, or chooses one. It raises `SetupError` for what it would ignore,
        and no other routine is then tried.
      cost: the cycles that a plan takes. Of the routines that accept a problem, the cheapest runs.
      launch: runs a plan's kernels, each through the launcher.
      accepts: whether it can run the problem, under a forced blueprint if there is one.
      candidates: the blueprints most worth timing, from the inferred one on, if the routine can be tuned.
      fuses: whether its kernel takes the problem's own arrays, and so can be given prologues and an epilogue.
    """

    name: str
    takes: type[Taken]
    plan: Callable[[Taken, Blueprint | None, Device], Plan]
    cost: Callable[[Taken, Plan, Device], float]
    launch: Callable[[Taken, Plan, Operands[jax.Array], Launcher], Results]
    accepts: Callable[[Taken, Blueprint | None, Device], bool] = lambda problem, blueprint, device: True
    candidates: Callable[[Taken, Device], list[Blueprint]] | None = None
    fuses: bool = True


@dataclasses.dataclass(frozen=True)
class Backend(Generic[Device, Launcher]):
    """A backend's table of routines, and the dtypes that they take. `title` names it in messages.

    If it `takes_algorithms`, those are the dot algorithms of `precision.is_met`.
    """

    title: str
    dtypes: Collection[np.dtype]
    routines: Sequence[Routine[Any, Device, Launcher]]
    takes_algorithms: bool = False

    def accepting(
        self, problem: Problem, blueprint: Blueprint | None, device: Device
    ) -> list[Routine[Any, Device, Launcher]]:
        return [
            routine
            for routine in self.routines
            if isinstance(problem, routine.takes) and routine.accepts(problem, blueprint, device)
        ]

    def obstacle(self, problem: Problem) -> str | None:
        """The dtype or precision that keeps the problem from every routine, if one does."""
        refused = [array.dtype for array in problems.arrays_of(problem) if array.dtype not in self.dtypes]
        if isinstance(problem, Product):
            own = [array.dtype for array in problem.factors]
            own += [problem.result.dtype] * dtypes.is_float(problem.accumulator)
            is_met = self.takes_algorithms and precision.is_met(problem.precision, own)
            if precision.is_algorithm(problem.precision) and not is_met:
                return (
                    f"the {self.title} kernels do not take the dot algorithm {problem.precision} for {own[0]}"
                )
            factors = [*filter(dtypes.is_float, self.dtypes), *dtypes.BYTES]
            refused += [factor.dtype for factor in problem.factors if factor.dtype not in factors]
        return f"the {self.title} kernels do not take {refused[0]}" if refused else None

    def plan(self, problem: Problem, blueprint: Blueprint | None, device: Device) -> Plan:
        """Plans the problem with each routine that accepts it, and gives the cheapest plan."""

        def planned(routine: Routine[Any, Device, Launcher]) -> Plan:
            plan = routine.plan(problem, blueprint, device)
            return dataclasses.replace(plan, routine=routine.name, cycles=routine.cost(problem, plan, device))

        return min(map(planned, self.accepting(problem, blueprint, device)), key=lambda plan: plan.cycles)

    def routine(self, plan: Plan) -> Routine[Any, Device, Launcher]:
        return next(routine for routine in self.routines if routine.name == plan.routine)

    def launch(self, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
        results = self.routine(plan).launch(plan.problem, plan, operands, launcher)
        return {name: results[name].reshape(array.shape) for name, array in plan.problem.results.items()}
