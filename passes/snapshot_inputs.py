"""Let the backward see an input as the forward read it, although the forward then writes it.

    before:  y = mm(x[1:], w)                 after:  s = snapshot(x[1:])
             x.copy_(x * 2)                           y = mm(s, w)
             dw = mm(x[1:].t(), dy)                   x.copy_(s * 2)
                                                      dw = mm(s.t(), dy)

One process keeps a copy wherever its backward needs one. A rank may not: its shard of a copy can be a view, a kernel
can absorb an op, and Inductor drops clones and repeats cheap ops. A snapshot is a clone that nothing drops or
repeats until the forward and the backward are apart. It takes memory only if the backward reads it.

Of any other input, the backward keeps the tensor itself and never a view, so that autograd notices a later write.
"""

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.local import own_ops
from spmd_compiler.torch_private import node_meta, tracing
from spmd_compiler.transport import collectives

aten = torch.ops.aten
NEED_THE_INPUT = (aten.as_strided_scatter.default, aten.as_strided_copy.default, collectives.keep)


@own_ops.define("snapshot(Tensor x) -> Tensor")
def snapshot(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(x)


def snapshot_inputs(graph: fx.Graph, written_afterwards: list[fx.Node]) -> None:
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {ir.storage_of(node.all_input_nodes[0]) for node in writes if not ir.is_backward(node)}
    written |= set(map(ir.storage_of, written_afterwards))
    forward = [node for node in graph.nodes if ir.is_tensor(node) and not ir.is_backward(node)]
    aliases = [node for node in forward if node not in writes and ir.storage_of(node) in written]
    for alias in aliases:
        _read_through_snapshot(alias, {*aliases, *writes, graph.output_node()})
    others = {ir.storage_of(node) for node in graph.find_nodes(op="placeholder") if ir.is_tensor(node)} - written
    for node in forward:
        if getattr(node.target, "is_view", False) and ir.storage_of(node) in others:
            node_meta.tag_recomputed(node)


def take_snapshots(graph: fx.Graph) -> None:
    """Turn the snapshots into clones, once the forward and the backward are apart."""
    for node in graph.find_nodes(op="call_function", target=snapshot):
        node.target = aten.clone.default


def _read_through_snapshot(alias: fx.Node, exempt: set[fx.Node]) -> None:
    if not (readers := [user for user in alias.users if user not in exempt and user.target not in NEED_THE_INPUT]):
        return
    graph = alias.graph
    with graph.inserting_before(ir.first_slot_after(alias)), tracing.fake_mode_of(graph):
        copy = graph.call_function(snapshot, (alias,))
        ir.set_value(copy, snapshot(ir.value_of(alias)))
    ir.inherit(copy, alias)
    node_meta.tag_phase(copy, backward=False)
    node_meta.tag_saved(copy)
    for reader in readers:
        reader.replace_input_with(alias, copy)
