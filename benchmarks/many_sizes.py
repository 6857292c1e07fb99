"""What a process compiles and keeps, as it sees one image size after another. Each program is then dropped.

python -m benchmarks.many_sizes --sizes=200
"""

import os
import resource
import time
from collections.abc import Sequence

import jax
import numpy as np
from absl import app, flags, logging

import cubek_jax as ck
from pallas_kernels.cpu import call

SIZES = flags.DEFINE_integer("sizes", 200, "How many.")

_WEIGHTS = (3, 3, 3, 64), (3, 3, 1, 64), (3, 3, 64, 96), (96, 40)
_REPORTS = 8


def network(
    x: jax.Array, first: jax.Array, depthwise: jax.Array, last: jax.Array, dense: jax.Array
) -> jax.Array:
    x = ck.max_pool(jax.nn.relu(ck.conv(x, first, strides=2, padding=1)), 3, 2, 1)
    x = ck.conv(x - x.mean((1, 2), keepdims=True), depthwise, padding=1, groups=x.shape[-1])
    return ck.matmul(jax.nn.silu(ck.conv(x, last, padding=1)).mean((1, 2)), dense)


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    os.environ["CUBEK_CACHE"] = "0"
    weights, start = [np.ones(shape, np.float32) for shape in _WEIGHTS], time.perf_counter()
    for count, size in enumerate(np.random.default_rng(0).integers(64, 400, (SIZES.value, 2)), 1):
        step = ck.jit(lambda *arrays: network(*arrays))
        jax.block_until_ready(step(np.ones((2, *size, 3), np.float32), *weights))
        if count % max(SIZES.value // _REPORTS, 1) == 0:
            megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # On Linux.
            kernels, seconds = call._code.cache_info().currsize, time.perf_counter() - start
            print(f"{count:4} sizes: {kernels} kernels, at most {megabytes:.0f} MB, {seconds:.0f} s")


if __name__ == "__main__":
    app.run(main)
