"""Calls a model on a dry-run or simulated executor, through the same front end as on real ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler.eager.builtin_type import redirect_type
from spmd_compiler.eager.calls import Call
from spmd_compiler.eager.structures import modules_used_by
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.errors import GraphBreak
from spmd_compiler.executors.dry_run import DryRunExecutor
from spmd_compiler.frontend.boundary import Boundary, dims_to_shard
from spmd_compiler.frontend.capture import through_dynamo
from spmd_compiler.frontend.gathering import GatheringGraph
from spmd_compiler.frontend.inputs import check_shard
from spmd_compiler.frontend.obstacles import obstacle_to_compiling
from spmd_compiler.sharding.chunk_layouts import NO_DIM, chunk_layout
from spmd_compiler.torch_private import dynamo, modules, patches, subclasses


def recorded_as_one_graph(
    executor: DryRunExecutor, model: Callable[..., Any], captures_values: bool = False
) -> Callable[..., Any]:
    """Wrap `model` as `torch.compile(backend="spmd")` does. The result raises `GraphBreak` unless it is one graph.

    Dynamo keeps `item` and `nonzero` in a graph only under `fullgraph=True`. `captures_values` asks for that.
    """

    def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        values = map(dynamo.traced_value, module.graph.nodes)
        if not captures_values and any(map(subclasses.depends_on_data, values)):
            raise GraphBreak("The model reads tensor values, and Dynamo breaks the graph there.")
        if obstacle := obstacle_to_compiling(module):
            raise GraphBreak(f"The model {obstacle}.")
        graph = GatheringGraph(module, examples, executor)
        if graph.roles.main is not None:
            check_shard(examples[graph.roles.main].shape, executor.options.shard)
        return graph.compile(examples)

    traced = through_dynamo(model, fullgraph=True, backend=backend)

    def run(*args: Any) -> Any:
        with dynamo.naming_graph_breaks():
            return traced(*args)

    return run


def recorded(executor: DryRunExecutor, model: Callable[..., Any], dtensors: bool) -> Callable[..., Any]:
    """Wrap `model` as `spmd_compiler.compile` does. With `dtensors`, its inputs arrive sharded, as DTensors would."""
    traced = through_dynamo(model, dynamic=bool(executor.options.dynamic))
    roots = [model] if isinstance(model, torch.nn.Module) else modules_used_by(model)
    redirect_type([model], set())

    def run(*args: Any) -> Any:
        boundary, op_by_op = Boundary((args, {}), roots, model), subclasses.dynamo_is_off()
        _note_weights(executor, boundary)
        call, main = Call(executor, has_dtensors=dtensors), boundary.main
        if dtensors and main is not None:
            _place_inputs(executor, main, boundary.tensors)
        weights = [x for root in boundary.roots for x in (*root.parameters(), *root.buffers())]
        executor.begin_call(weights, boundary.tensors)
        with (
            dynamo.allowing_graph_breaks(),
            patches.with_own_dynamo_settings(),
            dynamo.recording_graph_breaks(executor.breaks),
        ):
            outputs = boundary.run(call, model if op_by_op else traced, op_by_op)
        if executor.input_layout is None and main is not None:
            executor.input_shape = tuple(main.shape)
            executor.input_layout = (call.main.cut or call.main.part.layout) if call.main else executor.placed.get(main)
        return outputs

    return run


def _note_weights(executor: DryRunExecutor, boundary: Boundary) -> None:
    """Tell the boundary which parameters stand for DTensors."""
    for module in boundary.modules:
        table = modules.tensor_tables(module)[0]
        boundary.split_parameters += [
            (table, name) for name, x in table.items() if x is not None and x in executor.placed
        ]


def _place_inputs(executor: DryRunExecutor, main: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
    """Shard the main input, and any other input along those of its dimensions that have the same size."""
    dims = dims_to_shard(main.shape, executor.options.shard, executor.mesh)
    for x in inputs:
        if x.ndim == main.ndim and x not in executor.placed and not isinstance(x, Sharded):
            own = [dim if x.shape[dim] == main.shape[dim] else NO_DIM for dim in dims]
            executor.placed[x] = chunk_layout(x.shape, own, executor.mesh)
