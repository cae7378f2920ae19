"""Which cores and scheduling policy gloo's threads get."""

import os
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from spmd_compiler.runtime.gloo_threads import NAMES, place_gloo_threads

CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="needs Linux and two cores")


def settings_of(thread):
    return os.sched_getscheduler(thread), os.sched_getaffinity(thread)


def gloo_threads():
    return {int(x.name) for x in Path("/proc/self/task").iterdir() if (x / "comm").read_text().strip() in NAMES}


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        (len(CORES), (getattr(os, "SCHED_BATCH", None), set(CORES[-1:]))),
        (1, (0, set(CORES))),
        (len(CORES) + 1, (0, set(CORES))),
    ],
    ids=["a core for each rank", "spare cores", "too few cores"],
)
def test_gloos_threads_move_only_where_ranks_fill_the_cores(monkeypatch, ranks, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.setenv("LOCAL_RANK", str(ranks - 1))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    earlier, own = gloo_threads(), settings_of(threading.get_native_id())
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.barrier()
        threads = gloo_threads() - earlier  # a thread names itself once it runs, so an idle one may come later
        place_gloo_threads()
        assert threads and all(settings_of(thread) == expected for thread in threads)
        assert settings_of(threading.get_native_id()) == own
    finally:
        dist.destroy_process_group()
