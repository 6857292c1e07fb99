"""The pools and `max_unpool`, with their `custom_vjp`s."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cubek_jax.ops import arguments, eager
from cubek_jax.ops.arguments import Padding, PerAxis
from cubek_jax.primitives import sharding
from cubek_jax.primitives.base import Arrays, Type
from cubek_jax.primitives.pool import PoolPass, UnpoolPass
from cubek_jax.primitives.xla.pools import positions
from pallas_kernels.problems import Results, dtypes, geometry
from pallas_kernels.problems.arrays import described, plain
from pallas_kernels.problems.geometry import Adaptive, Window

Gradients = tuple[dict[str, jax.Array | None]]
Maxima = Any  # An array, or with `return_indices` a pair of them.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _maxima(options: PoolPass, operands: Arrays) -> Results:
    return options.bind(operands)


def _maxima_forward(options: PoolPass, operands: Arrays) -> tuple[Results, tuple[Type, jax.Array]]:
    """Saves the tap that won each window, and not the input."""
    results = options.of_kind("max", keeps_taps=True).bind(operands)
    residuals = Type.of(plain(operands["source"])), results["taps"]
    return results if options.keeps_taps else {"result": results["result"]}, residuals


def _maxima_backward(options: PoolPass, residuals: tuple[Type, jax.Array], cotangents: Results) -> Gradients:
    """Routes each cotangent to its winner."""
    source, taps = residuals
    routed = options.of_kind("max_route").bind({"source": cotangents["result"], "taps": taps})
    return ({"source": source.conform(routed["result"])},)


_maxima.defvjp(_maxima_forward, _maxima_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _averages(options: PoolPass, operands: Arrays) -> Results:
    return options.bind(operands)


def _averages_forward(options: PoolPass, operands: Arrays) -> tuple[Results, Type]:
    """Saves only the input's type, and no array."""
    return options.bind(operands), Type.of(plain(operands["source"]))


def _averages_backward(options: PoolPass, source: Type, cotangents: Results) -> Gradients:
    """Divides each cotangent evenly among the inputs of its window."""
    spread = options.of_kind("average_spread").bind({"source": cotangents["result"]})
    return ({"source": source.conform(spread["result"])},)


