"""From the `mesh` option to this rank's coordinate and process groups."""

import dataclasses
import math
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler.errors import SpmdError
from spmd_compiler.options.machines import Machine
from spmd_compiler.options.parse import Options
from spmd_compiler.runtime.checks.peers import Peers, default_timeout
from spmd_compiler.runtime.checks.signatures import Signature
from spmd_compiler.runtime.gloo_threads import place_gloo_threads
from spmd_compiler.runtime.mesh_position import Groups, MeshPosition
from spmd_compiler.runtime.nccl import request_launch_order
from spmd_compiler.runtime.world import World
from spmd_compiler.torch_private import distributed, tracing
from spmd_compiler.transport.comm_config import CommConfig, Nodes


def check_rank_count(options: Options) -> None:
    world = dist.get_world_size()
    if math.prod(shape := options.mesh_shape(world)) != world and not isinstance(options.mesh, DeviceMesh):
        raise SpmdError(
            f"mesh={shape} has {math.prod(shape)} ranks, but {world} are running. Change the mesh or the launch, "
            "or pass a DeviceMesh to use only some of the ranks."
        )


def with_one_machine(options: Options, peers: Peers) -> Options:
    """Make all ranks plan for one rank's machine. Those whose GPUs or nodes differ would make different plans."""

    def agree(own: Machine) -> Machine:
        return Machine(**peers.first_proposal("machine", dataclasses.asdict(own)))

    return dataclasses.replace(options, agree_on_machine=agree)


def warn_of_lone_process(options: Options) -> None:
    """Warn if `mesh` asks for several ranks, in a process that has neither a process group nor a launcher."""
    shape = tuple(options.mesh.shape) if isinstance(options.mesh, DeviceMesh) else options.mesh or ()
    if math.prod(shape) > 1:
        warnings.warn(
            f"mesh={shape} asks for {math.prod(shape)} ranks, but this is a lone process, so the model runs whole. "
            f"Start it with torchrun --nproc-per-node {math.prod(shape)}, or leave out `mesh`.",
            stacklevel=2,
        )


def coordinate_in(options: Options, shape: tuple[int, ...]) -> tuple[int, ...]:
    if isinstance(options.mesh, DeviceMesh):
        return tuple(options.mesh.get_coordinate() or ())
    return tuple(dist.get_rank() // math.prod(shape[at + 1 :]) % size for at, size in enumerate(shape))


def find_position(
    world: World, options: Options, shape: tuple[int, ...], device: torch.device, identity: Signature
) -> MeshPosition:
    """Return this rank's coordinate and groups in a mesh of this shape, and make the groups if they are new.

    `identity` describes the options and inputs, so that ranks which disagree on `shape` can be told why.
    """
    if isinstance(options.mesh, DeviceMesh):
        position = _position_in(options.mesh)
    else:
        position = MeshPosition(shape, coordinate_in(options, shape), _groups_of(world, shape, options, identity))
    names = {
        axes: distributed.group_name(group)
        if group is world.group
        else distributed.name_by_role(group, f"axes {axes} of {position.shape}")
        for axes, group in position.groups.items()
    }
    backends = distributed.backend_names(position.groups[0,])
    stages = "cpu" not in backends and "cuda" in backends
    if stages and backends["cuda"] == "gloo":
        raise SpmdError(
            'Gloo sends from host memory, which the backend "cuda:gloo" leaves out. Name it "gloo" instead.'
        )
    if not (stages or (device.type == "cuda" and backends.get("cuda", "gloo") != "gloo")):
        if device.type == "cuda" and options.cuda_graphs:
            warnings.warn("CUDA graphs cannot record gloo's messages, so they are off. Use NCCL.", stacklevel=2)
        # Some of gloo's collectives hand a CUDA tensor's address to a socket (pytorch/pytorch#152645).
        comm_config = CommConfig(names, staging=torch.device("cpu") if device.type == "cuda" else None)
        position = _with_nodes(dataclasses.replace(position, comm_config=comm_config), world, options, identity)
        place_gloo_threads()
        return position
    gpu = device if device.type == "cuda" else None
    link = world.communicators.connect(
        world.checker_of(options.mesh), position.every_group, gpu, identity, options.timeout
    )
    world.adopt_gpu(link.gpu)
    # What is compiled ahead must be what the job will run, so a fake group stands in for the gradients' too.
    stand_in = world.group if distributed.is_fake_world() and request_launch_order() else None
    for_gradients = link.gradient_group or stand_in
    gradients = distributed.name_by_role(for_gradients, "gradients") if for_gradients else None
    comm_config = CommConfig(names, ("cuda",), gradients, link.gpu if stages else None, options.cuda_graphs)
    return dataclasses.replace(position, comm_config=comm_config, gradient_group=link.gradient_group)


def _with_nodes(position: MeshPosition, world: World, options: Options, identity: Signature) -> MeshPosition:
    """Add the gloo groups for summing within each node first. All ranks must make them, so the mesh must hold all."""
    ranks = math.prod(position.shape)
    if not (options.machine and options.machine.spans_nodes(ranks)):
        return position
    if ranks < world.group.size() or not (size := options.machine.equal_nodes(ranks)):
        return dataclasses.replace(position, comm_config=position.comm_config.over_network(None))
    groups = _groups_of(world, (ranks // size, size), options, identity)
    within, across = groups[1,], groups[0,]
    nodes = Nodes(
        size, distributed.name_by_role(within, "within nodes"), distributed.name_by_role(across, "across nodes")
    )
    return dataclasses.replace(
        position, comm_config=position.comm_config.over_network(nodes), node_groups=(within, across)
    )


def _groups_of(world: World, shape: tuple[int, ...], options: Options, identity: Signature) -> Groups:
    if shape not in world.groups_by_shape:
        world.groups_by_shape[shape] = _make_groups(world, shape, options, identity)
    return world.groups_by_shape[shape]


def _make_groups(world: World, shape: tuple[int, ...], options: Options, identity: Signature) -> Groups:
    ranks = world.group.size()
    if max(shape) < ranks:  # a rank that makes other groups, or none, would leave this one waiting
        signature = {**identity, "call": f"setting up mesh={shape}"}
        world.checker_of(None).exchange(signature, lambda _: None, options.timeout)
    timeout = timedelta(seconds=options.timeout or default_timeout())
    groups: dict[tuple[int, ...], Any] = {tuple(range(len(shape))): world.group}
    with tracing.real_tensors(), world.making_groups():
        grid = torch.arange(ranks).view(shape)
        for axis, size in enumerate(shape):
            lines = grid.movedim(axis, -1).reshape(-1, size).tolist()
            groups[axis,] = world.group if size in (1, ranks) else dist.new_subgroups_by_enumeration(lines, timeout)[0]
    return groups


def _position_in(mesh: DeviceMesh) -> MeshPosition:
    groups: Groups = {(axis,): mesh.get_group(axis) for axis in range(mesh.ndim)}
    with tracing.real_tensors():
        if any((mesh.mesh.diff(dim=axis) < 0).any() for axis in range(mesh.ndim)):
            raise SpmdError(f"The ranks of the mesh {mesh.mesh.tolist()} must increase along each axis. Sort them.")
    if mesh.ndim > 1 and math.prod(mesh.shape) == dist.get_world_size() and dist.group.WORLD is not None:
        groups[tuple(range(mesh.ndim))] = dist.group.WORLD
    return MeshPosition(tuple(mesh.shape), tuple(mesh.get_coordinate() or ()), groups)
