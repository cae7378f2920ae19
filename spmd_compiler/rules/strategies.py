"""The choice of one strategy for each mesh axis, from an op's rule and its operands' layouts, and a cache of those."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from spmd_compiler.rules import ring_strategies
from spmd_compiler.rules.block_strategies import MIN_GAIN, slowest_share
from spmd_compiler.rules.factors import (
    Diverges,
    Factor,
    Linear,
    Lines,
    Ring,
    RingSchedule,
    ShardingOption,
    Strategy,
    SubDim,
    TensorSpec,
    is_split,
    numel,
)
from spmd_compiler.rules.registry import REGISTRY
from spmd_compiler.sharding.placements import (
    REPLICATE,
    SUM,
    Bounds,
    Halo,
    Layout,
    Overlap,
    Partial,
    Placement,
    RowPlacement,
    Shard,
    TensorType,
    even_bounds,
    is_coherent,
    replicated,
    split_dims,
    with_placement,
)
from spmd_compiler.sharding.routes import route_cost

MAX_CANDIDATES = 4  # for each mesh axis, beside running the op replicated
MAX_IMBALANCE = 1.25  # the busiest rank's work over the mean, for an all-to-all transpose that is optional


@dataclass(frozen=True)
class Query:
    """Everything that a `Choice` can depend on, and so its cache key."""

    op: Hashable
    arguments: tuple[tuple[str, Hashable], ...]  # those that the rule names
    specs: tuple[TensorSpec, ...]  # operands, then results
    layouts: tuple[Layout, ...]  # an operand's current layout, or the one that a result's users request
    operands: int


@dataclass(frozen=True)
class Choice:
    """How an op runs on the mesh: the strategies of all axes, combined."""

    layouts: tuple[Layout, ...]  # for each tensor, as the op takes or returns it
    reduced: tuple[Layout, ...]  # the same, after the collective that directly follows the op
    work: tuple[Bounds | None, ...]  # by mesh axis
    operands: int
    fits: bool = True  # False if an operand is sharded along a dimension that no factor covers
    gathered: tuple[int, ...] = ()  # operands that are gathered because no rule fits
    sends: tuple[tuple[int, RingSchedule | Lines], ...] = ()  # the axes on which the op itself communicates
    preferred: tuple[tuple[int, Layout], ...] = ()  # operands that it reads replicated, but could take sharded
    share: float = 1  # of the op's work, that the slowest rank does
    density: float = 1  # of attention: the share of all scores that are not known to be hidden


@dataclass(frozen=True)
class _Candidate:
    strategy: Strategy
    detour: bool = False  # whether it first transposes an operand to another dimension
    gathered: tuple[int, ...] = ()


@dataclass
class StrategyCache:
    mesh: tuple[int, ...]
    enabled: bool = True
    hits: int = 0
    misses: int = 0
    _choices: dict[Query, Choice] = field(default_factory=dict)

    def choose(self, query: Query) -> Choice:
        if self.enabled and (choice := self._choices.get(query)):
            self.hits += 1
            return choice
        self.misses += 1
        choice = self._choices[query] = _choose(query, self.mesh)
        return choice


def sharding_options(query: Query) -> list[ShardingOption]:
    """Run the op's rule, and drop the options that would shard a tensor with no elements."""
    rule = REGISTRY.rule_for(query.op)
    if rule is None:
        return []
    arguments: dict[str, Any] = dict(query.arguments)

    def has_elements(option: ShardingOption) -> bool:
        if isinstance(option, Linear | Diverges):
            return True
        return all(map(numel, option.specs if isinstance(option, Factor) else query.specs))

    return list(filter(has_elements, rule.factors(**arguments)))


def _choose(query: Query, mesh: tuple[int, ...]) -> Choice:
    results = query.specs[query.operands :]
    if results and REGISTRY.rule_for(query.op) and not any(map(numel, results)):  # every rank idles
        layouts = (*query.layouts[: query.operands], *[replicated(len(mesh))] * len(results))
        return Choice(layouts, layouts, tuple((0,) * (ranks + 1) for ranks in mesh), query.operands, share=0)
    options = sharding_options(query)
    by_axis = [_candidates(query, options, axis, ranks) for axis, ranks in enumerate(mesh)]
    # Each axis lists its best first. Take the best combination whose axes do not collide in any tensor.
    ranked = sorted(product(*map(enumerate, by_axis)), key=_badness)
    for combination in ranked:
        picks = [candidate for _, candidate in combination]
        layouts = tuple(zip(*(pick.strategy.placements for pick in picks)))
        reduced = tuple(zip(*(pick.strategy.reduced for pick in picks)))
        sends = tuple((axis, pick.strategy.sends) for axis, pick in enumerate(picks) if pick.strategy.sends)
        if all(map(is_coherent, layouts + reduced)) and _can_send(layouts, sends):
            break
    gathered = tuple(sorted({index for pick in picks for index in pick.gathered}))
    fits = not gathered and not any(pick.detour for pick in picks)
    work, preferred = tuple(pick.strategy.work for pick in picks), _preferred(query, options, picks, layouts)
    ring = next((option for option in options if isinstance(option, Ring)), None)
    share = math.prod(slowest_share(pick.strategy, ring) for pick in picks)
    density = ring.density if ring else 1
    return Choice(layouts, reduced, work, query.operands, fits, gathered, sends, preferred, share, density)


