"""Trace an op whose shards rotate around a ring of ranks, as in ring attention.

    got = send(k, v to the next rank)         each send starts before the work on the shard at hand
    y = attention(q, k, v)
    y = merge(y, attention(q, *got))

A result that belongs to the rotating shard, such as the keys' gradient, follows that shard and ends at its owner.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from spmd_compiler.local import rows, storage_types
from spmd_compiler.rules.factors import RingSchedule, TensorSpec
from spmd_compiler.rules.ring_strategies import ring_step_layouts
from spmd_compiler.sharding.placements import Bounds, Layout, Shard, local_shape, local_view
from spmd_compiler.transport.packing import Collective
from spmd_compiler.transport.rings import RingBuffer

Tensors = list[torch.Tensor]


@dataclass(frozen=True)
class Share:
    """A rank's part of an op's work. During a ring step, the owner of the rotating shard is one more coordinate."""

    coordinate: tuple[int, ...]
    layouts: Sequence[Layout]  # of the operands, and then of the results
    work: tuple[Bounds | None, ...]

    @property
    def spans(self) -> list[range]:
        return [range(work[rank], work[rank + 1]) for work, rank in zip(self.work, self.coordinate) if work]

    @property
    def is_idle(self) -> bool:
        return not all(self.spans)

    def with_shard_of(self, owner: int, axis: int, ring: RingSchedule) -> Share:
        return Share((*self.coordinate, owner), ring_step_layouts(self.layouts, axis, ring), (*self.work, ring.work))


@dataclass(frozen=True)
class RingRunner:
    specs: Sequence[TensorSpec]  # of the operands, and then of the results
    compute: Callable[[Share, Tensors], Tensors]  # the op without messages
    merge: Callable[[Tensors, Tensors], Sequence[torch.Tensor]]
    collective: Callable[[int], Collective]  # by axis

    def run(self, share: Share, operands: Tensors, rings: Sequence[tuple[int, RingSchedule]]) -> Tensors:
        """Run the op in nested rings, each given with its axis. An inner ring runs in full at each outer step."""
        if not rings:
            return self.compute(share, operands)
        (axis, ring), count = rings[0], len(operands)
        rank, ranks = share.coordinate[axis], len(ring.work) - 1
        rotating = [at for at in ring.sent_tensors if at < count]  # operands
        returning = [at - count for at in ring.sent_tensors if at >= count]  # results that go back to the shard's owner
        staying = [at for at in range(len(self.specs) - count) if at not in returning]  # the other results

        def share_at(step: int) -> Share:
            return share.with_shard_of((rank - step) % ranks, axis, ring)

        def passed_on(buffer: RingBuffer, step: int, positions: Sequence[int]) -> RingBuffer:
            then = share_at(step + 1)
            shapes = [local_shape(self.specs[at].shape, then.layouts[at], then.coordinate) for at in positions]
            return buffer.passed_on(self.collective(axis), rank, ranks, shapes)

        def merge_into(totals: Tensors, positions: Sequence[int], partials: Tensors) -> None:
            if positions and any(partial.numel() for partial in partials):
                for at, total in zip(positions, self.merge([totals[at] for at in positions], partials)):
                    totals[at] = total

        operands, buffer = list(operands), RingBuffer.of([operands[at] for at in rotating])
        totals: Tensors = []
        following: RingBuffer | None = None  # the returning results, which are one step behind their shard
        for step in range(ranks):
            if step:
                for at, arrived in zip(rotating, buffer.tensors()):
                    operands[at] = arrived
            if step < ranks - 1:
                buffer = passed_on(buffer, step, rotating)
            now = share_at(step)
            given = [x if at in rotating else _part_for_step(x, at, share, now) for at, x in enumerate(operands)]
            results, is_empty = self.run(now, given, rings[1:]), not now.spans[-1]
            if ring.updated is not None:
                if not is_empty:
                    operands[ring.updated] = results[0]
                totals = [operands[ring.updated]]
            elif not step:
                totals = results
            else:
                if not is_empty:
                    merge_into(totals, staying, [results[at] for at in staying])
                if following:
                    merge_into(results, returning, following.tensors())
                partials = RingBuffer.of([storage_types.widen(results[at]) for at in returning])
                following = passed_on(partials, step, [count + at for at in returning])
        if following:
            merge_into(totals, returning, following.tensors())
        return totals


def _part_for_step(x: torch.Tensor, position: int, share: Share, step: Share) -> torch.Tensor:
    """Take, from an operand that does not rotate, the part that goes with the rotating shard at hand."""
    if not isinstance(shard := step.layouts[position][-1], Shard):
        return x
    return rows.take_shard(x, local_view(shard, share.layouts[position], share.coordinate), step.coordinate[-1])
