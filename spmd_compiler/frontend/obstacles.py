"""Finds what AOTAutograd would get wrong in a Dynamo graph, so that the graph must run op by op."""

import operator
from collections.abc import Iterator

import torch
from torch import fx

from spmd_compiler.frontend.aliasing import view_chain
from spmd_compiler.frontend.constant_indices import called_name
from spmd_compiler.local.memory_order import may_overlap
from spmd_compiler.torch_private import autograd_engine, traced_hooks, traced_writes, tracing
from spmd_compiler.torch_private.dynamo import hides_its_history, nodes_in, traced_value
from spmd_compiler.torch_private.recording import writes_first


def obstacle_to_compiling(module: fx.GraphModule) -> str:
    """Say why a Dynamo graph gives eager mode's results only op by op, or return ""."""
    return "has a backward that raises" if has_failing_backward(module) else obstacle_in_forward(module)


def has_failing_backward(module: fx.GraphModule) -> bool:
    """Compiling such a graph would raise, though the script may never run that backward."""
    ends = (*module.graph.find_nodes(op="placeholder"), *module.graph.output_node().all_input_nodes)
    return autograd_engine.backward_would_raise([x for x in map(traced_value, ends) if isinstance(x, torch.Tensor)])


def obstacle_in_forward(module: fx.GraphModule) -> str:
    if traced_writes.writes_data(module):  # a compiled backward would not see the write as eager mode's does
        return "writes through `.data`"
    targets = (target for node in nodes_in(module) for target in _written_by(node))
    if any(_overlaps(view) for target in targets for view in view_chain(target)):  # AOTAutograd would add the copies up
        return "writes a tensor whose elements share memory"
    outputs = list(map(traced_value, module.graph.output_node().all_input_nodes))
    inputs = map(traced_value, module.graph.find_nodes(op="placeholder"))
    if any(map(hides_its_history, (*inputs, *outputs))):  # AOTAutograd would ask for it
        return "takes or returns a view, taken under no_grad, of a tensor that requires grad and that it then writes"
    # Compiled, that hook would run after the user's own on the same tensor, instead of first. A view would bypass it.
    leaving = [
        traced_value(node) for output in module.graph.output_node().all_input_nodes for node in view_chain(output)
    ]
    is_hooked = any(x is each for x in traced_hooks.hooked_values(module) for each in leaving)
    return "registers a hook on a tensor that leaves the graph" if is_hooked else ""


def _written_by(node: fx.Node) -> Iterator[fx.Node]:
    """Yield the operands that a call writes, going by its name and its `out` and `inplace` arguments."""
    name = called_name(node).partition(".")[0]
    name = f"__{name}__" if getattr(operator, name, None) is node.target else name
    first = node.args[:1] if writes_first(name) or node.kwargs.get("inplace") else ()
    if name not in ("requires_grad_", "detach_"):
        yield from (each for each in (*first, node.kwargs.get("out")) if isinstance(each, fx.Node))


def _overlaps(node: fx.Node) -> bool:
    if not isinstance(x := traced_value(node), torch.Tensor) or x.layout != torch.strided:
        return False
    try:
        return may_overlap(list(map(tracing.size_hint, x.shape)), list(map(tracing.size_hint, x.stride())))
    except TypeError:  # a size depends on data
        return False
