"""The executor of a real job, in which this process is one rank.

Graphs run through Inductor (inductor.py), and single ops through ATen's kernels (op_by_op.py).
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from spmd_compiler import ir
from spmd_compiler.eager import tensor
from spmd_compiler.eager.op_programs import OpProgram
from spmd_compiler.eager.ranks import CompiledGraph, Ranks, Team
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.values import Geometry, Part
from spmd_compiler.errors import SpmdError
from spmd_compiler.executors.graph_setup import compile_and_report, watched_inputs
from spmd_compiler.executors.op_by_op import op_function
from spmd_compiler.kernels import kernels_for
from spmd_compiler.options.parse import Options
from spmd_compiler.outside import dtensor, own_dtensors
from spmd_compiler.outside.dtensor import ShardedDTensor
from spmd_compiler.planner.graph_plan import GraphPlan
from spmd_compiler.planner.inputs import InputRoles, describe_tensor
from spmd_compiler.runtime import comparisons, dtensors, process_groups
from spmd_compiler.runtime.agreement import AgreedGraph, is_due
from spmd_compiler.runtime.meeting import Header
from spmd_compiler.runtime.process_groups import MeshPosition
from spmd_compiler.runtime.watched import Watched
from spmd_compiler.runtime.world import World
from spmd_compiler.sharding.chunk_layouts import edge_layout
from spmd_compiler.sharding.placements import Layout, Shard, local_shape, split_dims
from spmd_compiler.torch_private import dynamo, subclasses
from spmd_compiler.transport.wiring import Wiring

_may_be_alone = contextvars.ContextVar("may_be_alone", default=False)


class LiveTeam(Team):
    """Runs calls on real ranks, and converts between DTensors and `Sharded` tensors."""

    is_live = True

    def __init__(self, options: Options, world: World) -> None:
        self.world, self.channel = world, world.channel_of(options.mesh)
        process_groups.check_rank_count(options)
        super().__init__(process_groups.with_one_machine(options, self.channel), len(self.channel.members))
        self.identity: Header = {"options": options.describe(self.count), "inputs": ""}  # of the latest call
        self.opening: Callable[[], None] | None = None  # what is due before the call's first op or fragment
        self._operands: Counter[Hashable] = Counter()

    def make_ranks(self, mesh: tuple[int, ...]) -> LiveRanks:
        return LiveRanks(self, mesh)

    def compiling(self) -> contextlib.AbstractContextManager[None]:
        return self.channel.compiling()

    def before_fragment(self) -> None:
        if opening := self.opening:
            self.opening = None
            opening()

    def adopt(self, x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, DTensor):
            return x
        ranks = self._ranks_of(x.device_mesh)
        if isinstance(x, ShardedDTensor):
            with subclasses.without_subclass_functions():
                return dtensor.enter(x, ranks)
        if x.is_leaf and x.requires_grad and dtensor.is_split(x):
            own_dtensors.take_over_gradient(x, ranks)
        local, dims = dtensors.take_apart(x)
        like = Geometry(tuple(x.shape), x.stride(), 0, x.dtype, local.device)
        sharded = tensor.from_part(local, ranks, edge_layout(x.shape, dims, ranks.mesh), like)
        sharded.value.base.part.agreed = x.is_leaf
        return sharded

    def after_use(self, theirs: torch.Tensor, ours: Sharded, writes: int) -> bool:
        if is_ours := isinstance(theirs, ShardedDTensor):
            dtensor.after_use(theirs, ours, writes)
        return is_ours

    def after_export(self, theirs: torch.Tensor, ours: Sharded) -> None:
        dtensor.join_history(theirs, ours)

    def _ranks_of(self, mesh: DeviceMesh) -> Ranks:
        """Return the mesh executor for a DTensor's mesh, which must have the same ranks as this executor."""
        self.channel.require_own_group()
        self.world.require_current(mesh)
        if mesh != self.options.mesh and self.world.channel_of(mesh) is not self.channel:
            raise SpmdError(f"A DTensor lies on {mesh}, but the model runs on other ranks. Put all on one mesh.")
        return self.ranks_on(tuple(mesh.shape))

    def export(self, x: torch.Tensor) -> torch.Tensor:
        mesh = self.options.mesh
        assert isinstance(mesh, DeviceMesh)
        own_dtensors.take_over_mesh(mesh, self)
        if isinstance(x := tensor.on_ranks(x, ranks := self.ranks_on(tuple(mesh.shape))), DTensor):
            return x
        return dtensor.hand_out(x, mesh) if isinstance(x, Sharded) else dtensor.from_plain(x, ranks, mesh)

    def export_like(self, x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        if not isinstance(like, DTensor):
            return tensor.whole(x)
        ranks, dims = self._ranks_of(like.device_mesh), dtensors.split_dims_of(like)
        local = tensor.to_part(x, ranks, edge_layout(x.shape, dims, ranks.mesh), agree=True)
        return dtensors.put_together(local, like.device_mesh, dims, like.shape, like.stride())

    @property
    def is_current(self) -> bool:
        return self.channel.group is dist.group.WORLD

    @functools.cached_property
    def outside(self) -> Team:  # type: ignore[override]
        return LiveTeam(dataclasses.replace(self.options, strict=False), self.world) if self.options.strict else self

    @contextlib.contextmanager
    def on_any_ranks(self, is_allowed: bool) -> Iterator[None]:  # type: ignore[override]
        token = _may_be_alone.set(is_allowed)
        try:
            yield
        finally:
            _may_be_alone.reset(token)

    def compare_operands(self, function: Any, tensors: Sequence[torch.Tensor]) -> None:
        tensors = [x for x in tensors if x.numel() > 1 and x.layout == torch.strided and not x.is_meta]
        key = function.__name__, *(x.shape for x in tensors)
        if tensors and is_due(self._operands[key], self.options.check):
            name = f"a plain tensor that meets a split one at {ir.current_line()}"
            watched = [Watched(at, name, computed=True) for at in range(len(tensors))]
            plain = [x.detach().as_subclass(torch.Tensor) for x in tensors]
            comparisons.compare(watched, plain, (), self.channel, self.options.timeout)
        self._operands[key] += 1

    def note_step(self) -> None:
        self.channel.trail.mark(0)


class LiveRanks(Ranks):
    team: LiveTeam
    holds_parts = True

    def __init__(self, team: LiveTeam, mesh: tuple[int, ...]) -> None:
        super().__init__(team, mesh, team.channel)
        self.coordinate = process_groups.coordinate_in(team.options, mesh)
        self._positions: dict[torch.device, MeshPosition] = {}

    def position_on(self, device: torch.device) -> MeshPosition:
        """Return this rank's coordinate and process groups. The first time, all ranks must call it together."""
        self.team.channel.require_own_group()
        if device not in self._positions:
            team = self.team
            self._positions[device] = process_groups.find_position(
                team.world, team.options, self.mesh, device, team.identity
            )
        return self._positions[device]

    def held_shape(self, geometry: Geometry, layout: Layout) -> tuple[int, ...]:
        return local_shape(geometry.shape, layout, self.coordinate)

    def cut_out(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        for placement, rank in zip(layout, self.coordinate):
            if isinstance(placement, Shard):
                x = x.narrow(placement.dim, placement.bounds[rank], len(placement.span(rank)))
        return x

    def execute(self, op: OpProgram, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        channel, timeout = self.team.channel, self.team.options.timeout
        channel.require_own_group()
        channel.turns.keep_for_backward()
        if op.outputs and all(each.geometry.device.type == "meta" for each in op.outputs):
            shapes = (self.held_shape(each.geometry, each.layout) for each in op.outputs)
            return [torch.empty(shape, dtype=x.geometry.dtype, device="meta") for shape, x in zip(shapes, op.outputs)]
        if self.team.opening and not op.is_conversion:
            self.team.before_fragment()
        if not (prepared := op.prepared.get(strides := tuple([x.stride() for x in tensors]))):
            position = MeshPosition(self.mesh, self.coordinate, {}, Wiring.imagined(self.mesh, for_gpus=False))
            device = ir.device_of(map(ir.value_of, op.program.graph.nodes))
            if op.communicates:
                position = self.position_on(device)
            if self.team.options.keep_freed_memory:
                kernels_for(device).keep_freed_memory()
            prepared = op.prepared[strides] = op_function(op, tensors, position), position.every_group
        function, groups = prepared
        if not op.communicates:
            if not _may_be_alone.get():
                channel.trail.mark(op.digest)
            return function(*tensors)
        channel.before_sending(op.digest, op.name, ir.current_line, timeout)
        channel.trail.groups = groups
        with channel.communicating(groups, timeout):
            return function(*tensors)

    def compile(self, plan: GraphPlan, args: Sequence[Any], parts: dict[int, Part]) -> CompiledGraph:
        team, roles, is_whole_call = self.team, plan.roles, plan.place.is_whole_call
        device = ir.device_of([*plan.examples, *map(dynamo.traced_value, plan.module.graph.nodes)])
        position = self.position_on(device)
        compiled, record = compile_and_report(plan, position, device)
        watched = [
            _watching_part(each, parts[each.position], roles) if each.position in parts else each
            for each in watched_inputs(args, roles, not is_whole_call)
            if is_whole_call or each.position not in parts
        ]
        data = [(x, parts.get(at)) for at, x in enumerate(args) if at not in roles.weights]
        described = describe_inputs([(x, split_dims(part.layout) if part else ()) for x, part in data])
        identity = {"options": team.identity["options"], "inputs": described, "program": record.digest}
        output_axes = [split_axes(layout) for layout in plan.outputs if is_whole_call or plan.place.gathers]
        graph = AgreedGraph(compiled, identity, watched, output_axes, team.options, position, team.channel)
        if not plan.place.gathers:  # else the graph is a call of its own
            graph.opens_call = lambda: team.opening is not None
        return CompiledGraph(graph, record.footprint)


def describe_inputs(inputs: Sequence[tuple[Any, Sequence[int]]]) -> str:
    """Describe each input's dtype, shape and sharded dims, for the error raised when ranks differ."""
    return ", ".join(describe_tensor(x, dims) for x, dims in inputs if isinstance(x, torch.Tensor) and x.ndim)


def split_axes(layout: Layout) -> tuple[int, ...]:
    """Return the mesh axes along which `layout` is sharded."""
    return tuple(axis for axis, placement in enumerate(layout) if isinstance(placement, Shard))


def _watching_part(watched: Watched, part: Part, roles: InputRoles) -> Watched:
    """Adjust the check of a graph input that is a shard.

    Dynamo takes state that an earlier call has left on a module for a weight. But that state was computed, so it is
    checked as data.
    """
    is_weight, axes = watched.position in roles.parameters, split_axes(part.layout)
    return dataclasses.replace(watched, is_weight=is_weight, computed=not part.agreed, split_axes=axes)
