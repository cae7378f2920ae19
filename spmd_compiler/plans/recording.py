"""Ranks that one process stands in for. It holds whole tensors, or fakes, and notes what the ranks would run."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from spmd_compiler import ir
from spmd_compiler.cost.footprints import footprint
from spmd_compiler.cost.timing import local_bytes
from spmd_compiler.eager import graphs, op_programs, tensor
from spmd_compiler.eager.boundary import Boundary, chunked_part, longest_dims
from spmd_compiler.eager.graph_plans import GraphPlan, Place
from spmd_compiler.eager.op_programs import OpProgram
from spmd_compiler.eager.ranks import CompiledGraph, Ranks, Team
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.values import Geometry, Part
from spmd_compiler.ir.fallbacks import Fallback
from spmd_compiler.options.parse import Options
from spmd_compiler.planner.capture import joint_graph_of, modules_used_by
from spmd_compiler.planner.inputs import check_shard
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.planner.search import Split
from spmd_compiler.sharding.chunk_layouts import WHOLE, edge_layout
from spmd_compiler.sharding.placements import Layout, split_dims
from spmd_compiler.torch_private import autograd, dynamo, modules, patches, subclasses, tracing


@dataclass(eq=False)
class GraphRun:
    planner: Planner
    split: Split
    program: ir.Program
    place: Place


@dataclass(eq=False)
class OpRun:
    op: OpProgram
    line: str
    backward: bool
    weights: dict[int, int]  # bytes, by storage
    results: list[weakref.ref[torch.Tensor]]
    kept: list[bool] = field(default_factory=list)  # whether each result outlives the forward


class RecordingTeam(Team):
    """A tensor in `placed` stands for a DTensor."""

    def __init__(self, options: Options) -> None:
        super().__init__(options, math.prod(options.mesh_shape(2)))
        self.runs: list[GraphRun | OpRun] = []
        self.fallbacks: list[Fallback] = []  # of the ops that have no program
        self.placed = WeakTensorKeyDictionary()
        self.weight_storages: set[int] = set()
        self.breaks: list[Any] = []  # the user's frames, and the cause
        self.trained_bytes = self.trained_bytes_per_rank = 0
        self.input_shape: tuple[int, ...] = ()
        self.input_layout: Layout | None = None

    def make_ranks(self, mesh: tuple[int, ...]) -> Ranks:
        return RecordingRanks(self, mesh)

    def adopt(self, x: torch.Tensor) -> torch.Tensor:
        return tensor.from_part(x, self.ranks_on(self.mesh), self.placed[x]) if x in self.placed else x

    def export(self, x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, Sharded):
            return x
        held, dims = chunked_part(x)
        self.placed[held] = edge_layout(x.shape, dims, self.mesh)
        return held

    def export_state(self, x: Any) -> torch.Tensor:
        x.ranks.share(x.value, agree=True)
        return x

    def export_like(self, x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        ranks = self.ranks_on(self.mesh)
        return tensor.to_part(x, ranks, self.placed.get(like, ranks.whole), agree=True)

    def wrap(self, model: Callable[..., Any], dtensors: bool) -> Callable[..., Any]:
        """As `spmd_compiler.compile` would. With `dtensors`, the inputs that are as large as the main one are split."""
        traced = graphs.through_dynamo(model)
        roots = [model] if isinstance(model, torch.nn.Module) else modules_used_by(model)

        def run(*args: Any) -> Any:
            boundary, op_by_op = Boundary((args, {}), roots), subclasses.dynamo_is_off()
            weights = {tracing.storage_id(x): x for root in boundary.roots for x in root.parameters()}
            self.weight_storages = set(weights)
            trained = [x for x in weights.values() if x.requires_grad and torch.is_grad_enabled()]
            self.trained_bytes = sum(x.nbytes for x in trained)
            self.trained_bytes_per_rank = sum(local_bytes(ir.type_of(x), self.placed.get(x, ())) for x in trained)
            tables = (modules.tensor_tables(module)[0] for module in boundary.modules)
            slots = ((table, name, x) for table in tables for name, x in table.items() if x is not None)
            boundary.split_parameters = [(table, name) for table, name, x in slots if x in self.placed]
            call = graphs.Call(self, has_dtensors=dtensors)
            if dtensors and boundary.main is not None:
                self._place(boundary.main, boundary.tensors)
            with (
                dynamo.allowing_graph_breaks(),
                patches.with_own_recompile_limits(),
                dynamo.noting_graph_breaks(self.breaks),
            ):
                outputs = boundary.run(call, model if op_by_op else traced, op_by_op)
            if self.input_layout is None and (main := boundary.main) is not None:
                base = call.main
                self.input_shape = tuple(main.shape)
                self.input_layout = (base.cut or base.part.layout) if base else self.placed.get(main)
            return outputs

        return run

    def _place(self, main: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        check_shard(main.shape, shard := self.options.shard)
        dims = [dim % main.ndim for dim in shard] if shard else longest_dims(main.shape, len(self.mesh))
        for x in inputs:
            if x.ndim == main.ndim and x not in self.placed and not isinstance(x, Sharded):
                own = [dim if x.shape[dim] == main.shape[dim] else WHOLE for dim in dims]
                self.placed[x] = edge_layout(x.shape, own, self.mesh)

    def end_forward(self) -> None:
        for run in self.runs:
            if isinstance(run, OpRun):
                run.kept = [result() is not None for result in run.results]


class RecordingRanks(Ranks):
    team: RecordingTeam

    def held_shape(self, geometry: Geometry, layout: Layout) -> tuple[int, ...]:
        return geometry.shape

    def report(self, fallbacks: list[Fallback], op: OpProgram | None = None) -> None:
        self.team.fallbacks += [] if op else fallbacks

    def execute(self, op: OpProgram, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        results = self.compute(op, tensors)
        inputs = zip(tensors, op.request.layouts)
        weights = {
            tracing.storage_id(x): x.nbytes
            for x, layout in inputs
            if not split_dims(layout) and tracing.storage_id(x) in self.team.weight_storages
        }
        backward = subclasses.backward_number() >= 0
        self.team.runs.append(OpRun(op, ir.current_line(), backward, weights, [weakref.ref(x) for x in results]))
        return results

    def compute(self, op: OpProgram, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        signature = op.request.signature
        given = [x.clone() if at in signature.written else x for at, x in enumerate(tensors)]
        if op.request.signature.call.op.is_view and not op.is_conversion:
            geometry = signature.inputs[0]  # a view may need the strides of one process
            given = [x if x.stride() == geometry.strides else x.contiguous() for x in given]
        return [x.detach() for x in op_programs.outputs_of(signature, given)]

    def compile(self, plan: GraphPlan, args: Sequence[Any], parts: dict[int, Part]) -> CompiledGraph:
        with plan.compiling():
            joint = joint_graph_of(autograd.copy_module(plan.module), plan.examples, plan.options)
        run = self.planned(plan, joint)
        return self.recorded(run, plan.module)._replace(node_of=lambda *_: None)

    def planned(self, plan: GraphPlan, joint: torch.fx.GraphModule) -> GraphRun:
        planner = Planner(joint, plan.roles, plan.options)
        return GraphRun(planner, plan.split, planner.run(plan.split), plan.place)

    def recorded(self, run: GraphRun, function: Callable[..., Any]) -> CompiledGraph:
        def call(*args: Any) -> Any:
            self.team.runs += [run] * (subclasses.backward_number() < 0)
            return function(*args)

        return CompiledGraph(call, footprint(run.program) if run.planner.options.frugal else None)
