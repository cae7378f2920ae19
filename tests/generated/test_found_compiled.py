"""Programs that `scripts/soak --compiled` has found wrong: their faults lie between us and Inductor."""

import pytest
from generator import Case, real_ranks

CASES = {
    "no-op on an input that the backward repeats": Case(
        {"x0": "noise(4, 12, 6).requires_grad_()", "w1": "torch.randint(12, (5,))"},
        ["v0 = x0[:, self.w1 - 0]"],
        ["v0"],
    ),
}


@pytest.mark.slow
@pytest.mark.ranks
def test_through_inductor_on_real_ranks():
    assert real_ranks.failures_on_ranks(CASES) == dict.fromkeys(CASES)
