"""Keep gloo's threads out of each other's way, where the ranks leave them no core of their own.

A thread that posts a message holds a lock, and wakes gloo's socket thread. If that one preempts it, it spins on the
lock for the rest of its time slice (`Pair::handleEvents` in gloo's TCP transport). And a thread that wakes on another
rank's core waits for that rank's kernel to end. Together these make a small message take several times as long.
"""

import contextlib
import os
from pathlib import Path

import torch

NAMES = ("gloo_tcp_loop", "pt_gloo_runloop")


def place_gloo_threads() -> None:
    """Give them the policy SCHED_BATCH, under which they preempt nobody, and this rank's share of the cores."""
    if not (share := _own_cores()) or len(share) > torch.get_num_threads():
        return
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # a sandbox may refuse, and a thread may have ended
            thread = int(task.name)
            if (task / "comm").read_text().strip() in NAMES and os.sched_getscheduler(thread) == os.SCHED_OTHER:
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
                os.sched_setaffinity(thread, share)


def _own_cores() -> list[int]:
    """Return this rank's share of its node's cores. It is empty if they are too few, or if it is not known."""
    if not (hasattr(os, "sched_getaffinity") and {"LOCAL_RANK", "LOCAL_WORLD_SIZE"} <= os.environ.keys()):
        return []
    cores = sorted(os.sched_getaffinity(0))
    if set(cores) != os.sched_getaffinity(os.getppid()):  # the launcher has given each rank cores of its own
        return cores
    count = len(cores) // int(os.environ["LOCAL_WORLD_SIZE"])
    return cores[int(os.environ["LOCAL_RANK"]) * count :][:count]
