"""The grad mode and autograd's own state, in code that Dynamo traces."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._dynamo.variables import TensorVariable, misc

from spmd_compiler.torch_private.dynamo import break_graph
from spmd_compiler.torch_private.subclasses import TracedAsPlain
from spmd_compiler.torch_private.traced_subclasses import is_for_us

_SET = torch._C._set_grad_enabled


def starting_with_grad(module: fx.GraphModule, compile_it: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """Call `compile_it`. If `module` enables gradients, first make it a graph that starts and ends with them enabled.

    The ops that we add at a graph's start and end must be recorded, or they would cut its history.
    """
    graph = module.graph
    modes = [node.args[0] for node in graph.nodes if node.target is _SET]
    if torch.is_grad_enabled() or torch.is_inference_mode_enabled() or not any(modes):
        return compile_it()
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        graph.call_function(_SET, (False,))
    with graph.inserting_before(graph.output_node()):
        graph.call_function(_SET, (True,))
    module.recompile()
    with torch.enable_grad():
        compiled = compile_it()

    def run(*args: Any) -> Any:
        with torch.enable_grad():
            results = compiled(*args)
        torch.set_grad_enabled(bool(modes[-1]))
        return results

    return run


@functools.cache
def break_where_autograd_differs() -> None:
    """Patch Dynamo, for our backends only, to leave these to eager mode:

    - `grad` and `is_leaf` of a sharded input, which must be those of the user's tensor;
    - an autograd function that wants None for a missing gradient, and would get zeros.
    """
    context: Any = misc.AutogradFunctionContextVariable
    call_method = context.call_method

    def call_or_break(variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        is_setting = name == "__setattr__" and args[0].as_python_constant() == "materialize_grads"
        if is_setting and is_for_us(tx.output):
            break_graph("set_materialize_grads")
        return call_method(variable, tx, name, args, kwargs)

    context.call_method = call_or_break
    for name in "grad", "is_leaf":
        handler = getattr(TensorVariable, f"method_attr_{name}", lambda *_: None)
        setattr(TensorVariable, f"method_attr_{name}", functools.partialmethod(_read_or_break, name, handler))


def _read_or_break(variable: Any, name: str, handler: Callable[..., Any], tx: Any) -> Any:
    argument = variable.proxy.node.meta.get("grapharg")
    if variable.requires_grad and argument and isinstance(argument.example, TracedAsPlain) and is_for_us(tx.output):
        break_graph(f"`{name}` of a sharded tensor")
    return handler(variable, tx)
