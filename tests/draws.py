"""Seeded random problems, unequal on every axis."""

import jax.numpy as jnp
import numpy as np

import cubek_jax as ck
from tests.checks import random

FLOATS = [np.float32, np.float32, np.float32, np.float64, jnp.bfloat16, np.float16]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def ints(rng, low, high, count):
    return [int(value) for value in rng.integers(low, high + 1, count)]


def _window(rng, least_padding=0):
    rank = pick(rng, [1, 2, 2, 3])
    batch = ints(rng, 1, 3, pick(rng, [0, 1, 1, 2]))
    pairs = [tuple(ints(rng, least_padding, 4, 2)) for _ in range(rank)]
    options = {
        "strides": ints(rng, 1, pick(rng, [1, 2, 4]), rank),
        "dilation": ints(rng, 1, pick(rng, [1, 1, 3]), rank),
        "padding": pick(rng, ["VALID", "SAME", "same_lower", 1, pairs, pairs]),
    }
    return batch, ints(rng, 4, [40, 14, 8][rank - 1], rank), ints(rng, 1, [7, 4, 3][rank - 1], rank), options


def convolution(seed, transposed=False):
    """The arrays and options of a `conv` or a `conv_transpose`."""
    rng = np.random.default_rng([seed, transposed])
    batch, sizes, window, options = _window(rng, least_padding=0 if transposed else -2)
    groups, inputs, outputs = pick(
        rng,
        [
            (1, *ints(rng, 1, 40, 2)),
            (1, *ints(rng, 1, 4, 2)),
            (*ints(rng, 2, 40, 1), 1, pick(rng, [1, 1, 2, 3])),
            (*ints(rng, 2, 20, 1), *ints(rng, 1, 5, 2)),
            (*ints(rng, 2, 3, 1), *ints(rng, 6, 20, 2)),
        ],
    )
    channels = [groups * inputs, groups * outputs][:: -1 if transposed else 1]
    if transposed:
        sizes = [size + 5 for size in sizes] if isinstance(options["padding"], list) else sizes
        if not str(options["padding"]).lower().startswith("same"):
            limits = map(max, options["strides"], options["dilation"])
            options["output_padding"] = [int(rng.integers(limit)) for limit in limits]
    shapes = [(*batch, *sizes, channels[0]), (*window, inputs, groups * outputs), (channels[1],)]
    return random(*shapes[: pick(rng, [2, 3])], dtype=pick(rng, FLOATS), seed=seed), options | {
        "groups": groups
    }


def pool(seed):
    """The name, input and options of a pool. Inputs repeat, so that there are ties."""
    rng = np.random.default_rng([seed, 2])
    batch, sizes, window, options = _window(rng)
    op = ["max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool", "max_pool", "avg_pool"][seed % 6]
    options |= {"window_shape": window, "ceil_mode": pick(rng, [False, True])}
    if op.startswith("adaptive"):
        options = {"output_shape": ints(rng, 1, 9, len(sizes))}
    flag = {"avg_pool": "count_include_pad", "adaptive_avg_pool": None}.get(op, "return_indices")
    options |= {flag: pick(rng, [False, True])} if flag else {}
    (x,) = random((*batch, *sizes, pick(rng, [1, 3, 8, 13, 32, 75])), seed=seed)
    return op, (np.round(2 * x) if "max" in op else x).astype(pick(rng, FLOATS)), options


def matmul(seed):
    rng = np.random.default_rng([seed, 3])
    m, k, n = (pick(rng, [1, *ints(rng, 2, 9, 1), *ints(rng, 10, 150, 3)]) for _ in range(3))
    batch = ints(rng, 2, 5, pick(rng, [0, 0, 1, 2]))
    options = {"transpose_a": pick(rng, [False, True]), "transpose_b": pick(rng, [False, True])}
    shapes = []
    for core, transposed in zip([(m, k), (k, n)], options.values(), strict=True):
        own = [pick(rng, [size, size, 1]) for size in batch][pick(rng, [0, 0, 1]) :]
        shapes.append((k,) if rng.random() < 0.1 else (*own, *core[:: -1 if transposed else 1]))
    shapes.append((n if len(shapes[1]) > 1 else 1,))
    return random(*shapes[: pick(rng, [2, 3])], dtype=pick(rng, FLOATS), seed=seed), options


def blueprint(seed):
    """A small blueprint that any product on any CPU accepts. It gives small problems many ragged blocks."""
    rng = np.random.default_rng([seed, 4])
    partition = ck.Size(*ints(rng, 1, 2, 2), *ints(rng, 1, 3, 1))
    return ck.Blueprint(
        ck.Size(1, pick(rng, [1, 2, 4]), 1),
        partition,
        ck.Size(*ints(rng, 2, 9, 1), *ints(rng, 1, 3, 1), *ints(rng, 2, 12, 1)),
        batch=pick(rng, [1, 2, 5]),
        rhs_order=pick(rng, [None, "row_major", "column_major"]),
        buffering=pick(rng, ["single", "double"][: partition.n]),
        unroll=pick(rng, [False, True]),
        bias_first=pick(rng, [False, True]),
        shared_packing=pick(rng, [False, False, True]),
    )


def any_blueprint(rng):
    """Every knob and kind of tile. Many are not legal for a given problem and CPU."""
    lanes = pick(rng, [1, 2, 4, 4, 8, 8, 16, 16, 32])
    tiles = [(1, lanes, 1), (1, lanes, 1), (1, 1, lanes), (1, lanes, 2), (1, lanes, 4)]
    orders = [None, None, "row_major", "column_major", "unpacked"]
    return ck.Blueprint(
        pick(rng, tiles),
        (*ints(rng, 1, 8, 1), *ints(rng, 1, 4, 2)),
        (*ints(rng, 1, 9, 1), *ints(rng, 1, 4, 1), *ints(rng, 1, 12, 1)),
        batch=pick(rng, [1, 1, 2, 3, 9]),
        split_k=pick(rng, [1, 1, 2, 3]),
        across_groups=rng.random() < 0.2,
        lhs_order=pick(rng, orders),
        rhs_order=pick(rng, orders),
        buffering=pick(rng, ["single", "double"]),
        unroll=rng.random() < 0.15,
        bias_first=pick(rng, [False, True]),
        shared_packing=rng.random() < 0.25,
    )


def on_tiles(rng, depth):
    """A blueprint for a matrix unit. Many are not legal for a given problem."""
    return ck.Blueprint(
        (16, 16, depth),
        pick(rng, [(2, 2, 1), (2, 2, 1), (1, 1, 1), (1, 3, 1), (2, 1, 1)]),
        (*ints(rng, 1, 3, 2), pick(rng, [1, 2, 5, 40])),
        batch=pick(rng, [1, 1, 3]),
        split_k=pick(rng, [1, 1, 1, 2]),
        lhs_order=pick(rng, [None, None, "row_major", "unpacked"]),
        shared_packing=rng.random() < 0.25,
    )
