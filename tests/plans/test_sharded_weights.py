"""Plans with sharded weights, splits that start from a weight, and the list of whole tensors."""

import json

import pytest
import torch
from far_reaching import Net
from torch import nn
from torch.utils.checkpoint import checkpoint

from spmd_compiler import SpmdError, explain, shard_weights
from spmd_compiler.plans.page import render_page
from spmd_compiler.plans.report import render_json
from spmd_compiler.testing import check


def stack(width, depth):
    return nn.Sequential(*(each for _ in range(depth) for each in (nn.Conv1d(width, width, 3, padding=1), nn.Tanh())))


def kinds(plan, phase):
    return [each.kind for each in plan.collectives if each.phase == phase and each.kind != "halo"]


def test_a_weight_is_gathered_in_each_phase_and_its_gradient_scattered():
    model = Net(lambda self, x: self.net(x + self.position).sum(), position=nn.Parameter(torch.randn(60, 7)))
    model.net = stack(60, 2)
    plan = check(model.double(), torch.randn(1, 60, 7).double(), mesh=3, shard=-1, strict=True, weights="Sharded").plan
    inputs = {node.module: node.placements for node in plan.nodes if node.op == "input"}
    assert [inputs[name] for name in ("position", "net.0.weight", "net.0.bias")] == [
        ("Shard(1)",),
        ("Shard(0)",),
        ("Replicate",),
    ]
    assert kinds(plan, "forward") == ["all_gather", "all_gather", "all_reduce"]
    assert sorted(kinds(plan, "backward")) == ["all_gather"] * 2 + ["all_reduce"] + ["reduce_scatter"] * 2
    assert {node.placements for node in plan.nodes if node.op == "aten.convolution"} == {("Shard(2)",)}


@pytest.mark.parametrize("mesh", [(2,), (3,)])
def test_small_weights_share_their_messages(mesh):
    """Of 16 weights, an eighth may be in one bucket. On 3 ranks their 53 rows are cut unevenly."""
    plan = check(stack(53, 16).double(), torch.randn(1, 53, 7).double(), mesh=mesh, shard=-1, weights="sharded").plan
    weights = [each for each in plan.collectives if each.bytes > 10_000 and each.kind != "all_reduce"]
    for phase, kind in (("forward", "all_gather"), ("backward", "all_gather"), ("backward", "reduce_scatter")):
        own = [each for each in weights if (each.phase, each.kind) == (phase, kind)]
        assert (len(own), sum(not each.carrier for each in own)) == (16, 8)


@pytest.mark.parametrize(
    "form", ["plain", *(pytest.param(x, marks=pytest.mark.slow) for x in ("checkpoints", "breaks"))]
)
def test_only_a_few_weights_are_whole_at_once(form):
    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if form == "checkpoints" else layer(x)
            if form == "breaks":
                torch._dynamo.graph_break()
        return x

    def build(width, depth):
        return Net(forward, layers=nn.ModuleList(stack(width, 2) for _ in range(depth))), torch.randn(1, width, 16)

    with torch.device("meta"):
        plan = explain(*build(512, 6), mesh=8, shard=-1, weights="sharded", optimizer="AdamW")
    assert plan.optimizer_bytes == pytest.approx(2 * plan.trained_bytes / 8, rel=0.01)
    assert plan.peak_bytes_per_rank < 0.25 * plan.peak_bytes_one_device
    if form != "plain":
        check(*build(54, 2), mesh=(2, 2), shard=(0, -1), strict=True, weights="sharded")


def test_the_optimizers_state_counts_in_the_peaks():
    model, x = stack(4, 1), torch.randn(1, 4, 8)
    without, adam = (explain(model, x, shard=-1, optimizer=name) for name in (None, "adam"))
    assert adam.peak_bytes_per_rank - without.peak_bytes_per_rank == 2 * without.trained_bytes == adam.optimizer_bytes


@pytest.mark.parametrize(
    ("options", "text"), [({"weights": "split"}, "'sharded'"), ({"optimizer": "SGD"}, "ambiguous")]
)
def test_unknown_choices_are_refused(options, text):
    with pytest.raises(SpmdError, match=text):
        explain(nn.Tanh(), torch.ones(4), **options)


def test_a_lone_process_keeps_its_weights():
    assert type(shard_weights(stack(60, 1), torch.ones(1, 60, 4))[0].weight) is nn.Parameter
    with pytest.raises(SpmdError, match="takes a module"):
        shard_weights(torch.sin, torch.ones(3))


@pytest.mark.parametrize("inputs", [(), (torch.ones(3),)])
def test_the_split_starts_from_an_image_that_is_optimised(inputs):
    """The kernels are larger than the image, and a small input would be a poor start."""
    model = Net(lambda self, *gains: self.net(self.image.expand(1, 32, -1)).mean() * sum(gains, torch.ones(3)))
    model.image, model.net = nn.Parameter(torch.randn(1, 1, 2000)), stack(32, 2)
    plan = explain(model, *inputs, mesh=4)
    assert (plan.input_shape, plan.shard) == ((1, 1, 2000), (2,))


def test_a_penalty_on_the_weights_is_not_split():
    model = Net(lambda self: sum(x.square().sum() for x in self.parameters()), net=stack(8, 2))
    assert explain(model, mesh=2).shard == (None,)
    small = Net(lambda self: (self.w.tanh() * 2 + 1).square(), w=nn.Parameter(torch.ones(8, 8)))
    assert explain(small, mesh=2).shard == (None,)


def test_whole_tensors_are_listed_with_line_and_reason():
    def forward(self, x):
        return (x * self.scale).sum() + torch.ones(300, 300).cumsum(0).sum()

    plan = explain(Net(forward, scale=nn.Parameter(torch.ones(300, 400))), torch.ones(300, 400), shard=0, dtensors=True)
    reasons = " ".join(each.reason for each in plan.whole)
    assert "'scale' is a plain weight" in reasons and "gradient of the plain weight" in reasons
    assert "nothing that it is computed from is split" in reasons
    assert {each.source for each in plan.whole} == {f"{__file__}:{forward.__code__.co_firstlineno + 1}"}
    assert json.loads(render_json(plan))["whole"][0]["bytes"] == 300 * 400 * 4
    assert "plain weight" in str(plan) and "plain weight" in render_page(plan, (), "", {})
    assert not explain(nn.Tanh(), torch.ones(300, 400), dtensors=True).whole


def test_a_coalesced_halo_is_not_sent_again_with_a_weight_that_is_gathered_again():
    layers = nn.Sequential(nn.Conv1d(60, 60, 3, padding=1), nn.GroupNorm(2, 60), nn.Conv1d(60, 60, 3, padding=1))
    model = Net(lambda self, x: checkpoint(self.layers, x, use_reentrant=False).sum(), layers=layers).double()
    plan = check(model, torch.randn(1, 60, 9).double(), mesh=3, shard=-1, strict=True, weights="sharded").plan
    forward, *backward = (each for each in plan.collectives if each.kind == "halo")
    assert forward.carrier and kinds(plan, "backward").count("all_gather") >= 2
    assert len(backward) == 1  # the adjoint
