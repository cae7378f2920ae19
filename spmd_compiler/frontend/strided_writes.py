"""Keeps a tensor's strides through an in-place op, where a `view` of its memory depends on them.

AOTAutograd replaces `masked_fill_`, `scatter_` and others by ops that return a contiguous tensor, and then fails to
take the view. It also refuses `fill_diagonal_` of a view. Both work through `copy_`, which Inductor fuses.

before:  x.t().masked_fill_(mask, 0)          after:  t = x.t()
         return x.view(-1)                            t.copy_(t.clone().masked_fill_(mask, 0))
                                                      return x.view(-1)
"""

import torch
from torch import fx

from spmd_compiler.frontend.aliasing import CHANGE_GEOMETRY, storages_of, view_chain
from spmd_compiler.frontend.constant_indices import called_name
from spmd_compiler.torch_private import dynamo, node_meta
from spmd_compiler.torch_private.dynamo import traced_value

NEED_STRIDES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel"}
KEEP_STRIDES = {"copy_", "requires_grad_", "share_memory_", "resize_", "resize_as_", "set_", *CHANGE_GEOMETRY}


def keep_strides(module: fx.GraphModule) -> None:
    for each in module.modules():
        if isinstance(each, fx.GraphModule) and (writes := _writes_at_risk(each.graph)):
            for node in writes:
                _write_through_copy(node)
            each.recompile()


def _writes_at_risk(graph: fx.Graph) -> list[fx.Node]:
    views = (node for node in graph.nodes if called_name(node) in NEED_STRIDES and node.all_input_nodes)
    viewed = {storage for node in views for storage in storages_of(node) & storages_of(node.all_input_nodes[0])}
    writes = (node for node in graph.nodes if _writes_its_result(node))
    return [
        node
        for node in writes
        if (storages_of(node) & viewed and not dynamo.is_known_contiguous(node))
        or (called_name(node) == "fill_diagonal_" and len(view_chain(node)) > 2)
    ]


def _writes_its_result(node: fx.Node) -> bool:
    name = called_name(node).partition(".")[0]
    if not name.endswith("_") or name.endswith("__") or name in KEEP_STRIDES:
        return False
    return bool(node.args) and isinstance(x := node.args[0], fx.Node) and traced_value(x) is traced_value(node)


def _write_through_copy(node: fx.Node) -> None:
    graph, target, value = node.graph, node.args[0], traced_value(node)
    with graph.inserting_before(node):
        copy = graph.call_method("clone", (target,))
        written = graph.create_node(node.op, node.target, (copy, *node.args[1:]), node.kwargs)
        result = graph.call_method("copy_", (target, written))
    blank = torch.empty_like(value)
    for new, example in (copy, blank), (written, blank), (result, value):
        node_meta.copy_provenance(new, node)
        dynamo.set_traced_value(new, example)
    node.replace_all_uses_with(result)
    graph.erase_node(node)
