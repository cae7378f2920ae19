"""Gloo's connections: which ones a rank opens, and what they tell of the other ranks."""

import contextlib
import os
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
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
    """In a group that is made in this context, gloo connects two ranks only when they first exchange a message.

    Otherwise each of N ranks opens N sockets, and a process may usually have 1,024 files. Each rank still connects to
    its log2(N) neighbours in a hypercube, so that some notice if it dies.
    """
    earlier = set(dist.distributed_c10d._world.pg_map)
    with _connecting_lazily():
        yield
    for group in [group for group in dist.distributed_c10d._world.pg_map if group not in earlier]:
        if gloo := _gloo_of(group):
            _greeted[group] = neighbours(group)
            for peer in _greeted[group]:
                _greet(gloo, peer)


@contextlib.contextmanager
def _connecting_lazily() -> Iterator[None]:
    chosen, os.environ[LAZY_VARIABLE] = os.environ.get(LAZY_VARIABLE), "1"
    try:
        yield
    finally:
        if chosen is None:
            del os.environ[LAZY_VARIABLE]
        else:
            os.environ[LAZY_VARIABLE] = chosen


def _greet(gloo: Any, peer: int) -> None:
    with real_tensors(), profiled(False):
        post = gloo.send if peer > gloo.rank() else gloo.recv
        post([torch.zeros(1, device="cpu")], peer, _GREETING_TAG).wait()


def count_messages(groups: Sequence[dist.ProcessGroup]) -> int:
    """Return how many collectives, sends and receives this rank has begun over gloo."""
    return sum(gloo._get_sequence_number_for_group() for gloo in map(_gloo_of, groups) if gloo)


def neighbours(group: dist.ProcessGroup) -> list[int]:
    """List this rank's neighbours in a hypercube. All ranks list them by dimension, so none waits in a circle."""
    return [peer for bit in range(group.size().bit_length()) if (peer := group.rank() ^ (1 << bit)) < group.size()]


def _connected(group: dist.ProcessGroup) -> Collection[int]:
    """Return the ranks to which a request returns at once. One to any other would wait for that rank to connect."""
    if group in _greeted:
        return _greeted[group]
    is_lazy = os.environ.get(LAZY_VARIABLE, "").lower() in ("1", "y", "yes", "t", "true")
    return () if is_lazy or not _gloo_of(group) else range(group.size())


def has_hung_up(rank: int) -> bool:
    """Return whether `rank` has closed its connection. Gloo then refuses a receive at once, or else it is dropped."""
    group = dist.distributed_c10d._get_default_group()
    try:
        with real_tensors():
            _ = rank in _connected(group) and _gloo_of(group).recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG)
    except RuntimeError:
        return True
    return False


def hang_up(groups: Sequence[dist.ProcessGroup]) -> None:
    """Make the collectives that other ranks wait in fail now."""
    for group in groups:
        _close_connections(_gloo_of(group), [peer for peer in _connected(group) if peer != group.rank()])
    abort_communicators(groups)


def _close_connections(gloo: Any, peers: Iterable[int]) -> None:
    """Close a group's connections. Gloo has no call for this, but closes them all when a receive times out."""
    for peer in peers:
        with contextlib.suppress(RuntimeError), real_tensors(), profiled(False):
            gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


class PrivateGroup:
    """A gloo group that torch knows nothing of, that no profile shows, and that connects only ranks that talk."""

    def __init__(self, store: dist.Store, rank: int, size: int, seconds: float) -> None:
        if not dist.is_gloo_available():
            raise RuntimeError("This build of torch has no gloo.")
        with _connecting_lazily():
            self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=seconds))
        self._peers: dict[int, None] = {}

    def greet(self, peer: int) -> None:
        """Connect to a peer, which must do the same, unless they have."""
        if peer not in self._peers:
            _greet(self._gloo, peer)
        self._peers[peer] = None

    def post(self, peer: int, sent: torch.Tensor | None, received: torch.Tensor | None) -> list[dist.Work]:
        """Start a receive and a send. The receive comes first, since gloo holds a message back until it has one."""
        with profiled(False):
            works = [] if received is None else [self._gloo.recv([received], peer, 0)]
            return works if sent is None else [*works, self._gloo.send([sent], peer, 0)]

    def close(self) -> None:
        _close_connections(self._gloo, self._peers)
