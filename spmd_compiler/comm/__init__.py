"""Hand plain tensors from one rank to the others, and collect them again.

Every rank of `mesh` (by default, every rank) makes the same call. `src` and `dst` count the mesh's ranks in
row-major order. A mistake on one rank raises `SpmdError` on all. Autograd does not follow these functions.
"""

import contextlib
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler.errors import SpmdError
from spmd_compiler.local.memory_order import dim_order
from spmd_compiler.local.rows import resized
from spmd_compiler.runtime import nccl
from spmd_compiler.runtime.checks.signatures import Signature, require_same
from spmd_compiler.runtime.world import is_distributed, join_world
from spmd_compiler.sharding.placements import chunk_bounds
from spmd_compiler.torch_private import distributed, point_to_point

__all__ = ["broadcast", "gather", "scatter"]

Tensor = torch.Tensor
Spec = dict[str, Any]  # describes a tensor in JSON's types: its shape, dtype, device and memory order


def broadcast(
    tensor: Tensor | None, *, src: int = 0, mesh: DeviceMesh | None = None, out: Tensor | None = None
) -> Tensor:
    """Return the source's tensor on every rank. The other ranks pass None. The source gets its own tensor back."""
    call = _Call("broadcast", mesh, tensor, out, src=src)
    spec = call.agree(_validate_broadcast)
    if tensor is not None:
        buffer = call.to_buffer(tensor, spec)
        call.transfer(sends=[(buffer, rank) for rank in call.others], root=src)
        return tensor if out is None else _fill(out, tensor)
    result = call.allocate(spec, spec["shape"]) if out is None else out
    call.receive(result, spec, call.peers.members[src], root=src)
    return result


