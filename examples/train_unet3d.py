"""Segment a volume that no process holds: each rank reads only its own slab of a memory-mapped file.

torchrun --standalone --nproc-per-node 4 examples/train_unet3d.py

Without the files `volume.npy` (float32, depth x height x width) and `labels.npy` (uint8) in --data, the first rank
of each node writes a synthetic pair there.
"""

import argparse
import os
import resource
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import spmd_compiler


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv3d(inputs, outputs, 3, stride, 1), nn.InstanceNorm3d(outputs, affine=True), nn.ReLU())


class UNet3d(nn.Module):
    def __init__(self, width: int, classes: int = 2) -> None:
        super().__init__()
        self.encode, self.down = block(1, width), block(width, 2 * width, stride=2)
        self.up, self.decode = nn.ConvTranspose3d(2 * width, width, 2, 2), block(2 * width, width)
        self.head = nn.Conv3d(width, classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skip = self.encode(x)
        depth, height, width = skip.shape[2:]
        coarse = self.up(self.down(skip))[..., :depth, :height, :width]
        return self.head(self.decode(torch.cat([skip, coarse], 1)))


def write_synthetic_volume(folder: Path, shape: tuple[int, ...]) -> None:
    """Blobs in noise, written a plane at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    drafts = {name: folder / f"{name}.{dist.get_rank()}.npy" for name in ("labels", "volume")}
    volume = np.lib.format.open_memmap(drafts["volume"], "w+", np.float32, shape)
    labels = np.lib.format.open_memmap(drafts["labels"], "w+", np.uint8, shape)
    generator, (y, x) = np.random.default_rng(0), np.ogrid[: shape[1], : shape[2]]
    for z in range(shape[0]):
        labels[z] = np.sin(z / 7) + np.sin(y / 9) + np.sin(x / 11) > 0.5
        volume[z] = labels[z] + generator.normal(size=shape[1:])
    for name, draft in drafts.items():
        draft.replace(folder / f"{name}.npy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("build/volume"))
    parser.add_argument("--size", type=int, nargs=3, default=(64, 64, 64), help="of a synthetic volume")
    parser.add_argument("--width", type=int, default=8, help="channels at full resolution")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with torchrun, as in: torchrun --standalone --nproc-per-node 4 " + sys.argv[0])

    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    files = [args.data / "volume.npy", args.data / "labels.npy"]
    if os.environ["LOCAL_RANK"] == "0" and not any(file.exists() for file in files):
        write_synthetic_volume(args.data, tuple(args.size))
    dist.barrier()
    volume = spmd_compiler.distribute(np.load(files[0], mmap_mode="r")[None, None], -3, mesh)
    labels = spmd_compiler.distribute(np.load(files[1], mmap_mode="r")[None], -3, mesh).long()

    torch.manual_seed(0)
    model = UNet3d(args.width).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    # With the loss inside, the logits never leave the graph.
    loss_of = spmd_compiler.compile(lambda x, target: F.cross_entropy(model(x), target), strict=True)
    for step in range(1, args.steps + 1):
        loss = loss_of(volume, labels).to_local()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step:3}/{args.steps}  loss {loss.item():.4f}", flush=True)

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else resident
    print(f"rank {dist.get_rank()}: slab {tuple(volume.to_local().shape[2:])}, peak memory {peak >> 20} MiB\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
