"""Sharded inputs and outputs, without a tensor subclass in the graph.

Two marker ops, each the other's backward, let Dynamo and autograd see a rank's own shape at a graph's edge and
the global shape inside. `canonicalize` erases them. Their `dims` name, for each mesh axis, the dimension that it
splits as `torch.chunk` does, or WHOLE.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler.sharding.placements import REPLICATE, Layout, Shard, chunk_bounds
from spmd_compiler.transport import collectives

WHOLE = -1


@collectives.define("to_global(Tensor x, int[] shape, int[] order, int[] dims) -> Tensor")
def to_global(x: torch.Tensor, shape: list[int], order: list[int], dims: list[int]) -> torch.Tensor:
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


@collectives.define("to_local(Tensor x, int[] shape, int[] order, int[] dims) -> Tensor")
def to_local(x: torch.Tensor, shape: list[int], order: list[int], dims: list[int]) -> torch.Tensor:
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.inverse = list(inputs[0].shape), *inputs[2:]


for _marker, _inverse in ((to_global, to_local), (to_local, to_global)):
    torch.library.register_autograd(
        _marker, lambda ctx, grad, op=_inverse: (op(grad, *ctx.inverse), None, None, None), setup_context=_remember
    )


def edge_layout(shape: Sequence[int], dims: Sequence[int], mesh: Sequence[int]) -> Layout:
    return tuple(
        REPLICATE if dim == WHOLE or ranks == 1 else Shard(dim, chunk_bounds(shape[dim], ranks))
        for dim, ranks in zip(dims, mesh)
    )


def edge_dims(layout: Layout) -> list[int]:
    """The nearest that a DTensor can get to `layout`. It cannot split two factors of one dimension."""
    dims: list[int] = []
    for placement in layout:
        dims.append(placement.dim if isinstance(placement, Shard) and placement.dim not in dims else WHOLE)
    return dims


def marker_of(placeholder: fx.Node) -> fx.Node | None:
    return next((user for user in placeholder.users if user.target is to_global), None)


def split_axes(dims: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis, dim in enumerate(dims) if dim != WHOLE)
