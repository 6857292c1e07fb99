"""`attention`: JAX's own definition, as an op that is always fused into chains."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cubek_jax.ops import arguments, eager
from cubek_jax.primitives import fused
from cubek_jax.programs import enclosing
from pallas_kernels.errors import SetupError
from pallas_kernels.problems import dtypes


@eager.cached("query", "key", "value", "bias", "mask", "query_seq_lengths", "key_value_seq_lengths")
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    return_residual: bool = False,
    backend: str | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`jax.nn.dot_product_attention`, in memory that grows with the length and not with its square.

    That holds for its gradients too, and under `jax.jit`. Whole blocks of keys that are masked are skipped.

    Args:
      query: `[batch, queries, heads, depth]`. Here and below, the batch may be left out.
      key: `[batch, keys, key heads, depth]`. Each key head serves `heads / key heads` heads in a row.
      value: the same.
      bias: added to the logits. It broadcasts to `[batch, heads, queries, keys]`.
      mask: booleans of such a shape, true where a query may see a key.
      scale: the factor of the logits; by default `1 / sqrt(depth)`.
      is_causal: whether query `i` sees only the keys up to `i`.
      query_seq_lengths: `[batch]` int32s. The results of later queries are zeros.
      key_value_seq_lengths: `[batch]` int32s. Later keys are masked.
      local_window_size: how many keys a query sees before and after its own place, or one number for both.
      return_residual: whether to give the logits' logsumexp too, as `[batch, queries, heads]`.
      backend: "cpu", "interpret" or "xla"; by default the best for the platform.

    Example:
      >>> query, key = jnp.ones((2, 100, 6, 32)), jnp.ones((2, 120, 2, 32))
      >>> ck.attention(query, key, key, is_causal=True).shape
      (2, 100, 6, 32)
    """
    if arguments.backend(backend) == "hopper":
        raise SetupError("attention cannot run on backend='hopper': there is no Hopper kernel for it")
    given = {
        "query": query,
        "key": key,
        "value": value,
        "bias": bias,
        "mask": mask,
        "query_seq_lengths": query_seq_lengths,
        "key_value_seq_lengths": key_value_seq_lengths,
    }
    arrays = {name: arguments.array(name, array) for name, array in given.items() if array is not None}
    if not dtypes.is_float(arrays["query"].dtype):
        raise TypeError(f"attention takes floats, not a query of {arrays['query'].dtype}")
    left, right = (
        local_window_size if isinstance(local_window_size, tuple | list) else [local_window_size] * 2
    )
    numbers = {"scale": scale, "left": left, "right": right}
    arrays |= {name: number for name, number in numbers.items() if isinstance(number, jax.Array)}
    # For f16, JAX asks for a dot algorithm that a CPU lacks. It means these sums of exact products.
    is_half = all(arrays[name].dtype == jnp.float16 for name in ("query", "key", "value"))

    @jax.named_scope(fused.ALWAYS_CHAINED)
    def attend(*operands: jax.Array) -> Sequence[jax.Array]:
        own: dict[str, Any] = numbers | dict(zip(arrays, operands, strict=True))
        own |= {name: own[name].astype(jnp.float32) for name in ("query", "key", "value") if is_half}
        window = own.pop("left"), own.pop("right")
        own |= {
            "local_window_size": None if local_window_size is None else window,
            "return_residual": return_residual,
        }
        results = jax.tree.leaves(jax.nn.dot_product_attention(**own, is_causal=is_causal))
        return [result.astype(jnp.float16) if is_half else result for result in results]

    result, *residual = enclosing.enclosed(attend, backend, *arrays.values())
    return (result, residual[0]) if residual else result
