"""Only one thread at a time may talk to the other ranks.

A lock would not do: each rank would let its threads through in another order, and so join one thread's part of an
image to another's. Threads that overlap on any rank are refused on all.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from spmd_compiler.errors import SpmdError
from spmd_compiler.torch_private import subclasses

UNWINDING = 0.2  # seconds in which autograd's thread drops a backward whose error the caller has already
SAME_ORDER = "Make all compiled calls and their backwards from one thread, or from one thread after another."
OVERLAP = (
    "Two threads used compiled models at the same time, and ranks cannot tell which of their calls belong together. "
    f"{SAME_ORDER} This process group cannot run them any more: restart the job."
)


@dataclass(eq=False)
class _Hold:
    thread: int
    backward: int
    lends: bool  # whether it may be waiting for a thread that works for it
    is_autograds: bool


class Turns:
    """Those of one default process group."""

    def __init__(self, has_peers: bool) -> None:
        self.has_peers = has_peers
        self.is_refused = False
        self.listeners: list[Callable[[], None]] = []  # they tell the other ranks
        self._lock = threading.Lock()
        self._holds: list[weakref.ref[_Hold]] = []  # autograd drops the hold of a backward that raises

    @contextlib.contextmanager
    def taking(self, lends: bool = False, is_op: bool = False) -> Iterator[None]:
        """With `lends`, the user's code runs in this context. It may start a backward, or hand ops to a thread."""
        hold = self._take(lends, is_op)
        try:
            yield
        finally:
            self._release(hold)

    def keep_for_backward(self) -> None:
        """Until the running backward ends, if there is one. Its ops and graphs must follow each other."""
        backward = subclasses.backward_number()
        if backward >= 0 and not any(hold.backward == backward for hold in self._live()):
            hold = self._take(lends=True, is_op=False)
            subclasses.after_backward(lambda: self._release(hold))

    def refuse(self) -> None:
        self.is_refused = True
        for tell in list(self.listeners):
            tell()

    def _take(self, lends: bool, is_op: bool) -> _Hold:
        own = _Hold(threading.get_ident(), subclasses.backward_number(), lends, subclasses.is_autograds_thread())
        if self._try(own, is_op):
            return own
        if any(hold.is_autograds for hold in self._live()):
            time.sleep(UNWINDING)
            if self._try(own, is_op):
                return own
        self.refuse()
        raise SpmdError(OVERLAP)

    def _live(self) -> list[_Hold]:
        return [hold for ref in self._holds if (hold := ref())]

    def _try(self, own: _Hold, is_op: bool) -> bool:
        with self._lock:
            holds = self._live()
            if is_free := not (self.has_peers and holds) or _may_join(own, holds[-1], is_op):
                self._holds = list(map(weakref.ref, (*holds, own)))
            return is_free

    def _release(self, hold: _Hold) -> None:
        with self._lock:
            self._holds = [ref for ref in self._holds if ref() is not hold]


def _may_join(own: _Hold, holder: _Hold, is_op: bool) -> bool:
    if own.thread == holder.thread:
        return True
    if own.backward < 0:
        return holder.lends and is_op and holder.backward < 0
    return holder.lends and (own.backward == holder.backward or own.is_autograds)


def busy_threads() -> list[str]:
    """The name of this thread, and those of the others, except a pool's workers that have no job."""
    own = threading.current_thread()
    # A variable that held this thread's frame would keep the callers' tensors until the next garbage collection.
    busy = {ident for ident, frame in sys._current_frames().items() if frame.f_code.co_name != "_worker"}
    return [own.name, *(each.name for each in threading.enumerate() if each is not own and each.ident in busy)]
