"""What a bare message costs two busy ranks over gloo, before and after this package has placed gloo's threads.

    torchrun --standalone --nproc-per-node 2 benchmarks/rounds.py

It is the floor under a step's communication: each message follows 2 ms of computing, whose time is taken off.
"""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from tabulate import tabulate

from spmd_compiler.runtime.gloo_threads import place_gloo_threads

BUSY_SECONDS, REPEATS = 2e-3, 200


def milliseconds(send: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(REPEATS):
        busy_until = time.perf_counter() + BUSY_SECONDS
        while time.perf_counter() < busy_until:
            pass
        send()
    return 1e3 * ((time.perf_counter() - start) / REPEATS - BUSY_SECONDS)


def main() -> None:
    dist.init_process_group("gloo")
    halo, got, bucket = torch.zeros(1 << 13), torch.zeros(1 << 13), torch.zeros(1 << 20)
    splits = [len(halo) * (peer != dist.get_rank()) for peer in range(2)]
    messages = {
        "a halo of 32 KiB": lambda: dist.all_to_all_single(got, halo, splits, splits),
        "an all-reduce of 4 MiB": lambda: dist.all_reduce(bucket),
    }
    before = list(map(milliseconds, messages.values()))
    place_gloo_threads()
    rows = list(zip(messages, before, map(milliseconds, messages.values())))
    if dist.get_rank() == 0:
        print(tabulate(rows, ("message", "as gloo starts, ms", "placed, ms"), "github", floatfmt=".2f"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
