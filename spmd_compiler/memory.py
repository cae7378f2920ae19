"""An estimate of a rank's peak memory, from the lifetimes of the plan's values."""

from __future__ import annotations

import math

from torch import fx

from . import ir
from .placements import largest_shape


def peak_bytes(program: ir.Program) -> int:
    """Every value that is no view counts from its op to its last use. Inductor's fusion can only lower this."""
    nodes = list(program.graph.nodes)
    owner: dict[fx.Node, fx.Node] = {}
    last_use: dict[fx.Node, int] = {}
    for position, node in enumerate(nodes):
        owner[node] = owner[node.all_input_nodes[0]] if _is_view(node) else node
        last_use[owner[node]] = len(nodes) if owner[node].op == "placeholder" else position
        for source in node.all_input_nodes:
            last_use[owner[source]] = max(last_use[owner[source]], position)
    changes = [0] * (len(nodes) + 2)
    for position, node in enumerate(nodes):
        if owner[node] is node and ir.is_tensor(node) and "layout" in node.meta:
            tensor = ir.type_of(node)
            size = math.prod(largest_shape(tensor.shape, ir.layout_of(node))) * tensor.dtype.itemsize
            changes[position] += size
            changes[last_use[node] + 1] -= size
    live = peak = 0
    for change in changes:
        live += change
        peak = max(peak, live)
    return peak


def _is_view(node: fx.Node) -> bool:
    step = ir.step_of(node)
    return step.kind == "slice" if step else getattr(node.target, "is_view", False)
