"""`conv` and `conv_transpose`. Their `custom_vjp` is in `products.py`."""

import json
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from cubek_jax.ops import arguments, eager, products
from cubek_jax.ops.arguments import Padding, PerAxis
from cubek_jax.ops.quantized_array import QuantizedArray, as_operand
from cubek_jax.primitives import sharding
from cubek_jax.primitives.liberties import Liberties
from pallas_kernels.errors import require
from pallas_kernels.problems import dtypes
from pallas_kernels.problems.geometry import Window, span
from pallas_kernels.problems.product import Form

Weights = jax.Array | QuantizedArray


def _check_winograd(windows: Sequence[Window], x: jax.Array, w: Weights) -> None:
    taps, strides, dilation = zip(
        *((window.taps, window.stride, window.dilation) for window in windows), strict=True
    )
    dtype = jnp.result_type(x, w.dtype if isinstance(w, QuantizedArray) else w)
    require(
        Form(tuple(windows)).suits_winograd and dtypes.is_float(dtype),
        'algorithm="winograd" takes floats, a 3x3 window, strides=1 and dilation=1',
        dtype=dtype,
        window=taps,
        strides=strides,
        dilation=dilation,
    )


# The algorithms that a user may choose, each with its check for every backend. Routines accept them by name.
_ALGORITHMS: dict[str, Callable[[Sequence[Window], jax.Array, Weights], None]] = {
    "direct": lambda windows, x, w: None,
    "winograd": _check_winograd,
}


def checked_liberties(algorithm: str, activations: DTypeLike | None) -> Liberties:
    if algorithm not in tuple(_ALGORITHMS):
        raise ValueError(f"algorithm must be {' or '.join(map(json.dumps, _ALGORITHMS))}, not {algorithm!r}")
    return Liberties(algorithm, arguments.activations(activations))


@eager.cached("x", "w", "bias")
def conv(
    x: ArrayLike,
    w: ArrayLike | QuantizedArray,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    groups: int = 1,
    epilogue: Callable[[jax.Array], jax.Array] | None = None,
    precision: lax.PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    backend: str | None = None,
    blueprint: products.Blueprints = None,
    algorithm: str = "direct",
    activations: DTypeLike | None = None,
) -> jax.Array:
    """A channels-last convolution over 1 to 3 spatial axes: `epilogue(x * w + bias)`.

    Args:
      x: `[*batch, *spatial, in]`, with any number of batch axes.
      w: `[*window, in // groups, out]`. It may be a `QuantizedArray`.
      bias: `[out]`.
      strides: an int, or one for each spatial axis.
      padding: "VALID", "SAME", "SAME_LOWER", an int, or for each axis an int or a `(low, high)` pair.
        Negative padding crops. Also Flax's "CIRCULAR", "REFLECT" and, over one axis, "CAUSAL".
      dilation: the spacing of the window's taps; an int, or one for each spatial axis.
      groups: the number of independent groups of channels; `in` for a depthwise convolution.
      epilogue: an elementwise function, applied inside the kernel before the result is rounded.
      precision: as in lax. On CPU, f32 is full f32 unless this is a dot algorithm of bf16.
      out_dtype: the result's dtype. By default the operands' promotion, or int32 for int8 and uint8.
      backend: "cpu", "hopper", "interpret" or "xla"; by default the best for the platform.
      blueprint: a `Blueprint` for the forward pass, or a dict by "forward", "input_grad" and "weight_grad".
      algorithm: "direct", or "winograd" for floats, a 3x3 window, stride 1 and no dilation. On CPU that
        multiplies up to four times less, in each of the three passes where that is faster.
        It rounds differently, and spreads a NaN across its tile.
      activations: "int8" allows `x` to be rounded to bytes where `w` is integer codes, as in `matmul`.

    Example:
      >>> ck.conv(jnp.ones((2, 9, 9, 3)), jnp.ones((3, 3, 3, 16)), strides=2, padding="SAME").shape
      (2, 5, 5, 16)
    """
    liberties = checked_liberties(algorithm, activations)
    x, w, sizes, groups = _operands(x, w, groups)
    _check_channels(x, w, w.shape[-2] * groups, f"[*window, in // groups, out] with groups={groups}")
    if isinstance(padding, str) and padding.upper() in arguments.CONV_PADDINGS:
        x, padding = _padded_as_in_flax(x, w.shape[:-2], dilation, padding.upper())
        sizes = x.shape[-w.ndim + 1 : -1]
    windows = arguments.windows(sizes, w.shape[:-2], strides, dilation, padding, may_crop=True)
    _ALGORITHMS[algorithm](windows, x, w)
    return products.apply(
        "conv",
        form := Form(windows, groups, **liberties._asdict()),
        {"x": x, "w": _readable(form, w)},
        (*x.shape[: -w.ndim + 1], *(window.outputs for window in windows), w.shape[-1]),
        bias=bias,
        channels=w.shape[-1],
        epilogue=epilogue,
        precision=precision,
        out_dtype=out_dtype,
        backend=backend,
        blueprint=blueprint,
    )


