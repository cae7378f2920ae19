"""Train a MONAI U-Net on NIfTI scans, validate it, and save a mask of each scan in that scan's own orientation.

python examples/recipes/monai_segmentation.py
torchrun --standalone --nproc-per-node 2 examples/recipes/monai_segmentation.py

Run it again with more --epochs to resume. Each line that differs from the one-process script has a comment above it.
"""

import argparse
import tempfile
from pathlib import Path

import sample_data
import torch
from monai import transforms
from monai.data import DataLoader, Dataset, decollate_batch
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric
from monai.networks.nets import UNet
from monai.utils import set_determinism

# new
import spmd_compiler

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KEYS = "image", "label"


def loader_of(files: list[dict[str, Path]], transform: transforms.Compose, shuffle: bool) -> DataLoader:
    loader = DataLoader(Dataset(files, transform), shuffle=shuffle, num_workers=1)
    # was: return loader
    return spmd_compiler.distribute_loader(loader, -1)


def save(state: dict[str, object], path: Path) -> None:
    """Replace the checkpoint in one step, so that nobody finds half of one."""
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        torch.save(state, draft)
    Path(draft.name).replace(path)


def main(folder: Path, size: list[int], channels: list[int], epochs: int) -> None:
    files, checkpoint = sample_data.scans(folder, size), folder / "checkpoint.pt"
    load = [transforms.LoadImaged(KEYS, ensure_channel_first=True), transforms.Orientationd(KEYS, "RAS", labels=None)]
    augment = [transforms.RandFlipd(KEYS, 0.5, 2), transforms.RandGaussianNoised("image", 1.0)]
    preprocess = transforms.Compose(load)
    restore = transforms.Invertd("mask", preprocess, orig_keys="image")
    write = transforms.SaveImaged("mask", output_dir=folder, output_postfix="mask", separate_folder=False)

    set_determinism(0)
    model = UNet(3, 1, 3, channels, strides=[2] * (len(channels) - 1))
    # new
    model = spmd_compiler.compile(model)
    training = loader_of(files[:4], transforms.Compose(load + augment), shuffle=True)
    validation = loader_of(files[4:], preprocess, shuffle=False)
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), 0.3, momentum=0.8)
    criterion, dice = DiceCELoss(to_onehot_y=True, softmax=True), DiceMetric(include_background=False, num_classes=3)
    state = torch.load(checkpoint, DEVICE) if checkpoint.exists() else {"epoch": 0}
    if state["epoch"]:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    for epoch in range(state["epoch"] + 1, epochs + 1):
        set_determinism(epoch)  # so that a resumed run shuffles and augments as an unbroken one does
        for batch in training:
            loss = criterion(model.train()(batch["image"].to(DEVICE)), batch["label"].to(DEVICE))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"loss {loss.item():.6f}")
        with torch.no_grad():
            for batch in validation:
                batch["mask"] = model.eval()(batch["image"].to(DEVICE)).argmax(1, keepdim=True).byte()
                dice(batch["mask"], batch["label"].to(DEVICE))
                # was: for sample in decollate_batch(batch):
                for sample in decollate_batch(spmd_compiler.comm.gather(batch) or []):
                    write(restore(sample))
        print(f"dice {dice.aggregate().item():.6f}")
        dice.reset()
        save({"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("build/scans"), help="for the data and the results")
    parser.add_argument("--size", type=int, nargs=3, default=[12, 12, 20], help="of the made-up scans")
    parser.add_argument("--channels", type=int, nargs="+", default=[4, 8])
    parser.add_argument("--epochs", type=int, default=2)
    main(**vars(parser.parse_args()))
