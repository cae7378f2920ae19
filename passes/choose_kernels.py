"""Give ops the faster kernels that were measured on their device. The bytes that are sent do not change.

    before:  y = convolution(x, w)     a 1x1 kernel          after:  y = convolution(x, w)     runs as a matrix product

A GELU that only matrix products read is absorbed: it returns its operand, and they apply it as they pack their blocks.
This is the only pass that knows which kernels a device has. Later passes read the `KernelChoice` record.
"""

import functools
import operator
from dataclasses import replace

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.kernels import kernels_for
from spmd_compiler.kernels.kernel_set import KernelSet
from spmd_compiler.sharding.placements import largest_shape
from spmd_compiler.torch_private import tracing

aten = torch.ops.aten
REARRANGEMENTS = (aten.view.default, aten._unsafe_view.default, aten.permute.default, aten.t.default)


def choose_kernels(program: ir.Program) -> None:
    choose_swaps(program)
    for node in program.graph.nodes:
        if ir.is_op(node) and (operands := ir.operands_of(node)):
            values, kernels = [*map(ir.value_of, operands), *ir.result_values(node)], _kernels(operands[0])
            tensors = [value for value in values if isinstance(value, torch.Tensor)]
            form = kernels.form_of(node.target, tensors)
            if form and program.decide("kernel", node, functools.partial(kernels.is_worth_a_form, tensors)):
                arguments, _ = ir.map_arguments(node, _local)
                workspace = kernels.workspace(node.target, arguments, _local(node))
                ir.note(node, ir.KernelChoice(form, workspace, channels_last=form in kernels.channels_last))
    _absorb_activations(program.graph)


def choose_swaps(program: ir.Program) -> None:
    """Let two ranks swap small partial results and both reduce them, where that is faster than an all-reduce."""
    for node in program.graph.nodes:
        if message := ir.info(node).communication:
            is_small = functools.partial(operator.le, ir.type_of(node).nbytes, _kernels(node).max_swapped_bytes)
            swaps = program.mesh[message.step.axis] == 2 and program.decide("swap", node, is_small)
            ir.note(node, replace(message, swaps=swaps))


def _kernels(tensor: fx.Node) -> KernelSet:
    return kernels_for(ir.value_of(tensor).device)


def _absorb_activations(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.gelu.default):
        is_exact = node.kwargs.get("approximate", "none") == "none"
        if is_exact and ir.info(node).kernel and (readers := _absorbing_readers(node)):
            ir.note(node, ir.KernelChoice(lambda x, **_: x, absorbed=True))
            for reader, position in readers:
                if kernel := ir.info(reader).kernel:
                    ir.note(reader, replace(kernel, activated=(*kernel.activated, position)))


def _absorbing_readers(value: fx.Node) -> list[tuple[fx.Node, int]] | None:
    """Return each op that reads `value`, with the argument's position, or None unless all can apply its GELU."""
    readers: list[tuple[fx.Node, int]] = []
    for user in value.users:
        if user.target in REARRANGEMENTS:
            if (further := _absorbing_readers(user)) is None:
                return None
            readers += further
            continue
        positions = [position for position, argument in enumerate(user.args) if argument is value]
        arguments, _ = ir.map_arguments(user, _local)
        able = _kernels(value).activatable_operands(user.target, arguments) if ir.info(user).kernel else ()
        if not positions or not set(positions) <= set(able):
            return None
        readers += [(user, position) for position in positions]
    return readers


def _local(node: fx.Node) -> torch.Tensor | None:
    """Return a meta tensor in the shape of the node's largest shard."""
    if not ir.is_tensor(node):
        return None
    with tracing.real_tensors():
        tensor = ir.type_of(node)
        return torch.empty(largest_shape(tensor.shape, ir.layout_of(node)), dtype=tensor.dtype, device="meta")
