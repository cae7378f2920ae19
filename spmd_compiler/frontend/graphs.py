"""The Dynamo backend for code whose tensors may be sharded. A graph is compiled for each way that its inputs lie."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor

from spmd_compiler import ir
from spmd_compiler.eager import tensor, tensor_types
from spmd_compiler.eager.calls import Call, current_call
from spmd_compiler.eager.ranks import CompiledGraph, Ranks
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.values import Base, Geometry, Part
from spmd_compiler.errors import SpmdError
from spmd_compiler.frontend import inputs, sequences
from spmd_compiler.frontend.capture import avoid_needless_breaks, with_own_code
from spmd_compiler.frontend.changing_numbers import keeps_changing
from spmd_compiler.frontend.flex import spell_out_flex_attention
from spmd_compiler.frontend.graph_edges import Edges
from spmd_compiler.frontend.graph_plans import plan_graph
from spmd_compiler.frontend.replay import Replay
from spmd_compiler.frontend.tables import with_tables
from spmd_compiler.planner.graph_plan import GraphPlan, Place
from spmd_compiler.planner.inputs import LARGE
from spmd_compiler.rules.registry import REGISTRY
from spmd_compiler.sharding.chunk_layouts import edge_layout
from spmd_compiler.sharding.placements import Layout, split_dims
from spmd_compiler.torch_private import cache_folder, dynamo, patches, traced_functions, tracing
from spmd_compiler.torch_private.traced_subclasses import trace_subclasses_as_plain

HIDDEN_DTENSOR = (
    "The compiled code uses a DTensor that spmd_compiler.compile cannot see, such as a global variable. Pass it as "
    "an argument, or keep it on the module. Pass a module with DTensor weights as an argument too."
)


def through_dynamo(
    function: Callable[..., Any], fullgraph: bool = False, backend: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    function = sequences.resumable(function)

    def spmd_call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def spmd(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        patches.allow_specializing(examples)
        return tensor_types.keeping_types(
            module, examples, lambda plain: backend(module, plain) if backend else Graph(module, plain).run
        )

    avoid_needless_breaks()
    trace_subclasses_as_plain()
    cache_folder.replace_unwritable_cache()  # torch.compile raises if it cannot make the folder
    return torch.compile(with_own_code(spmd_call), backend=spmd, fullgraph=fullgraph, dynamic=False)


@dataclass
class _Variant:
    compiled: CompiledGraph
    ranks: Ranks
    outputs: list[Layout]
    cut: Layout | None  # of the main input, if the split starts here
    is_from_weight: bool  # whether it starts from a weight instead
    draws: bool
    is_current: Callable[[], bool]


class Graph:
    def __init__(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        if any(isinstance(example, DTensor) for example in examples):
            raise SpmdError(HIDDEN_DTENSOR)
        inputs.specialize_sizes(module, examples)
        spell_out_flex_attention(module)
        self.roles = inputs.classify_inputs(module, examples)
        self.sharded = [at for at, example in enumerate(examples) if isinstance(example, Sharded)]
        calls = [node for node in module.graph.nodes if node.op.startswith("call")]
        is_whole_call = not dynamo.graph_break_of(module)[1] and dynamo.traced_function_name() == "spmd_call"
        lines = list(map(ir.source_line, calls))
        line = next((each for each in lines if ":" in each), "".join(lines[:1]))
        self.module, self.edges = traced_functions.twice_differentiable(module), Edges(module, examples, is_whole_call)
        self.place, self.key = Place(is_whole_call, line), object()
        call = current_call()
        self.is_fleeting = not is_whole_call and call is not None and keeps_changing(module, examples, call, line)

    def run(self, *args: Any) -> Sequence[Any]:
        call = current_call() or (Call(args[self.sharded[0]].ranks.team, has_split=True) if self.sharded else None)
        if call is None or self._must_run_op_by_op(args):
            return self.module(*args)
        call.graphs, call.is_one_graph = call.graphs + 1, self.place.is_whole_call
        if not self.place.is_whole_call:
            call.team.before_fragment()
        given, args = args, list(args)  # type: ignore[assignment]
        main = self._start_of_split(call, args)
        ranks = self._ranks(call, args, main)
        parts = {}
        for at in self.sharded:
            args[at] = x = tensor.on_ranks(args[at], ranks or args[at].ranks)  # type: ignore[index]
            if isinstance(x, Sharded):
                parts[at] = x.value.part if at == main and x.value is call.main else x.ranks.read(x.value)
        variant = self._variant(call, args, parts, main, ranks)
        if self._is_first(call, args, main) or variant.is_from_weight:
            self._adopt_split(call, variant)
        call.spend(variant.compiled.footprint, self.place.line)
        replay = Replay(self.edges, variant.draws, call.team.options, self.place)
        with torch.enable_grad():
            held = [tensor.holding(x, parts[at], parts[at].layout) if at in parts else x for at, x in enumerate(args)]
        kept = replay.keep(args)
        results = variant.compiled.run(*held)
        stays_plain = self.place.is_whole_call or not (parts or variant.cut)
        bases = [
            _base(result, geometry, layout, variant.ranks, stays_plain)
            for result, geometry, layout in zip(results, self.edges.geometries, variant.outputs)
        ]
        node = variant.compiled.node_of(results, held)
        return self.edges.finish(given, replay.attach(kept, node, results, bases, variant.ranks))

    def _must_run_op_by_op(self, args: Sequence[Any]) -> bool:
        """Also if it computes nothing, reads raw memory, or writes an input that shares memory with another."""
        if self.is_fleeting or self.edges.has_open_shapes or not (self.edges.geometries or self.edges.written):
            return True
        if self.edges.reads_memory and any(not isinstance(args[at].value, Base) for at in self.sharded):
            return True
        if not self.edges.written:
            return False
        memory = [_memory_of(x) for x in args]
        return any(memory.count(memory[at]) > 1 for at in self.edges.written if args[at].numel())

    def _start_of_split(self, call: Call, args: Sequence[Any]) -> int | None:
        """The position of the input to split, unless the inputs are split already."""
        uncut = (at for at in self.sharded if args[at].value is call.main and args[at].value.cut)
        if (main := next(uncut, None)) is not None:
            return main
        data, main = [at for at in self.sharded if at not in self.roles.parameters], self.roles.main
        bases = (args[at].value.base for at in data)
        if main is None or any(base.cut or split_dims(base.part.layout) for base in bases):
            return None
        if not (call.has_split or data):
            return main
        # What has become whole, by a fallback or a trip through NumPy, is split again.
        was_split = call.team.ranks_on(call.team.mesh).layout_by_shape(args[main].shape)
        return main if was_split or args[main].numel() >= LARGE else None

    def _is_first(self, call: Call, args: Sequence[Any], main: int | None) -> bool:
        """Whether the call's split starts from `main`."""
        if main is None or not call.has_split:
            return main is not None
        return main in self.sharded and args[main].value is call.main

    def _may_start_from_weight(self, call: Call, args: Sequence[Any], main: int | None) -> bool:
        is_plain = self.roles.sample_weight is not None and self.roles.sample_weight not in self.sharded
        return is_plain and (self._is_first(call, args, main) or (main is None and not call.has_split))

    def _ranks(self, call: Call, args: Sequence[Any], main: int | None) -> Ranks | None:
        """None if this graph may choose the mesh."""
        others = [args[at].ranks for at in self.sharded if at != main]
        if (
            (self._is_first(call, args, main) or self._may_start_from_weight(call, args, main))
            and call.may_choose_mesh
            and not others
        ):
            return None
        return others[0] if others and main is None else call.team.ranks_on(call.team.mesh)

    def _variant(
        self, call: Call, args: Sequence[Any], parts: dict[int, Part], main: int | None, ranks: Ranks | None
    ) -> _Variant:
        lie = tuple(
            (at, (split_dims(part.layout) and part.layout) or (), part.tensor.stride()) for at, part in parts.items()
        )
        chunked, team = call.has_dtensors and self.place.is_whole_call, call.team
        roles = self.roles if team.options.broadcast_weights else with_tables(self.roles, args, self.key)
        if not self._may_start_from_weight(call, args, main):
            roles = dataclasses.replace(roles, sample_weight=None)
        key = ranks and ranks.identity, main, chunked, lie, roles.sample_weight, *roles.tables.items()
        variants = team.variants.setdefault(self, {})
        if key not in variants or not variants[key].is_current():
            if main is not None and not (self.sharded or call.has_split):
                inputs.check_shard(args[main].shape, team.options.shard)
            roles = dataclasses.replace(roles, main=main, written=frozenset(self.edges.returned))
            with team.compiling():
                plan = plan_graph(self.edges, args, parts, roles, self.place, team, ranks, chunked)
                ranks = ranks or team.ranks_on(plan.split.mesh)
                compiled = ranks.compile(plan, args, parts)
            from_weight, is_current = plan.split.from_weight, REGISTRY.watch_user_rules()
            cut = None if main is None or from_weight or not plan.split.dims else _cut_of(plan, args[main].shape)
            variants[key] = _Variant(compiled, ranks, plan.outputs, cut, from_weight, plan.draws, is_current)
        return variants[key]

    def _adopt_split(self, call: Call, variant: _Variant) -> None:
        """What the first graph has chosen holds for the rest of the call."""
        call.team.mesh, call.may_choose_mesh, call.has_split = variant.ranks.mesh, False, True
        if base := call.main:
            if base.ranks is not variant.ranks:
                base.ranks, base.part = variant.ranks, dataclasses.replace(base.part, layout=variant.ranks.whole)
            base.cut = variant.cut


def _cut_of(plan: GraphPlan, shape: Sequence[int]) -> Layout:
    return edge_layout(shape, plan.split.dims or (), plan.split.mesh)


def _memory_of(x: Any) -> object:
    if isinstance(x, Sharded):
        return x.value.base
    return tracing.storage_id(x) if isinstance(x, torch.Tensor) else None


def _base(result: Any, geometry: Geometry | None, layout: Layout, ranks: Ranks, stays_plain: bool) -> Base | None:
    if geometry is None or (stays_plain and not split_dims(layout)):
        return None
    ranks.remember(geometry.shape, layout)
    return Base(geometry, Part(result.detach(), layout), ranks)
