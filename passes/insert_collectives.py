"""Make every change of layout a node of its own. Afterwards each op finds its operands as its choice wants them.

    before:  y = convolution(x, w)     x: Shard(3)        after:  h = halo_exchange(x)       Halo(3)
             return y                                             y = convolution(h, w)      Shard(3)
                                                                  z = redistribute(y)        Replicate
                                                                  return z

A converted value is reused: the backward of a convolution reads the halo that its forward fetched.
"""

from collections import defaultdict
from itertools import pairwise

from torch import fx

from spmd_compiler import ir
from spmd_compiler.sharding.placements import (
    REPLICATE,
    SUM,
    Halo,
    Layout,
    Overlap,
    TensorType,
    replicated,
    with_placement,
)
from spmd_compiler.sharding.routes import RouteStep, find_route, route_cost
from spmd_compiler.torch_private import schemas


def insert_collectives(program: ir.Program) -> None:
    graph, unsharded = program.graph, replicated(len(program.mesh))
    versions: dict[fx.Node, dict[Layout, fx.Node]] = defaultdict(dict)
    output_layouts: dict[fx.Node, list[Layout]] = defaultdict(list)
    for position, value in enumerate(program.outputs):
        output_layouts[value].append(program.output_layout(position))

    def add(step: RouteStep, source: fx.Node, reason: fx.Node, before: fx.Node) -> fx.Node:
        node = ir.insert_step(step, source, before)
        ir.inherit(node, reason)
        return node

    def convert(value: fx.Node, target: Layout, reason: fx.Node, before: fx.Node) -> fx.Node:
        """Return `value` in the layout `target`, by the cheapest route from a layout in which it already exists."""
        known, tensor = versions[value], ir.type_of(value)
        if target in known:
            return known[target]
        sources = [layout for layout in known if not any(isinstance(p, Halo | Overlap) for p in layout)] or known
        if ir.is_backward(reason):  # a copy that was gathered only to leave the graph is too large to keep
            sources = [
                layout for layout in sources if known[layout].users or layout not in output_layouts[value]
            ] or sources
        stops = [min(sources, key=lambda layout: route_cost(tensor, layout, target, program.mesh)), target]
        shared = ir.info(value).shared_halo
        if shared and sends(tensor, *stops) and not sends(tensor, shared.unpadded, target):
            stops[1:1] = shared.fetched, shared.unpadded
        for source, stop in pairwise(stops):
            for step in find_route(tensor, source, stop, program.mesh):
                if step.target not in known:
                    known[step.target] = add(step, known[step.source], reason, before)
        return known[target]

    def sends(tensor: TensorType, source: Layout, target: Layout) -> bool:
        return any(step.communicates for step in find_route(tensor, source, target, program.mesh))

    def operand(value: fx.Node, target: Layout, op: fx.Node) -> fx.Node:
        """Convert an operand. An idle rank would drop its part of a partial bias, so then the first gets all of it."""
        idling = [
            axis
            for axis, work in enumerate(ir.choice_of(op).work)
            if work
            and target[axis] == SUM
            and work[-1]
            and len(set(work)) < len(work)
            and ir.layout_of(value)[axis] != REPLICATE
        ]
        layout = tuple(REPLICATE if axis in idling else placement for axis, placement in enumerate(target))
        node = convert(value, layout, op, op)
        for axis in idling:
            step = RouteStep(axis, layout, with_placement(layout, axis, SUM))
            node, layout = add(step, node, op, op), step.target
        return node

    for node in list(graph.nodes):
        if ir.is_op(node):
            wanted = iter(ir.choice_of(node).layouts)
            node.args, node.kwargs = ir.map_arguments(
                node,
                lambda x, node=node, wanted=wanted: operand(x, next(wanted), node) if ir.is_tensor(x) else x,  # type: ignore[misc]
            )
        if ir.is_tensor(node):
            versions[node][ir.layout_of(node)] = node
            # What leaves the graph is converted at once, and so in the phase that made it.
            written = [unsharded for user in node.users if schemas.is_mutable(user.target)]
            following = ir.first_slot_after(node)
            for target in (ir.reduced_layout_of(node), *output_layouts[node], *written):
                convert(node, target, node, following)
    graph.output_node().args = (
        [versions[x][program.output_layout(at)] if ir.is_tensor(x) else x for at, x in enumerate(program.outputs)],
    )
    for node in reversed(graph.nodes):
        if ir.step_of(node) and not node.users:
            graph.erase_node(node)
