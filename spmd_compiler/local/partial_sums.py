"""Partial sums and products of float16 or float8, held in float32. One may overflow where the total does not."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from spmd_compiler.sharding.placements import overflows_early
from spmd_compiler.torch_private import pytree, tracing
from spmd_compiler.torch_private.schemas import Op

aten = torch.ops.aten
Tensor = torch.Tensor


def in_float32(op: Op, kernel: Callable[..., Any] | None) -> Callable[..., Any]:
    """Wrap `op`, or the kernel that replaces it, so that it returns float32 results without rounding them."""

    def run(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in pytree.tree_leaves(args) if isinstance(x, Tensor)]
        is_product = op in (aten.mm.default, aten.bmm.default) and not kernel
        if is_product and all(x.dtype == torch.float16 for x in tensors) and _has_wide_products(tensors[0].device):
            return op.overloadpacket.dtype(*args, torch.float32)  # it keeps the tensor cores
        args, kwargs = pytree.tree_map(widened, (args, kwargs))
        return (kernel or op)(*args, **kwargs)

    return run


def widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if overflows_early(value.dtype) else value
    return torch.float32 if isinstance(value, torch.dtype) and overflows_early(value) else value


@functools.cache
def _has_wide_products(device: torch.device) -> bool:
    """Return whether `mm` can return float32 from float16. Not every CUDA backend can, and a plan may have no GPU."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return False
    with tracing.real_tensors():
        one = torch.ones(1, 1, dtype=torch.float16, device=device)
        try:
            aten.mm.dtype(one, one, torch.float32)
        except RuntimeError:
            return False
    return True
