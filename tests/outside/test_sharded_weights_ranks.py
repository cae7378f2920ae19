"""What optimizers, initialisers and checkpoints do to sharded weights, on real ranks."""

import copy
import io
import os
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from eager_scripts import OP_BY_OP, alone, equals_eager, gathered, image, network, split
from far_reaching import Net
from ranks import Scenarios, collectives_of
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import spmd_compiler
from spmd_compiler import FallbackWarning, SpmdError

scenario = Scenarios()
pytestmark = pytest.mark.ranks
OPTIMIZERS = [
    lambda weights: torch.optim.SGD(weights, 0.1, 0.9, weight_decay=0.1, nesterov=True),
    lambda weights: torch.optim.AdamW(weights, 0.01, amsgrad=True),
    lambda weights: torch.optim.Adam(weights, 0.01, foreach=True),
    lambda weights: torch.optim.Adam(weights, 0.01, fused=True),
    lambda weights: torch.optim.RMSprop(weights, centered=True, foreach=True),
    lambda weights: torch.optim.Adafactor(weights),
]


def sharded(model=None):
    model = spmd_compiler.shard_weights(model or network(500), image(), shard=-1)
    assert any(x.placements[0].is_shard() for x in model.parameters())
    return model


def train(call, model, optimizer, steps=2):
    norms = []
    for number in range(steps):
        optimizer.zero_grad(set_to_none=False)
        call(image(number)).square().mean().backward()
        norms += [nn.utils.clip_grad_norm_(model.parameters(), 0.1, (2, torch.inf)[number % 2]).item()]
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        optimizer.step()
    return norms, model.state_dict(), [x.grad.norm().item() for x in model.parameters()]


def with_sharded_weights(script, **options):
    return equals_eager(script, lambda: network(500), prepare=sharded, **options)


@scenario
def optimizers_train():
    for make in OPTIMIZERS:
        with_sharded_weights(lambda call, model, _, make=make: train(call, model, make(model.parameters())))


@scenario
def a_step_needs_no_plan_and_one_message():
    model = sharded()
    call, optimizers = spmd_compiler.compile(model, **OP_BY_OP), [make(model.parameters()) for make in OPTIMIZERS[:5]]
    train(call, model, optimizers[0], 1)
    memory = [x.to_local().data_ptr() for x in model.parameters()]

    def step():
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for optimizer in optimizers:
            optimizer.step()

    with mock.patch("spmd_compiler.eager.op_programs.plan_op", side_effect=AssertionError):
        assert len(collectives_of(step)) == 1
    assert memory == [x.to_local().data_ptr() for x in model.parameters()]


@scenario
def an_early_optimizer_trains():
    for make in OPTIMIZERS[1:4]:
        reference, model = network(500), network(500)
        optimizer = make(model.parameters())
        got = train(spmd_compiler.compile(sharded(model), **OP_BY_OP), model, optimizer)
        assert_close(gathered(got), train(reference, reference, make(reference.parameters())))


@scenario
def an_ordinary_optimizer_state_loads():
    for make in OPTIMIZERS[1:4]:
        earlier = network(500)
        train(earlier, earlier, saved := make(earlier.parameters()))

        def script(call, model, _, make=make, saved=saved):
            (optimizer := make(model.parameters())).load_state_dict(copy.deepcopy(saved.state_dict()))
            return train(call, model, optimizer), optimizer.state_dict()["state"]

        with_sharded_weights(script)


@scenario
def all_ranks_skip_an_overflow():
    def script(call, model, _):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        for number in range(2):
            optimizer.zero_grad()
            scaler.scale(call(image()).square().mean()).backward()
            if number == 0:
                model[0].weight.grad[-1] = torch.inf
            scaler.step(optimizer)
            scaler.update()
        return model.state_dict(), scaler.get_scale()

    with_sharded_weights(script)


@scenario
def weights_are_edited_and_copied():
    def script(call, model, place):
        average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn())
        average.update_parameters(model)
        twin, weight = copy.deepcopy(model), model[0].weight
        with torch.no_grad():
            weight[100:400].zero_()
        backup, weight.data = weight.data, image(4, weight.shape)
        weight.data.clamp_(-0.5, 0.5)
        average.update_parameters(model)
        swapped = call(image())
        weight.data = backup
        (call(image()).mean() + sum(x.square().sum() for x in model.parameters())).backward()
        layer = model[:2](place(image()))
        half = {name: x.double() for name, x in copy.deepcopy(model).half().state_dict().items()}
        with pytest.raises(RuntimeError, match="leaf"):
            weight.mul_(2)
        return swapped, layer, twin.state_dict(), average.state_dict(), model.state_dict(), half

    assert with_sharded_weights(script)[1].placements == (Shard(3),)


