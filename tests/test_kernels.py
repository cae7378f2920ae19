"""Local rewrites equal the ops that they replace."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import traced
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from spmd_compiler import ir
from spmd_compiler.kernels import KERNELS, gelu, kernel_for, reductions
from spmd_compiler.options import Options
from spmd_compiler.passes.localize import localize
from spmd_compiler.pipeline import Planner

aten = torch.ops.aten
FORWARD, BACKWARD = aten.convolution.default, aten.convolution_backward.default


@st.composite
def convolutions(draw):
    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(dims)]

    dims, kind = draw(st.integers(1, 3)), draw(st.sampled_from(["patches", "skipping", "depthwise", "dense", "any"]))
    kernel, padding, dilation, stride = each(1, 3), each(0, 3), each(1, 2), [1] * dims
    inputs, outputs, groups, transposed = draw(st.integers(1, 4)), draw(st.integers(1, 4)), 1, False
    size = [extra + step * (taps - 1) for extra, step, taps in zip(each(1, 4), dilation, kernel)]
    if kind == "patches":
        stride, padding, dilation, size = kernel, [0] * dims, [1] * dims, [a * b for a, b in zip(kernel, each(1, 3))]
    elif kind == "skipping":
        kernel, padding, stride = [1] * dims, [0] * dims, each(1, 3)
    elif kind == "depthwise":
        groups = outputs = inputs
    elif kind == "any":
        stride, groups, transposed = each(1, 2), draw(st.integers(1, 2)), draw(st.booleans())
        inputs, outputs = inputs * groups, outputs * groups
        assume(not transposed or all(2 * pad < extent for pad, extent in zip(padding, size)))
    channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    geometry = stride, padding, dilation, transposed, [0] * dims, groups
    return (draw(st.integers(1, 2)), inputs, *size), (*channels, *kernel), outputs, geometry


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@settings(max_examples=300)
@given(convolutions())
def test_convolutions(dtype, case):
    x, weight, bias = (torch.randn(shape, dtype=dtype) for shape in case[:3])
    kernels, geometry = KERNELS["cpu", dtype], case[3]
    close = {"rtol": 1e-4, "atol": 1e-4} if dtype == torch.float32 else {}  # sums in another order
    y = FORWARD(x, weight, bias, *geometry)
    torch.testing.assert_close(kernels[FORWARD](x, weight, bias, *geometry), y, **close)
    backward = torch.randn_like(y), x, weight, list(bias.shape), *geometry, [True] * 3
    torch.testing.assert_close(kernels[BACKWARD](*backward), BACKWARD(*backward), **close)


@pytest.mark.parametrize("dims", [[0, 2, 3], [2, 3], [-1], [1], [0, 1, 2, 3], [0]])
@pytest.mark.parametrize("width", [7, 32, 1040])
@pytest.mark.parametrize("keepdim", [False, True])
def test_reductions(dims, width, keepdim):
    x = (torch.randn(2, 3, 5, width, dtype=torch.float64) + 1000).to(memory_format=torch.channels_last)
    torch.testing.assert_close(reductions.total(x, dims, keepdim), x.sum(dims, keepdim))
    options = {"correction": 0, "keepdim": keepdim}
    torch.testing.assert_close(reductions.var_mean(x, dims, **options), torch.var_mean(x, dims, **options))


def test_gelu_is_right_to_rounding():
    x = torch.cat([torch.linspace(-8, 8, 400_001), torch.tensor([-1e30, -1e4, 0, 1e-20, 1e4, 1e30])])
    ones = torch.ones_like(x)
    assert ((gelu.forward(x) - F.gelu(x.double())).abs() <= 4e-7 * x.abs()).all()
    assert (gelu.backward(ones, x) - aten.gelu_backward(ones.double(), x.double())).abs().max() < 4e-7
    assert gelu.forward(torch.tensor(math.nan)).isnan() and gelu.backward(ones[0], torch.tensor(math.nan)).isnan()
    assert torch.equal(gelu.forward(x, approximate="tanh"), F.gelu(x, approximate="tanh"))


@pytest.mark.parametrize(("enabled", "op"), [(True, "aten.mm"), (False, "aten.convolution")])
def test_the_pass_can_be_switched_off(enabled, op):
    planner = Planner(*traced(F.conv2d, torch.ones(1, 8, 64, 64), torch.ones(8, 8, 1, 1)), Options(kernels=enabled))
    names = set(map(ir.op_name, localize(planner.partition((2,)), (0,), {(0,): "world"}).graph.nodes))
    assert names & {"aten.mm", "aten.convolution"} == {op}


def test_no_kernel_is_used_on_a_device_where_it_was_not_measured():
    assert kernel_for(FORWARD, [torch.empty(1 << 20)])
    assert not kernel_for(FORWARD, [torch.empty(1 << 20, device="meta")])
