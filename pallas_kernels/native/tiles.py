"""The registers of a matrix unit: eight tiles, each of 16 rows of 16 words.

A kernel has them as a scratch array of `SHAPE`, which only these functions touch. With AMX that array lies
unused. Without it, and under the interpreter, it is where the tiles are.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jax.typing import ArrayLike

from pallas_kernels.native.primitives import define
from pallas_kernels.planning.instructions import Instruction
from pallas_kernels.support.compat.private import Slice

SHAPE = REGISTERS, ROWS, WORDS = 8, 16, 16
PRIMITIVES = ("clear_tile", "load_tile", "store_tile", "multiply_tiles")


def clear(tiles: Ref, number: int) -> None:
    tiles[np.int32(number)] = _clear.bind()


def load(tiles: Ref, number: int, ref: Ref, start: ArrayLike, stride: int, streams: bool = False) -> None:
    """Loads rows that lie `stride` apart in a flat ref. What `streams` is not worth keeping in L1."""
    tiles[np.int32(number)] = _load.bind(ref[_rows(ref, start, stride)], stride=stride, streams=streams)


def store(tiles: Ref, number: int, ref: Ref, start: ArrayLike, stride: int) -> None:
    """Stores a tile of sums as `load` would find it. What lies between its rows stays."""
    rows = _rows(ref, start, stride)
    ref[rows] = _store.bind(ref[rows], tiles[np.int32(number)], stride=stride)


def multiply(tiles: Ref, instruction: Instruction, sums: int, left: int, right: int) -> None:
    """Adds a product to a tile. Word `n` in row `k` of `right` meets word `k` of each row, for column `n`."""
    operands = (tiles[np.int32(number)] for number in (sums, left, right))
    tiles[np.int32(sums)] = _multiply.bind(*operands, instruction=instruction)


def _rows(ref: Ref, start: ArrayLike, stride: int) -> Slice:
    return Slice(start, (ROWS - 1) * stride + WORDS * 4 // ref.dtype.itemsize)  # type: ignore[arg-type]


def _places(dtype: np.dtype, stride: int) -> np.ndarray:
    return np.arange(ROWS)[:, None] * stride + np.arange(WORDS * 4 // dtype.itemsize)


def _loaded(values: jax.Array, *, stride: int, streams: bool) -> jax.Array:
    rows = values[_places(values.dtype, stride)]
    return lax.bitcast_convert_type(rows if rows.itemsize == 4 else rows.reshape(ROWS, WORDS, -1), np.int32)


def _stored(old: jax.Array, tile: jax.Array, *, stride: int) -> jax.Array:
    return old.at[_places(old.dtype, stride)].set(lax.bitcast_convert_type(tile, old.dtype))


def _multiplied(sums: jax.Array, *factors: jax.Array, instruction: Instruction) -> jax.Array:
    dtype = np.dtype(instruction.sums)
    left, right = (
        lax.bitcast_convert_type(tile, own).astype(dtype)
        for tile, own in zip(factors, instruction.factors, strict=True)
    )
    product = jnp.einsum("mkp,knp->mn", left, right, precision="highest")
    return lax.bitcast_convert_type(lax.bitcast_convert_type(sums, dtype) + product, np.int32)


def _tile(*_: object, **__: object) -> jax.core.ShapedArray:
    return jax.core.ShapedArray((ROWS, WORDS), np.int32)


_clear = define("clear_tile", lambda: jnp.zeros((ROWS, WORDS), np.int32), _tile)
_load = define("load_tile", _loaded, _tile)
_store = define("store_tile", _stored)
_multiply = define("multiply_tiles", _multiplied)
