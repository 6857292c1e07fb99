"""Trains a small Flax CNN on scikit-learn's handwritten digits. One line puts it on these kernels."""

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import cubek_jax as ck

BATCH = 64


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, 32, (3, 3), rngs=rngs)
        self.second = nnx.Conv(32, 64, (3, 3), rngs=rngs)
        self.head = nnx.Linear(4 * 4 * 64, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.second(nnx.relu(self.first(images))))
        return self.head(nnx.max_pool(x, (2, 2), (2, 2)).reshape(len(x), -1))


@ck.accelerate  # The one changed line.
def loss(model: Classifier, images: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


@nnx.jit
def step(model: Classifier, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array) -> None:
    optimizer.update(model, nnx.grad(loss)(model, images, labels))


def train(epochs: int = 10) -> float:
    """The accuracy on the quarter of the digits that training never saw."""
    digits = load_digits()
    images, test_images, labels, test_labels = train_test_split(
        digits.images[..., None].astype(np.float32) / 16, digits.target, test_size=0.25, random_state=0
    )
    model, rng = Classifier(nnx.Rngs(0)), np.random.default_rng(0)
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    for _ in range(epochs):
        for batch in rng.permutation(len(labels))[: len(labels) // BATCH * BATCH].reshape(-1, BATCH):
            step(model, optimizer, images[batch], labels[batch])
    return float((model(test_images).argmax(-1) == test_labels).mean())


if __name__ == "__main__":
    print(f"held-out accuracy: {train():.1%}")
