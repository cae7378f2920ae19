"""The dry-run executor: one process stands in for all ranks, and records the programs that they would run.

Its "local" tensors have the global shape, and are usually fakes. It computes with torch's own ops.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.weak import WeakTensorKeyDictionary

from spmd_compiler import ir
from spmd_compiler.cost import memory
from spmd_compiler.cost.footprints import footprint
from spmd_compiler.cost.timing import local_bytes
from spmd_compiler.eager import op_programs, tensor
from spmd_compiler.eager.executor import CompiledGraph, Executor, MeshExecutor
from spmd_compiler.eager.op_programs import OpProgram
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.values import Geometry, LocalShard
from spmd_compiler.executors.live_tensors import Bytes, LiveTensors
from spmd_compiler.ir.fallbacks import Fallback
from spmd_compiler.options.parse import Options
from spmd_compiler.planner.graph_plan import GraphPlan, Place
from spmd_compiler.planner.joint_graphs import joint_graph_of
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.planner.search import Split
from spmd_compiler.sharding.chunk_layouts import chunk_dims, chunk_layout
from spmd_compiler.sharding.placements import Layout
from spmd_compiler.torch_private import allocations, subclasses, tracing


@dataclass(eq=False)
class GraphRun:
    """The record of one graph, with its forward and its backward."""

    planner: Planner
    split: Split
    program: ir.Program
    place: Place

    @functools.cached_property
    def inputs(self) -> Bytes:
        """The size of its inputs and weights."""
        return _size_of(set(self.program.graph.find_nodes(op="placeholder")) - {*self.program.tangents})

    @functools.cached_property
    def outputs(self) -> Bytes:
        return _size_of(set(filter(ir.is_tensor, self.program.outputs[: self.program.forward_outputs])))

    @functools.cached_property
    def saved(self) -> Bytes:
        """The size of what else it keeps for its backward."""
        both = (footprint(self.program, on_one_device) for on_one_device in (False, True))
        return Bytes(*(max(each.weights + each.kept - inputs, 0) for each, inputs in zip(both, self.inputs)))


def _size_of(nodes: Iterable[fx.Node]) -> Bytes:
    return Bytes.total(Bytes(memory.stored_bytes(node), memory.global_bytes(node)) for node in nodes)


@dataclass(eq=False)
class OpRun:
    """The record of one op that ran outside any graph."""

    op: OpProgram
    line: str
    backward: bool


class Moment(NamedTuple):
    """An op, or a graph's forward or backward, with the memory that is held beside what its program counts."""

    run: GraphRun | OpRun | None  # None for an op on plain tensors
    backward: bool
    held: Bytes


class _Memory:
    """Stands for memory that no tensor of the dry run has."""


class CallRecorded(Exception):
    """Ends a dry run at a graph that gathers. That graph is the whole call, so running it would tell nothing more."""