def _can_send(layouts: tuple[Layout, ...], sends: tuple[tuple[int, RingSchedule | Lines], ...]) -> bool:
    """Return whether the op's own communication on these axes is compatible with the other axes' placements."""
    for axis, how in sends:
        if isinstance(how, RingSchedule):
            if how.blocks and (len(sends) > 1 or any(len({*dims}) < len(dims) for dims in map(split_dims, layouts))):
                return False  # a block is a range of tokens, which no other axis may divide
            layouts = ring_strategies.ring_step_layouts(layouts, axis, how)
        elif split_dims(layouts[0]).count(how.dim) > 1:
            return False
    return not sends or all(map(is_coherent, layouts))


def _preferred(
    query: Query, options: list[ShardingOption], picks: list[_Candidate], layouts: tuple[Layout, ...]
) -> tuple[tuple[int, Layout], ...]:
    """Find the replicated operands of an op with a ring that would better be sharded, and a layout for each."""
    if not any(isinstance(option, Ring) for option in options):
        return ()
    found: dict[int, Layout] = {}
    for axis, pick in enumerate(picks):
        if not pick.strategy.work:
            continue
        for spec, shard in ring_strategies.shardable_operands(pick.strategy, options, query.specs, query.operands):
            layout = found.get(spec.index, layouts[spec.index])
            if layout[axis] == REPLICATE and is_coherent(layout := with_placement(layout, axis, shard)):
                found[spec.index] = layout
    return tuple(found.items())


def _badness(combination: Sequence[tuple[int, _Candidate]]) -> tuple[int, int]:
    return sum(bool(candidate.gathered) for _, candidate in combination), sum(place for place, _ in combination)


def _candidates(query: Query, options: list[ShardingOption], axis: int, ranks: int) -> list[_Candidate]:
    """List the strategies for one axis, best first. The last runs the op replicated, which collides with no axis."""
    placements = [layout[axis] for layout in query.layouts]
    operands = query.specs[: query.operands]
    split = tuple(spec.index for spec in operands if is_split(placements[spec.index]) and numel(spec))
    diverges = ranks > 1 and any(isinstance(option, Diverges) for option in options)
    fallback = _Candidate(_replicated_strategy(query, diverges), gathered=split)
    if ranks == 1:
        return [fallback]

    def cost(strategy: Strategy) -> float:
        moves = [(spec, placements[spec.index], strategy.placements[spec.index]) for spec in operands]
        for spec in query.specs[query.operands :]:
            given, reduced = strategy.placements[spec.index], strategy.reduced[spec.index]
            moves.append((spec, given, REPLICATE if isinstance(reduced, Partial) else reduced))
            if isinstance(reduced, Shard) and isinstance(placements[spec.index], Shard):
                moves.append((spec, reduced, placements[spec.index]))
        routes = (route_cost(TensorType(spec.shape, spec.dtype), (a,), (b,), (ranks,)) for spec, a, b in moves)
        return sum(routes) + ring_strategies.ring_cost(strategy, query.specs, query.operands, ranks)

    factors = [option for option in options if isinstance(option, Factor)]
    rings = [option for option in options if isinstance(option, Ring)]
    small = ring_strategies.small_tensors(options, query.specs, ranks)
    factors = [
        each
        for each in factors
        if each.may_gather or all(operands[i] in each.specs or operands[i] in small for i in split)
    ]
    found = list(_following(query, factors, placements, operands))
    # A requested layout may move the bounds of a sharding that the operands already have, but not its dimension.
    followed = [factor for factor in factors if any(_following(query, [factor], placements, operands))]
    found = sorted([*found, *_following(query, followed, placements, query.specs[query.operands :])], key=cost)
    if not found and not split:
        found = [
            option.strategy(query.specs, query.operands)
            for option in options
            if isinstance(option, Linear) and any(placements[spec.index] == SUM for spec in option.operands)
        ] or list(_following(query, factors, placements, query.specs[query.operands :]))
    there_and_back, one_way = _detours(query, factors, placements, split, ranks) if split else ([], [])
    if rings:
        held = placements[: query.operands]
        found = [each for each in found if ring_strategies.has_small_halos(each, query.specs, small)]
        # A halo wins whatever its bytes, since it also saves the work on all other ranks' rows.
        halos = [each for each in found if any(isinstance(p, Halo | Overlap) for p in each.placements)]
        found += _without_gathers(query, rings, there_and_back, placements, small)
        # So does a strategy that spares the slowest rank much of attention's work.
        shares = {each: slowest_share(each, rings[0]) for each in found}
        least = min((shares[each] for each in found if getattr(each.sends, "blocks", None)), default=1)
        found.sort(
            key=lambda each: (
                ring_strategies.replicates_large_tensor(each, query.specs, held, rings[0], small),
                shares[each] >= MIN_GAIN * least,
                bool(halos and each.sends),
                cost(each),
            )
        )
    candidates = [_Candidate(strategy) for strategy in dict.fromkeys(found)]
    by_lines = (
        ring_strategies.lines_strategy(option, query.specs, placements)
        for option in options
        if isinstance(option, Lines)
    )
    for strategy in filter(None, by_lines):  # it balances any shape, but copies more than a plain transpose
        position = sum(_is_balanced(each.strategy) for each in there_and_back[:2])
        there_and_back.insert(position, _Candidate(strategy, detour=True))
    limit = MAX_CANDIDATES + 2 if rings else MAX_CANDIDATES
    candidates = (candidates + there_and_back)[:limit]
    # The transpose back may be impossible, if another axis shards that dimension of another operand.
    candidates += [*one_way[: len(query.layouts[0])], fallback]
    return [replace(each, strategy=_scatter_as_requested(each.strategy, query, placements)) for each in candidates]


