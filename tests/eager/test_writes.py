"""Writes through `.data`, writes before an error, and addresses, against one eager process.

Each script runs on simulated ranks, op by op and compiled, and on real ones.
"""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from eager_scripts import gathered, split
from ranks import Scenarios
from small_models import Program, stop
from torch import nn
from torch.testing import assert_close

import spmd_compiler
from spmd_compiler import SpmdError
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.executors.dry_run import GraphRun
from spmd_compiler.executors.simulated import SimulatedExecutor
from spmd_compiler.frontend.recording import recorded
from spmd_compiler.options.parse import parse_options
from spmd_compiler.passes import shard_weights

pytestmark = pytest.mark.filterwarnings("ignore:For a write since the forward", "ignore:Tensor.data at")
scenario = Scenarios()
MODELS = {}


def model_of(forward):
    torch.manual_seed(0)
    parts = {"mask": torch.tensor([1.0, 1, 0]), "centre": torch.ones(4), "gain": nn.Parameter(torch.rand(4, 1))}
    return Program(forward, conv=nn.Conv1d(4, 4, 3, padding=1), norm=nn.BatchNorm1d(4), **parts)


def case(forward):
    MODELS[forward.__name__] = forward
    return forward


def two_calls_and_a_backward(call, model, place):
    torch.manual_seed(1)
    inputs, outputs = [place(torch.randn(2, 4, 11, dtype=torch.float64)) for _ in range(2)], []
    earlier = dict(model.state_dict())
    for x in inputs:
        try:
            outputs.append(call(x))
        except (ValueError, IndexError, RuntimeError, KeyboardInterrupt) as error:
            if isinstance(error, SpmdError) or "raises" not in model.function.__name__:
                raise
            outputs.append(torch.tensor(isinstance(error, IndexError)))
    if outputs[0].requires_grad:
        sum(gathered(each).square().sum() for each in outputs).backward()
    assert not any(isinstance(x, Sharded) for x in model.state_dict().values())
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return gathered([inputs, outputs, dict(model.state_dict()), earlier, gradients])


def assert_as_eager(name, wrap, place=lambda x: x):
    reference, model = model_of(MODELS[name]), model_of(MODELS[name])
    expected = two_calls_and_a_backward(reference, reference, lambda x: x)
    assert_close(two_calls_and_a_backward(wrap(model), model, place), expected)


@case
def running_mean(self, x):
    y = self.conv(x)
    self.centre.data = 0.9 * self.centre.data + 0.1 * y.data.mean((0, 2))
    return y - self.centre[:, None]


@case
def running_variance_in_place(self, x):
    y = self.conv(x)
    self.centre.data.mul_(0.5).add_(y.detach().var((0, 2)))
    return y / (self.centre[:, None] + 1).sqrt()


@case
def initialises_from_data(self, x):
    y = self.conv(x)
    self.gain.data = 1 / y.std((0, 2))[:, None]
    self.conv.bias.data.copy_(-y.mean((0, 2)))
    return self.conv(y * self.gain)


@case
def masks_its_weight(self, x):
    self.conv.weight.data *= self.mask
    return self.conv(x).tanh()


@case
def masks_a_shared_layer(self, x):
    for _ in range(2):
        self.conv.weight.data[..., -1] = 0
        x = self.conv(x).tanh()
    return x


@case
def shrinks_a_weight_that_the_backward_reads(self, x):
    y = self.conv(x * self.gain)
    self.conv.weight.data.mul_(0.5)
    self.gain.data.clamp_(max=0.5).sub_(0.1)
    return (self.conv(y) * self.gain).tanh()


@case
def writes_a_weight_between_graphs(self, x):
    y = stop(x * self.gain)
    stop(self.conv.weight.data).mul_(self.mask)
    return self.conv(stop(y))


@case
def writes_what_earlier_graphs_have_saved(self, x):
    y = stop((x * self.gain).tanh())
    z = stop(self.conv(y))
    y.data.mul_(0.5)
    self.gain.data = self.gain.data * 2
    return z + y


@case
def writes_an_earlier_graphs_input(self, x):
    y = stop((x.softmax(-1) * self.gain / self.centre.sqrt()[:, None]).tanh())
    x.neg_()
    self.centre.add_(1)
    return y


