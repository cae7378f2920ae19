"""Ops whose indices are data. There are three ways to index along a sharded dimension without gathering it:

- if the indices are known to name nearby rows, a halo serves them;
- if they are few, each rank serves those that name its own rows, and the results are summed;
- otherwise shards go round a ring: those of the tensor for a read, and those of the values for a write.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from spmd_compiler.local import rows, storage_types
from spmd_compiler.local.local_op import LocalOp, ShardInfo, localized
from spmd_compiler.local.storage_types import widen
from spmd_compiler.rules.builtin.preconditions import without_wrapping
from spmd_compiler.rules.factors import (
    Factor,
    Ring,
    Roles,
    RowWindow,
    ShardingOption,
    TensorSpec,
    broadcast_roles,
    untouched,
)
from spmd_compiler.rules.known import range_of_index
from spmd_compiler.rules.registry import Cost, Family, index_range_finder, local
from spmd_compiler.sharding.exchange import shift
from spmd_compiler.sharding.index_ranges import IndexRange, IndexRanges
from spmd_compiler.sharding.placements import SUM
from spmd_compiler.torch_private import schemas

aten = torch.ops.aten
INDEXING = Family("indexing", Cost.REDUCTION)
Tensor = torch.Tensor
READS, WRITES = (aten.index.Tensor, aten._unsafe_index.Tensor), (aten.index_put.default, aten._unsafe_index_put)


def unless_gathering(roles: Roles) -> Factor:
    """Make a factor that is used only if it needs no operand gathered."""
    return Factor(roles, may_gather=False)


def is_summable(x: TensorSpec | ShardInfo | Tensor) -> bool:
    """Return whether the dtype has the arithmetic to add up the ranks' partial results."""
    return x.dtype not in storage_types.WIDER


def adding_nearby(x: TensorSpec, out: TensorSpec, dim: int, near: IndexRange, of_work: Roles) -> Iterator[Factor]:
    """Yield the factor under which a rank adds its own values into a window, starting from its share of `x`.

    The owner of a row that any NaN may name would otherwise have to fetch all values.
    """
    if near.for_nan and x.dtype != torch.bool:
        share, touched = (functools.partial(each, x.shape[dim]) for each in (near.share, near.rows_and_share))
        yield unless_gathering({**of_work, x: RowWindow(dim, share), out: RowWindow(dim, touched)})


def in_window_of_result(call: LocalOp) -> Tensor:
    """Return the first operand in the rows of the result, with zeros for those of other ranks."""
    x = call.x
    for dim, size in enumerate(call.out.shape):
        if x.shape[dim] != size:  # in a ring on another axis, it has those rows from the second step on
            start = call.x_info.start(dim) if x.shape[dim] else 0
            x = rows.read_rows(x, dim, tuple(shift(span, -start) for span in call.out.rows(dim)))
    return x


@index_range_finder(*READS, *WRITES, aten.embedding)
def indexed_rows(given: dict[str, Any]) -> Iterator[tuple[tuple[int, int], IndexRange | None]]:
    """Yield an index range for each indexed dimension and each dimension of its index, the latter counted from -1."""
    x, indices = (given["weight"], [given["indices"]]) if "weight" in given else (given["self"], given["indices"])
    if any(index and index.dtype in (torch.bool, torch.uint8) for index in indices):
        return
    for source, index in enumerate(indices):
        if index:
            for dim in range(len(index.shape)):
                yield (source, dim - len(index.shape)), range_of_index(index, dim, x.shape[source])


def _first_index_dim(used: Sequence[int]) -> int:
    """Return where the indices' dimensions start in the result: in place if the indexed ones adjoin, else at 0."""
    return min(used) if max(used) - min(used) + 1 == len(used) else 0


