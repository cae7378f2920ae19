"""What kind of work a node is for Inductor, and how much arithmetic it takes."""

import enum
import math
import operator
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.rules.registry import REGISTRY, Cost, is_random
from spmd_compiler.sharding.placements import Halo, Overlap, WideShard

aten = torch.ops.aten


class Kind(enum.Enum):
    GIVEN = enum.auto()  # an input, weight or constant
    VIEW = enum.auto()
    FUSED = enum.auto()  # computed inside the loops of its users, unless one of them needs it in memory
    REDUCTION = enum.auto()  # fused with its operands, but always stored
    KERNEL = enum.auto()  # a library call, whose operands and results are in memory
    MESSAGE = enum.auto()


_BY_COST: dict[Cost | None, Kind] = {
    Cost.FUSED: Kind.FUSED,
    Cost.REDUCTION: Kind.REDUCTION,
    Cost.RESAMPLING: Kind.REDUCTION,
}


def _cost(node: fx.Node) -> Cost | None:
    family = REGISTRY.families.get(node.target)
    return family.cost if family else None


def kind_of(node: fx.Node) -> Kind:
    """Classify a node. One result of an op with several has the kind of that op."""
    if node.op != "call_function":
        return Kind.GIVEN
    if node.target is operator.getitem:
        return kind_of(node.all_input_nodes[0])
    if step := ir.step_of(node):
        if step.communicates and step.kind != "halo":
            return Kind.MESSAGE
        is_strided = isinstance(step.before, WideShard | Overlap) or isinstance(step.after, Halo)
        return Kind.VIEW if step.kind == "slice" and not is_strided else Kind.FUSED
    if node.target in (ir.reduce_bucket, ir.start):
        return Kind.MESSAGE
    if node.target in (ir.kept_rows, ir.add_slices) or ir.is_auxiliary(node):
        return Kind.FUSED
    if (kernel := ir.info(node).kernel) and kernel.absorbed:  # its readers compute it from its operand
        return Kind.VIEW
    if getattr(node.target, "is_view", False) or node.target in (aten._unsafe_view.default, aten.copy_.default):
        return Kind.VIEW
    if is_random(node.target) or ir.sends_itself(node):
        return Kind.KERNEL
    if torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return Kind.FUSED
    cost = _cost(node)
    is_resampling = cost is Cost.RESAMPLING and ir.is_tensor(node)
    if is_resampling and ir.type_of(node).nbytes > ir.type_of(node.all_input_nodes[0]).nbytes:
        return Kind.FUSED
    return _BY_COST.get(cost, Kind.KERNEL)


def tf32_settings() -> tuple[bool, bool]:
    """Tell whether torch lets a GPU round float32 to TF32 in convolutions, as by default, and in products."""
    backends: Any = torch.backends
    return backends.cudnn.conv.fp32_precision == "tf32", backends.cuda.matmul.fp32_precision == "tf32"


def uses_tf32(node: fx.Node) -> bool:
    if node.target in (aten.convolution.default, aten.convolution_backward.default):
        return tf32_settings()[0]
    return _cost(node) is Cost.PRODUCT and tf32_settings()[1]


def operations(node: fx.Node) -> float:
    """Count floating-point operations at global shapes, for ops that do many for each element. Others have 0."""
    shapes = [ir.type_of(operand).shape for operand in ir.operands_of(node)]
    cost = _cost(node)
    if node.target is aten.convolution.default:
        positions = shapes[0] if node.args[6] else ir.type_of(node).shape
        return 2 * math.prod(positions) * math.prod(shapes[1][1:])
    if node.target is aten.convolution_backward.default:
        positions, gradients = shapes[1] if node.args[7] else shapes[0], node.args[10]
        return 2 * math.prod(positions) * math.prod(shapes[2][1:]) * sum(gradients[:2])  # type: ignore[index, arg-type]
    if cost is Cost.PRODUCT:
        return 2 * math.prod(ir.type_of(node).shape) * shapes[-2][-1]
    if node.target is torch.ops.spmd.attention.default:
        return 4 * math.prod(shapes[0]) * shapes[1][-2] * ir.choice_of(node).density
    if node.target is torch.ops.spmd.attention_backward.default:
        return 10 * math.prod(shapes[1]) * shapes[2][-2] * ir.choice_of(node).density
    if cost is Cost.FFT:
        return 5 * math.prod(shapes[0]) * math.log2(max(math.prod(shapes[0][-2:]), 2))
    return 0