def scatter(
    tensor: Tensor | None,
    *,
    dim: int,
    sizes: Sequence[int] | None = None,
    src: int = 0,
    mesh: DeviceMesh | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return this rank's part of the source's tensor, cut along `dim` into `sizes` or else as `torch.chunk` cuts.

    The other ranks pass None. The source's own part is a view of its tensor.
    """
    call = _Call("scatter", mesh, tensor, out, src=src, dim=dim, sizes=sizes)
    spec = call.agree(_validate_scatter)
    dim, sizes = spec["dim"], spec["sizes"]
    if tensor is not None:
        parts = dict(zip(call.peers.members, tensor.detach().split(list(sizes or ()), dim)))
        for rank in call.others:  # one at a time, so that only one part is ever staged
            call.transfer(sends=[(call.to_buffer(parts[rank], spec), rank)])
        return parts[call.peers.rank] if out is None else _fill(out, parts[call.peers.rank])
    size = spec["sizes"][call.peers.members.index(call.peers.rank)]
    result = call.allocate(spec, resized(spec["shape"], dim, size)) if out is None else out
    call.receive(result, spec, call.peers.members[src])
    return result


def gather(
    local: Tensor, *, dim: int, dst: int = 0, mesh: DeviceMesh | None = None, out: Tensor | None = None
) -> Tensor | None:
    """Join all ranks' parts along `dim`, on the destination. The other ranks get None."""
    call = _Call("gather", mesh, local, out, dst=dst, dim=dim)
    spec = call.agree(_validate_gather)
    if call.peers.rank != call.peers.members[dst]:
        call.transfer(sends=[(call.to_buffer(local, spec), call.peers.members[dst])])
        return None
    if out is None and not call.others:
        return local
    result = call.allocate(spec, spec["shape"]) if out is None else out
    for rank, part in zip(call.peers.members, result.detach().split(spec["sizes"], spec["dim"])):
        _fill(part, local) if rank == call.peers.rank else call.receive(part, spec, rank)
    return result


class _Call:
    def __init__(self, name: str, mesh: DeviceMesh | None, tensor: Any, out: Any, **arguments: Any) -> None:
        if not is_distributed():
            raise SpmdError(
                f"comm.{name} needs a process group. Launch with torchrun, or call init_process_group first."
            )
        if not (mesh is None or isinstance(mesh, DeviceMesh)):
            raise SpmdError(f"mesh={mesh!r} must be a DeviceMesh, or None for all ranks.")
        self.world = join_world()
        self.checker = self.world.checker_of(mesh)
        self.peers = self.checker.peers
        self.others = [rank for rank in self.peers.members if rank != self.peers.rank]
        self.group = mesh.get_group() if mesh is not None and mesh.ndim == 1 else self.world.group
        self.spans_group = dist.get_world_size(self.group) == len(self.peers.members)
        with self.checker.sharing_failure(f"call comm.{name}", None):
            numbers = {key: _integers(key, value) for key, value in arguments.items()}
            described = {"tensor": _describe(tensor), "out": _describe(out)}
        self.backends = distributed.backend_names(self.group)
        self.has_nccl = self.backends.get("cuda", "gloo") != "gloo" and torch.cuda.is_available()
        self.own_gpu = next((each.device for each in (out, tensor) if each is not None and each.is_cuda), None)
        self.gpus = nccl.candidate_gpus(self.own_gpu) if self.has_nccl else []
        self.device = self.buffer_device = torch.device(
            "cpu"
        )  # of the result and of what is sent, once the ranks have agreed
        self.signature = {
            "gpus": self.gpus,
            "call": f"comm.{name}",
            "index": self.peers.members.index(self.peers.rank),
            **numbers,
            **described,
        }

    def agree(self, validator: Callable[[dict[int, Signature]], Spec]) -> Spec:
        def with_gpus(signatures: dict[int, Signature]) -> Spec:
            spec = validator(dict(sorted(signatures.items(), key=lambda pair: pair[1]["index"])))
            on_nccl = self.has_nccl and (spec["device"] == "cuda" or "cpu" not in self.backends)
            return spec | {"gpu": nccl.choose_gpus(signatures) if on_nccl else None}

        spec = self.checker.exchange(self.signature, with_gpus)
        if spec["gpu"] is not None:
            nccl.request_launch_order()
            self.buffer_device = torch.device("cuda", self.gpus[spec["gpu"]][0])
            self.world.adopt_gpu(self.buffer_device)
            self.world.communicators.note_use(self.peers, self.buffer_device)
            self.device = self.buffer_device if spec["device"] == "cuda" else torch.device(spec["device"])
            if self.spans_group:
                with self.peers.communicating([self.group]):
                    self.world.communicators.start_communicator(self.group, self.buffer_device)
        else:
            self.device = self.own_gpu or torch.device(spec["device"])
            is_gloo = self.backends.get(self.device.type) == "gloo"  # which sends only from host memory
            self.buffer_device = torch.device("cpu") if is_gloo else self.device
        return spec

    def to_buffer(self, tensor: Tensor, spec: Spec) -> Tensor:
        return tensor.detach().resolve_conj().resolve_neg().permute(spec["order"]).contiguous().to(self.buffer_device)

    def allocate(self, spec: Spec, shape: Sequence[int]) -> Tensor:
        dtype = getattr(torch, spec["dtype"].removeprefix("torch."))
        return torch.empty_permuted(shape, spec["order"], dtype=dtype, device=self.device)

    def transfer(
        self,
        sends: Sequence[tuple[Tensor, int]] = (),
        receives: Sequence[tuple[Tensor, int]] = (),
        root: int | None = None,
    ) -> None:
        """Send and receive. With `root`, the messages are one broadcast, which is quicker if it spans a whole group."""
        messages: list[Any] = [(dist.isend, *each) for each in sends] + [(dist.irecv, *each) for each in receives]
        if root is not None and self.spans_group:
            messages = [(dist.broadcast, buffer, self.peers.members[root]) for _, buffer, _ in messages[:1]]
        on_gpu = (
            torch.cuda.device(self.buffer_device) if self.buffer_device.type == "cuda" else contextlib.nullcontext()
        )
        with on_gpu, self.peers.communicating([self.group]):
            for function, buffer, peer in messages:
                if not buffer.numel():
                    continue
                (data,) = point_to_point.unowned_parts(buffer.view(-1).view(torch.uint8), [buffer.nbytes])
                if function is not dist.broadcast and self.spans_group:  # alone, each pair would get a communicator
                    dist.batch_isend_irecv([dist.P2POp(function, data, peer, self.group)])[0].wait()
                elif work := function(data, peer, group=self.group):
                    work.wait()

    def receive(self, target: Tensor, spec: Spec, peer: int, root: int | None = None) -> None:
        ordered = target.detach().permute(spec["order"])
        in_place = ordered.is_contiguous() and ordered.device == self.buffer_device and not ordered.is_conj()
        buffer = ordered if in_place else torch.empty(ordered.shape, dtype=target.dtype, device=self.buffer_device)
        self.transfer(receives=[(buffer, peer)], root=root)
        if not in_place:
            ordered.copy_(buffer)


def _integers(name: str, value: Any) -> int | list[int] | None:
    try:
        return value.__index__() if name != "sizes" else None if value is None else [size.__index__() for size in value]
    except (AttributeError, TypeError):
        raise SpmdError(f"{name}={value!r} must be {'integers' if name == 'sizes' else 'an integer'}.") from None


def _describe(tensor: Any) -> Spec | None:
    if tensor is None:
        return None
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        raise SpmdError(f"Expected a plain, dense tensor or None, not {type(tensor).__name__}.")
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]
    # Which of the two formats the strides allow. An empty or very thin tensor allows both.
    formats = [
        order
        for order in (list(range(tensor.ndim)), *([[0, *range(2, tensor.ndim), 1]] if tensor.ndim in (4, 5) else []))
        if not tensor.numel()
        or all(a >= b for a, b in pairwise(tensor.stride(d) for d in order if tensor.shape[d] > 1))
    ]
    formats = formats or [list(dim_order(tensor))]  # ranks must pass a model the same strides
    kind = {"shape": list(tensor.shape), "dtype": str(tensor.dtype), "device": tensor.device.type}
    return kind | {"orders": formats, "overlaps": 0 in strides and tensor.numel() > 0}


def _fill(out: Tensor, value: Tensor) -> Tensor:
    if (out.data_ptr(), out.stride()) != (value.data_ptr(), value.stride()):
        out.detach().copy_(value.detach())
    return out


