"""`pin`, with which the user fixes the layout of a tensor inside a model, and how the planner reads it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import Placement, Replicate, Shard

from spmd_compiler import ir
from spmd_compiler.errors import SpmdError
from spmd_compiler.planner.inputs import has_dimensions
from spmd_compiler.sharding.chunk_layouts import NO_DIM
from spmd_compiler.torch_private import dynamo, node_meta, subclasses

_KEY = "spmd_pin"
Axis = int | Placement | None


def pin(tensor: torch.Tensor, shard: Axis | Sequence[Axis]) -> torch.Tensor:
    """Redistribute a tensor inside a model, instead of leaving its layout to the planner.

    Args:
        tensor: A tensor that the compiled code computes.
        shard: For each mesh axis, the dimension that it splits, or None to replicate along it. DTensor's `Shard` and
            `Replicate` may stand for those. On a mesh with one axis, a single value will do.

    Returns:
        A view of `tensor` with that layout. A model that is not sharded gets a view too, and so behaves alike.

    Example:
        >>> tokens = spmd_compiler.pin(tokens, shard=0)  # from here on, split the batch
    """
    axes = tuple(map(_plain, shard if isinstance(shard, list | tuple) else (shard,)))
    if not torch.compiler.is_compiling():
        if isinstance(tensor, subclasses.TracedAsPlain):
            return torch.overrides.handle_torch_function(pin, (tensor,), tensor, axes)
        return tensor.view_as(tensor)
    with torch.fx.traceback.annotate({_KEY: axes}):
        return tensor.view_as(tensor)


def _plain(axis: Any) -> Any:
    """Replace a placement by a constant that Dynamo can put into a graph. `checked_dims` refuses a name."""
    if isinstance(axis, Shard):
        return axis.dim
    if isinstance(axis, Replicate):
        return None
    return type(axis).__name__ if isinstance(axis, Placement) else axis


def find_pins(graph: fx.Graph) -> dict[fx.Node, tuple[Any, ...]]:
    """Return the `shard` argument of each pinned node, in a Dynamo graph or a joint one."""
    annotated = {node: node_meta.annotations_of(node) for node in graph.nodes}
    return {node: annotations[_KEY] for node, annotations in annotated.items() if _KEY in annotations}


def pins_in(module: fx.GraphModule) -> list[tuple[str, tuple[Any, ...]]]:
    """List each pinned node's name and `shard` argument, also for nested graphs."""
    return [(node.name, axes) for each in dynamo.graphs_in(module) for node, axes in find_pins(each.graph).items()]


def pinned_dims(program: ir.Program) -> dict[fx.Node, tuple[int, ...]]:
    """Return, for each pinned value of the forward, the dimension that each mesh axis splits, or NO_DIM."""
    pinned = {}
    for node, axes in find_pins(program.graph).items():
        if ir.is_tensor(node) and not ir.is_backward(node) and not ir.info(node).limits.replays:
            dims = checked_dims(axes, shape := ir.type_of(node).shape, program.mesh, ir.source_line(node))
            if 0 not in shape:
                pinned[node] = dims
    return pinned


def checked_dims(axes: tuple[Any, ...], shape: tuple[int, ...], mesh: tuple[int, ...], line: str) -> tuple[int, ...]:
    """Validate the `shard` argument of a pin, and return it as dimensions from 0 up, or NO_DIM."""
    dims = [dim for dim in axes if dim is not None]
    if not (all(type(dim) is int for dim in dims) and has_dimensions(shape, dims)) or len(axes) != len(mesh):
        raise SpmdError(
            f"pin(..., {axes}) at {line} does not suit the shape {shape} on the mesh {mesh}. For each mesh axis, give "
            "another dimension of the tensor, or None."
        )
    return tuple(NO_DIM if dim is None else dim % len(shape) for dim in axes)
