"""Routes between layouts: the cheapest sequence of changes on one mesh axis at a time, and the bytes they send."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import pairwise, product

import networkx
import numpy as np
import torch

from spmd_compiler.errors import PlanError
from spmd_compiler.sharding.exchange import Exchange, plan_exchange
from spmd_compiler.sharding.placements import (
    REPLICATE,
    SUM,
    Halo,
    Layout,
    Overlap,
    Partial,
    Placement,
    Replicate,
    RowPlacement,
    Shard,
    TensorType,
    WideShard,
    describe,
    even_bounds,
    extents,
    held_dtype,
    is_coherent,
    largest_shape,
    own_shard,
    row_count,
    with_placement,
)

LOCAL_KINDS = frozenset({"slice", "mask"})
SENDABLE = frozenset(  # by gloo and by NCCL
    {torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64}
)
MERGED_BY_ALL = ("moments", "complex_prod", "top")  # reductions that no backend has
MAX_PAIRWISE_RANKS = 8
MESSAGE_BYTES = 4096  # a collective's latency, as the bytes that could have been sent in that time


@dataclass(frozen=True)
class RouteStep:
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

    @cached_property
    def kind(self) -> str | None:
        return step_kind(self.before, self.after)

    @cached_property
    def communicates(self) -> bool:
        return communicates(self.before, self.after)


def step_kind(before: Placement, after: Placement) -> str | None:
    """Name the one operation that turns `before` into `after`, or return None if there is none."""
    match before, after:
        case Replicate(), Shard() | Halo():
            return "slice"
        case Overlap(complete=Shard() as complete), _:
            return "slice" if after == complete else None
        case (WideShard(), _) | (_, WideShard()):
            return "slice" if _contains(before, after) else None
        case (Replicate(), Partial()) | (Shard() | Overlap(), Partial("sum")):
            return "mask"
        case Partial(op), Replicate():
            return "broadcast" if op == "first" else "all_gather" if op in MERGED_BY_ALL else "all_reduce"
        case Partial("sum"), Shard():
            return "reduce_scatter"
        case Shard(), Replicate():
            return "all_gather"
        case (Shard(dim, _, 1), Halo(other)) | (Overlap(dim), Shard(other, _, 1)) if dim == other:
            return "halo"
        case Halo(dim, rows), Shard(other, bounds, 1) if dim == other:
            exchange = plan_exchange(bounds, rows)
            holds = (exchange.start_of_shard(rank, size) is not None for rank, size in enumerate(after.sizes))
            return "slice" if all(holds) else None
        case Shard(), Shard():
            return "halo" if exchange_of(before, after) else "all_to_all"
    return None


@lru_cache(maxsize=4096)
def _contains(before: Placement, after: Placement) -> bool:
    """Tell whether every rank holds one run of rows under `before`, with all that it holds under `after`."""
    if not (isinstance(before, Shard | Halo) and isinstance(after, Shard | Halo)) or before.dim != after.dim:
        return False
    if isinstance(before, Halo) and any(len(rows) != 1 or rows[0].step != 1 for rows in before.rows):
        return False
    shards = [each for each in (before, after) if isinstance(each, Shard)]
    period = shards[0].period
    if any(each.period != period or (len(shards) == 1 and each.repeats > 1) for each in shards):
        return False
    pairs = zip(extents(before, period), extents(after, period))
    return all(not wanted or held.start <= wanted.start <= wanted.stop <= held.stop for held, wanted in pairs)


def exchange_of(before: Placement, after: Placement) -> Exchange | None:
    """Return the exchange of rows that turns `before` into `after`, if both divide the same dimension."""
    match before, after:
        case (WideShard(), _) | (_, WideShard()) | (Overlap(complete=Shard()), _):
            return None
        case Shard(dim, bounds, 1), Halo(other, rows) if dim == other:
            return plan_exchange(bounds, rows)
        case Overlap(dim, rows), Shard(other, bounds, 1) if dim == other:
            return plan_exchange(bounds, rows)
        case Shard(dim, bounds, repeats), Shard(other, wanted, times) if (dim, repeats) == (other, times):
            return plan_exchange(bounds, tuple((range(*pair),) for pair in pairwise(wanted)))
    return None


def gathers_pairwise(shard: Shard) -> bool:
    """Return whether to gather by pairwise sends. A backend's all-gather pads the shards, and copies a rank's own."""
    ranks = len(shard.sizes)
    return ranks == 2 or (ranks <= MAX_PAIRWISE_RANKS and len(set(shard.sizes)) > 1)


def communicates(before: Placement, after: Placement) -> bool:
    """Return whether the change needs a collective. One is skipped only if it is empty for every rank of the axis."""
    exchange = exchange_of(before, after)
    return any(exchange.rows_received()) if exchange else step_kind(before, after) not in LOCAL_KINDS


def _sent_shares(tensor: TensorType, step: RouteStep, ranks: int) -> list[float]:
    """List what each rank of the step's axis sends to the others, as a fraction of what the axis holds in total."""
    before, after = step.before, step.after
    if (exchange := exchange_of(before, after)) and isinstance(before, RowPlacement):
        period = before.period if isinstance(before, Shard) else tensor.shape[before.dim]
        rows = exchange.rows_received() if isinstance(before, Overlap) else exchange.rows_sent()
        return [count / max(period, 1) for count in rows]
    held, kept = (
        [size / max(each.period, 1) for size in each.sizes] if isinstance(each, Shard) else []
        for each in (before, after)
    )
    if held and kept:
        return [share * (1 - staying) for share, staying in zip(held, kept)]
    if isinstance(before, Shard) and gathers_pairwise(before):
        return [share * (ranks - 1) for share in held]
    if held or kept:  # padded to the largest part
        return [max(held or kept) * (ranks - 1)] * ranks
    has_nan_flags = before in (Partial("max"), Partial("min")) and tensor.dtype.is_floating_point
    if step.kind == "all_gather":
        return [ranks - 1] * ranks
    return [2 if has_nan_flags else 1] * ranks


