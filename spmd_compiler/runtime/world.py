"""The default process group, and all that this package has made on top of it."""

from __future__ import annotations

import atexit
import os
import sys
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler import torch_private
from spmd_compiler.errors import SpmdError
from spmd_compiler.runtime.meeting import Channel
from spmd_compiler.runtime.nccl import Links

Groups = dict[tuple[int, ...], dist.ProcessGroup]
"""By the mesh axes that they span."""


@dataclass
class World:
    group: dist.ProcessGroup
    is_ours: bool  # whether this package made the group
    # Making a group is itself a collective, so each is made once.
    groups_by_shape: dict[tuple[int, ...], Groups] = field(default_factory=dict)
    channels: dict[tuple[int, ...], Channel] = field(default_factory=dict)
    links: Links = field(default_factory=Links)

    def channel_of(self, mesh: object) -> Channel:
        """For the ranks of a DeviceMesh, or else for all."""
        with torch_private.real_tensors():
            members = tuple(mesh.mesh.flatten().tolist() if isinstance(mesh, DeviceMesh) else range(self.group.size()))
        if dist.get_rank() not in members:
            raise SpmdError(
                f"Rank {dist.get_rank()} is not in the mesh {members}. Make this call only on the mesh's ranks."
            )
        if members not in self.channels:
            self.channels[members] = Channel(members)
        return self.channels[members]

    def adopt_gpu(self, gpu: torch.device) -> None:
        """Whoever makes a group of GPUs also sets each rank's device, which torch's own collectives go by."""
        if self.is_ours:
            torch.cuda.set_device(gpu)

    def close(self) -> None:
        """End what this package made, without waiting for any other rank. It may be the only one that exits."""
        if self.group is not dist.group.WORLD:
            return
        has_failed = hasattr(sys, "last_value") or any(channel.broken for channel in self.channels.values())
        self.links.abort(every_group=self.is_ours, finishing=not has_failed)
        if self.is_ours and not has_failed:
            torch_private.abort_communicators([self.group])
            dist.destroy_process_group()


_world: World | None = None


def is_distributed() -> bool:
    return dist.is_initialized() or all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def join_world() -> World:
    """Makes the default process group if the user has not. NCCL costs nothing until a GPU's tensor is sent."""
    global _world
    if is_new := not dist.is_initialized():
        has_nccl = dist.is_nccl_available() and torch.cuda.is_available()
        dist.init_process_group("cuda:nccl,cpu:gloo" if has_nccl else "gloo")
    if _world is None or _world.group is not dist.group.WORLD:
        assert dist.group.WORLD is not None
        _world = World(dist.group.WORLD, is_new)
    return _world


@atexit.register
def _close_world() -> None:
    if _world:
        _world.close()
