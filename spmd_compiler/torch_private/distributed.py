"""Process groups, and the start and end of NCCL's communicators."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives

from spmd_compiler.torch_private.cuda_graphs import release_captures

FUNCTIONAL = torch.ops._c10d_functional
_backends: weakref.WeakKeyDictionary[dist.ProcessGroup, list[Any]] = weakref.WeakKeyDictionary()
_aborted: set[int] = set()  # NCCL backends, by their numbers. A second abort is a segmentation fault.


def group_name(group: dist.ProcessGroup) -> str:
    return group.group_name


def name_by_role(group: dist.ProcessGroup, role: str) -> str:
    """Give a group a further name that says what it is for. Torch's own differs by rank, and from run to run."""
    c10d: Any = torch._C._distributed_c10d
    for name in (f"spmd {role} {number}" for number in itertools.count()):
        with contextlib.suppress(RuntimeError):  # if no group has that name
            if c10d._resolve_process_group(name) is group:
                return name
        with contextlib.suppress(RuntimeError):  # if one has, or had
            c10d._register_process_group(name, group)
            return name
    raise AssertionError("there is always another name")


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def forget_dtensor_layouts() -> None:
    """Clear DTensor's cache of layouts. Its entries hold old meshes, which compare equal to a new process group's."""
    from torch.distributed.tensor import debug

    debug._clear_sharding_prop_cache()


def is_fake_world() -> bool:
    """Return whether the default process group is torch's fake one, which has no peers."""
    return dist.get_backend() == "fake"


@contextlib.contextmanager
def fake_world(rank: int, ranks: int) -> Iterator[None]:
    """Be one rank of a default process group that has no peers. An all-to-all gives zeros there."""
    from torch.testing._internal.distributed import fake_pg  # noqa: F401, it registers the backend

    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        for device in ("CPU", "CUDA"):  # the fake group's own refuses to receive unless it sends
            library.impl("all_to_all_single", lambda x, received, *_: x.new_zeros(sum(received), *x.shape[1:]), device)
        dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=ranks)
        try:
            yield
        finally:
            dist.destroy_process_group()


def backends_of(group: dist.ProcessGroup) -> list[Any]:
    if (backends := _backends.get(group)) is None:  # each op that sends asks several times
        backends = _backends[group] = [group._get_backend(device) for device in group._device_types]
    return backends


def backend_names(group: dist.ProcessGroup) -> dict[str, str]:
    """Map each device type to the name of the group's backend for it."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))  # type: ignore[misc]


def is_nccl_backend(backend: Any) -> bool:
    return dist.is_nccl_available() and isinstance(backend, dist.ProcessGroupNCCL)


def is_nccl(group: dist.ProcessGroup) -> bool:
    return any(map(is_nccl_backend, backends_of(group)))


def nccl_may_have_started() -> bool:
    """Return whether torch may have made a communicator. A gap in the ids of its NCCL groups shows a destroyed one."""
    live = {b.uid: b for group in dist.distributed_c10d._world.pg_map for b in backends_of(group) if is_nccl_backend(b)}
    return sorted(live) != list(range(len(live))) or any(backend._is_initialized() for backend in live.values())


def has_communicator(group: dist.ProcessGroup) -> bool:
    return any(is_nccl_backend(backend) and backend._is_initialized() for backend in backends_of(group))


def new_nccl_group(name: str, store: dist.Store, members: Sequence[int], timeout: float) -> dist.ProcessGroup:
    """Make an NCCL group. Unlike `new_group`, this needs no other ranks and leaves later groups' names unchanged."""
    rank, options = members.index(dist.get_rank()), dist.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=timeout)
    options.global_ranks_in_group, options.group_name = [*members], name  # type: ignore[assignment]
    group, kind = dist.ProcessGroup(store, rank, len(members)), dist.ProcessGroup.BackendType.NCCL
    group._set_default_backend(kind)
    group._register_backend(torch.device("cuda"), kind, dist.ProcessGroupNCCL(store, rank, len(members), options))
    group._set_group_name(name)  # type: ignore[arg-type]
    torch._C._distributed_c10d._register_process_group(name, group)  # type: ignore[arg-type]
    return group


def end_group(group: dist.ProcessGroup) -> None:
    """Shut down and unregister a group that `new_nccl_group` made."""
    group.shutdown()
    torch._C._distributed_c10d._unregister_process_group(group.group_name)


@contextlib.contextmanager
def timing_out(groups: Sequence[dist.ProcessGroup], seconds: float) -> Iterator[None]:
    """Set the groups' time-out in this context. A collective keeps the time-out that held when it started."""
    backends = [
        b for group in groups for b in backends_of(group) if is_nccl_backend(b) or isinstance(b, dist.ProcessGroupGloo)
    ]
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


def chosen_timeout() -> float | None:
    """Return the default process group's time-out in seconds if the user set one, or else None."""
    options = getattr(backends_of(dist.distributed_c10d._get_default_group())[0], "options", None)
    timeout = getattr(options, "_timeout", None)
    return None if timeout in (None, dist.default_pg_timeout) else timeout.total_seconds()


def abort_communicators(groups: Sequence[dist.ProcessGroup]) -> None:
    """Abort the groups' NCCL communicators, each in a thread, since one abort can wait for another's stuck kernel.

    `ncclGroupStart` around them would not do: it holds for one thread, and torch starts a new one for each abort.
    """
    backends = {
        b.uid: b for group in groups for b in backends_of(group) if is_nccl_backend(b) and b.uid not in _aborted
    }
    if backends:
        _aborted.update(backends)
        release_captures()
        threads = [threading.Thread(target=backend.abort) for backend in backends.values()]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def waited(tensor: torch.Tensor) -> torch.Tensor:
    """Return a plain tensor for what may be the pending result of a functional collective."""
    if not isinstance(tensor, torch.distributed._functional_collectives.AsyncCollectiveTensor):
        return tensor
    return tensor.clone() if tensor.requires_grad else tensor.wait()
