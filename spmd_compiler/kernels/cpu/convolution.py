"""Convolution on a CPU: channels-last throughout, and around the slow paths of ATen."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from spmd_compiler.kernels.cpu import cpp_ops
from spmd_compiler.kernels.cpu.reductions import total
from spmd_compiler.local.memory_order import as_channels_last
from spmd_compiler.local.own_ops import per_dim
from spmd_compiler.torch_private import inductor

aten = torch.ops.aten
Tensor = torch.Tensor
Ints = Sequence[int]
MAX_DILATION = 3  # beyond it, a tile of the depthwise kernel is mostly margin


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

    def writes_patches(self, weight: Tensor) -> bool:
        """Whether it is transposed, with windows that tile the output."""
        is_plain = self.groups == 1 and not any((*self.padding, *self.output_padding)) and set(self.dilation) == {1}
        return self.transposed and is_plain and list(weight.shape[2:]) == list(self.stride)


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


def _as_product(x: Tensor, weight: Tensor, bias: Tensor | None, activated: bool = False) -> Tensor:
    kernel = weight.shape[2:]
    shape = [len(x), len(weight), *(extent // step for extent, step in zip(x.shape[2:], kernel))]
    rows = cpp_ops.product(_patches(x, kernel), _patches(weight, kernel).t(), bias, (activated, False))
    return _unpatched(rows, shape, [1] * len(kernel))


def _as_transposed_product(x: Tensor, weight: Tensor) -> Tensor:
    kernel = weight.shape[2:]
    shape = [len(x), weight.shape[1], *map(operator.mul, x.shape[2:], kernel)]
    return _unpatched(cpp_ops.product(_patches(x, [1] * len(kernel)), _patches(weight, kernel)), shape, kernel)


def _product_backward(
    grad: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool], activated: bool = False
) -> tuple[Any, Any]:
    kernel, for_weight = weight.shape[2:], None
    if wanted[1]:
        rows = cpp_ops.product(_patches(grad, [1] * len(kernel)).t(), _patches(x, kernel), None, (False, activated))
        for_weight = _unpatched(rows, weight.shape, kernel)
    return _as_transposed_product(grad, weight) if wanted[0] else None, for_weight


def _every(stride: Ints) -> tuple[Any, ...]:
    return ..., *(slice(None, None, step) for step in stride)


def _spread(x: Tensor, shape: Ints, stride: Ints) -> Tensor:
    """The adjoint of taking `_every(stride)` of a tensor of `shape`: each pixel is the first of an empty patch."""
    pixels = x.movedim(1, -1).reshape(len(x), *(size for extent in x.shape[2:] for size in (extent, 1)), x.shape[1])
    patches = F.pad(pixels, [0, 0, *(side for step in reversed(stride) for side in (0, step - 1, 0, 0))]).contiguous()
    # Left to its readers, the interleaving would make Inductor store their results channels-first.
    patches = inductor.materialized(patches, patches.stride())
    spread = patches.view(len(x), *map(operator.mul, x.shape[2:], stride), x.shape[1])
    return _padded_to(spread.movedim(-1, 1), shape)


# Depthwise convolution in float64, as sums of products, for which Inductor writes vectorized loops.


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


# Any other convolution.


@torch.library.custom_op("spmd::onednn_convolution", mutates_args=())
def _onednn_convolution(
    x: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int]
) -> Tensor:
    y = torch.mkldnn_convolution(x, weight, None, padding, stride, dilation, 1)
    return y.movedim(1, -1).contiguous().view(-1).view(len(y), *y.shape[2:], -1).movedim(-1, 1)


@_onednn_convolution.register_fake
def _(x: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int]) -> Tensor:
    space = cpp_ops.positions(x, weight.shape[2:], stride, padding, dilation)
    return x.new_empty(len(x), *space, len(weight)).movedim(-1, 1)


def _is_plain_volume(x: Tensor, geometry: Geometry) -> bool:
    return x.ndim == 5 and geometry.groups == 1 and not geometry.transposed and torch.backends.mkldnn.is_available()


def _takes_slow_path(x: Tensor, geometry: Geometry) -> bool:
    """ATen judges a volume's size without its width, and unfolds those that it takes for small."""
    return _is_plain_volume(x, geometry) and len(x) == 1 and math.prod(x.shape[:4]) <= 20480


