"""From the `mesh` option to this rank's coordinate and process groups."""

from __future__ import annotations

import math
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from . import torch_private
from .channel import Channel, Header, default_timeout
from .errors import SpmdError
from .options import Options


@dataclass(frozen=True)
class MeshPosition:
    shape: tuple[int, ...]
    coordinate: tuple[int, ...]
    members: tuple[int, ...]  # global ranks, in row-major order
    groups: dict[tuple[int, ...], dist.ProcessGroup]  # by the axes that they span

    @property
    def group_names(self) -> dict[tuple[int, ...], str]:
        return {axes: torch_private.group_name(group) for axes, group in self.groups.items()}


# What is known about the current default group. Making a group is itself a collective, so it happens once.
_world: dist.ProcessGroup | None = None
_positions: dict[tuple[int, ...], MeshPosition] = {}
_channels: dict[tuple[int, ...], Channel] = {}
_checked_devices: set[torch.device] = set()


def is_distributed() -> bool:
    return dist.is_initialized() or all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def join_world(device: torch.device) -> None:
    """Make the default process group if the user has not."""
    global _world
    if not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("cuda:nccl,cpu:gloo" if device.type == "cuda" else "gloo")
    if _world is not dist.group.WORLD:
        _world = dist.group.WORLD
        _positions.clear()
        _channels.clear()
        _checked_devices.clear()


def device_of(values: Sequence[Any]) -> torch.device:
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def channel_of(mesh: DeviceMesh | None) -> Channel:
    with torch_private.real_tensors():
        members = tuple(range(dist.get_world_size()) if mesh is None else mesh.mesh.flatten().tolist())
    if dist.get_rank() not in members:
        raise SpmdError(
            f"Rank {dist.get_rank()} is not in the mesh {members}. Make this call only on the mesh's ranks."
        )
    if members not in _channels:
        _channels[members] = Channel(members)
    return _channels[members]


def check_rank_count(options: Options) -> None:
    world = dist.get_world_size()
    if math.prod(shape := options.mesh_shape(world)) != world and not isinstance(options.mesh, DeviceMesh):
        raise SpmdError(
            f"mesh={shape} has {math.prod(shape)} ranks, but {world} are running. Change the mesh or the launch, "
            "or pass a DeviceMesh to use only some of the ranks."
        )


def find_position(options: Options, shape: tuple[int, ...], device: torch.device, identity: Header) -> MeshPosition:
    """`identity` holds the options and inputs, which tell why ranks that disagree on `shape` do so."""
    if isinstance(options.mesh, DeviceMesh):
        position = _position_in(options.mesh)
    else:
        position = _positions[shape] = _positions.get(shape) or _make_groups(shape, options, identity)
    if device.type == "cuda" and device not in _checked_devices and "nccl" in dist.get_backend(position.groups[0,]):
        check_one_rank_per_device(
            position.members, f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"
        )
        _checked_devices.add(device)
    return position


def _make_groups(shape: tuple[int, ...], options: Options, identity: Header) -> MeshPosition:
    world, rank = dist.get_world_size(), dist.get_rank()
    if max(shape) < world:  # a rank that makes other groups, or none, would leave this one waiting
        header = {**identity, "call": f"setting up mesh={shape}"}
        channel_of(None).meet(header, lambda _: None, options.timeout)
    timeout = timedelta(seconds=options.timeout or default_timeout())
    assert dist.group.WORLD is not None
    groups: dict[tuple[int, ...], Any] = {tuple(range(len(shape))): dist.group.WORLD}
    with torch_private.real_tensors():
        grid = torch.arange(world).view(shape)
        coordinate = tuple((grid == rank).nonzero()[0].tolist())
        for axis, size in enumerate(shape):
            lines = grid.movedim(axis, -1).reshape(-1, size).tolist()
            groups[axis,] = (
                dist.group.WORLD if size in (1, world) else dist.new_subgroups_by_enumeration(lines, timeout)[0]
            )
    return MeshPosition(shape, coordinate, tuple(range(world)), groups)


def _position_in(mesh: DeviceMesh) -> MeshPosition:
    members, coordinate = channel_of(mesh).members, mesh.get_coordinate() or ()
    groups: dict[tuple[int, ...], dist.ProcessGroup] = {(axis,): mesh.get_group(axis) for axis in range(mesh.ndim)}
    with torch_private.real_tensors():
        if any((mesh.mesh.diff(dim=axis) < 0).any() for axis in range(mesh.ndim)):
            raise SpmdError(f"The ranks of the mesh {mesh.mesh.tolist()} must increase along each axis. Sort them.")
    if mesh.ndim > 1 and len(members) == dist.get_world_size() and dist.group.WORLD is not None:
        groups[tuple(range(mesh.ndim))] = dist.group.WORLD
    return MeshPosition(tuple(mesh.shape), tuple(coordinate), members, groups)


def check_one_rank_per_device(members: tuple[int, ...], device_id: str) -> None:
    """NCCL cannot put two ranks on one GPU. The check goes through the store, since NCCL itself would fail."""
    store = dist.PrefixStore("spmd/devices", torch_private.default_store())
    store.set(str(dist.get_rank()), device_id)
    owners: dict[bytes, int] = {}
    for rank in members:
        if (first := owners.setdefault(store.get(str(rank)), rank)) != rank:
            raise SpmdError(
                f"Ranks {first} and {rank} use the same GPU, which NCCL does not allow. Put the model and its inputs "
                "on torch.device('cuda', int(os.environ['LOCAL_RANK'])), and start no more ranks than there are GPUs."
            )
