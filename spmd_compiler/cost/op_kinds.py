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
from spmd_compiler.sharding.routes import exchange_of

aten = torch.ops.aten
FUSED_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
MAX_FUSED_PIECES = 3  # of a window; each puts a mask in the loops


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
        if _only_narrows(node):
            return Kind.VIEW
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


def _only_narrows(halo: fx.Node) -> bool:
    """Tell whether a halo exchange merely takes a slice of each shard, for ops that are slices on one device too."""
    step = ir.step_of(halo)
    if not step or step.communicates or any(user.target is not aten.slice.Tensor for user in halo.users):
        return False
    return isinstance(step.after, Halo) and all(len(rows) <= 1 for rows in step.after.rows)


def moves_rows(halo: fx.Node) -> bool:
    """Tell whether a halo exchange shifts bounds, or does the work of a slice, a padding, a `cat` or their backward."""
    if not (step := ir.step_of(halo)) or step.kind not in ("halo", "slice"):
        return False
    if isinstance(step.before, Overlap):
        return is_movement(source := halo.all_input_nodes[0]) or moves_rows(source)
    if isinstance(step.after, Halo):
        return all(is_movement(user) or moves_rows(user) for user in halo.users)
    # A wide halo is cut into the windows of its readers.
    windows = [user for user in halo.users if isinstance(getattr(ir.step_of(user), "after", None), Halo)]
    return step.kind == "halo" or (bool(windows) and all(map(moves_rows, windows)))


def is_movement(node: fx.Node) -> bool:
    family = REGISTRY.families.get(node.target)
    return family is not None and family.name == "movement"


def is_fused_halo(halo: fx.Node) -> bool:
    """Tell whether rows are moved only for loops, which can read the shard and the halo slices where they lie."""
    if not (moves_rows(halo) and ir.type_of(halo).dtype in FUSED_TYPES and _is_read_by_loops(halo)):
        return False
    step = ir.step_of(halo)
    exchange = step and exchange_of(step.before, step.after)
    return bool(exchange and max(map(len, exchange.pieces)) <= MAX_FUSED_PIECES)


def _is_read_by_loops(value: fx.Node) -> bool:
    def is_loop(user: fx.Node) -> bool:
        if user.op == "output":
            return False
        if (kind := kind_of(user)) is Kind.VIEW or (is_movement(user) and len(user.all_input_nodes) == 1):
            return _is_read_by_loops(user)
        return kind in (Kind.FUSED, Kind.REDUCTION) or user.target is ir.start

    return all(map(is_loop, value.users))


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
