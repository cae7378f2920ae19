"""Classifies the inputs of a Dynamo graph, and fixes their sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler.errors import SpmdError
from spmd_compiler.frontend.fields import find_field
from spmd_compiler.frontend.tables import find_tables
from spmd_compiler.planner.inputs import RANDOM_NAMES, InputRoles, has_dimensions
from spmd_compiler.torch_private import dynamo, patches, tracing


def classify_inputs(module: fx.GraphModule, examples: Sequence[Any]) -> InputRoles:
    placeholders = module.graph.find_nodes(op="placeholder")
    tensors = {index: example for index, example in enumerate(examples) if isinstance(example, torch.Tensor)}
    weights = {index for index, example in tensors.items() if dynamo.is_model_state(placeholders[index], example)}
    data = [index for index, example in tensors.items() if index not in weights and example.ndim]
    main = max(data, key=lambda index: math.prod(examples[index].shape), default=None)
    names: dict[int | None, str] = {at: dynamo.input_name(placeholders[at]) for at in tensors}
    # Between graphs, a sharded tensor stands in for the user's.
    parameters = (at for at in weights if isinstance(getattr(tensors[at], "origin", tensors[at]), torch.nn.Parameter))
    return InputRoles(
        main,
        frozenset(weights),
        names,
        parameters=frozenset(parameters),
        sample_weight=find_field(module, examples, weights),
        table_positions=find_tables(module, examples, weights),
    )


def draws(module: fx.GraphModule) -> bool:
    """Whether a Dynamo graph may draw random numbers. Its calls are not ATen ops yet, so their names must tell."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    calls = (node.target for graph in graphs for node in graph.nodes if node.op in ("call_function", "call_method"))
    return any(RANDOM_NAMES.search(getattr(call, "__name__", str(call))) for call in calls)


def specialize_sizes(module: fx.GraphModule, examples: Sequence[Any]) -> None:
    """From the second input size on, Dynamo hands over sympy symbols. Bounds are integers, so guard on each value."""
    patches.allow_specializing(examples)
    for placeholder in module.graph.find_nodes(op="placeholder"):
        value = dynamo.traced_value(placeholder)
        sizes = (*value.shape, *value.stride(), value.storage_offset()) if isinstance(value, torch.Tensor) else (value,)
        for size in sizes:
            if isinstance(size, torch.SymInt) and tracing.symbolic_expression(size).free_symbols:
                tracing.specialize(size)


def check_shard(shape: Sequence[int], shard: Sequence[int] | None) -> None:
    if shard is None or has_dimensions(shape, shard):
        return
    if all(has_dimensions(shape, [dim]) for dim in shard):
        raise SpmdError(
            f"shard={tuple(shard)} splits one dimension of the main input, of shape {tuple(shape)}, on two mesh axes. "
            "Merge those axes into one, or name different dimensions."
        )
    raise SpmdError(
        f"shard={tuple(shard)} names a dimension that the main input, of shape {tuple(shape)}, does not have. "
        f"Choose from {-len(shape)} to {len(shape) - 1}."
    )
