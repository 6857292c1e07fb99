"""Two published models in plain JAX under `ck.jit`, checked against Hugging Face's own in PyTorch, and timed.

pip install . torch transformers
python -m benchmarks.published

all-MiniLM-L6-v2 embeds padded sentences. SmolLM2-135M reads a prompt, and then decodes one token at position
128, with a small cache and a large one.
"""

import functools
import pydoc_data.topics
from collections.abc import Callable, Sequence
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import safetensors.numpy
import torch
import transformers
from absl import app

import cubek_jax as ck
from benchmarks import harness
from examples import llama

_ENCODER, _DECODER = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_LAYERS, _HEADS = 6, 12  # The encoder's.
_SENTENCES, _POSITION, _SLOTS = 16, 128, (256, 4096)
_TEXT = " ".join(pydoc_data.topics.topics["objects"].split())


def embed(weights: llama.Weights, tokens: jax.Array, is_token: jax.Array) -> jax.Array:
    """BERT, with the mean of each sentence's tokens. Its mask is added, as Hugging Face's is."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        normal = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=1e-12)
        return normal * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    words, places, types = (
        weights[f"embeddings.{x}_embeddings.weight"] for x in ("word", "position", "token_type")
    )
    x = norm("embeddings", words[tokens] + places[: tokens.shape[1]] + types[0])
    mask = (1.0 - is_token[:, None, None]) * jnp.finfo(x.dtype).min
    for layer in (f"encoder.layer.{i}" for i in range(_LAYERS)):
        query, key, value = (
            dense(f"{layer}.attention.self.{name}", x).reshape(*tokens.shape, _HEADS, -1).swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        mixed = jax.nn.softmax(query @ key.mT / query.shape[-1] ** 0.5 + mask) @ value
        mixed = dense(f"{layer}.attention.output.dense", mixed.swapaxes(1, 2).reshape(x.shape))
        x = norm(f"{layer}.attention.output", x + mixed)
        hidden = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", hidden))
    return (x * is_token[..., None]).sum(1) / is_token.sum(1, keepdims=True)


def embedding() -> harness.Case:
    stored = safetensors.numpy.load_file(huggingface_hub.hf_hub_download(_ENCODER, "model.safetensors"))
    sentences = [_TEXT[200 * i : 240 * i + 400] for i in range(_SENTENCES)]
    batch = transformers.AutoTokenizer.from_pretrained(_ENCODER)(sentences, padding=True, return_tensors="pt")
    model, is_token = transformers.AutoModel.from_pretrained(_ENCODER).eval(), batch["attention_mask"]

    @torch.inference_mode()
    def theirs() -> list[torch.Tensor]:
        return [
            (model(**batch).last_hidden_state * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True)
        ]

    arguments = jax.device_put((stored, batch["input_ids"].numpy(), is_token.numpy()))
    rivals = {
        harness.OURS: harness.jitted(ck.jit(embed), *arguments),
        "xla": harness.jitted(embed, *arguments),
    }
    return harness.Case("minilm", "embedding", rivals | {"torch": theirs})


def language_model(is_decoding: bool) -> harness.Case:
    config, weights = llama.download(_DECODER)
    model = transformers.AutoModelForCausalLM.from_pretrained(_DECODER, dtype=torch.float32).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(_DECODER)(_TEXT, return_tensors="pt")["input_ids"]
    start, end = (_POSITION, _POSITION + 1) if is_decoding else (0, _POSITION)
    apply, own = functools.partial(llama.apply, config), jnp.asarray(tokens[0].numpy())
    with torch.inference_mode():
        past = model(tokens[:, :_POSITION]).past_key_values

    @torch.inference_mode()
    def theirs() -> list[torch.Tensor]:
        logits = model(tokens[:, start:end], past_key_values=past if is_decoding else None).logits[0]
        if is_decoding:
            past.crop(-1)
        return [logits]

    def rival(jit: Callable[..., Any], slots: int) -> harness.Rival:
        step, piece = jit(apply, donate_argnums=1), own[start:end]
        _, cache = step(weights, llama.empty_cache(config, slots), own[:_POSITION], 0)

        def run() -> list[jax.Array]:
            logits, cache[:] = step(weights, cache, piece, start)
            return [logits.block_until_ready()]

        return run

    rivals = {harness.OURS: rival(ck.jit, _SLOTS[0]), f"{_SLOTS[1]} slots": rival(ck.jit, _SLOTS[1])}
    rivals |= {"xla": rival(jax.jit, _SLOTS[0]), "torch": theirs}
    name = "decoding" if is_decoding else "prompt"
    return harness.Case(f"smollm2_{name}", name, rivals)


def main(_: Sequence[str]) -> None:
    cases = [functools.partial(language_model, is_decoding) for is_decoding in (False, True)]
    harness.run("Published models under ck.jit, f32", [embedding, *cases])


if __name__ == "__main__":
    app.run(main)
