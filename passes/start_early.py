"""Start each collective before the work that it does not need, which then runs while the message travels.

    before:  dx = convolution(dy, w)                  after:  dx = convolution(dy, w)
             dw = weight_gradient(dy, x)                      got = all_to_all(pack(dx))
             got = all_to_all(pack(dx))                       dw = weight_gradient(dy, x)

A collective moves up to the last library call that it reads, and never past another collective or a write. If it
reads a halo that is still on its way, one library call stays in front of it, to run meanwhile.
"""

from __future__ import annotations

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.torch_private import schemas
from spmd_compiler.transport import collectives

aten = torch.ops.aten
LIBRARY_CALLS = (aten.convolution, aten.convolution_backward, aten.mm, aten.addmm, aten.bmm)


def start_early(graph: fx.Graph) -> None:
    for collective in [node for node in graph.nodes if node.target in collectives.COLLECTIVES]:
        if ir.info(collective).origin.user_op == ir.OF_WEIGHTS and collective.target is not collectives.reduce_scatter:
            continue  # it reads no call, and `stream_weights` has placed it
        needed, others, node = set(collective.all_input_nodes), [], collective.prev
        while not _is_barrier(node) and not (node in needed and _is_library_call(node)):
            if node in needed:
                needed.update(node.all_input_nodes)
            else:
                others.append(node)
            node = node.prev
        calls = [other for other in others if _is_library_call(other)]
        if calls and node in needed and node.target is collectives.all_to_all:
            others = others[: others.index(calls.pop())]
        for other in others if calls else ():
            collective.append(other)


def _is_barrier(node: fx.Node) -> bool:
    if node.op not in ("call_function", "get_attr") or node.target in collectives.COLLECTIVES:
        return True
    return schemas.has_effects(node)


def _is_library_call(node: fx.Node) -> bool:
    return (
        getattr(node.target, "overloadpacket", None) in LIBRARY_CALLS or getattr(node.target, "namespace", "") == "spmd"
    )
