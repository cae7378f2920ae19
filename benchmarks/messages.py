"""One job of `gpu_report.py`, under torchrun: the host's time to start and await a small message.

It is timed on NCCL, and on torch's fake process group, on which `one_rank.py` runs. Ranks may share a GPU.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from gpu_jobs import await_measurement, take_the_gpu
from torch.testing._internal.distributed import fake_pg  # noqa: F401, it registers the backend

from spmd_compiler.torch_private.distributed import FUNCTIONAL
from spmd_compiler.transport.neighbours import send_receive

ELEMENTS, CALLS = 1024, 50  # few enough that the host never waits for room in the GPU's queue


def messages(device: torch.device) -> dict[str, Callable[[], torch.Tensor]]:
    rank, ranks, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD.group_name

    def trading(peers: list[int]) -> Callable[[], torch.Tensor]:
        x, counts = torch.zeros(ELEMENTS * len(peers), device=device), [ELEMENTS] * len(peers)
        return lambda: send_receive(x, peers, counts, peers, counts, group)

    x = torch.zeros(ELEMENTS, device=device)
    return {
        "halo": trading(sorted((rank + step) % ranks for step in (-1, 1))),
        "to and from all ranks": trading([peer for peer in range(ranks) if peer != rank]),
        "all-reduce": lambda: FUNCTIONAL.all_reduce_.default(x, "sum", group),
    }


def microseconds(start: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(CALLS):
        before = time.perf_counter()
        result = FUNCTIONAL.wait_tensor.default(start())
        times.append(time.perf_counter() - before)
    result.cpu()
    return 1e6 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    device, rank, ranks = parser.parse_args().device, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
        if torch.cuda.device_count() < ranks:
            os.environ.update(NCCL_HOSTID=str(rank), NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("cuda:nccl,cpu:gloo" if device.type == "cuda" else "gloo")
    dist.all_reduce(torch.zeros(1))
    if rank == 0:
        take_the_gpu()
        await_measurement()
    dist.all_reduce(torch.zeros(1))  # on the host, since NCCL's kernel would spin while other jobs are timed
    dist.all_reduce(torch.zeros(1, device=device))
    figures = {name: [microseconds(start)] for name, start in messages(device).items()}
    dist.destroy_process_group()
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=ranks)
    for name, start in messages(device).items():
        figures[name].append(microseconds(start))
    if rank == 0:
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
