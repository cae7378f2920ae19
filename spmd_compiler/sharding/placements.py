"""How a tensor is distributed along one mesh axis (a placement), and over all axes (a layout)."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, pairwise

import torch

Bounds = tuple[int, ...]
Rows = tuple[range, ...]
"""Indices along one dimension, in order. An index outside the dimension stands for padding."""


@dataclass(frozen=True)
class TensorType:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Replicate:
    """Every rank holds a full copy of the tensor."""

    def __str__(self) -> str:
        return "Replicate"


@dataclass(frozen=True)
class Partial:
    """Every rank holds a partial result, and the tensor is their reduction.

    `op` is "sum", "max", "min", "prod", "complex_prod" (which no backend can reduce), "first" (take the first rank's),
    "moments" (stacked counts, means and variances) or "top" (the best candidates of a `topk`).
    """

    op: str = "sum"

    def __str__(self) -> str:
        return f"Partial({self.op})"


@dataclass(frozen=True)
class Shard:
    """Rank r holds each index i of `dim` with bounds[r] <= i % period < bounds[r + 1].

    The dimension has `repeats` periods. It has several after a view has merged outer dimensions into the sharded one.
    """

    dim: int
    bounds: Bounds
    repeats: int = 1

    @property
    def period(self) -> int:
        return self.bounds[-1]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in pairwise(self.bounds))

    def span(self, rank: int) -> range:
        return range(self.bounds[rank], self.bounds[rank + 1])

    def __str__(self) -> str:
        return f"Shard({self.dim})" if self.repeats == 1 else f"Shard({self.dim}, x{self.repeats})"


@dataclass(frozen=True)
class WideShard(Shard):
    """Rank r holds `spans[r]` of each period: its shard, and beside it copies of rows that other ranks own.

    A rank computes those rows itself, so that a later op needs no halo exchange. Local code treats it as any shard.
    """

    spans: tuple[range, ...] = field(kw_only=True)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self.spans))

    def span(self, rank: int) -> range:
        return self.spans[rank]

    def __str__(self) -> str:
        return f"Wide{super().__str__()}"


@dataclass(frozen=True)
class Halo:
    """Rank r holds copies of `rows[r]` of `dim`: the rows that its part of an op such as a convolution reads."""

    dim: int
    rows: tuple[Rows, ...]
    fill: float = 0

    def __str__(self) -> str:
        return f"Halo({self.dim})"


@dataclass(frozen=True)
class Overlap:
    """Rank r holds partial results that are to be added into `rows[r]` of `dim`. This is the adjoint of `Halo`.

    If ranks have repeated each other's work, nothing is to be added: each has all terms of its rows in `complete`.
    """

    dim: int
    rows: tuple[Rows, ...]
    complete: Shard | None = None

    @cached_property
    def shares_rows(self) -> bool:
        """Whether some row may get more than one term."""
        if self.complete:
            return any(Overlap(self.dim, (spans,)).shares_rows for spans in self.rows)
        ends = sorted(sorted((span[0], span[-1])) for spans in self.rows for span in spans if span)
        return any(last >= first for (_, last), (first, _) in pairwise(ends))

    def __str__(self) -> str:
        return f"Overlap({self.dim})"


RowPlacement = Shard | Halo | Overlap  # those in which a rank holds only some rows of a dimension
Placement = Replicate | Partial | RowPlacement
Layout = tuple[Placement, ...]

REPLICATE = Replicate()
SUM = Partial("sum")


def chunk_bounds(size: int, ranks: int) -> Bounds:
    """Return the shard bounds of `torch.chunk` and DTensor, which a graph's inputs and outputs have."""
    step = -(-size // ranks)
    return tuple(min(rank * step, size) for rank in range(ranks + 1))


def even_bounds(size: int, ranks: int) -> Bounds:
    """Return bounds of shards that differ by one row at most. Unlike chunks, those of two resolutions line up."""
    return tuple(-(-rank * size // ranks) for rank in range(ranks + 1))


def own_shard(shard: Shard) -> Shard:
    """Return the shard without the rows that other ranks own."""
    return Shard(shard.dim, shard.bounds, shard.repeats)


def widened(shard: Shard, spans: tuple[range, ...]) -> Shard:
    """Return the placement in which ranks own what they own in `shard`, and hold `spans`."""
    own = own_shard(shard)
    is_own = all(span == own.span(rank) for rank, span in enumerate(spans))
    return own if is_own else WideShard(shard.dim, shard.bounds, shard.repeats, spans=spans)


def extents(placement: Shard | Halo, period: int) -> tuple[range, ...]:
    """Return, for each rank, the range from the first row that it holds to the last, without padding."""
    if isinstance(placement, Shard):
        return tuple(map(placement.span, range(len(placement.bounds) - 1)))
    ends = ([row for span in rows if span for row in (span[0], span[-1])] for rows in placement.rows)
    return tuple(range(max(min(each), 0), min(max(each) + 1, period)) if each else range(0) for each in ends)


def replicated(axes: int) -> Layout:
    return (REPLICATE,) * axes


def reduced_layout(layout: Layout) -> Layout:
    """Return the layout once every pending reduction is done."""
    return tuple(placement if isinstance(placement, Shard) else REPLICATE for placement in layout)


def holds_partial_results(layout: Layout) -> bool:
    """Return whether the ranks hold partial results that are still to be added or multiplied."""
    return any(each.shares_rows if isinstance(each, Overlap) else each in (SUM, Partial("prod")) for each in layout)


def is_half(dtype: torch.dtype) -> bool:
    """Return whether the dtype is a float that is narrower than float32."""
    return dtype.is_floating_point and dtype.itemsize < 4


def held_dtype(dtype: torch.dtype, layout: Layout) -> torch.dtype:
    """Return the dtype of a rank's part. Partial results are float32 at least, so that only their total is rounded."""
    return torch.float32 if is_half(dtype) and holds_partial_results(layout) else dtype


def split_dims(layout: Layout) -> list[int]:
    return [placement.dim for placement in layout if isinstance(placement, Shard)]


def with_placement(layout: Layout, axis: int, placement: Placement) -> Layout:
    return (*layout[:axis], placement, *layout[axis + 1 :])


def row_count(rows: Rows) -> int:
    return sum(map(len, rows))


def local_shape(shape: tuple[int, ...], layout: Layout, coordinate: tuple[int, ...]) -> tuple[int, ...]:
    local = list(shape)
    for placement, rank in zip(layout, coordinate):
        if isinstance(placement, Shard):
            local[placement.dim] = local[placement.dim] * len(placement.span(rank)) // max(placement.period, 1)
        elif isinstance(placement, Halo | Overlap):
            local[placement.dim] = row_count(placement.rows[rank])
    return tuple(local)


def largest_shape(shape: tuple[int, ...], layout: Layout) -> tuple[int, ...]:
    """Return the local shape on the rank that holds the most."""

    def fullest(placement: Placement) -> int:
        if not isinstance(placement, RowPlacement):
            return 0
        sizes = placement.sizes if isinstance(placement, Shard) else tuple(map(row_count, placement.rows))
        return sizes.index(max(sizes))

    return local_shape(shape, layout, tuple(map(fullest, layout)))


def is_coherent(layout: Layout) -> bool:
    """Return whether the axes' placements can hold at once.

    Partial results must have one reduction. Two axes may shard one dimension only if the periods nest, as when a view
    has merged a sharded height and a sharded width.
    """
    for one, other in combinations(layout, 2):
        if isinstance(one, Partial) and isinstance(other, Partial) and one.op != other.op:
            return False
        if isinstance(one, RowPlacement) and isinstance(other, RowPlacement) and one.dim == other.dim:
            if not (isinstance(one, Shard) and isinstance(other, Shard)):
                return False
            coarse, fine = (one, other) if one.period > other.period else (other, one)
            edges = (edge for span in extents(coarse, coarse.period) for edge in (span.start, span.stop))
            if coarse.period == fine.period or any(edge % fine.period for edge in edges):
                return False
    return True


def local_view(shard: Shard, others: Layout, coordinate: tuple[int, ...]) -> Shard:
    """Express `shard` in the local indices of a tensor that the placements in `others` have already sharded."""
    local = shard
    for other, rank in zip(others, coordinate):
        if isinstance(other, Shard) and other.dim == shard.dim:
            held = len(other.span(rank))
            if other.period < shard.period:
                local = scaled(local, held, other.period)
            else:
                local = replace(local, repeats=local.repeats * held // other.period)
    return local


def scaled(shard: Shard, numerator: int, denominator: int = 1) -> Shard:
    """Multiply the indices within a period by a fraction."""
    shard = replace(shard, bounds=tuple(bound * numerator // denominator for bound in shard.bounds))
    if not isinstance(shard, WideShard):
        return shard
    spans = (range(x.start * numerator // denominator, x.stop * numerator // denominator) for x in shard.spans)
    return replace(shard, spans=tuple(spans))


def describe(layout: Layout) -> str:
    return ", ".join(map(str, layout))
