"""The part of `localize` that traces changes of placement: alone, sharing a round, or hidden behind a convolution."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.ir import rowwise
from spmd_compiler.local import rows
from spmd_compiler.local.memory_order import dim_order
from spmd_compiler.sharding.placements import SUM, Halo, Overlap, Shard, local_shape
from spmd_compiler.transport.trades import Collective, Parcel, Trade
from spmd_compiler.transport.transfers import Transfer

Tensor = torch.Tensor
Strips = list[Tensor]
Adapter = Callable[[Any], Any]  # from one kernel to another
Windows = tuple[int, object]  # an axis, and the rows that each of its ranks reads


class Messages:
    def __init__(
        self,
        program: ir.Program,
        coordinate: tuple[int, ...],
        values: dict[fx.Node, Any],
        collective: Callable[[fx.Node, int], Collective],
        evaluate: Callable[[fx.Node], Any],
    ) -> None:
        """`values` are the rank's, by node. `collective` takes a node and an axis."""
        self.program, self.coordinate, self.values = program, coordinate, values
        self.collective, self.evaluate = collective, evaluate
        self.passengers: dict[fx.Node, list[fx.Node]] = defaultdict(list)  # by carrier
        for node in program.graph.nodes:
            if ride := ir.ride_of(node):
                self.passengers[ride.carrier].append(node)
        self.started: dict[fx.Node, tuple[Parcel, int]] = {}  # with the number of the node's first trade
        self.strips: dict[tuple[fx.Node, Windows], Strips] = {}  # rows of other ranks

    def is_early(self, node: fx.Node) -> bool:
        """Whether it travels with a message that is still to come."""
        return ir.ride_of(node) is not None and node not in self.started

    def transfer(self, node: fx.Node) -> Transfer:
        message, value = ir.info(node).communication, ir.value_of(node)
        assert message
        step, order = message.step, message.wire_order or dim_order(value)
        collective, ranks = self.collective(node, step.axis), self.program.mesh[step.axis]
        in_place = not self.program.is_one_op
        return Transfer(
            step, self.coordinate, ranks, ir.type_of(node).shape, order, collective, message.swaps, in_place
        )

    def start(self, carrier: fx.Node) -> None:
        """Send its tensors and those of its passengers."""
        trades: list[Trade] = []
        numbers = {}
        for node in self.passengers[carrier]:
            if (ride := ir.ride_of(node)) and ride.summed_through:
                self._sum_before_sending(node, ride.summed_through)
        for node in (*self.passengers[carrier], carrier):
            numbers[node] = len(trades)
            trades += [self.transfer(node).trade(self.values[source]) for source in _sources(node)]
        parcel = Parcel(trades, self.transfer(carrier).collective)
        self.started.update((node, (parcel, number)) for node, number in numbers.items())

    def finish(self, node: fx.Node) -> Tensor:
        """The node's result. Its message is sent now, unless it has been started."""
        transfer, operand = self.transfer(node), node.all_input_nodes[0]
        step = transfer.step
        if isinstance(step.after, Halo) and step.communicates:
            return transfer.window.join(self.values[operand], self.strips_for(node), step.after.fill)
        if node in self.started:
            return transfer.settle(self.values[operand], *self.started[node])
        return transfer.run(self.values[operand])

    def strips_for(self, halo: fx.Node) -> Strips:
        if halo not in self.started:
            self.start(halo)
        transfer, (parcel, first) = self.transfer(halo), self.started[halo]
        assert isinstance(transfer.step.after, Halo)
        windows = transfer.step.axis, transfer.step.after.rows
        for number, source in enumerate(_sources(halo), first):
            self.strips[rowwise.original_of(source), windows] = transfer.window.strips(parcel.arrived(number))
        return self._strips_of(halo.all_input_nodes[0], windows)

    def _strips_of(self, node: fx.Node, windows: Windows) -> Strips:
        node = rowwise.original_of(node)
        if (node, windows) not in self.strips:
            operands = {x: self._strips_of(x, windows) for x in rowwise.split_operands(node, windows[0])}
            self.strips[node, windows] = self._on_strips(node, operands, windows[0])
        return self.strips[node, windows]

    def _on_strips(self, node: fx.Node, operands: dict[fx.Node, Strips], axis: int) -> Strips:
        if node.target in rowwise.RESHAPES and isinstance(shard := ir.layout_of(node)[axis], Shard):
            shape = local_shape(ir.type_of(node).shape, ir.layout_of(node), self.coordinate)[: shard.dim]
            return [x.reshape(*shape, *x.shape[shard.dim :]) for x in operands[node.all_input_nodes[0]]]
        results = []
        for strips in zip(*operands.values()):
            own = dict(zip(operands, strips))
            args, kwargs = ir.map_arguments(node, lambda x, own=own: own[x] if x in own else self.values[x])  # type: ignore[misc]
            results.append(node.target(*args, **kwargs))  # type: ignore[operator]
        return results

    def _sum_before_sending(self, node: fx.Node, through: tuple[fx.Node, ...]) -> None:
        """Give `through` passing values, such that its sums count each term on the rank that made it."""
        transfer, terms = self.transfer(node), self.values[node.all_input_nodes[0]]
        axis, overlap = transfer.step.axis, transfer.step.before
        assert isinstance(overlap, Overlap)
        self.values[node] = transfer.own_terms(terms)
        theirs = {node: transfer.window.strips_of(terms)}
        for each in through[1:]:
            self.values[each] = self.evaluate(each)
            varying = {x: theirs[x] for x in each.all_input_nodes if x in theirs}
            if ir.layout_of(each)[axis] == SUM:
                self.values[each] = sum(self._on_strips(each, varying, axis), self.values[each])
            elif not rowwise.is_addition(each):
                factors = (x for x in rowwise.split_operands(each, axis) if x not in varying)
                known = {x: self._strips_of(x, (axis, overlap.rows)) for x in factors}
                theirs[each] = self._on_strips(each, varying | known, axis)
            elif all(operand in varying for operand in each.args):
                theirs[each] = self._on_strips(each, varying, axis)
            else:  # the owner of those rows counts the other operand
                theirs[each] = [strip.to(ir.value_of(each).dtype) for strip in next(iter(varying.values()))]

    def convolve_while_waiting(self, halo: fx.Node, node: fx.Node, convolve: Callable[..., Tensor]) -> Tensor | None:
        """The convolution `node` of a halo that has been started. None if all its rows need strips."""
        window, shard = self.transfer(halo).window, self.values[halo.all_input_nodes[0]]
        _, weight, bias, strides, _, dilations, *_ = ir.map_arguments(node, self.values.get)[0]
        dim = window.dim
        stride, reach = _along(strides, dim), _along(dilations, dim) * (weight.shape[dim] - 1) + 1
        own, length = window.exchange.own_span(window.rank), sum(len(piece.rows) for piece in window.pieces)
        first, last, count = -(-own.start // stride), (own.stop - reach) // stride + 1, (length - reach) // stride + 1
        if first >= last or not shard.numel():
            return None

        def rows_between(start: int, stop: int, strips: Strips, bias: Tensor | None) -> Tensor:
            x = window.join(shard, strips, span=range(start * stride, (stop - 1) * stride + reach))
            return convolve(x, bias, lambda kernel: kernel)

        if stride == 1 and first == count - last and count == len(own) == shard.shape[dim]:
            # Zeros stand in for the strips, and the rim is overwritten. That saves joining the result.
            is_wide = shard.dtype in (torch.float32, torch.float64)  # narrower sums would be rounded twice
            early, late = (None, bias) if is_wide else (bias, None)
            y, strips = convolve(shard, early, functools.partial(_padded, dim, first)), self.strips_for(halo)
            for start in (0, last) if first else ():
                y = rows.put_at(y, dim, start, rows_between(start, start + first, strips, early))
            return y if late is None else y + late.view([-1] + [1] * (y.ndim - 2))
        interior, strips = rows_between(first, last, [], bias), self.strips_for(halo)
        before = [rows_between(0, first, strips, bias)] if first else []
        after = [rows_between(last, count, strips, bias)] if last < count else []
        return rows.join([*before, interior, *after], interior, dim)


def _padded(dim: int, size: int, kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A convolution's kernel, with `size` zeros at both ends of `dim`."""

    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, strides: Any, padding: Any, *rest: Any) -> Tensor:
        padding = [size if each == dim else _along(padding, each) for each in range(2, x.ndim)]
        return kernel(x, weight, bias, strides, padding, *rest)

    return convolve


def _sources(node: fx.Node) -> tuple[fx.Node, ...]:
    ride = ir.ride_of(node)
    return ride.sources if ride and ride.sources else (node.all_input_nodes[0],)


def _along(values: Any, dim: int) -> int:
    return values[dim - 2] if len(values) > 1 else values[0]
