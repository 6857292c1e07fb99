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


def _norm(config: Config, x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    normal = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + config.rms_norm_eps)
    return normal.astype(x.dtype) * scale


def of_layer(weights: Weights, number: int) -> Weights:
    prefix = f"layers.{number}."
    return {name.removeprefix(prefix): array for name, array in weights.items() if name.startswith(prefix)}


def layer(
    config: Config, weights: Weights, cache: Cache, x: jax.Array, start: int
) -> tuple[jax.Array, Cache]:
    """One layer, with its own weights and its own keys and values. In training it has no cache."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}_proj.weight"].T

    def rotated(x: jax.Array) -> jax.Array:
        (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)

    positions = start + jnp.arange(len(x))
    angles = positions[:, None, None] * config.rope_theta ** (-np.arange(0, config.depth, 2) / config.depth)
    y = _norm(config, x, weights["input_layernorm.weight"])
    query, key, value = (dense(f"self_attn.{name}", y).reshape(len(x), -1, config.depth) for name in "qkv")
    news = [rotated(key), value]
    cache = [
        lax.dynamic_update_slice_in_dim(old, new, start, 0) for old, new in zip(cache, news, strict=False)
    ]
    keys, values = cache or news
    mixed = jax.nn.dot_product_attention(
        rotated(query), keys, values, mask=jnp.arange(len(keys)) <= positions[:, None]
    )
    x += dense("self_attn.o", mixed.reshape(x.shape))
    y = _norm(config, x, weights["post_attention_layernorm.weight"])
    return x + dense("mlp.down", jax.nn.silu(dense("mlp.gate", y)) * dense("mlp.up", y)), cache


def logits(config: Config, weights: Weights, x: jax.Array) -> jax.Array:
    table = weights.get("lm_head.weight", weights["embed_tokens.weight"])
    return _norm(config, x, weights["norm.weight"]) @ table.T


def states(
    config: Config, weights: Weights, cache: Cache, tokens: jax.Array, start: int
) -> tuple[jax.Array, Cache]:
    """The last layer's results for `tokens`, which follow the first `start` slots of the cache."""
    x, filled = weights["embed_tokens.weight"][tokens], []
    for i in range(config.num_hidden_layers):
        x, own = layer(config, of_layer(weights, i), cache[2 * i : 2 * i + 2], x, start)
        filled += own
    return x, filled


def apply(
    config: Config, weights: Weights, cache: Cache, tokens: jax.Array, start: int
) -> tuple[jax.Array, Cache]:
    """The logits after each of `tokens`, and the cache with those in it."""
    x, cache = states(config, weights, cache, tokens, start)
    return logits(config, weights, x), cache
