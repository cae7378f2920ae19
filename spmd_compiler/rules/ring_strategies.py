"""Strategies in which the op itself communicates, so that no large tensor is replicated: rings, and `Lines`."""

from collections.abc import Iterator, Sequence

from spmd_compiler.rules.block_strategies import balanced_strategies, block_traffic
from spmd_compiler.rules.factors import (
    Factor,
    Lines,
    Ring,
    RingSchedule,
    RowWindow,
    Strategy,
    SubDim,
    TensorSpec,
    is_split,
    numel,
)
from spmd_compiler.sharding.placements import (
    REPLICATE,
    Halo,
    Overlap,
    Partial,
    Placement,
    Shard,
    even_bounds,
    row_count,
)
from spmd_compiler.sharding.routes import MESSAGE_BYTES

MIN_RING_ELEMENTS = 1 << 16  # a smaller operand that is replicated stays so


def _work(factor: Factor, leaders: Sequence[TensorSpec], placements: Sequence[Placement]) -> Shard | None:
    """Divide the factor's work to suit the largest of `leaders` that is sharded along it, or return None."""
    shards = ((spec, placements[spec.index]) for spec in sorted(leaders, key=numel, reverse=True))
    found = (factor.follow(spec, shard) for spec, shard in shards if isinstance(shard, Shard) and is_split(shard))
    return next(filter(None, found), None)


def ring_strategies(
    ring: Ring, specs: Sequence[TensorSpec], operands: int, placements: Sequence[Placement], small: Sequence[TensorSpec]
) -> Iterator[Strategy]:
    """Yield a ring's strategy if an operand that would rotate is sharded already, and any that is better balanced."""
    others = [spec for spec in specs[:operands] if spec not in ring.stationary.specs]
    step_work = _work(ring.rotating, others, placements)
    rank_work = _work(ring.stationary, specs[:operands], placements)
    rotates = step_work is not None
    if not step_work and rank_work and ring.visibility:  # each rank has all keys, so it could take over any queries
        step_work = Shard(0, even_bounds(ring.rotating.extent, len(rank_work.sizes)))
    if not step_work or not (rank_work or ring.splits_replicated):
        return
    even = Shard(0, even_bounds(ring.stationary.extent, len(step_work.sizes)))
    rank_work = rank_work or _work(ring.stationary, specs, placements) or even
    stationary = ring.stationary.divide(rank_work, specs, operands).placements
    rotating = ring.rotating.divide(step_work, specs, operands).placements
    sent_tensors = tuple(
        at
        for at, (own, in_step) in enumerate(zip(stationary, rotating))
        if isinstance(in_step, Shard) and not isinstance(own, Shard) and (at >= operands or is_split(placements[at]))
    )
    held = tuple(rotating[at] if at in sent_tensors else own for at, own in enumerate(stationary))
    schedule = RingSchedule(
        stationary, rotating, step_work.bounds, sent_tensors, ring.updated.index if ring.updated else None
    )
    strategy = Strategy(held, held, rank_work.bounds, schedule)
    if rotates:
        yield strategy
    if ring.visibility:
        yield from balanced_strategies(strategy, ring, specs, operands, small if rotates else [])


def ring_cost(strategy: Strategy, specs: Sequence[TensorSpec], operands: int, ranks: int) -> float:
    if not isinstance(schedule := strategy.sends, RingSchedule):
        return 0
    sizes = tuple(numel(spec) * spec.dtype.itemsize for spec in specs)
    if schedule.blocks:
        return sum(size + MESSAGE_BYTES for size in block_traffic(schedule, sizes, operands))
    return (ranks - 1) * (sum(sizes[at] for at in schedule.sent_tensors) / ranks + MESSAGE_BYTES)


def lines_strategy(lines: Lines, specs: Sequence[TensorSpec], placements: Sequence[Placement]) -> Strategy | None:
    """Build the strategy that deals entire lines out to the ranks, if the operand is sharded along the lines."""
    x, shard = specs[0], placements[0]
    if not isinstance(shard, Shard) or shard.dim != lines.dim or numel(x) <= x.shape[shard.dim]:
        return None
    dim, sizes = shard.dim, [spec.shape[shard.dim] for spec in specs]
    held = tuple(shard if size == sizes[0] else Shard(dim, even_bounds(size, len(shard.sizes))) for size in sizes)
    return Strategy(held, held, shard.bounds, lines)


