"""The drop-ins and the accelerated pools against lax, on seeded draws of all their options.

CUBEK_SEEDS=200 draws more, from CUBEK_FIRST_SEED. The data are whole numbers, so the two must agree exactly.
"""

import functools
import inspect
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from cubek_jax.programs import gains
from tests.draws import ints, pick
from tests.transforms.comparing import assert_same, like, on_kernels, ops, whole_numbers, with_vjp

SEEDS = int(os.environ.get("CUBEK_SEEDS", "8"))
FIRST = int(os.environ.get("CUBEK_FIRST_SEED", "0"))
seeds = pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=[pytest.mark.short] * (seed < 2)) for seed in range(FIRST, FIRST + SEEDS)],
)
# The operands' dtype and preferred_element_type.
TYPES = [
    *[(np.float32, None)] * 3,
    (np.int8, np.int32),
    (jnp.bfloat16, np.float32),
    (np.float32, np.float32),
    (np.float16, None),
    (np.int8, None),
    (jnp.bfloat16, None),
]
PRECISIONS = [None, "highest", lax.Precision.DEFAULT, ("high", "highest")]


def shuffled(rng, count):
    return tuple(int(i) for i in rng.permutation(count))


def placed(sizes, axes):
    return tuple(sizes[axes.index(axis)] for axis in range(len(axes)))


def draw_conv(rng, seed):
    rank = pick(rng, [1, 2, 2, 3])
    numbers = lax.ConvDimensionNumbers(*(shuffled(rng, rank + 2) for _ in range(3)))
    # Every choice of which of the three steps exceed 1 comes up in turn.
    spacing, strides, dilation = (ints(rng, 1, 3, rank - 1) + ints(rng, 2, 3, 1) for _ in range(3))
    spacing, strides, dilation = (
        s if seed >> i & 1 else [1] * rank for i, s in enumerate([spacing, strides, dilation])
    )
    pairs = [tuple(ints(rng, -1, 4, 2)) for _ in range(rank)]
    features, batches = [(1, 1), (pick(rng, [2, 5]), 1), (1, pick(rng, [2, 3]))][seed % 3]
    n, c, k = ints(rng, 1, 4, 3)
    lhs = placed([n * batches, c * features, *ints(rng, 9 - rank, 13 - 2 * rank, rank)], numbers.lhs_spec)
    rhs = placed([k * features * batches, c, *ints(rng, 1, 3 - (rank == 3), rank)], numbers.rhs_spec)
    return [lhs, rhs], {
        "window_strides": strides,
        "padding": pairs if seed & 1 else pick(rng, [pairs, "SAME", "VALID", "SAME_LOWER"]),
        "lhs_dilation": spacing,
        "rhs_dilation": dilation,
        "dimension_numbers": numbers,
        "feature_group_count": features,
        "batch_group_count": batches,
    }


def draw_dot(rng, seed):
    batch, summed = (ints(rng, 1, 5, pick(rng, counts)) for counts in ([0, 0, 1, 2], [0, 1, 1, 1, 2, 2]))
    shapes, batch_axes, summed_axes = [], [], []
    for _ in range(2):
        sizes = batch + summed + ints(rng, 1, 7, pick(rng, [0, 1, 1, 2]))
        axes = shuffled(rng, len(sizes))
        shapes.append(placed(sizes, axes))
        batch_axes.append(axes[: len(batch)])
        summed_axes.append(axes[len(batch) :][: len(summed)])
    return shapes, {"dimension_numbers": (tuple(summed_axes), tuple(batch_axes))}


def in_f32(function, dtype):
    """XLA's CPU backend may round each partial sum of a narrow type, so the reference widens them first."""

    def widened(*args):
        return function(*(x.astype(np.float32) for x in args)).astype(dtype)

    return widened if jnp.issubdtype(dtype, jnp.floating) else function


def compare(ours, theirs, args, rng, seed):
    """The values, and in turn gradients, tangents and a `vmap`, with `accelerate` outside or not."""
    result = jax.eval_shape(theirs, *args)
    assert jax.eval_shape(ours, *args) == result
    is_float = jnp.issubdtype(result.dtype, jnp.floating)
    reference = in_f32(theirs, result.dtype)
    axes = pick(rng, [(0, 1), (1, 0), (1, 1)] if len(args) > 1 else [(1,)])
    axes = [int(rng.integers(x.ndim + 1)) if maps else None for x, maps in zip(args, axes, strict=True)]
    stacks = [x if a is None else jnp.stack([x, like(x)], a) for x, a in zip(args, axes, strict=True)]
    tangents = like(args)
    checks = [(lambda f: jax.vmap(f, axes), stacks)]
    if is_float:
        checks.append((with_vjp, args))
    if is_float and seed % 4 == 0:
        checks.append((lambda f: lambda *args: jax.jvp(f, args, tuple(tangents)), args))
    for transform, inputs in checks:
        assert_same(on_kernels(transform(ours), *inputs), jax.jit(transform(reference))(*inputs))


