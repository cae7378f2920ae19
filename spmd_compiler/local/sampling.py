"""`grid_sample` on the rows that a rank holds. All other rows count as zeros.

ATen's kernel runs on those rows, with a margin around them and a grid that is rescaled to match. The rescaling rounds,
and at a pixel's centre the last bit decides the gradient. So each point is first located in the global input, as ATen
would locate it, and then kept between the same two rows.

What a NaN or an infinite coordinate gives depends on the device, the padding and the number of dimensions. It is NaN,
zero, or what lies at the border. So the block has the input's own borders, and the kernel gets it unchanged.
"""

from typing import Any

import torch

from spmd_compiler.local import own_ops, rows
from spmd_compiler.local.local_op import ShardInfo
from spmd_compiler.sharding.placements import Rows

aten = torch.ops.aten
Tensor = torch.Tensor
BILINEAR, NEAREST, BICUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
FIRST_ROWS = 2  # that a point on the first border reads
# `cuts` has three numbers for each sharded dimension: the dimension, its global size, and the row at which `x` would
# start, were it all of a piece.
ARGUMENTS = "Tensor x, Tensor grid, int[] cuts, int mode, int padding, bool align_corners"


def to_pixels(coordinate: Any, size: int, align_corners: bool) -> Any:
    return (coordinate + 1) * ((size - 1) / 2) if align_corners else (coordinate + 1) * (size / 2) - 0.5


def sample(
    x: Tensor, info: ShardInfo, grid: Tensor, grad: Tensor | None, modes: tuple[int, int, bool], for_x: bool
) -> Any:
    """Sample from the shard `x`. With `grad`, return the gradients of `x` and of the grid instead."""
    block, cuts, layouts = x, [], {}
    for dim in [dim for dim in info.sharded_dims if dim > 1]:
        first, layouts[dim] = _with_margin(info, dim, *modes)
        block = rows.read_rows(block, dim, layouts[dim])
        cuts += [dim, info.global_shape[dim], first]
    if grad is None:
        return sample_block(block, grid, cuts, *modes)
    grad_x, grad_grid = sample_block_backward(grad, block, grid, cuts, *modes, for_x)
    if not for_x:
        return None, grad_grid
    for dim, spans in layouts.items():
        grad_x = rows.write_rows(grad_x, dim, spans, x.shape[dim])
    return grad_x, grad_grid


def _with_margin(info: ShardInfo, dim: int, mode: int, padding: int, align_corners: bool) -> tuple[int, Rows]:
    """Return the block's first global row, and the local rows that fill it. Beyond the input, those are its padding.

    Unless the padding is zeros, the block begins with the input's first rows, and ends with its last.
    """
    size, spans, margin = info.global_shape[dim], info.spans(dim), 4 if mode == BICUBIC else 2
    local = {row: at for at, row in enumerate(row for span in spans for row in span)}
    lap, runs = max(2 * (size - align_corners), 1), list[range]()
    before, after = ([], []) if padding == ZEROS else ([*range(FIRST_ROWS)], [size - 1])
    if padding != ZEROS and info.has_window(dim):
        spans = [span for span in spans if span.stop > FIRST_ROWS and span.start < size - 1] or spans
    wanted = [*range(spans[0].start - margin, spans[-1].stop + margin)]
    if padding == REFLECTION:
        wanted = [min(row % lap, lap - row % lap - (not align_corners)) for row in wanted]
    if padding != ZEROS:
        wanted = [min(max(row, 0), size - 1) for row in wanted]
    for at in map(local.get, before + wanted + after):
        if at is None:  # negative rows stand for zeros
            zeros = len(runs.pop()) if runs and runs[-1].start < 0 else 0
            runs.append(range(-1 - zeros, 0))
        else:
            continues = runs and runs[-1].start >= 0 and runs[-1].stop == at
            runs.append(range(runs.pop().start if continues else at, at + 1))
    return spans[0].start - margin - len(before), tuple(runs)


def _reflected(place: Tensor, size: int, padding: int, align_corners: bool) -> tuple[Tensor, Any]:
    """Reflect a position outside the input, if the padding does. Also return the derivative of that map."""
    sign: Any = 1
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    if padding == REFLECTION and span:
        distance = (place - low).abs()
        extra, is_mirrored = distance.fmod(span), (distance / span).floor() % 2 == 1
        sign = torch.where(is_mirrored != (place < low), -1, 1).to(torch.int8)
        place = torch.where(is_mirrored, span - extra, extra) + low
    return place, sign


