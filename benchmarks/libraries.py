"""The peak and time of the Wan recipe, at a size where activations dominate, beside one process.

    torchrun --standalone --nproc-per-node 4 benchmarks/libraries.py [--op-by-op]

The first rank runs the one-process contenders while the others wait. It needs the `recipes` extra.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from observe import observe
from tabulate import tabulate

import spmd_compiler

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "recipes"))

REPEATS = 3
# A name, whether all ranks take part, a step that returns the result to compare, and the tensors that it starts with.
Contender = tuple[str, bool, Callable[[], torch.Tensor], list[torch.Tensor]]


def wan() -> Iterator[Contender]:
    from wan_decode import small_vae

    whole = small_vae(width=32, stages=3).requires_grad_(False)
    tiled, split, latents = copy.deepcopy(whole), copy.deepcopy(whole), torch.randn(1, 4, 3, 24, 96)
    tiled.enable_tiling()
    split.decoder = spmd_compiler.compile(split.decoder, shard=-1, strict=True)
    for name, vae in (("eager", whole), ("eager, enable_tiling()", tiled), ("spmd", split)):
        yield name, vae is split, lambda vae=vae: vae.decode(latents).sample, [latents, *vae.decoder.parameters()]


def measure(step: Callable[[], torch.Tensor], held: list[torch.Tensor]) -> tuple[torch.Tensor, int, float]:
    result, seconds = step(), []
    peak = observe(step, held)["peak"]
    for _ in range(REPEATS):
        before = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - before)
    return result, peak, statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--op-by-op", action="store_true", help="with Dynamo switched off")
    args = parser.parse_args()
    torch.compiler.set_stance("force_eager" if args.op_by_op else "default")
    dist.init_process_group("gloo")
    measured = {}
    for name, is_split, step, held in wan():
        result, peak, seconds = measure(step, held) if is_split or dist.get_rank() == 0 else (None, 0, 0)
        dist.all_reduce(largest := torch.tensor(peak), dist.ReduceOp.MAX)
        measured[f"{name}, {dist.get_world_size()} ranks" if is_split else name] = result, largest.item(), seconds
    if dist.get_rank() == 0:
        expected, alone, _ = measured["eager"]
        rows = [
            (name, peak / 2**20, peak / alone, seconds, (result - expected).abs().max() / expected.abs().max())
            for name, (result, peak, seconds) in measured.items()
        ]
        columns = "wan", "peak MiB", "of one process", "seconds", "largest error"
        print(tabulate(rows, columns, "github", floatfmt=("", ".0f", ".3f", ".1f", ".0e")))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
