"""Checks the options that the ops share, and turns them into window geometry."""

import math
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cubek_jax.primitives.dispatch import BACKENDS
from pallas_kernels.problems.geometry import MAX_AXIS, Window, cdiv, span

PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]

CONV_PADDINGS = ("CAUSAL", "CIRCULAR", "REFLECT")
MAX_RANK = 3
# An average counts its taps in f32, which holds every integer up to here.
MAX_WINDOW = 2**24
# Finding the taps that read an input multiplies two numbers below the stride, in int32.
MAX_DILATED_STRIDE = 2**15


def array(name: str, value: ArrayLike) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray) and not hasattr(value, "__jax_array__"):
        raise TypeError(f"{name} must be a JAX or NumPy array, not {type(value).__name__}; use jnp.asarray")
    if max(known(shape := getattr(value, "shape", ())), default=0) > MAX_AXIS:
        raise ValueError(f"{name} has shape {shape}, but an axis may hold at most 2^30 elements; split it")
    return jnp.asarray(value)


def known(sizes: Sequence[int]) -> list[int]:
    """The sizes that are concrete. `jax.export` may leave others symbolic."""
    return [size for size in sizes if not jax.export.is_symbolic_dim(size)]


def backend(value: str | None) -> str | None:
    if value is not None and value not in BACKENDS:
        raise ValueError(f"backend must be None or one of {BACKENDS}, not {value!r}")
    return value


def is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def integer(name: str, value: SupportsIndex, least: int | None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} takes Python or NumPy integers, known while tracing, not {value!r}")
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    if abs(number) > MAX_AXIS:
        raise ValueError(f"{name} may be at most 2^30 in size, not {number}")
    return number


def _entries(name: str, value: object, rank: int) -> Sequence[Any]:
    if not is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(
            f"{name}={value!r} must be one int, or have an entry for each of {rank} spatial axes"
        )
    return value


def per_axis(name: str, value: PerAxis, rank: int, least: int = 1) -> tuple[int, ...]:
    return tuple(integer(name, entry, least) for entry in _entries(name, value, rank))


def check_rank(rank: int, source: str) -> None:
    if not 1 <= rank <= MAX_RANK:
        raise ValueError(f"there must be 1 to {MAX_RANK} spatial axes, but {source} gives {rank}")


def spatial_shape(name: str, x: jax.Array, rank: int) -> tuple[int, ...]:
    if x.ndim < rank + 1:
        raise ValueError(
            f"{name} must be [*batch, *spatial, channels] with {rank} spatial axes, not {x.shape}"
        )
    if len(known(sizes := x.shape[-rank - 1 : -1])) < rank:
        raise ValueError(
            f"only the batch axes of {name} may be symbolic, not {x.shape}; ck.lax and ck.accelerate take any"
        )
    return sizes


def padding_mode(padding: Padding) -> str | None:
    """The name of the padding in capitals, or None if it is given in numbers."""
    if not isinstance(padding, str):
        return None
    if padding.upper() in CONV_PADDINGS:
        raise ValueError(f"padding={padding!r} is for conv alone; here, pad x with jnp.pad and give numbers")
    if padding.upper() not in ("VALID", "SAME", "SAME_LOWER"):
        raise ValueError(
            f'padding must be "VALID", "SAME", "SAME_LOWER", an int or one per axis, or for conv one of '
            f"{CONV_PADDINGS}, not {padding!r}"
        )
    return padding.upper()


def is_same(padding: Padding) -> bool:
    return padding_mode(padding) in ("SAME", "SAME_LOWER")


def padding_pairs(padding: Padding, rank: int, least: int | None) -> list[tuple[int, int]]:
    """The `(low, high)` padding of each axis, for any padding but SAME."""
    if rank == 1 and is_sequence(padding) and len(padding) == 2 and not is_sequence(padding[0]):
        raise ValueError(
            f"padding={padding!r} is read per axis; for a 1-D (low, high) pair write [{padding!r}]"
        )
    pairs = []
    for entry in _entries("padding", 0 if padding_mode(padding) else padding, rank):
        pair = entry if is_sequence(entry) else (entry, entry)
        if len(pair) != 2:
            raise ValueError(f"each entry of padding must be an int or a (low, high) pair, not {entry!r}")
        pairs.append((integer("padding", pair[0], least), integer("padding", pair[1], least)))
    return pairs


def windows(
    sizes: Sequence[int],
    taps: Sequence[int],
    strides: PerAxis,
    dilation: PerAxis,
    padding: Padding,
    *,
    ceil_mode: bool = False,
    may_crop: bool = False,
) -> tuple[Window, ...]:
    rank = len(sizes)
    axes = list(
        zip(
            sizes, taps, per_axis("strides", strides, rank), per_axis("dilation", dilation, rank), strict=True
        )
    )
    if is_same(padding):
        totals = [
            max(0, (cdiv(size, stride) - 1) * stride + span(count, gap) - size)
            for size, count, stride, gap in axes
        ]
        lows = [(total + (padding_mode(padding) == "SAME_LOWER")) // 2 for total in totals]
        pairs, ceil_mode = [(low, total - low) for low, total in zip(lows, totals, strict=True)], False
    else:
        pairs = padding_pairs(padding, rank, None if may_crop else 0)
    result = tuple(Window.sliding(*axis, pair, ceil_mode) for axis, pair in zip(axes, pairs, strict=True))
    if any(window.size + window.low + window.high < 0 for window in result):
        raise ValueError(f"padding={padding!r} crops more than the spatial sizes {tuple(sizes)} hold")
    check_limits(result)
    return result


def check_limits(axes: Sequence[Window]) -> None:
    if math.prod(window.taps for window in axes) > MAX_WINDOW:
        raise ValueError(f"a window may have at most 2^24 taps, not {tuple(window.taps for window in axes)}")
    for window in axes:
        if (
            max(
                window.size + abs(window.low) + abs(window.high),
                span(window.taps, window.dilation),
                window.outputs,
            )
            > MAX_AXIS
        ):
            raise ValueError(
                f"a padded axis, and a dilated window, may span at most 2^30 elements; got "
                f"size {window.size}, padding {(window.low, window.high)}, window {window.taps} and "
                f"dilation {window.dilation}"
            )
        if window.dilation > 1 and window.stride > MAX_DILATED_STRIDE:
            raise ValueError(
                f"with dilation, strides may be at most {MAX_DILATED_STRIDE}, not {window.stride}"
            )


def activations(dtype: object) -> str | None:
    """The name of the dtype that activations may be rounded to."""
    if dtype is not None and (getattr(dtype, "__name__", None) or str(dtype)) != "int8":
        raise ValueError(f'activations must be None or "int8", not {dtype!r}')
    return None if dtype is None else "int8"
