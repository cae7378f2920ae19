"""Strategies in which the op itself communicates, so that no large tensor is replicated: rings, and `Lines`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from spmd_compiler.rules.factors import Factor, Lines, Port, Ring, RowWindow, Strategy, SubDim, Tour, is_split, numel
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

MIN_RING_ELEMENTS = 1 << 16  # elements; a smaller operand that is replicated stays so


def _work(factor: Factor, leaders: Sequence[Port], placements: Sequence[Placement]) -> Shard | None:
    """Divide the factor's work to suit the largest of `leaders` that is sharded along it, or return None."""
    shards = ((port, placements[port.index]) for port in sorted(leaders, key=numel, reverse=True))
    found = (factor.follow(port, shard) for port, shard in shards if isinstance(shard, Shard) and is_split(shard))
    return next(filter(None, found), None)


def round_a_ring(ring: Ring, ports: Sequence[Port], operands: int, placements: Sequence[Placement]) -> Strategy | None:
    """Build a ring's strategy. Return None unless an operand that would rotate is sharded already."""
    others = [port for port in ports[:operands] if port not in ring.staying.ports]
    step_work = _work(ring.visiting, others, placements)
    rank_work = _work(ring.staying, ports[:operands], placements)
    if not step_work or not (rank_work or ring.splits_whole):
        return None
    even = Shard(0, even_bounds(ring.staying.extent, len(step_work.sizes)))
    rank_work = rank_work or _work(ring.staying, ports, placements) or even
    staying = ring.staying.divide(rank_work, ports, operands).placements
    visiting = ring.visiting.divide(step_work, ports, operands).placements
    travelling = tuple(
        at
        for at, (own, passing) in enumerate(zip(staying, visiting))
        if isinstance(passing, Shard) and not isinstance(own, Shard) and (at >= operands or is_split(placements[at]))
    )
    held = tuple(visiting[at] if at in travelling else own for at, own in enumerate(staying))
    schedule = Tour(staying, visiting, step_work.bounds, travelling, ring.updated.index if ring.updated else None)
    return Strategy(held, held, rank_work.bounds, schedule)


def tour_cost(strategy: Strategy, ports: Sequence[Port], ranks: int) -> float:
    if not isinstance(schedule := strategy.sends, Tour):
        return 0
    size = sum(numel(ports[at]) * ports[at].dtype.itemsize for at in schedule.travelling)
    return (ranks - 1) * (size / ranks + MESSAGE_BYTES)


def in_lines(lines: Lines, ports: Sequence[Port], placements: Sequence[Placement]) -> Strategy | None:
    """Build the strategy that deals entire lines out to the ranks, if the operand is sharded along the lines."""
    x, shard = ports[0], placements[0]
    if not isinstance(shard, Shard) or shard.dim != lines.dim or numel(x) <= x.shape[shard.dim]:
        return None
    dim, sizes = shard.dim, [port.shape[shard.dim] for port in ports]
    held = tuple(shard if size == sizes[0] else Shard(dim, even_bounds(size, len(shard.sizes))) for size in sizes)
    return Strategy(held, held, shard.bounds, lines)


def small_ports(hints: Sequence[object], ports: Sequence[Port], ranks: int) -> list[Port]:
    """List the tensors that may be replicated: each is at most half a shard of the largest, not counting masks."""
    if not (rings := [hint for hint in hints if isinstance(hint, Ring)]):
        return []
    factors = rings[0].staying, rings[0].visiting
    masks = [port for port in ports if all(isinstance(each.ports.get(port), SubDim) for each in factors)]
    largest = max(numel(port) for port in ports if port not in masks)
    return [port for port in ports if 2 * numel(port) * ranks <= largest]


def is_near(strategy: Strategy, ports: Sequence[Port], small: Sequence[Port]) -> bool:
    """Return whether the strategy's halos are small enough to beat a ring, which would hold three shards."""
    share = max(min(3 / max(len(strategy.work or ()) - 1, 1), 0.8), 0.25)
    return all(
        max(map(row_count, window.rows)) <= share * port.shape[window.dim] or port in small
        for port, window in zip(ports, strategy.placements)
        if isinstance(window, Halo | Overlap)
    )


def makes_whole(
    strategy: Strategy, ports: Sequence[Port], placements: Sequence[Placement], ring: Ring, small: Sequence[Port]
) -> bool:
    """Return whether a rank would hold all of a large tensor, other than the gradient of a replicated operand."""
    operands = [port for port in ports if port.index < len(placements)]
    replicated_shapes = {
        port.shape for port in operands if not is_split(placements[port.index]) and port != ring.updated
    }
    return any(
        (held == REPLICATE or isinstance(held, Partial))
        and (is_split(placements[port.index]) if port in operands else port.shape not in replicated_shapes)
        and port not in small
        for port, held in zip(ports, strategy.placements)
    )


def splits_worth_having(
    strategy: Strategy, hints: Sequence[object], ports: Sequence[Port], operands: int
) -> Iterator[tuple[Port, Shard]]:
    """Yield large replicated operands that a halo or a ring could serve, each with a shard. The best comes first."""
    ranks = len(strategy.work or ()) - 1
    small = small_ports(hints, ports, ranks)
    split = {port: held.dim for port, held in zip(ports, strategy.placements) if isinstance(held, Shard)}

    def is_in_use(factor: Factor) -> bool:
        return any(isinstance(role, SubDim) and split.get(port) == role.dim for port, role in factor.ports.items())

    factors = [hint for hint in hints if isinstance(hint, Factor) and is_in_use(hint)]
    even = {id(each): Shard(0, even_bounds(each.extent, ranks)) for each in factors}
    near = [each for each in factors if is_near(each.divide(even[id(each)], ports, operands), ports, small)]
    roles: list[tuple[Port, RowWindow | SubDim]] = [
        (port, role) for each in near for port, role in each.ports.items() if isinstance(role, RowWindow)
    ]
    rotating = (hint.visiting.ports.items() for hint in hints if isinstance(hint, Ring) and is_in_use(hint.staying))
    parts = [(port, role) for each in rotating for port, role in each if isinstance(role, SubDim)]
    roles += sorted(parts, key=lambda pair: -pair[0].shape[pair[1].dim])
    for port, role in roles:
        is_replicated = port.index < operands and strategy.placements[port.index] == REPLICATE
        if is_replicated and numel(port) >= MIN_RING_ELEMENTS and port not in small:
            yield port, Shard(role.dim, even_bounds(port.shape[role.dim], ranks))


def as_visited(
    layouts: Sequence[tuple[Placement, ...]], axis: int, schedule: Tour
) -> tuple[tuple[Placement, ...], ...]:
    """Return each tensor's layout during a ring step, as if the mesh had one more axis that counts the steps."""
    return tuple(
        (*layout[:axis], own, *layout[axis + 1 :], passing)
        for layout, own, passing in zip(layouts, schedule.staying, schedule.visiting)
    )
