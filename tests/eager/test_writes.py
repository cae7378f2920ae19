"""Writes through `.data`, writes before an error, and addresses, on simulated ranks: op by op, and compiled."""

import pytest
import torch
from small_models import stop
from torch.testing import assert_close
from write_scripts import MODELS, assert_as_eager, model_of

from spmd_compiler import SpmdError
from spmd_compiler.executors.dry_run import GraphRun
from spmd_compiler.executors.simulated import SimulatedExecutor
from spmd_compiler.frontend.recording import recorded
from spmd_compiler.options.parse import parse_options

pytestmark = pytest.mark.filterwarnings("ignore:For a write since the forward", "ignore:Tensor.data at")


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