def initialise(model):
    torch.manual_seed(5)
    model[0].reset_parameters()
    nn.init.trunc_normal_(model[2].weight, std=0.1)
    model[2].bias.data.normal_()
    before = {name: x.clone() for name, x in model.state_dict().items()}
    nn.init.xavier_normal_(model[0].weight)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        nn.init.orthogonal_(model[2].weight)
    nn.init.zeros_(model[0].bias)
    return before, model.state_dict(), torch.rand(3)


@scenario
def initialisers_give_the_numbers_of_one_process():
    with torch.device("meta"):
        model = network(500)
    spmd_compiler.shard_weights(model, image().to("meta"), shard=-1)
    model[0].reset_parameters()
    assert_close(gathered(initialise(model.to_empty(device="cpu"))), initialise(network(500)))


@scenario
def checkpoints_load_and_save():
    model, trained = sharded(), network(500)
    initialise(trained)
    model.load_state_dict(trained.state_dict())
    assert_close(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), trained.state_dict())

    def save():
        with pytest.raises(SpmdError, match=r"test_sharded_weights_ranks.* saves .*distributed\.checkpoint"):
            torch.save(model.state_dict(), io.BytesIO())
        torch.save({"bias": model[0].bias}, file := io.BytesIO())
        assert torch.equal(torch.load(io.BytesIO(file.getvalue()))["bias"], trained[0].bias)

    alone(save)
    folder = os.path.join(os.path.dirname(os.environ["RESULTS"]), "checkpoint")
    dcp.async_save(model.state_dict(), checkpoint_id=folder).result()
    dcp.load((resumed := sharded()).state_dict(), checkpoint_id=folder)
    spmd_compiler.compile(resumed, **OP_BY_OP)(image()).sum().backward()
    assert_close(gathered(resumed.state_dict()), trained.state_dict())


@scenario
def planning_leaves_no_trace():
    class Schedule:
        steps = 0

    calls, fired = 0, []

    def forward(self, x):
        nonlocal calls
        calls += 1
        self.schedule.steps += 1
        self.log["seen"].append(1)
        return self.net(x) * self.numbers.random()

    model = Net(forward, net=network(500), schedule=Schedule(), log={"seen": []}, numbers=np.random.default_rng(0))
    model.net[0].register_forward_hook(lambda *_: fired.append(1))
    model.register_forward_pre_hook(lambda *_: fired.append(1))
    sharded(model)
    assert (calls, fired, model.schedule.steps, model.log) == (0, [], 0, {"seen": []})
    assert model.numbers.random() == np.random.default_rng(0).random()
    spmd_compiler.compile(model, **OP_BY_OP)(image())
    assert fired == [1, 1]


def placements_with_sharded_weights(**options):
    layers = {"wide": nn.Conv2d(2, 500, 3), "mix": nn.Linear(500, 40), "head": nn.Linear(500, 300)}

    def forward(self, x):
        y = self.wide(x)
        return y, self.mix(y.movedim(1, -1)), self.head(y.mean((2, 3))).relu()

    model = spmd_compiler.shard_weights(Net(forward, **layers), x := split(image()))
    return [y.placements for y in spmd_compiler.compile(model, **options)(x)]


@scenario
def a_weights_split_does_not_spread():
    assert placements_with_sharded_weights(**OP_BY_OP)[:2] == [(Shard(3),), (Shard(2),)]


@scenario.slow
def placements_are_the_same_compiled():
    assert placements_with_sharded_weights() == placements_with_sharded_weights(**OP_BY_OP)


@scenario.slow
def a_compiled_model_trains_with_the_loss_outside():
    def script(call, model, place):
        optimizer = OPTIMIZERS[1](model.parameters())
        for number in range(2):
            optimizer.zero_grad()
            loss = nn.MSELoss()(call(place(image(number))), place(image(2, (2, 3, 6, 23))))
            loss.backward()
            optimizer.step()
        return loss.item(), model.state_dict()

    with_sharded_weights(script, compile_after=0)


results = scenario.fixture(2)


@pytest.mark.parametrize("name", scenario.cases())
def test_on_two_ranks(results, name):
    for rank in results:
        rank.require_success(name)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    scenario.main()
