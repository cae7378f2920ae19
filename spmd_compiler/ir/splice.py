"""Copy a freshly traced graph into an existing one."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from spmd_compiler import ir
from spmd_compiler.torch_private import node_meta, tracing
from spmd_compiler.torch_private.schemas import Decompositions


def _copy_body(source: fx.GraphModule, inputs: Sequence[fx.Node], before: fx.Node) -> tuple[list[fx.Node], Any]:
    """Copy `source` in front of `before`. Return the new nodes, and the source's output in terms of them."""
    graph = before.graph
    copies = dict(zip(source.graph.find_nodes(op="placeholder"), inputs))
    added = []
    with graph.inserting_before(before):
        for node in source.graph.nodes:
            if node.op == "get_attr":
                name = next(name for n in itertools.count() if not hasattr(graph.owning_module, name := f"_spmd_{n}"))
                setattr(graph.owning_module, name, operator.attrgetter(node.target)(source))
                copies[node] = graph.create_node("get_attr", name)
                node_meta.copy_meta(copies[node], node)
            elif node.op == "call_function":
                copies[node] = graph.node_copy(node, copies.__getitem__)
            else:
                continue
            added.append(copies[node])
    return added, fx.map_arg(source.graph.output_node().args[0], copies.__getitem__)


def replace_body(graph: fx.Graph, source: fx.GraphModule) -> None:
    """Put `source` between the placeholders and the output of `graph`."""
    old = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    output = graph.output_node()
    _, results = _copy_body(source, graph.find_nodes(op="placeholder"), output)
    output.args = (tuple(results),)
    for node in reversed(old):
        graph.erase_node(node)


def inline(node: fx.Node, function: Callable[..., Any], decompositions: Decompositions) -> list[fx.Node] | None:
    """Replace an op by the ops of `function`, and return those, or None if it answers NotImplemented."""
    inputs, declined = node.all_input_nodes, []

    def call(*values: Any) -> Any:
        args, kwargs = ir.map_arguments(node, dict(zip(inputs, values)).__getitem__)
        result = function(*args, **kwargs)
        declined.append(result is NotImplemented)
        return [] if declined[0] else list(result) if isinstance(result, list | tuple) else [result]

    graph = node.graph
    with (mode := tracing.fake_mode_of(graph)):
        values = [ir.value_of(each).detach() if ir.is_tensor(each) else ir.value_of(each) for each in inputs]
    traced = tracing.trace(call, values, mode, decompositions)
    if declined[0]:
        return None
    traced.graph.eliminate_dead_code()
    added, results = _copy_body(traced, inputs, node)
    for new in added:
        ir.inherit(new, node)
    for old in [node] if ir.is_tensor(node) else list(node.users):
        old.replace_all_uses_with(results[0 if old is node else old.args[1]])
        if old is not node:
            graph.erase_node(old)
    graph.erase_node(node)
    return added
