"""Inspects a Dynamo graph before it is planned: classifies its inputs, and finds random ops."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.errors import SpmdError
from spmd_compiler.frontend.constant_indices import find_constant_indices
from spmd_compiler.frontend.trainable_inputs import find_trainable_input
from spmd_compiler.planner.inputs import InputRoles, has_dimensions
from spmd_compiler.rules.registry import is_random
from spmd_compiler.torch_private import dynamo, pytree, tracing


def classify_inputs(module: fx.GraphModule, examples: Sequence[Any]) -> InputRoles:
    """Tell weights from data. The main input is the largest tensor of the data."""
    placeholders = module.graph.find_nodes(op="placeholder")
    tensors = {at: x for at, x in enumerate(examples) if isinstance(x, torch.Tensor)}
    weights = {at for at, x in tensors.items() if dynamo.is_model_state(placeholders[at], x)}
    data = [at for at, x in tensors.items() if at not in weights and x.ndim]
    main = max(data, key=lambda at: math.prod(examples[at].shape), default=None)
    names: dict[int | None, str] = {at: dynamo.input_name(placeholders[at]) for at in tensors}
    parameters = (at for at in weights if isinstance(tensors[at], torch.nn.Parameter))
    return InputRoles(
        main,
        frozenset(weights),
        names,
        parameters=frozenset(parameters),
        trainable_input=find_trainable_input(module, examples, weights),
        index_positions=find_constant_indices(module, examples, weights),
    )


def first_line(module: fx.GraphModule) -> str:
    """Return the user's line for the first op of a Dynamo graph that has one."""
    lines = [ir.source_line(node) for node in module.graph.nodes if node.op.startswith("call")]
    return next((line for line in lines if ":" in line), "".join(lines[:1]))


def has_random_ops(module: fx.GraphModule) -> bool:
    """Return whether a Dynamo graph, or a graph nested in it, may have a random op."""
    return any(_is_random_call(node) for node in dynamo.nodes_in(module))


def _is_random_call(node: fx.Node) -> bool:
    """Repeat a call on fake tensors to see the ATen ops that it comes down to, whose tags tell."""
    makes_tensor = any(map(torch.is_tensor, pytree.tree_leaves(dynamo.traced_value(node))))
    is_higher_order = getattr(node.target, "namespace", None) == "higher_order"  # its subgraphs are searched instead
    if not node.op.startswith("call") or not makes_tensor or is_higher_order:
        return False
    function: Any = getattr(torch.Tensor, str(node.target), None) if node.op == "call_method" else node.target
    args, kwargs = ir.map_arguments(node, dynamo.traced_value)
    try:
        with torch.no_grad():
            return any(map(is_random, tracing.ops_called_by(function, args, kwargs)))
    except Exception:  # such as for a size that depends on data. Planning a graph needlessly costs only time.
        return True


def check_shard(shape: Sequence[int], shard: Sequence[int] | None) -> None:
    """Raise unless the option `shard` suits a main input of this shape."""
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
