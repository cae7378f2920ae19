"""The default process group, and all that this package has made on top of it."""

import atexit
import contextlib
import os
import sys
import threading
import weakref
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler.errors import SpmdError
from spmd_compiler.runtime.checks.checker import RankChecker
from spmd_compiler.runtime.checks.checksums import hash64
from spmd_compiler.runtime.checks.peers import Peers
from spmd_compiler.runtime.checks.thread_guard import ThreadGuard
from spmd_compiler.runtime.host_channel import HostChannel
from spmd_compiler.runtime.mesh_position import Groups
from spmd_compiler.runtime.nccl import Communicators
from spmd_compiler.torch_private import distributed, gloo, tracing

OLD_MESH = (
    "uses a DeviceMesh from a process group that has been destroyed. Make the mesh anew, and with it the DTensors "
    "and any compiled model that has it as an option."
)
_members: weakref.WeakKeyDictionary[DeviceMesh, tuple[int, ...]] = weakref.WeakKeyDictionary()
_joining = threading.RLock()  # two threads must not both make a group or a checker


@dataclass
class World:
    group: dist.ProcessGroup
    is_ours: bool  # whether this package made the group
    threads: ThreadGuard
    is_remade: bool  # whether this package has used another before
    # Making a group is itself a collective, so each is made once.
    groups_by_shape: dict[tuple[int, ...], Groups] = field(default_factory=dict)
    data_meshes: dict[object, tuple[DeviceMesh, torch.device]] = field(default_factory=dict)  # with the rank's device
    checkers: dict[tuple[int, ...], RankChecker] = field(default_factory=dict)
    channels: dict[RankChecker, HostChannel] = field(default_factory=dict)
    default_mesh: DeviceMesh | None = None  # this rank's data-parallel group, while a trainer runs
    communicators: Communicators = field(default_factory=Communicators)
    meshes: weakref.WeakValueDictionary[int, DeviceMesh] = field(default_factory=weakref.WeakValueDictionary)  # by id

    def checker_of(self, mesh: object) -> RankChecker:
        """Return the checker for the ranks of a DeviceMesh, or else for all ranks."""
        members = _members_of(mesh) if isinstance(mesh, DeviceMesh) else tuple(range(self.group.size()))
        if isinstance(mesh, DeviceMesh) and self._is_outdated(mesh):
            if dist.get_rank() in members and max(members) < self.group.size():  # it may still fit some of them
                self._checker(members).exchange({"failed": OLD_MESH}, lambda _: None)
            raise SpmdError(f"Rank {dist.get_rank()} {OLD_MESH}")
        if dist.get_rank() not in members:
            raise SpmdError(
                f"Rank {dist.get_rank()} is not in the mesh {members}. Make this call only on the mesh's ranks."
            )
        return self._checker(members)

    def _checker(self, members: tuple[int, ...]) -> RankChecker:
        with _joining:
            if members not in self.checkers:
                is_alone = len(members) == 1 or distributed.is_fake_world()
                self.checkers[members] = RankChecker(
                    Peers(_new_store(members), members, dist.get_rank(), self.threads, is_alone)
                )
            return self.checkers[members]

    def channel_of(self, checker: RankChecker) -> HostChannel:
        return self.channels.setdefault(checker, HostChannel(checker.peers))

    def require_current(self, mesh: DeviceMesh) -> None:
        """Refuse a mesh from an earlier process group. It equals a new one, though this rank's place may differ."""
        if self._is_outdated(mesh):
            raise SpmdError(f"Rank {dist.get_rank()} {OLD_MESH}")

    def _is_outdated(self, mesh: DeviceMesh) -> bool:
        if id(mesh) not in self.meshes and _fits_this_rank(mesh):
            self.meshes[id(mesh)] = mesh
        return id(mesh) not in self.meshes

    def adopt_gpu(self, gpu: torch.device) -> None:
        """Make this the rank's current GPU if we made the process group. Torch's own collectives go by that."""
        if self.is_ours:
            torch.cuda.set_device(gpu)

    def close_checkers(self) -> None:
        for channel in self.channels.values():
            channel.finish()
        for checker in list(self.checkers.values()):
            checker.close()

    def making_groups(self) -> contextlib.AbstractContextManager[None]:
        return _making_groups(distributed.is_nccl(self.group))

    def close(self) -> None:
        """End what this package made, at exit."""
        self.close_checkers()
        if self.group is not dist.group.WORLD:
            return
        has_failed = hasattr(sys, "last_value") or any(checker.peers.broken for checker in self.checkers.values())
        if self.is_ours and not has_failed and distributed.has_communicator(self.group):  # the user may have sent
            self.communicators.note_use(self.checker_of(None).peers, torch.device("cuda", torch.cuda.current_device()))
        if not has_failed and self.communicators.finish():
            self.communicators.disconnect()
        else:
            self.communicators.abort(self.group if self.is_ours else None)
        if self.is_ours and not has_failed:
            dist.destroy_process_group()


def _members_of(mesh: DeviceMesh) -> tuple[int, ...]:
    if mesh not in _members:
        with tracing.real_tensors():
            _members[mesh] = tuple(mesh.mesh.flatten().tolist())
    return _members[mesh]


def _making_groups(has_nccl: bool) -> contextlib.AbstractContextManager[None]:
    """Have gloo connect few pairs of ranks if NCCL does the work. Alone, its collectives need every pair anyway."""
    return gloo.connecting_sparsely() if has_nccl else contextlib.nullcontext()


def _new_store(members: tuple[int, ...]) -> dist.Store:
    """Return the store under a new prefix, since its keys outlive process groups and restarts."""
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"spmd/{restart}/{hash64(repr(members).encode())}", distributed.default_store())
    return dist.PrefixStore(str(store.add(f"joined/{dist.get_rank()}", 1)), store)


def _fits_this_rank(mesh: DeviceMesh) -> bool:
    """Tell whether the mesh's coordinate and groups are right in the current process group."""
    with tracing.real_tensors():
        grid, place = mesh.mesh, tuple(mesh.get_coordinate() or ())
        if not place:
            return dist.get_rank() not in grid.flatten().tolist()
        lines = [sorted(grid.movedim(at, -1)[place[:at] + place[at + 1 :]].tolist()) for at in range(mesh.ndim)]
        try:
            groups = [sorted(dist.get_process_group_ranks(group)) for group in mesh.get_all_groups()]
        except (KeyError, RuntimeError, ValueError):
            return False
        return grid[place].item() == dist.get_rank() and groups == lines


_world: World | None = None


def is_distributed() -> bool:
    return dist.is_initialized() or all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def join_world() -> World:
    """Make the default process group if the user has not. NCCL costs nothing until a GPU's tensor is sent."""
    global _world
    with _joining:
        if is_new := not dist.is_initialized():
            has_nccl = dist.is_nccl_available() and torch.cuda.is_available()
            with _making_groups(has_nccl):
                dist.init_process_group("cuda:nccl,cpu:gloo" if has_nccl else "gloo")
        if _world is None or _world.group is not dist.group.WORLD:
            assert dist.group.WORLD is not None
            if _world is not None:
                _world.close_checkers()
                distributed.forget_dtensor_layouts()
            _world = World(
                dist.group.WORLD, is_new, ThreadGuard(dist.get_world_size() > 1), is_remade=_world is not None
            )
        return _world


@atexit.register
def _close_world() -> None:
    if _world:
        _world.close()
