"""How much of a step's communication is hidden, in the order in which a rank really starts and awaits messages."""

from __future__ import annotations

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
    clock = total = waited = 0.0
    busy_until = [0.0, 0.0]  # messages queue, except that gradients have their own communicator on GPUs
    for node in sorted(program.graph.nodes, key=ir.is_backward):
        if ir.is_op(node):
            clock += timing.local_seconds(node, machine)
        if node not in rounds:
            continue
        seconds = sum(timing.seconds_of(message, program.mesh, machine) for message in rounds[node])
        is_bucket = node.target is ir.reduce_bucket
        head_start = max(_weight_gradient_seconds(message.node, machine) for message in rounds[node])
        queue = is_bucket and machine.has_gpus
        busy_until[queue] = max(busy_until[queue], clock - head_start) + seconds
        wait = 0 if is_bucket else max(busy_until[queue] - clock - _seconds_until_needed(node, machine), 0)
        clock, total, waited = clock + wait, total + seconds, waited + wait
    return max(total - waited - max(max(busy_until) - clock, 0), 0)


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
