"""Turns a planned op into a Python function for one rank. That calls ATen's kernels, so nothing is compiled."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.eager.op_programs import OpProgram
from spmd_compiler.passes.localize import localize
from spmd_compiler.passes.lower_collectives import lower_collectives
from spmd_compiler.passes.schedule import schedule
from spmd_compiler.runtime import profiling
from spmd_compiler.runtime.mesh_position import MeshPosition
from spmd_compiler.torch_private import subclasses, tracing
from spmd_compiler.torch_private.distributed import FUNCTIONAL

aten = torch.ops.aten


def op_function(
    op: OpProgram, tensors: Sequence[torch.Tensor], position: MeshPosition
) -> Callable[..., list[torch.Tensor]]:
    """Make this rank's function for `op`, for local inputs with the strides of `tensors`."""
    program, comm_config = op.program, dataclasses.replace(position.comm_config, captured=False)
    with subclasses.as_at_top_level():
        mode = tracing.fake_mode_of(program.graph)
        input_layouts = {
            node: ir.IOLayout(edge.layout, subclasses.strided_fake(mode, x.shape, x.stride(), 0, x.dtype, x.device))
            for (node, edge), x in zip(program.input_layouts.items(), tensors)
        }
        module = localize(dataclasses.replace(program, input_layouts=input_layouts), position.coordinate, comm_config)
        if not op.request.signature.call.op.is_view:
            _copy_aliases(module.graph)
        schedule(module.graph, comm_config)
        lower_collectives(module.graph, comm_config)
    for view in (aten.view.default, aten._unsafe_view.default):
        for node in module.graph.find_nodes(op="call_function", target=view):
            node.target = aten.reshape.default  # a kernel's true strides may differ from the traced ones
    _name_messages(module.graph)
    module.recompile()
    function = module.forward
    if any(ir.info(node).limits.opaque for node in program.graph.nodes):  # it counts from the start of the storage
        return lambda *parts: function(*(x.clone() if x.storage_offset() else x for x in parts))
    return function


def _name_messages(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if label := ir.info(node).label:
            kinds = [kind for kind, *_ in label.members]
            node.target = profiling.named_message(node.target, kinds, node.target is FUNCTIONAL.wait_tensor.default)


def _copy_aliases(graph: fx.Graph) -> None:
    """Clone each output that aliases an input. The user may hold that input, and write it later."""
    given = {tracing.storage_id(ir.value_of(node)) for node in graph.find_nodes(op="placeholder")}
    outputs = ir.outputs_of(graph)
    for at, node in enumerate(outputs):
        if tracing.storage_id(ir.value_of(node)) in given:
            with graph.inserting_before(graph.output_node()):
                outputs[at] = graph.call_function(aten.clone.default, (node,))
    graph.output_node().args = (outputs,)
