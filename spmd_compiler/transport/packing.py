"""Pack what the ranks of one axis send to each other, for one message or several, into one all-to-all."""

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
class PeerBuffers:
    """The tensors that one message sends to each peer, and the shapes of those that it receives from each."""

    outgoing: Sequence[Sequence[torch.Tensor]]
    incoming: Sequence[Sequence[tuple[int, ...]]]
    like: torch.Tensor  # it has their type and device
    order: Sequence[int]  # of dimensions in memory


class PackedAllToAll:
    """Starts one all-to-all for some messages, in the widest of their types. Only `received` waits for it."""

    def __init__(self, messages: Sequence[PeerBuffers], collective: Collective) -> None:
        self.messages, peers = messages, range(len(messages[0].outgoing))
        dtype = functools.reduce(torch.promote_types, {each.like.dtype for each in messages})
        # Numbers of elements, by peer and then by message.
        self.sent_counts = [[sum(x.numel() for x in each.outgoing[peer]) for each in messages] for peer in peers]
        self.received_counts = [[sum(map(math.prod, each.incoming[peer])) for each in messages] for peer in peers]
        flat = [rows.pack([x], each.order, x).to(dtype) for at in peers for each in messages for x in each.outgoing[at]]
        self.input = rows.join(flat, messages[0].like.new_empty(0, dtype=dtype), 0)
        splits = list(map(sum, self.received_counts)), list(map(sum, self.sent_counts))
        self.output = collective(collectives.all_to_all, self.input, *splits)

    def received(self, index: int) -> ByPeer:
        """Unpack what has arrived for the message at `index`."""
        return self._unpack(self.output, self.received_counts, index, self.messages[index].incoming)

    def sent(self, index: int) -> ByPeer:
        """Unpack the very bits that were sent. A compiler may compute the message's own tensors anew."""
        shapes = [[tuple(x.shape) for x in tensors] for tensors in self.messages[index].outgoing]
        return self._unpack(self.input, self.sent_counts, index, shapes)

    def _unpack(
        self, flat: torch.Tensor, counts: list[list[int]], index: int, shapes: Sequence[Sequence[tuple[int, ...]]]
    ) -> ByPeer:
        message, start, by_peer = self.messages[index], 0, []
        for own, wanted in zip(counts, shapes):
            span = range(start + sum(own[:index]), start + sum(own[: index + 1]))
            parts = rows.unpack(rows.take(flat, 0, span), wanted, message.order) if wanted else []
            by_peer.append([part.to(message.like.dtype) for part in parts])
            start += sum(own)
        return by_peer
