"""Rings, halos of indices and `topk`, through Triton and NCCL."""

import functools
import os

import mock_cuda
import pytest
import torch
from far_reaching import PROGRAMS
from ranks import Scenarios, launch, step
from torch import nn

import spmd_compiler
from spmd_compiler.testing.comparison import compare

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.ranks, pytest.mark.skipif(not GPUS, reason="needs a GPU")]
NAMES = ["anywhere-index", "hardest-True", "long_attention-holes"]
if not mock_cuda.ACTIVE:  # mock GPUs take too long
    NAMES += ["neighbours-index", "banded-band", "flex-bias", "small_warp-bilinear zeros", "stations", "many_heads"]


def equals_one_process(name, gpu):
    build, shard, _ = PROGRAMS[name]
    model, *inputs = build(41, device=gpu) if "flex" in name else build(41)
    inputs, module = [x.to(gpu) for x in inputs], model.to(gpu) if isinstance(model, nn.Module) else nn.Identity()
    compiled = torch.compile(model, backend="spmd", options={"shard": shard, "strict": True})
    compare(step(compiled, module, *inputs), step(model, module, *inputs))


def an_index_is_written_through_data(compile, gpu):
    index, x = torch.arange(-1, 40, device=gpu).clamp(min=0), torch.randn(2, 41, device=gpu)
    compiled = compile(lambda x: x[:, index] * 2)
    for call in range(4):
        if call == 2:
            index.data.copy_(index.flip(0))
        torch.testing.assert_close(compiled(x), x[:, index] * 2)


COMPILERS = {
    "written index": lambda function: spmd_compiler.compile(function, shard=-1),
    "written index, bare": lambda function: torch.compile(function, backend="spmd", options={"shard": -1}),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch(__file__, 3, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", [*NAMES, *COMPILERS])
def test_on_three_ranks(results, name):
    for rank in results:
        rank.require_success(name)


if __name__ == "__main__":
    torch.cuda.set_device(gpu := torch.device("cuda", int(os.environ["RANK"]) % GPUS))
    scenarios = Scenarios({name: functools.partial(equals_one_process, name, gpu) for name in NAMES})
    scenarios |= {
        name: functools.partial(an_index_is_written_through_data, each, gpu) for name, each in COMPILERS.items()
    }
    scenarios.main("nccl")
