"""Whatever Python does with a sharded tensor gives what one process gives: op by op, and across graph breaks."""

import copy
import io
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import tensor
from small_models import Program, Reversal, around, convolutions, stop
from torch import nn
from torch.utils.checkpoint import checkpoint

import spmd_compiler
from spmd_compiler import FallbackError, FallbackWarning, SpmdError
from spmd_compiler.testing import check

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@pytest.fixture(params=["force_eager", pytest.param("default", marks=pytest.mark.slow)])
def stance(request):
    torch.compiler.reset()
    with torch.compiler.set_stance(request.param):
        yield request.param


def checked(model, *inputs, **options):
    options = {"mesh": 3, "shard": -1, "strict": True} | options
    return check(model, *(inputs or [tensor(1, 2, 6, 13)]), **options).plan


def assert_convolutions_are_split(plan):
    found = [node for node in plan.nodes if node.op.endswith("convolution") and node.phase == "forward"]
    assert found and all("Replicate" not in node.placements for node in found)


@case
def item_decides(x):
    return x.tanh() if x.abs().max().item() > 0.5 else x


@case
def tensor_decides(x):
    return x * 2 if x.sum() > 0 and not torch.isnan(x).any() else x * 3


@case
def numbers_from_tensors(x):
    means = x.mean((0, 2, 3)).tolist()
    return x * round(means[1], 6) + int(x.gt(0).sum()) / 1000 + x.shape[-1] + len(x)


@case
def compares_tensors(x):
    return x * (1 + torch.equal(x, x.clone()) + 2 * torch.allclose(x, x + 1) + 4 * torch.equal(x, x.flip(-1)))


@case
def writes_a_view(x):
    left, right = x[..., :5], x[..., 4:]
    stop()
    left.mul_(2)
    stop()
    return x + right.sum()


@case
def writes_the_base(x):
    flipped = stop(x.transpose(2, 3))
    x.add_(1)
    return stop(flipped).transpose(2, 3) * x


@case
def assigns_slices(x):
    stop()
    x[..., 1::3] = 0.5
    x[:, 1, :, 2:9] += stop(x[:, 0, :, 4:11] * 2)
    return x


@case
def writes_chunks(x):
    first, second = stop(x[:, :2]), x.narrow(1, 2, 2)
    first.sigmoid_()
    return torch.cat([second, x[:, :2]], 1)


@case
def keeps_strides(x):
    rows = stop(x.sin()[:, :, ::2])
    return x + rows.contiguous().zero_().sum() + rows.sum()


@case
def copies_rows_with_gaps(x):
    rows = stop(x.sin()[:, :, :4])
    before = rows.flatten(1, 2)
    rows.zero_()
    return x + before.sum() + rows.sum()


@case
def checkpoints_a_copy_of_rows_with_gaps(x):
    rows = stop(x.sin()[:, :, ::2])
    return x + checkpoint(lambda y: y.contiguous().add_(1).square(), rows, use_reentrant=False).sum() + rows.sum()


@case
def changes_geometry(x):
    x = stop(x * 1)
    x.unsqueeze_(0).transpose_(-1, -2)
    return stop(x).squeeze(0).transpose(-1, -2)


@case
def flattens(x):
    rows = stop(x.permute(0, 2, 3, 1).reshape(-1, 4))
    return stop(rows.softmax(-1)).view(1, 6, 13, 4).permute(0, 3, 1, 2)


@case
def fills_a_new_tensor(x):
    out = torch.zeros(x.shape, dtype=x.dtype)
    stop()
    out[..., 1:] = x[..., :-1]
    out += stop(x.new_ones(x.shape)) * x
    return out


@case
def uses_out(x):
    out = torch.empty_like(x)
    torch.mul(stop(x.detach()), 2, out=out)
    return out * x


@case
def uses_data(x):
    x = stop(x * 1)
    x.data.clamp_(-0.3, 0.3)
    return x


@case
def goes_complex(x):
    spectrum = stop(torch.fft.rfft2(x))
    return torch.fft.irfft2(stop(spectrum.conj()) * spectrum.abs().sqrt(), x.shape[-2:])


@case
def hooks_a_gradient(x):
    stop(x).register_hook(lambda grad: grad.roll(1, -1) / (1 + grad.abs().max().item()))
    return x.tanh()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return stop(x.sin())

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0].cos()


@case
def own_backward(x):
    return Doubled.apply(x)


@case
def checkpoints_a_break(x):
    return checkpoint(lambda y: stop(F.avg_pool2d(y, 3, 1, 1)).tanh(), x, use_reentrant=False)


@case
def normalizes(x):
    return F.instance_norm(stop(F.group_norm(x, 2))) + F.layer_norm(x, x.shape[-2:])


@case
def resamples(x):
    small = stop(F.adaptive_avg_pool2d(F.pad(x, (2, 2, 0, 0), "circular"), (3, 5)))
    return F.interpolate(small, x.shape[-2:], mode="bilinear")


