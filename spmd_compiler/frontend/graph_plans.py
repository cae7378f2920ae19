"""Decides how a graph's outputs lie, since autograd must know their local shapes before the graph is compiled."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.eager.ranks import Ranks, Team
from spmd_compiler.eager.values import Geometry, Part
from spmd_compiler.frontend.graph_edges import Edges
from spmd_compiler.local import edge_markers
from spmd_compiler.planner import pipeline
from spmd_compiler.planner.graph_plan import GraphPlan, Place
from spmd_compiler.planner.inputs import InputRoles
from spmd_compiler.planner.joint_graphs import joint_graph_of
from spmd_compiler.rules.registry import is_random
from spmd_compiler.sharding.chunk_layouts import edge_dims, edge_layout
from spmd_compiler.sharding.placements import Layout, split_dims
from spmd_compiler.torch_private import autograd, dynamo, subclasses


def plan_graph(
    edges: Edges,
    args: Sequence[Any],
    parts: dict[int, Part],
    roles: InputRoles,
    place: Place,
    team: Team,
    ranks: Ranks | None,
    chunked: bool,
) -> GraphPlan:
    """`parts` are those of the sharded `args`. Without `ranks`, it chooses the mesh.

    `chunked` asks for outputs that DTensors can hold.
    """
    module, options = dynamo.copy_dynamo_graph(edges.module), team.options
    options = dataclasses.replace(options, frugal=not place.is_whole_call)
    _mark_inputs(module, edges, args, parts)
    held = [parts[at].tensor if at in parts else x for at, x in enumerate(args)]
    examples = subclasses.fakes_of(held, [isinstance(x, torch.Tensor) and x.requires_grad for x in args])
    # Only the search for a split needs the backward.
    searches = roles.has_start and options.shard is None
    with subclasses.tracing_context_of(examples), torch.set_grad_enabled(searches and torch.is_grad_enabled()):
        joint = joint_graph_of(autograd.copy_module(module), examples, options)
    planner = pipeline.Planner(joint, roles, options, aliases=False)
    ranks = ranks or team.ranks_on(planner.choose_mesh(team.count))
    split = planner.choose_split(ranks.mesh)
    found = pipeline.output_layouts(planner.run(split, "propagate"))
    layouts = [found.get(number, ranks.whole) for number in range(len(edges.geometries))]
    made = {
        each.shape: x for each, x in zip(edges.geometries, layouts) if each and len(each.shape) > 2 and split_dims(x)
    }
    for number, geometry in enumerate(() if place.is_whole_call else edges.geometries):
        if geometry and layouts[number] == ranks.whole:  # such as `zeros`, which a later graph will fill
            layouts[number] = made.get(geometry.shape) or ranks.layout_by_shape(geometry.shape) or ranks.whole
    if chunked:
        pairs = zip(edges.geometries, layouts)
        layouts = [edge_layout(each.shape, edge_dims(layout), ranks.mesh) if each else layout for each, layout in pairs]
    _mark_outputs(module, edges.geometries, layouts, ranks)
    draws = any(is_random(node.target) for node in joint.graph.nodes)
    return GraphPlan(module, examples, roles, options, place, split, layouts, draws)


def _mark_inputs(module: fx.GraphModule, edges: Edges, args: Sequence[Any], parts: dict[int, Part]) -> None:
    graph = module.graph
    for at, node in enumerate(graph.find_nodes(op="placeholder")):
        is_split = at in parts and split_dims(parts[at].layout)
        if not (is_split or at in edges.returned):
            continue
        with graph.inserting_before(ir.first_slot_after(node)):
            if is_split:
                new = _marker(
                    graph, edge_markers.to_global, node, args[at].shape, args[at].value.geometry, parts[at].layout
                )
            else:
                new = graph.call_method("clone", (node,))
        node.replace_all_uses_with(new, lambda user, new=new: user is not new)  # type: ignore[misc]
    module.recompile()


def _mark_outputs(
    module: fx.GraphModule, geometries: Sequence[Geometry | None], layouts: Sequence[Layout], ranks: Ranks
) -> None:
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
