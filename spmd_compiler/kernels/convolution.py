"""Convolution on a CPU: channels-last throughout, and around the slow paths of ATen."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .. import torch_private
from ..memory_order import channels_last, dim_order, in_order
from ..rules.windows import per_dim
from .reductions import total

aten = torch.ops.aten
Tensor = torch.Tensor
Ints = Sequence[int]
MAX_TAPS = 27  # that are spelled out one by one


class Geometry(NamedTuple):
    """The arguments that a convolution and its backward share."""

    stride: Ints
    padding: Ints
    dilation: Ints
    transposed: bool
    output_padding: Ints
    groups: int

    @classmethod
    def of(cls, arguments: Sequence[Any], x: Tensor) -> Geometry:
        stride, padding, dilation, transposed, extra, groups = arguments
        stride, padding, dilation, extra = (per_dim(each, x.ndim - 2) for each in (stride, padding, dilation, extra))
        return cls(stride, padding, dilation, transposed, extra, groups)

    def is_depthwise(self, x: Tensor, weight: Tensor) -> bool:
        return 1 < self.groups == x.shape[1] == weight.shape[0] and not self.transposed and set(self.stride) == {1}

    def adjoint_padding(self, kernel: Ints) -> list[int]:
        """With stride 1, the input's gradient is a convolution with the mirrored weights and this padding."""
        return [step * (size - 1) - pad for size, pad, step in zip(kernel, self.padding, self.dilation)]

    def skips_pixels(self, weight: Tensor) -> bool:
        """Whether it is a 1x1 convolution with a stride."""
        is_plain = self.groups == 1 and not self.transposed and not any(self.padding)
        return is_plain and set(weight.shape[2:]) == {1} != set(self.stride)

    def cuts_patches(self, x: Tensor, weight: Tensor) -> bool:
        """Whether the windows tile the input, as those of a 1x1 convolution do."""
        is_plain = self.groups == 1 and not self.transposed and not any(self.padding) and set(self.dilation) == {1}
        fits = not any(size % step for size, step in zip(x.shape[2:], self.stride))
        return is_plain and fits and list(weight.shape[2:]) == list(self.stride)


def _channels_last(x: Tensor) -> Tensor:
    order = channels_last(x.ndim)
    return x if dim_order(x) == order else in_order(x, order)


def _space(x: Tensor) -> list[int]:
    return list(range(2, x.ndim))


def _plus_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    """Inductor folds this into the next loop."""
    return y if bias is None else y + bias.view([-1] + [1] * (y.ndim - 2))


# A convolution whose windows tile the input is a matrix product.


