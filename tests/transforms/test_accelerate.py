"""Where `accelerate` reaches, and what it leaves as it was."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from benchmarks import degenerate
from tests.transforms.comparing import assert_same, left_to_xla, on_kernels, ops, whole_numbers, with_vjp

SHAPES = [(2, 4, 6), (4, 4, 3)]


def conv(x, w):
    return lax.conv(x, w, [1], "SAME")


@jax.custom_jvp
def with_custom_jvp(x, w):
    return conv(x, w)


with_custom_jvp.defjvp(lambda args, tangents: (conv(*args), 2 * conv(tangents[0], args[1])))


@jax.custom_vjp
def with_custom_vjp(x, w):
    return conv(x, w)


with_custom_vjp.defvjp(lambda x, w: (conv(x, w), w), lambda w, g: (conv(g, 2 * w), None))


@jax.custom_vjp
def only_backwards(x, w):
    return x


only_backwards.defvjp(lambda x, w: (x, w), lambda w, g: (conv(g, w), None))

PLACES = {
    "plain": conv,
    "jit": jax.jit(conv),
    "scan": lambda x, w: lax.scan(lambda x, _: (conv(x, w), None), x, length=2)[0],
    "cond": lambda x, w: lax.switch(x[0, 0, 0].astype(int) % 2, [conv, lambda x, w: conv(-x, w)], x, w),
    "checkpoint": jax.checkpoint(conv),
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "custom_vjp_in_jit": jax.jit(lambda x, w: only_backwards(x, w) + with_custom_jvp(x, w)),
    "all": jax.jit(jax.checkpoint(lambda x, w: lax.map(lambda x: with_custom_vjp(x, w), x[None])[0])),
}


@pytest.mark.short
@pytest.mark.parametrize("place", PLACES)
def test_it_reaches_inside_from_either_side_of_grad(place):
    function, args = PLACES[place], whole_numbers(*SHAPES)
    expected = jax.jit(with_vjp(function))(*args)
    assert_same(on_kernels(with_vjp(ck.accelerate(function)), *args), expected)
    assert_same(on_kernels(ck.accelerate(with_vjp(function)), *args), expected)


@pytest.mark.short
def test_while_loops():
    def function(x, w):
        def step(state):
            return state[0] + 1, conv(state[1], w)

        return lax.while_loop(lambda state: (state[0] < 2) & (conv(state[1], w).max() > 0), step, (0, x))

    args = whole_numbers(*SHAPES)
    assert_same(on_kernels(ck.accelerate(function), *args), function(*args))


def test_linear_solves():
    def solve(x, w):
        return jax.scipy.sparse.linalg.bicgstab(lambda v: 99 * v + conv(v, w), x, maxiter=4)[0]

    args = whole_numbers(*SHAPES)
    assert_same(on_kernels(ck.accelerate(solve), *args, dots=False), solve(*args), 1e-5)


def test_either_side_of_vmap_and_twice():
    x, w = whole_numbers(SHAPES[0], (2, *SHAPES[1]))
    ensemble = functools.partial(jax.vmap, in_axes=(None, 0))
    for function in (ensemble(ck.accelerate(conv)), ck.accelerate(ck.accelerate(ensemble(conv)))):
        assert_same(on_kernels(function, x, w), ensemble(conv)(x, w))


def test_the_gradients_that_lax_writes_become_their_own_passes():
    def layer(x, w):
        return lax.conv_general_dilated(x, w, [2], "SAME", dimension_numbers=("NWC", "WIO", "NWC"))

    args = whole_numbers((2, 8, 4), (3, 4, 5))
    ours, theirs = (
        {
            plan.problem.slot: (plan.problem.form.windows[0].stride, plan.problem.operands)
            for plan in ck.explain(f, *args)
        }
        for f in (with_vjp(ck.accelerate(layer)), ck.accelerate(with_vjp(layer)))
    )
    assert ours == theirs
    assert len(ours) == 3


@pytest.mark.short
def test_arguments_results_and_python_stay_as_they_are():
    def function(batch, *, name, times):
        assert batch["x"] is x
        y = batch["x"]
        while times and y.sum() != 0.5:
            y, times = conv(y, batch["w"]), times - 1
        log.append(name)
        return {"y": y, "name": name, "nothing": None}

    log, (x, w) = [], whole_numbers(*SHAPES)
    result = ck.accelerate(function)({"x": x, "w": w}, name="two", times=2)
    assert (log, result["name"], result["nothing"]) == (["two"], "two", None)
    assert_same(result["y"], conv(conv(x, w), w))


def test_static_arguments_of_jit():
    def function(x, w, times):
        return conv(x, w) * times

    args = whole_numbers(*SHAPES)
    jitted = jax.jit(ck.accelerate(function), static_argnames="times")
    assert_same(jitted(*args, times=3), function(*args, 3))


@pytest.mark.short
def test_eager_calls_use_the_kernels_compile_once_and_leave_the_original_alone(caplog):
    # XLA adds the terms in their order, and so loses all but the first.
    total = jax.jit(lambda x: lax.reduce_window(x, 0.0, lax.add, (2000,), (2000,), "VALID"))
    x = jnp.ones(2000).at[0].set(2**24)
    before, ours = total(x), ck.avg_pool(x[:, None], (2000,), 2000)[:, 0] * 2000
    assert (before != ours).any()
    np.testing.assert_allclose(ck.accelerate(total)(x), ours, rtol=2e-7)
    with jax.log_compiles():
        for _ in range(2):
            assert_same(total(x), before)
            np.testing.assert_allclose(ck.accelerate(total)(x), ours, rtol=2e-7)
    assert "Compiling" not in caplog.text


def test_an_error_ends_the_acceleration():
    with pytest.raises(ZeroDivisionError):
        ck.accelerate(lambda: 1 / 0)()
    assert left_to_xla(jax.jit(conv).lower(*whole_numbers(*SHAPES)))
    with pytest.raises(TypeError, match="callable model, not 3"):
        ck.accelerate(3)


@pytest.mark.short
def test_effects_keys_and_refs_pass_through():
    @jax.jit
    def function(key, total, x, w):
        y = conv(x * jax.random.bernoulli(key, shape=x.shape), w)
        total[...] += y.sum()
        jax.debug.callback(seen.append, y.max())
        return y

    seen, args, key = [], whole_numbers(*SHAPES), jax.random.key(0)
    totals = [jax.new_ref(jnp.zeros(())) for _ in range(2)]
    assert_same(ck.accelerate(function)(key, totals[0], *args), function(key, totals[1], *args))
    jax.effects_barrier()
    assert seen[0] == seen[1]
    assert totals[0][...] == totals[1][...] != 0


def test_jaxs_checkpoint_policy_still_saves_the_convolutions():
    def loss(policy):
        return jax.checkpoint(lambda x, w: jnp.sin(conv(x, w)).sum(), policy=policy)

    for policy, count in ((jax.checkpoint_policies.dots_saveable, 1), (None, 2)):
        assert (
            ops(jax.value_and_grad(ck.accelerate(loss(policy))), *whole_numbers(*SHAPES)).count("conv")
            == count
        )


@pytest.mark.parametrize(
    ("shapes", "dtype", "moves"),
    [
        ([(1024, 2048), (2048, 6)], np.float32, True),
        ([(64, 256), (256, 64)], np.float32, False),
        ([(64, 256), (256, 64)], np.float16, True),
        ([(4, 8), (8, 4)], np.float16, False),
        ([(64, 1024), (1024,)], np.float32, False),
        ([(2, 128, 128), (2, 128, 128)], np.float16, True),
        ([(32, 64, 16), (32, 16, 64)], np.float32, True),
    ],
)
def test_only_matmuls_that_gain_move(shapes, dtype, moves):
    args = whole_numbers(*shapes, dtype=dtype)
    assert ops(ck.accelerate(jnp.matmul), *args) == ["matmul"] * moves
    assert_same(ck.accelerate(jnp.matmul)(*args), jnp.matmul(*args))


@pytest.mark.parametrize("name", degenerate.WORKLOADS)
def test_degenerate_ops_stay_with_xla(name):
    _, function, shapes = degenerate.WORKLOADS[name]
    gaining = """batch_last few_columns vecmats mirrored tiny_matrices attention narrow_1x1 one_channel slice
        signal global_gradient first_gradient colour_sum"""
    moved = ops(ck.accelerate(function), *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    assert bool(moved) == (name in gaining.split())


def test_small_examples_do_not_hide_a_large_degenerate_batch():
    scale = jax.vmap(ck.accelerate(conv), (0, None))
    assert ops(scale, jnp.ones((4096, 1, 1, 64)), jnp.ones((1, 1, 1))) == []


def test_other_reductions_stay_on_lax():
    def function(x):
        return lax.reduce_window(x, np.inf, lax.min, (1, 1, 2), (1, 1, 2), "VALID")

    (x,) = whole_numbers(SHAPES[0])
    assert_same(ck.accelerate(with_vjp(function))(x), with_vjp(function)(x))


def test_integer_pools():
    def pool(initial, combine, x):
        return lax.reduce_window(x, np.array(initial, x.dtype), combine, (1, 3, 1), (1, 2, 1), "SAME")

    (x,) = whole_numbers(SHAPES[0], dtype=np.int8, largest=127)
    for function in (functools.partial(pool, -128, lax.max), functools.partial(pool, 0, lax.add)):
        assert_same(on_kernels(ck.accelerate(function), x), function(x))
