"""What `quantize_tree`'s defaults, and rounded activations, do to the perplexity of published models.

pip install ".[examples]"
python -m benchmarks.quantized.perplexity

Unless `--text` names a file, the text is from Python's language reference, which comes with Python.
"""

import pathlib
import pydoc_data.topics
from collections.abc import Callable, Sequence

import huggingface_hub
import jax
import numpy as np
import tokenizers
from absl import app, flags, logging

import cubek_jax as ck
from benchmarks import stacked
from examples import gpt2, llama
from examples.llama import Weights

MODELS = flags.DEFINE_list("models", [stacked.NAME, "openai-community/gpt2"], "Llamas or GPT-2s on the hub.")
TEXT = flags.DEFINE_string("text", None, "A file in UTF-8.")
WINDOWS = flags.DEFINE_integer("windows", 8, "The stretches of 512 tokens that are scored.", lower_bound=1)

_TOPICS = "objects", "execmodel", "exceptions", "naming", "calls", "import", "customization"
_WINDOW = 512


def _reference() -> str:
    return " ".join(word for topic in _TOPICS for word in pydoc_data.topics.topics[topic].split())


def _model(name: str) -> tuple[Weights, Callable[[Weights, jax.Array], jax.Array]]:
    if "gpt2" in name:
        return gpt2.download(name)[0], lambda own, x: gpt2.apply(own, gpt2.empty_cache(own, len(x)), x, 0)[0]
    config, weights = llama.download(name)
    return weights, lambda own, x: llama.apply(config, own, [], x, 0)[0]


def report(name: str, text: str) -> None:
    tokenizer = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(name, "tokenizer.json"))
    tokens, (weights, apply) = np.array(tokenizer.compile().encode(text).ids, np.int32), _model(name)
    if len(tokens) < WINDOWS.value * _WINDOW:
        raise app.UsageError(f"the text has only {len(tokens)} tokens; lower --windows")

    def surprise(weights: Weights, tokens: jax.Array) -> jax.Array:
        logits = apply(ck.dequantize(weights), tokens)
        return -jax.nn.log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:]].mean()

    def perplexity(weights: Weights, activations: str | None = None) -> float:
        windows = tokens[: WINDOWS.value * _WINDOW].reshape(-1, _WINDOW)
        return np.exp(np.mean([ck.jit(surprise, activations=activations)(weights, each) for each in windows]))

    print(f"{name}: {(plain := perplexity(weights)):.2f} in f32")
    for kind in ("int8", "int4"):
        small = ck.quantize_tree(weights, kind)
        exact, rounded = (perplexity(small, activations) / plain - 1 for activations in (None, "int8"))
        nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(small))
        print(
            f"  {kind}, {nbytes / 1e6:.0f} MB: {exact:+.2%}, and with rounded activations {rounded:+.2%}",
            flush=True,
        )


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"unexpected arguments {argv[1:]}")
    logging.set_verbosity(logging.WARNING)
    for name in MODELS.value:
        report(name, pathlib.Path(TEXT.value).read_text("utf-8-sig") if TEXT.value else _reference())


if __name__ == "__main__":
    app.run(main)
