"""Layer, batch and group norm. Statistics are centred, and stay in float32 or wider until the backward."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from spmd_compiler.local.local_op import LocalOp
from spmd_compiler.local.storage_types import is_half, widen
from spmd_compiler.rules.factors import Factor, ShardingOption, TensorSpec, untouched
from spmd_compiler.rules.registry import Cost, Family, local
from spmd_compiler.sharding.placements import SUM
from spmd_compiler.torch_private import schemas
from spmd_compiler.torch_private.schemas import Op

aten = torch.ops.aten
NORMALIZATION = Family("normalization", Cost.FUSED)
Tensor = torch.Tensor


def _widen_all(args: Sequence[Any]) -> list[Any]:
    return [widen(arg) if isinstance(arg, Tensor) else arg for arg in args]


def _narrow(values: Sequence[Tensor | None], likes: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple(value if value is None or like is None else value.to(like.dtype) for value, like in zip(values, likes))


@NORMALIZATION.rule(aten.native_layer_norm)
def layer_norm(x: TensorSpec, out: tuple[TensorSpec, ...], normalized_shape: Sequence[int]) -> list[ShardingOption]:
    return untouched([x, *out], x.ndim - len(normalized_shape))


@NORMALIZATION.rule(aten.native_layer_norm_backward)
def layer_norm_backward(
    x: TensorSpec,
    input: TensorSpec,
    mean: TensorSpec,
    rstd: TensorSpec,
    out: tuple[TensorSpec | None, ...],
    normalized_shape: Sequence[int],
) -> list[ShardingOption]:
    return [
        Factor({x: dim, input: dim, mean: dim, rstd: dim, out[0]: dim, out[1]: SUM, out[2]: SUM})
        for dim in range(x.ndim - len(normalized_shape))
    ]


@local(aten.native_layer_norm_backward)
def layer_norm_backward_of_shard(call: LocalOp) -> Any:
    """Copy the statistics first. ATen's kernel assumes that they are contiguous, and slices of them are not."""
    return call.run(mean=call.args["mean"].contiguous(), rstd=call.args["rstd"].contiguous())


for _op in (aten.native_layer_norm.default, aten.native_layer_norm_backward.default):
    NORMALIZATION.expansion(_op)(schemas.torch_decomposition(_op))


@NORMALIZATION.rewrite(aten.native_layer_norm)
def wide_layer_norm(x: Tensor, *args: Any) -> Any:
    if not is_half(x.dtype):
        return NotImplemented
    return _narrow(aten.native_layer_norm(*_widen_all([x, *args])), [x, None, None])


@NORMALIZATION.rewrite(aten.native_layer_norm_backward)
def wide_layer_norm_backward(grad: Tensor, x: Tensor, *args: Any) -> Any:
    if not is_half(x.dtype):
        return NotImplemented
    return _narrow(aten.native_layer_norm_backward(*_widen_all([grad, x, *args])), [x, *args[3:5]])


def _wide_batch_norm(op: Op, x: Tensor, *args: Any) -> Any:
    result, *statistics = schemas.torch_decomposition(op)(widen(x), *args)
    return result.to(x.dtype), *statistics


for _op in (aten._native_batch_norm_legit_functional.default, aten._native_batch_norm_legit.no_stats):
    NORMALIZATION.rewrite(_op)(partial(_wide_batch_norm, _op))


def _per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return widen(vector).view([-1] + [1] * (like.ndim - 2))


@NORMALIZATION.rewrite(aten.native_batch_norm_backward)
def batch_norm_backward(grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    """Decompose as torch does, but stack the two sums so that one all-reduce serves both."""
    _, _, mean, rstd, training, _, wanted = rest
    if not (training and x.numel()):
        return schemas.torch_decomposition(aten.native_batch_norm_backward.default)(grad, x, weight, *rest)
    dims, count = [0, *range(2, x.ndim)], x.numel() // x.shape[1]
    grad, centred, rstd = widen(grad), widen(x) - _per_channel(mean, x), widen(rstd)
    grad_bias, product = torch.stack([grad.sum(dims), (grad * centred).sum(dims)]).unbind()
    shift, slope = grad_bias / count, product * rstd * rstd / count
    gain = rstd if weight is None else rstd * weight
    grad_input = (grad - centred * _per_channel(slope, x) - _per_channel(shift, x)) * _per_channel(gain, x)
    results = grad_input, product * rstd if wanted[1] else None, grad_bias if wanted[2] else None
    return _narrow(results, [x, *[x if weight is None else weight] * 2])


def _for_channels(statistic: Tensor, x: Tensor) -> Tensor:
    """Expand [batch, group] to [batch, channel, 1, ...], so that `x` keeps its shape and its memory order."""
    repeated = statistic.unsqueeze(2).expand(-1, -1, x.shape[1] // statistic.shape[1])
    return repeated.reshape(*x.shape[:2], *[1] * (x.ndim - 2))


@NORMALIZATION.rewrite(aten.native_group_norm)
def group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes_and_eps: Any) -> Any:
    *_, groups, eps = sizes_and_eps
    if not x.numel():
        return NotImplemented
    grouped = widen(x).unflatten(1, (groups, x.shape[1] // groups))
    variance, mean = torch.var_mean(grouped, list(range(2, grouped.ndim)), correction=0)
    rstd = torch.rsqrt(variance + eps)
    result = (widen(x) - _for_channels(mean, x)) * _for_channels(rstd, x)
    result = result if weight is None else result * _per_channel(weight, x)
    result = result if bias is None else result + _per_channel(bias, x)
    return result.to(x.dtype), mean, rstd


@NORMALIZATION.rewrite(aten.native_group_norm_backward)
def group_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    # With u = (x - mean) * rstd and h = grad * weight, dx = rstd * (h - E[h] - u * E[h * u]) over each group.
    *_, groups, wanted = rest
    if not x.numel():
        return NotImplemented
    grad, rstd, space = widen(grad), _for_channels(rstd, x), list(range(2, x.ndim))
    unit = (widen(x) - _for_channels(mean, x)) * rstd
    sums = torch.stack([term.sum(space) if space else term for term in (grad, grad * unit)])
    weighted = sums if weight is None else sums * widen(weight)
    means = weighted.unflatten(2, (groups, -1)).sum(3) / (math.prod(x.shape[1:]) // groups)
    shift, slope = (_for_channels(each, x) for each in means.unbind())
    grad_bias, grad_weight = sums.sum(1).unbind()
    scaled = grad if weight is None else grad * _per_channel(weight, x)
    results = (scaled - shift - unit * slope) * rstd, grad_weight, grad_bias
    likes = [x, *[x if weight is None else weight] * 2]
    return _narrow([result if needed else None for result, needed in zip(results, wanted)], likes)
