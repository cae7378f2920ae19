"""From the `mesh` option to this rank's coordinate and process groups."""

from __future__ import annotations

import dataclasses
import math
import os
import warnings
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler import torch_private
from spmd_compiler.errors import SpmdError
from spmd_compiler.options.parse import Options
from spmd_compiler.runtime import nccl
from spmd_compiler.runtime.meeting import Channel, Header, default_timeout
from spmd_compiler.transport.wiring import Wiring


@dataclass(frozen=True)
class MeshPosition:
    shape: tuple[int, ...]
    coordinate: tuple[int, ...]
    members: tuple[int, ...]  # global ranks, in row-major order
    groups: dict[tuple[int, ...], dist.ProcessGroup]  # by the axes that they span
    wiring: Wiring = dataclasses.field(default_factory=lambda: Wiring({}))
    gradient_group: dist.ProcessGroup | None = None

    @property
    def every_group(self) -> list[dist.ProcessGroup]:
        return list(dict.fromkeys([*self.groups.values(), *filter(None, [self.gradient_group])]))


# What is known about the current default group. Making a group is itself a collective, so it happens once.
_world: dist.ProcessGroup | None = None
_positions: dict[tuple[int, ...], MeshPosition] = {}
_channels: dict[tuple[int, ...], Channel] = {}
_made_world = False


def is_distributed() -> bool:
    return dist.is_initialized() or all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def join_world() -> None:
    """Make the default process group if the user has not. NCCL costs nothing until a GPU's tensor is sent."""
    global _world, _made_world
    if is_new := not dist.is_initialized():
        has_nccl = dist.is_nccl_available() and torch.cuda.is_available()
        dist.init_process_group("cuda:nccl,cpu:gloo" if has_nccl else "gloo")
    if _world is not dist.group.WORLD:
        _world, _made_world = dist.group.WORLD, is_new
        _positions.clear()
        _channels.clear()


def adopt_gpu(gpu: torch.device) -> None:
    """Whoever makes a group of GPUs also sets each rank's device, which torch's own collectives go by."""
    if _made_world:
        torch.cuda.set_device(gpu)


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
    names = {axes: torch_private.group_name(group) for axes, group in position.groups.items()}
    backends = torch_private.backend_names(position.groups[0,])
    stages = "cpu" not in backends and "cuda" in backends
    if not (stages or (device.type == "cuda" and backends.get("cuda", "gloo") != "gloo")):
        if device.type == "cuda" and options.cuda_graphs:
            warnings.warn("CUDA graphs cannot record gloo's messages, so they are off. Use NCCL.", stacklevel=2)
        return dataclasses.replace(position, wiring=Wiring(names))
    channel = channel_of(options.mesh if isinstance(options.mesh, DeviceMesh) else None)
    link = nccl.connect(
        channel, position.every_group, device if device.type == "cuda" else None, identity, options.timeout
    )
    adopt_gpu(link.gpu)
    gradients = torch_private.group_name(link.gradient_group) if link.gradient_group else None
    wiring = Wiring(names, ("cuda",), gradients, link.gpu if stages else None, options.cuda_graphs)
    return dataclasses.replace(position, wiring=wiring, gradient_group=link.gradient_group)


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
