"""Graphs that start under `no_grad` and enable gradients themselves, as guidance in a sampling loop does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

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
