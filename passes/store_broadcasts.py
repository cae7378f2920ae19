"""On a CPU, compute a small operand of a large loop once, such as a norm's factor for each channel.

    before:  r = rsqrt(variance)                 after:  r = rsqrt(variance)       stored
             y = mul(x, r)                               y = mul(x, r)

Inductor would compute it again for every pixel, and gives up vectors where it is indexed by a channel's group.
"""

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost.op_kinds import Kind, kind_of
from spmd_compiler.rules.registry import REGISTRY
from spmd_compiler.sharding.placements import REPLICATE

MIN_ELEMENTS = 1 << 14  # of the loop
MIN_REPEATS = 64


def store_broadcasts(program: ir.Program) -> None:
    for node in program.graph.nodes:
        if not (_is_loop(node) and (size := ir.value_of(node).numel()) >= MIN_ELEMENTS):
            continue
        for operand in ir.operands_of(node):
            source = _behind_views(operand)
            is_small = 1 < ir.value_of(operand).numel() <= size // MIN_REPEATS
            is_plain_loop = _is_loop(source) and not ir.info(source).kernel
            if is_small and is_plain_loop and set(ir.layout_of(source)) == {REPLICATE}:
                ir.note(source, ir.KernelChoice(source.target, stored=True))  # type: ignore[arg-type]


def _is_loop(node: fx.Node) -> bool:
    is_fused = ir.is_op(node) and ir.is_tensor(node) and kind_of(node) is Kind.FUSED
    if not is_fused or node.target in REGISTRY.local:
        return False
    return ir.value_of(node).is_cpu and ir.value_of(node).dtype in (torch.float32, torch.float64)


def _behind_views(node: fx.Node) -> fx.Node:
    while ir.is_op(node) and kind_of(node) is Kind.VIEW:
        node = node.all_input_nodes[0]
    return node
