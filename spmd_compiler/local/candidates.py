"""The candidates of a sharded `topk`, as int64 [2, ..., k]: a sort key, and the inverted index. Greater is better."""

import torch
import torch.nn.functional as F

Tensor = torch.Tensor
WORST, BEST = torch.iinfo(torch.int64).min, torch.iinfo(torch.int64).max


def encode(values: Tensor, at: Tensor, k: int, largest: bool) -> Tensor:
    """Encode `values` and their global indices `at` as candidates, padded to `k` with the worst possible."""
    keys = values.long()
    if values.is_floating_point():
        # A float's bits sort as an integer's do, once those of a negative one are flipped. NaN is the greatest.
        bits = (values.double() + 0.0).contiguous().view(torch.int64)
        keys = torch.where(bits < 0, bits ^ BEST, bits).masked_fill(values.isnan(), BEST)
    found = torch.stack([keys if largest else ~keys, ~at])
    return F.pad(found ^ WORST, [0, k - values.shape[-1]]) ^ WORST  # `value=WORST` would be rounded as a float


def merge(by_rank: Tensor) -> Tensor:
    """Select the k best of all ranks' candidates, given as [ranks, 2, ..., k]. Of equal values, the earliest wins."""
    found = by_rank.movedim(0, -2).flatten(-2)
    for row in (1, 0):
        found = found.gather(-1, found[row].sort(descending=True, stable=True)[1].expand_as(found))
    return found[..., : by_rank.shape[-1]]


def places(found: Tensor) -> Tensor:
    return ~found[1]
