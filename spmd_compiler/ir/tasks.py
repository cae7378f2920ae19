"""Decide when a rank starts each collective and when it waits for it.

The policy works on a list of tasks, so that it has two users. The `schedule` pass applies it to a rank's graph, and
`cost/overlap.py` applies it to a program, to predict how much communication is hidden.

It never changes the order of the collectives among themselves. Ranks have different graphs, and must agree on that.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from spmd_compiler.ir.records import WeightMessage, info

aten = torch.ops.aten
LIBRARY_CALLS = (aten.convolution, aten.convolution_backward, aten.mm, aten.addmm, aten.bmm)


class Role(enum.Enum):
    CHEAP = enum.auto()  # a view or a fused loop, too short to hide a message
    CALL = enum.auto()  # a library call, long enough to hide one
    BARRIER = enum.auto()  # an input, the output or a write: nothing moves across it
    START = enum.auto()
    WAIT = enum.auto()


@dataclass(eq=False)
class Task:
    role: Role
    node: fx.Node
    reads: Sequence[Task] = ()
    collective: str = ""  # of a START, such as "all_to_all"
    exclusive_group: str | None = None  # of a START that may not be in flight beside one on another such group

    @property
    def moves_weight(self) -> bool:
        """Whether it is part of a sharded parameter's gather, or of its gradient's scatter."""
        return info(self.node).weight_message is not None

    @property
    def is_reduce_scatter(self) -> bool:
        is_bucket = self.role is Role.START and info(self.node).weight_message is WeightMessage.SCATTER
        return is_bucket or self.collective == "reduce_scatter"


def is_library_call(node: fx.Node) -> bool:
    target = node.target
    return getattr(target, "overloadpacket", None) in LIBRARY_CALLS or getattr(target, "namespace", "") == "spmd"


def schedule(tasks: Sequence[Task]) -> list[Task]:
    """Reorder tasks so that computation overlaps communication, and add a WAIT for each START.

    The last task must be the BARRIER of the graph's output.
    """
    order: list[Task] = []
    for task in tasks:
        # A weight's gather reads no call, so it would move to the front. `prefetch_weights` has placed it.
        is_prefetched = task.moves_weight and not task.is_reduce_scatter
        if task.role is Role.START and not is_prefetched:
            _start_early(order, task)
        else:
            order.append(task)
    for start in [task for task in order if task.role is Role.START and task.moves_weight]:
        _unpack_late(order, start)
    return list(_with_waits(order))


def _start_early(order: list[Task], start: Task) -> None:
    """Add `start` to `order`, ahead of the latest library calls that it does not depend on."""
    needed = set(start.reads)
    independent: list[Task] = []
    first = len(order)
    while first and order[first - 1].role not in (Role.BARRIER, Role.START):
        task = order[first - 1]
        if task not in needed:
            independent.insert(0, task)
        elif task.role is Role.CALL:
            break
        else:
            needed.update(task.reads)
        first -= 1
    calls = [task for task in independent if task.role is Role.CALL]
    if calls and first and order[first - 1].collective == "all_to_all":
        # That all-to-all is still in flight, so the first call stays behind it, to hide it.
        independent = independent[independent.index(calls.pop(0)) + 1 :]
    overtaken = independent if calls else []
    staying = set(order[first:]).difference(overtaken)
    order[first:] = [*(task for task in order[first:] if task in staying), start, *overtaken]


def _unpack_late(order: list[Task], start: Task) -> None:
    """Delay the tasks that unpack a weight's message, and with them its wait, until the result is due.

    A gathered weight is due at the first op that uses it. A gradient's shard is due when the next reduce-scatter
    starts: until then, the unsharded gradient stays in memory.
    """
    first = due = order.index(start) + 1
    delayed = {start: None}
    while (task := order[due]).role is not Role.BARRIER and not (start.is_reduce_scatter and task.is_reduce_scatter):
        if not delayed.keys().isdisjoint(task.reads):
            if task.role is Role.START or not (start.is_reduce_scatter or task.moves_weight):
                break
            delayed[task] = None
        due += 1
    order[first:due] = sorted(order[first:due], key=delayed.__contains__)


def _with_waits(order: list[Task]) -> Iterator[Task]:
    """Wait for each collective just before its first reader. A rank that only sends waits at the end."""
    in_flight: dict[Task, None] = {}
    for task in order:
        due = list(in_flight) if task is order[-1] else [start for start in task.reads if start in in_flight]
        if task.exclusive_group:
            due += [start for start in in_flight if start.exclusive_group not in (None, task.exclusive_group)]
        for start in dict.fromkeys(due):
            del in_flight[start]
            yield Task(Role.WAIT, start.node, [start])
        if task.role is Role.START:
            in_flight[task] = None
        yield task
