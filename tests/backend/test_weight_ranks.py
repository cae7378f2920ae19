"""Sharded weights on real ranks: training, clipping, checkpoints, and tables that change."""

import copy
import os
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from far_reaching import Net, near
from ranks import Scenarios, launch, step, whole
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import spmd_compiler
from spmd_compiler import SpmdError
from spmd_compiler.cost import whole_tensors
from spmd_compiler.testing.comparison import compare

scenario, checkpoints = Scenarios(), Scenarios()
pytestmark = [pytest.mark.slow, pytest.mark.ranks]


def network(forward=lambda self, x: self.last(self.first(x + self.position).tanh() * self.sea)):
    torch.manual_seed(0)
    layers = {"first": nn.Conv2d(2, 35, 3, padding=1), "last": nn.Conv2d(35, 35, 3)}
    return Net(forward, position=nn.Parameter(torch.randn(2, 5, 13)), sea=torch.rand(5, 13), **layers).double()


def image():
    return torch.randn(1, 2, 5, 13, generator=torch.Generator().manual_seed(1)).double()


def train(call, model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        whole(call(image())).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
    return {name: whole(x) for name, x in model.state_dict().items()}


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01, foreach=True)


def trains_as_one_process(model, **options):
    reference = copy.deepcopy(model)
    assert spmd_compiler.shard_weights(model, image(), shard=-1) is model
    compiled, optimizer = spmd_compiler.compile(model, shard=-1, strict=True, **options), adam(model)
    torch.testing.assert_close(train(compiled, model, optimizer), train(reference, reference, adam(reference)))
    for x in model.parameters():
        assert x.grad.placements == optimizer.state[x]["exp_avg"].placements == x.placements


@scenario
def chosen_weights_train():
    trains_as_one_process(model := network())
    placements = {name: x.placements[0] for name, x in model.state_dict().items()}
    replicated = dict.fromkeys(["first.weight", "first.bias", "last.bias"], Replicate())
    assert placements == {"position": Shard(2), "sea": Shard(1), "last.weight": Shard(0), **replicated}


@scenario
def op_by_op():
    trains_as_one_process(network(), compile_after=9)


@scenario
def across_a_break_and_under_a_checkpoint():
    def forward(self, x):
        x = self.first(x + self.position)
        torch._dynamo.graph_break()
        return checkpoint(lambda x: self.last(x.tanh()).sin(), x, use_reentrant=False)

    trains_as_one_process(network(forward))


@scenario
def hooks_lists_and_new_data_follow_the_weights():
    def forward(self, x):
        self.last.weight.data = self.last.weight.data.clamp(-0.03, 0.03)
        return self.last(torch.conv2d(x, *self.listed))

    def build():
        model = network(forward)
        model.listed, model.position = [model.first.weight, model.first.bias], None
        model.last.weight.register_hook(lambda grad: grad * (grad > 0))
        return model

    model, reference = spmd_compiler.shard_weights(build(), image()), build()
    got = train(spmd_compiler.compile(model, compile_after=9), model, adam(model))
    torch.testing.assert_close(got, train(reference, reference, adam(reference)))
    reference.alias = reference.last.weight.detach()[1:]
    with pytest.raises(SpmdError, match="same memory"):
        spmd_compiler.shard_weights(reference, image())


@scenario
def a_table_that_is_broadcast():
    model, x = Net(lambda self, x: (x * 2)[self.table], table=near(40).roll(20 * dist.get_rank())), torch.randn(40, 3)
    got = torch.compile(model, backend="spmd", options={"shard": 0, "broadcast_weights": True})(x)
    assert torch.equal(got, model(x))


@scenario
def a_field_is_optimised():
    model = network(lambda self: self.last(self.first(self.position[None]).tanh()))
    reference = copy.deepcopy(model)
    compare(step(torch.compile(model, backend="spmd"), model), expected := step(reference, reference))
    spmd_compiler.shard_weights(model)
    assert isinstance(model.position.placements[0], Shard)
    compare(step(spmd_compiler.compile(model, strict=True), model), expected)


@scenario
def different_weights_are_refused_or_broadcast():
    model = network()
    nn.init.constant_(model.last.weight, dist.get_rank())
    with pytest.raises(SpmdError, match="differ"):
        spmd_compiler.shard_weights(model, image())
    assert not isinstance(model.last.weight, DTensor)
    spmd_compiler.shard_weights(model, image(), broadcast_weights=True)
    assert not model.last.weight.to_local().any()


@scenario
def a_table_that_changes():
    model, x = Net(lambda self, x: (x * 2)[self.table], table=near(40)), torch.randn(40, 3)
    for compiled in (torch.compile(model, backend="spmd", options={"shard": 0}), spmd_compiler.compile(model, shard=0)):
        for table in (near(40), near(40).flip(0)):
            model.table.data.copy_(table)  # which no version counter sees
            assert torch.equal(compiled(x), model(x))


@scenario
def a_peak_far_beyond_the_fair_share_warns_once():
    whole_tensors.MAX_EXCESS, whole_tensors.MAX_FAIR_SHARES = 1000, 1.5
    mesh, model = init_device_mesh("cpu", (2,)), spmd_compiler.compile(nn.Linear(300, 300))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (2, 2, 4):
            model(distribute_tensor(torch.ones(rows, 300), mesh, [Shard(0)]))
    (text,) = [str(each.message) for each in caught if "fair share" in str(each.message)]
    assert "300x300" in text and "shard_weights" in text


def restored(model):
    optimizer = adam(model)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    dcp.load(state, checkpoint_id=os.environ["CHECKPOINT"], no_dist=not dist.is_initialized())
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return optimizer


def after_three_steps():
    reference = network()
    return train(reference, reference, adam(reference), 3)


@checkpoints
def saves_from_tiles():
    model = spmd_compiler.shard_weights(network(), image(), mesh=(2, 2), shard=(2, 3))
    train(spmd_compiler.compile(model, shard=(2, 3), compile_after=1), model, optimizer := adam(model))
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id=os.environ["CHECKPOINT"]
    )


@checkpoints
def fills_a_meta_model():
    with torch.device("meta"):
        model = network()
    spmd_compiler.shard_weights(model, image().to("meta"), shard=-1).to_empty(device="cpu")
    assert model.last.weight.to_local().shape[0] <= 12
    got = train(spmd_compiler.compile(model, shard=-1, compile_after=9), model, restored(model), 1)
    torch.testing.assert_close(got, after_three_steps())


results = scenario.fixture(2)


@pytest.mark.parametrize("name", scenario)
def test_on_two_ranks(results, name):
    for rank in results:
        rank.require_success(name)


def test_a_checkpoint_of_four_ranks_loads_on_three_and_in_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKPOINT", str(tmp_path / "checkpoint"))
    for name, count in zip(checkpoints, (4, 3)):
        for rank in launch(__file__, count, tmp_path, name):
            rank.require_success(name)
    model = network()
    torch.testing.assert_close(train(model, model, restored(model), 1), after_three_steps())


if __name__ == "__main__":
    Scenarios(scenario | checkpoints).main()
