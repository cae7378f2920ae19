"""The argument of an op's local implementation: one call of the op on one rank, and the shards that it works on."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from spmd_compiler.sharding.index_ranges import IndexRanges
from spmd_compiler.sharding.placements import Halo, Layout, Overlap, Partial, RowPlacement, Rows, Shard, local_shape
from spmd_compiler.torch_private import schemas
from spmd_compiler.torch_private.schemas import Op


@dataclass(frozen=True)
class ShardInfo:
    """The part of a tensor that the rank at `coordinate` holds: its shape, and its rows in global indices."""

    global_shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    layout: Layout
    coordinate: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return local_shape(self.global_shape, self.layout, self.coordinate)

    @property
    def sharded_dims(self) -> list[int]:
        return sorted({placement.dim for placement in self.layout if isinstance(placement, RowPlacement)})

    @property
    def is_partial(self) -> bool:
        return any(isinstance(placement, Partial) for placement in self.layout)

    def is_sharded(self, dim: int) -> bool:
        return bool(self.global_shape) and dim % len(self.global_shape) in self.sharded_dims

    def rows(self, dim: int) -> Rows:
        """Return the global rows of `dim` that the rank holds. For a shard with several periods, use `spans`."""
        for placement, rank in zip(self.layout, self.coordinate):
            if isinstance(placement, Shard) and placement.dim == dim:
                return (placement.span(rank),)
            if isinstance(placement, Halo | Overlap) and placement.dim == dim:
                return placement.rows[rank]
        return (range(self.global_shape[dim]),)

    def has_window(self, dim: int) -> bool:
        """Return whether the rank's rows of `dim` are a `Halo` or an `Overlap`, and not a plain shard."""
        return any(isinstance(each, Halo | Overlap) and each.dim == dim for each in self.layout)

    def start(self, dim: int) -> int:
        return self.rows(dim)[0].start

    def positions(self, dim: int, rows: torch.Tensor | None = None) -> torch.Tensor:
        """Return the global index of each of these local rows, or of all local rows."""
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
        """List the global indices of all local rows, as ranges."""
        spans = list(self.rows(dim)) if self.has_window(dim) else [range(self.global_shape[dim])]
        for shard, held in reversed(self._splits(dim)):
            spans = [
                common
                for span in spans
                for start in range(span.start - span.start % shard.period, span.stop, shard.period)
                if (common := range(max(span.start, start + held.start), min(span.stop, start + held.stop)))
            ]
        return spans

    def locate(self, dim: int, index: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the local row of each global index, and whether this rank holds it. This inverts `positions`."""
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
        """List the shards of a dimension, from the shortest period to the longest, each with this rank's span."""
        shards = [(p, rank) for p, rank in zip(self.layout, self.coordinate) if isinstance(p, Shard) and p.dim == dim]
        return sorted(((shard, shard.span(rank)) for shard, rank in shards), key=lambda pair: pair[0].period)

    def along(self, dim: int, vector: torch.Tensor) -> torch.Tensor:
        """Shape `vector` to broadcast along `dim`."""
        return vector.view([-1] + [1] * (len(self.global_shape) - dim - 1))


@dataclass(frozen=True)
class LocalOp:
    """One call of an op on one rank. `x` is its first argument, and `out` describes its first result."""

    op: Op
    args: dict[str, Any]  # by schema name, with local tensors
    infos: dict[str, Any]  # by schema name: a ShardInfo, or a list of them
    results: list[ShardInfo | None]
    kernel: Callable[..., Any] | None = None  # runs in place of `op`
    index_ranges: IndexRanges = ()

    @property
    def x(self) -> Any:
        return next(iter(self.args.values()))

    @property
    def x_info(self) -> Any:
        return next(iter(self.infos.values()))

    @property
    def out(self) -> ShardInfo:
        return next(info for info in self.results if info)

    def run(self, /, **changes: Any) -> Any:
        """Call the op on the local arguments, with `changes` replacing some of them."""
        return schemas.call(self.op, self.args | changes, self.kernel)


def localized(info: ShardInfo, dim: int, index: torch.Tensor, wraps: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the local rows for a global `index`, and a mask of those that this rank must serve.

    The other rows are valid too, and spread out so that atomics do not collide. An index that is out of range, or
    outside a halo, stays out of range even with a spare row, so that it raises.
    """
    size, own, index = info.global_shape[dim], info.shape[dim], index.long()
    index = torch.where(index < 0, index + size, index) if wraps else index
    local, held = info.locate(dim, index)
    is_wrong = ~held if info.has_window(dim) else (index < 0) | (index >= size)
    return torch.where(held, local, index % own).masked_fill(is_wrong, own + 1), held | is_wrong


def wide(index: torch.Tensor) -> torch.Tensor:
    """Keep local int64 indices in 64 bits, ahead of the arithmetic that makes them global.

    Inductor folds such arithmetic into a loop's own indices, which have 32 bits on a GPU if the shard is small
    enough. It does not fold a bitwise op.
    """
    return index if index.is_cpu else index | 0


def identity_of(reduction: str, dtype: torch.dtype) -> float:
    """Return the value that leaves a reduction unchanged."""
    if reduction not in ("max", "min", "top"):
        return int(reduction.endswith("prod"))
    if dtype == torch.bool:
        return reduction == "min"
    if dtype.is_floating_point:
        return -math.inf if reduction == "max" else math.inf
    return torch.iinfo(dtype).max if reduction == "min" else torch.iinfo(dtype).min
