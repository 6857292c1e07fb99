"""Transformer layers as Flax's users write them. torch_transformers.py has the same ones in PyTorch."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

LAYERS = 3
ROTARY_BASE = 10_000.0


class Shape(NamedTuple):
    batch: int
    length: int
    width: int
    heads: int
    key_heads: int
    hidden: int
    mask: Literal["padding", "none", "causal"]


SHAPES = {
    "bert": Shape(8, 128, 768, 12, 12, 3072, "padding"),
    "minilm": Shape(16, 256, 384, 12, 12, 1536, "padding"),
    "whisper": Shape(1, 1500, 384, 6, 6, 1536, "none"),
    "llama": Shape(1, 1024, 576, 9, 3, 1536, "causal"),
}


class Encoder(nnx.Module):
    """BERT's layer if there is a padding mask. Without one it is Whisper's, which normalises first."""

    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        self.attention = nnx.MultiHeadAttention(shape.heads, shape.width, decode=False, rngs=rngs)
        self.first, self.second = (nnx.LayerNorm(shape.width, rngs=rngs) for _ in range(2))
        self.up = nnx.Linear(shape.width, shape.hidden, rngs=rngs)
        self.down = nnx.Linear(shape.hidden, shape.width, rngs=rngs)

    def mlp(self, x: jax.Array) -> jax.Array:
        return self.down(nnx.gelu(self.up(x), approximate=False))

    def __call__(self, x: jax.Array, is_token: jax.Array | None) -> jax.Array:
        if is_token is None:
            x += self.attention(self.first(x))
            return x + self.mlp(self.second(x))
        x = self.first(x + self.attention(x, mask=is_token[:, None, None, :]))
        return self.second(x + self.mlp(x))


def rotated(x: jax.Array) -> jax.Array:
    """Rotary embeddings of `[batch, length, heads, depth]`."""
    depth = x.shape[-1]
    angles = jnp.arange(x.shape[1])[:, None, None] * ROTARY_BASE ** (-jnp.arange(0, depth, 2) / depth)
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


class Decoder(nnx.Module):
    """Llama's layer."""

    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)

        self.depth, width = shape.width // shape.heads, shape.width
        self.first, self.second = (nnx.RMSNorm(width, rngs=rngs) for _ in range(2))
        self.query, self.output = linear(width, width), linear(width, width)
        self.key, self.value = (linear(width, shape.key_heads * self.depth) for _ in range(2))
        self.gate, self.up = (linear(width, shape.hidden) for _ in range(2))
        self.down = linear(shape.hidden, width)

    def __call__(self, x: jax.Array, _: None) -> jax.Array:
        y = self.first(x)
        q, k, v = (own(y).reshape(*x.shape[:2], -1, self.depth) for own in (self.query, self.key, self.value))
        x += self.output(
            jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True).reshape(x.shape)
        )
        y = self.second(x)
        return x + self.down(nnx.silu(self.gate(y)) * self.up(y))


class Transformer(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List(
            (Decoder if shape.mask == "causal" else Encoder)(shape, rngs) for _ in range(LAYERS)
        )

    def __call__(self, x: jax.Array, is_token: jax.Array | None) -> jax.Array:
        for layer in self.layers:
            x = layer(x, is_token)
        return x
