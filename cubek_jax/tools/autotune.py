"""`autotune`: measures the best-ranked blueprints of each pass, and remembers the fastest."""

import math
import sys
import time
import warnings
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from cubek_jax.ops import arguments
from cubek_jax.primitives import dispatch
from cubek_jax.tools.explain import Plans, explain
from pallas_kernels import native
from pallas_kernels.planning import tuning
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Array, Fused, Product, Results, dtypes

_BAR_WIDTH = 24
# Seconds of timing for one candidate in one round.
_BURST = 0.03
# The fastest of many noisy timings is partly luck, so the leaders race again, for up to a second overtime.
_FINALISTS, _FINAL_ROUNDS, _OVERTIME = 3, 4, 1
# Winograd's transforms and small quantized floats round, so the last bits depend on the blueprint.
_TOLERANCE = 1e-4


def autotune(fn: Callable[..., object], *args: object, seconds: float = 60, candidates: int = 16) -> Plans:
    """Times candidate blueprints for each matmul and convolution pass in `fn`, and keeps the winners.

    `fn` is only traced. Later calls use the winners, in this process and, through the tuning file, in
    others on the same kind of CPU. Passes with a forced blueprint, those that run as `overlap_add`, and
    those not on the `cpu` backend, are left.

    Args:
      fn: any function that can be traced; pass `jax.grad(f)` to tune the backward passes too.
      *args: arrays or `jax.ShapeDtypeStruct`s, in any pytrees.
      seconds: the time budget, shared among the passes. A candidate that has started is finished.
      candidates: the most to try for each pass.

    Returns:
      What `explain(fn, *args)` now gives.
    """
    candidates = arguments.integer("candidates", candidates, least=1)
    if not seconds > 0:
        raise ValueError(f"seconds must be positive, not {seconds}")
    from pallas_kernels.cpu import routines  # It imports Pallas, which is slow.

    deadline, device = time.monotonic() + seconds, native.settings().target.device
    plans = {
        tuning.problem_key(plan.problem): (plan, search)
        for plan in map(_unfused, explain(fn, *args))
        if plan.backend == "cpu"
        and plan.origin in ("tuned", "inferred")
        and isinstance(plan.problem, Product)
        and (search := routines.BACKEND.routine(plan).candidates)
    }
    for done, (plan, search) in enumerate(plans.values()):
        if (left := deadline - time.monotonic()) <= 0:
            warnings.warn(f"{seconds} s were spent after {done} of {len(plans)} passes", stacklevel=2)
            break
        own_deadline = time.monotonic() + left / (len(plans) - done)
        _Search(plan, done, len(plans)).run(search(plan.problem, device)[:candidates], own_deadline)
    # Functions that were compiled before still hold the old blueprints.
    jax.clear_caches()
    return explain(fn, *args)


def _unfused(plan: Plan) -> Plan:
    """The plan of a fused product without its prologues and epilogue, since it is tuned on its own."""
    return dispatch.plan_on_cpu(plan.op, plan.problem.core) if isinstance(plan.problem, Fused) else plan


class _Search:
    def __init__(self, plan: Plan, done: int, total: int) -> None:
        assert isinstance(plan.problem, Product)
        self.plan, self.problem, self.done, self.total = plan, plan.problem, done, total
        rng = np.random.default_rng(0)

        def small_integers(array: Array) -> jax.Array:
            """Random integers from -1 to 1, so that every order of summation gives the same sums."""
            lowest = 0 if array.dtype.kind == "u" else -1
            return jnp.asarray(rng.integers(lowest, 2, array.shape, np.int8), array.dtype)

        self.operands = jax.tree.map(small_integers, self.problem.operands)
        self.functions: dict[Blueprint, Callable[..., Results]] = {}
        self.times: dict[Blueprint, float] = {}

    def run(self, candidates: Sequence[Blueprint], deadline: float) -> None:
        inferred, *others = candidates
        # The blueprint in use, perhaps an earlier winner, is timed too.
        pending = list(dict.fromkeys([inferred, self.plan.blueprint or inferred, *others]))
        for i, blueprint in enumerate(pending):
            self._show(i / len(pending), "")
            self._measure(blueprint)
            if i and time.monotonic() > deadline:
                break
        finalists = list(
            dict.fromkeys([inferred, *sorted(self.times, key=self.times.__getitem__)[:_FINALISTS]])
        )
        self.times.clear()
        for i in range(_FINAL_ROUNDS):
            if i == 0 or time.monotonic() < deadline + _OVERTIME:
                for blueprint in finalists:
                    self._measure(blueprint)
        expected = self._results(inferred)
        finalists.sort(key=self.times.__getitem__)
        winner = next(best for best in finalists if best == inferred or self._is_right(best, expected))
        tuning.remember(self.problem, native.settings().target.device, winner, self.times[winner])
        self._show(1, f": {1e3 * self.times[winner]:.3f} ms, inferred {1e3 * self.times[inferred]:.3f} ms\n")

    def _results(self, blueprint: Blueprint) -> Results:
        if blueprint not in self.functions:
            plan = dispatch.plan(self.plan.op, self.problem, "cpu", blueprint, "cpu")
            self.functions[blueprint] = jax.jit(lambda operands: dispatch.run(plan, operands))
            jax.block_until_ready(self.functions[blueprint](self.operands))
        return jax.block_until_ready(self.functions[blueprint](self.operands))

    def _measure(self, blueprint: Blueprint) -> None:
        if blueprint not in self.functions:
            self._results(blueprint)
        end = time.perf_counter() + _BURST
        while (start := time.perf_counter()) < end:
            self._results(blueprint)
            self.times[blueprint] = min(time.perf_counter() - start, self.times.get(blueprint, math.inf))

    def _is_right(self, blueprint: Blueprint, expected: Results) -> bool:
        for name, actual in self._results(blueprint).items():
            wanted = expected[name]
            allowed = (
                max(float(jnp.finfo(wanted.dtype).eps), _TOLERANCE) if dtypes.is_float(wanted.dtype) else 0
            )
            scale = np.abs(np.nan_to_num(np.asarray(wanted, np.float32), posinf=0, neginf=0)).max()
            if not jnp.allclose(actual, wanted, rtol=0, atol=allowed * scale, equal_nan=True):
                warnings.warn(
                    f"{self.plan.op} gave a wrong result under {blueprint}; dropping it", stacklevel=1
                )
                return False
        return True

    def _show(self, share: float, ending: str) -> None:
        """Prints progress: a moving bar on a terminal, and one line for each pass in a log."""
        filled = round(_BAR_WIDTH * (self.done + share) / self.total)
        line = f"autotune [{'#' * filled:{_BAR_WIDTH}}] {self.done + 1}/{self.total} {self.plan.op}{ending}"
        if sys.stderr.isatty() or ending:
            print(f"\r{line}" if sys.stderr.isatty() else line, end="", file=sys.stderr, flush=True)
