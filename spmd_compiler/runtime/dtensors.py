"""Converts between DTensors and the local tensors that compiled graphs take."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from spmd_compiler.errors import SpmdError
from spmd_compiler.options.parse import parse_options
from spmd_compiler.runtime import process_groups
from spmd_compiler.runtime.stand_ins import pass_on_data
from spmd_compiler.runtime.world import is_distributed, join_world
from spmd_compiler.sharding.chunk_layouts import NO_DIM, chunk_slices
from spmd_compiler.torch_private import distributed, subclasses
from spmd_compiler.torch_private.dtensor import set_dtensor_data
from spmd_compiler.torch_private.modules import tensor_tables


def split_dims(ndim: int, axes: int, placements: Sequence[Placement]) -> tuple[int, ...]:
    if len(placements) != axes:
        raise SpmdError(f"The mesh has {axes} axes, but there are {len(placements)} placements. Give one for each.")
    dims = []
    for placement in placements:
        if type(placement) is Shard and -ndim <= placement.dim < ndim and placement.dim % ndim not in dims:
            dims.append(placement.dim % ndim)
        elif isinstance(placement, Replicate):
            dims.append(NO_DIM)
        else:
            raise SpmdError(
                f"The placements {tuple(placements)} are not supported for a tensor with {ndim} dimensions. Give each "
                "mesh axis Replicate(), or Shard(dim) with a dimension that no other axis splits."
            )
    return tuple(dims)


def are_supported(ndim: int, mesh: DeviceMesh, placements: Sequence[Placement]) -> bool:
    try:
        split_dims(ndim, mesh.ndim, placements)
    except SpmdError:
        return False
    return True


def local_slices(
    shape: Sequence[int], mesh: DeviceMesh | Sequence[int] | int | None, placements: Sequence[Placement]
) -> tuple[slice, ...]:
    """Return the index of this rank's shard of a tensor, with one slice for each dimension of its global `shape`.

    Shards are those of `torch.chunk` and DTensor. An empty one starts at the dimension's size. `mesh` may also be a
    shape, or None for all ranks. A lone process gets the whole tensor.
    """
    if isinstance(mesh, DeviceMesh):
        if (coordinate := mesh.get_coordinate()) is None:
            raise SpmdError(
                "This rank is not in the mesh, so it holds no part. Call local_slices only on the mesh's ranks."
            )
        return chunk_slices(shape, split_dims(len(shape), mesh.ndim, placements), mesh.shape, coordinate)
    options = parse_options({"mesh": mesh})
    if not is_distributed():
        split_dims(len(shape), len(placements) if mesh is None else len(options.mesh_shape(1)), placements)
        return chunk_slices(shape, (), (), ())
    sizes = options.mesh_shape(join_world().group.size())
    process_groups.check_rank_count(options)
    dims = split_dims(len(shape), len(sizes), placements)
    return chunk_slices(shape, dims, sizes, process_groups.coordinate_in(options, sizes))


class _ToLocal(torch.autograd.Function):
    """Replaces `to_local`, which hides a later write from autograd, and in torch 2.11 drops a second derivative."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> torch.Tensor:
        # For a missing gradient, DTensor's own functions would get plain zeros, and fail on them.
        ctx.set_materialize_grads(isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction))
        ctx.place = tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride()
        ctx.is_leaf, local = tensor.is_leaf, distributed.waited(tensor.to_local().detach())
        return subclasses.with_version_of(tensor, local) if type(tensor) is DTensor else local

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> DTensor | None:
        mesh, placements, shape, strides = ctx.place
        if grad is None:
            return None
        grad = grad.clone() if ctx.is_leaf else grad  # autograd may hand it to two, and cannot see that in a DTensor
        if all(placement.is_replicate() for placement in placements):
            strides = grad.stride()  # autograd must see them, to give a weight's gradient the weight's strides
        return DTensor.from_local(grad, mesh, placements, shape=shape, stride=strides)


def take_apart(tensor: DTensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    """Return the local tensor, and the dimension that each mesh axis shards."""
    if any(placement.is_partial() for placement in tensor.placements):
        tensor = tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])
    local, slices = _ToLocal.apply(tensor), local_slices(tensor.shape, tensor.device_mesh, tensor.placements)
    if tuple(local.shape) != (expected := tuple(each.stop - each.start for each in slices)):
        raise SpmdError(
            f"A DTensor of shape {tuple(tensor.shape)}, placed {tensor.placements}, has a local shape of "
            f"{tuple(local.shape)}, not {expected}. Cut it with spmd_compiler.local_slices, and pass shape= and "
            "stride= to DTensor.from_local."
        )
    return local, split_dims_of(tensor)


