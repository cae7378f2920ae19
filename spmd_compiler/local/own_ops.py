"""Helpers that define our own ops. One without a kernel exists only between passes, and never reaches Inductor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from spmd_compiler.local.memory_order import dim_order, inverse

_LIBRARY = torch.library.Library("spmd", "FRAGMENT")


def define(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Declare `spmd::<schema>`. The decorated function becomes its fake kernel, and is replaced by the op."""

    def declare(shape_function: Callable[..., Any]) -> Any:
        name = _LIBRARY.define(schema)
        torch.library.register_fake(f"spmd::{name}", shape_function, lib=_LIBRARY)
        return getattr(torch.ops.spmd, name).default

    return declare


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
