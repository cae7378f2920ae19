"""What a local implementation sees: one op on one rank."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from spmd_compiler.sharding.placements import Halo, Layout, Overlap, Partial, RowPlacement, Rows, Shard, local_shape
from spmd_compiler.sharding.reach import Reaches
from spmd_compiler.torch_private import schemas
from spmd_compiler.torch_private.schemas import Op


@dataclass(frozen=True)
class Tile:
    """One rank's part of a tensor."""

    whole: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    layout: Layout
    coordinate: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return local_shape(self.whole, self.layout, self.coordinate)

    @property
    def cut_dims(self) -> list[int]:
        return sorted({placement.dim for placement in self.layout if isinstance(placement, RowPlacement)})

    @property
    def is_partial(self) -> bool:
        return any(isinstance(placement, Partial) for placement in self.layout)

    def is_cut(self, dim: int) -> bool:
        return bool(self.whole) and dim % len(self.whole) in self.cut_dims

    def rows(self, dim: int) -> Rows:
        """The rows that the rank holds of a dimension that a window divides."""
        for placement, rank in zip(self.layout, self.coordinate):
            if isinstance(placement, Shard) and placement.dim == dim:
                return (placement.span(rank),)
            if isinstance(placement, Halo | Overlap) and placement.dim == dim:
                return placement.rows[rank]
        return (range(self.whole[dim]),)

    def has_window(self, dim: int) -> bool:
        """Whether those rows are no shard, but a halo or its adjoint."""
        return any(isinstance(each, Halo | Overlap) and each.dim == dim for each in self.layout)

    def start(self, dim: int) -> int:
        return self.rows(dim)[0].start

    def positions(self, dim: int, rows: torch.Tensor | None = None) -> torch.Tensor:
        """The global index of these local rows, or of all."""
        index = wide(torch.arange(self.shape[dim], device=self.device)) if rows is None else rows
        if self.has_window(dim):
            spans = self.rows(dim) or [range(0)]
            return torch.cat([torch.arange(span.start, span.stop, device=self.device) for span in spans])[index]
        # Undo one split at a time. Coarse bounds are multiples of a fine period, so the fine one goes first.
        for shard, span in self._splits(dim):
            if shard.repeats > 1:
                index = index + index // max(len(span), 1) * (shard.period - len(span))
            index = index + span.start
        return index

    def spans(self, dim: int) -> list[range]:
        """The same as runs of consecutive indices."""
        spans = list(self.rows(dim)) if self.has_window(dim) else [range(self.whole[dim])]
        for shard, held in reversed(self._splits(dim)):
            spans = [
                common
                for span in spans
                for start in range(span.start - span.start % shard.period, span.stop, shard.period)
                if (common := range(max(span.start, start + held.start), min(span.stop, start + held.stop)))
            ]
        return spans

    def locate(self, dim: int, index: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The inverse of `positions`: the local row of each global index, and whether this rank holds it at all."""
        if self.has_window(dim):
            local, start = torch.full_like(index, -1), 0
            for span in self.rows(dim):
                local = torch.where((index >= span.start) & (index < span.stop), index + (start - span.start), local)
                start += len(span)
            return local, local >= 0
        held = torch.ones_like(index, dtype=torch.bool)
        for shard, span in reversed(self._splits(dim)):
            offset = index % shard.period - span.start
            held = held & (offset >= 0) & (offset < len(span))
            index = index // shard.period * len(span) + offset
        return index, held

    def _splits(self, dim: int) -> list[tuple[Shard, range]]:
        """The shards of a dimension, from fine to coarse, each with this rank's span."""
        shards = [(p, rank) for p, rank in zip(self.layout, self.coordinate) if isinstance(p, Shard) and p.dim == dim]
        return sorted(((shard, shard.span(rank)) for shard, rank in shards), key=lambda pair: pair[0].period)

    def along(self, dim: int, vector: torch.Tensor) -> torch.Tensor:
        """Shape `vector` to broadcast along `dim`."""
        return vector.view([-1] + [1] * (len(self.whole) - dim - 1))


@dataclass(frozen=True)
class Site:
    op: Op
    args: dict[str, Any]  # by schema name, with local tensors
    tiles: dict[str, Any]  # by schema name: a Tile, or a list of them
    results: list[Tile | None]
    kernel: Callable[..., Any] | None = None  # runs in place of `op`
    reaches: Reaches = ()

    @property
    def x(self) -> Any:
        return next(iter(self.args.values()))

    @property
    def x_tile(self) -> Any:
        return next(iter(self.tiles.values()))

    @property
    def out(self) -> Tile:
        return next(tile for tile in self.results if tile)

    def run(self, /, **changes: Any) -> Any:
        return schemas.call(self.op, self.args | changes, self.kernel)


def wide(index: torch.Tensor) -> torch.Tensor:
    """Local int64 indices, ready for arithmetic that makes them global.

    Inductor folds such arithmetic into a loop's own indices, which have 32 bits on a GPU if the shard is small
    enough. It folds no bitwise op.
    """
    return index if index.is_cpu else index | 0


def identity_of(reduction: str, dtype: torch.dtype) -> float:
    """The value that leaves a reduction unchanged."""
    if reduction not in ("max", "min", "top"):
        return int(reduction.endswith("prod"))
    if dtype == torch.bool:
        return reduction == "min"
    if dtype.is_floating_point:
        return -math.inf if reduction == "max" else math.inf
    return torch.iinfo(dtype).max if reduction == "min" else torch.iinfo(dtype).min
