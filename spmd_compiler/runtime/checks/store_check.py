"""The part of a check that goes through the process group's store: waiting, and finding out who differs.

The store works for every rank in turn, so a check whose ranks are on time and agree never touches it.
"""

import json
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from spmd_compiler.runtime.checks.op_sequence import OpSequence
from spmd_compiler.runtime.checks.peers import Peers
from spmd_compiler.runtime.checks.signatures import SAME_OPS, Signature, describe, name_ranks
from spmd_compiler.torch_private import distributed

POLL_INTERVAL = 0.05  # seconds between two looks for what a rank awaits, at most
PROBE_INTERVAL = 1.0  # between two looks for why it has not come
NOTICE_AFTER = 30.0  # until a rank says that it waits
COMPILE_TIMEOUT = 3600.0  # how long a rank that is known to be compiling is waited for
KEYS = ("arrived", "ranks", "signatures", "posted", "ahead", "result")

Outcome = dict[str, Any]
"""Has "result" or "error". With "has_stray_messages", the ranks have sent different things, and cannot go on."""


class StoreCheck:
    """One rank's part in the check with this number."""

    def __init__(self, peers: Peers, number: int, signature: Signature, timeout: float, line: Callable[[], str]):
        self.peers, self.number, self.signature, self.timeout, self.line = peers, number, signature, timeout, line
        self.is_first = False  # whether this rank was the first to use the check's keys, and so must delete them
        self._has_arrived = self._has_given_notice = False
        self._paused_compilations = self._arrivals = 0
        self._missing: list[int] = []
        self._fault: Outcome | None = None
        self._start = self._probed = self._progress = time.monotonic()

    def close(self) -> None:
        self.peers.count_compilations(self._paused_compilations)

    def wait_until(self, condition: Callable[[], bool]) -> bool:
        """Wait for a message of the all-reduce. Give up at a fault, or if another rank has turned to the store."""
        return self._wait(condition, lambda: self._has("signatures") or self._has("result"))

    def exchange(self, details: Signature, decide: Callable[[dict[int, Signature]], Outcome]) -> Outcome:
        """Post this rank's signature. The last rank to do so decides the outcome for all."""
        store, members = self.peers.store, self.peers.members
        self._arrive()
        store.append(self._key("signatures"), json.dumps([self.peers.rank, self.signature | details]) + "\n")
        if store.add(self._key("posted"), 1) == len(members):
            posted = dict(map(json.loads, store.get(self._key("signatures")).splitlines()))
            outcome = decide({rank: posted[rank] for rank in sorted(members)})
            if "error" in outcome and (cause := self.peers.known_failure(())):  # the mismatch only follows from that
                outcome["error"] = cause
            return self._propose(outcome)
        if self._fault or not self._wait(lambda: self._has("result")):
            assert self._fault is not None
            return self._propose(self._fault)
        return json.loads(store.get(self._key("result")))

    def delete_keys(self) -> None:
        """Call this once all ranks have passed a later check."""
        for name in KEYS:
            self.peers.store.delete_key(self._key(name))

    def _key(self, name: str) -> str:
        return f"{self.number}/{name}"

    def _has(self, name: str) -> bool:
        return self.peers.store.check([self._key(name)])

    def _propose(self, outcome: Outcome) -> Outcome:
        """The first outcome stands, so a rank that comes too late hears the same as those that gave up on it."""
        return json.loads(self.peers.store.compare_set(self._key("result"), "", json.dumps(outcome)))

    def _arrive(self) -> None:
        if not self._has_arrived:
            self._has_arrived = True
            self.peers.store.append(self._key("ranks"), f"{self.peers.rank} ")
            self.is_first = self.peers.store.add(self._key("arrived"), 1) == 1
            self._paused_compilations = self.peers.compilations  # while it waits, it is not why others must
            self.peers.count_compilations(-self._paused_compilations)

    def _wait(self, condition: Callable[[], bool], is_futile: Callable[[], bool] = lambda: False) -> bool:
        start = time.monotonic()
        while not condition():
            now = time.monotonic()
            if now - self._probed < PROBE_INTERVAL:
                time.sleep(min((now - start) / 32, POLL_INTERVAL))
                continue
            self._arrive()
            self._fault, self._probed = self._find_fault(now), time.monotonic()
            if not condition() and (self._fault or is_futile()):
                return False
            self._fault = None
        return True

    def _find_fault(self, now: float) -> Outcome | None:
        """Look for a reason to stop waiting. All ranks may do so at once, so each asks the store for little."""
        peers, store = self.peers, self.peers.store
        if (arrivals := store.add(self._key("arrived"), 0)) != self._arrivals:
            self._arrivals = arrivals
            self._missing = sorted(set(peers.members) - set(map(int, store.get(self._key("ranks")).split())))
            if not self._missing:
                self._progress = now
        # If all have arrived and nothing happens, one has stopped half-way, and it may be any.
        if cause := peers.known_failure(self._missing or peers.members) or peers.early_exit():
            return {"error": cause}
        if self._has("ahead"):
            rank, sends = json.loads(store.get(self._key("ahead")))
            if sends > self.signature["sends"]:
                where = f"rank {peers.rank} is at {self.signature['call']} at {self.line()}"
                error = f"Ranks have taken different paths: {where}, but rank {rank} has gone on to another op."
                return {"error": f"{error} {SAME_OPS}", "has_stray_messages": True}
        is_compiling = peers.is_any_compiling()
        if is_compiling and now - self._start < COMPILE_TIMEOUT:
            self._progress = now
        if now - self._start >= NOTICE_AFTER and self._missing and not self._has_given_notice:
            self._give_notice(is_compiling)
        # A rank that waits in the all-reduce shows up here only at its first probe.
        is_too_late = now - self._progress > max(self.timeout, 3 * PROBE_INTERVAL)
        return {"error": self._timed_out()} if is_too_late else None

    def _give_notice(self, is_compiling: bool) -> None:
        self._has_given_notice = True
        outlook = "A rank is compiling." if is_compiling else f"It gives up after {self.timeout:g} s."
        warnings.warn(
            f"Rank {self.peers.rank} has waited {NOTICE_AFTER:g} s for {name_ranks(self._missing)} to reach "
            f"{self.signature.get('call', 'this call')} at {self.line()}. {outlook}",
            stacklevel=2,
        )

    def _timed_out(self) -> str:
        missing, seconds = name_ranks(self._missing), f"{self.timeout:g} s"
        if not self._missing:
            return f"Timed out: a rank began this call, and has been silent for {seconds}. It has died or frozen."
        if "op" in self.signature:
            place = describe(self.signature | {"line": self.line()})
            return f"Timed out: {missing} did not reach {place} in {seconds}. {SAME_OPS}"
        return (
            f"Timed out: {missing} did not make this call within {seconds}. Every rank of the mesh must make the same "
            "calls in the same order, also for validation and logging. If a rank is only slow, raise the `timeout` "
            "option."
        )


class Watchdog(threading.Thread):
    """Speaks for a rank that is stuck in an op which it sent without a check.

    A rank that has taken another path waits in the next check. It learns from this thread that the stuck rank has sent
    more than itself, and so will never come.
    """

    def __init__(self, peers: Peers, sequence: OpSequence, last_check: Callable[[], int]) -> None:
        super().__init__(name="spmd watchdog", daemon=True)
        self.peers, self.sequence, self.last_check, self._stopped = peers, sequence, last_check, threading.Event()

    def run(self) -> None:
        before = None
        while not self._stopped.wait(PROBE_INTERVAL):
            number, sends = state = self.last_check() + 1, self.sequence.sends
            try:
                if sends and state == before and self.peers.store.check([f"{number}/ranks"]):
                    self._report(number, sends)
            except dist.DistError:
                return
            before = state

    def _report(self, number: int, sends: int) -> None:
        self.peers.store.set(f"{number}/ahead", json.dumps([self.peers.rank, sends]))
        if self.peers.known_failure(()):  # gloo fails when its peer hangs up, but NCCL would wait for the time-out
            distributed.abort_communicators(self.sequence.groups)

    def stop(self) -> None:
        self._stopped.set()
        self.join()
