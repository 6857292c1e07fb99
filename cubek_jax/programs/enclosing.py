"""An op that is a small program of lax's, fused on its own. Its `custom_vjp` saves nothing but its operands.

A bare `custom_vjp` would refuse forward mode. So the program is a primitive's parameter, and that primitive
turns to the `custom_vjp` only under `jax.vjp`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxlib.mlir import ir

from cubek_jax.primitives import fused, interpreters
from cubek_jax.programs import jit
from pallas_kernels.errors import SetupError
from pallas_kernels.problems import dtypes
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import lowerings, private, rules
from pallas_kernels.support.jaxprs import Jaxpr

Function = Callable[..., Sequence[jax.Array]]


def enclosed(function: Function, backend: str | None, *operands: jax.Array) -> list[jax.Array]:
    """Calls a function, which may close over no tracer, as such an op."""
    operands = tuple(private.match_varying_axes(*operands))
    return primitive.bind(*operands, jaxpr=jax.make_jaxpr(function)(*operands), backend=backend)


def _function(jaxpr: Jaxpr) -> Function:
    return functools.partial(jaxprs.evaluate, jaxpr)


def _of_some(function: Function, operands: Sequence[jax.Array], places: Sequence[int]) -> Function:
    """The function of the operands in these places, with the others fixed."""
    return lambda *some: function(
        *(dict(enumerate(operands)) | dict(zip(places, some, strict=True))).values()
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _differentiable(
    jaxpr: Jaxpr, backend: str | None, moving: Sequence[int], *operands: jax.Array
) -> list[jax.Array]:
    return primitive.bind(*operands, jaxpr=jaxpr, backend=backend)


def _forward(
    jaxpr: Jaxpr, backend: str | None, moving: Sequence[int], *operands: jax.Array
) -> tuple[list[jax.Array], Sequence[jax.Array]]:
    return primitive.bind(*operands, jaxpr=jaxpr, backend=backend), operands


def _backward(
    jaxpr: Jaxpr,
    backend: str | None,
    moving: Sequence[int],
    operands: Sequence[jax.Array],
    cotangents: Sequence[jax.Array],
) -> tuple[jax.Array | None, ...]:
    def gradients(*given: jax.Array) -> Sequence[jax.Array]:
        own, cotangents = given[: len(operands)], given[len(operands) :]
        return jax.vjp(_of_some(_function(jaxpr), own, moving), *(own[i] for i in moving))[1](
            list(cotangents)
        )

    found = dict(zip(moving, enclosed(gradients, backend, *operands, *cotangents), strict=True))
    return tuple(map(found.get, range(len(operands))))


_differentiable.defvjp(_forward, _backward)


def _jvp(
    operands: Sequence[jax.Array],
    changes: Sequence[Any],
    *,
    jaxpr: Jaxpr,
    backend: str | None,
    is_reverse: bool = False,
) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
    """Where JAX transposes a JVP instead of asking for reverse mode, a checkpoint saves the same memory."""
    moving = tuple(
        i
        for i, change in enumerate(changes)
        if not isinstance(change, ad.Zero) and dtypes.is_inexact(operands[i].dtype)
    )
    function: Function = functools.partial(_differentiable, jaxpr, backend, moving)
    if not is_reverse:
        function = (
            _function(jaxpr)
            if backend == "xla"
            else fused.marked(jax.checkpoint(_function(jaxpr), prevent_cse=False))
        )
    primals, tangents = ([each[i] for i in moving] for each in (operands, changes))
    return jax.jvp(_of_some(function, operands, moving), primals, tangents)


def _transpose(
    cotangents: Sequence[Any], *operands: Any, jaxpr: Jaxpr, backend: str | None
) -> tuple[jax.Array | None, ...]:
    """Where the op is linear in some operands, its gradient is the same at any value of those."""
    linear = tuple(i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand))
    known = [
        ad.zeros_like_aval(operand.aval) if i in linear else operand for i, operand in enumerate(operands)
    ]
    return _backward(jaxpr, backend, linear, known, list(map(ad.instantiate_zeros, cotangents)))


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, jaxpr: Jaxpr, backend: str | None
) -> object:
    results = enclosed(jax.vmap(_function(jaxpr), tuple(axes)), backend, *operands)
    return results, [0] * len(results)


def _lower(
    lowering: mlir.LoweringRuleContext, *operands: ir.Value, jaxpr: Jaxpr, backend: str | None
) -> Sequence[ir.Value]:
    if backend == "cpu" and not lowerings.is_only_for_cpu(lowering):
        raise SetupError("backend='cpu' needs a program that is compiled for the CPU of this process alone")
    if backend == "interpret":
        return jit.lowered(lowering, operands, {"jaxpr": jaxpr}, fused.interpret)
    function = _function(jaxpr) if backend == "xla" else fused.marked(_function(jaxpr))
    return mlir.lower_fun(function)(lowering, *operands)


primitive = core.Primitive(jaxprs.ENCLOSED)
primitive.multiple_results = True
primitive.def_impl(functools.partial(private.apply_primitive, primitive))
primitive.def_abstract_eval(lambda *_, jaxpr, backend: jaxprs.avals(jaxprs.opened(jaxpr)[0].outvars))
batching.primitive_batchers[primitive] = _batch
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
rules.register_linearization(primitive)
mlir.register_lowering(primitive, _lower)
interpreters.register(primitive, lambda *operands, jaxpr, backend: list(_function(jaxpr)(*operands)))
rules.register_checkify_rule(
    primitive, lambda checks, *operands, jaxpr, backend: checks.run(jaxpr, *operands)
)
