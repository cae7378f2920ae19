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
from spmd_compiler.local import own_ops
from spmd_compiler.local.memory_order import as_channels_last
from spmd_compiler.local.own_ops import per_dim
from spmd_compiler.torch_private import inductor

aten = torch.ops.aten
Tensor = torch.Tensor
Ints = Sequence[int]
MAX_DILATION = 3  # beyond it, a tile of the depthwise kernel is mostly margin


class ConvParams(NamedTuple):
    """The arguments that a convolution and its backward share."""

    stride: Ints
    padding: Ints
    dilation: Ints
    transposed: bool
    output_padding: Ints
    groups: int

    @classmethod
    def of(cls, arguments: Sequence[Any], x: Tensor) -> ConvParams:
        stride, padding, dilation, transposed, extra, groups = arguments
        stride, padding, dilation, extra = (per_dim(each, x.ndim - 2) for each in (stride, padding, dilation, extra))
        return cls(stride, padding, dilation, transposed, extra, groups)

    def is_depthwise(self, x: Tensor, weight: Tensor) -> bool:
        return 1 < self.groups == x.shape[1] == weight.shape[0] and not self.transposed and set(self.stride) == {1}

    def adjoint_padding(self, kernel: Ints) -> list[int]:
        """Return the padding with which, at stride 1, the mirrored weights give the input's gradient."""
        return [step * (size - 1) - pad for size, pad, step in zip(kernel, self.padding, self.dilation)]

    def skips_pixels(self, weight: Tensor) -> bool:
        """Tell whether it is a 1x1 convolution with a stride."""
        is_plain = self.groups == 1 and not self.transposed and not any(self.padding)
        return is_plain and set(weight.shape[2:]) == {1} != set(self.stride)

    def cuts_patches(self, x: Tensor, weight: Tensor) -> bool:
        """Tell whether the windows tile the input, as those of a 1x1 convolution do."""
        is_plain = self.groups == 1 and not self.transposed and not any(self.padding) and set(self.dilation) == {1}
        fits = not any(size % step for size, step in zip(x.shape[2:], self.stride))
        return is_plain and fits and list(weight.shape[2:]) == list(self.stride)

    def writes_patches(self, weight: Tensor) -> bool:
        """Tell whether it is transposed, with windows that tile the output."""
        is_plain = self.groups == 1 and not any((*self.padding, *self.output_padding)) and set(self.dilation) == {1}
        return self.transposed and is_plain and list(weight.shape[2:]) == list(self.stride)


def _space(x: Tensor) -> list[int]:
    return list(range(2, x.ndim))


def _plus_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    """Add the bias as an op of its own, which Inductor fuses into the next loop."""
    return y if bias is None else y + bias.view([-1] + [1] * (y.ndim - 2))


# A convolution whose windows tile the input is a matrix product.


