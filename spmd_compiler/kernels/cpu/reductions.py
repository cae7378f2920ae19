"""Reductions over the pixels of a channels-last tensor, a row of pixels at a time.

For a single reduction Inductor loops over the channels outermost, and so walks the whole tensor once for every few
of them. A row stays in the cache meanwhile.
"""

from collections.abc import Sequence
from typing import Any

import torch

from spmd_compiler.kernels.kernel_set import SIZES_VARY
from spmd_compiler.local.memory_order import dim_order, unflattened

aten = torch.ops.aten
MIN_ROW, MAX_ROW = 16, 512


def _in_rows(x: torch.Tensor, dims: Sequence[int] | None) -> tuple[torch.Tensor, int, list[int]] | None:
    """Cut the innermost reduced dimension into rows. Return that view, the rows' dimension, and all reduced ones."""
    reduced = sorted({dim % x.ndim for dim in dims or ()})
    order = [dim for dim in dim_order(x) if x.shape[dim] > 1]
    inner = next((dim for dim in reversed(order) if dim in reduced), None)
    if inner is None or inner == order[-1]:
        return None
    size = x.shape[inner]
    divisors = (row for row in range(min(size, MAX_ROW), MIN_ROW - 1, -1) if size % row == 0)
    row = size if SIZES_VARY.get() else next(divisors, None)
    if row is None or (row == size and sum(dim in reduced for dim in order) == 1):
        return None
    return unflattened(x, inner, (-1, row)), inner + 1, reduced


def total(x: torch.Tensor, dims: Sequence[int] | None, keepdim: bool = False, **options: Any) -> torch.Tensor:
    if options.get("dtype") or not (cut := _in_rows(x, dims)):
        return aten.sum.dim_IntList(x, dims, keepdim, **options)
    return cut[0].sum(cut[1]).sum(cut[2], keepdim)


def var_mean(
    x: torch.Tensor, dim: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute the variance as that within the rows, each centred on its own mean, plus that between them."""
    if correction != 0 or not (cut := _in_rows(x, dim)):
        return aten.var_mean.correction(x, dim, correction=correction, keepdim=keepdim)
    rows, along, reduced = cut
    centres = rows.mean(along, keepdim=True)
    within = (rows - centres).square().mean(along).mean(reduced, keepdim)
    between, centre = torch.var_mean(centres.squeeze(along), reduced, correction=0, keepdim=keepdim)
    return within + between, centre
