"""What the cost model takes a GPU and its host to manage, against the vendors' documents."""

import pytest
import torch
import torch.nn.functional as F

import spmd_compiler
from spmd_compiler.cost.topology import Group, channels_per_peer, price
from spmd_compiler.options.machines import PRESETS
from spmd_compiler.options.parse import parse_options
from spmd_compiler.plans.report import render_summary


def rate_of(function, dtype, shapes, operations):
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    return operations / spmd_compiler.explain(function, *inputs, mesh=1, machine="h100").compute_seconds


def product_rate(dtype):
    return rate_of(F.linear, dtype, [(8192, 8192)] * 2, 2 * 8192**3)


def convolution_rate(dtype):
    return rate_of(F.conv2d, dtype, [(1, 1024, 258, 258), (1024, 1024, 3, 3)], 2 * 9 * 1024**2 * 256**2)


def test_only_ops_that_may_round_to_tf32_get_its_rate():
    """An H100's peak is 67 TFLOP/s in float32 and in float64."""
    for rate in (product_rate(torch.float32), product_rate(torch.float64), convolution_rate(torch.float64)):
        assert 30e12 < rate < 67e12
    assert convolution_rate(torch.float32) == pytest.approx(250e12, rel=0.05)
    assert product_rate(torch.bfloat16) == pytest.approx(500e12, rel=0.05)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert convolution_rate(torch.float32) < 67e12
    try:
        torch.backends.cuda.matmul.allow_tf32 = True
        assert product_rate(torch.float32) == pytest.approx(250e12, rel=0.05)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def plan_of_convolutions(side, machine="h100", **options):
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Conv2d(64, 64, 3, padding=1) for _ in range(4)))
        x = torch.empty(1, 64, side, side)
    return spmd_compiler.explain(model, x, machine=machine, dtensors=True, **options)


def test_the_host_pays_for_each_launch_and_round():
    small, large = (plan_of_convolutions(side, mesh=(4,), shard=-1, halo_depth=1) for side in (64, 8192))
    assert small.host_seconds == large.host_seconds > len(small.collectives) * PRESETS["h100"].message_overhead > 0
    assert "reduce-overhead" in render_summary(small) and "reduce-overhead" not in render_summary(large)
    assert plan_of_convolutions(64, "cpu", mesh=(4,), shard=-1).host_seconds == 0


def test_a_rank_that_waits_for_its_host_gets_fewer_rounds():
    """A 2-D mesh sends fewer bytes than a 1-D one, in twice the rounds."""
    slow_links = {"preset": "h100", "link_bandwidth": 10e9, "latency": 0}
    assert len(plan_of_convolutions(512, slow_links | {"message_overhead": 0, "launch_overhead": 0}, mesh=64).mesh) == 2
    assert len(plan_of_convolutions(512, slow_links, mesh=64).mesh) == 1


def test_cuda_graphs_free_the_host():
    machine = parse_options({"machine": "h100", "mode": "reduce-overhead"}).machine_on(torch.device("meta"))
    assert machine.launch_overhead == machine.message_overhead == 0


def test_sends_get_few_channels_on_an_axis_that_crosses_nodes():
    cluster = PRESETS["h100-cluster"]
    assert [channels_per_peer(ranks, cluster.network_bandwidth) for ranks in (16, 64, 128, 256, 1024)] == [
        4,
        4,
        2,
        1,
        1,
    ]
    few, many = (price("ring", Group(ranks, 1, ranks), cluster).wire for ranks in (16, 1024))
    assert (1 / few, 1 / many) == pytest.approx((cluster.network_bandwidth, 14e9))
    assert 1 / price("halo", Group(8, 1, 1024), cluster).wire == pytest.approx(cluster.link_bandwidth)
