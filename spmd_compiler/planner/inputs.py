"""Which input of a Dynamo graph is split, and along which dimensions."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from spmd_compiler import torch_private
from spmd_compiler.errors import SpmdError
from spmd_compiler.local import edge_markers
from spmd_compiler.sharding import chunk_layouts

RANDOM_NAMES = re.compile(
    "rand|normal(?!ize)|uniform|bernoulli|dropout|nomial|poisson|exponential|cauchy|geometric|gumbel|rrelu|attention"
    "|standard_gamma|dirichlet|fractional"
)


@dataclass(frozen=True)
class InputRoles:
    """Positions among a graph's inputs."""

    main: int | None
    weights: frozenset[int]  # parameters, buffers, module attributes and optimizer state
    names: dict[int | None, str] = field(default_factory=dict)


def classify_inputs(module: fx.GraphModule, examples: Sequence[Any]) -> InputRoles:
    placeholders = module.graph.find_nodes(op="placeholder")
    tensors = {index: example for index, example in enumerate(examples) if isinstance(example, torch.Tensor)}
    weights = {
        index for index, example in tensors.items() if torch_private.is_model_state(placeholders[index], example)
    }
    data = [index for index, example in tensors.items() if index not in weights and example.ndim]
    main = max(data, key=lambda index: math.prod(global_shape(module, examples, index)), default=None)
    return InputRoles(main, frozenset(weights), {at: torch_private.input_name(placeholders[at]) for at in tensors})


def global_shape(module: fx.GraphModule, examples: Sequence[Any], index: int) -> tuple[int, ...]:
    marker = edge_markers.marker_of(module.graph.find_nodes(op="placeholder")[index])
    return tuple(marker.args[1] if marker else examples[index].shape)  # type: ignore[arg-type]


def describe_data(module: fx.GraphModule, examples: Sequence[Any], roles: InputRoles) -> str:
    """The inputs that are no weights, as every rank must have them."""
    described = []
    for index, (placeholder, example) in enumerate(zip(module.graph.find_nodes(op="placeholder"), examples)):
        if isinstance(example, torch.Tensor) and example.ndim and index not in roles.weights:
            marker = edge_markers.marker_of(placeholder)
            split = [dim for dim in marker.args[3] if dim != chunk_layouts.WHOLE] if marker else []  # type: ignore[union-attr]
            text = f"{example.dtype} {tuple(map(int, global_shape(module, examples, index)))}".removeprefix("torch.")
            described.append(text + f" split along {split}" * bool(split) + " requiring grad" * example.requires_grad)
    return ", ".join(described)


def draws(module: fx.GraphModule) -> bool:
    """Whether a Dynamo graph may draw random numbers. Its calls are not ATen ops yet, so their names must tell."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    calls = (node.target for graph in graphs for node in graph.nodes if node.op in ("call_function", "call_method"))
    return any(RANDOM_NAMES.search(getattr(call, "__name__", str(call))) for call in calls)


def specialize_sizes(module: fx.GraphModule, examples: Sequence[Any]) -> None:
    """From the second input size on, Dynamo hands over sympy symbols. Bounds are integers, so guard on each value."""
    torch_private.allow_specializing(examples)
    for placeholder in module.graph.find_nodes(op="placeholder"):
        value = torch_private.traced_value(placeholder)
        sizes = (*value.shape, *value.stride(), value.storage_offset()) if isinstance(value, torch.Tensor) else (value,)
        for size in sizes:
            if isinstance(size, torch.SymInt) and torch_private.symbolic_expression(size).free_symbols:
                torch_private.specialize(size)


def has_dimensions(shape: Sequence[int], shard: Sequence[int]) -> bool:
    """Whether `shard` names different dimensions of `shape`."""
    return all(-len(shape) <= dim < len(shape) for dim in shard) and len({d % len(shape) for d in shard}) == len(shard)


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
