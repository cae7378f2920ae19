"""What the cost model chooses, and what the user can say about it."""

import pytest
import torch
import torch.nn.functional as F
from harness import inner_collectives, placements_of, simulate, tensor
from torch import nn
from torch.distributed.tensor import Replicate, Shard

from spmd_compiler import SpmdError, explain, pin
from spmd_compiler.testing import check


def plan_of(shape, layers=None, **options):
    with torch.device("meta"):
        model = nn.Sequential(*(layers() if layers else [nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, 1, 1)]))
    return explain(lambda x: model(x).mean(), torch.empty(shape, device="meta"), **options)


def replayed(preset):
    """As under CUDA graphs. Otherwise the host bounds a model this small, and only the number of rounds counts."""
    return {"preset": preset, "launch_overhead": 0, "message_overhead": 0}


@pytest.mark.parametrize("machine", ["cpu", "nvlink", "infiniband"])
@pytest.mark.parametrize(
    ("shape", "given", "mesh", "shard"),
    [
        ((8, 3, 256, 256), 4, (4,), (0,)),
        ((3, 3, 2048, 2048), 2, (2,), (3,)),
        ((1, 3, 256, 4096), 4, (4,), (3,)),
        ((1, 3, 4096, 256), 4, (4,), (2,)),
        ((1, 3, 4096, 4096), (64,), (64,), (3,)),
        ((2, 3, 512, 4096), 8, (2, 4), (0, 3)),
        ((1, 3, 512, 4096), (8, 2), (8, 2), (3, 2)),
    ],
)
def test_the_choice_of_mesh_and_dimensions(shape, given, mesh, shard, machine):
    plan = plan_of(shape, mesh=given, machine=replayed(machine))
    assert (plan.mesh, plan.shard) == (mesh, shard)
    assert ("halo" in inner_collectives(plan)) == (shard != (0,))


@pytest.mark.parametrize("machine", ["cpu", "nvlink", "infiniband"])
def test_a_square_image_gets_square_tiles_unless_longer_ones_are_faster(machine):
    def seconds(plan):
        return plan.compute_seconds + plan.communication_seconds - plan.hidden_seconds

    chosen = plan_of((1, 3, 4096, 4096), mesh=64, machine=replayed(machine))
    # The CPU's link is slow enough to overlap the last axis's exchange. On NVLink, a second exchange's latency
    # outweighs the bytes that it saves.
    if longer := {"cpu": ((4, 16), (3, 2)), "nvlink": ((64,), (3,))}.get(machine):
        square = plan_of((1, 3, 4096, 4096), mesh=(8, 8), shard=(2, 3), machine=replayed(machine))
        assert (chosen.mesh, chosen.shard) == longer and seconds(chosen) < seconds(square)
    else:
        assert (chosen.mesh, chosen.shard) == ((8, 8), (2, 3))
    assert "halo" in inner_collectives(chosen)


def test_the_choice_follows_the_ops_and_not_the_order_of_dimensions():
    weight, x = torch.ones(4, 3, 3, 3), torch.ones(1, 512, 32, 3)
    assert explain(lambda x: F.conv2d(x.permute(0, 3, 1, 2), weight).mean(), x).shard == (1,)
    assert explain(lambda x: x.sin().cumsum(-1).mean(), torch.ones(1, 1, 64, 512)).shard == (2,)


def deep():
    narrow = [nn.Conv2d(128, 128, 7, padding=3, groups=128) for _ in range(6)]
    return [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 128, 32, 32), nn.ReLU(), *narrow]


def test_thin_shards_move_only_when_the_choice_is_ours():
    ours, theirs = (plan_of((1, 3, 64, 256), deep, mesh=(4,), shard=shard) for shard in (None, 3))
    assert (ours.shard, len(ours.moves), theirs.moves) == ((3,), 1, ())
    assert placements_of(ours, "aten.convolution")[0] == ("Shard(3)",) != placements_of(ours, "aten.convolution")[-1]
    assert set(placements_of(theirs, "aten.convolution")) == {("Shard(3)",)}
    assert ours.compute_seconds + ours.communication_seconds < theirs.compute_seconds + theirs.communication_seconds


def test_the_machine_decides_whether_a_move_pays():
    def layers():
        return [nn.Conv2d(3, 32, 8, 8), nn.ReLU(), *(nn.Conv2d(32, 32, 7, padding=3) for _ in range(3))]

    slow, fast = (
        plan_of((1, 3, 32, 128), layers, mesh=(4,), machine={"preset": "cpu", "flops": n}) for n in (1e8, 1e12)
    )
    assert (slow.moves, [move.placements for move in fast.moves]) == ((), [("Replicate",)])


def test_a_plan_with_moves_is_right():
    def model(x, first, second):
        coarse = F.conv2d(x, first, stride=8).tanh()
        for _ in range(4):
            coarse = coarse + F.conv2d(coarse, second, padding=2).sin()
        return F.interpolate(coarse, scale_factor=8) * x

    plan = simulate(model, tensor(1, 2, 8, 32), tensor(2, 2, 8, 8), tensor(2, 2, 5, 5), mesh=(4,), shard=None)
    assert plan.moves


