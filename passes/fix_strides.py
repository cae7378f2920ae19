"""Hand each GPU convolution its channels-last operands with the very strides that cuDNN looks for.

    before:  h = permute(cat(...))             after:  h = force_stride_order(permute(cat(...)))
             y = convolution(h, w)                     y = convolution(h, w)

Inductor gives a permuted view the stride 0 in a dimension of size 1, such as the batch of one huge image. ATen then
takes the tensor for channels-first, copies it, and runs a depthwise convolution without cuDNN. Inductor also
copies the operands of a weight's gradient into that gradient's order, which for a depthwise weight is ambiguous.
"""

from __future__ import annotations

import torch
from torch import fx

from spmd_compiler import ir, torch_private
from spmd_compiler.kernels import gpu
from spmd_compiler.local.memory_order import channels_last, dim_order

aten = torch.ops.aten
ACTIVATIONS = {aten.convolution.default: 1, aten.convolution_backward.default: 2}  # how many operands, from the first


def fix_strides(graph: fx.Graph) -> None:
    fixed: dict[fx.Node, fx.Node] = {}
    for node in [node for node in graph.nodes if node.target in ACTIVATIONS]:
        for position, x in enumerate(node.args[: ACTIVATIONS[node.target]]):
            if getattr(x.target, "is_view", False) and _is_gpu_channels_last(ir.value_of(x)):
                if x not in fixed:
                    fixed[x] = _with_fixed_strides(x)
                node.update_arg(position, fixed[x])
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        x, weight = (ir.value_of(operand) for operand in node.args[1:3])
        if _is_gpu_channels_last(x) and weight.shape[1] == 1:
            torch_private.lower_as_call(gpu.backward_as_given, node.target)
            node.target = gpu.backward_as_given


def _is_gpu_channels_last(x: torch.Tensor) -> bool:
    return x.is_cuda and x.ndim in (4, 5) and dim_order(x) == channels_last(x.ndim)


def _with_fixed_strides(x: fx.Node) -> fx.Node:
    value = ir.value_of(x)
    with torch_private.fake_mode_of(x.graph):
        dense = torch.empty_permuted(value.shape, channels_last(value.ndim), dtype=value.dtype, device=value.device)
    with x.graph.inserting_after(x):
        node = x.graph.call_function(torch_private.force_stride_order(), (x, list(dense.stride())))
    torch_private.copy_meta(node, x)
    ir.set_value(node, dense)
    return node