@seeds
@pytest.mark.parametrize(("name", "draw"), [("conv_general_dilated", draw_conv), ("dot_general", draw_dot)])
def test_drop_ins(name, draw, seed):
    rng = np.random.default_rng([seed, 6])
    shapes, options = draw(rng, seed)
    dtype, preferred = TYPES[seed % 11 % len(TYPES)]
    options |= {"preferred_element_type": preferred, "precision": pick(rng, PRECISIONS)}
    ours, theirs = (functools.partial(getattr(module, name), **options) for module in (ck.lax, lax))
    compare(ours, theirs, whole_numbers(*shapes, dtype=dtype, seed=seed), rng, seed)


@seeds
def test_accelerating_the_gradients_that_lax_writes(seed, monkeypatch):
    monkeypatch.setattr(gains, "TINY", np.inf)  # So that every convolution moves, even one that ties.
    shapes, options = draw_conv(np.random.default_rng([seed, 7]), seed)
    function, args = with_vjp(functools.partial(lax.conv_general_dilated, **options)), whole_numbers(*shapes)
    assert_same(on_kernels(ck.accelerate(function), *args), jax.jit(function)(*args))


@seeds
def test_accelerated_pools(seed):
    rng = np.random.default_rng([seed, 8])
    rank = pick(rng, [1, 2, 3, 4, 4, 5])
    slides = [axis < pick(rng, [1, 2, 2, 3]) for axis in shuffled(rng, rank)]

    def along(low, high, otherwise=1):
        return tuple(int(rng.integers(low, high + 1)) if s else otherwise for s in slides)

    is_max = seed % 2
    shape = tuple(int(rng.integers(7, 10) if s else rng.integers(1, 5)) for s in slides)
    # lax has no gradient for a max pool that crops or is dilated.
    pairs = list(zip(along(is_max - 1, 2, 0), along(is_max - 1, 2, 0), strict=True))
    pool = functools.partial(
        lax.reduce_window,
        init_value=-np.inf if is_max else 0.0,
        computation=lax.max if is_max else lax.add,
        window_dimensions=along(1, 3),
        window_strides=along(1, 3),
        padding=pick(rng, [pairs, pairs, "SAME", "VALID"]),
        base_dilation=along(1, 1 + (seed % 5 == 0)),
        window_dilation=along(1, 1 if is_max else 2),
    )
    x = jnp.asarray(rng.permutation(np.prod(shape)).reshape(shape), np.float32)
    axis = int(rng.integers(rank + 1))
    transforms = [
        (with_vjp, x),
        (lambda f: lambda x: jax.jvp(f, (x,), (x + 1,)), x),
        (lambda f: jax.vmap(f, axis), jnp.stack([x, -x], axis)),
    ]
    for i, (transform, operand) in enumerate(transforms):
        ours = ck.accelerate(transform(pool)) if (seed // 2 + i) % 2 else transform(ck.accelerate(pool))
        assert_same(on_kernels(ours, operand), jax.jit(transform(pool))(operand))


@pytest.mark.parametrize("routine", ["pool", "running"])
@pytest.mark.parametrize(("window", "stride", "padding"), [(3, 2, "SAME"), (2, 2, "VALID"), (5, 1, "SAME")])
def test_a_max_pools_gradient_goes_to_laxs_winner(routine, window, stride, padding, prefer):
    """Among ties, NaNs, and infinities that tie with the padding."""
    prefer(routine)

    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, window, window, 1), (1, stride, stride, 1), padding)

    shape = 3, 11, 13 + (routine == "pool"), 16
    odds = np.array([[0.3, 0.3, 0.3, 0.05, 0.05], [0.01, 0.01, 0, 0.95, 0.03], [0.2] * 5])
    rng = np.random.default_rng(0)
    x = jnp.float32(np.stack([rng.choice([1, 2, 3, -np.inf, np.nan], shape[1:], p=own) for own in odds]))
    _, expected = jax.jit(with_vjp(pool))(x)
    for ours in (ck.jit(with_vjp(pool)), jax.jit(with_vjp(ck.accelerate(pool)))):
        assert {plan.routine for plan in ck.explain(ours, x)} == {routine}
        jax.tree.map(np.testing.assert_array_equal, ours(x)[1], expected)


