"""Models for the cost of partitioning on a GPU, each with the slab of input that one rank holds."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from workloads import MeanSquare

import spmd_compiler

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from convnext import ConvNeXt
from train_unet3d import UNet3d


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(*normed(inputs, outputs, 3, stride), nn.ReLU(), *normed(outputs, outputs, 3, 1))
        self.shortcut = nn.Sequential(*normed(inputs, outputs, 1, stride) if stride > 1 else ())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.main(x) + self.shortcut(x)).relu()


def normed(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


def resnet(widths: tuple[int, ...]) -> nn.Module:
    """With a block for each width. Two each of 64, 128, 256 and 512 make ResNet-18."""
    blocks = map(Residual, (widths[0], *widths), widths)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)
    return nn.Sequential(*normed(3, widths[0], 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), *blocks, *head)


@dataclass(frozen=True)
class Slab:
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]  # the last dimension is the one that is split


SLABS = {
    "convnext": Slab(lambda: ConvNeXt((2, 2, 6, 2), (96, 192, 384, 768), 10), (1, 3, 2048, 2048)),
    "resnet": Slab(lambda: resnet((64, 64, 128, 128, 256, 256, 512, 512)), (1, 3, 4096, 2048)),
    "unet3d": Slab(lambda: UNet3d(32), (1, 1, 192, 192, 192)),
}
SMALL_SLABS = {
    "convnext": Slab(lambda: ConvNeXt((1, 1), (48, 96), 10), (1, 3, 64, 64)),
    "resnet": Slab(lambda: resnet((48, 96)), (1, 3, 64, 64)),
    "unet3d": Slab(lambda: UNet3d(8), (1, 1, 8, 8, 16)),
}


def make_step(
    slab: Slab, device: torch.device, ranks: int | None, half: bool = True, **settings: Any
) -> tuple[Callable[[], None], nn.Module]:
    """A forward and backward of this rank out of `ranks`, or, for None, of plain Inductor on the slab alone.

    `settings` go to the compiler.
    """
    torch.manual_seed(0)
    model, x = MeanSquare(slab.make()).to(device), torch.randn(slab.shape, device=device)
    if ranks:
        x = DTensor.from_local(x, init_device_mesh(device.type, (ranks,)), [Shard(x.ndim - 1)])
    if ranks:
        compiled = spmd_compiler.compile(model, strict=True, **settings)
    else:
        compiled = torch.compile(model, dynamic=False, **settings)

    def step() -> None:
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=half):
            loss = compiled(x)
        (loss.to_local() if ranks else loss).backward()

    return step, model
