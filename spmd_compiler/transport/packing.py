"""Pack what the ranks of one axis send to each other, for one message or several, into one all-to-all."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from spmd_compiler.local import rows
from spmd_compiler.sharding.routes import packed_type
from spmd_compiler.transport import collectives
from spmd_compiler.transport.collectives import ALL, EACH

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
    rank: int | None = None  # given if the message is to name no rank (`collectives.exchange`)
    own: torch.Tensor | None = None  # the rank's part for itself, if all parts are alike and it is to get that back too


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


class PackedExchange:
    """Like `PackedAllToAll`, but its buffers hold one message after the other. They are then alike on inner ranks."""

    def __init__(self, messages: Sequence[PeerBuffers], collective: Collective) -> None:
        self.messages, dtype = messages, packed_type(each.like.dtype for each in messages)
        rank = next(each.rank for each in messages if each.rank is not None)
        sent: list[tuple[str, torch.Tensor]] = []
        self.arriving: list[list[tuple[str, int]]] = []  # by message: each part's source and length
        for each in messages:
            width, ranks = max(each.like.itemsize // dtype.itemsize, 1), len(each.outgoing)
            if (own := each.own) is None:
                parts = [(f"{at - rank:+}", [x]) for at, tensors in enumerate(each.outgoing) for x in tensors]
                counts = [(f"{at - rank:+}", sum(map(math.prod, x))) for at, x in enumerate(each.incoming) if x]
            else:
                by_rank = [tensors[0] if tensors else own for tensors in each.outgoing]
                parts = [(ALL, [own]) if all(x is own for x in by_rank) else (EACH, by_rank)]
                counts = [(EACH, ranks * own.numel())]
            sent += [(word, _encoded(rows.pack(tensors, each.order, each.like), dtype)) for word, tensors in parts]
            self.arriving.append([(word, width * count) for word, count in counts])
        flat = rows.join([x for _, x in sent], messages[0].like.new_empty(0, dtype=dtype), 0)
        sides = [part for parts in self.arriving for part in parts], [(word, x.numel()) for word, x in sent]
        words = (" ".join(word for word, _ in side) for side in sides)
        self.output = collective(collectives.exchange, flat, *([count for _, count in side] for side in sides), *words)

    def received(self, index: int) -> ByPeer:
        *before, length = (sum(count for _, count in parts) for parts in self.arriving[: index + 1])
        message, flat = self.messages[index], rows.take(self.output, 0, range(sum(before), sum(before) + length))
        shapes = message.incoming if message.own is None else [[tuple(message.own.shape)]] * len(message.incoming)
        values = _decoded(flat, message.like.dtype)
        parts = iter(rows.unpack(values, [shape for each in shapes for shape in each], message.order))
        return [[next(parts) for _ in each] for each in shapes]


Packed = PackedAllToAll | PackedExchange


def by_distance(collective: Collective, rank: int, op: Any, x: torch.Tensor, *args: Any) -> torch.Tensor:
    """Run a collective, but an all-to-all as an exchange."""
    if op is not collectives.all_to_all:
        return collective(op, x, *args)
    counts = [[count for count in side if count] for side in args]
    words = [" ".join(f"{peer - rank:+}" for peer, count in enumerate(side) if count) for side in args]
    return collective(collectives.exchange, x, *counts, *words)


def pack(messages: Sequence[PeerBuffers], collective: Collective) -> Packed:
    is_relative = any(each.own is not None for each in messages)
    return (PackedExchange if is_relative else PackedAllToAll)(messages, collective)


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
