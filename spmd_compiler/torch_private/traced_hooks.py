"""The hooks of modules and tensors in code that Dynamo traces."""

import functools
import inspect
import re
from typing import Any

import torch
from torch import fx
from torch._dynamo.variables import (
    NestedUserFunctionVariable,
    TorchInGraphFunctionVariable,
    UserFunctionVariable,
    UserMethodVariable,
    tensor,
)

from spmd_compiler import package
from spmd_compiler.errors import GraphBreak
from spmd_compiler.torch_private.dynamo import break_graph, nodes_in, recompile_unless, traced_value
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
    nodes = (node for node in nodes_in(module) if node.op == "call_function")
    return [traced_value(node) for node in nodes if getattr(node.target, "__name__", "") == "register_hook"]


def refuse_late_hooks(module: fx.GraphModule) -> None:
    """Raise if the graph hooks an input and then writes it. The hook would get the gradient of the written tensor."""
    for x in map(traced_value, module.graph.find_nodes(op="placeholder")):
        for version, line in getattr(x, "spmd_hooks", ()):
            if version != x._version:
                raise GraphBreak(
                    f"{line} registers a hook on an input that is then written in place, which one graph cannot do. "
                    "Leave out fullgraph=True, or write to a clone."
                )


def _is_stateless(hook: Any) -> bool:
    """Return whether a traced hook is torch's, or has no closure and only modules as globals."""
    if isinstance(hook, TorchInGraphFunctionVariable):
        return True
    if not isinstance(hook, UserFunctionVariable | NestedUserFunctionVariable) or isinstance(hook, UserMethodVariable):
        return False
    code, names = hook.get_code(), hook.get_globals()
    return not code.co_freevars and all(inspect.ismodule(names[name]) for name in code.co_names if name in names)


@functools.cache
def break_at_hooks() -> None:
    """Patch Dynamo, for our backends only, to leave a hook on an activation to eager mode, unless it has no state.

    A traced hook reads state as it was in the forward, and cannot write any. Torch 2.11 would also put an autograd
    function in the hook's place, which the user's own hooks and `retain_grad` run before.
    """
    register = tensor.TensorVariable._method_register_hook

    def register_or_break(variable: Any, tx: Any, *args: Any) -> Any:
        is_forced = tx.output.root_tx.one_graph
        if variable.source:  # an input gets its hook after the graph, and so after the graph's writes
            can_trace = is_forced or not variable.has_grad_fn
            x: Any = traced_value(variable.as_proxy().node)
            line = package.users_line([(tx.f_code.co_filename, tx.lineno)]) or "The model"
            x.spmd_hooks = [*getattr(x, "spmd_hooks", ()), *([(x._version, line)] if variable.has_grad_fn else [])]
        else:
            can_trace = (is_forced or not hasattr(tensor, "_ApplyBackwardHook")) and _is_stateless(args[-1])
        if is_for_us(tx.output) and not can_trace:
            break_graph("register_hook")
        return register(variable, tx, *args)

    tensor.TensorVariable._method_register_hook = register_or_break  # type: ignore[method-assign, assignment]
