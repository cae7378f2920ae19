"""Scatters on complex tensors, rewritten to run on pairs of real numbers.

Inductor turns these scatters into a write through a view. It does not see that a complex view shares its base's
memory, and may read the base before the write.
"""

from collections.abc import Callable, Sequence

import torch

aten = torch.ops.aten
Tensor = torch.Tensor


def _pairs(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj())


def _strided(
    x: Tensor, source: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    strides, offset = [*(2 * step for step in stride), 1], storage_offset and 2 * storage_offset
    return torch.view_as_complex(aten.as_strided_scatter(_pairs(x), _pairs(source.to(x)), [*size, 2], strides, offset))


def _diagonal(x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    pairs = aten.diagonal_scatter(_pairs(x), _pairs(source.to(x)).mT, offset, dim1 % x.ndim, dim2 % x.ndim)
    return torch.complex(pairs[..., 0], pairs[..., 1])


ON_PAIRS: dict[object, Callable[..., Tensor]] = {
    aten.as_strided_scatter.default: _strided,
    aten.diagonal_scatter.default: _diagonal,
}
