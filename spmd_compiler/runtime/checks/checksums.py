"""Checksums of tensors, cheap enough for every call.

The tensor's device folds it into a matrix and sums along that. The host finishes from those few sums, once they have
arrived. Small tensors are joined first, so that a model's weights take a few kernels and not hundreds.
"""

import functools
import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from spmd_compiler.torch_private import tensor_data

CPU_CHUNK, GPU_CHUNK = 1 << 18, 1 << 23  # elements that are joined or widened at a time, which bounds the extra memory
COPIED_WHOLE = 1 << 13  # a tensor of up to so many elements is quicker to copy to the host than to reduce
ROUNDING = 64  # units in the last place by which results of different kernels may differ
MASKED = -1e8
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
ROW_LENGTHS = (1021, 1031, 1033, 1039, 1049)  # primes, so that the rows of an image do not line up with the matrix's


def hash64(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


class Checksum:
    """Of one tensor, or of several small ones of one dtype and device. Making it does not wait for the device."""

    def __init__(self, sums: torch.Tensor) -> None:
        self._sums = sums.to("cpu", non_blocking=sums.is_cuda)  # into pinned memory
        self._copied = torch.cuda.current_stream(sums.device).record_event() if sums.is_cuda else None

    def _await_sums(self) -> torch.Tensor:
        """Wait for the copy alone, and not for whatever the device has been given since."""
        if self._copied is not None:
            self._copied.synchronize()
        return self._sums


class ExactChecksum(Checksum):
    """One number for all the tensors, which a change of any bit alters."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        flat = _flat(tensors)
        words = flat.view(WORDS[flat.itemsize])
        # The length divides no dimension. So an element that changes or moves alters a column's sum, or the rest.
        matrix, rest = _folded(words, next((each for each in ROW_LENGTHS if len(words) % each), ROW_LENGTHS[0]))
        if words.is_cpu:  # NumPy sums columns twice as fast as torch
            columns = torch.from_numpy((array := matrix.numpy()).sum(0, dtype=array.dtype))
        else:
            columns = matrix.sum(0, dtype=words.dtype)
        super().__init__(torch.cat([columns, rest]))

    def read(self) -> int:
        return hash64(self._await_sums().numpy().tobytes())


class TolerantChecksum(Checksum):
    """Three numbers for each tensor, which rounding moves by less than 1, and a real difference by far more.

    They are two random projections relative to the tensor's norm, and the norm's logarithm.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        flat = _flat(tensors)
        self.tolerance = min(max(ROUNDING * torch.finfo(flat.dtype).eps, 1e-12), 0.02)
        self.is_reduced = tensors[0].numel() > COPIED_WHOLE
        sums = _row_sums(flat) if self.is_reduced else flat.clone()
        self.counts = [sums.size(1)] if self.is_reduced else [x.numel() * (1 + x.is_complex()) for x in tensors]
        super().__init__(sums)

    def read(self) -> np.ndarray:
        values = self._await_sums().double()
        # A tensor that was copied whole counts as rows of one element.
        rows, norms = values.numpy() if self.is_reduced else [_finite(values).numpy()] * 2
        starts = np.cumsum([0, *self.counts[:-1]])
        with np.errstate(all="ignore"):  # the squares of a float64 may overflow
            norm = np.sqrt(np.add.reduceat(norms * norms, starts)).clip(1e-150, 1e150)
            projections = np.add.reduceat(random_weights(2 * len(rows)).reshape(2, -1) * rows, starts, axis=1) / norm
            return np.vstack([projections, np.log(norm)]).T.clip(-1e3, 1e3) / self.tolerance


def batches(tensors: Sequence[torch.Tensor], may_round: bool) -> Iterator[list[int]]:
    """Group the positions of tensors of one dtype and device, so that each group can share a checksum."""
    limit = CPU_CHUNK if tensors[0].is_cpu else GPU_CHUNK
    largest = COPIED_WHOLE if may_round else limit // 2
    batch: list[int] = []
    total = 0
    for at, x in enumerate(tensors):
        if (count := x.numel()) > largest:
            yield [at]
        elif count:
            if total + count > limit:
                yield batch
                batch, total = [], 0
            batch.append(at)
            total += count
    if batch:
        yield batch


def _flat(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the real elements of the tensors in one vector. A large one is read in memory order, to save a copy."""
    x = tensors[0] if tensors[0].numel() > COPIED_WHOLE and len(tensors) == 1 else tensor_data.concatenated(tensors)
    x = x.detach().resolve_conj().resolve_neg()
    x = torch.view_as_real(x) if x.is_complex() else x
    strides = x.stride()
    order = sorted((dim for dim in range(x.ndim) if x.size(dim) > 1 and strides[dim]), key=lambda dim: -strides[dim])
    return x.as_strided([x.size(dim) for dim in order], [strides[dim] for dim in order]).reshape(-1)


def _folded(flat: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the full rows of this length, and the elements that are left."""
    rows = len(flat) // length
    return flat[: rows * length].view(rows, length), flat[rows * length :]


def _finite(values: torch.Tensor) -> torch.Tensor:
    """Replace NaN, infinities and a mask's stand-ins for -inf by small numbers, which do not drown the others."""
    return torch.threshold_(values.nan_to_num_(1, 2, -2), MASKED, -2)


def _row_sums(flat: torch.Tensor) -> torch.Tensor:
    """Return two vectors: each row's sum with random weights, and each row's norm."""
    matrix, rest = _folded(flat, length := math.isqrt(len(flat)) + 256)
    weights, sums, norms = _random_weights_on(length, flat.device), [], []
    for block in (*matrix.split((CPU_CHUNK // 2 if flat.is_cpu else GPU_CHUNK) // length + 1), rest[None]):
        values = _finite(block.to(torch.float64, copy=True))
        norms.append(torch.linalg.vector_norm(values, dim=1))
        sums.append(values.mul_(weights[: values.size(1)]).sum(1))
    return torch.cat([*sums, *norms]).view(2, -1)


@functools.lru_cache(64)
def random_weights(count: int) -> np.ndarray:
    """Return the same weights on every rank. Their sizes are from 0.5 to 1.5, so that no element goes unseen."""
    uniform = np.random.RandomState(0).uniform(-1, 1, count)
    return uniform + np.sign(uniform) / 2


@functools.lru_cache(64)
def _random_weights_on(count: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(random_weights(count)).to(device)
