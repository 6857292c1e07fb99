"""Random programs of layers give under `ck.jit` what they give under `jax.jit`.

Most run in f64, where no rounding moves a value across a ReLU's corner, and so nothing can hide in the
tolerance. The reference has all of XLA's optimizations. `CUBEK_SEEDS` asks for more of them.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from pallas_kernels import native
from tests.fusion import layers

pytestmark = pytest.mark.usefixtures("optimizing_xla")

ACTIVATIONS = [
    *(jax.nn.relu, jax.nn.relu6, jax.nn.silu, jax.nn.gelu, jax.nn.hard_swish, jax.nn.leaky_relu, jax.nn.elu),
    lambda x: jax.nn.gelu(x, approximate=False),
    lambda x: jnp.clip(x, -0.5, 1),
    jnp.sin,
]
NORMS = [layers.two_pass, layers.one_pass, layers.centred, layers.rms]


class Program:
    """Draws its layers while it is traced. With no `weights` it draws those too."""

    def __init__(self, seed, weights=None):
        self.rng, self.given, self.weights, self.earlier = np.random.default_rng(seed), weights, [], []

    def __call__(self, x):
        pieces = [self.conv] * 3 + [self.norm, self.activation, self.residual] * 2
        pieces += [self.dense, self.pool, self.gate, self.channels_first, self.rearranged, self.softmax]
        for _ in range(self.rng.integers(4, 9)):
            self.earlier.append(x)
            x = self.choice(pieces)(x)
        return x

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def weight(self, *shape):
        drawn = np.random.default_rng(len(self.weights)).normal(0, np.prod(shape[:-1]) ** -0.5, shape)
        self.weights.append(drawn if self.given is None else self.given[len(self.weights)])
        return self.weights[-1]

    def conv(self, x):
        channels, taps, stride = x.shape[-1], self.choice([1, 1, 2, 3]), self.choice([1, 1, 1, 2])
        groups = self.choice([1, 1, channels, np.gcd(channels, 2)])
        outputs = self.choice([channels, 2 * channels] if groups > 1 else [channels, 8, 20, 72])
        w = self.weight(taps, taps, channels // groups, outputs)
        if self.choice([True, False, False]):
            y = layers.conv(jnp.pad(x, [(0, 0), (1, 1), (0, 2), (0, 0)]), w, stride, "VALID")
        elif groups == 1 and stride == 2 and x.shape[1] < 12:
            y = lax.conv_transpose(x, w, (2, 2), "SAME")
        else:
            y = layers.conv(x, w, stride)
        return y + self.weight(outputs) if self.choice([True, False]) else y

    def dense(self, x):
        return x @ self.weight(x.shape[-1], self.choice([40, 64])) + self.weight(1)

    def norm(self, x):
        norm, scale, shift = self.choice(NORMS), self.weight(x.shape[-1]), self.weight(x.shape[-1])
        if axes := self.choice([(0, 1, 2), (0, 1, 2), (3,), (1, 2), (1, 2, 3), None]):
            return norm(x, scale, shift, axes)
        return layers.group_norm(norm, x, scale, shift, np.gcd(x.shape[-1], 4))

    def activation(self, x):
        return self.choice(ACTIVATIONS)(x)

    def residual(self, x):
        other = self.choice([x, *(earlier for earlier in self.earlier if earlier.shape == x.shape)])
        return self.choice([jnp.add, jnp.multiply])(x, self.activation(other))

    def pool(self, x):
        start, combine = self.choice([(-np.inf, lax.max), (0.0, lax.add)])
        window, stride = self.choice([(2, 2), (3, 2), (3, 1)])
        # Ties may go to either winner, so there are none.
        x = x + np.random.default_rng(0).uniform(0, 1e-3, x.shape[1:]).astype(x.dtype)
        return lax.reduce_window(x, start, combine, (1, window, window, 1), (1, stride, stride, 1), "SAME")

    def gate(self, x):
        return x * jax.nn.sigmoid(x.mean((1, 2), keepdims=True) @ self.weight(x.shape[-1], x.shape[-1]))

    def channels_first(self, x):
        channels = x.shape[-1]
        y = lax.conv(x.transpose(0, 3, 1, 2), self.weight(3, 3, channels, 16).T, (1, 1), "SAME")
        y = self.choice(NORMS)(y, self.weight(16)[:, None, None], 0, self.choice([(0, 2, 3), (1,), (2, 3)]))
        return self.activation(y).transpose(0, 2, 3, 1)

    def rearranged(self, x):
        batch, height, width, channels = x.shape
        return self.choice(
            [
                lambda: jnp.concatenate([x, -x[..., :8]], -1),
                lambda: x[:, ::-1, width // 4 :],
                lambda: jnp.multiply(*jnp.split(jnp.concatenate([x, x + 1], -1), 2, -1)),
                lambda: lax.dynamic_slice_in_dim(x, (x.sum() > 0) + 1, max(height - 2, 1), 1),
                lambda: x.swapaxes(1, 2),
                lambda: x.swapaxes(1, 2).reshape(x.shape),
                lambda: x.reshape(batch, width, height, channels) * self.weight(height, 1),
                lambda: jnp.broadcast_to(x[:1], x.shape) + x.sum(0),
            ]
        )()

    def softmax(self, x):
        return jax.nn.softmax(3 * x, self.choice([-1, 1, (1, 2)])) + x.max(-1, keepdims=True)


@pytest.mark.parametrize("seed", range(int(os.environ.get("CUBEK_SEEDS", 8))))
def test_values_and_gradients(seed):
    rng = np.random.default_rng([seed, 1])
    x = rng.standard_normal((rng.integers(1, 5), *rng.integers(14, 30, 2), rng.choice([3, 16, 24, 36])))
    with jax.enable_x64():
        drawing = Program(seed)
        jax.eval_shape(drawing, x)

        def forward(x, weights):
            return Program(seed, weights)(x)

        function = layers.step(forward) if seed % 4 else forward
        assert_kernels_run(function, x, drawing.weights)
        actual, expected = layers.fused(function, x, drawing.weights), jax.jit(function)(x, drawing.weights)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-9 * max(np.abs(np.asarray(theirs)).max(), 1))


@pytest.mark.parametrize("seed", range(int(os.environ.get("CUBEK_SEEDS", 4))))
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_values_in_narrower_types(dtype, seed):
    """Values have no jumps, unlike gradients. So they stay as close to f64's as plain JAX's do."""
    rng, seed = np.random.default_rng([seed, 3]), 2000 + seed
    x = rng.standard_normal((rng.integers(2, 5), *rng.integers(14, 30, 2), rng.choice([16, 40, 64])))
    drawing = Program(seed)
    jax.eval_shape(drawing, x)

    def forward(x, weights):
        return Program(seed, weights)(x)

    arguments = jax.tree.map(lambda array: array.astype(dtype), (x, drawing.weights))
    assert_kernels_run(forward, *arguments)
    layers.assert_as_close_as_jax(forward, *arguments)


def assert_kernels_run(function, *arguments):
    with native.configure(checked=True):  # As they then run, so that they are compiled once.
        assert "cubek_kernel" in ck.jit(function).lower(*arguments).as_text()


def flat_rows(x, rng):
    return np.broadcast_to(100 * rng.uniform(1, 9, (*x.shape[:-1], 1)), x.shape)


def with_infinities(x, rng):
    return np.where(rng.random(x.shape) < 2 / x.size, rng.choice([-np.inf, np.inf], x.shape), x)


EXTREMES = {
    "flat rows": flat_rows,
    "huge": lambda x, _: x * 1e150,  # A square fits, and so does the sum of a few.
    "tiny": lambda x, _: x * 1e-160,  # A square does not.
    "infinite": with_infinities,
    "empty": lambda x, _: x[:0],
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("CUBEK_SEEDS", 4))))
def test_extreme_inputs(seed):
    """Each program is compiled once for them all, and once for the empty batch."""
    rng = np.random.default_rng([seed, 2])
    ordinary = rng.standard_normal((2, *rng.integers(12, 18, 2), rng.choice([16, 24])))
    with jax.enable_x64():
        drawing = Program(1000 + seed)
        jax.eval_shape(drawing, ordinary)

        def forward(x, weights):
            return Program(1000 + seed, weights)(x)

        function = layers.step(forward) if seed % 2 else forward
        # The maximum of XLA's library of reductions drops NaNs.
        in_xla = jax.jit(function, compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""})
        for name, extreme in EXTREMES.items():
            x = extreme(ordinary, rng)
            actual, expected = (
                layers.fused(function, x, drawing.weights),
                in_xla(x, drawing.weights),
            )
            # What rounding alone does, in a program that it may throw far off.
            nearby = [in_xla(x * (1 + i * 2.0**-50), drawing.weights) for i in (-1, 1)]
            for ours, theirs, *others in zip(*map(jax.tree.leaves, (actual, expected, *nearby)), strict=True):
                assert_no_less_right(*map(np.asarray, (ours, theirs, others)), name)


def assert_no_less_right(ours, theirs, others, name):
    """Finite wherever JAX is, and as close to it there as JAX is to itself on inputs a last place away."""
    is_finite = np.isfinite(theirs) & np.isfinite(others).all(0)
    ours, theirs, others = ours[is_finite], theirs[is_finite], others[:, is_finite]
    tolerance = 1e-9 * abs(theirs).max(initial=1) + 100 * abs(others - theirs).max(initial=0)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, err_msg=name)
