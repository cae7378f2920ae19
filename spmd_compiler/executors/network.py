"""Delivers the messages of simulated ranks. What would hang real ranks is an error here."""

import functools
from collections.abc import Generator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch

from spmd_compiler.passes.lower_collectives import LOWERED
from spmd_compiler.sharding.routes import SENDABLE
from spmd_compiler.transport.neighbours import send_receive

Coordinate = tuple[int, ...]
REDUCTIONS: dict[str, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum, "product": torch.mul}
KINDS = {lowered: op.__name__.removesuffix(".default") for op, lowered in LOWERED.items()}
KINDS[send_receive] = "send_receive"


class CollectiveMismatch(AssertionError):
    """Ranks disagree on a collective. Real ones would hang or exchange garbage."""


@dataclass(frozen=True)
class CollectiveCall:
    """One rank's call of a collective."""

    kind: str
    axes: tuple[int, ...]
    tensor: torch.Tensor
    arguments: tuple[Any, ...]
    grid: tuple[int, ...] | None = None  # the arrangement of the ranks that `axes` speak of, if it is not the mesh

    def __post_init__(self) -> None:
        # Both backends view complex numbers as reals where they add them.
        if self.tensor.dtype.to_real() not in SENDABLE:
            raise AssertionError(f"A rank passes {self.tensor.dtype} to {self.kind}, which gloo or NCCL refuses.")


class Network:
    """Runs the ranks until all have finished or are stuck.

    A rank is in one call at a time, and nothing is buffered: a send ends only while its reader is receiving it.
    """

    def __init__(self, mesh: tuple[int, ...]) -> None:
        self.mesh = mesh
        self.calls: dict[Coordinate, CollectiveCall] = {}
        # For each rank in `send_receive`, by peer: the parts still to send, and the counts to receive or what came.
        self.unsent: dict[Coordinate, dict[Coordinate, torch.Tensor]] = {}
        self.inboxes: dict[Coordinate, dict[Coordinate, Any]] = {}

    def run(self, ranks: dict[Coordinate, Generator[CollectiveCall, Any, Any]]) -> dict[Coordinate, Any]:
        """Return what each rank returns. Raises `CollectiveMismatch` where real ranks would hang."""
        outputs: dict[Coordinate, Any] = {}
        replies: dict[Coordinate, Any] = dict.fromkeys(ranks)
        while replies:
            for at, reply in sorted(replies.items(), key=lambda pair: pair[0]):
                try:
                    self._enter(at, ranks[at].send(reply))
                except StopIteration as finished:
                    outputs[at] = finished.value
            replies = self._finish_pairs() | self._finish_collectives()
            self.calls = {at: call for at, call in self.calls.items() if at not in replies}
        if self.calls:
            waits = {at: self._describe(at) for at in sorted(self.calls)}
            if outputs:
                raise CollectiveMismatch(f"Ranks {list(outputs)} have finished, but others wait: {waits}.")
            raise CollectiveMismatch(f"Ranks are in different collectives, and wait for each other: {waits}.")
        return dict(sorted(outputs.items()))

    def _describe(self, at: Coordinate) -> str:
        if at not in self.inboxes:
            return f"{self.calls[at].kind} on axes {self.calls[at].axes}"
        return f"sending to {list(self.unsent[at])} and receiving from {self._awaited(at)}"

    def _awaited(self, at: Coordinate) -> list[Coordinate]:
        return [owner for owner, part in self.inboxes[at].items() if isinstance(part, int)]

    def _group(self, at: Coordinate, call: CollectiveCall) -> list[Coordinate]:
        """List the ranks that take part in a call of the rank at `at`."""
        grid = call.grid or self.mesh
        at = _rearranged(at, self.mesh, grid)
        group = product(*(range(ranks) if axis in call.axes else [at[axis]] for axis, ranks in enumerate(grid)))
        return [_rearranged(each, grid, self.mesh) for each in group]

    def _enter(self, at: Coordinate, call: CollectiveCall) -> None:
        self.calls[at] = call
        if call.kind == "send_receive":
            (readers, sent, owners, received), group = call.arguments, self._group(at, call)
            if sum(sent) != len(call.tensor) or 0 in (*sent, *received):
                raise CollectiveMismatch(f"The rank at {at} cuts {len(call.tensor)} elements into {sent}.")
            self.unsent[at] = {group[peer]: part for peer, part in zip(readers, call.tensor.split_with_sizes(sent))}
            self.inboxes[at] = {group[peer]: count for peer, count in zip(owners, received)}

    def _finish_pairs(self) -> dict[Coordinate, torch.Tensor]:
        """Deliver the point-to-point messages that both ends are ready for. Return the replies of finished calls."""
        for owner, parts in self.unsent.items():
            for reader in [each for each in parts if each in self.inboxes and owner in self._awaited(each)]:
                part = parts.pop(reader)
                sent, expected = (len(part), part.dtype), (self.inboxes[reader][owner], self.calls[reader].tensor.dtype)
                if sent != expected:
                    raise CollectiveMismatch(f"Ranks {owner} and {reader} send {sent}, but expect {expected}.")
                self.inboxes[reader][owner] = part
        done = [at for at, parts in self.unsent.items() if not parts and not self._awaited(at)]
        for at in done:
            del self.unsent[at]
        return {at: torch.cat([self.calls[at].tensor[:0], *self.inboxes.pop(at).values()]) for at in done}

    def _finish_collectives(self) -> dict[Coordinate, torch.Tensor]:
        """Run each collective that all its ranks have entered, and return their replies."""
        replies: dict[Coordinate, torch.Tensor] = {}
        for at, call in self.calls.items():
            place = _rearranged(at, self.mesh, call.grid or self.mesh)
            if call.kind == "send_receive" or any(place[axis] for axis in call.axes):
                continue
            group = self._group(at, call)
            calls = [self.calls[each] for each in group if each in self.calls]
            if [(x.kind, x.axes, x.grid) for x in calls] == [(call.kind, call.axes, call.grid)] * len(group):
                replies.update(zip(group, _collective(calls)))
        return replies


def _rearranged(at: Coordinate, old: tuple[int, ...], new: tuple[int, ...]) -> Coordinate:
    return at if old == new else tuple(map(int, np.unravel_index(np.ravel_multi_index(at, old), new)))


def _collective(group: list[CollectiveCall]) -> list[torch.Tensor]:
    """Compute each rank's result of a collective, and check that their arguments match."""
    kind, arguments, tensors = group[0].kind, group[0].arguments, [message.tensor for message in group]
    uniform = [(m.tensor.dtype, *(() if kind == "all_to_all" else (m.tensor.numel(), m.arguments))) for m in group]
    if len(set(uniform)) > 1:
        raise CollectiveMismatch(f"Ranks pass different arguments to {kind}: {uniform}.")
    if kind == "all_to_all":
        received, sent = zip(*(message.arguments for message in group))
        sends_all = all(sum(counts) == len(tensor) for counts, tensor in zip(sent, tensors))
        if not sends_all or list(map(tuple, received)) != list(zip(*sent)):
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