def _rescaled(x: Tensor, grid: Tensor, cuts: list[int], *modes: Any) -> tuple[Tensor, list[tuple[int, Any, float]]]:
    """Rescale the grid to the block. Also return, for each changed component, the sign and size of its derivative."""
    (mode, padding, align_corners), grid, slopes = modes, grid.clone(memory_format=torch.contiguous_format), []
    for dim, size, first in zip(cuts[::3], cuts[1::3], cuts[2::3]):
        component, count = x.ndim - 1 - dim, x.shape[dim]
        if align_corners or (x.is_cpu and x.ndim == 5):
            place = to_pixels(grid[..., component], size, align_corners)
        else:  # the other kernels round the product and the difference only once
            place = (grid[..., component] + 1).double().mul_(size / 2).sub_(0.5).to(grid.dtype)
        place, sign = _reflected(place, size, padding, align_corners)
        if padding == ZEROS or mode == BICUBIC:  # its taps are padded one by one, by the margin
            is_inside, otherwise = place.isfinite(), place
        else:
            is_inside = (place > 0) & (place < size - 1)
            otherwise = place.clamp(max=size - 1).sub_(0.5).mul_(2).clamp_(-1, 1)  # a lone row counts as the first
        # A point that is far from the rank's rows reads only the margin, and not the borders beyond it.
        below, above = (0, 0) if padding == ZEROS else (FIRST_ROWS + 1.5, 2.5) if mode == BICUBIC else (FIRST_ROWS, 2)
        place = place.clamp(first + below, first + count - 1 - above)
        if mode == BILINEAR:
            slack, row = min(2 * torch.finfo(grid.dtype).eps * count, 0.25), place.floor()
            place.sub_(row).clamp_(slack, 1 - slack).add_(row.sub_(first))
        else:
            (place.round_() if mode == NEAREST else place).sub_(first)
        place.add_(0 if align_corners else 0.5).mul_(2 / (count - align_corners)).sub_(1)
        grid[..., component] = torch.where(is_inside, place, otherwise)
        slopes.append((component, sign, (size - align_corners) / (count - align_corners)))
    return grid, slopes


# These are custom ops, or Inductor would rescale the grid for all steps of a ring at once.


@own_ops.define(f"sample_block({ARGUMENTS}) -> Tensor")
def sample_block(x: Tensor, grid: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:2], *grid.shape[1:-1])


@own_ops.define(f"sample_block_backward(Tensor grad, {ARGUMENTS}, bool for_x) -> (Tensor, Tensor)")
def sample_block_backward(grad: Tensor, x: Tensor, grid: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape if rest[-1] else [0]), grid.new_empty(grid.shape)


def _forward(x: Tensor, grid: Tensor, cuts: list[int], *modes: Any) -> Tensor:
    return torch.grid_sampler(x, _rescaled(x, grid, cuts, *modes)[0], *modes).contiguous()


def _takes_cudnn(x: Tensor, modes: list[Any]) -> bool:
    """Tell whether `torch.grid_sampler` runs cuDNN's kernel."""
    fits = x.ndim == 4 and x.shape[1] <= 1024 and x.numel() < 1 << 31
    return fits and modes == [BILINEAR, ZEROS, True] and torch.cudnn_is_acceptable(x)


def _backward(grad: Tensor, x: Tensor, grid: Tensor, cuts: list[int], *rest: Any) -> tuple[Tensor, Tensor]:
    *modes, for_x = rest
    grid, slopes = _rescaled(x, grid, cuts, *modes)
    if x.is_cpu and x.ndim == 4 and modes[0] == BILINEAR and modes[1] != ZEROS:
        # This kernel ends the process on a NaN, which its forward takes for -1. Reflection makes a NaN of inf.
        grid.nan_to_num_(-1, 1 if modes[1] == BORDER else -1, -1)
    if _takes_cudnn(x, modes):
        grad_x, grad_grid = aten.cudnn_grid_sampler_backward(x, grid, grad.contiguous())
    else:
        kernel = aten.grid_sampler_2d_backward if x.ndim == 4 else aten.grid_sampler_3d_backward
        grad_x, grad_grid = kernel(grad, x, grid, *modes, [for_x, True])
    for component, sign, size in slopes:
        grad_grid[..., component].mul_(sign).mul_(size)
    return grad_x.contiguous() if for_x else x.new_empty(0), grad_grid.contiguous()


own_ops.implement(sample_block, _forward)
own_ops.implement(sample_block_backward, _backward)
