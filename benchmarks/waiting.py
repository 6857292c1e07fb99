"""What a user waits for besides the kernels: tiny calls outside `jit`, and compiling for a new image size.

python -m benchmarks.waiting
"""

import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, logging
from jax import lax

import cubek_jax as ck
from benchmarks import harness, machine

_CHANNELS = (3, 16, 32, 64, 64)
_POOLED_LAYERS = 2
_SIZES = 8

Layers = Sequence[tuple[jax.Array, jax.Array]]


def _in_lax(x: jax.Array, layers: Layers) -> jax.Array:
    for i, (w, bias) in enumerate(layers):
        x = jax.nn.relu(
            lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")) + bias
        )
        if i < _POOLED_LAYERS:
            x = lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return x.mean((1, 2))


def _in_ops(x: jax.Array, layers: Layers) -> jax.Array:
    for i, (w, bias) in enumerate(layers):
        x = ck.conv(x, w, bias, padding="SAME", epilogue=jax.nn.relu)
        if i < _POOLED_LAYERS:
            x = ck.max_pool(x, 2, 2)
    return x.mean((1, 2))


def _race(title: str, ours: Callable[[], jax.Array], theirs: Callable[[], jax.Array]) -> None:
    np.testing.assert_allclose(ours(), theirs(), rtol=1e-4)
    rivals = {"ours": lambda: ours().block_until_ready(), "jax": lambda: theirs().block_until_ready()}
    times = {
        name: 1e6 * statistics.median(each)
        for name, each in harness.race(rivals, harness.SECONDS.value).items()
    }
    print(f"{title:34} ours {times['ours']:7.0f} us | jax {times['jax']:7.0f} us")


def _first_calls(functions: Mapping[str, Callable[..., jax.Array]], layers: Layers) -> None:
    """No two share a size, and so a kernel. The very first calls also import and start LLVM."""
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    for number in range(_SIZES * len(functions)):
        name = list(functions)[number % len(functions)]
        x, start = (
            jax.device_put(np.ones((1, 96 + 4 * number, 128 + 8 * number, 3), np.float32)),
            time.perf_counter(),
        )
        functions[name](x, layers).block_until_ready()
        seconds[name].append(time.perf_counter() - start)
    print(
        "a new image size:",
        " | ".join(f"{name} {statistics.median(each):.2f} s" for name, each in seconds.items()),
    )


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"unexpected arguments {argv[1:]}")
    logging.set_verbosity(logging.WARNING)
    os.environ["CUBEK_CACHE"] = "0"
    print(machine.describe())
    a, b, bias, image = jnp.ones((8, 16)), jnp.ones((16, 8)), jnp.ones(8), jnp.ones((1, 8, 8, 3))
    layers = [(jnp.full((3, 3, *pair), 0.01), jnp.ones(pair[1])) for pair in itertools.pairwise(_CHANNELS)]

    def gated(sums: jax.Array) -> jax.Array:
        return jnp.tanh(sums) * sums

    _race("matmul", functools.partial(ck.matmul, a, b), functools.partial(jnp.matmul, a, b))
    _race(
        "matmul, bias and relu",
        lambda: ck.matmul(a, b, bias, epilogue=jax.nn.relu),
        lambda: jax.nn.relu(a @ b + bias),
    )
    _race("matmul and a function of one's own", lambda: ck.matmul(a, b, epilogue=gated), lambda: gated(a @ b))
    _race(
        "the network under accelerate",
        functools.partial(ck.accelerate(_in_lax), image, layers),
        lambda: _in_lax(image, layers),
    )
    _first_calls({"ck.jit": ck.jit(_in_lax), "ck ops": jax.jit(_in_ops), "jax": jax.jit(_in_lax)}, layers)


if __name__ == "__main__":
    app.run(main)
