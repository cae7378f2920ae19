"""How `shard_weights` divides a model's tensors. It is found from a call on fakes, with any number of graphs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard

from spmd_compiler.eager.executor import CompiledGraph, MeshExecutor
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.values import LocalShard
from spmd_compiler.errors import SpmdError
from spmd_compiler.executors.dry_run import DryRunExecutor, DryRunMeshExecutor
from spmd_compiler.frontend.recording import recorded
from spmd_compiler.options.parse import Options
from spmd_compiler.passes.shard_weights import by_size, wanted_dims
from spmd_compiler.planner.graph_plan import GraphPlan
from spmd_compiler.planner.joint_graphs import joint_graph_of
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.plans import stand_ins
from spmd_compiler.sharding.chunk_layouts import NO_DIM, chunk_layout
from spmd_compiler.torch_private import autograd, modules, subclasses, tracing

Choice = list[tuple[torch.Tensor, list[int]]]  # each tensor with the dimension that each mesh axis splits, or NO_DIM


class _ProbingExecutor(DryRunExecutor):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.parameters: dict[int, torch.Tensor] = {}  # their stand-ins, by storage
        self.chosen: dict[int, list[int]] = {}  # by the id of a stand-in

    def parameter_behind(self, x: Any) -> torch.Tensor | None:
        is_plain = isinstance(x, torch.Tensor) and not isinstance(x, Sharded)
        return self.parameters.get(tracing.storage_id(x)) if is_plain else None

    def note(self, x: torch.Tensor, dims: list[int]) -> None:
        """Record the dimensions wanted of a weight. Those of a view, as after a graph break, count for its base."""
        if (base := self.parameter_behind(x)) is not None and base is not x:
            by_stride = {stride: dim for dim, stride in enumerate(base.stride()) if base.shape[dim] > 1}
            x, dims = base, [NO_DIM if dim == NO_DIM else by_stride.get(x.stride(dim), NO_DIM) for dim in dims]
        earlier = self.chosen.get(id(x), [])
        if len(earlier) != len(dims) or set(earlier) == {NO_DIM}:
            self.chosen[id(x)] = dims

    def make_mesh_executor(self, mesh: tuple[int, ...]) -> MeshExecutor:
        return _ProbingMeshExecutor(self, mesh)


class _ProbingMeshExecutor(DryRunMeshExecutor):
    executor: _ProbingExecutor

    def compile(self, plan: GraphPlan, args: Sequence[Any], parts: dict[int, LocalShard]) -> CompiledGraph:
        with plan.compiling():
            joint = joint_graph_of(plan.module, plan.examples, plan.options)
        views = {
            at for at, x in enumerate(args) if at != plan.roles.main and self.executor.parameter_behind(x) is not None
        }
        roles = dataclasses.replace(plan.roles, weights=plan.roles.weights | views)
        assert plan.split is not None
        program = Planner(joint, roles, plan.options).run(plan.split, "find_reaches")
        chosen = {autograd.input_index(node): dims for node, dims in wanted_dims(program).items()}

        def call(*given: Any) -> Any:  # one graph may serve many layers
            for at, dims in chosen.items():
                self.executor.note(given[at], dims)  # type: ignore[index]
            return plan.module(*given)

        return CompiledGraph(call, node_of=lambda *_: None)


def place_dtensors(executor: DryRunExecutor, stand_in_for: Mapping[int, torch.Tensor], tensors: Sequence[Any]) -> None:
    """Give the stand-ins of DTensors the layouts of those."""
    for x in tensors:
        if isinstance(x, DTensor) and any(isinstance(each, Shard) for each in x.placements):
            if len(x.placements) != len(executor.mesh):
                raise SpmdError(
                    f"A DTensor is placed {x.placements}, which does not suit mesh={executor.mesh}. Pass its mesh."
                )
            dims = [each.dim % x.ndim if isinstance(each, Shard) else NO_DIM for each in x.placements]
            executor.placed[stand_in_for[id(x)]] = chunk_layout(x.shape, dims, executor.mesh)


def choose(model: Callable[..., Any], inputs: Sequence[Any], options: Options) -> tuple[tuple[int, ...], Choice]:
    """Choose the mesh, and the sharded dimensions of each of the model's tensors that is no DTensor yet."""
    executor = _ProbingExecutor(
        dataclasses.replace(options, sharded_io=False, sharded_weights=False, memory_budget=None)
    )
    holdings = stand_ins.Holdings(model, inputs)
    with (
        stand_ins.disposable(model, inputs, fakes=True) as (given, fakes),
        stand_ins.restoring_variables([model, *holdings.modules]),
        modules.without_hooks(holdings.modules) as has_hooks,
    ):
        place_dtensors(executor, fakes, list(holdings.in_use().values()))
        parameters = (x for x in fakes.values() if isinstance(x, torch.nn.Parameter))
        executor.parameters = {tracing.storage_id(x): x for x in parameters}
        try:
            recorded(executor, model, options.sharded_io)(*given)
        except Exception as error:  # what comes after a read of values, or needs a hook, is divided by size alone
            if not (subclasses.lacks_values(error) or (has_hooks and not isinstance(error, SpmdError))):
                raise
    found = []
    for key, x in holdings.state.items():
        wanted = executor.chosen.get(id(fakes[key]), [])
        dims = wanted if len(wanted) == len(executor.mesh) else [NO_DIM] * len(executor.mesh)
        if not isinstance(x, DTensor):
            found.append((x, by_size(x.shape, executor.mesh, dims) if isinstance(x, torch.nn.Parameter) else dims))
    return executor.mesh, found


def wrap(executor: DryRunExecutor, model: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """`recorded`, after `shard_weights` if the options ask for that."""
    run, is_due = recorded(executor, model, options.sharded_io), options.sharded_weights

    def call(*args: Any) -> Any:
        nonlocal is_due
        if is_due:
            executor.mesh, choice = choose(model, args, options)
            executor.options = dataclasses.replace(executor.options, mesh=executor.mesh, only_counts_ranks=False)
            is_due = False
            for x, dims in choice:
                if set(dims) != {NO_DIM}:
                    executor.placed[x] = chunk_layout(x.shape, dims, executor.mesh)
        return run(*args)

    return call