def _patches(x: Tensor, kernel: Ints) -> Tensor:
    """A row for each window, which holds its taps and, within each, the channels."""
    cut = [size for extent, step in zip(x.shape[2:], kernel) for size in (extent // step, step)]
    x = x.movedim(1, -1).reshape(len(x), *cut, x.shape[1])
    x = x.permute(0, *range(1, len(cut), 2), *range(2, len(cut) + 1, 2), -1)
    return x.contiguous().view(-1, math.prod(kernel) * x.shape[-1])


def _unpatched(rows: Tensor, shape: Ints, kernel: Ints) -> Tensor:
    """The inverse of `_patches`."""
    x = rows.view(shape[0], *(extent // step for extent, step in zip(shape[2:], kernel)), *kernel, shape[1])
    x = x.permute(0, *(dim + offset for dim in range(1, len(kernel) + 1) for offset in (0, len(kernel))), -1)
    return x.reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def _as_product(x: Tensor, weight: Tensor) -> Tensor:
    kernel = weight.shape[2:]
    shape = [len(x), len(weight), *(extent // step for extent, step in zip(x.shape[2:], kernel))]
    return _unpatched(_patches(x, kernel) @ _patches(weight, kernel).t(), shape, [1] * len(kernel))


def _product_backward(grad: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> tuple[Any, Any]:
    kernel = weight.shape[2:]
    rows = _patches(grad, [1] * len(kernel))
    return (
        _unpatched(rows @ _patches(weight, kernel), x.shape, kernel) if wanted[0] else None,
        _unpatched(rows.t() @ _patches(x, kernel), weight.shape, kernel) if wanted[1] else None,
    )


def _every(stride: Ints) -> tuple[Any, ...]:
    return ..., *(slice(None, None, step) for step in stride)


def _spread(x: Tensor, shape: Ints, stride: Ints) -> Tensor:
    """The adjoint of taking `_every(stride)` of a tensor of `shape`: each pixel is the first of an empty patch."""
    rows = _patches(x, [1] * len(stride))
    rows = F.pad(rows.unsqueeze(1), [0, 0, 0, math.prod(stride) - 1])
    x = _unpatched(rows, [*x.shape[:2], *map(operator.mul, x.shape[2:], stride)], stride)
    return _padded_to(x, shape)


# Depthwise convolution as sums of products, for which Inductor writes vectorized loops.


def _padded(x: Tensor, padding: Ints) -> Tensor:
    return F.pad(x, [side for size in reversed(padding) for side in (size, size)])


def _padded_to(x: Tensor, shape: Ints) -> Tensor:
    """With zeros added, or rows dropped, at the end of each spatial dimension."""
    return F.pad(x, [side for dim in reversed(_space(x)) for side in (0, shape[dim] - x.shape[dim])])


def _windows(x: Tensor, kernel: Ints, dilation: Ints) -> Tensor:
    """A view [batch, channel, *position, *tap] of what each position reads, in the leading spatial dimensions."""
    for dim, (size, step) in enumerate(zip(kernel, dilation), 2):
        x = x.unfold(dim, step * (size - 1) + 1, 1)[..., ::step]
    return x


def _depthwise(x: Tensor, weight: Tensor, padding: Ints, dilation: Ints) -> Tensor:
    kernel = weight.shape[2:]
    taps = weight.reshape(-1, *[1] * len(kernel), *kernel)
    return (_windows(_padded(x, padding), kernel, dilation) * taps).sum(list(range(-len(kernel), 0)))


def _depthwise_weight_gradient(grad: Tensor, x: Tensor, kernel: Ints, geometry: Geometry) -> Tensor:
    """One sum for each tap of the last dimension. They share a loop, and so each load of the gradient."""
    x = torch_private.materialized(_channels_last(_padded(x, geometry.padding)))
    taps = len(kernel) - 1
    windows = _windows(x, kernel[:-1], geometry.dilation).movedim(tuple(range(-taps, 0)), tuple(range(1, 1 + taps)))
    windows, grad = windows.movedim(1 + taps, -1), grad.movedim(1, -1)[(slice(None), *[None] * taps)]
    # A band of rows at a time, so that it stays in the cache for all taps and channels.
    band = next((rows for rows in (8, 7, 6, 5, 4) if grad.shape[-3] % rows == 0), grad.shape[-3])
    windows, grad = (each.unflatten(-3, (-1, band)).movedim(-4, 1) for each in (windows, grad))
    shifted = (windows.narrow(-2, tap * geometry.dilation[-1], grad.shape[-2]) for tap in range(kernel[-1]))
    sums = torch.stack([(each * grad).sum([-3, -2]) for each in shifted], -2).sum([0, 1])
    return sums.movedim(-1, 0).unsqueeze(1)


# Dense convolution with stride 1.


def _weight_gradient_by_taps(grad: Tensor, x: Tensor, kernel: Ints, geometry: Geometry) -> Tensor:
    """Once the gradient is padded to the input's shape, a tap is a shift of the flattened positions."""
    x = _padded(x, geometry.padding)
    grad = _padded_to(grad, x.shape)
    pitches = [step * math.prod(x.shape[dim + 1 :]) for dim, step in zip(_space(x), geometry.dilation)]
    shifts = [sum(map(operator.mul, tap, pitches)) for tap in itertools.product(*map(range, kernel))]
    rows, terms = (torch_private.materialized(_patches(each, [1] * len(kernel))) for each in (x, grad))
    terms = terms[: len(terms) - shifts[-1]].t()
    products = torch.stack([terms @ rows[shift : shift + terms.shape[1]] for shift in shifts], -1)
    return products.unflatten(-1, kernel)


@torch.library.custom_op("spmd::onednn_convolution", mutates_args=())
def _onednn_convolution(
    x: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int]
) -> Tensor:
    y = torch.mkldnn_convolution(x, weight, None, padding, stride, dilation, 1)
    return y.movedim(1, -1).contiguous().view(-1).view(len(y), *y.shape[2:], -1).movedim(-1, 1)


@_onednn_convolution.register_fake
def _(x: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int]) -> Tensor:
    geometry = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    space = [(size + 2 * pad - step * (taps - 1) - 1) // hop + 1 for size, taps, hop, pad, step in geometry]
    return x.new_empty(len(x), *space, len(weight)).movedim(-1, 1)


def _takes_slow_path(x: Tensor, geometry: Geometry) -> bool:
    """ATen judges a volume's size without its width, and unfolds those that it takes for small."""
    is_plain = x.ndim == 5 and geometry.groups == 1 and not geometry.transposed
    return is_plain and len(x) == 1 and math.prod(x.shape[:4]) <= 20480 and torch.backends.mkldnn.is_available()


def _convolve(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    if _takes_slow_path(x, geometry):
        return _onednn_convolution(_channels_last(x), _channels_last(weight), *geometry[:3])
    return aten.convolution(_channels_last(x), _channels_last(weight), None, *geometry)


def _input_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """For stride 1."""
    if _takes_slow_path(x, geometry):
        adjoint = geometry._replace(padding=geometry.adjoint_padding(weight.shape[2:]))
        return _convolve(grad, weight.transpose(0, 1).flip(_space(x)), adjoint)
    operands = grad, _channels_last(x), _channels_last(weight)
    return aten.convolution_backward(*operands, None, *geometry, [True, False, False])[0]


def _goes_by_taps(x: Tensor, kernel: Ints, geometry: Geometry) -> bool:
    is_plain = geometry.groups == 1 and not geometry.transposed and set(geometry.stride) == {1}
    is_faster = math.prod(kernel) <= MAX_TAPS and (x.ndim == 4 or _takes_slow_path(x, geometry))
    return is_plain and is_faster and min(geometry.adjoint_padding(kernel)) >= 0


def _dense_backward(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: Sequence[bool]) -> Any:
    kernel = weight.shape[2:]
    if not _goes_by_taps(x, kernel, geometry):
        operands = grad, _channels_last(x), _channels_last(weight)
        return aten.convolution_backward(*operands, None, *geometry, [*wanted[:2], False])[:2]
    return (
        _input_gradient(grad, x, weight, geometry) if wanted[0] else None,
        _weight_gradient_by_taps(grad, x, kernel, geometry) if wanted[1] else None,
    )


def forward_float32(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    geometry = Geometry.of(arguments, x)
    if x.ndim == 3:
        return aten.convolution(x, weight, bias, *geometry)
    if geometry.skips_pixels(weight):
        return _plus_bias(_as_product(x[_every(geometry.stride)], weight), bias)
    if geometry.cuts_patches(x, weight):
        return _plus_bias(_as_product(x, weight), bias)
    return _plus_bias(_convolve(x, weight, geometry), bias)


def backward_float32(grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *arguments: Any) -> Any:
    geometry, wanted = Geometry.of(arguments[:-1], x), arguments[-1]
    if x.ndim == 3:
        return aten.convolution_backward(grad, x, weight, bias_sizes, *geometry, wanted)
    grad = _channels_last(grad)
    if geometry.skips_pixels(weight):
        sparse, for_weight = _product_backward(grad, x[_every(geometry.stride)], weight, wanted)
        gradients = _spread(sparse, x.shape, geometry.stride) if wanted[0] else None, for_weight
    elif geometry.cuts_patches(x, weight):
        gradients = _product_backward(grad, x, weight, wanted)
    elif geometry.is_depthwise(x, weight) and x.ndim == 4 and weight.shape[-1] <= MAX_TAPS:
        gradients = (
            _input_gradient(grad, x, weight, geometry) if wanted[0] else None,
            _depthwise_weight_gradient(grad, x, weight.shape[2:], geometry) if wanted[1] else None,
        )
    else:
        gradients = _dense_backward(grad, x, weight, geometry, wanted)
    return *gradients, total(grad, [0, *_space(grad)]) if wanted[2] else None


def workspace(x: Tensor, weight: Tensor, y: Tensor, geometry: Geometry, backward: bool) -> int:
    """The bytes that a convolution from `x` to `y` needs for a moment beside them, as measured on torch 2.14."""
    kernel, is_depthwise = weight.shape[2:], geometry.is_depthwise(x, weight)
    unfolded = math.prod((len(x), *(x if geometry.transposed else y).shape[2:], *weight.shape[1:])) * x.itemsize
    if x.dtype == torch.float64:
        return 0 if is_depthwise else unfolded
    if x.ndim == 3 or geometry.cuts_patches(x, weight):
        return x.nbytes * (math.prod(kernel) > 1)
    if backward and (is_depthwise or _goes_by_taps(x, kernel, geometry)):
        return x.nbytes + y.nbytes * (not is_depthwise)
    if x.ndim == 5 and (backward or geometry.transposed):  # a transposed sample, and one unfolded plane of it
        larger, smaller = (y, x) if geometry.transposed else (x, y)
        return (larger.nbytes + unfolded // smaller.shape[2]) // len(x)
    return 0


def forward_float64(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    """ATen runs a float64 depthwise convolution as one small convolution for each channel."""
    geometry = Geometry.of(arguments, x)
    if not geometry.is_depthwise(x, weight):
        return aten.convolution(x, weight, bias, *geometry)
    return _plus_bias(_depthwise(x, weight, geometry.padding, geometry.dilation), bias)


def backward_float64(grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *arguments: Any) -> Any:
    geometry, wanted, kernel = Geometry.of(arguments[:-1], x), arguments[-1], weight.shape[2:]
    if not geometry.is_depthwise(x, weight):
        return aten.convolution_backward(grad, x, weight, bias_sizes, *geometry, wanted)
    remaining = geometry.adjoint_padding(kernel)
    windows = _windows(_padded(x, geometry.padding), kernel, geometry.dilation)
    return (
        _depthwise(grad, weight.flip(_space(x)), remaining, geometry.dilation) if wanted[0] else None,
        (windows * grad[(..., *[None] * len(kernel))]).sum([0, *_space(x)]).unsqueeze(1) if wanted[1] else None,
        grad.sum([0, *_space(x)]) if wanted[2] else None,
    )
