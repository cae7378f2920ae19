"""Op by op on three real ranks: what the simulator cannot show. Nothing here is compiled, so it is quick."""

import contextlib
import copy
import dataclasses
import io
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import Scenarios, assert_identical_on_all_ranks, collectives_of, launch, step, whole
from small_models import Program, around, convolutions
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import spmd_compiler
from spmd_compiler import SpmdError
from spmd_compiler.eager import op_programs
from spmd_compiler.runtime.world import join_world
from spmd_compiler.testing.comparison import compare
from spmd_compiler.torch_private import recording, tracing

scenario, fatal = Scenarios(), Scenarios()
RANK = int(os.environ.get("RANK", 0))


def image(width=13):
    return torch.randn(1, 2, 6, width, dtype=torch.float64)


def split(x):
    x = x.detach().requires_grad_(x.requires_grad)
    return distribute_tensor(x, init_device_mesh("cpu", (dist.get_world_size(),)), [Shard(3)], src_data_rank=None)


def checks_of(function):
    checker = join_world().checker_of(None)
    before = checker.checks
    function()
    return checker.checks - before


@scenario
def a_network_stays_split():
    model = nn.Sequential(
        convolutions(2, 4), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(3, 2, 1), convolutions(4, 2)
    )
    model, x = model.double(), image(31).requires_grad_()
    for given in (x, split(x), split(x.contiguous(memory_format=torch.channels_last)), split(x[..., :2].clone())):
        own, reference = copy.deepcopy(model), copy.deepcopy(model)
        compiled = spmd_compiler.compile(own, strict=True)
        compare(step(compiled, own, given), step(reference, reference, whole(given)))
        assert_identical_on_all_ranks(each.grad for each in own.parameters())
    ran = collectives_of(lambda: compiled(split(x)).to_local().sum().backward())
    assert ran and max(count for _, count in ran) < 100


@scenario
def a_profile_shows_only_local_shapes():
    compiled, x = spmd_compiler.compile(convolutions(2, 2)), split(image(30))
    compiled(x).to_local().sum().backward()
    with torch.profiler.profile(record_shapes=True) as profile:
        compiled(x).to_local().sum().backward()
    shapes = [
        e.input_shapes[0] for e in profile.events() if e.name in ("aten::convolution", "aten::convolution_backward")
    ]
    assert len(shapes) == 2 and all(shape[3] <= 12 for shape in shapes)


@scenario
def a_new_size_traces_nothing_and_a_second_model_plans_nothing():
    model, x = nn.Sequential(convolutions(2, 2), nn.GELU()).double(), image(43).requires_grad_()
    expected = step(model, model, x)
    with mock.patch.object(tracing, "trace", side_effect=AssertionError):
        compare(step(spmd_compiler.compile(model), model, x), expected)
    with mock.patch.object(op_programs, "plan_op", side_effect=AssertionError):
        compare(step(spmd_compiler.compile(model), model, x), expected)


@scenario
def a_recording_serves_other_operands():
    compiled = spmd_compiler.compile(lambda x, y: F.avg_pool2d(torch.atan2(x, y), 3, 1).var((2, 3)))
    x, y = image(17), image(17)
    first = split(x)
    compiled(first, first)  # one tensor is both operands
    with mock.patch.object(recording, "Recorder", side_effect=AssertionError):
        got = compiled(split(y), split(x))
    torch.testing.assert_close(whole(got), F.avg_pool2d(torch.atan2(y, x), 3, 1).var((2, 3)))


@scenario
def checks_do_not_grow_with_the_ops():
    compiled, x = spmd_compiler.compile(convolutions(*[2] * 9)), split(image())
    counts = [checks_of(lambda: compiled(x).to_local().sum().backward()) for _ in range(3)]
    assert counts[0] > 16 and counts[2] == 4  # the start and the end of the forward and of the backward


@scenario
def ranks_draw_and_branch_alike():
    def noisy(x):
        return F.dropout(x, 0.5) + torch.randn(x.shape) if torch.rand(()) < 2 else x

    compiled, x = spmd_compiler.compile(noisy, strict=True), image().abs() + 100
    torch.manual_seed(RANK)
    first, second = compiled(x), compiled(x)
    assert_identical_on_all_ranks([first, second])
    assert 0.3 < (first > 50).double().mean() < 0.7 and not torch.equal(first > 50, second > 50)
    assert not torch.equal(first[..., :4] > 50, first[..., 5:9] > 50)


@dataclasses.dataclass
class Result:
    image: torch.Tensor
    extras: dict


