"""Two marker ops that give a graph sharded inputs and outputs without a tensor subclass.

`to_global` and `to_local` are each other's backward. With them, Dynamo and autograd see local shapes at a graph's
inputs and outputs, and global shapes inside. `canonicalize` erases them. `encode` writes their `layout` argument.
"""

import functools
import itertools
from typing import Any

import torch
from torch import fx

from spmd_compiler.local import own_ops
from spmd_compiler.local.memory_order import in_order
from spmd_compiler.sharding.placements import REPLICATE, Layout, Shard


@own_ops.define("to_global(Tensor x, int[] shape, int[] order, int[] layout) -> Tensor")
def to_global(x: torch.Tensor, shape: list[int], order: list[int], layout: list[int]) -> torch.Tensor:
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


@own_ops.define("to_local(Tensor x, int[] shape, int[] order, int[] layout) -> Tensor")
def to_local(x: torch.Tensor, shape: list[int], order: list[int], layout: list[int]) -> torch.Tensor:
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.set_materialize_grads(False)
    ctx.inverse = list(inputs[0].shape), *inputs[2:]


def _backward(inverse: Any, ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    return None if grad is None else inverse(grad, *ctx.inverse), None, None, None


def _simulated_kernel(x: torch.Tensor, shape: list[int], order: list[int], layout: list[int]) -> torch.Tensor:
    """Copy `x`. A marker only runs where one process simulates all ranks, and holds tensors at their global shape."""
    return in_order(x, order)


for _marker, _inverse in ((to_global, to_local), (to_local, to_global)):
    own_ops.implement(_marker, _simulated_kernel)
    torch.library.register_autograd(_marker, functools.partial(_backward, _inverse), setup_context=_remember)


def encode(layout: Layout) -> list[int]:
    """Flatten a layout to integers. Each mesh axis has a count, and then a shard's dimension, repeats and bounds."""
    fields = ([p.dim, p.repeats, *p.bounds] if isinstance(p, Shard) else [] for p in layout)
    return [number for numbers in fields for number in (len(numbers), *numbers)]


def layout_of(marker: fx.Node) -> Layout:
    return decode(marker.args[3])  # type: ignore[arg-type]


def decode(encoded: list[int]) -> Layout:
    numbers = iter(encoded)
    fields = (list(itertools.islice(numbers, count)) for count in numbers)
    return tuple(Shard(each[0], tuple(each[2:]), each[1]) if each else REPLICATE for each in fields)
