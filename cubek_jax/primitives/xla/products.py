"""Products from lax's dot and convolution, in the types that a user of lax would give them."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax.primitives.xla import integers
from cubek_jax.primitives.xla.adjoints import adjoint
from pallas_kernels import problems
from pallas_kernels.problems import Operands, Product, Quantized, Results, dtypes
from pallas_kernels.problems.geometry import span
from pallas_kernels.problems.product import SLOTS, factor_slots

Convolve = Callable[..., jax.Array]  # Like `lax.conv_general_dilated`.


def product(problem: Product, operands: Operands[jax.Array], platform: str) -> Results:
    arrays = {
        name: operand.quantization.dequantize(operand.codes, operand.scales)
        if isinstance(operand, Quantized)
        else operand
        for name, operand in operands.items()
    }
    if problems.is_empty(problem):
        sums = jnp.zeros((), problem.accumulator)
    elif dtypes.is_inexact(problem.accumulator) or not (problem.slot == "y" or problem.form.windows):
        sums = _sums(problem, arrays)
    else:
        sums = _integer_sums(
            problem, arrays, integers.by_taps if platform == "cuda" else lax.conv_general_dilated
        )
    is_finished = (
        not (problem.bias or problem.epilogue or problem.saved) and sums.dtype == problem.result.dtype
    )
    if is_finished:
        return {"result": jnp.broadcast_to(sums, problem.result.shape)}
    return problem.finish_whole(sums, arrays.get("bias"))


def _integer_sums(problem: Product, arrays: dict[str, jax.Array], convolve: Convolve) -> jax.Array:
    """The sums of an integer product. Bytes of one dtype are not widened, so tensor cores can take them."""
    factors = [arrays[slot] for slot in factor_slots(problem.slot)]
    if factors[0].dtype != factors[1].dtype:
        factors = [factor.astype(problem.accumulator) for factor in factors]
    if problem.slot == "y":
        one = functools.partial(_forward, problem, dtype=problem.accumulator, convolve=convolve)
    elif problem.slot == "x":
        one = functools.partial(_transposed, problem, convolve)
    else:
        one = functools.partial(_correlation, problem)
    return _summed(problem, _mapped(one, problem.form.rank, *factors))


def _sums(problem: Product, arrays: dict[str, jax.Array]) -> jax.Array:
    """A product's sums, in a half type only if nothing follows: XLA then adds in f32 and rounds once."""
    rank, dtype = problem.form.rank, jnp.promote_types(*(factor.dtype for factor in problem.factors))
    dtype = dtype if dtypes.is_inexact(dtype) else problem.accumulator
    instances = jnp.broadcast_shapes(*(problem.array(slot).shape[:-rank] for slot in SLOTS))
    has_more = bool(problem.bias or problem.epilogue or problem.saved) or problem.result.dtype != dtype
    if problem.slot == "y":
        has_more |= problem.y.shape[:-rank] != instances
        forward = functools.partial(_forward, problem, dtype=problem.accumulator if has_more else dtype)
        return _summed(problem, _mapped(forward, rank, arrays["x"].astype(dtype), arrays["w"].astype(dtype)))
    if has_more and problem.slot == "x" and problem.form.windows and dtype != problem.accumulator:
        transposed = functools.partial(_transposed, problem, lax.conv_general_dilated)
        return _summed(
            problem, _mapped(transposed, rank, arrays["w"].astype(dtype), arrays["y"].astype(dtype))
        )
    if has_more or jnp.broadcast_shapes(problem.x.shape[:-rank], problem.w.shape[:-rank]) != instances:
        dtype = problem.accumulator
    known = arrays["w" if problem.slot == "x" else "x"].astype(dtype)
    y_shape = (*instances, *problem.y.shape[-rank:])

    def linear(unknown: jax.Array) -> jax.Array:
        x, w = (unknown, known) if problem.slot == "x" else (known, unknown)
        return jnp.broadcast_to(
            _mapped(functools.partial(_forward, problem, dtype=dtype), rank, x, w), y_shape
        )

    return adjoint(linear, problem.result.shape, jnp.broadcast_to(arrays["y"].astype(dtype), y_shape))