@scenario
def only_public_types_leave():
    def forward(self, x):
        self.past, self.buffer = x.tanh(), x.cos()
        return Result(self.conv(x), {"mean": x.mean()})

    for x, kind in ((image(), torch.Tensor), (split(image()), DTensor)):
        model, seen = Program(forward, conv=convolutions(2, 2), buffer=torch.zeros(1)), []
        model.register_forward_hook(lambda _, args, out, seen=seen: seen.extend([args[0], out.image]))
        compiled = spmd_compiler.compile(model)
        out = compiled(x)
        left = *seen, out.image, out.extras["mean"], model.state_dict()["buffer"], copy.deepcopy(model.past)
        assert all(isinstance(each, DTensor) if kind is DTensor else type(each) is kind for each in left)
        assert torch.equal(whole(left[-1]), whole(x).tanh())
        with pytest.raises(SpmdError, match="only a part") if kind is DTensor else contextlib.nullcontext():
            torch.save(model.past, file := io.BytesIO())
            assert torch.equal(torch.load(io.BytesIO(file.getvalue())), x.tanh())
        assert RANK or repr(model.past)


@scenario
def an_input_is_changed_in_place():
    for x in (image(), split(image())):
        expected = whole(x).clone()
        expected[..., 3:9] += 1
        spmd_compiler.compile(lambda x: x[..., 3:9].add_(1).sum())(x)
        assert torch.equal(whole(x), expected)


def alike(drive, forward, kinds=(torch.clone, split), **parts):
    """`drive(call, model, x)` gives the same tensors for the compiled model as for the model."""
    x = image()
    for kind in kinds:
        reference = Program(forward, conv=convolutions(2, 2), **parts)
        model = copy.deepcopy(reference)
        results = drive(spmd_compiler.compile(model), model, kind(x)), drive(reference, reference, x.clone())
        compare(*({f"output {at}": whole(y).detach() + 0 for at, y in enumerate(each)} for each in results))


@scenario
def an_input_is_the_users_own_tensor_to_autograd():
    def slope(self, x, earlier):
        return torch.autograd.grad((self.conv(x) * earlier).sum(), x, create_graph=True)[0]

    def through_an_earlier_op(call, model, x):
        whole(y := call(x.requires_grad_(), x.sin())).square().sum().backward()
        return y, x.grad, model.conv[0].weight.grad

    def asks(self, x):
        self.conv(x.requires_grad_()).square().sum().backward()
        return x.grad * 2

    alike(through_an_earlier_op, slope)
    alike(lambda call, _, x: (call(x), x.grad), asks)


@scenario
def state_keeps_its_aliases_and_gradients():
    def aliased(self, x):
        if self.whole is None:
            self.whole = x * 1
            self.part = self.whole[..., 3:]
        self.whole.add_(1)
        return self.part * 1

    def returned(self, x):
        self.past = x * 2 if self.past is None else self.past + x
        return self.past

    def retained(self, x):
        self.past = self.conv(x)
        self.past.retain_grad()
        return self.past.tanh().sum()

    alike(lambda call, _, x: [call(x), call(x)], aliased, whole=None)
    alike(lambda call, _, x: [call(x).clamp_(min=0), call(x)], returned, past=None)
    alike(lambda call, model, x: [call(x).backward() or model.past.grad.sum().detach().clone()], retained)
    alike(lambda call, _, x: [call(x).zero_(), x], lambda self, x: x[:, :1], [torch.clone])


@scenario
def arguments_share_written_memory():
    for function in (lambda x, view: x.mul_(2) + view, lambda x, view: x.sin() + view.zero_()):
        ours = (theirs := image()).clone()
        results = spmd_compiler.compile(function)(ours, ours[:, :1]), function(theirs, theirs[:, :1])
        torch.testing.assert_close((results[0], ours), (results[1], theirs))


@scenario
def every_image_is_split_and_scalars_make_tensors():
    seen = []

    def forward(self, first, second):
        canvas = torch.zeros(1, 2, 512, 1026, dtype=torch.float64)
        seen.extend(map(repr, (self.conv(second), canvas + 1)))
        return torch.tensor([first.mean(), second.max()]) + first.new_tensor([first.sum()])

    alike(lambda call, _, x: [call(x, whole(x).flip(-1))], forward)
    assert all("Shard(3)" in text for text in seen[:2])


