"""`distribute_loader`: the mesh's first rank loads each batch, and sends every other rank its part.

To hand out batch k, the ranks first start the messages of batch k + 1, which travel while the step runs. No thread is
involved, so a dataset runs where it would in one process.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from spmd_compiler import package
from spmd_compiler.data import batches, generators
from spmd_compiler.data.splits import Split, failing_together, find_split
from spmd_compiler.eager.structures import Walk
from spmd_compiler.errors import SpmdError
from spmd_compiler.local.memory_order import dim_order, inverse, permuted
from spmd_compiler.runtime import profiling
from spmd_compiler.runtime.checks.signatures import Signature, require_same
from spmd_compiler.runtime.world import join_world
from spmd_compiler.sharding.chunk_layouts import NO_DIM, chunk_slices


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

    __slots__ = ("_ahead", "_endless_pass", "_facts", "_has_own_length", "_loader", "_split")

    def __init__(self, loader: Any, split: Split, prefetch: bool) -> None:
        self._loader, self._split, self._ahead = loader, split, _Prefetching(prefetch and split.mesh is not None)
        self._endless_pass: Iterator[Any] | None = None
        with failing_together(checker := split.checker, "call distribute_loader", split.timeout):
            is_first = checker is None or checker.peers.rank == checker.peers.members[0]
            if is_first and not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
                raise SpmdError(
                    f"distribute_loader at {package.current_line()} takes an iterable of batches on the mesh's first "
                    f"rank, not a {type(loader).__name__}."
                )
            if isinstance(loader, DistributedLoader):
                raise SpmdError(f"The loader at {package.current_line()} is distributed already. Do that once.")
            own: Signature = {"call": "distribute_loader", "dim": str(split.dims), "share": _share_of(loader)}
            own |= {"length": length_of(loader), "is_iterator": isinstance(loader, Iterator), "is_first": is_first}
        self._facts = checker.exchange(own, _first_ranks_facts, split.timeout) if checker else own
        self._facts["number"] = checker.checks if checker else 0  # it tells two loaders apart
        self._has_own_length = loader is not None and own["length"] == self._facts["length"]
        self._ahead.is_wanted &= not hasattr(loader, "state_dict")  # a checkpoint of it would skip a batch

    def __iter__(self) -> Iterator[Any]:
        batches_of_pass = self._endless_pass or (_Pass if self._split.mesh else _LonePass)(self)
        if self._facts["is_iterator"]:  # it goes on after a `break`, with the batch that was sent ahead
            self._endless_pass = batches_of_pass
        return batches_of_pass

    def __len__(self) -> int:
        if (length := length_of(self._loader) if self._has_own_length else self._facts["length"]) is None:
            raise TypeError("The loader has no len().")
        return length

    def __bool__(self) -> bool:
        return self._facts["length"] != 0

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


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _parts_of(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)
    return [*samplers, getattr(loader, "dataset", None)]


def _share_of(loader: Any) -> str | None:
    """Say which share of the samples a loader yields, if a DistributedSampler or Accelerate deals them out."""
    for each in _parts_of(loader):
        for index, count in (("rank", "num_replicas"), ("process_index", "num_processes")):
            if isinstance(getattr(each, index, None), int) and isinstance(getattr(each, count, None), int):
                return f"share {getattr(each, index)} of {getattr(each, count)}"
    return None


def _first_ranks_facts(signatures: dict[int, Signature]) -> Signature:
    require_same(signatures, "dim", "Ranks pass different dim", "Give every rank the same.")
    require_same(
        {rank: each for rank, each in signatures.items() if each["share"]} or signatures,
        "share",
        "The ranks' loaders have different samples, but only the first rank's would be loaded",
        "Drop the DistributedSampler, or give it the number of the rank's data-parallel group. With Accelerate, do not "
        "prepare the loader.",
    )
    return next(each for each in signatures.values() if each["is_first"])


@dataclass
class _Prefetching:
    """Decides, on the first rank, whether to load ahead.

    That moves the loader's random draws in front of the step's. So it waits until a step has shown that the two do not
    draw from the same generator.
    """

    is_wanted: bool
    loader_draws: set[str] = field(default_factory=set)
    step_draws: set[str] | None = None

    @property
    def is_safe(self) -> bool:
        shared = self.loader_draws if self.step_draws is None else self.loader_draws & self.step_draws
        return self.is_wanted and not shared


class _Loading:
    """One pass over the user's loader, in the process that loads."""

    def __init__(self, loader: Any) -> None:
        self.batches, self.length, self.count = iter(loader), length_of(loader), 0
        self.promised = None if self.batches is loader else self.length  # an iterator may be partly used

    def next(self) -> Any:
        self.count += 1
        try:
            return next(self.batches)
        except StopIteration:
            length, self.promised = self.promised, None
            if length is not None and self.count <= length:
                raise SpmdError(
                    f"The loader at {package.current_line()} has ended after {self.count - 1} batches, but its len() "
                    f"is {length}. If no data is missing, correct or remove that `__len__`."
                ) from None
            raise


