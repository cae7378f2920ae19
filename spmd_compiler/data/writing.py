"""`write_shards`: write a sharded tensor into an array, so that whoever holds the array finds all of it there.

If all ranks see one array, each writes its own part, in rounds that keep two writers out of one chunk. Otherwise the
parts travel, one at a time, to one rank for each array that there is.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from spmd_compiler import package
from spmd_compiler.data.regions import Region
from spmd_compiler.data.splits import checker_for, failing_together
from spmd_compiler.data.targets import Access, Target, open_target
from spmd_compiler.eager.tensor_types import plain
from spmd_compiler.errors import SpmdError
from spmd_compiler.options.parse import parse_options
from spmd_compiler.runtime import dtensors, profiling
from spmd_compiler.runtime.checks.calls import check_operands
from spmd_compiler.runtime.checks.checker import RankChecker
from spmd_compiler.runtime.checks.peers import default_timeout
from spmd_compiler.runtime.checks.signatures import Signature, name_ranks, require_same
from spmd_compiler.runtime.world import join_world
from spmd_compiler.sharding.chunk_layouts import chunk_slices, distinct_chunks


@torch.compiler.disable
def write_shards(
    target: Any,
    tensor: torch.Tensor,
    *,
    at: Any = (),
    mesh: DeviceMesh | None = None,
    timeout: float | timedelta | None = None,
) -> None:
    """Do `target[at] = tensor` without gathering the tensor. Every rank must call it, and it returns when all have.

    Args:
        target: An array with the tensor's shape and dtype: a NumPy memmap, one of zarr, h5py or xarray, or a tensor.
            A rank that has not opened it passes None.
        tensor: A DTensor, or a plain tensor that is the same on all ranks.
        at: Integers and slices that select a region of the target, such as one time step.
        mesh: The ranks that call with a plain tensor. By default, all.
        timeout: The seconds to wait for a rank that is still writing.

    Example:
        >>> spmd_compiler.write_shards(zarr.open_array("forecast.zarr", mode="r+"), model(state)[0], at=step)
    """
    checker = checker_for(tensor.device_mesh if isinstance(tensor, DTensor) else mesh)
    with failing_together(checker, "call write_shards", None):
        seconds = parse_options({"mesh": mesh, "timeout": timeout}).timeout
        if not isinstance(tensor, torch.Tensor):
            raise SpmdError(
                f"write_shards at {package.current_line()} takes the target and then a tensor, not a "
                f"{type(tensor).__name__}. Check the order of the arguments."
            )
        own = None if target is None and checker else open_target(target, at, tensor)
    with profiling.named("write_shards"), torch.no_grad():
        if checker:
            _Write(checker, own, tensor, seconds).run()
        elif own:
            own.write(chunk_slices(tensor.shape, (), (), ()), plain(tensor))


class _Write:
    def __init__(self, checker: RankChecker, target: Target | None, x: torch.Tensor, timeout: float | None) -> None:
        self.checker, self.target, self.timeout = checker, target, timeout
        self.index, self.described = checker.peers.index, f"{x.dtype} {tuple(x.shape)}"
        if isinstance(x, DTensor):
            self.local, dims = dtensors.take_apart(x.detach())  # type: ignore[arg-type]
            self.parts = distinct_chunks(x.shape, dims, x.device_mesh.shape)
            self.described += f" split along {dims}"
        else:
            self.local, self.parts = plain(x), distinct_chunks(x.shape, (), ())
            check_operands(checker, [self.local], with_shards=True, may_be_alone=False, timeout=timeout)

    def run(self) -> None:
        signature: Signature = {"call": "write_shards", "tensor": self.described, "index": self.index}
        if target := self.target:
            signature |= {"at": str(target.region.index), "access": target.storage.access, "name": target.storage.name}
        self.checker.check({"call": "write_shards"}, self.timeout, waits=True)  # what a GPU has yet to show
        writers = self.checker.exchange(signature, _choose_writers, self.timeout)
        with self._excluding_other_meshes(writers):
            if writers is None:
                assert target
                self._write_own_parts(target)
                if target.storage.access is Access.UNKNOWN and not self._sees_all_parts(target):
                    writers = range(len(self.checker.peers.members))
            if writers is not None:
                self._send_parts_to(writers)

    def _write_own_parts(self, target: Target) -> None:
        if target.storage.access is Access.UNKNOWN:
            rounds = [[index] for index in self.parts]
        else:
            rounds = _rounds({at: target.region.part(part) for at, part in self.parts.items()}, target.storage.chunks)
        for writers in rounds:
            with self._step():
                if self.index in writers:
                    target.write(self.parts[self.index], self.local)

    def _send_parts_to(self, writers: Sequence[int]) -> None:
        channel = join_world().channel_of(self.checker)
        for owner, slices in self.parts.items():
            part = self.local
            with channel.transferring(self.timeout):
                if owner == self.index:
                    sent = part.resolve_conj().resolve_neg().cpu().contiguous()
                    channel.wait(channel.post([(each, sent) for each in writers if each != owner]), self.timeout)
                elif self.index in writers:
                    part = torch.empty([each.stop - each.start for each in slices], dtype=part.dtype, device="cpu")
                    channel.wait(channel.post(receives=[(owner, part)]), self.timeout)
            with self._step():
                if self.target and self.index in writers:
                    self.target.write(slices, part)

    def _sees_all_parts(self, target: Target) -> bool:
        """Tell whether every rank's target shows the others' writes, going by each part's extremes.

        Those cannot both be there already in a target that started out constant, unless the whole part is.
        """
        if len(self.checker.peers.members) == 1 or not hasattr(target.array, "__getitem__"):
            return True
        own = []
        if slices := self.parts.get(self.index):
            values = self.local.numpy(force=True)
            for flat in {0, values.size - 1, int(values.real.argmin()), int(values.real.argmax())}:
                place = np.unravel_index(flat, values.shape)
                own.append(([int(at + each.start) for at, each in zip(place, slices)], values[place].tobytes().hex()))
        signature = {"call": "write_shards", "probes": own}
        probes = self.checker.exchange(signature, lambda ranks: [x for r in ranks.values() for x in r["probes"]])
        with failing_together(self.checker, "call write_shards", self.timeout):
            found = (target.array[target.region.part([slice(i, i + 1) for i in place]).index] for place, _ in probes)
            misses = any(np.asarray(x).tobytes().hex() != value for x, (_, value) in zip(found, probes))
        return not self.checker.check({"call": "write_shards"}, self.timeout, flags=[misses]).flags[0]

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        with failing_together(self.checker, "call write_shards", self.timeout):
            yield
        self.checker.check({"call": "write_shards"}, self.timeout)

    @contextlib.contextmanager
    def _excluding_other_meshes(self, writers: Sequence[int] | None) -> Iterator[None]:
        """Hold a lock on the array if a data-parallel group, with another region, may write into one of our chunks."""
        world, target = join_world(), self.target
        if len(self.checker.peers.members) == world.group.size():
            yield
            return
        store, own = world.checker_of(None).peers.store, str(self.checker.peers.rank)
        locks = target and self.index == (writers or [0])[0] and _may_share_chunks(target)
        key = f"writing/{target.storage.place}" if target and locks else None
        try:
            with self._step():
                deadline = time.monotonic() + (self.timeout or default_timeout())
                while key and (holder := store.compare_set(key, "", own).decode()) != own:
                    if time.monotonic() > deadline:
                        raise SpmdError(f"Timed out: the mesh of rank {holder} is still writing to this target.")
                    time.sleep(0.01)
            yield
        finally:
            if key:
                store.compare_set(key, own, "")


def _may_share_chunks(target: Target) -> bool:
    if 0 in target.region.shape or not target.storage.chunks:
        return target.storage.access is Access.UNKNOWN
    sides = zip(target.region.indices, target.region.bounds, target.storage.chunks, target.array.shape)
    return any(
        first % chunk or ((last + 1) % chunk and last + 1 < size) or (chunk > 1 and getattr(index, "step", 1) > 1)
        for index, (first, last), chunk, size in sides
    )


def _choose_writers(signatures: dict[int, Signature]) -> list[int] | None:
    """Return the ranks that must write the whole tensor, or None if each can write its own part."""
    require_same(signatures, "tensor", "Ranks write different tensors", "Give every rank the same.")
    holders = {rank: signature for rank, signature in signatures.items() if "access" in signature}
    if not holders:
        raise SpmdError("Every rank passed None as the target of write_shards. Open it on one rank at least.")
    require_same(holders, "at", "Ranks write to different regions", "Give every rank the same `at`.")
    sharers: dict[Any, list[int]] = {}
    for rank, each in holders.items():
        storage = rank if each["access"] == Access.PRIVATE else (each["access"], each["name"])
        sharers.setdefault(storage, []).append(rank)
    for ranks in sharers.values():
        if len(ranks) > 1 and holders[ranks[0]]["access"] == Access.EXCLUSIVE:
            raise SpmdError(
                f"The file {holders[ranks[0]]['name']} is open for writing on {name_ranks(ranks)}, but its format "
                "allows one process. Open it on one rank, and pass None on the others. Nothing was written."
            )
        if len(ranks) == len(signatures) > 1:
            return None
    firsts = {ranks[0] for ranks in sharers.values()}
    return [each["index"] for rank, each in holders.items() if rank in firsts or each["access"] == Access.UNKNOWN]


def _rounds(parts: dict[int, Region], chunks: Sequence[int]) -> list[list[int]]:
    """Sort the parts into few rounds, in none of which two touch the same chunk.

    The parts form a grid. Along each dimension, spans that share a chunk get different colours.
    """
    colours: dict[int, tuple[int, ...]] = dict.fromkeys(parts, ())
    for dim, size in enumerate(chunks):
        last_chunks: list[int] = []  # by colour
        by_span = {}
        for first, last in sorted({part.bounds[dim] for part in parts.values()}):
            colour = next((at for at, end in enumerate(last_chunks) if end < first // size), len(last_chunks))
            last_chunks[colour : colour + 1], by_span[first, last] = [last // size], colour
        colours = {index: (*colours[index], by_span[part.bounds[dim]]) for index, part in parts.items()}
    return [[index for index in parts if colours[index] == colour] for colour in sorted(set(colours.values()))]
