"""The dtypes that kernels take, and those in which they sum."""

import jax.numpy as jnp
import numpy as np

FLOATS = tuple(map(np.dtype, (np.float32, np.float64, jnp.bfloat16, np.float16)))
INTEGERS = tuple(np.dtype(f"{kind}{size}") for size in (1, 2, 4, 8) for kind in "iu")
# The integers that products take. Wider ones would overflow the int32 sums at once.
BYTES = INTEGERS[:2]
BOOL, INT32, FLOAT32, BFLOAT16 = map(np.dtype, (bool, np.int32, np.float32, jnp.bfloat16))
NUMBERS = frozenset(FLOATS + INTEGERS)
IN_KERNELS = NUMBERS | {BOOL}  # All that a CPU kernel can hold.


def is_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_inexact(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def accumulator(*dtypes: np.dtype) -> np.dtype:
    """The dtype in which values of these dtypes are summed."""
    inexact = list(filter(is_inexact, dtypes))
    wide = [dtype for dtype in inexact or dtypes if dtype.itemsize >= 4]
    return np.result_type(*wide) if wide else FLOAT32 if inexact else INT32


def lowest(dtype: np.dtype) -> float:
    """The dtype's lowest value, which is the maximum of no elements."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min
    return -np.inf if np.isinf(dtype.type(-np.inf)) else float(jnp.finfo(dtype).min)
