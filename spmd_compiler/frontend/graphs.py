"""Compiles and runs the graphs that Dynamo captures.

`ShardedGraph` serves `spmd_compiler.compile`, where tensors stay sharded from one graph to the next. The graph of
gathering.py takes and returns plain tensors instead. Both make a `GraphPlan`, and have the executor compile that.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor

from spmd_compiler.eager import sizes, tensor
from spmd_compiler.eager.calls import Call, current_call
from spmd_compiler.eager.executor import CompiledGraph, Executor, MeshExecutor
from spmd_compiler.eager.sizes import Sizes, Values
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.values import Base, Geometry, LocalShard
from spmd_compiler.errors import SpmdError
from spmd_compiler.frontend import inputs, single_backward
from spmd_compiler.frontend.aliasing import FunctionalGraph
from spmd_compiler.frontend.changing_numbers import keeps_changing
from spmd_compiler.frontend.constant_indices import read_again, with_constant_indices
from spmd_compiler.frontend.data_writes import rewrite_data_writes
from spmd_compiler.frontend.failing_graphs import inputs_at_risk, keeping_writes
from spmd_compiler.frontend.flex import spell_out_flex_attention
from spmd_compiler.frontend.gradient_paths import find_stages, may_have_stages
from spmd_compiler.frontend.graph_plans import ShardedInput, plan_sharded_graph
from spmd_compiler.frontend.later_writes import LaterWrites, announce
from spmd_compiler.frontend.obstacles import has_failing_backward, obstacle_in_forward
from spmd_compiler.frontend.planned_indices import PlannedIndices
from spmd_compiler.frontend.recall import Recall, outline_of
from spmd_compiler.frontend.replay import Replay, Replayable
from spmd_compiler.frontend.staged_backward import StagedGraph
from spmd_compiler.local.memory_order import dense_strides, dim_order
from spmd_compiler.planner.decisions import Decisions
from spmd_compiler.planner.graph_plan import GraphPlan, Place
from spmd_compiler.planner.inputs import LARGE, InputRoles
from spmd_compiler.rules.registry import REGISTRY
from spmd_compiler.runtime.call_stack import in_one_chunk
from spmd_compiler.sharding.chunk_layouts import chunk_dims, chunk_layout
from spmd_compiler.sharding.placements import Layout, split_dims
from spmd_compiler.torch_private import dynamo, patches, subclasses, traced_functions

HIDDEN_DTENSOR = (
    "The compiled code uses a DTensor that spmd_compiler.compile cannot see, such as a global variable. Pass it as "
    "an argument, or keep it on the module. Pass a module with DTensor weights as an argument too."
)


class Graph:
    """A Dynamo graph with classified inputs. Create it inside a Dynamo backend."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], may_vary: bool = True) -> None:
        """Unless its sizes `may_vary`, Dynamo is told to trace each size anew."""
        patches.allow_specializing(examples)
        self.is_symbolic = may_vary and sizes.can_stay_symbolic(module)
        if not self.is_symbolic:
            sizes.specialize_all(module)
        spell_out_flex_attention(module)
        self.outline, self.programs = outline_of(module), dict[Any, Any]()
        self.module, self.roles = module, inputs.classify_inputs(module, examples)
        self.at_risk = inputs_at_risk(module)
        self.line = inputs.first_line(module)

    def _guarded(
        self, compiled: Callable[[], Any], op_by_op: Callable[[], Any], args: Sequence[Any], executor: Executor
    ) -> Any:
        written = [args[at] for at in self.at_risk]
        return keeping_writes(compiled, op_by_op, written, executor) if written else compiled()

    def _roles_for(self, executor: Executor, args: Sequence[Any], history: Hashable | None) -> InputRoles:
        """Return the roles with the contents of constant indices, unless a broadcast may still overwrite those."""
        return self.roles if executor.options.broadcast_weights else with_constant_indices(self.roles, args, history)


@dataclass
class _Variant:
    """A graph compiled for one combination of input sizes and layouts."""

    compiled: CompiledGraph
    ranks: MeshExecutor
    geometries: list[Geometry | None]  # of the results
    outputs: list[Layout]
    main_layout: Layout | None  # chosen for the main input, if this graph is the one that shards it
    is_from_weight: bool  # whether sharding starts from a trainable input instead
    replayable: Replayable
    indices: PlannedIndices
    watches: Sequence[Callable[[], bool]]  # one turns false if the plan would now be another

    def is_current(self) -> bool:
        return all(holds() for holds in self.watches)

    def to_local(self, position: int, grad: torch.Tensor) -> torch.Tensor:
        """Convert the gradient of a result for the compiled backward."""
        return tensor.to_local_shard(grad, self.ranks, self.outputs[position])


