"""Whole, unchanged models under `ck.jit`, beside `jax.jit`, PyTorch and ONNX Runtime.

pip install ".[peers]"
python -m benchmarks.whole_models --workloads=keras_training,vit_inference

Training is the loss, its gradients and any updated statistics, on 8 images. Inference is on one. Our values
are checked against `jax.jit`'s. The other two run the same architectures, with weights of their own.
"""

import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from flax import nnx

import cubek_jax as ck
from benchmarks import harness, networks

_SIZE, _UNET_SIZE, _BATCH = 224, 128, 8
# By torchvision's names.
KERAS = {
    "resnet50": "ResNet50",
    "mobilenet_v2": "MobileNetV2",
    "efficientnet_b0": "EfficientNetB0",
    "convnext_tiny": "ConvNeXtTiny",
}
NAMES = (*KERAS, "unet", "channels_first", "vit")

Tree = Any


class Model(NamedTuple):
    """`apply(weights, state, images, is_training)` gives the outputs and the new state."""

    apply: Callable[[Tree, Tree, jax.Array, bool], tuple[jax.Array, Tree]]
    weights: Tree
    state: Tree = ()


def _keras(name: str, size: int, policy: str) -> Model:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    build = getattr(keras.applications, KERAS[name])
    model = build(weights=None, input_shape=(size, size, 3), classifier_activation=None)
    return Model(
        lambda weights, state, x, is_training: model.stateless_call(weights, state, x, training=is_training),
        [variable.value for variable in model.trainable_variables],
        [variable.value for variable in model.non_trainable_variables],
    )


def model_of(name: str, size: int = _SIZE, policy: str = "float32") -> Model:
    """Only Keras' models take a `policy` for their dtypes."""
    if name in KERAS:
        return _keras(name, size, policy)
    if name == "channels_first":
        weights, rest = eqx.partition(networks.channels_first(jax.random.key(0)), eqx.is_array)
        return Model(lambda weights, _, x, __: (jax.vmap(eqx.combine(weights, rest))(x), ()), weights)
    module = networks.UNet(nnx.Rngs(0)) if name == "unet" else networks.VisionTransformer(size, nnx.Rngs(0))
    graph, weights = nnx.split(module)
    return Model(lambda weights, _, x, __: (nnx.merge(graph, weights)(x), ()), weights)


def step_of(model: Model, is_training: bool) -> Callable[..., Tree]:
    def loss(weights: Tree, state: Tree, x: jax.Array) -> tuple[jax.Array, Tree]:
        outputs, state = model.apply(weights, state, x, True)
        return jnp.square(outputs.astype(np.float32) - 1).mean(), state

    if is_training:
        return jax.value_and_grad(loss, has_aux=True)
    return lambda weights, state, x: model.apply(weights, state, x, False)[0]


def images_for(name: str, is_training: bool) -> np.ndarray:
    size = _UNET_SIZE if name == "unet" else _SIZE
    return np.random.default_rng(0).standard_normal((_BATCH if is_training else 1, size, size, 3), np.float32)


def step_for(name: str, is_training: bool, policy: str = "float32") -> harness.Step:
    model, images = model_of(name, policy=policy), images_for(name, is_training)
    x = jnp.asarray(np.moveaxis(images, -1, 1) if name == "channels_first" else images)
    return harness.Step(step_of(model, is_training), (model.weights, model.state, x))


def foreign_rivals(name: str, is_training: bool, dtype: str = "float32") -> dict[str, harness.Rival]:
    if "torch" not in harness.peers():
        return {}
    from benchmarks import torch_networks

    return torch_networks.rivals(name, is_training, images_for(name, is_training), dtype)


def build(spec: harness.Spec) -> harness.Case:
    name, is_training = spec["model"], spec["is_training"]
    step, start = step_for(name, is_training), time.perf_counter()
    compiled = ck.jit(step.function).lower(*step.arguments).compile()
    temporary = compiled.memory_analysis().temp_size_in_bytes
    print(f"compiled in {time.perf_counter() - start:.1f} s, with {temporary / 1e6:.0f} MB of temporaries")
    plain, foreign = step.rival(jax.jit), foreign_rivals(name, is_training)
    rivals = {harness.OURS: step.rival(lambda _: compiled)}
    rivals |= ({"xla": plain} if "xla" in harness.peers() else {}) | foreign
    # In a deep network with random weights, a rounding that flips one ReLU moves the gradients by a percent.
    tolerance = 5e-2 if is_training else 1e-4
    return harness.Case(
        spec["name"], spec["family"], rivals, tolerance, expected=plain, foreign=tuple(foreign), is_model=True
    )


def main(_: Sequence[str]) -> None:
    specs = [
        {
            "name": f"{name}_{task}",
            "family": f"{'keras' if name in KERAS else 'other'}_{task}",
            "model": name,
            "is_training": task == "training",
        }
        for task in ("training", "inference")
        for name in NAMES
    ]
    cases = [functools.partial(build, spec) for spec in harness.chosen(specs)]
    harness.run("Unchanged models under ck.jit, f32", cases)


if __name__ == "__main__":
    flags.set_default(harness.PEERS, ["xla", "torch", "onnx"])
    flags.set_default(harness.SECONDS, 3)
    app.run(main)
