"""`check` raises no false alarm, and passes nothing that it has not compared."""

import dataclasses
import functools
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import simulate, tensor
from torch import nn

from spmd_compiler import SpmdError
from spmd_compiler.testing import check
from spmd_compiler.testing.comparison import compare
from spmd_compiler.testing.rounding import judge
from spmd_compiler.testing.steps import Step


def off(factor):
    """A fault that only the ranks have."""
    return factor if torch.compiler.is_compiling() else 1


class Net(nn.Module):
    def __init__(self, autocast=None, factor=1):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Conv1d(3, 8, 3, padding=1), nn.Conv1d(8, 4, 3)
        self.autocast, self.factor = autocast, factor

    def forward(self, x):
        with torch.autocast("cpu", self.autocast, enabled=bool(self.autocast) or torch.is_autocast_enabled("cpu")):
            y = self.last(F.dropout(self.first(x).tanh(), 0.2))
        return y.float() * off(self.factor)


@pytest.mark.parametrize(
    ("where", "dtype"), [("around", torch.bfloat16), ("inside", torch.float16), ("weights", torch.bfloat16)]
)
def test_half_precision_passes_and_five_percent_does_not(where, dtype):
    def run(factor, **options):
        own = dtype if where == "weights" else torch.float32
        with torch.autocast("cpu", dtype, enabled=where == "around"):
            model = Net(dtype if where == "inside" else None, factor).to(own)
            return check(model, tensor(2, 3, 41, dtype=own), shard=-1, **options)

    run(1)
    with pytest.raises(AssertionError, match="differs from one process"):
        run(1.05)
    if where == "around":
        run(1.05, tolerance=0.1)
        with pytest.raises(AssertionError, match=r"tolerance 1\.0e-05"):
            run(1, tolerance=1e-5)


def judged(model, x, change):
    """As if the ranks had returned `change` of eager's output."""
    step = Step(model, [x])
    eager = step.run()
    return judge(eager.results | {"output": change(eager.results["output"])}, eager, step)


MIXER = tensor(16, 16, dtype=torch.float32).detach()


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (x.bfloat16() @ MIXER.bfloat16()).float(),
        lambda x: (x.bfloat16() * torch.randn(16) + torch.empty_like(x, dtype=torch.bfloat16).uniform_()).float(),
        lambda x: torch.ones_like(x).bfloat16().float(),  # eager is exact
        lambda x: F.interpolate(x.bfloat16()[None, None, :2, :8], (130, 110)).float(),
    ],
)
def test_the_float64_run_follows_casts_closures_and_draws(model):
    x = tensor(16, 16, dtype=torch.float32).detach()
    judged(model, x, lambda y: y * 1.004)
    with pytest.raises(AssertionError, match="output differs"):
        judged(model, x, lambda y: y * 1.05)


def test_half_precision_excuses_neither_other_results_nor_overflow():
    x = tensor(64, dtype=torch.float32).detach()
    with pytest.raises(AssertionError, match="output differs"):
        judged(lambda x: (x.bfloat16(), x.sin())[1], x, lambda y: y * 1.004)
    with pytest.raises(AssertionError, match="output differs"):
        judged(lambda x: x.half() * 5e4, x, lambda y: y / 2)


def test_a_model_that_amplifies_rounding_is_checked_in_float64():
    def model(x, factor):
        y = x.exp() + 1e6
        return (y - y.mean(-1, keepdim=True)) * off(factor)

    x = tensor(8, 301, dtype=torch.float32).detach()
    report = check(model, x, 1, mesh=3, shard=-1)
    assert report.in_float64 and max(report.errors.values()) < 1e-6
    with pytest.raises(AssertionError, match="In float64, output differs"):
        check(model, x, 1.001, mesh=3, shard=-1)
    with pytest.raises(AssertionError, match="output differs"):  # the rules' tests get no such leeway
        simulate(lambda x: model(x, 1), x)


class Box:
    def __init__(self, content):
        self.content, self.itself = content, self


@dataclasses.dataclass(slots=True)
class Slots:
    content: object


