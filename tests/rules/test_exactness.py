"""Results that are easy to get almost right: picked pixels, rounded integers, and numbers near overflow."""

import pytest
import torch
import torch.nn.functional as F
from harness import inner_collectives, on_simulated_ranks, simulate, tensor

from spmd_compiler import SpmdError
from spmd_compiler.testing import check


def numbered(*shape, dtype):
    return torch.randperm(torch.Size(shape).numel()).view(shape).to(dtype).requires_grad_(dtype.is_floating_point)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(
    ("shape", "dtype", "resizing"),
    [
        ((1, 1, 80, 90), torch.float32, {"scale_factor": 1.01}),
        ((1, 1, 30, 40), torch.float32, {"scale_factor": 1.01}),
        ((1, 1, 2, 2), torch.float32, {"size": (130, 41)}),
        ((1, 1, 2, 8), torch.float64, {"size": (130, 110)}),
        ((1, 1, 2, 8), torch.float64, {"size": (18, 110)}),
        ((1, 4, 2, 8), torch.float64, {"size": (130, 110)}),
        ((1, 1, 2, 3, 14), torch.float32, {"scale_factor": (30, 9, 2.03)}),
        ((1, 2, 14), torch.uint8, {"size": 46}),
    ],
)
def test_nearest_picks_the_pixels_of_eager_mode(shape, dtype, resizing, mode):
    x = numbered(*shape, dtype=dtype)
    if shape[1] == 4:  # such a tensor takes another kernel
        x = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    plan = simulate(lambda x: F.interpolate(x * 1, mode=mode, **resizing), x, mesh=(2,))
    assert set(inner_collectives(plan)) <= {"halo"}


@pytest.mark.parametrize(("mesh", "shard"), [((3,), -1), ((4, 2), (0, 1))])
def test_product_of_complex_numbers(mesh, shard):
    x = tensor(3, 7, dtype=torch.complex128).detach()
    plan = simulate(lambda x: (x.prod(-1), x.prod()), x, mesh=mesh, shard=shard)
    assert all(each.bytes <= 2 * 3 * x.itemsize for each in plan.collectives)


def test_variance_of_complex_numbers_stays_split():
    plan = simulate(lambda x: torch.std_mean(x.conj(), (0, 1)), tensor(3, 7, dtype=torch.complex128))
    assert inner_collectives(plan, "forward").keys() <= {"all_gather"}


@pytest.mark.parametrize("count_include_pad", [False, True])
@pytest.mark.parametrize("count", [2, 3])
def test_average_of_integers(count, count_include_pad):
    pool, x = getattr(F, f"avg_pool{count}d"), torch.randint(-(2**58), 2**58, (1, 2, *(4, 9, 14)[-count:]))
    simulate(lambda x: pool(x, 3, 2, 1, True, count_include_pad), x)


CANCELLING = torch.tensor([30000.0] * 4 + [-30000.0] * 3 + [-29984.0]).half().repeat(3, 1)


def ones(*shape):
    return torch.ones(shape, dtype=torch.float16)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ ones(8, 2),
        lambda x: F.linear(x, ones(2, 8), ones(2)).t() * 2,
        lambda x: torch.bmm(x[None], ones(1, 8, 2)),
        lambda x: x[0] @ ones(8),
        lambda x: F.conv1d(x[..., None], ones(2, 8, 1), ones(2)),
        lambda x: torch.nn.grad.conv1d_weight(x[None], (2, 3, 1), ones(1, 2, 8)),
        lambda x: x.sum(-1),
    ],
)
def test_half_terms_may_exceed_their_sum(function):
    assert function(CANCELLING).abs().max() <= 34
    simulate(function, CANCELLING, mesh=(2,))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.var(-1),
        lambda x: (x * 1e3).std(-1),
        lambda x: (x * 0 + 1e30).var(-1),
        lambda x: F.instance_norm(x[None]),
    ],
)
def test_large_values_beside_an_empty_shard(function):
    x = 1e20 * (1 + 1e-2 * torch.randn(4, 3))
    assert function(x).isfinite().all()
    simulate(function, x, mesh=(4,))


