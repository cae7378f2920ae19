"""One rank's side of a halo exchange, and of its adjoint.

A rank's window is made of pieces: rows of its own, padding, and halo slices, which are rows that other ranks own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from spmd_compiler.local import rows
from spmd_compiler.sharding.exchange import Exchange, Piece
from spmd_compiler.transport.packing import ByPeer, PeerBuffers

Tensor = torch.Tensor
ADDED_IN_PLACE = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True)
class HaloExchange:
    plan: Exchange
    rank: int
    dim: int
    order: tuple[int, ...]  # of dimensions in memory
    is_fused: bool = False  # whether the result's readers take each row from where it lies, so that it is never stored

    @property
    def pieces(self) -> tuple[Piece, ...]:
        return self.plan.pieces[self.rank]

    @property
    def own_span(self) -> range:
        """The positions in the window that hold the rank's own rows."""
        return self.plan.own_span(self.rank)

    @property
    def length(self) -> int:
        """The number of rows in the window."""
        return sum(len(piece.rows) for piece in self.pieces)

    @property
    def peers(self) -> range:
        return range(len(self.plan.pieces))

    def holds(self, shard: Tensor) -> bool:
        """Tell whether the window has all rows of the shard, in order."""
        return self.plan.start_of_shard(self.rank, shard.shape[self.dim]) is not None

    def _is_slice(self, piece: Piece) -> bool:
        return piece.owner not in (None, self.rank)

    def _shapes(self, x: Tensor, spans: Sequence[range]) -> list[tuple[int, ...]]:
        return [rows.resized(x.shape, self.dim, len(span)) for span in spans]

    def fetching(self, shard: Tensor) -> PeerBuffers:
        between = self.plan.between
        return PeerBuffers(
            [[rows.take(shard, self.dim, span) for span in between(self.rank, peer)] for peer in self.peers],
            [self._shapes(shard, between(peer, self.rank)) for peer in self.peers],
            shard,
            self.order,
        )

    def slices(self, arrived: ByPeer) -> list[Tensor]:
        """Put the halo slices that `fetching` has brought into the window's order."""
        queues = list(map(iter, arrived))
        return [next(queues[piece.owner or 0]) for piece in self.pieces if self._is_slice(piece)]

    def join(self, shard: Tensor, slices: Sequence[Tensor], fill: float = 0, span: range | None = None) -> Tensor:
        """Assemble the window, or a span of its rows. Halo slices are read only where they are needed."""
        parts: list[Tensor | int] = []
        start = seen = 0
        for piece in self.pieces:
            wanted = slice(None) if span is None else slice(max(span.start - start, 0), max(span.stop - start, 0))
            start, seen = start + len(piece.rows), seen + self._is_slice(piece)
            if not (taken := range(len(piece.rows))[wanted]):
                continue
            if piece.owner is None:
                parts.append(len(taken))
            elif piece.owner == self.rank:
                parts.append(rows.take(shard, self.dim, piece.rows[wanted]))
            else:
                parts.append(rows.take(slices[seen - 1], self.dim, taken))
        if self.is_fused:
            return rows.join_in_loops(parts, shard, self.dim, fill)
        return rows.join(parts, shard, self.dim, fill, self.order)

    # The adjoint: every message goes the other way, and is added.

    def _parts(self, partial: Tensor) -> list[tuple[Piece, Tensor]]:
        return list(zip(self.pieces, rows.split(partial, self.dim, [len(piece.rows) for piece in self.pieces])))

    def slices_of(self, partial: Tensor) -> list[Tensor]:
        """Take the parts of a window's partial results that belong to other ranks."""
        return [part for piece, part in self._parts(partial) if self._is_slice(piece)]

    def returning(self, partial: Tensor) -> PeerBuffers:
        parts = self._parts(partial)
        return PeerBuffers(
            [[part for piece, part in parts if piece.owner == peer != self.rank] for peer in self.peers],
            [self._shapes(partial, self.plan.between(self.rank, peer)) for peer in self.peers],
            partial,
            self.order,
        )

    def add_up(self, partial: Tensor, arrived: ByPeer, size: int, dtype: torch.dtype, in_place: bool = False) -> Tensor:
        """Compute the shard, of `size` rows, from this rank's partial results and those that `returning` brought."""
        theirs = [pair for peer, got in enumerate(arrived) for pair in zip(self.plan.between(self.rank, peer), got)]
        start = self.plan.start_of_shard(self.rank, size)
        is_simple = partial.dtype in ADDED_IN_PLACE and all(span.step == 1 for span, _ in theirs)
        if in_place and is_simple and start is not None and not self.is_fused:
            if partial.is_cuda and dtype != partial.dtype:  # each reader adds and rounds, so that no copy is stored
                terms = (rows.pad(part, self.dim, span.start, size - span.stop, 0) for span, part in theirs)
                return sum(terms, rows.take(partial, self.dim, range(start, start + size)))
            partial = rows.add_all_at(partial, self.dim, [(start + span.start, part) for span, part in theirs])
            return rows.take(partial, self.dim, range(start, start + size))
        own = [(piece.rows, part) for piece, part in self._parts(partial) if piece.owner == self.rank]
        return rows.add_rows(own + theirs, partial, self.dim, size, self.order, self.is_fused)
