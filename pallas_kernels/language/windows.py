"""Which elements a window links, for a position that may be known only at run time.

The pools of every backend, and the stride phases of every convolution, are written with these.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.language.indices import Index, int32, maximum, minimum, steps
from pallas_kernels.problems import Pool
from pallas_kernels.problems.contraction import Contraction, first_outputs, shift_names
from pallas_kernels.problems.geometry import Adaptive, Window

Table = TypeVar("Table")
Visit = Sequence[Index]  # Which of its elements a position gathers, along each spatial axis.


def readers(window: Window, position: Index) -> tuple[Index, Index, Index]:
    """The taps that land on an input: the first, its output, and their number. Outputs may be out of range.

    They solve `tap * dilation = position + low` modulo the stride, and follow at the window's two periods.
    """
    common, period = math.gcd(window.stride, window.dilation), window.tap_period
    whole, low = divmod(window.low, window.stride)
    padded = position + low
    tap = padded // common % period
    if (inverse := pow(window.output_period, -1, period)) > 1:
        tap = tap * inverse % period
    output = (padded - tap * window.dilation) // window.stride + whole
    # Where the stride and the dilation share a factor, inputs that are no multiple of it have no reader.
    count = steps(window.taps - tap, period)
    return tap, output, maximum(count - minimum(padded % common, 1) * window.taps, 0)


class Phase(NamedTuple):
    """One stride phase of a contraction: the value of each shift, and the number of taps on each tap axis."""

    shifts: dict[str, Index]
    taps: dict[str, Index]

    @staticmethod
    def of(contraction: Contraction, phases: Sequence[Index]) -> "Phase":
        shifts: dict[str, Index] = {}
        taps = {}
        for (axis, window), phase in zip(contraction.phases.items(), phases, strict=True):
            first_tap, first_output, taps[axis] = readers(window, phase)
            # A phase that no tap reaches has no first output, and must still point into the block.
            moved = maximum(first_output - first_outputs(window)[0], 0)
            shifts |= zip(shift_names(axis), (phase, first_tap, moved), strict=True)
        return Phase(shifts, taps)


@dataclasses.dataclass(frozen=True)
class Reach:
    """What one position gathers along one axis: `count` real elements from `first`, `step` apart.

    `tap(i)` is the tap that links the position to the i-th of them.
    """

    first: Index
    count: Index
    step: int
    tap: Callable[[Index], Index]

    def place(self, i: Index) -> Index:
        return self.first + i * self.step


@dataclasses.dataclass(frozen=True)
class Sliding:
    """A spatial axis of a pool whose windows are all alike."""

    window: Window
    count_include_pad: bool = True

    def start(self, output: Index) -> Index:
        """The input of tap 0, which may lie in the padding."""
        return output * self.window.stride - self.window.low

    def inputs(self, output: Index) -> Reach:
        window, start = self.window, self.start(output)
        skipped = steps(-start, window.dilation) if window.low > 0 else 0
        end = self._taps_before(window.size, start)
        first = start + skipped * window.dilation
        return Reach(first, maximum(end - skipped, 0), window.dilation, lambda i: skipped + i)

    def outputs(self, position: Index) -> Reach:
        window = self.window
        tap, output, count = readers(window, position)
        if window.is_tiling:
            return Reach(output, 1, 0, lambda _: tap)
        skipped = steps(output - (window.outputs - 1), window.output_period)
        end = minimum(count, steps(output + 1, window.output_period))
        return Reach(
            output - skipped * window.output_period,
            maximum(end - skipped, 0),
            -window.output_period,
            lambda i: tap + (skipped + i) * window.tap_period,
        )

    def divisor(self, output: Index) -> Index:
        """What an average divides by. That of nothing is 0."""
        if self.count_include_pad:
            return maximum(self._taps_before(self.window.size + self.window.high, self.start(output)), 1)
        return maximum(self.inputs(output).count, 1)

    def _taps_before(self, edge: int, start: Index) -> Index:
        window = self.window
        if window.size + window.overhang <= edge:
            return window.taps
        return minimum(steps(edge - start, window.dilation), window.taps)


@dataclasses.dataclass(frozen=True)
class Tabled(Generic[Table]):
    """An adaptive axis. `position * size` may not fit an int32, so its windows are looked up in `tables`."""

    window: Adaptive
    tables: dict[str, Table]
    read: Callable[[Table, Index], Index]

    def start(self, output: Index) -> Index:
        return self.read(self.tables["starts"], output)

    def inputs(self, output: Index) -> Reach:
        return Reach(self.start(output), self.divisor(output), 1, lambda i: i)

    def outputs(self, position: Index) -> Reach:
        first, count = (self.read(self.tables[name], position) for name in ("first_readers", "readers"))
        return Reach(first, count, 1, lambda i: position - self.start(first + i))

    def divisor(self, output: Index) -> Index:
        return self.read(self.tables["lengths"], output)


Axis = Sliding | Tabled


def tables(window: Window | Adaptive, is_adjoint: bool = False) -> dict[str, np.ndarray]:
    """What `Tabled` reads. A sliding window needs none."""
    if isinstance(window, Window):
        return {}
    found = {"starts": window.starts(), "lengths": window.lengths()}
    if is_adjoint:
        found |= {"first_readers": window.transposed().starts(), "readers": window.transposed().lengths()}
    return {name: table.astype(np.int32) for name, table in found.items()}


def axes(
    problem: Pool, each_tables: Sequence[dict[str, Table]], read: Callable[[Table, Index], Index]
) -> list[Axis]:
    """The spatial axes of a pool, given the `tables` of each as a backend holds them."""
    return [
        Sliding(window, problem.count_include_pad)
        if isinstance(window, Window)
        else Tabled(window, own, read)
        for window, own in zip(problem.windows, each_tables, strict=True)
    ]


def reach(problem: Pool, axis: Axis, position: Index) -> Reach:
    """A forward pass gathers the inputs of an output, and an adjoint the outputs that read an input."""
    return axis.outputs(position) if problem.is_adjoint else axis.inputs(position)


def tap(problem: Pool, reaches: Sequence[Reach], visit: Visit) -> Index:
    """The row-major place in the window of a visit."""
    place: Index = 0
    for window, along, i in zip(problem.windows, reaches, visit, strict=True):
        place = place * window.taps + along.tap(i)
    return place


def divisor(axes: Sequence[Axis], output: Sequence[Index], dtype: np.dtype) -> jax.Array:
    """What an average divides by."""
    counts = [axis.divisor(along) for axis, along in zip(axes, output, strict=True)]
    return functools.reduce(jnp.multiply, [jnp.asarray(int32(count), dtype) for count in counts])
