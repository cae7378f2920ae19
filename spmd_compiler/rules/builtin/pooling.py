"""Max and average pooling with a fixed kernel. Adaptive pooling is a kind of resampling."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from spmd_compiler.local import rows
from spmd_compiler.local.local_op import LocalOp, ShardInfo, identity_of, wide
from spmd_compiler.local.memory_order import is_channels_last
from spmd_compiler.local.own_ops import per_dim
from spmd_compiler.local.storage_types import widen
from spmd_compiler.rules.builtin.windows import local_padding, sliding
from spmd_compiler.rules.factors import Factor, ShardingOption, TensorSpec, untouched
from spmd_compiler.rules.registry import Cost, Family, local

aten = torch.ops.aten
POOLING = Family("pooling", Cost.REDUCTION)
Ints = Sequence[int]
# Maps traced global indices to the input's ShardInfo and the local indices, so that the backward need not convert back.
_LOCAL_INDICES = WeakTensorKeyDictionary()


def _geometry(count: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints = (1,)) -> list[tuple[int, ...]]:
    return list(zip(*(per_dim(values, count) for values in (kernel, stride or kernel, padding, dilation))))


def _pool_rule(count: int, is_max: bool) -> Any:
    """Make one rule for the forward and the backward. `self` and its gradient have windows, and all else is pooled."""

    def factors(
        self: TensorSpec,
        operands: tuple[TensorSpec, ...],
        out: TensorSpec | tuple[TensorSpec, ...],
        kernel_size: Ints,
        stride: Ints,
        padding: Ints,
        dilation: Ints = (1,),
    ) -> Iterator[ShardingOption]:
        results = [out] if isinstance(out, TensorSpec) else list(out)
        specs, unpooled = [*operands, *results], [self, *(results if len(operands) > 1 else [])]
        fill = identity_of("max", self.dtype) if is_max else 0
        for dim, numbers in enumerate(_geometry(count, kernel_size, stride, padding, dilation), self.ndim - count):
            yield Factor({spec: sliding(dim, *numbers, fill=fill) if spec in unpooled else dim for spec in specs})  # type: ignore[misc]
        yield from untouched(specs, self.ndim - count)

    return factors


def _convert_indices(indices: torch.Tensor, x: ShardInfo, dilation: Ints, to_global: bool) -> torch.Tensor:
    """Convert flat indices into the pooled dimensions, between this rank's window and the global input."""
    dims = range(len(x.global_shape) - len(dilation), len(x.global_shape))
    if not any(map(x.is_sharded, dims)):
        return indices
    old, new = (x.shape, x.global_shape) if to_global else (x.global_shape, x.shape)
    converted, indices, stride = torch.zeros_like(indices), wide(indices), 1
    for dim, step in zip(reversed(dims), reversed(dilation)):
        row, indices = indices % old[dim] + (x.start(dim) if to_global else -x.start(dim)), indices // old[dim]
        if to_global and x.start(dim) < 0:
            # Padding wins only a window that is all -inf. One process then reports the window's first true row.
            row = torch.where(row < 0, row % step, row)
        converted, stride = converted + row * stride, stride * new[dim]
    return converted


def _with_padding_folded(grad: torch.Tensor, x: ShardInfo, dilation: Ints) -> torch.Tensor:
    """Move the gradient of padding rows, which local indices may name, to the rows that `_convert_indices` names."""
    for dim, step in enumerate(dilation, grad.ndim - len(dilation)):
        start = x.start(dim) if x.is_sharded(dim) else 0
        for row in range(start, 0):
            if row % step - start < grad.shape[dim]:
                grad = rows.add_at(grad, dim, row % step - start, grad.narrow(dim, row - start, 1))
    return grad


