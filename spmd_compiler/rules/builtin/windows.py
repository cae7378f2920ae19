"""The geometry that convolution, pooling and unfolding share."""

from collections.abc import Sequence

from spmd_compiler.local.local_op import ShardInfo
from spmd_compiler.local.own_ops import per_dim
from spmd_compiler.rules.factors import RowWindow
from spmd_compiler.sharding.placements import Rows


def sliding(dim: int, kernel: int, stride: int, padding: int = 0, dilation: int = 1, fill: float = 0) -> RowWindow:
    # Position i covers rows i*stride - padding + dilation*j for j < kernel. So positions [a, b) reach from
    # the first row of position a to the last row of position b - 1.
    def rows(a: int, b: int) -> Rows:
        return (range(a * stride - padding, (b - 1) * stride - padding + dilation * (kernel - 1) + 1),)

    return RowWindow(dim, rows, fill)


def with_skipped_rows(window: RowWindow, stride: int, size: int) -> RowWindow:
    """Extend a window over the rows that the stride skips after it. If the rank holds them, this saves a copy."""

    def rows(a: int, b: int) -> Rows:
        (span,) = window.rows(a, b)
        return (range(span.start, max(span.stop, min(span.start + (b - a) * stride, size))),)

    return RowWindow(window.dim, rows, window.fill)


def local_padding(values: int | Sequence[int], info: ShardInfo, count: int) -> list[int]:
    """Return the padding of the last `count` dimensions, with 0 for sharded ones, whose halo holds the padding."""
    return [0 if info.is_sharded(dim) else value for dim, value in enumerate(per_dim(values, count), -count)]
