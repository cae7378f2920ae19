"""Messages between the hosts of a mesh, on a gloo group that carries nothing else.

They travel while the ranks go on, in no order with the model's collectives, and take no time on a GPU's stream.
"""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from spmd_compiler.runtime.checks.peers import Peers, default_timeout
from spmd_compiler.torch_private import gloo

EXIT_GRACE = 10.0  # seconds
Message = tuple[int, torch.Tensor]
"""The peer's position among the mesh's ranks, and a contiguous tensor on the host."""


class HostChannel:
    """Ranks post right after a check that they have all passed, so no message waits for a rank that went elsewhere."""

    def __init__(self, peers: Peers) -> None:
        self.peers, self.index = peers, peers.index
        self._group: gloo.PrivateGroup | None = None
        self._posted = 0
        self._pending: dict[int, list[dist.Work]] = {}  # by ticket. A work holds its tensor.

    @contextlib.contextmanager
    def transferring(self, timeout: float | None) -> Iterator[None]:
        """Release the other ranks if this one fails in this context, where they may be waiting for it."""
        with self.peers.communicating([], timeout):
            try:
                yield
            except BaseException:
                self.close()
                raise

    def post(self, sends: Sequence[Message] = (), receives: Sequence[Message] = ()) -> int:
        """Start these messages, and return a ticket for `wait`. Two ranks must post theirs in the same order."""
        works = []
        for messages, is_sent in ((receives, False), (sends, True)):
            for peer, x in messages:
                if x.numel() and not self.peers.is_alone:
                    data = x.view(-1).view(torch.uint8)
                    works += self._connected_to(peer).post(peer, *((data, None) if is_sent else (None, data)))
        self._posted += 1
        self._pending[self._posted] = works
        return self._posted

    def wait(self, ticket: int, timeout: float | None) -> None:
        """Wait for these messages, and for earlier ones that nobody will ask for, as after a `break`."""
        for each in [each for each in self._pending if each <= ticket]:
            for work in self._pending.pop(each):
                work.wait(timedelta(seconds=timeout or default_timeout()))

    def close(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()
        self._pending.clear()

    def finish(self) -> None:
        """Let the last messages arrive, then close."""
        with contextlib.suppress(RuntimeError):
            self.wait(self._posted, EXIT_GRACE)
        self.close()

    def _connected_to(self, peer: int) -> gloo.PrivateGroup:
        try:
            if self._group is None:
                store = dist.PrefixStore("hosts", self.peers.store)
                self._group = gloo.PrivateGroup(store, self.index, len(self.peers.members), default_timeout())
            self._group.greet(peer)
        except RuntimeError as error:
            remedy = "Set GLOO_SOCKET_IFNAME to a network that the ranks share."
            raise RuntimeError(f"Rank {self.peers.members[peer]} cannot be reached. {remedy} {error}") from error
        return self._group