@case
def draws(x):
    return F.dropout(stop(x), 0.3) + torch.randn_like(x) + F.dropout(x.permute(0, 2, 3, 1), 0.3).permute(0, 3, 1, 2)


@case
def pins(x):
    return stop(spmd_compiler.pin(stop(x), 2)).tanh()


@case
def differentiates(x):
    (slope,) = torch.autograd.grad(F.avg_pool2d(x, 3, 1, 1).tanh().sum(), x, create_graph=True)
    return slope


@pytest.mark.filterwarnings("ignore:A compiled backward")
@pytest.mark.parametrize("name", CASES)
def test_equal_to_one_process_and_split(stance, name):
    plan = checked(around(CASES[name]), dtensors=True)
    assert_convolutions_are_split(plan)
    assert name == "draws" or all(each.kind != "all_gather" or each.bytes < 200 for each in plan.collectives)
    assert any(each.kind == "graph" for each in plan.segments) == (stance == "default")


@pytest.mark.parametrize("mesh", [(1,), (2, 2), (7,)])
def test_other_meshes(stance, mesh):
    checked(around(writes_a_view), mesh=mesh, shard=(-2, -1)[-len(mesh) :])


@pytest.mark.parametrize("middle", [item_decides, writes_a_view, flattens])
def test_across_breaks(middle):
    """A few of the slow cases above."""
    plan = checked(around(middle), dtensors=True)
    assert_convolutions_are_split(plan)
    assert sum(each.kind == "graph" for each in plan.segments) >= 2


def branches_by_cond(x):
    return torch.cond(x.sum() > 0, lambda y: (y.roll(1, -1),), lambda y: (y.tanh(),), (x,))[0]


def loops_by_while_loop(x):
    return torch.while_loop(lambda y: y.abs().max() > 0.1, lambda y: (y.tanh() / 2,), (x,))[0]


@pytest.mark.parametrize("middle", [branches_by_cond, loops_by_while_loop])
def test_torchs_control_flow_stays_split_op_by_op(middle):
    with torch.compiler.set_stance("force_eager"):
        plan = checked(around(middle), dtensors=True)
    assert_convolutions_are_split(plan)
    assert all(each.kind != "all_gather" or each.bytes < 200 for each in plan.collectives)


def test_a_layout_crosses_a_break_as_it_is():
    """Chunks of 13 columns are 5, 5 and 3 wide. After a crop, the ranks hold 2, 5 and 3."""
    plan = checked(lambda x: stop(x[..., 3:] * 2).sin().sum(), dtensors=True)
    assert [each.kind for each in plan.collectives if each.phase == "forward" and each.kind != "broadcast"] == [
        "all_reduce"
    ]


@pytest.mark.parametrize(
    "select", [lambda x: x[x > 0].sum() * x, lambda x: x * len(x.nonzero()) + x.detach().unique()[0]]
)
def test_a_shape_that_depends_on_values_falls_back(stance, select):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        plan = checked(lambda x, y: select(x) * y, tensor(1, 2, 6, 13).detach(), tensor(1), strict=False)
    assert "depends on tensor values" in plan.fallbacks[0].remedy and __file__ in plan.fallbacks[0].source
    with pytest.raises(FallbackError, match="depends on tensor values"):
        checked(around(select))


def test_printing_sends_nothing(stance):
    shown = []
    plan = checked(lambda x: shown.append(repr(stop(x * 2))) or x * 2, dtensors=True)
    assert "size=(1, 2, 6, 13)" in shown[-1] and "Shard(3)" in shown[-1] and not plan.collectives


def test_copies_are_plain_tensors(stance):
    copies = []

    @torch.compiler.disable
    def keep(x):
        torch.save(x, file := io.BytesIO())
        copies.append([copy.deepcopy(x), torch.load(io.BytesIO(file.getvalue())), torch.tensor(np.asarray(x))])

    checked(lambda x: keep(x.detach() * 2) or x * 2)
    for expected, got in zip(copies[0], copies[-1], strict=True):
        assert type(got) is torch.Tensor and torch.equal(got, expected)


def test_an_input_is_written(stance):
    checked(lambda x, y: stop(x.mul_(2)) * y, tensor(1, 2, 6, 13).detach(), tensor(1))
    checked(lambda x, y: x.mul_(2) * y, tensor(1, 2, 6, 13).detach(), tensor(1), dtensors=True)


def test_batch_norm_updates_its_buffers_once_a_call(stance):
    model = nn.Sequential(convolutions(2, 4), nn.BatchNorm2d(4), around(stop).last, nn.BatchNorm2d(2)).double()
    model[1].register_forward_hook(lambda *_: stop())
    checked(model, calls=2)


def causal(self, x, past):
    frames = F.pad(x, (0, 0, 2, 0)) if past is None else torch.cat([past, x], 2)
    return self.conv(frames), frames[:, :, -2:].tanh()


def on_self(self, x):
    y, self.past = causal(self, x, self.past)
    return y


def in_a_list(self, x, cache):
    y, cache[0] = causal(self, x, cache[0])
    return y


