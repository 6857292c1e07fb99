"""Where the windows of one spatial axis lie. Convolution and pooling of every rank are tuples of these."""

import dataclasses
import math

import numpy as np

# Kernels index each axis in int32. The other half of the range is room for blocks that overhang.
MAX_AXIS = 2**30


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple


@dataclasses.dataclass(frozen=True)
class Window:
    """The sliding windows of one spatial axis.

    Tap `t` of output `o` reads input `o * stride + t * dilation - low`, or padding outside `[0, size)`.
    """

    size: int
    outputs: int
    taps: int
    stride: int = 1
    dilation: int = 1
    low: int = 0
    high: int = 0

    @staticmethod
    def sliding(
        size: int, taps: int, stride: int, dilation: int, padding: tuple[int, int], ceil_mode: bool = False
    ) -> "Window":
        low, high = padding
        whole, rest = divmod(size + low + high - span(taps, dilation), stride)
        outputs = whole + 1
        if ceil_mode and rest and outputs * stride < size + low:
            outputs += 1
        return Window(size, max(outputs, 0), taps, stride, dilation, low, high)

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the input. Negative if it stops short."""
        return (self.outputs - 1) * self.stride + span(self.taps, self.dilation) - self.low - self.size

    @property
    def is_tiling(self) -> bool:
        """Whether the windows cut the input into equal pieces, so that a reshape separates them."""
        return self.taps == self.stride and self.dilation == 1 and self.low == 0 == self.overhang

    @property
    def is_never_empty(self) -> bool:
        """Whether every window is a stretch of taps with an input among them."""
        return self.dilation == 1 and max(self.low, self.overhang) < self.taps

    @property
    def tap_period(self) -> int:
        """The distance between the taps that read one input."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def output_period(self) -> int:
        """The distance between the outputs that read one input. They run opposite to their taps."""
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def readers(self) -> int:
        """The most outputs that read one input."""
        return cdiv(self.taps, self.tap_period)

    def inputs_of(self, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Bounds on the inputs that a range of outputs reads, padding included."""
        end = last * self.stride - self.low + span(self.taps, self.dilation)
        return first * self.stride - self.low, end - 1

    def outputs_of(self, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Bounds on the outputs that read a range of inputs. They may lie out of range."""
        earliest = first + self.low - span(self.taps, self.dilation) + self.stride
        return earliest // self.stride, (last + self.low) // self.stride


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """The windows of an adaptive pool along one axis.

    Output `o` reads the inputs from `floor(o * size / outputs)` up to `ceil((o + 1) * size / outputs)`.
    """

    size: int
    outputs: int
    dilation = 1

    @property
    def taps(self) -> int:
        """The length of the longest window."""
        return cdiv(self.size + self.outputs - math.gcd(self.size, self.outputs), max(self.outputs, 1))

    @property
    def readers(self) -> int:
        return self.transposed().taps

    def inputs_of(self, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return first * self.size // self.outputs, ((last + 1) * self.size - 1) // self.outputs

    def outputs_of(self, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.transposed().inputs_of(first, last)

    def starts(self) -> np.ndarray:
        outputs = np.arange(self.outputs, dtype=np.int64)
        return self.inputs_of(outputs, outputs)[0]

    def lengths(self) -> np.ndarray:
        outputs = np.arange(self.outputs, dtype=np.int64)
        first, last = self.inputs_of(outputs, outputs)
        return last - first + 1

    def transposed(self) -> "Adaptive":
        """The outputs that read each input: they follow the same rule with the two sizes exchanged."""
        return Adaptive(self.outputs, self.size)


def adaptive(size: int, outputs: int) -> Window | Adaptive:
    if outputs and size % outputs == 0:
        return Window(size, outputs, taps=size // outputs, stride=size // outputs)
    return Adaptive(size, outputs)


def span(taps: int, dilation: int) -> int:
    return (taps - 1) * dilation + 1
