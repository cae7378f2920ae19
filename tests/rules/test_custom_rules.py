"""`register_rule`, with the stencil from the docs."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import inner_collectives, simulate, tensor

from spmd_compiler import SpmdError, register_rule
from spmd_compiler.planner.cache import compiler_digest


def define(name, function):
    op = torch.library.custom_op(f"rules_test::{name}", function, mutates_args=())
    op.register_fake(function)
    return op


@pytest.mark.parametrize(("mesh", "shard"), [((2,), -1), ((2, 3), (-2, -1))])
def test_the_documented_stencil(mesh, shard):
    page = (Path(__file__).parents[2] / "docs" / "ops.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {"__name__": "docs"})
    plan = simulate(lambda x: names["laplacian"](x.sin()).cos(), tensor(1, 2, 5, 7), mesh=mesh, shard=shard)
    assert inner_collectives(plan) == {"halo": 2 * len(mesh)}


def test_a_lopsided_halo_from_an_argument_with_the_ops_own_boundary():
    def ahead(x: torch.Tensor, steps: int) -> torch.Tensor:
        return F.pad(x, (0, steps), "replicate")[..., steps:] - x

    op = define("ahead", ahead)
    register_rule(op, "cw->cw", halo={"w": lambda steps: (0, steps)})
    plan = simulate(lambda x: op(x * 2, 1) * op(x * 3, 5), tensor(2, 9).detach(), mesh=4)
    assert inner_collectives(plan) == {"halo": 2}


def test_summed_and_whole_letters():
    def energy(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return (x.softmax(0) * weight).sum(1)

    op, before = define("energy", energy), compiler_digest()
    register_rule(op, "cw,w->c", summed="w", whole="c")
    assert compiler_digest() != before
    inputs = tensor(3, 7).detach(), tensor(7).detach()
    assert inner_collectives(simulate(op, *inputs)) == {"all_reduce": 1}
    assert inner_collectives(simulate(lambda x, weight: op(x * 2, weight), *inputs, shard=0))["all_to_all"] == 1


def test_mistakes_are_named():
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    op = define("twice", twice)
    mistakes = {
        "Cannot read": {"signature": "hw"},
        r"halo names \['z'\]": {"halo": {"z": 1}},
        "must be a whole number": {"halo": {"w": 2.0}},
        "pair of such": {"halo": {"w": (1, 2, 3)}},
        "needs a halo": {"periodic": "w"},
        "no such argument": {"halo": {"w": lambda radius: radius}},
        "cannot have a rule": {"op": twice},
    }
    for message, change in mistakes.items():
        with pytest.raises(SpmdError, match=message):
            register_rule(**{"op": op, "signature": "hw->hw"} | change)
    register_rule(op, "nhw->nhw")
    with pytest.raises(SpmdError, match="does not fit"):
        simulate(op, tensor(3, 7).detach())


def test_a_halo_for_several_letters_that_depends_on_the_whole_shape():
    def spread(x: torch.Tensor) -> torch.Tensor:
        return F.avg_pool2d(x, 5, 1, 2)

    op = define("spread", spread)
    register_rule(op, "chw->chw", halo={"hw": lambda x: x.shape[-1] // 6})
    plan = simulate(lambda x: op(x * 2), tensor(1, 9, 12).detach(), mesh=(2, 2), shard=(1, 2))
    assert inner_collectives(plan) == {"halo": 2}
