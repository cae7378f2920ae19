"""Local operations on the rows of one dimension: slicing, concatenating, adding, and packing into message buffers."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from spmd_compiler.local.memory_order import channels_last, dim_order, inverse, permuted
from spmd_compiler.sharding.exchange import shift, split_by_owner
from spmd_compiler.sharding.placements import Halo, Rows, Shard


def resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def take(x: torch.Tensor, dim: int, span: range) -> torch.Tensor:
    if span == range(x.shape[dim]):
        return x
    if span.step < 0 and len(span) > 1:
        if x.dtype == torch.complex32 or (x.is_floating_point() and x.itemsize == 1):  # `flip` lacks these types
            return x.index_select(dim, torch.arange(span.start, span.stop, span.step, device=x.device))
        return take(x, dim, span[::-1]).flip(dim)
    return torch.ops.aten.slice(x, dim, span[0], span[-1] + 1, abs(span.step)) if span else x.narrow(dim, 0, 0)


def pad(x: torch.Tensor, dim: int, before: int, after: int, fill: float = 0) -> torch.Tensor:
    return F.pad(x, [0, 0] * (x.ndim - dim - 1) + [before, after], value=fill) if before or after else x


def join(
    parts: Sequence[torch.Tensor | int],
    like: torch.Tensor,
    dim: int,
    fill: float = 0,
    wanted: Sequence[int] | None = None,
) -> torch.Tensor:
    """Concatenate tensors, and runs of `fill` given by their lengths.

    The result is channels-last if `like` is, or if that is the `wanted` order in memory.
    """
    pieces = [like.new_full(resized(like.shape, dim, p), fill) if isinstance(p, int) else p for p in parts]
    pieces = [piece for piece in pieces if piece.shape[dim]]
    if not pieces:
        return like.new_empty(resized(like.shape, dim, 0))
    if len(pieces) == 1:
        return pieces[0]
    order = channels_last(like.ndim)
    if like.ndim in (4, 5) and order in (dim_order(like), wanted):
        # With 4 or 5 dimensions, Inductor guesses the result's order from the strides of thin pieces.
        joined = torch.cat([permuted(piece, order)[None, None] for piece in pieces], order.index(dim) + 2)
        return permuted(joined.squeeze((0, 1)), inverse(order))
    return torch.cat(pieces, dim)


def join_in_loops(parts: Sequence[torch.Tensor | int], like: torch.Tensor, dim: int, fill: float = 0) -> torch.Tensor:
    """Like `join`, but by ops that Inductor fuses into their readers. On a CPU it stores every concatenation."""
    sizes = [part if isinstance(part, int) else part.shape[dim] for part in parts]
    starts, size = [0, *itertools.accumulate(sizes)], sum(sizes)
    tensors = [(at, x) for at, x in zip(starts, parts) if not isinstance(x, int) and x.shape[dim]]
    if not (tensors and like.is_cpu and like.numel()):
        return join(parts, like, dim, fill)
    (start, joined), *others = sorted(tensors, key=lambda pair: -pair[1].shape[dim])
    joined = pad(joined, dim, start, size - start - joined.shape[dim], fill)
    for start, part in others:
        row, stop = (
            torch.arange(size, device=like.device).view(-1, *[1] * (like.ndim - dim - 1)),
            start + part.shape[dim],
        )
        spread = part if part.shape[dim] == 1 else pad(part, dim, start, size - stop)  # one row needs no mask to load
        joined = torch.where((row < start) | (row >= stop), joined, spread)
    return joined


def read_rows(x: torch.Tensor, dim: int, rows: Rows, fill: float = 0) -> torch.Tensor:
    """Read `rows` of a dimension that is not sharded. Rows outside it are `fill`."""
    pieces = split_by_owner(rows, (0, x.shape[dim]))
    if len(rows) == 1 and rows[0].step == 1 and rows[0].start <= 0 < x.shape[dim] <= rows[0].stop:
        return pad(x, dim, -rows[0].start, rows[0].stop - x.shape[dim], fill)
    return join([len(p.rows) if p.owner is None else take(x, dim, p.rows) for p in pieces], x, dim, fill)


def put_at(x: torch.Tensor, dim: int, start: int, part: torch.Tensor) -> torch.Tensor:
    """Return `x` with `part` written from row `start` on. Inductor does this in place, and touches no other row."""
    index = torch.arange(start, start + part.shape[dim], device=x.device)
    return torch.ops.aten.index_put(x, [*[None] * dim, index], part)


def add_at(x: torch.Tensor, dim: int, start: int, term: torch.Tensor) -> torch.Tensor:
    return put_at(x, dim, start, take(x, dim, range(start, start + term.shape[dim])) + term)


def add_all_at(x: torch.Tensor, dim: int, terms: Sequence[tuple[int, torch.Tensor]]) -> torch.Tensor:
    """Apply `add_at` for each start and term. On a GPU, two disjoint terms of one size take one kernel."""
    if x.is_cuda and len(terms) == 2:
        (start, first), (other, second) = terms
        if (size := first.shape[dim]) == second.shape[dim] <= other - start:
            # Only with an affine index does Inductor see that each element is read where it is written.
            sides, within = (torch.arange(count, device=x.device) for count in (2, size))
            index = [*[None] * dim, (start + (other - start) * sides[:, None] + within).flatten()]
            total = torch.ops.aten.index(x, index) + join([first, second], x, dim)
            return torch.ops.aten.index_put(x, index, total)
    for start, term in terms:
        x = add_at(x, dim, start, term)
    return x


def add_rows(
    terms: Sequence[tuple[range, torch.Tensor]],
    like: torch.Tensor,
    dim: int,
    size: int,
    wanted: Sequence[int] | None = None,
    in_loops: bool = False,
) -> torch.Tensor:
    """Make a tensor of `size` rows that is the sum of the terms, each in its span."""
    dense: list[tuple[range, torch.Tensor]] = []
    for span, term in sorted(terms, key=lambda pair: -len(pair[0])):
        if span.step < 0:
            span, term = span[::-1], term.flip(dim)
        if span.step > 1 and len(span) > 1:
            zeros = like.new_zeros(resized(like.shape, dim, size))
            span, term = range(size), torch.slice_scatter(zeros, term, dim, span[0], span[-1] + 1, span.step)
        dense.append((range(span[0], span[-1] + 1), term))
    # Sum each interval separately. Padded terms would put a mask in every loop that reads the sum, which slows a CPU.
    edges = sorted({0, size, *(edge for span, _ in dense for edge in (span.start, span.stop))})
    parts: list[torch.Tensor | int] = []
    for start, stop in itertools.pairwise(edges):
        covering = [take(term, dim, shift(range(start, stop), -span.start)) for span, term in dense if start in span]
        parts.append(sum(covering[1:], covering[0]) if covering else stop - start)
    return join_in_loops(parts, like, dim) if in_loops else join(parts, like, dim, wanted=wanted)


def write_rows(x: torch.Tensor, dim: int, rows: Rows, size: int) -> torch.Tensor:
    """Add the rows of `x` into `rows` of a new dimension of `size`. This is the adjoint of `read_rows`."""
    if len(rows) == 1 and rows[0].step == 1 and 0 <= rows[0].start < rows[0].stop <= size:
        return pad(x, dim, rows[0].start, size - rows[0].stop)  # which Inductor fuses, unlike a concatenation
    pieces = split_by_owner(rows, (0, size))
    parts = split(x, dim, [len(piece.rows) for piece in pieces])
    return add_rows([(p.rows, part) for p, part in zip(pieces, parts) if p.owner is not None], x, dim, size)


def split(x: torch.Tensor, dim: int, sizes: Sequence[int]) -> list[torch.Tensor]:
    parts, start = [], 0
    for size in sizes:
        parts.append(take(x, dim, range(start, start + size)))
        start += size
    return parts


def unfold_periods(x: torch.Tensor, shard: Shard, period: int) -> torch.Tensor:
    """Give the periods of a shard's dimension a dimension of their own, just before it."""
    return x.reshape(*x.shape[: shard.dim], shard.repeats, period, *x.shape[shard.dim + 1 :])


