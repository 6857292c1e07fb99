"""From a problem to a routine and a validated plan, and from a plan to its kernel."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.blueprint import Blueprint
from pallas_kernels.device import Gpu
from pallas_kernels.errors import require
from pallas_kernels.hopper import cost, pool, tensor, tiling, unit
from pallas_kernels.hopper.tiling import Tiling
from pallas_kernels.plan import Plan
from pallas_kernels.problems import Pool, Problem, Product, Unpool

_FLOATS = tuple(map(np.dtype, (np.float32, jnp.bfloat16, np.float16)))
_INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4))
# Threads address global memory by an int32 offset.
_MOST_ELEMENTS = 2**31


def unsupported(problem: Problem) -> str | None:
    """Why these kernels cannot run the problem, if they cannot."""
    if jax.__version_info__ < (0, 11, 2):
        return f"the Hopper kernels need jax 0.11.2 or later, not {jax.__version__}"
    if isinstance(problem, Unpool):
        return "there is no Hopper kernel for max_unpool"
    arrays = [*problem.operands, *problem.results, *(problem.factors if isinstance(problem, Product) else ())]
    refused = [a for a in arrays if a.dtype not in _FLOATS + _INTEGERS]
    if isinstance(problem, Product):
        refused += [a for a in problem.factors if a.dtype in _INTEGERS and a.dtype.itemsize > 1]
        if problem.form.winograd:
            return "there is no Hopper kernel for Winograd"
        if not isinstance(problem.precision, tuple | None):
            return f"the Hopper kernels do not take the dot algorithm {problem.precision}"
    if large := [a for a in arrays if a.size > _MOST_ELEMENTS]:
        return f"the Hopper kernels take at most 2^31 elements in an array, unlike {large[0]}"
    return f"the Hopper kernels do not take {refused[0].dtype}" if refused else None


def routine(problem: Problem, blueprint: Blueprint | None) -> str:
    """One of "matmul", "conv", "unit" and "pool". A blueprint whose tile has one row asks for "unit"."""
    if not isinstance(problem, Product):
        return "pool"
    if blueprint.tile.m == 1 if blueprint else tiling.unsuited(problem) or _is_narrow(problem):
        return "unit"
    return "conv" if problem.form.windows else "matmul"


def _is_narrow(problem: Product) -> bool:
    """Whether a tensor-core tile would be almost all padding, or one operand is constant along the sum."""
    c, groups = tiling.matrices(problem), problem.form.groups
    m, k = (math.prod(c.sizes[axis] for axis in axes) for axes in (c.m, c.k))
    thin = groups > 1 and min(problem.w.shape[-2], problem.w.shape[-1] // groups) < 16
    return thin or k < 8 or max(m, c.sizes[c.n]) < 16 or min(x.size for x in problem.factors) < k


@functools.lru_cache(maxsize=1024)
def _schedule(
    problem: Problem, blueprint: Blueprint | None, device: Gpu
) -> pool.Schedule | unit.Schedule | Tiling:
    if isinstance(problem, Pool):
        return pool.Schedule(problem, device)
    assert isinstance(problem, Product)
    is_unit = routine(problem, blueprint) == "unit"
    b = blueprint or (unit if is_unit else cost).infer(problem, device)
    require(
        b.batch == 1 and not b.across_groups,
        "batch and across_groups belong to the CPU",
        batch=b.batch,
        across_groups=b.across_groups,
    )
    partial = b.split_k * problem.result.size
    require(
        partial <= _MOST_ELEMENTS, "the partial sums exceed 2^31 elements", split_k=b.split_k, sums=partial
    )
    return unit.validated(problem, b) if is_unit else tiling.validated(problem, b, device)


def plan(problem: Problem, blueprint: Blueprint | None, device: Gpu) -> Plan:
    """Validates `blueprint`, or infers one. The problem has no empty array."""
    t, notes = _schedule(problem, blueprint, device), [f"{routine(problem, blueprint)} routine"]
    if isinstance(t, pool.Schedule):
        return Plan(problem, "hopper", grid=(t.blocks,), reason=notes[0])
    if isinstance(t, Tiling):
        *batch, rows, columns = t.grid
        extents, scratch = {**t.stages[0].padded, **t.n.padded}, t.shared_bytes(t.slots)
        grid = rows, columns, math.prod(batch[1:])
        notes.append(f"{t.slots} stages by " + " and ".join("TMA" if x.box else "gather" for x in t.stages))
    else:
        grid, extents, scratch = (*t.threads[:2], 1), t.extents, 0
    padded = {dim.terms[0][0] for dim in (*t.c.lhs, *t.c.rhs) if dim.terms and t.c.pads(dim)}
    checks = tuple(axis for axis, size in t.c.sizes.items() if axis in padded or extents[axis] > size)
    reason = ", ".join(filter(None, [*notes, t.ending.left_to_xla]))
    reason = f"blueprint {'forced' if blueprint else 'inferred'}; {reason}"
    return Plan(problem, "hopper", t.blueprint, grid, checks, scratch, reason=reason)


def launch(plan: Plan, operands: Sequence[Any], device: Gpu) -> list[jax.Array]:
    t = _schedule(plan.problem, plan.blueprint, device)
    if isinstance(t, pool.Schedule):
        return pool.launch(plan.op, t, operands)
    return tensor.launch(plan.op, t, operands) if isinstance(t, Tiling) else unit.launch(plan.op, t, operands)
