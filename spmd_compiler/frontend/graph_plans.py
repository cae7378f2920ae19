"""Decides what must be known before a graph is compiled: the mesh, and the layouts of the graph's outputs.

Process groups must exist before Inductor runs, and autograd must know the local shapes of the outputs. Either decision
costs an extra trace of the graph, so the plan cache keeps both.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.eager.executor import Executor, MeshExecutor
from spmd_compiler.eager.values import Geometry
from spmd_compiler.local import edge_markers
from spmd_compiler.planner import cache, pipeline
from spmd_compiler.planner.decisions import Decisions, split_from_json
from spmd_compiler.planner.graph_plan import GraphPlan, Place
from spmd_compiler.planner.inputs import InputRoles
from spmd_compiler.planner.joint_graphs import joint_graph_of
from spmd_compiler.planner.pins import pins_in
from spmd_compiler.rules.registry import is_random
from spmd_compiler.sharding.chunk_layouts import chunk_dims, chunk_layout
from spmd_compiler.sharding.placements import Layout, Shard, chunk_bounds, replicated, split_dims
from spmd_compiler.torch_private import dynamo, traced_hooks


class ShardedInput(NamedTuple):
    geometry: Geometry  # of the global tensor
    layout: Layout

    def resized(self, geometry: Geometry) -> "ShardedInput":
        """Return the like of this input at another size. The ranks share what is added."""

        def grown(old: Shard, size: int) -> Shard:
            ranks, period = len(old.sizes), size // old.repeats
            if old.bounds == chunk_bounds(old.period, ranks):
                return Shard(old.dim, chunk_bounds(period, ranks), old.repeats)
            bounds = (bound + (period - old.period) * rank // ranks for rank, bound in enumerate(old.bounds))
            return Shard(old.dim, tuple(bounds), old.repeats)

        layout = tuple(grown(p, geometry.shape[p.dim]) if isinstance(p, Shard) else p for p in self.layout)
        return ShardedInput(geometry, layout)


def plan_gathering_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    roles: InputRoles,
    place: Place,
    executor: Executor,
    recalled: Decisions | None,
) -> GraphPlan:
    """Plan a graph whose inputs and outputs are replicated. Only the mesh is left to decide."""
    options, split = executor.options, recalled.split if recalled else None
    outputs = len(ir.outputs_of(module.graph))
    plan = GraphPlan(module, examples, roles, options, place, options.mesh_shape(executor.count), [], split, recalled)

    def search() -> tuple[int, ...]:
        with plan.compiling():
            joint = joint_graph_of(module, examples, options)
        return pipeline.Planner(joint, roles, options).choose_mesh(executor.count)

    has_choice = len(sympy.divisors(executor.count)) > 2 or any(len(axes) > 1 for _, axes in pins_in(module))
    if split:
        plan.mesh = split.mesh
    elif options.leaves_mesh_open and has_choice and roles.has_start:
        plan.mesh = tuple(_cached(search, plan, executor, "mesh", executor.count))
    plan.outputs = [replicated(len(plan.mesh))] * outputs
    return plan


def _cached(compute: Callable[[], Any], plan: GraphPlan, executor: Executor, *question: object) -> Any:
    """Return what `compute` gives for the plan's graph, from the plan cache if that has it."""
    if not (executor.is_live and cache.can_key(plan.module)):
        return compute()
    name = cache.digest(cache.plan_key(plan.module, plan.examples, plan.roles, plan.options), question)
    if (value := cache.load(name)) is None:
        cache.store(name, value := compute())
    return value