def small_tensors(options: Sequence[object], specs: Sequence[TensorSpec], ranks: int) -> list[TensorSpec]:
    """List the tensors that may be replicated: each is at most half a shard of the largest, not counting masks."""
    if not (rings := [option for option in options if isinstance(option, Ring)]):
        return []
    largest = max(numel(spec) for spec in specs if not rings[0].is_mask(spec))
    return [spec for spec in specs if 2 * numel(spec) * ranks <= largest]


def has_small_halos(strategy: Strategy, specs: Sequence[TensorSpec], small: Sequence[TensorSpec]) -> bool:
    """Return whether the strategy's halos are small enough to beat a ring, which would hold three shards."""
    share = max(min(3 / max(len(strategy.work or ()) - 1, 1), 0.8), 0.25)
    return all(
        max(map(row_count, window.rows)) <= share * spec.shape[window.dim] or spec in small
        for spec, window in zip(specs, strategy.placements)
        if isinstance(window, Halo | Overlap)
    )


def replicates_large_tensor(
    strategy: Strategy,
    specs: Sequence[TensorSpec],
    placements: Sequence[Placement],
    ring: Ring,
    small: Sequence[TensorSpec],
) -> bool:
    """Return whether a rank would hold all of a large tensor, other than the gradient of a replicated operand."""
    operands = [spec for spec in specs if spec.index < len(placements)]
    replicated_shapes = {
        spec.shape for spec in operands if not is_split(placements[spec.index]) and spec != ring.updated
    }
    return any(
        (held == REPLICATE or isinstance(held, Partial))
        and (is_split(placements[spec.index]) if spec in operands else spec.shape not in replicated_shapes)
        and spec not in small
        for spec, held in zip(specs, strategy.placements)
    )


def shardable_operands(
    strategy: Strategy, options: Sequence[object], specs: Sequence[TensorSpec], operands: int
) -> Iterator[tuple[TensorSpec, Shard]]:
    """Yield large replicated operands that a halo or a ring could serve, each with a shard. The best comes first."""
    ranks = len(strategy.work or ()) - 1
    small = small_tensors(options, specs, ranks)
    split = {spec: held.dim for spec, held in zip(specs, strategy.placements) if isinstance(held, Shard)}

    def is_in_use(factor: Factor) -> bool:
        return any(isinstance(role, SubDim) and split.get(spec) == role.dim for spec, role in factor.specs.items())

    factors = [option for option in options if isinstance(option, Factor) and is_in_use(option)]
    even = {id(each): Shard(0, even_bounds(each.extent, ranks)) for each in factors}
    near = [each for each in factors if has_small_halos(each.divide(even[id(each)], specs, operands), specs, small)]
    roles: list[tuple[TensorSpec, RowWindow | SubDim]] = [
        (spec, role) for each in near for spec, role in each.specs.items() if isinstance(role, RowWindow)
    ]
    rotating_roles = (
        option.rotating.specs.items() for option in options if isinstance(option, Ring) and is_in_use(option.stationary)
    )
    parts = [(spec, role) for each in rotating_roles for spec, role in each if isinstance(role, SubDim)]
    roles += sorted(parts, key=lambda pair: -pair[0].shape[pair[1].dim])
    for spec, role in roles:
        is_replicated = spec.index < operands and strategy.placements[spec.index] == REPLICATE
        if is_replicated and numel(spec) >= MIN_RING_ELEMENTS and spec not in small:
            yield spec, Shard(role.dim, even_bounds(spec.shape[role.dim], ranks))


def ring_step_layouts(
    layouts: Sequence[tuple[Placement, ...]], axis: int, schedule: RingSchedule
) -> tuple[tuple[Placement, ...], ...]:
    """Return each tensor's layout during a ring step, as if the mesh had one more axis that counts the steps."""
    return tuple(
        (*layout[:axis], own, *layout[axis + 1 :], in_step)
        for layout, own, in_step in zip(layouts, schedule.stationary, schedule.rotating)
    )
