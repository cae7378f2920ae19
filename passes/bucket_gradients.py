"""Reduce the weights' gradients in a few large messages, each started as soon as its last gradient exists.

    before:  a = redistribute(grad_a)    Partial -> Replicate      after:  bucket = reduce_bucket([grad_a, grad_b])
             b = redistribute(grad_b)    Partial -> Replicate              a, b = bucket

Casts and views between a sum and the output, such as autocast adds, move behind the bucket.

A gradient that every rank computes in full joins in too, as the first rank's copy. Ranks run different kernels, so
only that makes the gradients, and with them the weights, identical to the last bit.
"""

import math
import operator
from collections import Counter, defaultdict

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.sharding.placements import REPLICATE, SUM, replicated, with_placement
from spmd_compiler.sharding.routes import RouteStep

aten = torch.ops.aten
BUCKET_BYTES = 4 << 20
# Nothing hides the last bucket, so it is small. On GPUs, where each costs the host a launch, those before it grow.
GROWTH_ON_GPUS = (1, 4, 8)
EXACT = (
    aten._to_copy.default,
    torch.ops.prims.convert_element_type.default,
    aten.clone.default,
    aten._unsafe_view.default,
    aten.add.Tensor,
)


def bucket_gradients(program: ir.Program, limit: int = BUCKET_BYTES) -> None:
    if math.prod(program.mesh) == 1:
        return
    outputs = program.outputs
    limits = [limit * factor for factor in (GROWTH_ON_GPUS if program.machine.has_gpus else [1])]
    positions: dict[fx.Node, list[int]] = defaultdict(list)
    sums: dict[fx.Node, fx.Node] = {}  # for a partial gradient, the all-reduce that it went through
    delayed: set[fx.Node] = set()
    for position, primal in program.gradients.items():
        if primal not in program.weights or position in program.output_layouts:
            continue
        if (tail := _tail(outputs[position])) and not ir.step_of(tail[0]):
            delayed.update(node for node in tail if not ir.step_of(node))
            sums |= {_before_sums(node): node for node in tail if ir.step_of(node)}
        elif partials := _unreduced(outputs[position]):
            positions[partials].append(position)

    for members in _fill_buckets([node for node in program.graph.nodes if node in positions or node in sums], limits):
        for member, reduced in zip(members, _reduce(program, members)):
            for position in positions[member]:
                outputs[position] = reduced
            if member in sums:
                sums[member].replace_all_uses_with(reduced)
    for node in [node for node in program.graph.nodes if node in delayed]:
        program.graph.output_node().prepend(node)
    program.graph.output_node().args = (outputs,)
    for node in reversed(program.graph.nodes):
        if ir.step_of(node) and not node.users:
            program.graph.erase_node(node)


def _is_sum(node: fx.Node) -> bool:
    step = ir.step_of(node)
    return bool(step and step.before == SUM and step.kind == "all_reduce" and len(node.users) == 1)


def _before_sums(node: fx.Node) -> fx.Node:
    while _is_sum(node):
        node = node.all_input_nodes[0]
    return node


def _tail(gradient: fx.Node | None) -> list[fx.Node] | None:
    """Return the nodes from all-reduces to a gradient, if they serve nothing else and are exact, so may move."""
    if gradient is None or not ir.is_backward(gradient) or len(gradient.users) > 1:
        return None
    if _is_sum(gradient):
        source = _before_sums(gradient)
        return [gradient] if all(each in (SUM, REPLICATE) for each in ir.layout_of(source)) else None
    is_exact = gradient.target in EXACT or getattr(gradient.target, "is_view", False)
    tails = list(map(_tail, gradient.all_input_nodes)) if is_exact and ir.is_tensor(gradient) else [None]
    if None in tails or set(ir.layout_of(gradient)) != {REPLICATE}:
        return None
    return [gradient, *(node for tail in tails for node in tail or ())]


def _unreduced(gradient: fx.Node | None) -> fx.Node | None:
    """Return the value before the all-reduces that serve this gradient alone, or None if it is gathered anyway."""
    if gradient is None or not ir.is_backward(gradient):
        return None
    step = ir.step_of(partials := _before_sums(gradient))
    return None if step and step.kind == "all_gather" else partials


def _fill_buckets(gradients: list[fx.Node], limits: list[int]) -> list[list[fx.Node]]:
    """Fill buckets from the last gradient to the first. `limits` are their sizes in that order; the last repeats."""
    buckets: list[list[fx.Node]] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[fx.Node], int]] = {}  # with the bytes that still fit
    counts: Counter[tuple[torch.dtype, torch.device]] = Counter()
    for gradient in reversed(gradients):
        kind, size = (ir.value_of(gradient).dtype, ir.value_of(gradient).device), ir.type_of(gradient).nbytes
        if size >= limits[-1]:  # alone, it is reduced without a copy
            buckets.append([gradient])
            continue
        members, room = filling.get(kind, ([], 0))
        if room <= 0 or size - room > limits[0]:  # a bucket may overflow, but only by the least size
            room, counts[kind] = limits[min(counts[kind], len(limits) - 1)], counts[kind] + 1
            buckets.append(members := [])
        members.insert(0, gradient)
        filling[kind] = members, room - size
    return buckets[::-1]


def _reduce(program: ir.Program, members: list[fx.Node]) -> list[fx.Node]:
    graph, origin = program.graph, ir.Origin(backward=True, user_op="gradients")
    partials, following = [], ir.first_slot_after(members[-1])
    for partial in members:
        for axis, ranks in enumerate(program.mesh):
            if ranks > 1 and (layout := ir.layout_of(partial))[axis] != SUM:
                partial = ir.insert_step(RouteStep(axis, layout, with_placement(layout, axis, SUM)), partial, following)
                ir.note(partial, origin)
        partials.append(partial)
    with graph.inserting_before(following):
        bucket = graph.call_function(ir.reduce_bucket, (partials,))
    ir.set_value(bucket, list(map(ir.value_of, members)))
    ir.note(bucket, origin)
    # The results are read last, so that the rest of the backward runs while the message is in flight.
    with graph.inserting_before(graph.output_node()):
        results = [graph.call_function(operator.getitem, (bucket, index)) for index in range(len(members))]
    layout = replicated(len(program.mesh))
    for result, member in zip(results, members):
        ir.set_value(result, ir.value_of(member))
        ir.note(result, origin, ir.Placed(layout, layout))
    return results
