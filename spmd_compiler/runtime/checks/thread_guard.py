"""Only one thread at a time may talk to the other ranks.

A lock would not do: each rank would let its threads through in another order, and so join one thread's part of an
image to another's. Threads that overlap on any rank are refused on all.
"""

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from spmd_compiler.errors import SpmdError
from spmd_compiler.runtime.checks.signatures import Signature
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
    runs_python: bool  # whether it may be waiting for a thread that works for it
    is_autograds: bool


class ThreadGuard:
    """Lets one thread at a time use the default process group."""

    def __init__(self, has_peers: bool) -> None:
        self.has_peers = has_peers
        self.is_refused = False
        self.on_overlap: list[Callable[[], object]] = []  # these tell the other ranks
        self._lock = threading.Lock()
        self._holds: list[weakref.ref[_Hold]] = []  # autograd drops the hold of a backward that raises

    @contextlib.contextmanager
    def holding(self, runs_python: bool = False, is_op: bool = False) -> Iterator[None]:
        """Hold the guard in this context, or raise if another thread does.

        With `runs_python`, the user's code runs in it, and may start a backward or hand single ops to a thread.
        """
        hold = self._take(runs_python, is_op)
        try:
            yield
        finally:
            self._release(hold)

    def hold_for_backward(self) -> None:
        """Hold the guard until the running backward ends, if there is one. Its ops and graphs belong together."""
        backward = subclasses.backward_number()
        if backward >= 0 and not any(hold.backward == backward for hold in self._live()):
            hold = self._take(runs_python=True, is_op=False)
            subclasses.after_backward(lambda: self._release(hold))

    def refuse(self) -> None:
        self.is_refused = True
        for tell in list(self.on_overlap):
            tell()

    def _take(self, runs_python: bool, is_op: bool) -> _Hold:
        own = _Hold(threading.get_ident(), subclasses.backward_number(), runs_python, subclasses.is_autograds_thread())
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
    """Tell whether a thread is the holder, or works for it."""
    if own.thread == holder.thread:
        return True
    if own.backward < 0:
        return holder.runs_python and is_op and holder.backward < 0
    return holder.runs_python and (own.backward == holder.backward or own.is_autograds)


def busy_threads() -> list[str]:
    """List the name of this thread, and then those of the others, except a pool's workers that have no job."""
    own = threading.current_thread()
    # A variable that held this thread's frame would keep the callers' tensors until the next garbage collection.
    busy = {ident for ident, frame in sys._current_frames().items() if frame.f_code.co_name != "_worker"}
    return [own.name, *(each.name for each in threading.enumerate() if each is not own and each.ident in busy)]


def require_same_thread(signatures: dict[int, Signature]) -> None:
    """Raise if each of two ranks calls from a thread that is also busy on the other, which looks like a mix-up."""
    first, (first_name, *first_others) = min(signatures), signatures[min(signatures)]["threads"]
    for rank, signature in signatures.items():
        name, *others = signature["threads"]
        if name != first_name and name in first_others and first_name in others:
            raise SpmdError(
                f"Ranks call the model from different threads: {first_name!r} on rank {first}, but {name!r} on rank "
                f"{rank}. {SAME_ORDER} Their order must be the same on every rank."
            )
