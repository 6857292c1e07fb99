"""`explain`: the plans of every pass in a function."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from cubek_jax._primitives import Pass, arrays
from pallas_kernels import compat
from pallas_kernels.plan import Plan
from pallas_kernels.problems import Array, Problem

_LEFT_TO_LAX = "left to lax: "
_LAX_OPS = ("conv_general_dilated", "dot_general", "reduce_window", "select_and_")


class _LaxProblem(NamedTuple):
    operands: tuple[Array, ...]
    results: tuple[Array, ...]


def left_to_lax(reason: str) -> contextlib.AbstractContextManager[None]:
    """Marks the lax op bound inside for `explain`. A name scope follows it through every transformation."""
    return jax.named_scope(_LEFT_TO_LAX + reason)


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

    An op that `ck.lax` or `accelerate` had to leave to lax is listed too, with the reason. Shapes are those
    of the whole arrays, or of the shards inside `shard_map`.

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
    return Plans(plan for eqn in _equations(fn, *args) for plan in _plans(eqn, platform))


def passes(fn: Callable[..., Any], *args: Any) -> Iterator[tuple[Pass, list[Any]]]:
    """Each pass whose result `fn` uses, with the types of its operands."""
    for eqn in _equations(fn, *args):
        if isinstance(eqn.params.get("options"), Pass):
            yield eqn.params["options"], _avals(eqn.invars)


def _plans(eqn: Any, platform: str) -> Iterator[Plan]:
    if isinstance(eqn.params.get("options"), Pass):
        yield eqn.params["options"].plan(_avals(eqn.invars), platform)
    marks = [scope.name for scope in eqn.source_info.name_stack.stack if scope.name.startswith(_LEFT_TO_LAX)]
    if marks and eqn.primitive.name.startswith(_LAX_OPS):
        problem = _LaxProblem(*(tuple(arrays(_avals(atoms))) for atoms in (eqn.invars, eqn.outvars)))
        yield Plan(cast(Problem, problem), "xla", op=eqn.primitive.name, reason=marks[0])


def _avals(atoms: Any) -> list[Any]:
    return [atom.aval for atom in atoms]


def _equations(fn: Callable[..., Any], *args: Any) -> Iterator[Any]:
    jaxpr, _ = compat.open_jaxpr(jax.make_jaxpr(fn)(*args))
    return _walk(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _walk(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _walk(inner)
