"""Inductor cannot vectorize its one-pass variance in float64 if the same loop reads half precision."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from spmd_compiler import torch_private

aten = torch.ops.aten


def _var_mean(
    x: torch.Tensor, dim: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> Any:
    if not (x.is_cpu and x.dtype == torch.float64 and x.ndim and x.numel()):
        return NotImplemented
    dims = list(dim or range(x.ndim))
    centre = x.mean(dims, keepdim=True)
    centre = centre + (x - centre).mean(dims, keepdim=True).nan_to_num(0, 0, 0)  # exact, if all values are equal
    count = math.prod(x.shape[each] for each in dims)
    freedom = count - (1 if correction is None else correction)
    variance = ((x - centre) / math.sqrt(count)).square().sum(dims, keepdim)
    return variance * (count / freedom if freedom > 0 else math.inf), centre if keepdim else centre.squeeze(dims)


def _var(*args: Any, **kwargs: Any) -> Any:
    results = _var_mean(*args, **kwargs)
    return results if results is NotImplemented else results[0]


IN_SEVERAL_PASSES: torch_private.Decompositions = {aten.var_mean.correction: _var_mean, aten.var.correction: _var}
