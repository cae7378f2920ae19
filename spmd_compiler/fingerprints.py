"""Small summaries of tensors, to tell whether ranks hold the same values."""

from __future__ import annotations

import math
import zlib

import torch

CHUNK = 1 << 18  # elements handled at a time, which bounds the extra memory
ROUNDING = 64  # units in the last place by which results of different kernels may differ

Fingerprint = list[float]
"""A checksum of the bits. For a computed tensor also a tolerance, and two projections that rounding barely moves."""


def _chunks(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.numel() <= CHUNK:
        return [tensor]
    dim = max(range(tensor.ndim), key=tensor.size)
    return [piece for half in tensor.chunk(2, dim) for piece in _chunks(half)]


def fingerprint(tensor: torch.Tensor, computed: bool) -> Fingerprint:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    computed = computed and tensor.is_floating_point()
    checksum, squares, projections, start = 0, 0.0, [0.0, 0.0], 0
    for chunk in _chunks(tensor):
        flat = torch.empty(chunk.shape, dtype=chunk.dtype, device="cpu").copy_(chunk).view(-1)
        checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum) if len(flat) else checksum
        if computed:
            values = flat.double().nan_to_num(1, 2, -2)
            angles = torch.arange(start, start := start + len(flat), dtype=torch.float64, device="cpu").square_()
            squares += values.dot(values).item()
            projections = [
                total + values.dot(wave(angles)).item() for total, wave in zip(projections, (torch.sin, torch.cos))
            ]
    if not computed:
        return [checksum]
    return [checksum, min(ROUNDING * torch.finfo(tensor.dtype).eps, 0.02) * math.sqrt(squares), *projections]


def match(one: Fingerprint, other: Fingerprint) -> bool:
    close = len(one) == len(other) > 1 and all(abs(a - b) <= one[1] for a, b in zip(one[2:], other[2:]))
    return one[0] == other[0] or close
