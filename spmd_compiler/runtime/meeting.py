"""A host-side meeting point for the ranks of a mesh.

A full meeting runs over the process group's store rather than over a collective. So it cannot be confused with any
other traffic, never touches a device, and can say who failed to turn up. But the store works for every rank in turn,
so ranks that plainly agree take the shortcut.
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from spmd_compiler.errors import SpmdError
from spmd_compiler.runtime import fingerprints, summaries
from spmd_compiler.runtime.history import History
from spmd_compiler.runtime.shortcut import Shortcut, cuts_to_connect
from spmd_compiler.runtime.summaries import Header, Routine, Summary
from spmd_compiler.runtime.trail import Trail
from spmd_compiler.runtime.turns import OVERLAP, Turns
from spmd_compiler.torch_private import cache_folder, distributed, dynamo, gloo, subclasses

Judge = Callable[[dict[int, Header]], Any]
"""Runs on one rank, with every rank's header. Returns what all ranks get, or raises the SpmdError that all raise."""

DEFAULT_TIMEOUT = 600.0  # seconds, if the process group has no time-out of the user's
COMPILE_TIMEOUT = 3600.0  # how long a rank that is known to be compiling is waited for
FAILURE_GRACE = 3.0  # how long a rank that failed in mid-step waits to see whether all did
EXPLANATION_GRACE = 0.5  # how long a rank whose connections have closed gets to say why
POLL_INTERVAL, PROBE_INTERVAL = 0.05, 1.0  # between two looks for the verdict, and for why there is none
STORE_GONE = "The process group's store is gone. Its host, rank 0 or the launcher, has died or exited."
SAME_DATA = (
    "Unlike with DDP, every rank passes the same whole batch, and the compiler splits it. Drop the DistributedSampler "
    "and seed the loaders alike, or pass each rank's part as a DTensor to spmd_compiler.compile. With Lightning, pass "
    "use_distributed_sampler=False to the Trainer. With Accelerate, do not prepare the loader. See docs/libraries.md."
)
SAME_CALLS = "Every rank must make the same calls in the same order."
SAME_OPS = "No code that works on the model's tensors may depend on the rank, or on a value that differs between ranks."
OLD_GROUP = (
    "This backward or split tensor comes from a process group that has been destroyed. Run the forward again, and "
    "reset any state that the model keeps between calls."
)
OUT_OF_STEP = "The ranks are out of step now. Restart the job from its last checkpoint."


