"""Every pass of every pool, and `max_unpool`."""

import dataclasses
import math
from typing import Literal

import numpy as np

from pallas_kernels.problems import dtypes
from pallas_kernels.problems.arrays import Array
from pallas_kernels.problems.geometry import Adaptive, Window

Kind = Literal["max", "max_pick", "max_route", "average", "average_spread", "sum", "sum_spread"]
# Each linear pass from inputs to outputs, with its adjoint.
ADJOINTS: dict[Kind, Kind] = {"max_pick": "max_route", "average": "average_spread", "sum": "sum_spread"}


@dataclasses.dataclass(frozen=True)
class Pool:
    """One pass of a pool between `[*batch, *inputs, channels]` and `[*batch, *outputs, channels]`.

    "max" with `keeps_taps` also gives each winner's tap: its row-major place in the window, or the number of
    taps if the window is all padding. Given those, "max_pick" reads the winners from another array.

    The first maximum wins, or else the last NaN. But if it `selects_as_lax`, it is the first maximum after
    the last NaN, unless that is the last tap; and padding takes part, as the lowest value. That is XLA's
    order on a CPU. It has none elsewhere, so only the CPU's kernels heed this.
    """

    kind: Kind
    windows: tuple[Window | Adaptive, ...]
    source: Array
    keeps_taps: bool = False
    count_include_pad: bool = True
    selects_as_lax: bool = False

    @property
    def is_adjoint(self) -> bool:
        return self.kind in ADJOINTS.values()

    @property
    def window_size(self) -> int:
        return math.prod(window.taps for window in self.windows)

    @property
    def visits(self) -> list[int]:
        """The most elements that one element of the result reads along each axis."""
        return [window.readers if self.is_adjoint else window.taps for window in self.windows]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.source.shape[: -len(self.windows) - 1]

    @property
    def images(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def channels(self) -> int:
        return self.source.shape[-1]

    @property
    def positions(self) -> list[int]:
        """The result's spatial sizes."""
        return [window.size if self.is_adjoint else window.outputs for window in self.windows]

    @property
    def taps(self) -> Array:
        dtype = np.min_scalar_type(self.window_size) if self.window_size < 2**16 else dtypes.INT32
        return Array((*self.batch_shape, *(window.outputs for window in self.windows), self.channels), dtype)

    @property
    def operands(self) -> dict[str, Array]:
        reads_taps = self.kind in ("max_pick", "max_route")
        return {"source": self.source, "taps": self.taps} if reads_taps else {"source": self.source}

    @property
    def result(self) -> Array:
        return Array((*self.batch_shape, *self.positions, self.channels), self.source.dtype)

    @property
    def results(self) -> dict[str, Array]:
        return {"result": self.result, "taps": self.taps} if self.keeps_taps else {"result": self.result}


@dataclasses.dataclass(frozen=True)
class Unpool:
    """Scatters `[*batch, count, channels]` to `[*batch, places, channels]` by `indices`, or the adjoint.

    Of the elements that name one place the last owns it, and the adjoint gives the others zero.
    """

    source: Array
    indices: Array
    places: int
    is_adjoint: bool

    @property
    def operands(self) -> dict[str, Array]:
        return {"source": self.source, "indices": self.indices}

    @property
    def result(self) -> Array:
        *batch, count, channels = self.indices.shape
        return Array((*batch, count if self.is_adjoint else self.places, channels), self.source.dtype)

    @property
    def results(self) -> dict[str, Array]:
        return {"result": self.result}
