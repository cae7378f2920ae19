"""Sends and receives that go straight to a process group's backend, since torch's wrappers cost host time."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from spmd_compiler.torch_private.distributed import is_nccl_backend

_c10d: Any = torch._C._distributed_c10d
MIN_PEERS_OF_ALL_TO_ALL = 3  # a halo has two


class _Messages(dist.Work):
    """A `Work` for several messages. It holds their tensors until the wait, after which the memory may be reused."""

    def __init__(self, works: Sequence[dist.Work], tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.works, self.tensors = works, tensors

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        for work in self.works:
            work.wait()
        self.tensors = ()
        return True


class _Completion(dist.Work):
    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__()
        self.pending = [function]

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        while self.pending:
            self.pending.pop()()
        return True


def complete_with(result: torch.Tensor, function: Callable[[], None]) -> None:
    """Make `wait_tensor(result)` call `function`."""
    _c10d._register_work(result, _Completion(function))


def place_in(group_name: str) -> tuple[int, int]:
    """Return this rank's number in a group, and the group's size."""
    group = _c10d._resolve_process_group(group_name)
    return group.rank(), group.size()


def post_messages(
    group_name: str,
    x: torch.Tensor,
    readers: Sequence[int],
    sent: Sequence[int],
    result: torch.Tensor,
    owners: Sequence[int],
    received: Sequence[int],
) -> None:
    """Send consecutive slices of the flat `x` to `readers`, and fill consecutive slices of `result` from `owners`.

    `sent` and `received` are the slices' lengths, and the peers must be sorted. `wait_tensor(result)` awaits all the
    messages. On NCCL they are one kernel on the group's own communicator.
    """
    backend = _c10d._resolve_process_group(group_name)._get_backend(x.device)
    sends, receives = (backend.send, x, readers, sent), (backend.recv, result, owners, received)
    if not backend.supports_coalescing:
        # Gloo sends only once the peer announces its receive. That notice must not queue behind the peer's own data.
        works = [*_post(*receives), *_post(*sends)]
    elif len(readers) >= MIN_PEERS_OF_ALL_TO_ALL and _is_all_to_all(backend, readers, owners):
        rank = backend.rank()  # NCCL gets the same sends and receives, from one call
        works = [backend.alltoall_base(result, x, *([*side[:rank], 0, *side[rank:]] for side in (received, sent)))]
    else:
        backend._start_coalescing()
        _post(*sends)
        _post(*receives)
        works = [backend._end_coalescing()]
    _c10d._register_work(result, _Messages(works, (x, result)))


def _is_all_to_all(backend: Any, readers: Sequence[int], owners: Sequence[int]) -> bool:
    is_complete = readers == owners and len(readers) == backend.size() - 1 and backend.rank() not in readers
    return is_complete and is_nccl_backend(backend)


def _post(post: Any, x: torch.Tensor, peers: Sequence[int], counts: Sequence[int]) -> list[dist.Work]:
    return [post([part], peer, 0) for part, peer in zip(unowned_parts(x, counts), peers)] if peers else []


def unowned_parts(x: torch.Tensor, counts: Sequence[int]) -> Sequence[torch.Tensor]:
    """Split the flat `x` into aliases that do not own its memory. The caller must hold `x` until the messages end.

    Torch calls `recordStream` on what NCCL sends or receives. The allocator then keeps that block from reuse until it
    sees the message finished, so never within a CUDA graph, and late if the host is ahead. It ignores these aliases.
    """
    if not x.is_cuda:
        return x.split_with_sizes(counts)
    offset = int(x.storage_offset())
    return _aliases(x.data_ptr() - offset * x.itemsize, offset, tuple(counts), x.dtype, x.device)


@functools.lru_cache(4096)  # the allocator hands out the same addresses in every step
def _aliases(
    address: int, offset: int, counts: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Sequence[torch.Tensor]:
    """Build the aliases from the block's first address, which is how the `cudaMallocAsync` allocator looks it up."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, (offset + sum(counts)) * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, offset, [sum(counts)], [1]).split_with_sizes(counts)
