"""Chooses the launches of `triton_gradients` for a convolution. The block sizes were measured on an H100."""

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch

from spmd_compiler.torch_private.triton_launches import Launch, Operand

Ints = Sequence[int]
MAX_DEPTHWISE_WINDOW = 7  # the sums of a larger one do not fit into a thread's registers
MIN_STEPS, MIN_ROWS = 4, 16  # of a program, so that its results take less time than its loop


class Image(NamedTuple):
    """A channels-last tensor, with three spatial dimensions."""

    source: int | Launch
    batch: int
    channels: int
    size: tuple[int, ...]
    strides: tuple[int, ...]  # of the batch, the depth and the height, in pixels
    pixel: int  # the stride of the width


class Window(NamedTuple):
    kernel: Ints
    stride: Ints
    padding: Ints
    dilation: Ints


def is_depthwise(outputs: int, inputs: int, window: Window, groups: int) -> bool:
    """Tell whether the kernel for depthwise convolutions applies."""
    is_plain = {*window.stride, *window.dilation} == {1} and len(window.kernel) == 2
    return is_plain and groups == inputs == outputs > 1 and max(window.kernel) <= MAX_DEPTHWISE_WINDOW


@functools.lru_cache(maxsize=4096)
def of_weight(
    of_grad: Operand, of_x: Operand, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Launch:
    """Return the launch whose result is [output channel, *kernel, input channel]."""
    grad, x, window = _as_image(0, of_grad), _as_image(1, of_x), Window(kernel, stride, padding, dilation)
    processors = torch.cuda.get_device_properties(of_x.device).multi_processor_count
    shape = grad.channels, *kernel, x.channels // groups
    in_3d = Window(*((*[fill] * (3 - len(kernel)), *each) for fill, each in zip((1, 1, 0, 1), window)))
    if is_depthwise(grad.channels, x.channels, window, groups):
        return _summed(_depthwise(grad, x, in_3d, processors, shape), math.prod(kernel))
    return _summed(_dense(grad, x, in_3d, groups, processors, shape))


def _as_image(source: int | Launch, operand: Operand) -> Image:
    """Have a tensor copied unless it is channels-last, as cuDNN does. ATen's copy takes longer than the gradient."""
    shape, strides = operand.shape, operand.strides
    if image := _image(source, shape, strides):
        return image
    (batch, channels, *size), missing = shape, 5 - len(shape)
    block_c = min(_next_power_of_2(channels), 64)
    rows, block_rows, block_w = batch * math.prod(size[:-1]), 128 // block_c, 32
    sizes = rows, *[1] * missing, *size, *strides[:2], *[0] * missing, *strides[2:]
    count = _blocks(rows, block_rows) * _blocks(size[-1], block_w) * _blocks(channels, block_c)
    numbers = *sizes, channels, block_rows if rows > 1 else 1, block_w, block_c
    copy = Launch(_kernels().to_channels_last, (count, 1, 1), (source,), (math.prod(shape),), operand.dtype, numbers)
    steps = [channels * math.prod(size[dim:]) for dim in range(len(size) + 1)]
    return _as_image(copy, operand._replace(strides=(steps[0], 1, *steps[1:])))


def _image(source: int | Launch, shape: Ints, strides: Ints) -> Image | None:
    batch, channel, *outer, pixel = (stride * (size > 1) for size, stride in zip(shape, strides))
    pixel, missing = pixel if shape[-1] > 1 else shape[1], 5 - len(shape)
    if not pixel or (shape[1] > 1 and channel != 1) or any(each % pixel for each in (batch, *outer)):
        return None
    in_pixels = tuple(each // pixel for each in (batch, *[0] * missing, *outer))
    return Image(source, shape[0], shape[1], (*[1] * missing, *shape[2:]), in_pixels, pixel)


def _dense(grad: Image, x: Image, window: Window, groups: int, processors: int, shape: Ints) -> Launch:
    taps, result_strides = math.prod(window.kernel), (math.prod(shape[1:]), shape[-1], 1)
    # The operand that the window slides over is read once for each tap. Without a stride, that may be either.
    if set(window.stride) == {groups} == {1} and grad.channels < x.channels:
        grad, x, result_strides = x, grad, result_strides[::-1]
        window = Window(*window[:2], *([-each for each in values] for values in window[2:]))
    outputs, inputs, (depth, height, width) = grad.channels // groups, x.channels // groups, grad.size
    # Unless 16 bytes are loaded at a time, the addresses of large blocks fill the registers.
    is_aligned = math.gcd(inputs, outputs, x.pixel, grad.pixel) % 8 == 0
    block_m, pixels, stages, slots = (128, 64, 3, 2 * processors) if is_aligned else (64, 32, 2, 4 * processors)
    block_m = min(block_m, max(_next_power_of_2(taps * inputs), 64))
    block_k = min(128, max(_next_power_of_2(outputs), 16))
    shapes = [(rows, pixels // rows) for rows in (1, 2, 4, 8)]
    block_h, block_w = min(shapes, key=lambda each: _blocks(height, each[0]) * _blocks(width, each[1]))
    patches = grad.batch * depth * _blocks(height, block_h) * _blocks(width, block_w)
    tiles = _blocks(taps * inputs, block_m) * _blocks(outputs, block_k)
    waves = 1 if slots % (tiles * groups) < slots / 4 else 2
    steps = max(_blocks(patches, max(waves * slots // (tiles * groups), 1)), MIN_STEPS)
    grid = tiles, _blocks(patches, steps), groups
    sizes = steps, patches, *grad.size, *x.size, *window.padding, *grad.strides, *x.strides
    constants = grad.pixel, x.pixel, outputs, inputs, *window.kernel, *window.stride, *window.dilation
    numbers = *sizes, *constants, *result_strides, block_m, block_k, block_h, block_w
    warps, sources = 8 if block_m == block_k == 128 else 4, (grad.source, x.source)
    return Launch(_kernels().dense_gradient, grid, sources, (grid[1], *shape), torch.float32, numbers, warps, stages)


def _depthwise(grad: Image, x: Image, window: Window, processors: int, shape: Ints) -> Launch:
    block_w, block_c, kernel = 8, 32, window.kernel[1:]
    columns, blocks = grad.batch * _blocks(grad.size[2], block_w), _blocks(x.channels, block_c)
    rows = max(_blocks(x.size[1], max(3 * processors // (columns * blocks), 1)), MIN_ROWS)
    count = columns * _blocks(x.size[1], rows)
    sizes = rows, *grad.size[1:], *x.size[1:], *window.padding[1:], *grad.strides[::2], *x.strides[::2]
    numbers = *sizes, grad.pixel, x.pixel, x.channels, *kernel, block_w, block_c
    grid, sources = (count * blocks, 1, 1), (grad.source, x.source)
    return Launch(_kernels().depthwise_gradient, grid, sources, (count, *shape), torch.float32, numbers)


def _summed(parts: Launch, rows: int = 1) -> Launch:
    """Add the parts along the first dimension. Each is a matrix of `rows`, and the result is its transpose."""
    count, shape = parts.shape[0], parts.shape[1:]
    if count == rows == 1:
        return parts._replace(shape=shape)
    size, (block_parts, block) = math.prod(shape), (4, 512) if count <= 32 else (64, 32)
    numbers = count, size, rows, block_parts, block
    return Launch(_kernels().add_parts, (_blocks(size, block), 1, 1), (parts,), shape, torch.float32, numbers)


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _kernels() -> ModuleType:
    from spmd_compiler.kernels import triton_gradients  # a CPU's build of torch has no Triton

    return triton_gradients
