"""The rows that nearest interpolation picks, found by probing eager mode's own kernels.

The kernels round differently by device, dtype, result size and memory order, and in the backward than in the forward.
So each dimension is probed with a small call that takes the same code path as the real one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from spmd_compiler.torch_private import schemas, tracing

SMALL_RESULT = 128  # up to this sum of a result's sizes, a CPU takes the kernel of channels-last tensors
MANY_CHANNELS = 4  # and from so many channels on, if they are last


class Surroundings(NamedTuple):
    """What else decides the code path for one dimension of a call. One other dimension stands for all the others."""

    other_size: int
    other_count: int
    channels: int
    on_gpu: int


def surroundings(x: torch.Tensor, sizes: Sequence[int], counts: Sequence[int], at: int) -> Surroundings:
    """Describe spatial dimension number `at` of a call that resizes the operand `x` from `sizes` to `counts`."""
    others = sum(counts) - counts[at] - (len(counts) - 2)
    other_count = max(min(others, SMALL_RESULT + 1 - counts[at]), 1)
    other_size = 1
    if sizes[at] == counts[at]:  # a call that changes no size may be a plain copy, so the probe must match in that
        other_size = other_count if list(sizes) == list(counts) else other_count + 1
    last = torch.channels_last_3d if x.ndim == 5 else torch.channels_last
    is_last = x.ndim > 3 and x.shape[1] >= MANY_CHANNELS and x.is_contiguous(memory_format=last)
    return Surroundings(other_size, other_count, MANY_CHANNELS if is_last else 1, int(x.is_cuda))


def picked_rows(
    kind: str, size: int, count: int, scale: float | None, dtype: torch.dtype, around: Surroundings
) -> np.ndarray:
    """Return, for each row of the result, the operand's row that it copies. `kind` names the op, or its backward."""
    op = getattr(torch.ops.aten, kind).default
    scales = [name for name in schemas.argument_names(op) if name.startswith("scale")]
    others, ones = int(len(scales) > 1), [1] * (len(scales) - 2)
    sizes = [1, around.channels, *ones, *[around.other_size] * others, size]
    counts = [1, around.channels, *ones, *[around.other_count] * others, count]
    device = "cuda" if around.on_gpu and torch.cuda.is_available() else "cpu"

    def probe(values: torch.Tensor, shape: Sequence[int], *arguments: Sequence[int]) -> torch.Tensor:
        x = values.to(device, dtype).expand(shape).movedim(1, -1).contiguous().movedim(-1, 1)
        x = x if around.channels > 1 else x.flatten().view(shape)
        return op(x, *arguments, **{scales[-1]: scale})[0, 0].reshape(-1, arguments[-1][-1]).cpu().double()

    with tracing.real_tensors(), tracing.without_autocast():
        if kind.endswith("backward"):  # each row sums a run of rows
            lengths = probe(torch.ones(()), counts, counts[2:], sizes).sum(0) / around.other_count**others
            return np.repeat(np.arange(size), lengths.round().long().numpy())[:count]
        # Two digits, since float32 counts only to 2^24.
        index = torch.arange(size, device="cpu")
        high, low = (probe(digit, sizes, counts[2:])[0].long() for digit in (index >> 16, index & 0xFFFF))
        return (high << 16 | low).numpy()
