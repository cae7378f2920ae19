"""Gather a sharded parameter one library call before its use, and again for the backward.

    before:  a = convolution(x, u)                    after:  v = redistribute(w)        travels during `a`
             v = redistribute(w)                              a = convolution(x, u)
             y = convolution(a, v)                            y = convolution(a, v)      v is freed
             ...                                              v2 = redistribute(w)
             convolution_backward(g, a, v)                    convolution_backward(g, a, v2)

Inductor repeats no message. So whatever the backward computes again from a gathered weight is written out here.
"""

from __future__ import annotations

from dataclasses import replace

from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost.op_kinds import Kind, kind_of
from spmd_compiler.torch_private import node_meta


def stream_weights(program: ir.Program) -> None:
    if any(map(ir.gathers_weight, program.graph.nodes)):
        _gather_again(program.graph)
        _gather_early(program.graph)


def _gather_again(graph: fx.Graph) -> None:
    stale: dict[fx.Node, int] = {}  # what the backward repeats and that needs a gathered weight, with its place
    for node in graph.nodes:
        if ir.info(node).recomputed and (ir.gathers_weight(node) or any(x in stale for x in node.all_input_nodes)):
            stale[node] = len(stale)
    copies: dict[fx.Node, fx.Node] = {}
    for reader in [node for node in graph.nodes if ir.is_backward(node) and node.op != "output"]:
        missing, pending = set(), list(reader.all_input_nodes)
        while pending:
            if (node := pending.pop()) in stale and node not in copies and node not in missing:
                missing.add(node)
                pending += node.all_input_nodes
        for node in sorted(missing, key=stale.__getitem__):
            with graph.inserting_before(reader):
                copies[node] = _in_backward(graph.node_copy(node, lambda x: copies.get(x, x)))
        for operand in copies.keys() & reader.all_input_nodes:
            reader.replace_input_with(operand, copies[operand])
    for node in stale:
        ir.set_recomputed(node, False)
    if any(ir.is_op(node) and kind_of(node) is not Kind.VIEW for node in stale):
        for node in filter(ir.is_backward, graph.nodes):  # shared rounds have counted on the forward's strips
            if (message := ir.info(node).communication) and message.ride:
                ir.note(node, replace(message, ride=None))


def _in_backward(copy: fx.Node) -> fx.Node:
    ir.note(copy, replace(ir.info(copy).origin, backward=True))
    ir.set_recomputed(copy, False)
    node_meta.drop_tags(copy)
    if message := ir.info(copy).communication:
        ir.note(copy, replace(message, ride=None, overlaps=False))
    return copy


def _gather_early(graph: fx.Graph) -> None:
    last_call: dict[bool, fx.Node] = {}  # by phase
    in_shared_rounds = {each for node in graph.nodes if (ride := ir.ride_of(node)) for each in (node, ride.carrier)}
    for node in list(graph.nodes):
        if ir.is_op(node) and kind_of(node) is Kind.KERNEL:
            last_call[ir.is_backward(node)] = node
        elif ir.gathers_weight(node) and (call := last_call.get(ir.is_backward(node))):
            late, pending = set(), [node]
            while pending:
                if (each := pending.pop()) > call:
                    late.add(each)
                    pending += each.all_input_nodes
            if late.isdisjoint(in_shared_rounds):  # earlier, a round's strips may not exist yet
                for each in sorted(late):
                    call.prepend(each)
