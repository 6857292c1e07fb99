"""Arrays as a kernel sees them: for each dimension its size, and where a grid point's block lies on it."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.cpu.dynamic import Dynamic, value
from pallas_kernels.language.indices import Index, Indexer, Traced, clamp, extent, indexer, is_known
from pallas_kernels.problems.strided import strides_of

Coordinates = Mapping[str, Index]  # Of a grid point.
Locate = Callable[[Sequence[Traced]], Coordinates]  # From its program ids.


class Span(NamedTuple):
    """A block has `length` elements from `(offset + sum(coordinate * factor)) // per`, or with None just one.

    Unless it `overhangs`, the kernel touches only those inside the array, and no access needs a guard.
    With an `offset` of a static 0, it never starts before the array.
    """

    size: Index
    length: Index | None
    terms: tuple[tuple[str, Index], ...] = ()
    offset: Index = 0
    per: int = 1
    overhangs: bool = False

    @staticmethod
    def whole(size: Index) -> "Span":
        return Span(size, size)

    @staticmethod
    def tiled(size: Index, length: Index | None, coordinate: str, overhangs: bool = False) -> "Span":
        """The span of blocks that lie side by side, numbered by `coordinate`."""
        return Span(size, length, ((coordinate, 1 if length is None else length),), overhangs=overhangs)

    @property
    def may_precede(self) -> bool:
        """Whether it may start before the array."""
        return self.overhangs and not is_known(self.offset, 0)

    def start(self, coordinates: Coordinates) -> Index:
        return sum((coordinates[name] * factor for name, factor in self.terms), self.offset) // self.per

    def extent(self, coordinates: Coordinates) -> Index:
        """How much of a block that is `tiled` lies inside the array."""
        assert self.length is not None
        return extent(self.size, self.start(coordinates), self.length) if self.terms else self.size


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Blocked:
    """A free reshape of an array, and the block of it that each grid point sees.

    With `strides` it is a view of a flat array, from `offset` on. Machine code finds it where it lies.
    """

    spans: tuple[Span, ...]
    dtype: np.dtype
    strides: tuple[Index, ...] = ()
    offset: Index = 0

    @staticmethod
    def whole(shape: Sequence[Index], dtype: np.dtype) -> "Blocked":
        return Blocked(tuple(map(Span.whole, shape)), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(value(span.size) for span in self.spans)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def as_view(self) -> "Blocked":
        """The same array, as a view whose offset the launcher may move."""
        strides: tuple[Index, ...] = (*map(Dynamic, strides_of(self.shape)[:-1]), 1)
        return dataclasses.replace(self, strides=strides, offset=Dynamic(0))

    def places(self, further: jax.typing.ArrayLike) -> jax.Array:
        """For the interpreter, where a view's elements lie. It starts `further` on than its offset."""
        places = np.tensordot(list(map(value, self.strides)), np.indices(self.shape), 1) + value(self.offset)
        return jnp.add(places.astype(np.int32), further)

    def spec(self, locate: Locate, traced: Callable[[Index], int]) -> pl.BlockSpec:
        """The compiler's BlockSpec, which says only whether there is padding. `traced` gives each length."""

        def index_map(*ids: jax.Array) -> Indexer:
            coordinates = locate(list(map(Traced, ids)))
            return indexer(*(span.start(coordinates) + int(span.may_precede) for span in self.spans))

        block = [
            None
            if span.length is None
            else pl.Element(traced(span.length), (int(span.may_precede), int(span.overhangs)))
            for span in self.spans
        ]
        return pl.BlockSpec(block, index_map)

    def padded_spec(self, locate: Locate) -> pl.BlockSpec:
        """The interpreter's BlockSpec, which pads the array. A block wholly outside is moved to the edge."""
        lengths = [0 if span.length is None else value(span.length) for span in self.spans]
        lows = [
            length * (value(span.offset) < 0 or any(value(factor) < 0 for _, factor in span.terms))
            for span, length in zip(self.spans, lengths, strict=True)
        ]

        def index_map(*ids: jax.Array) -> Indexer:
            coordinates = locate(list(map(Traced, ids)))
            pairs = zip(self.spans, lows, strict=True)
            return indexer(*(clamp(span.start(coordinates), -low, span.size) + low for span, low in pairs))

        block = [
            pl.Element(length, (low, length)) if length else None
            for length, low in zip(lengths, lows, strict=True)
        ]
        return pl.BlockSpec(block, index_map)


class Placed(NamedTuple):
    """Where an output that is a view lies: in a `result` of `size`, which other outputs may share.

    `base` names an operand that becomes this result, and `offset` one that moves the view.
    """

    result: str
    size: Index
    base: str | None
    offset: str | None


def blocked_leaves(tree: object) -> list[Blocked]:
    return jax.tree.leaves(tree, is_blocked)


def is_blocked(node: object) -> bool:
    return isinstance(node, Blocked)
