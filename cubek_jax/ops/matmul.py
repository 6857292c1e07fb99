"""`matmul`. Its `custom_vjp` is in `products.py`, and its kernels in `pallas_kernels/*/matmul/`."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from cubek_jax.ops import arguments, eager, products
from cubek_jax.ops.quantized_array import QuantizedArray
from pallas_kernels.problems.product import Form


@eager.cached("a", "b", "bias")
def matmul(
    a: ArrayLike | QuantizedArray,
    b: ArrayLike | QuantizedArray,
    bias: ArrayLike | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    epilogue: Callable[[jax.Array], jax.Array] | None = None,
    precision: lax.PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    backend: str | None = None,
    blueprint: products.Blueprints = None,
    activations: DTypeLike | None = None,
) -> jax.Array:
    """`epilogue(a @ b + bias)`, broadcasting as `jnp.matmul` does. No broadcast or transpose is copied.

    Args:
      a: `[*batch, M, K]` or `[K]`. Either operand, or both, may be a `QuantizedArray`.
      b: `[*batch, K, N]` or `[K]`.
      bias: `[N]`.
      transpose_a: whether `a` is `[*batch, K, M]`. A vector is its own transpose.
      transpose_b: whether `b` is `[*batch, N, K]`.
      epilogue: an elementwise function, applied inside the kernel before the result is rounded.
      precision: as in lax. On CPU, f32 is full f32 unless this is a dot algorithm of bf16.
      out_dtype: the result's dtype. By default the operands' promotion, or int32 for int8 and uint8.
      backend: "cpu", "hopper", "interpret" or "xla"; by default the best for the platform.
      blueprint: a `Blueprint` for the forward pass, or a dict by "forward", "lhs_grad" and "rhs_grad".
      activations: "int8" allows floats that meet integer codes to be rounded to bytes, where that is faster.
        Gradients are those of the unrounded product.

    Example:
      >>> ck.matmul(jnp.ones((8, 2, 3)), jnp.ones((5, 3)), transpose_b=True).shape
      (8, 2, 5)
    """
    a = a if isinstance(a, QuantizedArray) else arguments.array("a", a)
    b = b if isinstance(b, QuantizedArray) else arguments.array("b", b)
    if not a.ndim or not b.ndim:
        raise ValueError(
            f"a and b must have at least one axis, not shapes {a.shape} and {b.shape}; use a * b"
        )
    form = Form(
        transpose_x=bool(transpose_a) and a.ndim > 1,
        transpose_w=bool(transpose_b) or b.ndim == 1,
        activations=arguments.activations(activations),
    )
    left, right = (x.shape if x.ndim > 1 else (1, *x.shape) for x in (a, b))
    (m, k), (depth, n) = left[-2:][form.order("x")], right[-2:][form.order("w")]
    if k != depth:
        raise ValueError(
            f"a of shape {a.shape} has K={k}, but b of shape {b.shape} has K={depth}, with "
            f"transpose_a={transpose_a} and transpose_b={transpose_b}; they must be equal"
        )
    try:
        batch = jnp.broadcast_shapes(left[:-2], right[:-2])
    except (ValueError, TypeError):
        raise ValueError(f"the batch axes of a {a.shape} and b {b.shape} must be equal or 1") from None
    if isinstance(a, QuantizedArray) and a.is_transposed:
        a, form = a.mT, dataclasses.replace(form, transpose_x=not form.transpose_x)
    if isinstance(b, QuantizedArray) and b.is_transposed:
        b, form = b.mT, dataclasses.replace(form, transpose_w=not form.transpose_w)
    return products.apply(
        "matmul",
        form,
        {"x": a, "w": b},
        (*batch, *(size for size, x in ((m, a), (n, b)) if x.ndim > 1)),
        bias=bias,
        channels=n,
        epilogue=epilogue,
        precision=precision,
        out_dtype=out_dtype,
        backend=backend,
        blueprint=blueprint,
    )


QuantizedArray.__matmul__ = lambda a, b: matmul(a, b)
QuantizedArray.__rmatmul__ = lambda b, a: matmul(a, b)