def test_a_split_that_fits_memory_beats_a_faster_one():
    shape, slow = (2, 3, 256, 256), {"preset": "nvlink", "latency": 1e-3}
    fast = plan_of(shape, mesh=(4,), machine=slow)
    small = plan_of(shape, mesh=(4,), machine=slow | {"memory": fast.peak_bytes_per_rank - 1})
    assert fast.shard == (0,) != small.shard
    assert small.peak_bytes_per_rank < fast.peak_bytes_per_rank


def test_uneven_shards_lower_the_balance():
    even, uneven = (plan_of((batch, 3, 256, 256), mesh=2, shard=0).balance for batch in (4, 3))
    assert (even, uneven) == pytest.approx((1, 0.75), abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"machine": "gpu"}, "Choose from cpu, nvlink, infiniband"),
        ({"machine": {"speed": 1}}, "no figure 'speed'"),
        ({"machine": {"flops": -1}}, "flops=-1 must be a positive"),
        ({"memory_budget": "much"}, "such as '40GiB'"),
        ({"mesh": 10**9}, "At most 16,384"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(SpmdError, match=message):
        explain(torch.sin, torch.ones(4), **options)


class Pinned(nn.Module):
    def __init__(self, shard):
        super().__init__()
        self.before, self.after = (nn.Conv2d(2, 2, 3, padding=1).double() for _ in range(2))
        self.shard = shard

    def forward(self, x):
        return self.after(pin(self.before(x).tanh(), self.shard).relu()).sum()


@pytest.mark.parametrize(
    ("shard", "placement", "there", "back"),
    [
        (0, "Shard(0)", "all_to_all", 1),
        (Shard(-2), "Shard(2)", "all_to_all", 1),
        (None, "Replicate", "all_gather", 0),
        ([Replicate()], "Replicate", "all_gather", 0),
    ],
)
def test_a_pin_moves_a_value_and_its_gradient_moves_back(shard, placement, there, back):
    plan = check(Pinned(shard), tensor(3, 2, 7, 9), mesh=(3,), shard=-1, strict=True).plan
    assert placements_of(plan, "aten.convolution") == [("Shard(3)",), (placement,)]
    assert inner_collectives(plan, "forward")[there] == 1
    assert inner_collectives(plan, "backward")["all_to_all"] == back
    assert placements_of(plan, "aten.tanh_backward") == [("Shard(3)",)]
    assert [move.pinned for move in plan.moves] == [True]


def test_a_pin_says_how_many_axes_a_chosen_mesh_has():
    plan = check(Pinned((2, 3)), tensor(4, 2, 7, 9), mesh=4, strict=True).plan
    assert placements_of(plan, "aten.convolution")[-1] == ("Shard(2)", "Shard(3)")


@pytest.mark.parametrize(("ranks", "mesh"), [(3, (1, 3)), (16, (1, 16)), (1, (1, 1))])
def test_an_axis_that_a_pin_leaves_whole_gets_no_ranks(ranks, mesh):
    x = torch.empty(1, 2, 8192, 16384, dtype=torch.float64, device="meta")
    assert explain(Pinned((None, -1)), x, mesh=ranks, machine="nvlink").mesh == mesh


def test_a_mesh_whose_axes_together_cause_a_fallback_is_avoided():
    weight, x = torch.ones(8, 3, 3, 3), torch.empty(2, 3, 4096, 4096, device="meta")
    plan = explain(lambda x: F.conv2d(x, weight).flatten(1).median(1)[0], x, mesh=16, machine="nvlink")
    assert not plan.fallbacks


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_graph_with_nothing_to_split_runs_whole(shape):
    check(lambda x: x.sin() * 2, tensor(*shape), mesh=4)
    plan = explain(lambda x: x.sin() * 2, tensor(*shape), mesh=4)
    assert (plan.mesh, plan.shard, plan.collectives) == ((4,), (None,), ())


def test_a_plan_for_gpus_counts_no_workspace_of_the_cpu():
    def peak(machine):
        plan = plan_of((1, 8, 32, 32, 32), lambda: [nn.ConvTranspose3d(8, 8, 3, 2)], shard=-1, machine=machine)
        return plan.peak_bytes_per_rank

    assert peak("nvlink") < peak("cpu") == peak(None)


def test_a_pin_does_nothing_elsewhere():
    def overwrite(x):
        y = x * 2
        pin(y, 0).add_(1)
        return y

    x = torch.ones(3, 4)
    assert pin(x, 0).is_set_to(x)
    assert torch.equal(torch.compile(overwrite, backend="aot_eager", fullgraph=True)(x), overwrite(x))
    check(overwrite, x, shard=-1)


@pytest.mark.parametrize("shard", [4, (0, 1), "width"])
def test_a_pin_that_does_not_suit_names_its_line(shard):
    with pytest.raises(SpmdError, match=r"pin\(.*test_planning.py:\d+ does not suit"):
        explain(Pinned(shard), tensor(3, 2, 7, 9), mesh=(2,))
