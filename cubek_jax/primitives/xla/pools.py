"""Pools from lax's `reduce_window`, gathers and scatters."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax.primitives.xla.adjoints import adjoint
from pallas_kernels import problems
from pallas_kernels.errors import require
from pallas_kernels.language import summation, windows
from pallas_kernels.language.indices import Index, Traced, int32, unravel
from pallas_kernels.problems import Pool, Results, Unpool, dtypes
from pallas_kernels.problems.geometry import Adaptive, Window
from pallas_kernels.support.compat import traces

Candidate = tuple[jax.Array, jax.Array]  # A value, and its position in the image or -1.


def pool(problem: Pool, source: jax.Array, taps: jax.Array | None = None) -> Results:
    if problems.is_empty(problem):
        fills = {
            "result": dtypes.lowest(source.dtype) if problem.kind == "max" else 0,
            "taps": problem.window_size,
        }
        return {
            name: jnp.full(array.shape, fills[name], array.dtype) for name, array in problem.results.items()
        }
    if problem.kind == "max":
        return _max(problem, source)
    wide = source.astype(dtypes.accumulator(source.dtype))
    if taps is not None:
        pick = functools.partial(_pick, problem, taps)
        result = adjoint(pick, problem.result.shape, wide) if problem.is_adjoint else pick(wide)
    elif problem.kind == "average":
        result = _window_sums(problem, wide) / _divisors(problem, wide.dtype)
    elif problem.kind == "average_spread":
        result = _window_sums(problem, wide / _divisors(problem, wide.dtype))
    else:
        assert problem.kind in ("sum", "sum_spread"), problem.kind
        result = _window_sums(problem, wide)
    return {"result": result.astype(source.dtype)}


def _by_output(problem: Pool, function: Callable[[windows.Axis, Index], Index]) -> list[jax.Array]:
    """`function` of every output along each spatial axis, shaped to broadcast against the result."""
    # A table is read whole, since the index is every output in order.
    tables = list(map(windows.tables, problem.windows))
    axes = windows.with_tables(windows.axes(problem), tables, lambda table, _: Traced(jnp.asarray(table)))
    outputs = [Traced(lax.iota(np.int32, window.outputs)) for window in problem.windows]
    vectors = list(map(int32, map(function, axes, outputs)))
    return [jnp.reshape(vector, (-1, *[1] * (len(axes) - i))) for i, vector in enumerate(vectors)]


def _divisors(problem: Pool, dtype: np.dtype) -> jax.Array:
    counts = _by_output(problem, lambda axis, output: axis.divisor(output))
    return functools.reduce(jnp.multiply, [count.astype(dtype) for count in counts])


def _starts(problem: Pool) -> list[jax.Array]:
    return _by_output(problem, lambda axis, output: axis.start(output))


def _reduce(
    spatial: Sequence[Window | Adaptive],
    arrays: Sequence[jax.Array],
    initial: Sequence[float],
    combine: Callable[..., object],
) -> tuple[jax.Array, ...]:
    """`reduce_window`, after each adaptive axis is gathered into windows of one length."""
    still = Window(1, 1, 1)
    axes = [still] * (arrays[0].ndim - len(spatial) - 1)
    for window in spatial:
        if isinstance(window, Adaptive):
            arrays = [
                _side_by_side(x, len(axes), window, fill) for x, fill in zip(arrays, initial, strict=True)
            ]
            window = Window(window.outputs * window.taps, window.outputs, window.taps, stride=window.taps)
        axes.append(window)
    axes.append(still)
    starts = tuple(np.array(value, x.dtype) for value, x in zip(initial, arrays, strict=True))
    # lax knows its own sum and maximum only on a single array.
    results = lax.reduce_window(
        tuple(arrays) if len(arrays) > 1 else arrays[0],
        starts if len(arrays) > 1 else starts[0],
        combine,
        [axis.taps for axis in axes],
        [axis.stride for axis in axes],
        [(axis.low, max(axis.overhang, 0)) for axis in axes],
        window_dilation=[axis.dilation for axis in axes],
    )
    return results if len(arrays) > 1 else (results,)


def _add(spatial: Sequence[Window | Adaptive], x: jax.Array) -> jax.Array:
    return _reduce(spatial, [x], [0], lax.add)[0]


def _side_by_side(x: jax.Array, axis: int, window: Adaptive, fill: float) -> jax.Array:
    tap = np.arange(window.taps)
    places = np.where(tap < window.lengths()[:, None], window.starts()[:, None] + tap, window.size).ravel()
    return jnp.take(x, places, axis, mode="fill", fill_value=fill)


def _window_sums(problem: Pool, x: jax.Array) -> jax.Array:
    """The sum of each window, or the adjoint. `reduce_window` adds one by one, so long ones go in runs."""
    if math.prod(problem.visits) <= summation.LONG_RUN:
        at_once = functools.partial(_add, problem.windows)
        return adjoint(at_once, problem.result.shape, x) if problem.is_adjoint else at_once(x)
    for axis, window in enumerate(problem.windows, len(problem.batch_shape)):
        x = jnp.moveaxis(x, axis, -2)
        if isinstance(window, Adaptive):
            window = window.transposed() if problem.is_adjoint else window
            x = _side_by_side(x, -2, window, 0).reshape(
                *x.shape[:-2], window.outputs, window.taps, x.shape[-1]
            )
            x = _sums_in_runs(Window(window.taps, 1, window.taps), x)[..., 0, :]
        elif problem.is_adjoint:
            x = adjoint(
                functools.partial(_sums_in_runs, window), (*x.shape[:-2], window.size, x.shape[-1]), x
            )
        else:
            x = _sums_in_runs(window, x)
        x = jnp.moveaxis(x, -2, axis)
    return x


def _sums_in_runs(window: Window, x: jax.Array) -> jax.Array:
    """Window sums along the axis before the channels: first of runs of taps, and then of those runs."""
    run = summation.SHORT_RUN
    if window.taps <= run:
        return _add([window], x)
    whole, rest = divmod(window.taps, run)
    gap = run * window.dilation
    stride = window.stride if window.outputs > 1 else gap
    step = math.gcd(stride, gap)
    padding = [(0, 0, 0)] * (x.ndim - 2) + [(window.low, window.overhang, 0), (0, 0, 0)]
    x = lax.pad(x, np.zeros((), x.dtype), padding)
    runs = _add([Window.sliding(x.shape[-2], run, step, window.dilation, (0, 0))], x)
    sums = _sums_in_runs(Window(runs.shape[-2], window.outputs, whole, stride // step, gap // step), runs)
    sums = sums[..., : window.outputs, :]
    if rest:
        ends = x[..., whole * gap :, :]
        sums += _add([Window(ends.shape[-2], window.outputs, rest, stride, window.dilation)], ends)
    return sums


def _places(problem: Pool) -> int:
    places = math.prod(window.size for window in problem.windows)
    require(places < 2**31, "xla finds maxima by int32 position, so an image must be below 2^31", size=places)
    return places


def _better(first: Candidate, second: Candidate) -> Candidate:
    """The larger candidate: the earlier of two equal values, the later of two NaNs, and never padding."""
    (old, i), (new, j) = first, second
    wins = jnp.where(new != new, (old == old) | (j > i), (new > old) | ((new == old) & (j < i)))
    wins = (i < 0) | ((j >= 0) & wins)
    return jnp.where(wins, new, old), jnp.where(wins, j, i)


def _max(problem: Pool, x: jax.Array) -> Results:
    lowest = dtypes.lowest(x.dtype)
    if not problem.keeps_taps:
        return {"result": _reduce(problem.windows, [x], [lowest], lax.max)[0]}
    sizes = [window.size for window in problem.windows]
    numbered = jnp.broadcast_to(lax.iota(np.int32, _places(problem)).reshape(*sizes, 1), x.shape)
    result, winners = _reduce(problem.windows, [x, numbered], [lowest, -1], _better)
    taps = jnp.zeros_like(winners)
    for window, place, start in zip(
        problem.windows, unravel(Traced(winners), sizes), _starts(problem), strict=True
    ):
        taps = taps * window.taps + (int32(place) - start) // window.dilation
    return {
        "result": result,
        "taps": jnp.where(winners < 0, problem.window_size, taps).astype(problem.taps.dtype),
    }


@traces.own_settings()
def positions(problem: Pool, taps: jax.Array) -> jax.Array:
    """The row-major position in the input of each winning tap, or -1 for a window that is all padding."""
    taps = taps.astype(np.int32)
    along_axes = unravel(Traced(taps), [window.taps for window in problem.windows])
    position = jnp.zeros_like(taps)
    for window, tap, start in zip(problem.windows, along_axes, _starts(problem), strict=True):
        position = position * window.size + start + int32(tap * window.dilation)
    return jnp.where(taps == problem.window_size, -1, position)


def _gather(x: jax.Array, places: jax.Array) -> jax.Array:
    """Gathers along the axis before the channels, with zero for a negative place."""
    return jnp.take_along_axis(x, jnp.where(places < 0, x.shape[-2], places), -2, mode="fill", fill_value=0)


def _pick(problem: Pool, taps: jax.Array, x: jax.Array) -> jax.Array:
    places = positions(problem, taps).reshape(*problem.batch_shape, -1, x.shape[-1])
    return _gather(x.reshape(*problem.batch_shape, _places(problem), -1), places).reshape(taps.shape)


def unpool(problem: Unpool, source: jax.Array, indices: jax.Array) -> jax.Array:
    if problems.is_empty(problem):
        return jnp.zeros(problem.result.shape, problem.result.dtype)
    if indices.ndim > 2:
        # vmap marks the scatter's batch axes, which lets XLA shard it along them.
        return jax.vmap(functools.partial(unpool, problem))(source, indices)
    rows, channels = jnp.indices(indices.shape, np.int32, sparse=True)
    unowned = jnp.full((problem.places, indices.shape[-1]), -1, np.int32)
    places = jnp.where(indices < 0, problem.places, indices)
    owners = unowned.at[places, channels].max(jnp.broadcast_to(rows, indices.shape), mode="drop")
    if problem.is_adjoint:
        return _gather(source, jnp.where(_gather(owners, indices) == rows, indices, -1))
    return _gather(source, owners)
