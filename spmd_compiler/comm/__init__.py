"""Hand tensors and nested batches from one rank to the others, and collect them again.

Every rank of `mesh` (by default, every rank) makes the same call. `src` and `dst` count the mesh's ranks in
row-major order. A mistake on one rank raises `SpmdError` on all. Autograd does not follow these functions. A lone
process gets back what it has passed.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from spmd_compiler.comm import validators
from spmd_compiler.comm.calls import Call, fill, is_plain
from spmd_compiler.data import batches
from spmd_compiler.data.splits import checker_for, failing_together
from spmd_compiler.eager.structures import tensors_in
from spmd_compiler.eager.tensor_types import subclass_of
from spmd_compiler.errors import SpmdError
from spmd_compiler.local.memory_order import dim_order
from spmd_compiler.local.rows import resized
from spmd_compiler.runtime import dtensors
from spmd_compiler.sharding.chunk_layouts import NO_DIM, distinct_chunks
from spmd_compiler.torch_private import pytree

__all__ = ["broadcast", "gather", "scatter"]

Tensor = torch.Tensor
Mesh = DeviceMesh | Sequence[int] | int | None


def broadcast(tensor: Any, *, src: int = 0, mesh: Mesh = None, out: Tensor | None = None) -> Any:
    """Return the source's tensor or batch on every rank. The source gets its own back, and the others pass None."""
    packed = _packed("broadcast", tensor := _if_source(tensor, src, mesh), mesh)
    own = _header(packed.rest, [NO_DIM] * len(packed.tensors)) if packed else tensor
    call = Call("broadcast", mesh, own, out, src=src)
    spec = call.agree(validators.validate_broadcast, is_batch=bool(packed))
    result = _spread(call, spec, own, src, out)
    if not spec["is_batch"]:
        return result
    rest, dims = _read_header(result)
    tensors = [broadcast(packed.tensors[at] if packed else None, src=src, mesh=mesh) for at in range(len(dims))]
    return tensor if packed else batches.unpack(rest, tensors)


def scatter(
    tensor: Any,
    *,
    dim: int,
    sizes: Sequence[int] | None = None,
    src: int = 0,
    mesh: Mesh = None,
    out: Tensor | None = None,
) -> Any:
    """Return this rank's part of the source's tensor, cut along `dim` into `sizes` or else as `torch.chunk` cuts.

    The other ranks pass None. The source's own part is a view of its tensor. Of a batch, the tensors that
    `distribute_loader` would split are cut, and all else is broadcast.
    """
    own = tensor = _if_source(tensor, src, mesh)
    packed = _packed("scatter", tensor, mesh)
    if packed:
        with failing_together(checker_for(mesh), "call comm.scatter", None):
            own = _header(packed.rest, _dims_to_cut(packed.tensors, dim))
    call = Call("scatter", mesh, own, out, src=src, dim=dim, sizes=sizes)
    spec = call.agree(validators.validate_scatter, is_batch=bool(packed))
    if spec["is_batch"]:
        rest, dims = _read_header(_spread(call, spec, own, src))
        parts = [
            broadcast(x, src=src, mesh=mesh) if at == NO_DIM else scatter(x, dim=at, sizes=sizes, src=src, mesh=mesh)
            for x, at in zip(packed.tensors if packed else [None] * len(dims), dims)
        ]
        return batches.unpack(rest, [x.detach() for x in parts])
    dim, sizes = spec["dim"], spec["sizes"]
    if tensor is not None:
        by_rank = dict(zip(call.members, tensor.detach().split(list(sizes or ()), dim)))
        for rank in call.others:  # one at a time, so that only one part is ever staged
            call.transfer(sends=[(call.to_buffer(by_rank[rank], spec), rank)])
        return by_rank[call.rank] if out is None else fill(out, by_rank[call.rank])
    size = spec["sizes"][call.members.index(call.rank)]
    result = call.allocate(spec, resized(spec["shape"], dim, size)) if out is None else out
    call.receive(result, spec, call.members[src])
    return result


def gather(local: Any, *, dim: int | None = None, dst: int = 0, mesh: Mesh = None, out: Tensor | None = None) -> Any:
    """Put a tensor or a batch together on the destination. The other ranks get None.

    A DTensor becomes the whole tensor. Plain tensors are each rank's part and are joined along `dim`, if that is given.
    All else is taken from the destination.
    """
    if mesh is None:
        mesh = next((x.device_mesh for x in tensors_in(local) if isinstance(x, DTensor)), None)
    if isinstance(local, DTensor) and not subclass_of(local):
        return _gather_shards(local, dst, mesh, out)
    if local is None or (is_plain(local) and (dim is not None or out is not None)):
        return _join(local, dim, dst, mesh, out)
    packed, call = _packed("gather", [local], mesh), Call("gather", mesh, None, out, dst=dst, dim=dim)
    assert packed
    kinds = ["DTensor" if isinstance(x, DTensor) else "tensor" for x in packed.tensors]
    paths = [pytree.keystr(path) for path, x in pytree.tree_leaves_with_path(local) if torch.is_tensor(x)]
    destination = call.agree(validators.validate_structure, structure=f"{kinds} at {paths}")["destination"]
    if call.checker is None:
        return local

    def whole(x: Tensor) -> Any:
        if isinstance(x, DTensor):
            return _gather_shards(x, dst, mesh, None)
        return x.detach() if dim is None or not x.ndim else _join(x.detach(), dim, dst, mesh, None)

    tensors = list(map(whole, packed.tensors))
    return batches.unpack(packed.rest, tensors)[0] if call.rank == destination else None


