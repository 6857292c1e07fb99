"""Dequantizing, which marks the floats with their codes; and transposing, indexing and reshaping codes."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from pallas_kernels.problems import Quantized
from pallas_kernels.problems.geometry import cdiv
from pallas_kernels.problems.quantization import Quantization
from pallas_kernels.problems.strided import Strided
from pallas_kernels.support.compat import traces

Codes = Quantized[jax.Array]
# Takes some of the positions along an axis of an array, whatever its other axes.
Select = Callable[[jax.Array, int], jax.Array]

# An identity on floats, which also takes their codes and scales. Only fusion reads those two.
mark = core.Primitive("cubek_dequantized")
mark.def_impl(lambda floats, *_, quantization: floats)
mark.def_abstract_eval(lambda floats, *_, quantization: floats)
mlir.register_lowering(mark, lambda _, floats, *__, quantization: [floats])
ad.defjvp(mark, lambda tangent, *_, quantization: tangent, None, None)


def _batch(
    leaves: Sequence[jax.Array], axes: Sequence[int | None], *, quantization: Quantization
) -> tuple[jax.Array, int | None]:
    if None in axes[:2]:
        return leaves[0], axes[0]
    pairs = zip(leaves, axes, strict=True)
    leading = [leaf[None] if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
    return mark.bind(*leading, quantization=quantization), 0


batching.primitive_batchers[mark] = _batch


@functools.partial(jax.jit, static_argnums=1)
@traces.own_settings()
def dequantize(x: Codes, dtype: np.dtype | None = None) -> jax.Array:
    """The floats of `x`, marked with its codes for fusion. `dtype` may be wider than that of `x`."""
    floats = x.quantization.dequantize(x.codes, x.scales).astype(dtype or x.dtype)
    return mark.bind(floats, x.codes, x.scales, quantization=x.quantization)


def _with(x: Codes, fields: jax.Array, scales: jax.Array, block_size: int | None, axis: int) -> Codes:
    """Packs `fields`, one code to an element, into an array like `x`. `axis` counts from the front."""
    axis = axis - fields.ndim if block_size else -1
    quantization = Quantization(x.quantization.kind, block_size, axis, fields.shape[-1], x.dtype)
    return Quantized(quantization.pack(fields), scales, quantization)


def _blocks(x: Codes) -> tuple[int | None, int]:
    return x.quantization.block_size, x.quantization.axis % len(x.shape)


def transposed(x: Codes, order: Sequence[int]) -> Codes:
    if list(order) == sorted(order):
        return x
    size, axis = _blocks(x)
    fields = x.quantization.unpack(x.codes).transpose(order)
    return _with(x, fields, x.scales.transpose(order), size, list(order).index(axis))


def selected(x: Codes, axis: int, select: Select) -> Codes:
    """Takes positions along `axis`. If blocks lie along it, each position gets a scale of its own."""
    quantization, (size, block_axis) = x.quantization, _blocks(x)
    positions = select(jnp.arange(x.shape[axis], dtype=np.int32), 0)
    if x.scales.shape[axis] == 1:
        scales = x.scales
    elif size and axis == block_axis:
        scales = jnp.take(x.scales, positions // size, axis, mode="clip")
    else:
        scales = select(x.scales, axis)
    size = None if axis == block_axis else size
    if axis < len(x.shape) - 1:
        blocks = dataclasses.replace(quantization, block_size=size, axis=quantization.axis if size else -1)
        return Quantized(select(x.codes, axis), scales, blocks)
    holders = jnp.take(x.codes, positions // quantization.per_byte, axis, mode="clip")
    shifts = (positions % quantization.per_byte * quantization.bits).astype(np.uint8)
    return _with(x, holders >> shifts & np.uint8(2**quantization.bits - 1), scales, size, block_axis)


def reshaped(x: Codes, shape: tuple[int, ...]) -> Codes | None:
    """Reshapes `x` without dequantizing it, or gives None if the scales would not lie along the new axes."""
    if shape == x.shape:
        return x
    if (sharing := _sharing(x, shape)) is None:
        return None
    blocks = [(per, axis) for axis, per in enumerate(sharing) if 1 < per < shape[axis]]
    if len(blocks) > 1:
        return None
    scales = x.scales.reshape(tuple(map(cdiv, shape, sharing)))
    block_size, axis = blocks[0] if blocks else (None, len(shape) - 1)
    per_byte = x.quantization.per_byte
    if shape[-1] != x.shape[-1] and (shape[-1] % per_byte or x.shape[-1] % per_byte):
        return _with(x, x.quantization.unpack(x.codes).reshape(shape), scales, block_size, axis)
    quantization = Quantization(x.quantization.kind, block_size, axis - len(shape), shape[-1], x.dtype)
    return Quantized(x.codes.reshape(*shape[:-1], cdiv(shape[-1], per_byte)), scales, quantization)


def _sharing(x: Codes, shape: tuple[int, ...]) -> list[int] | None:
    """How many neighbours share a scale along each axis once `x` has this shape, if numbers can say it."""
    (block_size, block_axis), counts = _blocks(x), list(x.scales.shape)
    pers = [size if count == 1 else 1 for size, count in zip(x.shape, counts, strict=True)]
    ragged = {}
    if block_size and counts[block_axis] > 1:
        if x.shape[block_axis] % block_size:  # Such an axis must stay as it is.
            counts[block_axis] = x.shape[block_axis]
            ragged[Strided.dense(x.shape).axes[block_axis]] = block_size
        else:
            pers[block_axis] = block_size
    sizes = list(itertools.chain(*zip(counts, pers, strict=True)))
    scales, axes = (
        Strided.broadcast(sizes, [True, False] * len(counts)).reshaped(shape),
        Strided.dense(shape).axes,
    )
    if not (scales and ragged.keys() <= set(axes)):
        return None
    if any(not stride for axis in scales.axes for _, stride in axis[:-1]):
        return None
    shared = (math.prod(size for size, stride in axis if not stride) for axis in scales.axes)
    return list(map(ragged.get, axes, shared))