def _patches(x: Tensor, kernel: Ints) -> Tensor:
    """Make a matrix with a row for each window, which holds its taps and, within each, the channels."""
    cut = [size for extent, step in zip(x.shape[2:], kernel) for size in (extent // step, step)]
    x = x.movedim(1, -1).reshape(len(x), *cut, x.shape[1])
    x = x.permute(0, *range(1, len(cut), 2), *range(2, len(cut) + 1, 2), -1)
    return x.contiguous().view(-1, math.prod(kernel) * x.shape[-1])


def _unpatched(rows: Tensor, shape: Ints, kernel: Ints) -> Tensor:
    """Invert `_patches`."""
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
    """Apply the adjoint of `_every(stride)` on a tensor of `shape`: each pixel is the first of an empty patch."""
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
    """Add zeros, or drop rows, at the end of each spatial dimension."""
    return F.pad(x, [side for dim in reversed(_space(x)) for side in (0, shape[dim] - x.shape[dim])])


def _windows(x: Tensor, kernel: Ints, dilation: Ints) -> Tensor:
    """View what each position reads as [batch, channel, *position, *tap], in the leading spatial dimensions."""
    for dim, (size, step) in enumerate(zip(kernel, dilation), 2):
        x = x.unfold(dim, step * (size - 1) + 1, 1)[..., ::step]
    return x


def _depthwise(x: Tensor, weight: Tensor, padding: Ints, dilation: Ints) -> Tensor:
    kernel = weight.shape[2:]
    taps = weight.reshape(-1, *[1] * len(kernel), *kernel)
    return (_windows(_padded(x, padding), kernel, dilation) * taps).sum(list(range(-len(kernel), 0)))


# Any other convolution.

# ATen unfolds a small volume, and its result is then channels-first. These ops choose a path as they run, and always
# give channels-last. So a graph is the same for all sizes, and Inductor's loops around them store channels-last too.
_GEOMETRY = "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"


def _empty_channels_last(like: Tensor, shape: Ints) -> Tensor:
    return like.new_empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def _stored_channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().view(-1).view(len(x), *x.shape[2:], x.shape[1]).movedim(-1, 1)


@own_ops.define(f"convolve_volume(Tensor x, Tensor weight, {_GEOMETRY}) -> Tensor")
def _convolve_volume(x: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    params, kernel = ConvParams(*geometry), weight.shape[2:]
    if not params.transposed:
        return _empty_channels_last(x, [x.shape[0], len(weight), *cpp_ops.positions(x, kernel, *params[:3])])
    by_dim = zip(x.shape[2:], kernel, *params[:3], params.output_padding)
    space = [(size - 1) * hop - 2 * pad + step * (taps - 1) + extra + 1 for size, taps, hop, pad, step, extra in by_dim]
    return _empty_channels_last(x, [x.shape[0], weight.shape[1] * params.groups, *space])


def _run_convolve_volume(x: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    if _is_plain_volume(x, params := ConvParams(*geometry)):
        y = torch.mkldnn_convolution(x, weight, None, params.padding, params.stride, params.dilation, 1)
        return _stored_channels_last(y)
    return _stored_channels_last(aten.convolution(x, weight, None, *params))


@own_ops.define(f"volume_gradient(Tensor grad, Tensor x, Tensor weight, {_GEOMETRY}) -> Tensor")
def _volume_gradient(grad: Tensor, x: Tensor, *_: Any) -> Tensor:
    """Return the gradient of the input `x`."""
    return _empty_channels_last(grad, x.shape)


def _run_volume_gradient(grad: Tensor, x: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    params = ConvParams(*geometry)
    adjoint = params._replace(padding=params.adjoint_padding(weight.shape[2:]))
    if _takes_slow_path(x, params) and set(params.stride) == {1} and min(adjoint.padding) >= 0:
        return _run_convolve_volume(grad, as_channels_last(weight.transpose(0, 1).flip(_space(x))), *adjoint)
    return _stored_channels_last(aten.convolution_backward(grad, x, weight, None, *params, [True, False, False])[0])


own_ops.implement(_convolve_volume, _run_convolve_volume)
own_ops.implement(_volume_gradient, _run_volume_gradient)


def _is_plain_volume(x: Tensor, params: ConvParams) -> bool:
    return x.ndim == 5 and params.groups == 1 and not params.transposed and torch.backends.mkldnn.is_available()


def _takes_slow_path(x: Tensor, params: ConvParams) -> bool:
    """Tell whether ATen would unfold a volume. It judges the size without the width, and unfolds small ones."""
    return _is_plain_volume(x, params) and len(x) == 1 and math.prod(x.shape[:4]) <= 20480


def _convolve(x: Tensor, weight: Tensor, params: ConvParams) -> Tensor:
    if x.ndim == 5:
        return _convolve_volume(as_channels_last(x), as_channels_last(weight), *params)
    return aten.convolution(as_channels_last(x), as_channels_last(weight), None, *params)


def _input_gradient(grad: Tensor, x: Tensor, weight: Tensor, params: ConvParams) -> Tensor:
    operands = grad, as_channels_last(x), as_channels_last(weight)
    if x.ndim == 5:
        return _volume_gradient(*operands, *params)
    return aten.convolution_backward(*operands, None, *params, [True, False, False])[0]


def _dense_backward(grad: Tensor, x: Tensor, weight: Tensor, params: ConvParams, wanted: Sequence[bool]) -> Any:
    x = as_channels_last(x)
    if params.groups > 1:
        return aten.convolution_backward(grad, x, as_channels_last(weight), None, *params, [*wanted[:2], False])[:2]
    at_positions, windowed = (x, grad) if params.transposed else (grad, x)
    return (
        _input_gradient(grad, x, weight, params) if wanted[0] else None,
        cpp_ops.weight_gradient(at_positions, windowed, weight.shape[2:], *params[:3]) if wanted[1] else None,
    )


def _depthwise_backward(grad: Tensor, x: Tensor, weight: Tensor, params: ConvParams, wanted: Sequence[bool]) -> Any:
    kernel, dilation = weight.shape[2:], params.dilation
    gradients = (
        cpp_ops.depthwise(grad, weight, None, params.adjoint_padding(kernel), dilation, True)
        if max(dilation) <= MAX_DILATION
        else _input_gradient(grad, x, weight, params),
        *cpp_ops.depthwise_gradients(grad, as_channels_last(x), kernel, params.padding, dilation),
    )
    return tuple(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted))


def forward_float32(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any, activated: Ints = ()) -> Tensor:
    params = ConvParams.of(arguments, x)
    if x.ndim == 3:
        return aten.convolution(x, weight, bias, *params)
    if params.skips_pixels(weight):
        return _as_product(x[_every(params.stride)], weight, bias)
    if params.cuts_patches(x, weight):
        return _as_product(x, weight, bias, 0 in activated)
    if params.is_depthwise(x, weight) and x.ndim == 4 and max(params.dilation) <= MAX_DILATION:
        return cpp_ops.depthwise(as_channels_last(x), weight, bias, params.padding, params.dilation, False)
    if params.writes_patches(weight):
        return _plus_bias(_as_transposed_product(x, weight), bias)
    return _plus_bias(_convolve(x, weight, params), bias)


def backward_float32(
    grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *arguments: Any, activated: Ints = ()
) -> Any:
    params, wanted = ConvParams.of(arguments[:-1], x), arguments[-1]
    if x.ndim == 3:
        return aten.convolution_backward(grad, x, weight, bias_sizes, *params, wanted)
    grad = as_channels_last(grad)
    if params.skips_pixels(weight):
        sparse, for_weight = _product_backward(grad, x[_every(params.stride)], weight, wanted)
        gradients = _spread(sparse, x.shape, params.stride) if wanted[0] else None, for_weight
    elif params.cuts_patches(x, weight):
        gradients = _product_backward(grad, x, weight, wanted, 1 in activated)
    elif params.is_depthwise(x, weight) and x.ndim == 4:
        return _depthwise_backward(grad, x, weight, params, wanted)
    elif params.writes_patches(weight):
        for_weight = _product_backward(x, grad, weight, (False, wanted[1]))[1]
        gradients = _as_product(grad, weight, None) if wanted[0] else None, for_weight
    else:
        gradients = _dense_backward(grad, x, weight, params, wanted)
    return *gradients, total(grad, [0, *_space(grad)]) if wanted[2] else None


def workspace(x: Tensor, weight: Tensor, y: Tensor, params: ConvParams, backward: bool) -> int:
    """Return the temporary bytes of a convolution from `x` to `y`, as measured on torch 2.14."""
    unfolded = math.prod((len(x), *(x if params.transposed else y).shape[2:], *weight.shape[1:])) * x.itemsize
    if x.dtype == torch.float64:
        return 0 if params.is_depthwise(x, weight) else unfolded
    if x.ndim == 3 or params.cuts_patches(x, weight) or params.writes_patches(weight):
        return (y if params.transposed else x).nbytes * (math.prod(weight.shape[2:]) > 1)
    is_plain = params.groups == 1 and set(params.stride) == {1}
    if x.ndim == 5 and (params.transposed or (backward and not is_plain)):  # a transposed sample, an unfolded plane
        larger, smaller = (y, x) if params.transposed else (x, y)
        return (larger.nbytes + unfolded // smaller.shape[2]) // len(x)
    return 0


def forward_float64(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    """Convolve in float64. ATen would run a depthwise convolution as one small convolution for each channel."""
    params = ConvParams.of(arguments, x)
    if not params.is_depthwise(x, weight):
        return aten.convolution(x, weight, bias, *params)
    return _plus_bias(_depthwise(x, weight, params.padding, params.dilation), bias)


def backward_float64(grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *arguments: Any) -> Any:
    params, wanted, kernel = ConvParams.of(arguments[:-1], x), arguments[-1], weight.shape[2:]
    if not params.is_depthwise(x, weight):
        return aten.convolution_backward(grad, x, weight, bias_sizes, *params, wanted)
    remaining = params.adjoint_padding(kernel)
    windows = _windows(_padded(x, params.padding), kernel, params.dilation)
    return (
        _depthwise(grad, weight.flip(_space(x)), remaining, params.dilation) if wanted[0] else None,
        (windows * grad[(..., *[None] * len(kernel))]).sum([0, *_space(x)]).unsqueeze(1) if wanted[1] else None,
        grad.sum([0, *_space(x)]) if wanted[2] else None,
    )
