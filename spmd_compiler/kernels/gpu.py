"""How a GPU runs a rank's convolutions: ATen's own kernels, called so that a halo costs them nothing."""

from __future__ import annotations

from typing import Any

import torch

from spmd_compiler.local import own_ops
from spmd_compiler.local.memory_order import as_channels_last, is_channels_last

aten = torch.ops.aten
Tensor = torch.Tensor


def convolve_channels_last(x: Tensor, *arguments: Any) -> Tensor:
    return aten.convolution(as_channels_last(x), *arguments)


def convolve_backward(grad: Tensor, x: Tensor, *arguments: Any, channels_last: bool, apart: bool) -> Any:
    """With `apart`, the input's gradient is a call of its own, so that its halo can leave before the rest is done."""
    if channels_last:
        x = as_channels_last(x)
    if channels_last or is_channels_last(x):  # or each call would copy it
        grad = as_channels_last(grad)
    *shared, (_, for_weight, for_bias) = arguments
    if not (apart and for_weight):
        return aten.convolution_backward(grad, x, *arguments)
    for_input = aten.convolution_backward(grad, x, *shared, [True, False, False])[0]
    return for_input, *aten.convolution_backward(grad, x, *shared, [False, True, for_bias])[1:]


@own_ops.define(
    "backward_as_given(Tensor grad, Tensor x, Tensor weight, int[]? bias_sizes, int[] stride, int[] padding, "
    "int[] dilation, bool transposed, int[] output_padding, int groups, bool[3] wanted) -> (Tensor, Tensor, Tensor)"
)
def backward_as_given(*arguments: Any) -> Any:
    """`convolution_backward`, whose operands Inductor leaves in the order that they have."""
    return aten.convolution_backward(*arguments)


own_ops.implement(backward_as_given, aten.convolution_backward.default)
