"""Pack what the ranks of one axis send to each other, for one message or several, into one all-to-all."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from spmd_compiler.local import rows
from spmd_compiler.sharding.routes import packed_type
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
    """Starts one all-to-all for some messages, in their `packed_type`. Only `received` waits for it."""

    def __init__(self, messages: Sequence[PeerBuffers], collective: Collective) -> None:
        self.messages, peers = messages, range(len(messages[0].outgoing))
        dtype = packed_type(each.like.dtype for each in messages)
        sized = [(each, max(each.like.itemsize // dtype.itemsize, 1)) for each in messages]
        # Numbers of elements, by peer and then by message.
        self.sent_counts = [[n * sum(x.numel() for x in each.outgoing[at]) for each, n in sized] for at in peers]
        self.received_counts = [[n * sum(map(math.prod, each.incoming[at])) for each, n in sized] for at in peers]
        parts = (rows.pack([x], each.order, x) for at in peers for each in messages for x in each.outgoing[at])
        flat = [_encoded(part, dtype) for part in parts]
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
            values = _decoded(rows.take(flat, 0, span), message.like.dtype) if wanted else flat
            by_peer.append(rows.unpack(values, wanted, message.order))
            start += sum(own)
        return by_peer


def _encoded(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Convert a flat tensor to the buffer's type. Floats become int16 bit by bit, in ops that Inductor can fuse."""
    if dtype != torch.int16 or not x.is_floating_point():
        return x.to(dtype)
    if x.itemsize == 2:
        return x.view(dtype)
    shifts = 16 * torch.arange(2, dtype=torch.int32, device=x.device)
    return (x.view(torch.int32)[:, None] >> shifts).to(dtype).flatten()


def _decoded(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if x.dtype != torch.int16 or not dtype.is_floating_point:
        return x.to(dtype)
    if dtype.itemsize == 2:
        return x.view(dtype)
    return (x[::2].int() & 0xFFFF | x[1::2].int() << 16).view(dtype)
