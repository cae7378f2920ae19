"""One pass over a loader on a mesh: the first rank loads each batch, and sends every other rank its part.

Before they hand out batch k, the ranks start the messages of batch k + 1, which travel while the step runs. No thread
is involved, so a dataset runs where it would in one process.
"""

import contextlib
import itertools
import pickle
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from spmd_compiler import package
from spmd_compiler.data import batches, generators
from spmd_compiler.data.loading import Loading, Source, length_of
from spmd_compiler.data.splits import Split
from spmd_compiler.errors import SpmdError
from spmd_compiler.local.memory_order import dim_order, inverse, permuted
from spmd_compiler.runtime import metrics, profiling
from spmd_compiler.runtime.world import join_world
from spmd_compiler.sharding.chunk_layouts import NO_DIM, chunk_slices


class _Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]  # of the dimensions in memory
    dims: tuple[int, ...]  # that the mesh's axes split
    requires_grad: bool


class _Header(NamedTuple):
    """What the first rank tells the others, each time that it has turned to the loader."""

    kind: Literal["start", "batch", "end", "error"]
    draws: generators.Draws
    content: Any = None  # the length, all of a batch but its tensors, or an error and its traceback
    specs: Sequence[_Spec] = ()


class _Outgoing(NamedTuple):
    header: _Header
    parts: Sequence[Sequence[torch.Tensor]] = ()  # by tensor and then by rank, with dimensions in the order of memory
    error: Exception | None = None


class _Delivery(NamedTuple):
    header: _Header
    parts: list[torch.Tensor]  # this rank's
    ticket: int
    error: Exception | None = None  # the loader's own, on the first rank


