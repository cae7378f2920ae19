"""Lightning's Trainer, with every sample split over all ranks.

torchrun --standalone --nproc-per-node 2 examples/recipes/with_lightning.py
"""

import os

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import spmd_compiler


class Denoiser(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 3, padding=1))
        self.net = spmd_compiler.compile(net, shard=-1, strict=True)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        print(f"loss {loss.item():.6f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1)


def main() -> None:
    lightning.seed_everything(0)  # the same weights and data on every rank
    trainer = lightning.Trainer(
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        use_distributed_sampler=False,  # by default, each rank would get other samples
        max_epochs=1,
        barebones=True,
    )
    images = torch.randn(4, 1, 8, 22)
    pairs = TensorDataset(images + 0.1 * torch.randn_like(images), images)
    trainer.fit(Denoiser(), DataLoader(pairs, shuffle=True, generator=torch.Generator().manual_seed(0)))


if __name__ == "__main__":
    main()
