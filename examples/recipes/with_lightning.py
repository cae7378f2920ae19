"""Lightning's Trainer on two groups of two ranks. Each group takes one of two images, and splits it.

python examples/recipes/with_lightning.py
torchrun --standalone --nproc-per-node 4 examples/recipes/with_lightning.py

Run it again with more --epochs to resume. Each line that differs from the one-process script has a comment above it.
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError

# new
import spmd_compiler


class Denoiser(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 3, padding=1))
        # new
        self.net = spmd_compiler.compile(self.net, strict=True)
        self.error = MeanAbsoluteError()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.error.update(self.net(batch[0]), batch[1])
        self.log("error", self.error)
        self.log("images", float(len(batch[0])), reduce_fx="sum", sync_dist=True)

    def on_train_epoch_end(self) -> None:
        for name, value in sorted(self.trainer.callback_metrics.items()):
            self.print(f"{name} {value.item():.6f}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.8)


def noisy_images(count: int, batch_size: int) -> DataLoader:
    images = torch.randn(count, 1, 8, 22)
    return DataLoader(TensorDataset(images + 0.1 * torch.randn_like(images), images), batch_size)


def main(folder: Path, epochs: int) -> None:
    lightning.seed_everything(0)
    # was: devices, strategy, batch_size = 1, "auto", 2
    devices, strategy, batch_size = 4, spmd_compiler.lightning.SpmdStrategy(spatial=2), 1
    trainer = lightning.Trainer(
        accelerator="gpu" if torch.cuda.device_count() >= devices else "cpu",
        devices=devices,
        strategy=strategy,
        max_epochs=epochs,
        callbacks=ModelCheckpoint(folder, "last", enable_version_counter=False),
        logger=False,
        enable_progress_bar=False,
    )
    checkpoint = folder / "last.ckpt"
    loaders = noisy_images(2, batch_size), noisy_images(3, batch_size)
    trainer.fit(Denoiser(), *loaders, ckpt_path=checkpoint if checkpoint.exists() else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("build/denoiser"), help="for the checkpoint")
    parser.add_argument("--epochs", type=int, default=3)
    main(**vars(parser.parse_args()))