def _dims_in(shapes: Sequence[batches.Shape], split: Split) -> list[tuple[int, ...]]:
    if not any(shapes):
        raise SpmdError(
            f"The batch at {package.current_line()} has no tensor to split. Let the loader yield tensors: "
            "torch.from_numpy converts an array."
        )
    main = batches.main_shape(shapes)
    dims = split.dims_of(main, "the batch's largest tensor")
    return [batches.dims_to_split(shape, main, dims) for shape in shapes]


class _LonePass(Iterator[Any]):
    def __init__(self, owner: DistributedLoader) -> None:
        self.split, self.loading = owner._split, _Loading(owner._loader)

    def __next__(self) -> Any:
        batch, tensors = self.loading.next(), list[torch.Tensor]()
        Walk(lambda x: tensors.append(x) or x)(batch)  # type: ignore[func-returns-value]
        if tensors:
            _dims_in([x.shape for x in tensors], self.split)
        if all(x.device.type == self.split.device.type for x in tensors):
            return batch
        packed = batches.pack(batch)
        return batches.unpack(packed.rest, [x.to(self.split.device, copy=True) for x in packed.tensors])


class _Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]  # of the dimensions in memory
    dims: tuple[int, ...]  # that the mesh's axes split
    requires_grad: bool


class _Header(NamedTuple):
    """What the first rank tells the others, each time that it has turned to the loader."""

    kind: Literal["start", "batch", "end", "error", "later"]
    content: Any = None  # the length, all of a batch but its tensors, or an error and its traceback
    specs: Sequence[_Spec] = ()
    draws: generators.Draws | None = None


class _Delivery(NamedTuple):
    header: _Header
    parts: list[torch.Tensor]  # this rank's, with their dimensions in the order of memory
    ticket: int
    error: BaseException | None  # the loader's own, on the first rank


