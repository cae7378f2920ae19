"""Runs a graph of bare `torch.compile` as a call of `spmd_compiler.compile`, which can also run it op by op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler.frontend.runner import Runner, Settings
from spmd_compiler.torch_private import dynamo, modules


class _Model(torch.nn.Module):
    """Holds the graph's weights during a call, so that they are not taken for data."""

    def __init__(self, function: Callable[..., Any], names: list[str | None]) -> None:
        super().__init__()
        self.function, self.names = function, names  # for each input, its name if it is a weight

    def forward(self, *data: Any) -> Any:
        remaining = iter(data)
        return self.function(*[getattr(self, name) if name else next(remaining) for name in self.names])


def as_a_call(module: fx.GraphModule, examples: Sequence[Any], settings: Settings) -> Callable[..., Any]:
    pairs = zip(module.graph.find_nodes(op="placeholder"), examples)
    names = [node.name if torch.is_tensor(x) and dynamo.is_model_state(node, x) else None for node, x in pairs]
    model = _Model(dynamo.copy_dynamo_graph(module).forward, names)
    runner, (parameters, buffers) = Runner(model.forward, settings, model), modules.tensor_tables(model)

    def run(*args: Any) -> Any:
        for name, x in zip(names, args):
            if name:
                (parameters if isinstance(x, torch.nn.Parameter) else buffers)[name] = x
        try:
            return runner(*(x for name, x in zip(names, args) if not name))
        finally:
            parameters.clear()
            buffers.clear()

    return run
