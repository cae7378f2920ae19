"""Notices writes to a compiled graph's inputs and results between its forward and its backward.

Eager mode's backward reads the tensors that each op has saved, as they are by then. It raises if torch has counted a
write to one, and sees one through `.data`. A compiled backward keeps other tensors, and recomputes from its inputs. So
code that is about to write announces it, and each graph whose backward is still to come keeps the old values. That
backward then replays the forward on those op by op, repeats the writes, and lets autograd go on from there.
"""

import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version
from torch.utils.weak import TensorWeakRef

from spmd_compiler.eager.tensor import Sharded, untraced
from spmd_compiler.eager.values import Base, LocalShard, Value, View
from spmd_compiler.torch_private import data_attribute, subclasses, tracing
from spmd_compiler.torch_private.subclasses import version_of

Place = tuple[bool, int]  # whether a tensor is a result of the graph or an input, and its position
_pending: weakref.WeakSet["LaterWrites"] = weakref.WeakSet()


@untraced
def announce(target: torch.Tensor | Base) -> None:
    """Say that code may be about to write this memory, or give this tensor other `.data`."""
    # Below autograd, the caller is a dispatch mode that only looks, as AOTAutograd's does in a graph's first run.
    if (
        _pending
        and subclasses.backward_number() < 0
        and not subclasses.is_below_autograd()
        and (key := _key(target)) is not None
    ):
        for each in list(_pending):
            each.watch(key)


def _key(x: Any) -> Hashable:
    if isinstance(x, Base | Sharded):
        return x if isinstance(x, Base) else x.spmd_value.base
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return tracing.storage_id(x) if is_plain else None


class LaterWrites:
    """Stands for one run of a graph, until its backward."""

    def __init__(
        self,
        kept: Sequence[Any],
        written: dict[int, Any],
        results: Sequence[Any],
        ignored: Collection[int],
        can_go_backward: Callable[[], bool],
    ) -> None:
        """`kept` are the inputs for a replay, with copies in place of those `written`.

        No write matters to the inputs at the positions `ignored`. `can_go_backward` tells whether the tensors that the
        compiled backward has saved are free of counted writes.
        """
        self.kept, self.skipped, self.can_go_backward = list(kept), {*ignored, *written}, can_go_backward
        # These have the graph in their history, and must not keep it alive.
        later = {(False, at): x for at, x in written.items() if at not in ignored}
        later |= {(True, at): x for at, x in enumerate(results)}
        self.later = {place: TensorWeakRef(x) for place, x in later.items() if isinstance(x, torch.Tensor)}
        self.places: dict[Hashable, list[Place]] | None = None
        self.watched: dict[Place, _Watched] = {}
        self.versions: dict[int, int] = {}  # of the other inputs, since the first announcement
        _pending.add(self)

    def watch(self, key: Hashable) -> None:
        if self.places is None:
            inputs = {at: x for at, x in enumerate(self.kept) if x is not None and at not in self.skipped}
            self.places, self.versions = defaultdict(list), {at: version_of(x) for at, x in inputs.items()}
            for place in [*((False, at) for at in inputs), *self.later]:
                self.places[_weak(_key(self._tensor(place)))].append(place)
        for place in self.places.pop(_weak(key), ()):
            if (x := self._tensor(place)) is not None:
                self.watched[place] = _Watched(x, is_read_again=place not in self.later)

    def _tensor(self, place: Place) -> Any:
        return self.later[place]() if place in self.later else self.kept[place[1]]

    def have_happened(self) -> bool:
        """Return whether the compiled backward would differ from eager mode's by now."""
        changed = [each for each in self.watched.values() if each.has_changed()]
        if any(not each.is_counted() for each in changed):
            return True
        return any(each.is_read_again for each in changed) and not self.can_go_backward()

    def inputs(self, saved: Callable[[], Sequence[Any]]) -> list[Any]:
        """Return the inputs as the forward found them. `saved` gives autograd's, and raises after a counted write."""
        old = {at: each.old for (_, at), each in self.watched.items() if each.is_read_again}
        is_known = all(at in old or version_of(self.kept[at]) == version for at, version in self.versions.items())
        return [old.get(at, x) for at, x in enumerate(self.kept if old and is_known else saved())]

    @property
    def positions(self) -> set[int]:
        """Those of the inputs that `repeat` may write."""
        return {at for is_result, at in self.watched if not is_result}

    def repeat(self, args: Sequence[Any], results: Sequence[Any]) -> None:
        """Do to the inputs and results of a replay what has been done to those of the forward."""
        for (is_result, at), each in self.watched.items():
            if each.has_changed():
                each.repeat_on((results if is_result else args)[at])

    def stop_watching(self) -> None:
        _pending.discard(self)

    def end(self) -> None:
        self.stop_watching()
        self.kept, self.watched = [], {}


def _weak(key: Hashable) -> Hashable:
    return id(key) if isinstance(key, Base) else key


class _Watched:
    """A tensor that may be written. `is_read_again` says that a replay starts from its `old` value."""

    def __init__(self, x: torch.Tensor, is_read_again: bool) -> None:
        self.is_read_again, self.version = is_read_again, version_of(x)
        self.x = x if is_read_again else None  # any other would close a cycle with the graph
        self.current = TensorWeakRef(x)
        self.start = x.detach()  # it shares the version counter and the memory that `x` has now
        self.writes = x.spmd_value.base.writes if isinstance(x, Sharded) else 0
        with torch.inference_mode(False):  # this also turns the grad mode on
            if isinstance(x, Sharded):
                self.old: Any = _Snapshot.apply(x) if is_read_again else None
            else:
                self.old = (x if is_read_again else self.start).clone()
        self.latest = self.start

    def is_counted(self) -> bool:
        return version_of(self.start) != self.version

    def _is_assigned(self) -> bool:
        if (x := self.current()) is not None:
            self.latest = x.detach()
        return _key(self.latest) != _key(self.start)

    def has_changed(self) -> bool:
        if self.is_counted() or (self._is_assigned() and isinstance(self.start, Sharded)):
            return True
        if isinstance(self.start, Sharded):
            return self.start.spmd_value.base.writes != self.writes
        if self.start.is_meta or self.old.dtype != self.latest.dtype:
            return not self.start.is_meta
        return not (torch.equal(self.old, self.start) and torch.equal(self.old, self.latest))

    def repeat_on(self, x: torch.Tensor) -> None:
        if self.is_counted():
            increment_version(x)
            return
        x.data.copy_(self.start)
        if self._is_assigned():
            x.data = self.latest


class _Snapshot(torch.autograd.Function):
    """Returns a `Sharded` tensor that later writes do not reach. It sends nothing, since one rank may be here alone."""

    @staticmethod
    def forward(ctx: Any, x: Sharded) -> Sharded:
        base, part = x.spmd_value.base, x.spmd_value.base.part
        local = LocalShard(part.tensor.clone() if base.is_users else part.tensor, part.layout, part.agreed)
        return Sharded(_on(Base(base.geometry, local, base.ranks, base.cut, is_weight=base.is_weight), x.spmd_value))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


def _on(base: Base, value: Value) -> Value:
    """Return the same view of another base."""
    return (
        dataclasses.replace(value, base=base, parent=_on(base, value.parent), part=None)
        if isinstance(value, View)
        else base
    )


data_attribute.listeners.append(announce)
