"""Where this package steps into JAX's own code. docs/architecture.md gives the reason for each."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from jaxlib.mlir import ir

from pallas_kernels.support.compat.partitioner import Boundary
from pallas_kernels.support.compat.private import (
    Trace,
    _run_python_pjit,
    array_methods,
    core,
    mlir,
    pjit,
)
from pallas_kernels.support.jaxprs import Jaxpr


def precede_jit_lowering(rule: Callable[..., Sequence[ir.Value] | None]) -> None:
    """Offers each nested `jit` to `rule`, and to JAX's own rule if that gives None."""
    entry = mlir._lowerings[pjit.jit_p]

    def both(*arguments: Any, **parameters: Any) -> Any:
        results = rule(*arguments, **parameters)
        return entry.rule(*arguments, **parameters) if results is None else results

    mlir._lowerings[pjit.jit_p] = dataclasses.replace(entry, rule=both)


def intercept_jit_calls(rule: Callable[[Trace, Any, Callable[[Any], object]], object]) -> None:
    """Calls `rule(trace, parameters, run)` for `run(parameters)` in each call that leaves `jit`'s fast path.

    If `run` finds no trace current, the next call like this one takes the fast path to what it compiled.
    """

    @functools.wraps(_run_python_pjit)  # A pickled `jit` then refers to it by JAX's name.
    def intercepted(call: Any, *arguments: Any, **options: Any) -> object:
        def run(parameters: Any) -> object:
            return _run_python_pjit(call._replace(params=parameters), *arguments, **options)

        return rule(core.trace_ctx.trace, call.params, run)

    pjit._run_python_pjit = intercepted  # type: ignore[assignment]


def rewrite_before_lowering(rule: Callable[[Jaxpr, Boundary], Jaxpr]) -> None:
    """Lowers `rule(jaxpr, boundary)` in place of each outermost `jit` that may run on this process's CPU."""
    lower = pjit._pjit_lower

    @functools.wraps(lower)
    def rewriting(jaxpr: Any, *arguments: Any, **options: Any) -> Any:
        in_shardings, out_shardings, _, _, _, mesh, *_ = arguments
        if (
            options["lowering_platforms"] in (None, ("cpu",))
            and not options["lowering_parameters"].for_export
        ):
            jaxpr = rule(jaxpr, Boundary.of(in_shardings, out_shardings, mesh))
        return lower(jaxpr, *arguments, **options)

    pjit._pjit_lower = rewriting  # type: ignore[assignment]


def is_asked_by_matmul_operator() -> bool:
    """Whether JAX's `x @ y` is what reads a `__jax_array__` property.

    It converts a `y` that has one, and defers to any other.
    """
    return sys._getframe(2).f_code is array_methods._operator_matmul.__code__
