"""The transforms between one side of a tile and its points."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

# For each m: polynomials are evaluated at 0, at plus and minus each of these, and at infinity. Such pairs
# share their arithmetic, and 2/3 and 3/2 round less than 1 and 2 do.
PAIRS = {2: (1,), 4: (2 / 3, 3 / 2)}


@dataclasses.dataclass(frozen=True)
class Transform:
    """A matrix with a row for each point. The second row of a pair is the first, with odd columns negated."""

    rows: tuple[tuple[float, ...], ...]

    @property
    def side(self) -> int:
        return len(self.rows[0])

    def forth(self, terms: Sequence[jax.Array]) -> list[jax.Array]:
        """`matrix @ terms`."""
        values = [_combined(self.rows[0], terms)]
        for row in self.rows[1:-1:2]:
            scale = row[1::2][-1] or row[1]
            even = _combined(row[::2], terms[::2])
            odd = _combined([factor / scale for factor in row[1::2]], terms[1::2])
            values += [_combined([1, sign * scale], [even, odd]) for sign in (1, -1)]
        return [*values, _combined(self.rows[-1], terms)]

    def back(self, values: Sequence[jax.Array]) -> list[jax.Array]:
        """`matrix.T @ values`."""
        pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
        by_parity = [[values[0], *(join(*pair) for pair in pairs), values[-1]] for join in (lax.add, lax.sub)]
        columns = zip(self.rows[0], *self.rows[1:-1:2], self.rows[-1], strict=True)
        return [_combined(column, by_parity[i % 2]) for i, column in enumerate(columns)]


class Transforms(NamedTuple):
    """B', G and A: for the patch that is read, for the window, and for the tile that is written."""

    patch: Transform
    window: Transform
    tile: Transform


@functools.cache
def transforms(m: int) -> Transforms:
    """The transforms for a tile of `m` outputs a side.

    A patch's row is the polynomial that vanishes at the other points. The window's scales it to 1.
    """
    points = np.array([0, *(sign * point for point in PAIRS[m] for sign in (1, -1))], float)
    vanishing = [np.poly(np.delete(points, i)) for i in range(len(points))]
    patch = [*(np.append(polynomial[::-1], 0) for polynomial in vanishing), np.poly(points)[::-1]]
    scales = np.array([*map(np.polyval, vanishing, points), 1])

    def evaluating(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    matrices = np.array(patch), evaluating(3) / scales[:, None], evaluating(m)
    return Transforms(*(Transform(tuple(map(tuple, _tidy(matrix).tolist()))) for matrix in matrices))


def _tidy(matrix: np.ndarray) -> np.ndarray:
    """Removes the rounding errors round 0 and 1, which would cost a multiplication each."""
    return np.where(np.isclose(matrix, matrix.round(), rtol=0, atol=1e-12), matrix.round(), matrix)


def _combined(factors: Sequence[float], terms: Sequence[jax.Array]) -> jax.Array:
    """The sum of `factor * term`. Factors of 1 come first, so that each other is one multiply-add."""
    pairs = sorted(zip(factors, terms, strict=True), key=lambda pair: pair[0] != 1)
    scaled = [
        term if factor == 1 else lax.mul(term, np.array(factor, term.dtype))
        for factor, term in pairs
        if factor
    ]
    return functools.reduce(lax.add, scaled)
