"""`grid_sample`. Its grid is a set of indices, and `indexing.py` describes the strategies."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from spmd_compiler.local import own_ops
from spmd_compiler.local.local_op import LocalOp
from spmd_compiler.local.sampling import BICUBIC, BILINEAR, FIRST_ROWS, REFLECTION, ZEROS, sample, to_pixels
from spmd_compiler.rules.builtin.indexing import INDEXING, unless_gathering
from spmd_compiler.rules.factors import Factor, Ring, Roles, RowWindow, ShardingOption, TensorSpec
from spmd_compiler.rules.known import Spans, in_blocks, range_between
from spmd_compiler.rules.registry import index_range_finder, local
from spmd_compiler.sharding.index_ranges import IndexRange, IndexRanges
from spmd_compiler.sharding.placements import SUM

aten = torch.ops.aten
CUDNN = aten.cudnn_grid_sampler.default, aten.cudnn_grid_sampler_backward.default
FORWARDS = aten.grid_sampler_2d, aten.grid_sampler_3d, CUDNN[0]
BACKWARDS = aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward


@index_range_finder(*FORWARDS, *BACKWARDS, CUDNN[1])
def indexed_rows(given: dict[str, Any]) -> Iterator[tuple[tuple[int, int], IndexRange | None]]:
    """Yield an index range for each pair of a spatial dimension of the result and one of the input."""
    given = _named_as_atens(given)
    x, grid = given["input"], given["grid"]
    if 0 in (*x.shape, *grid.shape):
        return
    for dim, source in np.ndindex(len(x.shape), len(x.shape)):
        if min(dim, source) < 2 or min(grid.shape[dim - 1], x.shape[source]) < 2:
            continue
        size, component = x.shape[source], np.array([len(x.shape) - 1 - source])
        ends = grid.bounds({dim - 1: in_blocks(grid.shape[dim - 1])[1], -1: (component, component)})
        least, greatest = (to_pixels(end, size, given["align_corners"]) for end in ends)
        margin = (given["interpolation_mode"] == BICUBIC) + 4 * torch.finfo(grid.dtype).eps * size
        least, greatest = least - margin, greatest + 1 + margin
        if given["padding_mode"] == REFLECTION:
            least, greatest = np.minimum(least, 2 * size - 3 - greatest), np.maximum(greatest, 1 - least)
        if given["padding_mode"] != ZEROS:
            least, greatest = _with_rows_for_nan(least, greatest, size, len(x.shape) == 5)
        yield (dim, source), range_between(grid.shape[dim - 1], least, greatest, size)


def _with_rows_for_nan(least: np.ndarray, greatest: np.ndarray, size: int, is_volume: bool) -> Spans:
    """Add the rows to which ATen clips a NaN: the first, or in a CPU's volume the last.

    Numbers get a row beyond those, by which a rank tells their part of its window from the part for NaN.
    """
    may_be_nan = np.isnan(least[-1]).any()
    least, greatest = np.minimum(least, size - 2), np.maximum(greatest, FIRST_ROWS)
    for first, last in [(0, FIRST_ROWS - 1), (size - 1, size - 1)][: may_be_nan * (1 + is_volume)]:
        least, greatest = (
            np.pad(x, [(0, 1), (0, 0)], constant_values=row) for x, row in ((least, first), (greatest, last))
        )
    return least, greatest


def _spatial(
    x: TensorSpec, of_points: list[Roles], of_rows: list[TensorSpec | None], index_ranges: IndexRanges
) -> Iterator[ShardingOption]:
    """Yield the options for the spatial dimensions.

    `of_points` has the roles for each dimension of the grid. `of_rows` are the tensors that have the input's shape.
    """
    summed: Roles = dict.fromkeys(of_rows[1:], SUM)
    by_point = [unless_gathering(roles | summed) for roles in of_points]
    yield from by_point
    if x.dtype not in (torch.float32, torch.float64):  # ATen's kernels round narrower coordinates each in its own way
        return
    last = list(of_points[0])[-1]  # the result that has the grid's shape
    for source in range(2, x.ndim):
        by_owner = unless_gathering({**dict.fromkeys(of_rows, source), last: SUM})
        yield by_owner
        for dim, roles in enumerate(of_points, 2):
            if near := dict(index_ranges).get((dim, source)):
                yield Factor(roles | dict.fromkeys(of_rows, RowWindow(source, near.rows)))
            if by_point[dim - 2].extent > 1:
                yield Ring(by_point[dim - 2], by_owner)


@INDEXING.rule(*FORWARDS)
def grid_sample(
    x: TensorSpec, grid: TensorSpec, out: TensorSpec, index_ranges: IndexRanges
) -> Iterator[ShardingOption]:
    yield Factor({x: 0, grid: 0, out: 0})
    yield Factor({x: 1, out: 1})
    yield from _spatial(x, [{grid: dim - 1, out: dim} for dim in range(2, x.ndim)], [x], index_ranges)


@INDEXING.rule(*BACKWARDS)
def grid_sample_backward(
    x: TensorSpec, input: TensorSpec, grid: TensorSpec, out: tuple[TensorSpec | None, ...], index_ranges: IndexRanges
) -> Iterator[ShardingOption]:
    yield Factor(dict.fromkeys([x, input, grid, *out], 0))
    yield Factor({x: 1, input: 1, out[0]: 1, out[1]: SUM})
    of_points: list[Roles] = [{x: dim, grid: dim - 1, out[1]: dim - 1} for dim in range(2, x.ndim)]
    yield from _spatial(input, of_points, [input, out[0]], index_ranges)


@local(*FORWARDS, *BACKWARDS, CUDNN[1])
def sample_from_shard(call: LocalOp) -> Any:
    info, given = _named_as_atens(call.infos)["input"], _named_as_atens(call.args)
    if max(info.sharded_dims, default=0) < 2:
        return call.run()
    modes = given["interpolation_mode"], given["padding_mode"], given["align_corners"]
    for_input = call.results[0] is not None
    return sample(given["input"], info, given["grid"], given.get("grad_output"), modes, for_input)


# On a GPU, the commonest form is cuDNN's, which treats NaN in its own way. Torch has no shape function for it.


def _named_as_atens(given: dict[str, Any]) -> dict[str, Any]:
    modes = {"interpolation_mode": BILINEAR, "padding_mode": ZEROS, "align_corners": True}
    return given | modes | {"input": given["self"]} if "self" in given else given


@INDEXING.rule(CUDNN[1])
def cudnn_sample_backward(
    x: TensorSpec, grid: TensorSpec, grad_output: TensorSpec, out: tuple[TensorSpec, ...], index_ranges: IndexRanges
) -> Iterator[ShardingOption]:
    return grid_sample_backward(grad_output, x, grid, out, index_ranges)


own_ops.supply_shapes(CUDNN[0], lambda x, grid: x.new_empty(*x.shape[:2], *grid.shape[1:3]))
own_ops.supply_shapes(CUDNN[1], lambda x, grid, _: (x.new_empty(x.shape), grid.new_empty(grid.shape)))
