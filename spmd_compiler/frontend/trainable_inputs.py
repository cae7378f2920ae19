"""Finds a trainable input: a weight that the model treats as a sample, such as an image that is being optimised."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler.frontend.constant_indices import called_name
from spmd_compiler.torch_private import dynamo, subclasses, tracing

MIN_GROWTH = 3  # what a graph computes, over the size of its trainable inputs; with less, sharding saves nothing
MANY_ELEMENTS = 1 << 20  # computed by a graph that has none of the ops below
_ON_SAMPLES = re.compile("conv(?!ert)|pool|fft|grid_sample|interpolate|upsample|pad|roll|unfold|attention")
_LAYERS = re.compile("conv|linear|norm|embedding|prelu|matmul|mm$|einsum|attention_forward|lstm|gru|rnn")


def _size(node: fx.Node) -> int:
    """Count the elements of a node's result, or return 0 if they are not known."""
    value = dynamo.traced_value(node)
    is_known = isinstance(value, torch.Tensor) and not subclasses.depends_on_data(value)
    return math.prod(map(tracing.size_hint, value.shape)) if is_known else 0


def _is_computed(node: fx.Node) -> bool:
    return node.op.startswith("call") and not tracing.is_view(dynamo.traced_value(node))


def find_trainable_input(module: fx.GraphModule, examples: Sequence[Any], weights: Collection[int]) -> int | None:
    """Return the position of the largest trainable input of a Dynamo graph, if sharding it would pay."""
    graph, placeholders = module.graph, module.graph.find_nodes(op="placeholder")
    for at in weights:
        is_updated = dynamo.was_written(dynamo.traced_value(placeholders[at]))
        # An optimizer's step has none.
        if dynamo.is_optimizer_state(placeholders[at]) or (is_updated and examples[at].requires_grad):
            return None
    samples = {graph.output_node()}  # the values that reach an output other than as a layer's weight
    for node in reversed(graph.nodes):
        if node in samples:
            samples.update(node.all_input_nodes[:1] if _LAYERS.search(called_name(node)) else node.all_input_nodes)
    sizes = {at: _size(placeholders[at]) for at in sorted(weights) if placeholders[at] in samples}
    computed = sum(map(_size, filter(_is_computed, graph.nodes)))
    names = map(called_name, graph.nodes)
    if computed < MANY_ELEMENTS and not any(map(_ON_SAMPLES.search, names)):  # such as a penalty, or a figure to log
        return None
    largest = max(sizes, key=sizes.__getitem__, default=None)
    if largest is None or sizes[largest] <= 1 or computed < MIN_GROWTH * sum(sizes.values()):
        return None
    return largest
