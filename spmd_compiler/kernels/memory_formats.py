"""ATen's own ops, called so that their operands and results stay in the memory format that we have chosen."""

from typing import Any

import torch

from spmd_compiler.kernels import depthwise
from spmd_compiler.local import own_ops
from spmd_compiler.local.memory_order import (
    as_channels_last,
    channels_last,
    dim_order,
    in_order,
    is_channels_last,
    with_order_of,
)
from spmd_compiler.torch_private import inductor

aten = torch.ops.aten
Tensor = torch.Tensor


def convolve_channels_last(x: Tensor, *arguments: Any) -> Tensor:
    return aten.convolution(as_channels_last(x), *arguments)


def convolve_backward(grad: Tensor, x: Tensor, *arguments: Any, channels_last: bool, apart: bool) -> Any:
    """Run `convolution_backward`. With `apart`, the input's gradient is a call of its own, and comes first."""
    if channels_last:
        x = as_channels_last(x)
    if channels_last or is_channels_last(x):  # or each call would copy it
        grad = as_channels_last(grad)
    *shared, (for_input, for_weight, for_bias) = arguments
    weight, _, *geometry = shared
    if for_weight and grad.numel() and depthwise.is_slow_in_cudnn(x, weight, geometry):
        grad_input = aten.convolution_backward(grad, x, *shared, [True, False, False])[0] if for_input else None
        grad_weight = with_order_of(depthwise.weight_gradient(grad, x, padding=geometry[1]), weight)
        return grad_input, grad_weight, grad.sum((0, 2, 3)) if for_bias else None
    if not (apart and for_weight):
        return aten.convolution_backward(grad, x, *arguments)
    grad_input = aten.convolution_backward(grad, x, *shared, [True, False, False])[0]
    return grad_input, *aten.convolution_backward(grad, x, *shared, [False, True, for_bias])[1:]


def stored_sum(x: Tensor, y: Any, **options: Any) -> Tensor:
    """Add to a residual stream's gradient, and store it. Inductor would repeat the last few sums in each reader."""
    result = torch.add(x, y, **options)
    alike = [each for each in (x, y) if isinstance(each, Tensor) and each.shape == result.shape]
    if len(alike) < 2 or channels_last(x.ndim) not in map(dim_order, alike):
        return result
    return _stored_channels_last(result)


def max_pool_backward(*arguments: Any, **options: Any) -> Tensor:
    """Store a pool's gradient channels-last. Inductor would not, and a loop over both formats is not vectorized."""
    return _stored_channels_last(aten.max_pool2d_with_indices_backward(*arguments, **options))


def _stored_channels_last(x: Tensor) -> Tensor:
    x = in_order(x, channels_last(x.ndim))
    return inductor.materialized(x, x.stride()) if x.numel() else x


@own_ops.define(
    "backward_as_given(Tensor grad, Tensor x, Tensor weight, int[]? bias_sizes, int[] stride, int[] padding, "
    "int[] dilation, bool transposed, int[] output_padding, int groups, bool[3] wanted) -> (Tensor, Tensor, Tensor)"
)
def backward_as_given(*arguments: Any) -> Any:
    """Run `convolution_backward`, without letting Inductor change the memory order of its operands."""
    return aten.convolution_backward(*arguments)


own_ops.implement(backward_as_given, aten.convolution_backward.default)
