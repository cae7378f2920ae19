"""Faster forms of local ops, for the devices on which they were measured. They apply while a rank is traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from . import torch_private
from .rules.windows import per_dim

aten = torch.ops.aten
Tensor = torch.Tensor
Ints = Sequence[int]


def local_decompositions() -> dict[torch_private.Op, Callable[..., Any]]:
    """Inductor's own, behind ours."""
    table = torch_private.inductor_decompositions()
    for op, ours in ((aten.convolution.default, depthwise), (aten.convolution_backward.default, depthwise_backward)):
        table[op] = _first_that_applies(ours, table.get(op))
    return table


def _first_that_applies(ours: Callable[..., Any], theirs: Callable[..., Any] | None) -> Callable[..., Any]:
    def decompose(*args: Any) -> Any:
        result = ours(*args)
        return theirs(*args) if result is NotImplemented and theirs else result

    return decompose


def _runs_channel_by_channel(x: Tensor, weight: Tensor, stride: Ints, transposed: bool, groups: int) -> bool:
    """On the CPU, ATen runs a float64 depthwise convolution as one small convolution for each channel."""
    is_depthwise = 1 < groups == x.shape[1] == weight.shape[0] and not transposed and set(stride) == {1}
    return is_depthwise and x.device.type == "cpu" and x.dtype == torch.float64


def _windows(x: Tensor, kernel: Ints, padding: Ints, dilation: Ints) -> Tensor:
    """A view [batch, channel, *position, *tap] of what each position reads."""
    x = F.pad(x, [side for size in reversed(per_dim(padding, len(kernel))) for side in (size, size)])
    for dim, (size, step) in enumerate(zip(kernel, per_dim(dilation, len(kernel))), 2):
        x = x.unfold(dim, step * (size - 1) + 1, 1)[..., ::step]
    return x


def _convolve(x: Tensor, weight: Tensor, padding: Ints, dilation: Ints) -> Tensor:
    kernel = weight.shape[2:]
    taps = weight.reshape(-1, *[1] * len(kernel), *kernel)
    return (_windows(x, kernel, padding, dilation) * taps).sum(list(range(-len(kernel), 0)))


def depthwise(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Ints, padding: Ints, dilation: Ints, *rest: Any
) -> Tensor:
    transposed, _, groups = rest
    if not _runs_channel_by_channel(x, weight, stride, transposed, groups):
        return NotImplemented
    result = _convolve(x, weight, padding, dilation)
    return result if bias is None else result + bias.view([-1] + [1] * (x.ndim - 2))


def depthwise_backward(
    grad: Tensor, x: Tensor, weight: Tensor, _: Any, stride: Ints, padding: Ints, dilation: Ints, *rest: Any
) -> Any:
    transposed, _, groups, (for_input, for_weight, for_bias) = rest
    if not _runs_channel_by_channel(x, weight, stride, transposed, groups):
        return NotImplemented
    kernel, space = weight.shape[2:], list(range(2, x.ndim))
    geometry = zip(kernel, per_dim(padding, len(kernel)), per_dim(dilation, len(kernel)))
    remaining = [step * (size - 1) - pad for size, pad, step in geometry]
    products = _windows(x, kernel, padding, dilation) * grad.reshape(*grad.shape, *[1] * len(kernel))
    return (
        _convolve(grad, weight.flip(space), remaining, dilation) if for_input else None,
        products.sum([0, *space]).unsqueeze(1) if for_weight else None,
        grad.sum([0, *space]) if for_bias else None,
    )
