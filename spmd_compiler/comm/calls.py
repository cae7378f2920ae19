"""One call of `comm` on one tensor: the ranks agree on what is sent, and then send it."""

import contextlib
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler.comm.validators import Spec
from spmd_compiler.data.splits import checker_for, failing_together
from spmd_compiler.errors import SpmdError
from spmd_compiler.local.memory_order import dim_order
from spmd_compiler.options.parse import parse_options
from spmd_compiler.runtime import nccl, process_groups, profiling
from spmd_compiler.runtime.checks.signatures import Signature
from spmd_compiler.runtime.world import join_world
from spmd_compiler.torch_private import distributed, point_to_point

Tensor = torch.Tensor


class Call:
    """`members` are the mesh's ranks. A lone process is its only member, and never sends."""

    def __init__(self, name: str, mesh: Any, tensor: Any, out: Any, **arguments: Any) -> None:
        self.name, self.checker = f"comm.{name}", checker_for(mesh)
        self.members, self.rank = (self.checker.peers.members, self.checker.peers.rank) if self.checker else ((0,), 0)
        self.others = [rank for rank in self.members if rank != self.rank]
        with failing_together(self.checker, f"call {self.name}", None):
            options = parse_options({"mesh": mesh})
            if self.checker:
                process_groups.check_rank_count(options)
            numbers = {key: _integers(key, value) for key, value in arguments.items()}
            described = {"tensor": _describe(tensor), "out": _describe(out)}
        self.own_gpu = next((each.device for each in (out, tensor) if each is not None and each.is_cuda), None)
        self.device = self.buffer_device = torch.device("cpu")  # of the result and of what is sent, once agreed
        self.signature = {"call": self.name, "index": self.members.index(self.rank), **numbers, **described}
        self.mesh = mesh if isinstance(mesh, DeviceMesh) else None

    def agree(self, validator: Callable[[dict[int, Signature]], Spec], **details: Any) -> Spec:
        if self.checker is None:
            spec = validator({0: self.signature | details})
            self.device = self.own_gpu or torch.device(spec["device"])
            return spec
        world, self.peers = join_world(), self.checker.peers
        self.group = self.mesh.get_group() if self.mesh is not None and self.mesh.ndim == 1 else world.group
        self.spans_group = dist.get_world_size(self.group) == len(self.members)
        backends = distributed.backend_names(self.group)
        has_nccl = backends.get("cuda", "gloo") != "gloo" and torch.cuda.is_available()
        gpus = nccl.candidate_gpus(self.own_gpu) if has_nccl else []

        def with_gpus(signatures: dict[int, Signature]) -> Spec:
            spec = validator(dict(sorted(signatures.items(), key=lambda pair: pair[1]["index"])))
            on_nccl = has_nccl and (spec["device"] == "cuda" or "cpu" not in backends)
            return spec | {"gpu": nccl.choose_gpus(signatures) if on_nccl else None}

        spec = self.checker.exchange(self.signature | details | {"gpus": gpus}, with_gpus)
        if spec["gpu"] is not None:
            nccl.request_launch_order()
            self.buffer_device = torch.device("cuda", gpus[spec["gpu"]][0])
            world.adopt_gpu(self.buffer_device)
            world.communicators.note_use(self.peers, self.buffer_device)
            self.device = self.buffer_device if spec["device"] == "cuda" else torch.device(spec["device"])
            if self.spans_group:
                with self.peers.communicating([self.group]):
                    world.communicators.start_communicator(self.group, self.buffer_device)
        else:
            self.device = self.own_gpu or torch.device(spec["device"])
            is_gloo = backends.get(self.device.type) == "gloo"  # which sends only from host memory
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
        if not self.others:
            return
        messages: list[Any] = [(dist.isend, *each) for each in sends] + [(dist.irecv, *each) for each in receives]
        if root is not None and self.spans_group:
            messages = [(dist.broadcast, buffer, self.members[root]) for _, buffer, _ in messages[:1]]
        on_gpu = (
            torch.cuda.device(self.buffer_device) if self.buffer_device.type == "cuda" else contextlib.nullcontext()
        )
        with on_gpu, profiling.named(self.name), self.peers.communicating([self.group]):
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
    if value is None and name in ("sizes", "dim"):
        return None
    try:
        return [size.__index__() for size in value] if name == "sizes" else value.__index__()
    except (AttributeError, TypeError):
        raise SpmdError(f"{name}={value!r} must be {'integers' if name == 'sizes' else 'an integer'}.") from None


def is_plain(x: Any) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided


def _describe(tensor: Any) -> Spec | None:
    if tensor is None:
        return None
    if not is_plain(tensor):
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


def fill(out: Tensor, value: Tensor) -> Tensor:
    if (out.data_ptr(), out.stride()) != (value.data_ptr(), value.stride()):
        out.detach().copy_(value.detach())
    return out
