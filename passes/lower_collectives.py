"""Replace our pure, chained collectives with those that really send, which Inductor runs in graph order.

    before:  got = spmd.all_to_all(x, ..., after=[previous])      after:  sent = all_to_all_single(x, ...)
             ...                                                          ...
             y = view(got)                                                y = view(wait_tensor(sent))

On NCCL an all-to-all becomes `send_receive`, which names only the peers that the rank trades with. The pass runs
last, once the graph is split into forward and backward, and nothing will reorder it any more.
"""

from __future__ import annotations

from itertools import pairwise

from torch import fx

from spmd_compiler import ir
from spmd_compiler.torch_private import node_meta, tracing
from spmd_compiler.torch_private.distributed import FUNCTIONAL
from spmd_compiler.transport import collectives, neighbours
from spmd_compiler.transport.wiring import Wiring

LOWERED = {
    collectives.all_to_all: FUNCTIONAL.all_to_all_single.default,
    collectives.all_gather: FUNCTIONAL.all_gather_into_tensor.default,
    collectives.all_reduce: FUNCTIONAL.all_reduce.default,
    collectives.reduce_scatter: FUNCTIONAL.reduce_scatter_tensor.default,
    collectives.broadcast: FUNCTIONAL.broadcast.default,
}


def lower_collectives(graph: fx.Graph, wiring: Wiring) -> None:
    for node in graph.find_nodes(op="call_function", target=collectives.keep):
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
    calls = [node for node in graph.nodes if node.target in LOWERED]
    for node in calls:
        _lower(node, wiring)
    order = {node: position for position, node in enumerate(graph.nodes)}
    on_nccl = [node for node in calls if _is_point_to_point(node, wiring)]
    deadlines = {} if wiring.gradient_group or wiring.independent_groups else _next_on_another_group(on_nccl)
    for node in calls:
        # Wait as late as possible. A rank that only sends waits at the end.
        users = list(node.users)
        with graph.inserting_before(min([*users, deadlines.get(node, graph.output_node())], key=order.__getitem__)):
            wait = graph.call_function(FUNCTIONAL.wait_tensor.default, (node,))
        node_meta.copy_meta(wait, node)
        for user in users:
            user.replace_input_with(node, wait)
    if wiring.captured and on_nccl:
        _announce_before(on_nccl[0])


def _is_point_to_point(node: fx.Node, wiring: Wiring) -> bool:
    return ir.value_of(node).device.type in wiring.point_to_point


def _lower(node: fx.Node, wiring: Wiring) -> None:
    if node.target is collectives.all_to_all and _is_point_to_point(node, wiring):
        x, received, sent, group, _ = node.args
        node.target = neighbours.send_receive
        node.args = (x, *neighbours.with_peers(sent), *neighbours.with_peers(received), group)  # type: ignore[arg-type]
    else:
        node.target, node.args = LOWERED[node.target], node.args[:-1]


def _next_on_another_group(calls: list[fx.Node]) -> dict[fx.Node, fx.Node]:
    found: dict[fx.Node, fx.Node] = {}
    for node, following in reversed(list(pairwise(calls))):
        if other := (following if following.args[-1] != node.args[-1] else found.get(following)):
            found[node] = other
    return found


def _announce_before(collective: fx.Node) -> None:
    graph, x = collective.graph, collective.all_input_nodes[0]
    with graph.inserting_before(collective), tracing.fake_mode_of(graph):
        ir.set_value(graph.call_function(neighbours.announce, (x,)), neighbours.announce(ir.value_of(x)))
