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
from spmd_compiler.eager import op_programs, tensor
from spmd_compiler.eager.op_programs import OpProgram
from spmd_compiler.eager.ranks import CompiledGraph, Ranks, Team
from spmd_compiler.eager.tensor import Sharded, chunked_part
from spmd_compiler.eager.values import Geometry, Part
from spmd_compiler.ir.fallbacks import Fallback
from spmd_compiler.options.parse import Options
from spmd_compiler.planner.graph_plan import GraphPlan, Place
from spmd_compiler.planner.joint_graphs import joint_graph_of
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.planner.search import Split
from spmd_compiler.sharding.chunk_layouts import edge_layout
from spmd_compiler.sharding.placements import Layout, split_dims
from spmd_compiler.torch_private import autograd, subclasses, tracing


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
