"""Ranks that are threads. They run the real checks, over a store and connections that are in memory and count."""

import contextlib
import math
import threading
import time
from collections import Counter, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from spmd_compiler import SpmdError
from spmd_compiler.runtime.checks import store_check
from spmd_compiler.runtime.checks.checker import RankChecker
from spmd_compiler.runtime.checks.peers import Peers
from spmd_compiler.runtime.checks.pending import DATA, CheckedTensor, SeenTensors, Sharding
from spmd_compiler.runtime.checks.thread_guard import ThreadGuard
from spmd_compiler.torch_private import gloo

NAMES = ["a leaf", "a result", "a shard by rows", "a shard by columns"]


class Crowd:
    def __init__(self, mesh):
        self.mesh, self.lock, self.store = mesh, threading.Lock(), dist.HashStore()
        self.members = tuple(range(math.prod(mesh)))
        self.mail, self.closed = defaultdict(deque), set()
        self.checkers = [
            RankChecker(Peers(Counted(self), self.members, rank, ThreadGuard(True), False)) for rank in self.members
        ]

    def run(self, job):
        """Return what `job` returns on each rank, or the text of its SpmdError. Count the traffic meanwhile."""

        def outcome(checker):
            try:
                return job(checker)
            except SpmdError as error:
                return str(error)

        self.hops, self.messages = Counter(), Counter()  # the longest chain that ends at a rank; all that it has had
        nap = len(self.members) / 2000  # a thousand threads that poll as often as ranks do would starve each other
        clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: time.sleep(max(seconds, nap)))
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(store_check, "time", clock))
            stack.enter_context(mock.patch.object(gloo, "PrivateGroup", self.connect))
            stack.enter_context(mock.patch.object(gloo, "has_hung_up", lambda rank: False))
            stack.enter_context(mock.patch.object(dist, "PrefixStore", lambda prefix, store: prefix))
            return list(stack.enter_context(ThreadPoolExecutor(len(self.members))).map(outcome, self.checkers))

    def connect(self, name, rank, size, seconds):
        return MemoryGroup(self, name, rank)

    def watch(self, spoilt=None, by=0.01):
        """Give each rank a call's inputs, of which results differ by rounding. `spoilt` is a rank and an input."""
        x = torch.arange(1.0, 9.0)
        for rank, checker in enumerate(self.checkers):
            (row, column), rounding = divmod(rank, self.mesh[1]), 1 + 1e-7 * (rank % 3)
            inputs = [x.clone(), x * rounding, (x + row) * rounding, (x + column) * rounding]
            inputs = [each + by if (rank, number) == spoilt else each for number, each in enumerate(inputs)]
            shardings = [Sharding(), Sharding(), Sharding(self.mesh, (0,)), Sharding(self.mesh, (1,))]
            checker.seen = SeenTensors()
            checker.watch(CheckedTensor(inputs[at], NAMES[at], DATA, at > 0, shardings[at]) for at in range(4))


def call(checker, timeout=200, program="", **options):
    return checker.check({"call": "a forward", "program": program}, timeout, **options)


class Counted:
    """One rank's connection to the store."""

    def __init__(self, crowd):
        self.crowd = crowd

    def __getattr__(self, name):
        with self.crowd.lock:
            self.crowd.messages["store"] += 1
        return getattr(self.crowd.store, name)


class MemoryGroup:
    """A message arrives once its send and its receive have both been posted."""

    def __init__(self, crowd, name, rank):
        self.crowd, self.name, self.rank = crowd, name, rank

    def greet(self, peer):
        pass

    def post(self, peer, sent, received):
        crowd = self.crowd
        with crowd.lock:
            if (self.name, peer) in crowd.closed:
                raise RuntimeError("Connection closed by peer")
            if sent is not None:
                crowd.mail[self.name, self.rank, peer, "sent"].append((sent.numpy().copy(), crowd.hops[self.rank] + 1))
                self._deliver(self.rank, peer)
            if received is not None:
                crowd.mail[self.name, peer, self.rank, "awaited"].append(received.numpy())
                self._deliver(peer, self.rank)
        return []

    def _deliver(self, source, target):
        crowd = self.crowd
        sent, awaited = (crowd.mail[self.name, source, target, side] for side in ("sent", "awaited"))
        if sent and awaited:
            (message, hops), buffer = sent.popleft(), awaited.popleft()
            crowd.hops[target] = max(crowd.hops[target], hops)
            crowd.messages.update([source, target])
            buffer[:-8] = message[:-8]
            buffer[-8:] = message[-8:]

    def close(self):
        self.crowd.closed.add((self.name, self.rank))
