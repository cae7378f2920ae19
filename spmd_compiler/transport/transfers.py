"""One rank's side of each change of placement, as tensor code around a single collective."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from spmd_compiler.local import candidates, rows
from spmd_compiler.local.memory_order import with_dim_cut
from spmd_compiler.sharding.exchange import plan_exchange, shift
from spmd_compiler.sharding.placements import (
    REPLICATE,
    SUM,
    Halo,
    Overlap,
    Partial,
    Placement,
    Replicate,
    RowPlacement,
    Shard,
    WideShard,
    local_view,
    with_placement,
)
from spmd_compiler.sharding.routes import MERGED_BY_ALL, SENDABLE, RouteStep, exchange_of, gathers_pairwise
from spmd_compiler.transport import collectives
from spmd_compiler.transport.halos import HaloExchange
from spmd_compiler.transport.packing import ByPeer, Collective, Packed, PackedAllToAll, PeerBuffers, pack

MAX_UNSTACKED_PARTS = 4


def reduce_flat(
    collective: Collective, op: Callable[..., torch.Tensor], x: torch.Tensor, *args: object
) -> torch.Tensor:
    """Reduce in a type that every backend adds accurately."""
    if x.dtype == torch.bool:
        return (
            collective(op, x.to(torch.uint8), {"sum": "max", "product": "min"}.get(str(args[0]), args[0]), *args[1:])
            > 0
        )
    if not (x.is_floating_point() or x.is_complex() or x.dtype in SENDABLE):
        # Flipping the top bit makes signed integers compare as the unsigned ones do.
        flip = torch.iinfo(torch.int64).min if args[0] in ("max", "min") and x.dtype == torch.uint64 else 0
        return (collective(op, x.to(torch.int64) ^ flip, *args) ^ flip).to(x.dtype)
    is_narrow = x.is_floating_point() and x.itemsize < 4
    return collective(op, x.float() if is_narrow else x, *args).to(x.dtype)


def in_sendable_type(
    collective: Collective, op: Callable[..., torch.Tensor], x: torch.Tensor, *args: object
) -> torch.Tensor:
    """Run a collective on a flat tensor of any type. Types that some backend lacks are sent as reals or bytes."""

    def counts(factor: int) -> list[object]:
        return [[factor * count for count in arg] if isinstance(arg, list) else arg for arg in args]

    if x.is_complex():
        reals = torch.view_as_real(x.resolve_conj()).reshape(-1)
        return torch.view_as_complex(collective(op, reals, *counts(2)).view(-1, 2))
    if x.dtype == torch.bool:
        return collective(op, x.to(torch.uint8), *args).to(x.dtype)
    if x.dtype in SENDABLE:
        return collective(op, x, *args)
    if x.numel() == 1:  # it counts as contiguous with any stride, but `view` needs 1
        data = torch.cat([x, x]).view(torch.uint8)[: x.itemsize]
    else:
        data = x.contiguous().view(torch.uint8) if x.numel() else x.new_empty(0, dtype=torch.uint8)
    data = collective(op, data, *counts(x.itemsize))
    return data.view(x.dtype) if data.numel() else x.new_empty(0)


def merge_moments(parts: torch.Tensor | Sequence[torch.Tensor]) -> torch.Tensor:
    """Merge [ranks, (count, mean, variance), ...] by Chan's formula. Weighting comes first, so no step overflows."""
    # Stacking a list costs loops, which on a GPU are launches. Merging it part by part gives much more to compile.
    if not isinstance(parts, torch.Tensor) and parts[0].is_cpu and len(parts) > MAX_UNSTACKED_PARTS:
        parts = torch.stack(list(parts))
    blocks = [parts.unbind(1)] if isinstance(parts, torch.Tensor) else [part.unbind() for part in parts]

    def total(term: Callable[..., torch.Tensor]) -> torch.Tensor:
        terms = functools.reduce(torch.add, (term(*block) for block in blocks))
        return terms.sum(0) if isinstance(parts, torch.Tensor) else terms

    count = total(lambda counts, *_: counts)
    divisor = count.clamp_min(1)
    blocks = [(counts / divisor, means, variances) for counts, means, variances in blocks]
    rough = total(lambda shares, means, _: shares * means)
    # Equal means must differ from their mean by nothing.
    error = total(lambda shares, means, _: shares * (means - rough))
    mean = rough + error.where(error.abs() < math.inf, 0)
    variance = total(lambda shares, means, variances: shares * variances + (shares.sqrt() * (means - mean)).square())
    return torch.stack([count, mean, variance])


