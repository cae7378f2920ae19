"""Find the messages that serve a large sharded parameter. Later passes keep its whole copy short-lived.

before:  v = redistribute(w)          Shard(0) -> Replicate         after:  the same, of the origin "weights"
         g = redistribute(grad_v)     Partial -> Shard(0)
"""

from __future__ import annotations

import math
from dataclasses import replace

from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost.op_kinds import Kind, kind_of
from spmd_compiler.passes import shard_weights


def mark_weight_messages(program: ir.Program) -> None:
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
    for kind, nodes in (("all_gather", values), ("reduce_scatter", gradients)):
        for node in nodes:
            step = ir.step_of(node)
            if step and step.kind == kind and math.prod(ir.type_of(node).shape) >= shard_weights.MIN_ELEMENTS:
                ir.note(node, replace(ir.info(node).origin, user_op=ir.OF_WEIGHTS))


def _is_cheap(node: fx.Node) -> bool:
    return bool(ir.step_of(node)) or (ir.is_op(node) and kind_of(node) in (Kind.VIEW, Kind.FUSED))
