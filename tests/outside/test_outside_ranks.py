"""What a script does to outputs, gradients and buffers, on real ranks."""

import copy
import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from eager_scripts import OP_BY_OP, alone, equals_eager, image, network, split
from far_reaching import Net
from ranks import Scenarios, collectives_of, whole
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import spmd_compiler
from spmd_compiler import FallbackWarning, SpmdError

scenario = Scenarios()
pytestmark = pytest.mark.ranks
OPS = {
    "loss": lambda y, t: F.mse_loss(y, t) + F.smooth_l1_loss(y, t) + F.cross_entropy(y, t.argmax(1)),
    "plain operands": lambda y, t: F.conv2d(y * image(2, (6, 23)), image(3, (2, 3, 3, 3)), padding=1),
    "windows": lambda y, t: F.interpolate(F.max_pool2d(y, 3, 2, 1), scale_factor=2, mode="bilinear"),
    "movement": lambda y, t: torch.cat([y[..., 3:].flip(-1), F.pad(t * y, (1, 2, 0, 0), "reflect").roll(2, -1)], -1),
    "reductions": lambda y, t: y.std((2, 3)) + y.amax((2, 3)) + y.norm() + y.diff().abs().mean(),
    "along the split": lambda y, t: y.softmax(-1).cumsum(-1) + F.group_norm(y, 3),
    "checkpoint": lambda y, t: checkpoint(torch.sin, checkpoint(torch.cos, y, use_reentrant=True), use_reentrant=False),
    "reshaped in place": lambda y, t: (y * 2).unsqueeze_(0).transpose_(1, 2) * 2,
}


@scenario
def ops_are_right_and_stay_split():
    for name, op in OPS.items():

        def script(call, _, place, op=op):
            result = op(call(place(image())), place(image(1, (2, 3, 6, 23))))
            result.square().sum().backward()
            return result

        with warnings.catch_warnings():
            warnings.simplefilter("error", FallbackWarning)
            got = equals_eager(script)
        assert isinstance(got, DTensor) and (got.ndim < 4 or got.placements[0].is_shard()), name
        sent = collectives_of(lambda: script(spmd_compiler.compile(network(), **OP_BY_OP), None, split))
        assert all(size < 200 for kind, size in sent if "gather" in kind), (name, sent)


@scenario
def a_users_own_dtensors_follow_our_rules():
    def script(call, _, place):
        y, labels = call(place(image())), place(image(1, (2, 3, 6, 23))).argmax(1, keepdim=True)
        hot = torch.zeros(y.shape).scatter_(1, labels, 1)
        target = place(image(2)).requires_grad_()
        blurred = F.conv2d(target, image(3, (3, 2, 3, 3)), padding=1)
        (y * hot + F.mse_loss(target, place(image(4))) + blurred * y).mean().backward()
        (leaf := place(image(5, (1,))).requires_grad_()).mul(3).backward()
        return labels.sum().item(), target.detach().max().item(), target.grad, leaf.grad

    equals_eager(script)


class OneHotLoss(nn.L1Loss):
    def __init__(self, features=lambda y: y):
        super().__init__()
        self.features = features

    def forward(self, y, labels):
        self.hot = torch.zeros(size=list(y.shape), device=labels.device).scatter_(1, labels, 1)
        self.weights = torch.ones(3, 1, 1)
        return super().forward(self.features(y) * self.weights, self.hot) + whole(y).mean()


def losses_make_their_tensors_in_parts(**options):
    def script(call, model, place):
        criterion = OneHotLoss(torch.sin if call is model else spmd_compiler.compile(lambda y: y.sin(), **options))
        loss = criterion(call(place(image())), place(image(1, (2, 3, 6, 23)).argmax(1, keepdim=True)))
        loss.backward()
        return loss, criterion.hot, criterion.weights, torch.zeros(2, 3, 6, 23)

    _, hot, *plain = equals_eager(script)
    assert hot.placements == (Shard(3),) and {type(x) for x in plain} == {torch.Tensor}


