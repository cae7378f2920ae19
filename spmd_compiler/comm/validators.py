"""These run on one rank, with every rank's signature. Each describes the whole tensor, or names the rank at fault."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from spmd_compiler.errors import SpmdError
from spmd_compiler.local.rows import resized
from spmd_compiler.runtime.checks.signatures import Signature, require_same
from spmd_compiler.sharding.placements import chunk_bounds

Spec = dict[str, Any]  # describes a tensor in JSON's types: its shape, dtype, device and memory order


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
            if rank == source:
                raise SpmdError(f"Rank {rank} is the source, but passed None. Put a value that may be None in a list.")
            raise SpmdError(f"Rank {rank} passed a tensor, but is not the source. To receive into it, use out=.")
    if (is_batch := signatures[source]["is_batch"]) and any(each["out"] for each in signatures.values()):
        raise SpmdError("out= takes the data of one plain tensor, but the source passed something else. Leave it out.")
    return _with_order(signatures[source]["tensor"], [signatures[source]["tensor"]]) | {"is_batch": is_batch}


def _with_order(spec: Spec, parts: Sequence[Spec]) -> Spec:
    agreed = [order for order in parts[0]["orders"] if all(order in part["orders"] for part in parts)]
    return spec | {"order": agreed[0] if agreed else list(range(len(spec["shape"])))}


def _dimension(signatures: dict[int, Signature], shape: Sequence[int]) -> int:
    for rank, signature in signatures.items():
        if signature["dim"] is None or not -len(shape) <= signature["dim"] < len(shape):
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


def validate_broadcast(signatures: dict[int, Signature]) -> Spec:
    spec = _source(signatures)
    for rank, signature in signatures.items():
        _require_kind(rank, "out", signature["out"], spec, spec["shape"])
    return spec


def validate_scatter(signatures: dict[int, Signature]) -> Spec:
    if (spec := _source(signatures))["is_batch"]:
        return spec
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


def validate_gather(signatures: dict[int, Signature]) -> Spec:
    destination = _root(signatures, "dst")
    parts = {rank: signature["tensor"] for rank, signature in signatures.items()}
    for rank, part in parts.items():
        if part is None:
            raise SpmdError(f"Rank {rank} passed None to gather. A rank with nothing to give passes an empty tensor.")

    def kind(rank: int) -> tuple[Any, ...]:
        shape = parts[rank]["shape"]
        others = [size for dim, size in enumerate(shape) if dim != (signatures[rank]["dim"] or 0) % max(len(shape), 1)]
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


def validate_shards(signatures: dict[int, Signature]) -> Spec:
    """Describe a DTensor that is gathered."""
    destination = _root(signatures, "dst")
    require_same(signatures, "whole", "Ranks gather different DTensors", "Give every rank the same.")
    spec = signatures[destination]["tensor"] | signatures[destination]["whole"]
    _require_kind(destination, "out", signatures[destination]["out"], spec, spec["shape"])
    return spec


def validate_structure(signatures: dict[int, Signature]) -> Spec:
    """Make sure that the tensors of each rank's batch belong to those at the same place in the others'."""
    require_same(signatures, "structure", "Ranks gather different structures", "Give all the same keys and lengths.")
    if any(each["out"] for each in signatures.values()):
        raise SpmdError("out= takes the data of one tensor, but the ranks passed something else. Leave it out.")
    return {"destination": _root(signatures, "dst"), "device": "cpu"}