def take_shard(x: torch.Tensor, shard: Shard, rank: int) -> torch.Tensor:
    if shard.repeats == 1:
        return take(x, shard.dim, shard.span(rank))
    unfolded = unfold_periods(x, shard, shard.period)
    return take(unfolded, shard.dim + 1, shard.span(rank)).flatten(shard.dim, shard.dim + 1)


def cut(x: torch.Tensor, held: Shard | Halo, wanted: Shard | Halo, rank: int) -> torch.Tensor:
    """Take the rank's `wanted` rows from one run of `held` rows that has them all, apart from padding."""
    (span,) = held.rows[rank] if isinstance(held, Halo) else (held.span(rank),)
    if isinstance(wanted, Halo):
        return read_rows(x, held.dim, tuple(shift(each, -span.start) for each in wanted.rows[rank]), wanted.fill)
    taken = shift(wanted.span(rank), -span.start)
    if wanted.repeats == 1:
        return take(x, held.dim, taken)
    return take(unfold_periods(x, wanted, len(span)), held.dim + 1, taken).flatten(held.dim, held.dim + 1)


def join_shards(parts: Sequence[torch.Tensor], shard: Shard) -> torch.Tensor:
    if shard.repeats == 1:
        return join(parts, parts[0], shard.dim)
    unfolded = [unfold_periods(part, shard, size) for part, size in zip(parts, shard.sizes)]
    return join(unfolded, unfolded[0], shard.dim + 1).flatten(shard.dim, shard.dim + 1)


def pack(parts: Sequence[torch.Tensor], order: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """Flatten `parts` into one buffer, each in the memory order `order`, so that channels-last needs no transpose."""
    flat = [permuted(part, order).flatten() for part in parts if part.numel()]
    return join(flat, flat[0], 0) if flat else like.new_empty(0)


def unpack(buffer: torch.Tensor, shapes: Sequence[Sequence[int]], order: Sequence[int]) -> list[torch.Tensor]:
    flat = split(buffer, 0, [math.prod(shape) for shape in shapes])
    return [permuted(part.view([shape[dim] for dim in order]), inverse(order)) for part, shape in zip(flat, shapes)]
