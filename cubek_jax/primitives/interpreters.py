"""Rules for JAX's optional interpreters of primitives: jet, sparsify and the cost models.

None of them gains from a kernel, so a rule shows the interpreter the same work written in lax. A table is
filled only once the program imports its interpreter.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
from jax.extend import core

from pallas_kernels.problems import dtypes
from pallas_kernels.support import imports
from pallas_kernels.support.compat import rules
from pallas_kernels.support.jaxprs import Aval


class Context(Protocol):
    """What both cost models give a rule."""

    avals_in: Sequence[Aval]


def register(primitive: core.Primitive, in_lax: Callable[..., list[jax.Array]]) -> None:
    """Registers the rules. `in_lax` takes the primitive's operands and parameters, and computes in lax."""

    @imports.after("jax.experimental.jet")
    def _() -> None:
        from jax.experimental import jet

        jet.jet_rules[primitive] = functools.partial(_jet, in_lax)

    @imports.after("jax.experimental.roofline")
    def _() -> None:
        from jax.experimental import roofline

        @roofline.register_roofline(primitive)
        def _(context: Context, *_: object, **params: object) -> object:
            return roofline.roofline(functools.partial(in_lax, **params))(*_shapes(context.avals_in))[1]

    @imports.after("jax.experimental.pallas")
    def _() -> None:
        def cost(context: Context, **params: object) -> object:
            return rules.pallas_cost(functools.partial(in_lax, **params), *_shapes(context.avals_in))

        rules.pallas_cost_rules()[primitive] = cost

    @imports.after("jax.experimental.sparse")
    def _() -> None:
        from jax.experimental.sparse import transform

        def sparse(environment: object, *operands: object, **params: object) -> object:
            return transform.sparsify_raw(functools.partial(in_lax, **params))(environment, *operands)[0]

        transform.sparse_rules_bcoo[primitive] = transform.sparse_rules_bcsr[primitive] = sparse


def _shapes(avals: Sequence[Aval]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]


def _jet(
    in_lax: Callable[..., list[jax.Array]],
    primals: Sequence[jax.Array],
    series: Sequence[object],
    **params: object,
) -> object:
    """The jet rule. Integers are held constant: they have no series, and jet has no rule for indices."""
    from jax.experimental import jet

    moving = [i for i, x in enumerate(primals) if dtypes.is_inexact(x.dtype)]

    def function(*some: jax.Array) -> list[jax.Array]:
        return in_lax(*(dict(enumerate(primals)) | dict(zip(moving, some, strict=True))).values(), **params)

    return jet.jet2(function, [primals[i] for i in moving], [series[i] for i in moving])
