"""Helpers that define our own ops, and those of them that passes and kernels refer to.

An op without a kernel exists only between passes, and never reaches Inductor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from spmd_compiler.local.memory_order import dim_order, inverse

_LIBRARY = torch.library.Library("spmd", "FRAGMENT")
_ATEN = torch.library.Library("aten", "IMPL")


def define(schema: str, tags: Sequence[torch.Tag] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Declare `spmd::<schema>`. The decorated function becomes its fake kernel, and is replaced by the op."""

    def declare(shape_function: Callable[..., Any]) -> Any:
        name = _LIBRARY.define(schema, tags=tuple(tags))
        torch.library.register_fake(f"spmd::{name}", shape_function, lib=_LIBRARY)
        return getattr(torch.ops.spmd, name).default

    return declare


def supply_shapes(op: Any, shape_function: Callable[..., Any]) -> None:
    """Give an ATen op a kernel for meta and fake tensors, unless it has one."""
    if not op.has_kernel_for_dispatch_key(torch.DispatchKey.Meta):
        _ATEN.impl(op, shape_function, "Meta")


def implement(op: Any, kernel: Callable[..., Any]) -> None:
    """Give an op a kernel for all devices."""
    _LIBRARY.impl(op, kernel, "CompositeExplicitAutograd")


def empty_resized(x: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    """Make an empty tensor like `x`, in the same memory order, with another size along `dim`. For fake kernels."""
    order = dim_order(x)
    return x.new_empty([size if each == dim else x.shape[each] for each in order]).permute(inverse(order))


def per_dim(values: int | Sequence[int], count: int) -> list[int]:
    """Expand an argument such as `stride` to `count` values. ATen lets one value stand for all dimensions."""
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


@define("moments(Tensor x, int[] dims, bool may_be_huge) -> Tensor")
def moments(x: torch.Tensor, dims: list[int], may_be_huge: bool) -> torch.Tensor:
    """Stack the count, mean and variance along a new first dimension. The reduced dimensions stay, with size 1."""
    return x.new_empty([3, *(1 if dim in dims else size for dim, size in enumerate(x.shape))])


@define("seed(Device device) -> Tensor", [torch.Tag.nondeterministic_seeded])
def seed(device: torch.device) -> torch.Tensor:
    """Draw the seed of `uniform`. Inductor would replace a `randint`, and no replay could then draw it again."""
    return torch.empty(2, dtype=torch.int64, device=device)


implement(seed, lambda device: torch.randint(1 << 31, [2], device=device))


@define("uniform(Tensor seed, int start, int[] size, ScalarType dtype) -> Tensor")
def uniform(seed: torch.Tensor, start: int, size: list[int], dtype: torch.dtype) -> torch.Tensor:
    return seed.new_empty(size, dtype=dtype)
