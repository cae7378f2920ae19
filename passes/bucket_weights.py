"""Gather small sharded parameters in a few messages, and scatter their gradients in a few.

    before:  a = redistribute(u)     Shard -> Replicate       after:  s = start([u, v])
             y = convolution(x, a)                                    a = redistribute(u, wait(s, 0))
             b = redistribute(v)                                      y = convolution(x, a)
                                                                      b = redistribute(v, wait(s, 1))

A bucket of gathers starts where its first did, and one of scatters where its last did. Each is an all-to-all, in which
a rank sends to every other, so the pass acts only on short mesh axes.
"""

from collections.abc import Iterator

from torch import fx

from spmd_compiler import ir
from spmd_compiler.passes.bucket_gradients import BUCKET_BYTES
from spmd_compiler.passes.merge_rounds.rowwise import FLOATS
from spmd_compiler.sharding.routes import MAX_PAIRWISE_RANKS
from spmd_compiler.torch_private import schemas

MAX_SHARE = 1 / 8  # of all sharded parameters, in one bucket: it is whole while it is in flight


def bucket_weights(program: ir.Program) -> None:
    limit = min(BUCKET_BYTES, MAX_SHARE * sum(ir.type_of(node).nbytes for node in program.sharded_parameters))
    for members in list(_buckets(program, limit)):
        mark = ir.info(members[0]).weight_message
        assert mark
        if mark is ir.WeightMessage.GATHER:
            place = members[0]
            for node in sorted(_between(members, place)):
                place.prepend(node)
        else:
            place = members[-1]
            for node in sorted(_readers(members[:-1], place)):
                place.prepend(node)
            place = min(members)
        start = ir.insert_start({member: member.all_input_nodes for member in members}, place)
        ir.note(start, mark)
        for member in members:
            (wait,) = ir.insert_waits(start, member)
            ir.note(wait, mark)
            ir.receive_from(member, wait)


def _buckets(program: ir.Program, limit: float) -> Iterator[list[fx.Node]]:
    """Yield the runs of two or more messages that are alike, and have at most `limit` bytes together."""
    filling: dict[object, list[fx.Node]] = {}
    for node in program.graph.nodes:
        if schemas.has_effects(node) or node.op == "output":  # nothing moves across a write
            yield from (members for members in filling.values() if len(members) > 1)
            filling.clear()
        elif (mark := ir.info(node).weight_message) and (step := ir.step_of(node)) and _is_alone(node, mark):
            value = ir.value_of(node)
            if program.mesh[step.axis] > MAX_PAIRWISE_RANKS or value.dtype not in FLOATS:
                continue
            members = filling.setdefault((mark, step.axis, ir.is_backward(node), value.dtype, value.device), [])
            if sum(ir.type_of(each).nbytes for each in (*members, node)) > limit:
                if len(members) > 1:
                    yield members[:]
                members.clear()
            members.append(node)


def _is_alone(message: fx.Node, mark: ir.WeightMessage) -> bool:
    """Tell whether no other message would have to move with this one, as that of a second mesh axis would."""
    if mark is ir.WeightMessage.GATHER:
        others = ir.ancestors(message.all_input_nodes, lambda _: True)
    else:
        others = _readers([message], message.graph.output_node()) - {message}
    return not any((step := ir.step_of(node)) and step.communicates for node in others)


def _between(gathers: list[fx.Node], first: fx.Node) -> set[fx.Node]:
    """Return the casts and views that the gathers' operands need, and that come after the first of them."""
    return ir.ancestors((gather.all_input_nodes[0] for gather in gathers), lambda node: node > first)


def _readers(values: list[fx.Node], end: fx.Node) -> set[fx.Node]:
    """Return the values, and what is computed from them before `end`."""
    found, pending = set(), list(values)
    while pending:
        if (node := pending.pop()) not in found and node < end:
            found.add(node)
            pending += node.users
    return found
