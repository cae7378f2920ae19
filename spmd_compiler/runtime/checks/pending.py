"""The tensors whose checksums have been started, and how ranks compare those.

One sum over all ranks must show whether the replicas of each tensor agree, also where each shard has replicas of its
own. So the ranks with the same shard form a ring. Each multiplies its checksum by w(itself) - w(the next rank), where
w is random. Round a ring these factors add up to zero, and so do the products if the checksums are equal.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from spmd_compiler.errors import SpmdError
from spmd_compiler.runtime.checks import checksums
from spmd_compiler.runtime.checks.checksums import ExactChecksum, TolerantChecksum
from spmd_compiler.runtime.checks.signatures import SAME_DATA, SAME_SEEDS, Signature, name_ranks
from spmd_compiler.torch_private import subclasses, tensor_data
from spmd_compiler.torch_private.data_attribute import WriteCounter

WEIGHT, DATA, OPERAND = "weight", "data", "operand"
PROBLEMS = {
    WEIGHT: (
        "hold different weights",
        "Seed every rank alike before building the model, load one checkpoint on all, or set broadcast_weights=True. "
        "Make a scratch buffer with torch.zeros instead of torch.empty.",
    ),
    DATA: ("pass different data", SAME_DATA),
    OPERAND: ("use different data", SAME_SEEDS),
}
HAS_RUN = "The call has run meanwhile: discard what it has written to buffers and gradients."

# The exact checksums share one word. A small factor can hide a tolerant one, so each of its numbers gets three.
TOLERANT_WORDS = 9
CHECKSUM_WORDS = 1 + TOLERANT_WORDS
FACTOR_BITS, FRACTION_BITS = 16, 6
THRESHOLD = 1 << (FACTOR_BITS + FRACTION_BITS - 3)  # with a typical factor, a third of the tolerance


class Sharding(NamedTuple):
    """The shape of a mesh, and the axes along which its ranks hold different shards of a tensor."""

    mesh: tuple[int, ...] = ()
    axes: tuple[int, ...] = ()

    @property
    def has_replicas(self) -> bool:
        return not self.axes or math.prod(self.mesh[axis] for axis in self.axes) < math.prod(self.mesh)


class CheckedTensor(NamedTuple):
    """A tensor, or this rank's shard of one, that must be equal on all ranks that hold it."""

    tensor: torch.Tensor
    name: str
    kind: str = DATA
    may_round: bool = False  # whether it comes out of kernels that may differ between ranks
    sharding: Sharding = Sharding()


def checked_tensor(x: torch.Tensor, name: str, kind: str, may_round: bool) -> CheckedTensor:
    """Describe a tensor of the user's. Of a DTensor, this rank's shard counts, and a partial result has no replicas."""
    if not isinstance(x, DTensor):
        return CheckedTensor(x, name, kind, may_round)
    axes = tuple(axis for axis, each in enumerate(x.placements) if not each.is_replicate())
    sharding = Sharding(tuple(x.device_mesh.shape), axes) if axes else Sharding()
    return CheckedTensor(x.to_local() if sharding.has_replicas else x, name, kind, may_round, sharding)


def is_buffer(weight: torch.Tensor) -> bool:
    """Tell whether a weight is state that calls compute, in kernels that may round differently on each rank."""
    return not (isinstance(weight, torch.nn.Parameter) or weight.requires_grad)


class Grouping:
    """Says which of some dense tensors share a checksum. It holds for any tensors of the same shapes and types."""

    def __init__(self, tensors: Sequence[CheckedTensor]) -> None:
        self.labels = [(each.name, each.kind) for each in tensors]
        self.is_on_gpu = any(each.tensor.is_cuda for each in tensors)
        alike: defaultdict[tuple[Any, ...], list[int]] = defaultdict(list)
        for at, (x, _, _, may_round, sharding) in enumerate(tensors):
            alike[x.device, x.dtype, may_round, sharding].append(at)
        self.batches: list[tuple[list[int], bool, Sharding]] = []  # positions, and whether those may round
        for (_, dtype, may_round, sharding), positions in alike.items():
            may_round &= dtype.is_floating_point or dtype.is_complex
            for batch in checksums.batches([tensors[at].tensor for at in positions], may_round):
                self.batches.append(([positions[at] for at in batch], may_round, sharding))


@dataclass
class _Batch:
    checksum: ExactChecksum | TolerantChecksum
    numbers: list[int]  # of its tensors, among all that are pending
    replicas: tuple[int, int]  # the first rank with the same shards and the one after this rank, by their indices
    tensors: Sequence[torch.Tensor]  # kept only if one number covers several, to find out which of them differs