def _is_miscomputed(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """oneDNN 3.12 reads past a channels-last image of one channel, if a strided window fits its width only once."""
    if geometry.transposed or weight.shape[1] > 1 or geometry.stride[-1] == 1:
        return False
    return cpp_ops.positions(x, weight.shape[2:], *geometry[:3])[-1] == 1


def _convolve(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    if _is_miscomputed(x, weight, geometry):
        return _convolve(x, weight, geometry._replace(stride=[*geometry.stride[:-1], 1]))[..., :1]
    if _is_plain_volume(x, geometry):  # Inductor's own call would have the loops before it store channels-first
        return _onednn_convolution(as_channels_last(x), as_channels_last(weight), *geometry[:3])
    return aten.convolution(as_channels_last(x), as_channels_last(weight), None, *geometry)


def _input_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    plain = geometry._replace(transposed=False, output_padding=[0] * (x.ndim - 2))
    if geometry.transposed and _is_miscomputed(grad, weight, plain):
        return _padded_to(_convolve(grad, weight, plain), x.shape)
    adjoint = geometry._replace(padding=geometry.adjoint_padding(weight.shape[2:]))
    if _takes_slow_path(x, geometry) and set(geometry.stride) == {1} and min(adjoint.padding) >= 0:
        return _convolve(grad, weight.transpose(0, 1).flip(_space(x)), adjoint)
    operands = grad, as_channels_last(x), as_channels_last(weight)
    return aten.convolution_backward(*operands, None, *geometry, [True, False, False])[0]


def _dense_backward(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: Sequence[bool]) -> Any:
    x = as_channels_last(x)
    if geometry.groups > 1:
        return aten.convolution_backward(grad, x, as_channels_last(weight), None, *geometry, [*wanted[:2], False])[:2]
    at_positions, windowed = (x, grad) if geometry.transposed else (grad, x)
    return (
        _input_gradient(grad, x, weight, geometry) if wanted[0] else None,
        cpp_ops.weight_gradient(at_positions, windowed, weight.shape[2:], *geometry[:3]) if wanted[1] else None,
    )


def _depthwise_backward(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: Sequence[bool]) -> Any:
    kernel, dilation = weight.shape[2:], geometry.dilation
    gradients = (
        cpp_ops.depthwise(grad, weight, None, geometry.adjoint_padding(kernel), dilation, True)
        if max(dilation) <= MAX_DILATION
        else _input_gradient(grad, x, weight, geometry),
        *cpp_ops.depthwise_gradients(grad, as_channels_last(x), kernel, geometry.padding, dilation),
    )
    return tuple(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted))


def forward_float32(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any, activated: Ints = ()) -> Tensor:
    geometry = Geometry.of(arguments, x)
    if x.ndim == 3:
        return aten.convolution(x, weight, bias, *geometry)
    if geometry.skips_pixels(weight):
        return _as_product(x[_every(geometry.stride)], weight, bias)
    if geometry.cuts_patches(x, weight):
        return _as_product(x, weight, bias, 0 in activated)
    if geometry.is_depthwise(x, weight) and x.ndim == 4 and max(geometry.dilation) <= MAX_DILATION:
        return cpp_ops.depthwise(as_channels_last(x), weight, bias, geometry.padding, geometry.dilation, False)
    if geometry.writes_patches(weight):
        return _plus_bias(_as_transposed_product(x, weight), bias)
    return _plus_bias(_convolve(x, weight, geometry), bias)


def backward_float32(
    grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *arguments: Any, activated: Ints = ()
) -> Any:
    geometry, wanted = Geometry.of(arguments[:-1], x), arguments[-1]
    if x.ndim == 3:
        return aten.convolution_backward(grad, x, weight, bias_sizes, *geometry, wanted)
    grad = as_channels_last(grad)
    if geometry.skips_pixels(weight):
        sparse, for_weight = _product_backward(grad, x[_every(geometry.stride)], weight, wanted)
        gradients = _spread(sparse, x.shape, geometry.stride) if wanted[0] else None, for_weight
    elif geometry.cuts_patches(x, weight):
        gradients = _product_backward(grad, x, weight, wanted, 1 in activated)
    elif geometry.is_depthwise(x, weight) and x.ndim == 4:
        return _depthwise_backward(grad, x, weight, geometry, wanted)
    elif geometry.writes_patches(weight):
        for_weight = _product_backward(x, grad, weight, (False, wanted[1]))[1]
        gradients = _as_product(grad, weight, None) if wanted[0] else None, for_weight
    else:
        gradients = _dense_backward(grad, x, weight, geometry, wanted)
    return *gradients, total(grad, [0, *_space(grad)]) if wanted[2] else None


def workspace(x: Tensor, weight: Tensor, y: Tensor, geometry: Geometry, backward: bool) -> int:
    """The bytes that a convolution from `x` to `y` needs for a moment beside them, as measured on torch 2.14."""
    unfolded = math.prod((len(x), *(x if geometry.transposed else y).shape[2:], *weight.shape[1:])) * x.itemsize
    if x.dtype == torch.float64:
        return 0 if geometry.is_depthwise(x, weight) else unfolded
    if x.ndim == 3 or geometry.cuts_patches(x, weight) or geometry.writes_patches(weight):
        return (y if geometry.transposed else x).nbytes * (math.prod(weight.shape[2:]) > 1)
    is_plain = geometry.groups == 1 and set(geometry.stride) == {1}
    if x.ndim == 5 and (geometry.transposed or (backward and not is_plain)):  # a transposed sample, an unfolded plane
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
