"""Compute the nodes that depend on no data: ranges, literals, and the constant indices that a model holds."""

import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.rules.registry import is_random
from spmd_compiler.torch_private import schemas
from spmd_compiler.torch_private.schemas import Op

MAX_DEPTH = 100  # of the ops that are followed
NAMESPACES = ("aten", "prims", "spmd")  # of those ops


class Constants:
    def __init__(self, module: fx.GraphModule, indices: Mapping[fx.Node, torch.Tensor]) -> None:
        self.given = dict(indices)
        for node in module.graph.find_nodes(op="get_attr"):
            if type(value := operator.attrgetter(str(node.target))(module)) is torch.Tensor and not value.is_meta:
                self.given[node] = value
        # For each constant: the elements of the largest tensor to compute, the depth, and whether floats lead to it.
        self._efforts = {node: (0, 0, ir.value_of(node).is_floating_point()) for node in self.given}
        for node in filter(_is_repeatable, module.graph.nodes):
            if all(source in self._efforts for source in node.all_input_nodes):
                sizes, depths, rounds = zip((0, 0, False), *map(self._efforts.__getitem__, node.all_input_nodes))
                size = 0 if node.target.is_view else math.prod(ir.type_of(node).shape)
                is_rounded = any(rounds) or ir.value_of(node).is_floating_point()
                if max(depths) < MAX_DEPTH and not ir.value_of(node).is_complex():
                    self._efforts[node] = max(size, *sizes), max(depths) + 1, is_rounded
        self._values: dict[fx.Node, torch.Tensor | None] = {}

    def __contains__(self, node: fx.Node) -> bool:
        return node in self._efforts

    def is_rounded(self, node: fx.Node) -> bool:
        """Tell whether floats lead to the node, so that a compiled kernel may get a slightly different value."""
        return node not in self._efforts or self._efforts[node][2]

    def value(self, node: fx.Node, limit: int) -> torch.Tensor | None:
        """Compute a constant on the CPU. Return None for other nodes, or if that needs over `limit` elements."""
        if node not in self._efforts or self._efforts[node][0] > limit:
            return None
        if node not in self._values:
            self._values[node] = self.given[node].detach().cpu() if node in self.given else self._computed(node, limit)
        return self._values[node]

    def _computed(self, node: Any, limit: int) -> torch.Tensor | None:
        operands = {source: self.value(source, limit) for source in node.all_input_nodes}
        if any(value is None for value in operands.values()):
            return None
        args, kwargs = ir.map_arguments(node, operands.__getitem__)
        try:
            return node.target(*args, **{**kwargs, **({"device": torch.device("cpu")} if "device" in kwargs else {})})
        except (RuntimeError, IndexError):  # it has no kernel here, or will fail in the run too
            return None


def _is_repeatable(node: fx.Node) -> bool:
    op = node.target
    if not (isinstance(op, Op) and ir.is_tensor(node)) or op.namespace not in NAMESPACES:
        return False
    return not (is_random(op) or schemas.is_mutable(op) or "empty" in op.__name__ or "strided" in op.__name__)