def _index_dims(
    x: TensorSpec, indices: Sequence[TensorSpec | None]
) -> tuple[TensorSpec, list[tuple[int | None, Roles]]] | None:
    """Describe `x[indices]`, or return None for a mask.

    Each of its dimensions comes with the dimension of `x` that it keeps, or else with None and the indices' roles.
    """
    used = {dim: spec for dim, spec in enumerate(indices) if spec}
    if not used or any(spec.dtype in (torch.bool, torch.uint8) for spec in used.values()):
        return None
    block = TensorSpec(-1, tuple(torch.broadcast_shapes(*(spec.shape for spec in used.values()))), x.dtype)
    dims: list[tuple[int | None, Roles]] = [(dim, {}) for dim in range(x.ndim) if dim not in used]
    shape = [x.shape[dim] for dim in range(x.ndim) if dim not in used]
    at = _first_index_dim(list(used))
    dims[at:at] = [(None, broadcast_roles(block, dim, list(used.values()))) for dim in range(block.ndim)]
    shape[at:at] = block.shape
    return TensorSpec(-1, tuple(shape), x.dtype), dims


def _near(
    index_ranges: IndexRanges, indices: Sequence[TensorSpec | None], source: int, of_indices: Roles
) -> IndexRange | None:
    """Look up the index range into dimension `source`, along the index's dimension that `of_indices` shards."""
    return dict(index_ranges).get((source, of_indices.get(indices[source])))


@INDEXING.rule(*READS)
def index(
    x: TensorSpec, indices: Sequence[TensorSpec | None], out: TensorSpec, index_ranges: IndexRanges
) -> Iterator[ShardingOption]:
    _, dims = _index_dims(x, indices) or (None, [])
    indexed = [source for source, spec in enumerate(indices) if spec and dims and is_summable(x)]
    owners = {source: unless_gathering({x: source, out: SUM}) for source in indexed}
    for dim, (kept, of_indices) in enumerate(dims):
        if kept is not None:
            yield unless_gathering({out: dim, x: kept})
            continue
        by_result = unless_gathering({out: dim, **of_indices})
        yield by_result
        for source in indexed:
            if near := _near(index_ranges, indices, source, of_indices):
                yield unless_gathering({out: dim, **of_indices, x: RowWindow(source, near.rows)})
            if out.shape[dim] > 1:
                yield Ring(by_result, owners[source])
    yield from owners.values()


def _local_indices(info: ShardInfo, indices: Sequence[Any], wraps: bool = True) -> tuple[list[Any], Tensor | None]:
    """Translate the indices into this rank's shard. If some may name other ranks' rows, also mask those that do not."""
    found, masks = list(indices), []
    for dim, index in enumerate(indices):
        if index is not None and info.is_sharded(dim):
            found[dim], held = localized(info, dim, index, wraps)
            if not info.has_window(dim):
                masks.append(held.to(info.device))
    return found, functools.reduce(torch.logical_and, masks) if masks else None


def _like_selection(held: Tensor, x: Tensor, indices: Sequence[Any]) -> Tensor:
    """Shape a mask of the indices to broadcast with `x[indices]`."""
    used = [dim for dim, index in enumerate(indices) if index is not None]
    return held[(..., *[None] * (x.ndim - len(used) - _first_index_dim(used)))]


@local(*READS)
def read_from_shard(call: LocalOp) -> Tensor:
    indices, held = _local_indices(call.x_info, call.args["indices"])
    result = call.run(indices=indices)
    return result if held is None else result.masked_fill(~_like_selection(held, call.x, indices), 0)