# The validators run on one rank, with every rank's signature, and describe the whole tensor.


def _root(signatures: dict[int, Signature], name: str) -> int:
    require_same(signatures, name, f"Ranks pass different {name}", "Give every rank the same.")
    index = next(iter(signatures.values()))[name]
    if not 0 <= index < len(signatures):
        raise SpmdError(f"{name}={index} is no rank of the mesh. Choose from 0 to {len(signatures) - 1}.")
    return list(signatures)[index]


def _source(signatures: dict[int, Signature]) -> Spec:
    source = _root(signatures, "src")
    for rank, signature in signatures.items():
        if (signature["tensor"] is None) == (rank == source):
            got = "is the source, but passed None" if rank == source else "passed a tensor, but is not the source"
            raise SpmdError(f"Rank {rank} {got}. Only the source passes a tensor; to receive into a buffer, use out=.")
    return _with_order(signatures[source]["tensor"], [signatures[source]["tensor"]])


def _with_order(spec: Spec, parts: Sequence[Spec]) -> Spec:
    agreed = [order for order in parts[0]["orders"] if all(order in part["orders"] for part in parts)]
    return spec | {"order": agreed[0] if agreed else list(range(len(spec["shape"])))}


def _dimension(signatures: dict[int, Signature], shape: Sequence[int]) -> int:
    for rank, signature in signatures.items():
        if not -len(shape) <= signature["dim"] < len(shape):
            raise SpmdError(f"Rank {rank} passed dim={signature['dim']}, but the tensor has shape {tuple(shape)}.")
    dims = {rank: {"dim": signature["dim"] % len(shape)} for rank, signature in signatures.items()}
    require_same(dims, "dim", "Ranks pass different dim", "Give every rank the same.")
    return next(iter(dims.values()))["dim"]


def _require_kind(rank: int, what: str, got: Spec | None, spec: Spec, shape: Sequence[int]) -> None:
    for field, wanted in {"shape": list(shape), "dtype": spec["dtype"], "device": spec["device"]}.items():
        if got and got[field] != wanted:
            raise SpmdError(f"Rank {rank} passed {what} with {field} {got[field]}, where {wanted} is needed.")
    if got and what == "out" and got["overlaps"]:
        raise SpmdError(f"Rank {rank} passed an expanded tensor as out. Pass one whose elements have their own memory.")


def _validate_broadcast(signatures: dict[int, Signature]) -> Spec:
    spec = _source(signatures)
    for rank, signature in signatures.items():
        _require_kind(rank, "out", signature["out"], spec, spec["shape"])
    return spec


def _validate_scatter(signatures: dict[int, Signature]) -> Spec:
    spec = _source(signatures)
    dim = _dimension(signatures, spec["shape"])
    size = spec["shape"][dim]
    sizes = signatures[_root(signatures, "src")]["sizes"] or [
        b - a for a, b in pairwise(chunk_bounds(size, len(signatures)))
    ]
    for rank, signature in signatures.items():
        given = signature["sizes"]
        if given is not None and (len(given) != len(signatures) or sum(given) != size or min(given) < 0):
            raise SpmdError(
                f"Rank {rank} passed sizes={given}. Give {len(signatures)} sizes, none negative, that add up to {size}."
            )
    for (rank, signature), part in zip(signatures.items(), sizes):
        if signature["sizes"] not in (None, sizes):
            raise SpmdError(f"Rank {rank} passed sizes={signature['sizes']}, but the source cuts into {sizes}.")
        _require_kind(rank, "out", signature["out"], spec, resized(spec["shape"], dim, part))
    return spec | {"dim": dim, "sizes": sizes}


def _validate_gather(signatures: dict[int, Signature]) -> Spec:
    destination = _root(signatures, "dst")
    parts = {rank: signature["tensor"] for rank, signature in signatures.items()}
    for rank, part in parts.items():
        if part is None:
            raise SpmdError(f"Rank {rank} passed None to gather. A rank with nothing to give passes an empty tensor.")

    def kind(rank: int) -> tuple[Any, ...]:
        shape = parts[rank]["shape"]
        others = [size for dim, size in enumerate(shape) if dim != signatures[rank]["dim"] % max(len(shape), 1)]
        return others, parts[rank]["dtype"], parts[rank]["device"]

    # The rank at fault is the one that most others disagree with.
    kinds = [kind(rank) for rank in parts]
    usual = parts[max([destination, *parts], key=lambda rank: kinds.count(kind(rank)))]
    dim = _dimension(signatures, usual["shape"])
    sizes = [part["shape"][dim] if len(part["shape"]) > dim else 0 for part in parts.values()]
    for (rank, part), size in zip(parts.items(), sizes):
        _require_kind(rank, "a part", part, usual, resized(usual["shape"], dim, size))
    shape = resized(usual["shape"], dim, sum(sizes))
    _require_kind(destination, "out", signatures[destination]["out"], usual, shape)
    return _with_order(usual, list(parts.values())) | {"shape": shape, "dim": dim, "sizes": sizes}
