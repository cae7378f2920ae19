"""Count the sockets that a rank on GPUs opens beside NCCL's, once it has a square mesh and the group for its checks.

tests/mock_cuda/run benchmarks/sockets.py [RANKS...]

The second rank is counted. It makes its groups as in a job of that size. Of
the others, only those that it connects to exist, and they connect to it alone. If it wanted more, it would time out.
"""

import math
import multiprocessing
import os
import socket
import sys
from pathlib import Path

import torch.distributed as dist

from spmd_compiler.options.parse import Options
from spmd_compiler.runtime import process_groups
from spmd_compiler.runtime.checks import all_reduce
from spmd_compiler.runtime.world import join_world
from spmd_compiler.torch_private import gloo

FORK = multiprocessing.get_context("fork")
COUNTED, TIMEOUT = 1, 120


def open_sockets() -> int:
    return sum(each.is_socket() for each in Path("/proc/self/fd").iterdir())


def ignore_other_ranks() -> None:
    neighbours = gloo.neighbours
    gloo.neighbours = lambda group: [each for each in neighbours(group) if dist.get_global_rank(group, each) == COUNTED]
    greet = gloo.PrivateGroup.greet
    gloo.PrivateGroup.greet = lambda group, peer: greet(group, peer) if peer == COUNTED else None


def play(rank: int, ranks: int, port: int, counts: multiprocessing.Queue) -> None:
    environment = {"RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in environment.items()}, TORCHELASTIC_USE_AGENT_STORE="True")
    if rank != COUNTED:
        ignore_other_ranks()
    inherited, side = open_sockets(), math.isqrt(ranks)
    checker = (world := join_world()).checker_of(None)
    checker.peers.is_alone, all_reduce.CONNECT_TIMEOUT = True, TIMEOUT  # it must not wait for absent ranks
    process_groups._groups_of(world, (side, ranks // side), Options(), {})
    checker.all_reduce.connect(checker.peers.store)
    if rank == COUNTED and not checker.all_reduce.failures:
        counts.put(open_sockets() - inherited)
    checker.peers.store.wait(["the end"])


def sockets_of_a_rank(ranks: int) -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    present = {COUNTED, *(COUNTED ^ (1 << bit) for bit in range(ranks.bit_length()))}
    counts = FORK.Queue()
    processes = [FORK.Process(target=play, args=(rank, ranks, port, counts)) for rank in present if rank < ranks]
    try:
        for process in processes:
            process.start()
        # As torchrun does. Its thread must not be forked.
        _store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
        return counts.get(timeout=TIMEOUT)
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    print("ranks  sockets")
    for count in map(int, sys.argv[1:] or [16, 64, 256, 1024]):
        if count.bit_count() != 1 or count < 4:
            sys.exit(f"{count} ranks: give a power of two, from 4 on.")
        print(f"{count:5}  {sockets_of_a_rank(count)}", flush=True)
