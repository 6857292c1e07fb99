"""Registers a primitive with those of JAX's interpreters that have no public table."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_kernels.support.compat.private import (
    ad,
    checkify,
    core,
)


def register_linearization(primitive: core.Primitive) -> None:
    """Linearizes by the primitive's JVP rule, and passes that rule `is_reverse=True` under `jax.vjp`."""

    def rule(is_vjp: bool, nonzeros: Sequence[bool], *primals: jax.Array, **params: object) -> object:
        return ad.fallback_linearize_rule(primitive, is_vjp, nonzeros, *primals, is_reverse=is_vjp, **params)

    ad.primitive_linearizations[primitive] = rule


@dataclasses.dataclass
class Checks:
    """What checkify has found, while it interprets one primitive. From 0.11 it passes a context along."""

    primitive: core.Primitive
    context: Sequence[Any]
    error: checkify.Error
    enabled: frozenset[Any]

    def look_for_nans(self, x: jax.Array) -> None:
        self.error = checkify.check_nans(*[self.primitive, *self.context, self.error, self.enabled, [x]])

    def look_into(self, function: Callable[[jax.Array], jax.Array], x: jax.Array) -> None:
        self.run(jax.make_jaxpr(function)(x), x)

    def run(self, jaxpr: Any, *operands: jax.Array) -> list[jax.Array]:
        arguments: list[Any] = [*self.context, jaxpr, self.enabled, self.error, *operands]
        self.error, results = checkify.checkify_jaxpr(*arguments)
        return results


def register_checkify_rule(primitive: core.Primitive, rule: Callable[..., object]) -> None:
    """Registers a checkify rule, which takes `Checks`, the operands and the parameters, and gives results."""
    first = 3 if hasattr(checkify, "CheckifyContext") else 2

    def adapted(*arguments: Any, **params: object) -> tuple[checkify.Error, object]:
        *context, error, enabled = arguments[:first]
        checks = Checks(primitive, context, error, enabled)
        results = rule(checks, *arguments[first:], **params)
        return checks.error, results

    checkify.error_checks[primitive] = adapted


def pallas_cost_rules() -> dict[core.Primitive, Callable[..., object]]:
    from jax._src.pallas import cost_estimate

    return cost_estimate._cost_rules


def pallas_cost(function: Callable[..., object], *operands: jax.ShapeDtypeStruct) -> object:
    from jax._src.pallas import cost_estimate

    return cost_estimate.cost_estimate_jaxpr(jax.make_jaxpr(function)(*operands))
