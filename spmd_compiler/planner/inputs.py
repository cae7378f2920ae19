"""Which input of a Dynamo graph is split, and along which dimensions."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from spmd_compiler.errors import SpmdError
from spmd_compiler.planner.fields import find_field
from spmd_compiler.planner.tables import Table, find_tables, read_tables
from spmd_compiler.torch_private import dynamo, patches, tracing

LARGE = 1 << 20  # elements of a tensor that should not be whole unnoticed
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
    written: frozenset[int] = frozenset()  # that get new values from the graph's results, once it has run
    parameters: frozenset[int] = frozenset()  # among the weights
    sample_weight: int | None = None  # the field from which the split may start instead
    table_positions: tuple[int, ...] = ()  # of those that serve as indices, masks or sampling grids
    tables: dict[int, Table] = field(default_factory=dict)  # those of them whose contents the plan may read

    @property
    def has_start(self) -> bool:
        """Whether there is an input from which a split can start."""
        return self.main is not None or self.sample_weight is not None

    def reading(self, args: Sequence[Any], graph: Hashable | None = None) -> InputRoles:
        """With the tables among these inputs. `graph` is that of `read_tables`."""
        return replace(self, tables=read_tables(self.table_positions, args, graph)) if self.table_positions else self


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


def describe_data(examples: Sequence[Any], roles: InputRoles) -> str:
    """The inputs that are no weights, as every rank must have them."""
    data = (x for index, x in enumerate(examples) if isinstance(x, torch.Tensor) and index not in roles.weights)
    return ", ".join(describe_tensor(x) for x in data if x.ndim)


def describe_tensor(x: torch.Tensor, split_dims: Sequence[int] = ()) -> str:
    text = f"{x.dtype} {tuple(map(int, x.shape))}".removeprefix("torch.")
    return text + f" split along {list(split_dims)}" * bool(split_dims) + " requiring grad" * x.requires_grad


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
