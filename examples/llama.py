"""Llama's architecture in plain JAX, on the weights as Hugging Face publishes them."""

import json
import pathlib
from typing import NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax import lax
from jax.typing import DTypeLike

Weights = dict[str, jax.Array]
Cache = list[jax.Array]  # Each layer's keys and then its values, as `[slots, key heads, depth]`.


class Config(NamedTuple):
    """The entries of a model's `config.json` that matter here."""

    num_hidden_layers: int
    hidden_size: int
    num_attention_heads: int
    num_key_value_heads: int
    rope_theta: float
    rms_norm_eps: float

    @property
    def depth(self) -> int:
        return self.hidden_size // self.num_attention_heads


def download(name: str, dtype: DTypeLike = jnp.float32) -> tuple[Config, Weights]:
    config, weights = (
        huggingface_hub.hf_hub_download(name, file) for file in ("config.json", "model.safetensors")
    )
    entries, stored = json.loads(pathlib.Path(config).read_bytes()), safetensors.numpy.load_file(weights)
    arrays = {key.removeprefix("model."): jnp.asarray(array, dtype) for key, array in stored.items()}
    return Config(*map(entries.get, Config._fields)), arrays


def empty_cache(config: Config, slots: int, dtype: DTypeLike = jnp.float32) -> Cache:
    shape = slots, config.num_key_value_heads, config.depth
    return [jnp.zeros(shape, dtype) for _ in range(2 * config.num_hidden_layers)]


def apply(
    config: Config, weights: Weights, cache: Cache, tokens: jax.Array, start: int
) -> tuple[jax.Array, Cache]:
    """The logits after each of `tokens`, which follow the first `start` slots of the cache."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T

    def norm(name: str, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normal = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + config.rms_norm_eps)
        return normal.astype(x.dtype) * weights[f"{name}.weight"]

    def rotated(x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)

    positions, cache = start + jnp.arange(len(tokens)), list(cache)
    angles = positions[:, None, None] * config.rope_theta ** (-np.arange(0, config.depth, 2) / config.depth)
    cos, sin, is_visible = jnp.cos(angles), jnp.sin(angles), jnp.arange(len(cache[0])) <= positions[:, None]
    x = weights["embed_tokens.weight"][tokens]
    for i in range(config.num_hidden_layers):
        y = norm(f"layers.{i}.input_layernorm", x)
        query, key, value = (
            dense(f"layers.{i}.self_attn.{name}_proj", y).reshape(len(tokens), -1, config.depth)
            for name in "qkv"
        )
        for place, new in enumerate((rotated(key), value), 2 * i):
            cache[place] = lax.dynamic_update_slice_in_dim(cache[place], new, start, 0)
        mixed = jax.nn.dot_product_attention(rotated(query), cache[2 * i], cache[2 * i + 1], mask=is_visible)
        x += dense(f"layers.{i}.self_attn.o_proj", mixed.reshape(x.shape))
        y = norm(f"layers.{i}.post_attention_layernorm", x)
        hidden = jax.nn.silu(dense(f"layers.{i}.mlp.gate_proj", y)) * dense(f"layers.{i}.mlp.up_proj", y)
        x += dense(f"layers.{i}.mlp.down_proj", hidden)
    return dense("lm_head" if "lm_head.weight" in weights else "embed_tokens", norm("norm", x)), cache
