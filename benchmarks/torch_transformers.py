"""The layers of transformer_layers.py in PyTorch, with its fused attention, as rivals in three engines."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks import harness, torch_peers
from benchmarks.transformer_layers import LAYERS, ROTARY_BASE, Shape


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, self.depth, has_bias = shape, shape.width // shape.heads, shape.mask != "causal"
        self.query, self.key, self.value, self.output = (
            nn.Linear(shape.width, heads * self.depth, has_bias)
            for heads in (shape.heads, shape.key_heads, shape.key_heads, shape.heads)
        )
        angles = torch.arange(shape.length)[:, None] * ROTARY_BASE ** (
            -torch.arange(0, self.depth, 2) / self.depth
        )
        self.cos, self.sin = (nn.Buffer(each) for each in (angles.cos(), angles.sin()))

    def rotated(self, x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat([first * self.cos - second * self.sin, second * self.cos + first * self.sin], -1)

    def forward(self, x: torch.Tensor, is_token: torch.Tensor | None) -> torch.Tensor:
        q, k, v = (
            own(x).reshape(*self.shape[:2], -1, self.depth).transpose(1, 2)
            for own in (self.query, self.key, self.value)
        )
        if is_causal := self.shape.mask == "causal":
            q, k = self.rotated(q), self.rotated(k)
            k, v = (each.repeat_interleave(self.shape.heads // self.shape.key_heads, 1) for each in (k, v))
        mask = None if is_token is None else is_token[:, None, None, :]
        return self.output(
            functional.scaled_dot_product_attention(q, k, v, mask, 0, is_causal).transpose(1, 2).flatten(2)
        )


class RmsNorm(nn.Module):
    """Spelt out as in Hugging Face's models, since the exporter has no rule for PyTorch's own."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        is_llama, self.attention = shape.mask == "causal", Attention(shape)
        self.first, self.second = ((RmsNorm if is_llama else nn.LayerNorm)(shape.width) for _ in range(2))
        self.up = nn.Linear(shape.width, shape.hidden, not is_llama)
        self.gate = nn.Linear(shape.width, shape.hidden, False) if is_llama else None
        self.down = nn.Linear(shape.hidden, shape.width, not is_llama)

    def mlp(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(
            functional.silu(self.gate(x)) * self.up(x) if self.gate else functional.gelu(self.up(x))
        )

    def forward(self, x: torch.Tensor, is_token: torch.Tensor | None) -> torch.Tensor:
        if is_token is None:
            x = x + self.attention(self.first(x), None)
            return x + self.mlp(self.second(x))
        x = self.first(x + self.attention(x, is_token))
        return self.second(x + self.mlp(x))


class Transformer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(shape) for _ in range(LAYERS))

    def forward(self, x: torch.Tensor, is_token: torch.Tensor | None = None) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x, is_token)
        return x


def rivals(
    shape: Shape, is_training: bool, arrays: Sequence[np.ndarray], dtype: str
) -> dict[str, harness.Rival]:
    """On the model's input and any mask."""
    torch.manual_seed(0)
    return torch_peers.rivals(Transformer(shape), list(map(torch.from_numpy, arrays)), is_training, dtype)


def attention(arrays: Sequence[np.ndarray], is_causal: bool, has_gradients: bool) -> harness.Rival:
    """Fused attention on a query, key, value and cotangent of `[batch, length, heads, depth]`."""
    torch.set_num_threads(torch_peers.CORES)
    *operands, cotangent = (torch.from_numpy(array).transpose(1, 2) for array in arrays)
    operands = [operand.requires_grad_(has_gradients) for operand in operands]

    def run() -> list[torch.Tensor]:
        result = functional.scaled_dot_product_attention(*operands, is_causal=is_causal)  # type: ignore[misc]
        gradients = (
            torch.autograd.grad(result, operands, cotangent * result.detach()) if has_gradients else ()
        )
        return [each.transpose(1, 2) for each in (result, *gradients)]

    return run
