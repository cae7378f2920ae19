"""What meetings cost: their time on two real ranks, and their messages for up to 1,024 ranks that are threads.

python benchmarks/meetings.py [time] [counts]
"""

import contextlib
import gc
import math
import os
import queue
import statistics
import subprocess
import sys
import threading
import timeit
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import spmd_compiler
from spmd_compiler.options.parse import Options
from spmd_compiler.runtime import agreement, comparisons, shortcut
from spmd_compiler.runtime.meeting import Channel
from spmd_compiler.runtime.process_groups import MeshPosition
from spmd_compiler.runtime.turns import Turns
from spmd_compiler.runtime.watched import Watched
from spmd_compiler.runtime.world import join_world

TURNS, STEPS = 8, 40
INPUTS = [
    Watched(0, "a leaf"),
    Watched(1, "a result", computed=True),
    Watched(2, "a part by rows", computed=True, split_axes=(0,)),
    Watched(3, "a part by columns", computed=True, split_axes=(1,)),
]


@dataclass
class Traffic:
    hops: int  # messages in the longest chain, so twice the round trips
    busiest: int  # messages that one endpoint sent or received
    at_store: int
    largest: int  # bytes


class Crowd:
    """Ranks that are threads. They run the real meetings, over a store and wires that are in memory and count."""

    def __init__(self, mesh: tuple[int, int], least_wait: float = 100) -> None:
        """No wait ends before `least_wait`, since a thousand threads are slow."""
        self.mesh, self.least_wait, self.lock = mesh, least_wait, threading.RLock()
        self.values: dict[str, tuple[bytes, int]] = {}  # each with the hops behind it
        self.written: defaultdict[str, threading.Event] = defaultdict(threading.Event)
        self.queues: defaultdict[tuple[str, bool], queue.SimpleQueue] = defaultdict(queue.SimpleQueue)
        members = tuple(range(math.prod(mesh)))
        self.channels = [
            Channel(MemoryStore(self, rank), shortcut.Shortcut(members, rank, MemoryWire), Turns(True))
            for rank in members
        ]

    def run(self, job: Callable[[Channel], Any]) -> list[Any]:
        """What `job` returns on each rank, or the text of its SpmdError."""

        def outcome(channel: Channel) -> Any:
            try:
                return job(channel)
            except spmd_compiler.SpmdError as error:
                return str(error)

        self.hops, self.messages, self.largest = Counter(), Counter(), 0
        with ThreadPoolExecutor(len(self.channels)) as pool:
            return list(pool.map(outcome, self.channels))

    def count(self, endpoint: int | str, message: bytes) -> None:
        with self.lock:
            self.messages[endpoint] += 1
            self.largest = max(self.largest, len(message))

    @property
    def traffic(self) -> Traffic:
        """Of the last run."""
        return Traffic(max(self.hops.values()), max(self.messages.values()), self.messages["store"], self.largest)

    def note(self, spoilt: tuple[int, int] | None = None) -> None:
        """Every rank notes a call's inputs, of which results differ by rounding. `spoilt` is a rank and an input."""
        x = torch.arange(1.0, 9.0)
        for rank, channel in enumerate(self.channels):
            (row, column), rounding = divmod(rank, self.mesh[1]), 1 + 2e-7 * (rank % 3)
            inputs = [x, x * rounding, (x + row) * rounding, (x + column) * rounding]
            inputs = [each + 0.01 if (rank, number) == spoilt else each for number, each in enumerate(inputs)]
            channel.history.note(str(channel.meetings), INPUTS, inputs, self.mesh, (row, column))

    @staticmethod
    def call(channel: Channel, timeout: float = 200, **fields: Any) -> Any:
        """The meeting of a forward, which compares the notes."""
        channel.history.caller = threading.current_thread()
        header = {"call": "a forward", "program": "", "compare": False, "new": False, **fields}
        return comparisons.meet_with_notes(channel, header, agreement.judge_programs, Options(timeout=timeout), True)


class MemoryStore:
    """One rank's connection. It answers `check` only when there is a verdict, so polling is not counted."""

    def __init__(self, crowd: Crowd, rank: int) -> None:
        self.crowd, self.rank = crowd, rank

    def _request(self, key: str, sent: str = "", update: Callable[[bytes], bytes] | None = None) -> bytes:
        crowd = self.crowd
        with crowd.lock:
            value, hops = crowd.values.get(key, (b"", 0))
            hops = max(hops, crowd.hops[self.rank] + 1)
            if update:
                crowd.values[key] = (value := update(value)), hops
                crowd.written[key].set()
            crowd.hops[self.rank] = hops + 1
            for endpoint in (self.rank, "store"):
                crowd.count(endpoint, sent.encode())
                crowd.count(endpoint, value)
        return value

    def append(self, key: str, text: str) -> None:
        self._request(key, text, lambda value: value + text.encode())

    def add(self, key: str, amount: int) -> int:
        return int(self._request(key, "", lambda value: b"%d" % (int(value or 0) + amount)))

    def compare_set(self, key: str, expected: str, text: str) -> bytes:
        return self._request(key, text, lambda value: text.encode() if value == expected.encode() else value)

    def get(self, key: str) -> bytes:
        return self._request(key)

    def check(self, keys: list[str]) -> bool:
        with self.crowd.lock:
            written = self.crowd.written[keys[0]]
        written.wait(self.crowd.least_wait * keys[0].endswith("verdict"))
        return bool(self._request(keys[0]))

    def delete_key(self, key: str) -> None:
        self._request("")
        self.crowd.values.pop(key, None)


