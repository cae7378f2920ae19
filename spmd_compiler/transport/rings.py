"""The messages that an op sends itself: shards round a ring, attention's blocks, and transposes to whole lines."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from spmd_compiler.local import rows
from spmd_compiler.sharding.placements import Shard, even_bounds
from spmd_compiler.sharding.routes import RouteStep
from spmd_compiler.transport import collectives
from spmd_compiler.transport.packing import Collective, PackedAllToAll, PeerBuffers
from spmd_compiler.transport.transfers import Transfer

Tensor = torch.Tensor
Shape = tuple[int, ...]
Key = TypeVar("Key")


class RingBuffer:
    """Tensors in one flat buffer for each type, so that a rank passes them on without a copy."""

    def __init__(self, buffers: dict[torch.dtype, Tensor], dtypes: list[torch.dtype], shapes: Sequence[Shape]) -> None:
        self.buffers, self.dtypes, self.shapes = buffers, dtypes, shapes

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> RingBuffer:
        dtypes, buffers = [x.dtype for x in tensors], {}
        for dtype in dict.fromkeys(dtypes):
            flat = [x.reshape(-1) for x in tensors if x.dtype == dtype]
            buffers[dtype] = rows.join(flat, flat[0], 0)
        return cls(buffers, dtypes, [tuple(x.shape) for x in tensors])

    def passed_on(self, collective: Collective, rank: int, ranks: int, shapes: Sequence[Shape]) -> RingBuffer:
        """Start sending these to the next rank. The result comes from the previous one, and has `shapes`."""
        arriving = {}
        for dtype, buffer in self.buffers.items():
            count = sum(math.prod(shape) for shape, own in zip(shapes, self.dtypes) if own == dtype)
            received = [count * (peer == (rank - 1) % ranks) for peer in range(ranks)]
            sent = [buffer.numel() * (peer == (rank + 1) % ranks) for peer in range(ranks)]
            arriving[dtype] = collective(collectives.all_to_all, buffer, received, sent)
        return RingBuffer(arriving, self.dtypes, shapes)

    def tensors(self) -> list[Tensor]:
        """Unpack the tensors. This is where the rank waits for them."""
        starts, found = dict.fromkeys(self.buffers, 0), []
        for dtype, shape in zip(self.dtypes, self.shapes):
            start, starts[dtype] = starts[dtype], starts[dtype] + math.prod(shape)
            found.append(rows.take(self.buffers[dtype], 0, range(start, starts[dtype])).view(shape))
        return found


@dataclass(frozen=True)
class Message:
    sender: int
    receiver: int
    dtype: torch.dtype
    shape: Shape  # which only the receiver needs
    tensor: Tensor | None  # which only the sender has


def send_messages(
    messages: Mapping[Key, Message], collective: Collective, rank: int, ranks: int, like: Tensor
) -> Callable[[], dict[Key, Tensor]]:
    """Start an all-to-all for each type among all ranks' messages. Return a function that awaits this rank's."""
    started = []
    for dtype in dict.fromkeys(each.dtype for each in messages.values()):
        outgoing: list[list[Tensor]] = [[] for _ in range(ranks)]
        incoming: list[list[Key]] = [[] for _ in range(ranks)]
        for key, each in messages.items():
            if each.dtype == dtype and each.tensor is not None:
                outgoing[each.receiver].append(each.tensor.reshape(-1))
            elif each.dtype == dtype and each.receiver == rank:
                incoming[each.sender].append(key)
        shapes = [[(math.prod(messages[key].shape),) for key in keys] for keys in incoming]
        buffers = PeerBuffers(outgoing, shapes, like.new_empty(0, dtype=dtype), (0,))
        started.append((incoming, PackedAllToAll([buffers], collective)))
    return lambda: {
        key: flat.view(messages[key].shape)
        for incoming, packed in started
        for keys, arrived in zip(incoming, packed.received(0))
        for key, flat in zip(keys, arrived)
    }


def on_whole_lines(
    function: Callable[[Tensor], Sequence[Tensor]],
    x: Tensor,
    shards: Sequence[Shard],
    dtypes: Sequence[torch.dtype],
    collective: Collective,
    rank: int,
) -> list[Tensor]:
    """Apply `function` along a sharded dimension. `shards` are those of `x` and the results, which have `dtypes`.

    The ranks divide the lines of their shards among them, so it does not matter how other axes have cut those.
    """
    dim, ranks = shards[0].dim, len(shards[0].sizes)
    others = [size for at, size in enumerate(x.shape) if at != dim]
    count = math.prod(others)
    by_line = Shard(0, even_bounds(count, ranks))

    def transposed(matrix: Tensor, shard: Shard, forward: bool) -> Tensor:
        ends = [(Shard(1, shard.bounds, shard.repeats),), (by_line,)]
        step, size = RouteStep(0, *(ends if forward else ends[::-1])), (count, shard.period * shard.repeats)
        return Transfer(step, (rank,), ranks, size, (0, 1), collective).run(matrix)

    lines = transposed(x.movedim(dim, -1).reshape(count, x.shape[dim]), shards[0], forward=True)
    sizes = [(len(lines), shard.period * shard.repeats) for shard in shards[1:]]
    if len(lines):
        results = function(lines[(None,) * (x.ndim - 2)].movedim(-1, dim))
        matrices = [result.movedim(dim, -1).reshape(size) for result, size in zip(results, sizes)]
    else:  # an FFT refuses an empty tensor
        matrices = [lines.new_empty(size, dtype=dtype) for size, dtype in zip(sizes, dtypes)]
    parts = [transposed(matrix, shard, forward=False) for matrix, shard in zip(matrices, shards[1:])]
    return [part.reshape(*others, part.shape[1]).movedim(-1, dim) for part in parts]