class PendingChecksums:
    """Those that a check will compare together."""

    def __init__(self, index: int, size: int) -> None:
        """This rank is number `index` of `size`, in the mesh's row-major order."""
        self.index, self.size = index, size
        self.labels: list[tuple[str, str]] = []  # each tensor's name and kind. All ranks count the same tensors.
        self._batches: list[_Batch] = []

    def add(self, grouping: Grouping, tensors: Sequence[torch.Tensor]) -> None:
        """Start the checksums of dense tensors. Call it inside `tensor_data.reading`."""
        first = len(self.labels)
        self.labels += grouping.labels
        for positions, may_round, sharding in grouping.batches:
            batch = [tensors[at] for at in positions]
            checksum = TolerantChecksum(batch) if may_round else ExactChecksum(batch)
            replicas, kept = (
                _replicas(sharding, self.index, self.size),
                batch if len(batch) > 1 and not may_round else (),
            )
            self._batches.append(_Batch(checksum, [first + at for at in positions], replicas, kept))

    def take_over(self, other: PendingChecksums) -> None:
        for batch in other._batches:
            batch.numbers = [number + len(self.labels) for number in batch.numbers]
        self._batches += other._batches
        self.labels += other.labels
        other.clear()

    def clear(self) -> None:
        self.labels, self._batches = [], []

    def words(self) -> list[int]:
        """Wait for the checksums, and return this rank's terms of the sum that `agree` reads."""
        words = [0] * CHECKSUM_WORDS
        for batch in self._batches:
            factors = _factors(batch.numbers[0], self.index, batch.replicas[1])
            if isinstance(batch.checksum, ExactChecksum):
                words[0] += batch.checksum.read() * factors[0]
                continue
            folded = (checksums.random_weights(len(batch.numbers))[:, None] * batch.checksum.read()).sum(0)
            numbers = np.nan_to_num(folded * (1 << FRACTION_BITS)).tolist()
            for at in range(1, CHECKSUM_WORDS):
                words[at] += round(numbers[at % len(numbers)]) * factors[at]
        return words

    def agree(self, sums: np.ndarray) -> bool:
        """Tell from the signed sums of all ranks' words that nothing differs. If False, `validate` decides."""
        threshold = THRESHOLD * math.sqrt(max(self.size / 16, 1))  # the ranks' rounding errors add up at random
        return not sums[0] and all(abs(each) <= threshold for each in sums[1:].tolist())

    def details(self) -> list[tuple[int, int, Any]]:
        """List each tensor's number, the first rank with its shard, and its checksum, for `validate`."""
        found: list[tuple[int, int, Any]] = []
        for batch in self._batches:
            first, value = batch.replicas[0], batch.checksum.read()
            if isinstance(value, np.ndarray):
                found += [(number, first, row) for number, row in zip(batch.numbers, value.tolist())]
                continue
            with tensor_data.reading():
                own = [ExactChecksum([x]) for x in batch.tensors]
            found += [(number, first, checksum.read()) for number, checksum in zip(batch.numbers, own)]
            # The call may have overwritten the tensor that differed, so the batch counts too, under a negative number.
            found.append((~batch.numbers[0] if own else batch.numbers[0], first, value))
        return found

    def validate(self, signatures: dict[int, Signature]) -> None:
        """Raise for the first tensor of each kind that differs, given every rank's `details`."""
        problems: dict[str, str] = {}
        for number, first, ranks in _differences({rank: each["checksums"] for rank, each in signatures.items()}):
            name, kind = self.labels[max(number, ~number)]
            if number < 0 and problems:
                break
            name += " or a tensor beside it" if number < 0 else ""
            problem, remedy = PROBLEMS[kind]
            problems.setdefault(
                kind, f"Ranks {problem}: {name} on {name_ranks(ranks)} differs from rank {first}'s. {remedy}"
            )
        if problems:
            has_run = any("has_run" in each for each in signatures.values())
            raise SpmdError("\n".join([*problems.values(), HAS_RUN] if has_run else problems.values()))


class SeenTensors:
    """Remembers which tensors have been checksummed, and not written since."""

    def __init__(self) -> None:
        self._versions: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self.reused: dict[int, torch.Tensor] = {}  # those on the CPU that were then used without another checksum

    def __contains__(self, x: torch.Tensor) -> bool:
        known = self._versions.get(id(x))
        is_seen = known is not None and known[0]() is x and known[1] == _count_writes(x)
        if is_seen and WriteCounter.current and type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu:
            self.reused[id(x)] = x
        return is_seen

    def add(self, x: torch.Tensor) -> bool:
        """Return whether the tensor is new."""
        if (is_new := x not in self) and not x.is_inference():  # nothing counts the writes to one of those
            self._versions[id(x)] = weakref.ref(x), _count_writes(x)
        return is_new


def _count_writes(x: torch.Tensor) -> int:
    counter = WriteCounter.current
    return subclasses.version_of(x) + (counter.count(x) if counter and (counter.aliases or counter.assignments) else 0)


@functools.lru_cache(64)
def _replicas(sharding: Sharding, index: int, size: int) -> tuple[int, int]:
    """Return the first rank with the same shard as this one, and the next in their ring."""
    if sharding.axes and math.prod(sharding.mesh) != size:  # it is sharded over other ranks, as FSDP's weights may be
        return index, index
    ranks = np.arange(size).reshape(sharding.mesh or size)
    place = np.unravel_index(index, ranks.shape)
    ring = ranks[tuple(at if axis in sharding.axes else slice(None) for axis, at in enumerate(place))].ravel().tolist()
    return ring[0], ring[(ring.index(index) + 1) % len(ring)]


@functools.lru_cache(4096)
def _factors(number: int, own: int, following: int) -> list[int]:
    def w(rank: int, word: int) -> int:
        return checksums.hash64(f"{number} {rank} {word}".encode()) >> (64 - FACTOR_BITS if word else 0)

    return [w(own, word) - w(following, word) for word in range(CHECKSUM_WORDS)]


def _differences(details: dict[int, list[Any]]) -> Iterator[tuple[int, int, list[int]]]:
    """Yield a tensor's number, the first rank with one of its shards, and the ranks whose copy of that differs."""
    first: dict[tuple[int, int], tuple[int, Any]] = {}
    differing: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for rank, entries in details.items():
        for number, shard, value in entries:
            _, other = first.setdefault((number, shard), (rank, value))
            if type(value) is type(other) is list:
                is_equal = not any(abs(a - b) > 1 for a, b in zip(value, other))
            else:
                is_equal = value == other
            if not is_equal:
                differing[number, shard].append(rank)
    for key in sorted(differing, key=lambda key: (key[0] < 0, key)):
        yield key[0], first[key][0], differing[key]
