"""Small integers that are packed into 32-bit words, as floats."""

import jax
import numpy as np
from jax import lax

from pallas_kernels.native.primitives import define


def top_field(words: jax.Array, bits: int, number: int) -> jax.Array:
    """Moves a field of 2, 4 or 8 `bits` to the top of each word, clears the rest, and converts to f32.

    Fields are numbered from the lowest bits. Shifting one down to its own value takes an instruction more.
    """
    return _top_field.bind(words, bits=bits, number=number)


def _interpreted(words: jax.Array, *, bits: int, number: int) -> jax.Array:
    shifted = lax.shift_left(words, np.int32(32 - bits * (number + 1)))
    return lax.bitwise_and(shifted, np.int32(-1 << 32 - bits)).astype(np.float32)


_top_field = define("top_field", _interpreted, lambda words, **_: words.update(dtype=np.dtype(np.float32)))
