"""Gloo's connections: which ones a rank opens, and what they tell of the other ranks."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections.abc import Container, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from spmd_compiler.torch_private.distributed import abort_communicators, backends_of
from spmd_compiler.torch_private.profiler import profiled
from spmd_compiler.torch_private.tracing import real_tensors

LAZY_VARIABLE = "TORCH_GLOO_LAZY_INIT"
_UNUSED_TAG, _GREETING_TAG = 0x5D3D, 0x5D3E
_greeted: weakref.WeakKeyDictionary[dist.ProcessGroup, list[int]] = weakref.WeakKeyDictionary()


def _gloo_of(group: dist.ProcessGroup) -> Any:
    return next((backend for backend in backends_of(group) if isinstance(backend, dist.ProcessGroupGloo)), None)


@contextlib.contextmanager
def connecting_sparsely() -> Iterator[None]:
    """In a group that is made in this context, gloo connects two ranks only when they first trade a message.

    Otherwise each of N ranks opens N sockets, and a process may usually have 1,024 files. Each rank still connects to
    its log2(N) neighbours in a hypercube, so that some notice if it dies.
    """
    earlier, chosen = set(dist.distributed_c10d._world.pg_map), os.environ.get(LAZY_VARIABLE)
    os.environ[LAZY_VARIABLE] = "1"
    try:
        yield
    finally:
        os.environ.pop(LAZY_VARIABLE) if chosen is None else os.environ.update({LAZY_VARIABLE: chosen})
    for group in [group for group in dist.distributed_c10d._world.pg_map if group not in earlier]:
        if gloo := _gloo_of(group):
            _greeted[group] = neighbours(group)
            for peer in _greeted[group]:
                with real_tensors(), profiled(False):
                    post = gloo.send if peer > gloo.rank() else gloo.recv
                    post([torch.zeros(1, device="cpu")], peer, _GREETING_TAG).wait()


def neighbours(group: dist.ProcessGroup) -> list[int]:
    """This rank's, in a hypercube. Every rank lists them by dimension, so none waits in a circle."""
    return [peer for bit in range(group.size().bit_length()) if (peer := group.rank() ^ (1 << bit)) < group.size()]


def _connected(group: dist.ProcessGroup) -> Container[int]:
    """The ranks to which a request returns at once. One to any other would wait for that rank to connect."""
    if group in _greeted:
        return _greeted[group]
    is_lazy = os.environ.get(LAZY_VARIABLE, "").lower() in ("1", "y", "yes", "t", "true")
    return () if is_lazy or not _gloo_of(group) else range(group.size())


def has_hung_up(rank: int) -> bool:
    """Gloo refuses at once to receive from a closed connection. Otherwise the request is dropped, unanswered."""
    group = dist.distributed_c10d._get_default_group()
    try:
        with real_tensors():
            _ = rank in _connected(group) and _gloo_of(group).recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG)
    except RuntimeError:
        return True
    return False


def hang_up(groups: Sequence[dist.ProcessGroup]) -> None:
    """Make the collectives that other ranks wait in fail now. Gloo closes all connections when a receive times out."""
    for group in groups:
        gloo, connected = _gloo_of(group), _connected(group)
        for peer in range(group.size()):
            with contextlib.suppress(RuntimeError):
                if peer != group.rank() and peer in connected:
                    gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
    abort_communicators(groups)


class GlooWire:
    """Bytes between two ranks, over a gloo group that torch knows nothing of, and that no profile shows.

    A group of all ranks would connect each with every other. A wait that times out closes the wire for good.
    """

    FRAME, LENGTH = 1024, 4  # a message starts with a frame that says where it ends, since a receive needs a size
    SPIN = 0.001  # seconds. Waking a thread that sleeps takes about as long as the message does.

    def __init__(self, store: dist.Store, name: str, is_first: bool, seconds: float) -> None:
        if not dist.is_gloo_available():
            raise RuntimeError("This build of torch has no gloo.")
        store, own, self._peer = dist.PrefixStore(name, store), int(not is_first), int(is_first)
        self._group: Any = dist.ProcessGroupGloo(store, own, 2, timedelta(seconds=seconds))
        self._frame = bytearray(self.FRAME)
        self._arrival: dist.Work | None = None
        self._listen()
        self.send(b"", seconds)  # gloo may put off connecting until now
        self.receive(seconds)
        store.delete_key(f"0/{own}")  # this rank's address

    def send(self, message: bytes, seconds: float) -> None:
        data = bytearray((self.LENGTH + len(message)).to_bytes(self.LENGTH, "little") + message).ljust(self.FRAME)
        for tag, part in enumerate((data[: self.FRAME], data[self.FRAME :])):
            if part:
                _wait(self._start(self._group.send, part, tag), seconds)
        self._listen()  # now, while this rank has nothing to do but wait

    def receive(self, seconds: float) -> bytes:
        arrival, self._arrival = self._listen(), None
        until = time.perf_counter() + self.SPIN
        while not self._end() and time.perf_counter() < until:
            os.sched_yield()
        _wait(arrival, seconds)
        end = self._end()
        if rest := bytearray(max(end - self.FRAME, 0)):
            _wait(self._start(self._group.recv, rest, 1), seconds)
        return bytes(self._frame[self.LENGTH : end] + rest)

    def _end(self) -> int:
        """Zero until gloo begins to fill the frame."""
        return int.from_bytes(self._frame[: self.LENGTH], "little")

    def _listen(self) -> dist.Work:
        """Gloo holds a message back until its receive has been posted."""
        if self._arrival is None:
            self._frame[: self.LENGTH] = bytes(self.LENGTH)
            self._arrival = self._start(self._group.recv, self._frame, 0)
        return self._arrival

    def _start(self, transfer: Any, data: bytearray, tag: int) -> dist.Work:
        with profiled(False):
            return transfer([torch.frombuffer(data, dtype=torch.uint8)], self._peer, tag)


def _wait(work: dist.Work, seconds: float) -> None:
    work.wait(timedelta(seconds=max(seconds, 0.01)))  # zero would mean the group's time-out