@eager.cached("x", "w", "bias")
def conv_transpose(
    x: ArrayLike,
    w: ArrayLike | QuantizedArray,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = "VALID",
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    epilogue: Callable[[jax.Array], jax.Array] | None = None,
    precision: lax.PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    backend: str | None = None,
    blueprint: products.Blueprints = None,
) -> jax.Array:
    """The adjoint of `conv` with the same `w` and options, plus `bias`. The other arguments are `conv`'s.

    Args:
      x: `[*batch, *spatial, in]`.
      w: `[*window, out // groups, in]`, as with Flax's `transpose_kernel=True`.
      padding: that of the `conv`, so it shortens the result. "SAME" gives `size * stride` outputs.
      output_padding: further outputs at the high end, fewer than `max(stride, dilation)`; 0 under "SAME".

    Example:
      >>> ck.conv_transpose(jnp.ones((2, 5, 5, 16)), jnp.ones((4, 4, 3, 16)), strides=2, padding=1).shape
      (2, 10, 10, 3)
    """
    x, w, sizes, groups = _operands(x, w, groups)
    _check_channels(x, w, w.shape[-1], "[*window, out // groups, in]")
    windows = _transposed_windows(sizes, w.shape[:-2], strides, dilation, padding, output_padding)
    channels = w.shape[-2] * groups
    return products.apply(
        "conv_transpose",
        form := Form(windows, groups),
        {"y": x, "w": _readable(form, w)},
        (*x.shape[: -w.ndim + 1], *(window.size for window in windows), channels),
        bias=bias,
        channels=channels,
        epilogue=epilogue,
        precision=precision,
        out_dtype=out_dtype,
        backend=backend,
        blueprint=blueprint,
    )


def _operands(
    x: ArrayLike, w: ArrayLike | QuantizedArray, groups: int
) -> tuple[jax.Array, Weights, tuple[int, ...], int]:
    x, groups = arguments.array("x", x), arguments.integer("groups", groups, 1)
    w = w if isinstance(w, QuantizedArray) else arguments.array("w", w)
    arguments.check_rank(w.ndim - 2, f"w of shape {w.shape}, read as [*window, in, out],")
    if 0 in w.shape[:-2]:
        raise ValueError(f"the window of w must have at least one tap on each axis, not {w.shape[:-2]}")
    if w.shape[-1] % groups:
        raise ValueError(f"groups={groups} must divide the last axis of w, which has shape {w.shape}")
    return x, w, arguments.spatial_shape("x", x, w.ndim - 2), groups


def _readable(form: Form, w: Weights) -> Weights:
    """`w` as it is, or dequantized if no kernel can read its codes."""
    is_readable = not isinstance(w, QuantizedArray) or form.takes_quantized(
        "w", jax.eval_shape(as_operand, w)
    )
    return w if is_readable else jnp.asarray(w)


