"""Train a MONAI U-Net with DiceCELoss. Each rank reads only its slab of the image and the label.

torchrun --standalone --nproc-per-node 2 examples/recipes/monai_segmentation.py [image.npy label.npy]
"""

import os
import sys

import numpy as np
import torch
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import spmd_compiler

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Segmenter(torch.nn.Module):
    """With the loss inside, it is compiled too."""

    def __init__(self, channels: tuple[int, ...] = (4, 8)) -> None:
        super().__init__()
        self.net = UNet(3, 1, 3, channels, strides=[2] * (len(channels) - 1))
        self.loss = DiceCELoss(to_onehot_y=True, softmax=True)

    def forward(self, image: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return self.loss(self.net(image), label)


def synthetic_scan(*shape: int) -> tuple[np.ndarray, np.ndarray]:
    image = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    return image, np.digitize(image, [-0.5, 0.5]).astype(np.uint8)


def read_slab(volume: np.ndarray, mesh: DeviceMesh | None) -> torch.Tensor:
    """A batch of one, split along the depth. Of a memory-mapped file, only this rank's part is read."""
    volume = volume[None, None]
    if mesh is None:
        return torch.tensor(volume, device=DEVICE)
    slab = torch.tensor(volume[spmd_compiler.local_slices(volume.shape, mesh, [Shard(2)])])
    whole = torch.empty(volume.shape, device="meta")
    return DTensor.from_local(slab, mesh, [Shard(2)], shape=whole.shape, stride=whole.stride())


def main() -> None:
    mesh = init_device_mesh(DEVICE, (int(os.environ["WORLD_SIZE"]),)) if "WORLD_SIZE" in os.environ else None
    volumes = [np.load(path, mmap_mode="r") for path in sys.argv[1:]] or synthetic_scan(22, 12, 12)
    image, label = (read_slab(volume, mesh) for volume in volumes)
    torch.manual_seed(0)
    model = spmd_compiler.compile(Segmenter().to(DEVICE), strict=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(4):
        loss = model(image, label)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
