"""Reads a program's part of the matrix, a vector of 32-bit words at a time.

A word holds several codes. Field `j` of a vector of words is then every so many columns from column `j` on.
That order costs nothing, since only the few rows, or their sums, must follow it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import native
from pallas_kernels.cpu.block_product import Place
from pallas_kernels.cpu.matmul.sources import Unpacking
from pallas_kernels.cpu.streaming.layout import F32, Layout
from pallas_kernels.language.indices import Index, Ref, indexer, int32, minimum, span
from pallas_kernels.native.hints import Anchor
from pallas_kernels.planning.device import CACHE_LINE
from pallas_kernels.problems import Quantized
from pallas_kernels.problems.geometry import cdiv


class Matrix(NamedTuple):
    """A `Source` of the `chosen` fields of each word. Its places are a line and a strip."""

    refs: Quantized[Ref]
    layout: Layout[Index]
    chosen: Sequence[int]

    def read(self, starts: Place, lengths: Mapping[int, int]) -> jax.Array:
        """One strip as `[fields, lanes]` floats, each of which was a code at the top of an int32."""
        (line, strip), nbytes = starts, self.layout.strip_bytes
        codes = self.refs.codes[indexer(self._inside(line), span(strip * nbytes, nbytes))]
        words = lax.bitcast_convert_type(codes.reshape(self.layout.lanes, -1), np.int32)
        return jnp.stack([native.top_field(words, self.refs.quantization.bits, i) for i in self.chosen])

    def prefetch(self, anchor: jax.Array, starts: Place, lengths: Mapping[int, int]) -> jax.Array:
        """Prefetches the codes of some strips of a line."""
        (line, strip), nbytes = starts, self.layout.strip_bytes
        moves = range(0, lengths[1] * nbytes, CACHE_LINE)
        return native.prefetch(anchor, *(self.refs.codes[indexer(line, strip * nbytes + i)] for i in moves))

    def prefetch_scales(self, anchor: Anchor, place: Place) -> Anchor:
        """Prefetches the scales of a strip, if they lie along its line."""
        return native.prefetch(anchor, self._scales(*place)) if self.layout.sharing[1] > 1 else anchor

    def word_scales(self, place: Place) -> jax.Array:
        """The scale of each word in a strip, where a word's codes share one."""
        (line, strip), layout = place, self.layout
        scales = self._scales(self._inside(line), strip).astype(F32)
        scales = lax.broadcast_in_dim(scales, (len(scales), layout.lanes // len(scales)), [0]).reshape(-1)
        return self.existing(scales, strip * layout.width, step=layout.fields)

    def column_scales(self, line: Index, strip: Index) -> jax.Array:
        """The scale of each column in a strip. It prefetches the next scales down the lines."""
        scales = self._scales(line, strip).astype(F32)
        scales = native.prefetch(scales, self._scales(line + self.layout.sharing[0], strip))
        return self.existing(scales, strip * self.layout.width)

    def values(self, line: Index, column: Index) -> jax.Array:
        """One vector of the floats that the codes stand for, as the main loop reads them."""
        reader = Unpacking.of_matrix(self.refs, self.layout.sharing)
        return reader.read((self._inside(line), column), {1: self.layout.lanes})

    def by_fields(self, values: jax.Array) -> jax.Array:
        """Turns the columns of a strip, `[..., width]`, into `[..., fields, lanes]`."""
        return values.reshape(*values.shape[:-1], self.layout.lanes, -1).mT

    def existing(self, values: jax.Array, column: Index, step: int = 1) -> jax.Array:
        """Clears what lies past the last column, which may be a NaN. `values` has every `step`th column."""
        if not self.layout.overhangs[1]:
            return values
        places = lax.broadcasted_iota(np.int32, values.shape, values.ndim - 1) * np.int32(step)
        return jnp.where(places < int32(self.layout.columns - column), values, 0)

    def _inside(self, line: Index) -> Index:
        """The same line, or past the end the last one. Repeating that costs less than a guard."""
        return minimum(line, self.layout.lines - 1) if self.layout.overhangs[0] else line

    def _scales(self, line: Index, strip: Index) -> jax.Array:
        """The stored scales of a strip. A scale's columns divide a strip, or a strip divides them."""
        (lines, columns), width = self.layout.sharing, self.layout.width
        count = cdiv(width, columns) if columns else 1
        first = strip * count // cdiv(columns, width) if columns else 0
        return self.refs.scales[indexer(line // lines if lines else 0, span(first, count))]
