"""Factory ops. A rank builds only its own shard."""

from typing import Any

import torch

from spmd_compiler.local.local_op import LocalOp
from spmd_compiler.local.memory_order import inverse
from spmd_compiler.rules.factors import ShardingOption, TensorSpec, untouched
from spmd_compiler.rules.registry import Cost, Family, local
from spmd_compiler.torch_private import schemas

aten, prims = torch.ops.aten, torch.ops.prims
CREATION = Family("creation", Cost.FUSED)
SIZED = (aten.full.default, aten.zeros.default, aten.ones.default, aten.empty.memory_format)


@CREATION.rule(*SIZED, prims.iota)
def created(out: TensorSpec) -> list[ShardingOption]:
    return untouched([out], out.ndim)


@local(*SIZED)
def create_shard(call: LocalOp) -> torch.Tensor:
    return call.run(size=list(call.out.shape))


@local(prims.iota)
def count_shard(call: LocalOp) -> torch.Tensor:
    return (call.out.positions(0) * call.args["step"] + call.args["start"]).to(call.out.dtype)


def dtype_and_device(x: torch.Tensor, options: dict[str, Any]) -> dict[str, Any]:
    return {"dtype": options.get("dtype") or x.dtype, "device": options.get("device") or x.device}


@CREATION.rewrite(aten.new_full)
def new_full(x: torch.Tensor, size: list[int], value: float, **options: Any) -> torch.Tensor:
    """Call the plain factory. `x` gives only its dtype and device, so it must not become an operand."""
    return torch.full(size, value, **dtype_and_device(x, options))


@CREATION.rewrite(aten.new_zeros, aten.new_empty)
def new_zeros(x: torch.Tensor, size: list[int], **options: Any) -> torch.Tensor:
    return new_full(x, size, 0, **options)


@CREATION.rewrite(aten.new_ones)
def new_ones(x: torch.Tensor, size: list[int], **options: Any) -> torch.Tensor:
    return new_full(x, size, 1, **options)


@CREATION.rewrite(aten.new_empty_strided)
def new_empty_strided(x: torch.Tensor, size: list[int], stride: list[int], **options: Any) -> torch.Tensor:
    return torch.empty_strided(size, stride, **dtype_and_device(x, options))


@CREATION.rewrite(aten.empty_permuted)
def empty_permuted(size: list[int], order: list[int], **options: Any) -> torch.Tensor:
    return aten.empty([size[dim] for dim in order], **options).permute(inverse(order))


@CREATION.rewrite(aten.empty_strided)
def empty_strided(size: list[int], stride: list[int], **options: Any) -> torch.Tensor:
    order, step = sorted(range(len(size)), key=lambda dim: -stride[dim]), 1
    for dim in reversed(order):
        if size[dim] != 1 and stride[dim] != step:
            return NotImplemented
        step *= size[dim]
    return empty_permuted(size, order, **options)


for _op in (aten.arange.default, aten.arange.start, aten.arange.start_step):
    CREATION.rewrite(_op)(schemas.torch_decomposition(_op))