@dataclass(frozen=True)
class Transfer:
    """One rank's side of a change of placement.

    `run` does all of it. For a message that can share an all-to-all, `buffers`, `received` and `finish` are its stages.
    """

    step: RouteStep
    coordinate: tuple[int, ...]
    ranks: int
    size: tuple[int, ...]  # the global shape
    order: tuple[int, ...]  # of dimensions in memory
    collective: Collective
    swaps: bool = False  # whether two ranks swap their partial results, and each reduces them
    adds_in_place: bool = False  # whether Inductor will compile it, which can add halo slices without a copy
    dtype: torch.dtype | None = None  # of the result, which is narrower once float32 terms have all been added
    is_fused: bool = False  # whether Inductor is to join the rows of a halo exchange inside the loops that read them
    is_relative: bool = False  # whether a rank's own part comes back with the others, so that its place does not show

    @property
    def rank(self) -> int:
        return self.coordinate[self.step.axis]

    @property
    def exchange(self) -> HaloExchange:
        """The halo exchange that the step performs, or whose adjoint it performs."""
        before, after = self._local(self.step.before), self._local(self.step.after)
        plan = exchange_of(before, after)
        assert plan and isinstance(before, RowPlacement)
        return HaloExchange(plan, self.rank, before.dim, self.order, self.is_fused)

    def buffers(self, x: torch.Tensor) -> PeerBuffers:
        """Return what is sent of `x`. In a reduction, each rank sends its partial result to all others."""
        if isinstance(self.step.before, Overlap):
            return self.exchange.returning(x)
        before, after = self._local(self.step.before), self._local(self.step.after)
        if isinstance(after, Halo):
            return self.exchange.fetching(x)
        if isinstance(before, Shard):
            return self._for_peers([x] * self.ranks, self._shapes(x, before), x, self.order)
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        parts = [rows.take_shard(x, after, peer) if isinstance(after, Shard) else x for peer in range(self.ranks)]
        buffers = self._for_peers(parts, [tuple(parts[self.rank].shape)] * self.ranks, x, self.order)
        return replace(buffers, own=None) if isinstance(after, Shard) else buffers

    def received(self, packed: Packed, index: int) -> list[Any]:
        """Unpack the answer to `buffers`: halo slices, or each rank's rows, shard or partial result."""
        if isinstance(self.step.before, Overlap):
            return packed.received(index)
        if isinstance(self.step.after, Halo):
            return self.exchange.slices(packed.received(index))
        # All ranks must add the very same bits. Of a shard, `finish` takes the rank's own part from the operand.
        is_shared = isinstance(self.step.before, Partial) and self.step.after == REPLICATE
        own = packed.sent(index)[self.rank - 1][0] if is_shared and isinstance(packed, PackedAllToAll) else None
        return [got[0] if got else own for got in packed.received(index)]

    def finish(self, x: torch.Tensor, received: list[Any]) -> torch.Tensor:
        """Compute the result from the operand and from what was `received`."""
        before, after = self._local(self.step.before), self._local(self.step.after)
        if isinstance(after, Halo):
            return self.exchange.join(x, received, after.fill)
        if isinstance(before, Shard):
            return rows.join_shards([x if part is None else part for part in received], before)
        if isinstance(after, Shard) and before == SUM:
            return sum((part for part in received if part is not None), rows.take_shard(x, after, self.rank))
        if isinstance(after, Shard):
            return self.exchange.add_up(x, received, after.sizes[self.rank], self.dtype or x.dtype, self.adds_in_place)
        return (sum(received[1:], received[0]) if self.step.before == SUM else merge_moments(received)).to(x.dtype)

    def fetch(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Return the halo slices of a shard."""
        return self.exchange.slices(self._send(self.exchange.fetching(x)))

    def _in_stages(self, x: torch.Tensor) -> torch.Tensor:
        if not self.step.communicates:
            return self.finish(x, [])
        return self.finish(x, self.received(pack([self.buffers(x)], self.collective), 0))

    def run(self, x: torch.Tensor) -> torch.Tensor:
        before, after = self._local(self.step.before), self._local(self.step.after)
        match before, after:
            case Overlap(dim, writes, Shard()), Shard():
                own = after.span(self.rank)
                return rows.write_rows(x, dim, tuple(shift(span, -own.start) for span in writes[self.rank]), len(own))
            case (WideShard(), _) | (Shard() | Halo(), WideShard()):
                return rows.cut(x, before, after, self.rank)  # type: ignore[arg-type]
            case (Shard(), Halo()) | (Overlap(), Shard()):
                return self._in_stages(x)
            case Halo(dim, reads), Shard(_, bounds):
                return rows.take(x, dim, plan_exchange(bounds, reads).own_span(self.rank))
            case Shard(), Shard():
                return self._reshard(x, before, after)
            case Replicate(), Shard():
                return rows.take_shard(x, after, self.rank)
            case Replicate(), Halo(dim, reads, fill):
                return rows.read_rows(x, dim, reads[self.rank], fill)
            case Replicate(), Partial(op):
                return x if self.rank == 0 or op in ("max", "min", "first") else torch.full_like(x, op != "sum")
            case Overlap(dim, writes), Partial():
                return rows.write_rows(x, dim, writes[self.rank], self.size[dim])
            case Shard(), Partial():
                shapes = self._shapes(x, before)
                return rows.join_shards([x if r == self.rank else x.new_zeros(s) for r, s in enumerate(shapes)], before)
            case Shard(), Replicate():
                return self._gather(x, before)
            case Partial(), Shard():
                return self._scatter(x, after)
            case Partial(op), Replicate():
                return self._reduce(x, op)
        raise AssertionError(f"verify lets no step from {before} to {after} through")

    def _local(self, placement: Placement) -> Placement:
        others = with_placement(self.step.source, self.step.axis, REPLICATE)
        return local_view(placement, others, self.coordinate) if isinstance(placement, Shard) else placement

    def _shapes(self, x: torch.Tensor, shard: Shard) -> list[tuple[int, ...]]:
        return [rows.resized(x.shape, shard.dim, size * shard.repeats) for size in shard.sizes]

    def _send(self, buffers: PeerBuffers) -> ByPeer:
        if not self.step.communicates:
            return [[] for _ in buffers.incoming]
        return pack([buffers], self.collective).received(0)

    def _all_to_all(
        self, parts: list[torch.Tensor], shapes: list[tuple[int, ...]], like: torch.Tensor, order: Sequence[int]
    ) -> list[torch.Tensor]:
        """Send each rank its part, and return the part from each, in these shapes. The rank's own is not sent."""
        return [got[0] if got else parts[self.rank] for got in self._send(self._for_peers(parts, shapes, like, order))]

    def _for_peers(
        self, parts: list[torch.Tensor], shapes: list[tuple[int, ...]], like: torch.Tensor, order: Sequence[int]
    ) -> PeerBuffers:
        outgoing = [[] if peer == self.rank else [part] for peer, part in enumerate(parts)]
        incoming = [[] if peer == self.rank else [shape] for peer, shape in enumerate(shapes)]
        is_even = self.is_relative and len({*shapes, *(tuple(part.shape) for part in parts)}) == 1
        own = parts[self.rank] if is_even else None
        return PeerBuffers(outgoing, incoming, like, order, self.rank if self.is_relative else None, own)

    def _reshard(self, x: torch.Tensor, before: Shard, after: Shard) -> torch.Tensor:
        if before.dim != after.dim:
            return self._transpose(x, before, after)
        # Compare the two over a period that both repeat in. There each rank holds a few spans.
        dim, repeats = before.dim, math.gcd(before.repeats, after.repeats)
        if not before.repeats * before.period:  # another axis has left this whole group with nothing
            self._send(PeerBuffers([[]] * self.ranks, [[]] * self.ranks, x, self.order))
            return x
        x = rows.unfold_periods(x, Shard(dim, (), repeats), x.shape[dim] // repeats)
        order = with_dim_cut(self.order, dim)
        if plan := exchange_of(before, after):
            exchange = HaloExchange(plan, self.rank, dim + 1, tuple(order), self.is_fused)
            return exchange.join(x, exchange.slices(self._send(exchange.fetching(x)))).flatten(dim, dim + 1)
        period = before.period * before.repeats // repeats
        return self._shuffle(x, dim + 1, order, _owners(before, period), _owners(after, period)).flatten(dim, dim + 1)

    def _transpose(self, x: torch.Tensor, before: Shard, after: Shard) -> torch.Tensor:
        parts = [rows.take_shard(x, after, peer) for peer in range(self.ranks)]
        shapes = self._shapes(parts[self.rank], before)
        return rows.join_shards(self._all_to_all(parts, shapes, x, self.order), before)

    def _shuffle(self, x: torch.Tensor, dim: int, order: list[int], old: list[int], new: list[int]) -> torch.Tensor:
        """Move single rows between two unrelated splits, given each row's owner before and after."""

        def select(source: torch.Tensor, index: list[int]) -> torch.Tensor:
            if not index:
                return source.narrow(dim, 0, 0)
            return source.index_select(dim, torch.tensor(index, device=source.device))

        peers = range(self.ranks)
        destinations = [to for owner, to in zip(old, new) if owner == self.rank]
        origins = [owner for owner, to in zip(old, new) if to == self.rank]
        parts = [select(x, [row for row, to in enumerate(destinations) if to == peer]) for peer in peers]
        shapes = [rows.resized(x.shape, dim, origins.count(peer)) for peer in peers]
        joined = rows.join(self._all_to_all(parts, shapes, x, order), x, dim)
        by_origin = sorted(range(len(origins)), key=origins.__getitem__)
        return select(joined, sorted(range(len(origins)), key=by_origin.__getitem__))

    def _gather(self, x: torch.Tensor, shard: Shard) -> torch.Tensor:
        shapes = self._shapes(x, shard)
        global_shard = self.step.before
        assert isinstance(global_shard, Shard)
        if gathers_pairwise(global_shard):
            parts = {self.rank: x}
            for distance in range(1, self.ranks):
                reader, owner = (self.rank + distance) % self.ranks, (self.rank - distance) % self.ranks
                outgoing = [[x] if peer == reader else [] for peer in range(self.ranks)]
                incoming = [[shapes[owner]] if peer == owner else [] for peer in range(self.ranks)]
                parts[owner] = self._send(PeerBuffers(outgoing, incoming, x, self.order))[owner][0]
            return rows.join_shards([parts[owner] for owner in range(self.ranks)], shard)
        longest = max(map(math.prod, shapes))
        padded = rows.join([rows.pack([x], self.order, x), longest - x.numel()], x.new_empty(0), 0)
        gathered = self.collective(collectives.all_gather, padded, self.ranks)
        if self._is_contiguous(shard):
            return rows.unpack(gathered, [rows.resized(x.shape, shard.dim, shard.period)], self.order)[0]
        slots = rows.split(gathered, 0, [longest] * self.ranks)
        return rows.join_shards([rows.unpack(slot, [s], self.order)[0] for slot, s in zip(slots, shapes)], shard)

    def _is_contiguous(self, shard: Shard) -> bool:
        """Tell whether equal shards follow each other in the global tensor's memory, so that it needs no copy."""
        outer = self.order[: self.order.index(shard.dim)]
        return shard.repeats == len(set(shard.sizes)) == 1 and all(self.size[dim] == 1 for dim in outer)

    def _scatter(self, x: torch.Tensor, shard: Shard) -> torch.Tensor:
        parts = [rows.take_shard(x, shard, peer) for peer in range(self.ranks)]
        longest = max(part.numel() for part in parts)
        slots = [piece for part in parts for piece in (rows.pack([part], self.order, x), longest - part.numel())]
        buffer = rows.pack([x], self.order, x) if self._is_contiguous(shard) else rows.join(slots, x.new_empty(0), 0)
        mine = reduce_flat(self.collective, collectives.reduce_scatter, buffer, "sum", self.ranks)
        return rows.unpack(mine, [parts[self.rank].shape], self.order)[0]

    def _reduce(self, x: torch.Tensor, op: str) -> torch.Tensor:
        if self.swaps and op in ("sum", "moments") and x.is_floating_point():
            return self._in_stages(x)
        if op in MERGED_BY_ALL:
            by_rank = self.collective(collectives.all_gather, x.reshape(-1), self.ranks).view(self.ranks, *x.shape)
            merges = {"moments": merge_moments, "top": candidates.merge, "complex_prod": lambda x: x.prod(0)}
            return merges[op](by_rank)  # type: ignore[operator]
        flat = rows.pack([x], self.order, x)
        if op == "first":
            flat = self.collective(collectives.broadcast, flat, 0)
        elif op in ("max", "min") and x.is_floating_point():
            # Backends drop NaN from a maximum, so a flag for it is sent along.
            sign, flat = 1 if op == "max" else -1, flat.float() if x.itemsize == 1 else flat  # float8 lacks these ops
            both = torch.cat([flat.masked_fill(flat.isnan(), 0), flat.isnan().to(flat.dtype) * sign])
            values, flags = rows.split(
                reduce_flat(self.collective, collectives.all_reduce, both, op), 0, [x.numel()] * 2
            )
            flat = values.masked_fill(flags != 0, math.nan).to(x.dtype)
        else:
            flat = reduce_flat(self.collective, collectives.all_reduce, flat, "product" if op == "prod" else op)
        return rows.unpack(flat, [x.shape], self.order)[0]


def _owners(shard: Shard, rows_in_all: int) -> list[int]:
    return [rank for rank, size in enumerate(shard.sizes) for _ in range(size)] * (rows_in_all // shard.period)
