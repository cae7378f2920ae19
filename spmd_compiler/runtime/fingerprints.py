"""Small summaries of tensors, to tell whether ranks hold the same values. Each is reduced on its tensor's device."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Sequence

import torch

CPU_CHUNK, GPU_CHUNK = 1 << 16, 1 << 21  # elements handled at a time, which bounds the extra memory
ROUNDING = 64  # units in the last place by which results of different kernels may differ
WORDS = {1: torch.int8, 2: torch.int16}  # and int32 for wider types, so that no bit is multiplied out of the sum
GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)  # an odd multiplier, as an int64

Fingerprint = list[float]
"""A checksum of the bits. For a computed tensor also a tolerance, and two projections that rounding barely moves."""


def _chunks(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.numel() <= (CPU_CHUNK if tensor.is_cpu else GPU_CHUNK):
        return [tensor]
    dim = max(range(tensor.ndim), key=tensor.size)
    return [piece for half in tensor.chunk(2, dim) for piece in _chunks(half)]


def odd_weights(count: int, device: torch.device) -> torch.Tensor:
    """Being odd, each carries any change of its word into a sum modulo 2^64."""
    bits = torch.arange(1, count + 1, device=device) * GOLDEN
    return (bits ^ (bits >> 29)) * GOLDEN | 1


def tolerance_of(dtype: torch.dtype) -> float:
    """Relative to a tensor's norm."""
    return min(ROUNDING * torch.finfo(dtype).eps, 0.02)


def _summary(tensor: torch.Tensor, computed: bool) -> torch.Tensor:
    """Four int64s: the checksum, and the bits of the sum of squares and of both projections."""
    weights = functools.cache(functools.partial(odd_weights, device=tensor.device))
    checksum = torch.zeros(1, dtype=torch.int64, device=tensor.device)
    sums, start = torch.zeros(3, dtype=torch.float64, device=tensor.device), 0
    for chunk in _chunks(tensor) if tensor.numel() else ():
        flat = chunk.clone(memory_format=torch.contiguous_format).view(-1)
        words = flat.view(WORDS.get(flat.itemsize, torch.int32))
        checksum = checksum * GOLDEN + (words * weights(len(words))).sum()
        if computed:
            values = flat.double().nan_to_num(1, 2, -2)
            angles = torch.arange(start, start := start + len(flat), dtype=torch.float64, device=flat.device).square_()
            sums += torch.stack([(values * other).sum() for other in (values, angles.sin(), angles.cos())])
    return torch.cat([checksum, sums.view(torch.int64)])


def fingerprints(tensors: Sequence[tuple[torch.Tensor, bool]]) -> list[Fingerprint]:
    """For each tensor, with whether it was computed. The host waits for the device once."""
    summaries, tolerances = [], []
    for tensor, computed in tensors:
        tensor = tensor.detach().resolve_conj().resolve_neg()
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        rounds = computed and tensor.is_floating_point()
        tolerances.append(tolerance_of(tensor.dtype) if rounds else None)
        summaries.append(_summary(tensor, rounds))
    rows: dict[int, torch.Tensor] = {}
    for device in {summary.device for summary in summaries}:
        places = [at for at, summary in enumerate(summaries) if summary.device == device]
        rows.update(zip(places, torch.stack([summaries[at] for at in places]).cpu()))
    return [_read(rows[at], tolerance) for at, tolerance in enumerate(tolerances)]


def _read(row: torch.Tensor, tolerance: float | None) -> Fingerprint:
    squares, *projections = row[1:].view(torch.float64).tolist()
    return [int(row[0]), *([] if tolerance is None else [tolerance * math.sqrt(squares), *projections])]


def match(one: Fingerprint, other: Fingerprint) -> bool:
    close = len(one) == len(other) > 1 and all(abs(a - b) <= one[1] for a, b in zip(one[2:], other[2:]))
    return one[0] == other[0] or close


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
