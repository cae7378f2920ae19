"""Ops that reduce or scan dimensions."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from spmd_compiler.local import candidates, own_ops, storage_types
from spmd_compiler.local.local_op import LocalOp
from spmd_compiler.local.own_ops import moments
from spmd_compiler.local.storage_types import is_half, widen
from spmd_compiler.local.variance import by_channel, without_overflow
from spmd_compiler.rules.builtin.preconditions import is_probability, require
from spmd_compiler.rules.factors import Factor, Linear, Lines, ShardingOption, TensorSpec
from spmd_compiler.rules.registry import Cost, Family, local
from spmd_compiler.sharding.placements import Partial
from spmd_compiler.torch_private import schemas

aten, prims = torch.ops.aten, torch.ops.prims
REDUCTIONS = Family("reductions", Cost.REDUCTION)
Dims = int | Sequence[int] | None
MIN_ELEMENTS_PER_CANDIDATE, SMALL_TOPK = 3, 1 << 12
Results = TensorSpec | tuple[TensorSpec, ...]


def reduced_dims(dim: Dims, ndim: int) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(ndim)
    return sorted(each % ndim for each in dims) if ndim else []


def _factors(x: TensorSpec, out: Results, dim: Dims, reduction: str | None = None) -> Iterator[ShardingOption]:
    """Yield a factor for each kept dimension, and for each reduced one if a `reduction` combines partial results."""
    results, dims = [out] if isinstance(out, TensorSpec) else out, reduced_dims(dim, x.ndim)
    for old in range(x.ndim):
        if old not in dims:
            shifted = old - sum(each < old for each in dims)
            yield Factor({x: old, **{spec: old if spec.ndim == x.ndim else shifted for spec in results}})
        elif reduction:
            yield Factor({x: old, **dict.fromkeys(results, Partial(reduction))})


@REDUCTIONS.rule(aten.sum.default, aten.sum.dim_IntList, prims.sum)
def total(x: TensorSpec, out: TensorSpec, dim: Dims = None, dims: Dims = None) -> Iterator[ShardingOption]:
    # Rounding each rank's sum to half precision would lose digits, so that case is expanded.
    yield from _factors(x, out, dim or dims, None if is_half(out.dtype) else "sum")
    if x.dtype == out.dtype and not is_half(out.dtype):
        yield Linear((x,))


def _combinable(reduction: str) -> Any:
    def factors(x: TensorSpec, out: TensorSpec, dim: Dims = None, dims: Dims = None) -> Iterator[ShardingOption]:
        return _factors(x, out, dims if dim is None else dim, reduction)

    return factors


REDUCTIONS.rule(aten.amax, aten.max.default, aten.any.default, aten.any.dim, prims.amax)(_combinable("max"))
REDUCTIONS.rule(aten.amin, aten.min.default, aten.all.default, aten.all.dim, prims.amin)(_combinable("min"))


@REDUCTIONS.rule(aten.prod.default, aten.prod.dim_int, prims.prod)
def product(x: TensorSpec, out: TensorSpec, dim: Dims = None, dims: Dims = None) -> Iterator[ShardingOption]:
    return _factors(x, out, dims if dim is None else dim, "complex_prod" if out.dtype.is_complex else "prod")


@REDUCTIONS.rewrite(aten.any.dims)
def any_of_dims(x: torch.Tensor, dim: Dims = None, keepdim: bool = False) -> torch.Tensor:
    if dim == [] or not x.numel():
        return NotImplemented
    return (x != 0).amax(reduced_dims(dim, x.ndim), keepdim).to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)


@REDUCTIONS.rule(aten.mean.default, aten.mean.dim, aten.var.correction, aten.var_mean.correction)
@REDUCTIONS.rule(
    aten.argmax, aten.argmin, aten.max.dim, aten.min.dim, aten.median.dim, aten.nanmedian.dim, aten.mode, aten.kthvalue
)
def along_kept_dims(x: TensorSpec, out: Results, dim: Dims = None) -> Iterator[ShardingOption]:
    return _factors(x, out, dim)


@REDUCTIONS.rule(aten.cumsum, aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp, aten.topk)
@REDUCTIONS.rule(aten.sort.default, aten.sort.stable)
def along_lines(x: TensorSpec, out: Results, dim: int) -> Iterator[ShardingOption]:
    yield from _factors(x, out, dim)
    if x.ndim and x.dtype not in storage_types.WIDER:
        yield Lines(dim % x.ndim)


@REDUCTIONS.expansion(aten.sum.default, aten.sum.dim_IntList, prims.sum)
def wide_sum(x: torch.Tensor, dim: Dims = None, keepdim: bool = False, **options: Any) -> torch.Tensor:
    dtype = options.get("dtype") or x.dtype
    if not is_half(dtype):
        return NotImplemented
    return x.to(dtype).sum(reduced_dims(dim, x.ndim), keepdim, dtype=torch.float32).to(dtype)


@REDUCTIONS.expansion(aten.mean.default, aten.mean.dim)
def mean(x: torch.Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    dims, dtype = reduced_dims(dim, x.ndim), dtype or x.dtype
    terms = x.float() if is_half(dtype) and x.is_cpu else widen(x.to(dtype))  # only a GPU rounds them first
    return (terms.sum(dims, keepdim) / math.prod(int(x.shape[each]) for each in dims)).to(dtype)


# Variance: each rank computes the moments of its own shard, and one collective merges them.


@REDUCTIONS.rule(moments)
def moments_rule(x: TensorSpec, out: TensorSpec, dims: Sequence[int]) -> list[ShardingOption]:
    return [Factor({x: dim, out: Partial("moments") if dim in dims else dim + 1}) for dim in range(x.ndim)]


@local(moments)
def local_moments(call: LocalOp) -> torch.Tensor:
    x, dims, may_be_huge = call.args.values()
    count = math.prod(x.shape[dim] for dim in dims)
    reduce = partial(by_channel, call.kernel or torch.var_mean, dims=dims)
    variance, centre = without_overflow(reduce, x) if may_be_huge else reduce(x)
    return torch.stack([torch.full_like(centre, count), centre, variance])


def _merged_var_mean(x: torch.Tensor, dim: Dims, correction: float | None, keepdim: bool, may_be_huge: bool) -> Any:
    dims = reduced_dims(dim, x.ndim)
    if x.is_complex():
        pairs = torch.view_as_real(x.resolve_conj())
        variances, centres = _merged_var_mean(pairs, dims, correction, keepdim, may_be_huge)
        return variances.sum(-1), torch.complex(*centres.unbind(-1))
    _, centre, variance = moments(widen(x), dims, may_be_huge).unbind()
    count = math.prod(int(x.shape[each]) for each in dims)
    if (freedom := count - (1 if correction is None else correction)) != count:
        variance = variance * (count / freedom if freedom > 0 else math.inf)
    return tuple((value if keepdim else value.squeeze(dims)).to(x.dtype) for value in (variance, centre))


@REDUCTIONS.expansion(aten.var_mean.correction)
def var_mean(x: torch.Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    # Normalizations make no correction, and must not pay for a second reduction.
    return _merged_var_mean(x, dim, correction, keepdim, may_be_huge=correction != 0)


@REDUCTIONS.expansion(aten.var.correction)
def var(x: torch.Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    return _merged_var_mean(x, dim, correction, keepdim, may_be_huge=True)[0]


def _for_squares(x: torch.Tensor) -> torch.Tensor:
    """Widen `x` for its variance. On a CPU, eager mode can return a deviation whose square overflows float32."""
    return x.to(torch.promote_types(x.dtype, torch.float64)) if x.is_cpu else widen(x)


@REDUCTIONS.rewrite(aten.std.correction)
def std(x: torch.Tensor, dim: Dims = None, **options: Any) -> torch.Tensor:
    return aten.var.correction(_for_squares(x), dim, **options).sqrt().to(x.dtype.to_real())


@REDUCTIONS.rewrite(aten.std_mean.correction)
def std_mean(x: torch.Tensor, dim: Dims = None, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
    variance, centre = aten.var_mean.correction(_for_squares(x), dim, **options)
    return variance.sqrt().to(x.dtype.to_real()), centre.to(x.dtype)


# The index of a maximum or minimum is the least index that holds that value.


def _extreme(reduce: Any, x: torch.Tensor, dim: int, keepdim: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    dim %= x.ndim
    best = reduce(x, dim, keepdim=True)
    index = torch.arange(x.shape[dim], device=x.device).view([-1] + [1] * (x.ndim - dim - 1))
    place = torch.where((x == best) | (x != x), index, x.shape[dim]).amin(dim, keepdim)
    return best if keepdim else best.squeeze(dim), place


def _index_of_extreme(reduce: Any, x: torch.Tensor, dim: int | None = None, keepdim: bool = False) -> torch.Tensor:
    if dim is None:
        return _extreme(reduce, x.reshape(-1), 0)[1].view([1] * x.ndim if keepdim else [])
    return _extreme(reduce, x, dim, keepdim)[1]


REDUCTIONS.expansion(aten.max.dim)(partial(_extreme, torch.amax))
REDUCTIONS.expansion(aten.min.dim)(partial(_extreme, torch.amin))
REDUCTIONS.expansion(aten.argmax)(partial(_index_of_extreme, torch.amax))
REDUCTIONS.expansion(aten.argmin)(partial(_index_of_extreme, torch.amin))


# The k best of all are among the k best of each rank.


@own_ops.define("top_candidates(Tensor x, int k, bool largest) -> Tensor")
def top_candidates(x: torch.Tensor, k: int, largest: bool) -> torch.Tensor:
    """Select the k best along the last dimension, in the encoding of `local.candidates`."""
    return x.new_empty([2, *x.shape[:-1], k], dtype=torch.int64)


@REDUCTIONS.rule(top_candidates)
def top_candidates_rule(x: TensorSpec, out: TensorSpec) -> list[ShardingOption]:
    return [Factor({x: dim, out: dim + 1 if dim < x.ndim - 1 else Partial("top")}) for dim in range(x.ndim)]


@local(top_candidates)
def local_candidates(call: LocalOp) -> torch.Tensor:
    x, k, largest = call.args.values()
    values, places = x.topk(min(k, x.shape[-1]), largest=largest)
    return candidates.encode(values, call.x_info.positions(x.ndim - 1, places), k, largest)


@REDUCTIONS.expansion(aten.topk)
def top_of_candidates(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    # Ranks would send more candidates than they have elements. A small tensor is not worth a fallback, though.
    if not x.ndim or (k * MIN_ELEMENTS_PER_CANDIDATE > x.shape[dim] and x.numel() > SMALL_TOPK):
        return NotImplemented
    places = candidates.places(top_candidates(x.movedim(dim, -1), k, largest)).movedim(-1, dim)
    return x.gather(dim, places), places


@REDUCTIONS.rewrite(aten.binary_cross_entropy.default)
def binary_cross_entropy(x: torch.Tensor, target: torch.Tensor, *args: Any) -> torch.Tensor:
    is_valid = is_probability(x) & is_probability(target)  # one check, since each is an all-reduce
    require(is_valid, "binary_cross_entropy: all elements of input and target should be between 0 and 1")
    return schemas.torch_decomposition(aten.binary_cross_entropy.default)(x, target, *args)


for _op in (aten.linalg_vector_norm.default, aten.logsumexp.default, aten._softmax.default, aten._log_softmax.default):
    REDUCTIONS.rewrite(_op)(schemas.torch_decomposition(_op))
