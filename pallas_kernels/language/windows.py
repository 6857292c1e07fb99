"""Which elements a window links, for a position that may be known only at run time.

The pools of every backend, and the stride phases of every convolution, are written with these.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.language.indices import Index, int32, maximum, minimum, steps
from pallas_kernels.problems import Pool
from pallas_kernels.problems.contraction import first_outputs, shift_names
from pallas_kernels.problems.geometry import Adaptive, Window

Table = TypeVar("Table")
Visit = Sequence[Index]  # Which of its elements a position gathers, along each spatial axis.
_SHORT_WINDOW = 16  # Up to this many taps, a count that is known while compiling pays.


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
    def of(windows: Mapping[str, Window], phases: Sequence[Index]) -> "Phase":
        shifts: dict[str, Index] = {}
        taps = {}
        for (axis, window), phase in zip(windows.items(), phases, strict=True):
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


class Sliding(NamedTuple):
    """A pool's axis whose windows are all alike. `size` and `length` hold the sizes zeroed in `window`."""

    window: Window
    size: Index
    length: Index
    overhang: int
    count_include_pad: bool

    @staticmethod
    def of(window: Window, count_include_pad: bool, sized: Callable[[int], Index] = int) -> "Sliding":
        bare, overhang = dataclasses.replace(window, size=0, outputs=0), max(window.overhang, 0)
        return Sliding(bare, sized(window.size), sized(window.outputs), overhang, count_include_pad)

    @property
    def taps(self) -> Index:
        return self.window.taps

    def start(self, output: Index) -> Index:
        """The input of tap 0, which may lie in the padding."""
        return output * self.window.stride - self.window.low

    def inputs(self, output: Index) -> Reach:
        window, start = self.window, self.start(output)
        skipped = steps(-start, window.dilation) if window.low > 0 else 0
        first, end = start + skipped * window.dilation, self._taps_before(0, start)
        return Reach(first, maximum(end - skipped, 0), window.dilation, lambda i: skipped + i)

    def outputs(self, position: Index) -> Reach:
        window = self.window
        tap, output, count = readers(window, position)
        skipped = steps(output - (self.length - 1), window.output_period)
        end = minimum(count, steps(output + 1, window.output_period))
        return Reach(
            output - skipped * window.output_period,
            maximum(end - skipped, 0),
            -window.output_period,
            lambda i: tap + (skipped + i) * window.tap_period,
        )

    def divisor(self, output: Index) -> Index:
        """What an average divides by. It is at least 1, so the average of no elements is 0."""
        if self.count_include_pad:
            return maximum(self._taps_before(self.window.high, self.start(output)), 1)
        return maximum(self.inputs(output).count, 1)

    def _taps_before(self, margin: int, start: Index) -> Index:
        """How many taps from `start` fall before the end of the input and `margin` of padding after it."""
        if self.overhang <= margin:
            return self.taps
        return minimum(steps(self.size + margin - start, self.window.dilation), self.taps)


class Tiled(NamedTuple):
    """An axis that its windows cut into equal pieces."""

    taps: Index

    def start(self, output: Index) -> Index:
        return output * self.taps

    def inputs(self, output: Index) -> Reach:
        return Reach(self.start(output), self.taps, 1, lambda i: i)

    def outputs(self, position: Index) -> Reach:
        return Reach(position // self.taps, 1, 0, lambda _: position % self.taps)

    def divisor(self, output: Index) -> Index:
        return self.taps


class Tabled(NamedTuple):
    """An adaptive axis. `position * size` may not fit an int32, so its windows are looked up in `tables`."""

    taps: Index
    look_up: Callable[[str, Index], Index] | None = None

    def start(self, output: Index) -> Index:
        return self._read("starts", output)

    def inputs(self, output: Index) -> Reach:
        return Reach(self.start(output), self.divisor(output), 1, lambda i: i)

    def outputs(self, position: Index) -> Reach:
        first, count = self._read("first_readers", position), self._read("readers", position)
        return Reach(first, count, 1, lambda i: position - self.start(first + i))

    def divisor(self, output: Index) -> Index:
        return self._read("lengths", output)

    def _read(self, name: str, index: Index) -> Index:
        assert self.look_up
        return self.look_up(name, index)


Axis = Sliding | Tiled | Tabled


def tables(window: Window | Adaptive, is_adjoint: bool = False) -> dict[str, np.ndarray]:
    """The tables that `Tabled` reads for an adaptive axis. A sliding window needs none."""
    if isinstance(window, Window):
        return {}
    found = {"starts": window.starts(), "lengths": window.lengths()}
    if is_adjoint:
        found |= {"first_readers": window.transposed().starts(), "readers": window.transposed().lengths()}
    return {name: table.astype(np.int32) for name, table in found.items()}


def axes(problem: Pool, sized: Callable[[int], Index] = int) -> list[Axis]:
    """The spatial axes of a pool. `sized` is applied to each size that changes with the image."""

    def axis(window: Window | Adaptive) -> Axis:
        if isinstance(window, Adaptive):
            return Tabled(sized(window.taps))
        if not window.is_tiling:
            return Sliding.of(window, problem.count_include_pad, sized)
        return Tiled(
            window.taps if window.outputs > 1 and window.taps <= _SHORT_WINDOW else sized(window.taps)
        )

    return list(map(axis, problem.windows))


def with_tables(
    axes: Sequence[Axis], each_tables: Sequence[dict[str, Table]], read: Callable[[Table, Index], Index]
) -> list[Axis]:
    """`axes`, with each `Tabled` one reading its own `tables`, as a backend holds them, through `read`."""

    def filled(axis: Axis, own: dict[str, Table]) -> Axis:
        return Tabled(axis.taps, lambda name, index: read(own[name], index)) if own else axis

    return list(map(filled, axes, each_tables))


def reach(is_adjoint: bool, axis: Axis, position: Index) -> Reach:
    """What `position` gathers: an output's inputs, or in an adjoint the outputs that read an input."""
    return axis.outputs(position) if is_adjoint else axis.inputs(position)


def tap(axes: Sequence[Axis], reaches: Sequence[Reach], visit: Visit) -> Index:
    """The row-major place in the window of a visit."""
    place: Index = 0
    for axis, along, i in zip(axes, reaches, visit, strict=True):
        place = place * axis.taps + along.tap(i)
    return place


def divisor(axes: Sequence[Axis], output: Sequence[Index], dtype: np.dtype) -> jax.Array:
    """What an average divides by."""
    counts = [axis.divisor(along) for axis, along in zip(axes, output, strict=True)]
    return functools.reduce(jnp.multiply, [jnp.asarray(int32(count), dtype) for count in counts])
