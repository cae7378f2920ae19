"""Reading and making nodes, and the targets of those that communicate."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from spmd_compiler.ir.records import OF_WEIGHTS, Communication, Decision, Placed, Ride, info, note
from spmd_compiler.rules.strategies import Choice
from spmd_compiler.sharding.placements import Layout, TensorType
from spmd_compiler.sharding.routes import RouteStep
from spmd_compiler.torch_private import node_meta
from spmd_compiler.torch_private.node_meta import set_value, value_of


def halo_exchange(tensor: torch.Tensor) -> torch.Tensor:
    """Node target: fetch a window's rows from their owners, or add terms into them. `localize` expands it."""
    raise TypeError("A partitioned graph runs only after localize.")


def redistribute(tensor: torch.Tensor) -> torch.Tensor:
    """Node target: any other change of placement on one axis. `localize` expands it."""
    raise TypeError("A partitioned graph runs only after localize.")


def reduce_bucket(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Node target: sum several tensors over the whole mesh in one message. `localize` expands it."""
    raise TypeError("A partitioned graph runs only after localize.")


def step_of(node: fx.Node) -> RouteStep | None:
    communication = info(node).communication
    return communication.step if communication else None


def ride_of(node: fx.Node) -> Ride | None:
    communication = info(node).communication
    return communication.ride if communication else None


def set_step(node: fx.Node, step: RouteStep, value: torch.Tensor) -> None:
    set_value(node, value)
    note(node, Communication(step), Placed(step.target, step.target))


def set_wire_order(node: fx.Node, order: tuple[int, ...]) -> None:
    communication = info(node).communication
    assert communication, f"{node.name} sends nothing"
    note(node, replace(communication, wire_order=order))


def is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(value_of(node), torch.Tensor)


def is_backward(node: fx.Node) -> bool:
    return info(node).origin.backward


def type_of(value: fx.Node | torch.Tensor) -> TensorType:
    tensor = value_of(value) if isinstance(value, fx.Node) else value
    return TensorType(tuple(map(int, tensor.shape)), tensor.dtype)


def device_of(values: Iterable[Any]) -> torch.device:
    """The first accelerator that any of the values lies on, or else the CPU."""
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def layout_of(node: fx.Node) -> Layout:
    """How the node's own result lies."""
    placed = info(node).placed
    assert placed, f"{node.name} has no layout"
    return placed.produced


def settled_layout_of(node: fx.Node) -> Layout:
    """How its users find it, until `insert_collectives` has given them nodes of their own."""
    placed = info(node).placed
    assert placed, f"{node.name} has no layout"
    return placed.settled


def decision_of(node: fx.Node) -> Decision:
    decision = info(node).decision
    assert decision, f"{node.name} has no strategy"
    return decision


def choice_of(node: fx.Node) -> Choice:
    return decision_of(node).choice


def gathers_weight(node: fx.Node) -> bool:
    step = step_of(node)
    return bool(step and step.kind == "all_gather" and info(node).origin.user_op == OF_WEIGHTS)


def scatters_gradient(node: fx.Node) -> bool:
    step = step_of(node)
    return bool(step and step.kind == "reduce_scatter" and info(node).origin.user_op == OF_WEIGHTS)


def sends_itself(node: fx.Node) -> bool:
    """Whether it is an op that communicates while it computes."""
    decision = info(node).decision
    return bool(decision and decision.choice.sends)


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
    value = value_of(node)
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


def first_slot_after(node: fx.Node) -> fx.Node:
    """The node before which a user of `node` can be inserted. Placeholders stay together."""
    following = node.next
    while following.op == "placeholder":
        following = following.next
    return following


def inherit(node: fx.Node, source: fx.Node) -> None:
    """Have `node` count as part of `source`: same phase, same line of the user's, same checkpoint."""
    node_meta.copy_provenance(node, source)
    note(node, info(source).origin)


def op_name(node: fx.Node) -> str:
    if node.op != "call_function":
        return "input" if node.op == "placeholder" else "constant"
    return str(node.target).removesuffix(".default") if hasattr(node.target, "tags") else node.target.__name__  # type: ignore[union-attr]
