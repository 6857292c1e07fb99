"""Every comparison with XLA: which of lax's ops, and which sweeps, run at least as fast on these kernels.

XLA turns a degenerate dot, convolution or window into a multiplication or a reduction that it fuses with its
neighbours. Ratios here are XLA's time over ours, on AVX2; `benchmarks.degenerate` measures each side of each
rule. A function takes the type of lax's result, the primitive's parameters, and the operands' types.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax.extend import core
from jax.extend.core import primitives

from cubek_jax.programs.forwarding import Parameters
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Aval

# On so few elements anything takes about a microsecond, on either side.
TINY = 2**11
# Below this many, XLA's loop takes no longer than calling a kernel, and needs no compiling of ours.
_SMALLEST_SWEEP = 2**14
# As M x K x N: 1 x 1024 x 1024 gains 2 and 16 x 1024 x 1024 gains 1.3; 64 x 64 x 64 and an f32 MLP of 256
# rows gain nothing; 4096 x 256 x 8 takes a third longer.
_THIN, _WIDE = 32, 256
_FEWEST_PRODUCTS = 2**20
_NARROWEST = 16
# 8 matrices of 512 x 512 gain 1.2, and attention's products 1.7 to 2.5.
_SMALLEST_BATCH = 8
# A convolution with so few terms, or a 1 x 1 with so few outputs, is a few broadcasts for XLA: 0.2 to 0.9.
_FEW_TERMS = 4
# The two transposes round a channels-first max pool pay only for small 2-D windows over whole vectors.
_SMALL_WINDOW, _VECTOR = 3, 8
# XLA reduces a short global window in a fused loop, at 0.5 to 1. On longer ones it loses time and digits.
_LONG_SUM = 1024
# With fewer, finding the taps of a padded window costs more than adding them: 0.7 to 1.5, on AVX-512.
_FEW_CHANNELS = 4


def gains(primitive: core.Primitive, result: Aval, operands: Sequence[Aval], parameters: Parameters) -> bool:
    is_tiny = traces.mapped_size() * max(aval.size for aval in (result, *operands)) <= TINY
    if is_tiny and primitive is not primitives.dot_general_p:
        return True
    return _RULES[primitive](result, parameters, *operands)


def gains_when_fused(
    primitive: core.Primitive, result: Aval, operands: Sequence[Aval], parameters: Parameters
) -> bool:
    """Whether a fused program should take this op from XLA.

    Large matmuls count too: alone they tie, but they absorb their neighbours.
    """
    if primitive is primitives.dot_general_p and _is_large_matmul(result, parameters, *operands):
        return True
    return gains(primitive, result, operands, parameters)


def sweep_gains(size: int, results: int, is_update: bool) -> bool:
    """Whether a sweep with no product or pool beats XLA's loops. An update neither reduces nor reads one.

    XLA's reductions are slow. Its maps are not, and can update a donated array in place. But it compiles and
    calls a loop for each result, and a normalisation has a dozen for its channels alone.
    """
    return results > 1 if size < _SMALLEST_SWEEP else not is_update


def _matrices(parameters: Parameters, lhs: Aval, rhs: Aval) -> tuple[int, int, int, int]:
    """How many products a dot has, and their M, K and N."""
    (_, summed), (_, batch) = parameters["dimension_numbers"]
    count, depth = (math.prod(rhs.shape[axis] for axis in axes) for axes in (batch, summed))
    return count, lhs.size // (count * depth), depth, rhs.size // (count * depth)


def _is_batch_last(parameters: Parameters, lhs: Aval, rhs: Aval) -> bool:
    """XLA runs its vectors along a batch axis that is last, where ours would transpose it first."""
    _, (left_batch, batch) = parameters["dimension_numbers"]
    return lhs.ndim - 1 in left_batch or rhs.ndim - 1 in batch


def _is_large_matmul(result: Aval, parameters: Parameters, lhs: Aval, rhs: Aval) -> bool:
    _, rows, depth, columns = _matrices(parameters, lhs, rhs)
    is_large = min(rows, depth, columns) > _THIN and result.size * depth >= _FEWEST_PRODUCTS
    return is_large and not _is_batch_last(parameters, lhs, rhs)


def _dot(result: Aval, parameters: Parameters, lhs: Aval, rhs: Aval) -> bool:
    """Ours win on batches, on narrow dtypes, and on thin products, such as a few rows times a large layer."""
    (left_summed, _), (_, batch) = parameters["dimension_numbers"]
    count, rows, depth, columns = _matrices(parameters, lhs, rhs)
    is_narrow = rhs.dtype.itemsize < 4
    if depth == 1 or result.size * depth < _FEWEST_PRODUCTS:
        return False
    if not is_narrow and columns <= _THIN and depth > _WIDE:  # One or two panels, at 0.6 to 0.8.
        return False
    if batch:
        is_last = _is_batch_last(parameters, lhs, rhs)
        return (
            count >= _SMALLEST_BATCH and not is_last and columns >= (_FEW_TERMS if is_narrow else _NARROWEST)
        )
    # lax's weight gradient sums leading axes, before a transpose that XLA folds only into its own dot.
    if lhs.ndim - 1 not in left_summed:
        return False
    least, middle, _ = sorted((rows, depth, columns))
    return min(depth, columns) >= _NARROWEST and (is_narrow or (least <= _THIN and middle >= _WIDE))


def gradients_gain(parameters: Parameters, lhs: Aval, rhs: Aval) -> bool:
    """A large layer times a few columns loses, but gains 1.1 to 2.6 with its gradients, on AVX-512."""
    (_, summed), (_, batch) = parameters["dimension_numbers"]
    depth = math.prod(rhs.shape[axis] for axis in summed)
    return not batch and _NARROWEST <= rhs.size // depth <= _THIN and min(depth, lhs.size // depth) > _WIDE


def _conv(result: Aval, parameters: Parameters, lhs: Aval, rhs: Aval) -> bool:
    left, (outputs, inputs, *window), out = parameters["dimension_numbers"]
    groups = parameters["feature_group_count"] * parameters["batch_group_count"]
    taps = math.prod(min(rhs.shape[tap], lhs.shape[i]) for tap, i in zip(window, left[2:], strict=True))
    # Channels-last, a dense 1 x 1 gains even with few outputs: 2 to 4, on AVX-512.
    is_dense_by_rows = groups == 1 and left[1] == lhs.ndim - 1
    if (
        taps == 1
        and not is_dense_by_rows
        and min(rhs.shape[inputs], rhs.shape[outputs] // groups) <= _FEW_TERMS
    ):
        return False
    if groups == 1 and taps * rhs.shape[inputs] <= _FEW_TERMS:
        return False
    # With one output, channels-first arrays are two matrices as they lie.
    is_matmul = groups == 1 and all(result.shape[axis] == 1 for axis in out[2:])
    return not (is_matmul and list(left) == sorted(left))


class _Windows(NamedTuple):
    """The axes along which a window slides, and the last of the others."""

    taps: list[int]
    strides: list[int]
    outputs: list[int]
    is_padded: bool
    channels: int
    is_channels_last: bool

    @staticmethod
    def of(x: Aval, y: Aval, parameters: Parameters) -> "_Windows":
        taps, strides = parameters["window_dimensions"], parameters["window_strides"]
        sliding = [axis for axis in range(x.ndim) if taps[axis] > 1]
        others = [axis for axis in range(x.ndim) if axis not in sliding]
        return _Windows(
            taps=[taps[axis] for axis in sliding],
            strides=[strides[axis] for axis in sliding],
            outputs=[y.shape[axis] for axis in sliding],
            is_padded=any(map(any, parameters["padding"])),
            channels=x.shape[others[-1]] if others else 1,
            is_channels_last=x.ndim - 1 in others,
        )

    @property
    def is_degenerate(self) -> bool:
        """A slice, or scalar work."""
        return not self.taps or self.channels == 1

    @property
    def is_reduction(self) -> bool:
        return math.prod(self.outputs) <= 2


def _max_pool(result: Aval, parameters: Parameters, *operands: Aval) -> bool:
    windows = _Windows.of(operands[-1], result, parameters)
    if windows.is_degenerate or windows.is_channels_last:
        return not windows.is_degenerate
    is_small = len(windows.taps) > 1 and max(windows.taps) <= _SMALL_WINDOW
    return is_small and windows.channels >= _VECTOR and not windows.is_reduction


def _max_pool_gradient(result: Aval, parameters: Parameters, cotangent: Aval, x: Aval) -> bool:
    windows = _Windows.of(x, cotangent, parameters)
    return not windows.is_degenerate and (windows.is_channels_last or not windows.is_reduction)


def _sum_pool(result: Aval, parameters: Parameters, x: Aval) -> bool:
    windows = _Windows.of(x, result, parameters)
    if windows.is_degenerate or windows.is_reduction:
        return not windows.is_degenerate and windows.is_channels_last and math.prod(windows.taps) > _LONG_SUM
    if not windows.is_channels_last:
        return windows.taps == windows.strides and max(windows.taps) <= _VECTOR
    if set(windows.strides) == {1} and not windows.is_padded:
        # This is how lax writes a gradient: over a padded cotangent, whose padding XLA never builds.
        is_mostly_padding = max(windows.outputs) < 2 * max(windows.taps)
        return windows.channels < _VECTOR and not is_mostly_padding
    if windows.is_padded and windows.channels < _FEW_CHANNELS:
        return False
    return all(map(operator.le, windows.strides, windows.taps))


_RULES: dict[core.Primitive, Callable[..., bool]] = {
    primitives.conv_general_dilated_p: _conv,
    primitives.dot_general_p: _dot,
    primitives.reduce_window_max_p: _max_pool,
    primitives.reduce_window_sum_p: _sum_pool,
    primitives.select_and_gather_add_p: _max_pool,
    primitives.select_and_scatter_add_p: _max_pool_gradient,
}
