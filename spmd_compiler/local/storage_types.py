"""Ops on narrow dtypes, run in wider ones.

Dtypes such as uint16 and float8 have few kernels. An op that has one may decompose into ops that have none.
"""

from collections.abc import Callable
from typing import Any

import torch

from spmd_compiler.sharding.placements import is_half
from spmd_compiler.torch_private import pytree
from spmd_compiler.torch_private.schemas import Op

aten = torch.ops.aten
WIDER = {
    **dict.fromkeys((torch.uint16, torch.uint32, torch.uint64), torch.int64),
    **dict.fromkeys(
        (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz), torch.float
    ),
    torch.complex32: torch.complex64,
}
ORDERING = (aten.amin, aten.amax, aten.searchsorted)
LACKING = (*ORDERING, aten.logical_not, aten.all, aten.any, aten.sum, aten.bmm, aten.index_put, aten._unsafe_index_put)
TOP_BIT = torch.iinfo(torch.int64).min


def widen(x: torch.Tensor) -> torch.Tensor:
    """Convert a float that is narrower than float32 to float32."""
    return x.float() if is_half(x.dtype) else x


def lacks_kernel(op: Op, args: Any, kwargs: Any) -> bool:
    if op.overloadpacket is aten.sum and kwargs.get("dtype") in WIDER:
        return True
    if op.overloadpacket in (aten.add, aten.mul):
        return getattr(args[0], "dtype", None) in WIDER and args[0].is_floating_point()
    return op.overloadpacket in LACKING and args[0].dtype in WIDER


def adds_booleans(op: Op, args: Any) -> bool:
    """Return whether the op accumulates into booleans. Inductor's vectorized C++ for that does not compile."""
    if op.overloadpacket in (aten.index_put, aten._unsafe_index_put):
        return args[0].dtype == torch.bool and any(args[3:])
    return op.overloadpacket in (aten.scatter_add, aten.scatter_reduce) and args[0].dtype == torch.bool


def counting(op: Op) -> Callable[..., torch.Tensor]:
    """Wrap an op that `adds_booleans`, so that it runs on integers."""

    def run(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        args = tuple(each.int() if isinstance(each, torch.Tensor) and each.dtype == x.dtype else each for each in args)
        return op(x.int(), *args, **kwargs).bool()

    return run


def in_wider_type(op: Op, dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    """Wrap an op that `lacks_kernel`, so that it runs in the WIDER dtypes and returns `dtype`."""

    def reordered(x: torch.Tensor, own: torch.dtype) -> torch.Tensor:
        """Flip the top bit, so that int64 values compare as the uint64 ones do."""
        return x ^ TOP_BIT if own == torch.uint64 and op.overloadpacket in ORDERING else x

    def widened(x: Any) -> Any:
        if isinstance(x, torch.Tensor) and x.dtype in WIDER:
            return reordered(x.to(WIDER[x.dtype]), x.dtype)
        return WIDER.get(x, x) if isinstance(x, torch.dtype) else x

    def run(*args: Any, **kwargs: Any) -> torch.Tensor:
        types = [dtype, *(x.dtype for x in args if isinstance(x, torch.Tensor))]
        inexact = next((each for each in types if each.is_floating_point or each.is_complex), None)
        if inexact and args[0].dtype == torch.uint64:  # as int64, its upper half would be negative
            args = args[0].to(inexact), *args[1:]
        args, kwargs = pytree.tree_map(widened, (args, kwargs))
        return reordered(op(*args, **kwargs), dtype).to(dtype)

    return run