@case
def normalises_a_spectrum(self, x):
    matrix = self.conv.weight.flatten(1)
    self.centre.data = F.normalize(matrix.data @ (self.centre.data @ matrix.data), dim=0)
    return F.conv1d(x, self.conv.weight / (self.centre @ matrix).norm())


@case
def updates_a_codebook(self, x):
    y = self.conv(x)
    codes = F.embedding((y.mT @ self.centre.diag()).argmax(-1), self.centre.diag()).mT
    self.centre.data.mul_(0.9).add_(y.mean((0, 2)), alpha=0.1)
    scores = (y * self.centre[:, None]).argmax()
    self.centre.data.add_(scores / 100)
    return y + (codes - y).detach()


@case
def constrains_a_norm(self, x):
    self.conv.weight.data = torch.renorm(self.conv.weight.data, 2, 0, 0.4)
    return self.conv(x * self.gain)


@case
def swaps_a_weight_and_back(self, x):
    exact = self.conv.weight.data
    self.conv.weight.data = exact.sign()
    y = self.conv(x * self.gain)
    self.conv.weight.data = exact
    return y


@case
def changes_shape_and_type(self, x):
    self.centre.data = torch.cat([self.centre.data, x.data.amax((0, 1))]).float()
    if self.conv.weight.shape[-1] == 3:
        self.conv.weight.data = F.pad(self.conv.weight.data, (1, 1), value=0.5)
    return self.conv(x) + len(self.centre) * self.centre.mean()


@case
def replaces_an_input(self, x):
    x.data = x.data.flip(-1)[..., 1:] * 2
    return self.conv(x)


@case
def writes_an_input_and_activations(self, x):
    x.data.clamp_(-1, 1)
    y = self.conv(x).tanh()
    y.data.mul_(0.5)
    z = y * self.gain
    z.data = z.data.round()
    return z.square()


@case
def keeps_an_alias_in_a_buffer(self, x):
    y = self.conv(x)
    self.centre.data = y.data
    return y.relu_() + self.centre.sum()


@case
def writes_an_activation_whose_slice_is_a_buffer(self, x):
    y = self.conv(x) + self.centre[:, None]
    self.centre.data = y.data[0, :, -1]
    return stop(y).relu_() + self.centre[:, None]


@case
def writes_a_buffer_that_is_a_slice_of_an_activation(self, x):
    y = self.conv(x)
    self.centre.data = y.data[0, :, -1]
    stop(self.centre).data.mul_(2)
    return y * self.gain


@case
def returns_a_written_alias(self, x):
    self.centre.data = y = self.conv(x)
    return y.relu_()


@case
def writes_an_input_and_its_alias(self, x):
    self.centre.data = x
    x.add_(1)
    stop(self.centre).mul_(2)
    return self.conv(x)


@case
def makes_state(self, x):
    y = self.conv(x)
    if not hasattr(self, "shift"):
        shift = self.shift = nn.Parameter(y.mean(0))
        self.late = nn.Module()
        self.late.register_buffer("first", y.detach() * 2)
        y = y * shift
    return y + self.shift + self.late.first


@case
def raises_after_writes(self, x):
    x -= x.amax()
    self.centre = self.norm(self.conv(x)).detach()
    self.gain.data = x.mean((0, 2))[:, None]
    raise ValueError("a bad sample")


@case
def raises_an_interrupt(self, x):
    self.centre = x.neg_() * 2
    raise KeyboardInterrupt


@case
def raises_for_a_shape(self, x):
    return self.norm(x.neg_()) + self.mask


@case
def raises_for_an_index(self, x):
    y = self.norm(x.neg_())
    y = F.embedding(y.sum().long().abs() + 9, self.gain) * y
    self.centre += 1
    return y


@case
def compares_addresses(self, x):
    y, z = self.conv(x), self.conv(x)
    self.centre.data = z.data
    tensors = [x, x[1], x.detach(), y, y[:, 1:], y.view(-1), y.mT, z, self.centre, self.gain.expand_as(x), self.gain]
    places = [(each.data_ptr(), each.untyped_storage().data_ptr()) for each in tensors]
    facts = [a == b for one in places for other in places for a, b in zip(one, other)]
    facts += [one.is_set_to(other) for one in tensors for other in tensors]
    facts += [y[1].data_ptr() - y.data_ptr(), x[1].storage_offset(), y.untyped_storage().nbytes()]
    return y * torch.tensor(facts).flip(0).cumsum(0).double().mean()


