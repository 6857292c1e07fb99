"""The trainer's flags and its loop."""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from absl import app, flags, logging

import cubek_jax as ck
from cubek_jax.tools.trainer import dataset, resnet

BATCH = flags.DEFINE_integer("batch", 8, "Images per step.", lower_bound=2)
SIZE = flags.DEFINE_integer(
    "size", None, "The images' side in pixels: 224, or that of --data.", lower_bound=1
)
STEPS = flags.DEFINE_integer("steps", 6, "Training steps.", lower_bound=1)
RATE = flags.DEFINE_float("learning_rate", 0.005, "The step of gradient descent.", lower_bound=0)
DATA = flags.DEFINE_string("data", None, "An .npz of images and their labels.")
IMAGES = flags.DEFINE_string("images", None, "The name of the images in --data, if it is unclear.")
LABELS = flags.DEFINE_string("labels", None, "The name of the labels in --data, if it is unclear.")
LAYOUT = flags.DEFINE_string(
    "layout",
    None,
    "The order of the axes in --data, if it is unclear: NHWC, NCHW, HWCN, NHW, ... for the count (N), "
    "height, width and channels.",
)
IMAGE_SHAPE = flags.DEFINE_list(
    "image_shape", None, "The shape of each flattened image in --data, as stored: 32,32,3 or 3,32,32."
)
flags.register_validator(
    IMAGE_SHAPE,
    lambda sizes: not sizes or (len(sizes) in (2, 3) and all(size.isdecimal() for size in sizes)),
    "give two or three sizes, such as 28,28 or 3,32,32",
)

# The loss, the gradients and the new weights.
Result = tuple[jax.Array, resnet.Weights, resnet.Weights]

# Two correct f32 runs of a whole ResNet differ by about 5e-3 in their gradients.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 3e-2


def _generated(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """One batch of noisy stripes, whose direction is the label."""
    labels, size = np.arange(BATCH.value) % 10, SIZE.value or 224
    angles = np.pi / 10 * labels[:, None, None, None]
    rows, columns = np.indices((size, size))[..., None]
    stripes = np.sin((rows * np.cos(angles) + columns * np.sin(angles)) / 3)
    return stripes + rng.standard_normal((BATCH.value, size, size, 3)), labels


def _loaded(path: str) -> tuple[np.ndarray, np.ndarray]:
    try:
        images, labels, reading = dataset.load(
            path,
            images_name=IMAGES.value,
            labels_name=LABELS.value,
            layout=LAYOUT.value,
            image_shape=[int(size) for size in IMAGE_SHAPE.value or ()],
        )
    except dataset.DataError as error:
        sys.exit(f"cannot train on {path}: {error}")
    print(reading)
    return images, labels


def _batch(
    images: np.ndarray, labels: np.ndarray, order: np.ndarray, step: int
) -> tuple[jax.Array, jax.Array]:
    chosen = order.take(range(step * BATCH.value, (step + 1) * BATCH.value), mode="wrap")
    batch = images[chosen].astype(np.float32)
    batch = (batch - batch.mean()) / (batch.std() or 1)
    shape = (len(batch), *([SIZE.value] * 2 if SIZE.value else batch.shape[1:3]), batch.shape[3])
    return jax.image.resize(jax.device_put(batch), shape, "linear"), jax.device_put(
        labels[chosen].astype(np.int32)
    )


def _timed(function: Callable[..., Result], *args: resnet.Weights | jax.Array) -> tuple[Result, float]:
    start = time.perf_counter()
    return jax.block_until_ready(function(*args)), time.perf_counter() - start


def compare(ours: Result, theirs: Result) -> str:
    """Says how far two results of a training step are apart, or exits if that is too far."""
    loss = abs(float(ours[0]) - float(theirs[0]))
    distances = {
        name: float(np.linalg.norm(ours[1][name] - expected)) / max(float(np.linalg.norm(expected)), 1e-30)
        for name, expected in theirs[1].items()
    }
    worst = max(distances, key=lambda name: np.nan_to_num(distances[name], nan=np.inf))
    report = f"the loss differs by {loss:.1e}, and the gradients by at most {distances[worst]:.1e} ({worst})"
    if not (loss <= LOSS_TOLERANCE * max(1, float(theirs[0])) and distances[worst] <= GRADIENT_TOLERANCE):
        sys.exit(
            f"MISMATCH with plain JAX: {report}; the limits are {LOSS_TOLERANCE} and {GRADIENT_TOLERANCE}"
        )
    return report


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"unexpected arguments {argv[1:]}")
    for flag in (IMAGES, LABELS, LAYOUT, IMAGE_SHAPE):
        if flag.value and not DATA.value:
            raise app.UsageError(f"--{flag.name} describes the file of --data, which is not given")
    logging.set_verbosity(logging.WARNING)
    # On a GPU, tf32 on either side would exceed the tolerances.
    jax.config.update("jax_default_matmul_precision", "highest")
    say = functools.partial(print, flush=True)
    rng = np.random.default_rng(0)
    images, labels = _loaded(DATA.value) if DATA.value else _generated(rng)
    batch = functools.partial(_batch, images, labels, rng.permutation(len(images)))
    weights = jax.device_put(resnet.initial_weights(rng, images.shape[-1], max(int(labels.max()) + 1, 2)))
    say(f"ResNet-18 in plain JAX, on {DATA.value or 'generated images'}, batches of {batch(0)[0].shape}")

    firsts = {}
    train_step = functools.partial(
        resnet.train_step, functools.partial(resnet.resnet18, resnet.XLA), RATE.value
    )
    steps = {"ck.jit": ck.jit(train_step), "jax.jit": jax.jit(train_step)}
    for name in steps:
        say(f"compiling with {name} ...", end=" ")
        firsts[name], seconds = _timed(steps[name], weights, *batch(0))
        say(f"{seconds:.1f} s with its first step")
    say(f"matches plain JAX: {compare(*firsts.values())}")

    times: dict[str, list[float]] = {name: [] for name in steps}
    for step in range(STEPS.value):
        results = {name: _timed(function, weights, *batch(step)) for name, function in steps.items()}
        for name, (_, seconds) in results.items():
            times[name].append(seconds)
        loss, _, weights = results["ck.jit"][0]
        spent = ", ".join(f"{name} {1e3 * seconds[-1]:.0f} ms" for name, seconds in times.items())
        say(f"step {step + 1}/{STEPS.value}: loss {loss:.4f} ({spent})")
    ours, theirs = (1e3 * statistics.median(seconds) for seconds in times.values())
    say(f"median step: ck.jit {ours:.0f} ms, jax.jit {theirs:.0f} ms; {theirs / ours:.2f}x as fast")
