"""What changing sizes cost: MONAI's U-Net trains on 30 scans, or a diffusers VAE decodes 30 resolutions.

    torchrun --standalone --nproc-per-node 2 benchmarks/sizes.py unet      # or vae

It starts with an empty cache. At the end, it times the last size beside a program for that size alone, and compares
its result with eager mode's. It needs the `recipes` extra.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch._dynamo.utils import counters

import spmd_compiler

SIZES, TIMED_STEPS = 30, 9
Shape = tuple[int, ...]


def unet() -> tuple[Any, Callable[[], Shape]]:
    from monai.networks.nets import UNet

    model = UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2)
    return model, lambda: (1, 1, *(16 * random.randint(*span) for span in ((3, 6), (3, 6), (5, 10))))


def vae() -> tuple[Any, Callable[[], Shape]]:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    model = AutoencoderKL(**blocks, block_out_channels=(32, 64, 128, 128), layers_per_block=1).eval()
    torch.set_grad_enabled(False)
    return lambda z: model.decode(z).sample, lambda: (1, 4, random.randint(16, 40), random.randint(24, 64))


def seconds_of(model: Any, x: torch.Tensor) -> float:
    dist.barrier()
    before = time.perf_counter()
    loss = model(x).square().mean()
    if loss.requires_grad:
        loss.backward()
    dist.barrier()
    return time.perf_counter() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=("unet", "vae"))
    name = parser.parse_args().model
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    random.seed(0)
    (model, draw), shapes = {"unet": unet, "vae": vae}[name](), dict[Shape, None]()
    while len(shapes) < SIZES:
        shapes[draw()] = None
    compiled, compiles, further = spmd_compiler.compile(model, strict=True), [], []
    for shape in shapes:
        whole, before = torch.randn(shape), counters["inductor"]["fxgraph_cache_miss"]
        x = spmd_compiler.distribute(whole, -1)
        extra = seconds_of(compiled, x) - min(seconds_of(compiled, x) for _ in range(2))
        dist.all_reduce(is_new := torch.tensor(counters["inductor"]["fxgraph_cache_miss"] - before))
        (compiles if is_new else further).append(extra)
    fixed = spmd_compiler.compile(model, strict=True, dynamic=False)
    seconds_of(fixed, x)
    general, alone = map(
        statistics.median, zip(*([seconds_of(m, x) for m in (compiled, fixed)] for _ in range(TIMED_STEPS)))
    )
    expected = model(whole)
    error = (compiled(x).full_tensor() - expected).abs().max() / expected.abs().max()
    rows = [
        ("sizes at which any rank compiled, s", ", ".join(f"{each:.0f}" for each in compiles)),
        ("a further size beyond its step: median and most, s", f"{statistics.median(further):.1f}, {max(further):.1f}"),
        (f"step at {shape}: general and fixed, ms", f"{1e3 * general:.0f}, {1e3 * alone:.0f} ({general / alone:.2f})"),
        ("error against eager mode", f"{error:.0e}"),
    ]
    if dist.get_rank() == 0:
        print(tabulate(rows, (name, ""), "github"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        main()
