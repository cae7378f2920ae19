"""The cheapest sequence of one-axis steps from one layout to another, and what each step moves."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise, product

import networkx

from .errors import PlanError
from .exchange import Exchange, plan_exchange
from .placements import (
    REPLICATE,
    SUM,
    Cut,
    Halo,
    Layout,
    Overlap,
    Partial,
    Placement,
    Replicate,
    Shard,
    TensorType,
    describe,
    even_bounds,
    is_coherent,
    largest_shape,
    with_placement,
)

LOCAL_KINDS = frozenset({"slice", "mask"})
MAX_PAIRWISE_RANKS = 8
MESSAGE_BYTES = 4096  # a collective's latency, as the bytes that could have been sent in that time


@dataclass(frozen=True)
class Step:
    """A change of placement on one mesh axis."""

    axis: int
    source: Layout
    target: Layout

    @property
    def before(self) -> Placement:
        return self.source[self.axis]

    @property
    def after(self) -> Placement:
        return self.target[self.axis]

    @property
    def kind(self) -> str | None:
        return step_kind(self.before, self.after)

    @property
    def communicates(self) -> bool:
        return communicates(self.before, self.after)


def step_kind(before: Placement, after: Placement) -> str | None:
    """The name of the one operation that turns `before` into `after`, if there is one."""
    match before, after:
        case Replicate(), Shard() | Halo():
            return "slice"
        case (Replicate(), Partial()) | (Shard() | Overlap(), Partial("sum")):
            return "mask"
        case Partial(op), Replicate():
            return {"first": "broadcast", "moments": "all_gather"}.get(op, "all_reduce")
        case Partial("sum"), Shard():
            return "reduce_scatter"
        case Shard(), Replicate():
            return "all_gather"
        case (Shard(dim, _, 1), Halo(other)) | (Overlap(dim), Shard(other, _, 1)) if dim == other:
            return "halo"
        case Shard(), Shard():
            return "halo" if exchange_of(before, after) else "all_to_all"
    return None


def exchange_of(before: Placement, after: Placement) -> Exchange | None:
    """The row exchange that performs a step, if the step stays within one dimension."""
    match before, after:
        case Shard(dim, bounds, 1), Halo(other, rows) if dim == other:
            return plan_exchange(bounds, rows)
        case Overlap(dim, rows), Shard(other, bounds, 1) if dim == other:
            return plan_exchange(bounds, rows)
        case Shard(dim, bounds, repeats), Shard(other, wanted, times) if (dim, repeats) == (other, times):
            return plan_exchange(bounds, tuple((range(*pair),) for pair in pairwise(wanted)))
    return None


def gathers_pairwise(shard: Shard) -> bool:
    """A backend's all-gather needs equal parts, and copies a rank's own. Few ranks can swap the true parts instead."""
    ranks = len(shard.sizes)
    return ranks == 2 or (ranks <= MAX_PAIRWISE_RANKS and len(set(shard.sizes)) > 1)


def communicates(before: Placement, after: Placement) -> bool:
    """A collective is skipped only when it is empty for every rank of the axis."""
    exchange = exchange_of(before, after)
    return any(exchange.rows_received()) if exchange else step_kind(before, after) not in LOCAL_KINDS


def step_bytes(tensor: TensorType, step: Step, mesh: tuple[int, ...]) -> int:
    """The bytes that the busiest rank hands to the step's collective for other ranks."""
    if not step.communicates:
        return 0
    before, after, ranks = step.before, step.after, mesh[step.axis]
    itemsize = wire_itemsize(tensor, before)
    whole = math.prod(largest_shape(tensor.shape, with_placement(step.source, step.axis, REPLICATE))) * itemsize
    if (exchange := exchange_of(before, after)) and isinstance(before, Cut):
        rows = exchange.rows_received() if isinstance(before, Overlap) else exchange.rows_sent()
        period = before.period if isinstance(before, Shard) else tensor.shape[before.dim]
        return whole * max(rows) // max(period, 1)
    if isinstance(before, Shard):
        held = whole * max(before.sizes) // max(before.period, 1)
        return held * (ranks - 1) // ranks if isinstance(after, Shard) else held * (ranks - 1)
    if isinstance(after, Shard):
        return whole * max(after.sizes) // max(after.period, 1) * (ranks - 1)
    return whole * (ranks - 1) if step.kind == "all_gather" else whole


def wire_itemsize(tensor: TensorType, before: Placement) -> int:
    """Half-precision terms are summed in float32."""
    widened = isinstance(before, Partial) and before.op != "first" and tensor.dtype.is_floating_point
    return max(tensor.dtype.itemsize, 4 if widened else 0)


def _waypoints(tensor: TensorType, source: Placement, target: Placement, ranks: int) -> list[Placement]:
    ends = [source, target]
    shards = [Shard(end.dim, even_bounds(tensor.shape[end.dim], ranks)) for end in ends if isinstance(end, Cut)]
    detours = [SUM] if isinstance(source, Overlap) else []
    return list(dict.fromkeys([*ends, REPLICATE, *([] if step_kind(source, target) else shards + detours)]))


def _is_sound(step: Step) -> bool:
    """Padding that is not zero would be counted once per term of a sum that is still pending."""
    pending = any(isinstance(placement, Partial | Overlap) for placement in step.target)
    padded = isinstance(step.after, Halo) and step.after.fill != 0
    return step.kind is not None and not (pending and padded)


@lru_cache(maxsize=16384)
def find_route(tensor: TensorType, source: Layout, target: Layout, mesh: tuple[int, ...]) -> tuple[Step, ...]:
    if source == target:
        return ()
    # An axis that stays as it is only moves aside when nothing else works.
    for fixed in (True, False):
        stops = [
            [before] if fixed and before == after else _waypoints(tensor, before, after, ranks)
            for before, after, ranks in zip(source, target, mesh)
        ]
        graph = networkx.DiGraph()
        graph.add_nodes_from(layout for layout in product(*stops) if is_coherent(layout))
        for layout in list(graph):
            for axis, placements in enumerate(stops):
                for placement in placements:
                    step = Step(axis, layout, with_placement(layout, axis, placement))
                    if placement != layout[axis] and step.target in graph and _is_sound(step):
                        graph.add_edge(layout, step.target, step=step, weight=_step_cost(tensor, step, mesh))
        if source in graph and target in graph and networkx.has_path(graph, source, target):
            return tuple(graph.edges[edge]["step"] for edge in pairwise(networkx.dijkstra_path(graph, source, target)))
    raise PlanError(f"No route from [{describe(source)}] to [{describe(target)}] for shape {tensor.shape}.")


def _step_cost(tensor: TensorType, step: Step, mesh: tuple[int, ...]) -> float:
    # The last term breaks ties towards small intermediate tensors.
    held = math.prod(largest_shape(tensor.shape, step.target)) / max(math.prod(tensor.shape), 1)
    # A ring sends almost all of an all-reduce twice.
    passes = 2 - 2 / mesh[step.axis] if step.kind == "all_reduce" else 1
    # Even where a halo reads everything, it stays a halo.
    messages = step.communicates + (step.kind == "all_gather")
    return passes * step_bytes(tensor, step, mesh) + MESSAGE_BYTES * messages + 1 + held


def route_cost(tensor: TensorType, source: Layout, target: Layout, mesh: tuple[int, ...]) -> float:
    return sum(_step_cost(tensor, step, mesh) for step in find_route(tensor, source, target, mesh))
