"""Random numbers depend on the first rank's seed, and not on the mesh."""

import pytest
import torch
import torch.nn.functional as F
from generator import Case
from generator.verification import simulate_case
from harness import inner_collectives, trace_with_aot

from spmd_compiler.executors.simulator import Simulator
from spmd_compiler.ir.fallbacks import find_fallbacks
from spmd_compiler.options.parse import parse_options
from spmd_compiler.planner import pipeline
from spmd_compiler.plans.summary import summarize
from spmd_compiler.testing import check


def run(function, x, mesh=(3,), shard=-1, seed=0):
    """Each simulated rank has a seed of its own. The simulator checks that they agree."""
    options, plans = parse_options({"mesh": mesh, "shard": shard}), []

    def simulate(joint, roles):
        program = pipeline.Planner(joint, roles, options).partition(mesh)
        plans.append(summarize(program))
        simulator = Simulator(program)
        return simulator.forward, simulator.backward

    torch.manual_seed(seed)
    return trace_with_aot(function, options, simulate)(x), plans[0]


def noisy(x):
    kept = x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(0.5)  # stochastic depth
    return F.dropout2d(F.dropout(x, 0.3), 0.3) * kept + torch.randn_like(x)


def test_every_mesh_draws_the_same():
    x = torch.ones(8, 4, 6, 11, dtype=torch.float64)
    expected, _ = run(noisy, x, (1,))
    for mesh, shard in [((3,), 3), ((2, 2), (2, 3)), ((2, 2), (0, 1))]:
        got, plan = run(noisy, x, mesh, shard)
        assert torch.equal(got, expected)
        assert not plan.fallbacks
        assert all(
            "Replicate" not in node.placements
            for node in plan.nodes
            if node.op == "spmd.uniform" and node.shape == x.shape
        )
    assert not torch.equal(run(noisy, x, (1,), seed=1)[0], expected)


def test_the_backward_uses_the_forwards_mask():
    x = torch.ones(40, 60, requires_grad=True)
    y, plan = run(lambda x: F.dropout(x, 0.25), x)
    y.sum().backward()
    assert torch.equal(x.grad, y)
    assert [each.kind for each in plan.collectives if each.kind != "all_gather"] == ["broadcast"]


def test_draws_are_uncorrelated_across_shards_neighbours_and_ops():
    (first, second), _ = run(lambda x: (x * torch.rand_like(x), x * torch.rand_like(x)), torch.ones(200, 300))
    samples = [*first.chunk(3, 1), second[:, :100], first[:, 1:101], first.roll(1, 0)[:, :100]]
    correlations = torch.corrcoef(torch.stack(samples).flatten(1)) - torch.eye(len(samples))
    assert correlations.abs().max() < 4 / 20_000**0.5


DISTRIBUTIONS = {
    "uniform": (lambda x: torch.empty_like(x).uniform_(-1, 3), 1, 4 / 3),
    "normal": (lambda x: torch.normal(x, 2.0), 1, 4),
    "normal_in_place": (lambda x: torch.empty_like(x).normal_(1, 2), 1, 4),
    "exponential": (lambda x: torch.empty_like(x).exponential_(2), 0.5, 0.25),
    "bernoulli": (lambda x: torch.bernoulli(x / 4), 0.25, 3 / 16),
    "integers": (lambda x: torch.randint_like(x, 2, 6), 3.5, 1.25),
    "integers_in_place": (lambda x: torch.empty_like(x).random_(-1, 3), 0.5, 1.25),
    "integers_from_zero": (lambda x: torch.empty_like(x).random_(4), 1.5, 1.25),
    "all_of_a_type": (lambda x: torch.empty_like(x, dtype=torch.bool).random_(), 0.5, 0.25),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_distributions(name, dtype):
    draw, mean, variance = DISTRIBUTIONS[name]
    values, plan = run(lambda x: x * draw(x), torch.ones(200, 300, dtype=dtype), (2,))
    assert values.double().mean() == pytest.approx(mean, abs=0.03)
    assert values.double().var() == pytest.approx(variance, rel=0.05)
    assert [each.bytes for each in plan.collectives if each.kind == "broadcast"] == [16]


@pytest.mark.parametrize("bounds", [(0, 2), (-3, None)])
def test_integers_between_bounds_are_eager_modes_under_fallback_random(bounds):
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    check(lambda x: x * torch.empty_like(x).random_(*bounds), x, shard=-1)


def test_bounds_that_eager_mode_refuses():
    with pytest.raises(RuntimeError, match="expects 'from' to be less than 'to'"):
        run(lambda x: torch.empty_like(x).random_(2, 1), torch.ones(4, 6))


@pytest.mark.parametrize("size", [0, 7, 70_000])
def test_a_permutation_is_the_same_on_every_mesh_and_is_no_fallback(size):
    x = torch.zeros(size, dtype=torch.int64)
    order, plan = run(lambda x: x + torch.randperm(size), x)
    assert torch.equal(order, run(lambda x: x + torch.randperm(size), x, (1,))[0])
    assert torch.equal(order.sort()[0], torch.arange(size)) and not plan.fallbacks
    assert inner_collectives(plan) == {"broadcast": 1}  # of the seed
    assert size < 100 or abs(torch.corrcoef(torch.stack([order, torch.arange(size)]))[0, 1]) < 4 / size**0.5


@pytest.mark.parametrize("mode", ["compile", "ops"])
def test_a_permutation_of_as_many_places_as_a_sharded_tensor_has_is_no_fallback(mode):
    case = Case({"x0": "noise(70_000)"}, ["v0 = x0 * 2 + torch.randperm(70_000)"], ["v0"], own_random=True)
    _, programs = simulate_case(case.but(mode=mode))
    assert programs and not any(map(find_fallbacks, programs))
