"""JAX's two policies for `jax.checkpoint` that save products, extended to the passes that compute them."""

from typing import Any

import jax

from cubek_jax._passes import ProductPass


def dots_saveable(primitive: Any, *avals: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that saves the result of every matmul and convolution, ours or lax's.

    Example:
      >>> layer = jax.checkpoint(lambda x, w: jnp.tanh(ck.conv(x, w)), policy=ck.dots_saveable)
    """
    options = params.get("options")
    if isinstance(options, ProductPass):
        return options.op != "sum_pool"
    return jax.checkpoint_policies.dots_saveable(primitive, *avals, **params)


def dots_with_no_batch_dims_saveable(primitive: Any, *avals: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that saves each matmul, ours or lax's, whose operands share no batch axis."""
    options = params.get("options")
    if isinstance(options, ProductPass):
        instances = zip(*(aval.shape[: len(options.summed)] for aval in avals[:2]), strict=True)
        return options.op == "matmul" and all(1 in sizes for sizes in instances)
    return jax.checkpoint_policies.dots_with_no_batch_dims_saveable(primitive, *avals, **params)
