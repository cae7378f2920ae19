"""Hand a GPU's library calls their operands with the very strides that they count on.

    before:  h = permute(cat(...))             after:  h = force_stride_order(permute(cat(...)))
             y = convolution(h, w)                     y = convolution(h, w)

Inductor gives a permuted view the stride 0 in a dimension of size 1, such as the batch of one huge image. ATen then
takes the tensor for channels-first, copies it, and runs a depthwise convolution without cuDNN. It also copies a slice
anew in each call. Inductor copies the operands of a weight's gradient into that gradient's order, which for a depthwise
weight is ambiguous. And it may reorder or pad a result of attention, whose strides one backward kernel does not read.
"""

import itertools
import operator
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.kernels import gradient_launches, memory_formats, wide_gradients
from spmd_compiler.local.fused_attention import KERNELS, TOKENS_FIRST
from spmd_compiler.local.memory_order import dim_order, has_strides_of, is_channels_last
from spmd_compiler.sharding.placements import is_half
from spmd_compiler.torch_private import inductor, tracing, triton_launches
from spmd_compiler.torch_private.schemas import Op

aten = torch.ops.aten
ACTIVATIONS = {aten.convolution.default: 1, aten.convolution_backward.default: 2}  # how many operands, from the first


def fix_strides(graph: fx.Graph) -> None:
    fixed: dict[fx.Node, fx.Node] = {}
    for node in [node for node in graph.nodes if node.target in ACTIVATIONS]:
        for position, x in enumerate(node.args[: ACTIVATIONS[node.target]]):
            if getattr(x.target, "is_view", False) and ir.value_of(x).is_cuda:
                order = dim_order(ir.value_of(x))
                if x not in fixed and not _is_dense(x, order):  # an order alone would leave the gaps
                    fixed[x] = _stored(_after(x, aten.clone.default, _dense(x, order)), order)
                elif x not in fixed and _is_gpu_channels_last(ir.value_of(x)):
                    fixed[x] = _stored(x, order)
                node.update_arg(position, fixed.get(x, x))
    for x, stored in fixed.items():
        if _is_dense(x, dim_order(ir.value_of(x))):  # the backward finds it as the forward has kept it
            graph.output_node().replace_input_with(x, stored)
            # In half precision, the weight's gradient is a second reader. It would have `x` stored with the stride 0.
            is_backward = any(user.target is aten.convolution_backward.default for user in stored.users)
            if is_backward and is_half(ir.value_of(x).dtype):
                _read_instead(x, stored)
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        x, weight = (ir.value_of(operand) for operand in node.args[1:3])
        if _is_gpu_channels_last(x) and weight.shape[1] == 1:
            inductor.lower_as_call(memory_formats.backward_as_given, node.target)
            node.target = memory_formats.backward_as_given
    for node in graph.find_nodes(op="call_function", target=wide_gradients.weight_gradient):
        # It reads any strides. To give it the very ones that were traced, Inductor would copy its operands.
        triton_launches.lower(node.target, gradient_launches.of_weight)
        for x in node.all_input_nodes:  # as for a convolution, other readers load them and do not compute them again
            if len(x.users) > 1 and x.target is torch.ops.prims.convert_element_type.default:
                _read_instead(x, _stored(x, dim_order(ir.value_of(x))))
    for node in graph.find_nodes(op="call_function", target=KERNELS["efficient"][1]):
        if not _arrives_in_order(result := node.args[5], TOKENS_FIRST):
            node.update_arg(5, _stored(_after(result, aten.clone.default, ir.value_of(result)), TOKENS_FIRST))


def _read_instead(x: fx.Node, stored: fx.Node) -> None:
    x.replace_all_uses_with(
        stored, delete_user_cb=lambda user: user is not stored and user.target is not aten.sym_size.int
    )


def _is_gpu_channels_last(x: torch.Tensor) -> bool:
    return x.is_cuda and is_channels_last(x)


def _dense(x: fx.Node, order: tuple[int, ...]) -> torch.Tensor:
    value = ir.value_of(x)
    with tracing.fake_mode_of(x.graph):
        return torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device)


def _is_dense(x: fx.Node, order: tuple[int, ...]) -> bool:
    return has_strides_of(ir.value_of(x), _dense(x, order))


def _arrives_in_order(x: fx.Node, order: tuple[int, ...]) -> bool:
    """Tell whether `x` is certain to have this order. Only the strides of a graph's inputs are certain."""
    return ir.base_of(x).op == "placeholder" and _is_dense(x, order)


def _stored(x: fx.Node, order: tuple[int, ...]) -> fx.Node:
    dense = _dense(x, order)
    stored = _after(x, inductor.force_stride_order(), dense, [])
    stored.update_arg(1, _dense_strides(x, order, stored))
    return stored


def _dense_strides(x: fx.Node, order: tuple[int, ...], user: fx.Node) -> list[Any]:
    """Return integers, or where sizes are symbolic the nodes that compute them."""

    def integer(value: int, op: Any, *args: Any) -> Any:
        if not isinstance(value, torch.SymInt):
            return value
        with x.graph.inserting_before(user):
            ir.set_value(node := x.graph.call_function(op, args), value)
        ir.inherit(node, x)
        return node

    shape, values, strides = ir.value_of(x).shape, ir.value_of(user).stride(), {order[-1]: 1} if order else {}
    for inner, dim in itertools.pairwise(reversed(order)):
        size = integer(shape[inner], aten.sym_size.int, x, inner)
        strides[dim] = integer(values[dim], operator.mul, strides[inner], size)
    return [strides[dim] for dim in range(len(order))]


def _after(x: fx.Node, op: Op, value: torch.Tensor, *args: Any) -> fx.Node:
    with x.graph.inserting_before(ir.first_slot_after(x)):
        node = x.graph.call_function(op, (x, *args))
    ir.inherit(node, x)
    ir.set_value(node, value)
    return node
