"""On a GPU, add a convolution's bias inside the loops that read its result, so that the sum is never stored.

    before:  y = convolution(x, w, b)     kept          after:  c = convolution(x, w)     kept
             z = norm(y)                                        z = norm(c + b)           the backward adds b again

cuDNN leaves the bias to a kernel of its own, which is one more pass over the result. As with any kernel, only the
rank's graph shows the change.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from spmd_compiler import ir
from spmd_compiler.cost.op_kinds import Kind, kind_of
from spmd_compiler.sharding.placements import holds_partial_results

Tensor = torch.Tensor


def separate_biases(program: ir.Program) -> None:
    written = program.written
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default):
        bias = node.args[2]
        if not (isinstance(bias, torch.fx.Node) and ir.value_of(node).is_cuda and _only_loops_read(node)):
            continue
        if holds_partial_results(ir.layout_of(node)) or written & ir.ancestors([bias], lambda _: True):
            continue
        kernel = ir.info(node).kernel or ir.KernelChoice(node.target)
        ir.note(node, replace(kernel, function=functools.partial(_convolve, kernel.function), adds_bias=True))


def _only_loops_read(value: torch.fx.Node) -> bool:
    def is_loop(reader: torch.fx.Node) -> bool:
        if kind_of(reader) is Kind.VIEW or ((step := ir.step_of(reader)) and step.kind == "slice"):
            return _only_loops_read(reader)
        is_sent = reader.target is ir.start  # only a few rows
        return is_sent or (ir.is_op(reader) and kind_of(reader) in (Kind.FUSED, Kind.REDUCTION))

    return all(map(is_loop, value.users))


def _convolve(kernel: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    y = kernel(x, weight, None, *geometry)
    return y if bias is None else y + bias.view([-1] + [1] * (y.ndim - 2))
