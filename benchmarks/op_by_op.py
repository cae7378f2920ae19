"""What an op costs the host op by op: a VAE decoder that is so small that its arithmetic takes almost no time.

    torchrun --standalone --nproc-per-node 2 benchmarks/op_by_op.py

Eager mode decodes the whole input on each rank. It needs the `recipes` extra.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from diffusers.models.autoencoders.vae import Decoder
from observe import observe
from tabulate import tabulate

import spmd_compiler

SIZES = (8, 16), (8, 20), (10, 24), (6, 18), (12, 14), (8, 22)  # of the latent
STEADY_CALLS = 100


def decoder() -> torch.nn.Module:
    torch.manual_seed(0)
    return Decoder(4, 3, ("UpDecoderBlock2D",) * 3, (8, 16, 16), layers_per_block=1, norm_num_groups=4).eval()


def bare_collectives(sent: dict[str, int]) -> None:
    """Run as many all-to-alls as a call has collectives, with as many bytes in all."""
    ranks = dist.get_world_size()
    x, received = torch.empty(2, sent["bytes"] // sent["collectives"] // ranks * ranks, dtype=torch.uint8)
    for _ in range(sent["collectives"]):
        dist.all_to_all_single(received, x)


def milliseconds(model: Callable[[Any], Any], x: Any) -> float:
    dist.barrier()
    before = time.perf_counter()
    model(x)
    return 1e3 * (time.perf_counter() - before)


@torch.no_grad()
def main() -> None:
    dist.init_process_group("gloo")
    models = decoder(), spmd_compiler.compile(decoder(), compile_after=sys.maxsize, strict=True)
    inputs = [torch.randn(1, 4, *size) for size in SIZES]

    def medians(inputs: list[torch.Tensor]) -> list[float]:
        rounds = [[milliseconds(model, x) for model in models] for x in inputs]  # in turn, as the speed drifts
        return list(map(statistics.median, zip(*rounds)))

    rows = [
        ("the first call", *medians(inputs[:1])),
        ("the first at a new size", *medians(inputs[1:])),
        ("a steady call", *medians(inputs[:1] * STEADY_CALLS)),
    ]
    sent = observe(lambda: models[1](inputs[0]), [])
    floor = statistics.median(milliseconds(bare_collectives, sent) for _ in range(STEADY_CALLS))
    rows.append((f"its {sent['collectives']} collectives alone", None, floor))
    torch.testing.assert_close(*(model(inputs[0]) for model in models), atol=1e-4, rtol=1e-4)
    if dist.get_rank() == 0:
        print(tabulate(rows, ("", "eager, ms", "op by op, ms"), "github", floatfmt=".1f"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