_averages.defvjp(_averages_forward, _averages_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _unpooled(options: UnpoolPass, operands: Arrays) -> Results:
    return options.bind(operands)


def _unpooled_forward(options: UnpoolPass, operands: Arrays) -> tuple[Results, tuple[Type, jax.Array]]:
    """Saves the indices."""
    return options.bind(operands), (Type.of(plain(operands["source"])), plain(operands["indices"]))


def _unpooled_backward(
    options: UnpoolPass, residuals: tuple[Type, jax.Array], cotangents: Results
) -> Gradients:
    """Gathers the cotangent at each index."""
    source, indices = residuals
    gathered = options.adjoint().bind({"source": cotangents["result"], "indices": indices})
    return ({"source": source.conform(gathered["result"]), "indices": None},)


_unpooled.defvjp(_unpooled_forward, _unpooled_backward)


@eager.cached("x")
def max_pool(
    x: ArrayLike,
    window_shape: PerAxis,
    strides: PerAxis,
    padding: Padding = "VALID",
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    backend: str | None = None,
) -> Maxima:
    """The maximum of each window.

    The first maximum wins a tie, a NaN beats every number, and padding never wins.

    Args:
      x: `[*batch, *spatial, channels]`, of floats or integers.
      window_shape: the window's size on each spatial axis. A bare int means that `x` has one batch axis.
      strides: an int, or one for each spatial axis.
      padding: "VALID", "SAME", "SAME_LOWER", an int, or for each axis an int or a `(low, high)` pair.
      dilation: the spacing of the window's taps.
      ceil_mode: whether to add a last window that overhangs the padding, if it starts before the input ends.
      return_indices: whether to return `(y, indices)`, with each maximum's int32 row-major spatial position.
      backend: "cpu", "hopper", "interpret" or "xla"; by default the best for the platform.

    Example:
      >>> ck.max_pool(jnp.ones((2, 8, 8, 4)), (3, 3), 2, padding=1).shape
      (2, 4, 4, 4)
    """
    x, windows = _sliding(x, window_shape, strides, padding, dilation, ceil_mode)
    return _max("max_pool", x, windows, return_indices, backend)


@eager.cached("x")
def avg_pool(
    x: ArrayLike,
    window_shape: PerAxis,
    strides: PerAxis,
    padding: Padding = "VALID",
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    backend: str | None = None,
) -> jax.Array:
    """The mean of each window of floats. The other arguments are `max_pool`'s.

    Args:
      count_include_pad: whether taps in the padding count. Those that `ceil_mode` adds never do.
    """
    x, windows = _sliding(x, window_shape, strides, padding, dilation, ceil_mode)
    return _average("avg_pool", x, windows, count_include_pad, backend)


@eager.cached("x")
def adaptive_avg_pool(x: ArrayLike, output_shape: PerAxis, *, backend: str | None = None) -> jax.Array:
    """The means of the windows `[floor(i * in / out), ceil((i + 1) * in / out))` on each spatial axis.

    Args:
      x: `[*batch, *spatial, channels]`.
      output_shape: the result's spatial sizes. A bare int means that `x` has one batch axis.

    Example:
      >>> ck.adaptive_avg_pool(jnp.ones((2, 7, 7, 512)), 1).shape
      (2, 1, 1, 512)
    """
    return _average("adaptive_avg_pool", *_adaptive(x, output_shape), True, backend)


@eager.cached("x")
def adaptive_max_pool(
    x: ArrayLike, output_shape: PerAxis, *, return_indices: bool = False, backend: str | None = None
) -> Maxima:
    """`max_pool` over the windows of `adaptive_avg_pool`."""
    return _max("adaptive_max_pool", *_adaptive(x, output_shape), return_indices, backend)


@eager.cached("y", "indices")
def max_unpool(
    y: ArrayLike, indices: ArrayLike, output_shape: PerAxis, *, backend: str | None = None
) -> jax.Array:
    """Zeros of spatial sizes `output_shape`, with each element of `y` at its index.

    Where an index repeats the last wins, and an index out of range is ignored.

    Example:
      >>> y, indices = ck.max_pool(jnp.ones((2, 8, 8, 4)), 2, 2, return_indices=True)
      >>> ck.max_unpool(y, indices, (8, 8)).shape
      (2, 8, 8, 4)
    """
    if isinstance(indices, np.ndarray) and indices.dtype.kind in "iu" and indices.itemsize > 4:
        # Indices that do not fit an int32 become -1, since JAX would wrap them into range.
        indices = np.where((indices >= 0) & (indices < 2**31), indices.astype(np.int32), -1)
    y, indices = arguments.array("y", y), arguments.array("indices", indices)
    sizes, shape = _ranked("y", y, "output_shape", output_shape, least=0)
    if indices.shape != y.shape:
        raise ValueError(f"indices must have the shape of y, {y.shape}, not {indices.shape}")
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"indices must be integers, as max_pool returns them, not {indices.dtype}")
    _check_indices_fit("y", sizes)
    _check_indices_fit("output_shape", shape)
    return _run_unpool(UnpoolPass(math.prod(shape), backend=arguments.backend(backend)), shape, y, indices)


def _ranked(name: str, x: jax.Array, option: str, value: PerAxis, least: int) -> tuple[tuple[int, ...], ...]:
    """The spatial sizes of `x`, and the per-axis option that gives their number."""
    if arguments.is_sequence(value):
        rank, source = len(value), f"{option}={value!r}"
    else:
        rank, source = (
            x.ndim - 2,
            f"{name} of shape {x.shape}, read as [batch, *spatial, channels] for a bare {option},",
        )
    arguments.check_rank(rank, source)
    sizes = arguments.spatial_shape(name, x, rank)
    if math.prod(arguments.known(x.shape[: -rank - 1])) > geometry.MAX_AXIS:
        raise ValueError(f"the batch axes of {name} may hold at most 2^30 images together, not {x.shape}")
    return sizes, arguments.per_axis(option, value, rank, least)


