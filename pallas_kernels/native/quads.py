"""Vectors of 32-bit words that hold four bytes each, the first in the lowest bits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.native.primitives import define
from pallas_kernels.planning.instructions import Instruction

SEGMENT_WORDS = 4  # Shuffles are cheap within 128 bits.


def add_bytes(instruction: Instruction, sums: jax.Array, codes: jax.Array, rounded: jax.Array) -> jax.Array:
    """Adds to each lane's sum the four products of its `codes` and `rounded`. Either may be one word for all.

    The sums start from zeros, and are in the instruction's own form until `byte_sums` has had them. If that
    form is int32, they may start from anything.
    """
    return _add_bytes.bind(sums, codes, rounded, instruction=instruction)


def byte_sums(instruction: Instruction, sums: jax.Array) -> jax.Array:
    """The int32 value of each sum that `add_bytes` gave."""
    return _byte_sums.bind(sums, instruction=instruction)


def interleave(first: jax.Array, second: jax.Array, bits: int) -> list[jax.Array]:
    """Alternates elements of 8 or 16 `bits`: those of each segment's lower half, and those of its upper."""
    return [_interleave.bind(first, second, bits=bits, half=half) for half in (0, 1)]


def interleaving(words: int, bits: int, half: int) -> list[int]:
    """Which element of the two vectors, laid end to end, each place of the result takes."""
    return (
        np.arange(2 * words * 32 // bits)
        .reshape(2, -1, 2, SEGMENT_WORDS * 16 // bits)[:, :, half]
        .transpose(1, 2, 0)
        .ravel()
        .tolist()
    )


def _added(sums: jax.Array, codes: jax.Array, rounded: jax.Array, *, instruction: Instruction) -> jax.Array:
    left = lax.bitcast_convert_type(codes, np.int8 if instruction.operands == "int8" else np.uint8)
    right = lax.bitcast_convert_type(rounded, np.int8)
    return sums + (left.astype(np.int32) * right.astype(np.int32)).sum(-1, np.int32)


def _interleaved(first: jax.Array, second: jax.Array, *, bits: int, half: int) -> jax.Array:
    elements = lax.bitcast_convert_type(jnp.concatenate([first, second]), np.dtype(f"int{bits}")).ravel()
    chosen = elements[np.array(interleaving(len(first), bits, half))]
    return lax.bitcast_convert_type(chosen.reshape(len(first), -1), np.int32)


_add_bytes = define("add_bytes", _added)
_byte_sums = define("byte_sums", lambda sums, *, instruction: sums)
_interleave = define("interleave", _interleaved)
