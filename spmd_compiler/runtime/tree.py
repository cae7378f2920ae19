"""Messages up and down a tree of ranks, so that none talks to more than a few others.

A wire that fails or stays silent ends the tree: its rank drops all its wires, and so do those that wait for it.
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

FAN_OUT = 4


class Wire(Protocol):
    """To one other rank. It raises RuntimeError on any failure, and closes when it is dropped."""

    def send(self, message: bytes, seconds: float) -> None: ...

    def receive(self, seconds: float) -> bytes: ...


def family(ranks: Sequence[int], rank: int) -> tuple[int | None, Sequence[int]]:
    """The parent and the children of `rank`, in the tree whose root is the first of `ranks`."""
    at = ranks.index(rank)
    return ranks[(at - 1) // FAN_OUT] if at else None, ranks[at * FAN_OUT + 1 : (at + 1) * FAN_OUT + 1]


class Tree:
    """One rank's part of it."""

    def __init__(self, parent: Wire | None, children: Sequence[Wire]) -> None:
        self.parent, self.children = parent, children

    def gather(self, own: Any, merge: Callable[[Any, Any], Any], deadline: float) -> Any:
        """What this rank and all below it have, merged. The parent gets it too."""
        for child in self.children:
            own = merge(own, json.loads(child.receive(deadline - time.monotonic())))
        if self.parent:
            self.parent.send(json.dumps(own).encode(), deadline - time.monotonic())
        return own

    def spread(self, own: bytes, deadline: float) -> bytes:
        """The root's message. A child that it does not reach finds that out by itself."""
        message = self.parent.receive(deadline - time.monotonic()) if self.parent else own
        for child in self.children:
            with contextlib.suppress(RuntimeError):
                child.send(message, deadline - time.monotonic())
        return message
