"""Tensors that the ranks of one axis hand to each other. Several such trades can share one all-to-all."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from spmd_compiler.local import rows
from spmd_compiler.transport import collectives

Collective = Callable[..., torch.Tensor]
"""Runs one of `COLLECTIVES` on an axis: (op, flat tensor, the op's arguments before the group)."""
ByPeer = list[list[torch.Tensor]]


@dataclass(frozen=True)
class Trade:
    outgoing: Sequence[Sequence[torch.Tensor]]  # by peer
    incoming: Sequence[Sequence[tuple[int, ...]]]  # by peer, the shapes
    like: torch.Tensor  # it has their type and device
    order: Sequence[int]  # of dimensions in memory


class Parcel:
    """Starts the all-to-all for some trades, in the widest of their types. Only `arrived` waits for it."""

    def __init__(self, trades: Sequence[Trade], collective: Collective) -> None:
        self.trades, peers = trades, range(len(trades[0].outgoing))
        dtype = functools.reduce(torch.promote_types, {trade.like.dtype for trade in trades})
        self.sent = [[sum(x.numel() for x in trade.outgoing[peer]) for trade in trades] for peer in peers]
        self.received = [[sum(map(math.prod, trade.incoming[peer])) for trade in trades] for peer in peers]
        flat = [
            rows.pack([x], trade.order, x).to(dtype) for peer in peers for trade in trades for x in trade.outgoing[peer]
        ]
        self.outbox = rows.join(flat, trades[0].like.new_empty(0, dtype=dtype), 0)
        counts = ([sum(each) for each in side] for side in (self.received, self.sent))
        self.inbox = collective(collectives.all_to_all, self.outbox, *counts)

    def arrived(self, number: int) -> ByPeer:
        """For the trade with this number."""
        return self._unpack(self.inbox, self.received, number, self.trades[number].incoming)

    def as_sent(self, number: int) -> ByPeer:
        """Unlike the trade's own tensors, which a compiler may compute anew, these have the very bits that left."""
        shapes = [[tuple(x.shape) for x in parts] for parts in self.trades[number].outgoing]
        return self._unpack(self.outbox, self.sent, number, shapes)

    def _unpack(
        self, flat: torch.Tensor, counts: list[list[int]], number: int, shapes: Sequence[Sequence[tuple[int, ...]]]
    ) -> ByPeer:
        trade, start, by_peer = self.trades[number], 0, []
        for own, wanted in zip(counts, shapes):
            span = range(start + sum(own[:number]), start + sum(own[: number + 1]))
            parts = rows.unpack(rows.take(flat, 0, span), wanted, trade.order) if wanted else []
            by_peer.append([part.to(trade.like.dtype) for part in parts])
            start += sum(own)
        return by_peer
