"""Resampling along one dimension as a sparse, banded matrix."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from spmd_compiler.local import nearest
from spmd_compiler.sharding.placements import Rows
from spmd_compiler.torch_private import schemas, tracing

ADAPTIVE_MEAN = "adaptive_mean"
ADAPTIVE_WINDOWS = "adaptive_windows"


@dataclass(frozen=True, eq=False)
class Band:
    """A sparse matrix, as entries sorted by row. Each means out[row] += weight * x[column]."""

    rows: np.ndarray
    columns: np.ndarray
    weights: np.ndarray

    def transposed(self) -> Band:
        order = np.argsort(self.columns, kind="stable")
        return Band(self.columns[order], self.rows[order], self.weights[order])

    def columns_read(self, start: int, stop: int) -> Rows:
        """Return the columns that rows [start, stop) read."""
        columns = self.columns[slice(*np.searchsorted(self.rows, [start, stop]))]
        return (range(int(columns.min()), int(columns.max()) + 1),) if len(columns) else ()

    def taps(self, rows: range, columns: range) -> tuple[np.ndarray, np.ndarray]:
        """Return a block of the matrix as [row, tap] arrays of columns and of weights. NaN weights pad short rows."""
        row, column = self.rows - rows.start, self.columns - columns.start
        inside = (row >= 0) & (row < len(rows)) & (column >= 0) & (column < len(columns))
        row = row[inside]
        tap = np.arange(len(row)) - np.searchsorted(row, row)
        shape = len(rows), tap.max(initial=0) + 1
        index, weight = np.zeros(shape, np.int64), np.full(shape, np.nan)
        index[row, tap], weight[row, tap] = column[inside], self.weights[inside]
        return index, weight


def adaptive_window(position: np.ndarray | torch.Tensor, size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return where the windows of adaptive pooling at `position` start and stop."""
    return position * size // count, -(-(position + 1) * size // count)  # type: ignore[return-value]


def adaptive_taps(size: int, count: int) -> int:
    start, stop = adaptive_window(np.arange(count), size, count)
    return int((stop - start).max())


@lru_cache(maxsize=256)
def band(
    kind: str, size: int, count: int, align_corners: bool, scale: float | None, double: bool, around: tuple[int, ...]
) -> Band:
    """Build the matrix that resamples `size` rows to `count`. `kind` is a constant above, or an op's name."""
    dtype = torch.float64 if double else torch.float32
    if "nearest" in kind:
        picked = nearest.picked_rows(kind, size, count, scale, dtype, nearest.Surroundings(*around))
        return Band(np.arange(len(picked)), picked, np.ones(len(picked)))
    if kind not in (ADAPTIVE_MEAN, ADAPTIVE_WINDOWS):
        return _measure(kind, size, count, align_corners, scale, dtype)
    start, stop = (bound[:, None] for bound in adaptive_window(np.arange(count), size, count))
    columns = start + np.arange(adaptive_taps(size, count))
    if kind == ADAPTIVE_WINDOWS:  # the windows laid end to end, short ones repeating their last row
        return Band(np.arange(columns.size), np.minimum(columns, stop - 1).ravel(), np.ones(columns.size))
    rows, taps = np.nonzero(columns < stop)
    return Band(rows, columns[rows, taps], 1 / (stop - start)[rows, 0])


def _measure(kind: str, size: int, count: int, align_corners: bool, scale: float | None, dtype: torch.dtype) -> Band:
    """Recover the matrix by probing eager mode's own kernel, so that it rounds coordinates just as one process does.

    A comb is an input with a 1 in every n-th row. If its teeth are further apart than an output reads, its response is
    one weight for each output. The response to a ramp tells which tooth that was. A comb of NaN also shows the rows
    that are read with weight 0.
    """
    op = getattr(torch.ops.aten, kind).default
    names = schemas.argument_names(op)
    scales = [name for name in names if name.startswith("scale")]
    stretch = math.ceil(max(size / count, 1 / (scale or math.inf), 1)) if kind.endswith("_aa") else 1
    teeth = min(12 * stretch + 3, size)
    with tracing.real_tensors(), torch.autocast("cpu", enabled=False):
        ramp = torch.arange(size, device="cpu")
        combs = ramp % teeth == ramp[:teeth, None]
        probes = torch.cat([ramp[None].to(dtype), combs.to(dtype), torch.where(combs, math.nan, 0.0).to(dtype)])
        options = {scales[-1]: scale} | ({"align_corners": align_corners} if "align_corners" in names else {})
        ones = [1] * (len(scales) - 1)
        response = op(probes.view(-1, 1, *ones, size), [*ones, count], **options).view(-1, count).double().numpy()
    rows, tooth = np.nonzero(np.isnan(response[1 + teeth :].T))
    columns = tooth if teeth == size else tooth + teeth * np.rint((response[0][rows] - tooth) / teeth).astype(np.int64)
    order = np.lexsort((columns, rows))  # so that ranks whose rows are alike get equal tables
    return Band(rows[order], columns[order], response[1:].T[rows, tooth][order])
