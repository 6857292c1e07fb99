"""Random products in a row, chained wherever they can be, give what they give under `jax.jit`, in f64."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.fusion import layers

pytestmark = pytest.mark.usefixtures("always_chained", "optimizing_xla")


class Program:
    """Draws its steps while it is traced. With no `arrays` it draws those too.

    b, h and g are outer axes, r the rows, c the columns, and d and e depths.
    """

    def __init__(self, seed, arrays=None):
        self.rng, self.given, self.arrays = np.random.default_rng(seed), arrays, []
        self.sizes = {
            **{axis: self.choice([1, 2, 3]) for axis in "bhg"},
            "r": self.choice([1, 3, 20, 50, 70, 130]),
            "c": self.choice([9, 40, 72, 100, 190]),
            **{axis: self.choice([1, 8, 21, 40]) for axis in "de"},
        }
        self.sizes["b"] += 4096 // np.prod([self.sizes[axis] for axis in "bhgrc"])
        self.axes = self.shuffled("bhgrc")

    def __call__(self):
        x, results = self.expanded(), []
        pieces = (
            [self.masked] * 2
            + [self.softmax] * 2
            + [self.biased, self.gated, self.normalised, self.transposed, jnp.tanh]
        )
        for _ in range(self.rng.integers(1, 6)):
            x = self.choice(pieces)(x)
            results += (
                [self.choice([self.summed, self.contracted, lambda x: x])(x)]
                if self.rng.random() < 0.15
                else []
            )
        return jnp.concatenate([*results, self.contracted(x)], None)

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def shuffled(self, axes):
        return "".join(self.rng.permutation(list(axes))) if self.rng.random() < 0.5 else axes

    def some(self, axes):
        return "".join(axis for axis in axes if self.rng.random() < 0.7)

    def array(self, axes):
        """It may be a slice of a larger one."""
        margin = self.choice([0, 0, 3])
        drawn = np.random.default_rng(len(self.arrays)).standard_normal(
            [self.sizes[axis] + margin for axis in axes]
        )
        self.arrays.append(drawn if self.given is None else self.given[len(self.arrays)])
        return jnp.asarray(self.arrays[-1])[(slice(margin, None),) * len(axes)]

    def spread(self, axes):
        """An array of these axes, which broadcasts against the value."""
        own = "".join(axis for axis in self.axes if axis in axes)
        return self.array(own).reshape([self.sizes[axis] if axis in own else 1 for axis in self.axes])

    def expanded(self):
        left, right = self.shuffled("bhgrd"), self.shuffled(self.some("bh") + "cd")
        return (
            jnp.einsum(f"{left},{right}->{self.axes}", self.array(left), self.array(right))
            / self.sizes["d"] ** 0.5
        )

    def contracted(self, x):
        summed, kept = self.choice(["cr", "cr", "rc"])
        other, result = (
            self.shuffled(self.some("bh") + summed + "e"),
            self.shuffled(self.choice(["bhg", "bh"]) + kept + "e"),
        )
        return jnp.einsum(f"{self.axes},{other}->{result}", x, self.array(other)) / self.sizes[summed] ** 0.5

    def summed(self, x):
        return x.mean([self.axes.index(axis) for axis in self.choice(["c", "bhgr", "bhgrc", "bc", "r"])])

    def masked(self, x):
        rows, columns = (jax.lax.broadcasted_iota(np.int32, x.shape, self.axes.index(axis)) for axis in "rc")
        is_shown = self.choice(
            [columns <= rows, abs(columns - rows) < 9, columns < 30 + 20 * self.spread(self.some("br"))]
        )
        if self.rng.random() < 0.3:
            return jax.nn.softmax(x + jnp.where(is_shown, 0, -3e38), self.axes.index("c"))
        low = self.choice([0, -2, -1e4])
        return (self.softmax if low else lambda x: x)(jnp.where(is_shown, x, low))

    def softmax(self, x):
        return jax.nn.softmax(x, self.axes.index("c"))

    def normalised(self, x):
        axis = self.axes.index(self.choice("ccccr"))
        return x / (1 + self.choice([jnp.sum, jnp.max, jnp.min])(x * x, axis, keepdims=True))

    def biased(self, x):
        return self.choice([jnp.add, jnp.multiply])(x, self.spread(self.some("bhgrc")))

    def gated(self, x):
        return x * jax.nn.sigmoid(self.expanded())

    def transposed(self, x):
        before, self.axes = self.axes, self.shuffled(self.axes)
        return jnp.einsum(f"{before}->{self.axes}", x)


@pytest.mark.parametrize("seed", range(int(os.environ.get("CUBEK_SEEDS", 8))))
def test_values_and_gradients(seed):
    with jax.enable_x64():
        drawing = Program(seed)
        jax.eval_shape(drawing)

        def forward(arrays):
            return Program(seed, arrays)()

        function = layers.training(forward) if seed % 3 else forward
        if seed < 8:
            assert layers.chains(function, drawing.arrays)
        actual, expected = layers.fused(function, drawing.arrays), jax.jit(function)(drawing.arrays)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-9 * max(np.abs(np.asarray(theirs)).max(), 1))
