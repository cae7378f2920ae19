"""What a GPU makes of NaN in a cast, a grid and attention, and layers for which it has kernels of its own."""

from math import nan

import mock_cuda
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from spmd_compiler.testing import check

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_a_real_gpu = pytest.mark.skipif(mock_cuda.ACTIVE, reason="a mock GPU computes this as a CPU does")


def with_a_nan(*shape, dtype=torch.float32):
    x = torch.randn(shape, dtype=dtype)
    x.view(-1)[-8] = nan
    return x.cuda().requires_grad_()


@pytest.mark.parametrize("dtype", [torch.int64, pytest.param(torch.int32, marks=needs_a_real_gpu)])
def test_an_index_that_is_cast_from_nan(dtype):
    def read(x):
        index = (torch.arange(64, device=x.device) + x[0].tanh()).floor().to(dtype) + 1
        return x.nan_to_num()[:, index.clamp(0, 63)]

    check(read, with_a_nan(1, 64), mesh=4, shard=-1, strict=True)


@pytest.mark.parametrize("padding", ["zeros", pytest.param("border", marks=needs_a_real_gpu)])
def test_a_warp_by_nan(padding):
    def warp(x, flow):
        axes = [torch.linspace(-1, 1, size, device=x.device) for size in x.shape[2:]]
        grid = torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], -1) + flow.tanh() / 50
        return F.grid_sample(x * 2, grid, padding_mode=padding, align_corners=True)

    check(
        warp, torch.randn(1, 3, 4, 64).cuda().requires_grad_(), with_a_nan(1, 4, 64, 2), mesh=4, shard=-1, strict=True
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_a_nan_query_in_a_masked_ring(transposed):
    def attend(x, mask):
        x = x.mT.contiguous().mT if transposed else x
        return F.scaled_dot_product_attention(x * 2, x.nan_to_num(), x.nan_to_num().sin(), mask).detach()

    mask = (torch.arange(96) < 40).cuda()[None]
    check(attend, with_a_nan(1, 1, 96, 64, dtype=torch.float16), mask, mesh=3, shard=2)


@needs_a_real_gpu
@pytest.mark.filterwarnings("ignore::spmd_compiler.FallbackWarning")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer(layer, autocast):
    with torch.autocast("cuda", torch.bfloat16, autocast):
        check(layer(8, 8).cuda(), torch.randn(3, 6, 8).cuda(), shard=1, tolerance=0.1 if autocast else None)
