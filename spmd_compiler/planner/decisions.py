"""Keeps a graph's plans alike from one size to the next, so that one program can serve them all.

The cost model would choose another split, kernel or message whenever a size crosses one of its thresholds. So what it
has decided for the first size stands for the sizes around that one.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from spmd_compiler.planner.search import Split
from spmd_compiler.sharding.chunk_layouts import NO_DIM

OutputDims = Sequence[tuple[int, Sequence[int]]]
MAX_GROWTH = 32  # of the main input's elements, up or down
MAX_SHRINKING = 4  # of a dimension that is split
MAX_IMBALANCE = 1.5  # of the largest shard's share


@dataclass(frozen=True)
class Decisions:
    """What the cost model has decided for a graph at one size."""

    shape: tuple[int, ...]  # of the main input, or else of the largest
    split: Split
    answers: Mapping[str, bool]  # see `ir.Program.decide`
    # For a graph that is a whole call and returns shards: each tensor's dimensions, and the split ones.
    outputs: OutputDims | None = None

    def suit(self, shape: tuple[int, ...]) -> bool:
        if shape == self.shape:
            return True
        if 0 in shape or 0 in self.shape:
            return False
        dims = () if self.split.from_weight else self.split.dims or ()
        cuts = [(dim, ranks) for dim, ranks in zip(dims, self.split.mesh) if dim != NO_DIM]
        new, old = (
            math.prod(math.ceil(each[dim] / ranks) / each[dim] for dim, ranks in cuts) for each in (shape, self.shape)
        )
        is_wide = all(shape[dim] * MAX_SHRINKING >= self.shape[dim] for dim, _ in cuts)
        growth = math.prod(shape) / math.prod(self.shape)
        return is_wide and new < MAX_IMBALANCE * old and 1 / MAX_GROWTH <= growth <= MAX_GROWTH


class History:
    """The decisions for each graph that some ranks have run together.

    All of them must plan alike. So this is no part of Dynamo's cache or of any on disk, which each rank fills and
    empties alone. It grows only after a call on whose plan the ranks have agreed.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, list[Decisions]] = defaultdict(list)

    def recall(self, graph: Hashable, shape: tuple[int, ...]) -> Decisions | None:
        return next((each for each in self._known[graph] if each.suit(shape)), None)

    def add(self, graph: Hashable, decisions: Decisions) -> None:
        if not self.recall(graph, decisions.shape):
            self._known[graph].append(decisions)


def split_from_json(fields: Mapping[str, Any]) -> Split:
    dims, moves = fields["dims"], tuple((name, tuple(dims)) for name, dims in fields["moves"])
    return Split(tuple(fields["mesh"]), None if dims is None else tuple(dims), moves, False, fields["from_weight"])
