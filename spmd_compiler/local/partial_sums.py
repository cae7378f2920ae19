"""Partial sums and products of half precision, computed and held in float32.

One process accumulates in float32 and rounds once. A rank's term, if rounded, may lose the whole total, or overflow.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from spmd_compiler.sharding.placements import is_half
from spmd_compiler.torch_private import pytree, tracing
from spmd_compiler.torch_private.schemas import Op

aten = torch.ops.aten
Tensor = torch.Tensor
PRODUCTS = {aten.mm.default: aten.mm, aten.addmm.default: aten.mm}
PRODUCTS |= {aten.bmm.default: aten.bmm, aten.baddbmm.default: aten.bmm}
SELECTIONS = (aten.index.Tensor, aten._unsafe_index.Tensor, aten.embedding.default, aten.gather.default)


def in_float32(op: Op, kernel: Callable[..., Any] | None) -> Callable[..., Any]:
    """Wrap `op`, or the kernel that replaces it, so that it returns float32 results without rounding them."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if op in SELECTIONS:  # they round nothing, so their source needs no copy
            return widened((kernel or op)(*args, **kwargs))
        if op in PRODUCTS and not kernel and _has_wide_products(args[-1].device, args[-1].dtype):
            return _product(op, *args, **kwargs)
        args, kwargs = pytree.tree_map(widened, (args, kwargs))
        return (kernel or op)(*args, **kwargs)

    return run


def widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if is_half(value.dtype) else value
    return torch.float32 if isinstance(value, torch.dtype) and is_half(value) else value


def _product(op: Op, *operands: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """Multiply on the tensor cores, with no copy of the factors. With `beta` 0, the addend may hold anything."""
    *addends, left, right = operands
    product = PRODUCTS[op].dtype(left, right, torch.float32)
    product = product if alpha == 1 else product * alpha
    return product.add(widened(addends[0]), alpha=beta) if addends and beta else product


@functools.cache
def _has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `mm` can return float32 from `dtype`. Not every CUDA backend can, and a plan may have no GPU."""
    if device.type != "cuda" or dtype.itemsize != 2 or not torch.cuda.is_available():
        return False
    with tracing.real_tensors():
        one = torch.ones(1, 1, dtype=dtype, device=device)
        try:
            aten.mm.dtype(one, one, torch.float32)
        except RuntimeError:
            return False
    return True
