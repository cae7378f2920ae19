"""Give nodes the faster local forms that were measured on their device. The bytes that are sent do not change.

before:  y = convolution(x, w)     a 1x1 kernel          after:  y = convolution(x, w)     runs as a matrix product

A GELU that only products read is absorbed: it hands its operand on, and they apply it while they pack their blocks.
"""

from __future__ import annotations

import functools

import torch
from torch import fx

from spmd_compiler import ir, torch_private
from spmd_compiler.cost.op_kinds import Kind, kind_of
from spmd_compiler.kernels import activatable_operands, kernel_for, swaps_terms, workspace
from spmd_compiler.kernels.cpu import convolution, reductions
from spmd_compiler.local.memory_order import channels_last
from spmd_compiler.sharding.placements import Cut, largest_shape

aten = torch.ops.aten
REARRANGEMENTS = (aten.view.default, aten._unsafe_view.default, aten.permute.default, aten.t.default)


def choose_kernels(program: ir.Program) -> None:
    for node in program.graph.nodes:
        if step := ir.step_of(node):
            node.meta["swaps"] = swaps_terms(node.meta["val"], program.mesh[step.axis])
        elif ir.is_op(node) and (operands := ir.operands_of(node)):
            values = [*(operand.meta["val"] for operand in operands), *ir.result_values(node)]
            if kernel := kernel_for(node.target, [value for value in values if isinstance(value, torch.Tensor)]):
                arguments, _ = ir.map_arguments(node, _local)
                node.meta |= {"kernel": kernel, "workspace": workspace(node.target, arguments, _local(node))}
    _absorb_activations(program.graph)
    convolutions = program.graph.find_nodes(op="call_function", target=aten.convolution.default)
    if any(node.meta.get("kernel") is convolution.forward_float32 for node in convolutions):
        _keep_channels_last(program.graph)


def _keep_channels_last(graph: fx.Graph) -> None:
    """The convolutions' results are channels-last, so halos travel that way, and branches' gradients meet that way."""
    for node in graph.nodes:
        if not (ir.is_tensor(node) and (ndim := node.meta["val"].ndim) in (4, 5)):
            continue
        if (step := ir.step_of(node)) and step.kind == "halo" and isinstance(step.before, Cut) and step.before.dim > 1:
            node.meta["order"] = channels_last(ndim)
        elif node.target is aten.add.Tensor and ir.is_backward(node) and len(node.users) > 1 and _is_plain(node):
            node.meta["kernel"] = reductions.stored_sum
        elif node.target is aten.max_pool2d_with_indices_backward.default and ndim == 4 and _is_plain(node):
            node.meta["kernel"] = reductions.max_pool_backward


def _is_plain(node: fx.Node) -> bool:
    return node.meta["val"].dtype == torch.float32 and node.meta["val"].is_cpu


def _absorb_activations(graph: fx.Graph) -> None:
    written = {node.all_input_nodes[0] for node in graph.nodes if torch_private.is_mutable(node.target)}
    for node in graph.find_nodes(op="call_function", target=aten.gelu.default):
        is_exact = node.kwargs.get("approximate", "none") == "none"
        source = node.all_input_nodes[0]
        while kind_of(source) is Kind.VIEW:
            source = source.all_input_nodes[0]
        # The backward would find an operand that the model overwrites changed.
        if is_exact and "kernel" in node.meta and source not in written and (readers := _absorbing_readers(node)):
            node.meta |= {"kernel": lambda x, **_: x, "absorbed": True}
            for reader, position in readers:
                activated = (*getattr(reader.meta["kernel"], "keywords", {}).get("activated", ()), position)
                reader.meta["kernel"] = functools.partial(reader.meta["kernel"], activated=activated)


def _absorbing_readers(value: fx.Node) -> list[tuple[fx.Node, int]] | None:
    """Each op that reads `value`, with the argument's position. None unless all of them can take its GELU."""
    readers: list[tuple[fx.Node, int]] = []
    for user in value.users:
        if user.target in REARRANGEMENTS:
            if (further := _absorbing_readers(user)) is None:
                return None
            readers += further
            continue
        positions = [position for position, argument in enumerate(user.args) if argument is value]
        able = activatable_operands(user.target, ir.map_arguments(user, _local)[0]) if "kernel" in user.meta else ()
        if not positions or not set(positions) <= set(able):
            return None
        readers += [(user, position) for position in positions]
    return readers


def _local(node: fx.Node) -> torch.Tensor | None:
    """A tensor without memory, in the shape that the fullest rank holds."""
    if not ir.is_tensor(node):
        return None
    with torch_private.real_tensors():
        tensor = ir.type_of(node)
        return torch.empty(largest_shape(tensor.shape, ir.layout_of(node)), dtype=tensor.dtype, device="meta")
