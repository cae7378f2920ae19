"""Ops that merge a rank's running total with the partial result of the next ring step.

They are custom ops because Inductor would fuse a chain of them into one loop, and keep every partial result until then.
"""

import math
from collections.abc import Sequence

import torch

from spmd_compiler.local import own_ops
from spmd_compiler.local.storage_types import widen

Tensor = torch.Tensor


@own_ops.define("running_sum(Tensor total, Tensor part) -> Tensor")
def running_sum(total: Tensor, part: Tensor) -> Tensor:
    return total.new_empty(total.shape)


own_ops.implement(running_sum, lambda total, part: torch.add(total, part, out=total.new_empty(total.shape)))


def add(totals: Sequence[Tensor], parts: Sequence[Tensor]) -> list[Tensor]:
    return [running_sum(widen(total), part) for total, part in zip(totals, parts)]


@own_ops.define("running_softmax(Tensor total, Tensor total_sums, Tensor part, Tensor part_sums) -> (Tensor, Tensor)")
def running_softmax(total: Tensor, total_sums: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    """Merge attention over two blocks of keys. A query's sum of weights is exp(sums[0]) * sums[1]."""
    return total.new_empty(total.shape, dtype=total_sums.dtype), total_sums.new_empty(total_sums.shape)


def _merge_softmax(total: Tensor, total_sums: Tensor, part: Tensor, part_sums: Tensor) -> tuple[Tensor, Tensor]:
    exponents, factors = torch.stack([total_sums, part_sums]).chunk(2, -1)
    exponents = exponents.masked_fill(factors == 0, -math.inf)
    top = exponents.amax(0).nan_to_num(math.nan, math.inf, 0)
    weights = factors * (exponents - top).exp()
    weight = weights.sum(0)
    shares = weights / weight.masked_fill(weight == 0, 1)
    result = torch.mul(total, shares[0], out=top.new_empty(total.shape))
    return result.addcmul_(part, shares[1]), torch.cat([top, weight], -1).contiguous()


own_ops.implement(running_softmax, _merge_softmax)