def test_a_max_pool_that_crops():
    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, (3,), (2,), [(-2, 1)])

    (x,) = whole_numbers((10,))
    expected = with_vjp(lambda x: ck.max_pool(x[2:, None], (3,), 2, [(0, 1)], backend="xla")[:, 0])(x)
    assert_same(on_kernels(ck.accelerate(with_vjp(pool)), x), expected)
    assert_same(on_kernels(with_vjp(ck.accelerate(pool)), x), expected)


@pytest.mark.short
@pytest.mark.parametrize("name", ck.lax.__all__)
def test_the_signatures_are_those_of_lax(name):
    assert inspect.signature(getattr(ck.lax, name)) == inspect.signature(getattr(lax, name))


MATMUL = (((1,), (0,)), ((), ()))


def dot(module, a, b, **options):
    return module.dot_general(a, b, MATMUL, **options)


def conv(module, x, w, **options):
    return module.conv_general_dilated(x, w, (1,) * (x.ndim - 2), "VALID", **options)


@pytest.mark.parametrize(
    ("op", "shapes", "dtype", "options", "reason"),
    [
        pytest.param(dot, [(2, 3), (3, 4)], np.complex64, {}, "complex64", marks=pytest.mark.short),
        (conv, [(1, 2, 5), (3, 2, 2)], np.complex64, {}, "complex64"),
        (dot, [(2, 3), (3, 4)], np.int32, {}, "int32 and int32"),
        (dot, [(2, 3), (3, 4)], np.bool_, {}, "bool"),
        (dot, [(2, 3), (3, 4)], np.int8, {"preferred_element_type": np.float32}, "into float32"),
        (dot, [(2, 3), (3, 4)], np.float32, {"precision": "F16_F16_F16"}, "dot algorithm"),
        (dot, [(2, 0), (0, 4)], np.float32, {}, "zero"),
        (conv, [(1, 2, 1), (3, 2, 2)], np.float32, {}, "zero"),
        (conv, [(1, 2, 3, 3, 3, 3), (3, 2, 2, 2, 2, 2)], np.float32, {}, "spatial axes, not 4"),
        (conv, [(4, 2), (3, 2)], np.float32, {}, "spatial axes, not 0"),
    ],
)
def test_what_the_kernels_lack_goes_to_lax(op, shapes, dtype, options, reason):
    args = whole_numbers(*shapes, dtype=dtype)
    ours = functools.partial(op, ck.lax, **options)
    assert_same(ours(*args), op(lax, *args, **options))
    plans = ck.explain(jax.jit(ours), *args)
    assert [plan.backend for plan in plans] == ["xla"]
    assert reason in plans[0].reason
    assert "left to lax" in plans.table()


def test_explain_lists_the_gradients_left_to_lax_and_no_other_op_of_lax():
    a, b = whole_numbers((2, 3), (3, 4), dtype=np.complex64)
    assert ops(with_vjp(lambda a, b: dot(ck.lax, a, b) @ b.T), a, b) == ["dot_general"] * 3


@pytest.mark.parametrize(
    "args",
    [
        (2.0, 3.0, (((), ()), ((), ()))),
        (np.ones((2, 3), np.float32), np.ones((3, 4), jnp.bfloat16), MATMUL),
        (np.full((2, 3), -100, np.int8), np.full((3, 4), 200, np.uint8), MATMUL, None, np.int32),
        (np.full((2, 3), 100, np.int8), np.full((3, 4), 77, np.int8), MATMUL, None, np.int16),
    ],
)
def test_weak_mixed_and_wrapping_types(args):
    assert_same(ck.lax.dot_general(*args), lax.dot_general(*args))
    assert jax.typeof(ck.lax.dot_general(*args)) == jax.typeof(lax.dot_general(*args))
    assert ops(lambda: ck.lax.dot_general(*args)) == ["matmul"]


def test_f64_is_summed_in_f64():
    with jax.enable_x64():
        x, w = (array + 2.0**-20 for array in whole_numbers((1, 2, 5), (3, 2, 2), dtype=np.float64))
        assert_same(on_kernels(functools.partial(conv, ck.lax), x, w), conv(lax, x, w))


def test_errors_are_those_of_lax():
    with pytest.raises(TypeError, match="contracting dimensions to have the same shape"):
        dot(ck.lax, jnp.ones((2, 3)), jnp.ones((4, 5)))
    with pytest.raises(TypeError, match="same dtypes"):
        conv(ck.lax, jnp.ones((1, 2, 5)), jnp.ones((3, 2, 2), np.float16))
