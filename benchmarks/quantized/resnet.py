"""Keras' ResNet50 in int8 with rounded activations, beside the same model in f32, both under `ck.jit`.

pip install ".[peers]"
python -m benchmarks.quantized.resnet

Its weights are random, and arguments of the call. It is checked against `jax.jit` on the same codes.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from absl import app, flags

import cubek_jax as ck
from benchmarks import harness

BATCHES = flags.DEFINE_list("batches", ["1", "8"], "The images in a call.")
_TOLERANCE = 0.03


def build(batch: int) -> harness.Case:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    model = keras.applications.ResNet50(weights=None, classifier_activation=None)
    floats, state = (
        [x.value for x in own] for own in (model.trainable_variables, model.non_trainable_variables)
    )
    small, images = (
        ck.quantize_tree(floats),
        jax.device_put(np.random.default_rng(0).random((batch, 224, 224, 3), np.float32)),
    )

    def rival(jit: Callable[..., Any], weights: object) -> harness.Rival:
        predict = jit(lambda weights, *others: model.stateless_call(ck.dequantize(weights), *others)[0])
        return lambda: [predict(weights, state, images).block_until_ready()]

    rivals = {harness.OURS: rival(functools.partial(ck.jit, activations="int8"), small)}
    rivals |= {"unrounded": rival(ck.jit, small), "f32": rival(ck.jit, floats)}
    return harness.Case(
        f"resnet50_batch_{batch}", "inference", rivals, _TOLERANCE, expected=rival(jax.jit, small)
    )


def main(_: Sequence[str]) -> None:
    harness.run("ResNet50 in int8", [functools.partial(build, int(batch)) for batch in BATCHES.value])


if __name__ == "__main__":
    app.run(main)
