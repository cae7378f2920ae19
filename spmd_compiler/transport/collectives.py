"""Ops of our own. Unless it is given a kernel, one exists only between passes, and Inductor never compiles it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from spmd_compiler.local.memory_order import dim_order, inverse

_LIBRARY = torch.library.Library("spmd", "FRAGMENT")


def define(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Declare `spmd::<schema>`. The decorated function gives the result's shape, and is replaced by the op."""

    def declare(shape_function: Callable[..., Any]) -> Any:
        name = _LIBRARY.define(schema)
        torch.library.register_fake(f"spmd::{name}", shape_function, lib=_LIBRARY)
        return getattr(torch.ops.spmd, name).default

    return declare


def implement(op: Any, kernel: Callable[..., Any]) -> None:
    """Give an op a kernel for all devices."""
    _LIBRARY.impl(op, kernel, "CompositeExplicitAutograd")


# Collectives are pure until `lower_collectives`. `after` chains them, so that no pass drops or reorders one on
# only some ranks. They take and give flat tensors.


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
    """`x`, tied to the end of a chain of collectives."""
    return x.new_empty_strided(x.shape, x.stride())


COLLECTIVES = (all_to_all, all_gather, all_reduce, reduce_scatter, broadcast)


def empty_resized(x: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    """For shape functions: a tensor like `x`, in the same memory order, with another size along `dim`."""
    order = dim_order(x)
    return x.new_empty([size if each == dim else x.shape[each] for each in order]).permute(inverse(order))
