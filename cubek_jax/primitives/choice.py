"""An op of lax together with the passes that stand for it. Lowering takes one of the two.

`accelerate` runs while tracing, before the platform is known, and so before differentiation too. Each
transformation therefore acts on both programs. Where no kernel takes the work, XLA gets just what lax wrote.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxlib.mlir import ir

from cubek_jax.primitives import dispatch, interpreters
from cubek_jax.primitives.base import Bound
from pallas_kernels.problems import dtypes
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import lowerings, private, rules
from pallas_kernels.support.jaxprs import Aval, Jaxpr

Function = Callable[..., Sequence[jax.Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class Lax:
    """lax's side of a choice. Its jaxpr is wrapped in this, so whatever walks a jaxpr sees only the passes.

    Attributes:
      linear: the operands in each of which it is linear; the others have no derivative. A max pool has none.
      origin: the passes before any transformation. They decide, so that an op and its derivatives agree.
    """

    jaxpr: Jaxpr
    name: str
    linear: tuple[int, ...]
    origin: Jaxpr

    def __repr__(self) -> str:
        return self.name


@dataclasses.dataclass(frozen=True)
class Choice:
    """The primitive's parameters."""

    jaxpr: Jaxpr
    lax: Lax

    @staticmethod
    def of(
        name: str, ours: Function, theirs: Function, avals: Sequence[Aval], linear: Sequence[int]
    ) -> "Choice":
        passes = _traced(ours, avals)
        return Choice(passes, Lax(_traced(theirs, avals), name, tuple(linear), passes))

    def bind(self, *operands: jax.Array) -> list[jax.Array]:
        return primitive.bind(*operands, jaxpr=self.jaxpr, lax=self.lax)

    def with_sides(
        self, ours: Function, theirs: Function, avals: Sequence[Aval], linear: Sequence[int]
    ) -> "Choice":
        other = dataclasses.replace(self.lax, jaxpr=_traced(theirs, avals), linear=tuple(linear))
        return Choice(_traced(ours, avals), other)

    @property
    def sides(self) -> list[Function]:
        return [functools.partial(jaxprs.evaluate, jaxpr) for jaxpr in (self.jaxpr, self.lax.jaxpr)]


def _traced(function: Function, avals: Sequence[Aval]) -> Jaxpr:
    return jax.make_jaxpr(function)(*avals)


def _types(arrays: Sequence[jax.Array]) -> tuple[Aval, ...]:
    return tuple(map(jax.typeof, arrays))


# Transformations. Each is cached, so that a call outside `jit` finds what the last one compiled.


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], **parameters: Any) -> object:
    results = _mapped(parameters["jaxpr"], parameters["lax"], _types(operands), tuple(axes)).bind(*operands)
    return results, [0] * len(results)


@private.weakref_lru_cache
def _mapped(jaxpr: Jaxpr, lax: Lax, avals: Sequence[Aval], axes: tuple[int | None, ...]) -> Choice:
    ours, theirs = (jax.vmap(side, axes) for side in Choice(jaxpr, lax).sides)
    return Choice(jaxpr, lax).with_sides(ours, theirs, avals, lax.linear)


def _jvp(operands: Sequence[jax.Array], changes: Sequence[Any], *, jaxpr: Jaxpr, lax: Lax) -> object:
    choice = Choice(jaxpr, lax)
    moving = [i for i in lax.linear or [0] if not isinstance(changes[i], ad.Zero)]
    if not (moving and dtypes.is_inexact(_results(lax)[0].dtype)):
        results, terms = choice.bind(*operands), []
    elif lax.linear:
        results = choice.bind(*operands)
        terms = [choice.bind(*operands[:i], changes[i], *operands[i + 1 :])[0] for i in moving]
    else:
        saving, tangent = _linearized(jaxpr, lax, *_types([*operands, *changes]))
        results = saving.bind(*operands)
        terms = tangent.bind(*changes, *operands, *results[1:])
    results = results[: len(_results(lax))]
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    return results, [functools.reduce(ad.add_jaxvals, terms), *zeros[1:]] if terms else zeros


