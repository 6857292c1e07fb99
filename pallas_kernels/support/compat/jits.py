"""Reads and rebuilds what `jax.jit` returns."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from pallas_kernels.support.compat.private import (
    pjit,
    wraps,
)

Function = Callable[..., object]

# For `jit(inline=...)`: while tracing. From 0.12, True means while lowering.
INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def is_inlined(parameters: Mapping[str, object]) -> bool:
    """Whether these are the parameters of a `jit` that stands for one operation, such as `jnp.matmul`."""
    return parameters.get("inline") in (True, INLINE)


def is_jitted(function: object) -> bool:
    return type(function) is type(jax.numpy.matmul)


def jitted_again(jitted: Any, wrap: Callable[[Function], Function]) -> Function:
    """`jit(wrap(function), **options)`, for `jitted = jit(function, **options)`."""
    return pjit._cpp_pjit(wrap(jitted._fun), jitted._jit_info)


def standing_for(function: Function, jitted: Any) -> Function:
    """`jitted`, with the attributes of `function`. It keeps that alive, and so does each copy of it.

    An attribute could not: `functools.wraps` overwrites those, and `copy` and `pickle` drop them.
    """
    state = jitted.__getstate__()
    compile_and_call = state["cache_miss"]

    def cache_miss(*args: object, **kwargs: object) -> object:
        return compile_and_call(*args, **kwargs)

    cache_miss.__wrapped__ = function  # type: ignore[attr-defined]
    result = jitted.__new__(type(jitted))
    result.__setstate__(state | {"cache_miss": cache_miss})
    wraps(function)(result)
    result._fun, result._jit_info = jitted._fun, jitted._jit_info
    return result
