"""One rank's side of a halo exchange, and of its adjoint.

A rank's window is made of pieces: rows of its own, padding, and strips, which other ranks own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from spmd_compiler.local import rows
from spmd_compiler.sharding.exchange import Exchange, Piece
from spmd_compiler.transport.trades import ByPeer, Trade

Tensor = torch.Tensor
ADDED_IN_PLACE = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Window:
    exchange: Exchange
    rank: int
    dim: int
    order: tuple[int, ...]  # of dimensions in memory

    @property
    def pieces(self) -> tuple[Piece, ...]:
        return self.exchange.pieces[self.rank]

    @property
    def peers(self) -> range:
        return range(len(self.exchange.pieces))

    def _is_strip(self, piece: Piece) -> bool:
        return piece.owner not in (None, self.rank)

    def _shapes(self, x: Tensor, spans: Sequence[range]) -> list[tuple[int, ...]]:
        return [rows.resized(x.shape, self.dim, len(span)) for span in spans]

    def fetching(self, shard: Tensor) -> Trade:
        between = self.exchange.between
        return Trade(
            [[rows.take(shard, self.dim, span) for span in between(self.rank, peer)] for peer in self.peers],
            [self._shapes(shard, between(peer, self.rank)) for peer in self.peers],
            shard,
            self.order,
        )

    def strips(self, arrived: ByPeer) -> list[Tensor]:
        """What `fetching` has brought, in the window's order."""
        queues = list(map(iter, arrived))
        return [next(queues[piece.owner or 0]) for piece in self.pieces if self._is_strip(piece)]

    def join(self, shard: Tensor, strips: Sequence[Tensor], fill: float = 0, span: range | None = None) -> Tensor:
        """The window, or a span of its rows. Strips are read only where they are needed."""
        parts: list[Tensor | int] = []
        start = seen = 0
        for piece in self.pieces:
            wanted = slice(None) if span is None else slice(max(span.start - start, 0), max(span.stop - start, 0))
            start, seen = start + len(piece.rows), seen + self._is_strip(piece)
            if not (taken := range(len(piece.rows))[wanted]):
                continue
            if piece.owner is None:
                parts.append(len(taken))
            elif piece.owner == self.rank:
                parts.append(rows.take(shard, self.dim, piece.rows[wanted]))
            else:
                parts.append(rows.take(strips[seen - 1], self.dim, taken))
        return rows.join(parts, shard, self.dim, fill, self.order)

    # The adjoint: every message goes the other way, and is added.

    def _parts(self, terms: Tensor) -> list[tuple[Piece, Tensor]]:
        return list(zip(self.pieces, rows.split(terms, self.dim, [len(piece.rows) for piece in self.pieces])))

    def strips_of(self, terms: Tensor) -> list[Tensor]:
        return [part for piece, part in self._parts(terms) if self._is_strip(piece)]

    def returning(self, terms: Tensor) -> Trade:
        parts = self._parts(terms)
        return Trade(
            [[part for piece, part in parts if piece.owner == peer != self.rank] for peer in self.peers],
            [self._shapes(terms, self.exchange.between(self.rank, peer)) for peer in self.peers],
            terms,
            self.order,
        )

    def add_up(self, terms: Tensor, arrived: ByPeer, size: int, in_place: bool = False) -> Tensor:
        """The shard, of `size` rows, from this rank's terms and from those that `returning` has brought."""
        theirs = [pair for peer, got in enumerate(arrived) for pair in zip(self.exchange.between(self.rank, peer), got)]
        start = self.exchange.start_of_shard(self.rank, size)
        is_simple = terms.dtype in ADDED_IN_PLACE and all(span.step == 1 for span, _ in theirs)
        if in_place and is_simple and start is not None:
            terms = rows.add_all_at(terms, self.dim, [(start + span.start, term) for span, term in theirs])
            return rows.take(terms, self.dim, range(start, start + size))
        own = [(piece.rows, part) for piece, part in self._parts(terms) if piece.owner == self.rank]
        return rows.add_rows(own + theirs, terms, self.dim, size, self.order)