def split_dims_of(tensor: DTensor) -> tuple[int, ...]:
    return split_dims(tensor.ndim, tensor.device_mesh.ndim, tensor.placements)


def placements_of(dims: Sequence[int]) -> list[Placement]:
    return [Replicate() if dim == NO_DIM else Shard(dim) for dim in dims]


def put_together(
    local: torch.Tensor, mesh: DeviceMesh, dims: Sequence[int], shape: Sequence[int], strides: tuple[int, ...]
) -> DTensor:
    return DTensor.from_local(local, mesh, placements_of(dims), shape=torch.Size(shape), stride=strides)


def check_meshes(mesh: DeviceMesh | None, option: object, of_inputs: Sequence[DeviceMesh]) -> None:
    if any(other != mesh for other in of_inputs):
        raise SpmdError(
            f"The DTensor inputs lie on {list(dict.fromkeys(of_inputs))}, but the model runs on {mesh}. "
            "Put all on one mesh."
        )
    if mesh is not None and isinstance(option, tuple) and option != tuple(mesh.shape):
        raise SpmdError(f"mesh={option} is not the shape of the DTensors' mesh, {mesh}. Leave the option out.")


@dataclass(frozen=True)
class Slot:
    """Where a module keeps a parameter or buffer."""

    table: dict[str, Any]
    name: str
    tensor: DTensor

    @property
    def is_split(self) -> bool:
        return not _is_replicated(self.tensor)


def distributed_state(modules: Sequence[torch.nn.Module]) -> list[Slot]:
    """Find the weights that are DTensors, apart from FSDP2's, which its own hooks make plain.

    A sharded buffer is left out too. It is data, which an earlier call has left on the module.
    """
    slots = []
    of_fsdp = {id(each) for module in modules if isinstance(module, FSDPModule) for each in module.modules()}
    for module in modules:
        parameters, buffers = tensor_tables(module)
        if id(module) not in of_fsdp:
            slots += [Slot(parameters, name, x) for name, x in parameters.items() if isinstance(x, DTensor)]
        slots += [Slot(buffers, name, x) for name, x in buffers.items() if isinstance(x, DTensor) and _is_replicated(x)]
    return slots


def _is_replicated(x: DTensor) -> bool:
    return all(placement.is_replicate() for placement in x.placements)


def _set_data(slot: Slot, stand_in: torch.Tensor) -> None:
    x = slot.tensor
    if stand_in.requires_grad and (x.shape, x.dtype) != (stand_in.shape, stand_in.dtype):
        raise SpmdError(
            f"The model gives its {slot.name!r}, a DTensor, `.data` of another shape or type, so its gradient would be "
            "wrong. Do that before the call, or before shard_weights."
        )
    data = DTensor.from_local(stand_in.detach(), x.device_mesh, x.placements)
    if type(x) is DTensor:
        set_dtensor_data(x, data)
    else:
        x.data = data
    pass_on_data(x, stand_in)


@contextlib.contextmanager
def unwrapped(state: Sequence[Slot]) -> Iterator[None]:
    """Replace each replicated DTensor by its local tensor for a while. Gradients still flow to the DTensor."""
    for slot in state:
        if any(placement.is_partial() for placement in slot.tensor.placements):
            raise SpmdError(
                f"The model's {slot.name!r} is placed {slot.tensor.placements}, but a weight cannot be a pending sum. "
                "Redistribute it to Replicate or Shard."
            )
    state = [slot for slot in state if not slot.is_split]
    stand_ins = {key: _ToLocal.apply(x) for key, x in {id(slot.tensor): slot.tensor for slot in state}.items()}
    memory = {key: x.detach() for key, x in stand_ins.items()}
    for slot in state:
        slot.table[slot.name] = stand_ins[id(slot.tensor)]
    try:
        yield
    finally:
        assigned = []
        for slot in state:
            current = slot.table[slot.name]
            if current is stand_ins[id(slot.tensor)]:
                slot.table[slot.name] = slot.tensor
                if not (current.is_meta or current.is_set_to(memory[id(slot.tensor)])):  # it was given other `.data`
                    assigned.append((slot, current))
            elif type(current) is torch.Tensor:  # the forward assigned a new buffer
                slot.table[slot.name] = DTensor.from_local(current, slot.tensor.device_mesh, slot.tensor.placements)
        for slot, stand_in in assigned:
            _set_data(slot, stand_in)
