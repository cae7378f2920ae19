"""Sharded factories inside loss modules: given a sharded tensor, `torch.zeros(y.shape)` is sharded too, as in a call.

That is how libraries make one-hot labels. Other code outside a call keeps its plain tensors, since one rank may run it
alone, or fill them with collectives of its own.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler import ir
from spmd_compiler.eager.calls import current_call
from spmd_compiler.eager.executor import MeshExecutor
from spmd_compiler.eager.factories import FILLS, SplitFactories
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.outside import dtensor
from spmd_compiler.outside.dtensor import ShardedDTensor
from spmd_compiler.torch_private.dtensor import skip_dynamo_frame


class _DTensorFactories(SplitFactories):
    def __init__(self, ranks: MeshExecutor, mesh: DeviceMesh) -> None:
        super().__init__(ranks)
        self.mesh = mesh

    @skip_dynamo_frame
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_outside = function in FILLS and not torch.compiler.is_compiling() and current_call() is None
        if not (is_outside and ir.is_users_file(sys._getframe(1).f_code.co_filename)):
            return function(*args, **kwargs or {})
        made = super().__torch_function__(function, types, args, kwargs)
        return dtensor.to_dtensor(made, self.mesh) if isinstance(made, Sharded) else made


@skip_dynamo_frame
def call_loss(loss: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    split = [x for x in (*args, *kwargs.values()) if isinstance(x, ShardedDTensor) and dtensor.is_split(x)]
    if not split or current_call() is not None:
        return loss(*args, **kwargs)
    mesh = split[0].device_mesh
    ranks = dtensor.ranks_of(split[0]).executor.outside.on_mesh(tuple(mesh.shape))
    ranks.remember(tuple(split[0].shape), dtensor.layout_of(split[0]))
    with _DTensorFactories(ranks, mesh):
        return loss(*args, **kwargs)
