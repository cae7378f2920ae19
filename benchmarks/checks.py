"""What the check between ranks costs: its share of a ConvNeXt step on two real ranks, and its messages among many.

python benchmarks/checks.py [time] [counts]
"""

import contextlib
import gc
import math
import os
import statistics
import subprocess
import sys
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from workloads import WORKLOADS, loss_of

import spmd_compiler
from spmd_compiler.runtime.checks import calls, store_check
from spmd_compiler.runtime.checks.checker import RankChecker, Result

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from crowd import Crowd, call

ROUNDS, STEPS = 20, 5


def print_counts() -> None:
    """The ranks are threads. A thousand of them are slow, which must not make any look for the others in the store."""
    rows = []
    for ranks in (2, 16, 64, 1000, 1024):
        side = math.isqrt(ranks) if ranks.bit_count() == 1 else 1
        crowd = Crowd((ranks // side, side))
        with mock.patch.object(store_check, "PROBE_INTERVAL", 1000):
            for _ in range(3):  # the first check connects, and the second deletes the first one's keys
                crowd.watch()
                assert not any(isinstance(outcome, str) for outcome in crowd.run(call))
        rows.append([ranks, max(crowd.hops.values()), max(crowd.messages.values()), crowd.messages["store"]])
    print(tabulate(rows, ("ranks", "messages in sequence", "at the busiest rank", "at the store"), tablefmt="github"))


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    with (
        mock.patch.object(calls.CallChecker, "checking", lambda *_, **__: contextlib.nullcontext()),
        mock.patch.object(RankChecker, "check", lambda *_, **__: Result([], True, b"")),
        mock.patch.object(RankChecker, "watch", lambda *_: None),
    ):
        yield


@contextlib.contextmanager
def timing_checks(seconds: list[float]) -> Iterator[None]:
    """Add up the time spent in checks. A barrier before each leaves out the wait for a rank that computes longer."""

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            dist.barrier()
            start = time.perf_counter()
            result = method(*args, **kwargs)
            seconds[-1] += time.perf_counter() - start
            return result

        return run

    with (
        mock.patch.object(calls.CallChecker, "_start", timed(calls.CallChecker._start)),
        mock.patch.object(calls, "_finish", timed(calls._finish)),
    ):
        yield


def time_this_rank() -> None:
    dist.init_process_group("gloo")
    model, x = WORKLOADS["convnext"].build()
    x = distribute_tensor(x, init_device_mesh("cpu", (2,)), [Shard(3)], src_data_rank=None)
    compiled, seconds = spmd_compiler.compile(model, strict=True), defaultdict(list)
    optimizer = torch.optim.Adam(model.parameters())

    def step() -> None:
        """As in `compare.py`."""
        optimizer.zero_grad()
        loss_of(compiled(x)).backward()
        optimizer.step()

    for _ in range(3):
        step()
    for _ in range(ROUNDS):  # the ways alternate, so that a slow minute reaches them all
        for way, context in (("with checks", contextlib.nullcontext), ("without", unchecked)):
            with context():
                seconds[way] += timeit.repeat(step, gc.enable, repeat=STEPS, number=1)
        with timing_checks(seconds["inside the checks"]):
            seconds["inside the checks"].append(0)
            step()
    if dist.get_rank() == 0:
        base = statistics.median(seconds["without"])
        rows = [[way, 1000 * (own := statistics.median(times)), own / base] for way, times in seconds.items()]
        print(tabulate(rows, ("a step", "median, ms", "share"), tablefmt="github", floatfmt=".3f"))
    dist.barrier()
    dist.destroy_process_group()


def print_times() -> None:
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    subprocess.run([sys.executable, *torchrun, __file__], env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)


if __name__ == "__main__":
    if "RANK" in os.environ:
        time_this_rank()
    else:
        for table in sys.argv[1:] or ("time", "counts"):
            {"time": print_times, "counts": print_counts}[table]()
