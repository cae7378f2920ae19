"""ConvNeXt (Liu et al., 2022) in its channels-first form. Nothing in it knows about sharding.

spmd-dump-graph examples/convnext.py --ranks 4
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn


class ChannelNorm(nn.Module):
    """Layer norm over dimension 1."""

    def __init__(self, channels: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels, 1, 1))
        self.bias = nn.Parameter(torch.zeros(channels, 1, 1))
        self.eps = eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        deviation = x - x.mean(1, keepdim=True)
        variance = deviation.pow(2).mean(1, keepdim=True)
        return deviation / torch.sqrt(variance + self.eps) * self.weight + self.bias


class Block(nn.Module):
    def __init__(self, channels: int, layer_scale: float) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(channels, channels, 7, padding=3, groups=channels)
        self.norm = ChannelNorm(channels)
        self.widen = nn.Conv2d(channels, 4 * channels, 1)
        self.narrow = nn.Conv2d(4 * channels, channels, 1)
        self.scale = nn.Parameter(torch.full((channels, 1, 1), layer_scale))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = nn.functional.gelu(self.widen(self.norm(self.depthwise(x))))
        return x + self.scale * self.narrow(hidden)


class ConvNeXt(nn.Module):
    def __init__(
        self,
        depths: Sequence[int] = (3, 3, 9, 3),
        widths: Sequence[int] = (96, 192, 384, 768),
        classes: int = 1000,
        layer_scale: float = 0.1,
    ) -> None:
        super().__init__()
        self.stages = nn.Sequential()
        for depth, previous, width in zip(depths, (0, *widths), widths):
            if previous:
                entry = [ChannelNorm(previous), nn.Conv2d(previous, width, 2, stride=2)]
            else:
                entry = [nn.Conv2d(3, width, 4, stride=4), ChannelNorm(width)]
            self.stages.append(nn.Sequential(*entry, *(Block(width, layer_scale) for _ in range(depth))))
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.stages(x).mean((-2, -1)))


@dataclass(frozen=True)
class Preset:
    depths: tuple[int, ...]
    widths: tuple[int, ...]
    classes: int
    input_shape: tuple[int, ...]

    def build(self) -> ConvNeXt:
        return ConvNeXt(self.depths, self.widths, self.classes)


PRESETS = {
    "small": Preset((1, 1), (16, 32), 10, (8, 3, 64, 128)),
    "medium": Preset((2, 2, 6, 2), (48, 96, 192, 384), 10, (2, 3, 256, 512)),
    "full": Preset((3, 3, 27, 3), (256, 512, 1024, 2048), 1000, (7, 3, 512, 1024)),
}


def model() -> ConvNeXt:
    return PRESETS["small"].build()


def example_inputs() -> tuple[torch.Tensor]:
    return (torch.randn(PRESETS["small"].input_shape),)
