"""Read and write the facts about a single node."""

import functools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx

from spmd_compiler import package
from spmd_compiler.ir import targets
from spmd_compiler.ir.records import Decision, WeightMessage, info, note
from spmd_compiler.rules.strategies import Choice
from spmd_compiler.sharding.placements import Halo, Layout, TensorType
from spmd_compiler.sharding.routes import RouteStep
from spmd_compiler.torch_private import node_meta, tracing
from spmd_compiler.torch_private.node_meta import value_of


def step_of(node: fx.Node) -> RouteStep | None:
    communication = info(node).communication
    return communication.step if communication else None


def fetches_halo(node: fx.Node) -> bool:
    """Tell whether the node turns a shard into a window, with rows of other ranks or with padding."""
    step = step_of(node)
    return bool(step and step.kind == "halo" and isinstance(step.after, Halo))


def is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(value_of(node), torch.Tensor)


def is_backward(node: fx.Node) -> bool:
    return info(node).origin.backward


def type_of(value: fx.Node | torch.Tensor) -> TensorType:
    tensor = value_of(value) if isinstance(value, fx.Node) else value
    return TensorType(tuple(map(int, tensor.shape)), tensor.dtype)


def storage_of(node: fx.Node) -> int:
    """Identify the storage of the node's value. A view has that of its base."""
    return tracing.storage_id(value_of(node))


def base_of(node: fx.Node) -> fx.Node:
    """Return the node at the start of the chain of view ops that ends in `node`."""
    while getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node


def device_of(values: Iterable[Any]) -> torch.device:
    """Return the first accelerator that any of the values is on, or else the CPU."""
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def layout_of(node: fx.Node) -> Layout:
    """Return the layout of the node's own result."""
    placed = info(node).placed
    assert placed, f"{node.name} has no layout"
    return placed.produced


def reduced_layout_of(node: fx.Node) -> Layout:
    """Return the layout in which the node's users find it, before `insert_collectives` makes that explicit."""
    placed = info(node).placed
    assert placed, f"{node.name} has no layout"
    return placed.reduced


def decision_of(node: fx.Node) -> Decision:
    decision = info(node).decision
    assert decision, f"{node.name} has no strategy"
    return decision


def choice_of(node: fx.Node) -> Choice:
    return decision_of(node).choice


def gathers_weight(node: fx.Node) -> bool:
    return info(node).weight_message is WeightMessage.GATHER


def sends_itself(node: fx.Node) -> bool:
    """Tell whether the node is an op that communicates while it computes, such as ring attention."""
    decision = info(node).decision
    return bool(decision and decision.choice.sends)


def is_op(node: fx.Node) -> bool:
    """Tell whether the node computes something of the user's, and so has a sharding strategy."""
    return node.op == "call_function" and node.target is not operator.getitem and node.target not in targets.ALL


def is_auxiliary(node: fx.Node) -> bool:
    """Tell whether the node is a part of a message or of a convolution, with no global tensor of its own."""
    return node.target in targets.AUXILIARY


def value_inputs(node: fx.Node) -> list[fx.Node]:
    """Return the node's inputs without the auxiliary ones, whose memory counts as that of the node itself."""
    return [source for source in node.all_input_nodes if not is_auxiliary(source)]


def map_arguments(node: fx.Node, function: Callable[[fx.Node], Any]) -> tuple[Any, Any]:
    """Return the node's args and kwargs, with `function` applied to each node among them, in order."""
    return fx.map_arg((node.args, node.kwargs), function)


def operands_of(node: fx.Node) -> list[fx.Node]:
    """Return the tensor arguments in order, repeats included."""
    found: list[fx.Node] = []
    map_arguments(node, found.append)
    return [operand for operand in found if is_tensor(operand)]


def result_values(node: fx.Node) -> list[Any]:
    value = value_of(node)
    return list(value) if isinstance(value, list | tuple) else [value]


def results_of(node: fx.Node) -> Iterator[tuple[int, fx.Node]]:
    """Yield the nodes that stand for the op's tensor results, each with its number among them."""
    if is_tensor(node):
        yield 0, node
        return
    values = result_values(node)
    for user in node.users:
        if user.target is operator.getitem and is_tensor(user):
            yield sum(isinstance(value, torch.Tensor) for value in values[: user.args[1]]), user  # type: ignore[index]


def ancestors(nodes: Iterable[fx.Node], follows: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """Return the nodes and all that they are computed from, stopping short of any that `follows` rejects."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found and follows(node):
            found.add(node)
            pending += node.all_input_nodes
    return found


def first_slot_after(node: fx.Node) -> fx.Node:
    """Return the node before which a user of `node` can be inserted. Placeholders stay together."""
    following = node.next
    while following.op == "placeholder":
        following = following.next
    return following


def inherit(node: fx.Node, source: fx.Node) -> None:
    """Give `node` the phase, the source line and the checkpoint of `source`."""
    node_meta.copy_provenance(node, source)
    note(node, info(source).origin)


def op_name(node: fx.Node) -> str:
    if node.op != "call_function":
        return "input" if node.op == "placeholder" else "constant"
    return str(node.target).removesuffix(".default") if hasattr(node.target, "tags") else node.target.__name__  # type: ignore[union-attr]


def source_line(node: fx.Node) -> str:
    """Say where the node comes from: its line, or else its module."""
    return line_of(node) or (f"module {module_path(node)}" if module_path(node) else package.UNKNOWN_LINE)


def line_of(node: fx.Node) -> str:
    """Return the innermost line of the user's code that made the node, or ""."""
    return _users_line(node_meta.stack_trace(node))


@functools.lru_cache(maxsize=4096)
def _users_line(stack_trace: str) -> str:
    return package.users_line(re.findall(r'File "(.+?)", line (\d+)', stack_trace))


def module_path(node: fx.Node) -> str:
    path = re.sub(r"getattr\(|\._modules|\.__self__|\)", "", node_meta.innermost_module(node))
    return ".".join(re.findall(r"\w+", path)[2:])