def plan_sharded_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    sharded: dict[int, ShardedInput],
    geometries: Sequence[Geometry | None],
    roles: InputRoles,
    place: Place,
    executor: Executor,
    ranks: MeshExecutor | None,
    chunked: bool,
    recalled: Decisions | None,
) -> GraphPlan:
    """Plan a graph that takes and returns shards, and put markers into `module` for those.

    `examples` are fakes of the local inputs, and `geometries` describes the global outputs. Without `ranks`, the mesh
    is chosen here. `chunked` asks for outputs that are cut as `torch.chunk` cuts, so that DTensors can hold them.
    """
    options = dataclasses.replace(executor.options, shares_budget=not place.is_whole_call)
    _mark_inputs(module, sharded)
    plan = GraphPlan(module, examples, roles, options, place, ranks.mesh if ranks else (), [], None, recalled)

    def propagate() -> dict[str, Any]:
        searches = roles.has_start and options.shard is None and not recalled  # only the search needs the backward
        tracks = torch.is_grad_enabled() and bool(searches or traced_hooks.hooked_values(module))
        with plan.compiling(), torch.set_grad_enabled(tracks):
            joint = joint_graph_of(module, examples, options)
        planner = pipeline.Planner(joint, roles, options, aliases=False)
        split = recalled.split if recalled else planner.choose_split(plan.mesh or planner.choose_mesh(executor.count))
        found = pipeline.output_layouts(planner.run(split, "propagate"))
        whole = replicated(len(split.mesh))
        return {
            "split": dataclasses.asdict(split),
            "layouts": [edge_markers.encode(found.get(number, whole)) for number in range(len(geometries))],
            "has_random_ops": any(is_random(node.target) for node in joint.graph.nodes),
        }

    counts = [len(each.shape) for each in geometries if each]
    if recalled and recalled.outputs and [count for count, _ in recalled.outputs] == counts:
        # A call's results are cut anew anyway, so their split dimensions are enough.
        plan.split, known = recalled.split, (dims for _, dims in recalled.outputs)
        layouts = [_chunked(each, next(known) if each else (), plan.split.mesh) for each in geometries]
    else:
        found = _cached(propagate, plan, executor, "layouts", plan.mesh or executor.count, recalled and recalled.split)
        plan.split, plan.has_random_ops = split_from_json(found["split"]), found["has_random_ops"]
        layouts = list(map(edge_markers.decode, found["layouts"]))
    plan.mesh, ranks = plan.split.mesh, ranks or executor.on_mesh(plan.split.mesh)
    if not place.is_whole_call:
        layouts = _sharded_by_shape(geometries, layouts, ranks)
    if chunked:
        layouts = [_chunked(each, chunk_dims(layout), ranks.mesh) for each, layout in zip(geometries, layouts)]
    _mark_outputs(module, geometries, layouts, ranks)
    plan.outputs = layouts
    if place.is_whole_call:
        plan.output_dims = [(len(each.shape), chunk_dims(layout)) for each, layout in zip(geometries, layouts) if each]
    return plan


def _chunked(geometry: Geometry | None, dims: Sequence[int], mesh: tuple[int, ...]) -> Layout:
    return chunk_layout(geometry.shape, dims, mesh) if geometry else replicated(len(mesh))


def _sharded_by_shape(
    geometries: Sequence[Geometry | None], layouts: Sequence[Layout], ranks: MeshExecutor
) -> list[Layout]:
    """Shard each replicated output like another tensor of its shape. It may be `zeros` that a later graph fills."""
    pairs = list(zip(geometries, layouts))
    sharded = {each.shape: layout for each, layout in pairs if each and len(each.shape) > 2 and split_dims(layout)}
    chosen = []
    for geometry, layout in pairs:
        if geometry and layout == ranks.whole:
            layout = sharded.get(geometry.shape) or ranks.layout_by_shape(geometry.shape) or ranks.whole
        chosen.append(layout)
    return chosen


def _mark_inputs(module: fx.GraphModule, sharded: dict[int, ShardedInput]) -> None:
    """Put a `to_global` marker after each sharded input."""
    graph, inputs = module.graph, module.graph.find_nodes(op="placeholder")
    for at, (geometry, layout) in sharded.items():
        with graph.inserting_before(ir.first_slot_after(node := inputs[at])):
            new = _marker(graph, edge_markers.to_global, node, geometry.shape, geometry, layout)
        node.replace_all_uses_with(new, lambda user, new=new: user is not new)  # type: ignore[misc]
    module.recompile()


def _mark_outputs(
    module: fx.GraphModule, geometries: Sequence[Geometry | None], layouts: Sequence[Layout], ranks: MeshExecutor
) -> None:
    """Put a `to_local` marker before each sharded output."""
    graph, outputs = module.graph, ir.outputs_of(module.graph)
    for number, (geometry, layout) in enumerate(zip(geometries, layouts)):
        if geometry and split_dims(layout):
            with graph.inserting_before(graph.output_node()):
                shape = ranks.held_shape(geometry, layout)
                outputs[number] = _marker(graph, edge_markers.to_local, outputs[number], shape, geometry, layout)
    graph.output_node().args = (tuple(outputs),)
    module.recompile()


def _marker(graph: fx.Graph, op: Any, x: fx.Node, shape: Sequence[int], like: Geometry, layout: Layout) -> fx.Node:
    marker = graph.call_function(op, (x, list(shape), list(like.order), edge_markers.encode(layout)))
    dynamo.set_traced_value(marker, dynamo.traced_value(x))  # AOTAutograd caches no method call on a node without one
    return marker
