"""Writes some gathers and scatters in terms that kernels take.

A loss picks each example's label from its row. That and its transpose become comparisons with an iota, and
then need no row in memory. A cache is written at one place, which is a `dynamic_update_slice`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.problems import dtypes
from pallas_kernels.problems.geometry import MAX_AXIS
from pallas_kernels.problems.strided import Shape
from pallas_kernels.support import jaxprs
from pallas_kernels.support.jaxprs import Equation, Jaxpr

_Mode = lax.GatherScatterMode
_MODES = _Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS


def gather(equation: Equation) -> Jaxpr | None:
    """A jaxpr for a `gather`, if it is of that kind."""
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims

    def picked(axis: int, x: jax.Array, indices: jax.Array) -> jax.Array:
        is_picked = _is_picked(equation, x.shape, axis, indices)
        values = jnp.where(is_picked, x, 0).sum(axis).ravel()  # XLA's maximum may drop a NaN.
        exists = (indices.ravel() >= 0) & (indices.ravel() <= _last(x.shape, axis, indices))
        values = jnp.where(exists, values, equation.params["fill_value"]) if _drops(equation) else values
        return values.astype(x.dtype).reshape(jaxprs.aval(equation.outvars[0]).shape)

    return _traced(equation, picked, numbers.start_index_map, *batching) if set(sizes) == {1} else None


def scatter_add(equation: Equation) -> Jaxpr | None:
    """A jaxpr for a `scatter-add`, if it is of that kind."""
    numbers, (_, indices, updates) = equation.params["dimension_numbers"], jaxprs.avals(equation.invars)
    batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims

    def added(axis: int, x: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        return jnp.where(_is_picked(equation, x.shape, axis, indices), x + _by_row(updates, x.shape, axis), x)

    is_single = updates.size == indices.size
    return _traced(equation, added, numbers.scatter_dims_to_operand_dims, *batching) if is_single else None


def scatter(equation: Equation) -> Jaxpr | None:
    """A jaxpr for a `scatter`, if it writes one window."""
    numbers, (x, indices, updates) = equation.params["dimension_numbers"], jaxprs.avals(equation.invars)
    indexed, lengths = (
        numbers.scatter_dims_to_operand_dims,
        (updates.shape[i] for i in numbers.update_window_dims),
    )
    if numbers.operand_batching_dims or indices.size != len(indexed) or equation.params["mode"] not in _MODES:
        return None
    if equation.params["update_jaxpr"] is not None:  # It applies a function to the old values.
        return None
    window = [1 if axis in numbers.inserted_window_dims else next(lengths) for axis in range(x.ndim)]

    def updated(x: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        given = dict(zip(indexed, indices.ravel(), strict=True))
        starts, values = (
            [given.get(axis, np.zeros((), indices.dtype)) for axis in range(x.ndim)],
            updates.reshape(window),
        )
        if _drops(equation):
            fits: jax.typing.ArrayLike = True
            for axis, start in given.items():
                fits &= (start >= 0) & (
                    start <= min(x.shape[axis] - window[axis], jnp.iinfo(start.dtype).max)
                )
            values = jnp.where(
                fits, values, lax.dynamic_slice(x, starts, window, allow_negative_indices=False)
            )
        return lax.dynamic_update_slice(x, values, starts, allow_negative_indices=False)

    return jax.make_jaxpr(updated)(x, indices, updates)


def _traced(
    equation: Equation, function: Callable[..., jax.Array], indexed: Shape, batch: Shape, index_batch: Shape
) -> Jaxpr | None:
    """The function's jaxpr, if there is one index for each row, and the two lie in one order."""
    x, indices, *_ = avals = jaxprs.avals(equation.invars)
    rows = [axis for axis, size in enumerate(x.shape) if size > 1 and axis not in indexed]
    pairs = [pair for pair in zip(batch, index_batch, strict=True) if pair[0] in rows]
    is_in_order = [axis for axis, _ in sorted(pairs, key=lambda pair: pair[1])] == rows
    if not (len(indexed) == 1 and is_in_order and indices.size * x.shape[indexed[0]] == x.size):
        return None
    if equation.params["mode"] not in _MODES or x.dtype not in dtypes.FLOATS or x.size > MAX_AXIS:
        return None
    return jax.make_jaxpr(functools.partial(function, indexed[0]))(*avals)


def _drops(equation: Equation) -> bool:
    return equation.params["mode"] == _Mode.FILL_OR_DROP


def _last(shape: Shape, axis: int, indices: jax.Array) -> np.ndarray:
    """The last place on the axis that the indices' dtype can hold."""
    return np.array(min(shape[axis] - 1, jnp.iinfo(indices.dtype).max), indices.dtype)


def _is_picked(equation: Equation, shape: Shape, axis: int, indices: jax.Array) -> jax.Array:
    clipped = jnp.clip(indices, 0, _last(shape, axis, indices))
    places = clipped.astype(np.int32)
    places = jnp.where(clipped == indices, places, -1) if _drops(equation) else places
    return lax.broadcasted_iota(np.int32, shape, axis) == _by_row(places, shape, axis)


def _by_row(values: jax.Array, shape: Shape, axis: int) -> jax.Array:
    return values.reshape(*shape[:axis], 1, *shape[axis + 1 :])