@case
def writes_through_a_primitives_view(self, x):
    y = self.conv(x).detach()
    torch.compiler.disable(lambda: torch.ops.prims.collapse_view(y, 0, 1).mul_(2))()
    return y * self.gain


@pytest.fixture(params=["force_eager", pytest.param("default", marks=pytest.mark.slow)])
def executor(request):
    torch.compiler.reset()
    with torch.compiler.set_stance(request.param):
        yield SimulatedExecutor(parse_options({"mesh": 2, "shard": -1}))


@pytest.mark.parametrize("name", MODELS)
def test_on_simulated_ranks(executor, name):
    assert_as_eager(name, lambda model: recorded(executor, model, dtensors=False))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["masks_its_weight", "running_mean", "updates_a_codebook"])
def test_usual_writes_through_data_are_compiled_both_ways(name):
    torch.compiler.reset()
    executor = SimulatedExecutor(parse_options({"mesh": 2, "shard": -1}))
    assert_as_eager(name, lambda model: recorded(executor, model, dtensors=False))
    assert sum(isinstance(run, GraphRun) for run in executor.runs) == 2
    assert all(isinstance(run, GraphRun) or run.op.is_conversion for run in executor.runs)


@pytest.mark.filterwarnings("ignore:aten.as_strided")
def test_the_place_of_an_input_in_its_storage(executor):
    def window(x):
        return x.as_strided((2, 3), (6, 1), x.storage_offset() + 1) * x.storage_offset() + x.data_ptr() % 4096

    call, data = recorded(executor, window, dtensors=False), torch.randn(5, 6, dtype=torch.float64)
    for x in (data[1:3], data[3:]):
        assert_close(call(x), window(x))


def test_a_weight_is_written_between_the_call_and_its_backward(executor):
    def gradient(wrap):
        model = model_of(lambda self, x: self.conv(x * self.gain).tanh())
        y = wrap(model)(torch.ones(2, 4, 11, dtype=torch.float64))
        model.conv.weight.data.clamp_(-0.1, 0.1)
        return torch.autograd.grad(y.sum(), model.gain)

    assert_close(gradient(lambda model: recorded(executor, model, dtensors=False)), gradient(lambda model: model))


def test_a_slice_as_data_gathers_no_more_unless_it_is_written(executor):
    def forward(self, x, writes):
        y = self.conv(x)
        self.centre.data = y.data[0, :, -1]
        return (y.relu_() if writes else y.relu()).sum()

    call, x = recorded(executor, model_of(forward), dtensors=False), torch.ones(2, 4, 11, dtype=torch.float64)
    call(x, False)
    assert not executor.fallbacks
    call(x, True)
    assert [each.op for each in executor.fallbacks] == ["Tensor.data"]


def written_arguments(function, executor, make):
    """Compare the result and the memory behind the arguments, which `make` derives from one tensor."""

    def run(call):
        data = torch.arange(24.0).view(4, 6)
        return call(*make(data)), data

    assert_close(run(recorded(executor, function, dtensors=False)), run(function))


@pytest.mark.filterwarnings("ignore:aten.*gathers")
def test_writes_to_expanded_tensors(executor):
    def write(x):
        x[0].mul_(2)
        y = (x[:1] * 2).expand(3, 6)
        y[:, 2:].fill_(2)
        return x + y

    written_arguments(write, executor, lambda data: [data[1:2].expand(3, 6)])


@pytest.mark.parametrize("other", [slice(3, 4), slice(1, 2)], ids=["apart", "overlapping"])
@pytest.mark.parametrize("is_main_first", [False, True])
def test_arguments_that_share_memory(executor, other, is_main_first):
    def write(x, y):
        first, second = (x, y) if is_main_first else (y, x)
        total = x.sum() + first.neg_().sum() * second.sum()
        return stop(total) + second.mul_(3).sum() * first.sum()

    written_arguments(write, executor, lambda data: [data[:3], data[other]])


