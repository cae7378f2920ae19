"""Makes NCCL groups ready for a rank's programs, and ends what it made before the user's groups end.

Kernels of two communicators can deadlock if GPUs start them in different orders. All ranks launch in one order, and
with NCCL_LAUNCH_ORDER_IMPLICIT each GPU starts kernels in that order, while they still overlap. Gradients then get
a communicator of their own, so that a halo does not queue behind them. NCCL reads that variable once, so where it
may have been read too early, ranks finish with one communicator before they launch on another.
"""

import os
import socket
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from spmd_compiler.errors import SpmdError
from spmd_compiler.runtime.checks.checker import RankChecker
from spmd_compiler.runtime.checks.peers import Peers, default_timeout
from spmd_compiler.runtime.checks.signatures import Signature
from spmd_compiler.torch_private import cuda_graphs, distributed, patches, tracing

ORDER_VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"
FIRST_ORDERING_VERSION = (2, 26)
SHARING_VARIABLE = "NCCL_MULTI_RANK_GPU_ENABLE"
FIRST_SHARING_VERSION = (2, 30)
EXIT_GRACE = 30.0  # seconds for which a rank that exits waits for the others


@dataclass(frozen=True)
class MeshCommunicators:
    """A rank's GPU, and the NCCL groups of its mesh."""

    gpu: torch.device
    groups: tuple[dist.ProcessGroup, ...]
    gradient_group: dist.ProcessGroup | None


def request_launch_order() -> bool:
    """Ask NCCL to order the kernels of all communicators, unless it is too late. Return whether it does."""
    if torch.cuda.nccl.version() < FIRST_ORDERING_VERSION:
        return False
    if not distributed.nccl_may_have_started():
        os.environ.setdefault(ORDER_VARIABLE, "1")
    return os.environ.get(ORDER_VARIABLE) == "1"


def candidate_gpus(device: torch.device | None) -> list[tuple[int, str]]:
    """List the GPUs that this rank may mean, best first, each with a name that no other rank's may equal.

    The last is named as NCCL knows it, so it passes where NCCL has been told to let ranks share a GPU.
    """
    by_rank = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    indices = [torch.cuda.current_device(), by_rank] if device is None else [device.index] * 2
    gpus = [(index, str(torch.cuda.get_device_properties(index).uuid)) for index in indices]
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    if os.environ.get(SHARING_VARIABLE) == "1" and torch.cuda.nccl.version() >= FIRST_SHARING_VERSION:
        host += f" rank {dist.get_rank()}"
    return [*gpus, (indices[0], f"{host} {gpus[0][1]}")]


def choose_gpus(signatures: Mapping[int, Signature]) -> int:
    """Return the first position in the ranks' lists of candidates at which no two share a GPU."""
    for place, gpus in enumerate(zip(*(signature["gpus"] for signature in signatures.values()))):
        owners: dict[str, int] = {}
        pairs = ((owners.setdefault(name, rank), rank) for rank, (_, name) in zip(signatures, gpus))
        if not (clash := next((pair for pair in pairs if pair[0] != pair[1]), None)):
            return place
    raise SpmdError(
        f"Ranks {clash[0]} and {clash[1]} use the same GPU, which NCCL does not allow. Put the model and its inputs "  # type: ignore[index]
        "on torch.device('cuda', int(os.environ['LOCAL_RANK'])), and start no more ranks than there are GPUs. "
        "To try a script on fewer GPUs, give each rank an NCCL_HOSTID of its own, with NCCL_NET=Socket and "
        f"NCCL_SOCKET_IFNAME=lo, or from NCCL 2.30 set {SHARING_VARIABLE}=1."
    )


