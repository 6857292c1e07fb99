"""The survey's plans for machines of many cores, read as data. Nothing is timed.

python -m benchmarks.many_cores --cores=8,32,96 --one_in=4

A pass is worth as many cores as a kernel of its FLOPs and bytes would wake. Against that:
  busy    is the share of those cores that have a program, over all its rounds of programs;
  work    is the cycles of all its programs, packing included, over those of the plan for one core.
"""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from absl import app, flags

from benchmarks import harness
from benchmarks.passes import problems
from benchmarks.survey import layers
from pallas_kernels.cpu.routines import BACKEND
from pallas_kernels.planning import device
from pallas_kernels.planning.device import Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Problem, Product, nbytes
from pallas_kernels.problems.geometry import cdiv

CORES = flags.DEFINE_list("cores", ["8", "32", "96"], "The machines' cores.")
STEP = flags.DEFINE_integer("one_in", 4, "Take one in so many of the workloads.", lower_bound=1)

_LISTED = 5


class Spread(NamedTuple):
    busy: float
    work: float


def spread(problem: Problem, kind: Cpu, cores: int) -> Spread:
    alone, many = (dataclasses.replace(kind, cores=count) for count in (1, cores))
    single, plan = (BACKEND.plan(problem, None, each) for each in (alone, many))
    worth = many.workers(nbytes(problem), 2 * problem.products if isinstance(problem, Product) else 0)
    count = _programs(plan)
    busy = count / cdiv(count, worth) / worth
    return Spread(busy, BACKEND.routine(plan).cost(problem, plan, alone) / single.cycles)


def _programs(plan: Plan) -> int:
    return math.prod(plan.grid) * (plan.blueprint.split_k if plan.blueprint else 1)


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"unexpected arguments {argv[1:]}")
    specs = harness.chosen(layers.workloads())[:: STEP.value]
    passes = {
        f"{spec['name']}: {op}": (spec["family"], problem) for spec in specs for op, problem in problems(spec)
    }
    for cores in map(int, CORES.value):
        spreads = {name: spread(problem, device.AVX512, cores) for name, (_, problem) in passes.items()}
        for family in dict.fromkeys(family for family, _ in passes.values()):
            busy, work = zip(*(spreads[name] for name in passes if passes[name][0] == family), strict=True)
            print(
                f"{cores} cores, {family:10} busy {statistics.mean(busy):4.0%}, at least {min(busy):4.0%};",
                f"work {statistics.geometric_mean(work):.2f}, at most {max(work):.2f}",
            )
        for name in sorted(spreads, key=lambda name: spreads[name].busy / spreads[name].work)[:_LISTED]:
            print(f"    busy {spreads[name].busy:4.0%}, work {spreads[name].work:.2f}: {name}")


if __name__ == "__main__":
    app.run(main)
