"""Loops: the work that leaves them, the stacks that are read in place, and whole loops as one kernel."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from cubek_jax.primitives import fused
from pallas_kernels.support import jaxprs
from tests.checks import random
from tests.fusion import layers


def ops(function, *args):
    return [plan.op for plan in ck.explain(ck.jit(function), *args)]


def lowered(function, *args):
    return ck.jit(function).lower(*args).as_text()


def assert_as_jax(function, *args, tolerance=2e-5):
    assert layers.errors(layers.fused(function, *args), jax.jit(function)(*args)).max() < tolerance


def gru(xs, h, w, u, bias, **options):
    def turn(h, x):
        reset, keep = jnp.split(jax.nn.sigmoid(x @ w[:, 40:] + h @ u[:, 40:] + bias), 2, -1)
        h = keep * h + (1 - keep) * jnp.tanh(x @ w[:, :40] + reset * (h @ u[:, :40]))
        return h, h

    return lax.scan(turn, h, xs, **options)[1]


def gru_arguments(turns=9, rows=7, dtype=np.float32):
    xs, h, w, u, bias = random((turns, rows, 21), (rows, 40), (21, 120), (40, 120), (80,))
    return [x.astype(dtype) for x in (xs, h, w / 5, u / 6, bias)]


@pytest.mark.short
@pytest.mark.parametrize(
    ("options", "dtype"), [({}, np.float32), ({"reverse": True, "unroll": 2}, jnp.bfloat16)]
)
def test_a_cell_and_its_backward_pass_are_a_kernel_each(options, dtype):
    step, arguments = layers.training(functools.partial(gru, **options)), gru_arguments(dtype=dtype)
    assert ops(step, *arguments).count("recurrence") == 2 and "while" not in lowered(step, *arguments)
    layers.assert_as_close_as_jax(step, *arguments)


def test_the_interpreter_runs_the_same_kernel(monkeypatch):
    monkeypatch.setattr(fused, "compiling", lambda: fused.interpret)
    assert_as_jax(lambda *arguments: gru(*arguments, reverse=True), *gru_arguments(rows=37))


@pytest.mark.parametrize("turns", [0, 1])
def test_no_turn_and_one(turns):
    assert_as_jax(layers.training(gru), *gru_arguments(turns, rows=60))


def test_a_simulation_of_single_examples_under_vmap():
    def rollout(w, v, state):
        def turn(carry, _):
            (angle, speed), count, cost = carry
            torque = (v @ jnp.tanh(w @ jnp.stack([jnp.cos(angle), jnp.sin(angle), speed])))[0]
            speed += 0.1 * jnp.where(count % 3 == 0, torque, -jnp.sin(angle))
            return (jnp.stack([angle + 0.1 * speed, speed]), count + 1, cost + torque**2), None

        return lax.scan(turn, (state, 0, jnp.zeros((), state.dtype)), length=11)[0][2]

    step = layers.training(jax.vmap(rollout, (None, None, 0)))
    arguments = random((50, 3), (1, 50), (45, 2))
    assert ops(step, *arguments).count("recurrence") == 2
    layers.assert_as_close_as_jax(step, *arguments)


@pytest.mark.parametrize("cell", ["OptimizedLSTMCell", "LSTMCell", "GRUCell"])
def test_flaxs_cells_with_masked_lengths(cell):
    linen = pytest.importorskip("flax.linen")
    model, (x,), lengths = (
        linen.RNN(getattr(linen, cell)(48), return_carry=True),
        random((5, 12, 20)),
        np.arange(5) + 8,
    )
    weights = model.init(jax.random.key(0), x)
    step = jax.grad(
        lambda weights: sum(map(jnp.sum, jax.tree.leaves(model.apply(weights, x, seq_lengths=lengths))))
    )
    assert ops(step, weights).count("recurrence") == 2
    assert_as_jax(step, weights)


def products_in_loops(function, *args):
    """The shapes of the results of the products that stay in a loop."""
    from cubek_jax.programs import jit

    jaxpr = jax.make_jaxpr(jit.fusing({"jaxpr": jax.make_jaxpr(function)(*args)}, False, fused.describe))(
        *args
    )
    bodies = [each.params["jaxpr"] for each in jaxprs.walk(jaxpr) if each.primitive.name == "scan"]
    return [
        each.outvars[0].aval.shape
        for body in bodies
        for each in jaxprs.walk(body)
        if each.primitive.name == "dot_general"
    ]


def normalised(xs, h, w, u, wrap=lambda turn: turn):
    """Its rows meet."""

    def turn(h, x):
        h = jnp.tanh(x @ w + h @ u)
        return h - h.mean(0), h

    return lax.scan(wrap(turn), h, xs)[1]


def test_only_the_recurrent_products_stay_in_a_loop_whose_rows_meet():
    step, arguments = layers.training(normalised), random((30, 6, 50), (6, 64), (50, 64), (64, 64))
    arguments[2:] = [w / 8 for w in arguments[2:]]
    assert "recurrence" not in ops(step, *arguments)
    assert products_in_loops(step, *arguments) == [(6, 64)] * 2
    layers.assert_as_close_as_jax(step, *arguments)


@pytest.mark.parametrize("wrap", [lambda turn: turn, jax.checkpoint])
def test_moved_work_at_most_doubles_the_memory(wrap):
    step = layers.training(functools.partial(normalised, wrap=wrap))
    arguments = [
        jax.ShapeDtypeStruct(shape, np.float32) for shape in [(5000, 16, 64), (16, 64), (64, 64), (64, 64)]
    ]
    plain = jax.jit(step).lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    assert layers.temporaries(step, *arguments) <= (1.1 if wrap is jax.checkpoint else 2) * plain


def test_a_backward_loop_computes_a_derivatives_factors_again():
    def loss(w, h):
        return lax.scan(lambda h, _: (jax.nn.silu(jnp.tanh(h @ w) * 2), None), h, length=100)[0].sum()

    w, h = random((64, 64), (40, 64))
    forward, _ = (
        plan.problem for plan in ck.explain(ck.jit(jax.grad(loss)), w, h) if plan.op == "recurrence"
    )
    assert len(forward.body.stacked) <= 3  # JAX saves twice as many.
    layers.assert_as_close_as_jax(jax.grad(loss), w / 12, h)


def test_a_million_turns_need_no_stack():
    def loop(h, w):
        def turn(_, carry):
            return jnp.tanh(carry[0] @ w), carry[1] + carry[0].sum()

        return lax.fori_loop(0, 10**6, turn, (h, 0.0))

    assert layers.temporaries(loop, *random((4, 64), (64, 64))) < 1e5


@pytest.mark.parametrize("read", [None, lambda i: i, lambda i: -1 - i])
def test_a_million_turns_copy_little_of_their_inputs(read):
    def loop(h, w, xs):
        if read:
            return lax.fori_loop(1, len(xs), lambda i, h: jnp.tanh((h + xs[read(i)]) @ w), h)
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x @ w), None), h, xs)[0]

    xs = jax.ShapeDtypeStruct((10**6, 64), np.float32)
    assert layers.temporaries(loop, *random((64,), (64, 64)), xs) < xs.size * 4 / 25


def test_an_effect_may_read_a_products_result():
    def loop(h, w):
        ref = jax.new_ref(h)

        def turn(*_):
            ref[...] = jnp.tanh(ref[...] @ w)

        lax.fori_loop(0, 3, turn, None)
        return ref[...]

    h, w = random((40, 200), (200, 200))
    assert_as_jax(loop, h, w / 15)


def by_hand(xs, ys, h, w, u, first=1, last=12, read=lambda i: i, write=lambda i: i):
    def turn(i, carry):
        h = jnp.tanh(xs[:, read(i)] @ w + carry[0] @ u)
        return h, carry[1].at[write(i)].set(h)

    return jnp.concatenate(lax.fori_loop(first, last, turn, (h, ys)), None)


@pytest.mark.parametrize(
    ("options", "is_one_kernel"),
    [
        ({"first": 0, "last": 13}, True),
        ({"read": lambda i: -i, "write": lambda i: i - 1}, True),
        ({"read": lambda i: i - 3}, False),  # It wraps round.
        ({"write": lambda i: i + 2}, False),  # The last is dropped.
        ({"last": 6, "write": lambda i: 2 * i}, False),
    ],
)
def test_a_fori_loop_that_indexes_by_its_counter(options, is_one_kernel):
    xs, ys, h, w, u = random((7, 13, 21), (13, 7, 40), (7, 40), (21, 40), (40, 40))
    function, arguments = functools.partial(by_hand, **options), (xs, ys, h, w / 5, u / 6)
    assert ("recurrence" in ops(function, *arguments)) == is_one_kernel
    assert_as_jax(function, *arguments)


def test_a_fori_loop_of_unknown_length_is_one_kernel():
    def loop(h, w, turns):
        return lax.fori_loop(0, turns, lambda i, h: jnp.tanh(h @ w + 1 / (1 + i)), h)

    h, w = random((37, 64), (64, 64))
    assert ops(loop, h, w, 3) == ["recurrence"]
    for turns in (-1, 0, 1, 6):
        assert_as_jax(loop, h, w / 9, turns)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_an_iteration_is_one_kernel_if_each_row_decides_when_it_ends(is_mapped):
    def shrink(w, h):
        return lax.while_loop(
            lambda state: abs(state[0]).max() > 1, lambda state: (state[0] @ w, state[1] + 1), (h, 0)
        )

    function, (h, w) = jax.vmap(shrink, (None, 0)) if is_mapped else shrink, random((45, 64), (64, 64))
    arguments = w / 20, h * np.logspace(-1, 6, 45, dtype=np.float32)[:, None]
    assert ("recurrence" in ops(function, *arguments)) == is_mapped
    assert_as_jax(function, *arguments)


def test_a_checkpointed_cell_runs_its_backward_loop_in_chunks():
    def loop(xs, h, w, u):
        return lax.scan(jax.checkpoint(lambda h, x: (jnp.tanh(x @ w + h @ u), None)), h, xs)[0]

    step, (xs, h, w, u) = layers.training(loop), random((600, 16, 50), (16, 64), (50, 64), (64, 64))
    forward, backward = (
        plan.problem for plan in ck.explain(ck.jit(step), xs, h, w, u) if plan.op == "recurrence"
    )
    assert 4 <= backward.turns < 600 and forward.turns <= 600
    assert_as_jax(step, xs, h, w / 7, u / 9)


@pytest.mark.parametrize("is_while", [False, True])
def test_a_loops_weights_are_packed_before_it(is_while):
    def loop(h, w, u, turns):
        def turn(_, h):
            return jnp.tanh(u[:, 1:] @ jnp.cumsum(h @ w, 0).T / 8).T

        return lax.fori_loop(0, turns if is_while else 3, turn, h)

    h, w, u = random((40, 200), (200, 300), (200, 301))
    before, _, after = lowered(loop, h, w, u, 3).partition("stablehlo.while")
    assert before.count("cubek_matmul_packing") == 2 and "cubek_matmul_packing" not in after
    assert_as_jax(loop, h, w / 15, u / 18, 3)


def test_stacked_layers_train_with_no_stored_mask_and_no_zeros():
    def loss(weights, x, keys):
        def layer(x, inputs):
            y = (x @ inputs[0] * jax.random.bernoulli(inputs[1], 0.9, x.shape)).reshape(1, 300, 4, 32)
            return x + jax.nn.dot_product_attention(y, y, y, is_causal=True).reshape(x.shape), None

        return jnp.square(lax.scan(layer, x, (weights, keys))[0]).mean()

    (weights, x), keys = random((2, 128, 128), (300, 128)), jax.random.split(jax.random.key(0))
    plans = ck.explain(ck.jit(jax.grad(loss)), weights, x, keys)
    chains = [plan.problem for plan in plans if plan.op == "chain"]
    assert len(chains) == 2 and "blank" in [plan.op for plan in plans]
    assert all(array.size < 4 * 300 * 300 for chain in chains for array in chain.operands.values())
    assert_as_jax(jax.grad(loss), weights / 16, x, keys)


def test_random_keys_effects_and_loops_in_loops():
    seen = []

    def outer(h, w):
        def turn(carry, _):
            h, key = carry
            key, own = jax.random.split(key)
            h = lax.fori_loop(0, 3, lambda i, h: jnp.tanh(h @ w + i), h + jax.random.normal(own, h.shape))
            jax.debug.callback(seen.append, h[0, 0], ordered=True)
            return (h, key), None

        return lax.scan(turn, (h, jax.random.key(0)), length=4)[0][0]

    h, w = random((40, 64), (64, 64))
    assert "recurrence" in ops(outer, h, w / 9)
    assert_as_jax(outer, h, w / 9)
    jax.effects_barrier()
    np.testing.assert_allclose(seen[:4], seen[4:], atol=1e-5)


def with_random_bits(h, x, key, w):
    bits = lax.rng_bit_generator(key, x.shape)[1]
    return jnp.tanh(h @ w + (x * (bits % 2)) @ w), None


def with_callbacks(h, x, key, w):
    def doubled(x):
        return jax.pure_callback(lambda x: 2 * x, x, x)

    return jnp.tanh(h @ w + doubled(x) @ w), doubled(h @ w.T)


def with_a_narrow_slice(h, x, key, w):
    return jnp.tanh(h @ w + x) * jax.nn.sigmoid(x[:, :1]), None


def with_many_additions(h, x, key, w):
    y = jnp.tanh(h @ w)
    for _ in range(30):
        y = y + y
    return functools.reduce(jnp.add, [y * 2.0**-40, *[x / 1024] * 1100], h), None


@pytest.mark.parametrize("turn", [with_random_bits, with_callbacks, with_a_narrow_slice, with_many_additions])
def test_an_unusual_body(turn):
    def loop(h, xs, keys, w):
        return lax.scan(lambda h, inputs: turn(h, *inputs, w), h, (xs, keys))

    h, xs, w = random((37, 64), (10, 37, 64), (64, 64))
    assert_as_jax(loop, h, xs, np.arange(40, dtype=np.uint32).reshape(10, 4), w / 12)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_stacked_layers_and_their_cache_are_read_and_written_in_place(dtype):
    def model(cache, weights, x, position):
        def layer(x, inputs):
            own, w = inputs
            new = (x @ w).reshape(1, 8, 32)
            own = (
                own.at[position].set(new[0])
                if dtype == np.float32
                else lax.dynamic_update_slice_in_dim(own, new, position, 0)
            )
            is_filled = jnp.arange(len(own))[None] <= position
            return jax.nn.dot_product_attention(x.reshape(1, 8, 32), own, own, mask=is_filled).reshape(
                x.shape
            ), own

        return lax.scan(layer, x, (cache, weights))

    cache, weights, x = random((3, 500, 8, 32), (3, 256, 256), (1, 256), dtype=dtype)
    assert layers.temporaries(model, cache, weights, x, 0, donate_argnums=0) < weights[0].nbytes / 4
    for position in (7, 499, 500):
        assert_as_jax(model, cache, weights, x, position, tolerance=20 * float(jnp.finfo(dtype).eps))


class Cell:
    """Draws a loop's body while it is traced. With no `weights` it draws those too."""

    def __init__(self, seed, weights=None):
        self.seed, self.given, self.weights = seed, weights, []

    def __call__(self, xs, h):
        def turn(carry, x):
            self.rng, self.weights, (h, time, total) = np.random.default_rng(self.seed), [], carry
            y, self.earlier = h, [x, h, x * time]
            pieces = [
                self.dense,
                self.dense,
                self.gated,
                self.joined,
                self.normalised,
                self.mixed,
                self.padded,
                self.turned,
            ]
            for _ in range(self.rng.integers(2, 7)):
                self.earlier.append(y := self.choice(pieces)(y))
            h = jnp.tanh(y @ self.weight(y.shape[1], h.shape[1]))
            output = self.choice([h, y.T, self.dense(y), y.max(1), y.sum(), time])
            return (h, time + 0.1, total + self.choice([y.mean(), (h * h).sum(), time])), output

        def indexed(i, state):
            carry, output = turn(state[0], xs[i])
            return carry, state[1].at[i].set(output)

        first = h, jnp.zeros(()), jnp.zeros(())
        if self.seed % 4 == 2:
            blank = jnp.zeros((len(xs), *jax.eval_shape(turn, first, xs[0])[1].shape))
            (h, _, total), outputs = lax.fori_loop(0, len(xs), indexed, (first, blank))
        elif self.seed % 6 == 3:  # These have no gradient.
            h, outputs, total = lax.while_loop(
                lambda carry: carry[1] < 0.65, lambda carry: turn(carry, xs[0])[0], first
            )
        else:
            (h, _, total), outputs = lax.scan(turn, first, xs, reverse=self.seed % 2 == 1)
        return jnp.concatenate([h, total, outputs], None)

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def weight(self, *shape):
        drawn = np.random.default_rng(len(self.weights)).normal(0, shape[0] ** -0.5, shape)
        self.weights.append(drawn if self.given is None else self.given[len(self.weights)])
        return self.weights[-1]

    def dense(self, y):
        width = self.choice([1, 3, 10, 48, 70])
        return y @ self.weight(y.shape[1], width) + self.weight(width)

    def gated(self, y):
        first, second = jnp.split(y @ self.weight(y.shape[1], self.choice([2, 12, 66])), 2, 1)
        return first * jax.nn.sigmoid(second)

    def joined(self, y):
        return jnp.concatenate(
            [y, jnp.sin(self.choice(self.earlier))[:, self.choice([slice(None), slice(1)])]], 1
        )

    def normalised(self, y):
        return self.choice([jax.nn.softmax, lambda y: y / (1 + (y * y).mean(1, keepdims=True))])(y)

    def mixed(self, y):
        other = self.choice(self.earlier)
        return self.choice(
            [
                y + other @ self.weight(other.shape[1], y.shape[1]),
                y * self.weight(len(y), 1),
                y * self.weight(*y.shape),
            ]
        )

    def padded(self, y):
        return self.choice([jnp.pad(y, [(0, 0), (2, 1)], constant_values=0.5), y - 0.1 * y.mean(0)])

    def turned(self, y):
        return jax.nn.relu(self.weight(self.choice([len(y), 20]), y.shape[1]) @ y.T).T


@pytest.mark.usefixtures("optimizing_xla")
@pytest.mark.parametrize("seed", range(int(os.environ.get("CUBEK_SEEDS", 6))))
def test_a_random_loop(seed):
    rng = np.random.default_rng([seed, 4])
    rows, width = rng.choice([1, 5, 20, 48, 70]), rng.choice([48, 70])
    xs, h = (
        rng.standard_normal((rng.integers(2, 50), rows, rng.choice([2, 20]))),
        rng.standard_normal((rows, width)),
    )
    with jax.enable_x64():
        drawing = Cell(seed)
        jax.eval_shape(drawing, xs, h)

        def forward(xs, h, weights):
            return Cell(seed, weights)(xs, h)

        assert_as_jax(
            layers.training(forward) if seed % 3 else forward, xs, h, drawing.weights, tolerance=1e-9
        )