class Communicators:
    """Starts and ends the NCCL communicators that this package uses within one default process group."""

    def __init__(self) -> None:
        self._by_groups: dict[tuple[tuple[dist.ProcessGroup, ...], torch.device | None], MeshCommunicators] = {}
        self._started: set[dist.ProcessGroup] = set()
        self._gpus: set[torch.device] = set()
        self._meshes: dict[Peers, None] = {}  # of the ranks that this one has sent to

    def connect(
        self,
        checker: RankChecker,
        groups: Sequence[dist.ProcessGroup],
        device: torch.device | None,
        identity: Signature,
        timeout: float | None,
    ) -> MeshCommunicators:
        """Set up these groups, the first time with all their ranks. `device` is the GPU of this rank's tensors."""
        key = tuple(dict.fromkeys(groups)), device
        if key in self._by_groups:
            return self._by_groups[key]
        gpus, peers = candidate_gpus(device), checker.peers
        signature = {**identity, "call": "setting up NCCL", "gpus": gpus, "ordered": request_launch_order()}
        place, ordered = checker.exchange(
            signature,
            lambda signatures: [choose_gpus(signatures), all(each["ordered"] for each in signatures.values())],
            timeout,
        )
        gpu = torch.device("cuda", gpus[place][0])
        gradient_group = None
        if ordered and len(peers.members) > 1 and distributed.is_nccl(groups[0]):
            store = dist.PrefixStore(f"gradients/{checker.checks}", peers.store)
            name = f"spmd gradients {' '.join(map(distributed.group_name, key[0]))} {device}"
            gradient_group = distributed.new_nccl_group(name, store, peers.members, timeout or default_timeout())
        elif not ordered and ORDER_VARIABLE not in os.environ and peers.rank == peers.members[0]:
            warnings.warn(
                "NCCL was in use before the model's first call, so halos will queue behind gradients. Instead, "
                f"export {ORDER_VARIABLE}=1 before the launch.",
                stacklevel=2,
            )
        patches.before_shutdown(self._disconnect)
        self.note_use(peers, gpu)
        self._by_groups[key] = MeshCommunicators(gpu, key[0], gradient_group)
        every_group = [*key[0], *filter(None, [gradient_group])]
        with peers.communicating(every_group, timeout):
            for group in every_group:
                self.start_communicator(group, gpu)
        return self._by_groups[key]

    def note_use(self, peers: Peers, gpu: torch.device) -> None:
        self._meshes[peers] = None
        self._gpus.add(gpu)

    def start_communicator(self, group: dist.ProcessGroup, gpu: torch.device) -> None:
        """Make the group's communicator now. That takes all its ranks, and a first halo might involve only some."""
        if group not in self._started:
            with tracing.real_tensors(), torch.cuda.device(gpu):
                dist.all_reduce(torch.zeros(1, device=gpu), group=group)
            self._started.add(group)

    def finish(self) -> bool:
        """Wait at a clean exit for the other ranks. Return True if all now shut down, and False if all must abort.

        A send is done once NCCL has buffered it, and an abort would drop that. A shutdown would not, but it may wait
        for ranks that never come, and this one may be the only one that exits.
        """
        deadline, meshes = time.monotonic() + EXIT_GRACE, self._meshes

        def await_that(condition: Callable[[], bool]) -> bool:
            while not (holds := condition()) and time.monotonic() < deadline:
                time.sleep(0.05)
            return holds

        try:
            if await_that(lambda: all(torch.cuda.current_stream(gpu).query() for gpu in self._gpus)):
                for peers in meshes:
                    peers.leave()
                await_that(lambda: all(map(Peers.all_have_left, meshes)) or any(map(Peers.has_ending, meshes)))
            together = all(map(Peers.all_have_left, meshes))
            endings = [peers.end(together) for peers in meshes]
        except RuntimeError:  # the GPU has failed, or the store's host has gone
            return False
        return all(endings)

    def disconnect(self) -> None:
        """End the gradients' communicators. All their ranks must do so."""
        for group in list(self._started):
            self._disconnect(group)

    def abort(self, default_group: dist.ProcessGroup | None) -> None:
        """End communicators without the other ranks: all if given the default group, and else the gradients'."""
        ours = [link.gradient_group for link in self._by_groups.values() if link.gradient_group]
        cuda_graphs.release_captures()
        distributed.abort_communicators([default_group, *self._started] if default_group else ours)

    def _disconnect(self, group: dist.ProcessGroup) -> None:
        self._started.discard(group)
        for key in [key for key, link in self._by_groups.items() if group in link.groups]:
            link = self._by_groups.pop(key)
            cuda_graphs.release_captures()  # NCCL would wait for the graphs that hold its calls
            if link.gradient_group is not None:
                distributed.end_group(link.gradient_group)
