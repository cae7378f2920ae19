"""The C++ kernels as float32 CPU ops. Unlike most of our ops, they stay in the graphs that Inductor compiles."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.grad import conv2d_weight

from spmd_compiler.kernels.cpu import library
from spmd_compiler.local import own_ops

aten = torch.ops.aten
Tensor = torch.Tensor
Ints = Sequence[int]
PARTS = 8


def _runs(op: Any) -> Callable[[Callable[..., Any]], Any]:
    return torch.library.impl(op.name(), "CPU")


def _empty_channels_last(like: Tensor, shape: Ints) -> Tensor:
    strides, step = [1] * len(shape), shape[1]
    for dim in (*range(len(shape) - 1, 1, -1), 0):
        strides[dim], step = step, step * max(shape[dim], 1)
    return like.new_empty_strided(shape, strides)


def positions(x: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> list[int]:
    geometry = zip(x.shape[2:], kernel, stride, padding, dilation)
    return [(size + 2 * pad - step * (taps - 1) - 1) // hop + 1 for size, taps, hop, pad, step in geometry]


def _dense(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)


# Products


@own_ops.define("product(Tensor left, Tensor right, Tensor? bias, bool[] transposed, bool[] activated) -> Tensor")
def _product(left: Tensor, right: Tensor, bias: Tensor | None, transposed: Sequence[bool], *_: Any) -> Tensor:
    return left.new_empty(left.shape[transposed[0]], right.shape[not transposed[1]])


@_runs(_product)
def _(
    left: Tensor, right: Tensor, bias: Tensor | None, transposed: Sequence[bool], activated: Sequence[bool]
) -> Tensor:
    (m, k), n = left.shape[:: -1 if transposed[0] else 1], right.shape[not transposed[1]]
    if not (m * n * k and torch.get_num_threads() == 1 and library.outruns_blas(any(activated))):
        left, right = (x.t() if flag else x for x, flag in zip((left, right), transposed))
        return _product_by_blas(left, right, bias, activated)
    left, right, out = left.contiguous(), right.contiguous(), left.new_empty(m, n)
    steps = *((1, m) if transposed[0] else (k, 1)), *((1, k) if transposed[1] else (n, 1))
    bias = None if bias is None else bias.contiguous()
    library.call("product", (left, right, bias, out), (m, n, k, *steps, *activated))
    return out


def _product_by_blas(left: Tensor, right: Tensor, bias: Tensor | None, activated: Sequence[bool]) -> Tensor:
    """Multiply with BLAS. A GELU is applied a part at a time, since the memory plan has no room for all of it."""
    if not any(activated):
        return left @ right if bias is None else torch.addmm(bias, left, right)
    out = left.new_zeros(len(left), right.shape[1]) if bias is None else bias.repeat(len(left), 1)
    if not activated[1] and len(left) >= len(right):
        for rows, part in zip(out.chunk(PARTS), left.chunk(PARTS)):
            rows.addmm_(F.gelu(part), right)
        return out
    for parts in zip(left.chunk(PARTS, 1), right.chunk(PARTS)):
        out.addmm_(*(F.gelu(part) if flag else part for part, flag in zip(parts, activated)))
    return out


def product(
    left: Tensor, right: Tensor, bias: Tensor | None = None, activated: Sequence[bool] = (False, False)
) -> Tensor:
    """Compute `left @ right + bias`, with a GELU on each operand that is `activated`."""
    # Inductor would store a transposed operand a second time, beside the one that other products read.
    transposed = [x.stride(0) == 1 != x.stride(1) for x in (left, right)]
    left, right = (x.t() if flag else x for x, flag in zip((left, right), transposed))
    return _product(left, right, bias, transposed, list(activated))


# Dense convolution


def _gradient_shape(grad: Tensor, x: Tensor, kernel: Ints, *_: Any) -> Tensor:
    return _empty_channels_last(x, (grad.shape[1], x.shape[1], *kernel))


weight_gradient = own_ops.define(
    "weight_gradient(Tensor grad, Tensor x, int[] kernel, int[] stride, int[] padding, int[] dilation) -> Tensor"
)(_gradient_shape)


@_runs(weight_gradient)
def _(grad: Tensor, x: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Tensor:
    out = _gradient_shape(grad, x, kernel)
    if not (grad.numel() and x.numel()):
        return out.zero_()
    if not library.load():
        # A transposed convolution's output padding may leave room for windows that do not exist.
        sizes = positions(x, kernel, stride, padding, dilation)
        grad = F.pad(
            grad, [side for dim in range(-1, -len(sizes) - 1, -1) for side in (0, sizes[dim] - grad.shape[dim])]
        )
        geometry = stride, padding, dilation, False, [0] * len(kernel), 1
        return out.copy_(aten.convolution_backward(grad, x, out, None, *geometry, [False, True, False])[1])
    numbers = [torch.get_num_threads(), len(x), *out.shape[:2]]
    for values in (x.shape[2:], grad.shape[2:], kernel, stride, padding, dilation):
        numbers += [0 if values is padding else 1] * (3 - len(kernel)) + list(values)  # an image is a thin volume
    library.call("weight_gradient", (_dense(grad), _dense(x), out), numbers)
    return out


# Depthwise 2-D convolution with stride 1


def _depthwise_shape(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Ints, dilation: Ints, *_: Any) -> Tensor:
    return _empty_channels_last(x, (*x.shape[:2], *positions(x, weight.shape[2:], (1, 1), padding, dilation)))


depthwise = own_ops.define(
    "depthwise(Tensor x, Tensor weight, Tensor? bias, int[] padding, int[] dilation, bool mirrored) -> Tensor"
)(_depthwise_shape)


@_runs(depthwise)
def _(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Ints, dilation: Ints, mirrored: bool) -> Tensor:
    """Run the depthwise convolution. Negative padding crops."""
    out = _depthwise_shape(x, weight, bias, padding, dilation)
    if not library.load():
        x = F.pad(x, [padding[1], padding[1], padding[0], padding[0]])
        return out.copy_(F.conv2d(x, weight.flip(2, 3) if mirrored else weight, bias, 1, 0, dilation, len(weight)))
    numbers = mirrored, torch.get_num_threads(), *x.shape, *out.shape[2:], *weight.shape[2:], *padding, *dilation
    bias = None if bias is None else bias.contiguous()
    library.call("depthwise", (_dense(x), weight.contiguous(), bias, out), numbers)
    return out


@own_ops.define("depthwise_sums(Tensor grad, Tensor x, int[] kernel, int[] padding, int[] dilation) -> Tensor")
def _depthwise_sums(grad: Tensor, x: Tensor, kernel: Ints, *_: Any) -> Tensor:
    return x.new_empty(kernel[0] * kernel[1] + 1, x.shape[1])


@_runs(_depthwise_sums)
def _(grad: Tensor, x: Tensor, kernel: Ints, padding: Ints, dilation: Ints) -> Tensor:
    channels = x.shape[1]
    if not library.load():
        taps = conv2d_weight(x, (channels, 1, *kernel), grad, 1, padding, dilation, channels)
        return torch.cat([taps.reshape(channels, -1).t(), grad.sum((0, 2, 3)).unsqueeze(0)]).contiguous()
    out = x.new_zeros(kernel[0] * kernel[1] + 1, channels)
    numbers = torch.get_num_threads(), *x.shape, *grad.shape[2:], *kernel, *padding, *dilation
    library.call("depthwise_weight_gradient", (_dense(grad), _dense(x), out), numbers)
    return out


def depthwise_gradients(grad: Tensor, x: Tensor, kernel: Ints, padding: Ints, dilation: Ints) -> tuple[Tensor, Tensor]:
    """Return the gradients of the weight and of the bias."""
    sums = _depthwise_sums(grad, x, kernel, padding, dilation)
    return sums[:-1].t().unflatten(1, (1, *kernel)), sums[-1]
