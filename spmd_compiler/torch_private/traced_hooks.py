"""The hooks of modules and tensors in code that Dynamo traces."""

import functools
import re
from typing import Any

import torch
from torch import fx
from torch._dynamo.variables import tensor

from spmd_compiler.torch_private.dynamo import break_graph, recompile_unless, traced_value
from spmd_compiler.torch_private.traced_subclasses import is_for_us


def guard_on_hooks() -> None:
    """Make Dynamo compile again when a module gets its first hook, or all do. By default, that would never run."""
    torch._dynamo.config.skip_nnmodule_hook_guards = False
    tables = [
        table for name, table in vars(torch.nn.modules.module).items() if re.fullmatch(r"_global_\w+_hooks", name)
    ]
    known = [list(table) for table in tables]
    recompile_unless(lambda: list(map(list, tables)) == known, "the global hooks of modules are unchanged")


def hooked_values(module: fx.GraphModule) -> list[torch.Tensor]:
    """List the traced tensors on which the graph itself registers a hook."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    nodes = (node for graph in graphs for node in graph.nodes if node.op == "call_function")
    return [traced_value(node) for node in nodes if getattr(node.target, "__name__", "") == "register_hook"]


@functools.cache
def break_at_rewritten_hooks() -> None:
    """Patch torch 2.11's Dynamo, for our backends only, to leave a hook on an activation to eager mode.

    It would put an autograd function in the hook's place, which the user's own hooks and `retain_grad` run before.
    """
    if not hasattr(tensor, "_ApplyBackwardHook"):
        return
    register = tensor.TensorVariable._method_register_hook

    def register_or_break(variable: Any, tx: Any, *args: Any) -> Any:
        if is_for_us(tx.output) and not (variable.source or tx.output.root_tx.one_graph):
            break_graph("register_hook")
        return register(variable, tx, *args)

    tensor.TensorVariable._method_register_hook = register_or_break  # type: ignore[method-assign, assignment]
