"""Count the sockets that a rank on GPUs opens beside NCCL's, once it has a square mesh and checks its calls.

tests/mock_cuda/run benchmarks/sockets.py [RANKS...]

Each rank is a forked process, in a process group of our making. The store is this process's, as it is torchrun's.
"""

import contextlib
import gc
import math
import multiprocessing
import os
import resource
import socket
import sys
from pathlib import Path

import torch.distributed as dist

from spmd_compiler.options.parse import Options
from spmd_compiler.runtime import meeting, process_groups, shortcut
from spmd_compiler.runtime.summaries import Routine
from spmd_compiler.runtime.world import join_world

FORK = multiprocessing.get_context("fork")


def open_sockets() -> int:
    return sum(each.is_socket() for each in Path("/proc/self/fd").iterdir())


def play(rank: int, ranks: int, port: int, counts: list[int]) -> None:
    environment = {"RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in environment.items()}, TORCHELASTIC_USE_AGENT_STORE="True")
    inherited, side = open_sockets(), math.isqrt(ranks)
    channel = (world := join_world()).channel_of(None)
    process_groups._groups_of(world, (side, ranks // side), Options(), {})
    for _ in range(2):  # the first connects the tree
        channel.meet({"call": "a forward"}, len, routine=Routine())
    assert not channel.shortcut.failures, "the tree is not connected"
    counts[rank] = open_sockets() - inherited
    with contextlib.suppress(Exception):  # no rank may close its sockets before all have counted
        channel.meet({"call": "the end"}, len)


def most_sockets(ranks: int) -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    counts = FORK.RawArray("i", ranks)
    processes = [FORK.Process(target=play, args=(rank, ranks, port, counts), daemon=True) for rank in range(ranks)]
    for process in processes:
        process.start()
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)  # its thread must not be forked
    for process in processes:
        process.join()
    del store
    if not all(counts):
        sys.exit(f"Only {sum(map(bool, counts))} of {ranks} ranks have finished.")
    return max(counts)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)  # for the store
    # So many ranks on a few cores are slow.
    shortcut.CONNECT_TIMEOUT, shortcut.PATIENCE, meeting.POLL_INTERVAL, meeting.PROBE_INTERVAL = 600, 600, 2, 30
    gc.freeze()  # or each rank's collector would copy the memory that they share
    print("ranks  most sockets of a rank")
    for count in map(int, sys.argv[1:] or [16, 64]):
        print(f"{count:5}  {most_sockets(count)}", flush=True)
