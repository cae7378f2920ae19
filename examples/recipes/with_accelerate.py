"""Accelerate, with every sample split over all ranks.

torchrun --standalone --nproc-per-node 2 examples/recipes/with_accelerate.py
"""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader

import spmd_compiler


def main() -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    set_seed(0)  # the same weights, order and noise on every rank
    net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 3, padding=1))
    model = spmd_compiler.compile(net, shard=-1, strict=True)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    # A prepared loader would give each rank other samples.
    loader = DataLoader(torch.randn(4, 1, 8, 22), shuffle=True)
    for image in loader:
        image = image.to(accelerator.device)
        loss = nn.functional.mse_loss(model(image + 0.1 * torch.randn_like(image)), image)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.6f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
