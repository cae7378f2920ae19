"""What ranks compare in a call that is not one graph. Each graph also makes checks of its own."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.executors.graph_setup import watched
from spmd_compiler.executors.live_ranks import LiveTeam
from spmd_compiler.frontend.boundary import Boundary
from spmd_compiler.runtime import agreement, comparisons
from spmd_compiler.runtime.meeting import Header
from spmd_compiler.runtime.summaries import Routine
from spmd_compiler.runtime.watched import Watched
from spmd_compiler.torch_private import distributed, subclasses
from spmd_compiler.torch_private.modules import tensor_tables


class CallChecks:
    """For all calls of one function by one team."""

    def __init__(self, team: LiveTeam) -> None:
        self.team, self.channel, self.timeout = team, team.channel, team.options.timeout
        self.calls = self.backwards = 0
        self.known_weights: set[int] = set()

    def open(self, boundary: Boundary, mode: str, stack: contextlib.ExitStack) -> None:
        """Until `stack` closes, all ranks draw the first one's random numbers."""
        team, weights = self.team, _weights_of(boundary.modules)
        instance = agreement.instance_of([x for _, x in weights])
        is_new = instance not in self.known_weights
        states = subclasses.generator_states()
        header = {
            **team.identity,
            "call": "the start of a call",
            "program": mode,
            "compare": is_new or agreement.is_due(self.calls, team.options.check),
            "new": is_new,
            "seed": zlib.crc32(b"".join(state.numpy().tobytes() for state in states)),
        }
        compare, any_is_new, seeds_differ = comparisons.meet_with_notes(
            self.channel, header, _judge_openings, team.options, opens_call=True, varying=("seed",)
        )
        if seeds_differ:
            stack.enter_context(self._drawing_as_the_first_rank(states))
        if any_is_new and team.options.broadcast_weights:
            for device in dict.fromkeys(x.device for _, x in weights):
                position = team.ranks_on(team.mesh).position_on(device)  # type: ignore[attr-defined]
                agreement.broadcast([x for _, x in weights if x.device == device], position, self.channel, self.timeout)
        inputs = [(f"input {number}", x) for number, x in enumerate(boundary.tensors)]
        if compare:
            coordinate = team.ranks_on(team.mesh).coordinate  # type: ignore[attr-defined]
            comparisons.compare(*_watching(inputs, weights), coordinate, self.channel, self.timeout)
        elif self.channel.history.check == "late":
            self._note("inputs", *_watching(inputs, []))
        self.known_weights.add(instance)
        self.calls += 1

    def close(self) -> None:
        self.channel.meet({"call": "the end of a call"}, lambda _: None, self.timeout, Routine())

    def watch_gradients(self, gathered: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """A loss that is computed outside the call may use other targets on each rank."""
        tracked = [(at, x) for at, x in enumerate(gathered) if x.grad_fn is not None and type(x) is torch.Tensor]
        check = self.channel.history.check
        compared = tracked if agreement.is_due(self.backwards, check) else []
        for at, x in compared:
            x.register_hook(functools.partial(self._compare_gradient, f"the gradient of output {at}"))
        self.backwards += bool(tracked)
        for at, x in enumerate(outputs):
            if x.grad_fn is not None and not isinstance(x, Sharded):
                is_noted = check != "first" and not any(x is each for _, each in compared)
                x.register_hook(functools.partial(self._meet_gradient, self.channel.meetings, at, is_noted))

    def _compare_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if type(gradient) is torch.Tensor:
            self.channel.turns.keep_for_backward()
            comparisons.compare([Watched(0, name, computed=True)], [gradient], (), self.channel, self.timeout)

    @torch.compiler.disable
    def _meet_gradient(self, origin: int, at: int, is_noted: bool, gradient: torch.Tensor | None) -> None:
        """Op by op, nothing else tells the backwards of two calls apart."""
        self.channel.turns.keep_for_backward()
        self.channel.history.note_origin(origin)
        if is_noted:
            seen, values = _watching([(f"the gradient of output {at}", gradient)], [])
            self._note(f"{origin} {at}", [dataclasses.replace(each, computed=True) for each in seen], values)

    def _note(self, label: str, seen: list[Watched], values: list[Any]) -> None:
        mesh = self.team.mesh
        coordinate = self.team.ranks_on(mesh).coordinate  # type: ignore[attr-defined]
        self.channel.history.note(f"{self.channel.meetings} {label}", seen, values, mesh, coordinate)

    @contextlib.contextmanager
    def _drawing_as_the_first_rank(self, states: list[torch.Tensor]) -> Iterator[None]:
        is_first, point = self.channel.rank == self.channel.members[0], self.channel.trail.point
        own = [base64.b64encode(state.numpy().tobytes()).decode() for state in states if is_first]
        header = {"call": "sharing a seed", "states": own}
        texts = self.channel.meet(header, _only_states, self.timeout, Routine(("states",)))
        self.channel.trail.point = point
        firsts = [torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8) for text in texts]
        with contextlib.nullcontext() if is_first else subclasses.using_generator_states(firsts):
            yield


def _watching(inputs: list[tuple[str, Any]], weights: list[tuple[str, Any]]) -> tuple[list[Watched], list[Any]]:
    """Those that can be compared, and this rank's values of all."""
    seen, values = [], []
    for at, (name, x) in enumerate([*inputs, *weights]):
        if isinstance(x, DTensor) and all(type(each) in (Shard, Replicate) for each in x.placements):
            axes = tuple(axis for axis, each in enumerate(x.placements) if isinstance(each, Shard))
            seen.append(Watched(at, name, False, not x.is_leaf, axes))
            x = distributed.waited(x.to_local().detach())
        elif _is_plain(x):
            seen.append(watched(at, name, x, is_weight=at >= len(inputs)))
        values.append(x)
    return seen, values


def _judge_openings(headers: dict[int, Header]) -> list[bool]:
    return [*agreement.judge_programs(headers), len({header["seed"] for header in headers.values()}) > 1]


def _only_states(headers: dict[int, Header]) -> list[str]:
    return max(header["states"] for header in headers.values())  # all but the first rank's are empty


def _is_plain(x: object) -> bool:
    if type(x) not in (torch.Tensor, torch.nn.Parameter):
        return False
    assert isinstance(x, torch.Tensor)
    return x.layout == torch.strided and not x.is_meta and x.untyped_storage().size() > 0


def _weights_of(modules: Sequence[torch.nn.Module]) -> list[tuple[str, torch.Tensor]]:
    """Each with a name that says where to look."""
    return [
        (f"{type(module).__name__}'s {name!r}", x)
        for module in modules
        for table in tensor_tables(module)
        for name, x in table.items()
        if _is_plain(x)
    ]
