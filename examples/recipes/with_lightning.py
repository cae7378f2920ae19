"""Lightning's Trainer, with every sample split over all ranks.

torchrun --standalone --nproc-per-node 2 examples/recipes/with_lightning.py
"""

import os

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

import spmd_compiler


class Denoiser(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 3, padding=1))
        self.net = spmd_compiler.compile(net, shard=-1, strict=True)

    def training_step(self, image: torch.Tensor) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.net(image + 0.1 * torch.randn_like(image)), image)
        print(f"loss {loss.item():.6f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1)


def main() -> None:
    lightning.seed_everything(0)  # the same weights, order and noise on every rank
    trainer = lightning.Trainer(
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        use_distributed_sampler=False,  # by default, each rank would get other samples
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(Denoiser(), DataLoader(torch.randn(4, 1, 8, 22), shuffle=True))


if __name__ == "__main__":
    main()
