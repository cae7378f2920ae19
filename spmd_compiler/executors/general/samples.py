"""Takes a rank's graph apart: into its structure, and the numbers that may differ by size or by rank."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.local.memory_order import dim_order
from spmd_compiler.passes.canonicalize import READ_STORAGE
from spmd_compiler.planner import cache
from spmd_compiler.torch_private import autograd, node_meta, symbols

aten = torch.ops.aten
# Inductor has no symbolic floats. These ops can take a tensor for a float, and these can have one added afterwards.
TAKE_TENSORS = {
    getattr(aten, name)
    for name in [
        "add",
        "sub",
        "rsub",
        "mul",
        "div",
        "pow",
        "remainder",
        "fmod",
        "lt",
        "le",
        "gt",
        "ge",
        "eq",
        "ne",
        "clamp_min",
        "clamp_max",
        "masked_fill",
    ]
}
FILLS = {aten.full, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill}


@dataclass
class Numbers:
    integers: list[int] = field(default_factory=list)  # for each node, those among its arguments and then its sizes
    floats: list[float] = field(default_factory=list)
    tables: list[torch.Tensor] = field(default_factory=list)  # the constant tensors


class Places(NamedTuple):
    """Where a node's integers are."""

    arguments: range
    shapes: list[range]  # of each tensor that it returns
    strides: range  # of an input


def map_numbers(
    node: fx.Node, integer: Callable[[int], Any], real: Callable[[float], Any], operand: Callable[[fx.Node], Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return the node's args and kwargs, with a function applied to each number that may vary, and to each node."""
    variable, packet = symbols.variable_arguments(node.target), getattr(node.target, "overloadpacket", None)
    takes_float = packet in TAKE_TENSORS or packet in FILLS
    is_real = takes_float and ir.is_tensor(node) and ir.value_of(node).is_floating_point()

    def convert(name: int | str, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return operand(value)
        if name not in variable:
            return fx.map_arg(value, operand)
        if takes_float and isinstance(name, int) and (type(value) is float or (type(value) is int and is_real)):
            return real(value)
        if isinstance(value, list | tuple):
            return [integer(each) if type(each) is int else fx.map_arg(each, operand) for each in value]
        return integer(value) if type(value) is int else value

    return [convert(*pair) for pair in enumerate(node.args)], {
        name: convert(name, x) for name, x in node.kwargs.items()
    }


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [x for x in ir.result_values(node) if isinstance(x, torch.Tensor)] if node.op != "output" else []


class Sample:
    """A rank's joint graph at one size. Samples with an equal `structure` differ only in their `numbers`."""

    def __init__(self, module: fx.GraphModule, joint: fx.Graph, context: object, sizes_vary: bool, has_budget: bool):
        """`joint` is the graph that `module` was made from. `context` is all else that a program depends on."""
        self.module, self.numbers, self.places = module, Numbers(), dict[fx.Node, Places]()
        self.inputs, self.outputs = autograd.descriptions_of(joint)
        self._order = {node: at for at, node in enumerate(module.graph.nodes)}
        self._shape = (lambda x: [min(size, 2) for size in x.shape]) if sizes_vary else (lambda x: list(x.shape))
        self._tangents = {
            node for node, old in zip(self._order, joint.find_nodes(op="placeholder")) if autograd.is_tangent(old)
        }
        # What is recomputed changes no result, and may differ by size.
        tags = [node_meta.is_tagged_recomputed(node) for node in self._order] if has_budget else None
        self.structure = cache.digest(context, self.inputs, self.outputs, list(map(self._add, self._order)), tags)

    @staticmethod
    def can_take(module: fx.GraphModule) -> bool:
        """Tell whether a graph's numbers say all that it depends on: no value of a tensor, and no place in memory."""
        nodes = [node for node in module.graph.nodes if node.op != "output"]
        if any(isinstance(x, symbols.SYMBOLIC) for node in nodes if node.users for x in ir.result_values(node)):
            return False
        constants = (operator.attrgetter(node.target)(module) for node in nodes if node.op == "get_attr")
        if not all(type(each) is torch.Tensor or isinstance(each, fx.GraphModule) for each in constants):
            return False
        inputs = (x for node in module.graph.find_nodes(op="placeholder") for x in tensors_of(node))
        return not (any(node.target in READ_STORAGE for node in nodes) and any(x.storage_offset() for x in inputs))

    def _add(self, node: fx.Node) -> object:
        """Add the node's numbers, and return the rest of it."""
        integers, tensors, start = self.numbers.integers, tensors_of(node), len(self.numbers.integers)
        noting = functools.partial(_noted, integers), functools.partial(_noted, self.numbers.floats)
        form: object = map_numbers(node, *noting, lambda source: f"%{self._order[source]}")
        arguments = range(start, len(integers))
        shapes = [self._place(x.shape) for x in tensors]
        has_strides = node.op == "placeholder" and tensors and node not in self._tangents
        self.places[node] = Places(arguments, shapes, self._place(tensors[0].stride() if has_strides else ()))
        if node.op == "get_attr":
            if isinstance(constant := operator.attrgetter(str(node.target))(self.module), fx.GraphModule):
                form = cache.code_digest(constant)
            else:
                self.numbers.tables.append(constant)
        types = [(x.dtype, x.device, self._shape(x), node.op != "call_function" and dim_order(x)) for x in tensors]
        info, op = ir.info(node), node.op == "call_function" and ir.op_name(node)
        return node.op, op, form, types, info.origin.backward, info.weight_message

    def _place(self, numbers: Any) -> range:
        self.numbers.integers.extend(numbers)
        return range(len(self.numbers.integers) - len(numbers), len(self.numbers.integers))


def _noted(found: list[Any], number: Any) -> str:
    found.append(number)
    return "_"
