"""The plan of a halo exchange: which rank owns each of the rows that a rank reads."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache

from spmd_compiler.sharding.placements import Bounds, Rows


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a reader's window that have one owner."""

    owner: int | None  # None for padding
    rows: range  # counted from the start of the owner's shard


@dataclass(frozen=True)
class Exchange:
    """Where every rank's window comes from. A window is the rows that a rank reads: its halo, and often its shard."""

    pieces: tuple[tuple[Piece, ...], ...]  # by reader, in window order

    def between(self, owner: int, reader: int) -> list[range]:
        """List the rows that `owner` sends to `reader`. The adjoint exchange sends the same rows the other way."""
        return [piece.rows for piece in self.pieces[reader] if piece.owner == owner != reader]

    def own_span(self, reader: int) -> range:
        """Return the positions of the reader's own rows in its window. Empty unless they are one ascending piece."""
        pieces = self.pieces[reader]
        own = [at for at, piece in enumerate(pieces) if piece.owner == reader]
        if len(own) != 1 or pieces[own[0]].rows.step != 1:
            return range(0)
        start = sum(len(piece.rows) for piece in pieces[: own[0]])
        return range(start, start + len(pieces[own[0]].rows))

    def start_of_shard(self, reader: int, size: int) -> int | None:
        """Return where the reader's shard of `size` rows starts in its window, or None if the window lacks some."""
        span = self.own_span(reader)
        return span.start if len(span) == size > 0 else None

    def rows_received(self) -> list[int]:
        return [
            sum(len(piece.rows) for piece in pieces if piece.owner not in (None, reader))
            for reader, pieces in enumerate(self.pieces)
        ]

    def rows_sent(self) -> list[int]:
        sent = [0] * len(self.pieces)
        for reader, pieces in enumerate(self.pieces):
            for piece in pieces:
                if piece.owner is not None and piece.owner != reader:
                    sent[piece.owner] += len(piece.rows)
        return sent


def split_by_owner(rows: Rows, bounds: Bounds) -> tuple[Piece, ...]:
    """Cut global `rows` into pieces at the shards' `bounds`. Rows outside all shards become padding."""
    pieces = []
    for span in rows:
        while span:
            # The span stays with the owner of its first row until it crosses the bound that lies ahead of it.
            after = bisect_right(bounds, span[0])
            if span.step > 0:
                count = len(range(span[0], bounds[after], span.step)) if after < len(bounds) else len(span)
            else:
                count = len(range(span[0], bounds[after - 1] - 1, span.step)) if after else len(span)
            head, span = span[:count], span[count:]
            if 0 < after < len(bounds):
                pieces.append(Piece(after - 1, shift(head, -bounds[after - 1])))
            else:
                pieces.append(Piece(None, head))
    return tuple(pieces)


@lru_cache(maxsize=4096)
def plan_exchange(bounds: Bounds, reads: tuple[Rows, ...]) -> Exchange:
    """Plan the exchange in which rank r reads the global rows `reads[r]` of shards with these `bounds`."""
    return Exchange(tuple(split_by_owner(rows, bounds) for rows in reads))


def shift(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset, span.step)


def slice_rows(rows: Rows, start: int, stop: int) -> Rows:
    """Return entries [start, stop) of the concatenation of `rows`."""
    spans = []
    for span in rows:
        if part := span[max(start, 0) : max(stop, 0)]:
            spans.append(part)
        start, stop = start - len(span), stop - len(span)
    return tuple(spans)
