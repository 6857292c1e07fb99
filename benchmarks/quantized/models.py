"""GPT-2 under `quantize_tree`'s defaults: its bytes, its memory and its speed of decoding.

python -m benchmarks.quantized.models --peers=onnx

The weights are downloaded from Hugging Face.
"""

import functools
import pydoc_data.topics
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from absl import app, flags, logging

import cubek_jax as ck
from benchmarks import harness, machine
from cubek_jax.tools import peaks
from examples import gpt2

MODELS = flags.DEFINE_list("models", ["distilbert/distilgpt2", "openai-community/gpt2"], "Names on the hub.")
OUT_IN = flags.DEFINE_bool(
    "out_in", False, "Whether to store the layers' weights transposed, as PyTorch does."
)

_PROMPT, _GENERATED = 32, 64
_AGREEING = 8  # The first tokens, which two ways to run the same weights must share.


def _turned(weights: gpt2.Weights) -> gpt2.Weights:
    return {name: w.T if OUT_IN.value and name.startswith("h.") else w for name, w in weights.items()}


def _apply(weights: gpt2.Weights, *others: Any) -> tuple[jax.Array, gpt2.Cache]:
    return gpt2.apply(_turned(ck.dequantize(weights)), *others)


def _by_onnx(
    run: Callable[..., list[np.ndarray]], cache: gpt2.Cache, prompt: Sequence[int], count: int
) -> Iterator[int]:
    pasts, tokens, start = [np.asarray(part)[None] for part in cache], list(prompt), 0
    for _ in range(count):
        positions = np.arange(start, start := start + len(tokens), dtype=np.int32)
        logits, *pasts = run(np.array([tokens], np.int32), positions, *pasts)
        tokens = [int(logits[0, -1].argmax())]
        yield tokens[0]


def _rates(generators: dict[str, Callable[[], Iterator[int]]]) -> dict[str, float]:
    """Tokens per second after the prompt, each with a call from Python and the choice of the token."""

    def steps(start: Callable[[], Iterator[int]]) -> Iterator[int]:
        while True:
            yield from start()

    # One step in so many reads the prompt, and the median leaves it out.
    rivals = {name: steps(start).__next__ for name, start in generators.items()}
    return {
        name: 1 / statistics.median(times)
        for name, times in harness.race(rivals, 3 * harness.SECONDS.value).items()
    }


def report(name: str) -> None:
    published, tokenizer = gpt2.download(name)
    text = " ".join(pydoc_data.topics.topics["objects"].split())
    prompt, weights = list(tokenizer.encode(text).ids[:_PROMPT]), _turned(published)
    trees = {"f32": weights} | {kind: ck.quantize_tree(weights, kind) for kind in ("int8", "int4")}
    plain, fused = (jit(_apply, donate_argnums=1) for jit in (jax.jit, ck.jit))
    rounding = ck.jit(_apply, activations="int8", donate_argnums=1)
    generators: dict[str, Callable[[], Iterator[int]]] = {
        "f32 by jax.jit": functools.partial(gpt2.generate, plain, weights, prompt, _GENERATED)
    }
    for kind, tree in trees.items():
        generators[kind] = functools.partial(gpt2.generate, fused, tree, prompt, _GENERATED)
        expected = gpt2.generate(plain, ck.dequantize(tree), prompt, _GENERATED)
        if any(
            next(expected) != token for token, _ in zip(generators[kind](), range(_AGREEING), strict=False)
        ):
            sys.exit(f"{name} in {kind} gives other tokens than plain JAX does with its floats")
        if kind != "f32":
            generators[f"{kind}, rounded"] = functools.partial(
                gpt2.generate, rounding, tree, prompt, _GENERATED
            )
        if kind != "f32" and "onnx" in harness.peers():
            from benchmarks.quantized import onnx_peer

            for peer, level in onnx_peer.LEVELS.items():
                cache = gpt2.empty_cache(weights, 0)
                run = onnx_peer.gpt2(published, tree, len(cache[0]), level)
                generators[f"{kind} by {peer}"] = functools.partial(_by_onnx, run, cache, prompt, _GENERATED)
    texts = {label: tokenizer.decode(list(start())[:_AGREEING]) for label, start in generators.items()}
    rates = _rates(generators)
    print(name)
    for label, rate in rates.items():
        print(f"  {label:31} {rate:6.1f} tokens/s, {rate / rates['f32 by jax.jit']:.2f}x: {texts[label]!r}")
    for kind, tree in trees.items():
        step: Any = fused.lower(
            tree, gpt2.empty_cache(tree, _PROMPT + _GENERATED), np.zeros(1, np.int32), 0
        ).compile()
        cells = [
            f"{sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) / 1e6:5.1f} MB of weights",
            f"{step.memory_analysis().temp_size_in_bytes / 1e6:.2f} MB of temporaries in a step",
        ]
        print(f"  {kind:4}", " | ".join(cells), flush=True)


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"unexpected arguments {argv[1:]}")
    logging.set_verbosity(logging.WARNING)
    print(f"{machine.describe()}; {peaks.peak()}")
    for name in MODELS.value:
        report(name)


if __name__ == "__main__":
    app.run(main)
