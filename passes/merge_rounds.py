"""Let small messages share one all-to-all, so that ranks wait for each other once instead of twice.

    before:  m = redistribute(moments(x))               after:  m = redistribute(moments(x))     carries strips of x
             h = halo_exchange(relu(x - m.mean))                h = halo_exchange(...)           sends nothing

             g = halo_exchange(terms)                           g = halo_exchange(terms)         waits for s
             s = redistribute(sum(g * x))                       s = redistribute(sum(g * x))     carries strips of terms

No node is added: a message only notes its carrier. Strips that leave early are those of earlier tensors, and
their reader applies the pointwise ops in between. Strips that leave late are first summed by the rank that made them.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost import timing, topology
from spmd_compiler.cost.op_kinds import Kind, kind_of
from spmd_compiler.ir import rowwise
from spmd_compiler.sharding.placements import REPLICATE, SUM, Halo, Overlap, Partial, overflows_early
from spmd_compiler.sharding.routes import MAX_PAIRWISE_RANKS, RouteStep
from spmd_compiler.torch_private import schemas

aten = torch.ops.aten
SUMS = (aten.sum.default, aten.sum.dim_IntList)
MAX_CHAIN = 64  # ops that a rank computes for another's rows


def merge_rounds(program: ir.Program) -> None:
    _Rounds(program).run()


def _step(message: fx.Node) -> RouteStep:
    step = ir.step_of(message)
    assert step
    return step


def _fetches(message: fx.Node) -> bool:
    return isinstance(_step(message).after, Halo)


def _adds_back(message: fx.Node) -> bool:
    return isinstance(_step(message).before, Overlap)


class _Rounds:
    def __init__(self, program: ir.Program) -> None:
        self.program, self.nodes = program, list(program.graph.nodes)
        self.places = {node: place for place, node in enumerate(self.nodes)}
        self.members: dict[fx.Node, list[fx.Node]] = {}  # by carrier
        self.postponed: set[fx.Node] = set()  # nodes that run only after a later round
        self.known: set[tuple[fx.Node, int, object]] = set()  # tensors whose strips ranks have: axis and windows
        self.writes = [place for place, node in enumerate(self.nodes) if schemas.has_effects(node)]

    def run(self) -> None:
        messages = [node for node in self.nodes if (step := ir.step_of(node)) and step.communicates]
        latest: dict[tuple[int, bool], fx.Node] = {}  # carriers, by axis and phase
        for message, following in zip(messages, [*messages[1:], None]):
            step = _step(message)
            lane = step.axis, ir.is_backward(message)
            if message in self.members:
                latest[lane] = message
            elif isinstance(step.after, Halo):
                if not (lane in latest and self._send_early(message, latest[lane])):
                    latest[lane] = message
                self.known.add((message.all_input_nodes[0], step.axis, step.after.rows))
            elif not (following and self._send_late(message, following)):
                latest[lane] = message

    def _can_share(self, message: fx.Node, carrier: fx.Node) -> bool:
        first, last = sorted(map(self.places.__getitem__, (message, carrier)))
        one, other = ((_step(x).axis, ir.is_backward(x), ir.value_of(x).device) for x in (message, carrier))
        is_clear = not any(first < place < last for place in self.writes)
        return one == other and is_clear and self._is_trade(message) and self._is_trade(carrier)

    def _is_trade(self, message: fx.Node) -> bool:
        """Whether it can be part of an all-to-all. For a reduction, each rank then sends its term to all others."""
        step = _step(message)
        if ir.value_of(message).dtype not in rowwise.FLOATS:
            return False
        if step.before in (SUM, Partial("moments")) and step.after == REPLICATE:
            return self.program.mesh[step.axis] <= MAX_PAIRWISE_RANKS
        return step.kind == "halo" and (_fetches(message) or _adds_back(message))

    def _board(self, message: fx.Node, ride: ir.Ride) -> bool:
        """Only while all that the round sends takes less time than a round's latency."""
        members = [*self.members.get(ride.carrier, [ride.carrier]), message]
        cargo = [(each, ride if each is message else ir.ride_of(each)) for each in members]
        machine, mesh = self.program.machine, self.program.mesh
        saved = topology.price(str(_step(message).kind), topology.Group.along(mesh, (_step(message).axis,)), machine)
        if timing.shared_seconds(cargo, mesh, machine) > saved.latency:
            return False
        self.members[ride.carrier] = members
        communication = ir.info(message).communication
        assert communication
        ir.note(message, replace(communication, ride=ride))
        return True

    def _send_early(self, halo: fx.Node, carrier: fx.Node) -> bool:
        step = _step(halo)
        assert isinstance(step.after, Halo)
        if not (self._can_share(halo, carrier) and all(map(rowwise.is_resting, step.source))):
            return False
        key = step.axis, step.after.rows
        sources, seen, pending = [], set(), halo.all_input_nodes[:1]
        while pending:
            if (node := pending.pop()) in seen or (node, *key) in self.known:
                continue
            seen.add(node)
            if self.places[node] < self.places[carrier] and node not in self.postponed:
                is_at_hand = ir.is_backward(node) == ir.is_backward(halo)  # or it might be recomputed too soon
                if not is_at_hand or ir.value_of(node).dtype not in rowwise.FLOATS:
                    return False
                sources.append(node)
            elif rowwise.is_rowwise(node, step.axis) and len(seen) < MAX_CHAIN:
                pending += rowwise.split_operands(node, step.axis)
            else:
                return False
        if not (sources and self._board(halo, ir.Ride(carrier, sources=tuple(sources)))):
            return False
        self.known.update((node, *key) for node in seen)
        return True

    def _send_late(self, message: fx.Node, carrier: fx.Node) -> bool:
        if not self._can_share(message, carrier) or _fetches(carrier):
            return False
        waiting, between = {message: None}, self.nodes[self.places[message] + 1 : self.places[carrier]]
        for node in between:
            if any(operand in waiting for operand in node.all_input_nodes):
                if kind_of(node) not in (Kind.VIEW, Kind.FUSED, Kind.REDUCTION):
                    return False
                waiting[node] = None
        needed = {carrier.all_input_nodes[0]}
        for node in reversed(waiting):
            needed.update(node.all_input_nodes if node in needed else ())
        through = tuple(node for node in waiting if node in needed)
        if through and not self._is_summed(message, through, carrier):
            return False
        if not self._board(message, ir.Ride(carrier, summed_through=through)):
            return False
        self.postponed.update(waiting)
        for node in reversed(between):
            if node.target is ir.reduce_bucket:  # the round would queue behind it
                carrier.append(node)
        return True

    def _is_summed(self, message: fx.Node, through: tuple[fx.Node, ...], carrier: fx.Node) -> bool:
        """Whether the carrier's terms are linear in the message's, so that it does not matter which rank has one."""
        step, varying = _step(message), set(through)
        if not (isinstance(step.before, Overlap) and _step(carrier).before == SUM and len(through) < MAX_CHAIN):
            return False
        if any(not ir.is_tensor(x) or overflows_early(ir.value_of(x).dtype) for x in through):
            return False
        for node in through[1:]:
            operands = [x for x in ir.operands_of(node) if x in varying]
            if all(ir.layout_of(x)[step.axis] == SUM for x in (node, *operands)):
                continue
            if node.target in SUMS and ir.layout_of(node)[step.axis] == SUM and ir.value_of(node).is_floating_point():
                continue
            is_float = ir.value_of(node).is_floating_point()
            if not (is_float and rowwise.is_rowwise(node, step.axis) and rowwise.is_linear(node, varying)):
                return False
            factors = [] if rowwise.is_addition(node) else rowwise.split_operands(node, step.axis)
            if not self._have_strips([x for x in factors if x not in varying], step.axis, step.before.rows):
                return False
        return True

    def _have_strips(self, pending: list[fx.Node], axis: int, windows: object) -> bool:
        seen: set[fx.Node] = set()
        while pending:
            if (node := pending.pop()) in seen or (node, axis, windows) in self.known:
                continue
            seen.add(node)
            if not rowwise.is_rowwise(node, axis) or len(seen) > MAX_CHAIN:
                return False
            pending += rowwise.split_operands(node, axis)
        return True
