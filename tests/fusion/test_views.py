"""Views and broadcasts, against NumPy on arrays of element numbers."""

import math

import jax
import numpy as np
import pytest

from cubek_jax.primitives import fused
from cubek_jax.programs.fusion import graph, reading, running
from pallas_kernels.problems.strided import Strided, shape_with


def test_a_broadcast_is_the_same_under_any_reshape():
    broadcast = Strided.broadcast((8, 7, 7, 1, 64), (True, False, False, True, True))
    assert broadcast == Strided.broadcast((2, 4, 49, 64), (True, True, False, True))
    assert (broadcast.count, broadcast.cuts) == (512, {64, 49 * 64})
    assert broadcast.within((8, 49, 4, 16)) == (8, 1, 4, 16)
    assert shape_with(24, frozenset({4, 12})) == (2, 3, 4)
    assert shape_with(24, frozenset({4, 6})) is None


@pytest.mark.parametrize("seed", range(40))
def test_a_view_names_the_elements_that_numpy_takes(seed):
    rng, numbers = np.random.default_rng(seed), np.arange(4 * 6 * 12).reshape(4, 6, 12)
    view = Strided.dense(numbers.shape)
    for _ in range(4):
        order = rng.permutation(3)
        ranges = [range(rng.integers(size // 2 + 1), size, rng.integers(1, 3)) for size in numbers.shape]
        shape = (first := math.gcd(numbers.size, 2), second := math.gcd(numbers.size // first, 3), -1)
        changes = [
            (view.taken(order), numbers.transpose(order)),
            (view.sliced(ranges), numbers[np.ix_(*ranges)]),
            (view.reshaped((first, second, numbers.size // (first * second))), numbers.reshape(shape)),
        ]
        view, numbers = max(changes, key=lambda change: rng.random() if change[0] else -1)
        merged = view.merged
        places = np.tensordot(merged.strides, np.indices(merged.shape), 1) + merged.offset
        np.testing.assert_array_equal(places.reshape(view.shape), numbers)


def rearranged(rng, x, numpy):
    """A few random steps, the same for NumPy and for JAX."""
    for _ in range(6):
        axis = int(rng.integers(x.ndim))
        match rng.integers(6):
            case 0:
                x = x.transpose(rng.permutation(x.ndim).tolist())
            case 1:
                first = int(rng.choice([size for size in (1, 2, 3, 4, 6) if x.size % size == 0]))
                x = x.reshape(first, math.gcd(x.size // first, int(rng.choice([2, 3, 4]))), -1)
            case 2:
                x = numpy.broadcast_to(numpy.expand_dims(x, axis), (*x.shape[:axis], 2, *x.shape[axis:]))
            case 3:
                x = x + 2 * x.sum(axis, keepdims=True)
            case 4:
                x = x - x.T.reshape(x.shape)
            case 5:
                x = (
                    numpy.concatenate([numpy.flip(x, axis), x], axis)
                    .max(0, keepdims=True)
                    .sum(-1, keepdims=True)
                    + x.max()
                )
    return x


@pytest.mark.parametrize("seed", range(40))
def test_a_graph_gives_what_its_program_gives(seed):
    x = np.arange(48, dtype=np.float32).reshape(2, 6, 4)
    expected = rearranged(np.random.default_rng(seed), x, np)
    read = reading.read(jax.make_jaxpr(lambda x: rearranged(np.random.default_rng(seed), x, jax.numpy))(x))
    (actual,) = jax.jit(lambda x: running.run(read, [], fused.describe, [x], [expected.shape]))(x)
    np.testing.assert_array_equal(actual, expected)


def test_transposes_cancel_and_repeated_work_is_done_once():
    def function(x):
        return (jax.numpy.tanh(x.T) + jax.numpy.tanh(x).T).T

    ops = [type(node.op) for node in reading.read(jax.make_jaxpr(function)(np.ones((3, 5)))).nodes()]
    assert ops == [graph.Argument, graph.Map, graph.Map]
