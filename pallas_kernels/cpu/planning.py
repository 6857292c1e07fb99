"""From a problem to a validated plan, and from a plan to its kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import native
from pallas_kernels.blueprint import Blueprint
from pallas_kernels.contraction import contraction
from pallas_kernels.cpu import constraints, grid, pool, product, search, unpool, writers
from pallas_kernels.cpu.call import Call
from pallas_kernels.cpu.tiling import Tiling
from pallas_kernels.device import Cpu
from pallas_kernels.geometry import Window
from pallas_kernels.plan import Plan
from pallas_kernels.problems import Pool, Problem, Product, Unpool

_FLOATS = tuple(map(np.dtype, (np.float32, np.float64, jnp.bfloat16, np.float16)))
_INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))


def unsupported(problem: Problem) -> str | None:
    """Why these kernels cannot run the problem, if they cannot."""
    refused = [a for a in (*problem.operands, *problem.results) if a.dtype not in _FLOATS + _INTEGERS]
    if isinstance(problem, Product):
        refused += [a for a in problem.factors if a.dtype in _INTEGERS and a.dtype.itemsize > 1]
        if not isinstance(problem.precision, tuple | None):
            return f"the CPU kernels do not take the dot algorithm {problem.precision}"
    return f"the CPU kernels do not take {refused[0].dtype}" if refused else None


@functools.lru_cache(maxsize=1024)
def plan(problem: Problem, blueprint: Blueprint | None, device: Cpu) -> Plan:
    """Validates `blueprint`, or infers one. The problem has no empty array."""
    if isinstance(problem, Unpool):
        return Plan(problem, "cpu", grid=unpool.grid(problem))
    if isinstance(problem, Pool):
        blueprint = pool.blueprint(problem, device)
        images, rows, channels = pool.grid(problem, blueprint)
        padded = [isinstance(w, Window) and max(w.low, w.overhang) > 0 for w in problem.windows]
        checks = [f"position{i}" for i, pads in enumerate(padded) if pads]
        checks += ["channel"] * bool(problem.source.shape[-1] % blueprint.block.n)
        return Plan(problem, "cpu", blueprint, (rows, channels, images), tuple(checks))
    c = contraction(problem)
    t = constraints.validated(problem, blueprint or search.ranked(problem, device)[0], device)
    blocks = (t.count(c.m), t.counts[c.n], t.count(c.batch))
    return Plan(problem, "cpu", t.blueprint, blocks, _bounds_checks(t), constraints.scratch_bytes(t))


def _bounds_checks(t: Tiling) -> tuple[str, ...]:
    checked = {axis for axis, size in t.c.sizes.items() if size % t.blocks[axis]}
    for stage in (t.lhs, t.rhs):
        checked |= {
            d.terms[0][0] for i, d in enumerate(stage.dims) if d.terms and any(grid.overhang(t, stage, i))
        }
    return tuple(axis for axis in t.c.sizes if axis in checked)


@functools.lru_cache(maxsize=1024)
def calls(name: str, problem: Problem, blueprint: Blueprint, device: Cpu) -> list[Call]:
    """The kernels of a plan. Each takes the results of the one before."""
    if isinstance(problem, Unpool):
        return [unpool.call(name, problem, device)]
    if isinstance(problem, Pool):
        return [pool.call(name, problem, blueprint, device)]
    t = Tiling(problem, blueprint)
    adding = [writers.add_splits(problem, t.splits, device.lanes(t.accumulator))] if t.splits > 1 else []
    return [product.call(name, t), *adding]


def launch(plan: Plan, operands: Sequence[Any], using: native.Settings) -> list[jax.Array]:
    problem, arrays = plan.problem, list(operands)
    if isinstance(problem, Product):
        arrays = product.arranged(problem, arrays)
    if isinstance(problem, Pool):
        arrays += pool.tables(problem)
    for call in calls(plan.op, problem, plan.blueprint, using.target.device):
        arrays = list(call(*arrays, using=None if plan.backend == "interpret" else using))
    return [array.reshape(result.shape) for array, result in zip(arrays, problem.results, strict=True)]
