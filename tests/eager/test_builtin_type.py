"""Code that asks for a tensor's `type` or attributes takes the branch that it takes in one process."""

import copy

import pytest
import torch
from small_models import Program, stop
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from spmd_compiler.executors.dry_run import GraphRun
from spmd_compiler.executors.simulated import SimulatedExecutor
from spmd_compiler.frontend.recording import recorded
from spmd_compiler.options.parse import parse_options


class TaggedTensor(torch.Tensor):
    pass


SCALES = {torch.Tensor: 2, TaggedTensor: 3}


def doubled(x):
    return x * 2 if type(x) == torch.Tensor else x  # noqa: E721


def asks_of_an_input(self, x):
    return self.conv(x if type(x) is torch.Tensor else -x)


def asks_in_a_helper_after_a_break(self, x):
    return doubled(stop(self.conv(x)))


def asks_in_nested_code(self, x):
    parts = [each.sin() for each in (x, 3, stop(self.conv(x))) if type(each) in (torch.Tensor, TaggedTensor)]
    return sum(parts, x)


def asks_in_a_generator(self, x):
    return sum(each for each in (stop(self.conv(x)), x) if type(each) is torch.Tensor) + self.conv(x)


def asks_of_expressions(self, x):
    y = self.conv(x)
    return y * SCALES[type(torch.sin(y[..., 1:]))] + isinstance(torch.ones(1), type(y))


def has_attributes_of_its_own(self, x):
    y = self.conv(x) * getattr(x, "value", 2)
    y.value, y.origin, y.kind = 3, 4, 5
    return stop(y) * y.value + y.origin * y.kind


class Doubled:
    def __init__(self, x):
        self.x = x * 2 if type(x) is torch.Tensor else x


def asks_in_a_constructor(self, x):
    return Doubled(stop(self.conv(x))).x


def asks_in_a_checkpoint(self, x):
    return checkpoint(lambda y: doubled(stop(self.conv(y))).sin(), x, use_reentrant=False)


def asks_for_a_subclass(self, x):
    y = self.conv(x)
    return y.sin() if type(y) is TaggedTensor else y.cos()


def uses_the_name_in_other_ways(self, x):
    try:
        made = type(x.device.type, (), {"scale": 3})
        scale = made.scale * isinstance(made, type) + (type(self.conv.weight) is nn.Parameter)
        raise KeyError(type(x.type(torch.float64)) is torch.Tensor)
    except KeyError as error:
        return self.conv(x) * (scale + error.args[0])


@pytest.mark.parametrize("stance", ["force_eager", "default"])
@pytest.mark.parametrize("cls", [torch.Tensor, TaggedTensor])
@pytest.mark.parametrize(
    "forward",
    [
        asks_of_an_input,
        asks_in_a_helper_after_a_break,
        asks_in_nested_code,
        asks_in_a_generator,
        asks_of_expressions,
        has_attributes_of_its_own,
        asks_in_a_constructor,
        asks_in_a_checkpoint,
        asks_for_a_subclass,
        uses_the_name_in_other_ways,
    ],
)
def test_the_branch_is_eager_modes(forward, cls, stance):
    model = Program(forward, conv=nn.Conv1d(2, 2, 3, padding=1))
    reference, x = copy.deepcopy(model), torch.randn(1, 2, 9, dtype=torch.float64).as_subclass(cls)
    executor = SimulatedExecutor(parse_options({"mesh": 2, "shard": -1}))
    (want := reference(x)).sum().backward()
    torch.compiler.reset()
    with torch.compiler.set_stance(stance):
        (got := recorded(executor, model, dtensors=False)(x)).sum().backward()
    assert_close((got, model.conv.weight.grad), (want, reference.conv.weight.grad))
    assert_close(reference(x), want, rtol=0, atol=0)


def test_a_function_that_asks_for_no_class_keeps_its_code():
    def forward(x):
        return x.type(torch.float64) * isinstance(x, (type, int)) * hasattr(type("Made", (), {}), "scale")

    code = forward.__code__
    recorded(SimulatedExecutor(parse_options({"mesh": 2})), forward, dtensors=False)
    assert forward.__code__ is code


def test_asking_for_a_class_breaks_no_graph():
    def forward(self, x):
        return doubled(self.conv(x)) * (type(self.conv) is nn.Conv1d) * (type(x.shape[0]) is int)

    executor = SimulatedExecutor(parse_options({"mesh": 2, "shard": -1}))
    torch.compiler.reset()
    recorded(executor, Program(forward, conv=nn.Conv1d(2, 2, 3)), dtensors=False)(torch.ones(1, 2, 9).double())
    assert not executor.breaks and sum(isinstance(run, GraphRun) for run in executor.runs) == 1