class _Pass(Iterator[Any]):
    """One pass on one rank. It is no generator, so that it can go on after an error, as a DataLoader's can."""

    def __init__(self, owner: DistributedLoader) -> None:
        self.split, self.ahead, self.number = owner._split, owner._ahead, owner._facts["number"]
        checker, mesh = self.split.checker, self.split.mesh
        assert checker and mesh is not None
        self.checker, self.channel = checker, join_world().channel_of(checker)
        self.is_first = self.channel.index == 0
        self.coordinates = list(itertools.product(*map(range, mesh.shape)))
        self.pending: _Delivery | None = None
        self.has_ended, self.before_step = False, generators.States()

        def start() -> tuple[_Header, list[list[torch.Tensor]]]:
            self.loading = _Loading(owner._loader)
            return _Header("start", self.loading.length), []

        owner._facts["length"] = self._take(self._fetch("the start", start))

    @torch.compiler.disable
    def __next__(self) -> Any:
        if self.has_ended:
            raise StopIteration
        if self.before_step:
            self.ahead.step_draws = {*(self.ahead.step_draws or ()), *generators.draws_since(self.before_step)}
        delivery, self.pending = self.pending or self._fetch("the next batch", self._load), None
        batch = self._take(delivery)
        ahead = self._fetch("the next batch", lambda: self._load() if self.ahead.is_safe else (_Header("later"), []))
        self.pending = None if ahead.header.kind == "later" else ahead
        self.before_step = generators.states() if self.is_first else {}
        return batch

    def _load(self) -> tuple[_Header, list[list[torch.Tensor]]]:
        """Load a batch, and cut it into each rank's parts. They are copies, since a loader may refill its buffers."""
        try:
            rest, tensors, arrays = batches.pack(self.loading.next())
        except StopIteration:
            return _Header("end"), []
        if any(isinstance(x, DTensor) for x in tensors):
            raise SpmdError(f"The batch at {package.current_line()} has a DTensor. Let the loader yield whole tensors.")
        for array in arrays:
            warnings.warn(
                f"The batch at {package.current_line()} has a NumPy array of shape {array.shape}, which is sent whole "
                "to every rank. Make it a tensor to have it split.",
                stacklevel=2,
            )
        dims = _dims_in([x.shape for x in tensors], self.split)
        specs = [_Spec(tuple(x.shape), x.dtype, dim_order(x), own, x.requires_grad) for x, own in zip(tensors, dims)]
        by_tensor = [self._cut(x.detach(), spec) for x, spec in zip(tensors, specs)]
        return _Header("batch", rest, specs), [list(parts) for parts in zip(*by_tensor)]

    def _cut(self, x: torch.Tensor, spec: _Spec) -> list[torch.Tensor]:
        def copy(coordinate: tuple[int, ...]) -> torch.Tensor:
            return self._buffer(spec, coordinate).copy_(permuted(x[self._slices(spec, coordinate)], spec.order))

        if set(spec.dims) == {NO_DIM}:  # the first rank's own copy may be written while the other is being sent
            return [copy(self.coordinates[0]), *[copy(self.coordinates[-1])] * (len(self.coordinates) - 1)]
        return list(map(copy, self.coordinates))

    def _slices(self, spec: _Spec, coordinate: tuple[int, ...]) -> tuple[slice, ...]:
        return chunk_slices(spec.shape, spec.dims, [each + 1 for each in self.coordinates[-1]], coordinate)

    def _buffer(self, spec: _Spec, coordinate: tuple[int, ...]) -> torch.Tensor:
        sizes = [each.stop - each.start for each in self._slices(spec, coordinate)]
        pins = self.split.device.type == "cuda" and coordinate == self.coordinates[self.channel.index]
        return torch.empty([sizes[dim] for dim in spec.order], dtype=spec.dtype, device="cpu", pin_memory=pins)

    def _fetch(self, what: str, load: Callable[[], tuple[_Header, list[list[torch.Tensor]]]]) -> _Delivery:
        """Have the first rank call `load`, tell all ranks the outcome, and start to send the tensors."""
        header, parts, error, message = _Header("later"), list[list[torch.Tensor]](), None, b""
        if self.is_first:
            before = generators.states()
            try:
                with profiling.named("loading a batch"):
                    header, parts = load()
            except Exception as raised:
                error, header = raised, _Header("error", (_pickled(raised), traceback.format_exc()))
            header = header._replace(draws=generators.draws_since(before))
            generators.undo(header.draws or {})  # they count once the loop asks for this batch
            if what != "the start":
                self.ahead.loader_draws.update(header.draws or ())
            message = b"" if header.kind == "later" else pickle.dumps(header)
        signature = {"call": f"{what} of distribute_loader", "program": self.number}
        size = int(self.checker.check(signature, self.split.timeout, shared=str(len(message)).encode()).shared)
        self.checker.sequence.restart(signature)
        if not size:
            return _Delivery(header, [], 0, None)
        with profiling.named("sending a batch"), self.channel.transferring(self.split.timeout):
            return self._send(header, message, parts, error) if self.is_first else self._receive(size)

    def _send(self, header: _Header, message: bytes, parts: list[list[torch.Tensor]], error: Any) -> _Delivery:
        data, others = torch.frombuffer(bytearray(message), dtype=torch.uint8), range(1, len(self.coordinates))
        sends = [(peer, data) for peer in others] + [(peer, x) for peer in others if parts for x in parts[peer]]
        return _Delivery(header, parts[0] if parts else [], self.channel.post(sends), error)

    def _receive(self, size: int) -> _Delivery:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.channel.wait(self.channel.post(receives=[(0, data)]), self.split.timeout)
        header = pickle.loads(data.numpy().tobytes())
        parts = [self._buffer(spec, self.coordinates[self.channel.index]) for spec in header.specs]
        return _Delivery(header, parts, self.channel.post(receives=[(0, x) for x in parts]), None)

    def _take(self, delivery: _Delivery) -> Any:
        """Wait for a delivery, and do what the loader did: draw its numbers, and return, end or raise."""
        with profiling.named("wait for a batch"), self.channel.transferring(self.split.timeout):
            self.channel.wait(delivery.ticket, self.split.timeout)
        kind, content, specs, draws = delivery.header
        generators.repeat(draws or {})
        if kind == "end":
            self.has_ended = True
            raise StopIteration
        if kind == "error":
            raise delivery.error or _unpickled(self.checker.peers.members[0], *content)
        return content if kind == "start" else batches.unpack(content, list(map(self._finish, delivery.parts, specs)))

    def _finish(self, part: torch.Tensor, spec: _Spec) -> torch.Tensor:
        x = permuted(part.to(self.split.device, non_blocking=True), inverse(spec.order)).detach()
        if set(spec.dims) != {NO_DIM}:
            x = self.split.as_dtensor(x, spec.dims, spec.shape, spec.order)
        return x.requires_grad_() if spec.requires_grad else x


def _pickled(error: Exception) -> bytes:
    try:
        return pickle.dumps(error)
    except Exception:
        return b""


def _unpickled(rank: int, data: bytes, trace: str) -> BaseException:
    """Rebuild the loader's error with its own class, so that the same `except` catches it on every rank."""
    cause = SpmdError(f"The loader has failed on rank {rank}:\n{trace}")
    with contextlib.suppress(Exception):
        error = pickle.loads(data)
        error.__cause__ = cause
        return error
    return cause
