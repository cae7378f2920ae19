"""Sums in half precision whose terms cancel between ranks. One process rounds only their total."""

import pytest
import torch
import torch.nn.functional as F
from harness import inner_collectives, placements_of, simulate

import spmd_compiler
from spmd_compiler.testing import check

CANCELLING = torch.tensor([302.0] + [300.0] * 3 + [-300.0] * 3 + [-298.0]).bfloat16().repeat(3, 1)
BF16 = torch.bfloat16


def ones(*shape):
    return torch.ones(shape, dtype=BF16)


@torch.library.custom_op("half_precision::row_sums", mutates_args=())
def row_sums(x: torch.Tensor) -> torch.Tensor:
    return x.sum(-1)


row_sums.register_fake(lambda x: x.new_empty(x.shape[0]))
spmd_compiler.register_rule(row_sums, "hw->h", summed="w")

SUMS = {
    "mm": lambda x: x @ ones(8, 2),
    "linear": lambda x: F.linear(x, ones(2, 8), ones(2)).t() * 2,
    "bmm": lambda x: torch.bmm(x[None], ones(1, 8, 2)),
    "baddbmm": lambda x: torch.baddbmm(ones(2), x[None], ones(1, 8, 2), beta=2, alpha=0.5),
    "dot": lambda x: x[0] @ ones(8),
    "mv": lambda x: x @ ones(8),
    "einsum": lambda x: torch.einsum("ik,jk->ji", x, ones(2, 8)),
    "channels": lambda x: F.conv1d(x[..., None], ones(2, 8, 1), ones(2)),
    "weight": lambda x: torch.nn.grad.conv1d_weight(x[None], (2, 3, 1), ones(1, 2, 8)),
    "transposed weight": lambda x: backward(ones(1, 2, 8), x[None], ones(3, 2, 1), True)[1],
    "bias": lambda x: backward(x[None], ones(1, 2, 8), ones(3, 2, 1), False)[2],
    "custom": row_sums,
}


def backward(grad, x, weight, transposed):
    geometry = [1], [0], [1], transposed, [0], 1
    return torch.ops.aten.convolution_backward(grad, x, weight, [grad.shape[1]], *geometry, [False, True, True])


@pytest.mark.parametrize("name", SUMS)
def test_only_the_total_is_rounded(name):
    plan = simulate(lambda x: SUMS[name](x).abs(), CANCELLING, mesh=(2,), tolerance=0)
    assert set(inner_collectives(plan)) <= {"all_reduce", "reduce_scatter"}
    assert any("Partial(sum)" in node.placements for node in plan.nodes)


@pytest.mark.parametrize("name", ["linear", "weight", "custom"])
def test_only_the_total_is_rounded_op_by_op(name):
    with torch.compiler.set_stance("force_eager"):
        report = check(SUMS[name], CANCELLING, mesh=2, shard=-1, strict=True, tolerance=0)
    assert "all_reduce" in {each.kind for each in report.plan.collectives}


def integers(*shape, largest):
    """Their sums are exact in float32, in any order, and inexact in half precision."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-largest, largest + 1, shape, generator=generator).to(BF16)


def exactly(function, *args, **options):
    """Compare the result, and the gradients for a fixed one of the result, with the float64 ones rounded once."""
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("without oneDNN, eager mode's own convolutions round each tap")

    def step(*args):
        *args, tangent = [x.double() if type(x) is torch.Tensor else x for x in args]
        result, pull = torch.func.vjp(function, *args)
        return [x.to(BF16) for x in (result, *pull(tangent + result * 0))]

    tangent = integers(*function(*(x.double() for x in args)).shape, largest=200)
    return simulate(step, *args, tangent, tolerance=0, **options)


def test_a_convolution_s_backward_reads_a_halo_in_half_precision():
    x, weight = integers(1, 2, 24, largest=9), integers(3, 2, 3, largest=9)
    plan = exactly(lambda x, weight: F.conv1d(x * 1, weight, padding=1), x, weight)
    assert placements_of(plan, "aten.convolution_backward") == [("Shard(2)",), ("Partial(sum)",)]
    assert [each.bytes for each in plan.collectives if each.kind == "halo"] == [2 * 2 * 2, 2 * 3 * 2]


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation", "width", "ranks"),
    [(3, 1, 0, 1, 13, 3), (7, 2, 3, 1, 11, 3), (4, 3, 1, 2, 20, 2), (3, 1, 2, 1, 2, 3)],
)
@pytest.mark.parametrize("convolve", [F.conv1d, F.conv_transpose1d])
def test_windows(convolve, kernel, stride, padding, dilation, width, ranks):
    x, weight = integers(1, 2, width + 2 * (convolve is not F.conv1d), largest=200), integers(2, 2, kernel, largest=9)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    plan = exactly(lambda x, weight: convolve(x * 1, weight, **geometry), x, weight, mesh=(ranks,))
    assert set(inner_collectives(plan)) <= {"halo", "all_reduce"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.avg_pool2d(x * 1, (1, 4), 1),
        lambda x: F.interpolate(x * 1, scale_factor=2, mode="bilinear"),
        lambda x: F.pad(x * 1, (5, 5, 0, 0), "reflect"),
    ],
)
def test_rows_that_are_added_back(function):
    assert inner_collectives(exactly(function, integers(1, 2, 2, 12, largest=200))) == {"halo": 2}


def test_the_predicted_peak_counts_copies_in_float32():
    """The input and the result's gradient, and both again at twice the size."""
    x, model = torch.empty(1, 8, 4000, dtype=BF16), torch.nn.Conv1d(8, 8, 3, padding=1).bfloat16()
    plan = spmd_compiler.explain(model, x, mesh=2, shard=-1, dtensors=True)
    assert plan.peak_bytes_per_rank > 6 * x.nbytes / 2
