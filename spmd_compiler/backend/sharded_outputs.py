"""Keeps a graph's outputs in shards, and hands them to the caller as DTensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler import ir, torch_private
from spmd_compiler.errors import SpmdError
from spmd_compiler.local import edge_markers
from spmd_compiler.local.memory_order import dim_order
from spmd_compiler.options.parse import Options
from spmd_compiler.planner import pipeline
from spmd_compiler.planner.capture import joint_graph_of
from spmd_compiler.planner.inputs import InputRoles
from spmd_compiler.runtime.dtensors import put_together
from spmd_compiler.runtime.process_groups import MeshPosition
from spmd_compiler.sharding import chunk_layouts
from spmd_compiler.sharding.placements import local_shape


@dataclass
class ShardedOutputs:
    dims: list[list[int]]  # for each output, what each mesh axis splits
    mesh: DeviceMesh | None = None
    likes: dict[int, torch.Tensor] = field(default_factory=dict)  # meta tensors of the sharded ones' global shapes

    @classmethod
    def mark(
        cls,
        module: fx.GraphModule,
        examples: Sequence[Any],
        roles: InputRoles,
        options: Options,
        position: MeshPosition,
        enabled: bool,
    ) -> ShardedOutputs:
        """Autograd must know each output's local shape, so the forward is planned once beforehand."""
        graph, nodes = module.graph, ir.outputs_of(module.graph)
        if not enabled:
            return cls([[] for _ in nodes])
        _refuse_changed_inputs(graph)
        assert isinstance(options.mesh, DeviceMesh)
        with torch.no_grad():
            joint = joint_graph_of(torch_private.copy_module(module), examples, options)
        planned = pipeline.output_values(joint, roles, position.shape, options)
        outputs, markers = cls([[] for _ in nodes], options.mesh), {}
        for number, value in planned.items():
            dims, shape = chunk_layouts.edge_dims(ir.settled_layout_of(value)), ir.type_of(value).shape
            if chunk_layouts.split_axes(dims):
                local = local_shape(shape, chunk_layouts.edge_layout(shape, dims, position.shape), position.coordinate)
                order = dim_order(ir.value_of(value))
                if nodes[number] not in markers:
                    with graph.inserting_before(graph.output_node()):
                        markers[nodes[number]] = graph.call_function(
                            edge_markers.to_local, (nodes[number], local, order, dims)
                        )
                with torch_private.real_tensors():
                    outputs.dims[number], outputs.likes[number] = (
                        dims,
                        torch.empty_permuted(shape, order, device="meta"),
                    )
        graph.output_node().args = (tuple(markers.get(node, node) for node in nodes),)
        module.recompile()
        return outputs

    @property
    def axes(self) -> list[tuple[int, ...]]:
        return [chunk_layouts.split_axes(dims) for dims in self.dims]

    def wrap(self, values: Any) -> Any:
        if self.mesh is None:
            return values
        return [
            put_together(value, self.mesh, self.dims[number], self.likes[number]) if number in self.likes else value
            for number, value in enumerate(values)
        ]


def _refuse_changed_inputs(graph: fx.Graph) -> None:
    for marker in graph.find_nodes(op="call_function", target=edge_markers.to_global):
        if torch_private.was_written(torch_private.traced_value(marker)):
            raise SpmdError(
                "The model changes a DTensor input in place, which is not supported. Have it clone the input first."
            )
