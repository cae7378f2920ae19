"""The joint FX graph as the passes see it: what a node carries, and the two collective nodes."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import fx

from spmd_compiler import package
from spmd_compiler.options.machines import Machine
from spmd_compiler.rules.strategies import Choice, StrategyCache
from spmd_compiler.sharding.placements import Layout, TensorType, replicated
from spmd_compiler.sharding.routes import Step

# What describes where a node came from, rather than what it computes.
PROVENANCE = (
    "stack_trace",
    "nn_module_stack",
    "fwd_nn_module_stack",
    "source_fn_stack",
    "fwd_source_fn_stack",
    "seq_nr",
    "partitioner_tag",
    "recompute",
    "ac_graph_id",
    "custom",
    "backward",
    "origin",
)


@dataclass
class Program:
    """A joint forward and backward graph at global shapes. It is the same on every rank."""

    module: fx.GraphModule
    mesh: tuple[int, ...]
    cache: StrategyCache
    tangents: list[fx.Node]
    gradients: dict[int, fx.Node]  # by position in the output: the placeholder whose gradient stands there
    weights: set[fx.Node]  # placeholders of parameters, buffers and module attributes
    main: fx.Node | None
    machine: Machine
    input_names: dict[str, str]  # by placeholder, as the user would write them
    pins: dict[fx.Node, Layout] = field(default_factory=dict)  # values that are redistributed as soon as they exist
    arrivals: dict[fx.Node, Layout] = field(default_factory=dict)  # placeholders that are DTensors
    departures: dict[int, Layout] = field(default_factory=dict)  # the same for outputs, by position

    def arrival(self, node: fx.Node) -> Layout:
        return self.arrivals.get(node, replicated(len(self.mesh)))

    def departure(self, position: int) -> Layout:
        return self.departures.get(position, replicated(len(self.mesh)))

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph

    @property
    def forward_outputs(self) -> int:
        """After these come the gradients, or None, one for each placeholder that is no tangent."""
        primals = len(self.graph.find_nodes(op="placeholder")) - len(self.tangents)
        return len(self.outputs) - primals * bool(self.gradients)

    @property
    def outputs(self) -> list[Any]:
        return outputs_of(self.graph)


def outputs_of(graph: fx.Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def halo_exchange(tensor: torch.Tensor) -> torch.Tensor:
    """Node target: fetch a window's rows from their owners, or add terms into them. `localize` expands it."""
    raise TypeError("A partitioned graph runs only after localize.")


def redistribute(tensor: torch.Tensor) -> torch.Tensor:
    """Node target: any other change of placement on one axis. `localize` expands it."""
    raise TypeError("A partitioned graph runs only after localize.")


def reduce_bucket(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Node target: sum several tensors over the whole mesh in one message. `localize` expands it."""
    raise TypeError("A partitioned graph runs only after localize.")


def step_of(node: fx.Node) -> Step | None:
    return node.meta.get("step")


def is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)


def is_backward(node: fx.Node) -> bool:
    return bool(node.meta.get("backward"))


def type_of(value: fx.Node | torch.Tensor) -> TensorType:
    tensor = value.meta["val"] if isinstance(value, fx.Node) else value
    return TensorType(tuple(map(int, tensor.shape)), tensor.dtype)


def device_of(values: Iterable[Any]) -> torch.device:
    """The first accelerator that any of the values lies on, or else the CPU."""
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def layout_of(node: fx.Node) -> Layout:
    return node.meta["layout"]


def choice_of(node: fx.Node) -> Choice:
    return node.meta["choice"]


def is_op(node: fx.Node) -> bool:
    """Whether the node computes something of the user's, and so has a choice."""
    return node.op == "call_function" and node.target not in (
        operator.getitem,
        halo_exchange,
        redistribute,
        reduce_bucket,
    )


def map_arguments(node: fx.Node, function: Callable[[fx.Node], Any]) -> tuple[Any, Any]:
    """The node's args and kwargs, with `function` applied to each node among them, in order."""
    return fx.map_arg((node.args, node.kwargs), function)


def operands_of(node: fx.Node) -> list[fx.Node]:
    """The tensor arguments in order, repeats included."""
    found: list[fx.Node] = []
    map_arguments(node, found.append)
    return [operand for operand in found if is_tensor(operand)]


def result_values(node: fx.Node) -> list[Any]:
    value = node.meta.get("val")
    return list(value) if isinstance(value, list | tuple) else [value]


def results_of(node: fx.Node) -> Iterator[tuple[int, fx.Node]]:
    """The nodes that stand for the op's tensor results, each with its number among them."""
    if is_tensor(node):
        yield 0, node
        return
    values = result_values(node)
    for user in node.users:
        if user.target is operator.getitem and is_tensor(user):
            yield sum(isinstance(value, torch.Tensor) for value in values[: user.args[1]]), user  # type: ignore[index]


def provenance(node: fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in PROVENANCE if key in node.meta}


def source_line(node: fx.Node) -> str:
    """The innermost line of the user's code that made the node."""
    line = _users_line(node.meta.get("stack_trace") or "")
    return line or (f"module {module_path(node)}" if module_path(node) else "an unknown line")


@functools.lru_cache(maxsize=4096)
def _users_line(stack_trace: str) -> str:
    frames = re.findall(r'File "(.+?)", line (\d+)', stack_trace)
    theirs = (frame for frame in frames[::-1] if not Path(frame[0]).is_relative_to(Path(torch.__file__).parent))
    return next((":".join(frame) for frame in theirs if not package.is_ours(frame[0])), "")


def module_path(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    path = re.sub(r"getattr\(|\._modules|\)", "", list(stack.values())[-1][0])
    return ".".join(re.findall(r"\w+", path)[2:])


def op_name(node: fx.Node) -> str:
    if node.op != "call_function":
        return "input" if node.op == "placeholder" else "constant"
    return str(node.target).removesuffix(".default") if hasattr(node.target, "tags") else node.target.__name__  # type: ignore[union-attr]
