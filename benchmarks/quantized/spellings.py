"""SmolLM2-135M decodes a token in int8, written in each of eight ways.

pip install ".[examples]"
python -m benchmarks.quantized.spellings

Its layers are in a list or under `scan`, in f32 or bf16, and its cache has 256 or 4,096 slots. The plainest
way is ours, and all are checked against that under `jax.jit`.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax.typing import DTypeLike

import cubek_jax as ck
from benchmarks import harness, stacked
from examples import llama
from examples.llama import Cache, Weights

KIND = flags.DEFINE_enum("kind", "int8", ["int8", "int4"], "What the weights become.")
ROUNDS = flags.DEFINE_bool("rounds", True, "Whether the activations may be rounded to bytes.")
_POSITION, _TOLERANCE = 128, 0.15  # In bf16, 30 layers lose that much.


def _rival(jit: Callable[..., Any], is_stacked: bool, dtype: DTypeLike, slots: int) -> harness.Rival:
    config, weights = llama.download(stacked.NAME, dtype)
    cache, states = llama.empty_cache(config, slots, dtype), stacked.states if is_stacked else llama.states
    if is_stacked:
        weights, cache = stacked.stack(config, weights), stacked.stack_cache(cache)

    def apply(small: Weights, cache: Cache, tokens: jax.Array, start: int) -> tuple[jax.Array, Cache]:
        x, cache = states(config, floats := ck.dequantize(small), cache, tokens, start)
        return llama.logits(config, floats, x[-1]), cache

    small, tokens = ck.quantize_tree(weights, KIND.value), np.arange(1000, 1001 + _POSITION)
    step, (_, cache) = jit(apply, donate_argnums=1), jax.jit(apply)(small, cache, tokens[:-1], 0)

    def run() -> list[jax.Array]:
        logits, cache[:] = step(small, cache, tokens[-1:], _POSITION)
        return [logits.block_until_ready()]

    return run


def build() -> harness.Case:
    jit = functools.partial(ck.jit, activations="int8" if ROUNDS.value else None)
    ways = list(itertools.product((False, True), (jnp.float32, jnp.bfloat16), (256, 4096)))
    names = [f"{'scan' if way[0] else 'list'} {np.dtype(way[1])} {way[2]}" for way in ways]
    rivals = {name: _rival(jit, *way) for name, way in zip([harness.OURS, *names[1:]], ways, strict=True)}
    return harness.Case(
        "smollm2", "decoding", rivals, _TOLERANCE, expected=_rival(jax.jit, *ways[0]), is_model=True
    )


def main(_: Sequence[str]) -> None:
    harness.run(f"SmolLM2-135M in {KIND.value}; a ratio is a way's time beside the plainest's", [build])


if __name__ == "__main__":
    app.run(main)
