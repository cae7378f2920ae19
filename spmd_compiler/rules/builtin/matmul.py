"""Matrix products."""

from collections.abc import Iterator
from typing import Any

import torch

from spmd_compiler.rules.factors import Factor, Roles, ShardingOption, TensorSpec, broadcast_roles
from spmd_compiler.rules.registry import Cost, Family
from spmd_compiler.sharding.placements import SUM, is_half

aten = torch.ops.aten
MATMUL = Family("matmul", Cost.PRODUCT)
EQUATIONS = {aten.mm: "mk,kn->mn", aten.bmm: "bmk,bkn->bmn", aten.mv: "mk,k->m", aten.dot: "k,k->", aten.vdot: "k,k->"}


def _product(equation: str) -> Any:
    """Make the rule of a product from its einsum equation. It has a factor for each letter, and sums over "k"."""
    words = equation.replace("->", ",").split(",")

    def factors(operands: tuple[TensorSpec, ...], out: TensorSpec) -> Iterator[ShardingOption]:
        for letter in dict.fromkeys("".join(words)):
            roles: Roles = {spec: word.index(letter) for spec, word in zip([*operands, out], words) if letter in word}
            yield Factor(roles | {out: SUM} if letter == "k" else roles)

    return factors


for _op, _equation in EQUATIONS.items():
    MATMUL.rule(_op)(_product(_equation))


@MATMUL.rule(aten.addmm, aten.baddbmm.default)
def addmm(operands: tuple[TensorSpec, ...], out: TensorSpec) -> Iterator[ShardingOption]:
    x, left, right = operands
    if out.ndim == 3:
        yield Factor({left: 0, right: 0, **broadcast_roles(out, 0, [out, x])})
    yield Factor({left: -2, **broadcast_roles(out, out.ndim - 2, [out, x])})
    yield Factor({right: -1, **broadcast_roles(out, out.ndim - 1, [out, x])})
    yield Factor({left: -1, right: -2, x: SUM, out: SUM})  # as a partial sum, the bias is added on one rank only


@MATMUL.rewrite(aten.baddbmm.default)
def baddbmm(
    x: torch.Tensor, first: torch.Tensor, second: torch.Tensor, *, beta: float = 1, alpha: float = 1
) -> torch.Tensor:
    if is_half(first.dtype):  # the product would be rounded before the sum
        return NotImplemented
    product = torch.bmm(first, second) * alpha
    return product + x * beta if beta else product  # with beta 0, x may hold anything
