"""The way of a routine meeting that passes the store by: summaries go up a tree, and the verdict comes down.

The root alone writes to the store. It enters the verdict where a full meeting would, before any rank hears it. So a
rank may leave the tree at any moment and go to the store: either the verdict is there, or all will follow it.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from spmd_compiler.runtime import summaries
from spmd_compiler.runtime.summaries import Header, Routine, Summary
from spmd_compiler.runtime.tree import Tree, Wire, family
from spmd_compiler.runtime.watched import WHOLE, Cut, holders

PATIENCE = 5.0  # seconds in the tree. Only the store can tell a rank that is slow from one that is missing.
CONNECT_TIMEOUT = 5.0
MAX_FAILURES = 2  # to connect, in a row

Connect = Callable[[dist.Store, str, bool, float], Wire]
"""From a store, a name in it that only the two ranks use, whether this is the first of them, and a time-out."""


class Shortcut:
    def __init__(self, members: tuple[int, ...], rank: int, connect: Connect) -> None:
        self.members, self.rank, self._connect = members, rank, connect
        self.cuts: set[Cut] = set()
        self.failures = 0
        self._trees: dict[Cut, Tree] = {}  # each joins the ranks that hold the same part of a tensor with that cut

    def attempt(
        self, own: Mapping[Cut, Summary] | None, decide: Callable[[Summary], bytes], timeout: float
    ) -> bytes | None:
        """The verdict, if the tree gives one. Any meeting must pass here, since other ranks may be in a routine one."""
        trees, self._trees = self._trees, {}  # an exception leaves messages under way, so it must drop the wires
        if not trees:
            return None
        deadline = time.monotonic() + min(PATIENCE, timeout / 4)
        summary = own[WHOLE] if own and own.keys() <= trees.keys() else None
        try:
            for cut, tree in trees.items():
                part = (own or {}).get(cut) or summaries.blank()
                if cut != WHOLE and tree.gather(part, summaries.merge, deadline) is None:
                    summary = None
            tree = trees[WHOLE]
            summary = tree.gather(summary, summaries.merge, deadline)
            verdict = tree.spread(decide(summary) if summary and not tree.parent else b"", deadline)
        except RuntimeError:
            return None
        self._trees = trees
        return verdict or None

    def close(self) -> None:
        self._trees = {}

    def needs(self, routine: Routine) -> Header:
        """For a meeting at the store, which decides whether all ranks connect."""
        lacks = not routine.cuts <= self._trees.keys()
        return {"lacks": lacks, "cuts": sorted(self.cuts | routine.cuts), "failures": self.failures}

    def connect(self, cuts: Iterable[Sequence[Sequence[int]]], store: dist.Store, name: str) -> None:
        """All ranks do so together, straight after a meeting."""
        self.close()
        self.cuts = {(tuple(mesh), tuple(axes)) for mesh, axes in cuts}
        families = {cut: family(holders(cut, self.members, self.rank), self.rank) for cut in sorted(self.cuts)}
        peers = {peer for parent, children in families.values() for peer in (parent, *children) if peer is not None}
        try:  # in one order on all ranks, since each wire waits for its other end
            wires = {peer: self._wire_to(peer, store, name) for peer in sorted(peers, key=self.members.index)}
        except RuntimeError as error:
            self.failures += 1
            if self.failures == MAX_FAILURES:
                warnings.warn(
                    "Ranks cannot reach each other over gloo, so they check each call through the store, which is slow "
                    f"with many ranks. Set GLOO_SOCKET_IFNAME to a network that they share. The cause: {error}",
                    stacklevel=2,
                )
            return
        self.failures = 0
        self._trees = {
            cut: Tree(None if parent is None else wires[parent], [wires[child] for child in children])
            for cut, (parent, children) in families.items()
        }

    def _wire_to(self, peer: int, store: dist.Store, name: str) -> Wire:
        first, second = sorted((self.rank, peer))
        return self._connect(store, f"{name}/{first} {second}", self.rank == first, CONNECT_TIMEOUT)


def cuts_to_connect(needs: Sequence[Header | None]) -> list[Any]:
    """From every rank's `needs`. Empty if the ranks are to stay as they are."""
    wishes = list(filter(None, needs))
    if len(wishes) < len(needs) or any(each["failures"] >= MAX_FAILURES for each in wishes):
        return []
    cuts = {str(cut): cut for each in wishes for cut in each["cuts"]}
    return list(cuts.values()) if any(each["lacks"] for each in wishes) else []
