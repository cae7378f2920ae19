"""Runs every rank's graph in one process, in lockstep. What would hang real ranks is an error here."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import fx

from .. import ir, torch_private
from ..passes.localize import localize
from ..passes.lower_collectives import LOWERED, lower_collectives
from ..passes.start_early import start_early
from ..registry import is_random
from ..torch_private import FUNCTIONAL

Coordinate = tuple[int, ...]
REDUCTIONS: dict[str, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum, "product": torch.mul}
KINDS = {lowered: op.__name__.removesuffix(".default") for op, lowered in LOWERED.items()}


class CollectiveMismatch(AssertionError):
    """Ranks disagree on a collective. Real ones would hang or exchange garbage."""


@dataclass(frozen=True)
class Message:
    """One rank's call of a collective."""

    kind: str
    axes: tuple[int, ...]
    tensor: torch.Tensor
    arguments: tuple[Any, ...]


def group_names(mesh: tuple[int, ...]) -> dict[tuple[int, ...], str]:
    """With no process groups, each is named by the axes that it spans."""
    every_axis = tuple(range(len(mesh)))
    return {axes: ",".join(map(str, axes)) for axes in [*((axis,) for axis in every_axis), every_axis]}


class Simulator:
    def __init__(self, program: ir.Program) -> None:
        self.program = program
        groups = group_names(program.mesh)
        self.graphs = {at: localize(program, at, groups) for at in product(*map(range, program.mesh))}
        for module in self.graphs.values():
            start_early(module.graph)
            lower_collectives(module.graph)
        self._values: dict[Coordinate, dict[fx.Node, Any]] = {}

    def forward(self, *primals: Any) -> list[Any]:
        """The first rank works on `primals` themselves, and the others on copies."""
        self._values = {at: {} for at in self.graphs}
        inputs = {at: [_copy(primal) for primal in primals] if any(at) else primals for at in self.graphs}
        outputs = self._run(inputs, backward=False)
        _assert_ranks_agree("input or buffer", inputs)
        return outputs

    def backward(self, *tangents: Any) -> list[Any]:
        return self._run(dict.fromkeys(self.graphs, tangents), backward=True)

    def _run(self, inputs: dict[Coordinate, Any], backward: bool) -> list[Any]:
        ranks = {at: self._interpret(at, inputs[at], backward) for at in self.graphs}
        replies: dict[Coordinate, Any] = dict.fromkeys(ranks)
        while True:
            messages, outputs = {}, {}
            for at, rank in ranks.items():
                try:
                    messages[at] = rank.send(replies[at])
                except StopIteration as finished:
                    outputs[at] = finished.value
            if not messages:
                _assert_ranks_agree("gradient" if backward else "output", outputs)
                return next(iter(outputs.values()))
            if outputs:
                raise CollectiveMismatch(
                    f"Ranks {list(outputs)} have finished, but {list(messages)} wait in a collective."
                )
            replies = _exchange(messages)

    def _interpret(self, at: Coordinate, inputs: Sequence[Any], backward: bool) -> Generator[Message, Any, list[Any]]:
        module, values = self.graphs[at], self._values[at]
        nodes = [node for node in module.graph.nodes if node.op != "output" and ir.is_backward(node) == backward]
        values.update(zip((node for node in nodes if node.op == "placeholder"), inputs, strict=True))

        def value_of(node: fx.Node) -> Any:
            return operator.attrgetter(str(node.target))(module) if node.op == "get_attr" else values[node]

        for node in nodes:
            if node.op == "call_function":
                args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
                if node.target in KINDS:
                    axes = tuple(map(int, args[-1].split(",")))
                    values[node] = yield Message(KINDS[node.target], axes, args[0], args[1:-1])
                elif node.target is FUNCTIONAL.wait_tensor.default:
                    values[node] = args[0]
                else:
                    with torch.no_grad(), torch_private.without_autocast(), _own_generator(node.target, at):
                        values[node] = _call(node.target, args, kwargs)
        outputs, count = ir.outputs_of(module.graph), self.program.forward_outputs
        return list(fx.map_arg(outputs[count:] if backward else outputs[:count], value_of))


@contextlib.contextmanager
def _own_generator(op: object, at: Coordinate) -> Iterator[None]:
    """The first rank draws from the caller's generator. The others act as if they had been seeded differently."""
    is_other = is_random(op) and any(at)
    with torch.random.fork_rng(enabled=is_other):
        if is_other:
            torch.manual_seed(hash(at))
        yield


def _call(target: Any, args: Any, kwargs: Any) -> Any:
    # Inductor also reads `view` as `reshape`, since a kernel's true strides may differ from the traced ones.
    is_view = target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
    return torch.reshape(*args) if is_view else target(*args, **kwargs)


def _copy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.new_empty(0).set_(value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride())


def _assert_ranks_agree(what: str, values: dict[Coordinate, Any]) -> None:
    (first, expected), *others = values.items()
    for at, got in others:
        for number, (one, other) in enumerate(zip(got, expected)):
            if isinstance(one, torch.Tensor) and not ((one == other) | ((one != one) & (other != other))).all():
                raise AssertionError(f"The graph's {what} {number} differs between the ranks at {first} and {at}.")


def _exchange(messages: dict[Coordinate, Message]) -> dict[Coordinate, torch.Tensor]:
    calls = {at: (message.kind, message.axes) for at, message in messages.items()}
    if len(set(calls.values())) > 1:
        raise CollectiveMismatch(f"Ranks are in different collectives: {calls}.")
    groups: dict[Coordinate, list[Coordinate]] = {}
    for at, message in messages.items():
        groups.setdefault(tuple(rank for axis, rank in enumerate(at) if axis not in message.axes), []).append(at)
    return {
        at: reply for group in groups.values() for at, reply in zip(group, _collective([messages[at] for at in group]))
    }


def _collective(group: list[Message]) -> list[torch.Tensor]:
    kind, arguments, tensors = group[0].kind, group[0].arguments, [message.tensor for message in group]
    uniform = [(m.tensor.dtype, *(() if kind == "all_to_all" else (m.tensor.numel(), m.arguments))) for m in group]
    if len(set(uniform)) > 1:
        raise CollectiveMismatch(f"Ranks pass different arguments to {kind}: {uniform}.")
    if kind == "all_to_all":
        received, sent = zip(*(message.arguments for message in group))
        if list(map(tuple, received)) != list(zip(*sent)) or [sum(counts) for counts in sent] != list(
            map(len, tensors)
        ):
            raise CollectiveMismatch(f"Ranks send {sent} elements to each other, but expect {received}.")
        parts = [tensor.split(counts) for tensor, counts in zip(tensors, sent)]
        return [torch.cat(column) for column in zip(*parts)]
    if kind == "all_gather":
        result = torch.cat(tensors)
    elif kind == "broadcast":
        result = tensors[arguments[0]]
    else:
        result = functools.reduce(REDUCTIONS[arguments[0]], tensors)
    parts_or_copies = (
        result.view(len(group), len(result) // len(group)) if kind == "reduce_scatter" else [result] * len(group)
    )
    return [part.clone() for part in parts_or_copies]
