"""JAX's two policies for `jax.checkpoint` that save products, extended to the passes that compute them."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend import core

from cubek_jax.primitives.base import Bound
from pallas_kernels.problems import Product
from pallas_kernels.support import jaxprs
from pallas_kernels.support.jaxprs import Aval


def dots_saveable(primitive: core.Primitive, *avals: Aval, **params: object) -> bool:
    """A `jax.checkpoint` policy that saves the result of every matmul and convolution, ours or lax's.

    Example:
      >>> layer = jax.checkpoint(lambda x, w: jnp.tanh(ck.conv(x, w)), policy=ck.dots_saveable)
    """
    if primitive.name == jaxprs.CHOICE:
        return _saves_any(dots_saveable, params)
    if bound := Bound.among(params):
        return isinstance(bound.problem(avals), Product)
    return jax.checkpoint_policies.dots_saveable(primitive, *avals, **params)


def dots_with_no_batch_dims_saveable(primitive: core.Primitive, *avals: Aval, **params: object) -> bool:
    """A `jax.checkpoint` policy that saves each matmul, ours or lax's, whose operands share no batch axis."""
    if primitive.name == jaxprs.CHOICE:
        return _saves_any(dots_with_no_batch_dims_saveable, params)
    if bound := Bound.among(params):
        if not isinstance(problem := bound.problem(avals), Product) or problem.form.windows:
            return False
        return all(
            1 in sizes for sizes in zip(*(factor.shape[:-2] for factor in problem.factors), strict=True)
        )
    return jax.checkpoint_policies.dots_with_no_batch_dims_saveable(primitive, *avals, **params)


def _saves_any(policy: Callable[..., bool], params: Mapping[str, Any]) -> bool:
    """Whether `policy` saves any of the passes in a choice between them and an op of lax."""
    passes = jaxprs.walk(params["jaxpr"])
    return any(policy(each.primitive, *jaxprs.avals(each.invars), **each.params) for each in passes)
