"""Decide which messages join the collective of another. Nothing here changes the graph."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost import timing
from spmd_compiler.cost.op_kinds import Kind, kind_of
from spmd_compiler.passes.merge_rounds import rowwise
from spmd_compiler.sharding.placements import REPLICATE, SUM, Halo, Overlap, Partial, is_half
from spmd_compiler.sharding.routes import MAX_PAIRWISE_RANKS, RouteStep
from spmd_compiler.torch_private import schemas

aten = torch.ops.aten
SUMS = (aten.sum.default, aten.sum.dim_IntList)
MAX_CHAIN = 64  # ops that a rank applies to halo slices for one message

Windows = tuple[int, object]
"""A mesh axis, and the rows that each of its ranks reads. With a tensor, it identifies that tensor's halo slices."""


@dataclass(frozen=True)
class Member:
    """A message that is sent in the collective of its leader, which keeps its place in the graph."""

    message: fx.Node
    sources: tuple[fx.Node, ...]  # the tensors that are sent: its operand, or those that the operand is computed from
    # Only if it is sent late:
    postponed: tuple[fx.Node, ...] = ()  # the message, and the nodes before the leader that depend on it
    summed: tuple[fx.Node, ...] = ()  # those of `postponed` that the leader's operand is computed from


def choose_members(program: ir.Program) -> dict[fx.Node, list[Member]]:
    """Return the members of each coalesced collective, by its leader."""
    return _Chooser(program).run()


def messages_of(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if (step := ir.step_of(node)) and step.communicates]


def windows_of(message: fx.Node) -> Windows:
    """Return the windows of a halo exchange, or of its adjoint."""
    step = _step(message)
    placement = step.after if ir.fetches_halo(message) else step.before
    assert isinstance(placement, Halo | Overlap)
    return step.axis, placement.rows


def _step(message: fx.Node) -> RouteStep:
    step = ir.step_of(message)
    assert step
    return step


def _is_widened(node: fx.Node, axis: int) -> bool:
    """Tell whether a value is computed row by row from one tensor of half precision, which is fewer bytes to send."""
    if is_half(ir.value_of(node).dtype) or not rowwise.is_rowwise(node, axis):
        return False
    operand, *others = rowwise.sharded_operands(node, axis)
    return not others and (is_half(ir.value_of(operand).dtype) or _is_widened(operand, axis))


