"""A fixed few of the drawn programs, through Triton and NCCL."""

import pytest
import torch
from generator import Case, real_ranks

pytestmark = [pytest.mark.ranks, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

# Each rank's half of the product is beyond float16, and the two cancel.
OVERFLOWING_TERMS = Case(
    {"x0": "torch.tensor([[300.0] * 4 + [-300.0] * 4] * 2).half()", "w1": "torch.full((8, 3), 200.0).half()"},
    ["v0 = (x0 + 1) @ self.w1"],
    ["v0"],
)


def test_on_two_ranks():
    cases = {seed: real_ranks.compiled_case(seed, 2, "cuda") for seed in range(3)} | {"terms": OVERFLOWING_TERMS}
    assert real_ranks.failures_on_ranks(cases, "cuda") == dict.fromkeys(cases)
