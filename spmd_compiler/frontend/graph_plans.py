"""Decides what must be known before a graph is compiled: the mesh, and the layouts of the graph's outputs.

Process groups must exist before Inductor runs, and autograd must know the local shapes of the outputs. Either decision
costs an extra trace of the graph.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.eager.executor import Executor, MeshExecutor
from spmd_compiler.eager.values import Geometry, LocalShard
from spmd_compiler.frontend.aliasing import FunctionalGraph
from spmd_compiler.local import edge_markers
from spmd_compiler.planner import cache, pipeline
from spmd_compiler.planner.graph_plan import GraphPlan, Place
from spmd_compiler.planner.inputs import InputRoles
from spmd_compiler.planner.joint_graphs import joint_graph_of
from spmd_compiler.planner.pins import pins_in
from spmd_compiler.rules.registry import REGISTRY, is_random
from spmd_compiler.sharding.chunk_layouts import chunk_dims, chunk_layout
from spmd_compiler.sharding.placements import Layout, replicated, split_dims
from spmd_compiler.torch_private import subclasses, traced_hooks


def plan_gathering_graph(
    module: fx.GraphModule, examples: Sequence[Any], roles: InputRoles, place: Place, executor: Executor
) -> GraphPlan:
    """Plan a graph whose inputs and outputs are replicated. Only the mesh is left to decide."""
    mesh = _choose_mesh(module, examples, roles, executor)
    outputs = [replicated(len(mesh))] * len(ir.outputs_of(module.graph))
    return GraphPlan(module, examples, roles, executor.options, place, mesh, outputs)


def _choose_mesh(
    module: fx.GraphModule, examples: Sequence[Any], roles: InputRoles, executor: Executor
) -> tuple[int, ...]:
    options = executor.options
    has_choice = len(sympy.divisors(executor.count)) > 2 or any(len(axes) > 1 for _, axes in pins_in(module))
    if not (options.leaves_mesh_open and has_choice and roles.has_start):
        return options.mesh_shape(executor.count)

    def search() -> tuple[int, ...]:
        return pipeline.Planner(joint_graph_of(module, examples, options), roles, options).choose_mesh(executor.count)

    if not executor.is_live or REGISTRY.has_halo_functions:  # no key can cover what a user's function computes
        return search()
    key = cache.digest(
        cache.settings_digest(module, roles, options), executor.count, cache.graph_digest(module, examples)
    )
    if not (mesh := cache.load(key)):
        cache.store(key, mesh := search())
    return tuple(mesh)


def plan_sharded_graph(
    functional: FunctionalGraph,
    args: Sequence[Any],
    parts: dict[int, LocalShard],
    roles: InputRoles,
    place: Place,
    executor: Executor,
    ranks: MeshExecutor | None,
    chunked: bool,
) -> GraphPlan:
    """Plan a graph that takes and returns shards.

    `parts` holds the local shards of the `Sharded` tensors among `args`, by position. Without `ranks`, the mesh is
    chosen here. `chunked` asks for outputs that are cut as `torch.chunk` cuts, so that DTensors can hold them.
    """
    sharded = {at: part for at, part in parts.items() if split_dims(part.layout)}
    module = functional.with_inputs_copied(except_at=sharded)  # a marker is a copy too
    options = dataclasses.replace(executor.options, shares_budget=not place.is_whole_call)
    _mark_inputs(module, args, sharded)
    local = [parts[at].tensor if at in parts else x for at, x in enumerate(args)]
    examples = subclasses.fakes_of(local, [isinstance(x, torch.Tensor) and x.requires_grad for x in args])
    searches = roles.has_start and options.shard is None  # only the search for a split needs the backward
    tracks = torch.is_grad_enabled() and bool(searches or traced_hooks.hooked_values(module))
    with subclasses.tracing_context_of(examples), torch.set_grad_enabled(tracks):
        joint = joint_graph_of(module, examples, options)
    planner = pipeline.Planner(joint, roles, options, aliases=False)
    ranks = ranks or executor.on_mesh(planner.choose_mesh(executor.count))
    split = planner.choose_split(ranks.mesh)

    propagated = pipeline.output_layouts(planner.run(split, "propagate"))
    layouts = [propagated.get(number, ranks.whole) for number in range(len(functional.geometries))]
    if not place.is_whole_call:
        layouts = _sharded_by_shape(functional.geometries, layouts, ranks)
    if chunked:
        pairs = zip(functional.geometries, layouts)
        layouts = [
            chunk_layout(each.shape, chunk_dims(layout), ranks.mesh) if each else layout for each, layout in pairs
        ]
    _mark_outputs(module, functional.geometries, layouts, ranks)
    has_random_ops = any(is_random(node.target) for node in joint.graph.nodes)
    return GraphPlan(module, examples, roles, options, place, ranks.mesh, layouts, split, has_random_ops)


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


def _mark_inputs(module: fx.GraphModule, args: Sequence[Any], parts: dict[int, LocalShard]) -> None:
    """Put a `to_global` marker after each sharded input."""
    graph = module.graph
    for at, node in enumerate(graph.find_nodes(op="placeholder")):
        if at not in parts:
            continue
        with graph.inserting_before(ir.first_slot_after(node)):
            new = _marker(
                graph, edge_markers.to_global, node, args[at].shape, args[at].spmd_value.geometry, parts[at].layout
            )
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
    return graph.call_function(op, (x, list(shape), list(like.order), edge_markers.encode(layout)))
