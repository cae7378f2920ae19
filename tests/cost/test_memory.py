"""What the backward computes again, and the memory that is predicted."""

import pytest
import torch
from harness import inner_collectives
from torch import nn
from torch.utils.checkpoint import checkpoint

from spmd_compiler import SpmdError, explain

SHAPE = 1, 8, 128, 256
ACTIVATION = 8 * 128 * 256 * 4


def stack(depth=12):
    with torch.device("meta"):
        blocks = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.GELU()) for _ in range(depth)]
        return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1))


def plan_of(model, **options):
    return explain(model, torch.empty(SHAPE, device="meta"), **{"mesh": (4,), "shard": -1, **options})


def recomputed(plan):
    return [node.op for node in plan.nodes if node.recomputed]


def test_the_forward_keeps_one_shard_for_each_convolution():
    shallow, deep = plan_of(stack(4)), plan_of(stack(12))
    assert deep.peak_bytes_per_rank - shallow.peak_bytes_per_rank == pytest.approx(8 * ACTIVATION / 4, rel=0.08)
    assert deep.peak_bytes_one_device - shallow.peak_bytes_one_device == pytest.approx(8 * ACTIVATION, rel=0.01)
    assert {"aten.gelu", "halo_exchange"} <= set(recomputed(deep))
    assert "aten.convolution" not in recomputed(deep)


@pytest.mark.parametrize("machine", ["cpu", "nvlink"])
def test_the_backward_keeps_a_channels_last_copy_of_each_weight(machine):
    def at_the_turn(memory_format):
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Conv2d(128, 128, 3, padding=1) for _ in range(4))).to(
                memory_format=memory_format
            )
            plan = explain(model, torch.empty(1, 128, 16, 16), shard=-1, machine=machine)
        return [each.bytes for each in plan.memory if each.phase == "forward"][-1]

    assert at_the_turn(torch.contiguous_format) - at_the_turn(torch.channels_last) == 4 * 128 * 128 * 9 * 4


def test_weights_that_a_call_does_not_read_count():
    model = stack(1)
    without = plan_of(model)
    model[0][0].spare = nn.Linear(512, 512, bias=False, device="meta")
    assert plan_of(model).peak_bytes_per_rank - without.peak_bytes_per_rank == 512 * 512 * 4
    assert plan_of(model).trained_bytes == without.trained_bytes


def test_inference_keeps_nothing():
    with torch.no_grad():
        shallow, deep = (plan_of(stack(depth).eval(), halo_depth=1) for depth in (4, 12))
    assert deep.peak_bytes_per_rank == pytest.approx(shallow.peak_bytes_per_rank, rel=0.02)


def test_dtensors_save_the_whole_input():
    whole, sharded = (plan_of(stack(2), dtensors=flag).peak_bytes_per_rank for flag in (False, True))
    assert whole - sharded == pytest.approx(3 * ACTIVATION / 4, abs=ACTIVATION / 64)  # give or take the halo slices


def test_a_budget_repeats_as_little_as_it_can_and_no_collective():
    free = plan_of(stack())
    budgets = [free.peak_bytes_per_rank - spare * ACTIVATION // 4 for spare in (0, 1, 3)]
    plans = [plan_of(stack(), memory_budget=budget) for budget in budgets]
    repeats = [recomputed(plan).count("aten.convolution") for plan in plans]
    assert 0 == repeats[0] < repeats[1] < repeats[2]
    for plan, budget in zip(plans, budgets):
        assert plan.peak_bytes_per_rank <= budget
        assert inner_collectives(plan) == inner_collectives(free)
        assert "redistribute" not in [node.op for node in plan.nodes if node.recomputed and "gather" in node.name]


def test_a_budget_that_is_out_of_reach_says_what_is_needed():
    with pytest.raises(SpmdError, match=r"memory_budget is 1 MiB, but a rank needs about [\d.]+ MiB"):
        plan_of(stack(), memory_budget="1MiB")


def test_the_users_checkpoints_count():
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.segments = nn.ModuleList(stack(3)[:3] for _ in range(4))

        def forward(self, x):
            for segment in self.segments:
                x = checkpoint(segment, x, use_reentrant=False)
            return x.mean()

    plan = plan_of(Checkpointed())
    assert "aten.convolution" in recomputed(plan)
    assert plan.peak_bytes_per_rank < 0.9 * plan_of(stack()).peak_bytes_per_rank
