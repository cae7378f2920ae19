"""Accelerate on two groups of two ranks. Each group takes one image of a batch, and splits it.

python examples/recipes/with_accelerate.py
torchrun --standalone --nproc-per-node 4 examples/recipes/with_accelerate.py

Each line that differs from the one-process script has a comment above it.
"""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

# new
import spmd_compiler


def main() -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    set_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 1, 3, padding=1))
    # new
    model = spmd_compiler.compile(model, strict=True)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    images = torch.randn(7, 1, 8, 22)
    loader = DataLoader(TensorDataset(images + 0.1 * torch.randn_like(images), images), 2, shuffle=True)
    # was: for noisy, clean in accelerator.prepare(loader):
    for noisy, clean in spmd_compiler.distribute_loader(loader, (0, -1), mesh=(2, 2)):
        loss = nn.functional.mse_loss(model(noisy), clean)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"loss {loss.item():.6f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
