"""A convolution's gradients in float32, from operands in half precision.

No ATen op returns them. Copies in float32 would triple the operands' memory and halve the tensor cores' rate, so on a
GPU the weight's gradient is a matrix product, or a Triton kernel.
"""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch

from spmd_compiler.kernels import gradient_launches
from spmd_compiler.local import own_ops, partial_sums
from spmd_compiler.local.memory_order import as_channels_last, is_channels_last, with_order_of
from spmd_compiler.local.storage_types import widen
from spmd_compiler.torch_private import triton_launches

Tensor = torch.Tensor
Ints = Sequence[int]


def in_float32(kernel: Callable[..., Any], widened: Sequence[bool], channels_last: bool) -> Callable[..., Any]:
    """Wrap a kernel of `convolution_backward`, so that it returns the `widened` ones of its results in float32."""

    def run(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor | None]:
        *shared, wanted = rest
        if channels_last or is_channels_last(x):  # one copy serves all three gradients
            grad, x = as_channels_last(grad), as_channels_last(x)
        narrow = [is_wanted and not is_wide for is_wanted, is_wide in zip(wanted, widened)]
        wide = [is_wanted and is_wide for is_wanted, is_wide in zip(wanted, widened)]
        copied = [wide[0], wide[1] and not has_kernel(x), False]
        results: list[Tensor | None] = [None] * 3
        for mask, convert in ((narrow, lambda each: each), (copied, widen)):
            if any(mask):
                found = kernel(*map(convert, (grad, x, weight)), *shared, mask)
                results = [new if is_found else old for is_found, new, old in zip(mask, found, results)]
        if wide[1] and not copied[1]:
            results[1] = _of_weight(grad, x, weight, *shared[1:])
        if wide[2]:
            results[2] = grad.sum([0, *range(2, grad.ndim)], dtype=torch.float32)
        return results

    return run


def has_kernel(x: Tensor) -> bool:
    """Tell whether the gradient of the weight that convolves `x` needs no copies in float32."""
    return x.is_cuda and x.itemsize == 2 and x.numel() > 0 and _runs_triton(x.device)


@functools.cache
def _runs_triton(device: torch.device) -> bool:
    if not torch.cuda.is_available():  # a plan for GPUs that are elsewhere
        return True
    is_recent = not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_recent and importlib.util.find_spec("triton") is not None


def _of_weight(grad: Tensor, x: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    stride, padding, dilation, transposed, _, groups = geometry
    grad, x = (x, grad) if transposed else (grad, x)
    is_product = {*weight.shape[2:], *stride, groups} == {1} and grad.shape[2:] == x.shape[2:]
    if is_product and (len(x) == 1 or is_channels_last(x)):
        product = partial_sums.in_float32(torch.ops.aten.mm.default, None)(_by_pixel(grad).t(), _by_pixel(x))
        return product.view(weight.shape)
    numbers = (own_ops.per_dim(values, x.ndim - 2) for values in (stride, padding, dilation))
    window = gradient_launches.Window(weight.shape[2:], *numbers)
    return with_order_of(_in_groups(grad, x, window, groups).movedim(-1, 1), weight)


def _in_groups(grad: Tensor, x: Tensor, window: gradient_launches.Window, groups: int) -> Tensor:
    """Small groups run together, for wide loads. Only the blocks on the diagonal of their result are used."""
    outputs, inputs = grad.shape[1] // groups, x.shape[1] // groups
    joined = next(count for count in range(max(32 // max(inputs, outputs), 1), 0, -1) if groups % count == 0)
    if joined == 1 or gradient_launches.is_depthwise(grad.shape[1], x.shape[1], window, groups):
        return weight_gradient(grad, x, *window, groups)
    blocks = weight_gradient(grad, x, *window, groups // joined).view(
        -1, joined, outputs, *window.kernel, joined, inputs
    )
    return blocks.diagonal(0, 1, -2).movedim(-1, 1).contiguous().flatten(0, 2)


def _by_pixel(x: Tensor) -> Tensor:
    """View `x` as [pixel, channel], in its own memory order."""
    return x.movedim(1, -1).flatten(0, -2) if is_channels_last(x) else x.reshape(x.shape[1], -1).t()


@own_ops.define(
    "wide_weight_gradient(Tensor grad, Tensor x, int[] kernel, int[] stride, int[] padding, int[] dilation, "
    "int groups) -> Tensor"
)
def weight_gradient(grad: Tensor, x: Tensor, kernel: Ints, *rest: Any) -> Tensor:
    """Return the gradient of a plain convolution's weight in float32, with the input's channels as last dimension."""
    return x.new_empty([grad.shape[1], *kernel, x.shape[1] // rest[-1]], dtype=torch.float32)


own_ops.implement(weight_gradient, functools.partial(triton_launches.run, gradient_launches.of_weight))