@pytest.mark.parametrize(
    "pack",
    [
        lambda y: functools.reduce(lambda inner, _: Box([Slots(inner)]), range(400), y),
        lambda y: {y, y + 1, y[0]},
        lambda y: {y: "key"},
        lambda y: (row for row in y),
        lambda y: torch.distributions.Independent(torch.distributions.Normal(y, 1), 1),
        lambda y: lambda: y,
        lambda y: functools.partial(torch.add, y),
        lambda y: [0] * 300 + [y],
        lambda y: y.sum().item(),
        lambda y: y.tolist(),
        lambda y: int(y.sum().item() * 2**80),
        lambda y: y.numpy()[::-1],
        lambda y: np.float32(y.sum()),
        lambda y: np.array([None, {"y": y}]),
        lambda y: y.to_sparse(),
    ],
)
def test_every_number_of_an_output_is_compared(pack):
    def results(factor):
        return Step(lambda x: pack(x * factor), [tensor(2, 3).detach()]).run().results

    compare(results(1), results(1))
    with pytest.raises(AssertionError, match=r"^output"):
        compare(results(2), results(1))


def test_what_cannot_be_compared_is_refused():
    x, lock = tensor(2, 6).detach(), threading.Lock()
    with pytest.raises(SpmdError, match=r"output\[1\] is a lock"):
        check(lambda x: (x * 2, lock), x)
    with pytest.raises(SpmdError, match="nothing to compare"):
        check(lambda x: (x.mul_(1), "done")[1], x)
    with pytest.raises(AssertionError, match=r"input\[0\] differs"):
        check(lambda x: (x.mul_(3 * off(2)), None)[1], x)


def test_extra_and_missing_results_fail():
    one, two = {"output": torch.ones(1)}, {"output": torch.ones(1), "more": torch.ones(1)}
    with pytest.raises(AssertionError, match="more is a result that one process does not have"):
        compare(two, one)
    with pytest.raises(AssertionError, match="more is missing"):
        compare(one, two)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "dtype", ["uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2", "complex32", "bool", "int64"]
)
def test_every_type_is_compared(dtype):
    base = 2**60 if dtype.endswith("int64") else 0
    one, other = (torch.tensor([base + 1, base + last]).to(getattr(torch, dtype)) for last in (1, 0))
    assert compare(*(Step(lambda x: x, [one]).run().results for _ in range(2)))["output"] == 0
    with pytest.raises(AssertionError, match="output differs"):
        judged(lambda x: x, one, lambda y: other)


def test_an_input_that_requires_grad_may_be_written_to():
    x = tensor(2, 7)
    assert "input[0].grad" in check(lambda x: x.relu_().sin(), x, shard=-1).errors
    assert (x < 0).any()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_copies_keep_strides_offsets_and_aliasing(requires_grad):
    def model(a, b, c):
        seen.append([(x.stride(), x.storage_offset()) for x in (a, b, c)])
        a.mul_(2)
        return b + 0

    base, seen = tensor(4, 9).detach().requires_grad_(requires_grad), []
    inputs, old = (base[1:, ::2], base.t(), base[0].expand(3, 9)), base.detach().clone()
    output = Step(model, inputs).run().results["output"]
    assert seen[-1] == [((9, 2), 9), ((1, 9), 0), ((0, 1), 0)]
    assert output[0, 1] == 2 * old[1, 0] and torch.equal(base, old)


def test_a_module_that_a_function_closes_over_is_compared_and_left_as_it_was():
    norm = nn.BatchNorm1d(3).double()
    errors = check(lambda x: norm(x), tensor(2, 3, 7), shard=-1).errors
    assert {"norm.weight.grad", "norm.running_mean"} <= errors.keys()
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()


def test_dropout_draws_eager_numbers_whatever_the_strides():
    def model(x, y):
        views = x.permute(2, 0, 1), y, y.transpose(0, 1)[..., 1:], x[:, :1].expand(2, 4, 9)
        return [F.dropout(view, 0.5) for view in views]

    check(model, tensor(2, 3, 9), tensor(18, 3, 4)[::2, :, 1:].permute(2, 1, 0), shard=-1)
    check(lambda x: F.dropout(x.mT, 0.5), tensor(2, 1, 1, 9).expand(2, 3, 4, 9), shard=-1, dtensors=True)
