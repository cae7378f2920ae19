"""Messages to chosen peers alone. NCCL's all-to-all would post a send and a receive to every rank, even empty ones."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from spmd_compiler.local import own_ops
from spmd_compiler.torch_private import cuda_graphs, point_to_point
from spmd_compiler.torch_private.distributed import FUNCTIONAL
from spmd_compiler.transport.collectives import ALL, EACH


@own_ops.define(
    "send_receive(Tensor x, int[] readers, SymInt[] sent, int[] owners, SymInt[] received, str group) -> Tensor"
)
def send_receive(
    x: torch.Tensor, readers: list[int], sent: list[int], owners: list[int], received: list[int], group: str
) -> torch.Tensor:
    """Send consecutive parts of `x` to `readers`. The result, once awaited, holds the parts from `owners`."""
    return x.new_empty(sum(received))


def _post(
    x: torch.Tensor, readers: list[int], sent: list[int], owners: list[int], received: list[int], group: str
) -> torch.Tensor:
    result = x.new_empty(sum(received))
    if readers or owners:
        point_to_point.post_messages(group, x, readers, sent, result, owners, received)
    return result


@own_ops.define(
    "send_relative(Tensor x, SymInt[] received, SymInt[] sent, str sources, str targets, str group, bool to_peers) "
    "-> Tensor"
)
def send_relative(x: torch.Tensor, received: list[int], *_: Any) -> torch.Tensor:
    """Run `collectives.exchange`: as `send_receive` if `to_peers`, and else in the all-to-all that the others call."""
    return x.new_empty(sum(received))


class _Side(NamedTuple):
    """How one buffer of an exchange is sent or received."""

    pieces: list[tuple[int, int]]  # the start and length of each, in the order of the message, which is by peer
    own: list[tuple[int, int]]  # those that the rank keeps, or takes from itself
    counts: list[int]  # by peer
    is_in_order: bool  # whether the buffer is the message


@functools.lru_cache(4096)
def _side(lengths: tuple[int, ...], words: str, rank: int, ranks: int) -> _Side:
    by_peer: list[list[tuple[int, int]]] = [[] for _ in range(ranks)]
    for start, length, word in zip(itertools.accumulate(lengths, initial=0), lengths, words.split()):
        for peer in range(ranks) if word in (EACH, ALL) else [rank + int(word)]:
            by_peer[peer].append((start + peer * length // ranks, length // ranks) if word == EACH else (start, length))
    own, by_peer[rank] = by_peer[rank], []
    pieces = list(itertools.chain(*by_peer))
    is_in_order = not own and pieces == sorted(pieces)
    return _Side(pieces, own, [sum(length for _, length in each) for each in by_peer], is_in_order)


def _send_relative(
    x: torch.Tensor, received: list[int], sent: list[int], sources: str, targets: str, group: str, to_peers: bool
) -> torch.Tensor:
    place = point_to_point.place_in(group)
    out, into = _side(tuple(sent), targets, *place), _side(tuple(received), sources, *place)
    message = x if out.is_in_order else torch.cat([x[:0], *(x.narrow(0, *each) for each in out.pieces)])
    if to_peers:
        arriving = _post(message, *with_peers(out.counts), *with_peers(into.counts), group)
    else:
        arriving = FUNCTIONAL.all_to_all_single(message, into.counts, out.counts, group)
    if into.is_in_order:
        return arriving
    result = x.new_empty(sum(received))

    def put_in_order() -> None:
        parts = FUNCTIONAL.wait_tensor(arriving).split_with_sizes([length for _, length in into.pieces])
        placed = dict(zip([*into.pieces, *into.own], [*parts, *(x.narrow(0, *each) for each in out.own)]))
        torch.cat([placed[each] for each in sorted(placed)], out=result)

    point_to_point.complete_with(result, put_in_order)
    return result


@own_ops.define("announce(Tensor x) -> Tensor")
def announce(x: torch.Tensor, *_: Any) -> torch.Tensor:
    """Tell the other ranks if no CUDA graph is recording this run. It precedes a graph's first collective."""
    return x.new_empty(0)


def _announce(x: torch.Tensor) -> torch.Tensor:
    cuda_graphs.announce_plain_run()
    return x.new_empty(0)


for _op, _kernel in ((send_receive, _post), (send_relative, _send_relative), (announce, _announce)):
    own_ops.implement(_op, _kernel)
    torch.fx.has_side_effect(_op)
RUNTIME_OPS = (send_receive, send_relative, announce)


def with_peers(counts: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the ranks whose count is not zero, and those counts."""
    return [rank for rank, count in enumerate(counts) if count], [count for count in counts if count]
