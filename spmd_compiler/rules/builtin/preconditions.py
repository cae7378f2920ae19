"""Checks of values that eager kernels make, and that their decompositions would lose."""

import torch

from spmd_compiler.torch_private.schemas import assert_in_graph


def require(condition: torch.Tensor, message: str) -> None:
    """Make the graph raise on every rank unless all of `condition` is true. On a GPU, the host does not wait."""
    assert_in_graph(condition.all(), message)


def is_probability(x: torch.Tensor) -> torch.Tensor:
    return (x >= 0) & (x <= 1)


def without_wrapping(index: torch.Tensor, size: int) -> torch.Tensor:
    """Put negative indices out of range, for an op that refuses them. `x[index]` would count from the end."""
    return torch.where(index < 0, size, index)
