"""Follows the tensors that are alive between the graphs and ops of a dry run.

Python and autograd free them just when they would on a rank. They have global shapes, so each counts by its layout.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from spmd_compiler import ir
from spmd_compiler.cost.timing import local_bytes
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.sharding.placements import Layout
from spmd_compiler.torch_private import tracing


class Bytes(NamedTuple):
    """A size on a rank and on a single device. Indexing by `on_one_device` picks one."""

    rank: int = 0
    one_device: int = 0

    @classmethod
    def total(cls, sizes: Iterable["Bytes"]) -> "Bytes":
        return cls(*map(sum, zip(*sizes)))

    def plus(self, other: "Bytes") -> "Bytes":
        return Bytes(self.rank + other.rank, self.one_device + other.one_device)

    def minus(self, other: "Bytes") -> "Bytes":
        return Bytes(self.rank - other.rank, self.one_device - other.one_device)


def has_memory(x: Any) -> bool:
    is_plain = isinstance(x, torch.Tensor) and not isinstance(x, Sharded) and not torch.nn.parameter.is_lazy(x)
    return is_plain and x.layout is torch.strided and not x.is_meta


class LiveTensors:
    def __init__(self) -> None:
        self._total = Bytes()
        self._held: dict[int, tuple[weakref.ref[Any], Bytes]] = {}  # by the id of a storage or of another owner
        self._keys: dict[int, int] = {}  # by the id of the weak reference
        self._freed: list[weakref.ref[Any]] = []  # a callback in Python could run at any time, even under Dynamo

    @property
    def total(self) -> Bytes:
        self._settle()
        return self._total

    def _settle(self) -> None:
        while self._freed:
            self._total = self._total.minus(self._held.pop(self._keys.pop(id(self._freed.pop())))[1])

    def size_of(self, x: Any) -> Bytes | None:
        """Return what is counted for a tensor's storage, if that is counted."""
        self._settle()
        entry = self._held.get(tracing.storage_id(x)) if has_memory(x) else None
        return entry and entry[1]

    def _is_new(self, x: Any) -> bool:
        return has_memory(x) and x.numel() > 0 and self.size_of(x) is None

    def count(self, x: Any, layout: Layout = (), is_view: bool = False) -> None:
        """Count a tensor's storage from now on, unless it is counted already. On a rank, a view takes nothing."""
        if self._is_new(x):
            self._add_storage(x, local_bytes(ir.type_of(x), layout) / x.nbytes, is_view)

    def count_results(self, operands: Sequence[Any], results: Sequence[Any]) -> bool:
        """Count the new results of an op on plain tensors, and return whether there are any.

        Only our own code runs such an op on a shard, to copy it. The result is then a shard too.
        """
        given = {tracing.storage_id(x): self.size_of(x) for x in operands if has_memory(x)}
        share = min((size.rank / size.one_device for size in given.values() if size and size.one_device), default=1)
        new = {tracing.storage_id(x): x for x in results if self._is_new(x) and tracing.storage_id(x) not in given}
        for x in new.values():
            self._add_storage(x, share)
        return bool(new)

    def _add_storage(self, x: torch.Tensor, share: float, is_view: bool = False) -> None:
        size = 0 if is_view else x.untyped_storage().nbytes()
        self._add(tracing.storage_id(x), x.untyped_storage(), Bytes(round(size * share), size))

    def count_while(self, owner: object, size: Bytes) -> None:
        """Count memory that no tensor of the dry run stands for, as long as `owner` lives."""
        self._settle()
        self._add(id(owner), owner, size)

    def _add(self, key: int, owner: object, size: Bytes) -> None:
        reference = weakref.ref(owner, self._freed.append)
        self._held[key], self._keys[id(reference)], self._total = (reference, size), key, self._total.plus(size)