class ShardedGraph(Graph):
    """A graph whose inputs and outputs may be `Sharded` tensors.

    Dynamo traces these as plain tensors, so its guards know nothing of layouts. The graph is therefore compiled when it
    runs, once for each combination of input layouts, and of any symbolic sizes.
    """

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        if any(isinstance(example, DTensor) for example in examples):
            raise SpmdError(HIDDEN_DTENSOR)
        spell_out_flex_attention(module)
        fails = has_failing_backward(module)  # before the rewrite, which makes autograd count writes through `.data`
        self.data_writes = rewrite_data_writes(module, examples)
        super().__init__(self.data_writes.module, examples)
        self.sharded = [at for at, example in enumerate(examples) if isinstance(example, Sharded)]
        is_whole_call = not dynamo.graph_break_of(module)[1] and dynamo.traced_function_name() == "spmd_call"
        self.module = traced_functions.as_python(module, inputs.has_random_ops)
        self.is_uncompilable = fails or bool(obstacle_in_forward(self.data_writes.module))
        self.functional = FunctionalGraph(self.data_writes.module, examples, is_whole_call, self.data_writes.uncounted)
        # No backward reads a norm's count of batches, and a later write to its statistics must not cause a replay.
        counters = {at for at in self.functional.written if not (examples[at].ndim or examples[at].is_floating_point())}
        self.unread = {*counters, *self.functional.statistics, *self.data_writes.unsaved}
        self.announced = [at for at in self.functional.written if at not in counters]
        has_stages = not self.is_uncompilable and may_have_stages(module)
        self.stages = find_stages(self.functional, examples) if has_stages else []
        self.place, self.key = Place(is_whole_call, self.line), object()
        call = current_call()
        self.sizes, self.known = Sizes(self.data_writes.module), set[Values]()
        may_change = not (is_whole_call or self.sizes) and call is not None
        self.is_unstable = may_change and keeps_changing(module, examples, call, self.line)
        if self.is_unstable:
            dynamo.stop_tracing_frame()

    def run(self, *given: Any) -> Sequence[Any]:
        """Run the graph as part of the current call. Outside a call, run it on the ranks of its sharded inputs."""
        call = current_call()
        if call is None and self.sharded:
            call = Call(given[self.sharded[0]].ranks.executor, has_split=True)
        values = self.sizes.values_in(given)
        if call is None or self._must_run_op_by_op(given) or self._has_changing_integer(call, given, values):
            return self.module(*given)
        call.graphs, call.is_one_graph = call.graphs + 1, self.place.is_whole_call
        if not self.place.is_whole_call:
            call.executor.before_fragment()

        for at in self.announced:
            if not isinstance(given[at], Sharded):  # those announce a write themselves, where it matters
                announce(given[at])
        self.data_writes.prepare(given)
        args = list(given)
        main = self._input_to_shard(call, args)
        ranks = self._ranks(call, args, main)
        parts = {}
        for at in self.sharded:
            args[at] = x = tensor.on_ranks(args[at], ranks or args[at].ranks)
            if isinstance(x, Sharded):
                # Reading the call's main input would shard it, which is left to the graph.
                parts[at] = (x.ranks.read_uncut if at == main and x.spmd_value is call.main else x.ranks.read)(
                    x.spmd_value
                )
        variant = self._variant(call, args, values, parts, main, ranks)
        if self._is_first(call, args, main) or variant.is_from_weight:
            self._adopt_split(call, variant)
            if main in parts and args[main].spmd_value is call.main:  # its layout now has the axes of the chosen mesh
                parts[main] = args[main].spmd_value.part
        call.spend(variant.compiled.footprint, self.line)

        have_changed, args = variant.indices.watch(args), variant.indices.in_place_of(args)
        replay, node = Replay(variant.replayable), None
        staged = StagedGraph(self.stages, replay) if self.stages else None

        def run_compiled(*args: Any) -> Sequence[Any]:
            nonlocal node
            with torch.enable_grad():
                local = {at: tensor.local_tensor(args[at], part, part.layout) for at, part in parts.items()}
            held = [local.get(at, x) for at, x in enumerate(args)]
            results = variant.compiled.run(*held)
            node = variant.compiled.node_of(results, held)
            return results

        kept = replay.keep(args)
        run = functools.partial(staged.run, run_compiled, args) if staged else functools.partial(run_compiled, *args)
        with self.data_writes.keeping_versions(args):
            results = self._guarded(run, lambda: self.module(*given), given, call.executor)
        if have_changed():
            return self.module(*given)
        stays_plain = self.place.is_whole_call or not (parts or variant.main_layout)
        outputs = [
            _global(result, geometry, layout, variant.ranks, stays_plain)
            for result, geometry, layout in zip(results, variant.geometries, variant.outputs)
        ]
        if staged:
            ends = staged.connect(given, kept, outputs, variant.to_local)
        else:
            outputs = single_backward.connect(replay, kept, node, results, outputs, variant.to_local)
            ends = self.functional.outputs_for(given).finish(outputs)
        if node and replay.tracks and not subclasses.has_saved_tensor_hooks():  # those would free what it keeps
            written, can_go = (
                {at: given[at] for at in self.announced},
                functools.partial(variant.compiled.can_go_backward, node),
            )
            replay.later = LaterWrites(kept, written, outputs, self.unread, can_go)
        return ends

    def _must_run_op_by_op(self, args: Sequence[Any]) -> bool:
        """Return whether compiling the graph for these arguments would be useless or wrong."""
        functional = self.functional
        computes_nothing = not (functional.result_positions or functional.written)
        if self.is_unstable or self.is_uncompilable or functional.has_open_shapes or computes_nothing:
            return True
        if functional.reads_memory and any(not isinstance(args[at].spmd_value, Base) for at in self.sharded):
            return True  # `as_strided` on a view reads the memory of its base, which the graph would not get
        return functional.writes_an_alias(args)

    def _has_changing_integer(self, call: Call, args: Sequence[Any], values: Values) -> bool:
        """Return whether a symbol that changes no shape, such as a counter of steps, has a new value in every call."""
        if not self.sizes or self.place.is_whole_call or values in self.known:
            return False
        if keeps_changing(self.module, args, call, self.line, tuple(self._geometries(values))):
            return True
        self.known.add(values)
        return False

    def _input_to_shard(self, call: Call, args: Sequence[Any]) -> int | None:
        """Return the position of the input that this graph must shard, or None if it follows its inputs' layouts."""
        for at in self.sharded:
            if args[at].spmd_value is call.main and args[at].spmd_value.cut:
                return at
        data, main = [at for at in self.sharded if at not in self.roles.parameters], self.roles.main
        bases = (args[at].spmd_value.base for at in data)
        if main is None or any(base.cut or split_dims(base.part.layout) for base in bases):
            return None
        if not (call.has_split or data):
            return main
        # A tensor that was gathered, by a fallback or a trip through NumPy, is sharded again.
        was_split = call.executor.on_mesh(call.executor.mesh).layout_by_shape(args[main].shape)
        return main if was_split or args[main].numel() >= LARGE else None

    def _is_first(self, call: Call, args: Sequence[Any], main: int | None) -> bool:
        """Return whether `main` is the first tensor of the call to be sharded."""
        if main is None or not call.has_split:
            return main is not None
        return main in self.sharded and args[main].spmd_value is call.main

    def _may_start_from_weight(self, call: Call, args: Sequence[Any], main: int | None) -> bool:
        is_plain = self.roles.trainable_input is not None and self.roles.trainable_input not in self.sharded
        return is_plain and (self._is_first(call, args, main) or (main is None and not call.has_split))

    def _ranks(self, call: Call, args: Sequence[Any], main: int | None) -> MeshExecutor | None:
        """Return the mesh executor to run on, or None if this graph may choose the mesh."""
        others = [args[at].ranks for at in self.sharded if at != main]
        starts_sharding = self._is_first(call, args, main) or self._may_start_from_weight(call, args, main)
        if starts_sharding and call.may_choose_mesh and not others:
            return None
        return others[0] if others and main is None else call.executor.on_mesh(call.executor.mesh)

    def _variant(
        self,
        call: Call,
        args: Sequence[Any],
        values: Values,
        parts: dict[int, LocalShard],
        main: int | None,
        ranks: MeshExecutor | None,
    ) -> _Variant:
        """Find or compile the variant for these inputs."""
        executor, chunked = call.executor, call.has_dtensors and self.place.is_whole_call
        layouts = tuple(
            (at, part.layout if split_dims(part.layout) else (), part.tensor.stride()) for at, part in parts.items()
        )
        roles = self._roles_for(executor, args, self.key)
        if not self._may_start_from_weight(call, args, main):
            roles = dataclasses.replace(roles, trainable_input=None)
        indices = tuple(roles.constant_indices.items())
        key = ranks and ranks.identity, main, chunked, layouts, values, roles.trainable_input, indices
        variants = executor.variants.setdefault(self, {})
        if key in variants and variants[key].is_current():
            return variants[key]
        if read_again([args[at] for at in roles.constant_indices]):  # a plan must be filed under what it has read
            return self._variant(call, args, values, parts, main, ranks)

        if main is not None and not (self.sharded or call.has_split):
            inputs.check_shard(args[main].shape, executor.options.shard)
        roles = dataclasses.replace(roles, main=main, written=frozenset(self.functional.returned))
        with executor.compiling(self.line):
            variants[key] = self._compile(executor, args, values, parts, roles, ranks, chunked)
        return variants[key]

    @in_one_chunk
    def _compile(
        self,
        executor: Executor,
        args: Sequence[Any],
        values: Values,
        parts: dict[int, LocalShard],
        roles: InputRoles,
        ranks: MeshExecutor | None,
        chunked: bool,
    ) -> _Variant:
        sharded = {
            at: ShardedInput(args[at].spmd_value.geometry, part.layout)
            for at, part in parts.items()
            if split_dims(part.layout)
        }
        context = ranks and ranks.mesh, chunked, sorted(chunk_dims(each.layout) for each in sharded.values())
        recall = Recall(executor, self.outline, args, roles, repr(context))
        tracked = [isinstance(x, torch.Tensor) and x.requires_grad for x in args]

        def plan_at(
            values: Values, local: Sequence[Any], sharded: dict[int, ShardedInput], decisions: Decisions | None
        ) -> tuple[GraphPlan, dict[int, Any]]:
            module = self.functional.with_inputs_copied(except_at=sharded)  # a marker is a copy too
            numbers = self.sizes.specialize(module, values)
            examples = subclasses.fakes_of(self.sizes.without_integers(local), tracked)
            given = examples, sharded, self._geometries(values), roles, self.place
            return plan_sharded_graph(module, *given, executor, ranks, chunked, decisions), numbers

        def at_other_sizes(decisions: Decisions) -> Iterator[Iterator[Callable[[], GraphPlan]]]:
            def plan_of(other: Values) -> GraphPlan:
                whole = self.sizes.inputs_at(other, args)
                grown = {at: each.resized(whole[at]) for at, each in sharded.items()}
                held = {at: chosen.held_shape(*each) for at, each in grown.items()}
                given = [_dense_like(local[at], held[at]) if at in held else x for at, x in enumerate(whole)]
                return plan_at(other, given, grown, recall.completed(plan, decisions))[0]

            groups = self.sizes.others(values, plan.mesh)
            return ((functools.partial(plan_of, other) for other in group) for group in groups)

        local = [parts[at].tensor if at in parts else x for at, x in enumerate(args)]
        plan, numbers = plan_at(values, local, sharded, recall.decisions)
        plan.at_other_sizes, plan.programs = at_other_sizes if self.sizes else None, self.programs
        chosen = ranks or executor.on_mesh(plan.mesh)
        compiled = chosen.compile(plan, args, parts)
        recall.note(plan, compiled)
        compiled = compiled._replace(run=functools.partial(self.sizes.run, recall.confirming(compiled.run), numbers))
        split, main, main_layout = plan.split, roles.main, None
        assert split is not None
        if main is not None and split.dims and not split.from_weight:
            main_layout = chunk_layout(args[main].shape, split.dims, split.mesh)
        has_random_ops = self._may_be_random if plan.has_random_ops is None else plan.has_random_ops
        replayable = Replayable(self.functional, self.line, has_random_ops, executor.options.eager_random, chosen)
        replayable.main = (main, main_layout) if main is not None and main_layout else None
        indices = PlannedIndices(roles, args, self.module, self.line)
        watches = REGISTRY.watch_user_rules(), recall.is_current
        outputs = self._geometries(values), plan.outputs
        return _Variant(compiled, chosen, *outputs, main_layout, split.from_weight, replayable, indices, watches)

    @functools.cached_property
    def _may_be_random(self) -> bool:
        return inputs.has_random_ops(self.data_writes.module)

    def _geometries(self, values: Values) -> list[Geometry | None]:
        """Describe each result of the functional graph at these sizes."""
        traced = map(dynamo.traced_value, self.functional.result_positions)
        return [self.sizes.geometry(x, values).dense() if isinstance(x, torch.Tensor) else None for x in traced]

    def _adopt_split(self, call: Call, variant: _Variant) -> None:
        """Make the mesh and the main input's layout, which the first graph has chosen, hold for the whole call."""
        call.executor.mesh, call.may_choose_mesh, call.has_split = variant.ranks.mesh, False, True
        if base := call.main:
            if base.ranks is not variant.ranks:
                base.ranks, base.part = variant.ranks, dataclasses.replace(base.part, layout=variant.ranks.whole)
            base.cut = variant.main_layout


def _global(result: Any, geometry: Geometry | None, layout: Layout, ranks: MeshExecutor, stays_plain: bool) -> Any:
    """Wrap a graph's local result as a `Sharded` tensor with no history, unless it is handed on as it is."""
    if geometry is None or (stays_plain and not split_dims(layout)):
        return result
    ranks.remember(geometry.shape, layout)
    return Sharded(Base(geometry, LocalShard(result.detach(), layout), ranks))


def _dense_like(x: torch.Tensor, shape: tuple[int, ...]) -> Geometry:
    return Geometry(shape, tuple(dense_strides(shape, dim_order(x))), 0, x.dtype, x.device)