def name_ranks(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"


def default_timeout() -> float:
    return distributed.chosen_timeout() or DEFAULT_TIMEOUT


class Channel:
    def __init__(self, store: dist.Store, shortcut: Shortcut, turns: Turns, is_alone: bool = False) -> None:
        self.members, self.rank, self.group, self.turns = shortcut.members, shortcut.rank, dist.group.WORLD, turns
        self.store: Any = store
        self.shortcut, self.is_alone = shortcut, is_alone
        self.meetings = 0
        self.last_full_meeting = 0
        self.failures = 0  # how many errors all ranks have learnt of
        self.broken: str | None = None
        self.proposals: dict[str, Any] = {}
        self.compilations = 0  # that this rank has begun and not ended
        self.trail, self.history = Trail(), History()
        turns.listeners.append(self._tell_of_overlap)

    def _tell_of_overlap(self) -> None:
        with contextlib.suppress(dist.DistError):
            self.store.compare_set("failure", "", OVERLAP)
        self.shortcut.close()

    def require_own_group(self) -> None:
        """Ranks may have other numbers in a new one, and its groups take the names of the old."""
        if self.group is not dist.group.WORLD:
            raise SpmdError(OLD_GROUP)

    def meet(self, header: Header, judge: Judge, timeout: float | None = None, routine: Routine | None = None) -> Any:
        """Wait for every rank's header, and return the judgement."""
        self.trail.point = hash((header.get("call"), header.get("inputs"), header.get("program")))
        return self._hold(header, judge, timeout, routine)

    def before_sending(self, op: int, name: str, line: Callable[[], str], timeout: float | None) -> None:
        """For one op, which `op` identifies."""
        if is_unexpected := bool(self.broken) or not self.trail.expects(op, subclasses.backward_number()):
            self._hold({"call": name, "op": op, "line": line()}, _judge_ops, timeout, Routine(("line",)))
        self.trail.follow(op, is_unexpected)

    def _hold(self, header: Header, judge: Judge, timeout: float | None, routine: Routine | None) -> Any:
        self.require_own_group()
        with self.turns.taking(is_op="op" in header):
            if self.turns.is_refused and not self.broken:
                self.broken = OVERLAP
                self._tell_of_overlap()
            if self.broken:
                raise SpmdError(self.broken)
            return self._attend(header, judge, timeout, routine)

    def _attend(self, header: Header, judge: Judge, timeout: float | None, routine: Routine | None) -> Any:
        self.meetings += 1
        origins = self.history.hand_in_origins()
        header = {**header, "trail": self.trail.hand_in(subclasses.backward_number()), "origins": origins}
        try:
            if self.is_alone:
                verdict = _judged(judge, {self.rank: json.loads(json.dumps(header))})
            else:
                arguments = header, judge, timeout or default_timeout(), routine
                verdict = json.loads(self._take_shortcut(*arguments) or self._meet(*arguments))
        except dist.DistError as error:
            self.failures += 1
            raise SpmdError(STORE_GONE) from error
        if "error" not in verdict:
            if cuts := verdict.get("connect"):
                self.shortcut.connect(cuts, self.store, f"{self.meetings}/wires")
            return verdict["result"]
        self.failures += 1
        if verdict["error"] == OVERLAP:
            self.turns.refuse()
        if verdict.get("has_stray_messages"):
            self.broken = f"{verdict['error']}\n{OUT_OF_STEP}"
            self._hang_up(self.trail.groups)
        raise SpmdError(self.broken or verdict["error"])

    def _hang_up(self, groups: Sequence[dist.ProcessGroup]) -> None:
        self.shortcut.close()
        gloo.hang_up(groups)

    def _take_shortcut(self, header: Header, judge: Judge, timeout: float, routine: Routine | None) -> bytes | None:
        def decide(summary: Summary) -> bytes:
            judgement = _judged(judge, dict(zip(self.members, summaries.extremes(header, summary))))
            return b"" if "error" in judgement else self._decide(judgement)

        own = summaries.summarize(self.meetings, header, routine) if routine else None
        verdict = self.shortcut.attempt(own, decide, timeout)
        if verdict and self.rank == self.members[0]:
            self._forget_last_meeting(was_full=self.last_full_meeting == self.meetings - 1)
        return verdict

    def _meet(self, header: Header, judge: Judge, timeout: float, routine: Routine | None) -> bytes:
        meeting = self.last_full_meeting = self.meetings
        header = {**header, "needs": routine and self.shortcut.needs(routine)}
        self.store.append(f"{meeting}/headers", json.dumps([self.rank, header]) + "\n")
        self.store.append(f"{meeting}/ranks", f"{self.rank} ")
        if self.store.add(f"{meeting}/count", 1) < len(self.members):
            with self._counting_compilations(-self.compilations):  # it waits, so it is not why others must
                return self._await_verdict(header, timeout)
        judgement = _judged(judge, headers := self._headers())
        judgement["connect"] = cuts_to_connect([each["needs"] for each in headers.values()])
        if "error" in judgement and (cause := self._known_failure(())):  # the mismatch only follows from that
            judgement["error"] = cause
        verdict = self._decide(judgement)
        self._forget_last_meeting(was_full=True)
        return verdict

    def _forget_last_meeting(self, was_full: bool) -> None:
        """Once all have arrived at this one, none needs its keys."""
        for key in ("headers", "ranks", "count", "verdict") if was_full else ("verdict",):
            self.store.delete_key(f"{self.meetings - 1}/{key}")

    def _headers(self) -> dict[int, Header]:
        lines = self.store.get(f"{self.meetings}/headers").splitlines()
        return dict(sorted(map(json.loads, lines), key=lambda pair: pair[0]))

    def _ranks_under(self, key: str) -> set[int]:
        return set(map(int, self.store.get(key).split()))

    def _decide(self, verdict: Header) -> bytes:
        """The first verdict stands, so a rank that arrives too late hears the same as those that gave up on it."""
        return self.store.compare_set(f"{self.meetings}/verdict", "", json.dumps(verdict))

    def _await_verdict(self, header: Header, timeout: float) -> bytes:
        """All ranks may be here at once, so each asks the store for little, however many they are."""
        key, arrived, missing = f"{self.meetings}/verdict", 0, []
        start = probed = active = incomplete = time.monotonic()
        while not self.store.check([key]):
            now = time.monotonic()
            time.sleep(min((now - start) / 16, POLL_INTERVAL))
            if now - probed < PROBE_INTERVAL:
                continue
            probed = now
            if self.store.check([key]):
                break
            if arrived != (arrived := self.store.add(f"{self.meetings}/count", 0)):
                missing = sorted(set(self.members) - self._ranks_under(f"{self.meetings}/ranks"))
            # If all have posted and there is no verdict, one has stopped half-way, and it may be any.
            if cause := self._known_failure(missing or self.members):
                return self._decide({"error": cause})
            if self.store.add("left/count", 0):
                self.end(together=False)  # they need not wait for this rank
                left = sorted(self._ranks_under("left/ranks"))
                return self._decide({"error": _have_ended(left, f"Its script has ended. {SAME_CALLS}")})
            if now - start < COMPILE_TIMEOUT and self.store.add("compiling", 0):
                active = now
            if missing:
                incomplete = now
            if now - (active if missing else incomplete + PROBE_INTERVAL) > timeout:
                return self._decide({"error": _timed_out(missing, header, timeout)})
        return self.store.get(key)

    def _known_failure(self, suspects: Sequence[int]) -> str | None:
        # A rank that gives up records why before it hangs up, so look at the connections first.
        dead = [rank for rank in suspects if rank != self.rank and gloo.has_hung_up(rank)]
        if self.store.check(["failure"]):
            return self.store.get("failure").decode()
        return _have_ended(dead) if dead else None

    def first_proposal(self, topic: str, own: Any) -> Any:
        """What the first rank to get here has brought. Unlike a meeting, this waits for nobody."""
        if topic not in self.proposals:
            text = json.dumps(own)
            self.proposals[topic] = json.loads(text if self.is_alone else self.store.compare_set(topic, "", text))
        return self.proposals[topic]

    def leave(self) -> None:
        """Tell the other ranks that this one's script has ended, though its process may stay a while."""
        if not self.is_alone:
            self.store.append("left/ranks", f"{self.rank} ")
            self.store.add("left/count", 1)

    def all_have_left(self) -> bool:
        return self.is_alone or self.store.add("left/count", 0) == len(self.members)

    def end(self, together: bool) -> bool:
        """Whether the ranks end their communicators together. The first to say so decides for all."""
        return self.first_proposal("ending", together)

    def has_ending(self) -> bool:
        return self.store.check(["ending"])

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Tell waiting ranks that this one is slow for a reason."""
        self.require_own_group()
        cache_folder.replace_unwritable_cache()
        with self._counting_compilations(1):
            yield

    @contextlib.contextmanager
    def _counting_compilations(self, change: int) -> Iterator[None]:
        def add(amount: int) -> None:
            if amount:
                self.compilations += amount
                self.store.add("compiling", amount)

        add(change)
        try:
            yield
        finally:
            add(-change)

    @contextlib.contextmanager
    def communicating(self, groups: Sequence[dist.ProcessGroup], timeout: float | None = None) -> Iterator[None]:
        """Collectives that start in this context get `timeout`.

        If this rank fails between them, it records the first cause, and releases the ranks that wait for it.
        """
        timeout = timeout or default_timeout()
        try:
            with self.turns.taking(is_op=True), distributed.timing_out(groups, timeout):
                yield
        except Exception as error:
            if len(self.members) == 1 or dynamo.is_control_flow(error):
                raise
            self.failures += 1
            cause = f"The step failed on rank {self.rank}: {type(error).__name__}: {error}"
            try:
                if "Timed out" in str(error):  # gloo has closed every connection, so all peers would seem dead
                    cause += f"\nA rank sent nothing for {timeout:g} s. If it is only slow, raise the `timeout` option."
                elif self._all_fail_alike(error):
                    raise
                elif self._known_failure(self.members):
                    time.sleep(EXPLANATION_GRACE)
                    cause = self._known_failure(self.members) or cause
                cause = self.store.compare_set("failure", "", cause).decode()
            except dist.DistError:
                cause = STORE_GONE
            self.broken = f"{cause}\n{OUT_OF_STEP}"
            self._hang_up(groups)
            raise SpmdError(self.broken) from error

    def _all_fail_alike(self, error: Exception) -> bool:
        """An error that every rank gets, such as that of a second backward, leaves them in step."""
        if isinstance(error, torch.OutOfMemoryError | MemoryError | dist.DistError):
            return False
        key, deadline = f"{self.meetings}/failed/{fingerprints.digest(str(error))}", time.monotonic() + FAILURE_GRACE
        self.store.add(key, 1)
        while not self._known_failure(self.members):
            if self.store.add(key, 0) % len(self.members) == 0:
                return True
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        return False


def _have_ended(ranks: Sequence[int], why: str = "Its own log says why.") -> str:
    return f"The process of {name_ranks(ranks)} has died or exited. {why}"


def _timed_out(missing: Sequence[int], header: Header, timeout: float) -> str:
    if not missing:
        return f"Timed out: a rank began this call, and has been silent for {timeout:g} s. It has died or frozen."
    if "op" in header:
        return f"Timed out: {name_ranks(missing)} did not reach {_shown(header, 'call')} in {timeout:g} s. {SAME_OPS}"
    return (
        f"Timed out: {name_ranks(missing)} did not make this call within {timeout:g} s. Every rank of the mesh must "
        "make the same calls in the same order, also for validation and logging. If a rank is only slow, raise the "
        "`timeout` option."
    )


def _judged(judge: Judge, headers: dict[int, Header]) -> Header:
    try:
        for rank, header in headers.items():
            if "failed" in header:
                raise SpmdError(f"Rank {rank} {header['failed']}")
        if all("inputs" in header for header in headers.values()):
            require_same(headers, "options", "Ranks pass different options", "Give every rank the same ones.")
            require_same(headers, "inputs", "Ranks pass inputs of different shapes, types or layouts", SAME_DATA)
        require_same(headers, "call", "Ranks are making different calls", SAME_CALLS)
        result = judge(headers)
        require_same(headers, "origins", "Ranks run the backwards of different calls", SAME_CALLS, show=False)
        place = _shown(next(iter(headers.values())), "call")
        require_same(headers, "trail", f"Ranks have run different ops before {place}", SAME_OPS, show=False)
        return {"result": result}
    except SpmdError as error:
        return {"error": str(error), "has_stray_messages": len({each["trail"][1] for each in headers.values()}) > 1}


def _judge_ops(headers: dict[int, Header]) -> None:
    place = _shown(next(iter(headers.values())), "call")
    require_same(headers, "op", f"Ranks give different operands to {place}", SAME_OPS, show=False)


def _shown(header: Header, field: str) -> str:
    return str(header.get(field)) + (f" at {header['line']}" if "line" in header else "")


def require_same(headers: dict[int, Header], field: str, problem: str, remedy: str, show: bool = True) -> None:
    by_value: dict[str, list[int]] = {}
    for rank, header in headers.items():
        by_value.setdefault(str(header.get(field)), []).append(rank)
    if len(by_value) > 1:
        sides = [f"{_shown(headers[ranks[0]], field)} on " * show + name_ranks(ranks) for ranks in by_value.values()]
        raise SpmdError(f"{problem}: {(', but ' if show else ' against ').join(sides[:4])}. {remedy}")
