"""Emit the coalesced collectives that `choose.py` has decided on."""

from collections.abc import Mapping, Sequence

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.passes.merge_rounds import rowwise
from spmd_compiler.passes.merge_rounds.choose import Member, Windows, messages_of, windows_of
from spmd_compiler.sharding.placements import SUM, Shard

aten = torch.ops.aten


def coalesce(graph: fx.Graph, members_by_leader: Mapping[fx.Node, Sequence[Member]]) -> None:
    rewriter = _Rewriter()
    for message in messages_of(graph):
        if message in members_by_leader:
            rewriter.start_collective(message, members_by_leader[message])
        if ir.fetches_halo(message):
            rewriter.finish_halo(message)
    for node in reversed(rewriter.replaced):
        if not node.users:
            graph.erase_node(node)


class _Rewriter:
    """Rewrites the messages in the order of the graph, and remembers the halo slices that ranks have so far."""

    def __init__(self) -> None:
        self.starts: dict[fx.Node, fx.Node] = {}  # by the halo that is sent early
        # For a tensor's slices: the node that gives them, or a halo exchange that receives them.
        self.slices: dict[tuple[fx.Node, Windows], fx.Node] = {}
        self.replaced: list[fx.Node] = []  # ops that have been copied, and may have no reader left

    def start_collective(self, leader: fx.Node, members: Sequence[Member]) -> None:
        """Insert the `start` in the leader's place. Whatever waits for a late member moves behind it."""
        late = [member for member in members if member.postponed]
        for member in late:
            if member.summed:
                self._sum_before_sending(member.summed, leader)
        payload = {member.message: member.sources for member in members} | {leader: (leader.all_input_nodes[0],)}
        start = ir.insert_start(payload, before=leader)
        for member in late:
            _move_buckets_behind(leader, member.message)
            for node in member.postponed:
                leader.prepend(node)
        for message in (*(member.message for member in late), leader):
            ir.receive_from(message, *ir.insert_waits(start, message))
        self.starts |= {member.message: start for member in members if not member.postponed}

    def finish_halo(self, halo: fx.Node) -> None:
        """Compute the slices of a halo that was sent early, from those of its sources."""
        operand, windows = halo.all_input_nodes[0], windows_of(halo)
        if start := self.starts.get(halo):
            for source, wait in zip(ir.payload_of(start)[halo], ir.insert_waits(start, halo)):
                self.slices[source, windows] = wait
            ir.receive_from(halo, self._slices_of(operand, windows, before=halo))
        else:
            self.slices[operand, windows] = halo

    def _slices_of(self, tensor: fx.Node, windows: Windows, before: fx.Node) -> fx.Node:
        """Return the node that gives the tensor's halo slices. Insert the ops that compute them, if there is none."""
        if (found := self.slices.get((tensor, windows))) is None:
            axis = windows[0]
            operands = {x: self._slices_of(x, windows, before) for x in rowwise.sharded_operands(tensor, axis)}
            found = self.slices[tensor, windows] = _apply_to_slices(tensor, operands, axis, before)
        return ir.split_message(found) if found.target is ir.halo_exchange else found

    def _sum_before_sending(self, summed: Sequence[fx.Node], leader: fx.Node) -> None:
        """Give the leader an operand that does not wait for the adjoint halo exchange at the head of `summed`.

        Each op of `summed` is computed twice: on the rows that the rank owns, and on those that it will send.
        """
        exchange, *ops = summed
        windows = windows_of(exchange)
        axis = windows[0]
        own, others = ({exchange: ir.insert(leader, take, exchange.args[0])} for take in (ir.kept_rows, ir.sent_rows))
        for node in (own[exchange], others[exchange]):
            ir.note(node, ir.Serves((exchange,)))
        _set_type(own[exchange], like=exchange)
        for op in ops:
            with leader.graph.inserting_before(leader):
                own[op] = leader.graph.node_copy(op, lambda x: own.get(x, x))
            operands = {x: others[x] for x in op.all_input_nodes if x in others}
            if ir.layout_of(op)[axis] == SUM:
                if operands:  # this is the sum over the rows, where the two computations join
                    own[op] = ir.insert(leader, ir.add_slices, own[op], _apply_to_slices(op, operands, axis, leader))
                    _set_type(own[op], like=op)
            elif rowwise.is_addition(op) and not all(x in operands for x in op.args):
                # The owner of those rows counts the other operand.
                (slices,) = operands.values()
                others[op] = ir.insert(leader, ir.map_slices, torch.Tensor.to, slices, ir.value_of(op).dtype)
            else:
                factors = [x for x in rowwise.sharded_operands(op, axis) if x not in operands]
                operands |= {x: self._slices_of(x, windows, leader) for x in factors}
                others[op] = _apply_to_slices(op, operands, axis, leader)
        leader.update_arg(0, own[leader.all_input_nodes[0]])
        self.replaced += ops


def _apply_to_slices(op: fx.Node, slices: Mapping[fx.Node, fx.Node], axis: int, before: fx.Node) -> fx.Node:
    """Insert a node that computes `op` on halo slices, given those of its sharded operands."""
    if op.target in (aten.alias.default, aten.detach.default):
        return slices[op.all_input_nodes[0]]
    if op.target in rowwise.RESHAPES and isinstance(shard := ir.layout_of(op)[axis], Shard):
        operand = slices[op.all_input_nodes[0]]
        return ir.insert(before, ir.reshape_slices, operand, ir.type_of(op).shape, ir.layout_of(op), shard.dim)
    args, kwargs = ir.map_arguments(op, lambda x: slices.get(x, x))
    return ir.insert(before, ir.map_slices, op.target, *args, **kwargs)


def _set_type(node: fx.Node, like: fx.Node) -> None:
    ir.set_value(node, ir.value_of(like))
    ir.note(node, ir.Placed(ir.layout_of(like), ir.layout_of(like)))


def _move_buckets_behind(leader: fx.Node, message: fx.Node) -> None:
    """Move the gradient buckets between the two behind the leader, or the late message would queue behind them."""
    node = leader.prev
    while node is not message:
        node, bucket = node.prev, node
        if bucket.target is ir.reduce_bucket:
            leader.append(bucket)
