"""DTensors at a graph's edge, on two real ranks: several placements, resolutions and outputs."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import Scenarios, step
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import spmd_compiler
from spmd_compiler.testing.comparison import compare

scenario = Scenarios()


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.norm, self.up = nn.Conv1d(2, 3, 3, 2, 1), nn.BatchNorm1d(3), nn.ConvTranspose1d(3, 2, 4, 2)

    def forward(self, x):
        coarse = self.norm(self.down(x))
        return {"fine": self.up(coarse), "coarse": F.max_pool1d(coarse, 2).mT, "mean": coarse.amax(-1)}


@scenario
def outputs_at_several_resolutions():
    mesh, model, x = init_device_mesh("cpu", (2,)), Pyramid().double(), torch.randn(2, 2, 13).double().requires_grad_()
    reference, compiled = copy.deepcopy(model), spmd_compiler.compile(model, strict=True)
    parts = distribute_tensor(x, mesh, [Shard(2)])
    compare(step(compiled, model, parts), step(reference, reference, x))
    placements = {name: y.placements[0] for name, y in compiled(parts).items()}
    assert placements == {"fine": Shard(2), "coarse": Shard(1), "mean": Replicate()}


@scenario
def inputs_that_lie_differently():
    def mix(rows, columns, terms):
        return (rows * columns).cumsum(1) + terms.tanh()

    mesh, nothing = init_device_mesh("cpu", (2,)), nn.Identity()
    rows, columns, terms = (torch.randn(5, 7).double().requires_grad_() for _ in range(3))
    share = terms.detach() * (0.25, 0.75)[dist.get_rank()]
    parts = [distribute_tensor(rows, mesh, [Shard(0)]), distribute_tensor(columns, mesh, [Shard(1)])]
    parts.append(DTensor.from_local(share, mesh, [Partial()]).requires_grad_())
    compare(step(spmd_compiler.compile(mix, strict=True), nothing, *parts), step(mix, nothing, rows, columns, terms))


@scenario
def blocks_that_are_compiled_one_by_one():
    mesh, x = init_device_mesh("cpu", (2,)), torch.randn(1, 4, 14).double().requires_grad_()
    blocks = (nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Tanh()) for _ in range(3))
    model = nn.Sequential(*blocks).double()
    reference = copy.deepcopy(model)
    compiled = nn.Sequential(*(spmd_compiler.compile(block, strict=True) for block in model))
    parts = distribute_tensor(x, mesh, [Shard(2)])
    compare(step(compiled, model, parts), step(reference, reference, x))
    assert compiled(parts).placements == (Shard(2),)


results = scenario.fixture(2)


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario)
def test_on_two_ranks(results, name):
    for rank in results:
        rank.require_success(name)


if __name__ == "__main__":
    scenario.main()
