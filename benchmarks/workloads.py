"""The models and inputs that the benchmarks train."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from convnext import PRESETS, ConvNeXt

CLASSES = 10


class MeanSquare(nn.Module):
    """A dense model with its loss, so that no contender has to gather the output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.model(x)
        return (y * y).mean()


@dataclass(frozen=True)
class Workload:
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]

    def build(self, widen: int = 1) -> tuple[nn.Module, torch.Tensor]:
        torch.manual_seed(0)
        return self.make(), torch.randn(*self.shape[:-1], self.shape[-1] * widen)


def loss_of(output: torch.Tensor) -> torch.Tensor:
    """Cross-entropy for logits. A scalar is a loss already."""
    output = output.full_tensor() if hasattr(output, "full_tensor") else output
    if not output.ndim:
        return output
    return nn.functional.cross_entropy(output, torch.arange(len(output), device=output.device) % CLASSES)


def torchvision_convnext() -> nn.Module:
    from torchvision.models import convnext

    medium = PRESETS["medium"]
    stages = map(convnext.CNBlockConfig, medium.widths, (*medium.widths[1:], None), medium.depths)
    return convnext.ConvNeXt(list(stages), layer_scale=0.1, num_classes=CLASSES)


def resnet50() -> nn.Module:
    from torchvision.models import resnet50

    return resnet50(num_classes=CLASSES)


def resnet18() -> nn.Module:
    from torchvision.models import resnet18

    return MeanSquare(resnet18(num_classes=CLASSES))


def segresnet() -> nn.Module:
    from monai.networks.nets import SegResNet

    return MeanSquare(SegResNet(2, 16, 3, 2, blocks_down=(1, 2, 2), blocks_up=(1, 1)))


def unet3d() -> nn.Module:
    from train_unet3d import UNet3d

    return MeanSquare(UNet3d(16))


def vae_decoder() -> nn.Module:
    from diffusers.models.autoencoders.vae import Decoder

    blocks = ("UpDecoderBlock2D",) * 3
    return MeanSquare(Decoder(4, 3, blocks, (32, 64, 64), layers_per_block=1, norm_num_groups=8))


def stack(width: int, depth: int, kernel: int = 3, norm: Callable[[int], nn.Module] = nn.Identity) -> nn.Module:
    layers = [nn.Conv2d(3, width, kernel, padding="same")]
    for _ in range(depth):
        layers += [norm(width), nn.ReLU(), nn.Conv2d(width, width, kernel, padding="same")]
    return MeanSquare(nn.Sequential(*layers))


class Spectral(nn.Module):
    """Filters along the width, so that splitting it takes transposes."""

    def __init__(self) -> None:
        super().__init__()
        self.mix, self.out = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.out(torch.fft.irfft(torch.fft.rfft(self.mix(x)) * 0.5, x.shape[-1]).relu())


# Small ones, on which `choices.py` tests the choice of the split.
CHOICES = {
    "even_batch": Workload(lambda: stack(16, 3, norm=nn.InstanceNorm2d), (4, 3, 128, 128)),
    "odd_batch": Workload(lambda: stack(16, 3), (3, 3, 160, 160)),
    "wide_strip": Workload(lambda: stack(16, 2, 5), (1, 3, 16, 4096)),
    "tall_strip": Workload(lambda: ConvNeXt((2,), (48,), CLASSES), (1, 3, 8192, 32)),
    "fourier": Workload(lambda: MeanSquare(Spectral()), (1, 3, 256, 1024)),
}
# For `overlap.py`. Its halos far outweigh its weights, so that the link carries little else.
OVERLAP = {"tall_stack": Workload(lambda: stack(32, 4), (1, 3, 2048, 192))}
# For `network.py`. Three samples do not divide evenly, so the best mesh depends on the links. Its messages far outweigh
# the burst that the throttle lets through.
NETWORK = Workload(lambda: MeanSquare(ConvNeXt((3,), (80,), CLASSES)), (3, 3, 384, 256))
WORKLOADS = {
    "convnext": Workload(PRESETS["medium"].build, PRESETS["medium"].input_shape),
    "convnext_torchvision": Workload(torchvision_convnext, PRESETS["medium"].input_shape),
    "convnext_wide": Workload(lambda: ConvNeXt((1, 1, 2, 1), (16, 32, 64, 128), CLASSES), (1, 3, 1024, 2048)),
    "resnet50": Workload(resnet50, (1, 3, 512, 1024)),
    "unet3d": Workload(unet3d, (1, 1, 48, 64, 96)),
    "vae_decoder": Workload(vae_decoder, (1, 4, 64, 128)),
    "vae_decoder_small": Workload(vae_decoder, (1, 4, 24, 64)),
    "convnext_small": Workload(lambda: MeanSquare(ConvNeXt((2, 2, 2), (48, 96, 192), CLASSES)), (2, 3, 256, 512)),
    "resnet18": Workload(resnet18, (1, 3, 384, 768)),
    "segresnet": Workload(segresnet, (1, 3, 192, 384)),
}
