"""Attention's blocks, each some queries of one rank with some keys of one rank: who computes which, and in which step.

A ring leaves every block with the owner of its queries. Under a causal mask the last rank then works in all N steps,
and the first in one. But a block can as well run where its keys are, if its queries are sent there and its result back.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise, product

from spmd_compiler.sharding.index_ranges import IndexRange
from spmd_compiler.sharding.placements import Bounds


@dataclass(frozen=True)
class Visibility:
    """The keys that each query may see, as far as that is known when compiling. By default it sees all."""

    is_causal: bool = False
    index_range: IndexRange | None = None  # of a mask

    def trimmed(self, queries: range, keys: range) -> tuple[range, range, int]:
        """Return the queries that see some of these keys, the keys that they see, and the number of scores."""
        if self.is_causal:
            queries = range(max(queries.start, keys.start), queries.stop)
            keys = range(keys.start, min(keys.stop, queries.stop))
            side = max(keys.stop - queries.start, 0)  # of the square through which the diagonal runs
            return queries, keys, len(queries) * len(keys) - side * (side - 1) // 2
        if self.index_range:
            return self.index_range.within(queries, keys)
        return queries, keys, len(queries) * len(keys)

    def needs_mask(self, queries: range, keys: range) -> bool:
        unmasked = self.index_range and self.index_range.unmasked
        return not unmasked or unmasked.within(queries, keys)[2] < len(queries) * len(keys)


@dataclass(frozen=True)
class Block:
    rank: int  # that computes it
    query_owner: int
    key_owner: int
    queries: range
    keys: range
    scores: int
    needs_mask: bool


Steps = tuple[tuple[Block, ...], ...]


@dataclass(frozen=True)
class BlockSchedule:
    """A schedule that takes the place of a ring's. Ranks send to whoever computes a block, and not to their neighbour.

    In step s, a rank computes both blocks that it has in common with the rank s before it. A causal mask hides one of
    the two, so all ranks have one block in each of N/2 steps, after half a block of their own. On an even number of
    ranks, the last step has each pair twice, and the two halve their blocks.
    """

    query_bounds: Bounds
    key_bounds: Bounds
    visibility: Visibility
    at_keys: bool = False  # whether all blocks instead run where their keys are, in one step, as suits few queries

    @property
    def steps(self) -> Steps:
        """The blocks of each step that has any."""
        return _steps(self)

    @property
    def slowest_scores(self) -> int:
        return _slowest_scores(self)


@lru_cache(maxsize=64)
def _steps(schedule: BlockSchedule) -> Steps:
    queries, keys = _spans(schedule.query_bounds), _spans(schedule.key_bounds)
    ranks, visibility = len(queries), schedule.visibility

    def blocks(rank: int, query_owner: int, key_owner: int, is_halved: bool = False) -> Iterator[Block]:
        rows, columns, scores = visibility.trimmed(queries[query_owner], keys[key_owner])
        if scores and is_halved:  # the later queries leave, since they are furthest from a causal mask's diagonal
            half = rows[: len(rows) // 2] if rank == query_owner else rows[len(rows) // 2 :]
            rows, columns, scores = visibility.trimmed(half, columns)
        if rows and columns and scores:
            yield Block(rank, query_owner, key_owner, rows, columns, scores, visibility.needs_mask(rows, columns))

    def step(distance: int) -> Iterator[Block]:
        for rank in range(ranks):
            peer = (rank - distance) % ranks
            for owners in dict.fromkeys([(rank, peer), (peer, rank)]):
                yield from blocks(rank, *owners, is_halved=2 * distance == ranks)

    if schedule.at_keys:
        return (tuple(each for rank, peer in product(range(ranks), repeat=2) for each in blocks(rank, peer, rank)),)
    return tuple(filter(None, (tuple(step(distance)) for distance in range(ranks // 2 + 1))))


@lru_cache(maxsize=64)
def _slowest_scores(schedule: BlockSchedule) -> int:
    total = 0
    for step in schedule.steps:
        by_rank = [0] * len(schedule.query_bounds)
        for block in step:
            by_rank[block.rank] += block.scores
        total += max(by_rank)
    return total


@lru_cache(maxsize=64)
def slowest_scores_in_ring(query_bounds: Bounds, key_bounds: Bounds, visibility: Visibility) -> int:
    """Add up, over the steps of a ring, the scores of the rank that has most."""
    queries, keys = _spans(query_bounds), _spans(key_bounds)
    if visibility == Visibility():
        return max(map(len, queries)) * key_bounds[-1]
    return sum(
        max(visibility.trimmed(own, keys[(rank - step) % len(keys)])[2] for rank, own in enumerate(queries))
        for step in range(len(keys))
    )


def _spans(bounds: Bounds) -> list[range]:
    return [range(*pair) for pair in pairwise(bounds)]
