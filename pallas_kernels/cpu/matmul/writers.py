"""How finished sums leave the main loop: bias, cast and store. An epilogue hides behind the ref."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import native
from pallas_kernels.cpu.matmul.schedule import Dimension, Point, Position, Schedule, index
from pallas_kernels.language.indices import Indexer, Int32, Ref, indexer, span


class Writer(NamedTuple):
    """Handles one row of a partition: its columns, or `[columns, groups]` if the lanes run across groups."""

    schedule: Schedule
    point: Point
    bias_ref: Ref | None
    result: Ref
    upcoming: Sequence[Ref]  # Blocks like the result's, which an epilogue will read or write.

    def write(self, row: Position, sums: jax.Array) -> None:
        ending = self.schedule.ending
        sums = lax.reshape(native.may_flush(sums), tuple(self._lengths.values()))
        sums = lax.convert_element_type(sums, ending.dtype)
        if ending.bias and not ending.bias_first:
            sums = lax.add(sums, self.bias(row))
        sums = lax.convert_element_type(sums, self.result.dtype)
        self.result[self._indexer(ending.dimensions, row)] = self._transposed(ending.dimensions, sums)

    def bias(self, row: Position) -> jax.Array:
        """The bias, which only the first of several partial sums takes."""
        ending = self.schedule.ending
        assert self.bias_ref is not None
        own = [dimension.axis for dimension in ending.bias]
        bias = self._transposed(
            ending.bias, self.bias_ref[self._indexer(ending.bias, row)].astype(ending.dtype)
        )
        if self.schedule.grid.longer is not None:
            bias = jnp.where(self.point.coordinates["split"] == 0, bias, jnp.zeros_like(bias))
        kept = [i for i, axis in enumerate(self._lengths) if axis in own]
        return lax.broadcast_in_dim(bias, tuple(self._lengths.values()), kept)

    def prefetch(self, row: Position, anchor: Int32) -> Int32:
        place = self._indexer(self.schedule.ending.dimensions, row)
        return native.prefetch(anchor, *(ref[place] for ref in (self.result, *self.upcoming)))

    @property
    def _lengths(self) -> dict[str, int]:
        """The axes of one row of sums."""
        schedule = self.schedule
        across = (
            {schedule.lane_axis: schedule.partition.lanes}
            if schedule.lane_axis in schedule.grid.batch
            else {}
        )
        return {schedule.grid.n: schedule.panel_width} | across

    def _indexer(self, dimensions: Sequence[Dimension], row: Position) -> Indexer:
        return indexer(
            *(
                span(index(self.point.shift(each), each.terms, row), self._lengths.get(each.axis))
                for each in dimensions
            )
        )

    def _transposed(self, dimensions: Sequence[Dimension], values: jax.Array) -> jax.Array:
        """Transposes the values if the array has the groups before the columns."""
        order = [dimension.axis for dimension in dimensions if dimension.axis in self._lengths]
        return values.T if len(order) == 2 and order != list(self._lengths) else values
