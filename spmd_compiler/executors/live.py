"""The executor of a real job, in which this process is one rank.

Graphs run through Inductor (inductor.py), and single ops through ATen's kernels (op_by_op.py).
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from spmd_compiler import ir
from spmd_compiler.eager import tensor
from spmd_compiler.eager.executor import CompiledGraph, Executor, MeshExecutor
from spmd_compiler.eager.op_programs import OpPlanner, OpProgram
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.values import Geometry, LocalShard, Scalars
from spmd_compiler.errors import SpmdError
from spmd_compiler.executors.general.store import Store
from spmd_compiler.executors.op_by_op import LocalProgram
from spmd_compiler.executors.rank_compiler import compile_rank, may_share
from spmd_compiler.kernels import kernels_for
from spmd_compiler.options.machines import machine_for
from spmd_compiler.options.parse import Options
from spmd_compiler.outside import dtensor, own_dtensors
from spmd_compiler.outside.dtensor import ShardedDTensor
from spmd_compiler.planner.decisions import Decisions, History
from spmd_compiler.planner.graph_plan import GraphPlan
from spmd_compiler.planner.inputs import InputRoles, describe_tensor
from spmd_compiler.runtime import dtensors, metrics, process_groups, progress
from spmd_compiler.runtime.checks.calls import CheckedGraph, CheckedInput, check_gradient, check_operands, check_scalars
from spmd_compiler.runtime.checks.checker import RankChecker
from spmd_compiler.runtime.checks.pending import DATA, WEIGHT, Sharding, is_buffer
from spmd_compiler.runtime.checks.signatures import Signature
from spmd_compiler.runtime.mesh_position import MeshPosition
from spmd_compiler.runtime.world import World
from spmd_compiler.sharding.chunk_layouts import chunk_layout
from spmd_compiler.sharding.placements import Layout, Shard, local_shape, split_dims
from spmd_compiler.torch_private import dynamo, profiler, subclasses
from spmd_compiler.transport.comm_config import CommConfig

# While ops may run on only some ranks, the numbers that they use, until one of them sends.
_may_be_alone: contextvars.ContextVar[list[Scalars | None] | None] = contextvars.ContextVar("alone", default=None)
# What the models on one set of ranks share. It ends with their process group.
_shared: weakref.WeakKeyDictionary[RankChecker, tuple[History, Store]] = weakref.WeakKeyDictionary()


class LiveExecutor(Executor):
    """Runs calls on real ranks, and converts between DTensors and `Sharded` tensors."""

    is_live = True

    def __init__(self, options: Options, world: World) -> None:
        self.world, self.checker = world, world.checker_of(options.mesh)
        process_groups.check_rank_count(options)
        metrics.note_mesh(self.checker)
        super().__init__(process_groups.with_one_machine(options, self.checker.peers), len(self.checker.peers.members))
        self.identity: Signature = {"options": options.describe(self.count), "inputs": ""}  # of the latest call
        self.opening: Callable[[], None] | None = None  # what is due before the call's first op or fragment
        self.history, self.programs = _shared.setdefault(self.checker, (History(), Store()))

    def make_mesh_executor(self, mesh: tuple[int, ...]) -> LiveMeshExecutor:
        return LiveMeshExecutor(self, mesh)

    @contextlib.contextmanager
    def compiling(self, line: str) -> Iterator[None]:
        reporting = progress.reporting(line) if self.checker.peers.index == 0 else contextlib.nullcontext()
        # A profile would show the ops that are traced on fakes as if they had run.
        with super().compiling(line), self.checker.peers.compiling(), reporting, profiler.profiled(False):
            yield

    @contextlib.contextmanager
    def sharing_failure(self) -> Iterator[None]:  # type: ignore[override]
        with self.world.threads.holding(), self.checker.sharing_failure("compile the model", self.options.timeout):
            yield

    def may_share_programs(self, device: torch.device) -> bool:
        return may_share((self.count,), (1,), device)

    def position_on(self, device: torch.device) -> MeshPosition:
        return self.on_mesh(self.mesh).position_on(device)  # type: ignore[attr-defined]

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
        sharded = tensor.from_local_shard(local, ranks, chunk_layout(x.shape, dims, ranks.mesh), like)
        sharded.spmd_value.base.part.agreed = x.is_leaf
        return sharded

    def after_use(self, theirs: torch.Tensor, ours: Sharded, writes: int) -> bool:
        if is_ours := isinstance(theirs, ShardedDTensor):
            dtensor.after_use(theirs, ours, writes)
        return is_ours

    def after_export(self, theirs: torch.Tensor, ours: Sharded) -> None:
        dtensor.join_history(theirs, ours)

    def _ranks_of(self, mesh: DeviceMesh) -> MeshExecutor:
        """Return the mesh executor for a DTensor's mesh, which must have the same ranks as this executor."""
        self.checker.peers.require_own_group()
        self.world.require_current(mesh)
        if mesh != self.options.mesh and self.world.checker_of(mesh) is not self.checker:
            raise SpmdError(f"A DTensor lies on {mesh}, but the model runs on other ranks. Put all on one mesh.")
        return self.on_mesh(tuple(mesh.shape))

    def export(self, x: torch.Tensor) -> torch.Tensor:
        mesh = self.options.mesh
        assert isinstance(mesh, DeviceMesh)
        own_dtensors.take_over_mesh(mesh, self)
        if isinstance(x := tensor.on_ranks(x, ranks := self.on_mesh(tuple(mesh.shape))), DTensor):
            return x
        return dtensor.to_dtensor(x, mesh) if isinstance(x, Sharded) else dtensor.from_plain(x, ranks, mesh)

    def export_like(self, x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        if not isinstance(like, DTensor):
            return tensor.whole(x)
        ranks, dims = self._ranks_of(like.device_mesh), dtensors.split_dims_of(like)
        local = tensor.to_local_shard(x, ranks, chunk_layout(x.shape, dims, ranks.mesh), agree=True)
        return dtensors.put_together(local, like.device_mesh, dims, like.shape, like.stride())

    @property
    def is_current(self) -> bool:
        return self.checker.peers.group is dist.group.WORLD

    @functools.cached_property
    def outside(self) -> Executor:  # type: ignore[override]
        return (
            LiveExecutor(dataclasses.replace(self.options, strict=False), self.world) if self.options.strict else self
        )

    @contextlib.contextmanager
    def on_any_ranks(self, is_allowed: bool, scalars: Scalars | None) -> Iterator[None]:  # type: ignore[override]
        if not is_allowed:
            self.check_scalars(scalars)
        token = _may_be_alone.set([scalars] if is_allowed else None)
        try:
            yield
        finally:
            _may_be_alone.reset(token)

    def check_scalars(self, scalars: Scalars | None) -> None:
        if scalars:
            check_scalars(self.checker, scalars.digest, scalars.tensors)

    def watch_failures(self) -> Callable[[BaseException], bool]:
        return self.checker.watch_failures("run the model", self.options.timeout)

    def require_same(self, what: str, value: object) -> None:
        self.opening = None
        self.checker.check({"call": what, "program": repr(value)}, self.options.timeout)

    def check_operands(self, tensors: Sequence[torch.Tensor], with_shards: bool) -> None:
        self.before_fragment()
        check_operands(self.checker, tensors, with_shards, _may_be_alone.get() is not None, self.options.timeout)

    def check_gradient(self, gradient: torch.Tensor) -> None:
        check_gradient(self.checker, gradient, "the gradient of a gathered tensor", self.options.timeout)

    def note_step(self, scalars: Scalars | None) -> None:
        self.checker.sequence.add(scalars.digest if scalars else 0)


@functools.lru_cache(16)
def _shared_planner(mesh: tuple[int, ...], eager_random: bool) -> OpPlanner:
    """What real ranks run for an op depends on no other option, so all models share their plans."""
    return OpPlanner(mesh, eager_random, machine_for)


class LiveMeshExecutor(MeshExecutor):
    executor: LiveExecutor

    def __init__(self, executor: LiveExecutor, mesh: tuple[int, ...]) -> None:
        super().__init__(executor, mesh, executor.checker, _shared_planner(mesh, executor.options.eager_random))
        self._programs: weakref.WeakKeyDictionary[OpProgram, dict[Any, LocalProgram]] = weakref.WeakKeyDictionary()
        self.coordinate = process_groups.coordinate_in(executor.options, mesh)
        self._positions: dict[torch.device, MeshPosition] = {}

    def position_on(self, device: torch.device) -> MeshPosition:
        """Return this rank's coordinate and process groups. The first time, all ranks must call it together."""
        self.executor.checker.peers.require_own_group()
        if device not in self._positions:
            executor = self.executor
            self._positions[device] = process_groups.find_position(
                executor.world, executor.options, self.mesh, device, executor.identity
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
        checker, timeout = self.executor.checker, self.executor.options.timeout
        checker.peers.require_own_group()
        checker.peers.threads.hold_for_backward()
        if op.is_meta:
            shapes = (self.held_shape(each.geometry, each.layout) for each in op.outputs)
            return [torch.empty(shape, dtype=x.geometry.dtype, device="meta") for shape, x in zip(shapes, op.outputs)]
        if self.executor.opening and not op.is_conversion:
            self.executor.before_fragment()
        strides = tuple([x.stride() for x in tensors])
        try:
            program = self._programs[op][strides]
        except KeyError:
            program = self._programs.setdefault(op, {})[strides] = self._local_program(op)
        if not op.communicates:
            if _may_be_alone.get() is None:
                checker.sequence.add(op.digest)
            with subclasses.without_torch_functions():
                return program.run(*tensors)
        scalars = unchecked.pop() if (unchecked := _may_be_alone.get()) else None
        self.executor.check_scalars(scalars)
        # If a backward follows, its first check is soon enough.
        checker.before_sending(op.digest, op.name, timeout, must_check=scalars is not None and not scalars.is_tracked)
        checker.sequence.groups = program.groups
        with (
            checker.peers.communicating(program.groups, timeout),
            subclasses.without_torch_functions(),
            subclasses.below_autograd(),  # whose kernels for collectives are Python
        ):
            return program.run(*tensors)

    def _local_program(self, op: OpProgram) -> LocalProgram:
        device = ir.device_of(map(ir.value_of, op.program.graph.nodes))
        if self.executor.options.keep_freed_memory:
            kernels_for(device).keep_freed_memory()
        if op.communicates:
            return LocalProgram(op, self.position_on(device))
        comm_config = CommConfig.imagined(self.mesh, for_gpus=False)
        return LocalProgram(op, MeshPosition(self.mesh, self.coordinate, {}, comm_config))

    def compile(self, plan: GraphPlan, args: Sequence[Any], parts: dict[int, LocalShard]) -> CompiledGraph:
        executor, roles, is_whole_call = self.executor, plan.roles, plan.place.is_whole_call
        device = ir.device_of([*plan.examples, *map(dynamo.traced_value, plan.module.graph.nodes)])
        position = self.position_on(device)
        # A CUDA graph's recordings end with Dynamo's graphs, so such a program must not outlive its own.
        store = plan.programs.setdefault(Store, Store()) if position.comm_config.captured else executor.programs
        compiled, record = compile_rank(plan, position, device, store)
        # Between graphs, a sharded tensor comes from the call's inputs, which have been compared already.
        tensors = [
            at for at, x in enumerate(args) if isinstance(x, torch.Tensor) and (is_whole_call or at not in parts)
        ]
        inputs = [self._checked_input(at, args[at], parts.get(at), roles, is_whole_call) for at in tensors]
        data = [(x, parts.get(at)) for at, x in enumerate(args) if at not in roles.weights]
        described = describe_inputs([(x, split_dims(part.layout) if part else ()) for x, part in data])
        identity = {"options": executor.identity["options"], "inputs": described, "program": record.digest}
        outputs = [self._sharding(layout) for layout in plan.outputs if is_whole_call or plan.place.gathers]
        graph = CheckedGraph(
            compiled, identity, inputs, outputs, executor.options, position, executor.checker, record.collectives
        )
        return CompiledGraph(graph, record.footprint, decisions=Decisions((), record.split, record.answers))

    def _checked_input(
        self, at: int, x: torch.Tensor, part: LocalShard | None, roles: InputRoles, is_whole_call: bool
    ) -> CheckedInput:
        name = repr(roles.names[at])
        if part:  # to the graph, state that a call has left is a weight, but it differs only if data has
            kind = WEIGHT if at in roles.parameters else DATA
            return CheckedInput(at, name, kind, not part.agreed, self._sharding(part.layout))
        if at in roles.weights:
            return CheckedInput(at, name, WEIGHT, is_buffer(x))
        return CheckedInput(at, name, DATA, may_round=not (is_whole_call and x.is_leaf))

    def _sharding(self, layout: Layout) -> Sharding:
        axes = tuple(axis for axis, placement in enumerate(layout) if isinstance(placement, Shard))
        return Sharding(self.mesh, axes) if axes else Sharding()


def describe_inputs(inputs: Sequence[tuple[Any, Sequence[int]]]) -> str:
    """Describe each input's dtype, shape and sharded dims, for the error raised when ranks differ."""
    return ", ".join(describe_tensor(x, dims) for x, dims in inputs if isinstance(x, torch.Tensor) and x.ndim)