def step_bytes(tensor: TensorType, step: RouteStep, mesh: tuple[int, ...]) -> int:
    """Count the bytes that the busiest rank passes to the step's collective for other ranks."""
    if not step.communicates:
        return 0
    together = math.prod(largest_shape(tensor.shape, with_placement(step.source, step.axis, REPLICATE)))
    elements = round(together * max(_sent_shares(tensor, step, mesh[step.axis])))
    return elements * sent_itemsize(tensor, step.source, step.axis)


def sent_bytes_by_rank(tensor: TensorType, step: RouteStep, mesh: tuple[int, ...]) -> np.ndarray:
    """Count the bytes that each rank sends in the step, as an array of the mesh's shape."""

    def shares(axis: int, placement: Placement) -> list[float]:
        if axis == step.axis:
            return _sent_shares(tensor, step, mesh[axis])
        if isinstance(placement, Shard):
            return [size / max(placement.period, 1) for size in placement.sizes]
        if isinstance(placement, Halo | Overlap):
            return [row_count(rows) / max(tensor.shape[placement.dim], 1) for rows in placement.rows]
        return [1] * mesh[axis]

    share = reduce(np.multiply.outer, [np.array(shares(axis, each), float) for axis, each in enumerate(step.source)])
    return np.rint(share * math.prod(tensor.shape)).astype(np.int64) * sent_itemsize(tensor, step.source, step.axis)


def sent_itemsize(tensor: TensorType, source: Layout, axis: int) -> int:
    """Return the bytes per element sent. Narrow floats are reduced as float32, and unsupported integers as int64."""
    dtype, before = held_dtype(tensor.dtype, source), source[axis]
    if not isinstance(before, Partial) or before.op == "first" or dtype.is_complex or dtype == torch.bool:
        return dtype.itemsize
    if dtype.is_floating_point:
        return max(dtype.itemsize, 4)
    return dtype.itemsize if dtype in SENDABLE else max(dtype.itemsize, 8)


