"""Our own ops that passes and kernels refer to, and not only their rules."""

import torch

from spmd_compiler.local import own_ops


@own_ops.define("moments(Tensor x, int[] dims, bool may_be_huge) -> Tensor")
def moments(x: torch.Tensor, dims: list[int], may_be_huge: bool) -> torch.Tensor:
    """Stack the count, mean and variance along a new first dimension. The reduced dimensions stay, with size 1."""
    return x.new_empty([3, *(1 if dim in dims else size for dim, size in enumerate(x.shape))])


SEED_ARGUMENTS = (0, 1 << 31, [2])


@own_ops.define("uniform(Tensor seed, int start, int[] size, ScalarType dtype) -> Tensor")
def uniform(seed: torch.Tensor, start: int, size: list[int], dtype: torch.dtype) -> torch.Tensor:
    return seed.new_empty(size, dtype=dtype)