@private.weakref_lru_cache
def _linearized(jaxpr: Jaxpr, lax: Lax, aval: Aval, change: Aval) -> tuple[Choice, Choice]:
    """Splits a max pool into the op, which saves its taps, and its tangent, for which lax reads `x`."""
    choice = Choice(jaxpr, lax)
    ours, theirs = choice.sides

    def saving(x: jax.Array) -> tuple[jax.Array, object]:
        return jax.linearize(lambda x: ours(x)[0], x)

    passes, shapes = jax.make_jaxpr(saving, return_shape=True)(aval)
    saved, structure = jaxprs.avals(jaxprs.opened(passes)[0].outvars[1:]), jax.tree.structure(shapes[1])

    def with_zeros(x: jax.Array) -> list[jax.Array]:
        return [theirs(x)[0], *map(_zeros, saved)]

    def our_tangent(change: jax.Array, x: jax.Array, *saved: jax.Array) -> list[jax.Array]:
        return [jax.tree.unflatten(structure, saved)(change)]

    def their_tangent(change: jax.Array, x: jax.Array, *_: jax.Array) -> list[jax.Array]:
        both = jax.make_jaxpr(lambda x, change: jax.jvp(theirs, [x], [change])[1][0])(x, change)
        body, constants = jaxprs.opened(both)
        return jax.core.eval_jaxpr(partial_eval.dce_jaxpr(body, [True], True)[0], constants, x, change)

    return (
        choice.with_sides(functools.partial(jaxprs.evaluate, passes), with_zeros, [aval], ()),
        choice.with_sides(our_tangent, their_tangent, [change, aval, *saved], [0]),
    )


def _zeros(aval: Aval) -> jax.Array:
    """Zeros of type `aval`, on its own mesh, since the passes may have made the mesh's axes automatic."""
    with jax.sharding.use_abstract_mesh(aval.sharding.mesh):
        return ad.zeros_like_aval(aval)


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: Jaxpr, lax: Lax) -> list[jax.Array | None]:
    gradients: list[jax.Array | None] = [None] * len(operands)
    if not isinstance(cotangent := cotangents[0], ad.Zero):
        (place,) = (i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand))
        given = [*operands[:place], cotangent, *operands[place + 1 :]]
        (gradients[place],) = _adjoint(jaxpr, lax, place, operands[place].aval, _types(given)).bind(*given)
    return gradients


@private.weakref_lru_cache
def _adjoint(jaxpr: Jaxpr, lax: Lax, place: int, unknown: Aval, avals: Sequence[Aval]) -> Choice:
    """Transposes both sides in the operand at `place`. The cotangent takes that operand's place."""

    def adjoint(side: Function, *given: jax.Array) -> Sequence[jax.Array]:
        def linear(operand: jax.Array) -> jax.Array:
            return side(*given[:place], operand, *given[place + 1 :])[0]

        return jax.linear_transpose(linear, unknown)(given[place])

    ours, theirs = (functools.partial(adjoint, side) for side in Choice(jaxpr, lax).sides)
    return Choice(jaxpr, lax).with_sides(ours, theirs, avals, lax.linear)


# Lowering, and the other interpreters.


def _results(lax: Lax) -> list[Aval]:
    return jaxprs.avals(jaxprs.opened(lax.jaxpr)[0].outvars)


def _lower(
    platform: str | None, lowering: mlir.LoweringRuleContext, *operands: ir.Value, jaxpr: Jaxpr, lax: Lax
) -> Sequence[ir.Value]:
    if platform == "cuda" and dispatch.MEASURED:
        passes = ((Bound.among(each.params), each.invars) for each in jaxprs.walk(lax.origin))
        is_taken = any(bound.plan(jaxprs.avals(atoms), platform).routine for bound, atoms in passes if bound)
    else:
        is_taken = platform == "cpu" and not lowerings.is_for_export(lowering)
    return mlir.lower_fun(functools.partial(jaxprs.evaluate, jaxpr if is_taken else lax.jaxpr))(
        lowering, *operands
    )


def _checkify(checks: rules.Checks, *operands: jax.Array, jaxpr: Jaxpr, lax: Lax) -> list[jax.Array]:
    if lax.name.startswith(("reduce_window_max", "select_and")):  # These add nothing up.
        return Choice(jaxpr, lax).bind(*operands)
    return checks.run(jaxpr, *operands)


primitive = core.Primitive(jaxprs.CHOICE)
primitive.multiple_results = True
primitive.def_impl(functools.partial(private.apply_primitive, primitive))
primitive.def_abstract_eval(lambda *_, jaxpr, lax: _results(lax))
batching.primitive_batchers[primitive] = _batch
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
for _platform in ("cpu", "cuda", None):
    mlir.register_lowering(primitive, functools.partial(_lower, _platform), platform=_platform)
interpreters.register(primitive, lambda *operands, jaxpr, lax: jaxprs.evaluate(lax.jaxpr, *operands))
rules.register_checkify_rule(primitive, _checkify)