def test_a_write_to_an_input_reaches_a_closure_at_once(executor):
    kept = torch.ones(4, 6)
    assert recorded(executor, lambda x: x.neg_().sum() + stop(kept).sum(), dtensors=False)(kept) == -48


def test_a_gradient_through_overlapping_arguments_is_refused(executor):
    data = torch.ones(4, 6, requires_grad=True) * 2
    with pytest.raises(SpmdError, match=r"under another name.*clone"):
        recorded(executor, lambda x, y: x.sin_().sum() + y.sum(), dtensors=False)(data, data[0])


def on_every_model(wrap, place=lambda x: x, names=MODELS):
    for name in names:
        try:
            assert_as_eager(name, wrap, place)
        except Exception as error:
            raise AssertionError(name) from error


def op_by_op(model):
    return spmd_compiler.compile(model, shard=-1, compile_after=99)


def with_sharded_weights(model, compile_after=99):
    forward, model.function = model.function, lambda self, x: self.conv(x * self.gain)
    with mock.patch.object(shard_weights, "MIN_ELEMENTS", 8):
        spmd_compiler.shard_weights(model, torch.randn(2, 4, 11, dtype=torch.float64), shard=-1)
    model.function = forward
    return spmd_compiler.compile(model, shard=-1, compile_after=compile_after)


@scenario
def a_few_models():
    on_every_model(op_by_op, names=["running_mean", "raises_after_writes", "raises_an_interrupt"])
    on_every_model(with_sharded_weights, split, ["initialises_from_data", "constrains_a_norm"])
    on_every_model(op_by_op, split, ["returns_a_written_alias", "writes_an_input_and_its_alias"])


@scenario
def a_write_to_a_dtensor_whose_slice_is_a_buffer_is_refused():
    def forward(self, x):
        y = self.conv(x)
        self.centre.data = y.data[0, :, -1]
        return y

    with torch.no_grad():
        y = op_by_op(model := model_of(forward))(split(torch.ones(2, 4, 11, dtype=torch.float64)))
        assert_close(model.centre, y.full_tensor()[0, :, -1])
        with pytest.raises(SpmdError, match=r"test_writes.py.*cannot share memory.*Assign a clone"):
            y.clamp_(min=0)


@scenario.slow
def all_models():
    on_every_model(op_by_op)
    on_every_model(with_sharded_weights, split)


@scenario
def one_rank_raises():
    def forward(self, x, fails):
        self.centre = x.neg_() * 2
        if fails:
            raise ValueError("a bad sample")
        return self.centre.sum()

    model, x = model_of(forward), torch.ones(2, 4, 11)
    with pytest.raises((SpmdError, ValueError), match="a bad sample"):
        op_by_op(model)(x, dist.get_rank() == 1)
    assert type(model.centre) is torch.Tensor and model.centre.shape == (4,)
    assert op_by_op(model)(x, False) == -2 * x.numel()


@scenario
def ranks_write_a_compared_tensor_differently():
    def scale(write):
        def forward(self, x):
            y = x * self.centre[:, None]
            write(self.centre, dist.get_rank())
            return y * self.centre[:, None]

        return op_by_op(model_of(forward))(torch.ones(2, 4, 11))

    writes = (
        lambda x, n: x.data[1:].add_(n),
        lambda x, n: setattr(x, "data", x + n),
        lambda x, n: x.numpy().fill(n),
    )
    for write in writes:
        with pytest.raises(SpmdError, match="on rank 1 differs"):
            scale(write)
    assert scale(lambda x, rank: rank or (x.data.sum(), x.numpy().sum())).eq(1).all()  # one rank may log it


@scenario.slow
def through_inductor():
    on_every_model(lambda model: spmd_compiler.compile(model, shard=-1), names=["writes_an_earlier_graphs_input"])
    on_every_model(lambda model: with_sharded_weights(model, 0), split, ["masks_its_weight", "constrains_a_norm"])
    names = ["masks_its_weight", "normalises_a_spectrum", "raises_for_an_index"]
    on_every_model(lambda model: torch.compile(model, backend="spmd", options={"shard": -1}), names=names)


results = scenario.fixture(2, timeout=600)


@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario.cases())
def test_on_two_ranks(results, name):
    for rank in results:
        rank.require_success(name)


if __name__ == "__main__":
    scenario.main()
