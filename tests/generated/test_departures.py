"""Results that torch leaves open, or that eager mode's kernel gets wrong, and in which the ranks differ from it.

Each is a strict expected failure. When one starts to pass, let the generator draw it.
"""

import pytest
import torch
from generator import Case, real_ranks
from generator.running import SHARING, run_step
from generator.verification import simulate_case

HAS_AVX = torch.backends.cpu.get_cpu_capability().startswith("AVX")


def differs(raises=AssertionError, condition=True):
    return pytest.mark.xfail(condition, strict=True, raises=raises, reason="torch leaves the result open")


def program(x0, *lines, weights=None, **options):
    """Make a case whose last line assigns its only output."""
    return Case({"x0": x0, **(weights or {})}, list(lines), [lines[-1].partition(" = ")[0]], **options)


def assert_same(case):
    """Compare with a fixed tolerance. `verify` would take some of these differences for rounding."""
    (got, _), expected = simulate_case(case), run_step(case)
    del got[SHARING], expected[SHARING]
    torch.testing.assert_close(got, expected, rtol=0.01, atol=0.001, equal_nan=True)


DEPARTURES = {
    # The order of a sum or product, and the precision inside an op: see torch's note "Numerical accuracy".
    "a partial product overflows beside a zero": program("torch.tensor([0, 1e30, 1e30, 1e30])", "v0 = x0.prod()"),
    "a partial product underflows beside inf": program("torch.tensor([inf, 1e-30, 1e-30, 1e-30])", "v0 = x0.prod()"),
    "var_mean of inf": program("torch.tensor([1, inf, 2, 3])", "v0 = torch.var_mean(x0)[1]"),
    "running mean of inf": program(
        "torch.tensor([[[1, inf, 2, 3], [inf, 1, 2, 3], [1, 2, 3, inf]]])",
        "v0 = F.batch_norm(x0, self.w1, self.w2, training=True)",
        weights={"w1": "torch.zeros(3)", "w2": "torch.ones(3)"},
    ),
    "float16 is kept in float32": program("torch.tensor([300, 300, 2, 3]).half()", "v0 = F.mse_loss(x0, x0 * 0)"),
    "a norm whose squares overflow": program(
        "noise(1, 2, 99, dtype=torch.float32, scale=1e19)", "v0 = F.group_norm(x0, 1)"
    ),
    # The random stream.
    "rand_like of a result whose memory order tracing mispredicts": program(
        "noise(3, 4, 5, 6).permute(2, 0, 3, 1)", "v0 = torch.rand_like(F.batch_norm(x0, None, None, training=True))"
    ),
    # Ties, of which the docs of both ops warn.
    "topk of equal values": program("torch.zeros(40)", "v0 = x0.topk(3)[1]"),
    "two writes to one place": program("noise(60)", "v0 = x0.index_put([x0.gt(0).long() * 59], x0 * 2)", mesh=(3,)),
    # Eager mode repeats one value down the column, points outside the window, and breaks the primitive's own type.
    "antialiased resizing to one column": program(
        "noise(1, 2, 9, 8)", "v0 = F.interpolate(x0, (5, 1), mode='bilinear', antialias=True)"
    ),
    "the index of a max pool's window that holds only padding": program(
        "noise(1, 1, 2, 6)", "v0 = F.max_pool2d(x0, 2, 1, 1, dilation=(3, 1), return_indices=True)[1]"
    ),
    "a primitive under autocast": program(
        "noise(4, 6, dtype=torch.bfloat16)", "v0 = prims.prod(x0, [1])", autocast="bfloat16"
    ),
}


@differs()
@pytest.mark.parametrize("case", DEPARTURES.values(), ids=DEPARTURES)
def test_results_equal_eager_modes(case):
    assert_same(case)


@differs()  # eager mode reads memory that it has not written
def test_a_circular_padding_that_wraps_more_rows_than_it_keeps():
    case = program("noise(2, 2, 4)", "v0 = F.pad(x0, [3, -2], 'circular')")
    got, _ = simulate_case(case)
    torch.use_deterministic_algorithms(True)  # which fills unwritten memory with NaN
    try:
        expected = run_step(case)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(got["v0"], expected["v0"], equal_nan=True)


@differs(condition=HAS_AVX)  # ATen's fault is in that kernel
def test_a_uint8_image_of_many_channels_is_resized_to_one_column():
    image = "noise(2, 6, 9, 8, dtype=torch.uint8, scale=255)"
    assert_same(program(image, "v0 = F.interpolate(x0, (5, 1), mode='bilinear')"))


@differs()  # oneDNN spreads NaN to outputs that do not read it, and to others on a shard
def test_a_bfloat16_convolution_of_nan():
    image, weights = "noise(1, 3, 9, 20, dtype=torch.bfloat16, holes=nan)", {"w1": "noise(2, 3, 1, 3).bfloat16()"}
    case = program(image, "v0 = F.conv2d(x0, self.w1).isnan()", weights=weights)
    in_float64 = case.but(lines=["v0 = F.conv2d(x0.double(), self.w1.double()).isnan()"])
    if torch.equal(run_step(case)["v0"], run_step(in_float64)["v0"]):
        pytest.skip("this CPU's kernel does not spread NaN")
    assert_same(case)


@differs()  # a tie
@pytest.mark.slow
@pytest.mark.ranks
def test_a_max_pool_of_several_nans_through_inductor():
    image = "torch.tensor([[[[1, nan, nan, 2, 3, 4]] * 3]])"
    case = program(image, "v0 = F.max_pool2d(x0, 3, return_indices=True)[1]")
    report = real_ranks.failures_on_ranks({"pool": case})["pool"]
    if report and "v0 differs" not in report:
        pytest.fail(report)  # any other failure is not expected
    assert report is None
