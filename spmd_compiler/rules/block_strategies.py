"""Strategies that even out attention's work, by moving blocks to the ranks that a ring would leave idle."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from spmd_compiler.rules.factors import Ring, RingSchedule, Strategy, SubDim, TensorSpec, numel
from spmd_compiler.sharding.blocks import Block, BlockSchedule, Visibility, slowest_scores_in_ring
from spmd_compiler.sharding.placements import Shard
from spmd_compiler.sharding.routes import MESSAGE_BYTES

MIN_GAIN = 1.125  # in the slowest ranks' work; for less, a ring's messages between neighbours are better
MIN_OPERATIONS_PER_BYTE = 4096  # that a GPU needs, to hide the bytes of a mask that is sent with the queries


def owner_of(schedule: RingSchedule, position: int, block: Block) -> int:
    """Return the rank that holds a tensor's part of the block. It is the block's own if nothing need be sent."""
    is_by_query, is_by_key = (isinstance(each[position], Shard) for each in (schedule.stationary, schedule.rotating))
    if is_by_query:
        return block.rank if is_by_key and not block.needs_mask else block.query_owner
    return block.key_owner if position in schedule.sent_tensors else block.rank


@lru_cache(maxsize=256)
def block_traffic(schedule: RingSchedule, sizes: tuple[int, ...], operands: int) -> tuple[int, ...]:
    """List the bytes that the busiest rank sends in each collective, for tensors of `sizes` bytes on the whole axis."""
    assert schedule.blocks
    found: list[int] = []
    for step in schedule.blocks.steps:
        to_blocks, to_owners = Counter[int](), Counter[int]()  # by sender
        for block in step:
            for at, size in enumerate(sizes):
                if size and (owner := owner_of(schedule, at, block)) != block.rank:
                    for shard, span in ((schedule.stationary[at], block.queries), (schedule.rotating[at], block.keys)):
                        size = size * len(span) // shard.period if isinstance(shard, Shard) else size
                    if at < operands:
                        to_blocks[owner] += size
                    else:
                        to_owners[block.rank] += size
        found += (max(each.values()) for each in (to_blocks, to_owners) if each)
    return tuple(found)


def balanced_strategies(
    strategy: Strategy, ring: Ring, specs: Sequence[TensorSpec], operands: int, small: Sequence[TensorSpec]
) -> Iterator[Strategy]:
    """Yield the variants of a ring's strategy that take less time, or that spare large keys their way round."""
    schedule, placements = strategy.sends, strategy.placements
    assert isinstance(schedule, RingSchedule) and strategy.work and ring.visibility
    if any(isinstance(each, Shard) and each.repeats > 1 for each in placements):  # its stripes are balanced already
        return
    masks = [spec for spec in ring.stationary.specs if ring.is_mask(spec)]
    of_queries = [spec for spec, role in ring.stationary.specs.items() if isinstance(role, SubDim)]
    at_keys = all(spec in small or spec in masks for spec in of_queries)
    if not at_keys and ring.visibility == Visibility():
        return
    blocks = BlockSchedule(strategy.work, schedule.work, ring.visibility, at_keys)
    balanced = replace(schedule, blocks=blocks)
    if not at_keys:
        if MIN_GAIN * blocks.slowest_scores > slowest_scores_in_ring(strategy.work, schedule.work, ring.visibility):
            return
        sizes = tuple(numel(spec) * spec.dtype.itemsize * (spec in masks) for spec in specs)
        channels = max(numel(spec) for spec in of_queries if spec not in masks) / ring.stationary.extent
        hidden = 4 * channels * blocks.slowest_scores / MIN_OPERATIONS_PER_BYTE
        if sum(block_traffic(balanced, sizes, operands)) > max(hidden, MESSAGE_BYTES):
            return
    yield replace(strategy, sends=balanced)


def slowest_share(strategy: Strategy, ring: Ring | None) -> float:
    """Return the share of an op's work that takes as long as all ranks' parts, if each step waits for the slowest."""
    if not (work := strategy.work):
        return 1
    share, schedule = max(Shard(0, work).sizes) / max(work[-1], 1), strategy.sends
    if not (ring and ring.visibility):
        return share
    extents = ring.stationary.extent, ring.rotating.extent
    total = max(ring.density * extents[0] * extents[1], 1)
    if isinstance(schedule, RingSchedule) and schedule.blocks:
        return schedule.blocks.slowest_scores / total
    spec, role = next((spec, role) for spec, role in ring.stationary.specs.items() if isinstance(role, SubDim))
    by_query = strategy.placements[spec.index]
    if isinstance(schedule, RingSchedule):
        by_query = schedule.stationary[spec.index]
    elif not (isinstance(by_query, Shard) and by_query.dim == role.dim):
        return share
    keys = schedule.work if isinstance(schedule, RingSchedule) else (0, extents[1])
    queries, keys = (work, keys) if isinstance(by_query, Shard) else (keys, work)
    is_striped = (queries[-1], keys[-1]) != extents
    return share if is_striped else slowest_scores_in_ring(queries, keys, ring.visibility) / total
