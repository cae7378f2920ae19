"""Which input of a Dynamo graph is split, and along which dimensions."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

LARGE = 1 << 20  # elements of a tensor that should not be whole unnoticed


@dataclass(frozen=True)
class ConstantIndex:
    digest: str
    tensor: weakref.ref[torch.Tensor] = field(repr=False, compare=False)


@dataclass(frozen=True)
class InputRoles:
    """Positions among a graph's inputs."""

    main: int | None
    weights: frozenset[int]  # parameters, buffers, module attributes and optimizer state
    names: dict[int | None, str] = field(default_factory=dict)
    written: frozenset[int] = frozenset()  # that get new values from the graph's results, once it has run
    parameters: frozenset[int] = frozenset()  # among the weights
    trainable_input: int | None = None  # the field from which the split may start instead
    index_positions: tuple[int, ...] = ()  # of those that serve as indices, masks or sampling grids
    constant_indices: dict[int, ConstantIndex] = field(
        default_factory=dict
    )  # those of them whose contents the plan may read

    @property
    def has_start(self) -> bool:
        """Whether there is an input from which a split can start."""
        return self.main is not None or self.trainable_input is not None


def describe_data(examples: Sequence[Any], roles: InputRoles) -> str:
    """The inputs that are no weights, as every rank must have them."""
    data = (x for index, x in enumerate(examples) if isinstance(x, torch.Tensor) and index not in roles.weights)
    return ", ".join(describe_tensor(x) for x in data if x.ndim)


def describe_tensor(x: torch.Tensor, split_dims: Sequence[int] = ()) -> str:
    text = f"{x.dtype} {tuple(map(int, x.shape))}".removeprefix("torch.")
    return text + f" split along {list(split_dims)}" * bool(split_dims) + " requiring grad" * x.requires_grad


def has_dimensions(shape: Sequence[int], shard: Sequence[int]) -> bool:
    """Whether `shard` names different dimensions of `shape`."""
    return all(-len(shape) <= dim < len(shape) for dim in shard) and len({d % len(shape) for d in shard}) == len(shard)
