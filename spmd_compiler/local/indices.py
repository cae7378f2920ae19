"""Translation of global indices into indices into a rank's shard."""

import torch

from spmd_compiler.local.local_op import ShardInfo

Tensor = torch.Tensor


def localized(info: ShardInfo, dim: int, index: Tensor, wraps: bool = False) -> tuple[Tensor, Tensor]:
    """Return the local rows for a global `index`, and a mask of those that this rank must serve.

    The other rows are valid too, and spread out so that atomics do not collide. An index that is out of range, or
    outside a halo, stays out of range even with a spare row, so that it raises.
    """
    size, own, index = info.global_shape[dim], info.shape[dim], index.long()
    index = torch.where(index < 0, index + size, index) if wraps else index
    local, held = info.locate(dim, index)
    is_wrong = ~held if info.has_window(dim) else (index < 0) | (index >= size)
    return torch.where(held, local, index % own).masked_fill(is_wrong, own + 1), held | is_wrong
