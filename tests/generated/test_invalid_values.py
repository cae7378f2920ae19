"""A value that eager mode's kernel refuses raises here too, also if only one rank holds it."""

import pytest
from generator import Case
from generator.verification import simulate_case

SHAPE = 2, 3, 8
INVALID = {  # an op on x0 and x1, and a valid and an invalid value for the last element of x0
    "F.binary_cross_entropy(x1, x0)": (1.0, 255.0),
    "F.binary_cross_entropy(x0, x1, reduction='none')": (0.25, "nan"),
    "torch.bernoulli(x0)": (1.0, 1.5),
    "x1.clone().bernoulli_(x0)": (0.0, -0.5),
    "torch.normal(x1, x0)": (0.0, -1.0),
    "torch.normal(0.0, x0)": (2.0, -1.0),
    "x1.index_select(1, x0[-1, -1].long())": (2, -1),
    "x1.index_select(2, x0[-1, -1].long())": (7, -1),
    "x1.index_add(2, x0[-1, -1].long(), x1)": (7, -1),
    "x1.index_copy(1, x0[-1, -1, -1:].long(), x1[:, :1])": (2, -1),
}


def case_of(call, last, mode):
    x0 = f"torch.full({SHAPE}, 0.5).put(torch.tensor(-1), torch.tensor(float({last}))).double()"
    tensors = {"x0": x0, "x1": f"torch.rand({SHAPE}).double()"}
    return Case(tensors, [f"v2 = {call}"], ["v2"], mode=mode, own_random=True, order=0)


@pytest.mark.parametrize("mode", ["graph", "ops"])
@pytest.mark.parametrize("call", INVALID)
def test_one_invalid_element_raises(call, mode):
    valid, invalid = INVALID[call]
    simulate_case(case_of(call, valid, mode))
    with pytest.raises((IndexError, RuntimeError), match=r"all elements of|out of bounds"):
        simulate_case(case_of(call, invalid, mode))


@pytest.mark.parametrize("mode", ["graph", "ops"])
@pytest.mark.parametrize("call", ["bernoulli_(1.5)", "uniform_(1, 0)"])
def test_an_invalid_number_raises(call, mode):
    with pytest.raises(RuntimeError, match="expects"):
        simulate_case(case_of(f"x1.clone().{call}", 0, mode))