def _sliding(
    x: ArrayLike,
    window_shape: PerAxis,
    strides: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    ceil_mode: bool,
) -> tuple[jax.Array, tuple[Window, ...]]:
    x = arguments.array("x", x)
    sizes, taps = _ranked("x", x, "window_shape", window_shape, least=1)
    return x, arguments.windows(sizes, taps, strides, dilation, padding, ceil_mode=bool(ceil_mode))


def _adaptive(x: ArrayLike, output_shape: PerAxis) -> tuple[jax.Array, tuple[Window | Adaptive, ...]]:
    x = arguments.array("x", x)
    sizes, outputs = _ranked("x", x, "output_shape", output_shape, least=0)
    if 0 in sizes:
        raise ValueError(f"an adaptive pool needs an element on each spatial axis of x, unlike {x.shape}")
    windows = tuple(map(geometry.adaptive, sizes, outputs))
    if math.prod(window.taps for window in windows) >= 2**31:
        raise ValueError(f"output_shape={output_shape!r} makes windows of 2^31 elements or more from {sizes}")
    return x, windows


def _check_indices_fit(name: str, sizes: tuple[int, ...]) -> None:
    if math.prod(sizes) >= 2**31:
        raise ValueError(
            f"indices are int32, so the spatial axes of {name} must hold under 2^31, unlike {sizes}"
        )


def _max(
    op: str, x: jax.Array, windows: tuple[Window | Adaptive, ...], indexed: bool, backend: str | None
) -> Maxima:
    if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{op} takes floats or integers, but x is {x.dtype}; cast it")
    if indexed:
        _check_indices_fit("x", tuple(window.size for window in windows))
    return _run_max(
        PoolPass(op, "max", windows, keeps_taps=bool(indexed), backend=arguments.backend(backend)), x
    )


def _average(
    op: str, x: jax.Array, windows: tuple[Window | Adaptive, ...], include_pad: bool, backend: str | None
) -> jax.Array:
    if not dtypes.is_inexact(x.dtype):
        raise TypeError(f"{op} takes floats, but x is {x.dtype}; cast it with x.astype(jnp.float32)")
    backend = arguments.backend(backend)
    return _run_average(
        PoolPass(op, "average", windows, count_include_pad=bool(include_pad), backend=backend), x
    )


@functools.partial(jax.jit, static_argnums=0)
def _run_max(options: PoolPass, x: jax.Array) -> Maxima:
    results = options.bind({"source": x}, vjp=_maxima)
    if not options.keeps_taps:
        return results["result"]
    return results["result"], positions(options.problem(described({"source": x})), results["taps"])


@functools.partial(jax.jit, static_argnums=0)
def _run_average(options: PoolPass, x: jax.Array) -> jax.Array:
    return options.bind({"source": x}, vjp=_averages)["result"]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_unpool(options: UnpoolPass, shape: tuple[int, ...], y: jax.Array, indices: jax.Array) -> jax.Array:
    batch, channels = y.shape[: -len(shape) - 1], y.shape[-1]
    flat = (*batch, math.prod(y.shape[len(batch) : -1]), channels)
    y, indices = (sharding.gathered(x, range(len(batch), x.ndim - 1)) for x in (y, indices))
    narrowed = indices.astype(np.int32)
    if indices.dtype.itemsize > 4:
        narrowed = jnp.where(narrowed.astype(indices.dtype) == indices, narrowed, -1)
    results = options.bind({"source": y.reshape(flat), "indices": narrowed.reshape(flat)}, vjp=_unpooled)
    return results["result"].reshape(*batch, *shape, channels)
