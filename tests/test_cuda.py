"""CUDA, where there is a GPU. Two ranks can share one over gloo; NCCL needs two."""

import copy
import os
import sys
from pathlib import Path

import pytest
import torch
from ranks import Scenarios, assert_identical_on_all_ranks, launch, step
from torch import nn
from torch._dynamo.utils import counters

from spmd_compiler.testing import check
from spmd_compiler.testing.comparison import compare

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from convnext import ConvNeXt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
scenario = Scenarios()


def network():
    return nn.Sequential(
        nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(3, 1), ConvNeXt([1, 1], [8, 16], 5)
    ).double()


@scenario
def trains():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    model, x = network().to(device), torch.randn(2, 3, 36, 60, dtype=torch.float64).to(device).requires_grad_()
    reference = copy.deepcopy(model)
    compare(
        step(torch.compile(model, backend="spmd", options={"strict": True}), model, x), step(reference, reference, x)
    )
    assert_identical_on_all_ranks([parameter.grad for parameter in model.parameters()])
    return torch.distributed.get_backend()


@scenario
def replays_without_waiting_for_the_device():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    model, x = network().to(device), torch.randn(2, 3, 36, 60, dtype=torch.float64).to(device)
    compiled = torch.compile(model, backend="spmd", options={"mode": "reduce-overhead", "shard": -1})
    for call in range(1, 8):
        torch.cuda.set_sync_debug_mode("error" if call > 4 else "default")  # calls 1, 2 and 4 compare tensors
        torch.compiler.cudagraph_mark_step_begin()
        compiled(x).sum().backward()
        model.zero_grad()
    assert not counters["inductor"]["cudagraph_skips"]


@scenario
def shares_a_gpu():
    with pytest.raises(RuntimeError, match="LOCAL_RANK"):
        torch.compile(torch.sin, backend="spmd")(torch.ones(2, 8, device="cuda:0"))


def test_the_simulator():
    report = check(network().cuda(), torch.randn(2, 3, 36, 60, dtype=torch.float64).cuda(), mesh=3, strict=True)
    assert any(each.kind == "halo" for each in report.plan.collectives)


@pytest.mark.ranks
def test_two_ranks_over_gloo(tmp_path):
    ranks = launch(__file__, 2, tmp_path, "trains", environment=lambda rank: {"BACKEND": "gloo"})
    assert [rank["trains"] for rank in ranks] == ["gloo"] * 2


@pytest.mark.ranks
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_over_nccl(tmp_path):
    assert all("nccl" in rank["trains"] for rank in launch(__file__, 2, tmp_path, "trains"))


@pytest.mark.ranks
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_cuda_graphs(tmp_path):
    for rank in launch(__file__, 2, tmp_path, name := "replays_without_waiting_for_the_device"):
        rank.require_success(name)


@pytest.mark.ranks
def test_two_nccl_ranks_on_one_gpu_are_refused(tmp_path):
    for rank in launch(__file__, 2, tmp_path, "shares_a_gpu"):
        rank.require_success("shares_a_gpu")


if __name__ == "__main__":
    scenario.main(os.environ.get("BACKEND"))
