"""Trace the two halves of a convolution that `split_interior` has divided."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.ir.targets import HaloSlices
from spmd_compiler.local import rows
from spmd_compiler.passes.localize.messages import transfer_of
from spmd_compiler.passes.localize.ops import Kernel, run_op, share_of
from spmd_compiler.passes.localize.rank import Rank

Tensor = torch.Tensor
Finish = Callable[[HaloSlices], Tensor]
"""Computes the boundary regions from the halo slices, and returns the rank's whole result."""


def convolution_of(interior: fx.Node) -> fx.Node:
    return min(interior.users)


def convolve_interior(rank: Rank, node: fx.Node, shard: Tensor, weight: Tensor, bias: Tensor | None) -> Finish | None:
    """Compute the rows that read only the rank's own shard. Return None if there is no such row."""
    convolution = convolution_of(node)
    exchange = transfer_of(rank, convolution.all_input_nodes[0]).exchange
    parameters: Any = convolution.args[3:]
    dim, own, length = exchange.dim, exchange.own_span, exchange.length
    stride, extent = _along(parameters[0], dim), _along(parameters[2], dim) * (weight.shape[dim] - 1) + 1
    # Of `count` output rows, those in [first, last) read no halo slice and no padding.
    first, last, count = -(-own.start // stride), (own.stop - extent) // stride + 1, (length - extent) // stride + 1
    if first >= last or not shard.numel() or share_of(rank, convolution).is_idle:
        return None

    def convolve(x: Tensor, bias: Tensor | None, adapt: Callable[[Kernel], Kernel] = lambda kernel: kernel) -> Tensor:
        return run_op(rank, convolution, (x, weight, bias, *parameters), {}, for_some_rows=adapt)

    def rows_between(start: int, stop: int, slices: HaloSlices, bias: Tensor | None) -> Tensor:
        return convolve(exchange.join(shard, slices, span=range(start * stride, (stop - 1) * stride + extent)), bias)

    if stride == 1 and first == count - last and count == len(own) == shard.shape[dim]:
        # Zeros stand in for the halo slices, and the boundary regions are overwritten. That saves a concatenation.
        is_wide = shard.dtype in (torch.float32, torch.float64)  # narrower sums would be rounded twice
        early_bias, late_bias = (None, bias) if is_wide else (bias, None)
        padded = convolve(shard, early_bias, functools.partial(_with_padding, dim, first))

        def overwrite(slices: HaloSlices) -> Tensor:
            y = padded
            for start in (0, last) if first else ():
                y = rows.put_at(y, dim, start, rows_between(start, start + first, slices, early_bias))
            return y if late_bias is None else y + late_bias.view([-1] + [1] * (y.ndim - 2))

        return overwrite
    interior = rows_between(first, last, [], bias)

    def concatenate(slices: HaloSlices) -> Tensor:
        before = [rows_between(0, first, slices, bias)] if first else []
        after = [rows_between(last, count, slices, bias)] if last < count else []
        return rows.join([*before, interior, *after], interior, dim)

    return concatenate


def convolve_boundary(rank: Rank, node: fx.Node, args: Sequence[Any], finish: Finish | None) -> Tensor:
    received = ir.received_by(node.all_input_nodes[0])
    assert received
    return finish(rank.values[received]) if finish else run_op(rank, node, args, {})


def _with_padding(dim: int, size: int, kernel: Kernel) -> Kernel:
    """Adapt a convolution's kernel to pad both ends of `dim` with `size` zeros."""

    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, strides: Any, padding: Any, *rest: Any) -> Tensor:
        padding = [size if each == dim else _along(padding, each) for each in range(2, x.ndim)]
        return kernel(x, weight, bias, strides, padding, *rest)

    return convolve


def _along(values: Any, dim: int) -> int:
    """Pick a convolution's stride, padding or dilation for one dimension of its input."""
    return values[dim - 2] if len(values) > 1 else values[0]
