"""Trains a small convolutional network on several processes of this host, with `jax.distributed`.

python examples/distributed.py --processes=2

Each process has a part of every batch, and the batch norms see all of it. So the losses are those of one
process. The processes share the kernel cache on disk, and divide the cores.
"""

import functools
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from concurrent import futures

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxlib import _jax

import cubek_jax as ck

PROCESSES = flags.DEFINE_integer("processes", 2, "They must divide the batch.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 20, "The batches to train on.", lower_bound=1)
WORKER = flags.DEFINE_integer("worker", None, "A worker's number. This program gives it.")
PORT = flags.DEFINE_integer("port", None, "The first worker's port. This program gives it.")

BATCH, SIDE, WIDTH, CLASSES, RATE = 48, 16, 32, 4, 1.0
LOOPBACK = "127.0.0.1"
Weights = Sequence[jax.Array]


def loss(weights: Weights, images: jax.Array, labels: jax.Array) -> jax.Array:
    *kernels, head = weights
    for kernel in kernels:
        y = lax.conv_general_dilated(
            images, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        images = jax.nn.relu(jax.nn.standardize(y, (0, 1, 2)))
    shares = jax.nn.log_softmax(images.mean((1, 2)) @ head)
    return -jnp.take_along_axis(shares, labels[:, None], -1).mean()


@functools.partial(ck.jit, donate_argnums=0)  # The one changed line.
def step(weights: Weights, images: jax.Array, labels: jax.Array) -> tuple[Weights, jax.Array]:
    value, gradients = jax.value_and_grad(loss)(weights, images, labels)
    return [weight - RATE * gradient for weight, gradient in zip(weights, gradients, strict=True)], value


def stripes(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A batch of noisy images, each labelled with the direction of its stripes."""
    labels = rng.integers(CLASSES, size=BATCH, dtype=np.int32)
    angles, (rows, columns) = np.pi * labels[:, None, None] / CLASSES, np.indices((SIDE, SIDE))
    waves = np.sin(rows * np.cos(angles) + columns * np.sin(angles))
    return (waves[..., None] + rng.standard_normal((BATCH, SIDE, SIDE, 3))).astype(np.float32), labels


def train() -> None:
    """Every process draws the same numbers, and keeps its own part of them."""
    mesh, rng = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,)), np.random.default_rng(0)

    def sharded(array: np.ndarray, *axes: str) -> jax.Array:
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, PartitionSpec(*axes)), array.__getitem__
        )

    shapes = (3, 3, 3, WIDTH), (3, 3, WIDTH, WIDTH), (WIDTH, CLASSES)
    weights = [sharded(0.1 * rng.standard_normal(shape, np.float32)) for shape in shapes]
    for number in range(STEPS.value):
        weights, value = step(weights, *(sharded(array, "data") for array in stripes(rng)))
        if jax.process_index() == 0:
            print(f"step {number}: loss {value:.6f}", flush=True)


def work() -> None:
    # On one host nothing need listen beyond the loopback. JAX has no option for that in Gloo, its transport.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname=LOOPBACK)
    address = f"{LOOPBACK}:{PORT.value}"
    jax.distributed.initialize(
        address,
        PROCESSES.value,
        WORKER.value,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    train()
    jax.distributed.shutdown()


def launch() -> None:
    """Runs the workers. If one fails, it ends the others, which would wait for that one."""
    with socket.create_server((LOOPBACK, 0)) as free:
        command = [sys.executable, *sys.argv, f"--port={free.getsockname()[1]}"]
    # XLA's threads and the kernels' plans both follow NPROC.
    environment = {"NPROC": str(max((os.cpu_count() or 1) // PROCESSES.value, 1)), **os.environ}
    workers = [subprocess.Popen([*command, f"--worker={i}"], env=environment) for i in range(PROCESSES.value)]
    with futures.ThreadPoolExecutor(len(workers)) as pool:
        try:
            for ended in futures.as_completed([pool.submit(worker.wait) for worker in workers]):
                if ended.result():
                    sys.exit("a worker failed")
        finally:
            for worker in workers:
                worker.kill()


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    if BATCH % PROCESSES.value:
        raise app.UsageError(f"--processes must divide the batch of {BATCH}")
    if PROCESSES.value == 1:
        train()
    elif WORKER.value is None:
        launch()
    else:
        work()


if __name__ == "__main__":
    app.run(main)
