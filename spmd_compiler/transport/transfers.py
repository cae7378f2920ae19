"""One rank's side of each change of placement, as tensor code around a single collective."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from spmd_compiler.local import rows
from spmd_compiler.local.memory_order import with_dim_cut
from spmd_compiler.sharding.exchange import Exchange
from spmd_compiler.sharding.placements import (
    REPLICATE,
    Halo,
    Overlap,
    Partial,
    Placement,
    Replicate,
    Shard,
    local_view,
    with_placement,
)
from spmd_compiler.sharding.routes import SENDABLE, Step, exchange_of, gathers_pairwise
from spmd_compiler.transport import collectives

Collective = Callable[..., torch.Tensor]
"""Runs one of `ops.COLLECTIVES` on an axis: (op, flat tensor, the op's arguments before the group)."""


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
    """Run a collective on a flat tensor of any type. Those that some backend lacks travel as reals or bytes."""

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


def merge_moments(parts: torch.Tensor) -> torch.Tensor:
    """Chan's merge of [ranks, (count, mean, variance), ...]. Weights come first, so only a result can overflow."""
    counts, means, variances = parts.unbind(1)
    count = counts.sum(0)
    shares = counts / count.clamp_min(1)
    mean = (shares * means).sum(0)
    mean = mean + (shares * (means - mean)).sum(0).nan_to_num(0, 0, 0)  # equal means must differ from it by nothing
    return torch.stack([count, mean, (shares * variances + (shares.sqrt() * (means - mean)).square()).sum(0)])


@dataclass(frozen=True)
class Transfer:
    step: Step
    coordinate: tuple[int, ...]
    ranks: int
    size: tuple[int, ...]  # the global shape
    order: tuple[int, ...]  # of dimensions in memory
    collective: Collective
    swaps: bool = False  # whether a pair of ranks trades terms, and each reduces them

    @property
    def rank(self) -> int:
        return self.coordinate[self.step.axis]

    def run(self, x: torch.Tensor) -> torch.Tensor:
        before, after = self._local(self.step.before), self._local(self.step.after)
        exchange = exchange_of(before, after)
        match before, after:
            case Shard(dim), Halo(_, _, fill) if exchange:
                return self._fetch(x, dim, self.order, exchange, fill)
            case Overlap(dim), Shard() if exchange:
                return self._add_back(x, dim, exchange, after.sizes[self.rank])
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

    def _all_to_all(
        self,
        outgoing: Sequence[Sequence[torch.Tensor]],
        incoming: Sequence[Sequence[tuple[int, ...]]],
        like: torch.Tensor,
        order: Sequence[int],
    ) -> list[list[torch.Tensor]]:
        """Send each rank a list of tensors, and receive from each a list with the given shapes."""
        if not self.step.communicates:
            return [[] for _ in incoming]
        sent = [sum(part.numel() for part in parts) for parts in outgoing]
        received = [sum(map(math.prod, shapes)) for shapes in incoming]
        buffer = rows.pack([part for parts in outgoing for part in parts], order, like)
        buffer = self.collective(collectives.all_to_all, buffer, received, sent)
        arrived = iter(rows.unpack(buffer, [shape for shapes in incoming for shape in shapes], order))
        return [[next(arrived) for _ in shapes] for shapes in incoming]

    def _fetch(self, x: torch.Tensor, dim: int, order: Sequence[int], exchange: Exchange, fill: float) -> torch.Tensor:
        peers = range(self.ranks)
        arrived = self._all_to_all(
            [[rows.take(x, dim, span) for span in exchange.between(self.rank, peer)] for peer in peers],
            [[rows.resized(x.shape, dim, len(span)) for span in exchange.between(peer, self.rank)] for peer in peers],
            x,
            order,
        )
        parts: list[torch.Tensor | int] = []
        for piece in exchange.pieces[self.rank]:
            if piece.owner is None:
                parts.append(len(piece.rows))
            else:
                parts.append(rows.take(x, dim, piece.rows) if piece.owner == self.rank else arrived[piece.owner].pop(0))
        return rows.join(parts, x, dim, fill, tuple(order))

    def _add_back(self, x: torch.Tensor, dim: int, exchange: Exchange, size: int) -> torch.Tensor:
        """The adjoint of `_fetch`: every message goes the other way, and is added."""
        pieces, peers = exchange.pieces[self.rank], range(self.ranks)
        parts = list(zip(pieces, rows.split(x, dim, [len(piece.rows) for piece in pieces])))
        spans = [exchange.between(self.rank, peer) for peer in peers]
        arrived = self._all_to_all(
            [[part for piece, part in parts if piece.owner == peer != self.rank] for peer in peers],
            [[rows.resized(x.shape, dim, len(span)) for span in spans[peer]] for peer in peers],
            x,
            self.order,
        )
        terms = [(piece.rows, part) for piece, part in parts if piece.owner == self.rank]
        terms += [term for peer in peers for term in zip(spans[peer], arrived[peer])]
        return rows.add_rows(terms, x, dim, size)

    def _reshard(self, x: torch.Tensor, before: Shard, after: Shard) -> torch.Tensor:
        if before.dim != after.dim:
            return self._transpose(x, before, after)
        # Compare the two over a period that both repeat in. There each rank holds a few spans.
        dim, repeats = before.dim, math.gcd(before.repeats, after.repeats)
        if not before.repeats * before.period:  # another axis has left this whole group with nothing
            self._all_to_all([[]] * self.ranks, [[]] * self.ranks, x, self.order)
            return x
        x = rows.unfold_periods(x, Shard(dim, (), repeats), x.shape[dim] // repeats)
        order = with_dim_cut(self.order, dim)
        if exchange := exchange_of(before, after):
            return self._fetch(x, dim + 1, order, exchange, 0).flatten(dim, dim + 1)
        period = before.period * before.repeats // repeats
        return self._shuffle(x, dim + 1, order, _owners(before, period), _owners(after, period)).flatten(dim, dim + 1)

    def _transpose(self, x: torch.Tensor, before: Shard, after: Shard) -> torch.Tensor:
        parts = [rows.take_shard(x, after, peer) for peer in range(self.ranks)]
        shapes = self._shapes(parts[self.rank], before)
        arrived = self._all_to_all(
            [[] if peer == self.rank else [part] for peer, part in enumerate(parts)],
            [[] if peer == self.rank else [shape] for peer, shape in enumerate(shapes)],
            x,
            self.order,
        )
        return rows.join_shards([got[0] if got else parts[self.rank] for got in arrived], before)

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
        arrived = self._all_to_all(
            [[] if peer == self.rank else [parts[peer]] for peer in peers],
            [[] if peer == self.rank else [rows.resized(x.shape, dim, origins.count(peer))] for peer in peers],
            x,
            order,
        )
        by_origin = sorted(range(len(origins)), key=origins.__getitem__)
        joined = rows.join([got[0] if got else parts[self.rank] for got in arrived], x, dim)
        return select(joined, sorted(range(len(origins)), key=by_origin.__getitem__))

    def _gather(self, x: torch.Tensor, shard: Shard) -> torch.Tensor:
        shapes = self._shapes(x, shard)
        whole = self.step.before
        assert isinstance(whole, Shard)
        if gathers_pairwise(whole):
            parts = {self.rank: x}
            for distance in range(1, self.ranks):
                reader, owner = (self.rank + distance) % self.ranks, (self.rank - distance) % self.ranks
                outgoing = [[x] if peer == reader else [] for peer in range(self.ranks)]
                incoming = [[shapes[owner]] if peer == owner else [] for peer in range(self.ranks)]
                parts[owner] = self._all_to_all(outgoing, incoming, x, self.order)[owner][0]
            return rows.join_shards([parts[owner] for owner in range(self.ranks)], shard)
        longest = max(map(math.prod, shapes))
        padded = rows.join([rows.pack([x], self.order, x), longest - x.numel()], x.new_empty(0), 0)
        slots = rows.split(self.collective(collectives.all_gather, padded, self.ranks), 0, [longest] * self.ranks)
        return rows.join_shards([rows.unpack(slot, [s], self.order)[0] for slot, s in zip(slots, shapes)], shard)

    def _scatter(self, x: torch.Tensor, shard: Shard) -> torch.Tensor:
        parts = [rows.take_shard(x, shard, peer) for peer in range(self.ranks)]
        longest = max(part.numel() for part in parts)
        slots = [piece for part in parts for piece in (rows.pack([part], self.order, x), longest - part.numel())]
        buffer = rows.join(slots, x.new_empty(0), 0)
        mine = reduce_flat(self.collective, collectives.reduce_scatter, buffer, "sum", self.ranks)
        return rows.unpack(mine, [parts[self.rank].shape], self.order)[0]

    def _swap(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Both ranks' terms, in the order of the ranks."""
        outgoing = [[] if peer == self.rank else [x] for peer in range(2)]
        arrived = self._all_to_all(outgoing, [[tuple(x.shape)] * len(parts) for parts in outgoing], x, self.order)
        return [got[0] if got else x for got in arrived]

    def _reduce(self, x: torch.Tensor, op: str) -> torch.Tensor:
        if self.swaps and op in ("sum", "moments") and x.is_floating_point():
            terms = self._swap(x.to(torch.promote_types(x.dtype, torch.float32)))
            return (terms[0] + terms[1] if op == "sum" else merge_moments(torch.stack(terms))).to(x.dtype)
        if op in ("moments", "complex_prod"):
            terms_by_rank = self.collective(collectives.all_gather, x.reshape(-1), self.ranks).view(
                self.ranks, *x.shape
            )
            return merge_moments(terms_by_rank) if op == "moments" else terms_by_rank.prod(0)
        flat = rows.pack([x], self.order, x)
        if op == "first":
            flat = self.collective(collectives.broadcast, flat, 0)
        elif op in ("max", "min") and x.is_floating_point():
            # Backends drop NaN from a maximum, so a flag for it travels alongside.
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
