"""Lets simulated ranks take and return our DTensors, so that code outside a compiled call can be tested."""

import math
from unittest import mock

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from spmd_compiler.eager import tensor
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.executors.simulated import SimulatedExecutor
from spmd_compiler.outside import calls, dtensor, special_functions
from spmd_compiler.outside.dtensor import ShardedDTensor
from spmd_compiler.plans import weight_layouts
from spmd_compiler.runtime.dtensors import split_dims_of
from spmd_compiler.sharding.chunk_layouts import NO_DIM, chunk_layout
from spmd_compiler.torch_private import subclasses
from spmd_compiler.torch_private.dtensor import local_of


class DTensorExecutor(SimulatedExecutor):
    """Returns DTensors, as real ranks do. The local tensor of each is in fact the global one."""

    @property
    def device_mesh(self):
        return DeviceMesh("cpu", torch.arange(math.prod(self.mesh)).view(self.mesh), _init_backend=False, _rank=0)

    def adopt(self, x):
        if type(x) is DTensor:  # autograd's sum of two gradients
            ranks = self.on_mesh(self.mesh)
            return tensor.from_local_shard(local_of(x), ranks, chunk_layout(x.shape, split_dims_of(x), self.mesh))
        if not isinstance(x, ShardedDTensor):
            return super().adopt(x)
        with subclasses.without_subclass_functions():
            return dtensor.enter(x, self.on_mesh(self.mesh))

    def export(self, x):
        if isinstance(x, ShardedDTensor):
            return x
        if isinstance(x := self.adopt(x), Sharded):
            return dtensor.to_dtensor(x, self.device_mesh)
        return dtensor.from_plain(x, self.on_mesh(self.mesh), self.device_mesh)

    export_state = export

    def after_use(self, theirs, ours, writes):
        if is_ours := isinstance(theirs, ShardedDTensor):
            dtensor.after_use(theirs, ours, writes)
        return is_ours

    def place(self, x, shard):
        """Turn an argument into a DTensor that is sharded along the dimensions `shard`, if it has those."""
        dims = [x.ndim + dim for dim in shard or range(-len(self.mesh), 0)]
        if min(dims) < 0:
            return x
        layout, ranks = chunk_layout(x.shape, dims, self.mesh), self.on_mesh(self.mesh)
        return self.export(dtensor.redistributed(x, ranks, layout))

    def shard_weights(self, module, inputs, options):
        """Replace the module's weights by DTensors, as `spmd_compiler.shard_weights` does."""
        for x, dims in weight_layouts.choose(module, inputs, options)[1]:
            names = [name for name, each in module.state_dict(keep_vars=True).items() if each is x]
            if names and (isinstance(x, torch.nn.Parameter) or set(dims) != {NO_DIM}):
                layout = chunk_layout(x.shape, dims, self.mesh)
                new = self.export(tensor.from_local_shard(x.detach(), self.on_mesh(self.mesh), layout))
                new = torch.nn.Parameter(new) if isinstance(x, torch.nn.Parameter) else new
                self.placed[new] = layout
                owner, _, name = names[0].rpartition(".")
                setattr(module.get_submodule(owner), name, new)


def viewing_by_alias():
    """Replace the one view that DTensor itself takes, of a leaf. It would expect the local tensor to be a shard."""

    def view_as(_, x, other):
        return special_functions.view_as(lambda x, _: torch.ops.aten.alias(x), x, other)

    return mock.patch.dict(calls.SPECIAL_FUNCTIONS, {torch.Tensor.view_as: view_as})


def full_tensor(x):
    """Gather a result of simulated ranks into a plain tensor."""
    if isinstance(x, ShardedDTensor):
        return x.full_tensor()
    return tensor.whole(x) if isinstance(x, Sharded) else x
