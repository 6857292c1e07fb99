"""Products from lax's dot and convolution."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax.primitives.xla.adjoints import adjoint
from pallas_kernels import problems
from pallas_kernels.problems import Operands, Product, Quantized, Results, dtypes
from pallas_kernels.problems.geometry import span
from pallas_kernels.problems.product import SLOTS, factor_slots


def product(problem: Product, operands: Operands[jax.Array]) -> Results:
    arrays = {
        name: operand.quantization.dequantize(operand.codes, operand.scales)
        if isinstance(operand, Quantized)
        else operand
        for name, operand in operands.items()
    }
    sums = jnp.zeros((), problem.accumulator) if problems.is_empty(problem) else _sums(problem, arrays)
    return problem.finish_whole(sums, arrays.get("bias"))


def _sums(problem: Product, arrays: dict[str, jax.Array]) -> jax.Array:
    rank, dtype = problem.form.rank, jnp.promote_types(*(factor.dtype for factor in problem.factors))
    if problem.slot == "y":
        # Integers are widened first: GPUs have no integer convolution into a wider type.
        dtype = dtype if dtypes.is_float(dtype) else problem.accumulator
        forward = functools.partial(_forward, problem, dtype=problem.accumulator)
        return _summed(problem, _mapped(forward, rank, arrays["x"].astype(dtype), arrays["w"].astype(dtype)))
    if problem.form.windows and not dtypes.is_inexact(problem.accumulator):
        factors = (arrays[slot].astype(problem.accumulator) for slot in factor_slots(problem.slot))
        return _summed(problem, _mapped(functools.partial(_integer_adjoint, problem), rank, *factors))
    # XLA sums half types in f32 and rounds once, which is the result unless more must be done to the sums.
    instances = jnp.broadcast_shapes(*(problem.array(slot).shape[:-rank] for slot in SLOTS))
    spreads = jnp.broadcast_shapes(problem.x.shape[:-rank], problem.w.shape[:-rank]) != instances
    if problem.bias or problem.epilogue or spreads or problem.result.dtype != dtype:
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
    axes = [i for i, size in enumerate(problem.result.shape[: -problem.form.rank]) if size == 1]
    return sums.sum(axes, sums.dtype, keepdims=True)


def _integer_adjoint(problem: Product, first: jax.Array, second: jax.Array) -> jax.Array:
    """Written out, since JAX's transposes take the cotangent of an integer for a bool."""
    windows, groups = problem.form.windows, problem.form.groups
    spatial = "DHW"[-len(windows) :]
    strides, dilation = [window.stride for window in windows], [window.dilation for window in windows]
    if problem.slot == "w":
        padding = [(window.low, window.overhang) for window in windows]
        layouts = f"C{spatial}N", f"I{spatial}O", f"{spatial}NC"
        return lax.conv_general_dilated(first, second, dilation, padding, None, strides, layouts, 1, groups)
    *taps, inputs, _ = first.shape
    w = jnp.flip(first, range(len(taps))).reshape(*taps, inputs, groups, -1).swapaxes(-3, -1)
    reaches = [span(window.taps, window.dilation) - 1 for window in windows]
    padding = [
        (reach - window.low, reach - window.overhang) for window, reach in zip(windows, reaches, strict=True)
    ]
    layouts = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    return lax.conv_general_dilated(
        second,
        w.reshape(*taps, -1, groups * inputs),
        [1] * len(taps),
        padding,
        strides,
        dilation,
        layouts,
        groups,
    )


def _forward(problem: Product, x: jax.Array, w: jax.Array, dtype: np.dtype) -> jax.Array:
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
    spatial = "DHW"[-len(windows) :]
    return lax.conv_general_dilated(
        x,
        w,
        [window.stride for window in windows],
        [(window.low, window.high) for window in windows],
        rhs_dilation=[window.dilation for window in windows],
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=form.groups,
        precision=problem.precision,
        preferred_element_type=dtype,
    )
