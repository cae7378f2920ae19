"""Sharded inputs and outputs, without a tensor subclass in the graph.

Two marker ops, each the other's backward, let Dynamo and autograd see a rank's own shape at a graph's edge and
the global shape inside. `canonicalize` erases them. Their `dims` name, for each mesh axis, the dimension that it
splits as `torch.chunk` does, or WHOLE.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from spmd_compiler.local import own_ops


@own_ops.define("to_global(Tensor x, int[] shape, int[] order, int[] dims) -> Tensor")
def to_global(x: torch.Tensor, shape: list[int], order: list[int], dims: list[int]) -> torch.Tensor:
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


@own_ops.define("to_local(Tensor x, int[] shape, int[] order, int[] dims) -> Tensor")
def to_local(x: torch.Tensor, shape: list[int], order: list[int], dims: list[int]) -> torch.Tensor:
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.inverse = list(inputs[0].shape), *inputs[2:]


for _marker, _inverse in ((to_global, to_local), (to_local, to_global)):
    torch.library.register_autograd(
        _marker, lambda ctx, grad, op=_inverse: (op(grad, *ctx.inverse), None, None, None), setup_context=_remember
    )


def marker_of(placeholder: fx.Node) -> fx.Node | None:
    return next((user for user in placeholder.users if user.target is to_global), None)
