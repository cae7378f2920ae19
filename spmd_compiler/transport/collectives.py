"""Collectives as the passes see them. `lower_collectives` replaces them with those that really send."""

from typing import Any

import torch

from spmd_compiler.local.own_ops import define

# Collectives are pure until `lower_collectives`. `after` chains them until `schedule`, so that no pass drops or
# reorders one on only some ranks. They take and give flat tensors.


@define("all_to_all(Tensor x, int[] received, int[] sent, str group, Tensor[] after) -> Tensor")
def all_to_all(x: torch.Tensor, received: list[int], *_: Any) -> torch.Tensor:
    return x.new_empty(sum(received))


@define("all_gather(Tensor x, int ranks, str group, Tensor[] after) -> Tensor")
def all_gather(x: torch.Tensor, ranks: int, *_: Any) -> torch.Tensor:
    return x.new_empty(x.numel() * ranks)


@define("all_reduce(Tensor x, str op, str group, Tensor[] after) -> Tensor")
def all_reduce(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.numel())


@define("reduce_scatter(Tensor x, str op, int ranks, str group, Tensor[] after) -> Tensor")
def reduce_scatter(x: torch.Tensor, op: str, ranks: int, *_: Any) -> torch.Tensor:
    return x.new_empty(x.numel() // ranks)


@define("broadcast(Tensor x, int source, str group, Tensor[] after) -> Tensor")
def broadcast(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.numel())


@define("keep(Tensor x, Tensor[] after) -> Tensor")
def keep(x: torch.Tensor, *_: Any) -> torch.Tensor:
    """Return `x`, tied to the end of a chain of collectives."""
    return x.new_empty_strided(x.shape, x.stride())


COLLECTIVES = (all_to_all, all_gather, all_reduce, reduce_scatter, broadcast)
