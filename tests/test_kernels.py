"""Local rewrites equal the ops that they replace."""

import pytest
import torch
from harness import tensor

from spmd_compiler import kernels

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("size", "kernel", "padding", "dilation"),
    [((9, 8), (7, 7), [3, 0], [1, 1]), ((9,), (2,), [5], [3]), ((4, 5, 6), (1, 3, 2), [1], [2])],
)
def test_depthwise(size, kernel, padding, dilation):
    x, weight, bias = tensor(2, 3, *size), tensor(3, 1, *kernel), tensor(3)
    geometry = [1] * len(size), padding, dilation, False, [0] * len(size), 3
    y = aten.convolution(x, weight, bias, *geometry)
    torch.testing.assert_close(kernels.depthwise(x, weight, bias, *geometry), y)
    backward = torch.randn_like(y), x, weight, [3], *geometry, [True] * 3
    torch.testing.assert_close(kernels.depthwise_backward(*backward), aten.convolution_backward(*backward))
    assert kernels.depthwise(x.float(), weight.float(), None, *geometry) is NotImplemented