def test_circular_padding_that_wraps_more_than_it_keeps():
    """Eager mode leaves the first column undefined."""
    simulate(lambda x: F.pad(x, (5, -1, -1, 0), "circular")[..., 1:], tensor(1, 2, 3, 5).detach())
    with pytest.raises(SpmdError, match="crops all rows"):
        simulate(lambda x: F.pad(x, (1, -5), "circular"), tensor(1, 2, 5))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("options", [{"size": (9, 7)}, {"size": (17, 41), "align_corners": True}, {"size": (3, 21)}])
def test_nan_spreads_through_a_weight_of_zero(mode, options):
    x = torch.randn(1, 2, 9, 21, dtype=torch.float64).masked_fill(torch.rand(9, 21) < 0.05, torch.nan)
    check(lambda x: F.interpolate(x * 2, mode=mode, **options), x, mesh=(3,), shard=-1, strict=True)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64])
@pytest.mark.filterwarnings("ignore::spmd_compiler.FallbackWarning")
def test_labels_among_unsigned_integers(dtype):
    labels, wanted = torch.randint(-99, 99, (3, 31)).to(dtype), torch.arange(-40, 40).to(dtype)
    check(torch.isin, labels, wanted, mesh=(3,), shard=-1)


@pytest.mark.parametrize("shape", [(8, 8), (8, 30), (30, 8)])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_scale_that_leaves_a_size_unchanged(mode, antialias, shape):
    x = tensor(1, 2, *shape)
    simulate(lambda x: F.interpolate(x, scale_factor=1.1, mode=mode, antialias=antialias), x, shard=-1)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x: x.mean(dtype=torch.half), [1e5, 0, 0, 0, 0, 0]),
        (lambda x: x.sum(dtype=torch.half), [2049, -2048, 0, 0, 0, 0]),
        (lambda x: x.sum() * 1e30, [1e10, 0, -1e10, 0, 0, 0]),
        (lambda x: x.sum() / 0, [1, 1, -1, 0, 0, 0]),
        (lambda x: torch.add(x.sum(), (x * 1).sum(), alpha=1e30), [1e10, 0, -1e10, 0, 0, 0]),
    ],
)
def test_terms_are_scaled_and_rounded_where_eager_mode_does_it(function, values):
    check(function, torch.tensor(values, dtype=torch.float32), mesh=(3,), shard=-1, strict=True, tolerance=0)


def test_resized_bytes_where_a_shard_has_one_column():
    picture = torch.randint(256, (1, 4, 3, 11), dtype=torch.uint8).mT
    check(lambda x: F.interpolate(x, (24, 3), mode="bilinear"), picture, mesh=(3,), shard=-1, strict=True)


@pytest.mark.parametrize(
    ("shape", "kernel", "geometry", "dtype"),
    [
        ((1, 1, 9, 2), (5, 1, 5, 5), {"stride": (1, 3), "padding": 2}, torch.float32),
        ((2, 16, 12, 12), (5, 16, 3, 4), {"stride": 4, "padding": (1, 0), "dilation": (2, 1)}, torch.bfloat16),
        ((2, 2, 1, 5, 12), (4, 1, 3, 5, 4), {"padding": (1, 0, 0), "groups": 2}, torch.bfloat16),
    ],
)
def test_a_convolution_of_a_single_window(shape, kernel, geometry, dtype):
    """Eager mode's own kernel is wrong for some of these, so float64 is the reference."""
    x, weight = torch.randn(shape).to(dtype), torch.randn(kernel).to(dtype)
    convolve, last = (F.conv2d, torch.channels_last) if len(shape) == 4 else (F.conv3d, torch.channels_last_3d)
    run = on_simulated_ranks(lambda x, weight: convolve(x * 1, weight, **geometry))
    got = run(*(torch.empty_like(each, memory_format=last).copy_(each) for each in (x, weight)))
    torch.testing.assert_close(got, convolve(x.double(), weight.double(), **geometry).to(dtype), rtol=0.02, atol=0.02)
