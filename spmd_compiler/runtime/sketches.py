"""Fingerprints that are cheap enough for every call: two passes over a tensor, and no wait for its device.

The device folds the tensor into a matrix and sums along it. The host finishes later, from those few sums.
"""

from __future__ import annotations

import functools
import hashlib
import math

import sympy
import torch

from spmd_compiler.runtime.fingerprints import odd_weights, tolerance_of

CPU_CHUNK, GPU_CHUNK = 1 << 17, 1 << 24  # elements that are widened at a time
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Reading = tuple[str, list[float]]
"""How the tensor was read. Then its checksum, or for a computed one a tolerance and two projections."""


class Sketch:
    def __init__(self, tensor: torch.Tensor, computed: bool) -> None:
        flat, order = _in_memory_order(tensor)
        self.tolerance = tolerance_of(flat.dtype) if computed and flat.is_floating_point() else None
        self.form = f"{order} {self.tolerance}"
        sums = _bit_sums(flat) if self.tolerance is None else _weighted_sums(flat)
        self.sums, self.event = sums.to("cpu", non_blocking=sums.is_cuda), None  # into pinned memory
        if sums.is_cuda:
            self.event = torch.cuda.current_stream(sums.device).record_event()

    def read(self) -> Reading | None:
        """None until the device has got this far."""
        if self.event is not None and not self.event.query():
            return None
        if self.tolerance is None:
            return self.form, [int(hashlib.sha256(self.sums.numpy().tobytes()).hexdigest()[:15], 16)]
        rows, norms = self.sums.view(2, -1)
        projections = (rows * _signed_weights(2 * len(rows), rows.device).view(2, -1)).sum(1)
        return self.form, [self.tolerance * math.hypot(*norms.tolist()), *projections.tolist()]


def differ(one: Reading, other: Reading) -> bool:
    """Readings of different forms, or that have overflowed, prove nothing."""
    if one[0] != other[0]:
        return False
    (tolerance, values), (other_tolerance, other_values) = leeway(one), leeway(other)
    return any(abs(a - b) > max(tolerance, other_tolerance) for a, b in zip(values, other_values))


def leeway(reading: Reading) -> tuple[float, list[float]]:
    """How far another rank's values may lie from this reading's, and those values."""
    first, *projections = reading[1]
    return (max(first, 1e-150), projections) if projections else (0, [first])  # below that, squares underflow


def _in_memory_order(tensor: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """Each element once, with no copy unless there are gaps between them."""
    x = tensor.detach().resolve_conj().resolve_neg()
    x = torch.view_as_real(x) if x.is_complex() else x
    strides = x.stride()
    order = sorted((dim for dim in range(x.ndim) if x.size(dim) > 1 and strides[dim]), key=lambda dim: -strides[dim])
    return x.as_strided([x.size(dim) for dim in order], [strides[dim] for dim in order]).reshape(-1), order


@functools.lru_cache(256)
def _row_length(count: int) -> int:
    """A prime, so that the rows of an image do not line up with those of the matrix."""
    return sympy.nextprime(math.isqrt(count) + 256)


def _folded(flat: torch.Tensor) -> list[torch.Tensor]:
    """The full rows, and one that holds the rest."""
    length = _row_length(len(flat))
    rows = len(flat) // length
    return [flat[: rows * length].view(rows, length), flat[rows * length :][None]]


def _bit_sums(flat: torch.Tensor) -> torch.Tensor:
    """An element that changes or moves alters the sum of a row or of a column. Integers wrap, so these are exact."""
    matrix, rest = _folded(flat.view(words := WORDS[flat.itemsize]))
    return torch.cat([matrix.sum(0, dtype=words), matrix.sum(1, dtype=words), rest[0]])


def _weighted_sums(flat: torch.Tensor) -> torch.Tensor:
    """For each row a sum with random weights, and then each row's norm. What is not finite counts as zero."""
    matrix, rest = _folded(flat)
    weights, sums, norms = _signed_weights(matrix.size(1), flat.device), [], []
    blocks = matrix.split((CPU_CHUNK if flat.is_cpu else GPU_CHUNK) // len(weights) + 1) if len(matrix) else ()
    for block in (*blocks, rest):
        values = block.to(torch.float64, copy=True).nan_to_num_(0, 0, 0)
        norms.append(torch.linalg.vector_norm(values, dim=1))
        sums.append(values.mul_(weights[: values.size(1)]).sum(1))
    return torch.cat([*sums, *norms])


@functools.lru_cache(64)
def _signed_weights(count: int, device: torch.device) -> torch.Tensor:
    """Between 0.5 and 1.5 in size, so that no element goes unseen."""
    uniform = odd_weights(count, device).double() / 2.0**63
    return uniform + uniform.sign() / 2
