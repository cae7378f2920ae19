"""The decompositions of a rank's ops for Inductor: its own, except where those depart from eager mode."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from spmd_compiler.local import storage_types, variance
from spmd_compiler.local.memory_order import is_channels_last
from spmd_compiler.local.own_ops import per_dim
from spmd_compiler.torch_private import schemas
from spmd_compiler.torch_private.schemas import Decompositions

aten = torch.ops.aten


def _average_pool_backward(
    count: int,
    grad: torch.Tensor,
    x: torch.Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Any:
    """Divide by each window's true size. Inductor uses the full kernel even where a window passes the padding."""
    if divisor_override or not (ceil_mode and count_include_pad):
        return NotImplemented
    shares = grad.to(torch.promote_types(grad.dtype, torch.float32))
    geometry = zip(*(per_dim(values, count) for values in (kernel, stride or kernel, padding)))
    for dim, (window, step, margin) in enumerate(geometry, -count):
        rows_left = x.shape[dim] + 2 * margin - step * torch.arange(grad.shape[dim], device=grad.device)
        shares = shares / rows_left.clamp_max(window).view([-1] + [1] * (-dim - 1))
    backward = getattr(aten, f"avg_pool{count}d_backward")
    return backward(shares.to(grad.dtype), x, kernel, stride, padding, ceil_mode, count_include_pad, 1)


def _bernoulli(chances: torch.Tensor, **options: Any) -> torch.Tensor:
    """Switch to the overload for which Inductor draws eager mode's numbers under `fallback_random`."""
    return aten.bernoulli.Tensor(chances.contiguous(), chances, **options)


def _constant_pad(x: torch.Tensor, *args: Any) -> Any:
    """Pad complex numbers in more dimensions than a memory format has. ATen and Inductor may each guess another."""
    if not (x.is_complex() and x.ndim in (4, 5)):
        return NotImplemented
    padded = aten.constant_pad_nd(x[None, None], *args)[0, 0]
    return padded.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last(x) else padded


def _convert(x: torch.Tensor, dtype: torch.dtype) -> Any:
    """Inductor's vectorized C++ from float8 to booleans does not compile."""
    return x.float() != 0 if dtype == torch.bool and _is_float8(x) else NotImplemented


def _is_float8(x: torch.Tensor) -> bool:
    return storage_types.WIDER.get(x.dtype) == torch.float


def decompositions() -> Decompositions:
    return {
        **schemas.inductor_decompositions(),
        aten.constant_pad_nd.default: _constant_pad,
        torch.ops.prims.convert_element_type.default: _convert,
        aten.bernoulli.default: _bernoulli,
        **variance.DECOMPOSITIONS,
        aten.avg_pool2d_backward.default: partial(_average_pool_backward, 2),
        aten.avg_pool3d_backward.default: partial(_average_pool_backward, 3),
    }
