"""The weight's gradient of a 7x7 depthwise convolution in float32, as a reduction that Inductor compiles for a GPU.

cuDNN has quick channels-last kernels for it in half precision and for smaller windows. Here it falls back to one that
takes ten times as long on an H100, and over half of a ConvNeXt's step.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from spmd_compiler.local.memory_order import is_channels_last
from spmd_compiler.torch_private import inductor

WINDOW = 7


def is_slow_in_cudnn(x: torch.Tensor, weight: torch.Tensor, geometry: Sequence[Any]) -> bool:
    """`geometry` holds the arguments of `convolution_backward` from `stride` to `groups`."""
    stride, _, dilation, transposed, _, groups = geometry
    is_plain = {*stride, *dilation} == {1} and not transposed
    is_depthwise = weight.shape == (x.shape[1], 1, WINDOW, WINDOW) and groups == x.shape[1] > 1
    return (
        x.is_cuda and x.dtype == torch.float32 and x.numel() > 0 and is_plain and is_depthwise and is_channels_last(x)
    )


def weight_gradient(grad: torch.Tensor, x: torch.Tensor, padding: Sequence[int]) -> torch.Tensor:
    """Compute result[c, 0, i, j], the sum of grad[n, c, h, w] * padded[n, c, h + i, w + j] over n, h and w."""
    # Each is read many times, so Inductor must not fuse what makes it into the reduction.
    grad, x = (inductor.materialized(each, each.stride()).permute(0, 2, 3, 1) for each in (grad, x))
    above, left = padding[0], padding[-1]
    rows = F.pad(x, (0, 0, left, left, above, above)).unfold(1, WINDOW, 1).permute(0, 1, 2, 4, 3)  # [n, h, w, i, c]
    # One sum for each j, which Inductor runs in one loop. They share their loads of the gradient.
    columns = [(grad[:, :, :, None] * rows[:, :, j : j + grad.shape[2]]).sum((0, 1, 2)) for j in range(WINDOW)]
    return torch.stack(columns, 1).permute(2, 0, 1)[:, None]
