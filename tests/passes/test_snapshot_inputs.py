"""What a rank reads or returns does not change when the model, or its caller, writes an input later."""

import pytest
import torch
import torch.nn.functional as F
from harness import simulate, trace_with_aot

from spmd_compiler.executors.simulator import Simulator
from spmd_compiler.options.parse import parse_options
from spmd_compiler.planner.pipeline import Planner


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    "read",
    [
        lambda x: F.gelu(x[1:]),  # the product's kernel absorbs it
        lambda x: F.pad(x, (0, 0, -1, 0)),  # on a rank it is a view
        lambda x: x[1:].clone().sin().cos(),  # the backward computes it again
    ],
)
def test_the_backward_sees_an_input_as_it_was(read, requires_grad):
    def model(x, weight):
        y = read(x.detach()) @ weight
        x.mul_(2)
        return y

    simulate(
        model, torch.randn(200, 100).requires_grad_(requires_grad), torch.randn(100, 100).requires_grad_(), shard=0
    )


def test_a_copy_is_returned_as_a_copy():
    options = parse_options({"mesh": (2,), "shard": 0})

    def on_ranks(joint, roles):
        simulator = Simulator(Planner(joint, roles, options).partition((2,)))
        return simulator.forward, simulator.backward

    def model(x, table):
        return x + 1, table.roll(0, 0), (doubled := table * 2), doubled.roll(0, 0)

    table = torch.ones(3)
    results = trace_with_aot(model, options, on_ranks)(torch.ones(4), table)
    assert len({x.data_ptr() for x in (table, *results)}) == 5
