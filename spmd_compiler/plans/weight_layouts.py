"""How `shard_weights` divides a model's tensors. It is found from a call on fakes, with any number of graphs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard

from spmd_compiler import torch_private
from spmd_compiler.eager.graph_plans import GraphPlan
from spmd_compiler.eager.ranks import CompiledGraph, Ranks
from spmd_compiler.eager.values import Part
from spmd_compiler.errors import SpmdError
from spmd_compiler.options.parse import Options
from spmd_compiler.passes.shard_weights import by_size, choose_dims
from spmd_compiler.planner.capture import joint_graph_of
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.plans import stand_ins
from spmd_compiler.plans.recording import RecordingRanks, RecordingTeam
from spmd_compiler.sharding.chunk_layouts import WHOLE, edge_layout

Choice = list[tuple[torch.Tensor, list[int]]]  # each tensor with the dimension that each mesh axis splits, or WHOLE


class _ProbingTeam(RecordingTeam):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.chosen: dict[int, list[int]] = {}  # by the id of a stand-in

    def make_ranks(self, mesh: tuple[int, ...]) -> Ranks:
        return _ProbingRanks(self, mesh)


class _ProbingRanks(RecordingRanks):
    team: _ProbingTeam

    def compile(self, plan: GraphPlan, args: Sequence[Any], parts: dict[int, Part]) -> CompiledGraph:
        with plan.compiling():
            joint = joint_graph_of(torch_private.copy_module(plan.module), plan.examples, plan.options)
        program = Planner(joint, plan.roles, plan.options).run(plan.split, "find_reaches")
        chosen = {torch_private.input_index(node): dims for node, dims in choose_dims(program).items()}

        def call(*given: Any) -> Any:  # one graph may serve many layers
            for at, dims in chosen.items():
                self.team.chosen.setdefault(id(given[at]), dims)  # type: ignore[index]
            return plan.module(*given)

        return CompiledGraph(call, node_of=lambda *_: None)


def place_dtensors(team: RecordingTeam, stand_in_for: Mapping[int, torch.Tensor], tensors: Sequence[Any]) -> None:
    """Have the stand-ins of DTensors lie as those do."""
    for x in tensors:
        if isinstance(x, DTensor) and any(isinstance(each, Shard) for each in x.placements):
            if len(x.placements) != len(team.mesh):
                raise SpmdError(
                    f"A DTensor is placed {x.placements}, which does not suit mesh={team.mesh}. Pass its mesh."
                )
            dims = [each.dim % x.ndim if isinstance(each, Shard) else WHOLE for each in x.placements]
            team.placed[stand_in_for[id(x)]] = edge_layout(x.shape, dims, team.mesh)


def choose(model: Callable[..., Any], inputs: Sequence[Any], options: Options) -> tuple[tuple[int, ...], Choice]:
    """The mesh, and how each tensor of the model lies that is no DTensor yet."""
    team = _ProbingTeam(dataclasses.replace(options, sharded_edges=False, sharded_weights=False, memory_budget=None))
    holdings = stand_ins.Holdings(model, inputs)
    with stand_ins.disposable(model, inputs, fakes=True) as (given, fakes), torch.random.fork_rng(devices=[]):
        place_dtensors(team, fakes, list(holdings.tensors.values()))
        try:
            team.wrap(model, options.sharded_edges)(*given)
        except Exception as error:  # what comes after a read of tensor values is divided by size alone
            if not torch_private.lacks_values(error):
                raise
    found = []
    for key, x in holdings.state.items():
        unseen = by_size(x.shape, team.mesh) if isinstance(x, torch.nn.Parameter) else [WHOLE] * len(team.mesh)
        found += [] if isinstance(x, DTensor) else [(x, team.chosen.get(id(fakes[key]), unseen))]
    return team.mesh, found


def wrap(team: RecordingTeam, model: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """`team.wrap`, after `shard_weights` if the options ask for that."""
    run, is_due = team.wrap(model, options.sharded_edges), options.sharded_weights

    def call(*args: Any) -> Any:
        nonlocal is_due
        if is_due:
            team.mesh, choice = choose(model, args, options)
            team.options, is_due = dataclasses.replace(team.options, mesh=team.mesh, only_counts_ranks=False), False
            for x, dims in choice:
                if set(dims) != {WHOLE}:
                    team.placed[x] = edge_layout(x.shape, dims, team.mesh)
        return run(*args)

    return call
