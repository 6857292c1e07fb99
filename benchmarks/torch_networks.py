"""The networks of networks.py in PyTorch, and torchvision's, as rivals."""

import numpy as np
import torch
import torchvision
from torch import nn

from benchmarks import harness, torch_peers
from benchmarks.networks import BLOCKS, CLASSES, DEPTH, EXPANSION, GROUPS, HEADS, PATCH, UNET_WIDTHS, WIDTH


class UNet(nn.Module):
    def __init__(self) -> None:
        def block(inputs: int, outputs: int) -> nn.Sequential:
            layers = []
            for channels in (inputs, outputs):
                layers += [
                    nn.Conv2d(channels, outputs, 3, padding=1),
                    nn.GroupNorm(GROUPS, outputs),
                    nn.SiLU(),
                ]
            return nn.Sequential(*layers)

        super().__init__()
        narrower = UNET_WIDTHS[-2::-1]
        self.downs = nn.ModuleList(map(block, (3, *UNET_WIDTHS), UNET_WIDTHS))
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in narrower)
        self.joins = nn.ModuleList(block(2 * width, width) for width in narrower)
        self.head = nn.Conv2d(UNET_WIDTHS[0], 3, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skipped = []
        for down in self.downs[:-1]:
            skipped.append(down(x))
            x = nn.functional.max_pool2d(skipped[-1], 2)
        x = self.downs[-1](x)
        for up, join in zip(self.ups, self.joins, strict=True):
            x = join(torch.cat([up(x), skipped.pop()], 1))
        return self.head(x)


class Bottleneck(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        wide = EXPANSION * inputs
        super().__init__(
            *(nn.Conv2d(inputs, wide, 1), nn.GroupNorm(GROUPS, wide), nn.ReLU()),
            *(nn.Conv2d(wide, wide, 3, stride, 1, groups=wide), nn.GroupNorm(GROUPS, wide), nn.ReLU()),
            *(nn.Conv2d(wide, outputs, 1), nn.GroupNorm(GROUPS, outputs)),
        )
        self.is_residual = inputs == outputs and stride == 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x) if self.is_residual else super().forward(x)


def _channels_first() -> nn.Module:
    widths = [BLOCKS[0][0], *(width for width, _ in BLOCKS)]
    return nn.Sequential(
        *(nn.Conv2d(3, widths[0], 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(Bottleneck(inputs, *block) for inputs, block in zip(widths, BLOCKS, strict=False)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], CLASSES)),
    )


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inputs = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.output = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, EXPANSION * WIDTH),
            nn.GELU("tanh"),
            nn.Linear(EXPANSION * WIDTH, WIDTH),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.inputs(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.output(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class VisionTransformer(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.positions = nn.Parameter(0.02 * torch.randn((size // PATCH) ** 2, WIDTH))
        self.encoders = nn.Sequential(*(Encoder() for _ in range(DEPTH)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoders(self.patches(x).flatten(2).transpose(1, 2) + self.positions).mean(1))


def rivals(name: str, is_training: bool, images: np.ndarray, dtype: str) -> dict[str, harness.Rival]:
    """For one of these networks, or of torchvision's."""
    torch.manual_seed(0)
    own = {"unet": UNet, "channels_first": _channels_first, "vit": lambda: VisionTransformer(images.shape[1])}
    model = own[name]() if name in own else torchvision.models.get_model(name)
    return torch_peers.rivals(model, [torch.from_numpy(images).permute(0, 3, 1, 2)], is_training, dtype)
