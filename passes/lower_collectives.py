"""Replace our pure, chained collectives with torch's functional ones, which Inductor runs in graph order.

    before:  got = spmd.all_to_all(x, ..., after=[previous])      after:  sent = all_to_all_single(x, ...)
             ...                                                          ...
             y = view(got)                                                y = view(wait_tensor(sent))

It runs last, once the graph is split into forward and backward, and nothing will reorder it any more.
"""

from __future__ import annotations

from torch import fx

from spmd_compiler import ops
from spmd_compiler.torch_private import FUNCTIONAL

LOWERED = {
    ops.all_to_all: FUNCTIONAL.all_to_all_single.default,
    ops.all_gather: FUNCTIONAL.all_gather_into_tensor.default,
    ops.all_reduce: FUNCTIONAL.all_reduce.default,
    ops.reduce_scatter: FUNCTIONAL.reduce_scatter_tensor.default,
    ops.broadcast: FUNCTIONAL.broadcast.default,
}


def lower_collectives(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=ops.keep):
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
    collectives = [node for node in graph.nodes if node.target in LOWERED]
    for node in collectives:
        node.target, node.args = LOWERED[node.target], node.args[:-1]
    order = {node: position for position, node in enumerate(graph.nodes)}
    for node in collectives:
        # Wait as late as possible. A rank that only sends waits at the end.
        users = list(node.users)
        with graph.inserting_before(min(users, key=order.__getitem__, default=graph.output_node())):
            wait = graph.call_function(FUNCTIONAL.wait_tensor.default, (node,))
        wait.meta = dict(node.meta)
        for user in users:
            user.replace_input_with(node, wait)
