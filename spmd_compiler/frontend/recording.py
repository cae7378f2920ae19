"""Calls a model on an executor that stands in for all ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from spmd_compiler import ir
from spmd_compiler.cost.timing import local_bytes
from spmd_compiler.eager.calls import Call
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.executors.dry_run import RecordingTeam
from spmd_compiler.frontend import graphs
from spmd_compiler.frontend.boundary import Boundary, longest_dims
from spmd_compiler.frontend.capture import modules_used_by
from spmd_compiler.frontend.inputs import check_shard
from spmd_compiler.sharding.chunk_layouts import NO_DIM, edge_layout
from spmd_compiler.torch_private import dynamo, modules, patches, subclasses, tracing


def recorded(team: RecordingTeam, model: Callable[..., Any], dtensors: bool) -> Callable[..., Any]:
    """As `spmd_compiler.compile` would. With `dtensors`, the inputs that are as large as the main one are split."""
    traced = graphs.through_dynamo(model)
    roots = [model] if isinstance(model, torch.nn.Module) else modules_used_by(model)

    def run(*args: Any) -> Any:
        boundary, op_by_op = Boundary((args, {}), roots), subclasses.dynamo_is_off()
        weights = {tracing.storage_id(x): x for root in boundary.roots for x in root.parameters()}
        team.weight_storages = set(weights)
        trained = [x for x in weights.values() if x.requires_grad and torch.is_grad_enabled()]
        team.trained_bytes = sum(x.nbytes for x in trained)
        team.trained_bytes_per_rank = sum(local_bytes(ir.type_of(x), team.placed.get(x, ())) for x in trained)
        tables = (modules.tensor_tables(module)[0] for module in boundary.modules)
        slots = ((table, name, x) for table in tables for name, x in table.items() if x is not None)
        boundary.split_parameters = [(table, name) for table, name, x in slots if x in team.placed]
        call = Call(team, has_dtensors=dtensors)
        if dtensors and boundary.main is not None:
            _place(team, boundary.main, boundary.tensors)
        with (
            dynamo.allowing_graph_breaks(),
            patches.with_own_recompile_limits(),
            dynamo.noting_graph_breaks(team.breaks),
        ):
            outputs = boundary.run(call, model if op_by_op else traced, op_by_op)
        if team.input_layout is None and (main := boundary.main) is not None:
            base = call.main
            team.input_shape = tuple(main.shape)
            team.input_layout = (base.cut or base.part.layout) if base else team.placed.get(main)
        return outputs

    return run


def _place(team: RecordingTeam, main: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
    check_shard(main.shape, shard := team.options.shard)
    dims = [dim % main.ndim for dim in shard] if shard else longest_dims(main.shape, len(team.mesh))
    for x in inputs:
        if x.ndim == main.ndim and x not in team.placed and not isinstance(x, Sharded):
            own = [dim if x.shape[dim] == main.shape[dim] else NO_DIM for dim in dims]
            team.placed[x] = edge_layout(x.shape, own, team.mesh)