def _if_source(value: Any, src: int, mesh: Mesh) -> Any:
    """Drop the batch of a rank that is not the source. A tensor stays, to be refused: it may be meant as `out`."""
    checker = checker_for(mesh)
    is_other = checker is not None and checker.peers.index != src
    return None if is_other and not isinstance(value, Tensor) else value


def _packed(name: str, value: Any, mesh: Mesh) -> batches.Packed | None:
    """Take a batch apart. Return None for a plain tensor or None."""
    if value is None or is_plain(value):
        return None
    with failing_together(checker_for(mesh), f"call comm.{name}", None):
        packed = batches.pack(value)
        if name != "gather" and any(isinstance(x, DTensor) for x in packed.tensors):
            raise SpmdError(
                "Of comm's functions, only gather takes a DTensor. Use its full_tensor() or redistribute()."
            )
        return packed


def _header(rest: bytes, dims: Sequence[int]) -> Tensor:
    """Put all of a batch but its tensors into one, after the dimension along which each of those is cut."""
    return torch.frombuffer(bytearray(" ".join(map(str, dims)).encode() + b"\n" + rest), dtype=torch.uint8)


def _read_header(header: Tensor) -> tuple[bytes, list[int]]:
    dims, _, rest = header.numpy().tobytes().partition(b"\n")
    return rest, list(map(int, dims.split()))


def _dims_to_cut(tensors: Sequence[Tensor], dim: Any) -> list[int]:
    main = batches.main_shape([x.shape for x in tensors])
    if not (isinstance(dim, int) and -len(main) <= dim < len(main)):
        raise SpmdError(f"dim={dim!r} is no dimension of the batch's largest tensor, of shape {tuple(main)}.")
    return [batches.dims_to_split(x.shape, main, (dim % len(main),))[0] for x in tensors]


def _spread(call: Call, spec: validators.Spec, tensor: Tensor | None, src: int, out: Tensor | None = None) -> Tensor:
    if tensor is not None:
        buffer = call.to_buffer(tensor, spec) if call.others else tensor
        call.transfer(sends=[(buffer, rank) for rank in call.others], root=src)
        return tensor if out is None else fill(out, tensor)
    result = call.allocate(spec, spec["shape"]) if out is None else out
    call.receive(result, spec, call.members[src], root=src)
    return result


def _join(local: Tensor | None, dim: int | None, dst: int, mesh: Mesh, out: Tensor | None) -> Tensor | None:
    call = Call("gather", mesh, local, out, dst=dst, dim=dim)
    spec = call.agree(validators.validate_gather)
    assert local is not None
    if out is None and not call.others:
        return local
    spans = (slice(end - size, end) for end, size in zip(accumulate(spec["sizes"]), spec["sizes"]))
    parts = {at: (*[slice(None)] * spec["dim"], span) for at, span in enumerate(spans)}
    return _collect(call, spec, local, parts, dst, out)


def _gather_shards(x: DTensor, dst: int, mesh: Mesh, out: Tensor | None) -> Tensor | None:
    with failing_together(checker := checker_for(mesh), "call comm.gather", None):
        if checker is not checker_for(x.device_mesh):
            raise SpmdError(f"A DTensor lies on {x.device_mesh}, but `mesh` has other ranks. Leave `mesh` out.")
    local, dims = dtensors.take_apart(x.detach())  # type: ignore[arg-type]
    call = Call("gather", mesh, local, out, dst=dst)
    spec = call.agree(validators.validate_shards, whole={"shape": x.shape, "order": dim_order(x), "dims": dims})
    return _collect(call, spec, local, distinct_chunks(x.shape, dims, x.device_mesh.shape), dst, out)


def _collect(
    call: Call, spec: validators.Spec, local: Tensor, parts: dict[int, tuple[slice, ...]], dst: int, out: Tensor | None
) -> Tensor | None:
    """Fill the destination's tensor. `parts` has the index of each part in it, by the position of its owner."""
    if call.rank != call.members[dst]:
        if call.members.index(call.rank) in parts:
            call.transfer(sends=[(call.to_buffer(local, spec), call.members[dst])])
        return None
    result = call.allocate(spec, spec["shape"]) if out is None else out
    for owner, index in parts.items():
        part = result.detach()[index]
        fill(part, local) if owner == dst else call.receive(part, spec, call.members[owner])
    return result
