"""What ranks tell each other through the store between checks: who has failed, is compiling, or has ended."""

import contextlib
import json
import math
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from spmd_compiler.errors import SpmdError
from spmd_compiler.runtime.checks.checksums import hash64
from spmd_compiler.runtime.checks.signatures import SAME_CALLS, name_ranks
from spmd_compiler.runtime.checks.thread_guard import OVERLAP, ThreadGuard
from spmd_compiler.torch_private import cache_folder, distributed, dynamo, gloo

DEFAULT_TIMEOUT = 600.0  # seconds, if the process group has no time-out of the user's
GENERATED_NAMES = re.compile(r"\S+\.cpp:\d+|\btmp\d+")
FAILURE_GRACE = 3.0  # how long a rank that failed in mid-step waits to see whether all did
EXPLANATION_GRACE = 0.5  # how long a rank whose connections have closed gets to say why
STORE_GONE = "The process group's store is gone. Its host, rank 0 or the launcher, has died or exited."
OLD_GROUP = (
    "This backward or split tensor comes from a process group that has been destroyed. Run the forward again, and "
    "reset any state that the model keeps between calls."
)
OUT_OF_STEP = "The ranks are out of step now. Restart the job from its last checkpoint."


def default_timeout() -> float:
    return distributed.chosen_timeout() or DEFAULT_TIMEOUT


class Peers:
    """The ranks of one mesh, as one of them sees them."""

    def __init__(self, store: dist.Store, members: tuple[int, ...], rank: int, threads: ThreadGuard, is_alone: bool):
        self.store: Any = store
        self.members, self.rank, self.threads, self.group = members, rank, threads, dist.group.WORLD
        self.index = members.index(rank)  # this rank's position among them
        self.is_alone = is_alone  # also on a fake process group
        self.failures = 0  # how many errors all ranks have learnt of
        self.common_failures = 0  # those of them that every rank had itself
        self.broken: str | None = None  # why no more calls can run
        self.compilations = 0  # that this rank has begun and not ended
        self._proposals: dict[str, Any] = {}
        threads.on_overlap.append(lambda: self.record_failure(OVERLAP))

    def require_own_group(self) -> None:
        """Refuse a new default process group. Ranks may have other numbers there, and its groups reuse the names."""
        if self.group is not dist.group.WORLD:
            raise SpmdError(OLD_GROUP)

    def first_proposal(self, topic: str, own: Any) -> Any:
        """Return what the first rank to get here has proposed. Unlike a check, this waits for nobody."""
        if topic not in self._proposals:
            text = json.dumps(own)
            self._proposals[topic] = json.loads(text if self.is_alone else self.store.compare_set(topic, "", text))
        return self._proposals[topic]

    # Failures

    def record_failure(self, cause: str) -> str:
        """Tell the other ranks of a failure, unless one is known already. Return the one that stands."""
        try:
            return self.store.compare_set("failure", "", cause).decode()
        except dist.DistError:
            return STORE_GONE

    def known_failure(self, suspects: Sequence[int]) -> str | None:
        """Return the recorded failure, or else say which of the suspects have died."""
        # A rank that gives up records why before it hangs up, so look at the connections first.
        dead = [rank for rank in suspects if rank != self.rank and gloo.has_hung_up(rank)]
        if self.store.check(["failure"]):
            return self.store.get("failure").decode()
        return f"The process of {name_ranks(dead)} has died or exited. Its own log says why." if dead else None

    def give_up(self, cause: str, groups: Sequence[dist.ProcessGroup]) -> SpmdError:
        """Release the ranks that wait for this one in a collective, and refuse all later calls."""
        self.broken = f"{self.record_failure(cause)}\n{OUT_OF_STEP}"
        gloo.hang_up(groups)
        return SpmdError(self.broken)

    @contextlib.contextmanager
    def communicating(self, groups: Sequence[dist.ProcessGroup], timeout: float | None = None) -> Iterator[None]:
        """Give the collectives in this context a time-out, and give up if this rank alone fails between them."""
        timeout, begun = timeout or default_timeout(), gloo.count_messages(groups)
        try:
            with self.threads.holding(is_op=True), distributed.timing_out(groups, timeout):
                yield
        except Exception as error:
            if not dynamo.is_control_flow(error):
                self.fail(error, groups, timeout, gloo.count_messages(groups) - begun)
            raise

    def fail(
        self, error: Exception, groups: Sequence[dist.ProcessGroup], timeout: float | None, begun: int = 0
    ) -> None:
        """Give up after an error that follows `begun` collectives, unless every rank has it."""
        self.failures += 1
        cause = f"The step failed on rank {self.rank}: {type(error).__name__}: {error}"
        with contextlib.suppress(dist.DistError):
            if len(self.members) > 1 and "Timed out" in str(error):  # gloo has closed every connection
                waited = timeout or default_timeout()
                cause += f"\nA rank sent nothing for {waited:g} s. If it is only slow, raise the `timeout` option."
            elif len(self.members) == 1 or self.all_fail_alike(error, begun):
                self.common_failures += 1
                return
            elif self.known_failure(self.members):
                time.sleep(EXPLANATION_GRACE)
                cause = self.known_failure(self.members) or cause
        raise self.give_up(cause, groups) from error

    def all_fail_alike(self, error: BaseException, begun: int = 0) -> bool:
        """Tell whether every rank has this error, as from a second backward. That leaves them in step."""
        if isinstance(error, torch.OutOfMemoryError | MemoryError | dist.DistError):
            return False
        # Each rank's kernels have names of their own. So only `begun` shows that they failed between the same messages.
        text, names = GENERATED_NAMES.subn("", str(error))
        place = text, begun if names else 0
        key, deadline = f"failed/{hash64(repr(place).encode())}", time.monotonic() + FAILURE_GRACE
        needed = math.ceil(self.store.add(key, 1) / len(self.members)) * len(self.members)
        while not self.known_failure(self.members) and time.monotonic() < deadline:
            if self.store.add(key, 0) >= needed:
                return True
            time.sleep(0.05)
        return False

    # Compiling

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Tell waiting ranks that this one is slow for a reason."""
        self.require_own_group()
        cache_folder.replace_unwritable_cache()
        self.count_compilations(1)
        try:
            yield
        finally:
            self.count_compilations(-1)

    def count_compilations(self, change: int) -> None:
        if change:
            self.compilations += change
            self.store.add("compiling", change)

    def is_any_compiling(self) -> bool:
        return bool(self.store.add("compiling", 0))

    # The end of the script

    def leave(self) -> None:
        """Tell the other ranks that this one's script has ended, though its process may stay a while."""
        if not self.is_alone:
            self.store.append("left/ranks", f"{self.rank} ")
            self.store.add("left/count", 1)

    def all_have_left(self) -> bool:
        return self.is_alone or self.store.add("left/count", 0) == len(self.members)

    def early_exit(self) -> str | None:
        """Say which ranks have left while this one still needs them, and let them go."""
        if not self.store.add("left/count", 0):
            return None
        self.end(together=False)
        left = sorted(map(int, self.store.get("left/ranks").split()))
        return f"The process of {name_ranks(left)} has died or exited. Its script has ended. {SAME_CALLS}"

    def end(self, together: bool) -> bool:
        """Decide whether the ranks end their communicators together. The first to ask decides for all."""
        return self.first_proposal("ending", together)

    def has_ending(self) -> bool:
        return self.store.check(["ending"])
