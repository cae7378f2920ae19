"""Interpolation and adaptive pooling. Both are separable: a banded matrix along each dimension in turn."""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from spmd_compiler.local import bands, nearest, own_ops
from spmd_compiler.local.local_op import LocalOp
from spmd_compiler.local.memory_order import dim_order, inverse, permuted
from spmd_compiler.local.storage_types import widen
from spmd_compiler.rules.factors import Factor, RowWindow, ShardingOption, TensorSpec, untouched
from spmd_compiler.rules.registry import REGISTRY, Cost, Family, local
from spmd_compiler.torch_private import schemas
from spmd_compiler.torch_private.schemas import Op

aten = torch.ops.aten
RESAMPLING = Family("resampling", Cost.RESAMPLING)
Tensor = torch.Tensor
UPSAMPLINGS = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa
"""


@own_ops.define(
    "resample(Tensor x, int dim, str kind, int size, int count, bool adjoint, bool align_corners=False, "
    "float? scale=None, int[] around=[]) -> Tensor"
)
def resample(x: Tensor, dim: int, kind: str, size: int, count: int, adjoint: bool, *_: Any) -> Tensor:
    rows = count * bands.adaptive_taps(size, count) if kind == bands.ADAPTIVE_WINDOWS else count
    return own_ops.empty_resized(x, dim, size if adjoint else rows)


def _band(
    dtype: torch.dtype,
    kind: str,
    size: int,
    count: int,
    adjoint: bool,
    align_corners: bool,
    scale: float | None,
    around: Sequence[int],
) -> bands.Band:
    band = bands.band(kind, size, count, align_corners, scale, dtype == torch.float64, tuple(around))
    return band.transposed() if adjoint else band


@RESAMPLING.rule(resample)
def resample_rule(
    x: TensorSpec,
    out: TensorSpec,
    dim: int,
    kind: str,
    size: int,
    count: int,
    adjoint: bool,
    align_corners: bool,
    scale: float | None,
    around: Sequence[int],
) -> Iterator[ShardingOption]:
    band = _band(x.dtype, kind, size, count, adjoint, align_corners, scale, around)
    # Either fetch the rows that a rank's outputs read, or send what its inputs add. The cheaper one wins.
    yield Factor({x: RowWindow(dim, band.columns_read), out: dim})
    yield Factor({x: dim, out: RowWindow(dim, band.transposed().columns_read)})
    yield from untouched([x, out], x.ndim, [dim])


@local(resample)
def resample_shard(call: LocalOp) -> Tensor:
    x, dim, *description = call.args.values()
    if not x.numel() or 0 in call.out.shape:
        return x.new_zeros(call.out.shape)
    index, weight = _band(x.dtype, *description).taps(call.out.rows(dim)[0], call.x_info.rows(dim)[0])
    order = dim_order(x)  # Inductor lays out the sum in the order of its dimensions
    x, dim = permuted(x, order), order.index(dim)
    taps = aten._unsafe_index(x, [None] * dim + [torch.tensor(index.tolist(), device=x.device)])
    if (weight != 1).any():
        weights = torch.tensor(weight.tolist(), dtype=x.dtype, device=x.device)
        weights = weights.view(*weight.shape, *[1] * (x.ndim - dim - 1))
        # A filler tap must add nothing, even where x is infinite.
        taps = torch.where(weights.isnan(), 0, taps * weights) if np.isnan(weight).any() else taps * weights
    result = taps.squeeze(dim + 1) if index.shape[1] == 1 else taps.sum(dim + 1, dtype=x.dtype)
    return permuted(result, inverse(order))


@own_ops.define("resample_bytes(Tensor x, int dim, str kind, int count, bool align_corners, float? scale) -> Tensor")
def resample_bytes(x: Tensor, dim: int, kind: str, count: int, *_: Any) -> Tensor:
    return own_ops.empty_resized(x, dim, count)


def _resample_bytes(x: Tensor, dim: int, kind: str, count: int, align_corners: bool, scale: float | None) -> Tensor:
    """Resize one dimension of a uint8 image with ATen's fixed-point kernel. Its decomposition rounds differently."""
    result = own_ops.empty_resized(x, dim, count)
    # The kernel misreads some strides of dimensions with one row, and one column of more than four channels.
    x = x.flatten().view(x.shape if x.shape[3] > 1 else (x.shape[0] * x.shape[1], 1, *x.shape[2:]))
    scales = (scale, None) if dim == 2 else (None, scale)
    return result.copy_(getattr(aten, kind).default(x, result.shape[2:], align_corners, *scales).view(result.shape))