def packed_type(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Return the type of a buffer for several messages: the widest, but int16 for the bits of halves and float32."""
    distinct = set(dtypes)
    if {each.itemsize for each in distinct} == {2, 4} and all(each.is_floating_point for each in distinct):
        return torch.int16
    return reduce(torch.promote_types, distinct)


def ring_passes(kind: str | None, ranks: int) -> float:
    """Return how many times a collective sends its bytes. A ring all-reduce sends almost all of them twice."""
    return 2 - 2 / ranks if kind == "all_reduce" else 1


def _waypoints(tensor: TensorType, source: Placement, target: Placement, ranks: int) -> list[Placement]:
    """List the placements that one axis may pass through on the way from `source` to `target`."""
    ends = [source, target]
    shards = [
        Shard(end.dim, even_bounds(tensor.shape[end.dim], ranks)) for end in ends if isinstance(end, RowPlacement)
    ]
    detours: list[Placement] = [SUM] if isinstance(source, Overlap) else []
    if held := source.complete if isinstance(source, Overlap) else source if isinstance(source, WideShard) else None:
        detours += [held, own_shard(held)]
    if isinstance(target, WideShard) and target.repeats == 1:
        detours.append(Halo(target.dim, tuple((span,) for span in target.spans)))
    return list(dict.fromkeys([*ends, REPLICATE, *([] if step_kind(source, target) else shards + detours)]))


def _is_sound(step: RouteStep) -> bool:
    """Return whether a step exists and is valid. A pending sum would count nonzero padding once for each rank."""
    pending = any(isinstance(placement, Partial | Overlap) for placement in step.target)
    padded = isinstance(step.after, Halo) and step.after.fill != 0
    return step.kind is not None and not (pending and padded)


@lru_cache(maxsize=16384)
def find_route(tensor: TensorType, source: Layout, target: Layout, mesh: tuple[int, ...]) -> tuple[RouteStep, ...]:
    """Find the cheapest steps from the layout `source` to `target`, as a shortest path through layouts."""
    if source == target:
        return ()
    # First try without detours on the axes that do not change, or that need only a halo exchange.
    for direct in (True, False):
        stops = [
            list(dict.fromkeys([before, after]))
            if direct and (before == after or step_kind(before, after) == "halo")
            else _waypoints(tensor, before, after, ranks)
            for before, after, ranks in zip(source, target, mesh)
        ]
        graph = networkx.DiGraph()
        graph.add_nodes_from(layout for layout in product(*stops) if is_coherent(layout))
        for layout in list(graph):
            for axis, placements in enumerate(stops):
                for placement in placements:
                    step = RouteStep(axis, layout, with_placement(layout, axis, placement))
                    if placement != layout[axis] and step.target in graph and _is_sound(step):
                        graph.add_edge(layout, step.target, step=step, weight=_step_cost(tensor, step, mesh))
        if source in graph and target in graph and networkx.has_path(graph, source, target):
            return tuple(graph.edges[edge]["step"] for edge in pairwise(networkx.dijkstra_path(graph, source, target)))
    raise PlanError(f"No route from [{describe(source)}] to [{describe(target)}] for shape {tensor.shape}.")


def _step_cost(tensor: TensorType, step: RouteStep, mesh: tuple[int, ...]) -> float:
    # The last term breaks ties towards small intermediate tensors.
    held = math.prod(largest_shape(tensor.shape, step.target)) / max(math.prod(tensor.shape), 1)
    passes = ring_passes(step.kind, mesh[step.axis])
    # An all-gather counts twice, so that a halo that reads every row still stays a halo.
    messages = step.communicates + (step.kind == "all_gather")
    return passes * step_bytes(tensor, step, mesh) + MESSAGE_BYTES * messages + 1 + held


def route_cost(tensor: TensorType, source: Layout, target: Layout, mesh: tuple[int, ...]) -> float:
    return sum(_step_cost(tensor, step, mesh) for step in find_route(tensor, source, target, mesh))