class MeshPass(Iterator[Any]):
    """`number` tells the ranks' loaders apart. `length` is the first rank's, as this pass began."""

    def __init__(self, source: Source, split: Split, number: int) -> None:
        assert split.checker and split.mesh is not None
        self.source, self.split, self.number = source, split, number
        self.checker, self.channel = split.checker, join_world().channel_of(split.checker)
        self.is_first, self.mesh_shape = self.channel.index == 0, split.mesh.shape
        self.coordinates = list(itertools.product(*map(range, self.mesh_shape)))
        self.loading: Loading | None = None
        self.pending: _Delivery | None = None
        self.has_ended, self.before_step = False, generators.States()
        self.length = self._take(self._deliver("the start", self._start() if self.is_first else None))

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("The loader has no len().")
        return self.length

    @torch.compiler.disable
    def __next__(self) -> Any:
        if self.has_ended:
            raise StopIteration
        if self.before_step:
            self.source.note_step(self.before_step)
        delivery, self.pending = self.pending or self._deliver("the next batch", self._load()), None
        batch = self._take(delivery)
        self.pending = self._deliver("the next batch", self._load() if self._may_read_ahead else None)
        self.before_step = generators.states() if self.is_first else {}
        metrics.note_mesh(self.checker)
        return batch

    # On the first rank

    @property
    def _may_read_ahead(self) -> bool:
        return self.loading is not None and self.loading.may_read_ahead

    def _start(self) -> _Outgoing:
        before = generators.states()
        try:
            self.loading = Loading(self.source)
        except Exception as error:
            return _failure(error, generators.draws_since(before))
        return _Outgoing(_Header("start", generators.draws_since(before), length_of(self.source.loader)))

    def _load(self) -> _Outgoing | None:
        if self.loading is None:
            return None
        with profiling.named("loading a batch"):
            batch, error, draws = self.loading.read()
            if isinstance(error, StopIteration):
                return _Outgoing(_Header("end", draws))
            try:
                return _failure(error, draws) if error else self._cut_batch(batch, draws)
            except Exception as refusal:
                return _failure(refusal, draws)

    def _cut_batch(self, batch: Any, draws: generators.Draws) -> _Outgoing:
        rest, tensors, arrays = batches.pack(batch)
        if any(isinstance(x, DTensor) for x in tensors):
            raise SpmdError(f"The batch at {package.current_line()} has a DTensor. Let the loader yield whole tensors.")
        for array in arrays:
            warnings.warn(
                f"The batch at {package.current_line()} has a NumPy array of shape {array.shape}, which is sent whole "
                "to every rank. Make it a tensor to have it split.",
                stacklevel=2,
            )
        dims = batches.dims_in([x.shape for x in tensors], self.split)
        specs = [_Spec(tuple(x.shape), x.dtype, dim_order(x), own, x.requires_grad) for x, own in zip(tensors, dims)]
        return _Outgoing(_Header("batch", draws, rest, specs), list(map(self._cut, tensors, specs)))

    def _cut(self, x: torch.Tensor, spec: _Spec) -> list[torch.Tensor]:
        """Return each rank's part. They are copies, since a loader may refill its buffers."""

        def copy(coordinate: tuple[int, ...]) -> torch.Tensor:
            part = x.detach()[chunk_slices(spec.shape, spec.dims, self.mesh_shape, coordinate)]
            return self._buffer(spec, coordinate).copy_(permuted(part, spec.order))

        if set(spec.dims) == {NO_DIM}:  # the first rank's own copy may be written while the other is being sent
            return [copy(self.coordinates[0]), *[copy(self.coordinates[-1])] * (len(self.coordinates) - 1)]
        return list(map(copy, self.coordinates))

    def _send(self, outgoing: _Outgoing, message: bytes) -> _Delivery:
        data, others = torch.frombuffer(bytearray(message), dtype=torch.uint8), range(1, len(self.coordinates))
        sends = [(peer, data) for peer in others] + [(peer, x[peer]) for peer in others for x in outgoing.parts]
        return _Delivery(outgoing.header, [x[0] for x in outgoing.parts], self.channel.post(sends), outgoing.error)

    # On every rank

    def _buffer(self, spec: _Spec, coordinate: tuple[int, ...]) -> torch.Tensor:
        sizes = [each.stop - each.start for each in chunk_slices(spec.shape, spec.dims, self.mesh_shape, coordinate)]
        pins = self.split.device.type == "cuda" and coordinate == self.coordinates[self.channel.index]
        return torch.empty([sizes[dim] for dim in spec.order], dtype=spec.dtype, device="cpu", pin_memory=pins)

    def _deliver(self, what: str, outgoing: _Outgoing | None) -> _Delivery | None:
        """Tell all ranks what the first has to send, if anything, and start the messages."""
        message = pickle.dumps(outgoing.header) if outgoing else b""
        signature = {"call": f"{what} of distribute_loader", "program": self.number}
        size = int(self.checker.check(signature, self.split.timeout, shared=str(len(message)).encode()).shared)
        self.checker.sequence.restart(signature)
        if not size:
            return None
        with profiling.named("sending a batch"), self.channel.transferring(self.split.timeout):
            return self._send(outgoing, message) if outgoing else self._receive(size)

    def _receive(self, size: int) -> _Delivery:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.channel.wait(self.channel.post(receives=[(0, data)]), self.split.timeout)
        header = pickle.loads(data.numpy().tobytes())
        parts = [self._buffer(spec, self.coordinates[self.channel.index]) for spec in header.specs]
        return _Delivery(header, parts, self.channel.post(receives=[(0, x) for x in parts]))

    def _take(self, delivery: _Delivery | None) -> Any:
        """Wait for a delivery, and do what the loader did: draw its numbers, and return, end or raise."""
        assert delivery
        with profiling.named("wait for a batch"), self.channel.transferring(self.split.timeout):
            self.channel.wait(delivery.ticket, self.split.timeout)
        kind, draws, content, specs = delivery.header
        generators.repeat(draws)
        if kind == "start":
            return content
        if self.loading:
            self.loading.note_taken()
        if kind == "end":
            self.has_ended = True
            raise StopIteration
        if kind == "error":
            raise delivery.error or _unpickled(self.checker.peers.members[0], *content)
        return batches.unpack(content, list(map(self._finish, delivery.parts, specs)))

    def _finish(self, part: torch.Tensor, spec: _Spec) -> torch.Tensor:
        x = permuted(part.to(self.split.device, non_blocking=True), inverse(spec.order)).detach()
        if set(spec.dims) != {NO_DIM}:
            x = self.split.as_dtensor(x, spec.dims, spec.shape, spec.order)
        return x.requires_grad_() if spec.requires_grad else x


def _failure(error: Exception, draws: generators.Draws) -> _Outgoing:
    data = b""
    with contextlib.suppress(Exception):
        data = pickle.dumps(error)
    return _Outgoing(_Header("error", draws, (data, "".join(traceback.format_exception(error)))), error=error)


def _unpickled(rank: int, data: bytes, trace: str) -> BaseException:
    """Rebuild the loader's error with its own class, so that the same `except` catches it on every rank."""
    cause = SpmdError(f"The loader has failed on rank {rank}:\n{trace}")
    with contextlib.suppress(Exception):
        error = pickle.loads(data)
        error.__cause__ = cause
        return error
    return cause
