"""Graph breaks on two real ranks, with Inductor."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import Scenarios, collectives_of, step, whole
from small_models import Program, around, convolutions, stop
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import spmd_compiler
from spmd_compiler.runtime.world import join_world
from spmd_compiler.testing.comparison import compare

scenario = Scenarios()


def image(width=31):
    return torch.randn(1, 2, 6, width, dtype=torch.float64)


def split(x):
    return distribute_tensor(x, init_device_mesh("cpu", (dist.get_world_size(),)), [Shard(3)], src_data_rank=None)


def graphs_of(function):
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    function()
    return graphs["unique_graphs"] - before


@scenario
def a_break_gathers_nothing():
    model, x = around(lambda x: x.tanh() if x.abs().max() > 0.1 else x), image().requires_grad_()
    compiled, part = spmd_compiler.compile(model, strict=True), split(x)
    assert graphs_of(lambda: compare(step(compiled, model, part), step(model, model, x))) >= 2
    assert max(count for _, count in collectives_of(lambda: compiled(part).to_local().sum().backward())) < 100
    compare(step(lambda x: checkpoint(compiled, x, use_reentrant=False), model, part), step(model, model, x))


@scenario
def one_graph_holds_one_meeting_each_way():
    compiled, part, checker = spmd_compiler.compile(convolutions(2, 2)), split(image()), join_world().checker_of(None)
    for _ in range(3):
        before = checker.checks
        compiled(part).to_local().sum().backward()
    assert checker.checks - before == 2


@scenario
def a_backward_runs_twice_and_is_differentiated():
    model, x = nn.Sequential(convolutions(2, 2), nn.BatchNorm2d(2)).double(), image()
    results = []
    for each in (reference := copy.deepcopy(model), model):
        call, given = each if each is reference else spmd_compiler.compile(each, shard=-1), x.clone().requires_grad_()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            losses = [call(given).sin().sum() for _ in range(2)]
            for loss in losses:
                loss.backward(retain_graph=True)
                torch.autograd.grad(loss, given, create_graph=True)[0].square().sum().backward()
        results.append({f"{name}.grad": p.grad for name, p in each.named_parameters()} | dict(each.named_buffers()))
    compare(*results)
    assert sum("op by op" in str(each.message) for each in caught) == 1


@scenario
def a_size_is_compiled_once_it_recurs():
    compiled = spmd_compiler.compile(torch.sin, compile_after=1)
    assert [graphs_of(lambda n=n: compiled(torch.ones(2, n))) for n in (8, 9, 10, 9, 9)] == [0, 0, 0, 1, 0]


@scenario
def kept_state_may_enter_any_compiled_code():
    def forward(self, x):
        self.past = x.tanh()
        return x.sum()

    model, x = Program(forward), image()
    spmd_compiler.compile(model, shard=-1)(x)
    for backend in ("spmd", "inductor"):
        got = torch.compile(lambda past: F.avg_pool2d(past, 3).sum(), backend=backend)(model.past)
        assert got.item() == pytest.approx(F.avg_pool2d(x.tanh(), 3).sum().item())


@scenario
def a_function_that_the_library_compiles():
    inner = torch.compile(lambda x: stop(x.sin()).roll(1, -1))
    x = image()
    got = spmd_compiler.compile(lambda x: torch.compiler.disable(lambda y: inner(y))(x * 2))(split(x))
    compare({"output": whole(got)}, {"output": (x * 2).sin().roll(1, -1)})


@scenario
def the_bare_backend_names_the_remedy():
    with pytest.warns(UserWarning, match=r"graph break at .*\.py:\d+, a tensor of shape .* spmd_compiler\.compile"):
        torch.compile(lambda x: stop(x + 1).sum(), backend="spmd")(torch.ones(1024, 1024))


results = scenario.fixture(2)


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario)
def test_on_two_ranks(results, name):
    for rank in results:
        rank.require_success(name)


if __name__ == "__main__":
    scenario.main()
