"""`accelerate`: one pass over a function's primitives, with a table of rules.

The pass is a trace with no tracers, so it sees the function as it runs and leaves its arguments, its Python
control flow and its side effects alone. The jaxprs that primitives hold are run through it once each.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax
from jax.extend import core
from jax.extend.core import primitives
from jax.typing import DTypeLike

from cubek_jax.ops.conv import checked_liberties
from cubek_jax.primitives import sharding
from cubek_jax.primitives.base import Bound
from cubek_jax.primitives.choice import Choice
from cubek_jax.primitives.liberties import NONE, Liberties
from cubek_jax.programs import checkpoint, forwarding, gains, lax_rules, marking, wrapping
from cubek_jax.programs.forwarding import ForwardingTrace, Parameters
from cubek_jax.programs.lax_rules import RULES, Rule
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import jits, private, traces
from pallas_kernels.support.jaxprs import Aval, Jaxpr
from pallas_kernels.support.parameters import unknown

Function = TypeVar("Function", bound=Callable[..., object])

# The primitives whose jaxprs are ordinary programs, unlike a Pallas kernel's or a reduction's. A custom
# derivative comes to the trace as functions.
_PROGRAMS = jaxprs.PLAIN_CALLS | {
    *("scan", "while", "cond", "remat2", "remat_opt"),
    *("custom_linear_solve", "custom_vmap_call", "linear_call"),
}
_POLICIES = {
    jax.checkpoint_policies.dots_saveable: checkpoint.dots_saveable,
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable: checkpoint.dots_with_no_batch_dims_saveable,
}


def accelerate(fn: Function, *, algorithm: str = "direct", activations: DTypeLike | None = None) -> Function:
    """`fn`, with lax's convolutions, max and sum pools and matmuls on these kernels wherever that is faster.

    Each `jit` and loop inside it is also fused, as by `ck.jit`.

    It reaches into `jit`, control flow, `checkpoint`, `shard_map` and custom derivatives, and composes with
    every transformation, forward mode included. Results are lax's, up to the order of each sum.

    Args:
      fn: any callable, such as a loss function or a Flax or Equinox module. Its arguments reach it unchanged.
        A module stays a module of its library, shares its parameters and state with `fn`, and has its public
        methods accelerated too.
      algorithm: "winograd" allows that for every convolution which it makes faster, as in `conv`.
      activations: "int8" allows floats that meet integer codes to be rounded to bytes, as in `jit`.

    Example:
      >>> def layer(x, w):
      ...     return jax.lax.conv(x, w, (1, 1), "SAME")
      >>> ck.explain(ck.accelerate(layer), jnp.ones((2, 3, 8, 8)), jnp.ones((16, 3, 3, 3)))[0].op
      'conv'
    """
    if not callable(fn):
        raise TypeError(f"accelerate takes a function or a callable model, not {fn!r}")
    return wrapping.wrap(_decorator(checked_liberties(algorithm, activations)), fn)


@functools.cache
def _decorator(liberties: Liberties) -> wrapping.Decorator:
    public = accelerate if liberties == NONE else functools.partial(accelerate, **liberties._asdict())
    return wrapping.Decorator(public, _allowing(_Fusing, liberties).call)


def accelerated(
    *, algorithm: str = "direct", activations: DTypeLike | None = None
) -> contextlib.AbstractContextManager[None]:
    """Turns each `jax.jit` called in the block into a `ck.jit`, for code whose `jit` belongs to a framework.

    It holds for the current thread, and nests. Ops outside any `jit` are treated as under `accelerate`. A
    `jit` that is only lowered inside is not called, and so stays as it is: lower `ck.jit(fn)` instead.
    `algorithm` and `activations` are `accelerate`'s.

    Example:
      >>> layer = jax.jit(lambda x, w: jax.nn.relu(jax.lax.conv(x, w, (1, 1), "SAME")))
      >>> with ck.accelerated():
      ...     layer(jnp.ones((2, 8, 16, 16)), jnp.ones((16, 8, 3, 3))).max()
      Array(72., dtype=float32)
    """
    return _allowing(_Marking, checked_liberties(algorithm, activations)).current()


def each_pass(fn: Function, liberties: Liberties) -> Function:
    """`accelerate`, without fusing."""
    return cast(Function, wrapping.function(_allowing(_Accelerating, liberties).call, fn))


def drop_in(fn: Function, module: str) -> Function:
    """Wraps a function of lax so that its primitive runs on these kernels, whether or not that is faster."""
    replacement = wrapping.function(_Replacing.call, fn)
    replacement.__module__ = module
    return cast(Function, replacement)


class _Replacing(ForwardingTrace):
    """The trace of `drop_in`: every primitive that has a rule becomes a pass."""

    def process(
        self, primitive: core.Primitive, operands: Sequence[jax.Array], parameters: Parameters
    ) -> object:
        if primitive not in RULES:
            return primitive.bind(*operands, **parameters)
        if private.is_eager():
            return _in_one_dispatch(type(self), primitive, tuple(parameters.items()), *operands)
        return self.replace(primitive, operands, parameters)

    @classmethod
    def replace(
        cls, primitive: core.Primitive, operands: Sequence[jax.Array], parameters: Parameters
    ) -> object:
        avals = list(map(jax.typeof, operands))
        result, _ = primitive.abstract_eval(*avals, **parameters)
        if not (rule := cls.rule(primitive, result, avals, parameters)):
            return primitive.bind(*operands, **parameters)
        try:
            if name := unknown(primitive.name, parameters):
                raise lax_rules.NotCovered(f"the kernels do not know its {name}")
            return _replaced(primitive, rule, result, operands, parameters)
        except lax_rules.NotCovered as reason:
            with lax_rules.leaving(str(reason)):
                return primitive.bind(*operands, **parameters)

    @classmethod
    def rule(
        cls, primitive: core.Primitive, result: Aval, avals: Sequence[Aval], parameters: Parameters
    ) -> Rule | None:
        return RULES[primitive]


class _Accelerating(_Replacing):
    """The trace of `each_pass`: replaces only the primitives that gain, in nested programs too."""

    liberties = NONE

    @property
    def allowed(self) -> Liberties:
        return self.liberties.unrounded if traces.is_derivative() else self.liberties

    def process(
        self, primitive: core.Primitive, operands: Sequence[jax.Array], parameters: Parameters
    ) -> object:
        if primitive.name in _PROGRAMS:
            parameters = self.program(primitive, parameters)
        elif bound := Bound.among(parameters):
            parameters = {"bound": dataclasses.replace(bound, options=bound.options.allowing(self.allowed))}
        return super().process(primitive, operands, parameters)

    def program(self, primitive: core.Primitive, parameters: Parameters) -> Parameters:
        for theirs, ours in _POLICIES.items():
            if parameters.get("policy") is theirs:
                parameters = {**parameters, "policy": ours}
        return forwarding.with_jaxprs(parameters, lambda jaxpr: _rewritten(jaxpr, self.allowed) or jaxpr)

    @classmethod
    def rule(
        cls, primitive: core.Primitive, result: Aval, avals: Sequence[Aval], parameters: Parameters
    ) -> Rule | None:
        is_dot = primitive is primitives.dot_general_p
        if not _has_plain_sizes([*avals, result]):
            return None if is_dot else RULES[primitive]  # It goes on, to be listed as not covered.
        op = gains.Op(primitive, tuple(parameters.items()), tuple(avals), result)
        if gains.is_weight_gradient(op) or not gains.gains(op, is_fused=False):
            return None
        return (
            _conv_rule(cls.liberties.algorithm)
            if primitive is primitives.conv_general_dilated_p
            else RULES[primitive]
        )


class _Fusing(_Accelerating):
    """The trace of `accelerate`: also marks nested programs, so that they are fused on a CPU."""

    def program(self, primitive: core.Primitive, parameters: Parameters) -> Parameters:
        parameters = super().program(primitive, parameters)
        return (
            marking.with_marked_bodies(primitive, parameters, self.allowed)
            if _is_model(parameters)
            else parameters
        )


class _Marking(_Accelerating):
    """The trace of `accelerated`: only marks a `jit`, as `ck.jit` does. Fusion then finds its passes."""

    def program(self, primitive: core.Primitive, parameters: Parameters) -> Parameters:
        is_marked = primitive.name == "jit" and _is_model(parameters)
        return (
            marking.with_marked_bodies(primitive, parameters, self.allowed)
            if is_marked
            else super().program(primitive, parameters)
        )


@functools.cache
def _allowing(trace: type[_Accelerating], liberties: Liberties) -> type[_Accelerating]:
    """A subclass of `trace` that allows `liberties`. `jit` tells these traces apart by their class."""
    return type(trace.__name__, (trace,), {"liberties": liberties})


@functools.cache
def _conv_rule(algorithm: str) -> Rule:
    return functools.partial(lax_rules.conv, algorithm=algorithm)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _in_one_dispatch(
    trace: type[_Replacing],
    primitive: core.Primitive,
    parameters: tuple[tuple[str, object], ...],
    *operands: jax.Array,
) -> object:
    """Jits the replacement of a primitive that is called eagerly, so its rule is chosen once per type."""
    return trace.replace(primitive, operands, dict(parameters))


def _is_model(parameters: Parameters) -> bool:
    """Whether a primitive holds a large product or pool. Fusing `jnp.var` alone would hide it from XLA."""
    bodies = () if jits.is_inlined(parameters) else core.jaxprs_in_params(parameters)
    return any(_has_passes(body) for body in bodies)


@private.weakref_lru_cache
def _has_passes(jaxpr: Jaxpr) -> bool:
    found = (equation.primitive for equation in jaxprs.walk(jaxpr))
    has_passes = any(primitive in RULES or primitive.name.startswith("cubek_") for primitive in found)
    return has_passes and marking.is_large(jaxpr)


def _has_plain_sizes(avals: Sequence[Aval]) -> bool:
    return not any(jax.export.is_symbolic_dim(size) or size == 0 for aval in avals for size in aval.shape)


def _replaced(
    primitive: core.Primitive, rule: Rule, result: Aval, operands: Sequence[jax.Array], parameters: Parameters
) -> jax.Array:
    avals = [*map(jax.typeof, operands), result]
    if not _has_plain_sizes(avals):
        raise lax_rules.NotCovered("a size is zero or symbolic")
    if any(aval.sharding.spec.unreduced or aval.sharding.spec.reduced for aval in avals):
        raise lax_rules.NotCovered("a sharding is unreduced or reduced")
    return _choice(primitive, rule, result, tuple(parameters.items()), *avals[:-1]).bind(*operands)[0]


@private.weakref_lru_cache
def _choice(
    primitive: core.Primitive,
    rule: Rule,
    result: Aval,
    parameters: tuple[tuple[str, object], ...],
    *avals: Aval,
) -> Choice:
    @traces.own_settings()
    def ours(*operands: jax.Array) -> list[jax.Array]:
        """Runs the rule, and gives the result lax's exact type, with its sharding and weak type."""
        y = sharding.reshaping_freely(functools.partial(rule, result, dict(parameters)), result, *operands)
        return [traces.weakly_typed(y) if result.weak_type else y]

    def theirs(*operands: jax.Array) -> list[jax.Array]:
        return [primitive.bind(*operands, **dict(parameters))]

    return Choice.of(primitive.name, ours, theirs, avals, lax_rules.LINEAR_OPERANDS[primitive])


@private.weakref_lru_cache
def _rewritten(jaxpr: Jaxpr, liberties: Liberties) -> Jaxpr | None:
    """`jaxpr` under `each_pass`, or None if nothing changes. Cached, so `jit` finds what it compiled."""
    return (
        forwarding.retraced(jaxpr, functools.partial(each_pass, liberties=liberties))
        if _may_change(jaxpr)
        else None
    )


def _may_change(jaxpr: Jaxpr) -> bool:
    """Whether it has a replaceable op, a pass, or a custom derivative, which may hide a convolution."""
    found = (equation.primitive for equation in jaxprs.walk(jaxpr))
    return any(primitive in RULES or primitive.name.startswith(("custom_", "cubek_")) for primitive in found)
