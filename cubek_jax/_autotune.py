"""`autotune`: measures the best-ranked blueprints of each pass, and remembers the fastest."""

import dataclasses
import math
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cubek_jax import _arguments, _explain, _xla
from pallas_kernels import cpu, native, tuning
from pallas_kernels.blueprint import Blueprint
from pallas_kernels.plan import Plan
from pallas_kernels.problems import Product

_BAR = 24
_BURST = 0.03  # Seconds of timing for one candidate in one round.
_FINALISTS, _FINAL_ROUNDS = 3, 4


def autotune(fn: Callable[..., Any], *args: Any, seconds: float = 60, candidates: int = 16) -> _explain.Plans:
    """Times candidate blueprints for each matmul and convolution pass in `fn`, and keeps the winners.

    `fn` is only traced. Later calls use the winners, in this process and, through the tuning file, in
    others on the same kind of CPU. Passes with a forced blueprint, and those not on the `cpu` backend, are
    left.

    Args:
      fn: any function that can be traced; pass `jax.grad(f)` to tune the backward passes too.
      *args: arrays or `jax.ShapeDtypeStruct`s, in any pytrees.
      seconds: the time budget, shared among the passes. A candidate that has started is finished.
      candidates: the most to try for each pass.

    Returns:
      What `explain(fn, *args)` now gives.
    """
    candidates = _arguments.integer("candidates", candidates, least=1)
    if not seconds > 0:
        raise ValueError(f"seconds must be positive, not {seconds}")
    deadline, plans = time.monotonic() + seconds, {}
    for options, avals in _explain.passes(fn, *args):
        plan = options.plan(avals, jax.default_backend())
        is_open = plan.backend == "cpu" and options.blueprint is None
        if is_open and isinstance(plan.problem, Product) and not _xla.is_empty(plan.problem):
            plans[tuning.problem_key(plan.problem)] = plan
    for done, plan in enumerate(plans.values()):
        if (left := deadline - time.monotonic()) <= 0:
            warnings.warn(f"{seconds} s were spent after {done} of {len(plans)} passes", stacklevel=2)
            break
        _Search(plan, done, len(plans)).run(time.monotonic() + left / (len(plans) - done), candidates)
    # Functions that were compiled before still hold the old blueprints.
    jax.clear_caches()
    return _explain.explain(fn, *args)


class _Search:
    def __init__(self, plan: Plan, done: int, total: int) -> None:
        assert isinstance(plan.problem, Product)
        self.plan, self.problem, self.done, self.total = plan, plan.problem, done, total
        self.settings = native.settings()
        rng = np.random.default_rng(0)
        # Small integers make every order of summation give the same sums.
        self.operands = [
            jnp.asarray(
                rng.integers(0 if array.dtype.kind == "u" else -1, 2, array.shape, np.int8), array.dtype
            )
            for array in self.problem.operands
        ]
        self.functions: dict[Blueprint, Callable[..., Any]] = {}
        self.times: dict[Blueprint, float] = {}

    def run(self, deadline: float, count: int) -> None:
        device = self.settings.target.device
        inferred, *others = cpu.candidates(self.problem, device, count)
        # An earlier winner defends its place.
        pending = list(dict.fromkeys([inferred, self.plan.blueprint or inferred, *others]))
        for i, blueprint in enumerate(pending):
            self._show(i / len(pending), "")
            self._measure(blueprint)
            if i and time.monotonic() > deadline:
                break
        # The fastest of many noisy timings is partly luck, so the leaders race again from scratch.
        finalists = list(
            dict.fromkeys([inferred, *sorted(self.times, key=self.times.__getitem__)[:_FINALISTS]])
        )
        self.times.clear()
        for i in range(_FINAL_ROUNDS):
            if i == 0 or time.monotonic() < deadline + 1:
                for blueprint in finalists:
                    self._measure(blueprint)
        expected = self._results(inferred)
        finalists.sort(key=self.times.__getitem__)
        winner = next(b for b in finalists if b == inferred or self._is_right(b, expected))
        tuning.remember(self.problem, device, winner, self.times[winner])
        self._show(1, f": {1e3 * self.times[winner]:.3f} ms, inferred {1e3 * self.times[inferred]:.3f} ms\n")

    def _results(self, blueprint: Blueprint) -> list[jax.Array]:
        if blueprint not in self.functions:
            plan = dataclasses.replace(self.plan, blueprint=blueprint)
            self.functions[blueprint] = jax.jit(lambda *operands: cpu.launch(plan, operands, self.settings))
            jax.block_until_ready(self.functions[blueprint](*self.operands))
        return jax.block_until_ready(self.functions[blueprint](*self.operands))

    def _measure(self, blueprint: Blueprint) -> None:
        if blueprint not in self.functions:
            self._results(blueprint)
        end = time.perf_counter() + _BURST
        while (start := time.perf_counter()) < end:
            self._results(blueprint)
            self.times[blueprint] = min(time.perf_counter() - start, self.times.get(blueprint, math.inf))

    def _is_right(self, blueprint: Blueprint, expected: Sequence[jax.Array]) -> bool:
        for actual, wanted in zip(self._results(blueprint), expected, strict=True):
            # Winograd's transforms and small quantized floats are not exact, so a last bit may differ.
            is_float = jnp.issubdtype(wanted.dtype, jnp.floating)
            allowed = max(float(jnp.finfo(wanted.dtype).eps), 1e-4) if is_float else 0
            scale = np.abs(np.nan_to_num(np.asarray(wanted, np.float32), posinf=0, neginf=0)).max()
            if not jnp.allclose(actual, wanted, rtol=0, atol=allowed * scale, equal_nan=True):
                warnings.warn(
                    f"{self.plan.op} gave a wrong result under {blueprint}; dropping it", stacklevel=1
                )
                return False
        return True

    def _show(self, share: float, ending: str) -> None:
        """A terminal sees the bar move; a log gets one line for each pass."""
        filled = round(_BAR * (self.done + share) / self.total)
        line = f"autotune [{'#' * filled:{_BAR}}] {self.done + 1}/{self.total} {self.plan.op}{ending}"
        if sys.stderr.isatty() or ending:
            print("\r" * sys.stderr.isatty() + line, end="", file=sys.stderr, flush=True)
