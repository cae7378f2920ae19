"""Give nodes the faster local forms that were measured on their device. The bytes that are sent do not change.

before:  y = convolution(x, w)     a 1x1 kernel          after:  y = convolution(x, w)     runs as a matrix product
"""

from __future__ import annotations

import torch
from torch import fx

from spmd_compiler import ir, torch_private
from spmd_compiler.kernels import kernel_for, swaps_terms, workspace
from spmd_compiler.placements import largest_shape


def choose_kernels(program: ir.Program) -> None:
    for node in program.graph.nodes:
        if step := ir.step_of(node):
            node.meta["swaps"] = swaps_terms(node.meta["val"], program.mesh[step.axis])
        elif ir.is_op(node) and (operands := ir.operands_of(node)):
            values = [*(operand.meta["val"] for operand in operands), *ir.result_values(node)]
            if kernel := kernel_for(node.target, [value for value in values if isinstance(value, torch.Tensor)]):
                arguments, _ = ir.map_arguments(node, _local)
                node.meta |= {"kernel": kernel, "workspace": workspace(node.target, arguments, _local(node))}


def _local(node: fx.Node) -> torch.Tensor | None:
    """A tensor without memory, in the shape that the fullest rank holds."""
    if not ir.is_tensor(node):
        return None
    with torch_private.real_tensors():
        tensor = ir.type_of(node)
        return torch.empty(largest_shape(tensor.shape, ir.layout_of(node)), dtype=tensor.dtype, device="meta")
