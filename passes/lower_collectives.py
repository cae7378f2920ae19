"""Replace our pure collectives with those that really send, which Inductor runs in the order of the graph.

    before:  got = spmd.all_to_all(x, ...)          after:  got = all_to_all_single(x, ...)
             y = view(wait_tensor(got))                     y = view(wait_tensor(got))

On NCCL an all-to-all becomes `send_receive`, which names only the peers that the rank exchanges data with. The pass
runs last, after `schedule`.
"""

from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.torch_private import tracing
from spmd_compiler.torch_private.distributed import FUNCTIONAL
from spmd_compiler.transport import collectives, neighbours
from spmd_compiler.transport.comm_config import CommConfig

LOWERED = {
    collectives.all_to_all: FUNCTIONAL.all_to_all_single.default,
    collectives.all_gather: FUNCTIONAL.all_gather_into_tensor.default,
    collectives.all_reduce: FUNCTIONAL.all_reduce.default,
    collectives.reduce_scatter: FUNCTIONAL.reduce_scatter_tensor.default,
    collectives.broadcast: FUNCTIONAL.broadcast.default,
}


def lower_collectives(graph: fx.Graph, comm_config: CommConfig) -> None:
    calls = [node for node in graph.nodes if node.target in collectives.COLLECTIVES]
    point_to_point = [node for node in calls if ir.value_of(node).device.type in comm_config.point_to_point]
    for node in calls:
        node.target, node.args = lowered(node.target, node.args, ir.value_of(node).device, comm_config)
    if comm_config.captured and point_to_point:
        _announce_before(point_to_point[0])


def lowered(op: Any, args: tuple[Any, ...], device: torch.device, comm_config: CommConfig) -> tuple[Any, Any]:
    """Return the op that really sends, and its arguments."""
    if op is collectives.exchange:
        return neighbours.send_relative, (*args[:-1], device.type in comm_config.point_to_point)
    if op is collectives.all_to_all and device.type in comm_config.point_to_point:
        x, received, sent, group, _ = args
        return neighbours.send_receive, (x, *neighbours.with_peers(sent), *neighbours.with_peers(received), group)
    return LOWERED[op], args[:-1]


def _announce_before(collective: fx.Node) -> None:
    graph, x = collective.graph, collective.all_input_nodes[0]
    with graph.inserting_before(collective), tracing.fake_mode_of(graph):
        ir.set_value(graph.call_function(neighbours.announce, (x,)), neighbours.announce(ir.value_of(x)))
