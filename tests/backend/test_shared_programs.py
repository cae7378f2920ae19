"""The inner ranks of an axis share one program, which one of them compiles."""

import pytest
import torch
import torch.nn.functional as F
from compiles import matches_eager, split
from ranks import Scenarios, launch
from torch import nn

import spmd_compiler

scenario = Scenarios()
pytestmark = [pytest.mark.ranks, pytest.mark.slow]
RANKS = 8


class Block(nn.Module):
    """Halos, coalesced statistics, positions, tables of interpolation and a transpose."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3)
        self.second = nn.Conv2d(3, 2, 3, 2, 1)

    def forward(self, x):
        y = self.second(self.norm(self.first(x + torch.arange(x.shape[-1]) / 50)).relu())
        return spmd_compiler.pin(F.interpolate(y, scale_factor=2, mode="bilinear"), 2).cumsum(3)


@scenario
def split_inputs():
    model = Block().double()
    return matches_eager(spmd_compiler.compile(model, strict=True), model, [(2, 2, 8, 64)], split).generated


@scenario
def plain_inputs():
    model = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Conv2d(4, 2, 3, padding=1)).double()
    compiled = torch.compile(model, backend="spmd", options={"shard": -1, "strict": True})
    return matches_eager(compiled, model, [(1, 2, 5, 48)]).generated


@scenario
def changing_sizes():
    model = nn.Conv2d(2, 2, 3, padding=1).double()
    compiled = spmd_compiler.compile(model, shard=-1, dynamic=True)
    return matches_eager(compiled, model, [(1, 2, 5, 48), (1, 2, 7, 64), (1, 2, 4, 80)]).generated


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path_factory.mktemp("cache")), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    folder = tmp_path_factory.mktemp("ranks")
    return launch(__file__, RANKS, folder, *scenario.selected(request), environment=lambda _: cache)


@pytest.mark.parametrize("name", scenario.cases())
def test_eight_ranks_compile_three_programs(results, name):
    first, *inner, last = (rank[name] for rank in results)
    assert (first, sorted(inner), last) == (2, [0] * (RANKS - 3) + [2], 2)  # a forward and a backward each


if __name__ == "__main__":
    scenario.main()