own_ops.implement(resample_bytes, _resample_bytes)


@RESAMPLING.rule(resample_bytes)
def resample_bytes_rule(x: TensorSpec, out: TensorSpec, dim: int) -> list[ShardingOption]:
    return untouched([x, out], x.ndim, [dim])


def _separably(
    x: Tensor, kind: str, sizes: Sequence[int], counts: Sequence[int], adjoint: bool, *options: Sequence[Any]
) -> Tensor:
    """Resample the last dimensions one by one. Each of `options` has one further argument of `resample` for each."""
    result = widen(x)
    for dim, size, count, *rest in zip(range(x.ndim - len(counts), x.ndim), sizes[-len(counts) :], counts, *options):
        # At the same size, the cubic kernel still reads a row's neighbours, so NaN spreads.
        if size != count or any(rest[1:2]) or kind == "upsample_bicubic2d":
            result = resample(result, dim, kind, int(size), int(count), adjoint, *rest)
    return x.clone() if result is x else result.to(x.dtype)


def _keeps(sizes: Sequence[int], counts: Sequence[int]) -> bool:
    return any(size == int(count) for size, count in zip(sizes, counts))


def _upsample(op: Op, kind: str, *args: Any, **kwargs: Any) -> Tensor:
    given = schemas.bind(op, args, kwargs)
    x, counts = args[0], given["output_size"]
    scales = [value for name, value in given.items() if name.startswith("scale")]
    corners = [given.get("align_corners", False)] * len(counts)
    sizes, adjoint = [int(size) for size in given.get("input_size", x.shape)[2:]], "input_size" in given
    if "nearest" not in kind:
        if adjoint and not kind.endswith("_aa") and sizes == [*map(int, counts)]:
            return x.clone()  # as ATen's backward does, whatever the scales have done in its forward
        if adjoint and kind.endswith("_aa") and not corners[0]:
            # ATen's forward skips a dimension that keeps its size, but its backward follows the scale there.
            spare = [int(size == count and bool(scale)) for size, count, scale in zip(sizes, counts, scales)]
            x, counts = torch.constant_pad_nd(x, [0, spare[1], 0, spare[0]]), [*map(operator.add, counts, spare)]
        if x.is_floating_point():
            if x.is_cpu and not adjoint and "linear" in kind and not kind.endswith("_aa") and _keeps(sizes, counts):
                x = x.masked_fill(x.isinf(), math.nan)  # ATen reads such a row twice, once with the weight 0
            return _separably(x, kind, sizes, counts, adjoint, corners, scales)
        if x.dtype != torch.uint8 or len(counts) != 2:
            return NotImplemented
        x = resample_bytes(x, 3, kind, int(counts[1]), corners[1], scales[1])
        return resample_bytes(x, 2, kind, int(counts[0]), corners[0], scales[0])
    around = [nearest.surroundings(x, sizes, [*map(int, counts)], at) for at in range(len(counts))]
    return _separably(x, op.overloadpacket.__name__, sizes, counts, adjoint, corners, scales, [*map(list, around)])


for _kind in filter(partial(hasattr, aten), UPSAMPLINGS.split()):
    _forward, _backward = getattr(aten, _kind), getattr(aten, f"{_kind}_backward")
    # Torch's Python definitions turn these into index arithmetic before autograd, and so before any rule.
    REGISTRY.composites.update({_forward.default: None, _forward.vec: None})
    for _op in (_forward.default, _backward.default):
        RESAMPLING.rewrite(_op)(partial(_upsample, _op, _kind))


