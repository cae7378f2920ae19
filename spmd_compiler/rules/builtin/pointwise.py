"""Ops that work element by element, with broadcasting."""

from collections.abc import Iterator

import torch

from spmd_compiler.local.local_op import LocalOp
from spmd_compiler.rules.factors import Factor, Linear, ShardingOption, TensorSpec, broadcast_roles
from spmd_compiler.rules.registry import REGISTRY, Cost, Family, as_rule, local

aten, prims = torch.ops.aten, torch.ops.prims
POINTWISE = Family("pointwise", Cost.FUSED)

# The pointwise ops that torch does not tag as such.
ATEN = """
    _conj _conj_physical _neg_view complex copy empty_like fill floor_divide full_like hardsigmoid_backward
    lift_fresh_copy ones_like polar rsub zeros_like __and__ __or__ __xor__ __lshift__ __rshift__
"""
PRIMS = """
    abs acos add asin atan atan2 bitwise_and bitwise_not bitwise_or bitwise_xor ceil clone conj_physical cos cosh
    div eq erf erfc exp exp2 expm1 fill floor fmod ge gt imag isfinite le log log1p log2 lt maximum minimum mul ne
    neg pow real reciprocal remainder round rsqrt sign sin sinh sqrt sub tan tanh trunc where
"""


@POINTWISE.rule(*(getattr(aten, name) for name in ATEN.split()), *(getattr(prims, name) for name in PRIMS.split()))
def pointwise(operands: tuple[TensorSpec, ...], out: TensorSpec | tuple[TensorSpec, ...]) -> Iterator[ShardingOption]:
    results = [out] if isinstance(out, TensorSpec) else [spec for spec in out if spec]
    for dim in range(results[0].ndim if results else 0):
        yield Factor(broadcast_roles(results[0], dim, [*results, *operands]))


REGISTRY.by_tag[torch.Tag.pointwise] = as_rule(pointwise)


@local(aten.polar)
def polar(call: LocalOp) -> torch.Tensor:
    """Decompose the op. For a shard of one row, torch predicts other strides than it makes, and Inductor raises."""
    radius, angle = call.args.values()
    return torch.view_as_complex(torch.stack([radius * angle.cos(), radius * angle.sin()], -1))


def _keeps_sums_exact(spec: TensorSpec, out: TensorSpec) -> bool:
    """Return whether partial sums can be converted to `out` one by one, with no broadcast and no rounding."""
    if any(each.dtype.is_floating_point and each.dtype.itemsize == 1 for each in (spec, out)):
        return False
    is_float = spec.dtype.is_floating_point and torch.promote_types(spec.dtype, out.dtype) == out.dtype
    return spec.shape == out.shape and (is_float or spec.dtype == out.dtype != torch.bool)


@POINTWISE.rule(aten.add.Tensor, aten.sub.Tensor)
def addition(operands: tuple[TensorSpec, ...], out: TensorSpec, alpha: complex) -> Iterator[ShardingOption]:
    yield from pointwise(operands, out)
    if len(operands) == 2 and abs(alpha) <= 1 and all(_keeps_sums_exact(spec, out) for spec in operands):
        yield Linear(operands)


@POINTWISE.rule(aten.neg, aten.clone, aten.alias, aten.detach, aten._to_copy, prims.convert_element_type)
def scaling(x: TensorSpec | None, operands: tuple[TensorSpec, ...], out: TensorSpec) -> Iterator[ShardingOption]:
    yield from pointwise(operands, out)
    if operands == (x,) and _keeps_sums_exact(operands[0], out):
        yield Linear(operands)


# Partial sums pass through only if they shrink. One that grows could overflow where the total does not.


@POINTWISE.rule(aten.mul.Tensor, aten.mul.Scalar)
def product(
    x: TensorSpec | None, operands: tuple[TensorSpec, ...], out: TensorSpec, is_at_most_one: bool = False
) -> Iterator[ShardingOption]:
    return scaling(x, operands, out) if is_at_most_one else pointwise(operands, out)


@POINTWISE.rule(aten.div.Tensor, aten.div.Scalar)
def quotient(
    x: TensorSpec | None, operands: tuple[TensorSpec, ...], out: TensorSpec, is_at_least_one: bool = False
) -> Iterator[ShardingOption]:
    return scaling(x, operands, out) if is_at_least_one else pointwise(operands, out)
