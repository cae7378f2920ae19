"""Tell the rules of indexing and attention which rows they can touch, so that a halo may serve them.

    before:  y = index(x, [i])         after:  y = index(x, [i])      rows [a, b) read [a - 8, b + 8)

A constant index is read directly. For other indices, masks and sampling grids, bounds are proven from their ops.
"""

from torch import fx

from spmd_compiler import ir
from spmd_compiler.ir.constants import Constants
from spmd_compiler.ir.value_bounds import KnownNode
from spmd_compiler.rules.registry import REGISTRY
from spmd_compiler.sharding.index_ranges import IndexRanges
from spmd_compiler.torch_private import schemas, tracing


def find_reaches(program: ir.Program, found: dict[str, IndexRanges]) -> None:
    """Record each such op's index ranges. `found` caches them by node name, for the next copy of the same graph."""
    nodes = [node for node in program.graph.nodes if node.target in REGISTRY.index_range_finders]
    if unknown := [node for node in nodes if node.name not in found]:
        constants = Constants(program.module, program.constant_indices)

        def known(node: fx.Node) -> KnownNode:
            return KnownNode(node, constants, ir.type_of(node).shape, ir.type_of(node).dtype)

        with tracing.real_tensors(), tracing.without_autocast():
            for node in unknown:
                arguments = schemas.bind(node.target, *ir.map_arguments(node, known))
                pairs = REGISTRY.index_range_finders[node.target](arguments)
                found[node.name] = tuple((key, index_range) for key, index_range in pairs if index_range)
    for node in nodes:
        ir.note(node, ir.Knowledge(found[node.name]))
