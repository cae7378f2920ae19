"""Trace attention whose blocks run where a `BlockSchedule` puts them.

    send(q to rank 0)                           rank 3 of 4, whose queries see most keys
    y = attention(q, k, v)
    y = merge(y, attention(q, *keys of rank 2))
    y = merge(y, what rank 0 sends back)

A step's operands leave before the work of the step before, and its results are awaited after the work of the next.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from spmd_compiler.local import rows, storage_types
from spmd_compiler.passes.localize.rings import Share, Tensors
from spmd_compiler.rules.block_strategies import owner_of
from spmd_compiler.rules.factors import RingSchedule, TensorSpec
from spmd_compiler.rules.ring_strategies import ring_step_layouts
from spmd_compiler.sharding.blocks import Block
from spmd_compiler.sharding.exchange import shift
from spmd_compiler.sharding.placements import Bounds, Placement, Shard, local_shape
from spmd_compiler.transport.packing import Collective
from spmd_compiler.transport.rings import Message, send_messages

Part = tuple[Block, int]  # a block, and the position of one of its operands or results
Parts = dict[Part, torch.Tensor]


@dataclass(frozen=True)
class BlockRunner:
    specs: Sequence[TensorSpec]  # of the operands, and then of the results
    compute: Callable[[Share, Tensors], Tensors]  # the op without messages
    merge: Callable[[Tensors, Tensors], Sequence[torch.Tensor]]
    collective: Collective
    share: Share
    axis: int
    schedule: RingSchedule

    @property
    def rank(self) -> int:
        return self.share.coordinate[self.axis]

    def run(self, operands: Tensors) -> Tensors:
        assert self.schedule.blocks
        steps, inputs = self.schedule.blocks.steps, range(len(operands))
        outputs, totals = range(len(operands), len(self.specs)), dict[int, torch.Tensor]()

        def fetch(step: Sequence[Block]) -> Callable[[], Parts]:
            own = {(block, at): self._cut(operands[at], block, at) for block, at in self._owned(step, inputs)}
            return self._send(step, inputs, own, operands[0])

        fetched: Callable[[], Parts] = fetch(steps[0]) if steps else dict
        returned: Callable[[], Parts] = dict
        for step, following in zip(steps, [*steps[1:], ()]):
            given, fetched, results = fetched(), fetch(following), Parts()
            for block in (block for block in step if block.rank == self.rank):
                computed = self.compute(self._share_of(block.queries, block.keys), [given[block, at] for at in inputs])
                results |= {(block, at): x for at, x in zip(outputs, computed)}
            self._merge_into(
                totals, {part: results.pop(part) for part in self._owned(step, outputs) if part in results}
            )
            self._merge_into(totals, returned())
            returned = self._send(
                step, outputs, {part: storage_types.widen(x) for part, x in results.items()}, operands[0]
            )
        self._merge_into(totals, returned())
        shapes = {
            at: local_shape(self.specs[at].shape, self.share.layouts[at], self.share.coordinate) for at in outputs
        }
        return [totals[at] if at in totals else operands[0].new_zeros(shapes[at]) for at in outputs]

    def _owned(self, step: Sequence[Block], positions: range) -> Iterator[Part]:
        return ((block, at) for block in step for at in positions if owner_of(self.schedule, at, block) == self.rank)

    def _share_of(self, queries: range, keys: range) -> Share:
        """Describe a block as the middle one of three shards, of the queries and of the keys."""

        def around(span: range, size: int) -> Bounds:
            return 0, span.start, span.stop, size

        def cut(placements: Sequence[Placement], span: range) -> tuple[Placement, ...]:
            return tuple(Shard(p.dim, around(span, p.period)) if isinstance(p, Shard) else p for p in placements)

        ring, axis, coordinate, work = self.schedule, self.axis, self.share.coordinate, self.share.work
        assert ring.blocks
        schedule = RingSchedule(cut(ring.stationary, queries), cut(ring.rotating, keys), (), (), None)
        return Share(
            (*coordinate[:axis], 1, *coordinate[axis + 1 :], 1),
            ring_step_layouts(self.share.layouts, axis, schedule),
            (
                *work[:axis],
                around(queries, ring.blocks.query_bounds[-1]),
                *work[axis + 1 :],
                around(keys, ring.work[-1]),
            ),
        )

    def _spans(self, block: Block, at: int) -> dict[int, range]:
        """Return the block's rows in this rank's part of a tensor, by dimension."""
        held, spans = self.share.layouts[at][self.axis], {}
        for shard, span in ((self.schedule.stationary[at], block.queries), (self.schedule.rotating[at], block.keys)):
            if isinstance(shard, Shard):
                spans[shard.dim] = shift(span, -shard.bounds[self.rank] if shard == held else 0)
        return spans

    def _cut(self, x: torch.Tensor, block: Block, at: int) -> torch.Tensor:
        spans = self._spans(block, at)
        if len(spans) > 1 and not block.needs_mask:
            return x.new_full([1] * x.ndim, x.dtype == torch.bool)
        for dim, span in spans.items():
            x = rows.take(x, dim, span)
        return x

    def _send(self, step: Sequence[Block], positions: range, own: Parts, like: torch.Tensor) -> Callable[[], Parts]:
        """Start sending operands to their blocks, or results to their owners. Return a function that awaits them."""
        messages: dict[Part, Message] = {}
        for block in step:
            for at in positions:
                if (owner := owner_of(self.schedule, at, block)) == block.rank:
                    continue
                ends, dtype, shape = (owner, block.rank), self.specs[at].dtype, self.specs[at].shape
                if positions.start:
                    ends, dtype = ends[::-1], torch.promote_types(dtype, torch.float32)
                if ends[1] == self.rank:
                    share = self._share_of(block.queries, block.keys)
                    shape = local_shape(self.specs[at].shape, share.layouts[at], share.coordinate)
                messages[block, at] = Message(*ends, dtype, shape, own.pop((block, at), None))
        arrived = send_messages(messages, self.collective, self.rank, len(self.schedule.work) - 1, like)
        return lambda: own | arrived()

    def _merge_into(self, totals: dict[int, torch.Tensor], parts: Parts) -> None:
        """Merge blocks' results into this rank's. Those of one block go together, as a result does with its sums."""
        by_block: dict[Block, dict[int, torch.Tensor]] = {}
        for (block, at), x in parts.items():
            ((dim, span),), shard = self._spans(block, at).items(), self.share.layouts[at][self.axis]
            assert isinstance(shard, Shard)
            by_block.setdefault(block, {})[at] = rows.pad(x, dim, span.start, shard.sizes[self.rank] - span.stop)
        for padded in by_block.values():
            if known := sorted(padded.keys() & totals.keys()):
                padded |= zip(known, self.merge([totals[at] for at in known], [padded[at] for at in known]))
            totals |= padded
