"""Collectives as the passes see them. `lower_collectives` replaces them with those that really send."""

from typing import Any

import torch

from spmd_compiler.local.own_ops import define

EACH, ALL = "each", "all"

# Collectives are pure until `lower_collectives`. `after` chains them until `schedule`, so that no pass drops or
# reorders one on only some ranks. They take and give flat tensors.


@define("all_to_all(Tensor x, SymInt[] received, SymInt[] sent, str group, Tensor[] after) -> Tensor")
def all_to_all(x: torch.Tensor, received: list[int], *_: Any) -> torch.Tensor:
    return x.new_empty(sum(received))


@define(
    "exchange(Tensor x, SymInt[] received, SymInt[] sent, str sources, str targets, str group, Tensor[] after) "
    "-> Tensor"
)
def exchange(x: torch.Tensor, received: list[int], *_: Any) -> torch.Tensor:
    """An all-to-all that names no rank, so that it is the same on all inner ranks.

    `x` and the result consist of parts with these lengths. For each, `targets` or `sources` has a word: the distance to
    its peer, EACH for equal pieces by rank, or ALL for one piece that all ranks get. Both include the rank itself.
    """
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


COLLECTIVES = (all_to_all, exchange, all_gather, all_reduce, reduce_scatter, broadcast)
