"""A fixed few of the drawn programs, and the generator's own parts. `scripts/soak` draws fresh ones."""

import pytest
import torch
from generator import Case, draw, real_ranks, soak, verify
from generator.case import BREAK, RETURN
from generator.drawing import RefusingOpenResults
from generator.running import run_step
from generator.shrinking import shrink
from generator.verification import refusal_of

from spmd_compiler import SpmdError
from spmd_compiler.rules import REGISTRY

# 0 has hundreds of ops to plan, and 11 writes an input outside its call, which we refuse.
SEEDS = [*range(1, 11), *range(12, 21)]


@pytest.mark.parametrize("seed", SEEDS)
def test_simulated(seed):
    verify(draw(seed))


@pytest.mark.slow
@pytest.mark.ranks
def test_through_inductor_on_real_ranks():
    cases = {seed: real_ranks.compiled_case(seed, max_ranks=2) for seed in range(3)}
    assert real_ranks.failures_on_ranks(cases) == dict.fromkeys(cases)


def test_only_a_write_outside_the_call_counts_as_refused():
    lines = ["v0 = x0.softmax(-1)", RETURN, "x0.neg_()"]
    case = Case({"x0": "noise(4, 6).requires_grad_()"}, lines, ["v0"], mode="compile", leaves=False)
    with pytest.raises(SpmdError, match="modified by an inplace operation") as raised:
        verify(case)
    assert refusal_of(case, raised.value)
    assert not refusal_of(case.but(lines=[lines[0], BREAK, lines[2]]), raised.value)


@pytest.mark.parametrize(("compared", "refused", "passes"), [(95, 5, True), (94, 6, False), (0, 1, False)])
def test_a_soak_fails_if_we_refuse_too_many_programs(compared, refused, passes):
    outcomes = [soak.Outcome(0, findings=object())] * compared + [soak.Outcome(0, refusal="no")] * refused
    assert soak.has_passed(outcomes) == passes


def test_a_seed_always_draws_the_same_program():
    assert draw(7) == draw(7) != draw(8)


def test_no_program_is_drawn_whose_norm_overflows_in_eager_mode():
    case = Case({"x0": "noise(1, 2, 99, dtype=torch.float32, scale=1e19)"}, ["v0 = F.group_norm(x0, 1)"], ["v0"])
    assert not run_step(case)["v0"].any()
    with pytest.raises(OverflowError):
        run_step(case, within=RefusingOpenResults())


def test_a_script_is_shrunk_with_its_program():
    hooks = ("self.w1.register_hook(lambda g: -g)", "self.m2.register_forward_hook(lambda m, i, o: o * 3)")
    tensors = {"x0": "noise(4, 6)", "w1": "noise(6).requires_grad_()", "m2": "nn.Tanh()"}
    case = Case(tensors, ["v0 = x0 * self.w1", "v1 = self.m2(v0)"], ["v0", "v1"], before=hooks, wrt=("v0",))
    small = shrink(case, lambda each: "v1" in each.outputs and run_step(each)["v1"].abs().max() > 1)
    assert small == Case({"x0": "noise(4, 6)", "m2": "nn.Tanh()"}, ["v1 = self.m2(x0)"], ["v1"], before=hooks[1:])
    printed = []
    exec(small.as_test("small") + "test_small()", {"Case": Case, "verify": printed.append})
    assert printed == [small]


def test_a_fault_is_shrunk_and_printed_as_a_test(monkeypatch):
    lines = ["v0 = x0.sin()", "v1 = v0 * self.w1", "v2 = v1.sum(0)", "v3 = v1.cos()", "v4 = v3 + v2"]
    case = Case({"x0": "noise(4, 6)", "w1": "noise(6)"}, lines, ["v4"], mesh=(3,), kernels=False)
    monkeypatch.setattr(soak, "draw", lambda _: case)
    monkeypatch.setitem(REGISTRY.local, torch.ops.aten.cos.default, lambda site: site.x.sin())
    names = {"Case": Case, "verify": verify}
    exec(report := soak.examine(5, seconds=600).report, names)
    assert "x0.cos()" in report and report.count("'v") == 2 and "w1" not in report and "mesh" not in report
    with pytest.raises(AssertionError, match="v3 differs"):
        names["test_seed_5"]()
