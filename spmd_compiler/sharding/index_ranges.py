"""Index ranges: the rows that an op with tensor indices can touch, as far as that is known when compiling."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from spmd_compiler.sharding.placements import Rows

MAX_SPANS = 8  # in a rank's window; any more are merged across their smallest gaps
MIN_QUERIES, MAX_RUNS = 1024, 16
MAX_ENTRIES_PER_BLOCK = 64  # on average; with more, the indices point everywhere


@dataclass(frozen=True)
class IndexRange:
    """A map between an op's work items, which are grouped in blocks, and the rows that they may touch.

    Entry i says that block `blocks[i]` may touch rows [starts[i], stops[i]).
    """

    extent: int  # the number of work items
    block_size: int
    blocks: np.ndarray = field(compare=False, repr=False)  # in ascending order
    starts: np.ndarray = field(compare=False, repr=False)
    stops: np.ndarray = field(compare=False, repr=False)
    digest: bytes = b""
    for_nan: bool = False  # whether some rows are there only for a NaN in the data, which all work may then share
    unmasked: IndexRange | None = None  # of an attention mask: the keys that it surely neither hides nor biases

    @classmethod
    def of(cls, extent: int, block_size: int, *entries: np.ndarray, for_nan: bool = False) -> IndexRange | None:
        """Build one from the arrays `blocks`, `starts` and `stops`. Return None if they are too scattered to help."""
        blocks, starts, stops = (np.ascontiguousarray(each, np.int64) for each in entries)
        if len(blocks) > MAX_ENTRIES_PER_BLOCK * -(-extent // block_size):
            return None
        digest = hashlib.sha1(b"".join(each.tobytes() for each in (blocks, starts, stops))).digest()
        return cls(extent, block_size, blocks, starts, stops, digest, for_nan)

    def rows(self, a: int, b: int) -> Rows:
        """Return the rows that work items [a, b) may touch."""
        first, last = np.searchsorted(self.blocks, [a // self.block_size, (b - 1) // self.block_size + 1])
        return _joined(self.starts[first:last], self.stops[first:last])

    def within(self, items: range, rows: range) -> tuple[range, range, int]:
        """Narrow work items and rows down to those that may touch each other, and count such pairs."""
        part = slice(*np.searchsorted(self.blocks, [items.start // self.block_size, -(-items.stop // self.block_size)]))
        firsts = self.blocks[part] * self.block_size
        a, b = np.maximum(firsts, items.start), np.minimum(firsts + self.block_size, items.stop)
        starts, stops = np.maximum(self.starts[part], rows.start), np.minimum(self.stops[part], rows.stop)
        if not (met := (a < b) & (starts < stops)).any():
            return range(0), range(0), 0
        a, b, starts, stops = a[met], b[met], starts[met], stops[met]
        return range(a[0], b[-1]), range(starts.min(), stops.max()), int((b - a) @ (stops - starts))

    def share(self, size: int, a: int, b: int) -> Rows:
        """Return the part of `size` rows that corresponds to work items [a, b)."""
        return (range(a * size // self.extent, b * size // self.extent),)

    def rows_and_share(self, size: int, a: int, b: int) -> Rows:
        spans = [span for span in (*self.rows(a, b), *self.share(size, a, b)) if span]
        return _joined(np.array([span.start for span in spans]), np.array([span.stop for span in spans]))

    def work(self, a: int, b: int) -> Rows:
        """Return the work items that may touch rows [a, b)."""
        starts = self.blocks[(self.starts < b) & (self.stops > a)] * self.block_size
        return _joined(starts, np.minimum(starts + self.block_size, self.extent))


IndexRanges = tuple[tuple[Hashable, IndexRange], ...]
"""The index ranges of one op, each under a key that its rule chooses."""


def run_length(queries: int) -> int:
    """Return how many of a rank's queries attend in one kernel call, under a mask whose index range is known."""
    return max(MIN_QUERIES, -(-queries // MAX_RUNS))


def _joined(starts: np.ndarray, stops: np.ndarray) -> Rows:
    """Merge intervals into at most MAX_SPANS sorted spans that cover them all."""
    if not len(starts):
        return ()
    order = np.argsort(starts, kind="stable")
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    gaps = starts[1:] - stops[:-1]
    cuts = sorted(at for at in np.argsort(-gaps, kind="stable")[: MAX_SPANS - 1].tolist() if gaps[at] > 0)
    return tuple(range(int(starts[a + 1]), int(stops[b])) for a, b in zip([-1, *cuts], [*cuts, -1]))
