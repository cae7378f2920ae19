"""`gather` and the scatters, which have an index for each element. `indexing.py` describes their strategies."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from spmd_compiler.local import rows
from spmd_compiler.local.local_op import LocalOp, identity_of, localized
from spmd_compiler.rules.builtin.indexing import (
    INDEXING,
    adding_nearby,
    in_window_of_result,
    is_summable,
    unless_gathering,
)
from spmd_compiler.rules.builtin.preconditions import without_wrapping
from spmd_compiler.rules.factors import Factor, Ring, RowWindow, ShardingOption, TensorSpec, untouched
from spmd_compiler.rules.known import range_of_index
from spmd_compiler.rules.registry import index_range_finder, local
from spmd_compiler.sharding.index_ranges import IndexRange, IndexRanges
from spmd_compiler.sharding.placements import SUM
from spmd_compiler.torch_private import tracing

aten = torch.ops.aten
Tensor = torch.Tensor
SCATTERS = (aten.scatter.src, aten.scatter.value, aten.scatter_add, aten.scatter_reduce.two)


def _shared_dims(specs: Sequence[TensorSpec | float | None], dim: int) -> list[ShardingOption]:
    """Make a factor for each dimension, other than `dim`, in which all the tensors have one size."""
    tensors = [spec for spec in specs if isinstance(spec, TensorSpec)]
    if len({spec.ndim for spec in tensors}) > 1:
        return []
    unequal = [each for each in range(tensors[0].ndim) if len({spec.shape[each] for spec in tensors}) > 1]
    return untouched(tensors, tensors[0].ndim, [dim, *unequal])


@index_range_finder(aten.gather, *SCATTERS)
def indexed_rows(given: dict[str, Any]) -> Iterator[tuple[int, IndexRange | None]]:
    x, dim, index = given["self"], given["dim"], given["index"]
    if x.shape and len(index.shape) == len(x.shape):
        yield dim, range_of_index(index, dim % len(x.shape), x.shape[dim])


@INDEXING.rule(aten.gather)
def gather(
    x: TensorSpec, index: TensorSpec, out: TensorSpec, dim: int, index_ranges: IndexRanges
) -> Iterator[ShardingOption]:
    yield from _shared_dims([x, index, out], dim)
    if x.ndim and index.ndim:
        by_index, by_owner = unless_gathering({index: dim, out: dim}), unless_gathering({x: dim, out: SUM})
        yield from (by_index, by_owner)
        if is_summable(x):
            yield from (Factor({index: dim, out: dim, x: RowWindow(dim, near.rows)}) for _, near in index_ranges)
            yield Ring(by_index, by_owner)


@local(aten.gather)
def gather_from_shard(call: LocalOp) -> Tensor:
    dim = call.args["dim"] % call.x.ndim
    if not call.x_info.is_sharded(dim):
        return call.run()
    index, held = localized(call.x_info, dim, call.args["index"])
    return call.run(index=index) if call.x_info.has_window(dim) else torch.where(held, call.run(index=index), 0)


@INDEXING.rule(*SCATTERS)
def scatter(
    x: TensorSpec,
    index: TensorSpec,
    out: TensorSpec,
    dim: int,
    index_ranges: IndexRanges,
    src: TensorSpec | None = None,
    reduce: str = "",
    include_self: bool = True,
) -> Iterator[ShardingOption]:
    yield from _shared_dims([x, index, src, out], dim)
    if not (x.ndim and index.ndim):
        return
    by_owner = unless_gathering({x: dim, out: dim})
    yield by_owner
    if is_summable(x) and (src is None or src.shape[dim] == index.shape[dim]):
        for _, near in index_ranges:
            yield Factor({x: dim, out: dim, **dict.fromkeys([index, src], RowWindow(dim, near.work))})
        if include_self and reduce != "mean":
            yield Ring(by_owner, Factor({index: dim, src: dim, out: SUM}), updated=x)


@INDEXING.rule(aten.scatter_add)
def scatter_add(
    x: TensorSpec, index: TensorSpec, src: TensorSpec, out: TensorSpec, dim: int, index_ranges: IndexRanges
) -> Iterator[ShardingOption]:
    yield from scatter(x, index, out, dim, index_ranges, src)
    for _, near in index_ranges:
        if is_summable(x) and src.shape[dim] == index.shape[dim]:
            yield from adding_nearby(x, out, dim % x.ndim, near, {index: dim, src: dim})
    if index.ndim and index.shape == src.shape and x.shape[dim] < index.shape[dim]:
        yield unless_gathering({index: dim, src: dim, x: SUM, out: SUM})


@local(*SCATTERS)
def scatter_into_shard(call: LocalOp) -> Tensor:
    x, dim = in_window_of_result(call), call.args["dim"] % call.x.ndim
    if not call.out.is_sharded(dim):
        return call.run()
    if not call.args["index"].numel():
        return x.clone()
    index, held = localized(call.out, dim, call.args["index"])
    if call.op is aten.scatter_add.default and index.shape == call.args["src"].shape and is_summable(call.out):
        return call.run(self=x, index=index, src=call.args["src"].masked_fill(~held, 0))
    # Values for other ranks' rows go to a spare row, which is then dropped.
    size = x.shape[dim]
    return call.run(self=rows.pad(x, dim, 0, 1), index=index.masked_fill(~held, size)).narrow(dim, 0, size)


@INDEXING.expansion(aten.scatter_reduce.two)
def reduce_in_parts(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True) -> Any:
    """Rewrite a mean, or a reduction without `x`, as scatters that can take their values one ring step at a time."""
    if (include_self and reduce != "mean") or not (x.is_floating_point() and is_summable(x)):
        return NotImplemented
    start = x if include_self else x.scatter(dim, index, identity_of(reduce.removeprefix("a"), x.dtype))
    if reduce != "mean":
        return start.scatter_reduce(dim, index, src, reduce)
    counts = torch.full_like(x, include_self, dtype=torch.int64).scatter_add(dim, index, torch.ones_like(index).long())
    return start.scatter_add(dim, index, src) / counts.clamp_min(1)


@INDEXING.composite(aten.one_hot)
def one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    """Look each class up, so that one out of range raises. When traced, torch's own gives it a row of zeros."""
    if num_classes > 0 and x.dtype == torch.int64:
        x = torch.arange(num_classes, device=x.device)[without_wrapping(x, num_classes).unsqueeze(-1)].squeeze(-1)
    return tracing.torch_composite(aten.one_hot.default, x, num_classes)
