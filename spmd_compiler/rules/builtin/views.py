"""Ops that relabel elements without changing which rank needs which."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import torch

from spmd_compiler.local.local_op import LocalOp
from spmd_compiler.local.memory_order import dim_order, has_strides_of, inverse
from spmd_compiler.rules.factors import (
    Factor,
    Linear,
    ShardingOption,
    SubDim,
    TensorSpec,
    broadcast_roles,
    numel,
    untouched,
)
from spmd_compiler.rules.registry import REGISTRY, Cost, Family, local
from spmd_compiler.torch_private import schemas

aten, prims = torch.ops.aten, torch.ops.prims
VIEWS = Family("views", Cost.FUSED)
RESHAPES = (
    aten.view.default,
    aten._unsafe_view,
    aten._reshape_alias,
    aten.unsqueeze,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    prims.collapse_view,
    prims.reshape,
    prims.split_dim,
    prims.squeeze,
    prims.view_of,
)
REGISTRY.reshapes += schemas.functional_overloads(RESHAPES)


def _extents(shape: Sequence[int]) -> list[tuple[int, int]]:
    """List, for each dimension, its contiguous stride, and that stride times its size."""
    return [(math.prod(shape[dim + 1 :]), math.prod(shape[dim:])) for dim in range(len(shape))]


@VIEWS.rule(*RESHAPES)
def reshape(x: TensorSpec, out: TensorSpec) -> Iterator[ShardingOption]:
    # An index that steps by `step` and wraps at `wrap` is a factor of both an old and a new dimension
    # when step is a multiple of both their steps, and wrap divides both their wraps.
    yield Linear((x,))
    if not numel(x):
        return
    old, new = list(enumerate(_extents(x.shape))), list(enumerate(_extents(out.shape)))
    for (dim, (old_step, old_wrap)), (new_dim, (new_step, new_wrap)) in product(old, new):
        step, wrap = math.lcm(old_step, new_step), math.gcd(old_wrap, new_wrap)
        if wrap > step and wrap % step == 0:
            old_role = SubDim(dim, old_wrap // wrap, step // old_step)
            new_role = SubDim(new_dim, new_wrap // wrap, step // new_step)
            yield Factor({x: old_role, out: new_role})
    # Dimensions of size 1 pair up in order, where both shapes have some at the same place.
    for place in dict.fromkeys(extent for _, extent in old if extent[0] == extent[1]):
        ones = ([dim for dim, extent in dims if extent == place] for dims in (old, new))
        yield from (Factor({x: dim, out: new_dim}) for dim, new_dim in zip(*ones))


@VIEWS.expansion(aten.view.default, aten._unsafe_view)
def through_one_dimension(x: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """Reshape through a flat tensor. [9, 4] and [4, 9] share no factor, but each shares some with [36]."""
    flat = x.reshape(-1)
    result = flat.view(size)
    specs = [TensorSpec(at, tuple(map(int, each.shape)), x.dtype) for at, each in enumerate((x, result))]
    has_factor = any(isinstance(option, Factor) and option.extent > 1 for option in reshape(*specs))
    return NotImplemented if has_factor or x.numel() < 2 else result


@local(*RESHAPES)
def reshape_shard(call: LocalOp) -> torch.Tensor:
    return call.x.reshape(call.out.shape)


@VIEWS.rule(aten.permute)
def permute(x: TensorSpec, out: TensorSpec, dims: Sequence[int]) -> list[ShardingOption]:
    return [Linear((x,)), *(Factor({x: old, out: new}) for new, old in enumerate(dims))]


@VIEWS.rule(aten.transpose.int, aten.t)
def transpose(x: TensorSpec, out: TensorSpec, dim0: int = 0, dim1: int = -1) -> list[ShardingOption]:
    dims = list(range(x.ndim))
    if dims:
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return permute(x, out, dims)


@VIEWS.rule(aten.expand)
def expand(x: TensorSpec, out: TensorSpec) -> list[ShardingOption]:
    return [Factor(broadcast_roles(out, dim, [out, x])) for dim in range(out.ndim)]


@local(aten.expand)
def expand_shard(call: LocalOp) -> torch.Tensor:
    return call.x.expand(call.out.shape)


@VIEWS.rule(aten.diagonal.default)
def diagonal(x: TensorSpec, out: TensorSpec, dim1: int, dim2: int) -> list[ShardingOption]:
    kept = [dim for dim in range(x.ndim) if dim not in (dim1 % x.ndim, dim2 % x.ndim)]
    return [Factor({x: old, out: new}) for new, old in enumerate(kept)]


@VIEWS.rule(aten.view_as_real, aten.view_as_complex)
def complex_view(x: TensorSpec, out: TensorSpec) -> list[ShardingOption]:
    return untouched([x, out], min(x.ndim, out.ndim))


@local(aten.view_as_complex)
def view_shard_as_complex(call: LocalOp) -> torch.Tensor:
    return torch.complex(call.x[..., 0], call.x[..., 1])  # a shard's strides may not allow the view


@VIEWS.rule(aten.view.dtype)
def reinterpret(x: TensorSpec, out: TensorSpec) -> list[ShardingOption]:
    return untouched([x, out], x.ndim, [] if x.shape == out.shape else [-1])


@local(aten.view.dtype)
def reinterpret_shard(call: LocalOp) -> torch.Tensor:
    if call.x.itemsize == call.out.dtype.itemsize:
        return call.run()
    # A shard's strides and offset may not allow the view.
    return call.x.reshape(-1).clone(memory_format=torch.contiguous_format).view(call.out.dtype).view(call.out.shape)


@VIEWS.expansion(aten.view.dtype)
def reinterpret_in_groups(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Give the parts of a larger element a dimension of their own, so that the last dimension can stay sharded."""
    parts = max(dtype.itemsize // x.itemsize, 1)
    if x.itemsize == dtype.itemsize or not x.numel() or x.shape[-1] == parts:
        return NotImplemented
    return x.unflatten(-1, (-1, parts)).view(dtype).flatten(-2)


@VIEWS.rewrite(prims.transpose)
def transpose_all(x: torch.Tensor, permutation: list[int]) -> torch.Tensor:
    return x.permute(permutation)


@VIEWS.rewrite(prims.broadcast_in_dim)
def broadcast_in_dim(x: torch.Tensor, shape: list[int], kept: list[int]) -> torch.Tensor:
    for dim in range(len(shape)):
        x = x if dim in kept else x.unsqueeze(dim)
    return x.expand(shape)


@VIEWS.rewrite(aten.repeat)
def repeat(x: torch.Tensor, repeats: list[int]) -> torch.Tensor:
    sizes = [1] * (len(repeats) - x.ndim) + list(x.shape)
    interleaved = x.reshape([n for size in sizes for n in (1, size)])
    spread = interleaved.expand([n for pair in zip(repeats, sizes) for n in pair])
    return spread.clone(memory_format=torch.contiguous_format).view([a * b for a, b in zip(repeats, sizes)])


@VIEWS.rewrite(aten.as_strided.default)
def as_strided(x: torch.Tensor, size: list[int], stride: list[int], offset: int | None = None) -> torch.Tensor:
    """Rewrite as a reshape between two permutations, if it reads every element of a dense tensor once."""
    flat, order = x.permute(dim_order(x)), sorted(range(len(size)), key=lambda dim: -stride[dim])
    if not flat.is_contiguous() or math.prod(size) != x.numel() or offset not in (None, x.storage_offset()):
        return NotImplemented
    result = flat.view([size[dim] for dim in order]).permute(inverse(order))
    return result if has_strides_of(result, torch.empty_strided(size, stride, device="meta")) else NotImplemented
