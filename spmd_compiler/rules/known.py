"""What the compiler knows about an operand's values, and the index ranges that follow from that."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch

from spmd_compiler.sharding.index_ranges import IndexRange

MAX_BLOCKS = 1024  # along a dimension, so a window exceeds the true one by 0.1% of the dimension at most
Spans = tuple[np.ndarray, np.ndarray]
"""Many intervals, as an array of first indices and an array of last ones."""


class KnownValues(Protocol):
    """Compile-time knowledge of a tensor's values."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def reads_data(self) -> bool:
        """Tell whether the tensor depends on anything but constants."""

    def contents(self) -> torch.Tensor | None:
        """Return the values, if the tensor is a constant that no rounding can change."""

    def bounds(self, spans: Mapping[int, Spans]) -> tuple[np.ndarray, np.ndarray]:
        """Return lower and upper bounds, as [case, box]. A box spans all of any dimension not in `spans`.

        Every value is within the bounds of some case. The first is for data without NaN. If the tensor itself may hold
        NaN, the last bounds are NaN.
        """


def in_blocks(size: int, count: int = MAX_BLOCKS) -> tuple[int, Spans]:
    """Cut `size` indices into at most `count` blocks. Return the blocks' size, and their spans."""
    step = max(-(-size // count), 1)
    firsts = np.arange(0, size, step)
    return step, (firsts, np.minimum(firsts + step, size) - 1)


def range_between(extent: int, least: np.ndarray, greatest: np.ndarray, size: int) -> IndexRange | None:
    """Build an index range from the least and greatest of `size` rows, as [case, block of work]. NaN means none."""
    starts, lasts = (np.clip(each, 0, size - 1) for each in (np.floor(least), np.floor(greatest)))
    if (lasts - starts + 1 == size).any(0).all():
        return None
    is_new = (starts < starts[0]) | (lasts > lasts[0])
    for_nan, is_new[0] = bool(is_new.any()), True
    cases, blocks = np.nonzero(is_new)
    entries = np.unique([blocks, starts[cases, blocks], lasts[cases, blocks] + 1], axis=1)
    return IndexRange.of(extent, in_blocks(extent)[0], *entries, for_nan=for_nan)


def range_of_index(index: KnownValues, dim: int, size: int) -> IndexRange | None:
    """Find which of `size` rows the entries along `dim` of `index` may name. Negative indices count from the end."""
    extent = index.shape[dim]
    if extent < 2 or size < 2 or 0 in index.shape:
        return None
    step, spans = in_blocks(extent)
    if (values := index.contents()) is None:
        least, greatest = index.bounds({dim: spans})
        raises = (greatest < -size) | (least >= size)
        raises[0] = False
        least, greatest = (np.where(raises, np.nan, end + size * (greatest < 0)) for end in (least, greatest))
        wraps = least < 0
        return range_between(extent, np.where(wraps, 0, least), np.where(wraps, size, greatest), size)
    # Keep one entry of each broadcast dimension.
    values = values[tuple(slice(None if stride or at == dim else 1) for at, stride in enumerate(values.stride()))]
    rows = values.movedim(dim, 0).reshape(extent, -1).long().remainder(size)
    # One entry for each block of the work and each block of rows that it touches, with the exact ends.
    row_step, (row_firsts, _) = in_blocks(size)
    cells = (torch.arange(extent)[:, None] // step * len(row_firsts) + rows // row_step).flatten()
    firsts, lasts = (
        torch.full((len(spans[0]) * len(row_firsts),), -1)
        .scatter_reduce_(0, cells, rows.flatten(), reduction, include_self=False)
        .numpy()
        for reduction in ("amin", "amax")
    )
    (used,) = np.nonzero(firsts >= 0)
    return IndexRange.of(extent, step, used // len(row_firsts), firsts[used], lasts[used] + 1)


def range_of_mask(mask: KnownValues) -> IndexRange | None:
    """Find the keys that each query may see, under a boolean or additive attention mask."""
    if len(mask.shape) < 2 or min(mask.shape[-2:]) < 2 or 0 in mask.shape:
        return None
    (step, queries), (_, keys) = (in_blocks(size, MAX_BLOCKS // 2) for size in mask.shape[-2:])
    down, across = np.indices((len(queries[0]), len(keys[0]))).reshape(2, -1)
    boxes = {-2: (queries[0][down], queries[1][down]), -1: (keys[0][across], keys[1][across])}
    hidden, unchanged = (0, 1) if mask.dtype == torch.bool else (-np.inf, 0)
    least, greatest = mask.bounds(boxes)

    def range_of(chosen: np.ndarray | np.bool_) -> IndexRange | None:
        edges = np.diff(np.pad(chosen.reshape(len(queries[0]), -1), [(0, 0), (1, 1)]).astype(np.int8))
        (blocks, firsts), (_, stops) = np.nonzero(edges > 0), np.nonzero(edges < 0)
        return IndexRange.of(mask.shape[-2], step, blocks, keys[0][firsts], keys[1][stops - 1] + 1)

    seen = (greatest > hidden).any(0)
    if seen.all() or not (found := range_of(seen)):
        return None
    is_unchanged = (least == unchanged) & (greatest == unchanged)
    if not mask.reads_data():  # its -inf has made it suspect of NaN
        is_unchanged |= np.isnan(least)
    return replace(found, unmasked=range_of(is_unchanged.all(0)))
