"""Process groups, and their backends gloo and NCCL."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives

from spmd_compiler.torch_private.cuda_graphs import release_captures
from spmd_compiler.torch_private.profiler import profiled
from spmd_compiler.torch_private.tracing import real_tensors

FUNCTIONAL = torch.ops._c10d_functional


def group_name(group: dist.ProcessGroup) -> str:
    return group.group_name


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def forget_dtensor_layouts() -> None:
    """DTensor caches the layouts of results with their mesh, and a new process group's mesh equals the old one."""
    from torch.distributed.tensor import debug

    debug._clear_sharding_prop_cache()


def is_fake_world() -> bool:
    """Whether this process only pretends to have peers."""
    return dist.get_backend() == "fake"


def _backends(group: dist.ProcessGroup) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


def backend_names(group: dist.ProcessGroup) -> dict[str, str]:
    """By device type."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))  # type: ignore[misc]


def _is_nccl(backend: Any) -> bool:
    return dist.is_nccl_available() and isinstance(backend, dist.ProcessGroupNCCL)


def is_nccl(group: dist.ProcessGroup) -> bool:
    return any(map(_is_nccl, _backends(group)))


def nccl_may_have_started() -> bool:
    """Whether torch has made a communicator. It numbers its NCCL groups, so a gap tells of one that is gone."""
    live = {b.uid: b for group in dist.distributed_c10d._world.pg_map for b in _backends(group) if _is_nccl(b)}
    return sorted(live) != list(range(len(live))) or any(backend._is_initialized() for backend in live.values())


def new_nccl_group(name: str, store: dist.Store, members: Sequence[int], timeout: float) -> dist.ProcessGroup:
    """Unlike `new_group`, this involves no other ranks, and leaves the names of the user's later groups as they are."""
    rank, options = members.index(dist.get_rank()), dist.ProcessGroupNCCL.Options()
    options._timeout, options.global_ranks_in_group, options.group_name = timedelta(seconds=timeout), [*members], name  # type: ignore[assignment]
    group, kind = dist.ProcessGroup(store, rank, len(members)), dist.ProcessGroup.BackendType.NCCL
    group._set_default_backend(kind)
    group._register_backend(torch.device("cuda"), kind, dist.ProcessGroupNCCL(store, rank, len(members), options))
    group._set_group_name(name)  # type: ignore[arg-type]
    torch._C._distributed_c10d._register_process_group(name, group)  # type: ignore[arg-type]
    return group


def end_group(group: dist.ProcessGroup) -> None:
    """For one that `new_nccl_group` made."""
    group.shutdown()
    torch._C._distributed_c10d._unregister_process_group(group.group_name)


@contextlib.contextmanager
def timing_out(groups: Sequence[dist.ProcessGroup], seconds: float) -> Iterator[None]:
    """A collective keeps the time-out that its group had when it started."""
    backends = [b for group in groups for b in _backends(group) if _is_nccl(b) or isinstance(b, dist.ProcessGroupGloo)]
    saved = [backend.options._timeout for backend in backends]
    for backend in backends:
        _set_timeout(backend, timedelta(seconds=seconds))
    try:
        yield
    finally:
        for backend, timeout in zip(backends, saved):
            _set_timeout(backend, timeout)


def _set_timeout(backend: Any, timeout: timedelta) -> None:
    (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(timeout)  # renamed after torch 2.11


def post_messages(
    group_name: str,
    sends: Iterable[tuple[torch.Tensor, int]],
    receives: Iterable[tuple[torch.Tensor, int]],
    result: torch.Tensor,
) -> None:
    """Start the messages as one kernel of the group's own communicator. `wait_tensor(result)` awaits them."""
    group: Any = torch._C._distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
    if batches := group._get_backend(result.device).supports_coalescing:
        group._start_coalescing(result.device)
    posts = [[(group.send, *each) for each in sends], [(group.recv, *each) for each in receives]]
    # Gloo sends once it hears that the peer receives, and that word must not queue behind the peer's own data.
    works = [post([x], peer, 0) for side in (posts if batches else posts[::-1]) for post, x, peer in side]
    for work in [group._end_coalescing(result.device)] if batches else works:
        torch._C._distributed_c10d._register_work(result, work)


def _gloo_of(group: dist.ProcessGroup) -> Any:
    return next((backend for backend in _backends(group) if isinstance(backend, dist.ProcessGroupGloo)), None)


def chosen_timeout() -> float | None:
    """The default process group's time-out in seconds, unless it is one that torch chose."""
    options = getattr(_backends(dist.distributed_c10d._get_default_group())[0], "options", None)
    timeout = getattr(options, "_timeout", None)
    return None if timeout in (None, dist.default_pg_timeout) else timeout.total_seconds()


_UNUSED_TAG = 0x5D3D


def has_hung_up(rank: int) -> bool:
    """Gloo refuses at once to receive from a closed connection. Otherwise the request is dropped, unanswered."""
    gloo = _gloo_of(dist.distributed_c10d._get_default_group())
    try:
        with real_tensors():
            _ = gloo and gloo.recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG)
    except RuntimeError:
        return True
    return False


def hang_up(groups: Sequence[dist.ProcessGroup]) -> None:
    """Make the collectives that other ranks wait in fail now. Gloo closes all connections when a receive times out."""
    for gloo in filter(None, map(_gloo_of, groups)):
        for peer in range(gloo.size()):
            with contextlib.suppress(RuntimeError):
                if peer != gloo.rank():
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


def abort_communicators(groups: Sequence[dist.ProcessGroup]) -> None:
    """All at once, since one abort can wait for a stuck kernel of another communicator.

    An NCCL group around them would not do: it holds for one thread, and torch starts a new one for each abort.
    """
    if backends := [backend for group in groups for backend in _backends(group) if _is_nccl(backend)]:
        release_captures()
        threads = [threading.Thread(target=backend.abort) for backend in backends]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def waited(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor, from what may be the pending result of a functional collective."""
    if not isinstance(tensor, torch.distributed._functional_collectives.AsyncCollectiveTensor):
        return tensor
    return tensor.clone() if tensor.requires_grad else tensor.wait()
