"""A rank's terms of sums in half precision are float32. These run on a GPU and on mock GPUs."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from spmd_compiler.kernels import gradient_launches, wide_gradients
from spmd_compiler.testing import check
from spmd_compiler.torch_private import triton_launches

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
aten = torch.ops.aten


def integers(*shape, dtype=torch.bfloat16):
    """Their sums are exact in float32, in any order, and inexact in half precision."""
    return torch.randint(-30, 31, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


# The input's shape, the weight's, and then stride, padding, dilation, whether it is transposed, and groups.
CONVOLUTIONS = {
    "3x3": ((2, 16, 19, 21), (24, 16, 3, 3), 1, 1, 1, False, 1),
    "fewer outputs": ((1, 24, 9, 70), (8, 24, 3, 2), 1, 2, 2, False, 1),
    "many tiles": ((1, 72, 5, 9), (136, 72, 3, 3), 2, 1, 1, False, 1),
    "stem": ((1, 3, 30, 41), (8, 3, 7, 7), 2, 3, 1, False, 1),
    "volume": ((2, 8, 4, 5, 9), (5, 8, 3, 3, 3), 1, 1, 1, False, 1),
    "line": ((3, 1, 200), (4, 1, 5), 3, 2, 2, False, 1),
    "one column": ((1, 8, 40, 1), (8, 8, 3, 1), 1, 0, 1, False, 1),
    "1x1": ((1, 8, 6, 9), (16, 8, 1, 1), 1, 0, 1, False, 1),
    "1x1 of a batch": ((2, 8, 6, 9), (16, 8, 1, 1), 1, 0, 1, False, 1),
    "transposed": ((1, 8, 6, 9), (8, 16, 3, 4), 2, 1, 1, True, 1),
    "large groups": ((1, 48, 6, 9), (80, 24, 3, 3), 1, 1, 1, False, 2),
    "small groups": ((1, 48, 6, 9), (24, 4, 3, 3), 1, 1, 1, False, 12),
    "depthwise": ((2, 40, 35, 11), (40, 1, 7, 7), 1, 3, 1, False, 40),
    "depthwise row": ((1, 5, 4, 20), (5, 1, 1, 3), 1, 0, 1, False, 5),
    "depthwise with a stride": ((1, 40, 9, 11), (40, 1, 3, 3), 2, 1, 1, False, 40),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.bfloat16) for name in CONVOLUTIONS] + [("3x3", torch.float16), ("depthwise", torch.float16)],
)
def test_a_weight_s_gradient_is_exact(name, dtype):
    shape, of_weight, *numbers, transposed, groups = CONVOLUTIONS[name]
    geometry = *([each] * (len(shape) - 2) for each in numbers), transposed, [0] * (len(shape) - 2), groups
    x, weight = integers(*shape, dtype=dtype), integers(*of_weight, dtype=dtype)
    grad = integers(*aten.convolution(x.double(), weight.double(), None, *geometry).shape, dtype=dtype)
    rest = [grad.shape[1]], *geometry, [False, True, True]
    expected = aten.convolution_backward(grad.double(), x.double(), weight.double(), *rest)[1:]
    backward = wide_gradients.in_float32(aten.convolution_backward, [False, True, True], channels_last=False)

    def inside_a_halo(x):
        return F.pad(x.movedim(1, -1), (0, 0, 1, 2), value=torch.nan).cuda().movedim(-1, 1)[..., 1:-2]

    for place in (torch.Tensor.cuda, inside_a_halo):
        for got, wanted in zip(backward(place(grad), place(x), weight.cuda(), *rest)[1:], expected):
            assert got.dtype == torch.float32 and torch.equal(got.cpu().double(), wanted)


@pytest.mark.short
def test_inductor_launches_the_kernels_itself(monkeypatch):
    """The windows differ where the sizes do not. The operands are a view with gaps, and one that needs a copy."""
    windows = [([3, 3], [1, 1], 1), ([1, 3], [0, 1], 1), ([3, 3], [1, 1], 8), ([3, 3], [1, 1], 2)]

    def gradients(grad, x):
        return [
            wide_gradients.weight_gradient(grad * 2, x[..., 1:-2], kernel, [1, 1], padding, [1, 1], groups)
            for kernel, padding, groups in windows
        ]

    grad, x = integers(2, 8, 20, 11), integers(2, 20, 14, 8).movedim(-1, 1)
    monkeypatch.setenv("MOCK_CUBIN", "1")
    monkeypatch.setattr(triton_launches, "_result", mock.Mock(wraps=triton_launches._result))
    triton_launches.lower(wide_gradients.weight_gradient, gradient_launches.of_weight)
    compiled = torch.compile(gradients, fullgraph=True)
    compiled(grad.cuda(), x.cuda())
    triton_launches._result.reset_mock()
    for got, (kernel, padding, groups) in zip(compiled(grad.cuda(), x.cuda()), windows, strict=True):
        shape = 8, 8 // groups, *kernel
        expected = torch.nn.grad.conv2d_weight(x[..., 1:-2].double(), shape, 2 * grad.double(), 1, padding, 1, groups)
        assert torch.equal(got.movedim(-1, 1).cpu().double(), expected)
    triton_launches._result.assert_not_called()


@pytest.mark.parametrize("groups", [1, 8])
def test_a_kernel_runs_again_at_other_addresses_and_in_another_type(groups):
    """The image is wide, so that many parts are added."""
    shape, geometry = (1, 1, 8448 if groups == 1 else 530, 8), ([1, 1], [0, 1], [1, 1], groups)
    for dtype, offset in [(torch.bfloat16, 0), (torch.bfloat16, 8), (torch.bfloat16, 1), (torch.float16, 0)]:
        values = integers(torch.Size(shape).numel() + offset, dtype=dtype)
        x, on_gpu = (each[offset:].view(shape).movedim(-1, 1) for each in (values.double(), values.cuda()))
        expected = torch.nn.grad.conv2d_weight(x, (8, 8 // groups, 1, 3), x, *geometry)
        got = wide_gradients.weight_gradient(on_gpu, on_gpu, [1, 3], *geometry)
        assert torch.equal(got.movedim(-1, 1).cpu().double(), expected)


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16, device="cuda")


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x @ ones(8, 2), marks=pytest.mark.short),
        lambda x: F.linear(x, ones(2, 8), ones(2)),
        lambda x: torch.baddbmm(ones(2), x[None], ones(1, 8, 2), beta=2, alpha=0.5),
        lambda x: F.conv1d(x[..., None], ones(2, 8, 1)),
        pytest.param(
            lambda x: torch.nn.grad.conv1d_weight(ones(1, 2, 10)[..., :8], (3, 2, 1), x[None]), id="1x1 weight"
        ),
        pytest.param(
            lambda x: torch.nn.grad.conv1d_weight(ones(1, 2, 10), (3, 2, 3), x[None]), marks=pytest.mark.short
        ),
    ],
)
def test_terms_that_cancel_between_ranks(function):
    x = torch.tensor([302.0] + [300.0] * 3 + [-300.0] * 3 + [-298.0]).bfloat16().repeat(3, 1).cuda()
    report = check(function, x, mesh=2, shard=-1, strict=True, tolerance=0)
    assert {"all_reduce", "reduce_scatter"} & {each.kind for each in report.plan.collectives}


@pytest.mark.parametrize(("stride", "ranks"), [(1, 4), (2, 3)])
def test_a_pool_s_terms_are_added_to_their_rows(stride, ranks):
    """The sums are small, since a mock GPU's own pool rounds after each term."""

    def gradient(x):
        geometry = [5, 5], [stride] * 2, [2, 2], [1, 1], False
        values, indices = aten.max_pool2d_with_indices(x, *geometry)
        return aten.max_pool2d_with_indices_backward(values % 7, x, *geometry, indices)

    report = check(gradient, integers(1, 2, 5, 47).cuda(), mesh=ranks, shard=-1, strict=True, tolerance=0)
    assert [each.kind for each in report.plan.collectives] == ["halo", "all_gather"]  # the terms, then the output