@scenario
def losses_make_their_tensors_in_parts_op_by_op():
    losses_make_their_tensors_in_parts(**OP_BY_OP)


@scenario.slow
def losses_make_their_tensors_in_parts_around_a_graph():
    losses_make_their_tensors_in_parts(compile_after=0)


@scenario
def values_are_read():
    def script(call, _, place):
        y = call(place(image())).detach()
        with torch.inference_mode():
            z = call(place(image(1)))[:, 1:] * 2
            z[..., 0] = 7
        numbers = (
            y.max().item(),
            float(y.mean()),
            int(y.argmax()),
            bool(y.sum() > 0),
            y.sum((0, 2, 3)).tolist(),
        )
        arrays = z.cpu().numpy(), np.asarray(z), z.mean().numpy()
        return numbers, *map(torch.tensor, arrays), len(f"{y.mean():.3f}"), torch.tensor([y.min(), y.max()])

    equals_eager(script)


@scenario
def one_rank_reads_alone():
    y = spmd_compiler.compile(network(), **OP_BY_OP)(split(image()))
    loss, tail, want = y.square().mean(), y[..., 2:], network()(image()).square().mean().item()

    def log():
        total = torch.zeros(())
        total += loss.detach()
        assert_close([(loss / 2).item() * 2, total.item(), float(f"{loss:.12f}")], [want] * 3)
        assert_close([loss.detach().cpu().float().sqrt().item() ** 2], [want], atol=1e-6, rtol=0)
        assert "DTensor" in repr(tail) and "DTensor" in f"{y}" and tail.shape == (2, 3, 6, 21)
        assert tail.to_local().shape[-1] == -(-21 // dist.get_world_size())
        assert y.detach()[0].clamp(0, 1).mul_(255).byte().to_local().ndim == 3

    alone(log)


@scenario
def writes_reach_every_view():
    def script(call, _, place):
        y = call(place(image()))
        tail, channel = y[..., -9:], y[:, 0]
        y[..., -3:].mul_(0.1)
        y[:, 1] += channel.sin().detach()
        tail.add_(1)
        canvas, theirs = torch.zeros_like(y), place(image(1, y.shape))
        canvas[..., 2:11].copy_(tail)
        theirs += y
        (Squared.apply(canvas).sum() + Squared.apply(channel).sum() + (theirs * y).mean()).backward()
        return y, tail, channel, canvas, theirs

    y, tail, *_ = equals_eager(script)
    y.detach().zero_()
    if dist.get_rank() == 0:  # its part of the view came from the other rank
        with pytest.raises(SpmdError, match="Take the view anew"):
            tail.to_local()
    y.detach().to_local().fill_(3)
    assert tail.min().item() == 3


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


@scenario
def a_write_before_the_backward_is_noticed():
    y = spmd_compiler.compile(network(), **OP_BY_OP)(split(image())).exp()
    loss = y.sum()
    with torch.no_grad():
        y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@scenario
def gradients_are_ours():
    def script(call, _, place):
        x, seen = place(image()).requires_grad_(), []
        y = call(x)
        y.retain_grad()
        y.register_hook(lambda grad: seen.append(grad.norm().item()) or -grad.roll(1, -1))
        (slope,) = torch.autograd.grad(y.square().mean(), x, create_graph=True)
        (slope.square().sum() + y.mean()).backward()
        leaves = [y.detach().requires_grad_() for _ in range(2)]
        for _ in range(2):
            (leaves[0] + leaves[1]).sin().sum().backward()
        leaves[0].grad.mul_(3)
        return x.grad.norm().item(), slope.max().item(), y.grad, seen, [x.grad for x in leaves], y.is_leaf

    equals_eager(script)


@scenario
def an_output_is_fed_back():
    def build():
        return nn.Sequential(nn.ReLU(inplace=True), network(), nn.Conv2d(3, 2, 3))

    def script(call, _, place):
        first = call(place(image())) * 2
        second = call(first)
        (second.square().sum() + first.sum()).backward()
        return first, second

    equals_eager(script, build)


def results_share_memory(**options):
    def forward(self, x):
        self.fields = self.net(x) if self.fields is None else self.fields.mul_(2).add_(self.net(x))
        made = self.fields * 3
        return self.fields[:, :1], made, made[..., 5:], x[:, 0]

    def script(call, model, place):
        with torch.no_grad():
            first, made, part, row = call(x := place(image()))
            first[..., 0] = 5
            part.zero_()
            row.fill_(1)
            second = call(x)[0]
        return first, made, second, x, model.fields + 0 if isinstance(second, DTensor) else model.fields

    def with_gradients(call, _, place):
        _, made, part, _ = call(place(image()))
        part.mul_(0.5)
        made.square().sum().backward()

    for place in (split, lambda x: x):
        for each in (script, with_gradients):
            equals_eager(each, lambda: Net(forward, net=network(), fields=None), place, **options)


@scenario
def results_share_memory_op_by_op():
    results_share_memory()


@scenario.slow
def results_share_memory_compiled():
    results_share_memory(compile_after=0)


@scenario
def a_view_of_an_input_shares_its_history():
    def script(call, _, place):
        leaf = place(image()).requires_grad_()
        x, other = leaf * 2, leaf * 3
        view, tail = call(x), other[..., 3:]
        x.neg_()
        tail.mul_(5)
        (view.sin().sum() + other.sin().sum()).backward()
        return leaf.grad, view, other

    equals_eager(script, lambda: Net(lambda _, x: x[:, 1:]))


@scenario
def an_input_with_a_returned_view_keeps_its_earlier_hooks_and_uses():
    def script(call, _, place):
        seen, x = [], place(image()).requires_grad_() * 2
        x.register_hook(torch.tanh)
        x.retain_grad()
        before, view = x * x, call(x)
        x.register_hook(seen.append)
        loss = view.sin().sum() + before.sum() + x.cos().sum()
        asked = torch.autograd.grad(loss, x, retain_graph=True)
        loss.backward()
        return seen, asked, x.grad

    equals_eager(script, lambda: Net(lambda _, x: x[:, 1:]))


@scenario
def distinct_views_stay_apart():
    def edges(x):
        y = x * 2
        return y[..., 0, :], y[..., -1, :]

    sent = collectives_of(lambda: spmd_compiler.compile(edges, shard=-1, **OP_BY_OP)(image()))
    assert sent and all(size < image().numel() / 6 for _, size in sent)


@scenario
def dtensors_methods_work():
    def script(call, _, place):
        y = call(place(image()))
        if not isinstance(y, DTensor):
            return (y.sin().sum() + y.sum()).backward()
        rows = y.redistribute(placements=[Shard(2)])
        assert rows.placements == (Shard(2),) and y.redistribute(placements=[Replicate()]).to_local().shape == y.shape
        terms = DTensor.from_local(y.to_local().sum(), y.device_mesh, [Partial()])
        (rows.sin().sum() + terms).backward()

    equals_eager(script)


@scenario
def different_targets_are_refused():
    y = spmd_compiler.compile(network(), **OP_BY_OP)(split(image()))
    with pytest.raises(SpmdError, match=r"plain tensor of shape .* at .*test_outside_ranks"):
        F.l1_loss(y, image(dist.get_rank(), y.shape))


def damped_loss(y, target):
    y[..., -3:].mul_(0.1)
    return F.mse_loss(y, target) + y.max()


@scenario
def other_compilers_run_it_by_our_rules():
    layer = torch.jit.script(nn.Conv2d(3, 3, 3, padding=1).requires_grad_(False))
    compilers = torch.jit.script, lambda function: torch.compile(function, backend="aot_eager")
    for loss in [each(damped_loss) for each in compilers] + [torch.compile(nn.MSELoss(), backend="aot_eager")]:

        def script(call, _, place, loss=loss):
            y = layer(call(place(image())))
            (value := loss(y, image(1, y.shape))).backward()
            return value.item(), y

        equals_eager(script)
    theirs = torch.compile(lambda x: (x.sin() * 2).sum(0), backend="aot_eager", fullgraph=True)(split(image()))
    assert_close(whole(theirs), (image().sin() * 2).sum(0))


@scenario
def a_backward_hook_of_the_model_runs():
    def script(call, model, place):
        seen = []
        model.register_full_backward_hook(lambda _, __, grads: seen.append(grads[0].norm().item()))
        call(place(image()).requires_grad_()).square().sum().backward()
        return seen

    equals_eager(script)


@scenario
def a_loss_is_sent_and_kept_in_plain_tensors():
    y, kept = spmd_compiler.compile(network(), **OP_BY_OP)(split(image())), torch.ones(3)
    dist.all_gather_into_tensor(losses := torch.zeros(2), y.mean().detach()[None])
    kept.data = y.mean((0, 2, 3))
    want = network()(image())
    assert_close((losses, kept * 1, whole(copy.copy(y))), (want.mean().expand(2), want.mean((0, 2, 3)), want))
    with pytest.raises(SpmdError, match="memory"):
        y.detach().apply_(abs)


@scenario
def outputs_are_freed_at_once():
    model = spmd_compiler.compile(network(), **OP_BY_OP)
    model(split(image()))[..., 1:].sum().backward()
    gc.disable()
    try:
        for _ in range(3):
            (y := model(split(image())))[..., 1:].sum().backward()
            memory = weakref.ref(y.detach().to_local().untyped_storage())
            del y
            assert memory() is None
    finally:
        gc.enable()


@scenario
def ddp_leaves_a_split_buffer_alone():
    def forward(self, x):
        self.highest = torch.maximum(self.highest, (y := self.net(x)).detach())
        return y - self.highest

    def script(call, model, place):
        for number in range(2):
            wrapped = nn.parallel.DistributedDataParallel(call) if call is not model else call
            for _ in range(2):
                wrapped(place(image(number))).square().sum().backward()
        return model.highest

    equals_eager(script, lambda: Net(forward, net=network(), highest=torch.zeros(2, 3, 6, 23)))


@scenario
def gradients_that_differ_by_rank_are_noticed():
    def hooked(hook):
        def use(y):
            y.register_hook(hook) if hook else None
            y.square().sum().backward()

        return use

    rank, model = dist.get_rank(), spmd_compiler.compile(torch.neg, compile_after=99)
    x = split(torch.ones(2, 8)).requires_grad_()
    hooked(rank and (lambda grad: grad))(model(x))  # as one that only prints
    for use in hooked(rank and torch.neg), hooked(lambda grad: grad * rank), lambda y: y.backward(y.detach() * rank):
        with pytest.raises(SpmdError):
            use(model(x))
            x.grad.sum()


@scenario
def numbers_of_foreach_ops_are_compared():
    def scaled_in_place(y, number):
        torch._foreach_mul_(copies := [y.clone(), y.clone()], number)
        return copies[1].sum()

    uses = [
        scaled_in_place,
        lambda y, number: torch._foreach_mul([y, y], number)[1].sum(),
        lambda y, number: torch._foreach_mul([y, y], [1, number])[1].full_tensor(),
        lambda y, number: torch._foreach_add([y, y], [y, y * number])[1].sum(),
        lambda y, number: torch._foreach_mul([y], [torch.tensor(number)])[0].sum(),
        lambda y, number: torch._foreach_norm([y, y * number]),
    ]
    y = spmd_compiler.compile(torch.neg, compile_after=99)(split(torch.ones(2, 8)))
    for use in uses:
        for _ in range(2):
            use(y, 1)
            torch._foreach_mul([y], 3) if dist.get_rank() else None  # as for a log
        with pytest.raises(SpmdError, match=r"with different numbers|plain tensor of one element .* on rank 1"):
            use(y, 1 + dist.get_rank())


results = scenario.fixture(2)


@pytest.mark.parametrize("name", scenario.cases())
def test_on_two_ranks(results, name):
    for rank in results:
        rank.require_success(name)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    scenario.main()
