"""Finds the fewest ranks on which a model's step fits a memory limit."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from spmd_compiler import ir
from spmd_compiler.cost.optimizers import StepMemory
from spmd_compiler.errors import OverBudget
from spmd_compiler.options.parse import MAX_AXES, MAX_RANKS
from spmd_compiler.passes.rematerialize import rematerialize
from spmd_compiler.passes.schedule import prefetch_weights
from spmd_compiler.passes.stream_weights import stream_weights
from spmd_compiler.planner.pins import find_pins
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.planner.search import COLOURS, Split, factorizations
from spmd_compiler.sharding.chunk_layouts import NO_DIM

# Every small count, and then those that clusters are built in.
COUNTS = sorted({*range(1, 9), *(n << power for n in (2, 3) for power in range(14) if n << power <= MAX_RANKS)})
WORTHWHILE = 0.97  # twice the ranks must bring the peak below this share, or the search gives up
OTHER_SPLITS = 4  # of each size, that are planned if the fastest does not fit
HOPELESS = 1.25  # if the leanest of them needs this many times the limit, so will the rest


class Need(NamedTuple):
    """The bytes that each rank needs under a split, with the optimizer."""

    split: Split
    peak: int
    is_within_budget: bool = True  # whether recomputation can meet `memory_budget`
    weights: int = 0  # of replicated weights, with their gradients and the optimizer, which more ranks do not reduce
    edges: int = 0  # likewise, of replicated inputs and outputs
    is_fastest: bool = True  # whether the planner would choose it for so many ranks

    @property
    def ranks(self) -> int:
        return math.prod(self.split.mesh)

    def fits(self, limit: int) -> bool:
        return self.is_within_budget and self.peak <= limit


def fit(needs_on: Callable[[int], Iterator[Need]], limit: int, most: int = MAX_RANKS) -> Need:
    """Return the need on the fewest ranks, up to `most`, that fit `limit` bytes each. If none do, return the least.

    `needs_on` yields the need of the fastest split of so many ranks, and then those of others, the leanest first.
    """
    least: dict[int, Need] = {}
    for ranks in COUNTS:
        if least and least[1].peak > ranks * limit and ranks < MAX_RANKS:  # even a perfect division would not fit
            continue
        if ranks > most:
            break
        tried: list[Need] = []
        for need in needs_on(ranks):
            if need.fits(limit):
                return need._replace(is_fastest=not tried)
            tried.append(need)
            if need.weights + need.edges > limit or (tried[1:] and need.peak > HOPELESS * limit):
                break
        least[ranks] = need = min(tried, key=lambda each: each.peak)
        has_levelled_off = ranks > 8 and ranks // 2 in least and need.peak > WORTHWHILE * least[ranks // 2].peak
        if has_levelled_off or (ranks > 1 and need.weights + need.edges > limit):
            break
    return min(least.values(), key=lambda each: each.peak)


def splits_of_graph(planner: Planner, ranks: int) -> Iterator[Split]:
    """Yield the split that the planner chooses for `ranks`, and then a few that may need less memory."""
    if shard := planner.options.shard:
        yield from (planner.choose_split(each.mesh) for each in splits_by_shape(ranks, planner.shape, shard))
        return
    yield (fastest := planner.choose_split(planner.choose_mesh(ranks)))
    if planner.search and planner.search.dims:
        splits = planner.search.leanest(ranks, next(map(len, find_pins(planner.joint.graph).values()), None))
        others = (each for each in splits if fastest.moves or _cuts(each) != _cuts(fastest))
        for each in itertools.islice(others, OTHER_SPLITS):
            yield Split(each.mesh, each.dims, from_weight=fastest.from_weight)


def _cuts(split: Split) -> set[tuple[int, int]]:
    return {(dim, ranks) for dim, ranks in zip(split.dims or (), split.mesh) if dim != NO_DIM}


def splits_by_shape(ranks: int, shape: Sequence[int], shard: Sequence[int] | None) -> list[Split]:
    """Return a few ways to cut the dimensions `shard`, or any: first by the size of a shard, then by its halos."""
    if shard and not all(-len(shape) <= dim < len(shape) and shape[dim] for dim in shard):
        return [Split((ranks, *[1] * (len(shard) - 1)), tuple(shard))]
    dims = shard or [dim for dim, size in enumerate(shape) if size > (COLOURS if dim == 1 and shape[2:] else 1)]

    def cost(mesh: tuple[int, ...]) -> float:
        rows = (math.ceil(shape[dim] / n) + min(n - 1, 2) * (dim % len(shape) > 0) for n, dim in zip(mesh, dims))
        return math.prod(rows)

    splits = []
    for mesh in sorted(factorizations(ranks, len(dims)), key=cost):
        cuts = [(n, dim) for n, dim in zip(mesh, dims) if shard or n > 1]
        if 0 < len(cuts) <= MAX_AXES:
            splits.append(Split(tuple(n for n, _ in cuts), tuple(dim for _, dim in cuts)))
    return splits[:OTHER_SPLITS]


def memory_of_graph(
    planner: Planner, split: Split, measure: Callable[[ir.Program], StepMemory]
) -> tuple[StepMemory, bool]:
    """Plan a graph, and return its memory and whether that is within `memory_budget`."""
    program = planner.run(split, "store_in_halos")
    try:
        rematerialize(program, planner.options.memory_budget)
    except OverBudget as error:
        return measure(program)._replace(peak=error.least), False
    stream_weights(program)
    prefetch_weights(program)
    return measure(program), True
