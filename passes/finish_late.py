"""Wait for a sharded parameter's messages only when their results are due.

    before:  got = all_gather(w)                  after:  got = all_gather(w)
             v = view(got)                                a = convolution(x, u)
             a = convolution(x, u)                        v = view(got)
             y = convolution(a, v)                        y = convolution(a, v)

A gradient's shard is due when the next one starts. Until then its whole operand stays in memory.
"""

from __future__ import annotations

from torch import fx

from spmd_compiler import ir
from spmd_compiler.torch_private import schemas
from spmd_compiler.transport import collectives


def finish_late(graph: fx.Graph) -> None:
    for collective in [node for node in graph.nodes if node.target in collectives.COLLECTIVES and _is_marked(node)]:
        is_gradient, waiting, node = (
            collective.target is collectives.reduce_scatter,
            {collective: None},
            collective.next,
        )
        while node.op != "output" and not schemas.has_effects(node):
            is_chained = node.target in (*collectives.COLLECTIVES, collectives.keep)
            reads = any(x in waiting for x in (node.all_input_nodes[:1] if is_chained else node.all_input_nodes))
            if (reads and (is_chained or not (is_gradient or _is_marked(node)))) or (
                is_gradient and node.target is collectives.reduce_scatter
            ):
                break
            if reads:
                waiting[node] = None
            node = node.next
        for each in list(waiting)[1:]:
            node.prepend(each)


def _is_marked(node: fx.Node) -> bool:
    return ir.info(node).origin.user_op == ir.OF_WEIGHTS
