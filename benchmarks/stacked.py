"""SmolLM2-135M with its layers stacked under `scan`, beside the same model with a list of layers.

pip install ".[examples]"
python -m benchmarks.stacked

Both run under `ck.jit`, and are checked against the list under `jax.jit`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax import lax

import cubek_jax as ck
from benchmarks import harness
from examples import llama
from examples.llama import Cache, Config, Weights

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = {"training": 512, "prompt": 128, "decoding": 1}
_SLOTS, _POSITION = 4096, 128


def stack(config: Config, weights: Weights) -> Weights:
    """The same weights, with one array of each name for all the layers."""
    layers = [llama.of_layer(weights, i) for i in range(config.num_hidden_layers)]
    others = {name: array for name, array in weights.items() if not name.startswith("layers.")}
    return others | {f"layers.0.{name}": jnp.stack([own[name] for own in layers]) for name in layers[0]}


def stack_cache(cache: Cache) -> Cache:
    return [jnp.stack(cache[0::2]), jnp.stack(cache[1::2])] if cache else []


def states(
    config: Config, weights: Weights, cache: Cache, tokens: jax.Array, start: int
) -> tuple[jax.Array, Cache]:
    """`llama.states`, for stacked weights and a stacked cache."""

    def layer(x: jax.Array, own: tuple[Weights, Cache]) -> tuple[jax.Array, Cache]:
        return llama.layer(config, *own, x, start)

    return lax.scan(layer, weights["embed_tokens.weight"][tokens], (llama.of_layer(weights, 0), cache))


def build(task: str) -> harness.Case:
    config, listed = llama.download(NAME)
    tokens = jnp.asarray(np.random.default_rng(0).integers(1000, size=_TOKENS[task]))

    def rival(jit: Callable[..., Any], is_stacked: bool) -> harness.Rival:
        model, weights = (states, stack(config, listed)) if is_stacked else (llama.states, listed)
        cache = [] if task == "training" else llama.empty_cache(config, _SLOTS)
        cache = stack_cache(cache) if is_stacked else cache

        def infer(weights: Weights, cache: Cache, start: int) -> tuple[jax.Array, Cache]:
            x, cache = model(config, weights, cache, tokens, start)
            return llama.logits(config, weights, x[-1]), cache

        def train(weights: Weights, cache: Cache, _: int) -> tuple[Weights, Cache]:
            return jax.grad(lambda own: jax.nn.logsumexp(infer(own, cache, 0)[0]))(weights), cache

        step = jit(train if task == "training" else infer, donate_argnums=1)

        def run() -> list[jax.Array]:
            result, cache[:] = jax.block_until_ready(step(weights, cache, _POSITION))
            return [result["embed_tokens.weight"] if task == "training" else result]

        return run

    rivals = {harness.OURS: rival(ck.jit, True), "list": rival(ck.jit, False)}
    return harness.Case(
        task, "stacked", rivals, tolerance=1e-3, expected=rival(jax.jit, False), is_model=True
    )


def main(_: Sequence[str]) -> None:
    specs = harness.chosen([{"name": task} for task in _TOKENS])
    harness.run("Layers under scan, f32", [functools.partial(build, spec["name"]) for spec in specs])


if __name__ == "__main__":
    flags.set_default(harness.SECONDS, 3)
    app.run(main)
