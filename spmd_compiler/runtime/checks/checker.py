"""One consistency check between the ranks of a mesh. It runs on the hosts, and never on a device's stream."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from spmd_compiler import package
from spmd_compiler.errors import SpmdError
from spmd_compiler.runtime import profiling
from spmd_compiler.runtime.checks.all_reduce import AllReduce
from spmd_compiler.runtime.checks.checksums import hash64
from spmd_compiler.runtime.checks.op_sequence import OpSequence
from spmd_compiler.runtime.checks.peers import STORE_GONE, Peers, default_timeout
from spmd_compiler.runtime.checks.pending import CHECKSUM_WORDS, CheckedTensor, Grouping, PendingChecksums, SeenTensors
from spmd_compiler.runtime.checks.signatures import Signature, Validator, require_same_call
from spmd_compiler.runtime.checks.store_check import Outcome, StoreCheck, Watchdog
from spmd_compiler.runtime.checks.thread_guard import OVERLAP
from spmd_compiler.torch_private import dynamo, subclasses, tensor_data

# The words of the message that ranks sum. The first three are hashes: if all N ranks have h, the sum is N * h.
SIGNATURE, TENSOR_COUNT, CHOICE, SHARED_BYTES = range(4)
FLAGS = slice(4, 8)
CHECKSUMS = slice(FLAGS.stop, FLAGS.stop + CHECKSUM_WORDS)
SHARED = slice(CHECKSUMS.stop, CHECKSUMS.stop + 640)  # room for the states of the CPU's and a GPU's generators
MODULUS = 1 << 64


class Result(NamedTuple):
    flags: list[bool]  # each is True if it is on any rank
    is_unanimous: bool  # whether all ranks have made the same choice
    shared: bytes  # the first rank's


class RankChecker:
    def __init__(self, peers: Peers) -> None:
        self.peers, self.sequence = peers, OpSequence()
        index, self._size = peers.index, 1 if peers.is_alone else len(peers.members)
        self.checks = 0  # all ranks count alike, so this also names the latest
        self.caller: threading.Thread | None = None  # of the latest forward
        self.open_calls = 0
        self.compares, self.compares_at_once = True, True  # tensors, as the ranks have agreed for the latest call
        self.watched_backward = -1  # the backward pass that will end with a check
        self.seen = SeenTensors()
        # The next check compares `due`. `queued` is on a GPU, and only a check that waits for that compares it.
        self.due, self.queued = (PendingChecksums(index, len(peers.members)) for _ in range(2))
        self.all_reduce = AllReduce(index, len(peers.members), SHARED.stop)
        self._undeleted: list[StoreCheck] = []
        self._watchdog: Watchdog | None = None

    def close(self) -> None:
        self.all_reduce.close()
        if self._watchdog:
            self._watchdog.stop()

    def watch(self, tensors: Iterable[CheckedTensor]) -> None:
        """Start the checksums of those tensors that have replicas, and no checksum yet."""
        with tensor_data.reading():
            parts = [
                each if x is each.tensor else each._replace(tensor=x)
                for each in tensors
                if each.sharding.has_replicas and self.seen.add(each.tensor)
                for x in tensor_data.dense_parts(each.tensor)
            ]
            self.watch_grouped(Grouping(parts), [each.tensor for each in parts])

    def watch_grouped(self, grouping: Grouping, tensors: Sequence[torch.Tensor]) -> None:
        """Start the checksums of dense tensors, with no work for each that could be done once."""
        if len(self.peers.members) > 1 and not (grouping.is_on_gpu and torch.cuda.is_current_stream_capturing()):
            with tensor_data.reading():
                (self.queued if grouping.is_on_gpu else self.due).add(grouping, tensors)

    @property
    def has_pending(self) -> bool:
        return bool(self.due.labels or self.queued.labels)

    def check(
        self,
        signature: Signature,
        timeout: float | None = None,
        *,
        flags: Sequence[bool] = (),
        choice: str = "",
        shared: bytes = b"",
        waits: bool = False,
    ) -> Result:
        """Raise on all ranks unless their signatures and their pending checksums are equal.

        Args:
            flags, choice: may differ between ranks. The result says what the others have passed.
            shared: counts on the first rank alone, and all get it.
            waits: whether to wait for the checksums that a GPU may not have reached.
        """
        with self._checking(signature, timeout) as attempt:
            if waits:
                self.due.take_over(self.queued)
                attempt.signature["tensors"] = len(self.due.labels)
            own = self._message(attempt, flags, choice, shared)
            sums = self._sum(own, attempt)

            if sums is None or not self._shows_agreement(sums, own):
                details = {"words": own.tobytes().rstrip(b"\0").hex(), "checksums": self.due.details()}
                sums = _from_hex(self._through_store(attempt, details, self._validate_and_sum))
            if self._is_equal(sums, own, TENSOR_COUNT):
                self.due.clear()
        firsts = sums[SHARED].tobytes()[: sums[SHARED_BYTES]]
        return Result([bool(each) for each in sums[FLAGS][: len(flags)]], self._is_equal(sums, own, CHOICE), firsts)

    def exchange(self, signature: Signature, validator: Validator, timeout: float | None = None) -> Any:
        """Show every rank's signature to the validator, and return its result. This is slow among many ranks."""
        self.sequence.restart(signature)
        with self._checking(signature, timeout) as attempt:
            # Other ranks may be in a `check`. This sum does not match theirs, so they follow to the store at once.
            self._sum(np.zeros(SHARED.stop, np.uint64), attempt)
            return self._through_store(attempt, {}, validator)

    def compare_pending(self, timeout: float | None, waits: bool) -> None:
        """Run a check if there are checksums to compare."""
        if self.due.labels or (waits and self.queued.labels):
            self.check({"call": "a comparison of tensors"}, timeout, waits=waits)

    def before_sending(self, op: int, name: str, timeout: float | None, must_check: bool) -> None:
        """Make sure that all ranks are about to send the single op that `op` identifies."""
        needs_check = bool(self.peers.broken) or not self.sequence.expects(op, subclasses.backward_number())
        if needs_check or must_check or (self.due.labels and not self.open_calls):
            self.check({"call": name, "op": op}, timeout)
            needs_check = True
        elif not (self._watchdog or self.peers.is_alone):
            self._watchdog = Watchdog(self.peers, self.sequence, lambda: self.checks)
            self._watchdog.start()
        self.sequence.add_send(op, needs_check)

    @contextlib.contextmanager
    def sharing_failure(self, action: str, timeout: float | None, runs_ops: bool = True) -> Iterator[None]:
        """Join the other ranks' next check even if this context raises, so that they learn why.

        Without `runs_ops`, they go from here to that check, and send nothing on the way.
        """
        share = self.watch_failures(action, timeout, runs_ops)
        try:
            yield
        except Exception as error:
            if dynamo.is_control_flow(error):
                raise
            share(error)
            if dynamo.would_run_eagerly(error):
                raise SpmdError(f"Failed to {action}: {type(error).__name__}: {error}") from error
            raise

    def watch_failures(
        self, action: str, timeout: float | None, runs_ops: bool = True
    ) -> Callable[[BaseException], bool]:
        """Return a function that tells the other ranks of an error from now on, and whether they all have it too."""
        peers, failures, common = self.peers, self.peers.failures, self.peers.common_failures

        def share(error: BaseException) -> bool:
            if peers.failures != failures or peers.broken:
                return peers.common_failures != common and not peers.broken
            if not isinstance(error, Exception):  # nobody who presses Ctrl-C wants to wait for the time-out
                return peers.is_alone or peers.all_fail_alike(error)
            if runs_ops and self.sequence.may_send_unchecked:  # the others may wait for a message, and never come
                self._forget_checksums()
                peers.fail(error, self.sequence.groups, timeout)
                return True
            failure = f"failed to {action}: {type(error).__name__}: {error}"[:4000]
            try:
                self.exchange({"failed": failure}, lambda _: None, timeout)
            except SpmdError:
                return False
            peers.failures, peers.common_failures = peers.failures + 1, peers.common_failures + 1
            self._forget_checksums()
            return True

        return share

    @contextlib.contextmanager
    def _checking(self, signature: Signature, timeout: float | None) -> Iterator[StoreCheck]:
        peers = self.peers
        peers.require_own_group()
        event = profiling.named_check(signature.get("call", "a failure"), self._users_line)
        with event, peers.threads.holding(is_op="op" in signature):
            if peers.threads.is_refused and not peers.broken:
                peers.broken = OVERLAP
                peers.record_failure(OVERLAP)
            if peers.broken:
                raise SpmdError(peers.broken)
            signature = signature | self.sequence.take(subclasses.backward_number())
            self.checks += 1
            attempt = StoreCheck(peers, self.checks, signature, timeout or default_timeout(), self._users_line)
            try:
                with contextlib.closing(attempt):
                    yield attempt
                while self._undeleted:  # every rank has come this far
                    self._undeleted.pop().delete_keys()
            except dist.DistError as error:
                peers.failures += 1
                raise SpmdError(STORE_GONE) from error
            finally:
                if attempt.is_first:
                    self._undeleted.append(attempt)

    def _users_line(self) -> str:
        """On a GPU, autograd runs the backward in a thread of its own, which has none of the user's frames."""
        return package.current_line(self.caller if subclasses.is_autograds_thread() else None)

    def _message(self, attempt: StoreCheck, flags: Sequence[bool], choice: str, shared: bytes) -> np.ndarray:
        words = np.zeros(SHARED.stop, np.uint64)
        for word, value in (SIGNATURE, (self.checks, attempt.signature)), (TENSOR_COUNT, len(self.due.labels)):
            words[word] = hash64(repr(value).encode())
        words[CHOICE] = hash64(choice.encode())
        words[FLAGS][: len(flags)] = flags
        if self.due.labels:
            with tensor_data.reading():
                words[CHECKSUMS] = [word % MODULUS for word in self.due.words()]
        if self.peers.is_alone or self.peers.rank == self.peers.members[0]:
            words[SHARED_BYTES] = len(shared)
            words[SHARED].view(np.uint8)[: len(shared)] = np.frombuffer(shared, np.uint8)
        return words

    def _sum(self, words: np.ndarray, attempt: StoreCheck) -> np.ndarray | None:
        return words if self.peers.is_alone else self.all_reduce.sum(words, attempt.wait_until)

    def _is_equal(self, sums: np.ndarray, own: np.ndarray, word: int) -> bool:
        return int(sums[word]) == int(own[word]) * self._size % MODULUS

    def _shows_agreement(self, sums: np.ndarray, own: np.ndarray) -> bool:
        # Ranks that differ in `check` may have started different checksums. Those stay pending until they are even.
        compares = self._is_equal(sums, own, TENSOR_COUNT) and not self.peers.is_alone
        return self._is_equal(sums, own, SIGNATURE) and (not compares or self.due.agree(sums[CHECKSUMS].view(np.int64)))

    def _validate_and_sum(self, signatures: dict[int, Signature]) -> str:
        messages = [_from_hex(each["words"]) for each in signatures.values()]
        if len({int(each[TENSOR_COUNT]) for each in messages}) == 1:
            self.due.validate(signatures)
        return np.sum(messages, axis=0, dtype=np.uint64).tobytes().rstrip(b"\0").hex()

    def _through_store(self, attempt: StoreCheck, details: Signature, validator: Validator) -> Any:
        peers, all_reduce = self.peers, self.all_reduce
        details |= {"is_connected": all_reduce.group is not None, "may_connect": all_reduce.may_connect}
        if "op" in attempt.signature:
            details["line"] = self._users_line()
        if peers.is_alone:
            outcome = _decide(validator, {peers.rank: json.loads(json.dumps(attempt.signature | details))})
        else:
            outcome = attempt.exchange(details, lambda signatures: _decide(validator, signatures))
        if "error" not in outcome:
            if outcome["connect"]:
                all_reduce.connect(dist.PrefixStore(f"{self.checks}/gloo", peers.store))
            return outcome["result"]
        peers.failures += 1
        self._forget_checksums()  # one error is enough for a step
        if outcome["error"] == OVERLAP:
            peers.threads.refuse()
        if outcome.get("has_stray_messages"):
            raise peers.give_up(outcome["error"], self.sequence.groups)
        raise SpmdError(outcome["error"])

    def _forget_checksums(self) -> None:
        self.due.clear()
        self.queued.clear()
        self.seen = SeenTensors()


def _decide(validator: Validator, signatures: dict[int, Signature]) -> Outcome:
    ranks = signatures.values()
    if len({(each.get("failed"), each["ops"], each["sends"]) for each in ranks}) == 1 and "failed" in next(iter(ranks)):
        return {"result": None, "connect": False}  # all have one error, after the same ops
    try:
        require_same_call(signatures)
        result = validator(signatures)
    except SpmdError as error:
        return {"error": str(error), "has_stray_messages": len({each["sends"] for each in ranks}) > 1}
    can_connect = all("words" in each and each["may_connect"] for each in ranks)
    return {"result": result, "connect": can_connect and not all(each["is_connected"] for each in ranks)}


def _from_hex(text: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text).ljust(8 * SHARED.stop, b"\0"), np.uint64)
