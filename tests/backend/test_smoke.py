"""The main paths in a few compiles, for running under every torch that the project supports."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import Scenarios, collectives_of, launch, step
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

import spmd_compiler
from spmd_compiler.runtime import process_groups
from spmd_compiler.testing import check
from spmd_compiler.testing.comparison import compare

scenario = Scenarios()


@scenario
def trains_on_dtensors():
    model = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 8, 5, padding=2, groups=8))
    reference, x = copy.deepcopy(model), torch.randn(1, 8, 48, 49)
    parts = distribute_tensor(x, init_device_mesh("cpu", (dist.get_world_size(),)), [Shard(3)])
    compare(step(spmd_compiler.compile(model, strict=True), model, parts), step(reference, reference, x))


@scenario
def notices_a_write_to_a_dtensor_that_the_backward_needs():
    mesh, model = init_device_mesh("cpu", (dist.get_world_size(),)), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    compiled = spmd_compiler.compile(distribute_module(model, mesh))
    for at in range(3):
        with torch.compiler.set_stance("force_eager"):
            y = compiled(x := distribute_tensor(torch.randn(6, 4), mesh, [Shard(0)]).requires_grad_())
        loss = y.sum()
        with torch.no_grad():
            (x, model[0].weight, y)[at].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@scenario
def crosses_a_break_and_differentiates_twice():
    model, x = nn.Conv1d(2, 2, 3, padding=1).double(), torch.randn(1, 2, 11, dtype=torch.float64, requires_grad=True)

    def slope(x):
        y = model(x)
        return torch.autograd.grad((y.tanh() if y.max() > 0 else y).sum(), x, create_graph=True)[0]

    compiled = spmd_compiler.compile(slope, shard=-1, strict=True, compile_after=1)
    for _ in range(2):
        compare(step(compiled, model, x), step(slope, model, x))
    assert collectives_of(lambda: compiled(x))


@scenario
def sends_to_neighbours_from_a_compiled_program():
    """Gloo stands in for NCCL. Types that neither can send travel as bytes."""

    def shifted(x):
        integers = [(x.abs() * 300).to(dtype).roll(1, -1) for dtype in (torch.int16, torch.uint32)]
        return F.avg_pool1d(x.sin(), 3, 1, 1).sum(), integers

    comm_config, x = process_groups.CommConfig, torch.randn(1, 2, 11)
    with mock.patch.object(
        process_groups, "CommConfig", lambda names, **_: comm_config(names, point_to_point=("cpu",))
    ):
        compiled = torch.compile(shifted, backend="spmd", options={"shard": -1, "strict": True})
        torch.testing.assert_close(compiled(x), shifted(x))
    assert "all_to_all_single" not in dict(collectives_of(lambda: compiled(x)))


@pytest.mark.slow
@pytest.mark.ranks
def test_on_two_ranks(tmp_path):
    for rank in launch(__file__, 2, tmp_path):
        for name in scenario:
            rank.require_success(name)


def test_causal_attention_and_norms_in_the_simulator():
    def attend(x):
        return F.scaled_dot_product_attention(F.group_norm(x, 2), x, x.sin(), is_causal=True)

    check(attend, torch.randn(1, 2, 7, 4, dtype=torch.float64, requires_grad=True), mesh=3, shard=2, strict=True)


def test_a_break_in_the_simulator():
    x = torch.randn(1, 2, 11, dtype=torch.float64, requires_grad=True)
    plan = check(lambda x: F.avg_pool1d(x.sin() if x.max() > 0 else x, 3), x, shard=-1, dtensors=True).plan
    assert plan.breaks and plan.segments


if __name__ == "__main__":
    scenario.main()
