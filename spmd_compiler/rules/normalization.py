"""Layer, batch and group norm. Statistics are centred, and stay in float32 or wider until the backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import torch_private
from ..factors import Factor, Hint, Port, untouched
from ..placements import SUM
from ..registry import expansion, rewrite, rule
from .reductions import is_half, widen

aten = torch.ops.aten
Tensor = torch.Tensor


def _widen_all(args: Sequence[Any]) -> list[Any]:
    return [widen(arg) if isinstance(arg, Tensor) else arg for arg in args]


def _narrow(values: Sequence[Tensor | None], likes: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple(value if value is None or like is None else value.to(like.dtype) for value, like in zip(values, likes))


@rule(aten.native_layer_norm)
def layer_norm(x: Port, out: tuple[Port, ...], normalized_shape: Sequence[int]) -> list[Hint]:
    return untouched([x, *out], x.ndim - len(normalized_shape))


@rule(aten.native_layer_norm_backward)
def layer_norm_backward(
    x: Port, input: Port, mean: Port, rstd: Port, out: tuple[Port | None, ...], normalized_shape: Sequence[int]
) -> list[Hint]:
    return [
        Factor({x: dim, input: dim, mean: dim, rstd: dim, out[0]: dim, out[1]: SUM, out[2]: SUM})
        for dim in range(x.ndim - len(normalized_shape))
    ]


for _op in (aten.native_layer_norm.default, aten.native_layer_norm_backward.default):
    expansion(_op)(torch_private.stock_decomposition(_op))


@rewrite(aten.native_layer_norm)
def wide_layer_norm(x: Tensor, *args: Any) -> Any:
    if not is_half(x.dtype):
        return NotImplemented
    return _narrow(aten.native_layer_norm(*_widen_all([x, *args])), [x, None, None])


@rewrite(aten.native_layer_norm_backward)
def wide_layer_norm_backward(grad: Tensor, x: Tensor, *args: Any) -> Any:
    if not is_half(x.dtype):
        return NotImplemented
    return _narrow(aten.native_layer_norm_backward(*_widen_all([grad, x, *args])), [x, *args[3:5]])


def _wide_batch_norm(op: torch_private.Op) -> None:
    @rewrite(op)
    def batch_norm(x: Tensor, *args: Any) -> Any:
        result, *statistics = torch_private.stock_decomposition(op)(widen(x), *args)
        return result.to(x.dtype), *statistics


_wide_batch_norm(aten._native_batch_norm_legit_functional.default)
_wide_batch_norm(aten._native_batch_norm_legit.no_stats)


def _grouped(x: Tensor, groups: int) -> tuple[Tensor, list[int]]:
    """[batch, group, channel of the group, *space], and the dimensions that a statistic covers."""
    return widen(x).unflatten(1, (groups, x.shape[1] // groups)), list(range(2, x.ndim + 1))


def _per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return widen(vector).view([-1] + [1] * (like.ndim - 2))


@rewrite(aten.native_batch_norm_backward)
def batch_norm_backward(grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    """Torch's own form, except that both sums travel in one message."""
    _, _, mean, rstd, training, _, wanted = rest
    if not (training and x.numel()):
        return torch_private.stock_decomposition(aten.native_batch_norm_backward.default)(grad, x, weight, *rest)
    dims, count = [0, *range(2, x.ndim)], x.numel() // x.shape[1]
    grad, centred, rstd = widen(grad), widen(x) - _per_channel(mean, x), widen(rstd)
    grad_bias, product = torch.stack([grad.sum(dims), (grad * centred).sum(dims)]).unbind()
    shift, slope, gain = grad_bias / count, product * rstd * rstd / count, rstd if weight is None else rstd * weight
    grad_input = (grad - centred * _per_channel(slope, x) - _per_channel(shift, x)) * _per_channel(gain, x)
    results = grad_input, product * rstd if wanted[1] else None, grad_bias if wanted[2] else None
    return _narrow(results, [x, *[x if weight is None else weight] * 2])


@rewrite(aten.native_group_norm)
def group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes_and_eps: Any) -> Any:
    *_, groups, eps = sizes_and_eps
    if not x.numel():
        return NotImplemented
    grouped, dims = _grouped(x, groups)
    variance, mean = torch.var_mean(grouped, dims, correction=0, keepdim=True)
    rstd = torch.rsqrt(variance + eps)
    result = ((grouped - mean) * rstd).flatten(1, 2)
    result = result if weight is None else result * _per_channel(weight, x)
    result = result if bias is None else result + _per_channel(bias, x)
    return result.to(x.dtype), mean.squeeze(dims), rstd.squeeze(dims)


@rewrite(aten.native_group_norm_backward)
def group_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    # With u = (x - mean) * rstd and h = grad * weight, dx = rstd * (h - E[h] - u * E[h * u]) over each group.
    *_, groups, wanted = rest
    if not x.numel():
        return NotImplemented
    (grouped, dims), (grad, _) = _grouped(x, groups), _grouped(grad, groups)
    mean, rstd = (value.view(*value.shape, *[1] * len(dims)) for value in (mean, rstd))
    unit = (grouped - mean) * rstd
    sums = torch.stack([term.sum(dims[1:], keepdim=True) if dims[1:] else term for term in (grad, grad * unit)])
    gain = 1 if weight is None else widen(weight).view(groups, -1, *[1] * (x.ndim - 2))
    shift, slope = ((sums * gain).sum(3, keepdim=True) / math.prod(grouped.shape[2:])).unbind()
    grad_bias, grad_weight = sums.sum(1).flatten(1).unbind()
    results = (rstd * (grad * gain - shift - unit * slope)).flatten(1, 2), grad_weight, grad_bias
    likes = [x, *[x if weight is None else weight] * 2]
    return _narrow([result if needed else None for result, needed in zip(results, wanted)], likes)
