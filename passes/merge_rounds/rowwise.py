"""Which ops a rank can also compute for rows that it does not own, given those rows of their operands."""

from collections.abc import Container

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.rules.registry import REGISTRY, is_random
from spmd_compiler.sharding.placements import REPLICATE, Placement, Shard
from spmd_compiler.torch_private import schemas
from spmd_compiler.torch_private.schemas import Op

aten, prims = torch.ops.aten, torch.ops.prims
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
COPIES = (aten.alias, aten.clone, aten.detach, aten._to_copy, prims.convert_element_type)
RESHAPES = (aten.view.default, aten._unsafe_view.default)
_ACTIVATIONS = "elu gelu hardsigmoid hardswish hardtanh leaky_relu mish sigmoid silu softplus tanh threshold"
LINEAR_IN_FIRST = (*COPIES, aten.neg, aten.div, *(getattr(aten, f"{name}_backward") for name in _ACTIVATIONS.split()))


def sharded_operands(node: fx.Node, axis: int) -> list[fx.Node]:
    return [operand for operand in ir.operands_of(node) if ir.layout_of(operand)[axis] != REPLICATE]


def _keeps_rows(reshape: fx.Node, axis: int) -> bool:
    """Tell whether a reshape changes only dimensions before the sharded one, as that of an instance norm does."""
    operand, layout = reshape.all_input_nodes[0], ir.layout_of(reshape)
    before, after = ir.type_of(operand).shape, ir.type_of(reshape).shape
    if not isinstance(shard := layout[axis], Shard) or layout != ir.layout_of(operand):
        return False
    return before[shard.dim :] == after[shard.dim :] and all(map(is_reduced, layout))


def is_reduced(placement: Placement) -> bool:
    return isinstance(placement, Shard) or placement == REPLICATE


def is_rowwise(node: fx.Node, axis: int) -> bool:
    """Tell whether each row of the op's result depends only on the same row of its sharded operands.

    That holds for a pointwise op on floats whose other operands are the same for all rows, and for some reshapes.
    """
    op = node.target
    if not (ir.is_op(node) and ir.is_tensor(node) and isinstance(op, Op)):
        return False
    if op in RESHAPES:
        return _keeps_rows(node, axis)
    is_pointwise = torch.Tag.pointwise in op.tags or op.overloadpacket in LINEAR_IN_FIRST
    is_plain = op.namespace in ("aten", "prims") and op not in REGISTRY.local and not is_random(op)
    if not (is_pointwise and is_plain) or schemas.is_mutable(op) or not (operands := sharded_operands(node, axis)):
        return False
    value, layout = ir.value_of(node), ir.layout_of(node)
    is_float = value.dtype in FLOATS or all(ir.value_of(x).dtype in FLOATS for x in operands)
    return bool(
        is_float
        and all(map(is_reduced, layout))
        and all(ir.value_of(x).dtype in (*FLOATS, torch.bool) for x in (node, *operands))
        and all(ir.value_of(x).device == value.device for x in operands)
        and all((ir.type_of(x).shape, ir.layout_of(x)) == (ir.type_of(node).shape, layout) for x in operands)
    )


def is_addition(node: fx.Node) -> bool:
    return node.target is aten.add.Tensor and len(node.args) == 2 and node.kwargs in ({}, {"alpha": 1})


def is_linear(node: fx.Node, varying: Container[fx.Node]) -> bool:
    """Tell whether a row-wise op is linear in its `varying` operands, apart from a term that it adds."""
    places = [at for at, operand in enumerate(ir.operands_of(node)) if operand in varying]
    op = getattr(node.target, "overloadpacket", None)
    if node.target in RESHAPES or is_addition(node) or (op is aten.mul and len(places) == 1):
        return True
    return op in LINEAR_IN_FIRST and places == [0] and node.args[0] in varying and not node.kwargs.get("rounding_mode")
