"""Our own random numbers have eager mode's types and distributions."""

import pytest
import torch
from generator import Case, verify
from generator.running import run_step
from generator.verification import simulate_case

from spmd_compiler.ir.fallbacks import find_fallbacks

RANDOM_OPS = [
    "torch.rand_like(x0)",
    "torch.randn_like(x0)",
    "torch.empty_like(x0).uniform_(2, 3)",
    "torch.empty_like(x0).normal_(2, 0.5)",
    "torch.normal(2, 0.5, x0.shape, dtype=x0.dtype)",
]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "complex32", "complex64", "complex128"])
def test_type_mean_and_spread_of_each_part(dtype):
    lines = [f"v{number} = {op}" for number, op in enumerate(RANDOM_OPS)]
    names = [line[:2] for line in lines]
    case = Case({"x0": f"noise(200, 201, dtype=torch.{dtype})"}, lines, names, own_random=True)
    (got, programs), expected = simulate_case(case), run_step(case)
    assert programs and not any(map(find_fallbacks, programs))
    for name, op in zip(names, RANDOM_OPS):
        assert got[name].dtype == expected[name].dtype, op
        ours, eager = (torch.std_mean(torch.view_as_real(x[name].cdouble()), (0, 1)) for x in (got, expected))
        torch.testing.assert_close(ours, eager, rtol=0, atol=0.03, msg=op)  # 4 standard errors


def test_a_graph_with_a_mask_is_replayed_while_its_weights_are_being_sharded():
    tensors = {"x0": "noise(3, 8)", "w1": "noise(8).requires_grad_()"}
    lines = ["v1 = x0 * self.w1", "v2 = F.dropout(v1)", "v3 = torch.autograd.grad(v2.sum(), v1, retain_graph=True)[0]"]
    verify(Case(tensors, lines, ["v3"], own_random=True, sharded_weights=True))
