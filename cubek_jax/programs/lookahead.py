"""Starts all the kernels of a program compiling, before JAX lowers its passes and waits for each in turn."""

import contextlib
import gc
from collections.abc import Iterator

import jax

from cubek_jax.primitives import dispatch
from cubek_jax.primitives.base import Bound
from cubek_jax.programs import marking
from pallas_kernels.errors import SetupError
from pallas_kernels.support import compat, jaxprs
from pallas_kernels.support.jaxprs import Equation, Jaxpr

_HOLDERS = marking.HOLDERS | jaxprs.CALLS


def start_kernels(jaxpr: Jaxpr) -> None:
    found = (each for each in jaxprs.walk(jaxpr, _is_lowered_as_it_is) if Bound.among(each.params))
    # Like layers have one kernel.
    passes = {(each.params["bound"], *jaxprs.avals(each.invars)): each for each in found}
    if len(passes) < 2:
        return
    with without_collecting():
        for equation in passes.values():
            # Lowering reports a refusal, with the caller's line.
            with equation.ctx.manager, compat.without_mesh(), contextlib.suppress(SetupError):
                _start(equation)


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Tracing makes millions of objects, and searching them for cycles would take a third of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _is_lowered_as_it_is(equation: Equation) -> bool:
    """Whether the passes inside it will be compiled. A program that is fused starts its own kernels."""
    return equation.primitive.name in _HOLDERS and not marking.is_worth_fusing(equation.params)


def _start(equation: Equation) -> None:
    bound: Bound = equation.params["bound"]
    arrays = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in jaxprs.avals(equation.invars)]
    if (plan := bound.plan(arrays, "cpu")).backend == "cpu":
        jax.eval_shape(lambda *leaves: dispatch.run(plan, bound.operands(leaves), defers=True), *arrays)
