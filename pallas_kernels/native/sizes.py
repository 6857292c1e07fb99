"""Sizes that a kernel gets when it runs, from a vector of int32s that is its first operand.

The first of them is the threads that are worth waking.
"""

from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

# In the shapes and the grid of a traced `pallas_call`, this stands for an extent that is one of the sizes.
# It is too large for any value, so a kernel that takes it for the real extent is refused.
BOUND = 2**31 - 1


def size(slot: int) -> jax.Array:
    """One of the sizes, in a kernel or an index map."""
    return _size.bind(slot=slot)


_SCALAR = jax.core.ShapedArray((), np.int32)
_size = core.Primitive("size")
_size.def_abstract_eval(lambda slot: _SCALAR)


class Results(NamedTuple):
    """The result of a call that each output lies in. So many operands after the inputs are `aliased`."""

    numbers: tuple[int, ...]
    aliased: int
