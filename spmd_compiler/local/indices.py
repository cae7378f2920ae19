"""Indices into a whole tensor, as indices into a rank's part of it."""

from __future__ import annotations

import torch

from spmd_compiler.local.site import Tile

Tensor = torch.Tensor


def localized(tile: Tile, dim: int, index: Tensor, wraps: bool = False) -> tuple[Tensor, Tensor]:
    """The local rows, and which of them are meant. The others are valid, and spread so that atomics do not collide.

    An index that is out of range stays so, even with a spare row, and so does one outside a halo: both must raise.
    """
    size, own, index = tile.whole[dim], tile.shape[dim], index.long()
    index = torch.where(index < 0, index + size, index) if wraps else index
    local, held = tile.locate(dim, index)
    is_wrong = ~held if tile.has_window(dim) else (index < 0) | (index >= size)
    return torch.where(held, local, index % own).masked_fill(is_wrong, own + 1), held | is_wrong
