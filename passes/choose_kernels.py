"""Give nodes the faster local forms that were measured on their device. The bytes that are sent do not change.

before:  y = convolution(x, w)     a 1x1 kernel          after:  y = convolution(x, w)     runs as a matrix product
"""

from __future__ import annotations

import torch

from spmd_compiler import ir
from spmd_compiler.kernels import kernel_for, swaps_terms


def choose_kernels(program: ir.Program) -> None:
    for node in program.graph.nodes:
        if step := ir.step_of(node):
            node.meta["swaps"] = swaps_terms(node.meta["val"], program.mesh[step.axis])
        elif ir.is_op(node) and (operands := ir.operands_of(node)):
            values = [*(operand.meta["val"] for operand in operands), *ir.result_values(node)]
            if kernel := kernel_for(node.target, [value for value in values if isinstance(value, torch.Tensor)]):
                node.meta["kernel"] = kernel
