"""Forms of the variance that Inductor compiles well."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from spmd_compiler.local.memory_order import dim_order
from spmd_compiler.torch_private.schemas import Decompositions

aten = torch.ops.aten
Moments = tuple[torch.Tensor, torch.Tensor]


def without_overflow(var_mean: Callable[[torch.Tensor], Moments], x: torch.Tensor) -> Moments:
    """Run `var_mean` on `x` and on a scaled-down copy, and use the latter where the former overflows.

    Inductor squares the mean for vector lanes that hold no value, which can overflow when the variance does not.
    """
    if x.is_cpu and x.dtype == torch.float64:
        return var_mean(x)  # in several passes
    scale = 16 * 2.0 ** (math.frexp(torch.finfo(x.dtype).max)[1] // 2)
    (variance, centre), (small_variance, small_centre) = var_mean(x), var_mean(x * (1 / scale))
    fits = variance.isfinite()
    return variance.where(fits, small_variance * scale * scale), centre.where(fits, small_centre * scale)


def by_channel(var_mean: Callable[..., Moments], x: torch.Tensor, dims: Sequence[int]) -> Moments:
    """Reduce each channel first, and then merge them. A group of channels-last channels is too short to vectorize."""
    order = [dim for dim in dim_order(x) if x.shape[dim] > 1]
    if len(order) < 3 or order[-1] not in dims or order[-2] in dims or not set(order[:-2]) & set(dims):
        return var_mean(x, dim=dims, correction=0, keepdim=True)
    within, centres = var_mean(x, dim=[dim for dim in dims if dim != order[-1]], correction=0, keepdim=True)
    between, centre = torch.var_mean(centres, order[-1], correction=0, keepdim=True)
    return (within / x.shape[order[-1]]).sum(order[-1], keepdim=True) + between, centre


def _in_several_passes(x: torch.Tensor, dims: list[int]) -> Moments:
    """Compute the mean and then the variance. Inductor cannot vectorize one float64 pass that reads half precision."""
    centre = x.mean(dims, keepdim=True)
    centre = centre + (x - centre).mean(dims, keepdim=True).nan_to_num(0, 0, 0)  # exact, if all values are equal
    count = math.prod(x.shape[each] for each in dims)
    return ((x - centre) / torch.sym_sqrt(count)).square().sum(dims, keepdim=True), centre


def _corrected(x: torch.Tensor, dim: Sequence[int] | None, correction: float | None, keepdim: bool) -> Any:
    if not (x.ndim and x.numel() and x.dtype in (torch.bfloat16, torch.float32, torch.float64)):
        return NotImplemented
    dims = list(dim or range(x.ndim))
    if x.is_cpu and x.dtype == torch.float64:
        variance, centre = _in_several_passes(x, dims)
    else:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        variance, centre = without_overflow(lambda x: torch.var_mean(x, dims, correction=0, keepdim=True), wide)
    count = math.prod(x.shape[each] for each in dims)
    freedom = count - (1 if correction is None else correction)
    variance = variance * (count / freedom if freedom > 0 else math.inf)
    return tuple((value if keepdim else value.squeeze(dims)).to(x.dtype) for value in (variance, centre))


def _var_mean(
    x: torch.Tensor, dim: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> Any:
    if correction == 0 and not (x.is_cpu and x.dtype == torch.float64):
        return NotImplemented  # as normalizations call it, which must not pay for a second reduction
    return _corrected(x, dim, correction, keepdim)


def _var(
    x: torch.Tensor, dim: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> Any:
    results = _corrected(x, dim, correction, keepdim)
    return results if results is NotImplemented else results[0]


DECOMPOSITIONS: Decompositions = {aten.var_mean.correction: _var_mean, aten.var.correction: _var}