def _scatter_channels_last(grad: torch.Tensor, indices: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Compute max pooling's backward channels-last. Inductor's is channels-first, so its readers would transpose."""
    terms, places = (x.movedim(1, -1).flatten(1, -2) for x in (widen(grad), indices))
    total = terms.new_zeros(shape[0], shape[2:].numel(), shape[1]).scatter_add(1, places, terms)
    return total.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1).to(grad.dtype)


def _counted(call: LocalOp, pooled: ShardInfo, dim: int, kernel: int, stride: int, padding: int) -> torch.Tensor:
    """Count the rows of each window along `dim` that go into its divisor."""
    size, margin = call.infos["self"].global_shape[dim], padding * call.args["count_include_pad"]
    start = pooled.positions(dim) * stride - padding
    return pooled.along(dim, (start + kernel).clamp_max(size + margin) - start.clamp_min(-margin))


def _divisors(call: LocalOp, count: int) -> torch.Tensor:
    geometry = _geometry(count, call.args["kernel_size"], call.args["stride"], call.args["padding"])
    dims = enumerate(geometry, len(call.out.global_shape) - count)
    return functools.reduce(torch.mul, (_counted(call, call.out, dim, *numbers[:3]) for dim, numbers in dims))


def _divisor_fix(call: LocalOp, pooled: ShardInfo, count: int) -> torch.Tensor | None:
    """Return the factor that corrects a local average, or None. The local op counts a halo's padding as data."""
    args, fix = call.args, None
    geometry = _geometry(count, args["kernel_size"], args["stride"], args["padding"])
    for dim, (kernel, stride, padding, _) in enumerate(geometry, len(pooled.global_shape) - count):
        size, margin = call.infos["self"].global_shape[dim], padding * args["count_include_pad"]
        window = call.infos["self"].rows(dim)[0]
        if (
            pooled.is_sharded(dim)
            and not args["divisor_override"]
            and (window[0] < -margin or window[-1] >= size + margin)
        ):
            counted = _counted(call, pooled, dim, kernel, stride, padding)
            ratio = kernel / counted.to(torch.promote_types(pooled.dtype, torch.float32))
            fix = ratio if fix is None else fix * ratio
    return fix


def _register(count: int) -> None:
    max_pool, max_backward = (getattr(aten, f"max_pool{count}d_with_indices{end}") for end in ("", "_backward"))
    average, average_backward = (getattr(aten, f"avg_pool{count}d{end}") for end in ("", "_backward"))
    POOLING.rule(max_pool, max_backward)(_pool_rule(count, is_max=True))
    POOLING.rule(average, average_backward)(_pool_rule(count, is_max=False))

    def run(call: LocalOp, **changes: Any) -> Any:
        return call.run(padding=local_padding(call.args["padding"], call.infos["self"], count), **changes)

    @local(max_pool)
    def max_pool_shard(call: LocalOp) -> tuple[torch.Tensor, torch.Tensor]:
        values, indices = run(call)
        converted = _convert_indices(indices, call.x_info, per_dim(call.args["dilation"], count), to_global=True)
        if converted is not indices:
            _LOCAL_INDICES[converted] = call.x_info, indices
        return values, converted

    @local(max_backward)
    def max_pool_backward_shard(call: LocalOp) -> torch.Tensor:
        dilation = per_dim(call.args["dilation"], count)
        x, info = call.args["self"], call.infos["self"]
        known, indices = _LOCAL_INDICES.get(call.args["indices"], (None, None))
        if known != info:
            indices = _convert_indices(call.args["indices"], info, dilation, to_global=False)
        is_cpu_channels_last = x.is_cpu and x.ndim == count + 2 and is_channels_last(x)
        grad = _scatter_channels_last(call.x, indices, x.shape) if is_cpu_channels_last else run(call, indices=indices)
        return _with_padding_folded(grad, info, dilation) if known == info else grad

    @local(average)
    def average_shard(call: LocalOp) -> torch.Tensor:
        fix = _divisor_fix(call, call.out, count)
        if fix is not None and not call.out.dtype.is_floating_point:  # a rounded quotient cannot be corrected
            return run(call, divisor_override=1).div(_divisors(call, count), rounding_mode="trunc")
        return run(call) if fix is None else (run(call, self=widen(call.x)) * fix).to(call.out.dtype)

    @local(average_backward)
    def average_backward_shard(call: LocalOp) -> torch.Tensor:
        fix = _divisor_fix(call, call.x_info, count)
        return run(call) if fix is None else run(call, grad_output=(call.x * fix).to(call.x.dtype))

    @POOLING.rule(getattr(aten, f"max_unpool{count}d"))
    def unpool(operands: tuple[TensorSpec, ...], out: TensorSpec) -> list[ShardingOption]:
        return untouched([*operands, out], out.ndim - count)  # where a value goes is data, so no window is known


_register(2)
_register(3)
