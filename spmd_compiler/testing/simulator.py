"""Runs every rank's graph in one process."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Generator, Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir, torch_private
from spmd_compiler.planner.rank_pipeline import rank_program
from spmd_compiler.rules.registry import is_random
from spmd_compiler.testing.network import KINDS, Coordinate, Message, Network
from spmd_compiler.torch_private import FUNCTIONAL


class Simulator:
    def __init__(self, program: ir.Program) -> None:
        self.program = program
        self.graphs = {at: rank_program(program, at) for at in product(*map(range, program.mesh))}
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
        outputs = Network(self.program.mesh).run(ranks)
        _assert_ranks_agree("gradient" if backward else "output", outputs)
        return next(iter(outputs.values()))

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
