"""`explain`: the plans of every pass in a function."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from cubek_jax._primitives import Pass
from pallas_kernels import compat
from pallas_kernels.plan import Plan


class Plans(tuple[Plan, ...]):
    """A tuple of plans that prints as a table."""

    def __repr__(self) -> str:
        rows = [("op", "operands", "backend", "blueprint", "grid", "bounds checks", "why"), *map(_row, self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _row(plan: Plan) -> tuple[str, ...]:
    cells = (
        plan.op,
        " ".join(map(str, plan.problem.operands)),
        plan.backend,
        str(plan.blueprint or ""),
        "x".join(map(str, plan.grid)),
        ",".join(plan.bounds_checks),
        plan.reason,
    )
    return tuple(cell or "-" for cell in cells)


def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None) -> Plans:
    """The plan of each pass that `jax.jit(fn)(*args)` would run, in order. Nothing is compiled or run.

    Args:
      fn: any function that can be traced; `jax.grad(f)` shows the backward passes too.
      *args: arrays or `jax.ShapeDtypeStruct`s, in any pytrees.
      platform: "cpu", "cuda" (or "gpu"), "rocm" or "tpu"; by default JAX's default.

    Example:
      >>> (plan,) = ck.explain(ck.matmul, jnp.ones((64, 32)), jnp.ones((32, 16)), platform="cpu")
      >>> plan.op, plan.backend
      ('matmul', 'cpu')
    """
    platform = platform or jax.default_backend()
    if platform not in ("cpu", "cuda", "gpu", "rocm", "tpu"):
        raise ValueError(f'platform must be "cpu", "cuda", "gpu", "rocm" or "tpu", not {platform!r}')
    platform = "cuda" if platform == "gpu" else platform
    return Plans(options.plan(avals, platform) for options, avals in passes(fn, *args))


def passes(fn: Callable[..., Any], *args: Any) -> Iterator[tuple[Pass, list[Any]]]:
    """Each pass whose result `fn` uses, with the types of its operands."""
    jaxpr, _ = compat.open_jaxpr(jax.make_jaxpr(fn)(*args))
    return _walk(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _walk(jaxpr: Any) -> Iterator[tuple[Pass, list[Any]]]:
    for eqn in jaxpr.eqns:
        if isinstance(eqn.params.get("options"), Pass):
            yield eqn.params["options"], [operand.aval for operand in eqn.invars]
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _walk(inner)
