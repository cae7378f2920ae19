"""The comparison with eager mode notices small planted errors, and accepts rounding."""

import pytest
import torch
from generator import Case
from generator.oracle import assert_equal
from generator.running import run_step


def assert_noticed(case, change, name="v0"):
    """Pretend that the ranks returned eager mode's results, with `change` applied to one."""
    expected = run_step(case)
    with pytest.raises(AssertionError, match=f"{name} differs"):
        assert_equal(case, expected | {name: change(expected[name])}, expected)


def softmax_of(dtype):
    return Case({"x0": f"noise(4, 50, dtype=torch.{dtype}).requires_grad_()"}, ["v0 = x0.tanh().softmax(-1)"], ["v0"])


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_an_error_in_the_last_place_is_rounding(dtype):
    expected = run_step(case := softmax_of(dtype))
    is_weak = assert_equal(case, expected | {"v0": expected["v0"].nextafter(expected["v0"] * 2)}, expected)
    assert not is_weak


@pytest.mark.parametrize(
    ("dtype", "error"), [("float64", 3e-12), ("float32", 2e-5), ("float16", 0.04), ("bfloat16", 0.25)]
)
def test_a_small_relative_error_is_noticed(dtype, error):
    assert_noticed(softmax_of(dtype), lambda x: x * (1 + error))


def test_a_small_error_in_a_gradient_is_noticed():
    assert_noticed(softmax_of("float64"), lambda x: x * (1 + 3e-12), "x0.grad")


PLANTED = {
    "tiny values": ("noise(4, 9, scale=1e-150)", "x0 * 3", lambda x: x * (1 + 1e-11)),
    "complex values": ("noise(4, 9, dtype=torch.complex64)", "x0 * x0", lambda x: x * (1 + 1e-4j)),
    "a cast to float16": ("noise(4, 9, dtype=torch.float32)", "x0.half().float()", lambda x: x * (1 + 1e-4)),
    "a cast to float8": ("noise(4, 9)", "x0.to(torch.float8_e5m2)", lambda x: (x.float() * 1.2).to(x.dtype)),
    "an index among ties": ("noise(4, 9).sign()", "x0.half().argmax(-1)", lambda x: x + 1),
    "a large integer": ("noise(4, 9, dtype=torch.int64, scale=2**62)", "x0 - 1", lambda x: x + 1),
    "NaN that rounding cannot cause": ("noise(4, 9)", "x0.relu().sqrt()", lambda x: x * torch.nan),
    "beside a NaN that rounding can cause": ("noise(4, 9)", "(x0.abs() - x0).sqrt()", lambda x: x * (1 + 1e-6)),
}


@pytest.mark.parametrize(("tensor", "expression", "change"), PLANTED.values(), ids=PLANTED)
def test_a_planted_error_is_noticed(tensor, expression, change):
    assert_noticed(Case({"x0": tensor}, [f"v0 = {expression}"], ["v0"]), change)


def test_other_random_numbers_in_eager_mode_excuse_no_error():
    case = Case({"x0": "noise(4, 9)"}, ["v0 = x0 + torch.rand_like(x0)"], ["v0"], own_random=True)
    expected = run_step(case)
    expected["v0"] = expected["v0"].flip(0)  # as if on one rank, with our own random numbers
    with pytest.raises(AssertionError, match="v0 differs"):
        assert_equal(case, expected | {"v0": expected["v0"] + 1e-9}, expected)


def test_half_precision_terms_that_cancel_excuse_no_rounding_of_their_partial_sums():
    tensors = {"x0": "torch.tensor([[256, 1, -256, 0]]).bfloat16()", "w1": "torch.ones(4, 2).bfloat16()"}
    assert_noticed(Case(tensors, ["v0 = x0 @ self.w1"], ["v0"]), torch.zeros_like)


TRAINED = {"x0": "noise(4, 9).requires_grad_()", "w1": "noise(9).requires_grad_()", "w2": "noise(9)"}
CHAIN = ["v0 = x0.sin()", "v1 = v0 * 2"]
RECORD = "v0.register_hook(lambda g: self.seen.append(('h0', g)))"
RAISE = "if self.fails: raise ValueError"
# The right lines, those of a faulty compiler, the case's options, and the complaint.
MISCOMPILED = {
    "zeros for None": (
        ["v0 = x0 * self.w1", "v1 = x0 * 2"],
        ["v0 = x0 * self.w1", "v1 = x0 * 2 + 0 * v0"],
        {"unused": ("v0",)},
        "w1.grad is None or missing only in one process",
    ),
    "a returned sibling": (CHAIN, ["v0 = x0.sin()", "v1 = x0.sin() * 2"], {"wrt": ("v0",)}, "v0.grad differs"),
    "a kept sibling": (
        [*CHAIN, "self.kept['k0'] = v0"],
        [*CHAIN, "self.kept['k0'] = v0.clone()"],
        {"by": "inputs"},
        "k0.grad is None",
    ),
    "a hook that runs twice": ([*CHAIN, RECORD], [*CHAIN, RECORD, RECORD], {"by": "backward"}, "h0 in turn 1"),
    "a lost retain_grad": ([*CHAIN, "v0.retain_grad()"], [*CHAIN, "v1.retain_grad()"], {}, "v0.retained is None"),
    "a write that is lost in an error": (
        ["self.w2.zero_()", RAISE, *CHAIN],
        [RAISE, "self.w2.zero_()", *CHAIN],
        {"calls": 2, "before": ("self.fails = call == 0 and ValueError",)},
        "w2 after call 0 raised differs",
    ),
    "another type in the state": (
        [*CHAIN, "self.w2 = self.w2 * 2"],
        [*CHAIN, "self.w2 = (self.w2 * 2).as_subclass(type('Wrapper', (torch.Tensor,), {}))"],
        {},
        "w2 is a Wrapper",
    ),
}


@pytest.mark.parametrize(("right", "wrong", "options", "complaint"), MISCOMPILED.values(), ids=MISCOMPILED)
def test_a_fault_that_leaves_the_outputs_right_is_noticed(right, wrong, options, complaint):
    case = Case(TRAINED, right, ["v0", "v1"], **options)
    with pytest.raises(AssertionError, match=complaint):
        assert_equal(case, run_step(case.but(lines=wrong)), run_step(case))