def _mapped(
    function: Callable[[jax.Array, jax.Array], jax.Array], rank: int, *factors: jax.Array
) -> jax.Array:
    """`function` of two arrays of `rank`, over the instance axes before those."""
    if factors[0].ndim == rank:
        return function(*factors)
    axes = [None if array.shape[0] == 1 else 0 for array in factors]
    operands = [array[0] if axis is None else array for array, axis in zip(factors, axes, strict=True)]
    size = factors[axes[0] is None].shape[0]
    return jax.vmap(functools.partial(_mapped, function, rank), tuple(axes), axis_size=size)(*operands)


def _summed(problem: Product, sums: jax.Array) -> jax.Array:
    instances = problem.result.shape[: -problem.form.rank]
    axes = [i for i, size in enumerate(instances) if size < sums.shape[i]]
    return sums.sum(axes, sums.dtype, keepdims=True) if axes else sums


def _correlation(problem: Product, x: jax.Array, y: jax.Array) -> jax.Array:
    """A convolution's weight gradient, written out, since JAX takes an integer's cotangent for a bool."""
    windows, groups = problem.form.windows, problem.form.groups
    spatial = "DHW"[-len(windows) :]
    strides, dilation = [window.stride for window in windows], [window.dilation for window in windows]
    padding = [(window.low, window.overhang) for window in windows]
    layouts = f"C{spatial}N", f"I{spatial}O", f"{spatial}NC"
    return lax.conv_general_dilated(
        x, y, dilation, padding, None, strides, layouts, 1, groups, None, problem.accumulator
    )


def _transposed(problem: Product, convolve: Convolve, w: jax.Array, y: jax.Array) -> jax.Array:
    """A transposed convolution, which gives `x`, summed in a type that may be wider than its factors'."""
    windows, groups = problem.form.windows, problem.form.groups
    *taps, inputs, _ = w.shape
    w = jnp.flip(w, range(len(taps))).reshape(*taps, inputs, groups, -1).swapaxes(-3, -1)
    reaches = [span(window.taps, window.dilation) - 1 for window in windows]
    padding = [
        (reach - window.low, reach - window.overhang) for window, reach in zip(windows, reaches, strict=True)
    ]
    return convolve(
        y,
        w.reshape(*taps, -1, groups * inputs),
        [1] * len(taps),
        padding,
        lhs_dilation=[window.stride for window in windows],
        rhs_dilation=[window.dilation for window in windows],
        dimension_numbers=_channels_last(len(taps)),
        feature_group_count=groups,
        precision=problem.precision,
        preferred_element_type=problem.accumulator,
    )


def _channels_last(rank: int) -> tuple[str, str, str]:
    spatial = "DHW"[-rank:]
    return f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"


def _forward(
    problem: Product,
    x: jax.Array,
    w: jax.Array,
    dtype: np.dtype,
    convolve: Convolve = lax.conv_general_dilated,
) -> jax.Array:
    form, windows = problem.form, problem.form.windows
    if not windows:
        summed = ((0 if form.transpose_x else 1,), (1 if form.transpose_w else 0,))
        return lax.dot_general(x, w, (summed, ((), ())), problem.precision, dtype)
    # lax's gradients fail where negative padding crops the whole input, so the crop is its own step.
    if any(min(window.low, window.high) < 0 for window in windows):
        x = lax.pad(
            x,
            np.zeros((), x.dtype),
            [(0, 0, 0), *((window.low, window.high, 0) for window in windows), (0, 0, 0)],
        )
        windows = tuple(dataclasses.replace(window, low=0, high=0) for window in windows)
    return convolve(
        x,
        w,
        [window.stride for window in windows],
        [(window.low, window.high) for window in windows],
        rhs_dilation=[window.dilation for window in windows],
        dimension_numbers=_channels_last(len(windows)),
        feature_group_count=form.groups,
        precision=problem.precision,
        preferred_element_type=dtype,
    )
