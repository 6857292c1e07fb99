"""The micro-kernel: one step along k for a partition of accumulators, which never leave their registers.

for each tile along the partition's longer side:    loaded once, and dropped
  for each tile along its shorter side:             loaded once, and held
    multiply and add
"""

import functools
import itertools
from collections.abc import Callable

import jax
from jax import lax

from pallas_kernels import native

Tiles = list[list[jax.Array]]  # One vector for each row and column of the partition.


def multiply(
    sums: Tiles,
    left: Callable[[int, int], jax.Array],
    right: Callable[[int], jax.Array],
    *,
    shares_columns: bool,
    loads_ahead: bool,
) -> Tiles:
    """Adds `left(i, j) * right(j)` to each `sums[i][j]`. Each tile is loaded just before its first use.

    Args:
      sums: the accumulators.
      left: loads a scalar or a vector.
      right: loads a vector, or `[lanes, parts]` for a dot-product instruction.
      shares_columns: whether `left` depends on `j`.
      loads_ahead: whether each right-hand tile is loaded one column early.
    """
    left, right = functools.cache(left), functools.cache(right)
    rows, columns = len(sums), len(sums[0])
    order = list(itertools.product(range(rows), range(columns)))
    sums = [list(row) for row in sums]
    if not shares_columns:
        # LLVM would start this step's loads during the one before, and spill accumulators to make room.
        sums[0][0] = native.fence(sums[0][0])
    for i, j in order if rows >= columns else sorted(order, key=lambda place: place[1]):
        right_tile = right(j)
        if loads_ahead and j + 1 < columns:
            right(j + 1)
        left_tile = left(i, j if shares_columns else 0)
        if right_tile.ndim == 2:
            product = lax.dot(right_tile, left_tile, preferred_element_type=sums[i][j].dtype)
        else:
            product = lax.mul(left_tile, right_tile)
        sums[i][j] = lax.add(sums[i][j], product)
    return sums
