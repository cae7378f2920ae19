"""Traces a Dynamo graph into its joint graph: forward and backward, in ATen ops."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from spmd_compiler.options.parse import Options
from spmd_compiler.planner import pipeline
from spmd_compiler.torch_private import autograd

Halves = tuple[Callable[..., Any], Callable[..., Any]]  # a forward function and a backward function


def replace_joint_graph(
    module: Any, examples: Sequence[Any], options: Options, receive: Callable[[fx.GraphModule], Halves]
) -> Callable[..., Any]:
    """Compile `module` with AOTAutograd, running the functions that `receive` makes of the joint graph."""

    def on_joint_graph(joint: fx.GraphModule) -> Halves:
        end_tracing()
        return receive(joint)

    with pipeline.tracing() as end_tracing:
        return autograd.with_joint_graph(module, examples, pipeline.decompositions(options), on_joint_graph)


class _Captured(Exception):
    """Carries a joint graph out of AOTAutograd before anything is compiled."""


def joint_graph_of(module: Any, examples: Sequence[Any], options: Options) -> fx.GraphModule:
    """Return the joint graph of `module`, which is left unchanged."""

    def stop(joint: fx.GraphModule) -> Halves:
        raise _Captured(joint)

    if isinstance(module, fx.GraphModule):
        module = autograd.copy_module(module)
    try:
        replace_joint_graph(module, examples, options, stop)
    except _Captured as captured:
        return captured.args[0]
    raise AssertionError("AOTAutograd hands every graph to its compiler")
