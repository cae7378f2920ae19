"""Choose which weights the ranks divide among them, and plan as if those arrived in shards.

    before:  y = add(x, position)       position: Replicate       after:  position: Shard(3), as x is
             z = convolution(y, w)      w: Replicate                      w: Shard(0), gathered for the convolution

A weight that its readers slice is sharded as they want it, and is then never sent. Any other large parameter is
cut where that is most even, which divides its gradient and the optimizer's state too.
"""

import math
from collections.abc import Sequence

from torch import fx

from spmd_compiler import ir
from spmd_compiler.passes.propagate import propagate
from spmd_compiler.sharding.chunk_layouts import NO_DIM, chunk_dims, chunk_layout

MIN_ELEMENTS = 1 << 13  # of a parameter that is worth three messages of its own in each step


def shard_weights(program: ir.Program) -> None:
    chosen = {}
    for node, wanted in wanted_dims(program).items():
        shape = ir.type_of(node).shape
        dims = by_size(shape, program.mesh, wanted) if node in program.parameters else wanted
        if node not in program.input_layouts and set(dims) != {NO_DIM}:
            chosen[node] = ir.IOLayout(chunk_layout(shape, dims, program.mesh))
    program.input_layouts |= chosen
    for position, primal in program.gradients.items():
        if primal in chosen and ir.is_tensor(program.outputs[position]):
            program.output_layouts[position] = chosen[primal]


def wanted_dims(program: ir.Program) -> dict[fx.Node, list[int]]:
    """Map each weight that may be sharded to the dimension that its readers slice on each mesh axis, or NO_DIM."""
    free = {x for x in program.weights - program.written - program.constant_indices.keys() if ir.is_tensor(x)}
    propagate(program, free_weights=free)
    return {node: chunk_dims(ir.reduced_layout_of(node)) for node in program.graph.nodes if node in free}


def by_size(shape: Sequence[int], mesh: Sequence[int], wanted: Sequence[int]) -> list[int]:
    """Return the dimension of a parameter that each axis shards: those `wanted`, and more if it is large."""
    dims = list(wanted)
    for axis, ranks in enumerate(mesh):
        free = [dim for dim, size in enumerate(shape) if size > 1 and dim not in dims]
        if dims[axis] == NO_DIM and ranks > 1 and free and math.prod(shape) >= MIN_ELEMENTS:
            dims[axis] = min(free, key=lambda dim: round(math.ceil(shape[dim] / ranks) / shape[dim] * ranks, 1))
    return dims
