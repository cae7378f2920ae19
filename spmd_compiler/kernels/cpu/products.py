"""Matrix products in float32. `activated` has the positions of the arguments whose GELU is meant."""

from collections.abc import Sequence

import torch

from spmd_compiler.kernels.cpu import cpp_ops

Tensor = torch.Tensor


def mm(left: Tensor, right: Tensor, *, activated: Sequence[int] = ()) -> Tensor:
    return cpp_ops.product(left, right, None, (0 in activated, 1 in activated))


def addmm(
    x: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1, activated: Sequence[int] = ()
) -> Tensor:
    flags = 1 in activated, 2 in activated
    if beta == alpha == 1 and x.shape == right.shape[1:]:
        return cpp_ops.product(left, right, x, flags)
    product = cpp_ops.product(left, right, None, flags) * alpha
    return product + x * beta if beta else product  # with beta 0, x may hold anything
