"""On a CPU, store a value that is read at several offsets, if it was itself put together from shifted rows.

    before:  p = pad(x)                          after:  p = pad(x)                stored
             y = add(p[2:], p[:-2])                      y = add(p[2:], p[:-2])

Padding and halo slices are read under masks, inside the loops that need them. Inductor would repeat those masks for
each offset, and so multiply them with every further stencil.
"""

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost.op_kinds import FUSED_TYPES, Kind, is_fused_halo, is_movement, kind_of

MIN_READS = 1.5  # of each element, on average


def store_stencil_operands(program: ir.Program) -> None:
    masked: set[fx.Node] = set()  # values whose loops have masks
    for node in program.graph.nodes:
        if not ir.is_tensor(node) or (kind := kind_of(node)) not in (Kind.FUSED, Kind.VIEW):
            continue
        step, value = ir.step_of(node), ir.value_of(node)
        adds_mask = step.communicates and is_fused_halo(node) if step else kind is Kind.FUSED and is_movement(node)
        if not (adds_mask or masked.intersection(node.all_input_nodes)) or node.target is torch.ops.aten.cat.default:
            continue
        can_store = ir.is_op(node) and kind is Kind.FUSED and value.is_cpu and value.dtype in FUSED_TYPES
        if can_store and not ir.info(node).kernel and sum(_reads(node).values()) > MIN_READS * value.numel():
            ir.note(node, ir.KernelChoice(node.target, stored=True))  # type: ignore[arg-type]
        else:
            masked.add(node)


def _reads(value: fx.Node) -> dict[str, int]:
    """Count the elements that each distinct slice or padding of a value reads."""
    found: dict[str, int] = {}
    for user in value.users:
        if ir.step_of(user):
            found |= _reads(user)
        elif is_movement(user) and user.all_input_nodes == [value] and ir.is_tensor(user):
            found[f"{user.target}{user.args[1:]}"] = min(ir.value_of(each).numel() for each in (value, user))
    return found
