"""ResNet-18 as plain functions of a dict of weights, over lax's ops or, in the benchmarks, others.

The weights have torchvision's names, with channels last.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Tensor = Any  # An array of NumPy or JAX, or in the benchmarks one of PyTorch.
Weights = dict[str, Tensor]

_BLOCKS = [(f"layer{i + 1}.{j}", 64 << i, 2 if i and not j else 1) for i in range(4) for j in range(2)]


def epsilon(x: Tensor) -> float:
    """Batch norm's epsilon: PyTorch's, unless so few values could magnify rounding 300 times a layer."""
    return 1e-5 if math.prod(x.shape[:-1]) >= 8 else 1e-3


def _normalize(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    """Batch normalization, by this batch's own mean and variance."""
    mean = x.mean((0, 1, 2))
    variance = jnp.square(x - mean).mean((0, 1, 2))
    return (x - mean) * (scale * lax.rsqrt(variance + epsilon(x))) + bias


class Ops(NamedTuple):
    """What a model is built from. The last three are plain `jnp` by default."""

    conv: Callable[..., Tensor]
    max_pool: Callable[[Tensor], Tensor]
    global_pool: Callable[[Tensor], Tensor]
    dense: Callable[..., Tensor]
    normalize: Callable[..., Tensor] = _normalize
    relu: Callable[[Tensor], Tensor] = jax.nn.relu
    relu6: Callable[[Tensor], Tensor] = jax.nn.relu6


def _lax_conv(x: jax.Array, w: jax.Array, *, strides: int, padding: int, groups: int = 1) -> jax.Array:
    layouts = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (strides,) * 2, [(padding,) * 2] * 2, None, None, layouts, groups)


def _lax_max_pool(x: jax.Array) -> jax.Array:
    return lax.reduce_window(
        x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)]
    )


XLA = Ops(_lax_conv, _lax_max_pool, lambda x: x.mean((1, 2)), lambda x, w, bias: x @ w + bias)


def conv_weights(
    rng: np.random.Generator, conv: str, norm: str, taps: int, inputs: int, outputs: int
) -> Weights:
    kernel = rng.standard_normal((taps, taps, inputs, outputs), np.float32) * math.sqrt(
        2 / (taps**2 * inputs)
    )
    scale, bias = np.ones(outputs, np.float32), np.zeros(outputs, np.float32)
    return {f"{conv}.weight": kernel, f"{norm}.weight": scale, f"{norm}.bias": bias}


def dense_weights(rng: np.random.Generator, inputs: int, outputs: int) -> Weights:
    kernel = rng.standard_normal((inputs, outputs), np.float32) / 100
    return {"fc.weight": kernel, "fc.bias": np.zeros(outputs, np.float32)}


def initial_weights(rng: np.random.Generator, channels: int, classes: int) -> Weights:
    weights, inputs = conv_weights(rng, "conv1", "bn1", 7, channels, 64), 64
    for name, width, stride in _BLOCKS:
        weights |= conv_weights(rng, f"{name}.conv1", f"{name}.bn1", 3, inputs, width)
        weights |= conv_weights(rng, f"{name}.conv2", f"{name}.bn2", 3, width, width)
        if stride > 1:
            weights |= conv_weights(rng, f"{name}.downsample.0", f"{name}.downsample.1", 1, inputs, width)
        inputs = width
    return weights | dense_weights(rng, inputs, classes)


def conv_norm(ops: Ops, weights: Weights, x: jax.Array, conv: str, norm: str, stride: int = 1) -> jax.Array:
    w = weights[f"{conv}.weight"]
    x = ops.conv(x, w, strides=stride, padding=len(w) // 2, groups=x.shape[-1] // w.shape[-2])
    return ops.normalize(x, weights[f"{norm}.weight"], weights[f"{norm}.bias"])


def resnet18(ops: Ops, weights: Weights, images: jax.Array) -> jax.Array:
    """The scores `[batch, classes]` of `[batch, height, width, channels]`."""
    layer = functools.partial(conv_norm, ops, weights)
    x = ops.max_pool(ops.relu(layer(images, "conv1", "bn1", 2)))
    for name, _, stride in _BLOCKS:
        y = ops.relu(layer(x, f"{name}.conv1", f"{name}.bn1", stride))
        y = layer(y, f"{name}.conv2", f"{name}.bn2")
        if stride > 1:
            x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = ops.relu(x + y)
    return ops.dense(ops.global_pool(x), weights["fc.weight"], weights["fc.bias"])


def train_step(
    model: Callable[[Weights, jax.Array], jax.Array],
    rate: float,
    weights: Weights,
    images: jax.Array,
    labels: jax.Array,
) -> tuple[jax.Array, Weights, Weights]:
    """One step of gradient descent on the cross-entropy: the loss, the gradients and the new weights."""

    def loss(weights: Weights) -> jax.Array:
        return -jnp.take_along_axis(jax.nn.log_softmax(model(weights, images)), labels[:, None], 1).mean()

    value, gradients = jax.value_and_grad(loss)(weights)
    return value, gradients, {name: weights[name] - rate * gradients[name] for name in weights}
