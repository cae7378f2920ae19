"""What ranks compare in a call that is not one graph. Each graph also makes checks of its own."""

from __future__ import annotations

import base64
import contextlib
import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from spmd_compiler import torch_private
from spmd_compiler.backend.graph_setup import watched
from spmd_compiler.backend.live_ranks import LiveTeam
from spmd_compiler.eager.boundary import Boundary
from spmd_compiler.runtime import agreement, dtensors
from spmd_compiler.runtime.agreement import Watched
from spmd_compiler.runtime.meeting import Header
from spmd_compiler.sharding.chunk_layouts import split_axes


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
        states = torch_private.generator_states()
        header = {
            **team.identity,
            "call": "the start of a call",
            "program": mode,
            "compare": is_new or agreement.is_due(self.calls, team.options),
            "new": is_new,
            "seed": zlib.crc32(b"".join(state.numpy().tobytes() for state in states)),
        }
        compare, any_is_new, seeds_differ = self.channel.meet(header, _judge_openings, self.timeout)
        if seeds_differ:
            stack.enter_context(self._drawing_as_the_first_rank(states))
        if any_is_new and team.options.broadcast_weights:
            for device in dict.fromkeys(x.device for _, x in weights):
                position = team.ranks_on(team.mesh).position_on(device)  # type: ignore[attr-defined]
                agreement.broadcast([x for _, x in weights if x.device == device], position, self.channel, self.timeout)
        if compare:
            self._compare([(f"input {number}", x) for number, x in enumerate(boundary.tensors)], weights)
        self.known_weights.add(instance)
        self.calls += 1

    def close(self) -> None:
        self.channel.meet({"call": "the end of a call"}, lambda _: None, self.timeout)

    def watch_gradients(self, outputs: Sequence[torch.Tensor]) -> None:
        """A loss that is computed outside the call may use other targets on each rank."""
        tracked = [(at, x) for at, x in enumerate(outputs) if x.grad_fn is not None and type(x) is torch.Tensor]
        if tracked and agreement.is_due(self.backwards, self.team.options):
            for at, x in tracked:
                x.register_hook(functools.partial(self._compare_gradient, f"the gradient of output {at}"))
        self.backwards += bool(tracked)

    def _compare_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if type(gradient) is torch.Tensor:
            agreement.compare([Watched(0, name, computed=True)], [gradient], (), self.channel, self.timeout)

    def _compare(self, inputs: list[tuple[str, Any]], weights: list[tuple[str, Any]]) -> None:
        seen, values, coordinate = [], [], self.team.ranks_on(self.team.mesh).coordinate  # type: ignore[attr-defined]
        for at, (name, x) in enumerate([*inputs, *weights]):
            if isinstance(x, DTensor) and not any(placement.is_partial() for placement in x.placements):
                seen.append(Watched(at, name, False, not x.is_leaf, split_axes(dtensors.split_dims_of(x))))
                x = torch_private.waited(x.to_local().detach())
            elif _is_plain(x):
                seen.append(watched(at, name, x, is_weight=at >= len(inputs)))
            values.append(x)
        agreement.compare(seen, values, coordinate, self.channel, self.timeout)

    @contextlib.contextmanager
    def _drawing_as_the_first_rank(self, states: list[torch.Tensor]) -> Iterator[None]:
        is_first, point = self.channel.rank == self.channel.members[0], self.channel.trail.point
        own = [base64.b64encode(state.numpy().tobytes()).decode() for state in states if is_first]
        header = {"call": "sharing a seed", "states": own}
        texts = self.channel.meet(header, lambda headers: headers[self.channel.members[0]]["states"], self.timeout)
        self.channel.trail.point = point
        firsts = [torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8) for text in texts]
        with contextlib.nullcontext() if is_first else torch_private.using_generator_states(firsts):
            yield


def _judge_openings(headers: dict[int, Header]) -> list[bool]:
    return [*agreement.judge_programs(headers), len({header["seed"] for header in headers.values()}) > 1]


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
        for table in torch_private.tensor_tables(module)
        for name, x in table.items()
        if _is_plain(x)
    ]
