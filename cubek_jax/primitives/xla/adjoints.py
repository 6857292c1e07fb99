"""Adjoints from JAX's own transposes."""

from collections.abc import Callable, Sequence

import jax


def adjoint(
    function: Callable[[jax.Array], jax.Array], shape: Sequence[int], cotangent: jax.Array
) -> jax.Array:
    """Applies to `cotangent` the adjoint of a linear function of an array of `shape`."""
    return jax.linear_transpose(function, jax.ShapeDtypeStruct(shape, cotangent.dtype))(cotangent)[0]