@scenario
def methods_are_split_when_named():
    model = Program(None, conv=convolutions(2, 2))
    type(model).decode = lambda self, x: self.conv(x)
    named, unnamed = spmd_compiler.compile(model, methods="decode"), spmd_compiler.compile(model)
    x, large = image(), torch.zeros(1, 2, 512, 1024, dtype=torch.float64)
    assert collectives_of(lambda: compare({"output": named.decode(x)}, {"output": model.conv(x)}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for given in (x, large, large) if RANK == 0 else ():
            unnamed.decode(given)
    assert ["methods=['decode']" in str(each.message) for each in caught] == [True] * (RANK == 0)
    with pytest.raises(SpmdError, match="no method 'Decode'"):
        spmd_compiler.compile(model, methods=["Decode"])


@scenario
def checkpoints_autocast_and_a_scaler():
    def forward(self, x):
        return checkpoint(self.last, checkpoint(self.first, x, use_reentrant=True), use_reentrant=False)

    model, x = Program(forward, first=convolutions(2, 4, 4), last=convolutions(4, 4, 2)).float(), image().float()
    results = []
    for each in (reference := copy.deepcopy(model), model):
        call = each if each is reference else spmd_compiler.compile(each, strict=True)
        scaler, optimizer = torch.amp.GradScaler("cpu", 2.0**18), torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(3):
            with torch.autocast("cpu", torch.bfloat16):
                loss = call(x.clone().requires_grad_()).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append({name: value.detach() for name, value in each.named_parameters()})
    compare(*results, 0.02)


@scenario
def fsdp_on_each_block():
    model, x = nn.Sequential(convolutions(2, 4, 4), convolutions(4, 2)), image()
    reference, part = copy.deepcopy(model), split(x)
    for module in (*model, model):
        fully_shard(module, mesh=part.device_mesh)
    compare(step(spmd_compiler.compile(model), model, part), step(reference, reference, x))


@scenario
def a_compiled_part_of_a_compiled_model():
    model, x = around(torch.tanh), image()
    expected = step(model, model, x)
    model.last = spmd_compiler.compile(model.last)
    compare(step(spmd_compiler.compile(model, strict=True), model, split(x)), expected)


@scenario
def mismatched_ranks_get_an_error_and_go_on():
    def refused(pattern, function, x=None):
        with pytest.raises(SpmdError, match=pattern):
            spmd_compiler.compile(function)(torch.ones(2, 9) if x is None else x)

    refused("different data: input 0 on rank 1", torch.sin, torch.ones(2, 9) * (RANK == 1))
    refused("different shapes", torch.sin, torch.ones(2, 9 + RANK))
    refused("different ops before the end of a call|different ops before a redistribution", lambda x: x * (RANK > 0))
    refused(r"aten.sum at .*test_eager_ranks.py:\d+ on rank 0, but", lambda x: x.max() if RANK else x.sum())
    refused("different operands to aten.roll", lambda x: x.roll(1 + RANK, -1))
    torch.manual_seed(RANK)
    refused("different weights: Conv2d's 'weight'", model := convolutions(2, 2), torch.ones(1, 2, 3, 9).double())
    spmd_compiler.compile(model, broadcast_weights=True)(torch.ones(1, 2, 3, 9).double())
    assert_identical_on_all_ranks(model.parameters())
    with pytest.raises(SpmdError, match="different data: the gradient of output 0"):
        (spmd_compiler.compile(model)(torch.ones(1, 2, 3, 9).double()) * RANK).sum().backward()


@scenario
def an_exception_reaches_every_rank():
    def forward(x, culprits):
        y = x.sin()
        if RANK in culprits:
            raise ValueError("bad scan")
        return y.sum()

    compiled = spmd_compiler.compile(forward)
    with pytest.raises(ValueError if RANK == 1 else SpmdError, match="bad scan"):
        compiled(torch.ones(2, 9), [1])
    compiled(torch.ones(2, 9), [])
    with pytest.raises(ValueError, match="bad scan"):
        compiled(torch.ones(2, 9), [0, 1, 2])
    compiled(torch.ones(2, 9), [])


def settled(forward):
    """Called often enough for its ops to run with no check."""
    compiled = spmd_compiler.compile(forward)
    for _ in range(3):
        compiled(torch.ones(2, 9), False)
    return compiled


@fatal
def a_rank_strays_later():
    compiled = settled(lambda x, strays: x.max() if strays else x.sum())
    with pytest.raises(SpmdError, match=r"different paths: rank 1 is at aten.max at .*test_eager_ranks.py:\d+, but"):
        compiled(torch.ones(2, 9), RANK == 1)


@fatal
def a_rank_raises_later():
    compiled = settled(lambda x, fails: (x * (1 / (not fails))).sum())
    with pytest.raises(SpmdError, match=r"rank 1.*ZeroDivisionError"):
        compiled(torch.ones(2, 9), RANK == 1)


results = scenario.fixture(3, timeout=400)


@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario)
def test_on_three_ranks(results, name):
    for rank in results:
        rank.require_success(name)


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("name", fatal)
def test_a_fault_between_checks(tmp_path, name):
    for rank in launch(__file__, 3, tmp_path, name, timeout=120):
        rank.require_success(name)


if __name__ == "__main__":
    torch.compiler.set_stance("force_eager")
    Scenarios(scenario | fatal).main()
