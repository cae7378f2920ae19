"""The dry-run executor: one process stands in for all ranks, and records the programs that they would run.

Its "local" tensors have the global shape, and are usually fakes. It computes with torch's own ops.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.utils.weak import WeakTensorKeyDictionary

from spmd_compiler import ir
from spmd_compiler.cost.footprints import footprint
from spmd_compiler.eager import op_programs, tensor
from spmd_compiler.eager.executor import CompiledGraph, Executor, MeshExecutor
from spmd_compiler.eager.op_programs import OpProgram
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.values import Geometry, LocalShard
from spmd_compiler.ir.fallbacks import Fallback
from spmd_compiler.options.parse import Options
from spmd_compiler.planner.graph_plan import GraphPlan, Place
from spmd_compiler.planner.joint_graphs import joint_graph_of
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.planner.search import Split
from spmd_compiler.sharding.chunk_layouts import chunk_dims, chunk_layout
from spmd_compiler.sharding.placements import Layout, split_dims
from spmd_compiler.torch_private import subclasses, tracing


@dataclass(eq=False)
class GraphRun:
    """The record of one graph, with its forward and its backward."""

    planner: Planner
    split: Split
    program: ir.Program
    place: Place


@dataclass(eq=False)
class OpRun:
    """The record of one op that ran outside any graph."""

    op: OpProgram
    line: str
    backward: bool
    weights: dict[int, int]  # the bytes of the replicated weights that it reads, by storage
    results: list[weakref.ref[torch.Tensor]]
    kept: list[bool] = field(default_factory=list)  # whether each result outlives the forward


class CallRecorded(Exception):
    """Ends a dry run at a graph that gathers. That graph is the whole call, so running it would tell nothing more."""


class DryRunExecutor(Executor):
    """Records a call. There are no DTensors here: a plain tensor that is listed in `placed` stands for one."""

    def __init__(self, options: Options) -> None:
        super().__init__(options, math.prod(options.mesh_shape(2)))
        self.runs: list[GraphRun | OpRun] = []
        self.fallbacks: list[Fallback] = []  # of the ops that cannot be planned, and so are not in `runs`
        self.placed = WeakTensorKeyDictionary()  # the layout of each tensor that stands for a DTensor
        self.weight_storages: set[int] = set()
        self.breaks: list[Any] = []  # for each graph break, the user's frames and the cause
        self.trained_bytes = self.trained_bytes_per_rank = 0
        self.input_shape: tuple[int, ...] = ()  # of the main input
        self.input_layout: Layout | None = None

    @property
    def only_graph(self) -> GraphRun | None:
        """The graph that is the whole call, if the call was recorded as one graph."""
        first = self.runs[0]
        return first if isinstance(first, GraphRun) and first.place.gathers else None

    def make_mesh_executor(self, mesh: tuple[int, ...]) -> MeshExecutor:
        return DryRunMeshExecutor(self, mesh)

    def adopt(self, x: torch.Tensor) -> torch.Tensor:
        return tensor.from_local_shard(x, self.on_mesh(self.mesh), self.placed[x]) if x in self.placed else x

    def export(self, x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, Sharded):
            return x
        dims = chunk_dims(x.ranks.read(x.value).layout)
        local = tensor.to_local_shard(x, x.ranks, chunk_layout(x.shape, dims, x.ranks.mesh), agree=True)
        self.placed[local] = chunk_layout(x.shape, dims, self.mesh)
        return local

    def export_state(self, x: Any) -> torch.Tensor:
        x.ranks.share(x.value, agree=True)
        return x

    def export_like(self, x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        ranks = self.on_mesh(self.mesh)
        return tensor.to_local_shard(x, ranks, self.placed.get(like, ranks.whole), agree=True)

    def end_forward(self) -> None:
        """Note which results of single ops are still alive, and so count towards the backward's memory."""
        for run in self.runs:
            if isinstance(run, OpRun):
                run.kept = [result() is not None for result in run.results]


class DryRunMeshExecutor(MeshExecutor):
    executor: DryRunExecutor

    def held_shape(self, geometry: Geometry, layout: Layout) -> tuple[int, ...]:
        return geometry.shape

    def report(self, fallbacks: list[Fallback], op: OpProgram | None = None) -> None:
        if op is None:
            self.executor.fallbacks += fallbacks

    def execute(self, op: OpProgram, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        results = self.compute(op, tensors)
        weights = {
            tracing.storage_id(x): x.nbytes
            for x, layout in zip(tensors, op.request.layouts)
            if not split_dims(layout) and tracing.storage_id(x) in self.executor.weight_storages
        }
        backward = subclasses.backward_number() >= 0
        self.executor.runs.append(OpRun(op, ir.current_line(), backward, weights, [weakref.ref(x) for x in results]))
        return results

    def compute(self, op: OpProgram, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Compute the outputs of `op` at their global shapes."""
        signature = op.request.signature
        given = [x.clone() if at in signature.written else x for at, x in enumerate(tensors)]
        if signature.call.op.is_view and not op.is_conversion:
            geometry = signature.inputs[0]  # a view may need the strides that one process would have
            given = [x if x.stride() == geometry.strides else x.contiguous() for x in given]
        return [x.detach() for x in op_programs.outputs_of(signature, given)]

    def compile(self, plan: GraphPlan, args: Sequence[Any], parts: dict[int, LocalShard]) -> CompiledGraph:
        def stop(*_: Any) -> None:
            raise CallRecorded

        with plan.compiling():
            joint = joint_graph_of(plan.module, plan.examples, plan.options)
        compiled = self.recorded(self.planned(plan, joint), stop if plan.place.gathers else plan.module)
        return compiled._replace(node_of=lambda *_: None)

    def planned(self, plan: GraphPlan, joint: fx.GraphModule) -> GraphRun:
        """Run the passes on the joint graph of `plan`."""
        planner = Planner(joint, plan.roles, plan.options)
        split = plan.split or planner.choose_split(plan.mesh)
        return GraphRun(planner, split, planner.run(split), plan.place)

    def recorded(self, run: GraphRun, function: Callable[..., Any]) -> CompiledGraph:
        """Wrap `function` so that each call records `run`, unless a checkpoint repeats it in the backward."""

        def call(*args: Any) -> Any:
            if subclasses.backward_number() < 0:
                self.executor.runs.append(run)
            return function(*args)

        return CompiledGraph(call, footprint(run.program) if run.planner.options.shares_budget else None)
