"""A convolution's weight gradient in Triton, from operands in half precision, summed in float32.

Each program sums over its own part of the pixels, and the parts are added afterwards. So no atomics are needed, and
the result is reproducible. An image's size is no constant of a kernel, so that another size compiles nothing. The block
sizes were measured on an H100. The host limits many steps, so all that follows from shapes is worked out only once.
"""

# Triton has no lists, so its loops build tuples.
# mypy: disable-error-code="assignment"

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

Tensor = torch.Tensor
Ints = Sequence[int]
Launcher = Callable[..., Tensor]
MAX_DEPTHWISE_WINDOW = 7  # the sums of a larger one do not fit into a thread's registers
MIN_STEPS, MIN_ROWS = 4, 16  # of a program, so that its results take less time than its loop


class Image(NamedTuple):
    """A channels-last tensor, with three spatial dimensions."""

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


def weight_gradient(
    grad: Tensor, x: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Tensor:
    """Return [output channel, *kernel, input channel]."""
    window = tuple(kernel), tuple(stride), tuple(padding), tuple(dilation)
    with torch.cuda.device(device := x.get_device()):
        return _launcher(grad.shape, grad.stride(), x.shape, x.stride(), window, groups, device)(grad, x)


@functools.lru_cache(maxsize=4096)
def _launcher(
    grad_shape: Ints, grad_strides: Ints, shape: Ints, strides: Ints, window: Sequence[Ints], groups: int, device: int
) -> Launcher:
    (place_grad, of_grad), (place_x, of_x) = _as_image(grad_shape, grad_strides), _as_image(shape, strides)
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    launch = _image_launcher(of_grad, of_x, Window(*window), groups, processors)
    return lambda grad, x: launch(place_grad(grad), place_x(x))


def _bound(kernel: Any, grid: tuple[int, int, int], *numbers: int, **options: int) -> Callable[..., None]:
    """Return a function of a kernel's tensors. It skips Triton's search for the compiled kernel, which is slow."""
    compiled: dict[tuple[Any, ...], Callable[..., None]] = {}

    def launch(*tensors: Tensor) -> None:
        key = tensors[0].dtype, *[each.data_ptr() % 16 for each in tensors]  # what Triton specializes on
        if run := compiled.get(key):
            run(*tensors, *numbers)
        else:
            compiled[key] = kernel[grid](*tensors, *numbers, **options)[grid]

    return launch


def _as_image(shape: Ints, strides: Ints) -> tuple[Launcher, Image]:
    """Have a tensor copied unless it is channels-last, as cuDNN does. ATen's copy takes longer than the gradient."""
    if image := _image(shape, strides):
        return lambda x: x, image
    (batch, channels, *size), missing = shape, 5 - len(shape)
    block_c = min(triton.next_power_of_2(channels), 64)
    rows, block_rows, block_w = batch * math.prod(size[:-1]), 128 // block_c, 32
    sizes = rows, *[1] * missing, *size, *strides[:2], *[0] * missing, *strides[2:]
    count = triton.cdiv(rows, block_rows) * triton.cdiv(size[-1], block_w) * triton.cdiv(channels, block_c)
    run = _bound(to_channels_last, (count, 1, 1), *sizes, channels, block_rows if rows > 1 else 1, block_w, block_c)

    def copy(x: Tensor) -> Tensor:
        run(x, out := x.new_empty(x.numel()))
        return out

    steps = [channels * math.prod(size[dim:]) for dim in range(len(size) + 1)]
    return copy, _as_image(shape, (steps[0], 1, *steps[1:]))[1]


def _image(shape: Ints, strides: Ints) -> Image | None:
    batch, channel, *outer, pixel = (stride * (size > 1) for size, stride in zip(shape, strides))
    pixel, missing = pixel if shape[-1] > 1 else shape[1], 5 - len(shape)
    if not pixel or (shape[1] > 1 and channel != 1) or any(each % pixel for each in (batch, *outer)):
        return None
    in_pixels = tuple(each // pixel for each in (batch, *[0] * missing, *outer))
    return Image(shape[0], shape[1], (*[1] * missing, *shape[2:]), in_pixels, pixel)


def _image_launcher(grad: Image, x: Image, window: Window, groups: int, processors: int) -> Launcher:
    kernel = window.kernel
    window = Window(*((*[fill] * (3 - len(kernel)), *each) for fill, each in zip((1, 1, 0, 1), window)))
    is_plain = {*window.stride, *window.dilation} == {1} and len(kernel) == 2
    if is_plain and groups == x.channels == grad.channels > 1 and max(kernel) <= MAX_DEPTHWISE_WINDOW:
        return _depthwise_launcher(grad, x, window, processors)
    # Small groups run together, for wide loads. Only the blocks on the diagonal of their result are used.
    outputs, inputs = grad.channels // groups, x.channels // groups
    joined = next(count for count in range(max(32 // max(inputs, outputs), 1), 0, -1) if groups % count == 0)
    launch = _dense_launcher(grad, x, window, groups // joined, processors, [grad.channels, *kernel, inputs * joined])

    def diagonal(grad: Tensor, x: Tensor) -> Tensor:
        blocks = launch(grad, x).view(-1, joined, outputs, *kernel, joined, inputs)
        return blocks.diagonal(0, 1, -2).movedim(-1, 1).contiguous().flatten(0, 2)

    return launch if joined == 1 else diagonal


def _dense_launcher(grad: Image, x: Image, window: Window, groups: int, processors: int, shape: Ints) -> Launcher:
    taps, result_strides = math.prod(window.kernel), (math.prod(shape[1:]), shape[-1], 1)
    # The operand that the window slides over is read once for each tap. Without a stride, that may be either.
    if swaps := set(window.stride) == {groups} == {1} and grad.channels < x.channels:
        grad, x, result_strides = x, grad, result_strides[::-1]
        window = Window(*window[:2], *([-each for each in values] for values in window[2:]))
    outputs, inputs, (depth, height, width) = grad.channels // groups, x.channels // groups, grad.size
    # Unless 16 bytes are loaded at a time, the addresses of large blocks fill the registers.
    is_aligned = math.gcd(inputs, outputs, x.pixel, grad.pixel) % 8 == 0
    block_m, pixels, stages, slots = (128, 64, 3, 2 * processors) if is_aligned else (64, 32, 2, 4 * processors)
    block_m = min(block_m, max(triton.next_power_of_2(taps * inputs), 64))
    block_k = min(128, max(triton.next_power_of_2(outputs), 16))
    shapes = [(rows, pixels // rows) for rows in (1, 2, 4, 8)]
    block_h, block_w = min(shapes, key=lambda each: triton.cdiv(height, each[0]) * triton.cdiv(width, each[1]))
    patches = grad.batch * depth * triton.cdiv(height, block_h) * triton.cdiv(width, block_w)
    tiles = triton.cdiv(taps * inputs, block_m) * triton.cdiv(outputs, block_k)
    waves = 1 if slots % (tiles * groups) < slots / 4 else 2
    steps = max(triton.cdiv(patches, max(waves * slots // (tiles * groups), 1)), MIN_STEPS)
    grid = tiles, triton.cdiv(patches, steps), groups
    sizes = steps, patches, *grad.size, *x.size, *window.padding, *grad.strides, *x.strides
    constants = grad.pixel, x.pixel, outputs, inputs, *window.kernel, *window.stride, *window.dilation
    arguments = *sizes, *constants, *result_strides, block_m, block_k, block_h, block_w
    warps = 8 if block_m == block_k == 128 else 4
    launch = _summed(_bound(dense_gradient, grid, *arguments, num_warps=warps, num_stages=stages), grid[1], shape)
    return (lambda grad, x: launch(x, grad)) if swaps else launch


def _depthwise_launcher(grad: Image, x: Image, window: Window, processors: int) -> Launcher:
    block_w, block_c, kernel = 8, 32, window.kernel[1:]
    columns, blocks = grad.batch * triton.cdiv(grad.size[2], block_w), triton.cdiv(x.channels, block_c)
    rows = max(triton.cdiv(x.size[1], max(3 * processors // (columns * blocks), 1)), MIN_ROWS)
    count = columns * triton.cdiv(x.size[1], rows)
    sizes = rows, *grad.size[1:], *x.size[1:], *window.padding[1:], *grad.strides[::2], *x.strides[::2]
    arguments = *sizes, grad.pixel, x.pixel, x.channels, *kernel, block_w, block_c
    run = _bound(depthwise_gradient, (count * blocks, 1, 1), *arguments, num_warps=4)
    return _summed(run, count, [x.channels, *kernel, 1], math.prod(kernel))


def _summed(run: Callable[..., None], count: int, shape: Ints, rows: int = 1) -> Launcher:
    """Have `run` write `count` parts, and add them. Each is a matrix of `rows`, and the result is its transpose."""
    size, (block_parts, block) = math.prod(shape), (4, 512) if count <= 32 else (64, 32)
    add = _bound(add_parts, (triton.cdiv(size, block), 1, 1), count, size, rows, block_parts, block)

    def launch(grad: Tensor, x: Tensor) -> Tensor:
        out = x.new_empty(shape, dtype=torch.float32)
        if count == rows == 1:
            run(grad, x, out)
        else:
            run(grad, x, parts := out.new_empty(count * size))
            add(parts, out)
        return out

    return launch


def _jit(function: Callable[..., None]) -> Any:
    """Compile a kernel once for all values of its `tl.int32` and `tl.int64` arguments."""
    sizes = [name for name, kind in function.__annotations__.items() if kind in (tl.int32, tl.int64)]
    return triton.jit(function, do_not_specialize=sizes)


# fmt: off
@_jit
def to_channels_last(
    x: tl.tensor, out: tl.tensor, rows: tl.int32, depth: tl.int32, height: tl.int32, width: tl.int32,
    x_n: tl.int64, x_c: tl.int64, x_d: tl.int64, x_h: tl.int64, X_W: tl.constexpr,
    C: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_W: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:
    # fmt: on
    BLOCKS: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    patch, across = tl.program_id(0) // BLOCKS, tl.cdiv(width, BLOCK_W)
    row = (patch // across * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None, None]
    w = (patch % across * BLOCK_W + tl.arange(0, BLOCK_W)).to(tl.int64)[None, :, None]
    c = (tl.program_id(0) % BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C))[None, None, :]
    plane, inside = row // height, (row < rows) & (w < width) & (c < C)
    values = tl.load(x + plane // depth * x_n + plane % depth * x_d + row % height * x_h + c * x_c + w * X_W, inside)
    tl.store(out + (row.to(tl.int64) * width + w) * C + c, values, inside)


# fmt: off
@_jit
def add_parts(
    parts: tl.tensor, out: tl.tensor, count: tl.int32, size: tl.tensor,
    ROWS: tl.constexpr, BLOCK_PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    # fmt: on
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK_PARTS, BLOCK), tl.float32)
    for first in range(0, count, BLOCK_PARTS):
        part = (first + tl.arange(0, BLOCK_PARTS)).to(tl.int64)[:, None]
        total += tl.load(parts + part * size + at[None, :], (part < count) & (at < size)[None, :], 0.0)
    places = at if ROWS == 1 else at % (size // ROWS) * ROWS + at // (size // ROWS)
    tl.store(out + places, tl.sum(total, 0), at < size)


# fmt: off
@_jit
def dense_gradient(
    grad: tl.tensor, x: tl.tensor, out: tl.tensor, steps: tl.int32, patches: tl.int32,
    depth: tl.int32, height: tl.int32, width: tl.int32, x_depth: tl.int32, x_height: tl.int32, x_width: tl.int32,
    front: tl.int32, top: tl.int32, left: tl.int32,
    grad_n: tl.int64, grad_d: tl.int64, grad_h: tl.int64, x_n: tl.int64, x_d: tl.int64, x_h: tl.int64,
    GRAD_PIXEL: tl.constexpr, X_PIXEL: tl.constexpr, K: tl.constexpr, C: tl.constexpr,
    KERNEL_D: tl.constexpr, KERNEL_H: tl.constexpr, KERNEL_W: tl.constexpr,
    STRIDE_D: tl.constexpr, STRIDE_H: tl.constexpr, STRIDE_W: tl.constexpr,
    DILATION_D: tl.constexpr, DILATION_H: tl.constexpr, DILATION_W: tl.constexpr,
    OUT_K: tl.constexpr, OUT_TAP: tl.constexpr, OUT_C: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:
    # fmt: on
    """Multiply [tap and input channel m, pixel] by [pixel, output channel k], over `steps` patches of pixels."""
    M: tl.constexpr = KERNEL_D * KERNEL_H * KERNEL_W * C
    TILES: tl.constexpr = (M + BLOCK_M - 1) // BLOCK_M
    tile, part, group = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    m, k = tile % TILES * BLOCK_M + tl.arange(0, BLOCK_M), tile // TILES * BLOCK_K + tl.arange(0, BLOCK_K)
    tap, pixel = m // C, tl.arange(0, BLOCK_H * BLOCK_W)
    tap_d = tap // (KERNEL_H * KERNEL_W) * DILATION_D - front
    tap_h = tap // KERNEL_W % KERNEL_H * DILATION_H - top
    tap_w = tap % KERNEL_W * DILATION_W - left
    row, column = pixel // BLOCK_W, pixel % BLOCK_W
    grad += ((row * grad_h + column) * GRAD_PIXEL)[:, None] + (group * K + k)[None, :]
    of_taps = (tap_d * x_d + tap_h * x_h + tap_w) * X_PIXEL + group * C + m % C
    x += of_taps[:, None] + ((row * STRIDE_H * x_h + column * STRIDE_W) * X_PIXEL)[None, :]

    across, down, first = tl.cdiv(width, BLOCK_W), tl.cdiv(height, BLOCK_H), part * steps
    w, h = first % across * BLOCK_W, first // across % down * BLOCK_H
    d, n = first // (across * down) % depth, first // (across * down * depth)
    total = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for _ in range(tl.minimum(steps, patches - first)):
        inside = (h + row < height) & (w + column < width)
        # As an unsigned number, a negative index is too large.
        seen = ((m < M) & ((d * STRIDE_D + tap_d).to(tl.uint32) < x_depth))[:, None] & inside[None, :]
        seen &= (tap_h[:, None] + ((h + row) * STRIDE_H)[None, :]).to(tl.uint32) < x_height
        seen &= (tap_w[:, None] + ((w + column) * STRIDE_W)[None, :]).to(tl.uint32) < x_width
        corner = n * x_n + d * STRIDE_D * x_d + h * STRIDE_H * x_h + w * STRIDE_W
        windows = tl.load(x + corner * X_PIXEL, seen, 0.0)
        corner = n * grad_n + d * grad_d + h * grad_h + w
        total = tl.dot(windows, tl.load(grad + corner * GRAD_PIXEL, inside[:, None] & (k < K)[None, :], 0.0), total)
        w += BLOCK_W
        h += tl.where(w >= width, BLOCK_H, 0)
        d += tl.where(h >= height, 1, 0)
        n += tl.where(d >= depth, 1, 0)
        w, h, d = tl.where(w >= width, 0, w), tl.where(h >= height, 0, h), tl.where(d >= depth, 0, d)
    out += (part * tl.num_programs(2) + group).to(tl.int64) * K * M
    places = (k * OUT_K)[None, :] + (m if OUT_C == 1 and OUT_TAP == C else tap * OUT_TAP + m % C * OUT_C)[:, None]
    tl.store(out + places, total, (m < M)[:, None] & (k < K)[None, :])


# fmt: off
@_jit
def depthwise_gradient(
    grad: tl.tensor, x: tl.tensor, out: tl.tensor, rows: tl.int32,
    height: tl.int32, width: tl.int32, x_height: tl.int32, x_width: tl.int32, top: tl.int32, left: tl.int32,
    grad_n: tl.int64, grad_h: tl.int64, x_n: tl.int64, x_h: tl.int64,
    GRAD_PIXEL: tl.constexpr, X_PIXEL: tl.constexpr, C: tl.constexpr, KERNEL_H: tl.constexpr, KERNEL_W: tl.constexpr,
    BLOCK_W: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:
    # fmt: on
    """Walk down `rows` of `x`. A thread holds every tap's sum for two channels, and the gradient's last rows."""
    BLOCKS: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    part, across, down = tl.program_id(0) // BLOCKS, tl.cdiv(width, BLOCK_W), tl.cdiv(x_height, rows)
    c = tl.max_contiguous(tl.program_id(0) % BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C), 2)[None, :]
    w = (part % across * BLOCK_W + tl.arange(0, BLOCK_W))[:, None]
    first, n, inside = part // across % down * rows, part // (across * down), (c < C) & (w < width)
    grad += (n * grad_n + w) * GRAD_PIXEL + c
    x += (n * x_n + w - left) * X_PIXEL + c

    totals, held = (), ()
    for _ in tl.static_range(KERNEL_H * KERNEL_W):
        totals += (tl.zeros((BLOCK_W, BLOCK_C), tl.float32),)
    for i in tl.static_range(1, KERNEL_H):
        held += (_row(grad, first + top - i, grad_h * GRAD_PIXEL, height, inside).to(tl.float32),)
    # Each row is loaded one step ahead, which hides the memory's latency.
    next_grad = _row(grad, first + top, grad_h * GRAD_PIXEL, height, inside)
    next_x = _shifted_rows(x, first, x_h, x_height, w - left, x_width, inside, X_PIXEL, KERNEL_W)
    for h in range(first, tl.minimum(first + rows, x_height)):
        grads, shifted = (next_grad.to(tl.float32),) + held, next_x  # noqa: RUF005
        next_grad = _row(grad, h + 1 + top, grad_h * GRAD_PIXEL, height, inside)
        next_x = _shifted_rows(x, h + 1, x_h, x_height, w - left, x_width, inside, X_PIXEL, KERNEL_W)
        sums, kept = (), ()
        for i in tl.static_range(KERNEL_H):
            for j in tl.static_range(KERNEL_W):
                sums += (totals[i * KERNEL_W + j] + grads[i] * shifted[j].to(tl.float32),)
        for i in tl.static_range(KERNEL_H - 1):
            kept += (grads[i],)
        totals, held = sums, kept
    out += part.to(tl.int64) * (KERNEL_H * KERNEL_W * C) + c
    for tap in tl.static_range(KERNEL_H * KERNEL_W):
        tl.store(out + tap * C, tl.sum(totals[tap], 0, keep_dims=True), c < C)


@triton.jit
def _row(x: tl.tensor, h: tl.tensor, stride: tl.tensor, height: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(x + h * stride, inside & (h >= 0) & (h < height), 0.0)


# fmt: off
@triton.jit
def _shifted_rows(
    x: tl.tensor, h: tl.tensor, stride: tl.tensor, height: tl.tensor, w: tl.tensor, width: tl.tensor, inside: tl.tensor,
    PIXEL: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tuple:
    # fmt: on
    found = ()
    for j in tl.static_range(COUNT):
        found += (_row(x + j * PIXEL, h, stride * PIXEL, height, inside & ((w + j).to(tl.uint32) < width)),)
    return found