def in_an_object(self, x, cache):
    y, cache.past = causal(self, x, cache.past)
    return Holder(y)


class Holder:
    def __init__(self, past):
        self.past = past


@pytest.mark.parametrize("dtensors", [False, True])
@pytest.mark.parametrize(
    ("forward", "past", "arguments"),
    [
        (on_self, None, ()),
        (on_self, torch.zeros(1, 2, 2, 13), ()),
        (in_a_list, None, ([None],)),
        (in_an_object, None, (Holder(torch.zeros(1, 2, 2, 13).double()),)),
    ],
)
def test_state_and_its_gradient_pass_from_call_to_call(stance, forward, past, arguments, dtensors):
    model = Program(forward, conv=nn.Conv2d(2, 3, 3, padding=(0, 1)), past=past)
    assert_convolutions_are_split(checked(model, tensor(1, 2, 6, 13), *arguments, calls=3, dtensors=dtensors))


@pytest.mark.filterwarnings("ignore:A compiled backward")
@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm2d, nn.InstanceNorm2d, lambda n: nn.GroupNorm(2, n)])
def test_a_gradient_penalty(stance, norm):
    def penalty(self, x):
        (slope,) = torch.autograd.grad(stop(self.critic(x)).square().sum(), x, create_graph=True)
        return (slope.flatten(1).norm(dim=1) - 1).square().mean()

    critic = nn.Sequential(nn.Conv2d(2, 4, 4, 2, 1), norm(4), nn.LeakyReLU(0.2, True), convolutions(4, 4, 1))
    plan = checked(Program(penalty, critic=critic), tensor(2, 2, 6, 30), dtensors=True)
    assert all(each.kind != "all_gather" or each.bytes < 400 for each in plan.collectives)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        y = x * (x * gain).sigmoid()
        ctx.save_for_backward(x, y)
        ctx.gain = gain
        return y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        gate = (x * ctx.gain).sigmoid()
        return grad * (gate + ctx.gain * y * (1 - gate)), (grad * x * y * (1 - gate)).sum((0, 2, 3), True)


class Reversed(Reversal):
    @staticmethod
    def backward(ctx, grad):
        return Reversed.apply(grad).neg()


class Frozen(Reversal):
    @staticmethod
    def backward(ctx, grad):
        with torch.no_grad():
            return grad * 2


def penalty_through(activation):
    def penalty(self, x):
        y = activation(self.first(x), self.first[0].bias.view(1, -1, 1, 1))
        (slope,) = torch.autograd.grad(stop(self.last(y)).square().sum(), x, create_graph=True)
        return slope.square().mean()

    return Program(penalty, first=convolutions(2, 4), last=convolutions(4, 1))


@pytest.mark.filterwarnings("ignore:A compiled backward")
def test_a_second_derivative_through_an_autograd_function(stance):
    plan = checked(penalty_through(Swish.apply), tensor(2, 2, 6, 30), dtensors=True)
    assert all(each.kind != "all_gather" or each.bytes < 400 for each in plan.collectives)


@pytest.mark.filterwarnings("ignore:A compiled backward")
@pytest.mark.parametrize("function", [Reversed, Frozen])
def test_a_backward_that_dynamo_records_in_part_is_not_differentiated(function):
    with pytest.raises(SpmdError, match=r"Function at .*test_python_semantics.py:\d+.*force_eager"):
        checked(penalty_through(lambda x, _: function.apply(x)), tensor(2, 2, 6, 30))


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_shards_of_one_strided_column_in_channels_last(stance, kind):
    model = kind(1, 1, 3, stride=(1, 2)).to(memory_format=torch.channels_last)
    x = torch.randn(2, 9, 7 if kind is nn.Conv2d else 3, 1).permute(0, 3, 1, 2)
    assert_convolutions_are_split(checked(nn.Sequential(nn.Tanh(), model), x.requires_grad_()))


def test_autocast_holds_across_a_break(stance):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.last(stop(self.first(x)))

    model = Program(forward, first=convolutions(2, 4), last=convolutions(4, 2)).float()
    assert_convolutions_are_split(checked(model, tensor(1, 2, 6, 13, dtype=torch.float32), tolerance=0.05))


def test_inference_mode(stance):
    with torch.inference_mode():
        assert_convolutions_are_split(checked(around(writes_a_view), tensor(1, 2, 6, 13).detach()))


def test_resizing_is_refused_by_line():
    with torch.compiler.set_stance("force_eager"), pytest.raises(SpmdError, match=r"test_python_semantics.py:\d+"):
        checked(lambda x: x.detach().clone().resize_(3) * x.sum())


def test_a_number_that_keeps_changing_is_not_compiled_for_ever():
    def forward(self, x):
        self.step += 1
        return stop(x.sin()).cos() * self.step

    with pytest.warns(UserWarning, match="changes in every call"):
        plan = checked(Program(forward, step=0), calls=6, dtensors=True)
    assert plan.segments[-1].kind == "eager"