class MemoryWire:
    def __init__(self, store: MemoryStore, name: str, is_first: bool, seconds: float) -> None:
        self.crowd, self.rank = store.crowd, store.rank
        with self.crowd.lock:
            self.incoming, self.outgoing = (self.crowd.queues[name, end] for end in (is_first, not is_first))

    def send(self, message: bytes, seconds: float) -> None:
        self.crowd.count(self.rank, message)
        self.outgoing.put((message, self.crowd.hops[self.rank] + 1))

    def receive(self, seconds: float) -> bytes:
        message, hops = None, 0
        with contextlib.suppress(queue.Empty):
            message, hops = self.incoming.get(timeout=max(seconds, self.crowd.least_wait))
        if message is None:
            raise RuntimeError("closed or silent")
        self.crowd.count(self.rank, message)
        self.crowd.hops[self.rank] = max(self.crowd.hops[self.rank], hops)
        return message

    def __del__(self) -> None:
        self.outgoing.put((None, 0))


def steady_traffic(mesh: tuple[int, int], by_store: bool = False) -> Traffic:
    crowd = Crowd(mesh)
    crowd.note()
    notes = [channel.history.notes for channel in crowd.channels]
    for channel, own in zip(crowd.channels, notes):
        channel.shortcut.failures = shortcut.MAX_FAILURES * by_store
        for note in own.values():
            note.read()  # torch is slow in a thousand threads
    for _ in range(3):  # the first call connects, and the second clears its keys away
        for channel, own in zip(crowd.channels, notes):
            channel.history.notes = own
        outcomes = crowd.run(crowd.call)
        assert not any(isinstance(outcome, str) for outcome in outcomes), outcomes[0]
    return crowd.traffic


def print_counts() -> None:
    rows = []
    for ranks in (2, 4, 16, 64, 256, 1024):
        side = math.isqrt(ranks)
        for mesh, by_store in dict.fromkeys([((ranks, 1), True), ((ranks, 1), False), ((ranks // side, side), False)]):
            found = steady_traffic(mesh, by_store)
            way = "store" if by_store else "tree"
            rows.append([ranks, mesh, way, found.hops / 2, found.busiest, found.at_store, found.largest])
    columns = "round trips in sequence", "messages at the busiest endpoint", "at the store", "largest, bytes"
    print(tabulate(rows, ("ranks", "mesh", "way", *columns), tablefmt="github"))


@contextlib.contextmanager
def meeting_by(way: str, channel: Channel) -> Iterator[None]:
    channel.history.notes.clear()
    channel.shortcut.close()
    channel.shortcut.failures = shortcut.MAX_FAILURES * (way != "tree")
    with contextlib.ExitStack() as stack:
        if way == "none":
            stack.enter_context(mock.patch.object(agreement.AgreedGraph, "_meet", lambda *_: (False, False)))
        yield


def time_ways(step: Callable[[], object]) -> dict[str, list[float]]:
    """The ways take turns, so that a slow minute reaches them all."""
    channel, seconds = join_world().channel_of(None), defaultdict(list)
    step()
    for way in ("tree", "store", "none") * TURNS:
        with meeting_by(way, channel):
            dist.barrier()
            seconds[way] += timeit.repeat(step, gc.enable, repeat=STEPS + 5, number=1)[5:]
    return seconds


def empty_step() -> Callable[[], object]:
    """Two calls of a graph that does nothing, so ranks arrive together and their caches stay warm."""
    position, x = MeshPosition((2,), (dist.get_rank(),), {}), torch.ones(64)
    graph = agreement.AgreedGraph(lambda _: (), {}, INPUTS[:1], [], Options(), position, join_world().channel_of(None))
    return lambda: (graph(x), graph(x))


def model_step() -> Callable[[], object]:
    """It sends nothing, since a gloo collective's time varies by more than a meeting takes."""
    model, mask = spmd_compiler.compile(lambda x, mask: (x * mask).sin()), torch.ones(64)
    x = distribute_tensor(torch.ones(8, 64), init_device_mesh("cpu", (2,)), [Shard(0)]).requires_grad_()
    return lambda: model(x, mask).backward(x.detach())


def time_this_rank() -> None:
    dist.init_process_group("gloo")
    rows = []
    for name, make_step in {"two empty calls": empty_step, "forward and backward": model_step}.items():
        seconds = time_ways(make_step())
        for way, times in seconds.items():
            pairs = ((average(times), average(seconds["none"])) for average in (statistics.median, statistics.mean))
            rows.append([name, way, *(1000 * figure for own, base in pairs for figure in (own, own - base))])
    if dist.get_rank() == 0:
        columns = "step", "meetings", "median, ms", "added", "mean, ms", "added"
        print(tabulate(rows, columns, tablefmt="github", floatfmt=".2f"))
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
