"""The wait for a whole model's first call under `ck.jit`, as a multiple of that under `jax.jit`.

pip install ".[peers]"
python -m benchmarks.first_call

A wait is the time of the call less that of a later one. Each side runs in a new process, without JAX's own
cache: ours with an empty cache, then on a second batch and image size, and then again with its cache warm.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
from absl import app, logging

import cubek_jax as ck
from benchmarks import harness, machine, whole_models

_WORKLOADS = (
    "resnet50_training",
    "mobilenet_v2_training",
    "efficientnet_b0_inference",
    "convnext_tiny_inference",
)
# The batch and the side of an image: first, and second.
_SIZES = {"training": ((8, 224), (6, 160)), "inference": ((1, 224), (2, 160))}


def _wait(step: Callable[..., object], *arguments: object) -> float:
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        jax.block_until_ready(step(*arguments))
        seconds.append(time.perf_counter() - start)
    return seconds[0] - seconds[1]


def _waits(workload: str, is_ours: bool, cache: str, sizes: int) -> list[float]:
    os.environ["CUBEK_CACHE_DIR"] = cache
    name, task = workload.rsplit("_", 1)
    waits = []
    for batch, side in _SIZES[task][:sizes]:
        model = whole_models.model_of(name, side)
        step = (ck.jit if is_ours else jax.jit)(whole_models.step_of(model, task == "training"))
        arguments = model.weights, model.state, jnp.ones((batch, side, side, 3))
        waits.append(_wait(step, *jax.block_until_ready(arguments)))
    return waits


def _in_new_process(workload: str, is_ours: bool, cache: str, sizes: int) -> list[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_waits, workload, is_ours, cache, sizes).result()


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    print(machine.describe())
    ratios: dict[str, list[float]] = {"no cache": [], "second size": [], "cache warm": []}
    for spec in harness.chosen([{"name": name} for name in _WORKLOADS]):
        with tempfile.TemporaryDirectory() as cache:
            first, second = _in_new_process(spec["name"], False, cache, 2)
            ours = [
                *_in_new_process(spec["name"], True, cache, 2),
                *_in_new_process(spec["name"], True, cache, 1),
            ]
        cells = []
        for title, own, theirs in zip(ratios, ours, (first, second, first), strict=True):
            ratios[title].append(own / theirs)
            cells.append(f"{title} {own:5.1f} s, {own / theirs:.2f}x")
        print(f"{spec['name']:26} jax.jit {first:4.1f} s, {second:4.1f} s |", " | ".join(cells), flush=True)
    print(" | ".join(f"{title} {statistics.geometric_mean(each):.2f}x" for title, each in ratios.items()))


if __name__ == "__main__":
    app.run(main)
