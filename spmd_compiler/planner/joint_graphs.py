"""Traces a Dynamo graph into its joint graph: forward and backward, in ATen ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from spmd_compiler.options.parse import Options
from spmd_compiler.planner import pipeline
from spmd_compiler.torch_private import autograd

Halves = tuple[Callable[..., Any], Callable[..., Any]]


def replace_joint_graph(
    module: Any, examples: Sequence[Any], options: Options, receive: Callable[[fx.GraphModule], Halves]
) -> Callable[..., Any]:
    def on_joint_graph(joint: fx.GraphModule) -> Halves:
        end_tracing()
        return receive(joint)

    with pipeline.tracing() as end_tracing:
        return autograd.with_joint_graph(module, examples, pipeline.decompositions(options), on_joint_graph)


class Captured(Exception):
    """Carries a joint graph out of the tracer before anything runs."""


def joint_graph_of(module: fx.GraphModule, examples: Sequence[Any], options: Options) -> fx.GraphModule:
    def stop(joint: fx.GraphModule) -> Halves:
        raise Captured(joint)

    try:
        replace_joint_graph(module, examples, options, stop)
    except Captured as captured:
        return captured.args[0]
    raise AssertionError("AOTAutograd hands every graph to its compiler")
