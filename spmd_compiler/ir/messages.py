"""Read and build the nodes of a message. Its start may be apart from its use.

    in one node:  h = halo_exchange(x)          apart:  s = start([x])
                                                        ...
                                                        r = wait(s, 0)
                                                        h = halo_exchange(x, r)

A `start` that serves several messages is a coalesced collective. They are its members, and the last is its leader.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from spmd_compiler.ir import targets
from spmd_compiler.ir.nodes import fetches_halo, inherit, operands_of, step_of
from spmd_compiler.ir.records import Communication, Placed, Serves, info, note
from spmd_compiler.sharding.routes import RouteStep
from spmd_compiler.torch_private.node_meta import set_value, value_of

Payload = Mapping[fx.Node, Sequence[fx.Node]]
"""What one collective sends: for each of its messages, the tensors from which that message takes its data."""


def served_by(node: fx.Node) -> tuple[fx.Node, ...]:
    """Return the messages for which a `start`, a `kept_rows` or a `sent_rows` works, one for each tensor."""
    serves = info(node).serves
    assert serves, f"{node.name} serves no message"
    return serves.messages


def payload_of(node: fx.Node) -> Payload:
    """Return what a `start` or a change of placement sends. Any other node has an empty payload."""
    payload: dict[fx.Node, list[fx.Node]] = {}
    if node.target is targets.start:
        for message, tensor in zip(served_by(node), operands_of(node)):
            payload.setdefault(message, []).append(tensor)
    elif (step := step_of(node)) and step.communicates and received_by(node) is None:
        payload[node] = node.all_input_nodes
    return payload


def received_by(message: fx.Node) -> fx.Node | None:
    """Return the node that gives a message its data from other ranks, or None if it sends by itself."""
    return message.args[1] if len(message.args) > 1 else None  # type: ignore[return-value]


def halos_from(first: fx.Node) -> list[fx.Node]:
    """Return a halo exchange, and those of further axes that alone read its result. They make one window."""
    readers = [user for user in first.users if user.target is not targets.start]
    return [first, *(halos_from(readers[0]) if len(readers) == 1 and fetches_halo(readers[0]) else ())]


def halos_up_to(last: fx.Node) -> list[fx.Node]:
    """Return the halo exchanges that make one window, given the last."""
    source = last.all_input_nodes[0]
    return [*(halos_up_to(source) if fetches_halo(source) and last in halos_from(source) else ()), last]


def insert_step(step: RouteStep, source: fx.Node, before: fx.Node, name: str | None = None) -> fx.Node:
    """Insert the node that changes the placement of `source`. Without a `name`, it is named after its kind."""
    target = targets.halo_exchange if step.kind == "halo" else targets.redistribute
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_function", target, (source,), name=name or step.kind)
    set_value(node, value_of(source))
    note(node, Communication(step), Placed(step.target, step.target))
    return node


def insert_start(payload: Payload, before: fx.Node) -> fx.Node:
    """Insert the `start` of a collective. The last message of `payload` is its leader."""
    messages = tuple(message for message, tensors in payload.items() for _ in tensors)
    node = insert(before, targets.start, [tensor for tensors in payload.values() for tensor in tensors])
    note(node, Serves(messages))
    return node


def insert_waits(start: fx.Node, message: fx.Node) -> list[fx.Node]:
    """Insert a `wait` in front of `message` for each tensor that `start` sends for it."""
    return [insert(message, targets.wait, start, at) for at, each in enumerate(served_by(start)) if each is message]


def receive_from(message: fx.Node, received: fx.Node) -> None:
    """Make `message` read its data from `received`, instead of sending."""
    message.args = (message.args[0], received)


def split_message(message: fx.Node) -> fx.Node:
    """Give a message a `start` and a `wait` of its own, unless it has them. Return what it receives."""
    if (received := received_by(message)) is None:
        (received,) = insert_waits(insert_start(payload_of(message), message), message)
        receive_from(message, received)
    return received


def insert(before: fx.Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """Insert a node in front of `before`, with the same phase, source line and checkpoint."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    inherit(node, before)
    return node
