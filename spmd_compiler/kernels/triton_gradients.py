"""Triton kernels of a convolution's weight gradient, from operands in half precision, summed in float32.

Each program sums over its own part of the pixels, and the parts are added afterwards. So no atomics are needed, and
the result is reproducible. An image's size is no constant of a kernel, so that another size compiles nothing op by op.
"""

# Triton has no lists, so its loops build tuples.
# mypy: disable-error-code="assignment"

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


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
    x_n, x_c, x_d, x_h = _long(x_n), _long(x_c), _long(x_d), _long(x_h)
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
    grad_n, grad_d, grad_h = _long(grad_n), _long(grad_d), _long(grad_h)
    x_n, x_d, x_h = _long(x_n), _long(x_d), _long(x_h)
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
    grad_n, grad_h, x_n, x_h = _long(grad_n), _long(grad_h), _long(x_n), _long(x_h)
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
def _long(stride: tl.tensor) -> tl.tensor:
    """Inductor ignores annotations. It passes a number in 32 bits if that fits, though its multiples may not."""
    return tl.cast(stride, tl.int64)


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