class DryRunExecutor(Executor):
    """Records a call. There are no DTensors here: a plain tensor that is listed in `placed` stands for one."""

    def __init__(self, options: Options) -> None:
        super().__init__(options, math.prod(options.mesh_shape(2)))
        self.runs: list[GraphRun | OpRun] = []
        self.fallbacks: list[Fallback] = []  # of the ops that cannot be planned, and so are not in `runs`
        self.placed = WeakTensorKeyDictionary()  # the layout of each tensor that stands for a DTensor
        self.breaks: list[Any] = []  # for each graph break, the user's frames and the cause
        self.fake: torch.Tensor | None = None  # any of the stand-ins, if they are fakes
        self.live = LiveTensors()
        self.moments: list[Moment] = []
        self.weights: dict[int, Bytes] = {}  # the model's parameters and buffers, by storage
        self.trained: dict[int, Bytes] = {}  # those that get a gradient
        self.at_end = Bytes()  # what is held after the backward
        self._gradients: dict[int, _Memory] = {}  # that graphs have computed, by their weight's storage
        self._graph_nodes = range(0)  # autograd's numbers for the graph whose backward began last
        self._is_in_call = False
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
        dims = chunk_dims(x.ranks.read(x.spmd_value).layout)
        local = tensor.to_local_shard(x, x.ranks, chunk_layout(x.shape, dims, x.ranks.mesh), agree=True)
        self.placed[local] = chunk_layout(x.shape, dims, self.mesh)
        return local

    def export_state(self, x: Any) -> torch.Tensor:
        x.ranks.share(x.spmd_value, agree=True)
        return x

    def export_like(self, x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        ranks = self.on_mesh(self.mesh)
        return tensor.to_local_shard(x, ranks, self.placed.get(like, ranks.whole), agree=True)

    @contextlib.contextmanager
    def compiling(self, line: str) -> Iterator[None]:
        with super().compiling(line), allocations.unwatched():
            yield

    def sizes_of(self, tensors: Iterable[torch.Tensor]) -> dict[int, Bytes]:
        """Return the sizes of the user's tensors, by storage."""
        return {
            tracing.storage_id(x): Bytes(local_bytes(ir.type_of(x), self.placed.get(x, ())), x.nbytes)
            for x in tensors
            if x.layout is torch.strided and not torch.nn.parameter.is_lazy(x)
        }

    def begin_call(self, weights: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
        """Count the tensors with which a call starts."""
        self.weights, self._is_in_call = self.sizes_of(weights), True
        self.trained = self.sizes_of(x for x in weights if x.requires_grad and torch.is_grad_enabled())
        for x in (*weights, *inputs):
            self.live.count(x, self.placed.get(x, ()))

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which the plain tensors that code makes between graphs count too."""

        def note(operands: Sequence[Any], results: Sequence[Any]) -> None:
            is_in_graph = allocations.running_sequence_number() in self._graph_nodes
            if self._is_in_call and not is_in_graph and self.live.count_results(operands, results):
                self.moments.append(Moment(None, subclasses.backward_number() >= 0, self.live.total))

        return allocations.Watcher(note, self.fake)

    def run_graph(
        self, run: GraphRun, function: Callable[..., Any], args: Sequence[Any], layouts: "_Layouts"
    ) -> Sequence[Any]:
        """Run a graph, and record what is held during its forward and, once that comes, its backward."""
        leaves = (x for x in args if isinstance(x, torch.Tensor) and x.requires_grad and x.is_leaf)
        trained = self.sizes_of(leaves).keys() & self.weights.keys()
        for at, x in enumerate(args):
            self.live.count(x, layout := layouts.inputs.get(at, ()))
            if isinstance(x, torch.Tensor) and x.grad_fn:
                x.grad_fn.register_prehook(functools.partial(self._count_gradient, x.output_nr, layout))
        self.moments.append(Moment(run, False, self.live.total.minus(run.inputs)))
        first = allocations.next_sequence_number()
        with allocations.unwatched():
            results = function(*args)
        nodes, saved = range(first, allocations.next_sequence_number()), [_Memory()]
        for x, layout in zip(results, layouts.outputs):
            self.live.count(x, layout)

        def begin_backward(tangents: Sequence[Any]) -> None:
            if saved:
                saved.clear()
                counted = Bytes.total([run.inputs, run.outputs, *filter(None, map(self.live.size_of, tangents))])
                self.moments.append(Moment(run, True, self.live.total.minus(counted)))
                self._graph_nodes = nodes
                for key in (trained & self.weights.keys()) - self._gradients.keys():  # `.data` may be another by now
                    self.live.count_while(self._gradients.setdefault(key, _Memory()), self.weights[key])

        if ends := {x.grad_fn for x in results if isinstance(x, torch.Tensor) and x.grad_fn}:
            self.live.count_while(saved[0], run.saved)
            for end in ends:
                end.register_prehook(begin_backward)
        return results

    def _count_gradient(self, number: int, layout: Layout, gradients: Sequence[Any]) -> None:
        self.live.count(gradients[number], layout)


class _Layouts(NamedTuple):
    inputs: Mapping[int, Layout]  # of those that are shards, by position
    outputs: Sequence[Layout]


class DryRunMeshExecutor(MeshExecutor):
    executor: DryRunExecutor

    def held_shape(self, geometry: Geometry, layout: Layout) -> tuple[int, ...]:
        return geometry.shape

    def report(self, fallbacks: list[Fallback], op: OpProgram | None = None) -> None:
        if op is None:
            self.executor.fallbacks += fallbacks

    def execute(self, op: OpProgram, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        live, run = self.executor.live, OpRun(op, ir.current_line(), subclasses.backward_number() >= 0)
        for x, layout in zip(tensors, op.request.layouts):
            live.count(x, layout)
        self.executor.runs.append(run)
        self.executor.moments.append(Moment(run, run.backward, live.total))
        with allocations.unwatched():
            results = self.compute(op, tensors)
        for x, output in zip(results, op.outputs):
            live.count(x, output.layout, op.request.signature.call.op.is_view and not op.communicates)
        return results

    def compute(self, op: OpProgram, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Compute the outputs of `op` at their global shapes."""
        signature = op.request.signature
        given = [x.clone() if at in signature.written else x for at, x in enumerate(tensors)]
        if signature.call.op.is_view and not op.is_conversion:
            geometry = signature.inputs[0]  # a view may need the strides that one process would have
            given = [x if x.stride() == geometry.strides else x.contiguous() for x in given]
        with allocations.fake_if_huge(signature.call.op, signature.call.args, self.executor.fake):
            results = op_programs.outputs_of(signature, given)
        is_copy = op.communicates and signature.call.op.is_view  # what arrives has memory of its own
        return [x.detach().clone() if is_copy else x.detach() for x in results]

    def compile(self, plan: GraphPlan, args: Sequence[Any], parts: dict[int, LocalShard]) -> CompiledGraph:
        def stop(*_: Any) -> None:
            raise CallRecorded

        with plan.compiling():
            joint = joint_graph_of(plan.module, plan.examples, plan.options)
        compiled = self.recorded(self.planned(plan, joint), stop if plan.place.gathers else plan.module, plan, parts)
        return compiled._replace(node_of=lambda *_: None)

    def planned(self, plan: GraphPlan, joint: fx.GraphModule) -> GraphRun:
        """Run the passes on the joint graph of `plan`."""
        planner = Planner(joint, plan.roles, plan.options)
        split = plan.split or planner.choose_split(plan.mesh)
        return GraphRun(planner, split, planner.run(split), plan.place)

    def recorded(
        self, run: GraphRun, function: Callable[..., Any], plan: GraphPlan, parts: dict[int, LocalShard]
    ) -> CompiledGraph:
        """Wrap `function` so that each call records `run`, unless a checkpoint repeats it in the backward."""
        layouts = _Layouts({at: part.layout for at, part in parts.items()}, plan.outputs)

        def call(*args: Any) -> Any:
            if subclasses.backward_number() < 0:
                self.executor.runs.append(run)
            return function(*args) if run.place.gathers else self.executor.run_graph(run, function, args, layouts)

        return CompiledGraph(call, footprint(run.program) if run.planner.options.shares_budget else None)