def _padded_as_in_flax(
    x: jax.Array, taps: Sequence[int], dilation: PerAxis, mode: str
) -> tuple[jax.Array, Padding]:
    """Pads `x` for CIRCULAR or REFLECT. Returns it, and the zero padding that is left to the kernel."""
    rank = len(taps)
    spans = list(map(span, taps, arguments.per_axis("dilation", dilation, rank)))
    if mode == "CAUSAL":
        if rank != 1:
            raise ValueError(
                f'padding="CAUSAL" is for one spatial axis, but the window of w is {tuple(taps)}'
            )
        return x, [(spans[0] - 1, 0)]
    pairs = [((length - 1) // 2, length // 2) for length in spans]
    sizes = x.shape[-rank - 1 : -1]
    arguments.windows(sizes, taps, 1, dilation, pairs)  # Checks the limits before anything is copied.
    if 0 in sizes:
        raise ValueError(f'padding="{mode}" needs an element on each spatial axis of x, unlike {x.shape}')
    x = sharding.gathered(x, range(x.ndim - rank - 1, x.ndim - 1))
    widths = [(0, 0)] * (x.ndim - rank - 1) + pairs + [(0, 0)]
    return jnp.pad(x, widths, "wrap" if mode == "CIRCULAR" else "reflect"), "VALID"


def _check_channels(x: jax.Array, w: Weights, expected: int, layout: str) -> None:
    if x.shape[-1] == expected:
        return
    axis = x.ndim - w.ndim + 1
    remedy = "the two must agree"
    if x.shape[-1] in w.shape[-2:] and x.shape[axis] != expected:
        remedy = "if w has its last two axes the other way round, use jnp.swapaxes(w, -1, -2)"
    elif x.shape[axis] == expected or (x.shape[axis] == w.shape[1] and len(set(w.shape[2:])) == 1):
        remedy = f"x looks channels-first, but channels go last: use jnp.moveaxis(x, {axis}, -1)"
    raise ValueError(
        f"x of shape {x.shape} has {x.shape[-1]} channels, but w of shape {w.shape}, read as {layout}, "
        f"takes {expected}; {remedy}"
    )


def _transposed_windows(
    outputs: Sequence[int],
    taps: Sequence[int],
    strides: PerAxis,
    dilation: PerAxis,
    padding: Padding,
    output_padding: PerAxis,
) -> tuple[Window, ...]:
    """The windows of the convolution whose result has the sizes `outputs`."""
    rank = len(outputs)
    steps, gaps = (
        arguments.per_axis("strides", strides, rank),
        arguments.per_axis("dilation", dilation, rank),
    )
    extras = arguments.per_axis("output_padding", output_padding, rank, least=0)
    if arguments.is_same(padding):
        if any(extras):
            raise ValueError(f"output_padding must be 0 under padding={padding!r}, not {output_padding!r}")
        sizes = [count * step for count, step in zip(outputs, steps, strict=True)]
        return arguments.windows(sizes, taps, steps, gaps, padding)
    windows = []
    pairs = arguments.padding_pairs(padding, rank, least=0)
    for count, length, stride, gap, extra, (low, high) in zip(
        outputs, taps, steps, gaps, extras, pairs, strict=True
    ):
        if extra >= max(stride, gap):
            raise ValueError(
                f"output_padding={output_padding!r} must be below max(stride, dilation) on each axis"
            )
        size = (count - 1) * stride + span(length, gap) - low - high + extra
        if size < 0 < count:
            raise ValueError(
                f"padding={padding!r} crops more than the result holds, leaving a size of {size}"
            )
        # With output_padding at or past the stride, a plain convolution would have further outputs.
        windows.append(Window(max(size, 0), count, length, stride, gap, low, high - extra))
    arguments.check_limits(windows)
    return tuple(windows)