@RESAMPLING.composite(aten.adaptive_avg_pool2d.default, aten.adaptive_avg_pool3d.default)
def adaptive_mean(x: Tensor, counts: Sequence[int]) -> Tensor:
    if any(count != 1 for count in counts):
        return (aten._adaptive_avg_pool2d if len(counts) == 2 else aten._adaptive_avg_pool3d)(x, counts)
    # Torch restores channels-last strides with as_strided, whose backward works on raw storage.
    mean = x.mean(list(range(-len(counts), 0)), keepdim=True)
    if x.ndim == len(counts) + 2 and x.stride(1) == 1 and not x.is_contiguous():
        return mean.flatten(1).view(x.shape[0], *counts, x.shape[1]).movedim(-1, 1)
    return mean


@RESAMPLING.rewrite(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_avg_pool(x: Tensor, counts: Sequence[int]) -> Tensor:
    return _separably(x, bands.ADAPTIVE_MEAN, x.shape, counts, False) if all(counts) else NotImplemented


def _adaptive_avg_pool_backward(count: int, grad: Tensor, x: Tensor) -> Tensor:
    return _separably(grad, bands.ADAPTIVE_MEAN, x.shape, grad.shape[-count:], True) if grad.numel() else NotImplemented


def _windows(x: Tensor, dim: int, count: int) -> Tensor:
    """Replace `dim` by two dimensions: the window of adaptive pooling, and the position in it."""
    return resample(x, dim, bands.ADAPTIVE_WINDOWS, int(x.shape[dim]), count, False).unflatten(dim, (count, -1))


@RESAMPLING.rewrite(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(x: Tensor, counts: Sequence[int]) -> Any:
    """Pool the innermost dimension first, so that a tie goes to the first in row-major order, or the last NaN."""
    if not all(counts):
        return NotImplemented
    index, stride = None, 1
    for dim, count in zip(reversed(range(x.ndim)), map(int, reversed(counts))):
        size = int(x.shape[dim])
        x, index = _windows(x, dim, count), None if index is None else _windows(index, dim, count)
        inner = [1] * (x.ndim - dim - 2)
        start, stop = bands.adaptive_window(torch.arange(count, device=x.device).view(-1, *inner), size, count)
        taps, best = torch.arange(x.shape[dim + 1], device=x.device).view(-1, *inner), x.amax(dim + 1, keepdim=True)
        # NaNs count down from -1, so that one reduction finds either.
        first = torch.where(x.isnan(), -1 - taps, torch.where(x == best, taps, size)).amin(dim + 1)
        x, tap = best.squeeze(dim + 1), torch.where(first < 0, (-1 - first).minimum(stop - start - 1), first)
        row = (tap + start) * stride
        index = row if index is None else row + index.gather(dim + 1, tap.unsqueeze(dim + 1)).squeeze(dim + 1)
        stride *= size
    return x, index


def _adaptive_max_pool_backward(pooled_dims: int, grad: Tensor, x: Tensor, index: Tensor) -> Tensor:
    """Give each window's gradient to the tap that `index` names, and add the windows back into place."""
    if not grad.numel():
        return NotImplemented
    counts = {dim: int(grad.shape[dim]) for dim in range(x.ndim - pooled_dims, x.ndim)}
    for dim, count in counts.items():
        size, stride = int(x.shape[dim]), x.shape[dim + 1 :].numel()
        start, _ = bands.adaptive_window(torch.arange(count, device=x.device), size, count)
        rows = start[:, None] + torch.arange(bands.adaptive_taps(size, count), device=x.device)
        chosen = (index // stride % size).unsqueeze(dim + 1) == rows.reshape(*rows.shape, *[1] * (x.ndim - dim - 1))
        grad = torch.where(chosen, grad.unsqueeze(dim + 1), 0).flatten(dim, dim + 1)
        index = index.unsqueeze(dim + 1).expand(chosen.shape).flatten(dim, dim + 1)
    for dim, count in counts.items():
        grad = resample(grad, dim, bands.ADAPTIVE_WINDOWS, int(x.shape[dim]), count, True)
    return grad


for _count in (2, 3):
    _average, _max = (getattr(aten, f"{name}_pool{_count}d_backward") for name in ("_adaptive_avg", "adaptive_max"))
    RESAMPLING.rewrite(_average)(partial(_adaptive_avg_pool_backward, _count))
    RESAMPLING.rewrite(_max)(partial(_adaptive_max_pool_backward, _count))
