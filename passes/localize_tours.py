"""The part of `localize` that traces an op whose shards go round a ring.

    got = send(k, v to the next rank)         each hop starts before the work on the shard at hand
    y = attention(q, k, v)
    y = merge(y, attention(q, *got))

A result that belongs to the visiting shard, such as the keys' gradient, follows that shard and ends at its owner.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from spmd_compiler.local import rows, running_totals
from spmd_compiler.rules.factors import Port, Tour
from spmd_compiler.rules.tours import as_visited
from spmd_compiler.sharding.placements import Bounds, Layout, Shard, local_shape, local_view
from spmd_compiler.transport.rings import Convoy
from spmd_compiler.transport.trades import Collective

Tensors = list[torch.Tensor]


@dataclass(frozen=True)
class Share:
    """A rank's part of an op. During a visit, the visitor's rank is a further coordinate."""

    coordinate: tuple[int, ...]
    layouts: Sequence[Layout]  # by port
    work: tuple[Bounds | None, ...]

    @property
    def spans(self) -> list[range]:
        return [range(work[rank], work[rank + 1]) for work, rank in zip(self.work, self.coordinate) if work]

    @property
    def is_idle(self) -> bool:
        return not all(self.spans)

    def visited_by(self, visitor: int, axis: int, tour: Tour) -> Share:
        return Share((*self.coordinate, visitor), as_visited(self.layouts, axis, tour), (*self.work, tour.work))


@dataclass(frozen=True)
class Touring:
    ports: Sequence[Port]
    compute: Callable[[Share, Tensors], Tensors]  # the op without messages
    merge: Callable[[Tensors, Tensors], Sequence[torch.Tensor]]
    collective: Callable[[int], Collective]  # by axis

    def run(self, share: Share, operands: Tensors, tours: Sequence[tuple[int, Tour]]) -> Tensors:
        """`tours` come with their axes. Each later one runs in full during each visit of the one before."""
        if not tours:
            return self.compute(share, operands)
        (axis, tour), count = tours[0], len(operands)
        rank, ranks = share.coordinate[axis], len(tour.work) - 1
        guests = [at for at in tour.travelling if at < count]
        returning = [at - count for at in tour.travelling if at >= count]
        staying = [at for at in range(len(self.ports) - count) if at not in returning]

        def visit(hops: int) -> Share:
            return share.visited_by((rank - hops) % ranks, axis, tour)

        def passed_on(convoy: Convoy, hops: int, ports: Sequence[int]) -> Convoy:
            then = visit(hops + 1)
            shapes = [local_shape(self.ports[at].shape, then.layouts[at], then.coordinate) for at in ports]
            return convoy.passed_on(self.collective(axis), rank, ranks, shapes)

        def merge_into(totals: Tensors, places: Sequence[int], terms: Tensors) -> None:
            if places and any(term.numel() for term in terms):
                for at, total in zip(places, self.merge([totals[at] for at in places], terms)):
                    totals[at] = total

        operands, convoy = list(operands), Convoy.of([operands[at] for at in guests])
        totals: Tensors = []
        following: Convoy | None = None
        for hops in range(ranks):
            for at, guest in zip(guests, convoy.tensors() if hops else ()):
                operands[at] = guest
            convoy = passed_on(convoy, hops, guests) if hops < ranks - 1 else convoy
            now = visit(hops)
            given = [x if at in guests else _visitors_part(x, at, share, now) for at, x in enumerate(operands)]
            results, is_absent = self.run(now, given, tours[1:]), not now.spans[-1]
            if tour.updated is not None:
                operands[tour.updated] = operands[tour.updated] if is_absent else results[0]
                totals = [operands[tour.updated]]
            elif not hops:
                totals = results
            else:
                merge_into(totals, [] if is_absent else staying, [results[at] for at in staying])
                merge_into(results, returning if following else [], following.tensors() if following else [])
                terms = Convoy.of([running_totals.widened(results[at]) for at in returning])
                following = passed_on(terms, hops, [count + at for at in returning])
        merge_into(totals, returning, following.tensors() if following else [])
        return totals


def _visitors_part(x: torch.Tensor, port: int, share: Share, visit: Share) -> torch.Tensor:
    """Of an operand that stays, and is at hand for all visitors."""
    if not isinstance(shard := visit.layouts[port][-1], Shard):
        return x
    return rows.take_shard(x, local_view(shard, share.layouts[port], share.coordinate), visit.coordinate[-1])
