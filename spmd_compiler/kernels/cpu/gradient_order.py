"""Keeps gradients channels-last between convolutions, where Inductor would turn them channels-first."""

from __future__ import annotations

from typing import Any

import torch

from spmd_compiler.local.memory_order import channels_last, dim_order, in_order
from spmd_compiler.torch_private import inductor

aten = torch.ops.aten


def stored_sum(x: torch.Tensor, y: Any, **options: Any) -> torch.Tensor:
    """The gradient of a residual stream. Inductor would keep its last few terms, and add them in each reader."""
    result, order = torch.add(x, y, **options), channels_last(x.ndim)
    alike = [each for each in (x, y) if isinstance(each, torch.Tensor) and each.shape == result.shape]
    if len(alike) < 2 or order not in map(dim_order, alike):
        return result
    return _stored_channels_last(result)


def max_pool_backward(*arguments: Any, **options: Any) -> torch.Tensor:
    """Inductor scatters the gradient channels-first, and a loop that reads both orders is not vectorized."""
    return _stored_channels_last(aten.max_pool2d_with_indices_backward(*arguments, **options))


def _stored_channels_last(x: torch.Tensor) -> torch.Tensor:
    x = in_order(x, channels_last(x.ndim))
    return inductor.materialized(x, x.stride()) if x.numel() else x
