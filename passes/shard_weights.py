"""Choose which weights the ranks divide among them, and plan as if those arrived in shards.

    before:  y = add(x, position)       position: Replicate       after:  position: Shard(3), as x is
             z = convolution(y, w)      w: Replicate                      w: Shard(0), gathered for the convolution

A weight that its readers slice lies as they want it, and then never travels. Any other large parameter is cut
where that is most even, which divides its gradient and the optimizer's state too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import fx

from spmd_compiler import ir
from spmd_compiler.passes.propagate import propagate
from spmd_compiler.sharding.chunk_layouts import WHOLE, edge_dims, edge_layout

MIN_ELEMENTS = 1 << 13  # of a parameter that is worth three messages of its own in each step


def shard_weights(program: ir.Program) -> None:
    layouts = {
        node: edge_layout(ir.type_of(node).shape, dims, program.mesh) for node, dims in choose_dims(program).items()
    }
    for node, layout in layouts.items():
        if node not in program.arrivals and any(dim != WHOLE for dim in edge_dims(layout)):
            program.arrivals[node] = ir.Edge(layout)
    for position, primal in program.gradients.items():
        if primal in layouts and primal in program.arrivals and ir.is_tensor(program.outputs[position]):
            program.departures.setdefault(position, program.arrivals[primal])


def choose_dims(program: ir.Program) -> dict[fx.Node, list[int]]:
    """For each weight, the dimension that each mesh axis splits, or WHOLE. It propagates `program` to find out."""
    free = {x for x in program.weights - program.written - program.tables.keys() if ir.is_tensor(x)}
    propagate(program, free_weights=free)
    found = {}
    for node in filter(ir.is_tensor, program.weights):
        dims = edge_dims(ir.settled_layout_of(node)) if node in free else [WHOLE] * len(program.mesh)
        is_divided = node in free and node in program.parameters
        found[node] = by_size(ir.type_of(node).shape, program.mesh, dims) if is_divided else dims
    return found


def by_size(shape: Sequence[int], mesh: Sequence[int], given: Sequence[int] = ()) -> list[int]:
    """The same for a parameter, on the axes for which nothing is `given`."""
    dims = list(given or [WHOLE] * len(mesh))
    for axis, ranks in enumerate(mesh):
        free = [dim for dim, size in enumerate(shape) if size > 1 and dim not in dims]
        if dims[axis] == WHOLE and ranks > 1 and free and math.prod(shape) >= MIN_ELEMENTS:
            dims[axis] = min(free, key=lambda dim: round(math.ceil(shape[dim] / ranks) / shape[dim] * ranks, 1))
    return dims