class _Chooser:
    def __init__(self, program: ir.Program) -> None:
        self.program, self.nodes = program, list(program.graph.nodes)
        self.places = {node: place for place, node in enumerate(self.nodes)}
        self.writes = [place for place, node in enumerate(self.nodes) if schemas.has_effects(node)]
        self.members: dict[fx.Node, list[Member]] = defaultdict(list)  # by leader
        self.host_share = timing.host_share(program, len(messages_of(program.graph)))
        self.postponed: set[fx.Node] = set()
        self.available: set[tuple[fx.Node, Windows]] = set()  # the halo slices that ranks have so far

    def run(self) -> dict[fx.Node, list[Member]]:
        """Offer each halo to the collective before it, and each other message to the one after it."""
        messages = messages_of(self.program.graph)
        latest: dict[tuple[int, bool], fx.Node] = {}  # the last message that keeps its place, by axis and phase
        for message, following in zip(messages, [*messages[1:], None]):
            key = _step(message).axis, ir.is_backward(message)
            if ir.fetches_halo(message):
                joined = key in latest and self._try_send_early(message, latest[key])
                self.available.add((message.all_input_nodes[0], windows_of(message)))
            else:
                is_leader = message in self.members
                joined = not is_leader and following is not None and self._try_send_late(message, following)
            if not joined:
                latest[key] = message
        return dict(self.members)

    def _can_coalesce(self, message: fx.Node, leader: fx.Node) -> bool:
        """Tell whether two messages have the same axis, phase and device, with no write between them."""
        first, last = sorted((self.places[message], self.places[leader]))
        if any(first < place < last for place in self.writes):
            return False
        one, other = ((_step(x).axis, ir.is_backward(x), ir.value_of(x).device) for x in (message, leader))
        return one == other and self._fits_all_to_all(message) and self._fits_all_to_all(leader)

    def _fits_all_to_all(self, message: fx.Node) -> bool:
        """Accept halos, and reductions among so few ranks that each can send its partial result to all others."""
        step = _step(message)
        if ir.value_of(message).dtype not in rowwise.FLOATS:
            return False
        if step.before in (SUM, Partial("moments")) and step.after == REPLICATE:
            return self.program.mesh[step.axis] <= MAX_PAIRWISE_RANKS
        return step.kind == "halo" and (ir.fetches_halo(message) or isinstance(step.before, Overlap))

    def _try_coalesce(self, member: Member, leader: fx.Node) -> bool:
        """Add the message to the collective, unless its further bytes cost more time than a round."""
        payload = {leader: (leader.all_input_nodes[0],)}
        payload |= {each.message: each.sources for each in (*self.members.get(leader, ()), member)}  # type: ignore[misc]
        step, mesh, machine = _step(member.message), self.program.mesh, self.program.machine

        def pays() -> bool:
            saved = timing.round_seconds(self.program, step.axis, str(step.kind), self.host_share)
            # A coalesced halo can no longer be hidden behind its convolution.
            lost = max(timing.seconds_gained_by_overlap(each, mesh, machine) for each in payload)
            return timing.coalescing_seconds(payload, mesh, machine) + lost < saved

        if not self.program.decide("coalesce", member.message, pays):
            return False
        self.members[leader].append(member)
        return True

    def _try_send_early(self, halo: fx.Node, leader: fx.Node) -> bool:
        """Trace the halo's operand back, through row-wise ops, to tensors that exist when the leader is sent."""
        step, windows = _step(halo), windows_of(halo)
        if not (self._can_coalesce(halo, leader) and all(map(rowwise.is_reduced, step.source))):
            return False
        sources, seen, pending = [], set(), halo.all_input_nodes[:1]
        while pending:
            if (node := pending.pop()) in seen or (node, windows) in self.available:
                continue
            seen.add(node)
            exists = self.places[node] < self.places[leader] and node not in self.postponed
            if exists and not _is_widened(node, step.axis):
                # To send a value of the forward, the backward might have to recompute it too soon.
                is_read = any(ir.is_backward(x) and self.places[x] < self.places[leader] for x in node.users)
                if not (is_read or ir.is_backward(node) == ir.is_backward(halo)):
                    return False
                if ir.value_of(node).dtype not in rowwise.FLOATS:
                    return False
                sources.append(node)
            elif rowwise.is_rowwise(node, step.axis) and len(seen) < MAX_CHAIN:
                pending += rowwise.sharded_operands(node, step.axis)
            else:
                return False
        if not (sources and self._try_coalesce(Member(halo, tuple(sources)), leader)):
            return False
        self.available.update((node, windows) for node in seen)
        return True

    def _try_send_late(self, message: fx.Node, leader: fx.Node) -> bool:
        """Postpone the message until the leader, unless it delays a library call and another could have hidden it."""
        if not self._can_coalesce(message, leader) or ir.fetches_halo(leader):
            return False
        postponed, between = {message: None}, self.nodes[self.places[message] + 1 : self.places[leader]]
        for node in between:
            if any(operand in postponed for operand in node.all_input_nodes):
                postponed[node] = None
        needed = ir.ancestors(leader.all_input_nodes[:1], lambda node: node in postponed)
        summed = tuple(node for node in postponed if node in needed)
        calls = {node in postponed for node in between if kind_of(node) in (Kind.KERNEL, Kind.MESSAGE)}
        if True in calls and (summed or False in calls or any(map(ir.sends_itself, postponed))):
            return False
        if summed and not self._can_sum_before_sending(summed, leader):
            return False
        if not self._try_coalesce(Member(message, (message.all_input_nodes[0],), tuple(postponed), summed), leader):
            return False
        self.postponed.update(postponed)
        return True

    def _can_sum_before_sending(self, summed: tuple[fx.Node, ...], leader: fx.Node) -> bool:
        """Tell whether the leader's sum is linear in an adjoint halo exchange, so that any rank may count a row."""
        message, *ops = summed
        axis, varying = _step(message).axis, set(summed)
        if not (isinstance(_step(message).before, Overlap) and _step(leader).before == SUM and len(summed) < MAX_CHAIN):
            return False
        if any(not ir.is_tensor(x) or is_half(ir.value_of(x).dtype) for x in summed):
            return False
        for node in ops:
            operands = [x for x in ir.operands_of(node) if x in varying]
            if all(ir.layout_of(x)[axis] == SUM for x in (node, *operands)):  # the rows are summed already
                continue
            if not ir.value_of(node).is_floating_point():
                return False
            if node.target in SUMS and ir.layout_of(node)[axis] == SUM:
                continue
            if not (rowwise.is_rowwise(node, axis) and rowwise.is_linear(node, varying)):
                return False
            factors = [] if rowwise.is_addition(node) else rowwise.sharded_operands(node, axis)
            if not self._can_derive_slices([x for x in factors if x not in varying], windows_of(message)):
                return False
        return True

    def _can_derive_slices(self, pending: list[fx.Node], windows: Windows) -> bool:
        """Tell whether ranks have the halo slices of these tensors, or can compute them from those that they have."""
        axis, seen = windows[0], set()
        while pending:
            if (node := pending.pop()) in seen or (node, windows) in self.available:
                continue
            seen.add(node)
            if not rowwise.is_rowwise(node, axis) or len(seen) > MAX_CHAIN:
                return False
            pending += rowwise.sharded_operands(node, axis)
        return True
