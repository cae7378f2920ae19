"""Which input of a Dynamo graph is split, and along which dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from . import torch_private
from .errors import SpmdError
from .placements import REPLICATE, Layout, Shard, chunk_bounds


@dataclass(frozen=True)
class InputRoles:
    """Positions among a graph's inputs."""

    main: int | None
    weights: frozenset[int]  # parameters, buffers, module attributes and optimizer state


def classify_inputs(module: fx.GraphModule, examples: Sequence[Any]) -> InputRoles:
    placeholders = module.graph.find_nodes(op="placeholder")
    tensors = {index: example for index, example in enumerate(examples) if isinstance(example, torch.Tensor)}
    weights = {
        index for index, example in tensors.items() if torch_private.is_model_state(placeholders[index], example)
    }
    data = [index for index, example in tensors.items() if index not in weights and example.ndim]
    return InputRoles(max(data, key=lambda index: tensors[index].numel(), default=None), frozenset(weights))


def specialize_sizes(module: fx.GraphModule, examples: Sequence[Any]) -> None:
    """From the second input size on, Dynamo hands over sympy symbols. Bounds are integers, so guard on each value."""
    torch_private.allow_specializing(examples)
    for placeholder in module.graph.find_nodes(op="placeholder"):
        value = torch_private.traced_value(placeholder)
        sizes = (*value.shape, *value.stride(), value.storage_offset()) if isinstance(value, torch.Tensor) else (value,)
        for size in sizes:
            if isinstance(size, torch.SymInt) and torch_private.symbolic_expression(size).free_symbols:
                torch_private.specialize(size)


def has_dimensions(shape: Sequence[int], shard: Sequence[int]) -> bool:
    """Whether `shard` names different dimensions of `shape`."""
    return all(-len(shape) <= dim < len(shape) for dim in shard) and len({d % len(shape) for d in shard}) == len(shard)


def check_shard(shape: Sequence[int], shard: Sequence[int] | None) -> None:
    if shard is None or has_dimensions(shape, shard):
        return
    if all(has_dimensions(shape, [dim]) for dim in shard):
        raise SpmdError(
            f"shard={tuple(shard)} splits one dimension of the main input, of shape {tuple(shape)}, on two mesh axes. "
            "Merge those axes into one, or name different dimensions."
        )
    raise SpmdError(
        f"shard={tuple(shard)} names a dimension that the main input, of shape {tuple(shape)}, does not have. "
        f"Choose from {-len(shape)} to {len(shape) - 1}."
    )


def default_dimensions(shape: Sequence[int], mesh: Sequence[int]) -> list[int | None]:
    """The longest spatial dimensions, the longest for the longest axis; then batch and channels."""
    spatial = sorted(range(2, len(shape)), key=lambda dim: (-shape[dim], -dim))
    dims = dict(zip(sorted(range(len(mesh)), key=lambda a: (-mesh[a], -a)), spatial + [0, 1][: len(shape)]))
    return [dims.get(axis) for axis in range(len(mesh))]


def edge_layout(shape: Sequence[int], dims: Sequence[int | None], mesh: Sequence[int]) -> Layout:
    """The layout that `torch.chunk` gives, along `dims[axis]` on each axis."""
    return tuple(
        REPLICATE
        if dim is None or ranks == 1 or 0 in shape
        else Shard(dim % len(shape), chunk_bounds(shape[dim], ranks))
        for dim, ranks in zip(dims, mesh)
    )
