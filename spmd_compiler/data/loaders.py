"""`distribute_loader`, and the iterable that it returns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler import package
from spmd_compiler.data import batches
from spmd_compiler.data.deliveries import MeshPass
from spmd_compiler.data.loading import Loading, Source, length_of
from spmd_compiler.data.splits import Split, failing_together, find_split
from spmd_compiler.eager.structures import tensors_in
from spmd_compiler.errors import SpmdError
from spmd_compiler.runtime.checks.signatures import Signature, require_same


def distribute_loader(
    loader: Iterable[Any] | None,
    dim: int | Sequence[int],
    mesh: DeviceMesh | Sequence[int] | int | None = None,
    *,
    device: torch.device | str | None = None,
    prefetch: bool = True,
    timeout: float | timedelta | None = None,
) -> DistributedLoader:
    """Yield on every rank the batches that the mesh's first rank loads. Every rank must call it, and run the loop.

    Tensors of the sample's extent become DTensors. All else in a batch reaches every rank as it is.

    Args:
        loader: Any iterable of batches, which may be nested. The other ranks never iterate theirs, and may pass None.
        dim: For each mesh axis, the dimension of the batch's largest tensor that it splits.
        mesh: A `DeviceMesh` or its shape. By default, all ranks on one axis.
        device: Where the tensors go. By default the mesh's device, or else the rank's GPU if there is one.
        prefetch: Load and send the next batch before the loop asks for it. Turn it off if a step changes what the
            loader yields next.
        timeout: The seconds to wait for a batch.

    Returns:
        An iterable with the loader's length and attributes. In a lone process, it yields the loader's own batches.

    Example:
        >>> for batch in spmd_compiler.distribute_loader(DataLoader(scans, shuffle=True), -1):
        ...     criterion(model(batch["image"]), batch["label"]).backward()
    """
    return DistributedLoader(loader, find_split("distribute_loader", dim, mesh, device, timeout), prefetch)


class DistributedLoader:
    """What `distribute_loader` returns. It passes other attributes on to the loader."""

    __slots__ = ("_has_own_length", "_length", "_loader", "_number", "_source", "_split")

    def __init__(self, loader: Any, split: Split, prefetch: bool) -> None:
        with failing_together(checker := split.checker, "call distribute_loader", split.timeout):
            is_first = checker is None or checker.peers.index == 0
            if is_first and not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
                raise SpmdError(
                    f"distribute_loader at {package.current_line()} takes an iterable of batches on the mesh's first "
                    f"rank, not a {type(loader).__name__}."
                )
            if isinstance(loader, DistributedLoader):
                raise SpmdError(f"The loader at {package.current_line()} is distributed already. Do that once.")
            self._loader, self._split, self._source, own = loader, split, Source(loader, prefetch), length_of(loader)
        signature: Signature = {"call": "distribute_loader", "dim": split.dims, "share": share_of(loader)}
        signature |= {"length": own, "is_first": is_first}
        self._length = checker.exchange(signature, _first_ranks_length, split.timeout) if checker else own
        self._number = checker.checks if checker else 0
        self._has_own_length = loader is not None and own == self._length

    def __iter__(self) -> Iterator[Any]:
        if self._split.mesh is None:
            return _LonePass(self._source, self._split)
        started = MeshPass(self._source, self._split, self._number)
        self._length = started.length
        return started

    def __len__(self) -> int:
        if (length := length_of(self._loader) if self._has_own_length else self._length) is None:
            raise TypeError("The loader has no len().")
        return length

    def __bool__(self) -> bool:
        return self._length != 0

    def set_epoch(self, epoch: int) -> None:
        """Call the loader's `set_epoch`, or else that of its samplers and its dataset."""
        loaders = [self._loader] if hasattr(self._loader, "set_epoch") else _parts_of(self._loader)
        for each in {id(each): each for each in loaders if hasattr(each, "set_epoch")}.values():
            each.set_epoch(epoch)

    def __getattr__(self, name: str) -> Any:
        if hasattr(type(self), name) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value) if hasattr(type(self), name) else setattr(self._loader, name, value)


def _parts_of(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)
    return [*samplers, getattr(loader, "dataset", None)]


def share_of(loader: Any) -> str | None:
    """Say which share of the samples a loader yields, if a DistributedSampler or Accelerate deals them out."""
    for each in _parts_of(loader):
        for index, count in (("rank", "num_replicas"), ("process_index", "num_processes")):
            if isinstance(getattr(each, index, None), int) and isinstance(getattr(each, count, None), int):
                return f"share {getattr(each, index)} of {getattr(each, count)}"
    return None


def _first_ranks_length(signatures: dict[int, Signature]) -> int | None:
    require_same(signatures, "dim", "Ranks pass different dim", "Give every rank the same.")
    require_same(
        {rank: each for rank, each in signatures.items() if each["share"]} or signatures,
        "share",
        "The ranks' loaders have different samples, but only the first rank's would be loaded",
        "Drop the DistributedSampler, or give it the number of the rank's data-parallel group. With Accelerate, do not "
        "prepare the loader.",
    )
    return next(each["length"] for each in signatures.values() if each["is_first"])


class _LonePass(Iterator[Any]):
    def __init__(self, source: Source, split: Split) -> None:
        self.loading, self.split = Loading(source), split

    def __len__(self) -> int:
        return len(self.loading.source.loader)

    def __next__(self) -> Any:
        tensors = tensors_in(batch := self.loading.next())
        batches.dims_in([x.shape for x in tensors], self.split)  # it refuses what ranks would
        if all(x.device.type == self.split.device.type for x in tensors):
            return batch
        packed = batches.pack(batch)
        return batches.unpack(packed.rest, [x.to(self.split.device, copy=True) for x in packed.tensors])
