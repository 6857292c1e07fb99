"""Quantized Llamas under `ck.jit`, with and without rounded activations, beside llama.cpp.

pip install ".[examples]" gguf llama-cpp-python
python -m benchmarks.quantized.llamas

Each reads a prompt of 128 tokens for the logits after it, and then decodes one more. Ours are checked against
`jax.jit` on the same codes, and llama.cpp, which has codes of its own, loosely against the floats.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import cubek_jax as ck
from benchmarks import harness, stacked
from benchmarks.quantized.llama_peer import Peer
from examples import llama
from examples.llama import Cache, Config, Weights
from pallas_kernels import native

_PROMPT, _SLOTS = 128, 256
_CONFIG, _HIDDEN, _WORDS = Config(8, 2048, 32, 4, 1e4, 1e-5), 5632, 32_000
_TOLERANCE = 0.1  # Rounded activations, through all the layers.
_LEAST_AGREEMENT = 0.8  # The cosine between llama.cpp's logits and the floats'.
# The random weights of 480 million lie as `[in, out]`, as in Flax, or as `[out, in]`, as Hugging Face's do.
_MODELS = "in_out", "out_in", "smollm2"


def _random_weights() -> Weights:
    rng, width, keys = (
        np.random.default_rng(0),
        _CONFIG.hidden_size,
        _CONFIG.num_key_value_heads * _CONFIG.depth,
    )
    layer: dict[str, tuple[int, ...]] = {
        f"self_attn.{name}_proj": (keys if name in "kv" else width, width) for name in "qkvo"
    }
    layer |= {
        "mlp.gate_proj": (_HIDDEN, width),
        "mlp.up_proj": (_HIDDEN, width),
        "mlp.down_proj": (width, _HIDDEN),
    }
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {
        f"layers.{i}.{name}": shape for i in range(_CONFIG.num_hidden_layers) for name, shape in layer.items()
    }
    shapes |= {"embed_tokens": (_WORDS, width), "lm_head": (_WORDS, width), "norm": (width,)}

    def drawn(name: str, shape: Sequence[int]) -> np.ndarray:
        scale = 1 if name == "embed_tokens" else shape[-1] ** -0.5
        return (
            rng.standard_normal(shape, np.float32) * np.float32(scale)
            if shape[1:]
            else np.ones(shape, np.float32)
        )

    return {f"{name}.weight": jnp.asarray(drawn(name, shape)) for name, shape in shapes.items()}


def _turned(model: str, weights: Weights, names: tuple[str, str] = ("weight", "kernel")) -> Weights:
    """Transposes and renames the matrices of `in_out`. `quantize_tree` tells their layout by their names."""
    turned = {
        name for name, w in weights.items() if model == "in_out" and w.ndim == 2 and "embed" not in name
    }
    return {name: w for name, w in weights.items() if name not in turned} | {
        name.replace(*names): weights[name].T for name in turned
    }


def _cases(model: str, kind: str, specs: Sequence[harness.Spec]) -> Iterator[Callable[[], harness.Case]]:
    config, floats = llama.download(stacked.NAME) if model == "smollm2" else (_CONFIG, _random_weights())
    small, tokens = (
        ck.quantize_tree(_turned(model, floats), kind),
        np.random.default_rng(0).integers(1000, size=_PROMPT + 1),
    )
    tables = [small["embed_tokens.weight"]] if "lm_head.weight" in floats else []
    nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(small)) - sum(table.nbytes for table in tables)

    def apply(weights: Weights, cache: Cache, tokens: jax.Array, start: int) -> tuple[jax.Array, Cache]:
        weights = _turned(model, ck.dequantize(weights), ("kernel", "weight"))
        x, cache = llama.states(config, weights, cache, tokens, start)
        return llama.logits(config, weights, x[-1]), cache

    def reader(jit: Callable[..., Any], weights: Weights = small) -> Callable[[np.ndarray, int], list[Any]]:
        step, cache = jit(apply, donate_argnums=1), llama.empty_cache(config, _SLOTS)

        def read(piece: np.ndarray, start: int) -> list[jax.Array]:
            logits, cache[:] = step(weights, cache, piece, start)
            return [logits.block_until_ready()]

        return read

    with contextlib.closing(
        Peer(config, floats, kind, _SLOTS, native.settings().target.device.cores)
    ) as peer:
        readers = {
            harness.OURS: reader(functools.partial(ck.jit, activations="int8")),
            "unrounded": reader(ck.jit),
        }
        readers |= {"llama.cpp": peer.read, "plain": reader(jax.jit, ck.dequantize(small))}
        logits = {name: read(tokens[:_PROMPT], 0)[0] for name, read in readers.items()}
        if not np.corrcoef(logits["llama.cpp"], logits["plain"])[0, 1] >= _LEAST_AGREEMENT:
            raise SystemExit(f"llama.cpp runs another model than {model}")
        for spec in specs:
            start, end = (0, _PROMPT) if spec["task"] == "prompt" else (_PROMPT, _PROMPT + 1)
            rivals: dict[str, harness.Rival] = {
                name: functools.partial(read, tokens[start:end], start) for name, read in readers.items()
            }
            plain, traffic = rivals.pop("plain"), nbytes * (start > 0)
            references = {"llama.cpp": rivals["llama.cpp"]}
            yield functools.partial(
                harness.Case,
                spec["name"],
                spec["family"],
                rivals,
                _TOLERANCE,
                0,
                traffic,
                plain,
                references,
                is_model=True,
            )


def main(_: Sequence[str]) -> None:
    specs = harness.chosen(
        [
            {"name": f"{model}_{kind}_{task}", "family": task, "task": task, "model": model, "kind": kind}
            for model in _MODELS
            for kind in ("int8", "int4")
            for task in ("prompt", "decoding")
        ]
    )
    pairs = dict.fromkeys((spec["model"], spec["kind"]) for spec in specs)
    cases = (
        case
        for pair in pairs
        for case in _cases(*pair, [spec for spec in specs if (spec["model"], spec["kind"]) == pair])
    )
    harness.run("Quantized Llamas under ck.jit", cases)


if __name__ == "__main__":
    flags.set_default(harness.SECONDS, 2)
    app.run(main)
