"""Faster local ops for CPUs, some of them in C++.

It may import what `kernels` may. No other folder imports it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from spmd_compiler.kernels.cpu import convolution, gelu, heap, products, reductions
from spmd_compiler.kernels.kernel_set import KernelSet
from spmd_compiler.local.own_ops import moments

aten = torch.ops.aten


def activatable_operands(op: object, arguments: Sequence[Any]) -> tuple[int, ...]:
    """Return the positions of the arguments to which the op's float32 kernel can apply a GELU as it reads them."""
    if op is aten.convolution.default or op is aten.convolution_backward.default:
        position = int(op is aten.convolution_backward.default)
        x, weight, _, *params = arguments[position : position + 9]
        is_product = x.ndim > 3 and convolution.ConvParams.of(params, x).cuts_patches(x, weight)
        return (position,) if is_product and set(weight.shape[2:]) == {1} else ()
    return (0, 1) if op is aten.mm.default else (1, 2) if op is aten.addmm.default else ()


def workspace(op: object, arguments: Sequence[Any], result: torch.Tensor | None) -> int:
    """Return the temporary bytes that an op's kernel needs, given meta tensors of a rank's shapes."""
    if op is aten.convolution.default and result is not None:
        x, weight, y, params = arguments[0], arguments[1], result, arguments[3:]
    elif op is aten.convolution_backward.default:
        y, x, weight, params = arguments[0], arguments[1], arguments[2], arguments[4:-1]
    else:
        return 0
    backward = op is aten.convolution_backward.default
    return convolution.workspace(x, weight, y, convolution.ConvParams.of(params, x), backward)


KERNELS = KernelSet(
    forms={
        torch.float32: {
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
        torch.float64: {
            aten.convolution.default: convolution.forward_float64,
            aten.convolution_backward.default: convolution.backward_float64,
        },
    },
    min_elements={torch.float32: 1 << 14},
    workspace=workspace,
    activatable_operands=activatable_operands,
    channels_last=(convolution.forward_float32,),
    max_swapped_bytes=1 << 20,  # gloo's all-reduce is slow to start
    keep_freed_memory=heap.keep_between_steps,
)
