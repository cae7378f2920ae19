"""Keep the gathered copy of a large sharded parameter short-lived: free it after use, and gather it again.

    before:  v = redistribute(w)                    after:  v = redistribute(w)
             y = convolution(a, v)                          y = convolution(a, v)        v is freed
             ...                                            v2 = redistribute(w)
             convolution_backward(g, a, v)                  convolution_backward(g, a, v2)

It takes two steps. `mark_weight_messages` runs early, since the cost model and `rematerialize` must know that these
copies are not kept. `stream_weights` runs after `rematerialize`. Inductor never repeats a collective, so the pass
copies into the backward whatever is recomputed from a gathered weight.
"""

import math
from dataclasses import replace

from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost.op_kinds import Kind, kind_of
from spmd_compiler.passes import shard_weights
from spmd_compiler.torch_private import node_meta


def mark_weight_messages(program: ir.Program) -> None:
    """Mark the gathers of large sharded parameters, and the reduce-scatters of their gradients."""
    if not (sharded := program.sharded_parameters - program.written):
        return
    values = set(sharded)
    for node in program.graph.nodes:
        if _is_cheap(node) and node.all_input_nodes and values.issuperset(node.all_input_nodes):
            values.add(node)
    ends = {program.outputs[at] for at, primal in program.gradients.items() if primal in sharded}
    gradients: set[fx.Node] = set()
    for node in reversed(program.graph.nodes):
        if _is_cheap(node) and all(user in gradients or (user.op == "output" and node in ends) for user in node.users):
            gradients.add(node)
    for mark, nodes in ((ir.WeightMessage.GATHER, values), (ir.WeightMessage.SCATTER, gradients)):
        for node in nodes:
            step = ir.step_of(node)
            if step and step.kind == mark.value and math.prod(ir.type_of(node).shape) >= shard_weights.MIN_ELEMENTS:
                ir.note(node, mark)


def _is_cheap(node: fx.Node) -> bool:
    return bool(ir.step_of(node)) or (ir.is_op(node) and kind_of(node) in (Kind.VIEW, Kind.FUSED))


def stream_weights(program: ir.Program) -> None:
    graph = program.graph
    repeated: set[fx.Node] = set()  # the recomputed nodes that are, or depend on, the gather of a weight
    for node in graph.nodes:
        if ir.info(node).recomputed and (ir.gathers_weight(node) or not repeated.isdisjoint(node.all_input_nodes)):
            repeated.add(node)
    copies: dict[fx.Node, fx.Node] = {}
    for reader in [node for node in graph.nodes if ir.is_backward(node) and node.op != "output"]:
        for node in sorted(ir.ancestors(reader.all_input_nodes, lambda x: x in repeated and x not in copies)):
            with graph.inserting_before(reader):
                copies[node] = graph.node_copy(node, lambda x: copies.get(x, x))
            ir.note(copies[node], replace(ir.info(node).origin, backward=True))
            ir.set_recomputed(copies[node], False)
            node_meta.drop_tags(copies[node])
        for operand in copies.keys() & reader.all_input_nodes:
            reader.replace_input_with(operand, copies[operand])
    for node in repeated:
        ir.set_recomputed(node, False)
