"""The sum of a short message over all ranks, on a gloo group that carries nothing else.

Gloo's own all-reduce is a ring of N steps, and waiting for it cannot be interrupted. This one is recursive doubling:
log2(N) exchanges, each with one peer, and a rank connects to those peers alone.
"""

import warnings
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from spmd_compiler.runtime.gloo_threads import place_gloo_threads
from spmd_compiler.torch_private import gloo, tracing

CONNECT_TIMEOUT = 10.0  # seconds
MAX_FAILURES = 2  # to connect, in a row

WaitUntil = Callable[[Callable[[], bool]], bool]
"""Returns True once the condition holds, or False to give up."""


class AllReduce:
    def __init__(self, index: int, size: int, words: int) -> None:
        self.index, self.size, self.failures = index, size, 0
        self.group: gloo.PrivateGroup | None = None
        # A wait that times out closes a gloo group, so a rank watches a last word of 1 arrive instead.
        self._own, self._received = np.ones(words + 1, np.uint64), np.zeros(words + 1, np.uint64)
        with tracing.real_tensors():
            self._tensors = [torch.from_numpy(each.view(np.uint8)) for each in (self._own, self._received)]

    @property
    def may_connect(self) -> bool:
        return self.failures < MAX_FAILURES

    def connect(self, store: dist.Store) -> None:
        """Make the group anew. All ranks must do so at about the same time."""
        self.close()
        try:
            self.group = gloo.PrivateGroup(store, self.index, self.size, CONNECT_TIMEOUT)
            for peer in dict.fromkeys(step[0] for step in self._steps()):  # gloo connects at a first message
                self.group.greet(peer)
            self.failures = 0
            place_gloo_threads()
        except RuntimeError as error:
            self.close()
            self.failures += 1
            if not self.may_connect:
                warnings.warn(
                    "Ranks cannot reach each other over gloo, so they check each call through the store, which is slow "
                    f"with many ranks. Set GLOO_SOCKET_IFNAME to a network that they share. The cause: {error}",
                    stacklevel=2,
                )

    def close(self) -> None:
        group, self.group = self.group, None
        if group:
            group.close()

    def sum(self, words: np.ndarray, wait_until: WaitUntil) -> np.ndarray | None:
        """Return the sums modulo 2^64. If a connection fails or the wait gives up, close the group and return None."""
        if not (group := self.group):
            return None
        own, received, is_done = self._own[:-1], self._received[:-1], False
        own[:] = words
        try:
            for peer, sends, receives in self._steps():
                self._received[-1] = not receives
                works = group.post(peer, self._tensors[0] if sends else None, self._tensors[1] if receives else None)
                if not wait_until(lambda: bool(self._received[-1])):
                    return None
                for work in works:
                    work.wait()
                if self.index >= self._core:
                    own[:] = received
                elif receives:
                    own += received
            is_done = True
        except RuntimeError:
            return None
        finally:
            if not is_done:  # a rank that comes late must not find our message, and think that all is well
                self.close()
        return own.copy()

    @property
    def _core(self) -> int:
        """The largest power of two among the ranks. Each rank beyond it lets one within it stand in."""
        return 1 << (self.size.bit_length() - 1)

    def _steps(self) -> list[tuple[int, bool, bool]]:
        """List each exchange's peer, whether this rank sends, and whether it receives."""
        core, index = self._core, self.index
        if index >= core:
            return [(index - core, True, True)]
        steps = [(index ^ (1 << bit), True, True) for bit in range(core.bit_length() - 1)]
        if index + core < self.size:
            return [(index + core, False, True), *steps, (index + core, True, False)]
        return steps