def _is_balanced(strategy: Strategy) -> bool:
    sizes = Shard(0, strategy.work or (0, 0)).sizes
    return max(sizes) * len(sizes) <= MAX_IMBALANCE * sum(sizes)


def _without_gathers(
    query: Query, rings: list[Ring], transposes: list[_Candidate], placements: list[Placement], small: list[TensorSpec]
) -> Iterator[Strategy]:
    """Yield the rings, and the balanced transposes (as to attention's heads) whose results are transposed back."""
    for ring in rings:
        yield from ring_strategies.ring_strategies(ring, query.specs, query.operands, placements, small)
    for strategy in (each.strategy for each in transposes):
        large = [at for at, spec in enumerate(query.specs) if spec not in small]
        comes_back = all(strategy.placements[at] != strategy.reduced[at] for at in large if at >= query.operands)
        if _is_balanced(strategy) and comes_back and all(isinstance(strategy.placements[at], Shard) for at in large):
            yield strategy


def _replicated_strategy(query: Query, diverges: bool) -> Strategy:
    results = len(query.specs) - query.operands
    given: tuple[Placement, ...] = (Partial("first") if diverges else REPLICATE,) * results
    return Strategy((REPLICATE,) * query.operands + given, (REPLICATE,) * len(query.specs))


def _following(
    query: Query, factors: list[Factor], placements: list[Placement], leaders: Sequence[TensorSpec]
) -> Iterator[Strategy]:
    """Yield the strategies that keep one of `leaders` sharded as it is."""
    near = [placement for placement in placements if isinstance(placement, Shard)]
    for factor, spec in product(factors, leaders):
        if isinstance(shard := placements[spec.index], Shard) and (work := factor.follow(spec, shard)):
            yield factor.divide(work, query.specs, query.operands, near)


def _detours(
    query: Query, factors: list[Factor], placements: list[Placement], split: tuple[int, ...], ranks: int
) -> tuple[list[_Candidate], list[_Candidate]]:
    """Find strategies that transpose to a dimension that the op can shard: those that transpose back, and the rest."""
    source = max((query.specs[index] for index in split), key=numel)
    home = placements[source.index]
    assert isinstance(home, Shard)
    usable = [factor for factor in factors if isinstance(factor.specs.get(source), SubDim) and factor.extent > 1]
    elsewhere = [factor for factor in usable if factor.specs[source].dim != home.dim]  # type: ignore[union-attr]
    # Failing that, the same dimension may do with other bounds.
    usable = elsewhere or [factor for factor in usable if not factor.follow(source, home)]
    there_and_back, one_way = [], []
    for factor in sorted(usable, key=lambda each: (math.ceil(each.extent / ranks) / each.extent, each.reduces)):
        strategy = factor.divide(Shard(0, even_bounds(factor.extent, ranks)), query.specs, query.operands)
        reduced = list(strategy.reduced)
        for spec in query.specs[query.operands :]:
            if spec.ndim == source.ndim and isinstance(reduced[spec.index], RowPlacement) and spec.shape[home.dim] > 1:
                same = spec.shape[home.dim] == source.shape[home.dim]
                reduced[spec.index] = home if same else Shard(home.dim, even_bounds(spec.shape[home.dim], ranks))
        there_and_back.append(_Candidate(replace(strategy, reduced=tuple(reduced)), detour=True))
        one_way.append(_Candidate(strategy, detour=True))
    return there_and_back, one_way


def _scatter_as_requested(strategy: Strategy, query: Query, placements: list[Placement]) -> Strategy:
    """Reduce-scatter a partial sum straight into the shards that its users request."""
    reduced = list(strategy.reduced)
    for index in range(query.operands, len(reduced)):
        if isinstance(placements[index], Shard) and strategy.placements[index] == SUM == reduced[index]:
            reduced[index] = placements[index]
    return replace(strategy, reduced=tuple(reduced))
