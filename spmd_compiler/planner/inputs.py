"""The roles of a Dynamo graph's inputs: which is the main input, and which are weights or constant indices."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

LARGE = 1 << 20  # elements of a tensor that should not be replicated without a warning


@dataclass(frozen=True)
class ConstantIndex:
    """A tensor of the model that serves as an index, a mask or a sampling grid, with a hash of its contents."""

    digest: str
    tensor: weakref.ref[torch.Tensor] = field(repr=False, compare=False)


@dataclass(frozen=True)
class InputRoles:
    """The roles of a graph's inputs, by position."""

    main: int | None  # the input that is sharded first. All other layouts are propagated from it.
    weights: frozenset[int]  # parameters, buffers, module attributes and optimizer state
    names: dict[int | None, str] = field(default_factory=dict)
    written: frozenset[int] = frozenset()  # that get new values from the graph's results, once it has run
    parameters: frozenset[int] = frozenset()  # among the weights
    trainable_input: int | None = None  # a weight from which sharding may start instead
    index_positions: tuple[int, ...] = ()  # of those that serve as indices, masks or sampling grids
    constant_indices: dict[int, ConstantIndex] = field(default_factory=dict)  # those of them that the plan may read

    @property
    def has_start(self) -> bool:
        """Whether there is an input from which sharding can start."""
        return self.main is not None or self.trainable_input is not None


def describe_data(examples: Sequence[Any], roles: InputRoles) -> str:
    """Describe the inputs that are no weights, for the error raised when ranks differ."""
    data = (x for index, x in enumerate(examples) if isinstance(x, torch.Tensor) and index not in roles.weights)
    return ", ".join(describe_tensor(x) for x in data if x.ndim)


def describe_tensor(x: torch.Tensor, split_dims: Sequence[int] = ()) -> str:
    text = f"{x.dtype} {tuple(map(int, x.shape))}".removeprefix("torch.")
    if split_dims:
        text += f" split along {list(split_dims)}"
    return f"{text} requiring grad" if x.requires_grad else text


def has_dimensions(shape: Sequence[int], shard: Sequence[int]) -> bool:
    """Return whether `shard` names distinct dimensions of `shape`."""
    return all(-len(shape) <= dim < len(shape) for dim in shard) and len({d % len(shape) for d in shard}) == len(shard)
