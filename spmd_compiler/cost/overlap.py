"""How much of a step's communication is hidden, in the order in which a rank really starts and awaits messages."""

from __future__ import annotations

import math
import operator

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost import timing
from spmd_compiler.options.machines import Machine
from spmd_compiler.sharding.routes import exchange_of

aten = torch.ops.aten


def interior_seconds(convolution: fx.Node, machine: Machine) -> float:
    """For the rows of a convolution that need no strips, on the rank that has fewest."""
    step = ir.step_of(convolution.all_input_nodes[0])
    exchange = exchange_of(step.before, step.after) if step else None
    assert exchange
    shares = [
        len(exchange.own_span(rank)) / sum(len(piece.rows) for piece in pieces)
        for rank, pieces in enumerate(exchange.pieces)
        if pieces
    ]
    # Each row from elsewhere also spoils about one of the rank's own.
    return timing.local_seconds(convolution, machine) * max(2 * min(shares, default=0) - 1, 0)


def hidden_seconds(program: ir.Program, machine: Machine) -> float:
    """Of `timing.communication_seconds`, the part during which the rank computes."""
    rounds: dict[fx.Node, list[timing.Message]] = {}
    for message in timing.messages(program):
        ride = ir.ride_of(message.node)
        rounds.setdefault(ride.carrier if ride else message.node, []).append(message)
    clock = total = waited = scattered = 0.0
    busy_until = [0.0, 0.0]  # messages queue, except that gradients may have a queue of their own
    arrivals: dict[fx.Node, float] = {}  # of gathered weights, for which only their reader waits
    for node in sorted(program.graph.nodes, key=ir.is_backward):
        if arrivals:
            wait = max([0, *(arrivals.pop(x) - clock for x in node.all_input_nodes if x in arrivals)])
            clock, waited = clock + wait, waited + wait
        if ir.is_op(node):
            clock += timing.local_seconds(node, machine)
        if node not in rounds:
            continue
        priced = [(message, timing.price_of(message, program.mesh, machine)) for message in rounds[node]]
        seconds = sum(timing.seconds_of(message, price, machine) for message, price in priced)
        is_bucket = node.target is ir.reduce_bucket
        head_start = max(_head_start(message, program.mesh, machine) for message in rounds[node])
        queue = is_bucket and machine.posts_to_peers(math.prod(program.mesh))
        start = max(busy_until[queue], clock - head_start)
        # The two queues share the links, so each delays the other while both send.
        clash = min(sum(message.bytes * price.wire for message, price in priced), max(busy_until[not queue] - start, 0))
        busy_until[queue] = start + seconds + clash
        busy_until[not queue] += clash
        if ir.gathers_weight(node):
            needed, arrivals[node] = 0.0, busy_until[queue]
        elif ir.scatters_gradient(node):  # it is awaited at the next
            needed, scattered = scattered, busy_until[queue]
        else:
            needed = 0 if is_bucket else busy_until[queue] - _seconds_until_needed(node, machine)
        wait = max(needed - clock, 0)
        clock, total, waited = clock + wait, total + seconds, waited + wait
    return max(total - waited - max(max(busy_until) - clock, 0), 0)


def _head_start(message: timing.Message, mesh: tuple[int, ...], machine: Machine) -> float:
    """How long the rank computes between the start of a message and its place in the graph."""
    if message.kind == "ring":  # a hop runs beside the work on each shard but one
        return timing.local_seconds(message.node, machine) * (1 - 1 / mesh[message.axes[0]])
    return _weight_gradient_seconds(message.node, machine)


def _weight_gradient_seconds(message: fx.Node, machine: Machine) -> float:
    """The gradient of a convolution's input leaves before that of its weight is computed."""
    if message.target is not ir.halo_exchange or (result := message.all_input_nodes[0]).target is not operator.getitem:
        return 0
    maker = result.all_input_nodes[0]
    has_both = maker.target is aten.convolution_backward.default and all(maker.args[10][:2])  # type: ignore[index, arg-type]
    return timing.local_seconds(maker, machine) / 2 if has_both else 0


def _seconds_until_needed(message: fx.Node, machine: Machine) -> float:
    communication = ir.info(message).communication
    return interior_seconds(min(message.users), machine) if communication and communication.overlaps else 0
