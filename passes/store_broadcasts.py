"""On a CPU, compute a small operand of a large loop once, such as a norm's factor for each channel.

    before:  r = rsqrt(variance)                 after:  r = rsqrt(variance)       stored
             y = mul(x, r)                               y = mul(x, r)

Inductor would compute it again for every pixel, and gives up vectors where it is indexed by a channel's group.
"""

import functools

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
        for at, operand in enumerate(ir.operands_of(node)) if _is_loop(node) else ():
            source = _behind_views(operand)
            if not (_is_loop(source) and not ir.info(source).kernel and set(ir.layout_of(source)) == {REPLICATE}):
                continue
            if program.decide(f"store operand {at}", node, functools.partial(_is_repeated, operand, node)):
                ir.note(source, ir.KernelChoice(source.target, stored=True))  # type: ignore[arg-type]


def _is_repeated(operand: fx.Node, loop: fx.Node) -> bool:
    size = ir.value_of(loop).numel()
    return size >= MIN_ELEMENTS and 1 < ir.value_of(operand).numel() <= size // MIN_REPEATS


def _is_loop(node: fx.Node) -> bool:
    is_fused = ir.is_op(node) and ir.is_tensor(node) and kind_of(node) is Kind.FUSED
    if not is_fused or node.target in REGISTRY.local:
        return False
    return ir.value_of(node).is_cpu and ir.value_of(node).dtype in (torch.float32, torch.float64)


def _behind_views(node: fx.Node) -> fx.Node:
    while ir.is_op(node) and kind_of(node) is Kind.VIEW:
        node = node.all_input_nodes[0]
    return node
