"""Train ConvNeXt with each image split across the ranks.

torchrun --standalone --nproc-per-node 2 examples/train_convnext.py
torchrun --standalone --nproc-per-node 4 examples/train_convnext.py --preset full
"""

import argparse
import os
import resource
import statistics
import sys
import time

import torch
import torch.distributed as dist
from convnext import PRESETS, Preset
from tabulate import tabulate

WARM_UP_STEPS = 2


def make_batch(preset: Preset, step: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Noise, tinted by class. The seed is the step, because every rank must pass the same batch."""
    tints = torch.randn(preset.classes, 3, 1, 1, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(step)
    labels = torch.randint(preset.classes, preset.input_shape[:1], generator=generator)
    return (torch.randn(preset.input_shape, generator=generator) + tints[labels]).to(device), labels.to(device)


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def peak_mebibytes(device: torch.device) -> float:
    """Of tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", choices=PRESETS, default="small")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--lr", type=float, help="default: 3e-3 for the small preset, 1e-4 for the others")
    parser.add_argument("--bfloat16", action="store_true", help="run the forward under autocast")
    parser.add_argument("--mode", help="as in torch.compile; reduce-overhead replays each step from CUDA graphs")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be 1 or more")

    local_rank, is_first = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("RANK", 0)) == 0
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", local_rank % gpus) if gpus else torch.device("cpu")
    preset = PRESETS[args.preset]
    torch.manual_seed(0)  # every rank starts from the same weights
    model = preset.build().to(device)
    optimizer = torch.optim.Adam(model.parameters(), args.lr or (3e-3 if args.preset == "small" else 1e-4))
    # Without `shard`, the cost model would split a batch that divides evenly.
    model = torch.compile(model, backend="spmd", fullgraph=True, options={"shard": -1, "mode": args.mode})

    if is_first:
        print(
            f"Compiling the {args.preset} preset for {device.type}. The first time, this takes a minute or more.",
            flush=True,
        )
    timings = []
    for step in range(1, args.steps + 1):
        images, labels = make_batch(preset, step, device)
        start = now(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=args.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        forward = now(device)
        loss.backward()
        backward = now(device)
        optimizer.step()
        optimizer.zero_grad()
        timings.append((now(device) - start, forward - start, backward - forward))
        if is_first and (step <= 3 or step % 5 == 0 or step == args.steps):
            print(f"step {step:4}/{args.steps}  loss {loss.item():.5f}  {timings[-1][0] * 1e3:9.1f} ms", flush=True)

    medians = [1e3 * statistics.median(column) for column in zip(*timings[WARM_UP_STEPS:] or timings)]
    rows = [[*medians, peak_mebibytes(device)]]
    if dist.is_initialized():
        mine, rows = rows[0], [[]] * dist.get_world_size()
        dist.all_gather_object(rows, mine)
        dist.destroy_process_group()
    if is_first:
        memory = "peak tensor memory MiB" if device.type == "cuda" else "peak process memory MiB"
        print(tabulate(rows, ("rank", "step ms", "forward ms", "backward ms", memory), floatfmt=".1f", showindex=True))


if __name__ == "__main__":
    main()