@INDEXING.rule(*WRITES)
def index_put(
    x: TensorSpec,
    indices: Sequence[TensorSpec | None],
    values: TensorSpec,
    out: TensorSpec,
    accumulate: bool,
    index_ranges: IndexRanges,
) -> Iterator[ShardingOption]:
    selected, dims = _index_dims(x, indices) or (x, [])
    indexed = [source for source, spec in enumerate(indices) if spec and dims and is_summable(x)]
    owners = {source: unless_gathering({x: source, out: source}) for source in indexed}
    for dim, (kept, of_indices) in enumerate(dims):
        of_values = broadcast_roles(selected, dim, [values])
        if kept is not None:
            yield unless_gathering({x: kept, out: kept, **of_values})
            continue
        if accumulate:
            yield unless_gathering({**of_indices, **of_values, x: SUM, out: SUM})
        for source in indexed:
            if near := _near(index_ranges, indices, source, of_indices):
                windows = {spec: RowWindow(at, near.work) for spec, at in (of_indices | of_values).items()}  # type: ignore[arg-type]
                yield unless_gathering({x: source, out: source, **windows})
                if accumulate:
                    yield from adding_nearby(x, out, source, near, of_indices | of_values)
            yield Ring(owners[source], Factor({**of_indices, **of_values, out: SUM}), updated=x)
    yield from owners.values()


@local(*WRITES)
def write_into_shard(call: LocalOp) -> Tensor:
    x, given, values = in_window_of_result(call), call.args["indices"], call.args["values"]
    if any(index is not None and not index.numel() for index in given):
        return x.clone()
    indices, held = _local_indices(call.out, given)
    if held is None:
        return call.run(self=x, indices=indices)
    if call.args["accumulate"]:
        terms = torch.where(_like_selection(held, x, given), values.to(x.device), x.new_zeros([], dtype=values.dtype))
        return call.run(self=x, indices=indices, values=terms)
    # Values for other ranks' rows go to a spare row, which is then dropped.
    dim = next(dim for dim, index in enumerate(given) if index is not None and call.out.is_sharded(dim))
    indices[dim] = torch.where(held, indices[dim].to(x.device), x.shape[dim])
    return call.run(self=rows.pad(x, dim, 0, 1), indices=indices).narrow(dim, 0, x.shape[dim])


@INDEXING.rewrite(aten.index_put.default)
def put_by_mask(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """Rewrite `x[mask] = scalar` as a pointwise op."""
    *skipped, mask = indices
    if any(each is not None for each in skipped) or mask is None or mask.dtype != torch.bool or values.numel() != 1:
        return NotImplemented
    value = values.reshape([]).to(x.device)
    mask = mask.view(*mask.shape, *[1] * (x.ndim - len(skipped) - mask.ndim))
    return torch.where(mask, x + value if accumulate else value, x)


@INDEXING.rewrite(aten.index_select)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if not x.ndim:
        return NotImplemented
    return aten.index(x, [None] * (dim % x.ndim) + [without_wrapping(index.reshape(-1), x.shape[dim])])


def _write_rows(op: schemas.Op, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    index = without_wrapping(index, x.shape[dim] if x.ndim else 1)
    return schemas.torch_decomposition(op)(x, dim, index, *args, **kwargs)


for _op in (aten.index_add.default, aten.index_copy.default):
    INDEXING.rewrite(_op)(functools.partial(_write_rows, _op))


@INDEXING.rule(aten.embedding)
def embedding(
    weight: TensorSpec, indices: TensorSpec, out: TensorSpec, index_ranges: IndexRanges
) -> Iterator[ShardingOption]:
    return index(weight, [indices], out, index_ranges)


@local(aten.embedding)
def embed_from_shard(call: LocalOp) -> Tensor:
    (indices,), held = _local_indices(call.x_info, [call.args["indices"]], wraps=False)
    result = call.run(indices=indices)
    return result if held is None else result.masked_fill(~held[..., None], 0)


@INDEXING.rewrite(aten.embedding_dense_backward)
def embedding_backward(grad: Tensor, indices: Tensor, count: int, padding: int, scale_by_frequency: bool) -> Tensor:
    if scale_by_frequency:
        return NotImplemented
    terms = widen(grad).masked_fill((indices == padding).unsqueeze(-1), 0)
    return terms.new_zeros(count, grad.shape[-1]).index_put([indices], terms, accumulate=True).to(grad.dtype)


@INDEXING.rule(aten.bucketize.Tensor)
def bucketize(x: TensorSpec, out: TensorSpec) -> list[ShardingOption]:
    return untouched([x, out], x.ndim)
