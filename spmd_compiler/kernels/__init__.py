"""Faster forms of local ops. Each is listed only for the devices and types on which it was measured to help."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from spmd_compiler.kernels.cpu import convolution, gelu, products, reductions
from spmd_compiler.local.shared_ops import moments

aten = torch.ops.aten
Kernel = Callable[..., Any]

KERNELS: dict[tuple[str, torch.dtype], dict[object, Kernel]] = {
    ("cpu", torch.float32): {
        aten.convolution.default: convolution.forward_float32,
        aten.convolution_backward.default: convolution.backward_float32,
        aten.mm.default: products.mm,
        aten.addmm.default: products.addmm,
        aten.gelu.default: gelu.forward,
        aten.gelu_backward.default: gelu.backward,
        aten.sum.dim_IntList: reductions.total,
        aten.var_mean.correction: reductions.var_mean,
        moments: reductions.var_mean,
    },
    ("cpu", torch.float64): {
        aten.convolution.default: convolution.forward_float64,
        aten.convolution_backward.default: convolution.backward_float64,
    },
}
MIN_ELEMENTS = {torch.float32: 1 << 14}  # below this, a kernel adds more to compiling than it takes off a run
MAX_SWAPPED_BYTES = {"cpu": 1 << 20}


def kernel_for(op: object, tensors: list[torch.Tensor]) -> Kernel | None:
    """`tensors` are the op's operands and results."""
    if max((int(tensor.numel()) for tensor in tensors), default=-1) < MIN_ELEMENTS.get(tensors[0].dtype, 0):
        return None
    if len({(tensor.device, tensor.dtype) for tensor in tensors}) > 1:  # tracing lets through what ATen refuses
        return None
    return KERNELS.get((tensors[0].device.type, tensors[0].dtype), {}).get(op)


def activatable_operands(op: object, arguments: Sequence[Any]) -> tuple[int, ...]:
    """The arguments whose GELU the op's float32 kernel can take on the way, given their positions as `activated`."""
    if op is aten.convolution.default or op is aten.convolution_backward.default:
        position = int(op is aten.convolution_backward.default)
        x, weight, _, *geometry = arguments[position : position + 9]
        is_product = x.ndim > 3 and convolution.Geometry.of(geometry, x).cuts_patches(x, weight)
        return (position,) if is_product and set(weight.shape[2:]) == {1} else ()
    return (0, 1) if op is aten.mm.default else (1, 2) if op is aten.addmm.default else ()


def workspace(op: object, arguments: Sequence[Any], result: torch.Tensor | None) -> int:
    """For an op that has a kernel. The tensors are on the meta device, with a rank's shapes."""
    if op is aten.convolution.default and result is not None:
        x, weight, y, geometry = arguments[0], arguments[1], result, arguments[3:]
    elif op is aten.convolution_backward.default:
        y, x, weight, geometry = arguments[0], arguments[1], arguments[2], arguments[4:-1]
    else:
        return 0
    backward = op is aten.convolution_backward.default
    return convolution.workspace(x, weight, y, convolution.Geometry.of(geometry, x), backward)


def swaps_terms(value: torch.Tensor, ranks: int) -> bool:
    """Whether two ranks do better to swap their terms and both reduce them. Gloo's all-reduce is slow to start."""
    return ranks == 2 and int(value.numel()) * value.itemsize <= MAX_SWAPPED_BYTES.get(value.device.type, -1)
